//! Starts and stops queries.

use std::collections::HashMap;
use std::sync::Arc;

use stardb_query::Parameters;
use stardb_query::results::RunningQueries;
use stardb_query::scan::TimeWindow;
use stardb_storage::{MAX_PAUSE, Micros, ObjectId, QueryDefinition};
use stardb_types::{Code, Error, Result};

use super::refresh::{Period, codec_of};
use super::running::{Body, MessageHistory, Published, RunningQuery};
use super::watchdog::too_slow;
use super::{Audience, Engine, Role};
use crate::Program;
use crate::graph::{AttachOptions, Saved, guarded, stream_in};
use crate::operators::OperatorConfig;
use crate::panes::Panes;
use crate::program::Strategy;
use crate::program::sink::{self, Content, PendingChanges, Sink};
use crate::progress::QueryProgress;
use crate::spec::Operation;

impl Engine {
    pub(super) fn create(&mut self, definition: &Arc<QueryDefinition>) {
        self.rejoin_for(definition);
        self.watchdog.state.lock().newcomer =
            Some(definition.id).filter(|id| self.snapshot.readers_of(*id).next().is_none());
        let program =
            self.outbox.host.prepared(definition.id).map_or_else(|| self.plan(definition, Parameters::default()), Ok);
        self.start_stored(definition, program, None, true);
        self.watchdog.state.lock().newcomer = None;
        self.with_query(definition.id, |engine, standing| engine.open(standing, true));
    }

    pub(super) fn plan(&self, definition: &Arc<QueryDefinition>, parameters: Parameters) -> Result<Arc<Program>> {
        guarded(|| Program::of_stored(definition, parameters, &self.runtime, &self.snapshot)).map(Arc::new)
    }

    pub(super) fn insert(&mut self, program: Arc<Program>, audience: Audience, is_expendable: bool) -> ObjectId {
        let created = Some(program.definition.created).filter(|created| created - self.time <= MAX_PAUSE);
        let last = |length: Micros| (self.time - self.time.rem_euclid(length)).max(created.unwrap_or(Micros::MIN));
        let (instant, schedule) = (program.period.map_or(self.time, last), program.can_sample().then(Arc::default));
        self.enrol(Box::new(RunningQuery {
            program,
            audience,
            is_expendable,
            body: Body::Stopped,
            seq: 0,
            counted: 0,
            instant,
            lag: 0,
            refreshed: self.snapshot.commit,
            latest: None,
            packed: None,
            published: None,
            history: MessageHistory::default(),
            schedule,
        }))
    }

    pub(super) fn enrol(&mut self, standing: Box<RunningQuery>) -> ObjectId {
        let QueryDefinition { id, ref name, .. } = *standing.program.definition;
        if let Some(length) = standing.program.period {
            self.periods
                .entry(length)
                .or_insert_with(|| Period::starting(self.time - self.time.rem_euclid(length)))
                .members += 1;
        }
        self.names.extend(standing.is_named().then(|| (name.clone(), id)));
        self.load.tolerant.extend(standing.schedule.is_some().then_some(id));
        self.watchdog.enrol(&standing);
        self.queries.all.insert(id, standing);
        id
    }

    pub(super) fn period_of(&mut self, program: &Program) -> Option<&mut Period> {
        self.periods.get_mut(&program.period?)
    }

