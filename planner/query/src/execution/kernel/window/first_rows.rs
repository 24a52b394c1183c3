//! Finds a window of which a filter keeps only the first rows of each partition, as in `WHERE row_number <= 3`.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Filter, LogicalPlan, Operator, Window};

/// Gives a plan in place of a window, given the position of a call and the greatest value of it that is kept.
type Replace<'a> = &'a mut dyn FnMut(&Window, (usize, usize)) -> Option<LogicalPlan>;

/// The filter's input with such a window replaced.
pub fn with_first_rows(filter: &Filter, replace: Replace) -> Option<LogicalPlan> {
    split_conjunction(&filter.predicate).into_iter().find_map(|condition| {
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else { return None };
        let count = match (op, right.as_literal()?) {
            (Operator::Eq | Operator::LtEq, ScalarValue::Int64(Some(most))) => *most,
            (Operator::Lt, ScalarValue::Int64(Some(limit))) => limit.checked_sub(1)?,
            _ => return None,
        };
        below(&filter.input, position(left, &filter.input)?, count.try_into().ok()?, replace)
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

fn below(plan: &LogicalPlan, column: usize, count: usize, replace: Replace) -> Option<LogicalPlan> {
    let mut plan = plan.clone();
    let (column, input) = match &mut plan {
        LogicalPlan::Window(window) => {
            return replace(window, (column.checked_sub(window.input.schema().fields().len())?, count));
        }
        LogicalPlan::Projection(list) => (position(&list.expr[column], &list.input)?, &mut list.input),
        LogicalPlan::SubqueryAlias(alias) => (column, &mut alias.input),
        _ => return None,
    };
    *input = Arc::new(below(input, column, count, replace)?);
    Some(plan)
}
