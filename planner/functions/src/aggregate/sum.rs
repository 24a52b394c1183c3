//! `sum`, with PostgreSQL's types. `avg` is a sum divided by a count.

use std::sync::Arc;

use bigdecimal::BigDecimal;
use datafusion::functions_aggregate::sum::sum_udaf;
use datafusion::logical_expr::{AggregateUDF, GroupsAccumulator};
use stardb_storage::aggregate::{Measure, PartialState};
use stardb_storage::{MAX_NUMERIC_DIGITS, Type};
use stardb_types::value::{Coercion, Value};
use stardb_types::{Result, bail};

use super::exact_sum::ExactSum;
use super::float_sums::FloatSums;
use super::fold::{AnyFold, Fold};
use super::function::{Additive, Aggregate, Conversion, StoredColumn, Types, unexpected};
use crate::memory::ENTRY_BYTES;
use crate::scalar::arithmetic::{checked, overflow};

/// The name of the sum in an average.
pub const AVERAGED_SUM: &str = "wide sum";
/// DataFusion's sum of decimals wraps round, so it needs this many digits to spare.
const SPARE_DIGITS: u8 = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Sum {
    Plain,
    /// The sum inside `avg`, which adds reals as doubles.
    ForAverage,
}

impl Sum {
    /// The type that values are added in.
    fn input_type(self, given: &Type) -> Result<Type> {
        const DIGITS: u8 = MAX_NUMERIC_DIGITS - SPARE_DIGITS;
        Ok(match given {
            Type::Int2 | Type::Int4 => Type::Int8,
            Type::Int8 => Type::Numeric(Some((DIGITS, 0))),
            Type::Numeric(Some((precision, scale))) if *precision > DIGITS => {
                Type::Numeric((*scale <= 10).then_some((DIGITS, *scale)))
            }
            Type::Float4 if self == Self::ForAverage => Type::Float8,
            _ if given.is_number() || *given == Type::Interval => given.clone(),
            _ => {
                let name = if self == Self::ForAverage { "avg" } else { "sum" };
                bail!(UndefinedFunction, "function {name}({}) does not exist", given.base())
            }
        })
    }
}

impl Aggregate for Sum {
    fn name(&self) -> &str {
        match self {
            Self::Plain => "sum",
            Self::ForAverage => AVERAGED_SUM,
        }
    }

    fn result_type(&self, given: &Type) -> Result<Type> {
        Ok(match self.input_type(given)? {
            Type::Numeric(Some((precision, scale))) => Type::Numeric(Some((precision + SPARE_DIGITS, scale))),
            input => input,
        })
    }

    fn fold(&self, types: &Types) -> Arc<dyn AnyFold> {
        match &types.input {
            Type::Numeric(_) => Arc::new(NumericSum),
            input if input.is_integer() => Arc::new(IntegerSum),
            _ => Arc::new(RunningSum(types.output.clone())),
        }
    }

    fn conversion(&self, given: Option<&Type>) -> Result<Conversion> {
        let Some(given) = given else { return Ok(Conversion::None) };
        Ok(Conversion::Cast(self.input_type(given)?, Coercion::Assignment))
    }

    fn incremental_fold(&self, types: &Types, _: bool) -> Option<Arc<dyn AnyFold>> {
        if types.input.is_float() {
            return Some(Arc::new(ExactFloatSum));
        }
        Some(self.fold(types)).filter(|fold| fold.retracts())
    }

    fn measure(&self, column: &StoredColumn) -> Option<Measure> {
        // The kernel widens values by itself, reals to doubles too.
        let is_as_kernel_adds = match column.cast {
            Some(cast) => Self::ForAverage.input_type(column.data_type).is_ok_and(|wide| wide == *cast),
            None => *column.data_type != Type::Float4,
        };
        (is_as_kernel_adds && Measure::accepts(column.data_type)).then_some(Measure::Sum(column.position))
    }

