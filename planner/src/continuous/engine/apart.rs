//! Moves heavy queries to lanes and back, and takes in what the lanes give.
//!
//! A query moves between two events, as it would across a restart: what it has not sent goes with it, and its
//! synopses are loaded anew. If the [referee](super::referee) moves it in the middle of an event, it goes back to before
//! that. From then on each page says how far every lane has come.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use stardb_storage::{Ahead, Event, Micros, ObjectId, Page, Point, QueryDefinition, Snapshot};

use super::lane::{Lane, Lateness, Output, Work};
use super::referee::{Verdict, reads_of};
use super::standing::{Body, Standing};
use super::{Engine, Role};
use crate::continuous::sink::Ledger;
use crate::continuous::{NoQueries, Program, Report};

/// With so many lanes, a heavy query shares one with those that read the same, and with the most it shares any.
const USUAL_LANES: usize = 4;
const MAX_LANES: usize = 32;
/// How far a read-only user's query may fall behind, and in a cluster any other session's.
const EXPENDABLE_LAG: Duration = Duration::from_secs(5);
const SESSION_LAG: Duration = Duration::from_secs(60);
/// A read-only user's query does not call back one that is this far behind.
const REJOIN_LAG: Micros = 1_000_000;

struct Member {
    program: Arc<Program>,
    /// Where it was when it moved, and how it was doing if it has a name.
    since: Point,
    report: Option<Report>,
}

pub(super) struct Apart {
    pub lane: Lane,
    members: BTreeMap<ObjectId, Member>,
    /// All that the journal holds of them, and how far the lane had come with its last page.
    sum: Page,
    /// What they read.
    reads: Vec<ObjectId>,
    /// Where it has started, until it has been given an event.
    start: Option<Point>,
}

impl Apart {
    pub fn follow(&mut self, event: &Event) {
        self.start = None;
        self.lane.follow(event, &|relation| self.reads.binary_search(&relation).is_ok());
    }

    fn note_members(&mut self) {
        self.reads = reads_of(self.members.values().map(|member| &*member.program.definition));
    }
}

/// Queries share a lane if they read the same, and may fall behind alike.
type Kind = (Vec<ObjectId>, Lateness);

/// A query that is between two engines, with what it has not sent if it had operators.
struct Moving(Box<Standing>, Option<Ledger>);

/// An answer, parts of which may have to wait for lanes.
pub struct Later<T> {
    found: Vec<T>,
    awaited: Vec<mpsc::Receiver<Vec<T>>>,
}

impl<T> Later<T> {
    pub fn is_ready(&self) -> bool {
        self.awaited.is_empty()
    }

    /// The engine must be free meanwhile. What the lanes have sent is durable once it has settled again.
    pub fn wait(self) -> Vec<T> {
        self.found.into_iter().chain(self.awaited.iter().filter_map(crate::receive).flatten()).collect()
    }
}

impl Engine {
    pub(super) fn point(&self) -> Point {
        Point { commit: self.snapshot.commit, time: self.time }
    }

