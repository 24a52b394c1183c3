//! What commands and commits do to the named queries' shards.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use stardb_continuous::{Position, ProgressRecord};
use stardb_storage::space::{CellRanges, Overlap};
use stardb_storage::{Change, Commit, ObjectId, QueryDefinition, Relation, Snapshot};

use super::{Anchored, ClusterState};
use crate::placement::NodeId;

fn queries_read_by<'a>(
    query: &'a QueryDefinition,
    snapshot: &'a Snapshot,
) -> impl Iterator<Item = &'a Arc<QueryDefinition>> {
    query.reads.iter().filter_map(|read| snapshot.with_id(read.id).and_then(Relation::as_query))
}

pub(crate) fn is_read(query: ObjectId, snapshot: &Snapshot) -> bool {
    snapshot.readers_of(query).next().is_some()
}

impl ClusterState {
    /// Takes a record from a shard's present lease.
    pub(super) fn add_progress(&mut self, node: NodeId, record: &ProgressRecord, latest: &Snapshot) {
        let find = |id| latest.with_id(id).and_then(Relation::as_query).map(|query| Anchored::from(&**query));
        if self.shards.advance(node, record, latest.commit, find) {
            let Position { commit, time } = self.shards.oldest();
            let highest_seq = self.progress.highest_seq.max(record.highest_seq);
            self.progress.add(ProgressRecord { commit, time, positions: None, highest_seq, ..record.clone() });
        } else {
            // What its dropped queries leave behind still counts.
            for (name, entry) in record.entries.range(ObjectId::FIRST_OF_NAME..) {
                self.progress.entries.entry(*name).or_default().add(*name, entry.clone());
            }
        }
    }

    pub(super) fn follow_queries(&mut self, commit: &Commit) {
        let snapshot = &commit.snapshot;
        for change in commit.changes() {
            match change {
                Change::CreateQuery(query) => {
                    queries_read_by(query, snapshot).for_each(|read| self.shards.pin(Anchored::from(&**read)));
                    if query.predecessor().is_some_and(|predecessor| self.shards.is_pinned(predecessor.id)) {
                        self.shards.pin(Anchored::from(&**query));
                    }
                }
                Change::Drop { id, .. } => self.shards.note_dropped(*id, snapshot.commit),
                _ => {}
            }
        }
        let is_back = |(stream, awaited): (&ObjectId, &CellRanges)| !awaited.without(&self.lost_in(*stream)).is_empty();
        if self.shards.awaited().iter().any(is_back) {
            self.shards.end_waiting();
        }
        if snapshot.query_count() == 0 {
            self.shards.skip_to(Position { commit: snapshot.commit, time: snapshot.time });
            self.progress.entries = self.progress.entries.split_off(&ObjectId::FIRST_OF_NAME);
        }
    }

    /// The cells of a stream that may have rows and have no copy on a node that is up.
    fn lost_in(&self, stream: ObjectId) -> CellRanges {
        let placement = self.placements.get(&stream).filter(|placement| placement.has_rows);
        placement
            .map(|placement| placement.cells(|leaf| leaf.leader(&|node| self.is_up(node)).is_none()))
            .unwrap_or_default()
    }

    pub fn lost_cells(&self) -> BTreeMap<ObjectId, CellRanges> {
        let all = self.placements.keys().map(|stream| (*stream, self.lost_in(*stream)));
        all.filter(|(_, cells)| !cells.is_empty()).collect()
    }

    /// Starts a shard anew after a failure. Those of its queries that may need a lost cell wait for it.
    pub(super) fn restart_shard(&mut self, node: NodeId, snapshot: &Snapshot) {
        let lost = self.lost_cells();
        let mut waiting = BTreeMap::new();
        for (stream, cells) in &lost {
            let placement = &self.placements[stream];
            let leaves = placement.leaves.iter().filter(|leaf| cells.covers(&leaf.keys));
            let bounds: Vec<_> = leaves.filter_map(|leaf| placement.bounds_of(leaf)).collect();
            let needs_lost = |query: &&Arc<QueryDefinition>| {
                query.area.is_none_or(|area| bounds.iter().any(|cell| area.bounds.overlap(cell) != Overlap::Outside))
            };
            waiting.extend(snapshot.readers_of(*stream).filter(needs_lost).map(|query| (query.id, query)));
        }
        // A query and its readers go on from one position, so they wait together.
        let mut unvisited: BTreeSet<_> = waiting.keys().copied().collect();
        while let Some(id) = unvisited.pop_first() {
            for linked in snapshot.readers_of(id).chain(queries_read_by(waiting[&id], snapshot)) {
                if waiting.insert(linked.id, linked).is_none() {
                    unvisited.insert(linked.id);
                }
            }
        }
        let waiting = waiting.into_values().map(|query| Anchored::from(&**query));
        let own: Vec<_> = waiting.filter(|query| self.shards.node_of(*query) == Some(node)).collect();
        self.shards.restart(node, &own, lost);
    }
}
