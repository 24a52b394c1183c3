//! What becomes of a query that holds its engine up, in the middle of its work.
//!
//! One that has been dropped is given up. One that can start over elsewhere is moved [apart](super::moving). A read-only
//! user's that cannot is ended. Any other is blamed, so that only the writers of what it reads wait for it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use stardb_storage::{ObjectId, QueryDefinition};
use stardb_types::{Cause, Code, Error, Result};

use super::Host;
use super::running::RunningQuery;
use crate::graph::{self, Effort, Stage};

/// Work that has taken this long makes other queries late.
pub(super) const STALL: Duration = Duration::from_millis(100);
/// How far a read-only user's query may fall behind.
pub(super) const EXPENDABLE_LAG: Duration = Duration::from_secs(5);
/// Work that takes this long is not done beside other queries.
const TOO_LONG: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Forget,
    /// It goes on apart, from before the work that it was doing.
    Move,
    /// It is new, and starts again apart.
    StartApart,
}

struct WatchedQuery {
    definition: Arc<QueryDefinition>,
    is_expendable: bool,
    /// Whether it neither reads another query nor is read by one.
    is_independent: bool,
    /// Whether it has SYNC, and then whether it sends its whole result, which needs nothing from before.
    sends_results_with_sync: Option<bool>,
}

#[derive(Default)]
pub(super) struct WatchdogState {
    pub may_move: bool,
    /// The query that is being started for the first time.
    pub newcomer: Option<ObjectId>,
    /// In a lane that no writer waits for: since when it is behind, and for how long it may be.
    behind: Option<(Instant, Duration)>,
    /// When a query was last ended for that, from which on the others get their time anew.
    relieved: Option<Instant>,
    running: HashMap<ObjectId, WatchedQuery>,
    verdicts: BTreeMap<ObjectId, Verdict>,
    blamed: Vec<ObjectId>,
}

pub(super) struct Watchdog {
    host: Arc<dyn Host>,
    is_apart: bool,
    pub state: Mutex<WatchdogState>,
}

pub(super) fn too_slow() -> Error {
    Code::ConfigurationLimitExceeded
        .error("the continuous query has been ended, because it cannot keep up with the writers")
        .caused_by(Cause::TooSlow)
        .hint("Make it cheaper, or have a user who may write create it by name.")
}

impl Watchdog {
    pub fn new(host: Arc<dyn Host>, is_apart: bool) -> Arc<Self> {
        Arc::new(Self { host, is_apart, state: Mutex::default() })
    }

    /// Keeps the queries that one reads from moving, and says whether there are any.
    pub fn pin(&self, reader: &QueryDefinition) -> bool {
        let mut state = self.state.lock();
        let mut reads_any = false;
        for read in &reader.reads {
            if let Some(read) = state.running.get_mut(&read.id) {
                read.is_independent = false;
                reads_any = true;
            }
        }
        reads_any
    }

    pub fn enrol(&self, standing: &RunningQuery) {
        let definition = standing.program.definition.clone();
        let is_independent = !self.pin(&definition);
        let running = &mut self.state.lock().running;
        let sends_results_with_sync = standing.program.period.map(|_| standing.sends_results());
        let is_expendable = standing.is_expendable;
        running
            .insert(definition.id, WatchedQuery { definition, is_expendable, is_independent, sends_results_with_sync });
    }

    pub fn withdraw(&self, query: ObjectId) {
        let mut state = self.state.lock();
        state.running.remove(&query);
        state.verdicts.remove(&query);
    }

    pub fn has_verdict(&self, query: ObjectId) -> bool {
        self.state.lock().verdicts.contains_key(&query)
    }

    pub fn take_verdicts(&self) -> BTreeMap<ObjectId, Verdict> {
        std::mem::take(&mut self.state.lock().verdicts)
    }

    /// Says which queries the engine is late for, in the place of those that it was.
    pub fn blame<'a>(&self, queries: impl IntoIterator<Item = &'a QueryDefinition>) {
        self.state.lock().blame(&*self.host, reads_of(queries));
    }
}

/// The relations that some queries read, in order.
pub(super) fn reads_of<'a>(queries: impl IntoIterator<Item = &'a QueryDefinition>) -> Vec<ObjectId> {
    let mut reads: Vec<_> = queries.into_iter().flat_map(|query| &query.reads).map(|read| read.id).collect();
    reads.sort_unstable();
    reads.dedup();
    reads
}

impl WatchdogState {
    pub fn set_behind(&mut self, behind: Option<(Instant, Duration)>) {
        self.behind = behind;
    }

    /// Whether the lane is too far behind. The caller then ends its heaviest queries.
    pub fn takes_relief(&mut self) -> bool {
        let Some((since, patience)) = self.behind else { return false };
        let is_due = self.relieved.map_or(since, |relieved| relieved.max(since)).elapsed() > patience;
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
            return (self.newcomer.as_slice() == queries).then_some(Verdict::StartApart);
        }
        let can_start_over = |query: &&WatchedQuery| query.sends_results_with_sync.unwrap_or(stage == Stage::Starting);
        running.iter().all(can_start_over).then_some(Verdict::Move)
    }
}

impl graph::Referee for Watchdog {
    fn judge(&self, queries: &[ObjectId], effort: &Effort) -> Result<()> {
        let mut state = self.state.lock();
        if effort.spent < STALL && effort.expected < TOO_LONG {
            return Ok(());
        } else if state.takes_relief() {
            return Err(too_slow());
        }
        let running: Vec<_> = queries.iter().filter_map(|id| state.running.get(id)).collect();
        let verdict = match queries.iter().any(|id| self.host.is_wanted(*id)) {
            false => Some(Verdict::Forget),
            true => state.move_for(queries, &running, effort.stage).filter(|_| effort.expected >= TOO_LONG),
        };
        if let Some(verdict) = verdict {
            state.verdicts.extend(queries.iter().map(|id| (*id, verdict)));
            return Err(too_slow());
        } else if !self.is_apart && effort.spent >= 2 * TOO_LONG && running.iter().all(|query| query.is_expendable) {
            return Err(too_slow());
        }
        let relations = reads_of(running.iter().map(|query| &*query.definition));
        state.blame(&*self.host, relations);
        Ok(())
    }
}
