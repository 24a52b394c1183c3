//! Starts and stops queries.

use std::collections::HashMap;
use std::sync::Arc;

use stardb_query::Parameters;
use stardb_query::results::RunningQueries;
use stardb_query::scan::TimeWindow;
use stardb_storage::{MAX_PAUSE, Micros, ObjectId, QueryDefinition};
use stardb_types::{Code, Error, Result};

use super::event_clock::EventClock;
use super::refresh::{Period, codec_of};
use super::running::{MessageHistory, Published, QueryBody, RunningQuery};
use super::succession::{Inheritance, first_progress};
use super::watchdog::too_slow;
use super::{Audience, Engine, Role};
use crate::Program;
use crate::graph::{AttachOptions, SavedSynopses, catch_panics, stream_in};
use crate::operators::OperatorConfig;
use crate::panes::Panes;
use crate::program::Strategy;
use crate::program::sink::{self, MessageContent, PendingChanges, Sink};
use crate::progress::{EventTimeProgress, QueryProgress};
use crate::spec::Operation;
use stardb_storage::Column;

impl Engine {
    pub(super) fn create(&mut self, definition: &Arc<QueryDefinition>, left: Option<Inheritance>) {
        let inheritance = self.inheritance_of(definition, left);
        if inheritance.seq == 0 && self.start_dormant(definition, self.time, self.dormant.awake_count()) {
            return;
        }
        self.rejoin_for(definition);
        let prepared = self.outbox.host.prepared(definition.id).filter(|program| program.lookups.is_empty());
        let program = prepared.map_or_else(|| self.plan(definition, Parameters::default()), Ok);
        self.start_new(definition, program, inheritance);
    }

    /// Starts a named query at the present instant.
    pub(super) fn start_new(
        &mut self,
        definition: &Arc<QueryDefinition>,
        program: Result<Arc<Program>>,
        inheritance: Inheritance,
    ) {
        let Inheritance { seq, messages, handover } = inheritance;
        let event_time =
            program.as_ref().ok().and_then(|program| first_progress(program, handover, self.time)).map(Box::new);
        let entry = QueryProgress { refreshed: self.snapshot.commit, event_time, ..QueryProgress::default() };
        self.watchdog.state.lock().starting =
            Some(definition.id).filter(|id| self.snapshot.readers_of(*id).next().is_none());
        self.start_stored(definition, program, Some(entry), true);
        self.watchdog.state.lock().starting = None;
        self.with_query(definition.id, |engine, query| {
            query.seq = query.seq.max(seq);
            if !query.keeps_messages() {
                engine.outbox.highest_seq = engine.outbox.highest_seq.max(seq);
            }
            query.event_clock.iter_mut().for_each(|own| own.log_anew());
            if query.keeps_messages() && seq > 0 {
                query
                    .history
                    .unlogged
                    .extend(messages.iter().filter(|_| engine.outbox.progress_log.is_some()).cloned());
                messages.into_iter().for_each(|message| query.history.push(message));
                engine.outbox.touched.insert(definition.id);
            }
            engine.run_first_instant(query, true)
        });
    }

    /// The latest instant of a query that starts now.
    pub(super) fn latest_instant(&self, definition: &QueryDefinition, period: Option<Micros>) -> Micros {
        let created = Some(definition.created).filter(|created| created - self.time <= MAX_PAUSE);
        let last = |length: Micros| (self.time - self.time.rem_euclid(length)).max(created.unwrap_or(Micros::MIN));
        period.map_or(self.time, last)
    }

    pub(super) fn plan(&self, definition: &Arc<QueryDefinition>, parameters: Parameters) -> Result<Arc<Program>> {
        catch_panics(|| Program::of_stored(definition, parameters, &self.runtime, &self.snapshot)).map(Arc::new)
    }

    /// Plans a query anew, for the same way of following the database.
    pub(super) fn plan_like(&self, program: &Program, is_replay: bool) -> Result<Arc<Program>> {
        let parameters = program.parameters.clone();
        catch_panics(|| Program::planned(&program.definition, parameters, is_replay, &self.runtime, &self.snapshot))
            .map(Arc::new)
    }

