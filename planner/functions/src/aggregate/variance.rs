//! Variance and standard deviation. They are exact for integers and numerics, as in PostgreSQL.

use std::sync::Arc;

use bigdecimal::num_bigint::BigInt;
use bigdecimal::{BigDecimal, Signed, Zero};
use datafusion::functions_aggregate::{stddev, variance};
use datafusion::logical_expr::AggregateUDF;
use stardb_storage::Type;
use stardb_storage::aggregate::{Measure, PartialState};
use stardb_types::value::{Value, numeric};
use stardb_types::{Result, bail};

use super::exact_sum::ExactSum;
use super::fold::{AnyFold, Fold};
use super::function::{Aggregate, Conversion, Distinct, StoredColumn, Types, unexpected};
use crate::memory::ENTRY_BYTES;
use crate::scalar::arithmetic::overflow;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Variance {
    name: &'static str,
    /// The rows are a sample of a population, and not all of it.
    is_sample: bool,
    /// The result is the standard deviation.
    is_root: bool,
}

impl Variance {
    pub const STDDEV_POP: Self = Self { name: "stddev_pop", is_sample: false, is_root: true };
    pub const STDDEV_SAMP: Self = Self { name: "stddev_samp", is_sample: true, is_root: true };
    pub const VAR_POP: Self = Self { name: "var_pop", is_sample: false, is_root: false };
    pub const VAR_SAMP: Self = Self { name: "var_samp", is_sample: true, is_root: false };

    /// The result from the count, the sum and the sum of squares.
    fn of_sums(&self, [count, sum, squares]: [&BigDecimal; 3]) -> Result<Value<'static>> {
        let degrees_of_freedom = count - i32::from(self.is_sample);
        if !degrees_of_freedom.is_positive() {
            return Ok(Value::Null);
        }
        // A sum that has passed through zero may have dropped its trailing zeros.
        let places = (2 * sum.fractional_digit_count()).max(squares.fractional_digit_count()).max(0);
        let variance =
            numeric::divide(&(count * squares - sum * sum).with_scale(places), &(count * degrees_of_freedom))?;
        if !self.is_root || variance.is_zero() {
            return Ok(variance.into());
        }
        Ok(variance.sqrt().map(|root| numeric::round(&root, variance.fractional_digit_count())).into())
    }

    /// The result from the count and the sum of squared distances from the mean.
    fn of_deviations(&self, count: u64, deviations: f64) -> Value<'static> {
        let degrees_of_freedom = count.saturating_sub(self.is_sample.into());
        let variance = deviations / degrees_of_freedom as f64;
        (degrees_of_freedom > 0).then(|| if self.is_root { variance.sqrt() } else { variance }).into()
    }
}

impl Aggregate for Variance {
    fn name(&self) -> &str {
        self.name
    }

    fn result_type(&self, given: &Type) -> Result<Type> {
        match given {
            float if float.is_float() => Ok(Type::Float8),
            exact if exact.is_number() => Ok(Type::NUMERIC),
            _ => bail!(UndefinedFunction, "{} takes one number", self.name),
        }
    }

    fn fold(&self, types: &Types) -> Arc<dyn AnyFold> {
        if types.input.is_float() { Arc::new(FloatMoments(*self)) } else { Arc::new(ExactMoments(*self)) }
    }

    fn conversion(&self, given: Option<&Type>) -> Result<Conversion> {
        Ok(if given.is_some_and(Type::is_float) { Conversion::Squarable } else { Conversion::None })
    }

    fn distinct(&self) -> Distinct {
        Distinct::Unsupported(self.name)
    }

    fn measure(&self, column: &StoredColumn) -> Option<Measure> {
        let is_same_value = column.cast.is_none_or(|cast| column.data_type.is_float() && *cast == Type::Float8);
        (is_same_value && Measure::accepts(column.data_type)).then_some(Measure::Spread(column.position))
    }

    fn finish_measure(&self, _: Measure, state: &PartialState, types: &Types) -> Result<Value<'static>> {
        match state {
            PartialState::ExactSpread(state) => {
                let squares = BigInt::from_signed_bytes_le(&state.squares().to_le_bytes());
                let sum = BigDecimal::new(state.sum.sum.into(), types.scale());
                self.of_sums([&state.sum.count.into(), &sum, &BigDecimal::new(squares, 2 * types.scale())])
            }
            PartialState::FloatSpread(state) => Ok(self.of_deviations(state.count, state.deviations)),
            other => Err(unexpected(other)),
        }
    }

    fn vectorized(&self, given: &Type) -> Option<Arc<AggregateUDF>> {
        // DataFusion gives a population of one value no spread, even if that is infinite or NaN.
        (given.is_float() && self.is_sample)
            .then(|| if self.is_root { stddev::stddev_udaf() } else { variance::var_samp_udaf() })
    }
}

struct ExactMoments(Variance);

impl Fold for ExactMoments {
    /// The count, the sum and the sum of squares, each a numeric.
    type State = [Value<'static>; 3];
    const RETRACTS: bool = true;

    fn empty(&self) -> Self::State {
        std::array::from_fn(|_| BigDecimal::default().into())
    }

    fn update(&self, sums: &mut Self::State, value: Value, times: i64) -> Result<()> {
        let value = if let Value::Numeric(value) = value { value } else { value.int().into() };
        let count = BigDecimal::from(times);
        let sum = &value * &count;
        let squares = &sum * value;
        self.merge(sums, [count, sum, squares].map(Value::from))
    }

    fn merge(&self, sums: &mut Self::State, other: Self::State) -> Result<()> {
        for pair in sums.iter_mut().zip(other) {
            if let (Value::Numeric(sum), Value::Numeric(more)) = pair {
                *sum += more;
            }
        }
        Ok(())
    }

    fn finish(&self, sums: &mut Self::State) -> Result<Value<'static>> {
        self.0.of_sums(sums.each_ref().map(Value::numeric))
    }

    fn heap_bytes(&self, _: &Self::State) -> usize {
        2 * ENTRY_BYTES
    }
}

/// Sums floats and their squares without rounding, so that they can be retracted.
struct FloatMoments(Variance);

impl Fold for FloatMoments {
    /// The count, the sum and the sum of squares.
    type State = (i64, ExactSum, ExactSum);
    const RETRACTS: bool = true;

    fn empty(&self) -> Self::State {
        Default::default()
    }

    fn update(&self, (count, sum, squares): &mut Self::State, value: Value, times: i64) -> Result<()> {
        *count += times;
        sum.add(value.float(), times);
        squares.add_product(value.float(), value.float(), times);
        Ok(())
    }

    fn merge(&self, (count, sum, squares): &mut Self::State, other: Self::State) -> Result<()> {
        *count += other.0;
        sum.merge(&other.1);
        squares.merge(&other.2);
        Ok(())
    }

    fn finish(&self, (count, sum, squares): &mut Self::State) -> Result<Value<'static>> {
        if *count == 0 {
            return Ok(Value::Null);
        }
        Ok(self.0.of_deviations(*count as u64, sum.deviations(squares, *count).ok_or_else(overflow)?))
    }

    fn heap_bytes(&self, _: &Self::State) -> usize {
        2 * ENTRY_BYTES
    }
}
