//! Streams the rows of a `generate_series` of constants, which the binder plans as an array and its elements.

use std::sync::Arc;

use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use stardb_functions::function::Call;
use stardb_functions::scalar::series::{GENERATE_SERIES, Series};
use stardb_types::value::{ColumnBuilder, Value, element_type};
use stardb_types::{OutputColumn, Result, batch_of};

use super::kernel::MAX_ZONES;
use super::{nodes, simplify};
use crate::PlanContext;
use crate::scan::LeafSource;

const BATCH_ROWS: usize = 8192;

/// The call, its arguments and its column, if a node is the rows of one series and nothing else.
fn recognise(node: &LogicalPlan) -> Option<(&Call, &[Expr], &Column)> {
    let LogicalPlan::Unnest(unnest) = node else { return None };
    let LogicalPlan::Projection(list) = &*unnest.input else { return None };
    let ([Expr::Alias(array)], LogicalPlan::EmptyRelation(_)) = (list.expr.as_slice(), &*list.input) else {
        return None;
    };
    let (call, arguments) = Call::of(&array.expr).filter(|(call, _)| call.name() == GENERATE_SERIES)?;
    (!array.expr.is_volatile()).then_some((call, arguments, unnest.exec_columns.first()?))
}

pub(super) fn is_scan(node: &LogicalPlan) -> bool {
    recognise(node).is_some()
}

pub(super) fn rewrite(plan: LogicalPlan, context: &Arc<PlanContext>) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up(|node| {
        let Some((call, arguments, column)) = recognise(&node) else { return Ok(Transformed::no(node)) };
        let source = provider_as_source(Arc::new(source(call, arguments, column, context)?));
        let scan =
            LogicalPlanBuilder::scan(datafusion::common::TableReference::bare(&*column.name), source, None)?.build()?;
        let list = nodes::columns(&scan).into_iter().map(|value| nodes::named(value, column)).collect();
        Ok(Transformed::yes(nodes::project(scan, list)?))
    });
    Ok(rewritten?.data)
}

fn source(call: &Call, arguments: &[Expr], column: &Column, context: &Arc<PlanContext>) -> Result<LeafSource> {
    let values = arguments.iter().map(|argument| Value::of_scalar(&simplify::evaluate(argument)?));
    let series = Series::new(&values.collect::<Result<Vec<_>>>()?, &call.types, &context.eval.locale())?;
    let data_type = element_type(&call.returns).clone();
    let schema = OutputColumn::schema(&[OutputColumn::new(format!("{} values", column.name), data_type.clone())]);
    // A short series is held like a table, so that a grid of boxes made from it can be the zones of a join.
    let first: Vec<_> = series.clone().take(MAX_ZONES + 1).collect();
    let held = (first.len() <= MAX_ZONES).then(|| ColumnBuilder::collect(&data_type, first).ok()).flatten();
    let held = held.map(|values| batch_of(schema.clone(), vec![values.clone()], values.len())).transpose()?;
    let eval = context.eval.clone();
    let label = || format!("FunctionScan: {GENERATE_SERIES}");
    let mut leaf = LeafSource::new(label, schema.clone(), 1, BATCH_ROWS, move |_| {
        let mut series = series.clone().peekable();
        let schema = schema.clone();
        let data_type = data_type.clone();
        let eval = eval.clone();
        Box::new(std::iter::from_fn(move || {
            series.peek()?;
            let values = series.by_ref().take(BATCH_ROWS);
            let values = eval.check_cancelled().and_then(|()| ColumnBuilder::collect(&data_type, values));
            Some(values.and_then(|values| batch_of(schema.clone(), vec![values.clone()], values.len())))
        }))
    });
    leaf.batches = held.map(|batch| vec![batch]);
    Ok(leaf)
}
