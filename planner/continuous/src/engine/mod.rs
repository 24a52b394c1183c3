//! Keeps every continuous query up to date with the commits and the clock ticks, which come in one total order.
//!
//! Queries without SYNC run in the `stepwise` graph, which takes each commit at once, in steps. Queries with SYNC run
//! on panes or in the `periodic` graph, which takes only net changes, several commits at a time. A query that would
//! make the others late is moved to a [`lane`], an engine of its own. One that nobody reads may be [`dormant`].
//! A query in [`event_time`] has a graph of its own.

mod delivery;
mod dormant;
mod emission;
mod event_clock;
mod event_time;
mod isolation;
mod lane;
mod lifecycle;
mod moving;
mod overload;
mod reevaluate;
mod refresh;
mod reports;
mod resume;
mod roles;
mod running;
mod shrinking;
mod succession;
mod suspension;
mod upkeep;
mod watchdog;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use stardb_query::Runtime;
use stardb_storage::{Change, Commit, Event, MAX_PAUSE, Micros, ObjectId, Segment, Snapshot};
use stardb_types::{Error, Result};

use self::delivery::Outbox;
pub use self::delivery::{Audience, Host, ProgressLog};
use self::dormant::DormantQueries;
pub use self::dormant::DormantRead;
use self::event_clock::EventClock;
use self::isolation::LaneHandle;
pub use self::isolation::PendingAnswer;
use self::overload::Load;
pub use self::reevaluate::RefreshJob;
use self::refresh::Period;
pub use self::resume::NamedQueries;
use self::resume::Unstarted;
pub use self::roles::{NeededRows, NeededStreams};
use self::running::{QueryBody, RunningQuery};
use self::succession::DroppedNames;
use self::watchdog::Watchdog;
use crate::Program;
use crate::graph::{AffectedQuery, Graph, RoundChanges, SavedSynopses, catch_panics, stream_in};
use crate::operators::NowLifetime;
use crate::program::sink::Pace;
use crate::progress::Assignment;

/// The periodic graph takes the commits when they have this many rows, or when a refresh needs them.
const BACKLOG_ROWS: usize = 1 << 15;

/// How often [`Engine::tidy`] is to be called, and [`Engine::use_spare_time`] while it asks for that.
pub const TIDY_EVERY: Duration = Duration::from_secs(1);
pub const SPARE_TIME_EVERY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// Runs the queries in the catalog, or in a cluster one shard of them.
    Named,
    Bare,
    /// Runs the heavy queries that another engine has handed over.
    Lane,
}

pub struct Engine {
    runtime: Arc<Runtime>,
    /// The memory for all queries together. One query may use half of it, unless it has a limit of its own.
    memory: usize,
    snapshot: Arc<Snapshot>,
    time: Micros,
    /// How far the engine was behind the clock after its latest work.
    lag: Micros,
    queries: Queries,
    names: HashMap<String, ObjectId>,
    dormant: DormantQueries,
    stepwise: Graph,
    periodic: Graph,
    /// The segments that the periodic graph has yet to take, and their number of rows.
    backlog: (Vec<(ObjectId, Arc<Segment>)>, usize),
    periods: BTreeMap<Micros, Period>,
    /// The queries for which any commit to a stream or a table is an instant, even if it changes nothing.
    watchers: HashMap<ObjectId, BTreeSet<ObjectId>>,
    in_event_time: BTreeSet<ObjectId>,
    /// How many plans have each table's rows in them.
    looked_up: HashMap<ObjectId, usize>,
    dropped_names: DroppedNames,
    outbox: Outbox,
    /// The reserved `seq` and the saved synopses from before a restart, until the earlier commits have been followed.
    resumed: Option<(u64, SavedSynopses)>,
    tidied: usize,
    unstarted: Option<Unstarted>,
    assignment: Option<Box<dyn Assignment>>,
    role: Role,
    lanes: Vec<LaneHandle>,
    load: Load,
    watchdog: Arc<Watchdog>,
    /// The size of the queries' state and message histories at the last [`Engine::tidy`].
    held_bytes: usize,
}

