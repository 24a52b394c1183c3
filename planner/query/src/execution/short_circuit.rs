//! Makes conditions guard what follows them, as in `b <> 0 AND a / b > 1` and `sum(a / b) FILTER (WHERE b <> 0)`.
//!
//! DataFusion evaluates both sides of AND and OR over a whole batch, but a CASE only where needed.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator, binary_expr, lit, when};
use stardb_functions::function::Call;
use stardb_types::Result;

pub(super) fn rewrite(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|mut node| {
        let condition = match &mut node {
            LogicalPlan::Filter(filter) => Some(&mut filter.predicate),
            LogicalPlan::Join(join) => join.filter.as_mut(),
            _ => None,
        };
        if let Some(condition) = condition {
            *condition = guarded(std::mem::take(condition))?;
        }
        Ok(Transformed::yes(node))
    });
    Ok(rewritten?.data)
}

/// Keeps an aggregate's arguments from being computed for the rows that its filter leaves out.
pub(crate) fn guard_arguments(arguments: &mut [Expr], filter: Option<&Expr>) -> Result<()> {
    let Some(filter) = filter.filter(|filter| !filter.is_volatile()) else { return Ok(()) };
    for argument in arguments {
        if argument.any_column_refs() && argument.exists(|part| Ok(Call::of(part).is_some()))? {
            *argument = when(filter.clone(), std::mem::take(argument)).end()?;
        }
    }
    Ok(())
}

/// Rewrites a condition to short-circuit, with CASE for each AND or OR whose right side can fail. The result is true
/// exactly when the given condition is.
pub fn guarded(condition: Expr) -> Result<Expr> {
    let Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) = condition else {
        return Ok(condition);
    };
    let can_fail = right.exists(|part| Ok(matches!(part, Expr::ScalarFunction(_))))?;
    let (left, right) = (guarded(*left)?, guarded(*right)?);
    Ok(match op {
        _ if !can_fail => binary_expr(left, op, right),
        Operator::And => when(left, right).otherwise(lit(false))?,
        _ => when(left, lit(true)).otherwise(right)?,
    })
}
