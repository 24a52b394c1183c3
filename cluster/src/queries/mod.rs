//! Where a cluster runs its continuous queries, and how a statement reaches them.
//!
//! One node, the owner, runs the named queries. Its messages go through Raft with the record of how far it has come, so
//! every node delivers them in one order and another owner can go on from exactly there. A bare query runs on the node
//! of its session.

mod channels;
mod follower;
mod mirror;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::join_all;
use openraft::type_config::alias::LogIdOf;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use stardb_continuous::{Engine, Engines, ProgressRecord, Runner};
use stardb_query::results::{Message, QueryReport, QueryResult, RunningQueries};
use stardb_storage::{CommitNumber, ObjectId, Snapshot};
use stardb_types::{Error, Result};
use tokio::time::{Instant, sleep, timeout};

pub(crate) use self::channels::ChannelRegistry;
use self::follower::Follower;
use crate::raft::{CLUSTER_TIMEOUT, Consensus, RETRY_DELAY};
use crate::reads::Reads;
use crate::rpc::{Handler, Request};
use crate::state::{Command, Owner, RaftTypes};

/// What the owner is asked of the named queries.
#[derive(Clone, Serialize, Deserialize)]
enum Question {
    Answer(ObjectId),
    Reports(Option<Vec<ObjectId>>),
    Profile(ObjectId),
    Messages(Vec<ObjectId>, u64),
    /// The owner replies once the refreshes that are due have been done.
    FinishRefreshes,
    WholeProgress,
}

/// Asks the owner, once it has applied a commit. The reply has the owner's last applied Raft entry and the encoded
/// answer.
#[derive(Serialize, Deserialize)]
pub(crate) struct OwnerRequest(CommitNumber, Question);

impl Request for OwnerRequest {
    const NAME: &str = "owner";
    type Reply = (Option<LogIdOf<RaftTypes>>, ByteBuf);
}

/// Waits until a node has applied a commit, and has done the refreshes that are then due.
#[derive(Serialize, Deserialize)]
pub(crate) struct RefreshRequest(CommitNumber);

impl Request for RefreshRequest {
    const NAME: &str = "refresh";
    type Reply = ();
}

fn encode(value: &impl Serialize) -> Result<ByteBuf> {
    Ok(bincode::serialize(value)?.into())
}

pub(crate) struct ClusterQueries {
    consensus: Arc<Consensus>,
    reads: Arc<Reads>,
    engines: Arc<Engines>,
    /// The term of the named queries' engine, while there is one on this node. The lock is held while the engine is
    /// replaced.
    running: Mutex<Option<Owner>>,
    has_failed_to_start: AtomicBool,
}

impl ClusterQueries {
    pub fn new(consensus: Arc<Consensus>, reads: Arc<Reads>, engines: Arc<Engines>) -> Arc<Self> {
        Arc::new(Self { consensus, reads, engines, running: Mutex::default(), has_failed_to_start: false.into() })
    }

    pub fn results(self: &Arc<Self>) -> Arc<dyn RunningQueries> {
        Arc::new(OwnerResults(self.clone()))
    }

    /// The owner's engine starts where the last progress record says. An engine for bare queries starts at the latest
    /// commit.
    fn start_engine(self: &Arc<Self>, owner: Option<Owner>) -> Result<Arc<Runner>> {
        let mut replica = self.consensus.machine.lock();
        let progress = owner.map(|_| {
            replica.compact();
            replica.state.progress.clone()
        });
        let after = progress.as_ref().map_or(replica.last_commit(), |progress| progress.commit);
        let follower = Follower::new(&self.consensus, &self.reads, self.results(), owner, &replica, after)?;
        drop(replica);
        self.engines.start(
            follower.clone(),
            follower.snapshot(),
            progress.map(|progress| (progress, follower.progress_log())),
        )
    }

    /// Has the engine of a node that was alone until now follow the cluster's commits.
    pub fn adopt_engines(self: &Arc<Self>, runners: Vec<Arc<Runner>>) {
        for runner in runners {
            runner.switch_source(|needs| {
                let replica = self.consensus.machine.lock();
                let follower = Follower::new(
                    &self.consensus,
                    &self.reads,
                    self.results(),
                    None,
                    &replica,
                    replica.state.founding_commit,
                )?;
                drop(replica);
                follower.fetch(needs)?;
                Ok(follower)
            });
        }
    }

