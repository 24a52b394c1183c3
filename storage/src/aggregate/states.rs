//! One measure's states for many groups, and the loops that fold rows into them.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::NullBuffer;
use arrow::compute::cast;
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type,
    Int64Type, TimestampMicrosecondType,
};
use multiversion::multiversion;
use serde::{Deserialize, Serialize};

use super::partial::{Covariance, ExactSpread, Extreme, FloatSpread, Mergeable, ShiftedSums, Sum};
use super::sketch::{self, Histogram, Registers, Sketch};
use super::{AllValues, Columns, DistinctValues, Ids, Measure, PartialState};
use crate::rank::{rank_of_float, ranks};
use crate::segment::prefetch;
use crate::text::{Dictionary, IdCounter, TermPieces, keep_frequent};
use crate::{Column, OpenSegment, Result, RowBatch};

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
    Values(Vec<AllValues>),
    DistinctValues(Vec<DistinctValues>),
    Covariance(Vec<Covariance>),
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
            (StateColumn::Values($ours), StateColumn::Values($theirs)) => $code,
            (StateColumn::DistinctValues($ours), StateColumn::DistinctValues($theirs)) => $code,
            (StateColumn::Covariance($ours), StateColumn::Covariance($theirs)) => $code,
            _ => unreachable!("the states are of different measures"),
        }
    };
}

