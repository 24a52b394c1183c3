//! The queries that run apart, in lanes, and what the main engine takes in from there. Each of its pages says how far
//! every lane has come.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};

use stardb_query::results::QueryReport;
use stardb_storage::{Event, Micros, ObjectId, QueryDefinition};

use super::Engine;
use super::lane::{Lane, Output};
use super::watchdog::reads_of;
use crate::Program;
use crate::progress::{Position, ProgressRecord, QueryPositions};

/// A read-only user's query does not call back one that is this far behind.
const REJOIN_LAG: Micros = 1_000_000;

pub(super) struct LaneQuery {
    pub program: Arc<Program>,
    /// Where it was when it moved, and how it was doing if it has a name.
    pub since: Position,
    pub report: Option<QueryReport>,
}

pub(super) struct LaneHandle {
    pub lane: Lane,
    pub members: BTreeMap<ObjectId, LaneQuery>,
    /// All that the journal holds of them, and how far the lane had come with its last page.
    pub sum: ProgressRecord,
    /// What they read.
    pub reads: Vec<ObjectId>,
    /// Where it has started, until it has been given an event.
    pub start: Option<Position>,
}

impl LaneHandle {
    pub fn follow(&mut self, event: &Event) {
        self.start = None;
        self.lane.follow(event, &|relation| self.reads.binary_search(&relation).is_ok());
    }

    pub fn note_members(&mut self) {
        self.reads = reads_of(self.members.values().map(|member| &*member.program.definition));
    }
}

/// An answer, parts of which may have to wait for lanes.
pub struct PendingAnswer<T> {
    found: Vec<T>,
    awaited: Vec<mpsc::Receiver<Vec<T>>>,
}

impl<T> PendingAnswer<T> {
    pub fn is_ready(&self) -> bool {
        self.awaited.is_empty()
    }

    /// The engine must be free meanwhile. What the lanes have sent is durable once it has settled again.
    pub fn wait(self) -> Vec<T> {
        self.found.into_iter().chain(self.awaited.iter().filter_map(stardb_functions::receive).flatten()).collect()
    }
}

impl Engine {
    pub(super) fn point(&self) -> Position {
        Position { commit: self.snapshot.commit, time: self.time }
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
        for LaneHandle { lane, members, sum, .. } in &mut self.lanes {
            for output in lane.take_outputs() {
                match output {
                    Output::Page(mut page) => {
                        page.entries.retain(|id, _| members.contains_key(id));
                        self.outbox.highest_seq = self.outbox.highest_seq.max(page.highest_seq);
                        self.outbox.is_urgent |= page.entries.values().any(|entry| !entry.messages.is_empty());
                        sum.add(page.clone());
                        self.outbox.carried.add(page);
                    }
                    Output::Message(query, message) if members.contains_key(&query.id) => {
                        self.outbox.put(query, message, true)
                    }
                    Output::Message(..) => {}
                }
            }
        }
    }

    /// A page without entries that says where all queries are.
    pub(super) fn points(&self) -> ProgressRecord {
        let named = self.lanes.iter().flat_map(|LaneHandle { members, sum, .. }| {
            members
                .iter()
                .filter(|(_, member)| member.report.is_some())
                .map(|(id, member)| (*id, member.since.max(sum.furthest())))
        });
        let behind: BTreeMap<_, _> = named.filter(|(_, point)| *point < self.point()).collect();
        let Position { commit, time } = behind.values().copied().min().unwrap_or(self.point());
        ProgressRecord {
            commit,
            time,
            ahead: (!behind.is_empty()).then(|| QueryPositions { point: self.point(), behind }),
            ..ProgressRecord::default()
        }
    }

    /// All that the journal must hold of the lanes' queries.
    pub(super) fn sum_of_lanes(&mut self) -> ProgressRecord {
        self.compact_lanes();
        ProgressRecord {
            entries: self.lanes.iter().flat_map(|apart| apart.sum.entries.clone()).collect(),
            ..ProgressRecord::default()
        }
    }

    pub(super) fn compact_lanes(&mut self) {
        self.lanes.iter_mut().for_each(|apart| apart.sum.compact(&self.snapshot));
    }

    pub(super) fn reports_apart(&self) -> impl Iterator<Item = QueryReport> {
        self.lanes.iter().flat_map(|LaneHandle { lane, members, .. }| {
            members.iter().filter_map(|(id, member)| {
                let report = lane.report(*id).or_else(|| member.report.clone())?;
                Some(QueryReport { lag: report.lag.max(lane.lag()), runs_apart: true, ..report })
            })
        })
    }

    /// Asks something of the engines that run some queries. About a query without SYNC, a lane
    /// first follows all that this engine has.
    pub fn ask<T: Send + 'static>(
        &mut self,
        queries: &[ObjectId],

        work: impl Fn(&mut Self, &[ObjectId]) -> Vec<T> + Clone + Send + 'static,
    ) -> PendingAnswer<T> {
        let ask_lane = |LaneHandle { lane, members, .. }: &LaneHandle| {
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
        PendingAnswer { found: work(self, queries), awaited }
    }
}
