//! A node's part in a cluster of several.
//!
//! - [`propose`] gets a command agreed, at most once, and catches up with what has been.
//! - [`router`] sends a transaction's rows to the nodes that hold their cells, and commits it.
//! - [`reads`] sends errands to the workers that lead their cells, as [`plans`].
//! - [`moves`] copies the cells that the node is given, and [`upkeep`] keeps its memory and its log short.
//! - [`timekeeping`] keeps the one clock, and [`readiness`] says whether all is well.
//! - On the leader, [`roster`] looks after the nodes and [`monitor`] after the load.

mod monitor;
mod moves;
mod plans;
mod propose;
mod readiness;
mod reads;
mod reports;
mod roster;
mod router;
mod timekeeping;
mod upkeep;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;

use openraft::BasicNode;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use stardb_functions::{CHECK_EVERY, blocking};
use stardb_query::Runtime;
use stardb_storage::{CommitNumber, Database, ObjectId, Segment, interrupt, vital};
use stardb_types::{Code, Error, Result};

use self::plans::Plans;
pub(crate) use self::propose::in_doubt;
pub(crate) use self::reads::Order;
pub(crate) use self::reports::count_rows;
pub(crate) use self::roster::MAX_VOTERS;
use crate::Node;
use crate::channels::Channels;
use crate::consensus::{self, LogStore, Machine, Network, Raft};
use crate::peer::{Caller, Peers, Request, encode, unavailable};
use crate::placement::{Load, NodeId, Sample};
use crate::queries::Engines;

/// How long a statement waits for a leader or a copy, which is well above what a failover takes.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);
const BRIEF: Duration = Duration::from_secs(2);
/// The pause before something is tried again.
pub(crate) const RETRY: Duration = Duration::from_millis(50);

pub(crate) struct Member {
    pub id: NodeId,
    pub cluster: u64,
    pub machine: Machine,
    pub plans: Plans,
    pub database: Arc<Database>,
    pub channels: Arc<Channels>,
    runtime: Arc<Runtime>,
    engines: Arc<Engines>,
    peers: Arc<Peers>,
    caller: Caller,
    raft: Raft,
    log: LogStore,
    /// Whether it has caught up and fenced off what it did before a restart.
    has_started: AtomicBool,
    /// Whether a proposal or some staged rows of this generation have been abandoned.
    needs_fence: AtomicBool,
    last_ticket: AtomicU64,
    barrier: propose::Barrier,
    groups: router::Groups,
    /// Held while the set of its channels is changed.
    hearing: tokio::sync::Mutex<()>,
    /// The rows and queries since the monitor last asked, and on the leader what it has made of them all.
    samples: Mutex<HashMap<ObjectId, Sample>>,
    loads: Mutex<BTreeMap<ObjectId, Arc<Load>>>,
}

impl Member {
    /// Starts Raft on a state that is durable, and the member's tasks.
    pub async fn start(node: &Node, machine: Machine, has_restarted: bool) -> Result<Arc<Self>> {
        let (id, cluster) = {
            let replica = machine.lock();
            node.database.clock().advance_to(replica.state.page.furthest().time);
            (replica.id, replica.state.cluster)
        };
        node.database.become_replica(id);
        let log = node.log_folder.as_deref().map_or(Ok(LogStore::default()), LogStore::open)?;
        let caller = Caller::new(node.peers.clone(), machine.clone());
        let raft = Raft::new(id, consensus::config()?, Network(caller.clone()), log.clone(), machine.clone());
        let raft = node.peers.tasks.spawn(raft).await.map_err(Error::internal)?.map_err(Error::internal)?;
        // Only a founder has applied nothing.
        if machine.lock().state.applied.is_none() && !raft.is_initialized().await.map_err(Error::internal)? {
            raft.initialize(BTreeMap::from([(id, BasicNode::new(node.peer_address().unwrap_or_default()))]))
                .await
                .map_err(Error::internal)?;
        }
        let member = Arc::new_cyclic(|member: &Weak<Self>| Self {
            id,
            cluster,
            machine,
            plans: Plans::new(member.clone(), caller.clone()),
            database: node.database.clone(),
            channels: node.channels.clone(),
            runtime: node.runtime.clone(),
            engines: node.engines.clone(),
            peers: node.peers.clone(),
            caller,
            raft,
            log,
            has_started: AtomicBool::new(false),
            needs_fence: AtomicBool::new(false),
            // The proposals of an earlier run may still be on their way.
            last_ticket: AtomicU64::new(rand::random::<u64>() >> 1),
            barrier: Default::default(),
            groups: Default::default(),
            hearing: Default::default(),
            samples: Mutex::default(),
            loads: Mutex::default(),
        });
        let running = member.peers.tasks.spawn(member.clone().run(has_restarted));
        member.peers.tasks.spawn(async { running.await.map_err(|_| vital::exit("the work of a member has panicked")) });
        Ok(member)
    }

