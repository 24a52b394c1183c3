//! Runs the queries in event time. Each follows the engine's clock at its own distance, and visits every instant.
//!
//! A query that reads another's target does not pass the time at which rows were made that are not stored yet. So it
//! sees the same rows however far the clock jumps.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use stardb_query::Parameters;
use stardb_query::results::QueryResult;
use stardb_storage::{Commit, EXPIRY_GRACE, Micros, ObjectId};
use stardb_types::{Error, Result};

use super::Engine;
use super::event_clock::EventClock;
use super::running::{QueryBody, RunningQuery};
use crate::graph::{RoundChanges, stream_in};
use crate::panes::Timeline;
use crate::program::Program;
use crate::program::sink::{Pace, PendingChanges, Sink};

/// A query that goes through stored rows lets other work have its turn after this long.
const TURN: Duration = Duration::from_millis(30);
/// After so many instants in a row at which no row has come or gone, the rest of a jump of the clock is skipped.
const MAX_UNCHANGED_INSTANTS: usize = 100_000;

/// Gives a query's sink what a round of the query's own graph has done.
fn absorb(sink: &mut Sink, mut round: RoundChanges, pace: Pace) -> Result<()> {
    if let Some((_, error)) = round.failed.pop() {
        return Err(error);
    }
    match round.affected.pop() {
        Some((_, affected)) => sink.absorb(round.changes(&sink.attachment, affected.rows), affected.errors, pace),
        None => Ok(()),
    }
}

fn clock_of(query: &mut RunningQuery) -> Result<&mut EventClock> {
    query.event_clock.as_deref_mut().ok_or_else(|| Error::internal("the query is not in event time"))
}

impl Engine {
    fn event_clocks(&self) -> impl Iterator<Item = (&RunningQuery, &EventClock)> {
        let queries = self.in_event_time.iter().filter_map(|id| self.queries.all.get(id));
        let running = queries.filter(|query| !matches!(query.body, QueryBody::Stopped));
        running.filter_map(|query| Some((&**query, query.event_clock.as_deref()?)))
    }

    /// For each target, the clock's time up to which all rows for it are stored.
    fn stored_through(&self) -> HashMap<ObjectId, Micros> {
        let writers =
            self.event_clocks().filter_map(|(query, own)| Some((query.program.definition.target()?.id, own.clock())));
        let mut targets = HashMap::<ObjectId, Micros>::default();
        for (target, time) in self.outbox.unstored_since().map(|(target, due)| (target, due - 1)).chain(writers) {
            targets.entry(target).and_modify(|known| *known = time.min(*known)).or_insert(time);
        }
        targets
    }

    /// Brings the queries in event time as far as they may come, but for those that are replaying.
    pub(super) fn advance_event_time(&mut self) {
        let mut has_moved = !self.in_event_time.is_empty();
        while std::mem::take(&mut has_moved) {
            let stored = self.stored_through();
            let mut is_any_held = false;
            for id in Vec::from_iter(self.in_event_time.iter().copied()) {
                let Some(own) = self.queries.all.get_mut(&id).and_then(|query| query.event_clock.as_mut()) else {
                    continue;
                };
                let held = own
                    .timing
                    .windows
                    .iter()
                    .filter_map(|(stream, _)| stored.get(stream))
                    .fold(self.time, |a, b| a.min(*b));
                is_any_held |= held < self.time;
                own.limit = own.limit.max(held - own.timing.delay());
                if !own.is_replaying {
                    has_moved |= own.time < own.limit;
                    self.catch_up_query(id, None);
                }
            }
            has_moved &= is_any_held;
        }
    }

    pub fn is_replaying(&self) -> bool {
        self.event_clocks().any(|(_, own)| own.is_replaying)
    }

    /// Gives each query that is going through stored rows a turn, and returns whether there was one.
    pub fn replay(&mut self) -> bool {
        let replaying = self.event_clocks().filter(|(_, own)| own.is_replaying);
        let replaying = Vec::from_iter(replaying.map(|(query, _)| query.program.definition.id));
        if replaying.is_empty() || self.unstarted.is_some() {
            return false;
        }
        for id in &replaying {
            self.catch_up_query(*id, Some(Instant::now() + TURN / replaying.len() as u32));
        }
        self.advance_event_time();
        self.flush();
        true
    }

