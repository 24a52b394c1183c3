//! One measure's states for many groups of one segment, and the loops that fold rows into them.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type,
    Int64Type, TimestampMicrosecondType,
};
use serde::{Deserialize, Serialize};

use super::partial::{ExactSpread, Extreme, FloatSpread, Mergeable, Sum};
use super::sketch::{self, Histogram, Registers, Sketch};
use super::{Measure, PartialState};
use crate::Column;
use crate::segment::prefetch;
use crate::text::{IdCounter, TermPieces, keep_frequent};
use crate::{OpenSegment, Result};
use arrow::buffer::NullBuffer;

/// Term ids with their numbers of rows. After a merge an id may be listed twice.
type IdCounts = Vec<(u32, u32)>;

impl Mergeable for IdCounts {
    fn merge(&mut self, other: &Self) {
        self.extend_from_slice(other);
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum StateColumn {
    Count(Vec<u64>),
    ExactSum(Vec<Sum<i128>>),
    FloatSum(Vec<Sum<f64>>),
    Extreme(Vec<Extreme>),
    ExactSpread(Vec<ExactSpread>),
    FloatSpread(Vec<FloatSpread>),
    Terms(Vec<IdCounts>),
    Registers(Vec<Registers>),
    Histogram(Vec<Histogram>),
}

/// Runs the same code on the vectors of two `StateColumn` of one measure.
macro_rules! with_both {
    ($first:expr, $second:expr, |$ours:ident, $theirs:ident| $code:expr) => {
        match ($first, $second) {
            (StateColumn::Count($ours), StateColumn::Count($theirs)) => $code,
            (StateColumn::ExactSum($ours), StateColumn::ExactSum($theirs)) => $code,
            (StateColumn::FloatSum($ours), StateColumn::FloatSum($theirs)) => $code,
            (StateColumn::Extreme($ours), StateColumn::Extreme($theirs)) => $code,
            (StateColumn::ExactSpread($ours), StateColumn::ExactSpread($theirs)) => $code,
            (StateColumn::FloatSpread($ours), StateColumn::FloatSpread($theirs)) => $code,
            (StateColumn::Terms($ours), StateColumn::Terms($theirs)) => $code,
            (StateColumn::Registers($ours), StateColumn::Registers($theirs)) => $code,
            (StateColumn::Histogram($ours), StateColumn::Histogram($theirs)) => $code,
            _ => unreachable!("the states are of different measures"),
        }
    };
}

/// Rows, each with its group.
pub struct GroupedRows<'a> {
    pub rows: &'a [u32],
    pub groups: &'a [u32],
    /// The number of rows in each group.
    pub sizes: &'a [u64],
}

impl StateColumn {
    pub fn of(measure: Measure, segment: &OpenSegment, columns: &[Column], rows: &GroupedRows) -> Result<Self> {
        let Some(column) = measure.column() else {
            return Ok(match measure.counts_terms() {
                true => Self::Terms(terms(measure, segment, rows)?),
                false => Self::Count(rows.sizes.to_vec()),
            });
        };
        if matches!(measure, Measure::Count(_)) {
            let nulls = segment.nulls_of(column, columns, rows.rows)?;
            return Ok(Self::Count(counts(rows, nulls.as_ref())));
        }
        let array = &segment.read(column, columns, rows.rows)?;
        let folder = ColumnFolder { array, rows, measure };
        Ok(match array.data_type() {
            _ if matches!(measure, Measure::Distinct(_)) => {
                Self::Registers(folder.sketches(sketch::hashes(array)?, Registers::add))
            }
            _ if matches!(measure, Measure::Histogram(_)) => {
                let values = cast(array, &DataType::Float64)?;
                Self::Histogram(folder.sketches(values.as_primitive::<Float64Type>(), Histogram::add))
            }
            DataType::Int16 => folder.exact::<Int16Type>(),
            DataType::Int32 => folder.exact::<Int32Type>(),
            DataType::Int64 => folder.exact::<Int64Type>(),
            DataType::Decimal128(..) => folder.exact::<Decimal128Type>(),
            DataType::Date32 => folder.exact::<Date32Type>(),
            DataType::Timestamp(..) => folder.exact::<TimestampMicrosecondType>(),
            DataType::Float32 => folder.float::<Float32Type>(),
            DataType::Float64 => folder.float::<Float64Type>(),
            other => unreachable!("no measure takes {other}"),
        })
    }

    pub fn append(&mut self, other: Self) {
        with_both!(self, other, |ours, theirs| ours.extend(theirs));
    }

    #[inline]
    pub fn fetch(&self, entries: Range<usize>) {
        with_both!(self, self, |states, _same| prefetch(&states[entries]));
    }

    /// Merges some of a view's entries into the groups that `group_of` gives for them.
    pub fn absorb(&mut self, view: &Self, cells: &[Range<u32>], group_of: impl Fn(usize) -> Option<usize>) {
        with_both!(self, view, |ours, theirs| {
            for entry in cells.iter().flat_map(|entries| entries.start as usize..entries.end as usize) {
                if let Some(group) = group_of(entry) {
                    ours[group].merge(&theirs[entry]);
                }
            }
        });
    }

