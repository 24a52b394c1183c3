//! A key index: a segment's rows in the order of one column.
//!
//! A column gets one if that is declared, or once it has been searched a few times for values that few rows have. It is
//! kept in memory only, and is dropped when memory is short or, unless it is declared, when it has long been idle.

use std::hash::BuildHasher;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::Array;
use foldhash::fast::FixedState;
use parking_lot::Mutex;

use super::matching::bytes_of;
use super::{BATCH_ROWS, Condition, Filter, OpenSegment, Segment, ValueTest};
use crate::Result;
use crate::rank::{extent, ranks};

/// The key of every so many rows is kept. A lookup thus gives a few rows too many, which the caller tests.
const FENCE_ROWS: usize = 16;
/// A column gets its index at the search after this many.
const SCANS_BEFORE_INDEX: i32 = 2;
/// After a search that many rows have passed, this many more go by before the next look.
const SCANS_AFTER_REFUSAL: i32 = 64;
const IDLE_TIME: Duration = Duration::from_secs(3600);

#[derive(Debug)]
pub(super) struct ColumnIndex {
    rows: Vec<u32>,
    fences: Vec<i64>,
}

fn key_of_bytes(bytes: &[u8]) -> i64 {
    FixedState::default().hash_one(bytes) as i64
}

/// A value's rank, or the hash of its bytes.
fn append_keys(values: &dyn Array, keys: &mut Vec<i64>) {
    match (ranks(values), bytes_of(values)) {
        (Some(ranks), _) => keys.extend_from_slice(&ranks),
        (_, Some(bytes)) => keys.extend((0..values.len()).map(|row| key_of_bytes(bytes(row)))),
        _ => keys.resize(keys.len() + values.len(), 0),
    }
}

impl ColumnIndex {
    fn new(keys: &[i64]) -> Self {
        let (least, greatest) = extent(keys);
        let rows: Vec<u32> = if greatest.abs_diff(least) <= u32::MAX.into() {
            let mut pairs = Vec::from_iter(keys.iter().zip(0_u64..).map(|(key, row)| key.abs_diff(least) << 32 | row));
            pairs.sort_unstable();
            pairs.iter().map(|pair| *pair as u32).collect()
        } else {
            let mut pairs = Vec::from_iter(keys.iter().copied().zip(0_u32..));
            pairs.sort_unstable_by_key(|(key, _)| *key);
            pairs.iter().map(|(_, row)| *row).collect()
        };
        Self { fences: rows.iter().step_by(FENCE_ROWS).map(|row| keys[*row as usize]).collect(), rows }
    }

    fn bytes_for(rows: usize) -> usize {
        rows * size_of::<u32>() + rows / FENCE_ROWS * size_of::<i64>()
    }

    fn places(&self, keys: &RangeInclusive<i64>) -> Range<usize> {
        let first = self.fences.partition_point(|fence| fence < keys.start());
        let later = &self.fences[first..];
        // Most lookups end near their start.
        let near = later.iter().take(4).take_while(|fence| *fence <= keys.end()).count();
        let count = if near < 4 { near } else { later.partition_point(|fence| fence <= keys.end()) };
        first.saturating_sub(1) * FENCE_ROWS..self.rows.len().min((first + count) * FENCE_ROWS)
    }

    /// Lists that have every row which passes a test, unless the test is not about keys.
    pub fn lists(&self, test: &ValueTest) -> Option<Vec<&[u32]>> {
        let list = |keys: &RangeInclusive<i64>| &self.rows[self.places(keys)];
        match test {
            ValueTest::Ranks(ranges) => Some(ranges.iter().map(list).collect()),
            ValueTest::Among { values, holds: true } => {
                Some(values.iter().map(|value| key_of_bytes(value)).map(|key| list(&(key..=key))).collect())
            }
            ValueTest::Among { holds: false, .. } | ValueTest::IsNull(_) => None,
        }
    }
}

#[derive(Debug, Default)]
struct IndexSlot {
    index: Option<(Arc<ColumnIndex>, Instant)>,
    searches: i32,
}

/// The indexes of a segment, by their columns' positions.
#[derive(Debug, Default)]
pub(super) struct ColumnIndexes(Mutex<Vec<IndexSlot>>);

impl ColumnIndexes {
    fn with_slot<T>(&self, position: usize, work: impl FnOnce(&mut IndexSlot) -> T) -> T {
        let mut slots = self.0.lock();
        if slots.len() <= position {
            slots.resize_with(position + 1, IndexSlot::default);
        }
        work(&mut slots[position])
    }

    pub fn get(&self, position: usize) -> Option<Arc<ColumnIndex>> {
        let mut slots = self.0.lock();
        let (index, used) = slots.get_mut(position)?.index.as_mut()?;
        *used = Instant::now();
        Some(index.clone())
    }

    pub fn bytes(&self) -> usize {
        let slots = self.0.lock();
        slots
            .iter()
            .filter_map(|slot| slot.index.as_ref())
            .map(|(index, _)| ColumnIndex::bytes_for(index.rows.len()))
            .sum()
    }

    pub fn age(&self, must_go: bool) {
        for slot in self.0.lock().iter_mut() {
            slot.index.take_if(|(_, used)| must_go || used.elapsed() > IDLE_TIME);
        }
    }
}

impl Segment {
    /// Whether a column that a filter has a condition on has its index.
    pub fn has_index_for(&self, filter: &Filter) -> bool {
        let mut lacks_index = |test: &Condition| !matches!(test, Condition::Value { position, .. } if self.data.indexes.get(*position).is_some());
        !filter.conditions.iter().all(|condition| condition.all_tests(&mut lacks_index))
    }

    fn can_index(&self, position: usize) -> bool {
        !self.is_small() && self.has_values(position) && self.is_in_memory()
    }

    /// Gives a column its index or, if it has one, counts that as used.
    pub(crate) fn keep_index(self: &Arc<Self>, position: usize) -> Result<()> {
        let is_missing = self.can_index(position) && self.data.indexes.get(position).is_none();
        if is_missing { self.open().build_index(position) } else { Ok(()) }
    }
}

impl OpenSegment {
    /// Notes a search that an index on a column would serve, and builds the index if that is due and `is_selective`.
    pub(super) fn want_index(&self, position: usize, is_selective: impl FnOnce() -> Result<bool>) -> Result<()> {
        if !self.can_index(position) {
            return Ok(());
        }
        let is_due = self.data.indexes.with_slot(position, |slot| {
            slot.searches += i32::from(slot.index.is_none());
            let is_due = slot.searches > SCANS_BEFORE_INDEX;
            // Other searches go on without the index while this one builds it.
            if is_due {
                slot.searches = -SCANS_AFTER_REFUSAL;
            }
            is_due
        });
        if is_due && is_selective()? { self.build_index(position) } else { Ok(()) }
    }

    /// Gives a column its index, if there is room for it.
    fn build_index(&self, position: usize) -> Result<()> {
        // Sorting takes several times the index's own size.
        if !self.data.has_room(8 * ColumnIndex::bytes_for(self.rows())) {
            return Ok(());
        }
        let mut keys = Vec::with_capacity(self.rows());
        for rows in Vec::from_iter(0..self.rows() as u32).chunks(BATCH_ROWS) {
            append_keys(&self.read_stored(position, rows)?, &mut keys);
        }
        let index = Some((Arc::new(ColumnIndex::new(&keys)), Instant::now()));
        self.data.indexes.with_slot(position, |slot| *slot = IndexSlot { index, searches: 0 });
        Ok(())
    }
}