    /// Runs the background work until the node leaves.
    async fn run(self: Arc<Self>, has_restarted: bool) {
        let work = async {
            tokio::join!(self.tidy(), self.watch_raft(), self.keep_time(), async {
                // Until then the state may be that of an old checkpoint.
                self.start_generation(has_restarted).await;
                let leading = async { tokio::join!(self.watch_nodes(), self.govern(), self.monitor()) };
                tokio::join!(
                    leading,
                    self.move_cells(),
                    self.write_checkpoints(),
                    self.keep_word(),
                    self.engines.supervise(&self)
                )
            })
        };
        let is_removed = self.machine.until(|replica| replica.state.has_left(self.id));
        tokio::select! {
            _ = work => {}
            () = is_removed => self.caller.left.cancel(),
            () = self.caller.left.cancelled() => {}
        }
        tracing::info!(node = self.id, "this node has left its cluster");
        self.engines.stop(&left());
        self.channels.cut_off_all();
        _ = self.raft.shutdown().await;
    }

    pub fn has_left(&self) -> bool {
        self.caller.left.is_cancelled()
    }

    /// Waits for a future on a thread that may block. The wait can be interrupted.
    pub fn wait_for<T>(&self, future: impl Future<Output = T>) -> T {
        let watched = async {
            let mut future = std::pin::pin!(future);
            loop {
                match tokio::time::timeout(CHECK_EVERY, &mut future).await {
                    Ok(outcome) => return outcome,
                    Err(_) => interrupt::check(),
                }
            }
        };
        blocking(true, || self.peers.tasks.block_on(watched))
    }

    /// Runs long work on a thread of its own.
    pub async fn in_background<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let member = self.clone();
        self.peers.tasks.spawn_blocking(move || work(&member)).await.map_err(Error::internal)?
    }

    /// Gives up on something that a node is to do once the cluster takes it for down, or is out of reach itself.
    async fn unless_lost<T>(&self, node: NodeId, work: impl Future<Output = Result<T>>) -> Result<T> {
        let lost = async {
            loop {
                tokio::time::sleep(5 * RETRY).await;
                self.catch_up().await?;
                if node != self.id && !self.machine.lock().state.is_up(node) {
                    return Err(unavailable(format_args!("node {node} is down")));
                }
            }
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            outcome = lost => outcome,
        }
    }

    /// Calls a node, which may be this one, for as long as it is up.
    pub async fn call<T: DeserializeOwned>(self: &Arc<Self>, node: NodeId, request: Request) -> Result<T> {
        match node == self.id {
            true => Ok(bincode::deserialize(&Box::pin(self.answer(request)).await?)?),
            false => self.unless_lost(node, self.caller.call(node, &request)).await,
        }
    }

    /// Calls a node, which may be this one, and gives it little time.
    async fn call_briefly<T: DeserializeOwned>(self: &Arc<Self>, node: NodeId, request: Request) -> Result<T> {
        if node != self.id {
            return self.caller.call_within(BRIEF, node, &request).await;
        }
        let answer = tokio::time::timeout(BRIEF, Box::pin(self.answer(request))).await.map_err(unavailable)?;
        Ok(bincode::deserialize(&answer?)?)
    }

    pub async fn reach(&self, commit: CommitNumber) -> Result<()> {
        let reached = tokio::time::timeout(PATIENCE, self.machine.until(|replica| replica.commit() >= commit)).await;
        reached.map_err(|_| unavailable(format_args!("node {} is behind the others", self.id)))
    }

    pub async fn answer(self: &Arc<Self>, request: Request) -> Result<Vec<u8>> {
        match request {
            Request::Raft(call) => call.answer(&self.raft).await,
            Request::Propose(proposal) => encode(&self.write_as_leader(proposal).await?),
            Request::ReadIndex => encode(&self.read_as_leader().await?),
            Request::Loads(leaves) => encode(&self.loads_of(&leaves)),
            Request::Stage(id, piece) => {
                let stage = self.in_background(move |member| {
                    let piece = piece.into_iter().map(|(stream, bytes)| Ok((stream, Segment::decode(&bytes)?)));
                    Ok(member.database.stage(id, piece.collect::<Result<_>>()?)?)
                });
                encode(&stage.await?)
            }
            Request::Status => encode(&self.status()?),
            Request::Samples(commit) => {
                self.reach(commit).await?;
                encode(&self.in_background(|member| Ok(member.take_samples())).await?)
            }
            Request::Count(commit, leaves) => {
                self.reach(commit).await?;
                encode(&self.in_background(move |member| member.count(&leaves)).await?)
            }
            Request::Ask(commit, question) => {
                self.reach(commit).await?;
                self.engines.answer_as_owner(self, question).await
            }
            Request::Settle(commit) => {
                self.reach(commit).await?;
                encode(&self.engines.finish_own_refreshes().await)
            }
            Request::Join(_) | Request::Probe { .. } | Request::Adopt { .. } => {
                Err(Error::internal("a member sent a stranger's request"))
            }
        }
    }
}

fn left() -> Error {
    Code::CannotConnectNow
        .error("this node has left its cluster")
        .hint("Connect to a member. ALTER CLUSTER ADD NODE there brings this node back, empty.")
}
