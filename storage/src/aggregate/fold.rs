//! The loops that fold a segment's column into the states of its groups.

use std::cmp::Ordering;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type,
    Int64Type, TimestampMicrosecondType,
};

use super::keys::Grouping;
use super::partial::{compare_floats, keep_extreme};
use super::{Measure, Partial};
use crate::Segment;
use crate::text::InvertedIndex;

/// Where the states of a segment's groups go.
pub(super) struct Target<'a> {
    pub states: &'a mut [Vec<Partial>],
    /// The place in `states` of each of the segment's groups.
    pub positions: &'a [usize],
    pub measure: usize,
}

impl Target<'_> {
    fn state(&mut self, group: usize) -> &mut Partial {
        &mut self.states[self.positions[group]][self.measure]
    }

    fn merge(&mut self, states: impl IntoIterator<Item = Partial>) {
        states.into_iter().enumerate().for_each(|(group, state)| self.state(group).merge(&state));
    }
}

pub(super) fn fold(measure: &Measure, segment: &Segment, rows: &[u32], grouping: &Grouping, target: &mut Target) {
    let (column, wanted) = match *measure {
        Measure::Rows => return target.merge(grouping.sizes.iter().map(|size| Partial::Count(*size))),
        Measure::Terms => return segment.text().into_iter().for_each(|text| fold_terms(text, rows, grouping, target)),
        Measure::Count(column) | Measure::Sum(column) => (column, None),
        Measure::Min(column) => (column, Some(Ordering::Less)),
        Measure::Max(column) => (column, Some(Ordering::Greater)),
    };
    let Some(array) = segment.stored(column) else {
        return;
    };
    let input = Input { array, rows, grouping, wanted };
    match array.data_type() {
        _ if matches!(measure, Measure::Count(_)) => target.merge(input.counts().into_iter().map(Partial::Count)),
        DataType::Int16 => input.exact::<Int16Type>(target),
        DataType::Int32 => input.exact::<Int32Type>(target),
        DataType::Int64 => input.exact::<Int64Type>(target),
        DataType::Decimal128(..) => input.exact::<Decimal128Type>(target),
        DataType::Date32 => input.exact::<Date32Type>(target),
        DataType::Timestamp(..) => input.exact::<TimestampMicrosecondType>(target),
        DataType::Float32 => input.float::<Float32Type>(target),
        DataType::Float64 => input.float::<Float64Type>(target),
        other => unreachable!("no measure takes {other}"),
    }
}

struct Input<'a> {
    array: &'a ArrayRef,
    rows: &'a [u32],
    grouping: &'a Grouping,
    /// Which extreme is asked for; `None` asks for the sum.
    wanted: Option<Ordering>,
}

impl Input<'_> {
    /// A state for each group, after `step` has seen each of its rows that is not NULL.
    #[inline]
    fn states<S: Clone>(&self, empty: S, step: impl Fn(&mut S, usize)) -> Vec<S> {
        let mut states = vec![empty; self.grouping.sizes.len()];
        let rows = self.rows.iter().zip(&self.grouping.groups).map(|(row, group)| (*row as usize, *group as usize));
        match self.array.nulls().filter(|nulls| nulls.null_count() > 0) {
            None => rows.for_each(|(row, group)| step(&mut states[group], row)),
            Some(nulls) => {
                rows.filter(|(row, _)| nulls.is_valid(*row)).for_each(|(row, group)| step(&mut states[group], row))
            }
        }
        states
    }

    fn counts(&self) -> Vec<u64> {
        match self.array.null_count() {
            0 => self.grouping.sizes.clone(),
            _ => self.states(0, |count, _| *count += 1),
        }
    }

    fn exact<T: ArrowPrimitiveType<Native: Into<i128>>>(&self, target: &mut Target) {
        let values: &[T::Native] = self.array.as_primitive::<T>().values();
        if let Some(wanted) = self.wanted {
            let best = self.states(None, |best, row| keep_extreme(best, values[row].into(), wanted, i128::cmp));
            target.merge(best.into_iter().map(|value| Partial::ExactExtreme { value, wanted }));
        } else {
            let sums = self.states(0, |sum, row| *sum += values[row].into());
            target.merge(sums.into_iter().zip(self.counts()).map(|(sum, count)| Partial::ExactSum { sum, count }));
        }
    }

    fn float<T: ArrowPrimitiveType<Native: Into<f64>>>(&self, target: &mut Target) {
        let values: &[T::Native] = self.array.as_primitive::<T>().values();
        if let Some(wanted) = self.wanted {
            let best = self.states(None, |best, row| keep_extreme(best, values[row].into(), wanted, compare_floats));
            target.merge(best.into_iter().map(|value| Partial::FloatExtreme { value, wanted }));
        } else {
            let sums = self.states(0.0, |sum, row| *sum += values[row].into());
            target.merge(sums.into_iter().zip(self.counts()).map(|(sum, count)| Partial::FloatSum { sum, count }));
        }
    }
}

/// Counts term ids a group at a time, so that each distinct term is looked up as text only once.
fn fold_terms(text: &InvertedIndex, rows: &[u32], grouping: &Grouping, target: &mut Target) {
    let mut rows_by_group: Vec<Vec<u32>> =
        grouping.sizes.iter().map(|size| Vec::with_capacity(*size as usize)).collect();
    rows.iter().zip(&grouping.groups).for_each(|(row, group)| rows_by_group[*group as usize].push(*row));
    let mut counts = vec![0_u32; text.dictionary.len()];
    let mut seen = Vec::new();
    for (group, rows) in rows_by_group.iter().enumerate() {
        for id in rows.iter().flat_map(|row| text.terms_of(*row)) {
            if counts[*id as usize] == 0 {
                seen.push(*id);
            }
            counts[*id as usize] += 1;
        }
        let Partial::Terms(total) = target.state(group) else {
            unreachable!("the state of `Measure::Terms` is `Partial::Terms`");
        };
        for id in seen.drain(..) {
            total.add(text.dictionary.get(id), std::mem::take(&mut counts[id as usize]).into());
        }
    }
}
