//! Gets commands agreed, each at most once, and catches up with what has been agreed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use openraft::async_runtime::watch::WatchReceiver;
use openraft::errors::Fatal;
use openraft::{BasicNode, ReadPolicy};
use serde::{Deserialize, Serialize};
use stardb_storage::{CommitNumber, Database, Micros, vital};
use stardb_types::{Cause, Code, Error, Result};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::network::Network;
use super::{LogStore, Raft, StateMachine, config};
use crate::placement::NodeId;
use crate::rpc::{Caller, Handler, Peers, Request};
use crate::state::{Command, Proposal, ProposalId, ProposalOutcome};

/// How long a statement waits for a leader or a copy, which is well above what a failover takes.
pub(crate) const CLUSTER_TIMEOUT: Duration = Duration::from_secs(10);

const BRIEF_CALL_TIME: Duration = Duration::from_secs(2);

/// The pause before something is tried again.
pub(crate) const RETRY_DELAY: Duration = Duration::from_millis(50);

/// How long one node is asked for the leader's index.
const READ_TIME: Duration = Duration::from_secs(1);

const REPORT_EVERY: Duration = Duration::from_secs(1);

/// Lets the statements that wait together share one read-index request to the leader.
#[derive(Default)]
struct Barrier {
    begun: AtomicU64,
    /// The last round that has ended, and its error.
    ended: tokio::sync::Mutex<(u64, Option<Error>)>,
}

fn no_quorum() -> Error {
    Error::unavailable("this node cannot reach a majority of the cluster")
        .hint("star.nodes shows what it knows of the others.")
}

pub(crate) fn in_doubt() -> Error {
    Code::TransactionResolutionUnknown
        .error("this node does not know whether the change was committed")
        .hint("Look for its effects before you repeat it.")
}

pub(crate) fn left_cluster_error() -> Error {
    Error::unavailable("this node has left its cluster")
        .hint("Connect to a member. ALTER CLUSTER ADD NODE there brings this node back, empty.")
}

/// Asks the leader for the index of all that has been acknowledged, and for the cluster's time.
#[derive(Serialize, Deserialize)]
pub(crate) struct ReadIndexRequest;

impl Request for ReadIndexRequest {
    const NAME: &str = "read-index";
    type Reply = (u64, Micros);
}

/// The reply says whether the receiver is the leader, and then the proposal has been committed.
#[derive(Serialize, Deserialize)]
pub(crate) struct ProposeRequest(Proposal);

impl Request for ProposeRequest {
    const NAME: &str = "propose";
    type Reply = bool;
}

/// A member's way to the agreed state and to the other members.
pub(crate) struct Consensus {
    pub id: NodeId,
    pub machine: StateMachine,
    pub database: Arc<Database>,
    pub raft: Arc<Raft>,
    pub caller: Caller,
    /// The runtime for the cluster's work, on which no query computes.
    pub tasks: Handle,
    barrier: Barrier,
    last_proposal: AtomicU64,
    /// Whether this node has caught up and fenced off what it did before a restart.
    has_started: AtomicBool,
    /// Whether a proposal or some staged rows of this generation have been abandoned.
    needs_fence: AtomicBool,
}

impl Consensus {
    /// Starts Raft on a state that is durable. `address` is what the others dial.
    pub async fn start(
        peers: &Arc<Peers>,
        address: &str,
        log: LogStore,
        machine: StateMachine,
        database: Arc<Database>,
    ) -> Result<Arc<Self>> {
        let id = machine.lock().id;
        let cluster = machine.lock().state.cluster;
        let members = machine.clone();
        let look_up = move |node| members.lock().state.nodes.get(&node).map(|entry| entry.address.clone());
        let caller = Caller::new(peers.clone(), cluster, id, Arc::new(look_up));
        let raft = Raft::new(id, config()?, Network(caller.clone()), log, machine.clone());
        let raft = peers.tasks.spawn(raft).await.map_err(Error::internal)?.map_err(Error::internal)?;
        // Only a founder has applied nothing.
        if machine.lock().state.applied.is_none() && !raft.is_initialized().await.map_err(Error::internal)? {
            raft.initialize(BTreeMap::from([(id, BasicNode::new(address))])).await.map_err(Error::internal)?;
        }
        Ok(Arc::new(Self {
            id,
            machine,
            database,
            raft: Arc::new(raft),
            caller,
            tasks: peers.tasks.clone(),
            barrier: Barrier::default(),
            // The proposals of an earlier run may still be on their way.
            last_proposal: AtomicU64::new(rand::random::<u64>() >> 1),
            has_started: AtomicBool::new(false),
            needs_fence: AtomicBool::new(false),
        }))
    }

