//! Lets a referee end a node's work while that takes long.

use std::cell::Cell;
use std::time::{Duration, Instant};

use stardb_storage::{self as storage, ObjectId, interrupt};
use stardb_types::Result;

use super::{Graph, NodeId, Users, guarded};

/// The referee is asked once a node has worked for this long, and as often from then on.
const ASK_EVERY: Duration = Duration::from_millis(20);

/// How hard a node is working.
pub(crate) struct Effort {
    /// The time that it has taken of late.
    pub spent: Duration,
    /// What it would take for all the rows at hand, at its present pace.
    pub expected: Duration,
    pub stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// It fills a synopsis, or gives all its rows.
    Loading,
    /// It takes in a commit or the clock, and nothing of that has reached its queries.
    Starting,
    /// It takes in anything else.
    Midway,
}

pub(crate) trait Referee: Send + Sync {
    /// An error fails the node, and with it the queries that use it.
    fn judge(&self, queries: &[ObjectId], effort: &Effort) -> Result<()>;
}

/// How far a graph has come with a commit or a move of the clock.
pub(super) struct Progress {
    /// The rows that are left, as a multiple of those in the round at hand.
    pub rounds_left: f64,
    /// The queries that its earlier rounds have reached.
    pub reached: Users,
}

impl Progress {
    pub fn start() -> Option<Self> {
        Some(Self { rounds_left: 1.0, reached: Users::default() })
    }
}

impl Graph {
    /// Runs some work of a node for some queries.
    pub(super) fn watched<T>(
        &self,
        (id, users): (NodeId, &Users),
        is_loading: bool,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some(referee) = &self.watchdog else { return guarded(work) };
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
                Some(progress) if progress.reached.is_disjoint(users) => Stage::Starting,
                _ => Stage::Midway,
            };
            let rounds = progress.filter(|_| elapsed >= ASK_EVERY).map_or(1.0, |progress| progress.rounds_left);
            let effort = Effort { spent, expected: elapsed.mul_f64(rounds), stage };
            referee.judge(&Vec::from_iter(users.iter().copied()), &effort).map_err(|error| {
                refusal.set(Some(error));
                storage::Error::Cancelled
            })
        };
        let outcome = interrupt::watch(&watcher, || {
            let result = guarded(work);
            if progress.is_some_and(|progress| progress.rounds_left > 1.0) {
                interrupt::check();
            }
            result
        });
        outcome.unwrap_or_else(|error| Err(refusal.take().unwrap_or_else(|| error.into())))
    }
}
