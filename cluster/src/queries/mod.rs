//! Runs this node's shard of the named queries, and its sessions' bare queries.
//!
//! A shard's messages go through Raft with the record of how far it has come, so every node delivers them in one order
//! and another node can go on from exactly there.

mod channels;
mod coverage;
mod follower;
mod mirror;
mod questions;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use stardb_continuous::{Engines, NamedQueries, Position, ProgressRecord, Runner};
use stardb_query::results::RunningQueries;
use stardb_storage::CommitNumber;
use stardb_types::{Error, Result};
use tokio::time::timeout;

pub(crate) use self::channels::ChannelRegistry;
use self::follower::Follower;
pub(crate) use self::questions::ShardRequest;
use self::questions::ShardResults;
use crate::raft::{Consensus, RETRY_DELAY};
use crate::reads::Reads;
use crate::rpc::{Handler, Request};
use crate::state::{Command, Lease, ReplicatedState, Shard};

/// Waits until a node has applied a commit, and has done the refreshes that are then due.
#[derive(Serialize, Deserialize)]
pub(crate) struct RefreshRequest(CommitNumber);

impl Request for RefreshRequest {
    const NAME: &str = "refresh";
    type Reply = ();
}

/// A shard's engine and what feeds it.
#[derive(Clone)]
struct RunningShard {
    lease: Lease,
    runner: Arc<Runner>,
    follower: Arc<Follower>,
}

pub(crate) struct ClusterQueries {
    consensus: Arc<Consensus>,
    reads: Arc<Reads>,
    engines: Arc<Engines>,
    shard: Mutex<Option<RunningShard>>,
    has_failed_to_start: AtomicBool,
}

impl ClusterQueries {
    pub fn new(consensus: Arc<Consensus>, reads: Arc<Reads>, engines: Arc<Engines>) -> Arc<Self> {
        Arc::new(Self { consensus, reads, engines, shard: Mutex::default(), has_failed_to_start: false.into() })
    }

    pub fn results(self: &Arc<Self>) -> Arc<dyn RunningQueries> {
        Arc::new(ShardResults(self.clone()))
    }

    /// Starts this node's shard at the oldest position of its queries.
    fn start_shard(self: &Arc<Self>, lease: Lease) -> Result<RunningShard> {
        let mut replica = self.consensus.machine.lock();
        replica.compact();
        let shards = replica.state.shards.clone();
        let oldest = shards.oldest_on(lease.node).filter(|_| shards.is_current(lease));
        let Position { commit, time } = oldest.ok_or_else(moving)?;
        let progress = ProgressRecord { commit, time, ..replica.state.progress.clone() };
        let follower = self.follower(Some(lease), &replica, commit)?;
        drop(replica);
        let assignment = Box::new(Shard { node: lease.node, shards });
        let named = NamedQueries { progress, log: Some(follower.progress_log()), assignment: Some(assignment) };
        let runner = self.engines.start(follower.clone(), follower.snapshot(), Some(named))?;
        Ok(RunningShard { lease, runner, follower })
    }

    fn follower(
        self: &Arc<Self>,
        lease: Option<Lease>,
        replica: &ReplicatedState,
        after: CommitNumber,
    ) -> Result<Arc<Follower>> {
        let targets = self.engines.targets().clone();
        Follower::new(&self.consensus, &self.reads, self.results(), targets, lease, replica, after)
    }

    /// Starts an engine for bare queries at the latest commit.
    fn start_bare_engine(self: &Arc<Self>) -> Result<Arc<Runner>> {
        let replica = self.consensus.machine.lock();
        let follower = self.follower(None, &replica, replica.last_commit())?;
        drop(replica);
        self.engines.start(follower.clone(), follower.snapshot(), None)
    }