#[derive(Default)]
struct Queries {
    all: HashMap<ObjectId, Box<RunningQuery>>,
    /// The queries whose sinks have taken changes since their messages were last emitted.
    affected: BTreeSet<ObjectId>,
    /// The queries that have failed and have yet to be stopped, degraded or moved.
    failed: Vec<(ObjectId, Error)>,
}

impl Queries {
    fn absorb(&mut self, mut round: RoundChanges, pace: Pace, (host, watchdog): (&dyn Host, &Watchdog)) {
        self.failed.extend(std::mem::take(&mut round.failed));
        for (id, AffectedQuery { errors, rows }) in std::mem::take(&mut round.affected) {
            if !self.failed.is_empty() && watchdog.has_verdict(id) {
                continue;
            }
            let Some(query) = self.all.get_mut(&id) else { continue };
            let has_listeners = query.is_rstream() && query.has_listeners(host);
            if let QueryBody::Operators(sink) = &mut query.body {
                sink.has_listeners = has_listeners;
                let changes = round.changes(&sink.attachment, rows);
                if let Err(error) = catch_panics(|| sink.absorb(changes, errors, pace)) {
                    self.failed.push((id, error));
                }
                self.affected.insert(id);
            }
        }
    }
}

/// The stepwise graph, for queries without SYNC, and the periodic graph, for queries with it.
fn new_graphs(snapshot: &Arc<Snapshot>, time: Micros, watchdog: &Arc<Watchdog>) -> [Graph; 2] {
    [true, false].map(|is_stepwise| {
        let mut graph = Graph::new(is_stepwise, snapshot.clone(), time);
        graph.watchdog = Some(watchdog.clone());
        graph
    })
}

impl Engine {
    fn new(
        runtime: Arc<Runtime>,
        memory: usize,
        (snapshot, time): (Arc<Snapshot>, Micros),
        role: Role,
        outbox: Outbox,
    ) -> Self {
        let watchdog = Watchdog::new(outbox.host.clone(), role == Role::Lane);
        let [stepwise, periodic] = new_graphs(&snapshot, time, &watchdog);
        Self {
            memory,
            time,
            lag: 0,
            queries: Default::default(),
            names: Default::default(),
            dormant: DormantQueries::default(),
            stepwise,
            periodic,
            backlog: Default::default(),
            periods: BTreeMap::new(),
            watchers: Default::default(),
            in_event_time: BTreeSet::new(),
            looked_up: Default::default(),
            dropped_names: DroppedNames::default(),
            outbox,
            resumed: None,
            tidied: 0,
            unstarted: None,
            assignment: None,
            role,
            lanes: Vec::new(),
            load: Load::default(),
            watchdog,
            held_bytes: 0,
            snapshot,
            runtime,
        }
    }

    /// Takes the events in order, and sends what they lead to.
    pub fn follow(&mut self, events: Vec<Event>) {
        let has_worked = !events.is_empty();
        for event in events {
            self.manage_load();
            self.lanes.iter_mut().for_each(|handle| handle.follow(&event));
            // A commit with DDL, such as one that loads a new query, does not count towards the engine's load.
            let start = Instant::now();
            let has_ddl = |commit: &Commit| commit.changes().any(|change| !matches!(change, Change::SetClock(_)));
            let is_usual = !matches!(&event, Event::Commit(commit) if has_ddl(commit));
            match &event {
                Event::Commit(commit) => {
                    if self.resumed.is_none() && !self.outbox.host.has_manual_clock() {
                        self.load.note_delay(self.outbox.host.now() - commit.snapshot.time);
                    }
                    self.advance(commit.snapshot.time);
                    self.apply(commit);
                    self.resume_due_queries();
                }
                Event::Tick(snapshot, time) => {
                    self.outbox.forget_stored(snapshot);
                    self.advance(*time);
                    self.stepwise.snapshot = snapshot.clone();
                    self.snapshot = snapshot.clone();
                }
                Event::Flush(done) => self.outbox.flushes.push((self.snapshot.commit, done.clone())),
            }
            self.catch_up_new_lanes(None);
            if is_usual {
                self.load.note(start.elapsed());
            }
            if self.outbox.is_full() || self.outbox.has_waited_long() {
                self.flush();
            }
        }
        self.flush();
        if self.unstarted.is_none() {
            self.resumed = None;
        }
        self.lag = if has_worked { self.outbox.host.now() - self.time } else { 0 };
    }