    pub(super) fn start_stored(
        &mut self,
        definition: &Arc<QueryDefinition>,
        program: Result<Arc<Program>>,
        entry: Option<QueryProgress>,
        is_new: bool,
    ) {
        let id = self.insert(
            program.clone().unwrap_or_else(|_| Arc::new(Program::unplanned(definition))),
            Audience::Everyone,
            false,
        );

        self.with_query(id, |engine, standing| {
            // A query that has written nothing has seen no row in a `[NOW]` window.
            let QueryProgress { seq, refreshed, messages, pending, published, .. } =
                entry.unwrap_or(QueryProgress { refreshed: engine.snapshot.commit, ..QueryProgress::default() });
            let reserved = engine.resumed.as_ref().map_or(0, |(reserved, _)| *reserved);
            standing.seq = if standing.sends_results() { reserved } else { seq };
            standing.refreshed = if standing.program.period.is_some() { refreshed } else { standing.refreshed };
            standing.instant = if is_new { engine.time } else { standing.instant };
            messages.into_iter().for_each(|message| standing.history.push(message));
            standing
                .history
                .trim(engine.time.saturating_sub(definition.limits.history), definition.limits.history_size);
            standing.published =
                published.map(|rows| Box::new(Published { rows: PendingChanges::new(Some(&rows)), error: None }));
            program?;
            engine.outbox.failure.clone().map_or(Ok(()), Err)?;
            let is_logged = engine.outbox.journal.is_some() && !standing.sends_results();
            engine.outbox.touched.extend((is_new && standing.program.has_now).then_some(id));
            engine.connect(standing, PendingChanges::new(is_logged.then_some(&pending)), false)
        });
    }

    /// Gives a named query its first instant, of its life or since a restart.
    pub(super) fn open(&mut self, standing: &mut RunningQuery, is_new: bool) -> Result<()> {
        let first = standing.program.first.lock().take();
        match (&standing.body, first) {
            (Body::Stopped, _) => Ok(()),
            (Body::Reevaluated(_), Some(first)) => self.take_whole(standing, standing.instant, Ok(first)),
            // What it has sent is in the journal, and stands until its next instant.
            (Body::Reevaluated(_), None)
                if !standing.sends_results()
                    && let Some(published) = &standing.published =>
            {
                let rows = published.rows.rows.copies(&codec_of(&standing.program)?)?;
                standing.set_latest(Some(Ok(standing
                    .program
                    .answer(vec![standing.program.batch(rows.columns.clone(), rows.len())?]))));
                Ok(())
            }
            (Body::Reevaluated(_), None) => self.reevaluate(standing, standing.instant),
            (body, _) => {
                if let Body::Operators(sink) = body
                    && let Some(error) = sink.failure().filter(|_| is_new && !standing.sends_results())
                {
                    let content = Content::Error(error.clone());
                    self.outbox.emit(standing, standing.instant, content);
                }
                standing.seq += u64::from(standing.sends_results());
                self.note_lead(standing);
                self.announce(standing, true)
            }
        }
    }

    /// Starts a query that is not in the catalog, whose first result its session has been given.
    pub fn start_own(
        &mut self,
        program: Arc<Program>,
        audience: Audience,
        is_expendable: bool,
        named: &dyn RunningQueries,
    ) {
        let is_refused = is_expendable && self.would_wait_for_lanes(&program.definition);
        if !is_refused {
            self.rejoin_for(&program.definition);
        }
        if self.role == Role::Bare {
            self.start_shadows(&program, named);
        }
        let id = self.insert(program, audience, is_expendable);
        self.with_query(id, |engine, standing| {
            (standing.seq, standing.instant) = (u64::from(standing.sends_results()), engine.time);
            if is_refused {
                return Err(too_slow());
            }
            let has_baseline = !standing.sends_results();
            engine.watchdog.state.lock().newcomer = Some(id);
            let connected = engine.connect(standing, PendingChanges::default(), has_baseline);
            engine.watchdog.state.lock().newcomer = None;
            connected?;
            let first = standing.program.first.lock().take();
            match (&mut standing.body, first.filter(|_| has_baseline)) {
                (Body::Operators(sink), Some(first)) => {
                    sink.add_pending(&sink::rows_of(&first)?, -1)?;
                    if standing.program.period.is_none() { engine.drain_sink(standing, true) } else { Ok(()) }
                }
                (_, Some(first)) => engine.take_whole(standing, engine.time, Ok(first)),
                (_, None) => Ok(()),
            }
        });
        self.flush();
    }

