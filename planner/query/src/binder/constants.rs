//! Fails on a bad constant even where no row would meet it, as PostgreSQL does.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, Operator};
use stardb_functions::function::{Call, Dependence};
use stardb_types::Result;

use super::formula::Formula;
use crate::PlanContext;

pub(super) fn check(expr: &Expr, context: &PlanContext) -> Result<()> {
    let is_constant = |expr: &Expr| !expr.any_column_refs();
    expr.apply(|part| {
        // A constant condition may decide that the rest is never evaluated.
        let is_guarded = match part {
            Expr::Case(case) => case.when_then_expr.iter().any(|(condition, _)| is_constant(condition)),
            Expr::BinaryExpr(both) if matches!(both.op, Operator::And | Operator::Or) => is_constant(&both.left),
            Expr::ScalarFunction(call) if call.name() == "coalesce" => call.args.iter().rev().skip(1).any(is_constant),
            _ => false,
        };
        // A shape is left out, since it is costly to make twice.
        let is_plain = |call: &Call| call.dependence() == Dependence::Nothing && !call.returns.is_spatial();
        if Call::of(part).is_some()
            && !part.exists(|inner| Ok(Call::of(inner).is_some_and(|(call, _)| !is_plain(call))))?
            && let Some(formula) = Formula::of_bound(part, &|_| None)
        {
            formula.evaluate(&[], context)?;
            return Ok(TreeNodeRecursion::Jump);
        }
        Ok(if is_guarded { TreeNodeRecursion::Jump } else { TreeNodeRecursion::Continue })
    })?;
    Ok(())
}
