//! Gets commands agreed, each at most once, and catches up with what has been agreed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use openraft::ReadPolicy;
use openraft::async_runtime::watch::WatchReceiver;
use stardb_storage::Micros;
use stardb_types::{Code, Error, Result};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{Member, PATIENCE, RETRY, left};
use crate::peer::{Request, unavailable};
use crate::placement::NodeId;
use crate::state::{Command, Outcome, Proposal, Ticket};

/// How long one node is asked for the leader's index.
const READ_TIME: Duration = Duration::from_secs(1);

/// Lets the statements that wait together share one question to the leader.
#[derive(Default)]
pub(super) struct Barrier {
    begun: AtomicU64,
    /// The last round that has ended, and its error.
    ended: tokio::sync::Mutex<(u64, Option<Error>)>,
}

fn no_quorum() -> Error {
    unavailable("this node cannot reach a majority of the cluster")
        .hint("star.nodes shows what it knows of the others.")
}

pub(crate) fn in_doubt() -> Error {
    Code::TransactionResolutionUnknown
        .error("this node does not know whether the change was committed")
        .hint("Look for its effects before you repeat it.")
}

impl Member {
    pub(super) fn leader(&self) -> Option<NodeId> {
        let metrics = self.raft.server_metrics();
        let metrics = metrics.borrow_watched();
        let leader = metrics.current_leader?;
        metrics.membership_config.membership().get_node(&leader).inspect(|node| self.caller.learn(leader, &node.addr));
        Some(leader)
    }

    /// Gives up on something that the leader is to do when there is another.
    async fn while_leading<T>(&self, leader: NodeId, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut metrics = self.raft.server_metrics();
        let deposed = async {
            while metrics.borrow_watched().current_leader == Some(leader) && metrics.changed().await.is_ok() {}
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            () = deposed => Err(unavailable("the leader has changed")),
        }
    }

    /// The index of all that has been acknowledged, and the cluster's clock.
    pub(super) async fn read_as_leader(&self) -> Result<(u64, Micros)> {
        let read = match self.raft.get_read_linearizer(ReadPolicy::LeaseRead).await {
            Ok(read) => read,
            Err(_) => self.raft.get_read_linearizer(ReadPolicy::ReadIndex).await.map_err(unavailable)?,
        };
        Ok((read.read_log_id().index(), self.database.clock().now()))
    }

    /// Says whether it has taken the proposal, and then that has been committed.
    pub(super) async fn write_as_leader(&self, proposal: Proposal) -> Result<bool> {
        if !self.raft.is_leader() {
            return Ok(false);
        }
        let proposal = Proposal { time: self.database.clock().now(), ..proposal };
        self.raft.client_write(proposal).await.map(|_| true).map_err(unavailable)
    }

    async fn read_index(&self, attempt: usize) -> Result<(u64, Micros)> {
        match self.leader() {
            Some(leader) if leader == self.id => self.while_leading(leader, self.read_as_leader()).await,
            Some(leader) => self.while_leading(leader, self.caller.call(leader, &Request::ReadIndex)).await,
            // A node that has been removed hears of no leader, and learns why by asking the others.
            None => {
                let other = self
                    .machine
                    .lock()
                    .state
                    .seats
                    .keys()
                    .copied()
                    .filter(|node| *node != self.id)
                    .cycle()
                    .nth(attempt);
                self.caller.call_within(4 * RETRY, other.ok_or_else(no_quorum)?, &Request::ReadIndex).await
            }
        }
    }

    /// Sets the clock by the leader's, and gives the leader's index.
    pub(super) async fn ask_leader(&self, attempt: usize) -> Option<u64> {
        let asked = Instant::now();
        let (index, time) = timeout(READ_TIME, self.read_index(attempt)).await.ok()?.ok()?;
        if !self.raft.is_leader() {
            self.database.clock().synchronize(time, asked.elapsed());
        }
        Some(index)
    }

