//! UNION, INTERSECT and EXCEPT with PostgreSQL's types and, for ALL, its counts.

use std::sync::Arc;

use datafusion::common::{Column, JoinType, NullEquality};
use datafusion::functions_window::row_number::row_number;
use datafusion::logical_expr::{
    Expr, ExprFunctionExt, Join, LogicalPlan, LogicalPlanBuilder, Projection, Union, ident,
};
use stardb_functions::function::unify;
use stardb_types::Result;
use stardb_types::value::{Coercion, type_of};

use super::bind::{Binder, is_unknown};

/// The name of the column that numbers the copies of a row.
pub const COPY_NUMBER: &str = "\u{3}copy";

fn columns(plan: &LogicalPlan) -> Vec<Expr> {
    plan.schema().columns().into_iter().map(Expr::Column).collect()
}

/// The inputs with each column converted to the type that it has in common across them.
fn unified(inputs: &[Arc<LogicalPlan>], binder: &Binder) -> Result<Vec<Arc<LogicalPlan>>> {
    // A literal string or NULL in a select list takes the type of the other branches.
    let is_typed = |input: &LogicalPlan, position: usize| !matches!(input, LogicalPlan::Projection(list) if is_unknown(&list.expr[position].clone().unalias()));
    let types = (0..inputs[0].schema().fields().len()).map(|position| {
        let typed = inputs.iter().filter(|input| is_typed(input, position));
        let known =
            typed.map(|input| type_of(input.schema().field(position).data_type())).collect::<Result<Vec<_>>>()?;
        unify(known.iter().map(Some), "UNION")
    });
    let types = types.collect::<Result<Vec<_>>>()?;
    let convert = |input: &Arc<LogicalPlan>| {
        if input.schema().fields().iter().zip(&types).all(|(field, wanted)| *field.data_type() == wanted.arrow()) {
            return Ok(input.clone());
        }
        let converted = columns(input).into_iter().zip(&types).zip(input.schema().iter()).map(
            |((column, wanted), (qualifier, field))| {
                Ok(binder
                    .coerce(column, input.schema(), wanted, Coercion::Explicit)?
                    .alias_qualified(qualifier.cloned(), field.name()))
            },
        );
        Ok(Arc::new(LogicalPlan::Projection(Projection::try_new(converted.collect::<Result<_>>()?, input.clone())?)))
    };
    inputs.iter().map(convert).collect()
}

pub(super) fn union(union: &Union, binder: &Binder) -> Result<LogicalPlan> {
    Ok(LogicalPlan::Union(Union::try_new_with_loose_types(unified(&union.inputs, binder)?)?))
}

/// Whether a join is how DataFusion has planned INTERSECT or EXCEPT.
pub(super) fn is_one(join: &Join) -> bool {
    matches!(join.join_type, JoinType::LeftSemi | JoinType::LeftAnti)
        && join.null_equality == NullEquality::NullEqualsNull
}

/// Plans INTERSECT or EXCEPT anew. Numbering the copies of each row makes a bag a set.
pub(super) fn intersect_or_except(join: &Join, binder: &Binder) -> Result<LogicalPlan> {
    let sides = unified(&[join.left.clone(), join.right.clone()], binder)?;
    let is_set = matches!(*join.left, LogicalPlan::Distinct(_)) || super::equality::is_regrouped(&join.left);
    // Each side's values, and then the keys that they are matched by.
    let keyed = |side: &Arc<LogicalPlan>, prefix: &str| -> Result<(LogicalPlan, Vec<Column>)> {
        let values = columns(side);
        let mut builder = LogicalPlanBuilder::from(side.clone());
        let mut keys =
            values.iter().map(|value| binder.canonical(value.clone(), side.schema())).collect::<Result<Vec<_>>>()?;
        let mut all = if keys == values { Vec::new() } else { values };
        if !is_set {
            builder = builder.window([row_number().partition_by(keys.clone()).build()?.alias(COPY_NUMBER)])?;
            keys.push(ident(COPY_NUMBER));
        }
        let first_key = all.len();
        all.extend(keys);
        let named = all.into_iter().enumerate().map(|(position, expr)| expr.alias(format!("{prefix}{position}")));
        let plan = builder.project(named)?.build()?;
        let keys = plan.schema().columns().split_off(first_key);
        Ok((plan, keys))
    };
    let (left, left_keys) = keyed(&sides[0], "left")?;
    let (right, right_keys) = keyed(&sides[1], "right")?;
    let keys = (left_keys, right_keys);
    let kept = columns(&left);
    let named = kept
        .into_iter()
        .zip(join.left.schema().iter())
        .map(|(column, (qualifier, field))| column.alias_qualified(qualifier.cloned(), field.name()));
    Ok(LogicalPlanBuilder::from(left)
        .join_detailed(right, join.join_type, keys, None, NullEquality::NullEqualsNull)?
        .project(named)?
        .build()?)
}