    /// When the clock alone next gives the engine work.
    pub fn next_due(&mut self) -> Micros {
        let due = self.stepwise.next_due().min(self.next_event_time_due());
        let refreshes = self.periods.iter().map(|(length, period)| period.instant.saturating_add(*length));
        refreshes.chain(self.lanes.iter().map(|handle| handle.lane.next_due())).fold(due, Micros::min)
    }

    /// The graph that a query's operators are in, given its program and its event clock.
    fn graph<'a>(&'a mut self, program: &Program, own: &'a mut Option<Box<EventClock>>) -> &'a mut Graph {
        match own {
            Some(own) => &mut own.graph,
            None if program.period.is_some() => &mut self.periodic,
            None => &mut self.stepwise,
        }
    }

    fn graph_of<'a>(&'a self, query: &'a RunningQuery) -> &'a Graph {
        let shared = if query.program.period.is_some() { &self.periodic } else { &self.stepwise };
        query.event_clock.as_ref().map_or(shared, |own| &own.graph)
    }

    /// Works on one query, which fails if the work does.
    fn with_query(&mut self, id: ObjectId, work: impl FnOnce(&mut Self, &mut RunningQuery) -> Result<()>) {
        if let Some(mut query) = self.queries.all.remove(&id) {
            let result = catch_panics(|| work(self, &mut query));
            self.queries.all.insert(id, query);
            if let Err(error) = result {
                self.queries.failed.push((id, error));
            }
        }
    }

    /// Advances the clock to `time`. Each period is refreshed only at the last of its instants that are due.
    fn advance(&mut self, time: Micros) {
        if self.time.saturating_sub(time) > MAX_PAUSE && !self.outbox.host.has_manual_clock() {
            return self.rewind(time);
        }
        let last = |length: Micros| time - time.rem_euclid(length);
        let due = self.periods.iter().map(|(length, period)| (last(*length), *length, period.instant));
        let due: BTreeSet<_> =
            due.filter(|(instant, _, done)| instant > done).map(|(instant, length, _)| (instant, length)).collect();
        for together in Vec::from_iter(due).chunk_by(|a, b| a.0 == b.0) {
            self.move_clock(together[0].0);
            self.refresh(&together.iter().map(|(_, length)| *length).collect::<Vec<_>>());
        }
        self.move_clock(time);
        self.advance_event_time();
    }

    fn move_clock(&mut self, time: Micros) {
        while self.time < time {
            let round = self.stepwise.advance(time);
            let before = std::mem::replace(&mut self.time, self.stepwise.time);
            self.queries.absorb(round, Pace::Instants, (&*self.outbox.host, &self.watchdog));
            if !self.queries.failed.is_empty() {
                self.apply_verdicts((self.snapshot.clone(), before));
            }
            self.emit_affected(false);
            if self.outbox.is_full() && self.time < time {
                self.flush();
            }
        }
    }

