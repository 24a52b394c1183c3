//! DISTINCT, EXCEPT and INTERSECT for a query with `max_error`. The operator keeps the set of each input's rows. When
//! memory is short it replaces each set by a filter, which may have false positives.

use fastbloom::BloomFilter;
use foldhash::HashMap;
use stardb_functions::accuracy::{Method, tail_exponent};
use stardb_functions::memory::ENTRY_BYTES;
use stardb_storage::{self as storage, Tolerance, Type};
use stardb_types::Result;
use xxhash_rust::xxh3::xxh3_64;

use super::{ChangeProperties, KeyPartition, Operator, Round};
use crate::approximate::ErrorBound;
use crate::delta::{Bag, Changes, Delta, RowCodec};
use crate::spec::SetKind;

enum KeySet {
    Exact(Bag),
    Bloom(BloomFilter),
    /// A filter that supports deletion: the number of rows with each 32-bit hash.
    Counting(HashMap<u32, i32>),
}

struct Side {
    keys: KeySet,
    only_grows: bool,
    /// About how many distinct rows the input has.
    size: i64,
}

impl Side {
    fn new(only_grows: bool) -> Self {
        Self { keys: KeySet::Exact(Bag::default()), only_grows, size: 0 }
    }

    fn has(&self, row: &[u8]) -> bool {
        match &self.keys {
            KeySet::Exact(rows) => rows.count(row) > 0,
            KeySet::Bloom(filter) => filter.contains_hash(xxh3_64(row)),
            KeySet::Counting(counts) => counts.get(&(xxh3_64(row) as u32)).is_some_and(|count| *count > 0),
        }
    }

    /// Returns 1 if the row has entered the set, -1 if it has left, and otherwise 0.
    fn add(&mut self, row: &[u8], count: i64) -> i64 {
        let before = match &mut self.keys {
            KeySet::Exact(rows) => rows.add(row, count),
            KeySet::Bloom(filter) => i64::from(filter.insert_hash(xxh3_64(row))),
            KeySet::Counting(counts) => {
                let hash = xxh3_64(row) as u32;
                let before = counts.remove(&hash).unwrap_or(0);
                let after = before.wrapping_add(count as i32);
                if after != 0 {
                    counts.insert(hash, after);
                }
                before.into()
            }
        };
        let change = i64::from(before + count > 0) - i64::from(before > 0);
        self.size += change;
        change
    }

    /// The false positive rate.
    fn error(&self) -> f64 {
        match &self.keys {
            KeySet::Exact(_) => 0.0,
            KeySet::Bloom(filter) => filter.expected_false_pos(self.size as usize),
            KeySet::Counting(counts) => counts.len() as f64 / 2_f64.powi(32),
        }
    }

    fn bytes(&self) -> usize {
        match &self.keys {
            KeySet::Exact(rows) => rows.bytes(),
            KeySet::Bloom(filter) => filter.num_bits() / 8,
            KeySet::Counting(counts) => 10 * counts.capacity(),
        }
    }
}

pub(super) struct BloomSet {
    kind: SetKind,
    codec: RowCodec,
    sides: Vec<Side>,
    tolerance: Option<Tolerance>,
    /// The hash partition of the rows that this operator handles. It ignores the others.
    share: KeyPartition,
    /// The number of rows in the result.
    rows: i64,
    /// The bytes that a row takes in an exact set.
    row_bytes: usize,
}

impl BloomSet {
    pub fn new(
        kind: SetKind,
        types: &[Type],
        inputs: &[ChangeProperties],
        tolerance: Option<Tolerance>,
    ) -> Result<Self> {
        let codec = RowCodec::new(types)?;
        let sides = inputs.iter().map(|input| Side::new(input.only_grows)).collect();
        Ok(Self { kind, codec, sides, tolerance, share: KeyPartition::WHOLE, rows: 0, row_bytes: ENTRY_BYTES })
    }

    fn is_exact(&self) -> bool {
        self.sides.iter().all(|side| matches!(side.keys, KeySet::Exact(_)))
    }

    /// The change in a row's count in the result (1, 0 or -1) when `input` gains that row.
    fn effect(&self, input: usize, row: &[u8]) -> i64 {
        match (self.kind, input) {
            (SetKind::Distinct, _) => 1,
            (SetKind::Intersect, _) => self.sides[1 - input].has(row).into(),
            (SetKind::Except, 0) => (!self.sides[1].has(row)).into(),
            (SetKind::Except, _) => -i64::from(self.sides[0].has(row)),
        }
    }