    /// Gives a query its body. With `adds_present`, all of the result that it has now is pending too.
    pub(super) fn connect(
        &mut self,
        standing: &mut RunningQuery,
        pending: PendingChanges,
        adds_present: bool,
    ) -> Result<()> {
        let (program, id) = (standing.program.clone(), standing.program.definition.id);
        let max_bytes = self.limit_of(&program);
        self.supply(&program)?;
        if let Some(period) = self.period_of(&program) {
            standing.counted = period.count;
            if !matches!(program.strategy, Strategy::Panes(_)) || standing.published.is_some() || !standing.is_named() {
                period.attended.insert(id);
            }
        }
        match (&program.strategy, program.period) {
            (Strategy::Panes(indexed), Some(length)) if let Some(period) = self.periods.get_mut(&length) => {
                let stream = stream_in(&self.snapshot, indexed.stream.id)?;
                let (mut aggregation, reach) =
                    (indexed.aggregation.clone(), indexed.reach.and(TimeWindow::retained_by(&stream)));
                aggregation.filter.narrow_times(stream.floor..=Micros::MAX);
                let panes = period.panes.entry(indexed.stream.id).or_insert_with(|| Panes::new(length));
                let member = panes.join(id.0, (&aggregation, &indexed.name), reach, (stream, self.time), max_bytes)?;
                standing.body = Body::Panes(member, panes.changed(member));
                self.note_lead(standing);
            }
            (Strategy::Operators(planned), _) => {
                if program.period.is_some() {
                    self.catch_up_periodic();
                }
                let mut results = HashMap::new();
                for part in planned.spec.parts() {
                    match &part.operation {
                        Operation::Query(read) => {
                            self.with_query(read.id, Self::start_publishing);
                            results.insert(read.id, self.published_by(read.id));
                        }
                        _ if program.period.is_some() || !(standing.sends_results() || program.has_now) => {}
                        operation => operation
                            .source()
                            .into_iter()
                            .for_each(|source| _ = self.watchers.entry(source).or_default().insert(id)),
                    }
                }
                let (none, graph) =
                    (Saved::default(), if program.period.is_some() { &mut self.periodic } else { &mut self.stepwise });
                let terms = AttachOptions {
                    query: id,
                    setting: OperatorConfig {
                        runtime: &self.runtime,
                        max_bytes,
                        lifetime: program.lifetime(),
                        is_adaptive: program.definition.limits.is_adaptive,
                        tolerance: program.definition.limits.tolerance,
                        schedule: standing.schedule.clone(),
                    },
                    refreshed: if program.period.is_some() { standing.refreshed } else { self.snapshot.commit },
                    result_of: &|read| results[&read].clone(),
                    saved: self.resumed.as_ref().map_or(&none, |(_, saved)| saved),
                };
                let mut sink = Box::new(Sink::new(program.clone(), planned.clone(), pending, max_bytes)?);
                sink.connect(graph.attach(&planned.spec, &terms)?, graph);
                let ready = match adds_present {
                    true => sink.add_present(graph, 1),
                    false => {
                        sink.adopt_failure();
                        if standing.sends_results() { sink.keep_result(graph) } else { Ok(()) }
                    }
                };
                standing.body = Body::Operators(sink);
                ready?;
                self.update_error_bound(standing)?;
            }
            _ => standing.body = Body::Reevaluated(Box::default()),
        }
        Ok(())
    }

    pub(super) fn limit_of(&self, program: &Program) -> usize {
        program.definition.limits.max_state.unwrap_or(self.memory / 2)
    }

    /// Keeps count of how high the `seq` of a query on panes can be.
    fn note_lead(&mut self, standing: &RunningQuery) {
        if let Some(period) = self.period_of(&standing.program)
            && matches!(standing.body, Body::Panes(..))
        {
            period.lead = period.lead.max(standing.seq.saturating_sub(period.count));
        }
    }

