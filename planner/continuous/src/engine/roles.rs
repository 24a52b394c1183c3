//! An engine in a cluster, where the named queries are spread over shards and every node runs its own sessions'
//! bare ones.
//!
//! A bare query that reads a named query with SYNC gets a shadow: a copy of that query on its own node, with no
//! listeners.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use stardb_query::Parameters;
use stardb_query::results::RunningQueries;
use stardb_query::scan::TimeWindow;
use stardb_storage::space::Rect;
use stardb_storage::{EXPIRY_GRACE, Micros, ObjectId, QueryDefinition, Relation, Snapshot};
use stardb_types::Result;
use stardb_types::value::datetime::HOUR;

use super::running::QueryBody;
use super::{Audience, Engine, Role};
use crate::Program;
use crate::program::Strategy;
use crate::program::sink::PendingChanges;
use crate::progress::ProgressRecord;
use crate::timing::Timing;

/// The rows of a stream that an engine has to be fed, and to keep.
pub struct NeededRows {
    /// The bounds of the queries' regions. [`Rect::EVERYWHERE`] stands for all rows, with or without a location.
    pub areas: Vec<Rect>,
    /// The rows are kept from this offset to the clock on. `MAX` keeps none.
    pub offset: Micros,
}

pub type NeededStreams = HashMap<ObjectId, NeededRows>;

fn silence() -> Audience {
    Audience::Pipe(Box::new(drop))
}

impl Engine {
    /// What a query in event time needs in order to go on from a time. It has all cells, since it counts their late rows.
    fn add_needs_from(&self, timing: &Timing, start: Micros, needs: &mut NeededStreams) {
        let behind = (self.time - start).max(timing.delay()) + timing.period.unwrap_or(0) + EXPIRY_GRACE;
        for (id, window) in &timing.windows {
            let window = window
                .intersect(self.snapshot.stream(*id).map(|stream| timing.visible_times(stream)).unwrap_or_default());
            let need = needs.entry(*id).or_insert(NeededRows { areas: Vec::new(), offset: Micros::MAX });
            need.areas.push(Rect::EVERYWHERE);
            need.offset = window.from.or(window.to).map_or(need.offset, |from| need.offset.min(from - behind));
        }
    }

    fn add_needs(&self, program: &Program, needs: &mut NeededStreams) {
        if let Some(timing) = &program.timing {
            return self.add_needs_from(timing, self.time, needs);
        }
        for read in program.strategy.stream_reads() {
            let from = if let Strategy::Panes(_) = program.strategy {
                // Panes are loaded from the workers' views, unless many queries may well share a short window.
                read.time_window.from.filter(|from| *from >= -HOUR)
            } else {
                // Operators read the rows that are still to enter or leave a window.
                let retained = self.snapshot.stream(read.stream).map(|stream| TimeWindow::retained_by(stream));
                let time_window = read.time_window.intersect(retained.unwrap_or_default());
                time_window.from.or(time_window.to)
            };
            let need = needs.entry(read.stream).or_insert(NeededRows { areas: Vec::new(), offset: Micros::MAX });
            need.areas.push(read.bounds);
            need.offset = need.offset.min(from.unwrap_or(Micros::MAX));
        }
    }

    pub fn needs(&self) -> NeededStreams {
        let mut needs = NeededStreams::default();
        self.queries
            .all
            .values()
            .map(|query| &query.program)
            .chain(self.lane_programs())
            .for_each(|program| self.add_needs(program, &mut needs));
        needs
    }

    /// Has the host fetch the rows that some queries are about to read.
    pub(super) fn supply(&mut self, programs: &[&Program]) -> Result<()> {
        let add_needs = |needs: &mut NeededStreams| programs.iter().for_each(|program| self.add_needs(program, needs));
        let supplied = self.outbox.host.supply(&add_needs)?;
        self.take_supplied(supplied);
        Ok(())
    }

    /// The same for a query in event time that starts at some time.
    pub(super) fn supply_from(&mut self, program: &Program, start: Micros) -> Result<()> {
        let add_needs = |needs: &mut NeededStreams| {
            program.timing.iter().for_each(|timing| self.add_needs_from(timing, start, needs))
        };
        let supplied = self.outbox.host.supply(&add_needs)?;
        self.take_supplied(supplied);
        Ok(())
    }

    fn take_supplied(&mut self, supplied: Option<Arc<Snapshot>>) {
        if let Some(snapshot) = supplied {
            self.stepwise.snapshot = snapshot.clone();
            self.snapshot = snapshot;
        }
    }

