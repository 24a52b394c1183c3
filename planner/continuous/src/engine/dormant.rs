//! Queries that nobody reads, which cost nothing until somebody does.
//!
//! The result of an Rstream with SYNC is that of the snapshot query at its latest instant. So a dormant query needs no
//! plan and no state: its period keeps the rows as they were at the last refresh, and a reader runs the snapshot query
//! on those. A query wakes at the next refresh when it gets a listener, or when that has been slow or has failed. It
//! falls asleep again when it has gone unused for a while.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use stardb_functions::EvalContext;
use stardb_functions::long_work::block_on;
use stardb_query::results::{Message, QueryReport, QueryResult};
use stardb_query::{Parameters, PlanContext, Runtime};
use stardb_storage::{Dormancy, Micros, ObjectId, QueryDefinition, Snapshot};
use stardb_syntax::StreamOperator;
use stardb_types::value::datetime::MINUTE;
use stardb_types::{Error, Result};
use tokio::runtime::Handle;

use super::refresh::Period;
use super::running::{QueryBody, RunningQuery};
use super::succession::Inheritance;
use super::{Audience, Engine};
use crate::program::sink::PendingChanges;
use crate::{Program, payload};

/// So many queries that could be dormant are kept up to date anyway, so that their first read is quick too.
const EAGER_QUERIES: usize = 256;
/// A query wakes if a read of it takes this long.
const SLOW_READ: Duration = Duration::from_millis(10);
/// A query falls asleep when it has had no listener and no reader for this long, which is checked at most so often.
const UNUSED_TIME: Micros = 10 * MINUTE;
const CHECK_EVERY: Micros = MINUTE;
/// A period keeps at most this many versions of the rows, for the queries created since its last refresh.
const MAX_VERSIONS: usize = 256;

struct DormantQuery {
    dormancy: Dormancy,
    /// The query's `seq` and instant when its period had had `counted` refreshes, and the version of the rows then.
    seq: u64,
    instant: Micros,
    version: usize,
    counted: u64,
}

/// What a period keeps for its dormant queries.
#[derive(Default)]
pub(super) struct DormantPeriod {
    pub query_count: usize,
    /// The rows as of the last refresh, and then as of each query's creation since.
    versions: Vec<Arc<Snapshot>>,
    refreshed: Micros,
    checked: Micros,
}

#[derive(Default)]
pub(super) struct DormantQueries {
    /// Where reads run. Without it no query is dormant, as in a cluster, whose nodes do not keep old rows for so long.
    tasks: Option<Handle>,
    all: HashMap<ObjectId, DormantQuery>,
    /// The queries to wake at their next refresh, each with the error that its last read gave.
    waking: BTreeMap<ObjectId, Option<Error>>,
    /// The running queries that could be dormant, and when each was last used.
    awake: HashMap<ObjectId, Micros>,
}

impl DormantQueries {
    pub fn new(tasks: Option<Handle>) -> Self {
        Self { tasks, ..Self::default() }
    }

    pub fn ids(&self) -> impl Iterator<Item = ObjectId> {
        self.all.keys().copied()
    }

    pub fn contains(&self, id: ObjectId) -> bool {
        self.all.contains_key(&id)
    }

    pub fn awake_count(&self) -> usize {
        self.awake.len()
    }

    pub fn register(&mut self, query: &RunningQuery, now: Micros) {
        if self.tasks.is_some() && query.program.definition.dormancy.is_some() && query.is_named() {
            self.awake.insert(query.program.definition.id, now);
        }
    }

    pub fn unregister(&mut self, id: ObjectId) {
        self.awake.remove(&id);
    }
}

/// All that is needed to compute a dormant query's latest result, outside the engine.
pub struct DormantRead {
    pub definition: Arc<QueryDefinition>,
    seq: u64,
    instant: Micros,
    /// An error if the named queries have stopped.
    rows: Result<Arc<Snapshot>>,
    runtime: Arc<Runtime>,
    tasks: Handle,
}

impl DormantRead {
    pub fn result(&self) -> Result<Arc<QueryResult>> {
        let eval = EvalContext::new(self.runtime.memory.clone(), self.rows.clone()?, Arc::default(), self.instant);
        let _cancels = eval.cancel.clone().drop_guard();
        let context = PlanContext::new(self.runtime.clone(), eval);
        block_on(&self.tasks, Program::unplanned(&self.definition).evaluate_latest(&context))
    }

