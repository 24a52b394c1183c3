//! Makes conditions guard what follows them, as in `b <> 0 AND a / b > 1` and `sum(a / b) FILTER (WHERE b <> 0)`.
//!
//! DataFusion evaluates both sides of AND and OR over a whole batch, but a CASE only where needed.

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator, binary_expr, case, lit, when};
use stardb_functions::function::Call;
use stardb_types::Result;

use super::nodes;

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
        use LogicalPlan::{Aggregate, Filter, Join, Projection, Sort, Window};
        if matches!(node, Aggregate(_) | Filter(_) | Join(_) | Projection(_) | Sort(_) | Window(_)) {
            node = node.map_expressions(|expr| Ok(Transformed::yes(guarded_value(expr)?)))?.data;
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

/// Rewrites each AND and OR within an expression to short-circuit, and keeps false and NULL apart.
pub(super) fn guarded_value(expr: Expr) -> Result<Expr> {
    let rewritten = expr.transform_up(|part| match part {
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right })
            if nodes::can_fail(&right) && !nodes::is_large(&right) =>
        {
            let settling = op == Operator::Or;
            let after_null = binary_expr(lit(ScalarValue::Boolean(None)), op, *right.clone());
            let chosen =
                case(*left).when(lit(settling), lit(settling)).when(lit(!settling), *right).otherwise(after_null);
            chosen.map(Transformed::yes)
        }
        other => Ok(Transformed::no(other)),
    });
    Ok(rewritten?.data)
}
