//! `percentile_cont` and `percentile_disc` of numbers and times at one constant fraction, by selection.

use std::sync::Arc;

use stardb_storage::Type;
use stardb_storage::aggregate::{AllValues, Measure, PartialState};
use stardb_storage::rank::{float_of_rank, rank_of_float};
use stardb_types::Result;
use stardb_types::value::{Coercion, Value};

use super::fold::{AnyFold, Fold};
use super::function::{Aggregate, Conversion, StoredColumn, Types, unexpected};
use crate::scalar::order::{discrete_place, interpolated};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ExactPercentile {
    name: String,
    is_continuous: bool,
    fraction_bits: u64,
}

impl ExactPercentile {
    /// The aggregate for a function's name, if it takes values of a type.
    pub fn new(function: &str, fraction: f64, given: &Type) -> Option<Self> {
        let is_continuous = function == "percentile_cont";
        let takes = if is_continuous {
            given.is_number()
        } else {
            given.is_integer() || given.is_float() || given.is_instant()
        };
        let name = format!("{function} {fraction}");
        (takes && (0.0..=1.0).contains(&fraction)).then(|| Self {
            name,
            is_continuous,
            fraction_bits: fraction.to_bits(),
        })
    }

    fn of(&self, values: &AllValues, are_floats: bool) -> Result<Value<'static>> {
        let fraction = f64::from_bits(self.fraction_bits);
        let value = |rank: i64| match (are_floats, self.is_continuous) {
            (true, _) => Value::Float(float_of_rank(rank)),
            (false, true) => Value::Float(rank as f64),
            (false, false) => Value::Int(rank),
        };
        match values.count() {
            0 => Ok(Value::Null),
            count if self.is_continuous => {
                let place = fraction * (count as f64 - 1.0);
                interpolated(&values.at(place as usize).map(value), place.fract())
            }
            count => Ok(value(values.at(discrete_place(fraction, count))[0])),
        }
    }
}

impl Aggregate for ExactPercentile {
    fn name(&self) -> &str {
        &self.name
    }

    fn result_type(&self, given: &Type) -> Result<Type> {
        Ok(if self.is_continuous { Type::Float8 } else { given.clone() })
    }

    fn fold(&self, types: &Types) -> Arc<dyn AnyFold> {
        Arc::new(Ranks { percentile: self.clone(), are_floats: types.input.is_float() })
    }

    fn conversion(&self, _: Option<&Type>) -> Result<Conversion> {
        Ok(if self.is_continuous { Conversion::Cast(Type::Float8, Coercion::Implicit) } else { Conversion::None })
    }

    fn measure(&self, column: &StoredColumn) -> Option<Measure> {
        let is_number = column.data_type.is_integer() || column.data_type.is_float();
        let is_widened = |cast: &Type| self.is_continuous && is_number && *cast == Type::Float8;
        column.cast.is_none_or(is_widened).then_some(Measure::Values(column.position))
    }

    fn finish_measure(&self, _: Measure, state: &PartialState, types: &Types) -> Result<Value<'static>> {
        let PartialState::Values(values) = state else { return Err(unexpected(state)) };
        self.of(values, types.input.is_float())
    }
}

struct Ranks {
    percentile: ExactPercentile,
    are_floats: bool,
}

impl Fold for Ranks {
    type State = AllValues;

    fn empty(&self) -> AllValues {
        AllValues::default()
    }

    fn update(&self, values: &mut AllValues, value: Value, times: i64) -> Result<()> {
        let rank = if self.are_floats { rank_of_float(value.float()) } else { value.int() };
        (0..times).for_each(|_| values.push(rank));
        Ok(())
    }

    fn merge(&self, values: &mut AllValues, other: AllValues) -> Result<()> {
        values.append(other);
        Ok(())
    }

    fn finish(&self, values: &mut AllValues) -> Result<Value<'static>> {
        self.percentile.of(values, self.are_floats)
    }

    fn heap_bytes(&self, values: &AllValues) -> usize {
        values.bytes()
    }
}
