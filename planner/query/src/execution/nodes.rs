//! Builds and inspects the nodes of a logical plan, without the name resolution that DataFusion's builder adds.
//!
//! Every column of a bound statement has a name of its own, so a node needs no alias to keep its columns apart.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, JoinConstraint, JoinType, NullEquality, NullHandling, UnnestOptions};
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::functions_aggregate::first_last::first_value_udaf;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{
    Aggregate, EmptyRelation, Expr, Filter, Join, Limit, LogicalPlan, Projection, Sort, SortExpr, Union, Unnest, lit,
};
use stardb_functions::function::{Call, Dependence, Operation};
use stardb_types::value::{Coercion, type_of};
use stardb_types::{OutputColumn, Result};

use super::subquery::Subquery;

/// One row of no columns.
pub fn one_row() -> LogicalPlan {
    LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: true, schema: Arc::new(DFSchema::empty()) })
}

pub fn columns(plan: &LogicalPlan) -> Vec<Expr> {
    plan.schema().columns().into_iter().map(Expr::Column).collect()
}

/// The types of a plan's columns, with their positions for names.
pub fn numbered_columns(plan: &LogicalPlan) -> Result<Vec<OutputColumn>> {
    let fields = plan.schema().fields().iter().enumerate();
    fields.map(|(position, field)| Ok(OutputColumn::new(position.to_string(), type_of(field.data_type())?))).collect()
}

/// An expression of a node that gives this column.
pub fn named(expr: Expr, column: &Column) -> Expr {
    match expr.try_as_col() == Some(column) {
        true => expr,
        false => expr.alias_qualified(column.relation.clone(), &column.name),
    }
}

pub fn project(input: LogicalPlan, list: Vec<Expr>) -> Result<LogicalPlan> {
    let schema = input.schema();
    let is_column = |(position, expr): (usize, &Expr)| {
        expr.try_as_col().is_some_and(|column| {
            let (qualifier, field) = schema.qualified_field(position);
            column.relation.as_ref() == qualifier && column.name == *field.name()
        })
    };
    if list.len() == schema.fields().len() && list.iter().enumerate().all(is_column) {
        return Ok(input);
    }
    Ok(LogicalPlan::Projection(Projection::try_new(list, Arc::new(input))?))
}

/// A plan's columns, and then some more.
pub fn extend(input: LogicalPlan, more: impl IntoIterator<Item = Expr>) -> Result<LogicalPlan> {
    let list = columns(&input).into_iter().chain(more).collect();
    project(input, list)
}

pub fn filter(input: LogicalPlan, condition: Option<Expr>) -> Result<LogicalPlan> {
    match condition {
        Some(condition) => Ok(LogicalPlan::Filter(Filter::try_new(condition, Arc::new(input))?)),
        None => Ok(input),
    }
}

pub fn join(left: LogicalPlan, right: LogicalPlan, kind: JoinType, condition: Option<Expr>) -> Result<LogicalPlan> {
    // DataFusion takes a join without any condition for a cross join, whatever its kind.
    let condition = condition.or_else(|| (kind != JoinType::Inner).then(|| lit(true)));
    join_on(left, right, kind, Vec::new(), condition, NullEquality::NullEqualsNothing).map(LogicalPlan::Join)
}

pub fn join_on(
    left: LogicalPlan,
    right: LogicalPlan,
    kind: JoinType,
    keys: Vec<(Expr, Expr)>,
    condition: Option<Expr>,
    nulls: NullEquality,
) -> Result<Join> {
    Ok(Join::try_new(Arc::new(left), Arc::new(right), keys, condition, kind, JoinConstraint::On, nulls, false)?)
}

pub fn aggregate(input: LogicalPlan, keys: Vec<Expr>, functions: Vec<Expr>) -> Result<LogicalPlan> {
    Ok(LogicalPlan::Aggregate(Aggregate::try_new(Arc::new(input), keys, functions)?))
}

/// The rows of some plans that have the same columns.
pub fn union_all(mut branches: Vec<LogicalPlan>) -> Result<LogicalPlan> {
    if branches.len() == 1 {
        return Ok(branches.remove(0));
    }
    Ok(LogicalPlan::Union(Union::try_new_with_loose_types(branches.into_iter().map(Arc::new).collect())?))
}

pub fn count_rows() -> Expr {
    count_udaf().call(vec![lit(true)])
}

/// The aggregate that gives a value of the first row in some order.
pub fn first_value(value: Expr, order: Vec<SortExpr>) -> Expr {
    Expr::AggregateFunction(AggregateFunction::new_udf(first_value_udaf(), vec![value], false, None, order, None))
}

pub fn sort(input: LogicalPlan, order: Vec<SortExpr>) -> LogicalPlan {
    match order.is_empty() {
        true => input,
        false => LogicalPlan::Sort(Sort { expr: order, input: Arc::new(input), fetch: None }),
    }
}

pub fn limit(input: LogicalPlan, skip: Option<Expr>, fetch: Option<Expr>) -> LogicalPlan {
    LogicalPlan::Limit(Limit { skip: skip.map(Box::new), fetch: fetch.map(Box::new), input: Arc::new(input) })
}