    /// The runner for a new bare query. Never the owner's: that engine restarts after a failure, which a bare query
    /// would not survive.
    pub fn bare_runner(self: &Arc<Self>) -> Result<Arc<Runner>> {
        let running = self.engines.all().into_iter().rfind(|runner| runner.source().takes_bare_queries());
        running.map_or_else(|| self.start_engine(None), Ok)
    }

    /// The runner of the named queries, if it is on this node and of the present term.
    fn runner_for(&self, owner: Owner) -> Option<Arc<Runner>> {
        let running = self.running.lock();
        self.engines.named().filter(|_| *running == Some(owner))
    }

    fn replace_runner(&self, next: Option<(Owner, Arc<Runner>)>) {
        let mut running = self.running.lock();
        let (owner, runner) = next.unzip();
        *running = owner;
        if let Some(deposed) = self.engines.replace_named(runner) {
            // Dropping an engine may take a while.
            self.consensus.tasks.spawn_blocking(move || drop(deposed));
        }
    }

    /// Starts the named queries whenever this node becomes their owner, and drops them when it is no longer.
    pub async fn supervise(self: &Arc<Self>) {
        let Consensus { id, machine, .. } = &*self.consensus;
        let mut last_logged = None;
        loop {
            let owner = machine.lock().state.owner;
            match self.runner_for(owner) {
                None => {
                    self.replace_runner(None);
                    match (owner.node == *id).then(|| self.start_engine(Some(owner))) {
                        Some(Ok(runner)) => self.replace_runner(Some((owner, runner))),
                        Some(Err(error)) if last_logged.replace(owner) != Some(owner) => {
                            tracing::error!(%error, "the continuous queries cannot start here, which will be tried again");
                        }
                        _ => {}
                    }
                }
                // The engine could not reach some rows or send some messages, so it restarts from its last progress
                // record.
                Some(runner) if runner.source().has_failed() => {
                    sleep(10 * RETRY_DELAY).await;
                    if machine.lock().state.owner == owner {
                        _ = self.consensus.propose(Command::SetOwner(*id)).await;
                    }
                }
                Some(_) => {}
            }
            self.has_failed_to_start.store(owner.node == *id && self.engines.named().is_none(), Ordering::Relaxed);
            _ = timeout(10 * RETRY_DELAY, machine.until(|replica| replica.state.owner != owner)).await;
        }
    }

    /// Whether this node is to run the named queries and does not.
    pub fn fails_to_start(&self) -> bool {
        self.has_failed_to_start.load(Ordering::Relaxed)
    }

    /// Asks the current owner, and waits until the messages that it had sent have reached this node's listeners.
    async fn ask<T: DeserializeOwned>(self: &Arc<Self>, question: Question) -> Result<T> {
        let machine = &self.consensus.machine;
        let commit = machine.lock().last_commit();
        let deadline = Instant::now() + CLUSTER_TIMEOUT;
        loop {
            let owner = machine.lock().state.owner.node;
            match self.consensus.call(owner, OwnerRequest(commit, question.clone()), self).await {
                Err(error) if error.is_unavailable() && Instant::now() < deadline => sleep(RETRY_DELAY).await,
                Err(error) => return Err(error),
                Ok((sent, answer)) => {
                    _ = timeout(CLUSTER_TIMEOUT, machine.until(|replica| replica.state.applied >= sent)).await;
                    return Ok(bincode::deserialize(&answer)?);
                }
            }
        }
    }

    /// The database as of one commit, and all that its named queries need to go on from there.
    pub async fn snapshot_with_progress(self: &Arc<Self>) -> Result<(Arc<Snapshot>, ProgressRecord)> {
        let Consensus { machine, database, .. } = &*self.consensus;
        let _keeps_later_commits = database.feed().cursor_after(machine.lock().last_commit());
        let progress: ProgressRecord = self.ask(Question::WholeProgress).await?;
        self.consensus.wait_for_commit(progress.commit).await?;
        let snapshot = machine.lock().history.snapshot(progress.commit);
        Ok((snapshot.ok_or_else(|| Error::unavailable("this node has fallen behind its cluster"))?, progress))
    }

