//! Seals rows into segments: cuts them by slot, sorts them by cell, and builds the indexes.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, UInt16Array, UInt32Array, UInt64Array};
use arrow::buffer::ScalarBuffer;
use arrow::compute::take;
use arrow::datatypes::{Float64Type, TimestampMicrosecondType};
use rayon::prelude::*;

use super::quadtree::Quadtree;
use super::repetitive::encode_if_repetitive;
use super::{OpenSegment, Part, Segment, SegmentMeta};
use crate::space::{CellKey, KEY_BITS, POINT_BYTES, bucket_key, on_globe, point_key, read_point};
use crate::text::{InvertedIndex, RowTerms};
use crate::{IndexedColumns, Micros, Result, StreamDefinition, slot};

/// A row's key and position are sorted as one `u64`, which bounds the rows sealed together.
const POSITION_BITS: u32 = u64::BITS - KEY_BITS;
const MAX_SEALED_ROWS: usize = 1 << POSITION_BITS;
/// Below this, handing work to another thread costs more than it saves.
const PARALLEL_ROWS: usize = 4096;
/// The most quantiles that a [`SegmentMeta`] has.
const QUANTILES: usize = 256;

/// Rows in any order, with their places in the order of arrival.
pub(crate) struct UnsortedRows {
    pub indexed: IndexedColumns,
    pub columns: Vec<ArrayRef>,
    pub ordinals: Vec<u32>,
    /// `None` for the rows of one transaction.
    pub commits: Option<Vec<u64>>,
}

impl UnsortedRows {
    pub fn of(segment: &OpenSegment) -> Result<Self> {
        let meta = &segment.meta;
        let all = UInt32Array::from_iter_values(0..segment.rows() as u32);
        let plain = |column: usize| match segment.stored(column)? {
            Some(array) if array.as_any_dictionary_opt().is_none() => Ok(array.clone()),
            _ => segment.read_stored(column, &all),
        };
        Ok(Self {
            indexed: meta.indexed,
            columns: (0..meta.columns).map(plain).collect::<Result<_>>()?,
            ordinals: segment.ordinals()?.to_vec(),
            commits: meta.commits.map(|_| segment.commits()).transpose()?,
        })
    }

    /// Some of the rows, in their given order.
    fn piece(&self, rows: &[u32]) -> Result<Self> {
        // A single row's arrays go into its segment as they are, so a slice would keep the whole batch in memory.
        let is_contiguous = rows.len() > 1 && rows.is_sorted_by(|row, next| row + 1 == *next);
        let scattered = (!is_contiguous).then(|| UInt32Array::from(rows.to_vec()));
        let cut = |array: &ArrayRef| match &scattered {
            None => Ok(array.slice(rows[0] as usize, rows.len())),
            Some(rows) => take(array, rows, None),
        };
        Ok(Self {
            indexed: self.indexed,
            columns: self.columns.iter().map(cut).collect::<Result<_, _>>()?,
            ordinals: pick(&self.ordinals, rows),
            commits: self.commits.as_ref().map(|commits| pick(commits, rows)),
        })
    }

    /// Makes one segment of all the rows.
    pub fn to_segment(&self) -> Result<Segment> {
        let terms = || self.indexed.keywords.map(|column| RowTerms::of(self.columns[column].as_string()));
        let (terms, sorted) = if self.ordinals.len() < PARALLEL_ROWS {
            (terms(), self.sort())
        } else {
            rayon::join(terms, || self.sort())
        };
        let (sorted, order) = sorted?;
        Ok(Segment::assemble(sorted, terms.map(|terms| InvertedIndex::of(terms, order.values()))))
    }

    /// The rows in the order of their keys, and where each was before.
    fn sort(&self) -> Result<(SortedRows, UInt32Array)> {
        let indexed = self.indexed;
        let times = self.times();
        let locations = indexed.location.map(|column| self.columns[column].as_binary::<i64>());
        let mut points = Vec::with_capacity(times.len());
        let mut has_extras = false;
        let entry = |row: usize| {
            let value = locations.filter(|locations| locations.is_valid(row));
            let value = value.map(|locations| locations.value(row));
            let point = value.and_then(read_point);
            has_extras |= point.is_some() && value.is_some_and(|value| value.len() > POINT_BYTES);
            points.push(point.unwrap_or_default());
            let key: CellKey = match point {
                Some((x, y)) if on_globe(x, y) => point_key(x, y),
                _ => bucket_key(times[row], self.ordinals[row]),
            };
            key << POSITION_BITS | row as u64
        };
        let mut entries: Vec<u64> = (0..times.len()).map(entry).collect();
        entries.sort_unstable();
        let order = UInt32Array::from_iter_values(entries.iter().map(|entry| *entry as u32 % MAX_SEALED_ROWS as u32));
        entries.iter_mut().for_each(|entry| *entry >>= POSITION_BITS);
        let keys = Quadtree::keys_of_points(&entries);
        let (x, y): (Vec<_>, Vec<_>) = order.values()[..keys.len()].iter().map(|row| points[*row as usize]).unzip();
        let columns = self.columns.iter().enumerate().map(|(column, array)| match Some(column) == indexed.location {
            true if has_extras => take(array, &order, None),
            true => take(array, &order.slice(x.len(), order.len() - x.len()), None),
            false if array.len() == 1 => Ok(array.clone()),
            false => take(array, &order, None).map(encode_if_repetitive),
        });
        let sorted = SortedRows {
            indexed,
            columns: columns.collect::<Result<_, _>>()?,
            quadtree: Quadtree::new(keys, &x, &y),
            points: [x, y],
            ordinals: pick(&self.ordinals, order.values()),
            commits: self.commits.as_ref().map(|commits| pick(commits, order.values())),
        };
        Ok((sorted, order))
    }