    fn finish_measure(&self, _: Measure, state: &PartialState, types: &Types) -> Result<Value<'static>> {
        match state {
            PartialState::ExactSum(total) if total.count > 0 => types.exact_result(total.sum),
            PartialState::FloatSum(total) if total.count > 0 => Value::Float(total.sum).fit(&types.output),
            PartialState::ExactSum(_) | PartialState::FloatSum(_) => Ok(Value::Null),
            other => Err(unexpected(other)),
        }
    }

    fn vectorized(&self, given: &Type) -> Option<Arc<AggregateUDF>> {
        (!given.is_float() && *given != Type::Interval).then(sum_udaf)
    }

    fn groups_accumulator(&self, output: &Type) -> Option<Box<dyn GroupsAccumulator>> {
        (*output == Type::Float8).then(|| Box::new(FloatSums::default()) as _)
    }

    fn additive(&self) -> Option<Additive> {
        Some(match self {
            Self::Plain => Additive::Sum,
            Self::ForAverage => Additive::AveragedSum,
        })
    }
}

/// Adds floats or intervals one by one in the result's type, as PostgreSQL does.
struct RunningSum(Type);

impl Fold for RunningSum {
    type State = Value<'static>;

    fn empty(&self) -> Self::State {
        Value::Null
    }

    fn update(&self, total: &mut Self::State, value: Value, times: i64) -> Result<()> {
        for _ in 0..times {
            *total = match &*total {
                Value::Null => value.clone().into_owned(),
                Value::Interval(total) => total.plus(value.interval())?.into(),
                total => {
                    let sum = checked(total.float() + value.float(), total.float(), value.float(), false)?;
                    Value::Float(sum).fit(&self.0)?
                }
            };
        }
        Ok(())
    }

    fn merge(&self, total: &mut Self::State, other: Self::State) -> Result<()> {
        if other.is_null() { Ok(()) } else { self.update(total, other, 1) }
    }

    fn finish(&self, total: &mut Self::State) -> Result<Value<'static>> {
        Ok(total.clone())
    }
}

struct IntegerSum;

impl Fold for IntegerSum {
    /// The count and the sum.
    type State = (i64, i128);
    const RETRACTS: bool = true;

    fn empty(&self) -> Self::State {
        (0, 0)
    }

    fn update(&self, state: &mut Self::State, value: Value, times: i64) -> Result<()> {
        self.merge(state, (times, i128::from(value.int()) * i128::from(times)))
    }

    fn merge(&self, (count, sum): &mut Self::State, other: Self::State) -> Result<()> {
        *count += other.0;
        *sum += other.1;
        Ok(())
    }

    fn finish(&self, (count, sum): &mut Self::State) -> Result<Value<'static>> {
        let sum = i64::try_from(*sum).map_err(|_| overflow())?;
        Ok((*count != 0).then_some(sum).into())
    }
}

struct NumericSum;

impl Fold for NumericSum {
    /// The count and the sum.
    type State = (i64, Value<'static>);
    const RETRACTS: bool = true;

    fn empty(&self) -> Self::State {
        (0, BigDecimal::default().into())
    }

    fn update(&self, state: &mut Self::State, value: Value, times: i64) -> Result<()> {
        self.merge(state, (times, (value.numeric() * BigDecimal::from(times)).into()))
    }

    fn merge(&self, (count, sum): &mut Self::State, other: Self::State) -> Result<()> {
        *count += other.0;
        *sum = (sum.numeric() + other.1.numeric()).into();
        Ok(())
    }

    fn finish(&self, (count, sum): &mut Self::State) -> Result<Value<'static>> {
        Ok((*count != 0).then(|| sum.clone()).into())
    }

    fn heap_bytes(&self, _: &Self::State) -> usize {
        4 * ENTRY_BYTES
    }
}

/// Adds floats without rounding, so that retracting a value undoes adding it.
struct ExactFloatSum;

impl Fold for ExactFloatSum {
    /// The count and the sum.
    type State = (i64, ExactSum);
    const RETRACTS: bool = true;

    fn empty(&self) -> Self::State {
        Default::default()
    }

    fn update(&self, (count, sum): &mut Self::State, value: Value, times: i64) -> Result<()> {
        *count += times;
        sum.add(value.float(), times);
        Ok(())
    }

    fn merge(&self, (count, sum): &mut Self::State, other: Self::State) -> Result<()> {
        *count += other.0;
        sum.merge(&other.1);
        Ok(())
    }

    fn finish(&self, (count, sum): &mut Self::State) -> Result<Value<'static>> {
        if *count == 0 { Ok(Value::Null) } else { Ok(sum.value().ok_or_else(overflow)?.into()) }
    }

    fn heap_bytes(&self, _: &Self::State) -> usize {
        3 * ENTRY_BYTES
    }
}