/// Runs the same code on the vector of any `StateColumn`.
macro_rules! with_states {
    ($column:expr, |$states:ident| $code:expr) => {
        match $column {
            StateColumn::Count($states) => $code,
            StateColumn::ExactSum($states) => $code,
            StateColumn::FloatSum($states) => $code,
            StateColumn::Extreme($states) => $code,
            StateColumn::ExactSpread($states) => $code,
            StateColumn::FloatSpread($states) => $code,
            StateColumn::Terms($states) => $code,
            StateColumn::Registers($states) => $code,
            StateColumn::Histogram($states) => $code,
            StateColumn::Values($states) => $code,
            StateColumn::DistinctValues($states) => $code,
            StateColumn::Covariance($states) => $code,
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
    /// The states of a measure for no group.
    pub(crate) fn new(measure: Measure, columns: Columns) -> Self {
        match PartialState::empty(measure, columns) {
            PartialState::Count(_) => Self::Count(Vec::new()),
            PartialState::ExactSum(_) => Self::ExactSum(Vec::new()),
            PartialState::FloatSum(_) => Self::FloatSum(Vec::new()),
            PartialState::Extreme(_) => Self::Extreme(Vec::new()),
            PartialState::ExactSpread(_) => Self::ExactSpread(Vec::new()),
            PartialState::FloatSpread(_) => Self::FloatSpread(Vec::new()),
            PartialState::Terms(_) => Self::Terms(Vec::new()),
            PartialState::Registers(_) => Self::Registers(Vec::new()),
            PartialState::Histogram(_) => Self::Histogram(Vec::new()),
            PartialState::Values(_) => Self::Values(Vec::new()),
            PartialState::DistinctValues(_) => Self::DistinctValues(Vec::new()),
            PartialState::Covariance(_) => Self::Covariance(Vec::new()),
        }
    }

    pub fn of(measure: Measure, segment: &OpenSegment, columns: &[Column], rows: &GroupedRows) -> Result<Self> {
        if measure.counts_terms() {
            return Ok(Self::Terms(terms(measure, segment, rows)?));
        }
        let columns = Columns::stored(columns);
        let mut states = Self::new(measure, columns);
        states.resize(rows.sizes.len());
        states.fold_rows(measure, columns, &RowBatch::new(segment, rows.rows), &Ids::Each(rows.groups.to_vec()))?;
        Ok(states)
    }

    /// Adds empty states up to a number of groups.
    pub(crate) fn resize(&mut self, groups: usize) {
        with_states!(self, |states| states.resize_with(groups, Default::default));
    }

    /// Adds some rows to their groups' states. The measure must not count terms.
    pub(crate) fn fold_rows(
        &mut self,
        measure: Measure,
        columns: Columns,
        batch: &RowBatch,
        groups: &Ids,
    ) -> Result<()> {
        match (self, measure.column()) {
            (Self::Count(counts), column) => {
                let nulls = match column {
                    None => None,
                    Some(column) if columns.expression(column).is_some() => {
                        columns.read(column, batch)?.logical_nulls()
                    }
                    Some(column) => batch.segment.nulls_of(column, &columns.stored[column], batch.rows)?,
                };
                count(counts, groups, nulls.as_ref());
                Ok(())
            }
            (states, Some(column)) => states.fold_values(measure, &columns.read(column, batch)?, groups),
            (_, None) => unreachable!("terms are counted apart"),
        }
    }

    pub(crate) fn fold_values(&mut self, measure: Measure, array: &ArrayRef, groups: &Ids) -> Result<()> {
        let folder = ColumnFolder { nulls: array.nulls().filter(|nulls| nulls.null_count() > 0), groups, measure };
        match (self, array.data_type()) {
            (Self::Registers(states), _) => {
                folder.fold(states, &sketch::hashes(array)?, |state, hash| {
                    hash.into_iter().for_each(|hash| state.add(hash))
                });
            }
            (Self::Histogram(states), _) => {
                let values = cast(array, &DataType::Float64)?;
                folder.fold(states, values.as_primitive::<Float64Type>().values(), Histogram::add);
            }
            (Self::Values(states), _) => folder.fold(states, &ranks(array).unwrap_or_default(), AllValues::push),
            (Self::DistinctValues(states), _) => {
                folder.fold(states, &ranks(array).unwrap_or_default(), DistinctValues::push);
            }
            (Self::Covariance(states), _) => {
                let [first, second] = [0, 1].map(|field| array.as_struct().column(field).as_primitive::<Float64Type>());
                let nulls = NullBuffer::union(NullBuffer::union(first.nulls(), second.nulls()).as_ref(), folder.nulls);
                let pairs = Vec::from_iter(first.values().iter().zip(second.values()).map(|(a, b)| [*a, *b]));
                ColumnFolder { nulls: nulls.as_ref(), ..folder }.covariances(states, &pairs);
            }
            (Self::FloatSum(states), DataType::Float64)
                if let (Ids::Same { id, rows }, None) = (groups, folder.nulls) =>
            {
                let sum = sum_of_floats(array.as_primitive::<Float64Type>().values());
                states[*id as usize].merge(&Sum { sum, count: *rows as u64 });
            }
            (states, DataType::Int16) => folder.exact::<Int16Type>(states, array),
            (states, DataType::Int32) => folder.exact::<Int32Type>(states, array),
            (states, DataType::Int64) => folder.exact::<Int64Type>(states, array),
            (states, DataType::Decimal128(..)) => folder.exact::<Decimal128Type>(states, array),
            (states, DataType::Date32) => folder.exact::<Date32Type>(states, array),
            (states, DataType::Timestamp(..)) => folder.exact::<TimestampMicrosecondType>(states, array),
            (states, DataType::Float32) => folder.float::<Float32Type>(states, array),
            (states, DataType::Float64) => folder.float::<Float64Type>(states, array),
            (_, other) => unreachable!("no measure takes {other}"),
        }
        Ok(())
    }

    pub fn append(&mut self, other: Self) {
        with_both!(self, other, |ours, theirs| ours.extend(theirs));
    }

    /// Merges each of some other states into that of a group.
    pub(crate) fn take_in(&mut self, other: Self, groups: &[u32]) {
        with_both!(self, other, |ours, theirs| {
            theirs.into_iter().zip(groups).for_each(|(state, group)| ours[*group as usize].take_in(state));
        });
    }

    #[inline]
    pub fn fetch(&self, entries: Range<usize>) {
        with_states!(self, |states| prefetch(&states[entries]));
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
        with_states!(self, |states| states.shrink_to_fit());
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
        let own = with_states!(self, |states| size_of_val(states.as_slice()));
        match self {
            Self::Terms(_) => own + size_of::<(u32, u32)>() * self.entries(),
            Self::Registers(states) => states.iter().map(Sketch::bytes).sum(),
            Self::Histogram(states) => states.iter().map(Sketch::bytes).sum(),
            Self::Values(states) => own + states.iter().map(AllValues::bytes).sum::<usize>(),
            Self::DistinctValues(states) => own + states.iter().map(DistinctValues::bytes).sum::<usize>(),
            _ => own,
        }
    }

    /// Each group's state, in a form that can be merged with others. Terms need their segment's dictionary.
    pub(crate) fn into_partials(self, dictionary: Option<&Arc<Dictionary>>) -> Vec<PartialState> {
        match self {
            Self::Count(states) => states.into_iter().map(PartialState::Count).collect(),
            Self::ExactSum(states) => states.into_iter().map(PartialState::ExactSum).collect(),
            Self::FloatSum(states) => states.into_iter().map(PartialState::FloatSum).collect(),
            Self::Extreme(states) => states.into_iter().map(PartialState::Extreme).collect(),
            Self::ExactSpread(states) => states.into_iter().map(Box::new).map(PartialState::ExactSpread).collect(),
            Self::FloatSpread(states) => states.into_iter().map(PartialState::FloatSpread).collect(),
            Self::Registers(states) => states.into_iter().map(Box::new).map(PartialState::Registers).collect(),
            Self::Histogram(states) => states.into_iter().map(Box::new).map(PartialState::Histogram).collect(),
            Self::Values(states) => states.into_iter().map(Box::new).map(PartialState::Values).collect(),
            Self::DistinctValues(states) => states.into_iter().map(PartialState::DistinctValues).collect(),
            Self::Covariance(states) => states.into_iter().map(Box::new).map(PartialState::Covariance).collect(),
            Self::Terms(states) => {
                let pieces = |counts| dictionary.map(|dictionary| TermPieces::new(dictionary.clone(), counts));
                states
                    .into_iter()
                    .map(|counts| PartialState::Terms(Box::new(pieces(counts).unwrap_or_default())))
                    .collect()
            }
        }
    }
}

/// Adds many floats in several lanes at once, and a few one after another.
#[multiversion(targets = "simd")]
fn sum_of_floats(values: &[f64]) -> f64 {
    const LANES: usize = 32;
    let (whole, rest) = if values.len() < 8 * LANES { (&[][..], values) } else { values.as_chunks::<LANES>() };
    let mut lanes = [0.0; LANES];
    for values in whole {
        for (lane, value) in lanes.iter_mut().zip(values) {
            *lane += value;
        }
    }
    lanes.iter().chain(rest).fold(0.0, |sum, value| sum + value)
}

/// Calls `step` with each row's state and position, in an order that need not be the rows'. Neighbouring rows often have
/// one group, and each would wait for the state that the last has written. So the batch is cut into lanes that take
/// turns, and where the groups are few each lane has states of its own.
#[inline]
fn fold_in_lanes<S: Mergeable>(states: &mut [S], groups: &[u32], step: impl Fn(&mut S, usize)) {
    const LANES: usize = 4;
    const FEW_ROWS: usize = 1024;
    let length = if groups.len() < FEW_ROWS { 0 } else { groups.len() / LANES };
    let lanes: [&[u32]; LANES] = std::array::from_fn(|lane| &groups[lane * length..][..length]);
    if 16 * states.len() <= length {
        let mut own: Vec<[S; LANES]> = vec![Default::default(); states.len()];
        for row in 0..length {
            (0..LANES).for_each(|lane| step(&mut own[lanes[lane][row] as usize][lane], lane * length + row));
        }
        states.iter_mut().zip(&own).for_each(|(state, own)| own.iter().for_each(|lane| state.merge(lane)));
    } else {
        for row in 0..length {
            (0..LANES).for_each(|lane| step(&mut states[lanes[lane][row] as usize], lane * length + row));
        }
    }
    (LANES * length..groups.len()).for_each(|row| step(&mut states[groups[row] as usize], row));
}

/// Counts the rows that are not NULL.
fn count(counts: &mut [u64], groups: &Ids, nulls: Option<&NullBuffer>) {
    match (groups, nulls) {
        (Ids::Same { id, rows }, _) => counts[*id as usize] += (rows - nulls.map_or(0, NullBuffer::null_count)) as u64,
        (Ids::Each(groups), None) => fold_in_lanes(counts, groups, |count, _| *count += 1),
        (Ids::Each(groups), Some(nulls)) => nulls.valid_indices().for_each(|row| counts[groups[row] as usize] += 1),
    }
}

struct ColumnFolder<'a> {
    nulls: Option<&'a NullBuffer>,
    groups: &'a Ids,
    measure: Measure,
}

impl ColumnFolder<'_> {
    /// Calls `step` with each value that is not NULL, and its group's state.
    #[inline]
    fn fold<S, V: Copy>(&self, states: &mut [S], values: &[V], step: impl Fn(&mut S, V)) {
        match (self.groups, self.nulls) {
            (Ids::Same { id, .. }, None) => {
                let state = &mut states[*id as usize];
                values.iter().for_each(|value| step(state, *value));
            }
            (Ids::Same { id, .. }, Some(nulls)) => {
                let state = &mut states[*id as usize];
                nulls.valid_indices().for_each(|row| step(state, values[row]));
            }
            (Ids::Each(groups), None) => {
                groups.iter().zip(values).for_each(|(group, value)| step(&mut states[*group as usize], *value));
            }
            (Ids::Each(groups), Some(nulls)) => {
                nulls.valid_indices().for_each(|row| step(&mut states[groups[row] as usize], values[row]));
            }
        }
    }

    /// [`Self::fold`] for states of a fixed size.
    #[inline]
    fn fold_quickly<S: Mergeable, V: Copy>(&self, states: &mut [S], values: &[V], step: impl Fn(&mut S, V)) {
        match (self.groups, self.nulls) {
            (Ids::Each(groups), None) => fold_in_lanes(states, groups, |state, row| step(state, values[row])),
            _ => self.fold(states, values, step),
        }
    }

    fn covariances(&self, states: &mut [Covariance], pairs: &[[f64; 2]]) {
        let of_batch = (16 * states.len() <= pairs.len()).then(|| {
            let mut sums = vec![ShiftedSums::default(); states.len()];
            self.fold(&mut sums, pairs, ShiftedSums::add);
            sums.iter().map(ShiftedSums::covariance).collect::<Option<Vec<_>>>()
        });
        match of_batch.flatten() {
            Some(more) => states.iter_mut().zip(&more).for_each(|(state, more)| state.merge(more)),
            None => self.fold(states, pairs, |state, pair| state.merge(&Covariance::of(pair))),
        }
    }

    fn extremes<V: Copy>(&self, states: &mut [Extreme], values: &[V], rank: impl Fn(V) -> i128) {
        let complement = if matches!(self.measure, Measure::Min(_)) { !0 } else { 0 };
        self.fold_quickly(states, values, |best, value| best.merge(&Extreme(rank(value) ^ complement)));
    }

    fn exact<T: ArrowPrimitiveType<Native: Into<i128>>>(&self, states: &mut StateColumn, array: &ArrayRef) {
        let values: &[T::Native] = array.as_primitive::<T>().values();
        match states {
            StateColumn::ExactSum(states) => {
                self.fold_quickly(states, values, |state, value| state.merge(&Sum { sum: value.into(), count: 1 }));
            }
            StateColumn::ExactSpread(states) => {
                self.fold(states, values, |state, value| state.merge(&ExactSpread::of(value.into())));
            }
            StateColumn::Extreme(states) => self.extremes(states, values, Into::into),
            _ => unreachable!("the measure takes no exact numbers"),
        }
    }

    fn float<T: ArrowPrimitiveType<Native: Into<f64>>>(&self, states: &mut StateColumn, array: &ArrayRef) {
        let values: &[T::Native] = array.as_primitive::<T>().values();
        match states {
            StateColumn::FloatSum(states) => {
                self.fold_quickly(states, values, |state, value| state.merge(&Sum { sum: value.into(), count: 1 }));
            }
            StateColumn::FloatSpread(states) => {
                self.fold_quickly(states, values, |state, value| state.merge(&FloatSpread::of(value.into())));
            }
            StateColumn::Extreme(states) => self.extremes(states, values, |value| rank_of_float(value.into()).into()),
            _ => unreachable!("the measure takes no floats"),
        }
    }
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
