//! Moves heavy queries to lanes and back, and takes in what the lanes give.
//!
//! A query moves between two events, as it would across a restart: what it has not sent goes with it, and its
//! synopses are loaded anew. From then on each page says how far every lane has come.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};

use stardb_storage::{Ahead, ObjectId, Page, Point, QueryDefinition};

use super::Engine;
use super::lane::{Lane, Output};
use super::standing::{Body, Standing};
use crate::continuous::sink::Ledger;
use crate::continuous::{Program, Report};

/// Later heavy queries share the last of so many lanes.
const MAX_LANES: usize = 4;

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
}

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
        self.found.into_iter().chain(self.awaited.into_iter().flatten().flatten()).collect()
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

    /// Moves some queries to one lane, where they go on sharing what they have in common.
    pub(super) fn set_apart(&mut self, queries: &[ObjectId]) {
        self.catch_up_periodic();
        self.post.is_urgent = true;
        self.settle();
        if self.post.failure.is_some() {
            return;
        } else if self.lanes.len() < MAX_LANES
            && let Ok(lane) = Lane::beside(self)
        {
            self.lanes.push(Apart { lane, members: BTreeMap::new(), sum: Page::default() });
        }
        let Some(last) = self.lanes.len().checked_sub(1) else { return };
        for id in queries.iter().copied() {
            let (since, report, has_journal) = (self.point(), self.report(id), self.post.journal.is_some());
            let entry = self.queries.all.get_mut(&id).filter(|_| has_journal).and_then(|standing| standing.entry(true));
            let Some(moving) = self.release(id) else { continue };
            tracing::info!(query = moving.0.program.definition.name, "a heavy continuous query now runs apart");
            let Apart { lane, members, sum } = &mut self.lanes[last];
            members.insert(id, Member { program: moving.0.program.clone(), since, report });
            sum.entries.extend(entry.map(|entry| (id, entry)));
            lane.then(Box::new(|engine| engine.adopt(moving)));
        }
    }

    /// Waits for the lanes that have certain queries, and takes back all of theirs.
    pub(super) fn rejoin(&mut self, is_wanted: impl Fn(ObjectId) -> bool) {
        while let Some(position) = self.lanes.iter().position(|apart| apart.members.keys().any(|id| is_wanted(*id))) {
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

    pub(super) fn lane_of(&self, id: ObjectId) -> Option<&Lane> {
        self.lanes.iter().find(|apart| apart.members.contains_key(&id)).map(|apart| &apart.lane)
    }

    pub(super) fn remove_apart(&mut self, id: ObjectId) {
        for Apart { lane, members, sum } in &mut self.lanes {
            if members.remove(&id).is_some() {
                sum.entries.remove(&id);
                lane.soon(Box::new(move |engine| engine.remove(id)));
            }
        }
        self.lanes.retain(|apart| !apart.members.is_empty());
    }

    pub(super) fn programs_apart(&self) -> impl Iterator<Item = &Arc<Program>> {
        self.lanes.iter().flat_map(|apart| apart.members.values()).map(|member| &member.program)
    }

    /// Takes the lanes' pages for the next of its own, and their messages for after that.
    pub(super) fn collect(&mut self) {
        for Apart { lane, members, sum } in &mut self.lanes {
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
                let (latest, behind) = lane.report(*id);
                let report = latest.or_else(|| member.report.clone())?;
                Some(Report { lag: report.lag.max(behind), runs_apart: true, ..report })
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
