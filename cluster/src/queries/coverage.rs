//! The cells whose rows a mirror has of one stream.

use stardb_continuous::NeededRows;
use stardb_storage::Micros;
use stardb_storage::space::{CellRanges, FIRST_BUCKET, Overlap, Rect};

use crate::placement::{Leaf, Placement};

/// Queries in more towns than this are taken to be in all.
const MAX_TOWNS: usize = 64;

/// The rows in the cells that are both in `towns` and in `leaves`. Both are much coarser than the queries' regions, so a
/// new query seldom needs more.
#[derive(Clone, PartialEq)]
pub(super) struct Coverage {
    towns: CellRanges,
    leaves: CellRanges,
    /// The rows are kept from this offset to the clock on. `MAX` keeps none.
    pub offset: Micros,
}

fn few_or_all(towns: CellRanges) -> CellRanges {
    if towns.ranges().len() <= MAX_TOWNS { towns } else { CellRanges::all() }
}

impl Coverage {
    pub fn new(NeededRows { areas, offset }: &NeededRows, placement: Option<&Placement>) -> Self {
        let Some(placement) = placement.filter(|_| !areas.contains(&Rect::EVERYWHERE)) else {
            return Self { towns: CellRanges::all(), leaves: CellRanges::all(), offset: *offset };
        };
        let towns = CellRanges::new(areas.iter().flat_map(|area| CellRanges::around(area).ranges().to_vec()));
        let is_needed = |leaf: &Leaf| {
            placement
                .bounds_of(leaf)
                .is_some_and(|cell| areas.iter().any(|area| area.overlap(&cell) != Overlap::Outside))
        };
        Self { towns: few_or_all(towns), leaves: placement.cells(is_needed), offset: *offset }
    }

    pub fn and(&self, other: &Self) -> Self {
        Self {
            towns: few_or_all(self.towns.union(&other.towns)),
            leaves: self.leaves.union(&other.leaves),
            offset: self.offset.min(other.offset),
        }
    }

    /// A region may have rows in the hash buckets only once the stream has unindexed locations.
    pub fn cells(&self, has_unindexed_locations: bool) -> CellRanges {
        let buckets = CellRanges::new(has_unindexed_locations.then_some(FIRST_BUCKET..CellRanges::END));
        self.towns.without(&self.leaves.complement()).union(&buckets)
    }
}
