//! Moves heavy queries to lanes and back.
//!
//! A query moves between two events, as it would across a restart: its pending changes go with it, and its synopses are
//! loaded anew. If the [watchdog](super::watchdog) moves a query in the middle of an event, the query resumes from
//! before that event.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use stardb_query::results::{NoQueries, QueryReport};
use stardb_storage::{Commit, Event, Micros, ObjectId, QueryDefinition, Snapshot};

use super::isolation::{LaneHandle, LaneQuery};
use super::lane::{LagPolicy, Lane, Work};
use super::running::{QueryBody, RunningQuery};
use super::succession::Inheritance;
use super::watchdog::{EXPENDABLE_LAG, Verdict, reads_of};
use super::{Engine, Role};
use crate::program::sink::PendingChanges;
use crate::progress::{Position, ProgressRecord};

/// From `USUAL_LANES` on, a heavy query shares a lane that reads the same relations. At `MAX_LANES` it shares any.
const USUAL_LANES: usize = 4;
const MAX_LANES: usize = 32;
/// How far a session's query may fall behind in a cluster, where no writer waits for it.
const SESSION_LAG: Duration = Duration::from_secs(60);

/// Queries share a lane if they read the same relations and have the same policy for falling behind.
type LaneKey = (Vec<ObjectId>, LagPolicy);

/// A query that is between two engines, with its pending changes if it ran on operators.
struct Moving(Box<RunningQuery>, Option<PendingChanges>);

impl Engine {
    fn release(&mut self, id: ObjectId) -> Option<Moving> {
        let mut pending = None;
        self.with_query(id, |engine, query| {
            if let QueryBody::Operators(_) = query.body {
                // Build the result now, since it stays valid until the query's next refresh.
                if query.is_rstream() && query.program.period.is_some() {
                    _ = engine.latest(query);
                }
                pending = engine.disconnect(query);
            }
            Ok(())
        });
        Some(Moving(self.unregister(id)?, pending))
    }

    fn adopt(&mut self, Moving(query, pending): Moving) {
        let id = self.register(query);
        self.with_query(id, |engine, query| {
            if let (QueryBody::Reevaluated(_), Some(period)) = (&query.body, engine.period_of(&query.program)) {
                period.visited.insert(id);
            }
            let Some(pending) = pending else { return Ok(()) };
            engine.connect(query, if query.is_rstream() { PendingChanges::cleared(false) } else { pending }, false)?;
            query.body.mark_changed();
            Ok(())
        });
    }

    /// Whether a query can run in a lane: it runs on shared operators, has no target, and neither reads nor is read by another query.
    pub(super) fn can_move(&self, query: &RunningQuery, read_by_others: &[ObjectId]) -> bool {
        let reads = &query.program.definition.reads;
        matches!(query.body, QueryBody::Operators(_))
            && query.published.is_none()
            && query.event_clock.is_none()
            && query.program.definition.target().is_none()
            && reads.iter().all(|read| self.snapshot.with_id(read.id).is_none_or(|read| read.as_query().is_none()))
            && !read_by_others.contains(&query.program.definition.id)
    }

    fn lane_key(&self, query: &RunningQuery) -> LaneKey {
        let lateness = match self.role {
            _ if query.is_expendable => LagPolicy::EndsAfter(EXPENDABLE_LAG),
            Role::Bare => LagPolicy::EndsAfter(SESSION_LAG),
            _ => LagPolicy::SlowsWriters,
        };
        (reads_of([&*query.program.definition]), lateness)
    }

    pub(super) fn has_room_for_a_lane(&self) -> bool {
        self.lanes.len() < MAX_LANES
    }

    fn new_lane(&mut self, (snapshot, time): (Arc<Snapshot>, Micros), lateness: LagPolicy) -> Option<usize> {
        let start = Some(Position { commit: snapshot.commit, time });
        let lane = Lane::spawn(self, (snapshot, time), lateness).ok()?;
        self.lanes.push(LaneHandle {
            lane,
            queries: BTreeMap::new(),
            progress: ProgressRecord::default(),
            reads: Vec::new(),
            start,
        });
        Some(self.lanes.len() - 1)
    }

    /// The index of a lane for queries that are at the engine's present position.
    fn lane_for(&mut self, (reads, lateness): &LaneKey) -> Option<usize> {
        let find = |is_any: bool| {
            self.lanes
                .iter()
                .rposition(|handle| handle.lane.lag_policy() == *lateness && (is_any || handle.reads == *reads))
        };
        match find(false).filter(|_| self.lanes.len() >= USUAL_LANES) {
            None if self.has_room_for_a_lane() => self.new_lane((self.snapshot.clone(), self.time), *lateness),
            None => find(true),
            alike => alike,
        }
    }

    fn join_lane(&mut self, lane: usize, lane_query: LaneQuery, work: Work) {
        tracing::info!(query = lane_query.program.definition.name, "a heavy continuous query now runs apart");
        let handle = &mut self.lanes[lane];
        handle.queries.insert(lane_query.program.definition.id, lane_query);
        handle.update_reads();
        handle.lane.run_after_events(work);
    }