    fn times(&self) -> &[Micros] {
        self.columns[self.indexed.time].as_primitive::<TimestampMicrosecondType>().values()
    }
}

fn pick<T: Copy>(values: &[T], rows: &[u32]) -> Vec<T> {
    rows.iter().map(|row| values[*row as usize]).collect()
}

/// Makes the segments for some rows, and runs `finish` on each.
pub(crate) fn seal(
    stream: &StreamDefinition,
    rows: &UnsortedRows,
    finish: impl Fn(&Arc<Segment>) -> Result<()> + Sync,
) -> Result<Vec<Arc<Segment>>> {
    let count = rows.ordinals.len();
    let max_rows = stream.max_size.map_or(MAX_SEALED_ROWS, |max_size| {
        let bytes: usize = rows.columns.iter().map(|array| array.get_buffer_memory_size()).sum();
        // The indexes about double a row.
        (max_size / 8 / (2 * bytes / count.max(1) + 1)).clamp(1, MAX_SEALED_ROWS)
    });
    let pieces = slot::split(rows.times(), stream.retention, max_rows);
    let build = |piece: &Vec<u32>| {
        let segment = Arc::new(if piece.len() == count { rows.to_segment() } else { rows.piece(piece)?.to_segment() }?);
        finish(&segment).map(|()| segment)
    };
    if count < PARALLEL_ROWS { pieces.iter().map(build).collect() } else { pieces.par_iter().map(build).collect() }
}

/// A segment's rows in the order of their keys.
pub(super) struct SortedRows {
    pub indexed: IndexedColumns,
    pub columns: Vec<ArrayRef>,
    pub points: [Vec<f64>; 2],
    pub quadtree: Quadtree,
    pub ordinals: Vec<u32>,
    pub commits: Option<Vec<u64>>,
}

impl Segment {
    pub(super) fn assemble(sorted: SortedRows, text: Option<InvertedIndex>) -> Self {
        let SortedRows { indexed, columns, points, quadtree, ordinals, commits } = sorted;
        let times = columns[indexed.time].as_primitive::<TimestampMicrosecondType>().values();
        let (earliest, latest) = times
            .iter()
            .fold((Micros::MAX, Micros::MIN), |(earliest, latest), time| (earliest.min(*time), latest.max(*time)));
        let mut parts: Vec<_> = columns.iter().cloned().map(Part::Array).collect();
        let mut add = |part: Part| {
            parts.push(part);
            parts.len() - 1
        };
        let count = (ordinals.len() / 8).clamp(1, QUANTILES);
        let [x, y] = &points;
        let quantiles =
            (0..count).map(|part| (2 * part + 1) * ordinals.len() / (2 * count)).map(|row| match x.get(row) {
                Some(x) => point_key(*x, y[row]),
                None => bucket_key(times[row], ordinals[row]),
            });
        let meta = SegmentMeta {
            quantiles: quantiles.collect(),
            indexed,
            rows: ordinals.len(),
            points: points[0].len(),
            span: earliest..=latest,
            first_arrival: (commits.as_ref().map(|commits| commits[0]), ordinals[0]),
            last_commit: commits.iter().flatten().max().copied(),
            columns: columns.len(),
            coordinates: points.map(ScalarBuffer::from).map(|values| {
                equal_column(&columns, &values)
                    .unwrap_or_else(|| add(Part::Array(Arc::new(Float64Array::new(values, None)))))
            }),
            ordinals: add(Part::Array(Arc::new(UInt32Array::from(ordinals)))),
            commits: commits.map(distances).map(|(earliest, array)| (earliest, add(Part::Array(array)))),
            quadtree: add(Part::Quadtree(Arc::new(quadtree))),
            text: text.map(|text| add(Part::Text(Arc::new(text)))),
            bytes: parts.iter().map(Part::bytes).collect(),
        };
        Self::new(meta, parts.into_iter().map(Some).collect())
    }
}

/// The least of some numbers, and each one's distance from it in the narrowest type.
fn distances(numbers: Vec<u64>) -> (u64, ArrayRef) {
    let least = numbers.iter().min().copied().unwrap_or(0);
    let distances = numbers.iter().map(|number| number - least);
    let array: ArrayRef = match distances.clone().max().unwrap_or(0) {
        ..=0xFFFF => Arc::new(UInt16Array::from_iter_values(distances.map(|distance| distance as u16))),
        0x1_0000..=0xFFFF_FFFF => Arc::new(UInt32Array::from_iter_values(distances.map(|distance| distance as u32))),
        _ => Arc::new(UInt64Array::from_iter_values(distances)),
    };
    (least, array)
}

/// A column that starts with exactly these values.
fn equal_column(columns: &[ArrayRef], values: &ScalarBuffer<f64>) -> Option<usize> {
    columns.iter().position(|array| {
        array
            .as_primitive_opt::<Float64Type>()
            .is_some_and(|floats| floats.values().inner().starts_with(values.inner()))
    })
}
