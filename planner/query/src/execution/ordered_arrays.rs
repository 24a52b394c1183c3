//! Sorts each group's array after an ordered `array_agg`, in place of sorting all rows before it.
//!
//! The values and each sort key are gathered side by side, which DataFusion does for all groups at once.

use arrow::array::AsArray;
use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{Column, DataFusionError};
use datafusion::logical_expr::{
    Aggregate, ColumnarValue, Expr, LogicalPlan, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use stardb_functions::scalar::sorted_lists::sorted_by;
use stardb_types::Result;

use super::nodes;

/// Takes an array of values, and one for each key.
#[derive(Debug, PartialEq, Eq, Hash)]
struct InOrder(Vec<SortOptions>, Signature);

impl ScalarUDFImpl for InOrder {
    fn name(&self) -> &str {
        "in order"
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType, DataFusionError> {
        Ok(given[0].clone())
    }

    fn invoke_with_args(&self, input: ScalarFunctionArgs) -> Result<ColumnarValue, DataFusionError> {
        let arrays = ColumnarValue::values_to_arrays(&input.args)?;
        let keys = Vec::from_iter(arrays[1..].iter().map(AsArray::as_list).zip(self.0.iter().copied()));
        Ok(stardb_functions::blocking(true, || sorted_by(arrays[0].as_list(), &keys))?.into())
    }
}

pub(super) fn rewrite(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|node| {
        let sorted = if let LogicalPlan::Aggregate(aggregate) = &node { sorted_after(aggregate)? } else { None };
        Ok(sorted.map_or_else(|| Transformed::no(node), Transformed::yes))
    });
    Ok(rewritten?.data)
}

fn sorted_after(aggregate: &Aggregate) -> Result<Option<LogicalPlan>> {
    let columns = aggregate.schema.columns();
    let (keys, results) = columns.split_at(columns.len() - aggregate.aggr_expr.len());
    let mut list = Vec::from_iter(keys.iter().cloned().map(Expr::from));
    let mut calls = Vec::new();
    for (written, result) in aggregate.aggr_expr.iter().zip(results) {
        let Expr::AggregateFunction(mut call) = written.clone().unalias() else { return Ok(None) };
        if call.func.name() != "array_agg" || call.params.order_by.is_empty() || call.params.distinct {
            calls.push(written.clone());
            list.push(result.clone().into());
            continue;
        }
        let order = std::mem::take(&mut call.params.order_by);
        let mut arrays = Vec::new();
        for operand in call.params.args.clone().into_iter().chain(order.iter().map(|key| key.expr.clone())) {
            let column = Column::new_unqualified(format!("{} part {}", result.name, arrays.len()));
            call.params.args = vec![operand];
            calls.push(nodes::named(Expr::AggregateFunction(call.clone()), &column));
            arrays.push(column.into());
        }
        let options = order.iter().map(|key| SortOptions { descending: !key.asc, nulls_first: key.nulls_first });
        let in_order = InOrder(options.collect(), Signature::variadic_any(Volatility::Immutable));
        list.push(nodes::named(ScalarUDF::new_from_impl(in_order).call(arrays), result));
    }
    // A volatile filter would choose other rows for each array.
    if calls.len() == results.len()
        || aggregate.aggr_expr.iter().any(|call| nodes::any_part(call, nodes::is_volatile_call))
    {
        return Ok(None);
    }
    let gathered = nodes::aggregate(LogicalPlan::clone(&aggregate.input), aggregate.group_expr.clone(), calls)?;
    nodes::project(gathered, list).map(Some)
}