    /// Gives a query in event time its clock. One that is new, or sends whole results, starts from its latest instant.
    fn start_event_clock(&self, query: &mut RunningQuery, logged: EventTimeProgress, is_new: bool) {
        let Some(timing) = query.program.timing.clone() else { return };
        let mut own = EventClock::new(timing.clone(), self.time - timing.delay(), logged, self.snapshot.clone());
        // The instant at a `since` itself would have only earlier rows.
        let is_since = is_new && timing.period.is_some() && query.program.definition.since() == Some(own.time + 1);
        query.instant = timing.instant_at(own.time + Micros::from(is_since));
        if is_new || query.is_rstream() {
            own.time = query.instant;
        }
        query.event_clock = Some(Box::new(own));
    }

    pub(super) fn insert(&mut self, program: Arc<Program>, audience: Audience, is_expendable: bool) -> ObjectId {
        program.definition.reads.iter().for_each(|read| self.wake_now(read.id));
        let instant = self.latest_instant(&program.definition, program.period);
        let schedule = program.can_sample().then(Arc::default);
        self.register(Box::new(RunningQuery {
            program,
            audience,
            is_expendable,
            body: QueryBody::Stopped,
            event_clock: None,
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

    pub(super) fn register(&mut self, query: Box<RunningQuery>) -> ObjectId {
        let QueryDefinition { id, ref name, .. } = *query.program.definition;
        if let Some(length) = query.program.period {
            self.periods.entry(length).or_insert_with(|| Period::before(self.time, length)).query_count += 1;
        }
        if query.is_named() {
            self.names.insert(name.clone(), id);
        }
        if query.program.timing.is_some() {
            self.in_event_time.insert(id);
        }
        query.program.lookups.iter().for_each(|table| *self.looked_up.entry(*table).or_default() += 1);
        if query.schedule.is_some() {
            self.load.tolerant.insert(id);
        }
        self.dormant.register(&query, self.time);
        self.watchdog.register(&query);
        self.queries.all.insert(id, query);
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
        let is_replay = definition.since().is_some() && entry.as_ref().is_some_and(|entry| entry.event_time.is_some());
        let program = match program {
            Ok(program) if is_replay && program.timing.is_none() => self.plan_like(&program, true),
            other => other,
        };
        let id = self.insert(
            program.clone().unwrap_or_else(|_| Arc::new(Program::unplanned(definition))),
            Audience::Everyone,
            false,
        );

        self.with_query(id, |engine, query| {
            // A query that has written nothing has seen no row in a `[NOW]` window.
            let QueryProgress { seq, refreshed, messages, pending, published, event_time, .. } =
                entry.unwrap_or(QueryProgress { refreshed: engine.snapshot.commit, ..QueryProgress::default() });
            let reserved = engine.resumed.as_ref().map_or(0, |(reserved, _)| *reserved);
            query.seq = if query.program.keeps_messages() { seq } else { reserved };
            query.seq = query.seq.max(engine.snapshot.reserved_values(ObjectId::of_name(&definition.name)));
            if query.program.period.is_some() {
                query.refreshed = refreshed;
            }
            if is_new {
                query.instant = engine.time;
            } else if query.is_rstream() && published.is_none() {
                // Its last result was not kept, and the new one is over the rows as they are here.
                query.instant = query.instant.max(engine.time);
            }
            engine.start_event_clock(query, *event_time.unwrap_or_default(), is_new);
            crate::progress::without_deleted(messages).into_iter().for_each(|message| query.history.push(message));
            query.history.trim(engine.time.saturating_sub(definition.limits.history), definition.limits.history_size);
            query.published =
                published.map(|rows| Box::new(Published { rows: PendingChanges::new(Some(&rows)), error: None }));
            program?;
            if let Some(error) = &engine.outbox.failure {
                return Err(error.clone());
            }
            let is_logged = engine.outbox.progress_log.is_some() && !query.is_rstream();
            if is_new && query.program.has_now {
                engine.outbox.touched.insert(id);
            }
            engine.connect(query, PendingChanges::new(is_logged.then_some(&pending)), false)
        });
    }

    /// Gives a named query its first instant, after its creation or after a restart.
    pub(super) fn run_first_instant(&mut self, query: &mut RunningQuery, is_new: bool) -> Result<()> {
        let first = query.program.first.lock().take();
        match (&query.body, first) {
            (QueryBody::Stopped, _) => Ok(()),
            // Its first message is that of its next instant.
            (QueryBody::Reevaluated(_), _) if query.event_clock.is_some() && !query.is_rstream() => {
                self.start_publishing(query)
            }
            _ if query.event_clock.is_some() && query.is_rstream() => Ok(()),
            (QueryBody::Reevaluated(_), Some(first)) => self.accept_result(query, query.instant, Ok(first)),
            // The result that the query sent last is in the progress log, and is valid until its next instant.
            (QueryBody::Reevaluated(_), None)
                if !query.is_rstream()
                    && let Some(published) = &query.published =>
            {
                let rows = published.rows.rows.copies(&codec_of(&query.program)?)?;
                query.set_latest(Some(Ok(query
                    .program
                    .build_result(vec![query.program.batch(rows.columns.clone(), rows.len())?]))));
                Ok(())
            }
            (QueryBody::Reevaluated(_), None) => self.reevaluate(query, query.instant),
            (body, _) => {
                if let QueryBody::Operators(sink) = body
                    && let Some(error) = sink.failure().filter(|_| is_new && !query.is_rstream())
                {
                    let content = MessageContent::Error(error.clone());
                    self.outbox.emit(query, query.instant, content);
                }
                query.seq += u64::from(query.is_rstream());
                self.note_lead(query);
                self.announce(query, true)
            }
        }
    }

    /// Starts a bare query, whose session has already been given the first result.
    pub fn start_bare(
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
        // The tables may have changed since its session planned it.
        let replanned = (!program.lookups.is_empty()).then(|| self.plan_like(&program, false).ok()).flatten();
        if let Some(replanned) = &replanned {
            *replanned.first.lock() = program.first.lock().take();
        }
        let id = self.insert(replanned.unwrap_or(program), audience, is_expendable);
        self.with_query(id, |engine, query| {
            query.seq = u64::from(query.is_rstream());
            query.instant = engine.time;
            engine.start_event_clock(query, EventTimeProgress::default(), true);
            if is_refused {
                return Err(too_slow());
            }
            let has_baseline = !query.is_rstream();
            engine.watchdog.state.lock().starting = Some(id);
            let connected = engine.connect(query, PendingChanges::default(), has_baseline);
            engine.watchdog.state.lock().starting = None;
            connected?;
            let first = query.program.first.lock().take();
            match (&mut query.body, first.filter(|_| has_baseline)) {
                (QueryBody::Operators(sink), Some(first)) => {
                    sink.add_pending(&sink::rows_of(&first)?, -1)?;
                    if !query.program.is_periodic() { engine.drain_sink(query, true) } else { Ok(()) }
                }
                (_, Some(first)) => engine.accept_result(query, query.instant, Ok(first)),
                (_, None) => Ok(()),
            }
        });
        self.flush();
    }

    /// Builds a query's execution state. With `adds_present`, its whole present result is added to `pending`.
    pub(super) fn connect(
        &mut self,
        query: &mut RunningQuery,
        pending: PendingChanges,
        adds_present: bool,
    ) -> Result<()> {
        let program = query.program.clone();
        let id = query.program.definition.id;
        let max_bytes = self.limit_of(&program);
        match &mut query.event_clock {
            Some(own) => {
                self.supply_from(&program, own.start_time())?;
                own.start_graph(self.snapshot.clone(), self.time);
            }
            None => self.supply(&[&program])?,
        }
        if let Some(period) = self.period_of(&program) {
            query.counted = period.count;
            let is_taken = query.published.is_some() || !query.is_named() || program.definition.target().is_some();
            if is_taken || !matches!(program.strategy, Strategy::Panes(_)) {
                period.visited.insert(id);
            }
        }
        match (&program.strategy, program.period) {
            (Strategy::Panes(indexed), Some(length)) if let Some(period) = self.periods.get_mut(&length) => {
                let stream = stream_in(&self.snapshot, indexed.stream.id)?;
                let mut aggregation = indexed.aggregation.clone();
                let time_window = indexed.time_window.intersect(TimeWindow::retained_by(stream));
                aggregation.filter.narrow_times(stream.floor..=Micros::MAX);
                let panes = period.panes.entry(indexed.stream.id).or_insert_with(|| Panes::new(length));
                let handle = panes.add_query(
                    id.0,
                    (&aggregation, &indexed.aggregation_key),
                    time_window,
                    (stream, self.time),
                    max_bytes,
                )?;
                query.body = QueryBody::Panes(handle, panes.changed(handle));
                self.note_lead(query);
            }
            (Strategy::Operators(plan), _) => {
                if program.period.is_some() {
                    self.catch_up_periodic();
                }
                let mut results = HashMap::new();
                for part in plan.spec.parts() {
                    match &part.operation {
                        Operation::Query(read) => {
                            self.with_query(read.id, Self::start_publishing);
                            results.insert(read.id, self.published_by(read.id));
                        }
                        _ if program.period.is_some() || program.timing.is_some() => {}
                        _ if !(query.is_rstream() || program.has_now) => {}
                        operation => {
                            if let Some(source) = operation.source() {
                                self.watchers.entry(source).or_default().insert(id);
                            }
                        }
                    }
                }
                let none = SavedSynopses::default();
                let is_rstream = query.is_rstream();
                let saved = self.resumed.as_ref().filter(|_| program.timing.is_none() && program.lookups.is_empty());
                let graph = match &mut query.event_clock {
                    Some(own) => &mut own.graph,
                    None if program.period.is_some() => &mut self.periodic,
                    None => &mut self.stepwise,
                };
                let options = AttachOptions {
                    query: id,
                    config: OperatorConfig {
                        runtime: &self.runtime,
                        max_bytes,
                        lifetime: program.lifetime(),
                        is_adaptive: program.definition.limits.is_adaptive,
                        tolerance: program.definition.limits.tolerance,
                        schedule: query.schedule.clone(),
                    },
                    refreshed: if program.period.is_some() { query.refreshed } else { self.snapshot.commit },
                    result_of: &|read| results[&read].clone(),
                    saved: saved.map_or(&none, |(_, saved)| saved),
                };
                let mut sink = Box::new(Sink::new(program.clone(), plan.clone(), pending, max_bytes)?);
                sink.connect(graph.attach(&plan.spec, &options)?, graph);
                let ready = match adds_present {
                    true => sink.add_present(graph, 1),
                    false => {
                        sink.adopt_failure();
                        if is_rstream { sink.keep_result(graph) } else { Ok(()) }
                    }
                };
                let restored = query.event_clock.as_mut().map_or(Ok(()), |own| own.restore_states(&sink.attachment));
                query.body = QueryBody::Operators(sink);
                ready.and(restored)?;
                self.update_error_bound(query)?;
            }
            _ => query.body = QueryBody::Reevaluated(Box::default()),
        }
        Ok(())
    }

    pub(super) fn limit_of(&self, program: &Program) -> usize {
        program.definition.limits.max_state.unwrap_or(self.memory / 2)
    }

    /// Updates the period's bound on the `seq` of its queries on panes.
    fn note_lead(&mut self, query: &RunningQuery) {
        if let Some(period) = self.period_of(&query.program)
            && matches!(query.body, QueryBody::Panes(..))
        {
            period.max_seq_lead = period.max_seq_lead.max(query.seq.saturating_sub(period.count));
        }
    }

    /// Drops a query's execution state, and returns the changes that it had not sent.
    pub(super) fn disconnect(&mut self, query: &mut RunningQuery) -> Option<PendingChanges> {
        self.count_refreshes(query);
        let program = &query.program;
        let id = query.program.definition.id;
        match (std::mem::replace(&mut query.body, QueryBody::Stopped), &program.strategy) {
            (QueryBody::Panes(handle, _), Strategy::Panes(indexed)) => {
                let all = &mut self.periods.get_mut(&program.period?)?.panes;
                all.get_mut(&indexed.stream.id)?.remove_query(handle);
                all.retain(|_, panes| !panes.is_empty());
                None
            }
            (QueryBody::Operators(sink), Strategy::Operators(plan)) => {
                self.graph(program, &mut query.event_clock).detach(id, &sink.attachment);
                for source in plan.spec.parts().into_iter().filter_map(|part| part.operation.source()) {
                    if let Some(watchers) = self.watchers.get_mut(&source) {
                        watchers.remove(&id);
                    }
                }
                Some(sink.pending)
            }
            _ => None,
        }
    }

    pub fn remove(&mut self, id: ObjectId) {
        self.remove_from_lanes(id);
        self.remove_dormant(id);
        self.with_query(id, |engine, query| {
            engine.disconnect(query);
            Ok(())
        });
        self.unregister(id);
    }

    /// Takes out a query that has been disconnected.
    pub(super) fn unregister(&mut self, id: ObjectId) -> Option<Box<RunningQuery>> {
        let query = self.queries.all.remove(&id)?;
        if query.is_named() {
            self.names.remove(&query.program.definition.name);
        }
        self.in_event_time.remove(&id);
        for table in &query.program.lookups {
            if *self.looked_up.entry(*table).and_modify(|count| *count -= 1).or_default() == 0 {
                self.looked_up.remove(table);
            }
        }
        self.load.tolerant.remove(&id);
        self.watchdog.unregister(id);
        self.dormant.unregister(id);
        if let Some(length) = query.program.period
            && let Some(period) = self.periods.get_mut(&length)
        {
            period.visited.remove(&id);
            self.leave_period(length);
        }
        Some(query)
    }

    /// Counts a query out of its period, which ends with its last query.
    pub(super) fn leave_period(&mut self, length: Micros) {
        if let Some(period) = self.periods.get_mut(&length) {
            period.query_count -= 1;
            if period.query_count == 0 {
                self.periods.remove(&length);
            }
        }
    }

    /// Ends a query that has been dropped, and the bare queries that read a dropped relation.
    pub(super) fn drop_relation(&mut self, id: ObjectId, name: &str) {
        self.watchers.remove(&id);
        self.remove(id);
        if self.queries.all.len() > self.names.len() {
            let error = Code::UndefinedTable.error(format_args!("relation \"{name}\" has been dropped"));
            let reads_it = |query: &RunningQuery| {
                !query.is_named() && query.program.definition.reads.iter().any(|read| read.id == id)
            };
            let readers = self.queries.all.iter().filter(|(_, query)| reads_it(query));
            self.queries.failed.extend(readers.map(|(reader, _)| (*reader, error.clone())).collect::<Vec<_>>());
            self.stop_failed();
        }
    }

    /// Ends the bare queries that use a column which has been dropped.
    pub(super) fn drop_columns(&mut self, relation: ObjectId, from: &[Column], to: &[Column]) {
        for position in super::suspension::drops_column(from, to) {
            let error =
                Code::UndefinedColumn.error(format_args!("column \"{}\" has been dropped", from[position].name));
            let uses_it = |Program { definition, parameters, .. }: &Program| {
                definition.reads.iter().any(|read| read.id == relation)
                    && crate::uses_column(definition, (relation, position), parameters, &self.runtime, &self.snapshot)
            };
            let users = self.queries.all.iter().filter(|(_, query)| !query.is_named() && uses_it(&query.program));
            self.queries.failed.extend(users.map(|(user, _)| (*user, error.clone())).collect::<Vec<_>>());
            self.stop_failed();
        }
    }

    /// Stops the queries that have failed, and tells their listeners. A query with SYNC whose state has only grown too
    /// large falls back to re-evaluation, if that gives the same messages.
    pub(super) fn stop_failed(&mut self) {
        if !self.queries.failed.is_empty() {
            self.apply_verdicts((self.snapshot.clone(), self.time));
        }
        let mut stopped = foldhash::HashSet::default();
        while let failed @ [_, ..] = &*std::mem::take(&mut self.queries.failed) {
            for (id, error) in failed {
                if stopped.insert(*id) {
                    self.with_query(*id, |engine, query| engine.stop(query, error));
                }
            }
        }
    }

    fn stop(&mut self, query: &mut RunningQuery, error: &Error) -> Result<()> {
        if error.code == Code::ProgramLimitExceeded && self.degrade(query) {
            return Ok(());
        }
        let program = query.program.clone();
        let can_go_on = error.code == Code::ProgramLimitExceeded
            && query.is_rstream()
            && program.definition.limits.max_state.is_none()
            && !matches!(query.body, QueryBody::Reevaluated(_));
        self.disconnect(query);
        tracing::warn!(query = program.definition.name, %error, "a continuous query cannot go on incrementally");
        if can_go_on && program.is_periodic() && query.event_clock.is_some() {
            query.body = QueryBody::Reevaluated(Box::default());
            return Ok(());
        }
        if let Some(period) = program.period.filter(|_| can_go_on).and_then(|length| self.periods.get_mut(&length)) {
            period.visited.insert(program.definition.id);
            query.body = QueryBody::Reevaluated(Box::default());
            return self.reevaluate(query, query.instant);
        }
        query.set_latest(Some(Err(error.clone())));
        self.outbox.emit(query, self.time, MessageContent::Error(error.clone()));
        if query.published.is_some() { self.publish_changes(query) } else { Ok(()) }
    }
}