    pub fn has_left(&self) -> bool {
        self.caller.left.is_cancelled()
    }

    /// Waits for a future on a thread that may block. The wait can be interrupted.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        stardb_functions::long_work::block_on(&self.tasks, future)
    }

    /// Awaits `work`, but fails once the cluster marks `node` as down or this node cannot reach a majority.
    pub async fn unless_down<T>(&self, node: NodeId, work: impl Future<Output = Result<T>>) -> Result<T> {
        let lost = async {
            loop {
                tokio::time::sleep(5 * RETRY_DELAY).await;
                self.catch_up().await?;
                if node != self.id && !self.machine.lock().state.is_up(node) {
                    return Err(Error::unavailable(format_args!("node {node} is down")));
                }
            }
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            outcome = lost => outcome,
        }
    }

    pub async fn wait_for_commit(&self, commit: CommitNumber) -> Result<()> {
        let reached =
            tokio::time::timeout(CLUSTER_TIMEOUT, self.machine.until(|replica| replica.last_commit() >= commit)).await;
        reached.map_err(|_| Error::unavailable(format_args!("node {} is behind the others", self.id)))
    }

    /// Ends the process if Raft panics. After a disk error Raft only stops, as the database does.
    pub async fn watch_raft(&self) {
        let mut metrics = self.raft.server_metrics();
        while metrics.changed().await.is_ok() {}
        if let Err(Fatal::Panicked) = self.raft.is_initialized().await {
            vital::exit("Raft has panicked");
        }
    }

    /// If this node lacks rows that it had, removes it from the holders of all cells, so that it copies them anew.
    pub async fn give_up_lost_cells(&self) {
        while self.machine.lock().lacks_rows {
            match self.propose(Command::RowsLost).await {
                Err(error) if error.cause == Cause::RowsLost => vital::exit(error),
                Err(_) => sleep(RETRY_DELAY).await,
                Ok(_) => {}
            }
        }
    }

    /// Runs a component's long work on a thread of its own.
    pub async fn in_background<P: Send + Sync + 'static, T: Send + 'static>(
        &self,
        part: &Arc<P>,
        work: impl FnOnce(&Arc<P>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let part = part.clone();
        self.tasks.spawn_blocking(move || work(&part)).await.map_err(Error::internal)?
    }

    /// Calls a node, and waits for as long as it is up. If `node` is this node, `local` answers.
    pub async fn call<R: Request>(&self, node: NodeId, request: R, local: &Arc<impl Handler<R>>) -> Result<R::Reply> {
        if node == self.id {
            return Box::pin(local.handle(request)).await;
        }
        Box::pin(self.unless_down(node, self.caller.call(node, &request))).await
    }

    /// Like [`Self::call`], but with a short timeout.
    pub async fn call_briefly<R: Request>(
        &self,
        node: NodeId,
        request: R,
        local: &Arc<impl Handler<R>>,
    ) -> Result<R::Reply> {
        if node == self.id {
            return timeout(BRIEF_CALL_TIME, Box::pin(local.handle(request))).await.map_err(Error::unavailable)?;
        }
        self.caller.call_within(BRIEF_CALL_TIME, node, &request).await
    }

    /// Takes note that a proposal or some staged rows have been given up, so that this generation is ended soon.
    pub fn request_fence(&self) {
        self.needs_fence.store(true, Ordering::Relaxed);
    }

    /// Keeps telling the cluster what this node has lost or abandoned.
    pub async fn report_losses(&self) {
        loop {
            sleep(REPORT_EVERY).await;
            self.give_up_lost_cells().await;
            if self.needs_fence.swap(false, Ordering::Relaxed) {
                let generation = self.machine.lock().generation();
                self.fence(generation).await;
            }
        }
    }

    pub fn leader(&self) -> Option<NodeId> {
        let metrics = self.raft.server_metrics();
        let metrics = metrics.borrow_watched();
        let leader = metrics.current_leader?;
        if let Some(node) = metrics.membership_config.membership().get_node(&leader) {
            self.caller.remember_address(leader, &node.addr);
        }
        Some(leader)
    }

    /// Awaits `work`, but fails once `leader` is no longer the leader.
    async fn while_leading<T>(&self, leader: NodeId, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut metrics = self.raft.server_metrics();
        let deposed = async {
            while metrics.borrow_watched().current_leader == Some(leader) && metrics.changed().await.is_ok() {}
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            () = deposed => Err(Error::unavailable("the leader has changed")),
        }
    }

    async fn read_as_leader(&self) -> Result<(u64, Micros)> {
        let read = match self.raft.get_read_linearizer(ReadPolicy::LeaseRead).await {
            Ok(read) => read,
            Err(_) => self.raft.get_read_linearizer(ReadPolicy::ReadIndex).await.map_err(Error::unavailable)?,
        };
        Ok((read.read_log_id().index(), self.database.clock().now()))
    }

    async fn write_as_leader(&self, proposal: Proposal) -> Result<bool> {
        if !self.raft.is_leader() {
            return Ok(false);
        }
        let proposal = Proposal { time: self.database.clock().now(), ..proposal };
        self.raft.client_write(proposal).await.map(|_| true).map_err(Error::unavailable)
    }

    async fn read_index(&self, attempt: usize) -> Result<(u64, Micros)> {
        match self.leader() {
            Some(leader) if leader == self.id => self.while_leading(leader, self.read_as_leader()).await,
            Some(leader) => self.while_leading(leader, self.caller.call(leader, &ReadIndexRequest)).await,
            // A node that has been removed hears of no leader, and learns why by asking the others.
            None => {
                let other = self
                    .machine
                    .lock()
                    .state
                    .nodes
                    .keys()
                    .copied()
                    .filter(|node| *node != self.id)
                    .cycle()
                    .nth(attempt);
                self.caller.call_within(4 * RETRY_DELAY, other.ok_or_else(no_quorum)?, &ReadIndexRequest).await
            }
        }
    }

    /// Sets the clock by the leader's, and gives the leader's index.
    pub async fn ask_leader(&self, attempt: usize) -> Option<u64> {
        let asked = Instant::now();
        let (index, time) = timeout(READ_TIME, self.read_index(attempt)).await.ok()?.ok()?;
        if !self.raft.is_leader() {
            self.database.clock().synchronize(time, asked.elapsed());
        }
        Some(index)
    }

    /// Returns once this node has applied all that any node had acknowledged at the call.
    pub async fn catch_up(&self) -> Result<()> {
        let begun = self.barrier.begun.load(Ordering::SeqCst);
        let mut ended = self.barrier.ended.lock().await;
        if ended.0 <= begun {
            let round = self.barrier.begun.fetch_add(1, Ordering::SeqCst) + 1;
            let work = async {
                for attempt in 0.. {
                    if let Some(index) = self.ask_leader(attempt).await {
                        return self
                            .machine
                            .until(|replica| replica.state.applied.is_some_and(|applied| applied.index >= index))
                            .await;
                    }
                    sleep(RETRY_DELAY).await;
                }
            };
            // Once the majority is known to be lost, nobody waits long for it.
            let time = if ended.1.is_some() { READ_TIME } else { CLUSTER_TIMEOUT };
            let caught_up = timeout(time, self.caller.left.run_until_cancelled(work)).await;
            *ended = (round, caught_up.map_or(Some(no_quorum()), |done| done.is_none().then(left_cluster_error)));
        }
        ended.1.clone().map_or(Ok(()), Err)
    }

    /// The read barrier before a statement: catches up, and waits until this node has started its generation.
    pub async fn barrier(&self) -> Result<()> {
        self.catch_up().await?;
        let deadline = Instant::now() + CLUSTER_TIMEOUT;
        while !self.has_started.load(Ordering::Acquire) {
            timeout_at(deadline, sleep(RETRY_DELAY / 10)).await.map_err(|_| no_quorum())?;
        }
        Ok(())
    }

    pub async fn start_generation(&self, has_restarted: bool) {
        while self.catch_up().await.is_err() || self.propose(Command::Fence { has_restarted }).await.is_err() {
            sleep(RETRY_DELAY).await;
        }
        self.give_up_lost_cells().await;
        self.has_started.store(true, Ordering::Release);
    }

    pub fn new_proposal_id(&self) -> ProposalId {
        let number = self.last_proposal.fetch_add(1, Ordering::Relaxed);
        ProposalId { node: self.id, generation: self.machine.lock().generation(), number }
    }

    /// Hands a proposal to the leader. `None` means that the leader has certainly not accepted it.
    async fn submit(&self, proposal_id: ProposalId, command: &Arc<Command>) -> Option<Result<()>> {
        let leader = self.leader()?;
        let proposal = Proposal { id: proposal_id, time: 0, command: command.clone() };
        let taken = match leader == self.id {
            true => self.while_leading(leader, self.write_as_leader(proposal)).await,
            false => self.while_leading(leader, self.caller.call(leader, &ProposeRequest(proposal))).await,
        };
        taken.map(|is_taken| is_taken.then_some(())).transpose()
    }

    /// Ends a generation of this node, and with it every proposal and piece that has not been committed.
    pub async fn fence(&self, generation: u64) {
        let command = Arc::new(Command::Fence { has_restarted: false });
        let submit = async {
            loop {
                self.submit(ProposalId { generation, ..self.new_proposal_id() }, &command).await;
                sleep(RETRY_DELAY).await;
            }
        };
        tokio::select! {
            biased;
            () = self.machine.until(|replica| replica.generation() != generation) => {}
            () = submit => {}
        }
    }

    /// Proposes a command once, under `proposal_id`, and returns the outcome of applying it on this node.
    pub async fn propose_once(&self, proposal_id: ProposalId, command: &Arc<Command>) -> Result<ProposalOutcome> {
        let (waiter, outcome) = oneshot::channel();
        match self.machine.lock() {
            replica if replica.generation() != proposal_id.generation => return Ok(ProposalOutcome::Void),
            mut replica => replica.waiters.insert(proposal_id.number, waiter),
        };
        let mut is_in_doubt = false;
        let push = async {
            let submitted = loop {
                is_in_doubt = true;
                match self.submit(proposal_id, command).await {
                    Some(submitted) => break submitted,
                    None => is_in_doubt = false,
                }
                sleep(RETRY_DELAY).await;
            };
            if submitted.is_err() {
                self.fence(proposal_id.generation).await;
            }
            std::future::pending().await
        };
        // A large entry takes its time.
        let time = CLUSTER_TIMEOUT + Duration::from_secs(command.bytes() as u64 >> 20);
        let outcome = tokio::select! {
            biased;
            outcome = outcome => outcome.ok(),
            () = self.caller.left.cancelled() => None,
            () = sleep(time) => None,
            () = push => None,
        };
        outcome.ok_or_else(|| {
            self.request_fence();
            match is_in_doubt {
                false => no_quorum(),
                true => in_doubt().detail("It has lost touch with its cluster."),
            }
        })
    }

    /// Proposes a command until it has been applied. The outcome is never `Void`.
    pub async fn propose(&self, command: Command) -> Result<ProposalOutcome> {
        let command = Arc::new(command);
        loop {
            match self.propose_once(self.new_proposal_id(), &command).await? {
                _ if self.machine.lock().state.has_left(self.id) => return Err(left_cluster_error()),
                ProposalOutcome::Void => {}
                ProposalOutcome::Refused(error) => return Err(error),
                outcome => return Ok(outcome),
            }
        }
    }
}

impl Handler<ReadIndexRequest> for Consensus {
    async fn handle(self: &Arc<Self>, _: ReadIndexRequest) -> Result<(u64, Micros)> {
        self.read_as_leader().await
    }
}

impl Handler<ProposeRequest> for Consensus {
    async fn handle(self: &Arc<Self>, request: ProposeRequest) -> Result<bool> {
        self.write_as_leader(request.0).await
    }
}
