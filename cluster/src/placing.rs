//! Decides, on the leader, when the queries over a stream's regions move to the nodes that lead their cells.

use std::collections::{BTreeMap, BTreeSet};

use stardb_storage::space::{CellRanges, Rect};
use stardb_storage::{CommitNumber, ObjectId, QueryArea, Snapshot};

use crate::placement::{Leaf, NodeId, Placement};
use crate::state::{ClusterState, Territories, centre_of};

/// Fewer regional queries of a stream than this stay on the owner, since a move starts both shards anew.
const FEW_QUERIES: usize = 32;
/// About this many of a stream's regional queries stand for all.
const SAMPLED_AREAS: usize = 512;
/// Queries move only after this many of the monitor's rounds in which no shard has started anew.
const CALM_ROUNDS: u32 = 3;

struct AreaSample {
    count: usize,
    areas: Vec<QueryArea>,
}

#[derive(Default)]
pub(crate) struct Placer {
    samples: BTreeMap<ObjectId, AreaSample>,
    /// How many queries there were when the samples were taken.
    query_count: usize,
    last_term: u64,
    calm_rounds: u32,
    /// The latest commit in the round before.
    commit: CommitNumber,
}

impl Placer {
    /// Samples the regional queries, if their number has changed.
    pub fn sample(&mut self, snapshot: &Snapshot) {
        if std::mem::replace(&mut self.query_count, snapshot.query_count()) == snapshot.query_count() {
            return;
        }
        let mut all = BTreeMap::<ObjectId, Vec<QueryArea>>::new();
        snapshot
            .queries()
            .filter_map(|query| query.area)
            .for_each(|area| all.entry(area.stream).or_default().push(area));
        let sample = |(stream, mut areas): (ObjectId, Vec<QueryArea>)| {
            // Even steps along the curve of the cells give each part of the map its true share.
            areas.sort_by_cached_key(centre_of);
            let count = areas.len();
            (stream, AreaSample { count, areas: areas.into_iter().step_by(count.div_ceil(SAMPLED_AREAS)).collect() })
        };
        self.samples = all.into_iter().map(sample).collect();
    }

    /// A stream's regional queries as a part of its load, in which each counts as one query a second.
    pub fn rates(&self, stream: ObjectId) -> impl Iterator<Item = (Rect, f64)> {
        self.samples.get(&stream).into_iter().flat_map(|AreaSample { count, areas }| {
            areas.iter().map(move |area| (area.bounds, *count as f64 / areas.len() as f64))
        })
    }

    /// The streams that are to have other territories. To be called once a round.
    pub fn moves(&mut self, state: &ClusterState, latest: CommitNumber) -> Vec<(ObjectId, Territories)> {
        let shards = &state.shards;
        let is_calm = std::mem::replace(&mut self.last_term, shards.last_term()) == shards.last_term();
        self.calm_rounds = if is_calm { self.calm_rounds.saturating_add(1) } else { 0 };
        let keeps_up = shards.oldest().commit >= std::mem::replace(&mut self.commit, latest);
        if self.calm_rounds < CALM_ROUNDS || !keeps_up {
            return Vec::new();
        }
        let spread: BTreeSet<_> = shards.spread_streams().collect();
        let unused = spread.iter().filter(|stream| !self.samples.contains_key(stream));
        let gathered = unused.map(|stream| (*stream, vec![(0..CellRanges::END, shards.owner())]));
        let many =
            self.samples.iter().filter(|(stream, sample)| sample.count >= FEW_QUERIES || spread.contains(stream));
        let moved = many.filter_map(|(stream, sample)| {
            let territories = territories_of(state.placements.get(stream)?, state)?;
            let is_misplaced = |area: &&QueryArea| {
                let key = centre_of(area);
                let (_, node) = territories[territories.partition_point(|(keys, _)| keys.end <= key)];
                node != shards.node_at(*stream, key)
            };
            // Half of one node's share is worth a move.
            let misplaced = sample.areas.iter().filter(is_misplaced).count();
            (2 * misplaced * state.nodes.len() > sample.areas.len()).then_some((*stream, territories))
        });
        gathered.chain(moved).collect()
    }
}

/// Each leaf with the node that leads it. `None` while the stream has no rows or some of its cells are moving or lost.
fn territories_of(placement: &Placement, state: &ClusterState) -> Option<Territories> {
    let can_run = |node: NodeId| state.is_up(node) && !state.nodes[&node].is_leaving;
    let territory = |leaf: &Leaf| Some((leaf.keys.clone(), leaf.leader(&can_run).filter(|_| leaf.is_settled())?));
    placement.has_rows.then(|| placement.leaves.iter().map(territory).collect())?
}
