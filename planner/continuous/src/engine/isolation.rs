//! The main engine's side of the lanes: which queries run in each, and collecting their output. Every progress record
//! of the main engine says how far each lane has come.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};

use stardb_query::results::QueryReport;
use stardb_storage::{Event, Micros, ObjectId, QueryDefinition};

use super::Engine;
use super::lane::{Lane, LaneOutput};
use super::watchdog::reads_of;
use crate::Program;
use crate::progress::{Position, ProgressRecord, QueryPositions};

/// A read-only user's query is refused if it would have to wait for a lane that is this far behind.
const REJOIN_LAG: Micros = 1_000_000;

pub(super) struct LaneQuery {
    pub program: Arc<Program>,
    /// The query's position when it moved, and its report at that time if it is a named query.
    pub since: Position,
    pub report: Option<QueryReport>,
}

pub(super) struct LaneHandle {
    pub lane: Lane,
    pub queries: BTreeMap<ObjectId, LaneQuery>,
    /// All that the progress log holds of the lane's queries, and the position of the lane's last record.
    pub progress: ProgressRecord,
    /// The relations that the lane's queries read, sorted.
    pub reads: Vec<ObjectId>,
    /// The position at which the lane started, until it has been given an event.
    pub start: Option<Position>,
}

impl LaneHandle {
    pub fn follow(&mut self, event: &Event) {
        self.start = None;
        self.lane.follow(event, &|relation| self.reads.binary_search(&relation).is_ok());
    }

    pub fn update_reads(&mut self) {
        self.reads = reads_of(self.queries.values().map(|query| &*query.program.definition));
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

    /// The caller must not hold the engine's lock. What the lanes have sent is durable after the next
    /// [`Engine::flush`].
    pub fn wait(self) -> Vec<T> {
        self.found.into_iter().chain(self.awaited.iter().filter_map(stardb_functions::receive).flatten()).collect()
    }
}

impl Engine {
    pub(super) fn position(&self) -> Position {
        Position { commit: self.snapshot.commit, time: self.time }
    }

    /// Whether `reader` reads a query whose lane is far behind.
    pub(super) fn would_wait_for_lanes(&self, reader: &QueryDefinition) -> bool {
        reader.reads.iter().filter_map(|read| self.lane_of(read.id)).any(|lane| lane.lag() > REJOIN_LAG)
    }

    pub(super) fn lane_of(&self, id: ObjectId) -> Option<&Lane> {
        self.lanes.iter().find(|handle| handle.queries.contains_key(&id)).map(|handle| &handle.lane)
    }

    pub(super) fn remove_from_lanes(&mut self, id: ObjectId) {
        for handle in &mut self.lanes {
            if handle.queries.remove(&id).is_some() {
                handle.progress.entries.remove(&id);
                handle.update_reads();
                handle.lane.run_before_events(Box::new(move |engine| engine.remove(id)));
            }
        }
        self.lanes.retain(|handle| !handle.queries.is_empty());
    }

    pub(super) fn lane_programs(&self) -> impl Iterator<Item = &Arc<Program>> {
        self.lanes.iter().flat_map(|handle| handle.queries.values()).map(|query| &query.program)
    }

    /// Adds the lanes' progress to this engine's next record, and queues their messages to be sent after that record.
    pub(super) fn collect_lane_outputs(&mut self) {
        for LaneHandle { lane, queries: members, progress: sum, .. } in &mut self.lanes {
            for output in lane.take_outputs() {
                match output {
                    LaneOutput::Progress(mut record) => {
                        record.entries.retain(|id, _| members.contains_key(id));
                        self.outbox.highest_seq = self.outbox.highest_seq.max(record.highest_seq);
                        self.outbox.is_urgent |= record.entries.values().any(|entry| !entry.messages.is_empty());
                        sum.add(record.clone());
                        self.outbox.lane_progress.add(record);
                    }
                    LaneOutput::Message(query, message) if members.contains_key(&query.id) => {
                        self.outbox.put(query, message, true)
                    }
                    LaneOutput::Message(..) => {}
                }
            }
        }
    }

    /// A progress record without entries, which gives the positions of all queries.
    pub(super) fn positions_record(&self) -> ProgressRecord {
        let named = self.lanes.iter().flat_map(|LaneHandle { queries: members, progress: sum, .. }| {
            members
                .iter()
                .filter(|(_, query)| query.report.is_some())
                .map(|(id, query)| (*id, query.since.max(sum.furthest())))
        });
        let behind: BTreeMap<_, _> = named.filter(|(_, position)| *position < self.position()).collect();
        let Position { commit, time } = behind.values().copied().min().unwrap_or(self.position());
        ProgressRecord {
            commit,
            time,
            positions: (!behind.is_empty()).then(|| QueryPositions { furthest: self.position(), behind }),
            ..ProgressRecord::default()
        }
    }

    /// All that the progress log must hold of the lanes' queries.
    pub(super) fn sum_of_lanes(&mut self) -> ProgressRecord {
        self.compact_lanes();
        ProgressRecord {
            entries: self.lanes.iter().flat_map(|handle| handle.progress.entries.clone()).collect(),
            ..ProgressRecord::default()
        }
    }

    pub(super) fn compact_lanes(&mut self) {
        self.lanes
            .iter_mut()
            .for_each(|handle| handle.progress.compact(std::slice::from_ref(&self.snapshot), self.memory / 2));
    }

    pub(super) fn lane_reports(&self) -> impl Iterator<Item = QueryReport> {
        self.lanes.iter().flat_map(|LaneHandle { lane, queries: members, .. }| {
            members.iter().filter_map(|(id, query)| {
                let report = lane.report(*id).or_else(|| query.report.clone())?;
                Some(QueryReport { lag: report.lag.max(lane.lag()), runs_apart: true, ..report })
            })
        })
    }

    /// Runs `work` on this engine and on each lane that has any of `queries`. For a query without SYNC, the lane first
    /// catches up with this engine.
    pub fn ask<T: Send + 'static>(
        &mut self,
        queries: &[ObjectId],
        work: impl Fn(&mut Self, &[ObjectId]) -> Vec<T> + Clone + Send + 'static,
    ) -> PendingAnswer<T> {
        let ask_lane = |LaneHandle { lane, queries: members, .. }: &LaneHandle| {
            let ids: Vec<_> = queries.iter().copied().filter(|id| members.contains_key(id)).collect();
            let must_wait = ids.iter().any(|id| members[id].program.period.is_none());
            if ids.is_empty() {
                return None;
            }
            let (sender, answer) = mpsc::channel();
            let work = work.clone();
            let work = Box::new(move |engine: &mut Self| _ = sender.send(work(engine, &ids)));
            if must_wait {
                lane.run_after_events(work)
            } else {
                lane.run_before_events(work)
            }
            Some(answer)
        };
        let awaited = self.lanes.iter().filter_map(ask_lane).collect();
        PendingAnswer { found: work(self, queries), awaited }
    }
}
