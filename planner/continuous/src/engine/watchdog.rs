//! The watchdog, which decides in the middle of an event what becomes of a query that stalls its engine.
//!
//! A query that has been dropped is abandoned. A query that can start over is [moved to a lane](super::moving). A
//! read-only user's query that cannot move is ended. Any other query is blamed, so that only the writers of the
//! relations that it reads wait for it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use stardb_storage::{ObjectId, QueryDefinition};
use stardb_types::{Cause, Code, Error, Result};

use super::Host;
use super::running::RunningQuery;
use crate::graph::{self, NodeEffort, Stage};

/// Work that has taken this long makes other queries late.
pub(super) const STALL: Duration = Duration::from_millis(100);
/// How far a read-only user's query may fall behind.
pub(super) const EXPENDABLE_LAG: Duration = Duration::from_secs(5);
/// Work that is expected to take this long moves to a lane.
const TOO_LONG: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Abandon,
    /// The query goes on in a lane, from before the event that it was processing.
    MoveToLane,
    /// The query is new, and starts again in a lane.
    StartInLane,
}

struct WatchedQuery {
    definition: Arc<QueryDefinition>,
    is_expendable: bool,
    /// Whether the query neither reads another query nor is read by one.
    is_independent: bool,
    /// `None` without SYNC. Otherwise whether the query sends its whole result, which needs nothing from before.
    sends_results_with_sync: Option<bool>,
}

#[derive(Default)]
pub(super) struct WatchdogState {
    pub may_move: bool,
    /// The query that is being started for the first time.
    pub starting: Option<ObjectId>,
    /// In a lane that no writer waits for: since when the lane has been behind, and for how long it may be.
    behind: Option<(Instant, Duration)>,
    /// When a query was last ended because the lane was behind. The time allowed to the others counts from then.
    relieved: Option<Instant>,
    running: HashMap<ObjectId, WatchedQuery>,
    verdicts: BTreeMap<ObjectId, Verdict>,
    blamed: Vec<ObjectId>,
}

pub(super) struct Watchdog {
    host: Arc<dyn Host>,
    is_lane: bool,
    pub state: Mutex<WatchdogState>,
}

pub(super) fn too_slow() -> Error {
    Code::ConfigurationLimitExceeded
        .error("the continuous query has been ended, because it cannot keep up with the writers")
        .caused_by(Cause::TooSlow)
        .hint("Make it cheaper, or have a user who may write create it by name.")
}

impl Watchdog {
    pub fn new(host: Arc<dyn Host>, is_lane: bool) -> Arc<Self> {
        Arc::new(Self { host, is_lane, state: Mutex::default() })
    }

    /// Keeps the queries that `reader` reads from moving to a lane, and returns whether there are any.
    pub fn pin(&self, reader: &QueryDefinition) -> bool {
        let mut state = self.state.lock();
        let mut reads_any = false;
        for read in reader.reads.iter() {
            if let Some(read) = state.running.get_mut(&read.id) {
                read.is_independent = false;
                reads_any = true;
            }
        }
        reads_any
    }

    pub fn register(&self, query: &RunningQuery) {
        let definition = query.program.definition.clone();
        let is_independent = !self.pin(&definition) && definition.target().is_none() && definition.since().is_none();
        let running = &mut self.state.lock().running;
        let sends_results_with_sync = query.program.period.map(|_| query.is_rstream());
        let is_expendable = query.is_expendable;
        running
            .insert(definition.id, WatchedQuery { definition, is_expendable, is_independent, sends_results_with_sync });
    }

    pub fn unregister(&self, query: ObjectId) {
        let mut state = self.state.lock();
        state.running.remove(&query);
        state.verdicts.remove(&query);
    }

    /// Whether a query has never read another, nor been read by one.
    pub fn is_independent(&self, query: ObjectId) -> bool {
        self.state.lock().running.get(&query).is_some_and(|query| query.is_independent)
    }

    pub fn has_verdict(&self, query: ObjectId) -> bool {
        self.state.lock().verdicts.contains_key(&query)
    }

    pub fn take_verdicts(&self) -> BTreeMap<ObjectId, Verdict> {
        std::mem::take(&mut self.state.lock().verdicts)
    }

    /// Replaces the set of queries that are blamed for making the engine late.
    pub fn blame<'a>(&self, queries: impl IntoIterator<Item = &'a QueryDefinition>) {
        self.state.lock().blame(&*self.host, reads_of(queries));
    }
}

/// The relations that some queries read, in order.
pub(super) fn reads_of<'a>(queries: impl IntoIterator<Item = &'a QueryDefinition>) -> Vec<ObjectId> {
    let mut reads: Vec<_> = queries.into_iter().flat_map(|query| query.reads.iter()).map(|read| read.id).collect();
    reads.sort_unstable();
    reads.dedup();
    reads
}

impl WatchdogState {
    pub fn set_behind(&mut self, behind: Option<(Instant, Duration)>) {
        self.behind = behind;
    }

    /// Whether the lane is too far behind. The caller then ends its heaviest queries.
    pub fn should_shed_load(&mut self) -> bool {
        let Some((since, max_lag)) = self.behind else { return false };
        let is_due = self.relieved.map_or(since, |relieved| relieved.max(since)).elapsed() > max_lag;
        if is_due {
            self.relieved = Some(Instant::now());
        }
        is_due
    }

    fn blame(&mut self, host: &dyn Host, relations: Vec<ObjectId>) {
        if relations != self.blamed {
            host.blame(&relations);
            self.blamed = relations;
        }
    }

    fn move_for(&self, queries: &[ObjectId], running: &[&WatchedQuery], stage: Stage) -> Option<Verdict> {
        if !self.may_move || !running.iter().all(|query| query.is_independent) {
            return None;
        } else if stage == Stage::Loading {
            return (self.starting.as_slice() == queries).then_some(Verdict::StartInLane);
        }
        let can_start_over = |query: &&WatchedQuery| query.sends_results_with_sync.unwrap_or(stage == Stage::Starting);
        running.iter().all(can_start_over).then_some(Verdict::MoveToLane)
    }
}

impl graph::NodeWatchdog for Watchdog {
    fn check_effort(&self, queries: &[ObjectId], effort: &NodeEffort) -> Result<()> {
        let mut state = self.state.lock();
        if effort.spent < STALL && effort.expected < TOO_LONG {
            return Ok(());
        } else if state.should_shed_load() {
            return Err(too_slow());
        }
        let running: Vec<_> = queries.iter().filter_map(|id| state.running.get(id)).collect();
        let verdict = match queries.iter().any(|id| self.host.is_wanted(*id)) {
            false => Some(Verdict::Abandon),
            true => state.move_for(queries, &running, effort.stage).filter(|_| effort.expected >= TOO_LONG),
        };
        if let Some(verdict) = verdict {
            state.verdicts.extend(queries.iter().map(|id| (*id, verdict)));
            return Err(too_slow());
        } else if !self.is_lane && effort.spent >= 2 * TOO_LONG && running.iter().all(|query| query.is_expendable) {
            return Err(too_slow());
        }
        let relations = reads_of(running.iter().map(|query| &*query.definition));
        state.blame(&*self.host, relations);
        Ok(())
    }
}
