//! Opens a database and starts its continuous queries, alone or as a member of a cluster.

mod backup;
mod cluster;
mod commit;
mod health;
mod joining;
mod sequences;
mod service;

use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::RwLock;
use stardb_continuous::{Engines, Runner};
use stardb_functions::blocking;
use stardb_query::Runtime;
use stardb_query::scan::remote::{Cluster, set_cluster};
use stardb_storage::{Change, Database, Micros, Options};
use stardb_types::{Code, Error, Result, bail};
use tokio::runtime::Handle;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

pub use self::backup::{backup_columns, backup_rows};
use crate::clients::Clients;
use crate::member::Member;
use crate::placement::NodeId;
use crate::raft::{Consensus, LogStore, StateMachine, left_cluster_error};
use crate::rpc::{PeerOptions, Peers};
use crate::state::ReplicatedState;
use stardb_storage::ObjectId;

/// The id of a lone node, which it keeps if a cluster grows from it.
pub const FIRST_NODE: NodeId = 1;
/// A node serves after this long even if its queries are still starting, so that a slow one can be dropped.
const START_TIME: Duration = Duration::from_secs(10);

pub struct Node {
    pub database: Arc<Database>,
    pub runtime: Arc<Runtime>,
    pub engines: Arc<Engines>,
    clients: Arc<dyn Clients>,
    peers: Arc<Peers>,
    /// The address that other nodes dial. `None` if this node has no port for peers.
    address: Option<String>,
    log_folder: Option<PathBuf>,
    member: RwLock<Option<Arc<Member>>>,
    /// A lone node's commits hold this lock shared. Becoming a member holds it exclusively.
    join_lock: tokio::sync::RwLock<()>,
    sequences: sequences::Reserved,
    memory_limit: usize,
}

impl Node {
    /// Recovers the data. A lone node returns once every continuous query has a result again, if that is soon.
    pub async fn open(options: Options, peers: PeerOptions, clients: Arc<dyn Clients>) -> Result<Arc<Self>> {
        let memory_limit = options.memory_limit;
        let query_memory = memory_limit / 4;
        let log_folder = options.directory.as_ref().map(|root| root.join("raft"));
        let runtime = Arc::new(Runtime::new(query_memory, stardb_continuous::evaluate_once)?);
        let peers = Arc::new(Peers::new(peers)?);
        let mut database = blocking(true, || Database::open(options))?;
        let stored = database.take_cluster_state();
        let (cursor, resumed) = database.follow();
        let database = Arc::new(database);
        let engines = Engines::new(database.clone(), runtime.clone(), clients.clone(), query_memory);
        if stored.is_none() {
            blocking(true, || engines.start_lone(cursor, resumed))?;
        }
        let stored =
            stored.map(|bytes| ReplicatedState::decode(&bytes, database.clone(), clients.clone())).transpose()?;
        let known_address =
            stored.as_ref().and_then(|replica| Some(replica.state.nodes.get(&replica.id)?.address.as_str()));
        let (listener, address) = peers.bind(known_address).await?.unzip();
        let starting = engines.clone();
        if timeout(START_TIME, tokio::spawn(async move { starting.finish_refreshes().await })).await.is_err() {
            tracing::warn!("the continuous queries are still starting");
        }
        let node = Arc::new(Self {
            database,
            runtime,
            engines,
            clients,
            peers,
            address,
            log_folder,
            member: RwLock::default(),
            join_lock: Default::default(),
            sequences: Default::default(),
            memory_limit,
        });
        set_cluster(&node.runtime, Arc::downgrade(&node) as Weak<dyn Cluster>);
        if let Some(replica) = stored {
            node.become_member(StateMachine::new(replica, node.database.clone()), true).await?;
        }
        if let Some(listener) = listener {
            node.peers.serve(listener, Arc::downgrade(&node))?;
        }
        Ok(node)
    }

    /// Starts Raft and a member's tasks. The state in `machine` must be durable already.
    async fn become_member(&self, machine: StateMachine, has_restarted: bool) -> Result<Arc<Member>> {
        self.database.clock().advance_to(machine.lock().state.shards.furthest().time);
        let id = machine.lock().id;
        self.database.become_replica(id);
        let log = self.log_folder.as_deref().map_or(Ok(LogStore::default()), LogStore::open)?;
        let address = self.peer_address().unwrap_or_default();
        let consensus = Consensus::start(&self.peers, address, log.clone(), machine, self.database.clone()).await?;
        let lone_runners = self.engines.all();
        let engines = self.engines.clone();
        let clients = self.clients.clone();
        let member =
            Member::new(consensus, log, self.peers.clone(), self.runtime.clone(), engines.clone(), clients.clone());
        member.spawn_tasks(has_restarted, move || {
            engines.stop(&left_cluster_error());
            clients.cut_off_listeners();
        });
        *self.member.write() = Some(member.clone());
        member.queries.adopt_engines(lone_runners);
        Ok(member)
    }

