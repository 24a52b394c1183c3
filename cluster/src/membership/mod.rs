//! The leader's management of the nodes: which are up, which vote, which can run a shard, and which may leave.

mod clock;
mod readiness;
mod voters;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use openraft::async_runtime::watch::WatchReceiver;
use serde::{Deserialize, Serialize};
use stardb_storage::{CommitNumber, Micros, host_time};
use stardb_types::{Error, Result};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};

use self::clock::ClockReading;
pub(crate) use self::clock::follow_cluster_clock;
pub(crate) use self::voters::{MAX_VOTERS, reconcile_voters};
use crate::placement::NodeId;
use crate::raft::{CLUSTER_TIMEOUT, Consensus, RETRY_DELAY};
use crate::rpc::{Handler, Request};
use crate::state::{Command, Health};

const POLL_EVERY: Duration = Duration::from_millis(250);
/// A node is down when it has been silent this long, or its port has refused this many calls in a row.
const MAX_SILENCE: Duration = Duration::from_millis(1750);
const MAX_REFUSALS: usize = 3;
/// A node is up again when it answers and is at most this many commits behind the leader.
const MAX_LAG: u64 = 100;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct NodeStatus {
    /// The oldest commit that is still in the node's history.
    first: CommitNumber,
    latest: CommitNumber,
    host_time: Micros,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StatusRequest;

impl Request for StatusRequest {
    const NAME: &str = "status";
    type Reply = NodeStatus;
}

struct NodeWatch {
    answered: Instant,
    failures: usize,
    status: Option<NodeStatus>,
    clock: Option<ClockReading>,
    is_poll_pending: bool,
}

/// The failure detector. On the leader it polls all nodes, and on every node it reports that node's status.
pub(crate) struct Membership {
    pub consensus: Arc<Consensus>,
}

impl Membership {
    /// Fails if this node's disk or Raft has failed or it lacks rows, so that the leader marks it as down.
    pub fn status(&self) -> Result<NodeStatus> {
        self.consensus.database.check()?;
        self.consensus.raft.metrics().borrow_watched().running_state.clone().map_err(Error::unavailable)?;
        let replica = self.consensus.machine.lock();
        if replica.lacks_rows {
            return Err(Error::unavailable("this node lacks rows that it had"));
        }
        Ok(NodeStatus { first: replica.history.first().number, latest: replica.last_commit(), host_time: host_time() })
    }

    pub async fn watch_nodes(self: &Arc<Self>) {
        let mut watched = BTreeMap::<NodeId, NodeWatch>::new();
        let mut calls = FuturesUnordered::new();
        let mut rounds = interval(POLL_EVERY);
        let mut last_round = Instant::now();
        let mut skewed = BTreeSet::new();
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                Some((node, status, reading)) = calls.next() => {
                    if let Some(known) = watched.get_mut(&node) {
                        known.is_poll_pending = false;
                        known.clock = reading;
                        match status {
                            Ok(status) => {
                                known.answered = Instant::now();
                                known.failures = 0;
                                known.status = Some(status);
                            }
                            Err::<_, Error>(_) => known.failures += 1,
                        }
                    }
                    continue;
                }
                _ = rounds.tick() => {}
            }
            // If the leader itself has stalled, the time since the others last answered says nothing about them.
            let is_outdated = !self.consensus.raft.is_leader() || last_round.elapsed() > MAX_SILENCE / 2;
            last_round = Instant::now();
            if is_outdated {
                watched.clear();
                calls.clear();
            }
            if !self.consensus.raft.is_leader() {
                continue;
            }
            let nodes: Vec<_> = self.consensus.machine.lock().state.nodes.keys().copied().collect();
            watched.retain(|node, _| nodes.contains(node));
            for node in nodes {
                let fresh = || NodeWatch {
                    answered: Instant::now(),
                    failures: 0,
                    status: None,
                    clock: None,
                    is_poll_pending: false,
                };
                let known = watched.entry(node).or_insert_with(fresh);
                if !known.is_poll_pending {
                    known.is_poll_pending = true;
                    calls.push(self.ask_status(node));
                }
            }
            let readings = watched.iter().filter_map(|(node, known)| Some((*node, known.clock?)));
            clock::set_cluster_clock(&self.consensus, &readings.collect(), &mut skewed);
            if let Some(command) = self.next_command(&watched) {
                _ = self.consensus.propose(command).await;
            }
        }
    }

    async fn ask_status(self: &Arc<Self>, node: NodeId) -> (NodeId, Result<NodeStatus>, Option<ClockReading>) {
        let asked = std::time::Instant::now();
        let status = self.consensus.call_briefly(node, StatusRequest, self).await;
        let answered = std::time::Instant::now();
        let reading = status.as_ref().ok().map(|status| ClockReading { time: status.host_time, asked, answered });
        (node, status, reading)
    }

    fn next_command(&self, watched: &BTreeMap<NodeId, NodeWatch>) -> Option<Command> {
        let replica = self.consensus.machine.lock();
        let state = &replica.state;
        let mut changes = Vec::new();
        for (node, entry, known) in
            watched.iter().filter_map(|(node, known)| Some((*node, state.nodes.get(node)?, known)))
        {
            let is_silent = known.answered.elapsed() > MAX_SILENCE || known.failures >= MAX_REFUSALS;
            let is_current = known.status.is_some_and(|status| {
                status.latest.0 + MAX_LAG
                    >= watched
                        .get(&self.consensus.id)
                        .and_then(|leader| leader.status)
                        .map_or(u64::MAX, |leader| leader.latest.0)
            });
            match entry.health {
                Health::Up if is_silent && node != self.consensus.id => changes.push((node, false)),
                Health::Joining if known.answered.elapsed() > 3 * CLUSTER_TIMEOUT => changes.push((node, false)),
                Health::Joining | Health::Down if !is_silent && known.failures == 0 && is_current => {
                    changes.push((node, true))
                }
                _ => {}
            }
        }
        if !changes.is_empty() {
            tracing::info!(?changes, "nodes are up or down");
            return Some(Command::SetHealth(changes));
        }
        let can_run = |node: NodeId| state.is_up(node) && !state.nodes[&node].is_leaving;
        state.shards.leases().find_map(|lease| {
            let oldest = state.shards.oldest_on(lease.node)?.commit;
            let has_history = |node: &NodeId| Some(watched.get(node)?.status?.first <= oldest);
            if can_run(lease.node) && has_history(&lease.node) != Some(false) {
                return None;
            }
            // A node without a shard has no queries to start anew.
            let successors = watched.keys().filter(|node| can_run(**node) && has_history(node) == Some(true));
            let successor = successors.min_by_key(|node| state.shards.lease_of(**node).is_some())?;
            Some(Command::HandOver(lease, *successor))
        })
    }

    /// Returns once a node's data has moved and it is a member no more.
    pub async fn drop_node(&self, node: NodeId) -> Result<()> {
        self.consensus.propose(Command::Leave(node)).await?;
        loop {
            sleep(2 * RETRY_DELAY).await;
            let caught_up = self.consensus.catch_up().await;
            let replica = self.consensus.machine.lock();
            if replica.state.has_left(node) || node == self.consensus.id && self.consensus.has_left() {
                return Ok(());
            }
            caught_up.and_then(|()| replica.check_leave(node))?;
        }
    }
}

impl Handler<StatusRequest> for Membership {
    async fn handle(self: &Arc<Self>, _: StatusRequest) -> Result<NodeStatus> {
        self.status()
    }
}