    fn apply(&mut self, commit: &Commit) {
        let mut inheritances = HashMap::default();
        for change in commit.changes() {
            match change {
                Change::Drop { id, name } => {
                    if self.role == Role::Named {
                        inheritances
                            .extend(self.bequeath(*id, name, commit).map(|inheritance| (name.as_str(), inheritance)));
                    }
                    self.drop_relation(*id, name)
                }
                Change::AlterStream { from, to } => self.drop_columns(from.id, &from.columns, &to.columns),
                Change::AlterTable { from, to } => self.drop_columns(from.id, &from.columns, &to.columns),
                Change::DeleteMessages { query, seqs } => self.delete_messages(*query, seqs),
                _ => {}
            }
        }
        self.outbox.forget_stored(&commit.snapshot);
        self.note_late_rows(commit);
        let suspended = self.suspend_for(commit);
        let appended: Vec<_> = commit.appended().map(|(stream, segment)| (stream, segment.clone())).collect();
        let before = std::mem::replace(&mut self.snapshot, commit.snapshot.clone());
        let queries = &mut self.queries;
        let context = (&*self.outbox.host, &*self.watchdog);
        let pace = Pace::Commit(self.time);
        self.stepwise.follow(&self.snapshot, &appended, &mut |round| queries.absorb(round, pace, context));
        if !self.queries.failed.is_empty() {
            self.apply_verdicts((before, self.time));
        }
        self.queries.affected.extend(commit.touched().filter_map(|relation| self.watchers.get(&relation)).flatten());
        self.end_commit();
        self.follow_in_event_time(commit);

        for period in self.periods.values_mut() {
            for (id, segment) in &appended {
                let (Some(panes), Ok(stream)) = (period.panes.get_mut(id), stream_in(&self.snapshot, *id)) else {
                    continue;
                };
                panes.add_segment(stream, segment);
                self.queries
                    .failed
                    .extend(panes.take_failed().into_iter().map(|(id, error)| (ObjectId(id), error.into())));
            }
        }
        if !self.periodic.is_empty() {
            self.backlog.1 += appended.iter().map(|(_, segment)| segment.rows()).sum::<usize>();
            self.backlog.0.extend(appended);
        }
        if self.backlog.1 >= BACKLOG_ROWS {
            self.catch_up_periodic();
        }
        suspended.into_iter().for_each(|suspended| self.restart(suspended));
        self.catch_up_new_lanes(Some(commit));
        for change in commit.changes() {
            if let Change::CreateQuery(definition) = change
                && self.starts_at_creation(definition)
                && self.snapshot.with_id(definition.id).is_some()
            {
                let left = inheritances.remove(definition.name.as_str());
                let is_successor = left.is_some();
                self.create(definition, left);
                if is_successor {
                    self.send_rows_of_own_commit(definition.id, commit);
                }
            }
        }
        self.stop_failed();
        if commit.changes().next().is_some() {
            self.advance_event_time();
        }
    }

    /// Ends the instant of the queries without SYNC that the commit has affected.
    fn end_commit(&mut self) {
        self.emit_affected(true);
        let round = self.stepwise.end_now_windows(|lifetime| !matches!(lifetime, NowLifetime::Period(_)));
        self.hold_changes(round);
    }

    /// Adds a round's changes to the queries' pending changes, where they wait for each query's next instant.
    fn hold_changes(&mut self, round: RoundChanges) {
        let reached = std::mem::take(&mut self.queries.affected);
        self.queries.absorb(round, Pace::Hold, (&*self.outbox.host, &self.watchdog));
        let held = std::mem::replace(&mut self.queries.affected, reached);
        self.outbox.touched.extend(held);
    }

    /// Brings the periodic graph to the present.
    fn catch_up_periodic(&mut self) {
        // The clock moves first, because the old snapshot still has the rows that leave.
        while self.periodic.time < self.time {
            let round = self.periodic.advance(self.time);
            self.hold_changes(round);
        }
        let queries = &mut self.queries;
        let context = (&*self.outbox.host, &*self.watchdog);
        let (appended, _) = std::mem::take(&mut self.backlog);
        let reached = std::mem::take(&mut queries.affected);
        self.periodic.follow(&self.snapshot, &appended, &mut |round| queries.absorb(round, Pace::Hold, context));
        let held = std::mem::replace(&mut queries.affected, reached);
        self.outbox.touched.extend(held);
    }
}
