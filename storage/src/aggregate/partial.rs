//! What can be aggregated, and its mergeable state.

use std::cmp::Ordering;

use crate::text::TermCounts;
use crate::{Column, Type};

/// An aggregate over a column, given by its position. NULLs are passed over.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    Rows,
    /// The rows where a column other than the location is not NULL.
    Count(usize),
    /// The sum and the count, which also give the average.
    Sum(usize),
    Min(usize),
    Max(usize),
    /// The terms of the keywords column.
    Terms,
}

impl Measure {
    /// Whether `Sum`, `Min` and `Max` take a type: as a float, or as the integer that holds it.
    pub fn takes(data_type: &Type) -> bool {
        match data_type {
            // Ten billion of these cannot overflow a sum.
            Type::Numeric(Some((precision, _))) => *precision <= 28,
            other => other.is_integer() || other.is_float() || other.is_instant(),
        }
    }
}

#[derive(Debug, Clone)]
pub enum Partial {
    Count(u64),
    ExactSum {
        sum: i128,
        count: u64,
    },
    FloatSum {
        sum: f64,
        count: u64,
    },
    /// The least or the greatest value so far: the one that compares as `wanted` to the others.
    ExactExtreme {
        value: Option<i128>,
        wanted: Ordering,
    },
    FloatExtreme {
        value: Option<f64>,
        wanted: Ordering,
    },
    Terms(Box<TermCounts>),
}

impl Partial {
    pub(super) fn empty(measure: &Measure, columns: &[Column]) -> Self {
        let extreme = |column: usize, wanted| match columns[column].data_type.is_float() {
            true => Self::FloatExtreme { value: None, wanted },
            false => Self::ExactExtreme { value: None, wanted },
        };
        match *measure {
            Measure::Rows | Measure::Count(_) => Self::Count(0),
            Measure::Sum(column) if columns[column].data_type.is_float() => Self::FloatSum { sum: 0.0, count: 0 },
            Measure::Sum(_) => Self::ExactSum { sum: 0, count: 0 },
            Measure::Min(column) => extreme(column, Ordering::Less),
            Measure::Max(column) => extreme(column, Ordering::Greater),
            Measure::Terms => Self::Terms(Box::default()),
        }
    }

    /// Adds the state of the same measure over other rows.
    pub fn merge(&mut self, other: &Self) {
        match (self, other) {
            (Self::Count(count), Self::Count(more)) => *count += more,
            (Self::ExactSum { sum, count }, Self::ExactSum { sum: more, count: rows }) => {
                (*sum, *count) = (*sum + more, *count + rows);
            }
            (Self::FloatSum { sum, count }, Self::FloatSum { sum: more, count: rows }) => {
                (*sum, *count) = (*sum + more, *count + rows);
            }
            (Self::ExactExtreme { value, wanted }, Self::ExactExtreme { value: other, .. }) => {
                other.iter().for_each(|other| keep_extreme(value, *other, *wanted, i128::cmp));
            }
            (Self::FloatExtreme { value, wanted }, Self::FloatExtreme { value: other, .. }) => {
                other.iter().for_each(|other| keep_extreme(value, *other, *wanted, compare_floats));
            }
            (Self::Terms(counts), Self::Terms(more)) => counts.merge(more),
            (state, other) => unreachable!("{state:?} and {other:?} are of different measures"),
        }
    }
}

#[inline]
pub(super) fn keep_extreme<T>(best: &mut Option<T>, value: T, wanted: Ordering, compare: impl Fn(&T, &T) -> Ordering) {
    if best.as_ref().is_none_or(|best| compare(&value, best) == wanted) {
        *best = Some(value);
    }
}

/// PostgreSQL's order, in which NaN is the greatest.
#[inline]
pub(super) fn compare_floats(a: &f64, b: &f64) -> Ordering {
    a.partial_cmp(b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
}
