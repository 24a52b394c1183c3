//! Variance and standard deviation: exact for integers and numerics, as in PostgreSQL.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field, FieldRef};
use bigdecimal::{BigDecimal, Signed, Zero};
use datafusion::common::{DataFusionError, ScalarValue};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, Signature, Volatility};
use stardb_storage::Type;
use stardb_types::value::{Value, numeric, type_of};
use stardb_types::{Code, Error, Result, bail};

use crate::function::Registry;

const NAMES: [&str; 4] = ["var_samp", "var_pop", "stddev_samp", "stddev_pop"];

/// Guards the operands of the aggregates that square floats, which would overflow unnoticed.
pub const SQUARABLE: &str = "squarable value";
/// The squares of a trillion values up to this size have a finite sum.
pub const MAX_SQUARABLE: f64 = 1e147;

pub fn overflow() -> Error {
    Code::NumericValueOutOfRange.error("value out of range: overflow")
}

pub(super) fn register(functions: &mut Registry) {
    functions.add(SQUARABLE, "float8 -> float8", |args| match args[0].float() {
        value if value.is_finite() && value.abs() > MAX_SQUARABLE => Err(overflow()),
        value => Ok(value.into()),
    });
}

/// The aggregate of a name. Over floats the planner replaces it by DataFusion's.
pub fn named(name: &str) -> Option<Arc<AggregateUDF>> {
    let name = NAMES.into_iter().find(|known| *known == name)?;
    Some(Arc::new(AggregateUDF::new_from_impl(Spread(name, Signature::user_defined(Volatility::Immutable)))))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Spread(&'static str, Signature);

impl AggregateUDFImpl for Spread {
    fn name(&self) -> &str {
        self.0
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>, DataFusionError> {
        Ok(given.to_vec())
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType, DataFusionError> {
        match given.iter().map(type_of).collect::<Result<Vec<_>>>()?.as_slice() {
            [float] if float.is_float() => Ok(DataType::Float64),
            [exact] if exact.is_number() => Ok(Type::NUMERIC.arrow()),
            _ => bail!(UndefinedFunction, "{} takes one number", self.0),
        }
    }

    /// The sums travel as text, because their digits have no bound.
    fn state_fields(&self, input: StateFieldsArgs) -> Result<Vec<FieldRef>, DataFusionError> {
        Ok((0..3).map(|power| Arc::new(Field::new(format!("{}[{power}]", input.name), DataType::Utf8, true))).collect())
    }

    fn accumulator(&self, input: AccumulatorArgs) -> Result<Box<dyn Accumulator>, DataFusionError> {
        if input.is_distinct {
            return Err(Error::unsupported(format_args!("{}(DISTINCT ...)", self.0)).into());
        }
        Ok(Box::new(Sums { name: self.0, of_powers: Default::default() }))
    }
}

#[derive(Debug)]
struct Sums {
    name: &'static str,
    /// The count, the sum and the sum of squares.
    of_powers: [BigDecimal; 3],
}

/// Whether an aggregate is one of these, under our name or DataFusion's.
pub fn is_one(name: &str) -> bool {
    NAMES.contains(&name) || matches!(name, "var" | "stddev")
}

/// An aggregate's result from the count, the sum and the sum of squares.
pub fn of_sums(name: &str, [count, sum, squares]: &[BigDecimal; 3]) -> Result<Option<BigDecimal>> {
    let freedom = count - i32::from(!name.ends_with("pop"));
    if !freedom.is_positive() {
        return Ok(None);
    }
    let places = 2 * sum.fractional_digit_count();
    let variance = numeric::divide(&(count * squares - sum * sum).with_scale(places), &(count * freedom))?;
    Ok(match name.starts_with("var") || variance.is_zero() {
        true => Some(variance),
        false => variance.sqrt().map(|root| numeric::round(&root, variance.fractional_digit_count())),
    })
}

/// An aggregate's result from the count and the sum of squared distances from the mean.
pub fn of_deviations(name: &str, count: u64, deviations: f64) -> Option<f64> {
    let freedom = count.checked_sub(u64::from(!name.ends_with("pop"))).filter(|freedom| *freedom > 0)?;
    let variance = deviations / freedom as f64;
    Some(if name.starts_with("var") { variance } else { variance.sqrt() })
}

impl Accumulator for Sums {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<(), DataFusionError> {
        for row in 0..columns[0].len() {
            let value = match Value::at(&columns[0], row) {
                Value::Int(value) => value.into(),
                Value::Numeric(value) => value,
                _ => continue,
            };
            let [count, sum, squares] = &mut self.of_powers;
            *count += 1;
            *squares += value.square();
            *sum += value;
        }
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>, DataFusionError> {
        Ok(self.of_powers.iter().map(|sum| sum.to_plain_string().into()).collect())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<(), DataFusionError> {
        for (total, sums) in self.of_powers.iter_mut().zip(states) {
            for row in (0..sums.len()).filter(|row| sums.is_valid(*row)) {
                *total += numeric::parse(Value::at(sums, row).text())?;
            }
        }
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue, DataFusionError> {
        Ok(Value::from(of_sums(self.name, &self.of_powers)?).to_scalar(&Type::NUMERIC)?)
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}
