//! Lets a watchdog stop a node whose work takes too long.

use std::cell::Cell;
use std::time::{Duration, Instant};

use stardb_storage::{self as storage, ObjectId, interrupt};
use stardb_types::Result;

use super::{Graph, MAX_WATCHED_USERS, NodeId, Users, catch_panics};

/// The watchdog is asked once a node has worked for this long, and at this interval from then on.
const ASK_EVERY: Duration = Duration::from_millis(20);

/// How hard a node is working.
pub(crate) struct NodeEffort {
    /// The time that the node has taken recently, including the current work.
    pub spent: Duration,
    /// The time that the node would take for all the pending rows, at its present pace.
    pub expected: Duration,
    pub stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// The node is loading a synopsis, or reading out its whole result.
    Loading,
    /// The node is processing a commit or a move of the clock, none of which has affected its queries yet.
    Starting,
    /// The node is processing anything else.
    Midway,
}

pub(crate) trait NodeWatchdog: Send + Sync {
    /// An error fails the node, and with it the queries that use it.
    fn check_effort(&self, queries: &[ObjectId], effort: &NodeEffort) -> Result<()>;
}

/// How far a graph has come with a commit or a move of the clock.
pub(super) struct CommitProgress {
    /// The rows that are left, as a multiple of those in the round at hand.
    pub rounds_left: f64,
    /// The queries that the earlier rounds have affected.
    pub affected: Users,
}

impl CommitProgress {
    pub fn start() -> Option<Self> {
        Some(Self { rounds_left: 1.0, affected: Users::default() })
    }
}

impl Graph {
    /// Runs a node's `work` for the queries `users`, under the watchdog if there is one.
    pub(super) fn watched<T>(
        &self,
        (id, users): (NodeId, &Users),
        is_loading: bool,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some(watchdog) = self.watchdog.as_ref().filter(|_| users.len() <= MAX_WATCHED_USERS) else {
            return catch_panics(work);
        };
        let start = Instant::now();
        let next = Cell::new(ASK_EVERY);
        let refusal = Cell::new(None);
        let progress = self.progress.as_ref().filter(|_| !is_loading);
        let watcher = |_| {
            let elapsed = start.elapsed();
            let spent = elapsed + self.busy.get(&id).copied().unwrap_or_default();
            if spent < next.get() {
                return Ok(());
            }
            next.set(spent + ASK_EVERY);
            let stage = match progress {
                _ if is_loading => Stage::Loading,
                Some(progress) if progress.affected.is_disjoint(users) => Stage::Starting,
                _ => Stage::Midway,
            };
            let rounds = progress.filter(|_| elapsed >= ASK_EVERY).map_or(1.0, |progress| progress.rounds_left);
            let effort = NodeEffort { spent, expected: elapsed.mul_f64(rounds), stage };
            watchdog.check_effort(&Vec::from_iter(users.iter().copied()), &effort).map_err(|error| {
                refusal.set(Some(error));
                storage::Error::Cancelled
            })
        };
        let result = interrupt::watch(&watcher, || {
            let result = catch_panics(work);
            if progress.is_some_and(|progress| progress.rounds_left > 1.0) {
                interrupt::check();
            }
            result
        });
        result.unwrap_or_else(|error| Err(refusal.take().unwrap_or_else(|| error.into())))
    }
}
