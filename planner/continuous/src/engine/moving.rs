//! Moves heavy queries to lanes and back.
//!
//! A query moves between two events, as it would across a restart: what it has not sent goes with it, and its
//! synopses are loaded anew. If the [referee](super::referee) moves it in the middle of an event, it goes back to before
//! that.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use stardb_query::results::{NoQueries, QueryReport};
use stardb_storage::{Commit, Event, Micros, ObjectId, QueryDefinition, Snapshot};

use super::isolation::{LaneHandle, LaneQuery};
use super::lane::{Lane, Lateness, Work};
use super::running::{Body, RunningQuery};
use super::watchdog::{EXPENDABLE_LAG, Verdict, reads_of};
use super::{Engine, Role};
use crate::program::sink::PendingChanges;
use crate::progress::{Position, ProgressRecord};

/// With so many lanes, a heavy query shares one with those that read the same, and with the most it shares any.
const USUAL_LANES: usize = 4;
const MAX_LANES: usize = 32;
/// How far a session's query may fall behind in a cluster, where no writer waits for it.
const SESSION_LAG: Duration = Duration::from_secs(60);

/// Queries share a lane if they read the same, and may fall behind alike.
type Kind = (Vec<ObjectId>, Lateness);

/// A query that is between two engines, with what it has not sent if it had operators.
struct Moving(Box<RunningQuery>, Option<PendingChanges>);

impl Engine {
    fn release(&mut self, id: ObjectId) -> Option<Moving> {
        let mut pending = None;
        self.with_query(id, |engine, standing| {
            if let Body::Operators(_) = standing.body {
                // Its result stands until its next refresh.
                _ = (standing.sends_results() && standing.program.period.is_some()).then(|| engine.latest(standing));
                pending = engine.disconnect(standing);
            }
            Ok(())
        });
        Some(Moving(self.withdraw(id)?, pending))
    }

    fn adopt(&mut self, Moving(standing, pending): Moving) {
        let id = self.enrol(standing);
        self.with_query(id, |engine, standing| {
            if let (Body::Reevaluated(_), Some(period)) = (&standing.body, engine.period_of(&standing.program)) {
                period.attended.insert(id);
            }
            let Some(pending) = pending else { return Ok(()) };
            engine.connect(
                standing,
                if standing.sends_results() { PendingChanges::cleared(false) } else { pending },
                false,
            )?;
            standing.body.mark_changed();
            Ok(())
        });
    }

    /// Whether a query can run at a point of its own.
    pub(super) fn can_move(&self, standing: &RunningQuery) -> bool {
        let (id, reads) = (standing.program.definition.id, &standing.program.definition.reads);
        matches!(standing.body, Body::Operators(_))
            && standing.published.is_none()
            && reads.iter().all(|read| self.snapshot.with_id(read.id).is_none_or(|read| read.as_query().is_none()))
            && self.queries.all.values().flat_map(|other| &other.program.definition.reads).all(|read| read.id != id)
    }

    fn kind_of(&self, standing: &RunningQuery) -> Kind {
        let lateness = match self.role {
            _ if standing.is_expendable => Lateness::EndsAfter(EXPENDABLE_LAG),
            Role::Bare => Lateness::EndsAfter(SESSION_LAG),
            _ => Lateness::SlowsWriters,
        };
        (reads_of([&*standing.program.definition]), lateness)
    }

    pub(super) fn has_room_for_a_lane(&self) -> bool {
        self.lanes.len() < MAX_LANES
    }

    fn new_lane(&mut self, (snapshot, time): (Arc<Snapshot>, Micros), lateness: Lateness) -> Option<usize> {
        let start = Some(Position { commit: snapshot.commit, time });
        let lane = Lane::beside(self, (snapshot, time), lateness).ok()?;
        self.lanes.push(LaneHandle {
            lane,
            members: BTreeMap::new(),
            sum: ProgressRecord::default(),
            reads: Vec::new(),
            start,
        });
        Some(self.lanes.len() - 1)
    }

    /// The position of a lane for some queries that are at the present point.
    fn lane_for(&mut self, (reads, lateness): &Kind) -> Option<usize> {
        let find = |is_any: bool| {
            self.lanes.iter().rposition(|apart| apart.lane.lateness() == *lateness && (is_any || apart.reads == *reads))
        };
        match find(false).filter(|_| self.lanes.len() >= USUAL_LANES) {
            None if self.has_room_for_a_lane() => self.new_lane((self.snapshot.clone(), self.time), *lateness),
            None => find(true),
            alike => alike,
        }
    }

    fn join_lane(&mut self, lane: usize, member: LaneQuery, work: Work) {
        tracing::info!(query = member.program.definition.name, "a heavy continuous query now runs apart");
        let apart = &mut self.lanes[lane];
        apart.members.insert(member.program.definition.id, member);
        apart.note_members();
        apart.lane.then(work);
    }

