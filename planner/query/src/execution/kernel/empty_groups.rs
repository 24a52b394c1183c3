//! An aggregate of a table's left join with a stream, as that of their inner join and the groups that have no row.

use std::sync::Arc;

use datafusion::common::{Column, NullEquality};
use datafusion::logical_expr::{Aggregate, Expr, ExprSchemable, Join, JoinType, LogicalPlan, lit, when};
use stardb_functions::aggregate;
use stardb_functions::function::Call;
use stardb_types::Result;
use stardb_types::value::type_of;

use crate::execution::nodes;

/// Whether an expression is NULL for a row that has no partner on the right.
fn needs_partner(expr: &Expr, right: &LogicalPlan) -> bool {
    match (expr, Call::of(expr)) {
        (Expr::Column(column), _) => right.schema().has_column(column),
        (_, Some((call, operands))) => call.is_strict() && operands.iter().any(|operand| needs_partner(operand, right)),
        _ => false,
    }
}

/// The aggregate over the inner join, and the left side, if the keys are of that side and the functions pass over the
/// rows that have no partner.
pub(super) fn without_unmatched(aggregate: &Aggregate) -> Option<(Aggregate, &LogicalPlan)> {
    let mut input = &*aggregate.input;
    while let LogicalPlan::Projection(list) = input
        && list.expr.iter().all(|expr| expr.try_as_col().is_some())
    {
        input = &list.input;
    }
    let LogicalPlan::Join(join @ Join { join_type: JoinType::Left, .. }) = input else { return None };
    let is_left = |key: &Expr| key.column_refs().iter().all(|column| join.left.schema().has_column(column));
    let skips = |call: &Expr| matches!(call.clone().unalias(), Expr::AggregateFunction(call) if call.params.args.iter().any(|operand| needs_partner(operand, &join.right)));
    let applies = !aggregate.group_expr.is_empty()
        && aggregate.group_expr.iter().all(is_left)
        && aggregate.aggr_expr.iter().all(skips);
    let mut inner = aggregate.clone();
    inner.input = Arc::new(LogicalPlan::Join(Join { join_type: JoinType::Inner, ..join.clone() }));
    (applies && !nodes::is_volatile(&join.left)).then_some((inner, &*join.left))
}

/// Adds the groups of the left side that some results lack.
pub(super) fn with_empty_groups(
    aggregate: &Aggregate,
    left: &LogicalPlan,
    results: LogicalPlan,
) -> Result<LogicalPlan> {
    let columns = aggregate.schema.columns();
    let (keys, functions) = columns.split_at(aggregate.group_expr.len());
    let renamed = |column: &Column| Column::new_unqualified(format!("all {}", column.name));
    let own_keys = aggregate
        .group_expr
        .iter()
        .zip(keys)
        .map(|(key, column)| nodes::named(key.clone().unalias(), &renamed(column)));
    let groups = nodes::aggregate(left.clone(), own_keys.collect(), Vec::new())?;
    let pairs = keys.iter().map(|key| (renamed(key).into(), key.clone().into())).collect();
    let joined = nodes::join_on(groups, results, JoinType::Left, pairs, None, NullEquality::NullEqualsNull)?;
    let mut list = Vec::from_iter(keys.iter().map(|key| nodes::named(renamed(key).into(), key)));
    for (call, column) in aggregate.aggr_expr.iter().zip(functions) {
        let result = Expr::from(column.clone());
        let function =
            if let Expr::AggregateFunction(call) = call.clone().unalias() { aggregate::of(&call.func) } else { None };
        list.push(match function.map(|function| function.empty_result()).filter(|empty| !empty.is_null()) {
            Some(empty) => {
                let empty = lit(empty.to_scalar(&type_of(&result.get_type(&aggregate.schema)?)?)?);
                nodes::named(when(result.clone().is_null(), empty).otherwise(result)?, column)
            }
            None => result,
        });
    }
    nodes::project(LogicalPlan::Join(joined), list)
}