    /// The node's id in its cluster. A lone node has the id that it would keep as a founder.
    pub fn id(&self) -> NodeId {
        self.member().map_or(FIRST_NODE, |member| member.consensus.id)
    }

    /// Whether it is alone or leads its cluster, as far as it knows.
    pub fn is_leader(&self) -> bool {
        self.member().map_or(self.is_alone(), |member| member.consensus.leader() == Some(member.consensus.id))
    }

    /// How many nodes the cluster has, and how many of those are up.
    pub fn node_counts(&self) -> (usize, usize) {
        self.member().map_or((1, 1), |member| {
            let state = &member.consensus.machine.lock().state;
            (state.nodes.len(), state.up_nodes().len())
        })
    }

    /// The bytes that this node has sent to other nodes.
    pub fn sent_bytes(&self) -> u64 {
        self.peers.sent_bytes()
    }

    /// A Tokio runtime on which no statement computes, so that its timers fire on time.
    pub fn control_runtime(&self) -> &Handle {
        &self.peers.tasks
    }

    /// The runner that takes a session's bare continuous query.
    pub fn bare_runner(&self) -> Result<Arc<Runner>> {
        self.member().map_or_else(|| self.engines.lone(), |member| member.queries.bare_runner())
    }

    fn member(&self) -> Option<Arc<Member>> {
        self.member.read().clone()
    }

    pub fn is_alone(&self) -> bool {
        !self.database.is_replica()
    }

    /// The member, once the node is not in the middle of becoming one.
    async fn settled_member(&self) -> Option<Arc<Member>> {
        let _not_while_it_changes = self.join_lock.read().await;
        self.member()
    }

    pub fn peer_address(&self) -> Option<&str> {
        self.address.as_deref()
    }

    pub fn now(&self) -> Micros {
        self.database.clock().now()
    }

    /// Returns once this node has applied every commit that any node had acknowledged before the call.
    pub async fn catch_up(&self) -> Result<()> {
        match self.settled_member().await {
            Some(member) => Box::pin(member.consensus.barrier()).await,
            None => Ok(()),
        }
    }

    /// Returns once the named queries will send their messages for some channels to this node.
    pub async fn register_channels(&self, channels: Vec<String>) -> Result<()> {
        match self.settled_member().await {
            Some(member) => Box::pin(member.channels.register(channels)).await,
            None => Ok(()),
        }
    }

    /// Does the maintenance that is due, and takes this node's snapshots.
    pub async fn checkpoint(&self) -> Result<()> {
        let database = self.database.clone();
        let engines = self.engines.clone();
        let checkpoint = tokio::task::spawn_blocking(move || database.checkpoint().map(|()| engines.save_synopses()));
        checkpoint.await.map_err(|_| Error::panicked())??;
        if let Some(member) = self.member() {
            member.checkpoints.checkpoint().await?;
        }
        Ok(())
    }

    /// Returns once no file of any node that is up has a deleted row of a table, or a deleted or expired one of some streams.
    pub async fn vacuum(&self, streams: Vec<ObjectId>) -> Result<()> {
        if let Some(member) = self.settled_member().await {
            return member.vacuum.run(streams).await;
        }
        let database = self.database.clone();
        let engines = self.engines.clone();
        let vacuum = move || {
            database.vacuum(&streams)?;
            engines.vacuum()?;
            Ok(database.remove_unneeded_files()?)
        };
        tokio::task::spawn_blocking(vacuum).await.map_err(|_| Error::panicked())?
    }

    /// Moves a manual clock, and returns once the refreshes that fell due are done. A cancel ends only that wait.
    pub async fn set_clock(&self, time: Micros, cancel: CancellationToken) -> Result<()> {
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
        self.finish_refreshes(&cancel).await
    }

    /// Returns once the refreshes that are due have been done, and their rows for targets stored. A cancel ends the wait.
    pub async fn finish_refreshes(&self, cancel: &CancellationToken) -> Result<()> {
        let engines = self.engines.clone();
        let member = self.member();
        let refreshes = tokio::spawn(async move {
            match member {
                Some(member) => member.queries.finish_refreshes().await?,
                None => engines.finish_refreshes().await,
            }
            Ok(())
        });
        cancel.run_until_cancelled(refreshes).await.map_or(Ok(()), |done| done.map_err(|_| Error::panicked())?)
    }
}