    fn apply(&mut self, inputs: &[(usize, &Delta)], round: &Round) -> Result<Changes> {
        let encoded =
            inputs.iter().map(|(_, rows)| self.codec.encode_keys(&rows.columns)).collect::<Result<Vec<_>>>()?;
        let rows =
            inputs.iter().enumerate().flat_map(|(position, (_, rows))| (0..rows.len()).map(move |row| (position, row)));
        let mut order = rows.collect::<Vec<_>>();
        let mut changes = Changes::default();
        order.sort_by_key(|(position, row)| inputs[*position].1.steps[*row]);
        for (position, row) in order {
            let (input, delta) = inputs[position];
            let bytes = encoded[position].get(row);
            let change = if self.share.has(bytes) { self.sides[input].add(bytes, delta.counts[row]) } else { 0 };
            if change != 0
                && let effect @ (-1 | 1) = self.effect(input, bytes)
            {
                changes.push(bytes, delta.steps[row], change * effect);
                self.rows += change * effect;
            }
        }
        let is_full = |side: &Side| self.tolerance.is_some_and(|tolerance| side.error() > tolerance.max_error);
        if self.sides.iter().any(is_full) {
            Err(storage::Error::StateLimit(round.max_bytes).into())
        } else {
            Ok(changes)
        }
    }
}

impl Operator for BloomSet {
    fn step(&mut self, inputs: &[&Delta], round: &mut Round) -> Result<Delta> {
        self.apply(&inputs.iter().copied().enumerate().collect::<Vec<_>>(), round)?.finish(&self.codec)
    }

    fn load(&mut self, input: usize, rows: &Delta, round: &mut Round) -> Result<()> {
        self.apply(&[(input, rows)], round).map(drop)
    }

    fn current_rows(&self) -> Result<Delta> {
        let KeySet::Exact(rows) = &self.sides[0].keys else {
            return Err(stardb_types::Error::internal("a filter has no rows"));
        };
        let given = rows.iter().filter(|(row, count)| *count > 0 && self.effect(0, row) > 0);
        Changes::of(given.map(|(row, _)| (row, 1))).finish(&self.codec)
    }

    fn stored_inputs(&self) -> Vec<usize> {
        (0..self.sides.len()).collect()
    }

    fn save(&self) -> Option<Vec<u8>> {
        None
    }

    fn bytes(&self) -> usize {
        self.sides.iter().map(Side::bytes).sum()
    }

    /// Replaces the exact sets by filters. The Bloom filters together get half of the memory that the sets took.
    fn shrink(&mut self) -> Result<()> {
        let Some(tolerance) = self.tolerance.filter(|_| self.is_exact()) else { return Ok(()) };
        let bytes = self.bytes();
        let rows = self.sides.iter().map(|side| side.size.max(0) as usize).sum::<usize>();
        let bits = 4 * bytes / self.sides.len();
        let hashes = (1.0 / tolerance.max_error).log2().ceil() as u32;
        self.row_bytes = bytes / rows.max(1);
        for side in &mut self.sides {
            let filter = match side.only_grows {
                true => KeySet::Bloom(BloomFilter::with_num_bits(bits.max(64)).seed(&0).hashes(hashes)),
                false => KeySet::Counting(HashMap::default()),
            };
            if let KeySet::Exact(rows) = std::mem::replace(&mut side.keys, filter) {
                side.size = 0;
                for (row, count) in rows.iter() {
                    side.add(row, count);
                }
            }
        }
        Ok(())
    }

    fn partitioned_copies(&self, max_bytes: usize) -> Vec<Box<dyn Operator>> {
        let bytes = self.sides.iter().map(|side| side.size.max(0) as usize * self.row_bytes).sum();
        let twin = |share: KeyPartition| -> Box<dyn Operator> {
            let sides = self.sides.iter().map(|side| Side::new(side.only_grows)).collect();
            Box::new(Self { codec: self.codec.clone(), sides, tolerance: None, share, rows: 0, ..*self })
        };
        KeyPartition::all(bytes, max_bytes).filter(|_| !self.is_exact()).map(twin).collect()
    }

    /// Bounds the number of missing or surplus rows, as a fraction of the result's rows.
    fn error_bound(&self) -> Result<Option<ErrorBound>> {
        let Some(tolerance) = self.tolerance.filter(|_| !self.is_exact()) else { return Ok(None) };
        let rows: f64 = self.sides.iter().map(|side| side.size as f64).sum();
        let expected = rows * self.sides.iter().map(Side::error).sum::<f64>();
        let exponent = tail_exponent(tolerance.confidence, 1);
        let wrong = (expected + (2.0 * expected * exponent).sqrt() + exponent).floor();
        Ok(Some(ErrorBound::of(Method::Bloom, wrong / (self.rows as f64 - wrong).max(1.0))))
    }
}