    /// Returns once this node has applied all that any node had acknowledged at the call.
    pub(super) async fn catch_up(&self) -> Result<()> {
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
                    sleep(RETRY).await;
                }
            };
            // Once the majority is known to be lost, nobody waits long for it.
            let time = if ended.1.is_some() { READ_TIME } else { PATIENCE };
            let caught_up = timeout(time, self.caller.left.run_until_cancelled(work)).await;
            *ended = (round, caught_up.map_or(Some(no_quorum()), |done| done.is_none().then(left)));
        }
        ended.1.clone().map_or(Ok(()), Err)
    }

    /// What a statement does first.
    pub async fn barrier(&self) -> Result<()> {
        self.catch_up().await?;
        let deadline = Instant::now() + PATIENCE;
        while !self.has_started.load(Ordering::Acquire) {
            timeout_at(deadline, sleep(RETRY / 10)).await.map_err(|_| no_quorum())?;
        }
        Ok(())
    }

    pub(super) async fn start_generation(&self, has_restarted: bool) {
        while self.catch_up().await.is_err() || self.propose(Command::Fence { has_restarted }).await.is_err() {
            sleep(RETRY).await;
        }
        self.give_up_lost_cells().await;
        self.has_started.store(true, Ordering::Release);
    }

    pub(super) fn ticket(&self) -> Ticket {
        let number = self.last_ticket.fetch_add(1, Ordering::Relaxed);
        Ticket { node: self.id, generation: self.machine.lock().generation(), number }
    }

    /// Hands a proposal to the leader. `None` means that it certainly has not got there.
    async fn submit(&self, ticket: Ticket, command: &Arc<Command>) -> Option<Result<()>> {
        let (leader, proposal) = (self.leader()?, Proposal { ticket, time: 0, command: command.clone() });
        let taken = match leader == self.id {
            true => self.while_leading(leader, self.write_as_leader(proposal)).await,
            false => self.while_leading(leader, self.caller.call(leader, &Request::Propose(proposal))).await,
        };
        taken.map(|is_taken| is_taken.then_some(())).transpose()
    }

    /// Ends a generation of this node, and with it every proposal and piece that has not been committed.
    pub(super) async fn fence(&self, generation: u64) {
        let command = Arc::new(Command::Fence { has_restarted: false });
        let submit = async {
            loop {
                self.submit(Ticket { generation, ..self.ticket() }, &command).await;
                sleep(RETRY).await;
            }
        };
        tokio::select! {
            biased;
            () = self.machine.until(|replica| replica.generation() != generation) => {}
            () = submit => {}
        }
    }

    /// Proposes a command under a ticket, and gives its outcome here.
    pub(super) async fn attempt(&self, ticket: Ticket, command: &Arc<Command>) -> Result<Outcome> {
        let (waiter, outcome) = oneshot::channel();
        match self.machine.lock() {
            replica if replica.generation() != ticket.generation => return Ok(Outcome::Void),
            mut replica => replica.waiters.insert(ticket.number, waiter),
        };
        let mut is_in_doubt = false;
        let push = async {
            let submitted = loop {
                is_in_doubt = true;
                match self.submit(ticket, command).await {
                    Some(submitted) => break submitted,
                    None => is_in_doubt = false,
                }
                sleep(RETRY).await;
            };
            if submitted.is_err() {
                self.fence(ticket.generation).await;
            }
            std::future::pending().await
        };
        // A large entry takes its time.
        let time = PATIENCE + Duration::from_secs(command.bytes() as u64 >> 20);
        let outcome = tokio::select! {
            biased;
            outcome = outcome => outcome.ok(),
            () = self.caller.left.cancelled() => None,
            () = sleep(time) => None,
            () = push => None,
        };
        outcome.ok_or_else(|| {
            self.needs_fence.store(true, Ordering::Relaxed);
            match is_in_doubt {
                false => no_quorum(),
                true => in_doubt().detail("It has lost touch with its cluster."),
            }
        })
    }

    /// Proposes a command until it has been applied. It is never void.
    pub async fn propose(&self, command: Command) -> Result<Outcome> {
        let command = Arc::new(command);
        loop {
            match self.attempt(self.ticket(), &command).await? {
                _ if self.machine.lock().state.has_left(self.id) => return Err(left()),
                Outcome::Void => {}
                Outcome::Refused(error) => return Err(error),
                outcome => return Ok(outcome),
            }
        }
    }
}
