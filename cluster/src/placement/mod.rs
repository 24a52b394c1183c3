//! The partition map of one stream: the leaves of its quadtree, and the nodes that hold each.
//!
//! The monitor says only which nodes a leaf is wanted on. A wanted node that lacks the leaf joins it: from that commit
//! on the node is sent the leaf's new rows, and it copies the older ones. Then it holds the leaf. When all wanted nodes
//! hold it, the other holders drop it. So a move never lowers the number of a row's copies.

mod balance;
mod grid;
mod load;
mod partition;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use stardb_storage::space::{CellKey, CellRanges, Overlap, Rect, Region, cell_bounds};
use stardb_storage::{CommitNumber, Filter, ObjectId, OpenSegment};

pub(crate) use self::balance::Balancer;
use self::grid::Grid;
pub(crate) use self::load::{Load, Sample, downsample};
pub(crate) use self::partition::partition;

pub(crate) type NodeId = u64;
pub(crate) type Keys = Range<CellKey>;
/// Leaves that cover all keys, in their order, each with the nodes that it is wanted on. The first node leads the leaf.
pub(crate) type LeafAssignment = Vec<(Keys, Vec<NodeId>)>;
pub(crate) type IsUp<'a> = &'a dyn Fn(NodeId) -> bool;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Leaf {
    pub keys: Keys,
    pub wanted: Vec<NodeId>,
    /// The nodes that have all of the leaf's rows. The first of them that is up answers queries.
    pub holders: Vec<NodeId>,
    /// The nodes that are still copying the leaf. Each has only the rows after the given commit.
    pub joining: Vec<(NodeId, CommitNumber)>,
}

impl Leaf {
    /// The nodes that must be sent the leaf's new rows.
    pub fn receivers(&self) -> impl Iterator<Item = NodeId> {
        self.holders.iter().copied().chain(self.joining.iter().map(|(node, _)| *node))
    }

    pub fn leader(&self, is_up: IsUp) -> Option<NodeId> {
        self.holders.iter().copied().find(|node| is_up(*node))
    }

    pub fn is_settled(&self) -> bool {
        self.holders == self.wanted
    }

