//! Opens a database and starts its continuous queries, alone or as a member of a cluster.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::RwLock;
use stardb_functions::blocking;
use stardb_query::Runtime;
use stardb_query::scan::remote::{Cluster, Errand, Location, NodeReport, PartitionReport, Replies};
use stardb_storage::replica::MAX_NODES;
use stardb_storage::space::{CellRanges, FIRST_BUCKET};
use stardb_storage::{Change, CommitNumber, Database, Filter, Micros, ObjectId, Options};
use stardb_types::{Code, Error, Result, bail};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::channels::Channels;
use crate::consensus::Machine;
use crate::logins::Logins;
use crate::member::{Member, count_rows};
use crate::peer::Peers;
use crate::placement::NodeId;
use crate::queries::Engines;
use crate::state::{Replica, Surroundings};
use crate::{PeerOptions, Registry};

/// The id of a lone node, which it keeps if a cluster grows from it.
pub(crate) const FIRST_NODE: NodeId = 1;
/// A node serves after this long even if its queries are still starting, so that a slow one can be dropped.
const START_TIME: Duration = Duration::from_secs(10);

pub struct Node {
    pub(crate) database: Arc<Database>,
    pub runtime: Arc<Runtime>,
    pub sessions: Arc<Registry>,
    pub(crate) channels: Arc<Channels>,
    pub(crate) logins: Arc<Logins>,
    pub(crate) engines: Arc<Engines>,
    pub(crate) peers: Arc<Peers>,
    /// What other nodes dial, unless it has no port for them.
    pub(crate) address: Option<String>,
    pub(crate) log_folder: Option<PathBuf>,
    pub(crate) member: RwLock<Option<Arc<Member>>>,
    /// Shared by a lone node's commits, and held alone while it becomes a member.
    pub(crate) gate: tokio::sync::RwLock<()>,
    pub(crate) memory_limit: usize,
    last_process_id: AtomicU32,
}

impl Node {
    /// Recovers the data. A lone node returns once every continuous query has a result again, if that is soon.
    /// Statements that take as long as `slow` are logged.
    pub async fn open(options: Options, peers: PeerOptions, slow: Option<Duration>) -> Result<Arc<Self>> {
        let (memory, log_folder) = (options.memory_limit / 4, options.directory.as_ref().map(|root| root.join("raft")));
        let (runtime, channels) =
            (Arc::new(Runtime::new(memory, stardb_continuous::evaluate_once)?), Arc::<Channels>::default());
        let (peers, engines) = (Arc::new(Peers::new(peers)?), Engines::new(runtime.clone(), channels.clone(), memory));
        let memory_limit = options.memory_limit;
        let logins = Arc::<Logins>::default();
        let mut database = blocking(true, || Database::open(options))?;
        let stored = database.take_cluster_state();
        if stored.is_none() {
            blocking(true, || engines.start_lone(&mut database))?;
        }
        let database = Arc::new(database);
        let surroundings =
            Surroundings { database: database.clone(), channels: channels.clone(), logins: logins.clone() };
        let stored = stored.map(|bytes| Replica::thaw(&bytes, surroundings)).transpose()?;
        let had = stored.as_ref().and_then(|replica| Some(replica.state.seats.get(&replica.id)?.address.as_str()));
        let (listener, address) = peers.bind(had).await?.unzip();
        let starting = engines.clone();
        if timeout(START_TIME, tokio::spawn(async move { starting.finish_own_refreshes().await })).await.is_err() {
            tracing::warn!("the continuous queries are still starting");
        }
        let member = RwLock::default();
        let gate = Default::default();
        let last_process_id = 0.into();
        let node = Arc::new(Self {
            database,
            runtime,
            sessions: Arc::new(Registry::new(slow)),
            channels,
            logins,
            engines,
            peers,
            address,
            log_folder,
            member,
            gate,
            memory_limit,
            last_process_id,
        });
        stardb_query::scan::remote::set_cluster(&node.runtime, Arc::downgrade(&node) as Weak<dyn Cluster>);
        if let Some(replica) = stored {
            node.enter(Machine::new(replica, node.database.clone()), true).await?;
        }
        listener.map(|listener| node.peers.serve(listener, Arc::downgrade(&node))).transpose()?;
        Ok(node)
    }

    pub(crate) async fn enter(&self, machine: Machine, has_restarted: bool) -> Result<Arc<Member>> {
        let member = Member::start(self, machine, has_restarted).await?;
        *self.member.write() = Some(member.clone());
        self.engines.enter(&member);
        Ok(member)
    }

    pub(crate) fn surroundings(&self) -> Surroundings {
        Surroundings { database: self.database.clone(), channels: self.channels.clone(), logins: self.logins.clone() }
    }

    pub(crate) fn member(&self) -> Option<Arc<Member>> {
        self.member.read().clone()
    }

    pub(crate) fn is_alone(&self) -> bool {
        !self.database.is_replica()
    }

    /// The member, once the node is not in the middle of becoming one.
    async fn settled_member(&self) -> Option<Arc<Member>> {
        let _not_while_it_changes = self.gate.read().await;
        self.member()
    }

