//! Tests rows against conditions, on the columns as they are encoded.

use std::ops::RangeInclusive;

use arrow::array::{Array, AsArray};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow::datatypes::DataType;
use foldhash::HashSet;
use multiversion::multiversion;

use super::{BATCH_ROWS, Condition, Filter, OpenSegment, RowBatch, ValueTest};
use crate::rank::ranks;
use crate::space::Region;
use crate::{Error, Result};

const WORD_BITS: usize = u64::BITS as usize;
/// So many ranges or values are not worth a table.
const FEW_WANTED: usize = 8;

/// A bit for each value.
#[multiversion(targets = "simd")]
fn bits_of<T: Copy>(values: &[T], passes: impl Fn(T) -> bool) -> BooleanBuffer {
    let (whole, rest) = values.as_chunks::<WORD_BITS>();
    let mut words = vec![0_u64; whole.len() + 1];
    for (word, values) in words.iter_mut().zip(whole) {
        for (bit, value) in values.iter().enumerate() {
            *word |= u64::from(passes(*value)) << bit;
        }
    }
    for (bit, value) in rest.iter().enumerate() {
        words[whole.len()] |= u64::from(passes(*value)) << bit;
    }
    BooleanBuffer::new(Buffer::from_vec(words), 0, values.len())
}

fn in_ranges(ranks: &[i64], ranges: &[RangeInclusive<i64>]) -> BooleanBuffer {
    let in_one = |range: &RangeInclusive<i64>| {
        let (start, end) = range.clone().into_inner();
        bits_of(ranks, |rank| (rank >= start) & (rank <= end))
    };
    if ranges.len() <= FEW_WANTED {
        let any = ranges.iter().map(in_one).reduce(|any, next| &any | &next);
        return any.unwrap_or_else(|| BooleanBuffer::new_unset(ranks.len()));
    }
    if let Some((least, is_wanted)) = table_of(ranges, 16 * ranks.len()) {
        return bits_of(ranks, |rank| {
            is_wanted[(rank.wrapping_sub(least) as u64).min(is_wanted.len() as u64 - 1) as usize]
        });
    }
    bits_of(ranks, |rank| {
        ranges.get(ranges.partition_point(|range| *range.end() < rank)).is_some_and(|range| *range.start() <= rank)
    })
}

/// The least rank in some ranges, and a flag for that and each one after it, up to one that is past them all. `None` if
/// that takes more than so many flags.
fn table_of(ranges: &[RangeInclusive<i64>], most: usize) -> Option<(i64, Vec<bool>)> {
    let least = *ranges.first()?.start();
    let span = Some(ranges.last()?.end().abs_diff(least)).filter(|span| *span < most as u64)?;
    let mut is_wanted = vec![false; span as usize + 2];
    for range in ranges {
        is_wanted[range.start().abs_diff(least) as usize..=range.end().abs_diff(least) as usize].fill(true);
    }
    Some((least, is_wanted))
}

/// The bytes of each text or UUID.
pub(super) fn bytes_of<'a>(values: &'a dyn Array) -> Option<Box<dyn Fn(usize) -> &'a [u8] + 'a>> {
    match values.data_type() {
        DataType::Utf8 => {
            let texts = values.as_string::<i32>();
            Some(Box::new(|row| texts.value(row).as_bytes()))
        }
        DataType::FixedSizeBinary(_) => {
            let bytes = values.as_fixed_size_binary();
            Some(Box::new(|row| bytes.value(row)))
        }
        _ => None,
    }
}

impl ValueTest {
    fn apply(&self, values: &dyn Array) -> Result<BooleanBuffer> {
        let unfit = Error::Unsupported("a test on a column of this type");
        let passed = match self {
            Self::IsNull(true) => return Ok(!&Self::IsNull(false).apply(values)?),
            Self::IsNull(false) => BooleanBuffer::new_set(values.len()),
            Self::Ranks(ranges)
                if let Some(truths) = values.as_boolean_opt()
                    && *ranges == [1..=1] =>
            {
                truths.values().clone()
            }
            Self::Ranks(ranges) => in_ranges(&ranks(values).ok_or(unfit)?, ranges),
            Self::Among { values: wanted, holds } if (FEW_WANTED..values.len()).contains(&wanted.len()) => {
                let bytes = bytes_of(values).ok_or(unfit)?;
                let wanted = HashSet::from_iter(wanted.iter().map(Vec::as_slice));
                BooleanBuffer::collect_bool(values.len(), |row| wanted.contains(bytes(row)) == *holds)
            }
            Self::Among { values: wanted, holds } => {
                let bytes = bytes_of(values).ok_or(unfit)?;
                let is_wanted = |bytes: &[u8]| wanted.binary_search_by(|other| other.as_slice().cmp(bytes)).is_ok();
                BooleanBuffer::collect_bool(values.len(), |row| is_wanted(bytes(row)) == *holds)
            }
        };
        Ok(match values.logical_nulls() {
            Some(nulls) => &passed & nulls.inner(),
            None => passed,
        })
    }
}

