//! The window functions that are computed here, over sorted rows.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, Float64Array, Int64Array, UInt32Array, UInt64Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{Expr, ExprSchemable, when};
use stardb_functions::aggregate::AVERAGED_SUM;
use stardb_functions::scalar::arithmetic::checked;
use stardb_storage::canonical_values;
use stardb_storage::rank::{has_ranks, ranks};
use stardb_types::value::type_of;
use stardb_types::{Result, width};

use super::frame::{Frame, SortedRows};
use crate::PlanContext;
use crate::execution::evaluate::{Evaluator, is_portable};

pub(super) enum WindowCall {
    RowNumber,
    Rank {
        is_dense: bool,
    },
    /// The value of the row that is so many places later.
    Shifted(Expr, i64),
    Framed(FrameFunction, Expr, Frame),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum FrameFunction {
    First,
    Last,
    Count,
    Sum,
    Min,
    Max,
}

impl WindowCall {
    pub fn of(call: &WindowFunction, input: &DFSchema) -> Option<Self> {
        let places = match call.params.args.get(1) {
            None => 1,
            Some(Expr::Literal(ScalarValue::Int64(places), _)) => (*places)?,
            Some(_) => return None,
        };
        let Some(value) = call.params.args.first() else {
            return match call.fun.name() {
                "row_number" => Some(Self::RowNumber),
                name @ ("rank" | "dense_rank") => Some(Self::Rank { is_dense: name == "dense_rank" }),
                _ => None,
            };
        };
        let value = match &call.params.filter {
            Some(filter) => when(Expr::clone(filter), value.clone()).end().ok()?,
            None => value.clone(),
        };
        let given = value.get_type(input).ok().filter(|_| is_portable(&value) && call.params.args.len() <= 2)?;
        let is_ranked = type_of(&given).is_ok_and(|given| has_ranks(&given));
        let function = match call.fun.name() {
            "lag" => return Some(Self::Shifted(value, -places)),
            "lead" => return Some(Self::Shifted(value, places)),
            "first_value" if !width::is_variable(&given) => FrameFunction::First,
            "last_value" if !width::is_variable(&given) => FrameFunction::Last,
            "count" => FrameFunction::Count,
            "sum" | AVERAGED_SUM if matches!(given, DataType::Float64 | DataType::Int64 | DataType::Decimal128(..)) => {
                FrameFunction::Sum
            }
            "min" if is_ranked => FrameFunction::Min,
            "max" if is_ranked => FrameFunction::Max,
            _ => return None,
        };
        Some(Self::Framed(function, value, Frame::of(&call.params.window_frame)?))
    }

    pub fn has_distance(&self) -> bool {
        matches!(self, Self::Framed(.., frame) if frame.has_distance)
    }

