//! The sums of doubles for many groups at once. As in PostgreSQL, a sum that overflows is an error.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array};
use arrow::compute::{not, nullif, prep_null_mask_filter};
use arrow::datatypes::Float64Type;
use datafusion::common::Result;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};

use crate::scalar::arithmetic::checked;

#[derive(Default)]
pub(super) struct FloatSums(Vec<Option<f64>>);

impl GroupsAccumulator for FloatSums {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        self.0.resize(count, None);
        for (value, group) in self.convert_to_state(values, filter)?[0].as_primitive::<Float64Type>().iter().zip(groups)
        {
            self.0[*group] = match (self.0[*group], value) {
                (Some(sum), Some(value)) if (sum + value).is_finite() => Some(sum + value),
                (Some(sum), Some(value)) => Some(checked(sum + value, sum, value, false)?),
                (sum, value) => sum.or(value),
            };
        }
        Ok(())
    }

    fn merge_batch(&mut self, values: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.update_batch(values, groups, None, count)
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        Ok(vec![match filter {
            None => values[0].clone(),
            Some(filter) if filter.null_count() > 0 => nullif(&values[0], &not(&prep_null_mask_filter(filter))?)?,
            Some(filter) => nullif(&values[0], &not(filter)?)?,
        }])
    }

    fn evaluate(&mut self, groups: EmitTo) -> Result<ArrayRef> {
        Ok(Arc::new(Float64Array::from(groups.take_needed(&mut self.0))))
    }

    fn state(&mut self, groups: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.evaluate(groups)?])
    }

    fn size(&self) -> usize {
        self.0.capacity() * size_of::<Option<f64>>()
    }
}
