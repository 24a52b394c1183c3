//! `approx_count_distinct` and `approx_percentile` as DataFusion aggregates, on the sketches that views keep too.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, Field, FieldRef, Float64Type};
use datafusion::common::{DataFusionError, ScalarValue};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, Signature, Volatility};
use stardb_storage::Type;
use stardb_storage::aggregate::Partial;
use stardb_storage::aggregate::sketch::hashes;
use stardb_types::value::Value;
use stardb_types::{Error, Result, bail};

pub const DISTINCT: &str = "approx_count_distinct";
pub const PERCENTILE: &str = "approx_percentile";

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Sketched {
    name: String,
    /// The bits of a percentile's fraction.
    fraction: Option<u64>,
    signature: Signature,
}

impl Sketched {
    /// The percentile at a fraction, or else the distinct count.
    pub fn aggregate(fraction: Option<f64>) -> Arc<AggregateUDF> {
        Arc::new(AggregateUDF::new_from_impl(Self {
            name: fraction.map_or(DISTINCT.to_owned(), |fraction| format!("{PERCENTILE} {fraction}")),
            fraction: fraction.map(f64::to_bits),
            signature: Signature::user_defined(Volatility::Immutable),
        }))
    }

    pub fn fraction(&self) -> Option<f64> {
        self.fraction.map(f64::from_bits)
    }

    fn data_type(&self) -> Type {
        if self.fraction.is_some() { Type::Float8 } else { Type::Int8 }
    }

    fn empty(&self) -> Partial {
        if self.fraction.is_some() { Partial::Histogram(Box::default()) } else { Partial::Registers(Box::default()) }
    }

    pub fn finish(&self, state: &Partial) -> Result<Value<'static>> {
        Ok(match (state, self.fraction()) {
            (Partial::Histogram(histogram), Some(fraction)) => histogram.percentile(fraction).into(),
            (Partial::Registers(registers), None) => (registers.count() as i64).into(),
            _ => bail!(InternalError, "the sketch is another function's"),
        })
    }
}

impl AggregateUDFImpl for Sketched {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>, DataFusionError> {
        match given {
            [_] => Ok(given.to_vec()),
            _ => Err(DataFusionError::Plan(format!("{} takes one argument", self.name))),
        }
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType, DataFusionError> {
        Ok(self.data_type().arrow())
    }

    fn default_value(&self, _: &DataType) -> Result<ScalarValue, DataFusionError> {
        Ok(self.finish(&self.empty())?.to_scalar(&self.data_type())?)
    }

    fn state_fields(&self, input: StateFieldsArgs) -> Result<Vec<FieldRef>, DataFusionError> {
        Ok(vec![Arc::new(Field::new(format!("{}[sketch]", input.name), DataType::Binary, true))])
    }

    fn accumulator(&self, input: AccumulatorArgs) -> Result<Box<dyn Accumulator>, DataFusionError> {
        if input.is_distinct && self.fraction.is_some() {
            return Err(Error::unsupported(format_args!("{PERCENTILE}(DISTINCT ...)")).into());
        }
        Ok(Box::new(Sketching { aggregate: self.clone(), state: self.empty() }))
    }
}

#[derive(Debug)]
struct Sketching {
    aggregate: Sketched,
    state: Partial,
}

impl Accumulator for Sketching {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<(), DataFusionError> {
        match &mut self.state {
            Partial::Histogram(histogram) => {
                columns[0].as_primitive::<Float64Type>().iter().flatten().for_each(|value| histogram.add(value))
            }
            Partial::Registers(registers) => {
                hashes(&columns[0]).map_err(Error::from)?.into_iter().flatten().for_each(|hash| registers.add(hash))
            }
            _ => unreachable!("the state is a sketch"),
        }
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>, DataFusionError> {
        Ok(vec![ScalarValue::Binary(Some(bincode::serialize(&self.state).map_err(Error::from)?))])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<(), DataFusionError> {
        for bytes in states[0].as_binary::<i32>().iter().flatten() {
            self.state.merge(bincode::deserialize(bytes).map_err(Error::from)?);
        }
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue, DataFusionError> {
        Ok(self.aggregate.finish(&self.state)?.to_scalar(&self.aggregate.data_type())?)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.state.bytes()
    }
}