    /// Adds one group's state to a total of the same measure, which must not be one that counts terms.
    #[inline]
    pub fn add_to(&self, group: usize, total: &mut PartialState) {
        match (total, self) {
            (PartialState::Count(total), Self::Count(states)) => total.merge(&states[group]),
            (PartialState::ExactSum(total), Self::ExactSum(states)) => total.merge(&states[group]),
            (PartialState::FloatSum(total), Self::FloatSum(states)) => total.merge(&states[group]),
            (PartialState::Extreme(total), Self::Extreme(states)) => total.merge(&states[group]),
            (PartialState::ExactSpread(total), Self::ExactSpread(states)) => total.merge(&states[group]),
            (PartialState::FloatSpread(total), Self::FloatSpread(states)) => total.merge(&states[group]),
            (PartialState::Registers(total), Self::Registers(states)) => total.merge(&states[group]),
            (PartialState::Histogram(total), Self::Histogram(states)) => total.merge(&states[group]),
            _ => unreachable!("the states are of different measures"),
        }
    }

    /// Merges the duplicate terms, registers or buckets that [`Self::absorb`] leaves.
    pub fn recount(&mut self, measure: Measure, segment: &OpenSegment) {
        match self {
            Self::Terms(states) => {
                let mut counter = IdCounter::new(segment.term_count());
                for counts in states {
                    counter.add(counts.iter().copied());
                    *counts = counted(measure, &mut counter);
                }
            }
            Self::Registers(states) => states.iter_mut().for_each(Sketch::compact),
            Self::Histogram(states) => states.iter_mut().for_each(Sketch::compact),
            _ => {}
        }
    }

    pub fn shrink(&mut self) {
        match self {
            Self::Count(states) => states.shrink_to_fit(),
            Self::ExactSum(states) => states.shrink_to_fit(),
            Self::FloatSum(states) => states.shrink_to_fit(),
            Self::Extreme(states) => states.shrink_to_fit(),
            Self::ExactSpread(states) => states.shrink_to_fit(),
            Self::FloatSpread(states) => states.shrink_to_fit(),
            Self::Terms(states) => states.shrink_to_fit(),
            Self::Registers(states) => states.shrink_to_fit(),
            Self::Histogram(states) => states.shrink_to_fit(),
        }
    }

    /// How many terms, registers or buckets the states hold.
    pub fn entries(&self) -> usize {
        match self {
            Self::Terms(states) => states.iter().map(Vec::len).sum(),
            Self::Registers(states) => states.iter().map(Sketch::entries).sum(),
            Self::Histogram(states) => states.iter().map(Sketch::entries).sum(),
            _ => 0,
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Count(states) => size_of_val(states.as_slice()),
            Self::ExactSum(states) => size_of_val(states.as_slice()),
            Self::FloatSum(states) => size_of_val(states.as_slice()),
            Self::Extreme(states) => size_of_val(states.as_slice()),
            Self::ExactSpread(states) => size_of_val(states.as_slice()),
            Self::FloatSpread(states) => size_of_val(states.as_slice()),
            Self::Terms(states) => size_of_val(states.as_slice()) + size_of::<(u32, u32)>() * self.entries(),
            Self::Registers(states) => states.iter().map(Sketch::bytes).sum(),
            Self::Histogram(states) => states.iter().map(Sketch::bytes).sum(),
        }
    }

    /// Calls `visit` with each group and its state, in a form that can be merged with other segments' states.
    pub(crate) fn drain(self, segment: &OpenSegment, visit: impl FnMut((usize, PartialState))) -> Result<()> {
        match self {
            Self::Count(states) => states.into_iter().map(PartialState::Count).enumerate().for_each(visit),
            Self::ExactSum(states) => states.into_iter().map(PartialState::ExactSum).enumerate().for_each(visit),
            Self::FloatSum(states) => states.into_iter().map(PartialState::FloatSum).enumerate().for_each(visit),
            Self::Extreme(states) => states.into_iter().map(PartialState::Extreme).enumerate().for_each(visit),
            Self::ExactSpread(states) => {
                states.into_iter().map(Box::new).map(PartialState::ExactSpread).enumerate().for_each(visit)
            }
            Self::FloatSpread(states) => states.into_iter().map(PartialState::FloatSpread).enumerate().for_each(visit),
            Self::Registers(states) => {
                states.into_iter().map(Box::new).map(PartialState::Registers).enumerate().for_each(visit)
            }
            Self::Histogram(states) => {
                states.into_iter().map(Box::new).map(PartialState::Histogram).enumerate().for_each(visit)
            }
            Self::Terms(states) => {
                let Some(dictionary) = segment.dictionary()? else { return Ok(()) };
                let partial = |counts| PartialState::Terms(Box::new(TermPieces::new(dictionary.clone(), counts)));
                states.into_iter().map(partial).enumerate().for_each(visit);
            }
        }
        Ok(())
    }
}

/// Has a value for each of the rows.
struct ColumnFolder<'a> {
    array: &'a ArrayRef,
    rows: &'a GroupedRows<'a>,
    measure: Measure,
}