    /// Has the engine of a node that was alone until now follow the cluster's commits.
    pub fn adopt_engines(self: &Arc<Self>, runners: Vec<Arc<Runner>>) {
        for runner in runners {
            runner.switch_source(|needs| {
                let replica = self.consensus.machine.lock();
                let follower = self.follower(None, &replica, replica.state.founding_commit)?;
                drop(replica);
                follower.fetch(needs)?;
                Ok(follower)
            });
        }
    }

    /// The runner for a new bare query. Never the shard's: that engine restarts after a failure, which a bare query
    /// would not survive.
    pub fn bare_runner(self: &Arc<Self>) -> Result<Arc<Runner>> {
        let running = self.engines.all().into_iter().rfind(|runner| runner.source().takes_bare_queries());
        running.map_or_else(|| self.start_bare_engine(), Ok)
    }

    /// This node's shard, if it runs under a lease.
    fn shard_for(&self, lease: Lease) -> Option<RunningShard> {
        self.shard.lock().clone().filter(|shard| shard.lease == lease)
    }

    fn replace_shard(&self, next: Option<RunningShard>) {
        let runner = next.as_ref().map(|shard| shard.runner.clone());
        let deposed = (std::mem::replace(&mut *self.shard.lock(), next), self.engines.replace_named(runner));
        if deposed.1.is_some() {
            // Dropping an engine may take a while.
            self.consensus.tasks.spawn_blocking(move || drop(deposed));
        }
    }

    /// Starts this node's shard whenever it gets a new lease, and drops the engine of the lease before.
    pub async fn supervise(self: &Arc<Self>) {
        let Consensus { id, machine, .. } = &*self.consensus;
        let mut last_logged = None;
        loop {
            let lease = machine.lock().state.shards.lease_of(*id);
            match lease.and_then(|lease| self.shard_for(lease)) {
                None => {
                    self.replace_shard(None);
                    match lease.map(|lease| self.start_shard(lease)) {
                        Some(Ok(shard)) => self.replace_shard(Some(shard)),
                        Some(Err(error)) if std::mem::replace(&mut last_logged, lease) != lease => {
                            tracing::error!(%error, "the continuous queries cannot start here, which will be tried again");
                        }
                        _ => {}
                    }
                }
                // The engine could not reach some rows or send some messages, so it restarts from its last progress
                // record.
                Some(shard) if shard.runner.source().has_failed() => {
                    let renewed = machine.until(|replica| !replica.state.shards.is_current(shard.lease));
                    if timeout(10 * RETRY_DELAY, renewed).await.is_err() {
                        _ = self.consensus.propose(Command::Restart(shard.lease)).await;
                    }
                }
                Some(_) => {}
            }
            self.has_failed_to_start.store(lease.is_some() && self.engines.named().is_none(), Ordering::Relaxed);
            _ = timeout(10 * RETRY_DELAY, machine.until(|replica| replica.state.shards.lease_of(*id) != lease)).await;
        }
    }

    /// Whether this node is to run a shard and does not.
    pub fn fails_to_start(&self) -> bool {
        self.has_failed_to_start.load(Ordering::Relaxed)
    }

    /// Returns once all nodes have done the refreshes that are due. Their messages have then reached the listeners
    /// here.
    pub async fn finish_refreshes(self: &Arc<Self>) -> Result<()> {
        let commit = self.consensus.machine.lock().last_commit();
        let nodes = self.consensus.machine.lock().state.up_nodes();
        self.finish_named_refreshes().await?;
        join_all(nodes.into_iter().map(|node| self.consensus.call(node, RefreshRequest(commit), self))).await;
        Ok(())
    }
}

impl Handler<RefreshRequest> for ClusterQueries {
    async fn handle(self: &Arc<Self>, RefreshRequest(commit): RefreshRequest) -> Result<()> {
        self.consensus.wait_for_commit(commit).await?;
        self.engines.finish_refreshes().await;
        Ok(())
    }
}

fn moving() -> Error {
    Error::unavailable("the continuous queries are moving to another node")
}
