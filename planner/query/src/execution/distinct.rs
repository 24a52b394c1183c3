//! Removes the repeats for an aggregate with DISTINCT by grouping, which can use temporary files. The aggregate's own
//! set of values cannot.
//!
//! The input is read once for each such aggregate, and once for all the others. Each row says which of those it is for.

use arrow::datatypes::DataType;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr::expr::AggregateFunctionParams;
use datafusion::logical_expr::{Aggregate, Expr, ExprSchemable, LogicalPlan, lit};
use stardb_types::Result;

use super::nodes;

/// The branch of the aggregates that take every row.
const ALL_ROWS: u32 = 0;

/// A value that is computed of the input, and the one branch that has it unless all do.
struct Operand {
    expr: Expr,
    column: Column,
    branch: Option<u32>,
}

/// Whether DataFusion would make a set of values for each group, or a set of records, which takes far longer than a grouping.
pub(super) fn has_slow_sets(aggregate: &Aggregate) -> bool {
    let is_record = |operand: &Expr| matches!(operand.get_type(aggregate.input.schema()), Ok(DataType::Struct(_)));
    let has_set = |part: &Expr| match part {
        Expr::AggregateFunction(call) if call.params.distinct => {
            let is_plain = aggregate.group_expr.is_empty() || matches!(call.func.name(), "count" | "min" | "max");
            !is_plain || call.params.args.iter().any(is_record)
        }
        _ => false,
    };
    aggregate.aggr_expr.iter().any(|call| nodes::any_part(call, has_set))
}

pub(super) fn rewrite(plan: LogicalPlan, is_chosen: fn(&Aggregate) -> bool) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|node| {
        let grouped = match &node {
            LogicalPlan::Aggregate(aggregate) if is_chosen(aggregate) => with_groups(aggregate)?,
            _ => None,
        };
        Ok(grouped.map_or_else(|| Transformed::no(node), Transformed::yes))
    });
    Ok(rewritten?.data)
}

fn with_groups(aggregate: &Aggregate) -> Result<Option<LogicalPlan>> {
    let mut operands = Vec::new();
    let mut add = |expr: &Expr, branch: Option<u32>| {
        let column = Column::new_unqualified(format!("operand {}", operands.len()));
        operands.push(Operand { expr: expr.clone().unalias(), column: column.clone(), branch });
        Expr::from(column)
    };
    let tag = Column::new_unqualified("branch");
    let mut results = aggregate.schema.columns().into_iter();
    let keys = aggregate.group_expr.iter().zip(&mut results).map(|(key, column)| nodes::named(add(key, None), &column));
    let keys: Vec<_> = keys.collect();
    let mut branches = Vec::new();
    let mut calls = Vec::new();
    for ((call, column), number) in aggregate.aggr_expr.iter().zip(results).zip(1..) {
        let Expr::AggregateFunction(mut call) = call.clone().unalias() else { return Ok(None) };
        let AggregateFunctionParams { args, distinct, filter, order_by, null_treatment: _ } = &mut call.params;
        let has_variable = args.iter().any(|argument| argument.as_literal().is_none());
        let branch = if *distinct && has_variable { number } else { ALL_ROWS };
        *distinct &= branch == ALL_ROWS;
        let sort_keys = order_by.iter_mut().map(|key| &mut key.expr);
        for operand in args.iter_mut().chain(filter.as_deref_mut()).chain(sort_keys) {
            if operand.as_literal().is_none() {
                *operand = add(operand, Some(branch));
            }
        }
        let conditions = filter.take().map(|own| *own).into_iter().chain([Expr::from(tag.clone()).eq(lit(branch))]);
        *filter = nodes::all_of(conditions.collect()).map(Box::new);
        calls.push(nodes::named(Expr::AggregateFunction(call), &column));
        if !branches.contains(&branch) {
            branches.push(branch);
        }
    }
    let is_read_twice = branches.len() > 1 && nodes::is_volatile(&LogicalPlan::Aggregate(aggregate.clone()));
    if is_read_twice || branches.iter().all(|branch| *branch == ALL_ROWS) {
        return Ok(None);
    }
    let branches = branches.into_iter().map(|branch| rows_of(branch, &aggregate.input, &operands, &tag));
    nodes::aggregate(nodes::union_all(branches.collect::<Result<_>>()?)?, keys, calls).map(Some)
}

/// One branch's rows, with NULL for the operands of the others.
fn rows_of(branch: u32, input: &LogicalPlan, operands: &[Operand], tag: &Column) -> Result<LogicalPlan> {
    let is_own = |operand: &Operand| operand.branch.is_none_or(|own| own == branch);
    let own = operands.iter().filter(|operand| is_own(operand));
    let own = own.map(|operand| nodes::named(operand.expr.clone(), &operand.column));
    let mut rows = nodes::project(input.clone(), own.collect())?;
    if branch != ALL_ROWS {
        let keys = nodes::columns(&rows);
        rows = nodes::aggregate(rows, keys, Vec::new())?;
    }
    let mut list = vec![nodes::named(lit(branch), tag)];
    for operand in operands {
        let value = match is_own(operand) {
            true => operand.column.clone().into(),
            false => lit(ScalarValue::try_from(operand.expr.get_type(input.schema())?)?),
        };
        list.push(nodes::named(value, &operand.column));
    }
    nodes::project(rows, list)
}