    pub fn peer_address(&self) -> Option<&str> {
        self.address.as_deref()
    }

    /// See [`Database::resize_cache`].
    pub fn resize_cache(&self, bytes: isize) {
        self.database.resize_cache(bytes);
    }

    pub fn now(&self) -> Micros {
        self.database.clock().now()
    }

    /// It differs from those of other nodes, since clients tell their own notifications by it.
    pub(crate) fn next_process_id(&self) -> i32 {
        let (node, each) = (
            self.member().map_or(0, |member| (member.id - FIRST_NODE) % MAX_NODES),
            i32::MAX as u32 / MAX_NODES as u32,
        );
        (node as u32 * each + 1 + self.last_process_id.fetch_add(1, Ordering::Relaxed) % each) as i32
    }

    /// Returns once this node has all that any node had acknowledged.
    pub async fn catch_up(&self) -> Result<()> {
        match self.settled_member().await {
            Some(member) => Box::pin(member.barrier()).await,
            None => Ok(()),
        }
    }

    /// Returns once the named queries will send their messages for some channels to this node.
    pub(crate) async fn hear(&self, channels: Vec<String>) -> Result<()> {
        match self.settled_member().await {
            Some(member) => Box::pin(member.hear(channels)).await,
            None => Ok(()),
        }
    }

    /// Does the maintenance that is due, and takes this node's snapshots.
    pub(crate) async fn checkpoint(&self) -> Result<()> {
        let database = self.database.clone();
        let engines = self.engines.clone();
        let checkpoint = tokio::task::spawn_blocking(move || database.checkpoint().map(|()| engines.save_synopses()));
        checkpoint.await.map_err(|_| Error::panicked())??;
        if let Some(member) = self.member() {
            member.checkpoint().await?;
        }
        Ok(())
    }

    /// Moves a manual clock, and returns once the refreshes that fell due are done. A cancel ends only that wait.
    pub(crate) async fn set_clock(&self, time: Micros, cancel: CancellationToken) -> Result<()> {
        if !self.database.clock().is_manual() {
            return Err(Code::ObjectNotInPrerequisiteState
                .error("the clock is the system's")
                .hint("Start the server with --clock manual."));
        }
        if time < self.now() {
            bail!(InvalidParameterValue, "the clock cannot move backward");
        }
        let mut transaction = self.database.begin();
        transaction.change(Change::SetClock(time))?;
        self.commit(transaction, Vec::new(), || cancel.clone()).await?;
        let engines = self.engines.clone();
        let refreshes = tokio::spawn(async move { engines.finish_refreshes().await });
        cancel.run_until_cancelled(refreshes).await.map_or(Ok(()), |done| done.map_err(|_| Error::panicked())?)
    }

    /// A lone node has each stream as two leaves: the globe, and the rows without a point.
    fn lone_partitions(&self) -> Result<Vec<PartitionReport>> {
        let roots = vec![0..FIRST_BUCKET, FIRST_BUCKET..CellRanges::END];
        let leaves = self.database.snapshot().streams().map(|stream| (stream.definition.id, roots.clone())).collect();
        let counts = count_rows(&self.database, &leaves)?;
        let leaves = leaves.into_iter().zip(counts).flat_map(|((stream, roots), rows)| {
            let (replicas, moving_to) = (vec![FIRST_NODE], Vec::new());
            let report = PartitionReport { stream, keys: 0..0, replicas, moving_to, rows: None, load: None };
            roots.into_iter().zip(rows).map(move |(keys, rows)| PartitionReport {
                keys,
                rows: Some(rows),
                ..report.clone()
            })
        });
        Ok(leaves.collect())
    }
}

impl Cluster for Node {
    fn locate(&self, commit: CommitNumber, stream: ObjectId, filter: &Filter) -> Location {
        match self.member() {
            Some(member) => member.locate(commit, stream, filter),
            None => Location { nodes: vec![FIRST_NODE], here: Some(CellRanges::all()) },
        }
    }

    fn run(&self, commit: CommitNumber, errand: Errand) -> Replies {
        match self.member() {
            Some(member) => member.run_errand(commit, errand),
            None => Box::pin(futures::stream::iter([Err(Error::internal("a lone node has no workers"))])),
        }
    }

    fn nodes(&self) -> Result<Vec<NodeReport>> {
        if let Some(member) = self.member() {
            return member.wait_for(member.reports()).map(|(nodes, _)| nodes);
        }
        let rows = self.lone_partitions()?.iter().filter_map(|leaf| leaf.rows).sum();
        Ok(vec![NodeReport {
            id: FIRST_NODE,
            address: self.address.clone(),
            role: "leader",
            state: "up",
            rows: Some([rows; 2]),
            load: None,
            runs_queries: true,
            sent_bytes: Some(self.peers.sent_bytes()),
            clock_skew: Some(0),
        }])
    }

    fn partitions(&self) -> Result<Vec<PartitionReport>> {
        match self.member() {
            Some(member) => member.wait_for(member.reports()).map(|(_, partitions)| partitions),
            None => self.lone_partitions(),
        }
    }
}