    pub fn message(&self, result: Result<Arc<QueryResult>>) -> Message {
        let QueryDefinition { name, columns, .. } = &*self.definition;
        let stamp = (self.seq, self.instant);
        match result.and_then(|result| payload::pack(name, columns, &result)) {
            Ok(runs) => payload::of_rows(name, stamp, StreamOperator::Rstream, None, &runs),
            Err(error) => payload::of_error(name, stamp, &error),
        }
    }

    pub fn seq(&self) -> u64 {
        self.seq
    }

    /// Whether the query is better kept up to date, going by a read of it.
    pub fn should_wake(result: &Result<Arc<QueryResult>>, elapsed: Duration) -> bool {
        result.is_err() || elapsed >= SLOW_READ
    }
}

impl Engine {
    /// Starts a query as a dormant one, if it may be that and `awake` others are enough. Returns whether it has.
    pub(super) fn start_dormant(&mut self, definition: &QueryDefinition, instant: Micros, awake: usize) -> bool {
        let Some(dormancy) = definition.dormancy.filter(|_| self.dormant.tasks.is_some() && awake >= EAGER_QUERIES)
        else {
            return false;
        };
        let versions = self.periods.get(&dormancy.period).map_or(0, |period| period.dormant.versions.len());
        if versions >= MAX_VERSIONS || self.is_used(definition) {
            return false;
        }
        let seq = self.resumed.as_ref().map_or(0, |(reserved, _)| *reserved) + 1;
        self.add_dormant(definition.id, dormancy, seq, instant);
        true
    }

    fn is_used(&self, definition: &QueryDefinition) -> bool {
        self.outbox.host.has_listeners(&definition.name) || self.snapshot.readers_of(definition.id).next().is_some()
    }

    /// Adds a query whose latest result is over the present rows.
    fn add_dormant(&mut self, id: ObjectId, dormancy: Dormancy, seq: u64, instant: Micros) {
        let period = self.periods.entry(dormancy.period).or_insert_with(|| Period::before(self.time, dormancy.period));
        period.query_count += 1;
        period.max_seq_lead = period.max_seq_lead.max(seq.saturating_sub(period.count));
        self.outbox.highest_seq = self.outbox.highest_seq.max(seq);
        let DormantPeriod { query_count, versions, .. } = &mut period.dormant;
        *query_count += 1;
        if versions.last().is_none_or(|last| !last.has_rows_of(&self.snapshot)) {
            versions.push(Arc::new(self.snapshot.without_queries()));
        }
        let query = DormantQuery { dormancy, seq, instant, version: versions.len() - 1, counted: period.count };
        self.dormant.all.insert(id, query);
    }

    pub(super) fn remove_dormant(&mut self, id: ObjectId) {
        let Some(DormantQuery { dormancy, .. }) = self.dormant.all.remove(&id) else { return };
        self.dormant.waking.remove(&id);
        if let Some(Period { dormant, .. }) = self.periods.get_mut(&dormancy.period) {
            dormant.query_count -= 1;
            if dormant.query_count == 0 {
                dormant.versions.clear();
            }
        }
        self.leave_period(dormancy.period);
    }

    /// Forgets the dormant queries, when another engine takes over the named ones.
    pub(super) fn end_dormancy(&mut self) {
        Vec::from_iter(self.dormant.ids()).into_iter().for_each(|id| self.remove_dormant(id));
        self.dormant = DormantQueries::default();
    }

    /// A dormant query's present `seq` and instant, and its rows then.
    fn position_of(&self, query: &DormantQuery) -> (u64, Micros, &Arc<Snapshot>) {
        let Period { count, dormant, .. } = &self.periods[&query.dormancy.period];
        match count - query.counted {
            0 => (query.seq, query.instant, &dormant.versions[query.version]),
            refreshes => (query.seq + refreshes, dormant.refreshed, &dormant.versions[0]),
        }
    }

    /// Takes note that a query is being read, and returns the work for the reader if the query is dormant.
    pub fn read_dormant(&mut self, id: ObjectId) -> Option<DormantRead> {
        if let Some(used) = self.dormant.awake.get_mut(&id) {
            *used = self.time;
        }
        let (seq, instant, rows) = self.position_of(self.dormant.all.get(&id)?);
        Some(DormantRead {
            definition: self.snapshot.with_id(id)?.as_query()?.clone(),
            seq,
            instant,
            rows: self.outbox.failure.clone().map_or_else(|| Ok(rows.clone()), Err),
            runtime: self.runtime.clone(),
            tasks: self.dormant.tasks.clone()?,
        })
    }

    pub fn wake_at_next_refresh(&mut self, id: ObjectId, error: Option<Error>) {
        if self.dormant.all.contains_key(&id) {
            self.dormant.waking.insert(id, error);
        }
    }