    /// Whether the queries in event time have come to a time of the clock, and the rows for targets up to then are stored.
    /// What waits for a target that fails is not waited for.
    pub fn has_finished(&self, time: Micros) -> bool {
        let is_stuck = || self.outbox.host.targets().is_stuck(&self.snapshot) || self.outbox.failure.is_some();
        let has_unfinished = self.event_clocks().any(|(_, own)| own.clock() < time)
            || self.outbox.unstored_since().any(|(_, due)| due <= time);
        !self.is_replaying() && (!has_unfinished || is_stuck()) || self.time < time
    }

    pub fn time(&self) -> Micros {
        self.time
    }

    /// When the clock alone next gives a query in event time work.
    pub(super) fn next_event_time_due(&mut self) -> Micros {
        let mut due = Micros::MAX;
        for id in &self.in_event_time {
            let Some(query) = self.queries.all.get_mut(id).filter(|query| !matches!(query.body, QueryBody::Stopped))
            else {
                continue;
            };
            let Some(own) = query.event_clock.as_mut().filter(|own| own.clock() >= self.time && !own.is_replaying)
            else {
                continue;
            };
            let next = own
                .timing
                .period
                .map_or_else(|| own.graph.next_due(), |period| own.timing.instant_at(own.time) + period);
            due = due.min(next.saturating_add(own.timing.delay()));
        }
        due
    }