/// Repeats each row for the elements of some of its arrays, side by side. A row whose arrays have no element stays, with
/// NULLs, only if `keeps_rows`.
pub fn unnest(input: LogicalPlan, arrays: Vec<Column>, keeps_rows: bool) -> Result<LogicalPlan> {
    let handling = if keeps_rows { NullHandling::PreserveAndExpandEmpty } else { NullHandling::Drop };
    let options = UnnestOptions::new().with_null_handling(handling);
    Ok(LogicalPlan::Unnest(Unnest::try_new(Arc::new(input), arrays, options)?))
}

/// A field of a record, by its position.
pub fn field_of(record: Expr, fields: &[(String, stardb_storage::Type)], position: usize) -> Expr {
    let name = stardb_storage::Type::arrow_field_name(position, &fields[position].0);
    datafusion::functions::core::expr_fn::get_field(record, name)
}

/// An expression with some of its columns, or references to outer ones, replaced.
pub fn substitute(expr: Expr, values: &HashMap<Column, Expr>) -> Result<Expr> {
    let replaced = expr.transform_up(|part| match &part {
        Expr::Column(column) | Expr::OuterReferenceColumn(_, column) if let Some(value) = values.get(column) => {
            Ok(Transformed::yes(value.clone()))
        }
        _ => Ok(Transformed::no(part)),
    });
    Ok(replaced?.data)
}

/// A plan with each part of each expression rewritten, from the leaves up. The rewrite must keep the parts' types.
pub fn rewrite_expressions(
    plan: LogicalPlan,
    mut rewrite: impl FnMut(Expr) -> Result<Transformed<Expr>>,
) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up(|node| node.map_expressions(|expr| expr.transform_up(|part| Ok(rewrite(part)?))));
    Ok(rewritten?.data)
}

/// Visits each part of each expression of a plan, but not the plans of its subqueries.
pub fn for_each_expression(plan: &LogicalPlan, mut visit: impl FnMut(&Expr)) {
    _ = plan.apply(|node| {
        node.apply_expressions(|expr| {
            expr.apply(|part| {
                visit(part);
                Ok(TreeNodeRecursion::Continue)
            })
        })
    });
}

/// Whether an expression has columns, and a plan has them all.
pub fn is_of(expr: &Expr, plan: &LogicalPlan) -> bool {
    expr.any_column_refs() && expr.column_refs().iter().all(|column| plan.schema().has_column(column))
}

/// Whether any part of an expression passes a test.
pub fn any_part(expr: &Expr, mut test: impl FnMut(&Expr) -> bool) -> bool {
    expr.exists(|part| Ok(test(part))).unwrap_or(true)
}

/// The references in a plan to the columns of enclosing queries, each once.
pub fn outer_references(plan: &LogicalPlan) -> Vec<(Column, Expr)> {
    let mut found: Vec<(Column, Expr)> = Vec::new();
    for_each_expression(plan, |part| {
        if let Expr::OuterReferenceColumn(_, column) = part
            && found.iter().all(|(known, _)| known != column)
        {
            found.push((column.clone(), part.clone()));
        }
    });
    found
}

/// Whether an expression, apart from its operands, may give another value or have an effect at each call.
pub fn is_volatile_call(expr: &Expr) -> bool {
    match (Call::of(expr), Subquery::of(expr)) {
        (Some((call, _)), _) => call.dependence() == Dependence::Volatile,
        (_, Some((subquery, _))) => subquery.is_volatile,
        _ => false,
    }
}

/// Whether an expression has a call that may refuse a value.
pub fn can_fail(expr: &Expr) -> bool {
    let widens =
        |call: &Call| matches!(call.operation, Operation::Cast(Coercion::Implicit)) && call.returns.is_number();
    any_part(expr, |part| {
        matches!(part, Expr::ScalarFunction(_)) && !Call::of(part).is_some_and(|(call, _)| widens(call))
    })
}

/// Marks a condition that stays where it is in a plan, and that no later condition passes if its error could show a value.
pub fn barrier(condition: Expr) -> Expr {
    condition.is_true().is_not_false()
}

pub fn is_barrier(condition: &Expr) -> bool {
    matches!(condition, Expr::IsNotFalse(inner) if matches!(**inner, Expr::IsTrue(_)))
}

pub fn is_volatile(plan: &LogicalPlan) -> bool {
    let mut is_volatile = false;
    for_each_expression(plan, |part| is_volatile |= is_volatile_call(part));
    is_volatile
}

/// Some conditions joined by AND or by OR, as a balanced tree.
pub fn balanced(mut conditions: Vec<Expr>, combine: fn(Expr, Expr) -> Expr) -> Option<Expr> {
    if conditions.len() < 2 {
        return conditions.pop();
    }
    let right = conditions.split_off(conditions.len() / 2);
    Some(combine(balanced(conditions, combine)?, balanced(right, combine)?))
}

pub fn all_of(conditions: Vec<Expr>) -> Option<Expr> {
    balanced(conditions, Expr::and)
}

/// Whether an expression is too large to be copied further.
pub fn is_large(expr: &Expr) -> bool {
    const MAX_PARTS: usize = 1000;
    let mut parts = 0;
    any_part(expr, |_| {
        parts += 1;
        parts > MAX_PARTS
    })
}