    /// Hands a lane a query whose sink is as it was at the position `since`.
    fn move_to(&mut self, lane: usize, id: ObjectId, since: Position) {
        let report = self.report(id);
        if let Some(query) = self.queries.all.get_mut(&id).filter(|_| self.outbox.progress_log.is_some()) {
            let unlogged = query.take_progress(self.time, false).map(|entry| (id, entry));
            self.outbox
                .lane_progress
                .add(ProgressRecord { entries: unlogged.into_iter().collect(), ..ProgressRecord::default() });
            self.lanes[lane].progress.entries.extend(query.take_progress(self.time, true).map(|entry| (id, entry)));
        }
        if let Some(moving) = self.release(id) {
            let lane_query = LaneQuery { program: moving.0.program.clone(), since, report };
            self.join_lane(lane, lane_query, Box::new(|engine| engine.adopt(moving)));
        }
    }

    /// Moves queries to lanes. Queries with the same [`LaneKey`] move together, so they go on sharing operators.
    pub(super) fn move_to_lanes(&mut self, queries: &[ObjectId]) {
        self.catch_up_periodic();
        self.outbox.is_urgent = true;
        self.flush();
        let mut by_key = BTreeMap::<_, Vec<_>>::new();
        for (id, query) in queries.iter().filter_map(|id| self.queries.all.get_key_value(id)) {
            by_key.entry(self.lane_key(query)).or_default().push(*id);
        }
        for (key, queries) in by_key {
            if self.outbox.failure.is_none()
                && let Some(lane) = self.lane_for(&key)
            {
                queries.into_iter().for_each(|id| self.move_to(lane, id, self.position()));
            }
        }
    }

    /// Carries out the watchdog's verdicts. `before` is where the stepwise graph was before its latest work. A query
    /// for which no thread can be started stays among the failed ones.
    pub(super) fn apply_verdicts(&mut self, before: (Arc<Snapshot>, Micros)) {
        let mut lanes = BTreeMap::new();
        for (id, verdict) in self.watchdog.take_verdicts() {
            let Some(query) = self.queries.all.get(&id) else { continue };
            let key = self.lane_key(query);
            match verdict {
                Verdict::Abandon => self.remove(id),
                Verdict::StartInLane => {
                    if let Some(lane) = self.lane_for(&key) {
                        self.start_in_lane(lane, id);
                    }
                }
                Verdict::MoveToLane => {
                    // If a refresh is due now, the lane starts just before it, so that it still happens.
                    let is_due = |length: Micros| self.periods[&length].instant + length <= self.time;
                    let (snapshot, time) = match query.program.period {
                        Some(length) => (self.snapshot.clone(), self.time - Micros::from(is_due(length))),
                        None => before.clone(),
                    };
                    let since = Position { commit: snapshot.commit, time };
                    let lateness = key.1;
                    let lane = *lanes.entry((key, since)).or_insert_with(|| self.new_lane((snapshot, time), lateness));
                    if let Some(lane) = lane {
                        self.move_to(lane, id, since);
                    }
                }
            }
        }
    }

    /// Has a lane start a query whose start on this engine has been aborted.
    fn start_in_lane(&mut self, lane: usize, id: ObjectId) {
        let method = "operators".to_owned();
        let report = self.report(id).map(|report| QueryReport { method, error: None, ..report });
        self.with_query(id, |engine, query| {
            engine.disconnect(query);
            Ok(())
        });
        let Some(query) = self.unregister(id) else { return };
        let lane_query = LaneQuery { program: query.program.clone(), since: self.position(), report };
        let start = move |engine: &mut Self| match query.is_named() {
            true => {
                let inheritance =
                    Inheritance { seq: query.seq, messages: query.history.messages.into(), handover: None };
                engine.start_new(&query.program.definition, Ok(query.program.clone()), inheritance)
            }
            false => engine.start_bare(query.program, query.audience, query.is_expendable, &NoQueries),
        };
        self.join_lane(lane, lane_query, Box::new(start));
    }

    /// Brings lanes that started in the middle of an event to that event's end. `commit` is the event, if it is one.
    pub(super) fn catch_up_new_lanes(&mut self, commit: Option<&Commit>) {
        for handle in &mut self.lanes {
            match (handle.start, commit) {
                (Some(start), Some(commit)) if start.commit < commit.snapshot.commit => {
                    handle.follow(&Event::Commit(commit.clone()));
                }
                (Some(_), _) => handle.follow(&Event::Tick(self.snapshot.clone(), self.time)),
                (None, _) => {}
            }
        }
    }

    /// Waits for each lane that runs a wanted query, takes back all of that lane's queries, and closes the lane.
    pub(super) fn rejoin(&mut self, is_wanted: impl Fn(ObjectId) -> bool) {
        while let Some(position) = self.lanes.iter().position(|handle| handle.queries.keys().any(|id| is_wanted(*id))) {
            self.watchdog
                .blame(self.lanes[position].queries.values().map(|lane_query| &*lane_query.program.definition));
            let (sender, moved) = mpsc::channel();
            let ids = Vec::from_iter(self.lanes[position].queries.keys().copied());
            self.lanes[position].lane.run_after_events(Box::new(move |engine| {
                engine.catch_up_periodic();
                _ = engine.write_progress();
                engine.flush();
                _ = sender.send(ids.into_iter().filter_map(|id| engine.release(id)).collect::<Vec<_>>());
            }));
            let moved = moved.recv().unwrap_or_default();
            self.collect_lane_outputs();
            self.lanes.remove(position);
            self.catch_up_periodic();
            moved.into_iter().for_each(|moving| self.adopt(moving));
        }
    }

    pub(super) fn rejoin_for(&mut self, reader: &QueryDefinition) {
        // A query that `reader` reads may be on its way to a lane.
        self.stop_failed();
        self.catch_up_new_lanes(None);
        self.watchdog.pin(reader);
        self.rejoin(|id| reader.reads.iter().any(|read| read.id == id));
    }
}
