//! What a geometry or geography column is declared to hold, as in `geometry(PointZ)`.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The kinds of geometry, numbered as in WKB.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ShapeKind {
    Point = 1,
    LineString,
    Polygon,
    MultiPoint,
    MultiLineString,
    MultiPolygon,
    GeometryCollection,
}

impl ShapeKind {
    pub const ALL: [Self; 7] = [
        Self::Point,
        Self::LineString,
        Self::Polygon,
        Self::MultiPoint,
        Self::MultiLineString,
        Self::MultiPolygon,
        Self::GeometryCollection,
    ];
}

/// The ordinates that a shape has besides X and Y: a height, and a measure.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Dimensions {
    pub has_z: bool,
    pub has_m: bool,
}

impl Dimensions {
    pub const XY: Self = Self { has_z: false, has_m: false };

    /// Reads the two lowest bits, which are Z and M as in PostGIS's type modifier.
    pub fn of_bits(bits: u32) -> Self {
        Self { has_z: bits & 2 != 0, has_m: bits & 1 != 0 }
    }

    pub fn bits(self) -> u32 {
        u32::from(self.has_z) << 1 | u32::from(self.has_m)
    }

    /// How many ordinates follow X and Y.
    pub fn extra(self) -> usize {
        self.bits().count_ones() as usize
    }

    pub fn suffix(self) -> &'static str {
        ["", "M", "Z", "ZM"][self.bits() as usize]
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "u32", into = "u32")]
pub struct ShapeType {
    /// `None` allows every kind.
    pub kind: Option<ShapeKind>,
    pub dimensions: Dimensions,
}

impl ShapeType {
    pub const POINT: Self = Self { kind: Some(ShapeKind::Point), dimensions: Dimensions::XY };

    pub fn named(name: &str) -> Option<Self> {
        let kinds = ShapeKind::ALL.into_iter().map(Some).chain([None]);
        let mut all =
            kinds.flat_map(|kind| (0..4).map(move |bits| Self { kind, dimensions: Dimensions::of_bits(bits) }));
        all.find(|known| known.to_string().eq_ignore_ascii_case(name))
    }
}

/// The stored form: the kind's position in [`ShapeKind::ALL`] in the lowest byte, and the dimensions in the next.
impl From<ShapeType> for u32 {
    fn from(shape: ShapeType) -> Self {
        shape.dimensions.bits() << 8 | shape.kind.map_or(0xFF, |kind| kind as Self - 1)
    }
}

impl From<u32> for ShapeType {
    fn from(stored: u32) -> Self {
        Self { kind: ShapeKind::ALL.get(stored as usize & 0xFF).copied(), dimensions: Dimensions::of_bits(stored >> 8) }
    }
}

impl fmt::Display for ShapeType {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Some(kind) => write!(out, "{kind:?}{}", self.dimensions.suffix()),
            None => write!(out, "Geometry{}", self.dimensions.suffix()),
        }
    }
}
