//! The leader's care of the nodes: which are up, which vote, which runs the named queries, and which may go.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use openraft::async_runtime::watch::WatchReceiver;
use openraft::{BasicNode, ChangeMembers};
use serde::{Deserialize, Serialize};
use stardb_storage::{CommitNumber, Micros, host_time};
use stardb_types::{Error, Result};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};

use super::timekeeping::Reading;
use super::{Member, PATIENCE, RETRY};
use crate::peer::{Request, unavailable};
use crate::placement::NodeId;
use crate::state::{Command, Health};

pub(crate) const MAX_VOTERS: usize = 5;
const POLL_EVERY: Duration = Duration::from_millis(250);
/// A node is down when it has been silent this long, or its port has refused this many calls in a row.
const SILENCE: Duration = Duration::from_millis(1750);
const REFUSALS: usize = 3;
/// It is up when it answers, and lacks at most this many commits.
const MAX_LAG: u64 = 100;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Status {
    /// The commits that it still has.
    first: CommitNumber,
    latest: CommitNumber,
    host_time: Micros,
}

struct Watched {
    answered: Instant,
    failures: usize,
    status: Option<Status>,
    clock: Option<Reading>,
    is_asked: bool,
}

impl Member {
    /// A node whose disk or Raft has failed, or that lacks rows, gives none, and so is taken for down.
    pub fn status(&self) -> Result<Status> {
        self.database.check()?;
        self.raft.metrics().borrow_watched().running_state.clone().map_err(unavailable)?;
        let replica = self.machine.lock();
        if replica.lacks_rows {
            return Err(unavailable("this node lacks rows that it had"));
        }
        Ok(Status { first: replica.history.first().number(), latest: replica.commit(), host_time: host_time() })
    }

