//! What passes between operators: rows, each with its step and a signed count.
//!
//! A step is an event time within a commit, or an instant while the clock moves. Within one step a
//! count may be negative for a while, so an operator looks at its state only between steps.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, UInt32Array, new_empty_array};
use arrow::compute::{FilterBuilder, SortOptions, concat, take};
use arrow::row::{RowConverter, SortField};
use foldhash::fast::RandomState;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use stardb_functions::memory::ENTRY_BYTES;
use stardb_storage::{Type, canonical_values};
use stardb_types::{Error, Result};

/// A batch of rows with signed counts, in step order. An empty delta may have no columns either.
#[derive(Debug, Clone, Default)]
pub(crate) struct Delta {
    pub columns: Vec<ArrayRef>,
    pub steps: Vec<i64>,
    pub counts: Vec<i64>,
}

impl Delta {
    /// Some rows with one step and one count.
    pub fn of(columns: Vec<ArrayRef>, rows: usize, step: i64, count: i64) -> Self {
        Self { columns, steps: vec![step; rows], counts: vec![count; rows] }
    }

    pub fn len(&self) -> usize {
        self.steps.len()
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    pub fn with_columns(&self, columns: Vec<ArrayRef>) -> Self {
        Self { columns, steps: self.steps.clone(), counts: self.counts.clone() }
    }

    pub fn pick(&self, positions: &[usize]) -> Vec<ArrayRef> {
        positions.iter().map(|position| self.columns[*position].clone()).collect()
    }

    pub fn negated(mut self) -> Self {
        self.counts.iter_mut().for_each(|count| *count = -*count);
        self
    }

    /// The rows where a mask is true.
    pub fn filter(&self, mask: &BooleanArray) -> Result<Self> {
        if mask.true_count() == self.len() {
            return Ok(self.clone());
        }
        let kept = |numbers: &[i64]| {
            numbers.iter().zip(mask).filter(|(_, keep)| *keep == Some(true)).map(|(number, _)| *number).collect()
        };
        let predicate = FilterBuilder::new(mask).optimize().build();
        let columns = self.columns.iter().map(|array| predicate.filter(array)).collect::<Result<_, _>>()?;
        Ok(Self { columns, steps: kept(&self.steps), counts: kept(&self.counts) })
    }

    /// Merges several deltas in step order.
    pub fn merge(mut parts: Vec<Self>) -> Result<Self> {
        parts.retain(|part| !part.is_empty());
        let all = match parts.len() {
            ..=1 => parts.pop().unwrap_or_default(),
            _ => {
                let column = |position: usize| {
                    concat(&parts.iter().map(|part: &Self| &*part.columns[position]).collect::<Vec<_>>())
                };
                Self {
                    columns: (0..parts[0].columns.len()).map(column).collect::<Result<_, _>>()?,
                    steps: parts.iter().flat_map(|part| &part.steps).copied().collect(),
                    counts: parts.iter().flat_map(|part| &part.counts).copied().collect(),
                }
            }
        };
        if all.steps.is_sorted() {
            return Ok(all);
        }
        let mut order: Vec<_> = (0..all.len() as u32).collect();
        order.sort_by_key(|row| all.steps[*row as usize]);
        all.reordered(order)
    }

    pub fn reordered(&self, order: Vec<u32>) -> Result<Self> {
        let order = UInt32Array::from(order);
        let taken = |numbers: &[i64]| order.values().iter().map(|row| numbers[*row as usize]).collect();
        let columns = self.columns.iter().map(|array| take(array, &order, None)).collect::<Result<_, _>>()?;
        Ok(Self { columns, steps: taken(&self.steps), counts: taken(&self.counts) })
    }

    /// Splits the delta into batches of at most `rows` rows.
    pub fn pieces(&self, rows: usize) -> impl Iterator<Item = Result<Self>> {
        let piece = move |start: usize| match rows >= self.len() {
            true => Ok(self.clone()),
            false => self.reordered((start as u32..self.len().min(start + rows) as u32).collect()),
        };
        (0..self.len()).step_by(rows).map(piece)
    }

    /// Each step with its rows.
    pub fn by_step(&self) -> impl Iterator<Item = (i64, std::ops::Range<usize>)> {
        self.steps.chunk_by(i64::eq).scan(0, |start, run| {
            *start += run.len();
            Some((run[0], *start - run.len()..*start))
        })
    }

    pub fn bytes(&self) -> usize {
        16 * self.len() + self.columns.iter().map(|array| array.get_buffer_memory_size()).sum::<usize>()
    }
}

/// Byte strings, one after another.
#[derive(Debug, Default)]
pub(super) struct Packed {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Packed {
    #[inline]
    pub fn push(&mut self, row: &[u8]) {
        self.bytes.extend_from_slice(row);
        self.ends.push(self.bytes.len());
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    #[inline]
    pub fn get(&self, row: usize) -> &[u8] {
        &self.bytes[row.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[row]]
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.len()).map(|row| self.get(row))
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.ends.clear();
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len() + 8 * self.ends.len()
    }
}

/// Rows as bytes that compare as the rows do.
pub(super) struct Encoded(Option<arrow::row::Rows>);

impl Encoded {
    #[inline]
    pub fn get(&self, row: usize) -> &[u8] {
        self.0.as_ref().map_or(&[], |rows| rows.row(row).data())
    }
}

/// Turns columns into [`Encoded`] rows and back. There may be no columns.
#[derive(Clone)]
pub(super) struct RowCodec {
    converter: Arc<RowConverter>,
    types: Arc<[Type]>,
}

impl RowCodec {
    pub fn new(types: &[Type]) -> Result<Self> {
        Self::ordered(types, &[])
    }