    /// Hands a lane a query whose sink is as it was at some point.
    fn move_to(&mut self, lane: usize, id: ObjectId, since: Position) {
        let report = self.report(id);
        if let Some(standing) = self.queries.all.get_mut(&id).filter(|_| self.outbox.journal.is_some()) {
            let unlogged = standing.entry(false).map(|entry| (id, entry));
            self.outbox
                .carried
                .add(ProgressRecord { entries: unlogged.into_iter().collect(), ..ProgressRecord::default() });
            self.lanes[lane].sum.entries.extend(standing.entry(true).map(|entry| (id, entry)));
        }
        if let Some(moving) = self.release(id) {
            let member = LaneQuery { program: moving.0.program.clone(), since, report };
            self.join_lane(lane, member, Box::new(|engine| engine.adopt(moving)));
        }
    }

    /// Moves some queries to lanes, where those of one kind go on sharing what they have in common.
    pub(super) fn set_apart(&mut self, queries: &[ObjectId]) {
        self.catch_up_periodic();
        self.outbox.is_urgent = true;
        self.flush();
        let mut kinds = BTreeMap::<_, Vec<_>>::new();
        for (id, standing) in queries.iter().filter_map(|id| self.queries.all.get_key_value(id)) {
            kinds.entry(self.kind_of(standing)).or_default().push(*id);
        }
        for (kind, queries) in kinds {
            if let Some(lane) = self.outbox.failure.is_none().then(|| self.lane_for(&kind)).flatten() {
                queries.into_iter().for_each(|id| self.move_to(lane, id, self.point()));
            }
        }
    }

    /// Does what the referee has decided, given where the graph without SYNC was before its latest work. A query for
    /// which no thread can be started stays among the failed ones.
    pub(super) fn follow_verdicts(&mut self, before: (Arc<Snapshot>, Micros)) {
        let mut lanes = BTreeMap::new();
        for (id, verdict) in self.watchdog.take_verdicts() {
            let Some(standing) = self.queries.all.get(&id) else { continue };
            let kind = self.kind_of(standing);
            match verdict {
                Verdict::Forget => self.remove(id),
                Verdict::StartApart => {
                    if let Some(lane) = self.lane_for(&kind) {
                        self.start_apart(lane, id);
                    }
                }
                Verdict::Move => {
                    // A refresh that it was about to have is still to come.
                    let is_due = |length: Micros| self.periods[&length].instant + length <= self.time;
                    let (snapshot, time) = match standing.program.period {
                        Some(length) => (self.snapshot.clone(), self.time - Micros::from(is_due(length))),
                        None => before.clone(),
                    };
                    let since = Position { commit: snapshot.commit, time };
                    let lateness = kind.1;
                    let lane = *lanes.entry((kind, since)).or_insert_with(|| self.new_lane((snapshot, time), lateness));
                    if let Some(lane) = lane {
                        self.move_to(lane, id, since);
                    }
                }
            }
        }
    }

    /// Has a lane start a query whose start here has been broken off.
    fn start_apart(&mut self, lane: usize, id: ObjectId) {
        let method = "operators".to_owned();
        let report = self.report(id).map(|report| QueryReport { method, error: None, ..report });
        self.with_query(id, |engine, standing| {
            engine.disconnect(standing);
            Ok(())
        });
        let Some(standing) = self.withdraw(id) else { return };
        let member = LaneQuery { program: standing.program.clone(), since: self.point(), report };
        let start = move |engine: &mut Self| match standing.is_named() {
            true => engine.create(&standing.program.definition),
            false => engine.start_own(standing.program, standing.audience, standing.is_expendable, &NoQueries),
        };
        self.join_lane(lane, member, Box::new(start));
    }

    /// Brings the lanes that have started in the middle of an event to its end, by the commit that it is, if any.
    pub(super) fn bring_new_lanes_up(&mut self, commit: Option<&Commit>) {
        for apart in &mut self.lanes {
            match (apart.start, commit) {
                (Some(start), Some(commit)) if start.commit < commit.snapshot.commit => {
                    apart.follow(&Event::Commit(commit.clone()));
                }
                (Some(_), _) => apart.follow(&Event::Tick(self.snapshot.clone(), self.time)),
                (None, _) => {}
            }
        }
    }

    /// Waits for the lanes that have certain queries, and takes back all of theirs.
    pub(super) fn rejoin(&mut self, is_wanted: impl Fn(ObjectId) -> bool) {
        while let Some(position) = self.lanes.iter().position(|apart| apart.members.keys().any(|id| is_wanted(*id))) {
            self.watchdog.blame(self.lanes[position].members.values().map(|member| &*member.program.definition));
            let ((sender, moved), ids) =
                (mpsc::channel(), Vec::from_iter(self.lanes[position].members.keys().copied()));
            self.lanes[position].lane.then(Box::new(move |engine| {
                engine.catch_up_periodic();
                _ = engine.record();
                engine.flush();
                _ = sender.send(ids.into_iter().filter_map(|id| engine.release(id)).collect::<Vec<_>>());
            }));
            let moved = moved.recv().unwrap_or_default();
            self.collect();
            self.lanes.remove(position);
            self.catch_up_periodic();
            moved.into_iter().for_each(|moving| self.adopt(moving));
        }
    }

    pub(super) fn rejoin_for(&mut self, reader: &QueryDefinition) {
        // One that it reads may be on its way to a lane.
        self.stop_failed();
        self.bring_new_lanes_up(None);
        self.watchdog.pin(reader);
        self.rejoin(|id| reader.reads.iter().any(|read| read.id == id));
    }
}