    pub(super) fn dormant_report(&self, id: ObjectId) -> Option<QueryReport> {
        let query = self.dormant.all.get(&id)?;
        let (seq, instant, _) = self.position_of(query);
        Some(QueryReport {
            id,
            seq,
            instant: instant.min(self.time),
            lag: self.periods[&query.dormancy.period].lag,
            state_bytes: 0,
            method: if query.dormancy.runs_on_panes { "panes" } else { "operators" }.to_owned(),
            error: self.outbox.failure.clone().or_else(|| self.dormant.waking.get(&id).cloned().flatten()),
            runs_apart: false,
            node: None,
            late_rows: None,
            is_dormant: true,
            accuracy: None,
            constraints: Vec::new(),
        })
    }

    /// Wakes a query between two refreshes, for another that is about to read it.
    pub(super) fn wake_now(&mut self, id: ObjectId) {
        let Some(read) = self.read_dormant(id) else { return };
        let program = self.plan(&read.definition, Parameters::default());
        self.insert(
            program.clone().unwrap_or_else(|_| Arc::new(Program::unplanned(&read.definition))),
            Audience::Everyone,
            false,
        );
        self.remove_dormant(id);
        self.with_query(id, |engine, query| {
            query.seq = read.seq;
            query.instant = read.instant;
            program?;
            read.rows.clone()?;
            engine.connect(query, PendingChanges::default(), false)?;
            query.set_latest(Some(read.result()));
            query.body.mark_changed();
            Ok(())
        });
    }

    /// Brings a period's dormant queries to the refresh that the others have just had.
    pub(super) fn refresh_dormant(&mut self, length: Micros) {
        let Some(Period { dormant, .. }) = self.periods.get_mut(&length) else { return };
        dormant.refreshed = self.time;
        let is_check_due = !(0..CHECK_EVERY).contains(&(self.time - dormant.checked));
        if is_check_due {
            dormant.checked = self.time;
        }
        if dormant.query_count > 0 {
            dormant.versions = vec![Arc::new(self.snapshot.without_queries())];
            self.wake_wanted(length);
        }
        if is_check_due && self.dormant.awake.len() > EAGER_QUERIES {
            self.put_unused_to_sleep(length);
        }
    }

    /// Starts the queries that are to wake as if they were created now, which sends their results.
    fn wake_wanted(&mut self, length: Micros) {
        let mut ids: Vec<_> = self.dormant.waking.keys().copied().collect();
        self.outbox.host.for_each_channel(&mut |channel| {
            if !self.names.contains_key(channel) {
                ids.extend(self.snapshot.relation(channel).map(|relation| relation.id()));
            }
        });
        ids.retain(|id| self.dormant.all.get(id).is_some_and(|query| query.dormancy.period == length));
        ids.sort_unstable();
        ids.dedup();
        let definitions: Vec<_> = ids.iter().filter_map(|id| self.snapshot.with_id(*id)?.as_query().cloned()).collect();
        for (definition, program) in definitions.iter().zip(self.plan_all(&definitions)) {
            let (seq, ..) = self.position_of(&self.dormant.all[&definition.id]);
            self.start_new(definition, program, Inheritance { seq: seq - 1, ..Inheritance::default() });
            self.remove_dormant(definition.id);
            self.stop_failed();
        }
    }

    fn put_unused_to_sleep(&mut self, length: Micros) {
        let mut candidates: Vec<_> = self.dormant.awake.iter().map(|(id, used)| (*id, *used)).collect();
        candidates.sort_unstable();
        for (id, used) in candidates.into_iter().rev() {
            let Some(query) = self.queries.all.get(&id) else { continue };
            let Some(dormancy) = query.program.definition.dormancy.filter(|dormancy| dormancy.period == length) else {
                continue;
            };
            let is_sound = match &query.body {
                QueryBody::Panes(..) => !matches!(query.latest, Some(Err(_))),
                QueryBody::Operators(sink) => sink.failure().is_none(),
                QueryBody::Reevaluated(_) | QueryBody::Stopped => false,
            };
            if self.is_used(&query.program.definition) {
                self.dormant.awake.insert(id, self.time);
            } else if is_sound
                && self.time - used >= UNUSED_TIME
                && self.dormant.awake.len() > EAGER_QUERIES
                && query.published.is_none()
                && self.watchdog.is_independent(id)
            {
                self.with_query(id, |engine, query| {
                    engine.disconnect(query);
                    engine.add_dormant(id, dormancy, query.seq, query.instant);
                    Ok(())
                });
                self.unregister(id);
            }
        }
    }
}
