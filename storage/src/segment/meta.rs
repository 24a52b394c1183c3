//! What is known of a segment without reading any of its parts: its bounds, and which parts hold what.
//!
//! These types are part of the stored format. They are stored by their fields' names, so a later field needs only a
//! default.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::encoding::PackedShape;
use crate::space::CellKey;
use crate::{IndexedColumns, Micros, Type};

/// A part's position in its segment.
pub(super) type PartId = usize;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct SegmentMeta {
    pub(super) indexed: IndexedColumns,
    pub(super) rows: usize,
    /// How many rows, the first ones, have a point on the globe.
    pub(super) points: usize,
    pub(super) span: RangeInclusive<Micros>,
    /// The keywords column has templates. The location column has only the rows after the points, unless the points
    /// differ in whether they have a Z and an M.
    pub(super) columns: Vec<Layout>,
    /// The parts that start with the points' x and y, which are often those of two columns.
    pub(super) coordinates: [PartId; 2],
    pub(super) extras: Option<PointExtras>,
    pub(super) times: PartId,
    pub(super) ordinals: PartId,
    /// The first and the last commit, and the part with each row's. Without it the rows are one transaction's, which
    /// is indexed before it commits and gets its number then.
    pub(super) commits: Option<(RangeInclusive<u64>, PartId)>,
    /// The keys of evenly spaced rows.
    pub(super) quantiles: Vec<CellKey>,
    pub(super) quadtree: PartId,
    pub(super) text: Option<TextParts>,
    pub(super) parts: Vec<PartInfo>,
    /// About the memory of the rows and their terms as plain arrays, which is how a merge holds them.
    pub(super) decoded_bytes: usize,
    /// A small segment's numbers are plain arrays, and it has no postings.
    pub(super) is_small: bool,
}

/// How a column is held.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Layout {
    Nulls(Type),
    Plain(PartId),
    /// Packed numbers. If some are NULL, another part has a zero for each of those and a one for each other.
    Numbers {
        data_type: Type,
        values: PartId,
        validity: Option<PartId>,
    },
    /// Repetitive text, as its distinct values and each row's position among them. The position after the last is NULL.
    Coded {
        codes: PartId,
        values: PartId,
    },
}

/// What all points have besides X and Y.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct PointExtras {
    /// The bytes that each point's value starts with.
    pub header: Vec<u8>,
    pub ordinates: Vec<PartId>,
}

/// Lists of numbers, as where each starts and the last ends, and the numbers.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct ListParts {
    pub offsets: PartId,
    pub ids: PartId,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct TextParts {
    pub dictionary: PartId,
    pub distinct_terms: usize,
    pub row_terms: ListParts,
    /// The dictionary's hash table, and each term's rows as gaps.
    pub postings: Option<(PartId, ListParts)>,
    /// The size of the texts themselves.
    pub text_bytes: usize,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct PartInfo {
    pub kind: PartKind,
    /// The memory that it takes.
    pub bytes: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum PartKind {
    Array,
    Packed(PackedShape),
    Quadtree,
    Dictionary,
}