    /// Returns once all nodes have done the refreshes that are due. Their messages have then reached the listeners
    /// here.
    pub async fn finish_refreshes(self: &Arc<Self>) -> Result<()> {
        let commit = self.consensus.machine.lock().last_commit();
        let nodes = self.consensus.machine.lock().state.up_nodes();
        self.ask::<()>(Question::FinishRefreshes).await?;
        join_all(nodes.into_iter().map(|node| self.consensus.call(node, RefreshRequest(commit), self))).await;
        Ok(())
    }
}

impl Handler<OwnerRequest> for ClusterQueries {
    async fn handle(
        self: &Arc<Self>,
        OwnerRequest(commit, question): OwnerRequest,
    ) -> Result<(Option<LogIdOf<RaftTypes>>, ByteBuf)> {
        let consensus = &self.consensus;
        consensus.wait_for_commit(commit).await?;
        let owner = consensus.machine.lock().state.owner;
        let runner = self
            .runner_for(owner)
            .ok_or_else(|| Error::unavailable("the continuous queries are moving to another node"))?;
        // A query that is evaluated anew may still be at its first result.
        let is_starting =
            consensus.in_background(&runner, |runner| runner.when_current(|engine| engine.lacks_results())).await?;
        if is_starting || matches!(question, Question::FinishRefreshes) {
            runner.finish_refreshes().await?;
        }
        let answer = move |runner: &Arc<Runner>| match question {
            Question::Answer(id) => encode(&runner.answer(id)?.map(|answer| answer?.encode().map(ByteBuf::from))),
            Question::Reports(queries) => encode(&runner.when_current(|engine| engine.reports(queries.as_deref()))?),
            Question::Profile(id) => encode(&runner.profile(id)?),
            Question::Messages(queries, first) => encode(&runner.messages(&queries, first)?),
            Question::WholeProgress => encode(&runner.when_current(Engine::whole_progress)??),
            Question::FinishRefreshes => encode(&runner.when_current(|_| ())?),
        };
        let answer = consensus.in_background(&runner, answer).await;
        // A failed engine's answer may rest on progress that is not in Raft's log, and could differ after the restart.
        if runner.source().has_failed() {
            return Err(Error::unavailable("the continuous queries are starting again"));
        }
        Ok((consensus.machine.lock().state.applied, answer?))
    }
}

impl Handler<RefreshRequest> for ClusterQueries {
    async fn handle(self: &Arc<Self>, RefreshRequest(commit): RefreshRequest) -> Result<()> {
        self.consensus.wait_for_commit(commit).await?;
        self.engines.finish_refreshes().await;
        Ok(())
    }
}

/// The results of the named queries, from whichever node owns them.
struct OwnerResults(Arc<ClusterQueries>);

impl OwnerResults {
    fn ask<T: DeserializeOwned>(&self, question: Question) -> Result<T> {
        self.0.consensus.block_on(self.0.ask(question))
    }
}

impl RunningQueries for OwnerResults {
    fn latest_result(&self, query: ObjectId) -> Option<Result<Arc<QueryResult>>> {
        match self.ask::<Option<Result<ByteBuf>>>(Question::Answer(query)) {
            Ok(answer) => answer.map(|bytes| QueryResult::decode(&bytes?).map(Arc::new)),
            Err(error) => Some(Err(error)),
        }
    }

    fn reports(&self, queries: Option<&[ObjectId]>) -> Result<Vec<QueryReport>> {
        // As on a lone node, the session's bare queries have then caught up too.
        self.0.engines.all().iter().for_each(|runner| _ = runner.when_current(|_| ()));
        self.ask(Question::Reports(queries.map(Vec::from)))
    }

    fn profile(&self, query: ObjectId) -> Result<Vec<String>> {
        self.ask(Question::Profile(query))
    }

    fn messages(&self, queries: &[ObjectId], first: u64) -> Result<Vec<(ObjectId, Arc<Message>)>> {
        self.ask(Question::Messages(queries.to_vec(), first))
    }
}