    /// The first columns sort by some options.
    pub fn ordered(types: &[Type], order: &[SortOptions]) -> Result<Self> {
        let field = |(position, data_type): (usize, &Type)| {
            SortField::new_with_options(data_type.arrow(), order.get(position).copied().unwrap_or_default())
        };
        Ok(Self {
            converter: Arc::new(RowConverter::new(types.iter().enumerate().map(field).collect())?),
            types: types.into(),
        })
    }

    pub fn encode(&self, columns: &[ArrayRef]) -> Result<Encoded> {
        Ok(Encoded((!columns.is_empty()).then(|| self.converter.convert_columns(columns)).transpose()?))
    }

    /// Encodes rows so that those which SQL takes for equal have the same bytes.
    pub fn encode_keys(&self, columns: &[ArrayRef]) -> Result<Encoded> {
        self.encode(&columns.iter().map(canonical_values).collect::<Vec<_>>())
    }

    pub fn decode<'a>(&self, rows: impl Iterator<Item = &'a [u8]>) -> Result<Vec<ArrayRef>> {
        let parser = self.converter.parser();
        let mut rows = rows.peekable();
        if self.types.is_empty() || rows.peek().is_none() {
            return Ok(self.types.iter().map(|data_type| new_empty_array(&data_type.arrow())).collect());
        }
        Ok(self.converter.convert_rows(rows.map(|row| parser.parse(row)))?)
    }
}

/// Builds a [`Delta`] from encoded rows.
#[derive(Default)]
pub(super) struct Changes {
    pub rows: Packed,
    pub steps: Vec<i64>,
    pub counts: Vec<i64>,
}

impl Changes {
    #[inline]
    pub fn push(&mut self, row: &[u8], step: i64, count: i64) {
        self.rows.push(row);
        self.steps.push(step);
        self.counts.push(count);
    }