    fn catch_up_query(&mut self, id: ObjectId, deadline: Option<Instant>) {
        let mut has_more = true;
        while std::mem::take(&mut has_more) {
            self.with_query(id, |engine, query| {
                while engine.step_in_event_time(query)? {
                    if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                        return engine.save_if_due(query);
                    } else if engine.outbox.is_full() {
                        has_more = true;
                        return Ok(());
                    }
                }
                engine.end_catching_up(query)
            });
            if has_more {
                self.flush();
            }
        }
        self.stop_failed();
        let has_ended_replay =
            |own: &EventClock| own.timing.is_replay() && !own.is_replaying && own.clock() >= self.time;
        if self.queries.all.get(&id).and_then(|query| query.event_clock.as_deref()).is_some_and(has_ended_replay) {
            self.leave_event_time(id);
        }
    }

    fn end_catching_up(&mut self, query: &mut RunningQuery) -> Result<()> {
        let is_behind = self.is_behind(clock_of(query)?);
        let own = clock_of(query)?;
        own.is_replaying = false;
        own.unchanged_instants = 0;
        if !is_behind && !Arc::ptr_eq(&own.graph.snapshot, &self.snapshot) {
            own.graph.snapshot = self.snapshot.clone();
        }
        self.save_if_due(query)
    }

    fn save_if_due(&mut self, query: &mut RunningQuery) -> Result<()> {
        if let (Some(own), QueryBody::Operators(sink)) = (&mut query.event_clock, &query.body)
            && self.outbox.progress_log.is_some()
            && own.needs_checkpoint(&sink.attachment)
        {
            own.save_states(&sink.attachment)?;
            self.outbox.is_urgent = true;
        }
        Ok(())
    }

    /// Whether the engine's snapshot may lack rows that a query has yet to take in or out.
    fn is_behind(&self, own: &EventClock) -> bool {
        let grace = if self.outbox.host.has_manual_clock() { 0 } else { EXPIRY_GRACE };
        own.is_replaying || own.clock() + grace < self.time
    }

    /// Operators take each row in and out again, so an Rstream replays long tumbling windows by snapshot queries.
    fn start_or_end_skimming(&mut self, query: &mut RunningQuery) -> Result<()> {
        let may_skim = query.is_rstream() && query.is_named() && matches!(query.body, QueryBody::Operators(_));
        let is_reevaluated = matches!(query.body, QueryBody::Reevaluated(_));
        let own = clock_of(query)?;
        let has_whole_window = own.timing.instant_at(own.limit) > own.time;
        if may_skim && has_whole_window && own.is_replaying && own.timing.has_long_tumbling_windows() {
            own.is_skimming = true;
            self.disconnect(query);
            query.body = QueryBody::Reevaluated(Box::default());
        } else if own.is_skimming && is_reevaluated && !has_whole_window {
            own.is_skimming = false;
            query.program = self.plan_like(&query.program, false)?;
            self.connect(query, PendingChanges::default(), false)?;
        }
        Ok(())
    }

    /// Does one round or one instant, and returns false if the query has come to its limit.
    fn step_in_event_time(&mut self, query: &mut RunningQuery) -> Result<bool> {
        self.start_or_end_skimming(query)?;
        let has_listeners = query.has_listeners(&*self.outbox.host);
        let RunningQuery { event_clock: Some(own), body, .. } = query else { return Ok(false) };
        let sink = match body {
            QueryBody::Operators(sink) => sink,
            QueryBody::Reevaluated(_) => return self.reevaluate_next_instant(query),
            _ => {
                own.time = own.time.max(own.limit);
                return Ok(false);
            }
        };
        if own.graph.time < own.time {
            // The messages of these rows have been sent already, or were never to be.
            return own.graph.advance(own.time).failed.pop().map_or(Ok(true), |(_, error)| Err(error));
        } else if own.time >= own.limit {
            return Ok(false);
        }
        sink.has_listeners = has_listeners;
        let mut instant = own.timing.period.map(|period| own.timing.instant_at(own.time) + period);
        let mut end = instant.map_or(own.limit, |instant| instant.min(own.limit));
        if instant.is_some() && (sink.is_idle() || own.unchanged_instants >= MAX_UNCHANGED_INSTANTS) {
            let last_skipped = own.timing.instant_at(own.limit.min(own.graph.next_due() - 1));
            if last_skipped > own.time {
                instant = None;
                end = last_skipped;
                query.instant = last_skipped;
            }
        }
        let moved_before = own.graph.moved_rows;
        let pace = if own.timing.period.is_some() { Pace::Hold } else { Pace::Instants };
        let round = own.graph.advance(end);
        let is_affected = !round.affected.is_empty();
        absorb(sink, round, pace)?;
        own.time = own.graph.time;
        let has_moved = own.graph.moved_rows > moved_before;
        let ends_instant = instant == Some(own.time);
        own.unchanged_instants = if has_moved { 0 } else { own.unchanged_instants + usize::from(ends_instant) };
        let time = own.time;
        if ends_instant {
            query.instant = time;
            query.refreshed = self.snapshot.commit;
        }
        if ends_instant || has_moved && query.program.is_streaming() {
            query.set_latest(None);
        }
        if is_affected || ends_instant {
            self.outbox.drain(query, time, ends_instant)?;
        }
        Ok(true)
    }

    /// The snapshot query at one of a query's instants.
    pub(super) fn evaluate_in_event_time(
        &self,
        program: &Arc<Program>,
        own: &EventClock,
        instant: Micros,
    ) -> Result<Arc<QueryResult>> {
        self.outbox.host.run(self.job_at(program, own.snapshot_at(instant)?, instant))
    }

    fn reevaluate_next_instant(&mut self, query: &mut RunningQuery) -> Result<bool> {
        let program = query.program.clone();
        let was_empty = matches!(&query.latest, Some(Ok(result)) if result.is_empty());
        let own = clock_of(query)?;
        let last = own.timing.instant_at(own.time);
        let Some(instant) = own.timing.period.map(|period| last + period).filter(|instant| *instant <= own.limit)
        else {
            own.time = own.time.max(own.limit);
            return Ok(false);
        };
        let next_row = own.next_row_after(last)?;
        own.unchanged_instants = if next_row.is_some() { own.unchanged_instants + 1 } else { 0 };
        // The result before this turn may have been of other tables.
        let stays_empty = was_empty && own.unchanged_instants > 1 && !own.timing.selects_by_clock;
        if let Some(next_row) = next_row.filter(|_| stays_empty || own.unchanged_instants >= MAX_UNCHANGED_INSTANTS)
            && let last_skipped = own.timing.instant_at(own.limit.min(next_row - 1))
            && last_skipped > last
        {
            own.time = last_skipped;
            query.instant = last_skipped;
            return Ok(true);
        }
        own.time = instant;
        let result = self.evaluate_in_event_time(&program, own, instant);
        self.accept_result(query, instant, result).map(|()| true)
    }

    /// Counts a commit's late rows. It comes before anything else that the commit does to the queries.
    pub(super) fn note_late_rows(&mut self, commit: &Commit) {
        for id in &self.in_event_time {
            match self
                .queries
                .all
                .get_mut(id)
                .and_then(|query| query.event_clock.as_mut())
                .map(|own| own.note_late_rows(commit))
            {
                Some(Ok(true)) => _ = self.outbox.touched.insert(*id),
                Some(Err(error)) => self.queries.failed.push((*id, error)),
                _ => {}
            }
        }
    }

    /// Gives the queries in event time the engine's new snapshot, and those of a commit's rows whose times have come.
    pub(super) fn follow_in_event_time(&mut self, commit: &Commit) {
        for id in Vec::from_iter(self.in_event_time.iter().copied()) {
            self.with_query(id, |engine, query| {
                let has_listeners = query.has_listeners(&*engine.outbox.host);
                let RunningQuery { event_clock: Some(own), body, program, .. } = query else { return Ok(()) };
                let mut appended = own.appended_by(commit);
                let is_touched = commit.touched().any(|id| program.definition.reads.iter().any(|read| read.id == id));
                let has_lost_rows = own.timing.windows.iter().any(|(id, _)| {
                    engine.snapshot.stream(*id).is_some_and(|stream| stream.rewritten == engine.snapshot.commit)
                });
                let keeps_rows = engine.is_behind(own) && !has_lost_rows;
                let snapshot =
                    if keeps_rows { own.with_own_rows(&engine.snapshot, &appended) } else { engine.snapshot.clone() };
                let (QueryBody::Operators(sink), true) = (body, is_touched) else {
                    own.graph.snapshot = snapshot;
                    return Ok(());
                };
                let time = own.time;
                appended.retain(|(_, segment)| !own.timing.is_bounded || *segment.span().start() <= time);
                own.graph.expect_rows();
                let pace = if own.timing.period.is_some() { Pace::Hold } else { Pace::Commit(time) };
                let mut outcome = Ok(());
                let mut is_affected = false;
                sink.has_listeners = has_listeners;
                own.graph.follow(&snapshot, &appended, &mut |round| {
                    is_affected |= !round.affected.is_empty();
                    outcome = outcome.clone().and_then(|()| absorb(sink, round, pace));
                });
                outcome?;
                if is_affected { engine.outbox.drain(query, time, !matches!(pace, Pace::Hold)) } else { Ok(()) }
            });
        }
    }

    /// Has a query that was in event time only for its `since` follow the commits from here on.
    fn leave_event_time(&mut self, id: ObjectId) {
        let mut handed = None;
        self.with_query(id, |engine, query| {
            let program = engine.plan(&query.program.definition, Parameters::default())?;
            let is_rstream = query.is_rstream();
            if is_rstream && program.period.is_some() {
                _ = engine.latest(query);
            }
            // The replay has not seen the rows that are ahead of the clock.
            let mut ahead = Vec::new();
            for (stream, _) in &clock_of(query)?.timing.windows {
                let stream = stream_in(&engine.snapshot, *stream)?;
                for (segment, rows) in Timeline::default().between(stream, &(engine.time + 1..=Micros::MAX))? {
                    ahead.extend(segment.open().subset(&rows)?);
                }
            }
            let sole = program.incremental_plan().and_then(|plan| plan.spec.sole_stream());
            let is_subtracted = !is_rstream && !ahead.is_empty() && sole.is_none();
            if let (Some(own), QueryBody::Operators(sink), true) = (&query.event_clock, &mut query.body, is_subtracted)
            {
                sink.add_present(&own.graph, -1)?;
            }
            let added = sole.filter(|_| !is_rstream).map(|id| stream_in(&engine.snapshot, id)).transpose()?;
            let added = added.map(|stream| Arc::new(stream.with_rows(&ahead)));
            let is_stopped = matches!(query.body, QueryBody::Stopped);
            handed = Some((program, engine.disconnect(query), is_subtracted, added, is_stopped));
            Ok(())
        });
        let Some((program, pending, is_subtracted, added, is_stopped)) = handed else { return };
        let Some(mut query) = self.unregister(id) else { return };
        query.program = program;
        query.event_clock = None;
        self.register(query);
        self.outbox.touched.insert(id);
        self.outbox.is_urgent = true;
        if !is_stopped {
            self.reconnect(id, pending, is_subtracted, added);
        }
    }
}
