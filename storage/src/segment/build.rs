//! Seals rows into segments: cuts them by slot, sorts them by cell, and builds the indexes.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::TimestampMicrosecondType;
use rayon::prelude::*;

use super::assemble::SortedRows;
use super::part::array_bytes;
use super::quadtree::Quadtree;
use super::repetitive::encode_if_repetitive;
use super::{OpenSegment, Segment};
use crate::Error;
use crate::space::{CellKey, KEY_BITS, POINT_BYTES, bucket_key, on_globe, point_key, read_point};
use crate::text::RowTerms;
use crate::{IndexedColumns, Micros, Result, StreamDefinition, slot};

/// A row's key and position are sorted as one `u64`, which bounds the rows sealed together.
const POSITION_BITS: u32 = u64::BITS - KEY_BITS;
const MAX_SEALED_ROWS: usize = 1 << POSITION_BITS;
/// Below this, handing work to another thread costs more than it saves.
const PARALLEL_ROWS: usize = 4096;

/// Rows in any order, with their places in the order of arrival.
pub(crate) struct UnsortedRows {
    pub indexed: IndexedColumns,
    pub columns: Vec<ArrayRef>,
    pub ordinals: Vec<u32>,
    /// `None` for the rows of one transaction.
    pub commits: Option<Vec<u64>>,
}

impl UnsortedRows {
    /// The rows that have not been deleted.
    pub fn of(segment: &OpenSegment) -> Result<Self> {
        let meta = segment.meta();
        let rows = segment.live_rows();
        Ok(Self {
            indexed: meta.indexed,
            columns: (0..meta.columns.len()).map(|column| segment.read_stored(column, &rows)).collect::<Result<_>>()?,
            ordinals: segment.ordinals_of(&rows)?,
            commits: meta.commits.as_ref().map(|_| segment.commits_of(&rows)).transpose()?,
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
        let cut = |column: usize| {
            let (terms, templates) = RowTerms::of(self.columns[column].as_string())?;
            Ok::<_, Error>((column, terms, encode_if_repetitive(Arc::new(templates))))
        };
        let terms = || self.indexed.keywords.map(cut);
        let (terms, sorted) = if self.ordinals.len() < PARALLEL_ROWS {
            (terms(), self.sort())
        } else {
            rayon::join(terms, || self.sort())
        };
        let (mut sorted, order) = sorted?;
        if let Some((column, mut terms, mut templates)) = terms.transpose()? {
            if order.len() > 1 {
                templates = take(&templates, &order, None)?;
                terms.lists = terms.lists.reordered(order.values());
            }
            sorted.text = Some((terms, array_bytes(&std::mem::replace(&mut sorted.columns[column], templates))));
        }
        sorted.assemble()
    }

    /// The rows in the order of their keys, but for the keywords column, and where each was before.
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
            false if array.len() == 1 || Some(column) == indexed.keywords => Ok(array.clone()),
            false => take(&encode_if_repetitive(array.clone()), &order, None),
        });
        let sorted = SortedRows {
            indexed,
            columns: columns.collect::<Result<_, _>>()?,
            quadtree: Quadtree::new(keys, &x, &y),
            points: [x, y],
            ordinals: pick(&self.ordinals, order.values()),
            commits: self.commits.as_ref().map(|commits| pick(commits, order.values())),
            text: None,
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
        // An encoded row with its indexes is no larger than this.
        (max_size / 8 / (2 * bytes / count.max(1) + 1)).clamp(1, MAX_SEALED_ROWS)
    });
    let pieces = slot::split(rows.times(), stream.retention, max_rows);
    let build = |piece: &Vec<u32>| {
        let segment = Arc::new(if piece.len() == count { rows.to_segment() } else { rows.piece(piece)?.to_segment() }?);
        finish(&segment).map(|()| segment)
    };
    if count < PARALLEL_ROWS { pieces.iter().map(build).collect() } else { pieces.par_iter().map(build).collect() }
}
