//! Runs any [`Aggregate`] in DataFusion.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{DataFusionError, ScalarValue};
use datafusion::functions_aggregate::array_agg::DistinctArrayAggAccumulator;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, GroupsAccumulator, Signature, Volatility};
use stardb_storage::Type;
use stardb_types::value::type_of;
use stardb_types::{Error, Result, bail};

use super::fold::{AnyFold, GroupState};
use super::function::{Aggregate, Distinct, Types};

/// An aggregate as a function in a plan.
pub fn udf(aggregate: Arc<dyn Aggregate>) -> Arc<AggregateUDF> {
    let signature = Signature::user_defined(Volatility::Immutable);
    Arc::new(AggregateUDF::new_from_impl(Udf { aggregate, signature }))
}

pub(super) fn aggregate_of(function: &AggregateUDF) -> Option<Arc<dyn Aggregate>> {
    function.inner().downcast_ref::<Udf>().map(|udf| udf.aggregate.clone())
}

#[derive(Debug)]
struct Udf {
    aggregate: Arc<dyn Aggregate>,
    signature: Signature,
}

impl PartialEq for Udf {
    fn eq(&self, other: &Self) -> bool {
        *self.aggregate == *other.aggregate
    }
}

impl Eq for Udf {}

impl Hash for Udf {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.aggregate.hash(state);
    }
}

impl Udf {
    fn groups_accumulator(&self, output: &DataType) -> Option<Box<dyn GroupsAccumulator>> {
        self.aggregate.groups_accumulator(&Type::of(output)?)
    }

    fn gathers_values(&self, is_distinct: bool) -> bool {
        is_distinct && self.aggregate.distinct() == Distinct::Applies
    }
}

impl AggregateUDFImpl for Udf {
    fn name(&self) -> &str {
        self.aggregate.name()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>, DataFusionError> {
        Ok(given.to_vec())
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType, DataFusionError> {
        let [given] = given else { bail!(UndefinedFunction, "{} takes one argument", self.name()) };
        Ok(self.aggregate.result_type(&type_of(given)?)?.arrow())
    }

    fn default_value(&self, output: &DataType) -> Result<ScalarValue, DataFusionError> {
        Ok(self.aggregate.empty_result().to_scalar(&type_of(output)?)?)
    }

    fn state_fields(&self, input: StateFieldsArgs) -> Result<Vec<FieldRef>, DataFusionError> {
        let state = if self.gathers_values(input.is_distinct) {
            DataType::new_list(input.input_fields[0].data_type().clone(), true)
        } else if self.groups_accumulator(input.return_type()).is_some() {
            input.return_type().clone()
        } else {
            DataType::LargeBinary
        };
        Ok(vec![Arc::new(Field::new(format!("{}[state]", input.name), state, true))])
    }

    fn accumulator(&self, input: AccumulatorArgs) -> Result<Box<dyn Accumulator>, DataFusionError> {
        if let (true, Distinct::Unsupported(name)) = (input.is_distinct, self.aggregate.distinct()) {
            return Err(Error::unsupported(format_args!("{name}(DISTINCT ...)")).into());
        }
        let operand = input.expr_fields[0].data_type();
        let types = Types { input: type_of(operand)?, output: type_of(input.return_type())? };
        let fold = self.aggregate.fold(&types);
        if self.gathers_values(input.is_distinct) {
            let values = DistinctArrayAggAccumulator::try_new(operand, None, true)?;
            return Ok(Box::new(DistinctAccumulator { values, fold, output: types.output }));
        }
        let state_is_result = self.groups_accumulator(input.return_type()).is_some();
        Ok(Box::new(FoldAccumulator { state: fold.start(), output: types.output, state_is_result }))
    }

    fn groups_accumulator_supported(&self, input: AccumulatorArgs) -> bool {
        !input.is_distinct && self.groups_accumulator(input.return_type()).is_some()
    }

    fn create_groups_accumulator(&self, input: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>, DataFusionError> {
        Ok(self.groups_accumulator(input.return_type()).ok_or_else(|| Error::internal("no groups accumulator"))?)
    }
}

struct FoldAccumulator {
    state: Box<dyn GroupState>,
    output: Type,
    /// Whether the partial state is the result itself, as it must be to match the aggregate's groups accumulator.
    state_is_result: bool,
}

impl fmt::Debug for FoldAccumulator {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("FoldAccumulator")
    }
}

impl Accumulator for FoldAccumulator {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<(), DataFusionError> {
        Ok(self.state.update_batch(&columns[0])?)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>, DataFusionError> {
        if self.state_is_result {
            return Ok(vec![self.evaluate()?]);
        }
        Ok(vec![ScalarValue::LargeBinary(Some(self.state.encode()?))])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<(), DataFusionError> {
        if self.state_is_result {
            return self.update_batch(states);
        }
        Ok(states[0].as_binary::<i64>().iter().flatten().try_for_each(|encoded| self.state.merge(encoded))?)
    }

    fn evaluate(&mut self) -> Result<ScalarValue, DataFusionError> {
        Ok(self.state.finish()?.to_scalar(&self.output)?)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.state.bytes()
    }
}

/// Gathers the distinct values, and folds them at the end.
struct DistinctAccumulator {
    values: DistinctArrayAggAccumulator,
    fold: Arc<dyn AnyFold>,
    output: Type,
}

impl fmt::Debug for DistinctAccumulator {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.values.fmt(out)
    }
}

impl Accumulator for DistinctAccumulator {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<(), DataFusionError> {
        self.values.update_batch(columns)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<(), DataFusionError> {
        self.values.merge_batch(states)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>, DataFusionError> {
        self.values.state()
    }

    fn evaluate(&mut self) -> Result<ScalarValue, DataFusionError> {
        let mut state = self.fold.clone().start();
        state.update_batch(self.values.evaluate()?.to_array()?.as_list::<i32>().values())?;
        Ok(state.finish()?.to_scalar(&self.output)?)
    }

    fn size(&self) -> usize {
        self.values.size()
    }
}