    /// Takes a query's body away, and gives what it had not sent.
    pub(super) fn disconnect(&mut self, standing: &mut RunningQuery) -> Option<PendingChanges> {
        self.count_refreshes(standing);
        let (program, id) = (&standing.program, standing.program.definition.id);
        match (std::mem::replace(&mut standing.body, Body::Stopped), &program.strategy) {
            (Body::Panes(member, _), Strategy::Panes(indexed)) => {
                let all = &mut self.periods.get_mut(&program.period?)?.panes;
                all.get_mut(&indexed.stream.id)?.leave(member);
                all.retain(|_, panes| !panes.is_empty());
                None
            }
            (Body::Operators(sink), Strategy::Operators(planned)) => {
                self.graph(program.period.is_some()).detach(id, &sink.attachment);
                for source in planned.spec.parts().into_iter().filter_map(|part| part.operation.source()) {
                    self.watchers.get_mut(&source).map(|watchers| watchers.remove(&id));
                }
                Some(sink.pending)
            }
            _ => None,
        }
    }

    pub fn remove(&mut self, id: ObjectId) {
        self.remove_apart(id);
        self.with_query(id, |engine, standing| {
            engine.disconnect(standing);
            Ok(())
        });
        self.withdraw(id);
    }

    /// Takes out a query that has been disconnected.
    pub(super) fn withdraw(&mut self, id: ObjectId) -> Option<Box<RunningQuery>> {
        let standing = self.queries.all.remove(&id)?;
        if standing.is_named() {
            self.names.remove(&standing.program.definition.name);
        }
        self.load.tolerant.remove(&id);
        self.watchdog.withdraw(id);
        if let Some(length) = standing.program.period
            && let Some(period) = self.periods.get_mut(&length)
        {
            period.attended.remove(&id);
            period.members -= 1;
            if period.members == 0 {
                self.periods.remove(&length);
            }
        }
        Some(standing)
    }

    /// Ends a query that has been dropped, and the bare ones that read a relation that has.
    pub(super) fn drop_relation(&mut self, id: ObjectId, name: &str) {
        self.watchers.remove(&id);
        self.remove(id);
        if self.queries.all.len() > self.names.len() {
            let error = Code::UndefinedTable.error(format_args!("relation \"{name}\" has been dropped"));
            let reads_it = |standing: &RunningQuery| {
                !standing.is_named() && standing.program.definition.reads.iter().any(|read| read.id == id)
            };
            let readers = self.queries.all.iter().filter(|(_, standing)| reads_it(standing));
            self.queries.failed.extend(readers.map(|(reader, _)| (*reader, error.clone())).collect::<Vec<_>>());
            self.stop_failed();
        }
    }

    /// Stops the queries that have failed, and tells their listeners. One with SYNC whose state has
    /// only grown too large goes on by re-evaluation if that gives the same messages.
    pub(super) fn stop_failed(&mut self) {
        if !self.queries.failed.is_empty() {
            self.follow_verdicts((self.snapshot.clone(), self.time));
        }
        let mut mended = foldhash::HashSet::default();
        while let failed @ [_, ..] = &*std::mem::take(&mut self.queries.failed) {
            for (id, error) in failed.iter().filter(|(id, _)| mended.insert(*id)) {
                self.with_query(*id, |engine, standing| engine.stop(standing, error));
            }
        }
    }

    fn stop(&mut self, standing: &mut RunningQuery, error: &Error) -> Result<()> {
        if error.code == Code::ProgramLimitExceeded && self.degrade(standing) {
            return Ok(());
        }
        let program = standing.program.clone();
        let can_go_on = error.code == Code::ProgramLimitExceeded
            && standing.sends_results()
            && program.definition.limits.max_state.is_none()
            && !matches!(standing.body, Body::Reevaluated(_));
        self.disconnect(standing);
        tracing::warn!(query = program.definition.name, %error, "a continuous query cannot go on incrementally");
        if let Some(period) = program.period.filter(|_| can_go_on).and_then(|length| self.periods.get_mut(&length)) {
            period.attended.insert(program.definition.id);
            standing.body = Body::Reevaluated(Box::default());
            return self.reevaluate(standing, standing.instant);
        }
        standing.set_latest(Some(Err(error.clone())));
        self.outbox.emit(standing, self.time, Content::Error(error.clone()));
        if standing.published.is_some() { self.compare(standing) } else { Ok(()) }
    }
}
