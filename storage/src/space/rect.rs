//! Closed, axis-aligned rectangles.

use std::hint::select_unpredictable;

#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Rect {
    pub west: f64,
    pub south: f64,
    pub east: f64,
    pub north: f64,
}

/// Where the points of a rectangle lie relative to a region. `Border` is always a safe answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Overlap {
    Outside,
    Border,
    Inside,
}

impl Rect {
    pub const EMPTY: Self =
        Self { west: f64::INFINITY, south: f64::INFINITY, east: f64::NEG_INFINITY, north: f64::NEG_INFINITY };
    pub const EVERYWHERE: Self = Self { west: f64::MIN, south: f64::MIN, east: f64::MAX, north: f64::MAX };

    /// The smallest rectangle round some points. NaNs are passed over.
    pub fn around(points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        let mut rect = Self::EMPTY;
        for (x, y) in points {
            // Unlike `f64::min`, these forms compile to one instruction each.
            rect.west = if x < rect.west { x } else { rect.west };
            rect.east = if x > rect.east { x } else { rect.east };
            rect.south = if y < rect.south { y } else { rect.south };
            rect.north = if y > rect.north { y } else { rect.north };
        }
        rect
    }

    pub fn union(&self, other: &Self) -> Self {
        Self {
            west: self.west.min(other.west),
            south: self.south.min(other.south),
            east: self.east.max(other.east),
            north: self.north.max(other.north),
        }
    }

    /// The rectangle grown by a distance, and by enough to absorb rounding.
    pub fn widened(&self, distance: f64) -> Self {
        let margin = |side: f64| distance + (side.abs() + distance) * 4.0 * f64::EPSILON;
        Self {
            west: self.west - margin(self.west),
            south: self.south - margin(self.south),
            east: self.east + margin(self.east),
            north: self.north + margin(self.north),
        }
    }

    /// The part of the rectangle that is on the globe.
    pub fn on_globe(&self) -> Self {
        Self {
            west: self.west.max(-180.0),
            south: self.south.max(-90.0),
            east: self.east.min(180.0),
            north: self.north.min(90.0),
        }
    }

    pub fn is_empty(&self) -> bool {
        !(self.west <= self.east && self.south <= self.north)
    }

    #[inline]
    pub fn covers(&self, x: f64, y: f64) -> bool {
        (x >= self.west) & (x <= self.east) & (y >= self.south) & (y <= self.north)
    }

    /// Where the points of `other` lie relative to this rectangle.
    #[inline]
    pub fn overlap(&self, other: &Self) -> Overlap {
        let is_apart = (other.east < self.west)
            | (other.west > self.east)
            | (other.north < self.south)
            | (other.south > self.north);
        let is_within = self.covers(other.west, other.south) & self.covers(other.east, other.north);
        select_unpredictable(
            is_apart,
            Overlap::Outside,
            select_unpredictable(is_within, Overlap::Inside, Overlap::Border),
        )
    }
}
