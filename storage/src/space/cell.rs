//! The one fixed quadtree over the globe.
//!
//! A point's key interleaves the bits of its column and row at the deepest level (Z-order), so
//! every cell is a range of keys. Cells are half-open. Rows without a usable point get the keys
//! of hash buckets, above all cells.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Rect;

/// A deepest cell is about 10 m by 5 m at the equator.
pub const DEPTH: u32 = 22;
const TOWN_DEPTH: u32 = 12;
const BUCKET_BITS: u32 = 8;
pub const FIRST_BUCKET: CellKey = 1 << (2 * DEPTH);
pub(crate) const KEY_BITS: u32 = 2 * DEPTH + 1;

pub type CellKey = u64;

#[inline]
pub fn on_globe(x: f64, y: f64) -> bool {
    x.abs() <= 180.0 && y.abs() <= 90.0
}

/// Folds each coordinate into range on its own, as PostGIS's cast to geography does.
pub fn onto_globe(x: f64, y: f64) -> (f64, f64) {
    // A rounding error does not take a point to the other side of the globe.
    let nudged =
        |degrees: f64, limit: f64| if degrees.abs() <= limit + 1e-10 { degrees.clamp(-limit, limit) } else { degrees };
    let (x, y) = (nudged(x, 180.0), nudged(y, 90.0));
    let turn = |degrees: f64| 180.0 - (180.0 - degrees).rem_euclid(360.0);
    let x = if x.abs() > 180.0 { turn(x) } else { x };
    let y = if y.abs() > 180.0 { turn(y) } else { y };
    (x, if y.abs() > 90.0 { 180_f64.copysign(y) - y } else { y })
}

/// The key of a point that is [`on_globe`].
#[inline]
pub fn point_key(x: f64, y: f64) -> CellKey {
    let (column, row) = position(x, y);
    spread(column) | spread(row) << 1
}

/// The first key of the cell that has a point, so many levels below the root.
#[inline]
pub fn cell_at(x: f64, y: f64, depth: u32) -> CellKey {
    let below = 2 * (DEPTH - depth);
    point_key(x, y) >> below << below
}

/// The column and the row of a point's deepest cell.
#[inline]
fn position(x: f64, y: f64) -> (u32, u32) {
    const SIDE: u32 = 1 << DEPTH;
    let column = (((x + 180.0) * (f64::from(SIDE) / 360.0)) as u32).min(SIDE - 1);
    let row = (((y + 90.0) * (f64::from(SIDE) / 180.0)) as u32).min(SIDE - 1);
    (column, row)
}

/// The key of a row that has no point on the globe.
pub(crate) fn bucket_key(time: i64, ordinal: u32) -> CellKey {
    let mixed = (time as u64 ^ u64::from(ordinal) << 32).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    FIRST_BUCKET + (mixed >> (64 - BUCKET_BITS))
}

/// The rectangle of the cell that has some keys, unless they are buckets.
pub fn cell_bounds(keys: &Range<CellKey>) -> Option<Rect> {
    let gather = |key: CellKey| (0..DEPTH).map(|bit| (key >> (2 * bit) & 1) << bit).sum::<u64>() as f64;
    let last = keys.end - 1;
    let side = f64::from(1 << DEPTH);
    (keys.start < FIRST_BUCKET).then(|| Rect {
        west: gather(keys.start) * 360.0 / side - 180.0,
        south: gather(keys.start >> 1) * 180.0 / side - 90.0,
        east: (gather(last) + 1.0) * 360.0 / side - 180.0,
        north: (gather(last >> 1) + 1.0) * 180.0 / side - 90.0,
    })
}

/// Puts a zero between every two bits.
#[inline]
fn spread(value: u32) -> u64 {
    let mut bits = u64::from(value);
    bits = (bits | bits << 16) & 0x0000_FFFF_0000_FFFF;
    bits = (bits | bits << 8) & 0x00FF_00FF_00FF_00FF;
    bits = (bits | bits << 4) & 0x0F0F_0F0F_0F0F_0F0F;
    bits = (bits | bits << 2) & 0x3333_3333_3333_3333;
    (bits | bits << 1) & 0x5555_5555_5555_5555
}

/// The cells and buckets that a scan answers for, as sorted ranges of keys that do not overlap.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CellRanges(Vec<Range<CellKey>>);

impl CellRanges {
    /// One more than the largest key.
    pub const END: CellKey = FIRST_BUCKET + (1 << BUCKET_BITS);

    pub fn all() -> Self {
        Self::new(std::iter::once(0..Self::END))
    }

    pub fn new(ranges: impl IntoIterator<Item = Range<CellKey>>) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|keys| !keys.is_empty()).collect();
        ranges.sort_by_key(|keys| keys.start);
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        Self(ranges)
    }

    /// A few cells, none smaller than a town, with every row whose location may be in a rectangle.
    pub fn around(rect: &Rect) -> Self {
        let rect = rect.on_globe();
        let mut ranges = Vec::from_iter(std::iter::once(FIRST_BUCKET..Self::END));
        if !rect.is_empty() {
            let (west, south) = position(rect.west, rect.south);
            let (east, north) = position(rect.east, rect.north);
            let shift = ((east - west).max(north - south) + 1).ilog2().saturating_sub(1).max(DEPTH - TOWN_DEPTH);
            for column in west >> shift..=east >> shift {
                let keys = (south >> shift..=north >> shift).map(|row| spread(column) | spread(row) << 1);
                ranges.extend(keys.map(|key| key << (2 * shift)..(key + 1) << (2 * shift)));
            }
        }
        Self::new(ranges)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn union(&self, other: &Self) -> Self {
        Self::new(self.0.iter().chain(&other.0).cloned())
    }

    pub fn complement(&self) -> Self {
        let starts = std::iter::once(0).chain(self.0.iter().map(|keys| keys.end));
        Self::new(starts.zip(self.0.iter().map(|keys| keys.start).chain([Self::END])).map(|(start, end)| start..end))
    }

    pub fn without(&self, other: &Self) -> Self {
        self.complement().union(other).complement()
    }

    /// The parts of these ranges that lie within `keys`.
    pub fn within(&self, keys: &Range<CellKey>) -> impl Iterator<Item = Range<CellKey>> {
        let later = &self.0[self.0.partition_point(|own| own.end <= keys.start)..];
        later.iter().take_while(|own| own.start < keys.end).map(|own| own.start.max(keys.start)..own.end.min(keys.end))
    }

    pub fn covers(&self, keys: &Range<CellKey>) -> bool {
        self.within(keys).next().as_ref() == Some(keys)
    }

    pub fn ranges(&self) -> &[Range<CellKey>] {
        &self.0
    }
}