    pub(super) async fn watch_nodes(self: &Arc<Self>) {
        let (mut watched, mut calls) = (BTreeMap::<NodeId, Watched>::new(), FuturesUnordered::new());
        let (mut rounds, mut last_round) = (interval(POLL_EVERY), Instant::now());
        let mut skewed = BTreeSet::new();
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                Some((node, status, reading)) = calls.next() => {
                    if let Some(known) = watched.get_mut(&node) {
                        known.is_asked = false;
                        known.clock = reading;
                        match status {
                            Ok(status) => (known.answered, known.failures, known.status) = (Instant::now(), 0, Some(status)),
                            Err::<_, Error>(_) => known.failures += 1,
                        }
                    }
                    continue;
                }
                _ = rounds.tick() => {}
            }
            // A leader that has been held up itself knows nothing of the others' silence.
            if !self.raft.is_leader() || std::mem::replace(&mut last_round, Instant::now()).elapsed() > SILENCE / 2 {
                (last_round, _, _) = (Instant::now(), watched.clear(), calls.clear());
            }
            if !self.raft.is_leader() {
                continue;
            }
            let nodes: Vec<_> = self.machine.lock().state.seats.keys().copied().collect();
            watched.retain(|node, _| nodes.contains(node));
            for node in nodes {
                let fresh =
                    || Watched { answered: Instant::now(), failures: 0, status: None, clock: None, is_asked: false };
                if !std::mem::replace(&mut watched.entry(node).or_insert_with(fresh).is_asked, true) {
                    calls.push(self.ask_status(node));
                }
            }
            let readings = watched.iter().filter_map(|(node, known)| Some((*node, known.clock?)));
            self.set_cluster_clock(&readings.collect(), &mut skewed);
            if let Some(command) = self.verdict(&watched) {
                _ = self.propose(command).await;
            }
        }
    }

    async fn ask_status(self: &Arc<Self>, node: NodeId) -> (NodeId, Result<Status>, Option<Reading>) {
        let asked = std::time::Instant::now();
        let status = self.call_briefly::<Status>(node, Request::Status).await;
        let answered = std::time::Instant::now();
        let reading = status.as_ref().ok().map(|status| Reading { time: status.host_time, asked, answered });
        (node, status, reading)
    }

    fn verdict(&self, watched: &BTreeMap<NodeId, Watched>) -> Option<Command> {
        let replica = self.machine.lock();
        let (state, mut changes) = (&replica.state, Vec::new());
        for (node, seat, known) in
            watched.iter().filter_map(|(node, known)| Some((*node, state.seats.get(node)?, known)))
        {
            let is_silent = known.answered.elapsed() > SILENCE || known.failures >= REFUSALS;
            let is_current = known.status.is_some_and(|status| {
                status.latest.0 + MAX_LAG
                    >= watched.get(&self.id).and_then(|own| own.status).map_or(u64::MAX, |own| own.latest.0)
            });
            match seat.health {
                Health::Up if is_silent && node != self.id => changes.push((node, false)),
                Health::Joining if known.answered.elapsed() > 3 * PATIENCE => changes.push((node, false)),
                Health::Joining | Health::Down if !is_silent && known.failures == 0 && is_current => {
                    changes.push((node, true))
                }
                _ => {}
            }
        }
        if !changes.is_empty() {
            tracing::info!(?changes, "nodes are up or down");
            return Some(Command::Health(changes));
        }
        let can_own = |node: NodeId| state.is_up(node) && !state.seats[&node].is_leaving;
        let has_history = |known: &Watched| known.status.is_some_and(|status| status.first <= state.page.commit);
        let heir = watched.iter().find(|(node, known)| can_own(**node) && has_history(known));
        let needs_heir = !can_own(state.owner.node)
            || watched.get(&state.owner.node).is_some_and(|known| known.status.is_some() && !has_history(known));
        heir.filter(|_| needs_heir).map(|(node, _)| Command::Own(*node))
    }

    pub(super) async fn govern(&self) {
        loop {
            sleep(POLL_EVERY).await;
            if self.raft.is_leader()
                && let Ok(Err(error)) = timeout(PATIENCE, self.govern_once()).await
            {
                tracing::debug!(%error, "the membership could not be changed");
            }
        }
    }

    /// Makes one change that brings Raft's membership closer to the seats.
    async fn govern_once(&self) -> Result<()> {
        let membership = self.raft.metrics().borrow_watched().membership_config.membership().clone();
        let (known, voters): (BTreeSet<_>, BTreeSet<_>) =
            (membership.nodes().map(|(node, _)| *node).collect(), membership.voter_ids().collect());
        let (seats, added, removed, can_go) = {
            let state = &self.machine.lock().state;
            let seats: BTreeMap<_, _> =
                state.seats.iter().map(|(node, seat)| (*node, (seat.health, seat.is_leaving))).collect();
            let removed: BTreeSet<_> =
                known.iter().copied().filter(|node| state.has_left(*node) && !voters.contains(node)).collect();
            let is_done = |node: &NodeId| seats[node].1 && !state.has_cells(*node) && state.owner.node != *node;
            let can_go = seats.keys().copied().find(|node| is_done(node) && !voters.contains(node));
            let added = state.seats.iter().filter(|(node, _)| !known.contains(node));
            let added: BTreeMap<_, _> = added.map(|(node, seat)| (*node, BasicNode::new(&seat.address))).collect();
            (seats, added, removed, can_go)
        };
        let change = async |change: ChangeMembers<NodeId, BasicNode>| {
            self.raft.change_membership(change, true).await.map(drop).map_err(unavailable)
        };

        if !added.is_empty() {
            return change(ChangeMembers::AddNodes(added)).await;
        }
        // Those that are up come first, and then those that vote already.
        let mut staying: Vec<_> = seats
            .iter()
            .filter(|(_, (_, is_leaving))| !is_leaving)
            .map(|(node, (health, _))| (*health != Health::Up, !voters.contains(node), *node))
            .collect();
        staying.retain(|(is_down, is_learner, _)| !(*is_down && *is_learner));
        staying.sort_unstable();
        let mut wanted: BTreeSet<_> = staying.iter().take(MAX_VOTERS).map(|(.., node)| *node).collect();
        if !wanted.contains(&self.id) {
            match staying.first() {
                Some((false, false, heir)) => {
                    return self.raft.trigger().transfer_leader(*heir).await.map_err(unavailable);
                }
                _ => wanted.insert(self.id),
            };
        }
        if wanted != voters || membership.get_joint_config().len() > 1 {
            return change(ChangeMembers::ReplaceAllVoters(wanted)).await;
        }
        if !removed.is_empty() {
            return change(ChangeMembers::RemoveNodes(removed)).await;
        }
        if let Some(node) = can_go {
            self.propose(Command::Remove(node)).await?;
        }
        Ok(())
    }

    /// Returns once a node's data has moved and it is a member no more.
    pub async fn drop_node(&self, node: NodeId) -> Result<()> {
        self.propose(Command::Leave(node)).await?;
        loop {
            sleep(2 * RETRY).await;
            let caught_up = self.catch_up().await;
            let replica = self.machine.lock();
            if replica.state.has_left(node) || node == self.id && self.has_left() {
                return Ok(());
            }
            caught_up.and_then(|()| replica.check_leave(node))?;
        }
    }
}