impl ColumnFolder<'_> {
    /// A state for each group, after `step` has seen each of its rows that is not NULL.
    #[inline]
    fn fold<S: Clone + Default>(&self, step: impl Fn(&mut S, usize)) -> Vec<S> {
        let mut states = vec![S::default(); self.rows.sizes.len()];
        let rows = self.rows.groups.iter().map(|group| *group as usize).enumerate();
        match self.array.nulls().filter(|nulls| nulls.null_count() > 0) {
            None => rows.for_each(|(row, group)| step(&mut states[group], row)),
            Some(nulls) => {
                rows.filter(|(row, _)| nulls.is_valid(*row)).for_each(|(row, group)| step(&mut states[group], row))
            }
        }
        states
    }

    /// A sketch for each group, given a value for each of the rows.
    fn sketches<T: Mergeable, V>(
        &self,
        values: impl IntoIterator<Item = Option<V>>,
        add: fn(&mut Sketch<T>, V),
    ) -> Vec<Sketch<T>> {
        let mut states = vec![Sketch::default(); self.rows.sizes.len()];
        for (group, value) in self.rows.groups.iter().zip(values) {
            if let Some(value) = value {
                add(&mut states[*group as usize], value);
            }
        }
        states
    }

    fn sums<T: Copy + Default + std::ops::AddAssign>(&self, value: impl Fn(usize) -> T) -> Vec<Sum<T>> {
        let sums = self.fold(|sum, row| *sum += value(row));
        sums.into_iter().zip(counts(self.rows, self.array.nulls())).map(|(sum, count)| Sum { sum, count }).collect()
    }

    fn extremes(&self, rank: impl Fn(usize) -> i128) -> StateColumn {
        let complement = if matches!(self.measure, Measure::Min(_)) { !0 } else { 0 };
        StateColumn::Extreme(self.fold(|best: &mut Extreme, row| best.merge(&Extreme(rank(row) ^ complement))))
    }

    fn exact<T: ArrowPrimitiveType<Native: Into<i128>>>(&self) -> StateColumn {
        let values: &[T::Native] = self.array.as_primitive::<T>().values();
        let value = |row: usize| values[row].into();
        match self.measure {
            Measure::Sum(_) => StateColumn::ExactSum(self.sums(value)),
            Measure::Spread(_) => StateColumn::ExactSpread(
                self.fold(|state: &mut ExactSpread, row| state.merge(&ExactSpread::of(value(row)))),
            ),
            _ => self.extremes(value),
        }
    }

    fn float<T: ArrowPrimitiveType<Native: Into<f64>>>(&self) -> StateColumn {
        let values: &[T::Native] = self.array.as_primitive::<T>().values();
        let value = |row: usize| values[row].into();
        match self.measure {
            Measure::Sum(_) => StateColumn::FloatSum(self.sums(value)),
            Measure::Spread(_) => StateColumn::FloatSpread(
                self.fold(|state: &mut FloatSpread, row| state.merge(&FloatSpread::of(value(row)))),
            ),
            _ => self.extremes(|row| Extreme::rank_of_float(value(row))),
        }
    }
}

/// How many of each group's rows are not NULL.
fn counts(rows: &GroupedRows, nulls: Option<&NullBuffer>) -> Vec<u64> {
    let Some(nulls) = nulls.filter(|nulls| nulls.null_count() > 0) else { return rows.sizes.to_vec() };
    let mut counts = vec![0; rows.sizes.len()];
    nulls.valid_indices().for_each(|row| counts[rows.groups[row] as usize] += 1);
    counts
}

/// Gathers each group's ids, and then counts them a group at a time.
fn terms(measure: Measure, segment: &OpenSegment, rows: &GroupedRows) -> Result<Vec<IdCounts>> {
    let mut ids: Vec<Vec<u32>> = rows.sizes.iter().map(|size| Vec::with_capacity(8 * *size as usize)).collect();
    let lists = segment.terms_of(rows.rows)?;
    lists.iter().zip(rows.groups).for_each(|(list, group)| ids[*group as usize].extend_from_slice(list));
    let mut counter = IdCounter::new(segment.term_count());
    let count = |ids: Vec<u32>| {
        counter.add(ids.into_iter().map(|id| (id, 1)));
        counted(measure, &mut counter)
    };
    Ok(ids.into_iter().map(count).collect())
}

fn counted(measure: Measure, counter: &mut IdCounter) -> IdCounts {
    let mut counts = counter.take();
    if measure == Measure::FrequentTerms {
        keep_frequent(&mut counts);
    }
    counts
}