    /// Advances the leaf's move at a commit: wanted nodes that are up start to join, and once all of them hold the leaf
    /// the other holders drop it.
    fn advance_move(&mut self, has_rows: bool, commit: CommitNumber, is_up: IsUp) {
        let Self { wanted, holders: held, joining, .. } = self;
        if !has_rows || wanted.iter().all(|node| held.contains(node) && is_up(*node)) {
            held.clone_from(wanted);
        }
        joining.retain(|(node, _)| wanted.contains(node) && !held.contains(node) && is_up(*node));
        for node in wanted.iter().filter(|node| !held.contains(node) && is_up(**node)) {
            if joining.iter().all(|(other, _)| other != node) {
                joining.push((*node, commit));
            }
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Placement {
    pub leaves: Vec<Leaf>,
    /// The commit that created the stream or last truncated it, and whether it has had rows since.
    pub emptied_at: CommitNumber,
    pub has_rows: bool,
    /// Whether a hash bucket may have rows with a location, so that a search by region must read the buckets too.
    pub has_unindexed_locations: bool,
    #[serde(skip)]
    grid: OnceLock<Grid>,
}

impl Placement {
    /// For a stream with no rows, or whose rows are all on the layout's one node.
    pub fn new(layout: LeafAssignment, emptied: CommitNumber) -> Self {
        let leaf = |(keys, wanted): (Keys, Vec<_>)| Leaf { keys, holders: wanted.clone(), wanted, joining: Vec::new() };
        Self {
            leaves: layout.into_iter().map(leaf).collect(),
            emptied_at: emptied,
            has_rows: false,
            has_unindexed_locations: false,
            grid: OnceLock::new(),
        }
    }

    pub fn layout(&self) -> LeafAssignment {
        self.leaves.iter().map(|leaf| (leaf.keys.clone(), leaf.wanted.clone())).collect()
    }

    pub fn cells(&self, is_chosen: impl Fn(&Leaf) -> bool) -> CellRanges {
        CellRanges::new(self.leaves.iter().filter(|leaf| is_chosen(leaf)).map(|leaf| leaf.keys.clone()))
    }

    pub fn holds(&self, node: NodeId, cells: &CellRanges) -> bool {
        self.leaves.iter().all(|leaf| leaf.holders.contains(&node) || cells.within(&leaf.keys).next().is_none())
    }

    /// Where a leaf's locations can be, if it can have any.
    pub fn bounds_of(&self, leaf: &Leaf) -> Option<Rect> {
        // A point's key is rounded, so it may lie a hair outside its cell.
        cell_bounds(&leaf.keys)
            .map(|cell| cell.widened(1e-9).on_globe())
            .or(self.has_unindexed_locations.then_some(Rect::EVERYWHERE))
    }

    /// The leaves that may have rows for a filter.
    pub fn overlapped<'a>(&'a self, filter: &'a Filter) -> impl Iterator<Item = &'a Leaf> {
        let may_match = |leaf: &&Leaf| {
            self.bounds_of(leaf).is_some_and(|cell| {
                let meets = |region: &Arc<Region>| {
                    region.bounds().overlap(&cell).min(region.overlap(&cell)) != Overlap::Outside
                };
                cell == Rect::EVERYWHERE || filter.regions.iter().all(meets)
            })
        };
        let is_asked = |leaf: &&Leaf| self.has_rows && filter.cells.within(&leaf.keys).next().is_some();
        self.leaves.iter().filter(is_asked).filter(move |leaf| filter.regions.is_empty() || may_match(leaf))
    }

    /// Visits the leaves that a segment has rows in. The rows are sorted by key, so one grid lookup serves each leaf.
    pub fn route<'a>(&'a self, segment: &OpenSegment, mut visit: impl FnMut(&'a Leaf)) -> stardb_storage::Result<()> {
        let grid = self.grid.get_or_init(|| Grid::new(self.leaves.iter().map(|leaf| leaf.keys.clone())));
        let mut row = 0;
        while row < segment.rows() {
            let leaf = &self.leaves[grid.leaf_of(segment.key_of(row)?)];
            visit(leaf);
            row = segment.first_row_from(leaf.keys.end)? as usize;
        }
        Ok(())
    }

    /// Checks that the rows in the `touched` cells were sent to every receiver that is up, and to at least one holder,
    /// and returns `None` if not. Otherwise returns the leaf's position and the node for each receiver that was left
    /// out because it is down.
    pub fn left_out(
        &self,
        touched: &CellRanges,
        sent: &BTreeMap<NodeId, CellRanges>,
        is_up: IsUp,
    ) -> Option<Vec<(usize, NodeId)>> {
        let mut left_out = Vec::new();
        for (position, leaf) in
            self.leaves.iter().enumerate().filter(|(_, leaf)| touched.within(&leaf.keys).count() > 0)
        {
            let has = |node: NodeId| {
                sent.get(&node).is_some_and(|cells| touched.within(&leaf.keys).all(|keys| cells.covers(&keys)))
            };
            if !leaf.holders.iter().copied().any(has) || leaf.receivers().any(|node| is_up(node) && !has(node)) {
                return None;
            }
            left_out.extend(leaf.receivers().filter(|node| !has(*node)).map(|node| (position, node)));
        }
        Some(left_out)
    }

    /// Takes a new layout, unless that merges leaves which are on different nodes.
    pub fn reshape(&mut self, layout: LeafAssignment) -> bool {
        let leaf = |(keys, wanted): (Keys, Vec<NodeId>)| {
            let later = &self.leaves[self.leaves.partition_point(|leaf| leaf.keys.end <= keys.start)..];
            let (first, others) = later[..later.partition_point(|leaf| leaf.keys.start < keys.end)].split_first()?;
            let is_alike = |other: &Leaf| (&other.holders, &other.joining) == (&first.holders, &first.joining);
            (!self.has_rows || others.iter().all(is_alike)).then(|| Leaf { keys, wanted, ..first.clone() })
        };
        let Some(leaves) = layout.into_iter().map(leaf).collect() else { return false };
        self.leaves = leaves;
        self.grid = OnceLock::new();
        true
    }

    /// Notes that a node has copied the rows that it lacked in some cells.
    pub fn finish_copy(&mut self, node: NodeId, cells: &CellRanges, since: CommitNumber) {
        for leaf in self.leaves.iter_mut().filter(|leaf| cells.covers(&leaf.keys)) {
            leaf.holders.extend(leaf.joining.extract_if(.., |joining| *joining == (node, since)).map(|_| node));
        }
    }

    /// Notes that a node has none of the rows that it had.
    pub fn remove_copies_on(&mut self, node: NodeId) {
        for leaf in self.leaves.iter_mut().filter(|_| self.has_rows) {
            leaf.holders.retain(|held| *held != node);
            leaf.joining.retain(|(joining, _)| *joining != node);
        }
    }

    /// Whether [`Self::advance_moves`] would change anything.
    pub fn can_advance(&self, is_up: IsUp) -> bool {
        let mut moving = self.leaves.iter().filter(|leaf| !leaf.is_settled() || !leaf.joining.is_empty());
        moving.any(|leaf| {
            let mut later = leaf.clone();
            later.advance_move(self.has_rows, CommitNumber::default(), is_up);
            later != *leaf
        })
    }

    pub fn advance_moves(&mut self, commit: CommitNumber, is_up: IsUp) {
        self.leaves.iter_mut().for_each(|leaf| leaf.advance_move(self.has_rows, commit, is_up));
    }
}

/// The four cells in a cell.
fn children(keys: &Keys) -> [Keys; 4] {
    let quarter = (keys.end - keys.start) / 4;
    std::array::from_fn(|child| keys.start + child as u64 * quarter..keys.start + (child as u64 + 1) * quarter)
}

#[cfg(test)]
mod tests;

/// Leaves of some streams.
pub(crate) type Leaves = Vec<(ObjectId, Vec<Keys>)>;