    /// All that another engine needs to go on with the named queries from here.
    pub fn whole_progress(&mut self) -> Result<ProgressRecord> {
        self.rejoin(|_| true);
        self.catch_up_periodic();
        self.write_progress()?;
        self.flush();
        Ok(self.progress_record(true, &[]))
    }

    /// The snapshot that the engine has reached.
    pub fn snapshot(&self) -> &Arc<Snapshot> {
        &self.snapshot
    }

    /// Leaves the named queries to another engine.
    pub fn retire(&mut self) {
        self.rejoin(|_| true);
        self.end_dormancy();
        self.role = Role::Bare;
        self.assignment = None;
        self.outbox.stop_logging();
        self.outbox.unstored.clear();
        for id in std::mem::take(&mut self.names).into_values() {
            let Some(query) = self.queries.all.get_mut(&id) else { continue };
            query.audience = silence();
            query.history = Default::default();
            if let Some(published) = &mut query.published {
                published.rows.stop_logging();
            }
        }
        self.drop_unread_shadows();
    }

    /// Collects the named queries that a query reads, directly or not, each after the queries that it reads.
    fn named_reads(&self, definition: &QueryDefinition, found: &mut Vec<Arc<QueryDefinition>>) {
        for read in
            definition.reads.iter().filter_map(|read| self.snapshot.with_id(read.id).and_then(Relation::as_query))
        {
            if found.iter().all(|known| known.id != read.id) {
                self.named_reads(read, found);
                found.push(read.clone());
            }
        }
    }

    /// Starts the shadows that a bare query needs, each with the result that its named query has now.
    pub(super) fn start_shadows(&mut self, program: &Program, results: &dyn RunningQueries) {
        let mut reads = Vec::new();
        self.named_reads(&program.definition, &mut reads);
        reads.retain(|read| !self.queries.all.contains_key(&read.id));
        for read in reads {
            let plan = self.plan(&read, Parameters::default());
            let Some(shadow) = plan.ok().filter(|shadow| shadow.period.is_some()) else { continue };
            let id = self.insert(shadow, silence(), false);
            self.with_query(id, |engine, query| {
                engine.connect(query, PendingChanges::default(), false)?;
                query.set_latest(results.latest_result(id));
                query.body.mark_changed();
                Ok(())
            });
        }
    }

    pub(super) fn drop_unread_shadows(&mut self) {
        let is_shadow = |id: &ObjectId| self.snapshot.with_id(*id).is_some();
        let mut reads = Vec::new();
        for (_, bare) in self.queries.all.iter().filter(|(id, _)| !is_shadow(id)) {
            self.named_reads(&bare.program.definition, &mut reads);
        }
        let read: HashSet<_> = reads.iter().map(|read| read.id).collect();
        let unread = self.queries.all.keys().copied().filter(|id| is_shadow(id) && !read.contains(id));
        unread.collect::<Vec<_>>().into_iter().for_each(|id| self.remove(id));
    }

    /// Stops every query, and tells its listeners why.
    pub fn fail_all(&mut self, error: &stardb_types::Error) {
        self.fail_where(error, |_| true);
    }

    /// Stops the queries that follow a stream. A named query starts again when the stream is truncated.
    pub fn fail_readers(&mut self, stream: ObjectId, error: &stardb_types::Error) {
        let follows = move |program: &Program| match &program.strategy {
            Strategy::Panes(indexed) => indexed.stream.id == stream,
            Strategy::Operators(plan) => plan.spec.streams().any(|(id, _)| id == stream),
            Strategy::Reevaluate(_) => {
                program.timing.iter().flat_map(|timing| &timing.windows).any(|(id, _)| *id == stream)
            }
        };
        self.fail_where(error, follows);
    }

    fn fail_where(&mut self, error: &stardb_types::Error, is_hit: impl Fn(&Program) -> bool + Copy + Send + 'static) {
        for (handle, error) in self.lanes.iter().zip(std::iter::repeat(error.clone())) {
            handle.lane.run_before_events(Box::new(move |engine| engine.fail_where(&error, is_hit)));
        }
        let running = self
            .queries
            .all
            .iter()
            .filter(|(_, query)| !matches!(query.body, QueryBody::Stopped) && is_hit(&query.program));
        self.queries.failed.extend(running.map(|(id, _)| (*id, error.clone())).collect::<Vec<_>>());
        self.flush();
    }
}