    fn release(&mut self, id: ObjectId) -> Option<Moving> {
        let mut pending = None;
        self.attend(id, |engine, standing| {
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
        self.attend(id, |engine, standing| {
            if let (Body::Reevaluated(_), Some(period)) = (&standing.body, engine.period_of(&standing.program)) {
                period.attended.insert(id);
            }
            let Some(pending) = pending else { return Ok(()) };
            engine.connect(standing, if standing.sends_results() { Ledger::cleared(false) } else { pending }, false)?;
            standing.body.mark_changed();
            Ok(())
        });
    }

    /// Whether a query can run at a point of its own.
    pub(super) fn can_move(&self, standing: &Standing) -> bool {
        let (id, reads) = (standing.program.definition.id, &standing.program.definition.reads);
        matches!(standing.body, Body::Operators(_))
            && standing.published.is_none()
            && reads.iter().all(|read| self.snapshot.with_id(read.id).is_none_or(|read| read.as_query().is_none()))
            && self.queries.all.values().flat_map(|other| &other.program.definition.reads).all(|read| read.id != id)
    }

    fn kind_of(&self, standing: &Standing) -> Kind {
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
        let start = Some(Point { commit: snapshot.commit, time });
        let lane = Lane::beside(self, (snapshot, time), lateness).ok()?;
        self.lanes.push(Apart { lane, members: BTreeMap::new(), sum: Page::default(), reads: Vec::new(), start });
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

    fn join_lane(&mut self, lane: usize, member: Member, work: Work) {
        tracing::info!(query = member.program.definition.name, "a heavy continuous query now runs apart");
        let apart = &mut self.lanes[lane];
        apart.members.insert(member.program.definition.id, member);
        apart.note_members();
        apart.lane.then(work);
    }

    /// Hands a lane a query whose sink is as it was at some point.
    fn move_to(&mut self, lane: usize, id: ObjectId, since: Point) {
        let report = self.report(id);
        if let Some(standing) = self.queries.all.get_mut(&id).filter(|_| self.post.journal.is_some()) {
            let unlogged = standing.entry(false).map(|entry| (id, entry));
            self.post.carried.add(Page { entries: unlogged.into_iter().collect(), ..Page::default() });
            self.lanes[lane].sum.entries.extend(standing.entry(true).map(|entry| (id, entry)));
        }
        if let Some(moving) = self.release(id) {
            let member = Member { program: moving.0.program.clone(), since, report };
            self.join_lane(lane, member, Box::new(|engine| engine.adopt(moving)));
        }
    }

    /// Moves some queries to lanes, where those of one kind go on sharing what they have in common.
    pub(super) fn set_apart(&mut self, queries: &[ObjectId]) {
        self.catch_up_periodic();
        self.post.is_urgent = true;
        self.settle();
        let mut kinds = BTreeMap::<_, Vec<_>>::new();
        for (id, standing) in queries.iter().filter_map(|id| self.queries.all.get_key_value(id)) {
            kinds.entry(self.kind_of(standing)).or_default().push(*id);
        }
        for (kind, queries) in kinds {
            if let Some(lane) = self.post.failure.is_none().then(|| self.lane_for(&kind)).flatten() {
                queries.into_iter().for_each(|id| self.move_to(lane, id, self.point()));
            }
        }
    }

    /// Does what the referee has decided, given where the graph without SYNC was before its latest work. A query for
    /// which no thread can be started stays among the failed ones.
    pub(super) fn follow_verdicts(&mut self, before: (Arc<Snapshot>, Micros)) {
        let mut lanes = BTreeMap::new();
        for (id, verdict) in self.referee.take_verdicts() {
            let Some(standing) = self.queries.all.get(&id) else { continue };
            let kind = self.kind_of(standing);
            match verdict {
                Verdict::Forget => self.remove(id),
                Verdict::StartApart => self.lane_for(&kind).into_iter().for_each(|lane| self.start_apart(lane, id)),
                Verdict::Move => {
                    // A refresh that it was about to have is still to come.
                    let is_due = |length: Micros| self.periods[&length].instant + length <= self.time;
                    let (snapshot, time) = match standing.program.period {
                        Some(length) => (self.snapshot.clone(), self.time - Micros::from(is_due(length))),
                        None => before.clone(),
                    };
                    let (since, lateness) = (Point { commit: snapshot.commit, time }, kind.1);
                    let lane = *lanes.entry((kind, since)).or_insert_with(|| self.new_lane((snapshot, time), lateness));
                    lane.into_iter().for_each(|lane| self.move_to(lane, id, since));
                }
            }
        }
    }

    /// Has a lane start a query whose start here has been broken off.
    fn start_apart(&mut self, lane: usize, id: ObjectId) {
        let method = "operators".to_owned();
        let report = self.report(id).map(|report| Report { method, error: None, ..report });
        self.attend(id, |engine, standing| {
            engine.disconnect(standing);
            Ok(())
        });
        let Some(standing) = self.withdraw(id) else { return };
        let member = Member { program: standing.program.clone(), since: self.point(), report };
        let start = move |engine: &mut Self| match standing.is_named() {
            true => engine.create(&standing.program.definition),
            false => engine.start_own(standing.program, standing.audience, standing.is_expendable, &NoQueries),
        };
        self.join_lane(lane, member, Box::new(start));
    }

    /// Gives the rest of an event to the lanes that have started in the middle of it.
    pub(super) fn bring_new_lanes_up(&mut self, event: &Event) {
        for apart in &mut self.lanes {
            match apart.start {
                Some(start) if start.commit < self.snapshot.commit => apart.follow(event),
                Some(_) => apart.follow(&Event::Tick(self.snapshot.clone(), self.time)),
                None => {}
            }
        }
    }

    /// Waits for the lanes that have certain queries, and takes back all of theirs.
    pub(super) fn rejoin(&mut self, is_wanted: impl Fn(ObjectId) -> bool) {
        while let Some(position) = self.lanes.iter().position(|apart| apart.members.keys().any(|id| is_wanted(*id))) {
            self.referee.blame(self.lanes[position].members.values().map(|member| &*member.program.definition));
            let ((sender, moved), ids) =
                (mpsc::channel(), Vec::from_iter(self.lanes[position].members.keys().copied()));
            self.lanes[position].lane.then(Box::new(move |engine| {
                engine.catch_up_periodic();
                _ = engine.record();
                engine.settle();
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
        self.rejoin(|id| reader.reads.iter().any(|read| read.id == id));
    }

    /// Whether a query reads one that is far behind.
    pub(super) fn would_wait_for_lanes(&self, reader: &QueryDefinition) -> bool {
        reader.reads.iter().filter_map(|read| self.lane_of(read.id)).any(|lane| lane.lag() > REJOIN_LAG)
    }

    pub(super) fn lane_of(&self, id: ObjectId) -> Option<&Lane> {
        self.lanes.iter().find(|apart| apart.members.contains_key(&id)).map(|apart| &apart.lane)
    }

    pub(super) fn remove_apart(&mut self, id: ObjectId) {
        for apart in &mut self.lanes {
            if apart.members.remove(&id).is_some() {
                apart.sum.entries.remove(&id);
                apart.note_members();
                apart.lane.soon(Box::new(move |engine| engine.remove(id)));
            }
        }
        self.lanes.retain(|apart| !apart.members.is_empty());
    }

    pub(super) fn programs_apart(&self) -> impl Iterator<Item = &Arc<Program>> {
        self.lanes.iter().flat_map(|apart| apart.members.values()).map(|member| &member.program)
    }

    /// Takes the lanes' pages for the next of its own, and their messages for after that.
    pub(super) fn collect(&mut self) {
        for Apart { lane, members, sum, .. } in &mut self.lanes {
            for output in lane.take_outputs() {
                match output {
                    Output::Page(mut page) => {
                        page.entries.retain(|id, _| members.contains_key(id));
                        self.post.highest_seq = self.post.highest_seq.max(page.highest_seq);
                        self.post.is_urgent |= page.entries.values().any(|entry| !entry.messages.is_empty());
                        sum.add(page.clone());
                        self.post.carried.add(page);
                    }
                    Output::Message(query, message) if members.contains_key(&query.id) => {
                        self.post.put(query, message, true)
                    }
                    Output::Message(..) => {}
                }
            }
        }
    }

    /// A page without entries that says where all queries are.
    pub(super) fn points(&self) -> Page {
        let named = self.lanes.iter().flat_map(|Apart { members, sum, .. }| {
            members
                .iter()
                .filter(|(_, member)| member.report.is_some())
                .map(|(id, member)| (*id, member.since.max(sum.furthest())))
        });
        let behind: BTreeMap<_, _> = named.filter(|(_, point)| *point < self.point()).collect();
        let Point { commit, time } = behind.values().copied().min().unwrap_or(self.point());
        Page {
            commit,
            time,
            ahead: (!behind.is_empty()).then(|| Ahead { point: self.point(), behind }),
            ..Page::default()
        }
    }

    /// All that the journal must hold of the lanes' queries.
    pub(super) fn sum_of_lanes(&mut self) -> Page {
        self.compact_lanes();
        Page { entries: self.lanes.iter().flat_map(|apart| apart.sum.entries.clone()).collect(), ..Page::default() }
    }

    pub(super) fn compact_lanes(&mut self) {
        self.lanes.iter_mut().for_each(|apart| apart.sum.compact(&self.snapshot));
    }

    pub(super) fn reports_apart(&self) -> impl Iterator<Item = Report> {
        self.lanes.iter().flat_map(|Apart { lane, members, .. }| {
            members.iter().filter_map(|(id, member)| {
                let report = lane.report(*id).or_else(|| member.report.clone())?;
                Some(Report { lag: report.lag.max(lane.lag()), runs_apart: true, ..report })
            })
        })
    }

    /// Asks something of the engines that run some queries. About a query without SYNC, a lane
    /// first follows all that this engine has.
    pub fn ask<T: Send + 'static>(
        &mut self,
        queries: &[ObjectId],

        work: impl Fn(&mut Self, &[ObjectId]) -> Vec<T> + Clone + Send + 'static,
    ) -> Later<T> {
        let ask_lane = |Apart { lane, members, .. }: &Apart| {
            let own: Vec<_> = queries.iter().copied().filter(|id| members.contains_key(id)).collect();
            let must_wait = own.iter().any(|id| members[id].program.period.is_none());
            let ((sender, answer), work) = ((!own.is_empty()).then(mpsc::channel)?, work.clone());
            let work = Box::new(move |engine: &mut Self| _ = sender.send(work(engine, &own)));
            if must_wait {
                lane.then(work)
            } else {
                lane.soon(work)
            }
            Some(answer)
        };
        let awaited = self.lanes.iter().filter_map(ask_lane).collect();
        Later { found: work(self, queries), awaited }
    }
}
