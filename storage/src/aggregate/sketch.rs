//! Mergeable summaries of bounded size: HyperLogLog's registers for distinct counts, and histograms for percentiles.
//!
//! Neither depends on the order of its values, so rows, views, panes and workers give one answer.

use arrow::array::{Array, ArrayRef};
use arrow::row::{RowConverter, SortField};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::partial::Mergeable;
use crate::{Result, canonical_values};

/// A distinct count has two to this power registers, and so a standard error of 0.8%.
pub const REGISTER_BITS: u32 = 14;
/// A histogram's buckets are the values with one sign, exponent and this many more bits, so they are 0.4% wide.
pub const BUCKET_BITS: u32 = 8;
const MANTISSA_BITS: u32 = f64::MANTISSA_DIGITS - 1;

/// A hash of each value that is not NULL, the same on every node.
pub fn hashes(values: &ArrayRef) -> Result<Vec<Option<u64>>> {
    let converter = RowConverter::new(vec![SortField::new(values.data_type().clone())])?;
    let rows = converter.convert_columns(&[canonical_values(values)])?;
    let nulls = values.logical_nulls();
    let is_valid = |row: usize| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
    Ok(rows.iter().enumerate().map(|(row, bytes)| is_valid(row).then(|| xxh3_64(bytes.data()))).collect())
}

/// A hash's register, out of `2^bits`, and its rank there.
pub fn register_of(hash: u64, bits: u32) -> (u32, u8) {
    ((hash >> (u64::BITS - bits)) as u32, (hash << bits | 1 << (bits - 1)).leading_zeros() as u8 + 1)
}

/// The number of distinct values, given how many registers have each rank (Ertl, 2017).
pub fn distinct_count(ranks: &[u32]) -> u64 {
    let registers = f64::from(ranks.iter().sum::<u32>());
    let empty = f64::from(ranks[0]) / registers;
    let terms =
        std::iter::successors(Some((empty * empty, 1.0)), |(power, weight)| Some((power * power, 2.0 * weight)));
    let of_empty = empty + terms.take(64).map(|(power, weight)| power * weight).sum::<f64>();
    let of_others = ranks[1..].iter().rev().fold(0.0, |sum, count| (sum + f64::from(*count)) / 2.0);
    (registers / (2.0 * std::f64::consts::LN_2 * (of_empty + of_others / registers))).round() as u64
}

/// The edge of a value's bucket that is nearer to zero.
pub fn bucket_of(value: f64, bits: u32) -> f64 {
    match value.is_nan() {
        true => f64::NAN.abs(),
        false => f64::from_bits(value.to_bits() & u64::MAX << MANTISSA_BITS.saturating_sub(bits)) + 0.0,
    }
}

/// The first of the ascending values at which the cumulative count reaches `fraction` of the total.
pub fn percentile<T>(counted: impl Iterator<Item = (T, u64)> + Clone, fraction: f64) -> Option<T> {
    let needed = (fraction * counted.clone().map(|(_, count)| count).sum::<u64>() as f64).ceil() as u64;
    let mut seen = 0;
    counted.into_iter().find_map(|(value, count)| {
        seen += count;
        (seen >= needed).then_some(value)
    })
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Rank(u8);

impl Mergeable for Rank {
    fn merge(&mut self, other: &Self) {
        self.0 = self.0.max(other.0);
    }
}

/// A sparse list of states by register or bucket number. Duplicates are merged whenever the list has doubled.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Sketch<T> {
    entries: Vec<(u32, T)>,
    /// How many of the first entries are ascending and distinct.
    tidied: usize,
}

pub type Registers = Sketch<Rank>;
pub type Histogram = Sketch<u64>;

impl<T: Mergeable> Sketch<T> {
    pub fn entries(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(self.entries.as_slice())
    }

    pub(super) fn compact(&mut self) {
        self.entries.sort_by_key(|(number, _)| *number);
        self.entries.dedup_by(|later, first| {
            if later.0 == first.0 {
                first.1.merge(&later.1);
            }
            later.0 == first.0
        });
        self.tidied = self.entries.len();
    }

    fn extend(&mut self, entries: &[(u32, T)]) {
        self.entries.extend_from_slice(entries);
        if self.entries.len() > 2 * self.tidied + 64 {
            self.compact();
        }
    }

    fn into_tidy(mut self) -> Vec<(u32, T)> {
        self.compact();
        self.entries
    }
}

impl<T: Mergeable> Mergeable for Sketch<T> {
    fn merge(&mut self, other: &Self) {
        self.extend(&other.entries);
    }
}

impl Registers {
    pub fn add(&mut self, hash: u64) {
        let (register, rank) = register_of(hash, REGISTER_BITS);
        self.extend(&[(register, Rank(rank))]);
    }

    pub fn count(&self) -> u64 {
        let mut ranks = [0; 64];
        let used = self.clone().into_tidy();
        ranks[0] = (1 << REGISTER_BITS) - used.len() as u32;
        used.iter().for_each(|(_, Rank(rank))| ranks[usize::from(*rank)] += 1);
        distinct_count(&ranks)
    }
}

impl Histogram {
    pub fn add(&mut self, value: f64) {
        self.extend(&[((bucket_of(value, BUCKET_BITS).to_bits() >> u32::BITS) as u32, 1)]);
    }

    pub fn percentile(&self, fraction: f64) -> Option<f64> {
        let value = |(bucket, count): (u32, u64)| (f64::from_bits(u64::from(bucket) << u32::BITS), count);
        let mut counted: Vec<_> = self.clone().into_tidy().into_iter().map(value).collect();
        counted.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        percentile(counted.into_iter(), fraction)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::Int64Array;
    use rand::prelude::*;

    use super::*;

    #[test]
    fn merged_registers_count_within_three_standard_errors() {
        for distinct in [0, 1, 50, 3_000, 40_000, 200_000] {
            let values: ArrayRef = Arc::new(Int64Array::from_iter_values((0..distinct * 3 / 2).map(|n| n % distinct)));
            let mut all = Registers::default();
            for share in hashes(&values).unwrap().chunks(7_001) {
                let mut registers = Registers::default();
                share.iter().for_each(|hash| registers.add(hash.unwrap()));
                all.merge(&registers);
            }
            assert!(
                all.count().abs_diff(distinct as u64) as f64 <= 0.025 * distinct as f64,
                "{distinct}: {}",
                all.count()
            );
            assert!(all.bytes() < 270_000);
        }
    }

    #[test]
    fn a_percentile_is_within_a_bucket_of_the_sorted_values() {
        let mut random = StdRng::seed_from_u64(5);
        for rows in [1, 2, 10, 5_000] {
            let mut values: Vec<f64> = (0..rows).map(|_| random.random_range(-3.0..9.0_f64).powi(7)).collect();
            let mut histogram = Histogram::default();
            values.iter().for_each(|value| histogram.add(*value));
            values.sort_by(f64::total_cmp);
            for fraction in [0.0, 0.1, 0.5, 0.99, 1.0] {
                let exact = values[((fraction * rows as f64).ceil() as usize).max(1) - 1];
                assert!((histogram.percentile(fraction).unwrap() - exact).abs() <= 0.004 * exact.abs());
            }
        }
    }
}