    pub fn compute(&self, rows: &SortedRows, operands: &Evaluator, returns: &DataType) -> Result<ArrayRef> {
        let partitions = rows.partitions.iter().cloned();
        Ok(match self {
            Self::RowNumber => {
                Arc::new(UInt64Array::from(Vec::from_iter(partitions.flat_map(|rows| 1..=rows.len() as u64))))
            }
            Self::Rank { is_dense } => {
                let mut ranks = Vec::with_capacity(rows.places.len());
                for partition in partitions {
                    let mut rank = 1;
                    for peers in rows.places[partition].chunk_by(|own, next| own == next) {
                        ranks.extend(std::iter::repeat_n(rank, peers.len()));
                        rank += if *is_dense { 1 } else { peers.len() as u64 };
                    }
                }
                Arc::new(UInt64Array::from(ranks))
            }
            Self::Shifted(value, places) => {
                let others = partitions.flat_map(|partition| {
                    let other = |row: usize| row.checked_add_signed(*places as isize);
                    partition.clone().map(move |row| other(row).filter(|other| partition.contains(other)))
                });
                at(&operands.array(value)?, others)?
            }
            Self::Framed(function, value, frame) => {
                function.compute(&operands.array(value)?, &frame.of_each(rows), returns, operands.context)?
            }
        })
    }
}

fn at(values: &dyn Array, rows: impl Iterator<Item = Option<usize>>) -> Result<ArrayRef> {
    let mut positions = UInt32Array::builder(values.len());
    rows.for_each(|row| positions.append_option(row.map(|row| row as u32)));
    Ok(take(values, &positions.finish(), None)?)
}

/// The sum in each frame. No partial sum can overflow, since the binder leaves digits to spare.
fn totals(values: impl Iterator<Item = i128>, frames: &[Range<usize>]) -> impl Iterator<Item = i128> {
    let mut before = vec![0];
    values.for_each(|value| before.push(before[before.len() - 1] + value));
    frames.iter().map(move |frame| before[frame.end] - before[frame.start])
}

/// A frame that starts later than the one before is added afresh, since subtracting a float does not undo adding it.
fn float_totals(values: &Float64Array, frames: &[Range<usize>], context: &PlanContext) -> Result<Vec<f64>> {
    const LONG_FRAME: usize = 1024;
    let values = Vec::from_iter(values.iter().map(|value| value.unwrap_or(-0.0)));
    let (mut added, mut sum) = (0..0, -0.0);
    let mut total = |frame: &Range<usize>| {
        if frame.start != added.start {
            (added, sum) = (frame.start..frame.start, -0.0);
        }
        let more = &values[added.end..frame.end];
        if more.len() > LONG_FRAME {
            context.eval.check_cancelled()?;
        }
        sum = match more.iter().fold(sum, |sum, value| sum + value) {
            finite if finite.is_finite() => finite,
            _ => more.iter().try_fold(sum, |sum, value| checked(sum + value, sum, *value, false))?,
        };
        added = frame.clone();
        Ok(sum)
    };
    frames.iter().map(&mut total).collect()
}

/// The first row in each frame that has its greatest score.
fn best_rows(scores: &[i64], nulls: Option<&NullBuffer>, frames: &[Range<usize>]) -> Vec<Option<usize>> {
    let mut unbeaten = VecDeque::new();
    let mut seen = 0;
    let best = |frame: &Range<usize>| {
        for row in (seen..frame.end).filter(|row| nulls.is_none_or(|nulls| nulls.is_valid(*row))) {
            while unbeaten.pop_back_if(|last| scores[*last] < scores[row]).is_some() {}
            unbeaten.push_back(row);
        }
        seen = frame.end;
        while unbeaten.pop_front_if(|first| *first < frame.start).is_some() {}
        unbeaten.front().copied()
    };
    frames.iter().map(best).collect()
}

impl FrameFunction {
    fn compute(
        self,
        values: &ArrayRef,
        frames: &[Range<usize>],
        returns: &DataType,
        context: &PlanContext,
    ) -> Result<ArrayRef> {
        let nulls = values.logical_nulls();
        let counts = || match &nulls {
            Some(nulls) => Vec::from_iter(totals(nulls.iter().map(i128::from), frames).map(|count| count as i64)),
            None => Vec::from_iter(frames.iter().map(|frame| frame.len() as i64)),
        };
        let sum_nulls = || {
            let counts = counts();
            Some(NullBuffer::new(BooleanBuffer::collect_bool(counts.len(), |row| counts[row] > 0)))
        };
        Ok(match (self, values.data_type()) {
            (Self::First, _) => at(values, frames.iter().map(|frame| frame.clone().next()))?,
            (Self::Last, _) => at(values, frames.iter().map(|frame| frame.clone().next_back()))?,
            (Self::Count, _) => Arc::new(Int64Array::from(counts())),
            (Self::Sum, DataType::Float64) => {
                let sums = float_totals(values.as_primitive::<Float64Type>(), frames, context)?;
                Arc::new(Float64Array::new(sums.into(), sum_nulls()))
            }
            (Self::Sum, DataType::Decimal128(..)) => {
                let digits = values.as_primitive::<Decimal128Type>().iter().map(Option::unwrap_or_default);
                Arc::new(
                    Decimal128Array::new(totals(digits, frames).collect(), sum_nulls()).with_data_type(returns.clone()),
                )
            }
            (Self::Sum, _) => {
                let integers = values.as_primitive::<arrow::datatypes::Int64Type>().iter();
                let sums = totals(integers.map(|value| value.unwrap_or(0).into()), frames);
                Arc::new(Int64Array::new(sums.map(|sum| sum as i64).collect(), sum_nulls()))
            }
            (Self::Min | Self::Max, _) => {
                let canonical = canonical_values(values);
                let score = |rank: &i64| if self == Self::Min { !rank } else { *rank };
                let scores = Vec::from_iter(ranks(&canonical).unwrap_or_default().iter().map(score));
                cast(&at(values, best_rows(&scores, nulls.as_ref(), frames).into_iter())?, returns)?
            }
        })
    }
}
