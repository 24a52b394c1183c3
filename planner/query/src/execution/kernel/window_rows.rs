//! Finds a window of which a filter keeps only the first rows of each partition, as in `WHERE row_number <= 3`.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Filter, LogicalPlan, Operator, Window};

use super::selection::Selection;
use crate::PlanContext;

/// Gives the plan that reads a selection, with some names for its columns.
type Scan<'a> = &'a mut dyn FnMut(Selection, &DFSchema) -> Option<LogicalPlan>;

/// The filter's input, in which such a window reads only the rows that may be kept.
pub(super) fn with_first_rows(filter: &Filter, context: &PlanContext, scan: Scan) -> Option<LogicalPlan> {
    split_conjunction(&filter.predicate).into_iter().find_map(|condition| {
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else { return None };
        let count = match (op, right.as_literal()?) {
            (Operator::Eq | Operator::LtEq, ScalarValue::Int64(Some(most))) => *most,
            (Operator::Lt, ScalarValue::Int64(Some(limit))) => limit.checked_sub(1)?,
            _ => return None,
        };
        below(&filter.input, position(left, &filter.input)?, count.try_into().ok()?, context, scan)
    })
}

/// The position of the column of a plan that an expression is, perhaps as a bigint.
fn position(expr: &Expr, plan: &LogicalPlan) -> Option<usize> {
    match expr {
        Expr::Alias(alias) => position(&alias.expr, plan),
        Expr::Cast(cast) if *cast.field.data_type() == DataType::Int64 => position(&cast.expr, plan),
        _ => plan.schema().index_of_column(expr.try_as_col()?).ok(),
    }
}

/// The rows that a window needs for the results in which one of its columns is at most some count.
fn first_rows(window: &Window, column: usize, count: usize, context: &PlanContext) -> Option<Selection> {
    let counting = |call: &Expr| match call.clone().unalias() {
        Expr::WindowFunction(call) if matches!(call.fun.name(), "row_number" | "rank") => Some(call),
        _ => None,
    };
    let calls = window.window_expr.iter().map(counting).collect::<Option<Vec<_>>>()?;
    let call = calls.get(column.checked_sub(window.input.schema().fields().len())?)?;
    let keys = (&call.params.partition_by[..], &call.params.order_by[..]);
    calls.iter().all(|other| (&other.params.partition_by[..], &other.params.order_by[..]) == keys).then_some(())?;
    Selection::first_of_partitions(&window.input, keys, (count, call.fun.name() == "rank"), context)
}

fn below(plan: &LogicalPlan, column: usize, count: usize, context: &PlanContext, scan: Scan) -> Option<LogicalPlan> {
    let mut plan = plan.clone();
    match &mut plan {
        LogicalPlan::Window(window) => {
            window.input = Arc::new(scan(first_rows(window, column, count, context)?, window.input.schema())?);
        }
        LogicalPlan::Projection(list) => {
            list.input =
                Arc::new(below(&list.input, position(&list.expr[column], &list.input)?, count, context, scan)?);
        }
        LogicalPlan::SubqueryAlias(alias) => alias.input = Arc::new(below(&alias.input, column, count, context, scan)?),
        _ => return None,
    }
    Some(plan)
}