    /// Rows with their counts, all in step zero.
    pub fn of<'a>(rows: impl Iterator<Item = (&'a [u8], i64)>) -> Self {
        let mut changes = Self::default();
        rows.for_each(|(row, count)| changes.push(row, 0, count));
        changes
    }

    /// Drops the rows that cancel out. All rows must have step zero.
    pub fn consolidated(&self) -> Self {
        let mut sums: IndexMap<&[u8], i64, RandomState> = IndexMap::default();
        self.rows.iter().zip(&self.counts).for_each(|(row, count)| *sums.entry(row).or_default() += count);
        Self::of(sums.into_iter().filter(|(_, count)| *count != 0))
    }

    pub fn finish(self, codec: &RowCodec) -> Result<Delta> {
        Ok(Delta { columns: codec.decode(self.rows.iter())?, steps: self.steps, counts: self.counts })
    }
}

/// Encoded rows, each with a count that is not zero.
#[derive(Debug, Default, Clone)]
pub(super) struct Bag {
    counts: IndexMap<Box<[u8]>, i64, RandomState>,
    bytes: usize,
    total: i64,
}

impl Bag {
    /// Returns the row's count before.
    pub fn add(&mut self, row: &[u8], count: i64) -> i64 {
        self.total += count;
        let Some((position, _, held)) = self.counts.get_full_mut(row) else {
            self.counts.insert(row.into(), count);
            self.bytes += row.len() + ENTRY_BYTES;
            return 0;
        };
        let before = std::mem::replace(held, *held + count);
        if *held == 0 {
            self.counts.swap_remove_index(position);
            self.bytes -= row.len() + ENTRY_BYTES;
        }
        before
    }

    pub fn count(&self, row: &[u8]) -> i64 {
        self.counts.get(row).copied().unwrap_or(0)
    }

    pub fn add_delta(&mut self, delta: &Delta, codec: &RowCodec) -> Result<()> {
        if !delta.is_empty() {
            let rows = codec.encode(&delta.columns)?;
            delta.counts.iter().enumerate().for_each(|(row, count)| _ = self.add(rows.get(row), *count));
        }
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], i64)> {
        self.counts.iter().map(|(row, count)| (&**row, *count))
    }

    pub fn sort(&mut self) {
        self.counts.sort_unstable_keys();
    }

    /// Each row as often as its count says.
    pub fn copies(&self, codec: &RowCodec) -> Result<Delta> {
        let rows = self.iter().flat_map(|(row, count)| std::iter::repeat_n(row, count.max(0) as usize));
        Ok(Delta::of(codec.decode(rows)?, self.iter().map(|(_, count)| count.max(0) as usize).sum(), 0, 1))
    }

    pub fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    /// The sum of the counts.
    pub fn total(&self) -> i64 {
        self.total
    }

    pub fn clear(&mut self) {
        // Clearing a map takes time in proportion to its capacity, so a large map is replaced.
        if self.counts.capacity() > 64 {
            self.counts = IndexMap::default()
        } else {
            self.counts.clear()
        }
        self.bytes = 0;
        self.total = 0;
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// The error of a row for which an expression fails. The error is inserted and retracted with the row, so a continuous
/// query fails for exactly as long as the snapshot query would.
#[derive(Debug, Clone)]
pub(crate) struct RowError {
    pub step: i64,
    pub error: Error,
    pub count: i64,
}

/// How many rows fail with each SQLSTATE, and the latest error of each.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub(crate) struct RowErrors(Vec<(Error, i64)>);

impl RowErrors {
    pub fn add(&mut self, error: &Error, count: i64) {
        match self.0.iter_mut().find(|(known, _)| known.code == error.code) {
            Some(entry) if count > 0 => *entry = (error.clone(), entry.1 + count),
            Some(entry) => entry.1 += count,
            None => self.0.push((error.clone(), count)),
        }
        self.0.retain(|(_, count)| *count != 0);
    }

    pub fn add_all(&mut self, other: &Self) {
        other.0.iter().for_each(|(error, count)| self.add(error, *count));
    }

    pub fn first(&self) -> Option<&Error> {
        self.0.first().map(|(error, _)| error)
    }
}