/// Keeps the rows for which `test`, given a batch at a time, sets a bit.
fn keep_passing(rows: &mut Vec<u32>, test: impl Fn(&[u32]) -> Result<BooleanBuffer>) -> Result<()> {
    let mut kept = 0;
    for start in (0..rows.len()).step_by(BATCH_ROWS) {
        let end = rows.len().min(start + BATCH_ROWS);
        let passed = test(&rows[start..end])?;
        for (first, mut word) in (start..).step_by(WORD_BITS).zip(passed.bit_chunks().iter_padded()) {
            if word == u64::MAX {
                rows.copy_within(first..first + WORD_BITS, kept);
                kept += WORD_BITS;
                continue;
            }
            while word != 0 {
                rows[kept] = rows[first + word.trailing_zeros() as usize];
                kept += 1;
                word &= word - 1;
            }
        }
    }
    rows.truncate(kept);
    Ok(())
}

impl RowBatch<'_> {
    /// Which of the rows meet a condition.
    pub fn test(&self, condition: &Condition) -> Result<BooleanBuffer> {
        let Self { segment, rows, .. } = *self;
        match condition {
            Condition::All(parts) => {
                parts.iter().try_fold(BooleanBuffer::new_set(rows.len()), |all, part| Ok(&all & &self.test(part)?))
            }
            Condition::Any(parts) => {
                parts.iter().try_fold(BooleanBuffer::new_unset(rows.len()), |any, part| Ok(&any | &self.test(part)?))
            }
            Condition::Region { region, holds } => self.test_region(region, *holds),
            Condition::Text { test, holds } => Ok(match segment.rows_passing(test)? {
                Some(passing) => bits_of(rows, |row| passing.bits().value(row as usize) == *holds),
                None => BooleanBuffer::new_set(rows.len()),
            }),
            Condition::Value { position, column, test: ValueTest::IsNull(is_null) } => {
                let nulls = segment.nulls_of(*position, column, rows)?;
                let valid = nulls.map_or_else(|| BooleanBuffer::new_set(rows.len()), NullBuffer::into_inner);
                Ok(if *is_null { !&valid } else { valid })
            }
            Condition::Value { position, column, test } => match segment.distinct_texts(*position)? {
                // Repetitive text is tested once for each distinct value.
                Some(texts) if texts.len() < rows.len() => {
                    let mut passes = Vec::from_iter(&test.apply(texts)?);
                    passes.push(false);
                    let (codes, _) = segment.codes_of(*position, rows)?.unwrap_or_default();
                    Ok(bits_of(&codes, |code| passes[code as usize]))
                }
                _ => test.apply(&self.column(*position, column)?),
            },
        }
    }

    fn test_region(&self, region: &Region, holds: bool) -> Result<BooleanBuffer> {
        let Self { segment, rows, .. } = *self;
        let is_point = |row: &u32| (*row as usize) < segment.point_count();
        let points = Vec::from_iter(rows.iter().copied().filter(is_point));
        let mut covered = Vec::from_iter(0..points.len() as u32);
        region.keep_covered(&mut covered, &segment.points_of(&points)?);
        let mut of_points = vec![!holds; points.len()];
        covered.into_iter().for_each(|point| of_points[point as usize] = holds);
        if points.len() == rows.len() {
            return Ok(bits_of(&of_points, |passes| passes));
        }
        let mut of_points = of_points.into_iter();
        let passes = |row: &u32| match is_point(row) {
            true => Ok(of_points.next() == Some(true)),
            false => {
                let location = segment.unindexed_location(*row)?;
                Ok(location.map(|value| region.covers_value(value)).transpose()? == Some(holds))
            }
        };
        rows.iter().map(passes).collect()
    }
}

impl OpenSegment {
    /// Whether a filter's time bounds leave out any of its span.
    pub(crate) fn is_cut_by(&self, filter: &Filter) -> bool {
        filter.times.start() > self.span().start() || filter.times.end() < self.span().end()
    }

    pub(crate) fn keep_in_times(&self, rows: &mut Vec<u32>, filter: &Filter) -> Result<()> {
        if !self.is_cut_by(filter) {
            return Ok(());
        }
        keep_passing(rows, |rows| Ok(in_ranges(&self.times_of(rows)?, std::slice::from_ref(&filter.times))))
    }

    pub(crate) fn keep_meeting<'a>(
        &self,
        rows: &mut Vec<u32>,
        conditions: impl IntoIterator<Item = &'a Condition>,
    ) -> Result<()> {
        let mut conditions = conditions.into_iter();
        conditions.try_for_each(|condition| keep_passing(rows, |rows| RowBatch::new(self, rows).test(condition)))
    }

    /// Keeps the rows for which a filter's expressions are true.
    pub(super) fn keep_true(&self, rows: &mut Vec<u32>, filter: &Filter) -> Result<()> {
        filter.expressions.iter().try_for_each(|expression| {
            keep_passing(rows, |rows| {
                ValueTest::Ranks(vec![1..=1]).apply(&expression.evaluate(&RowBatch::new(self, rows))?)
            })
        })
    }
}
