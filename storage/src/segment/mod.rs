//! A segment: an immutable, indexed, columnar run of one slot's rows.
//!
//! Rows are sorted by cell key, so each quadtree node is a range of rows. Rows without a point on
//! the globe come last. Every row of a stream is in a segment from its commit on: a small commit
//! makes a small one, and maintenance merges those.

mod build;
mod codec;
mod quadtree;
mod select;

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, ArrayRef, AsArray, LargeBinaryArray, UInt32Array, new_null_array};
use arrow::buffer::{NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow::compute::take;
use arrow::datatypes::{DataType, TimestampMicrosecondType, UInt16Type};

pub(crate) use self::build::{MAX_SEGMENT_BYTES, Rows, seal};
use self::quadtree::Quadtree;
pub use self::select::Filter;
use crate::disk::SegmentFile;
use crate::space::{POINT_BYTES, write_point};
use crate::text::InvertedIndex;
use crate::{CommitNumber, Layout, Micros, Result};

/// A row's place in its stream's order of arrival.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Arrival {
    pub commit: CommitNumber,
    /// The row's position among those of its transaction.
    pub ordinal: u32,
}

#[derive(Debug)]
enum Commits {
    /// One transaction's rows. They are indexed before it commits, and get its number then.
    One(AtomicU64),
    Each(ScalarBuffer<u64>),
}

#[derive(Debug)]
pub struct Segment {
    layout: Layout,
    /// Repetitive text is dictionary-encoded. The location column has only the rows after
    /// `x.len()`, the others being points that `x` and `y` hold.
    columns: Vec<ArrayRef>,
    x: ScalarBuffer<f64>,
    y: ScalarBuffer<f64>,
    ordinals: ScalarBuffer<u32>,
    commits: Commits,
    span: RangeInclusive<Micros>,
    quadtree: Quadtree,
    text: Option<InvertedIndex>,
    bytes: usize,
    pub(crate) file: OnceLock<SegmentFile>,
}

impl Segment {
    pub fn rows(&self) -> usize {
        self.ordinals.len()
    }

    /// The memory that the segment holds, indexes included.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The earliest and the latest event time.
    pub fn span(&self) -> RangeInclusive<Micros> {
        self.span.clone()
    }

    pub fn times(&self) -> &[Micros] {
        self.columns[self.layout.time].as_primitive::<TimestampMicrosecondType>().values()
    }

    pub fn arrival(&self, row: u32) -> Arrival {
        Arrival {
            commit: CommitNumber(match &self.commits {
                Commits::One(commit) => commit.load(Ordering::Acquire),
                Commits::Each(commits) => commits[row as usize],
            }),
            ordinal: self.ordinals[row as usize],
        }
    }

    /// Gives a transaction's rows its commit number.
    pub(crate) fn stamp(&self, number: CommitNumber) {
        if let Commits::One(commit) = &self.commits {
            commit.store(number.0, Ordering::Release);
        }
    }

    pub(crate) fn text(&self) -> Option<&InvertedIndex> {
        self.text.as_ref()
    }

    /// A column as it is held, unless it is the location or was added after these rows.
    pub(crate) fn stored(&self, column: usize) -> Option<&ArrayRef> {
        self.columns.get(column).filter(|_| Some(column) != self.layout.location)
    }

    /// The values of some rows of a column, whose type is `data_type`.
    pub fn read(&self, column: usize, data_type: &DataType, rows: &UInt32Array) -> Result<ArrayRef> {
        let Some(array) = self.columns.get(column) else {
            return Ok(new_null_array(data_type, rows.len()));
        };
        if Some(column) == self.layout.location {
            return Ok(Arc::new(self.locations(array.as_binary(), rows.values())));
        }
        Ok(match array.as_dictionary_opt::<UInt16Type>() {
            Some(encoded) => take(encoded.values(), &take(encoded.keys(), rows, None)?, None)?,
            None => take(array, rows, None)?,
        })
    }

    fn locations(&self, unindexed: &LargeBinaryArray, rows: &[u32]) -> LargeBinaryArray {
        let mut bytes = Vec::with_capacity(rows.len() * POINT_BYTES);
        let mut offsets = Vec::with_capacity(rows.len() + 1);
        offsets.push(0);
        for row in rows.iter().map(|row| *row as usize) {
            match row.checked_sub(self.x.len()) {
                None => bytes.extend_from_slice(&write_point(self.x[row], self.y[row])),
                Some(row) if unindexed.is_valid(row) => bytes.extend(unindexed.value(row)),
                Some(_) => {}
            }
            offsets.push(bytes.len() as i64);
        }
        let nulls = (unindexed.null_count() > 0)
            .then(|| NullBuffer::from_iter(offsets.windows(2).map(|ends| ends[0] != ends[1])));
        LargeBinaryArray::new(OffsetBuffer::new(offsets.into()), bytes.into(), nulls)
    }
}
