//! Makes values that are equal but spelt differently, such as a day and 24 hours, one group or partition.

use std::sync::Arc;

use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{
    Aggregate, Distinct, Expr, ExprSchemable, GroupingSet, Join, JoinConstraint, LogicalPlan, LogicalPlanBuilder, when,
};
use stardb_functions::scalar::array::CANONICAL;
use stardb_storage::Type;
use stardb_types::Result;
use stardb_types::value::{Coercion, type_of};

use super::bind::Binder;

const SPELLING: &str = "\u{3}spelling";

pub(super) fn type_with_spellings(expr: &Expr, schema: &DFSchema) -> Option<Type> {
    let data_type = type_of(&expr.get_type(schema).ok()?).ok()?;
    let element = stardb_types::value::element_type(&data_type);
    matches!(element, Type::Interval | Type::Jsonb).then_some(data_type)
}

/// Whether a plan is what [`Binder::group_equals`] has made of a DISTINCT.
pub(super) fn is_regrouped(plan: &LogicalPlan) -> bool {
    let LogicalPlan::Projection(list) = plan else { return false };
    let LogicalPlan::Aggregate(all) = &*list.input else { return false };
    let is_spelling = |expr: &Expr| matches!(expr, Expr::Alias(alias) if alias.name.starts_with(SPELLING));
    !all.aggr_expr.is_empty() && all.aggr_expr.iter().all(is_spelling)
}

impl Binder<'_> {
    /// An expression whose values are equal only if they are the same.
    pub(super) fn canonical(&self, expr: Expr, schema: &DFSchema) -> Result<Expr> {
        match type_with_spellings(&expr, schema) {
            Some(_) => self.resolved(CANONICAL, vec![expr], schema),
            None => Ok(expr),
        }
    }

    /// Makes the keys of USING or NATURAL match whatever their spelling.
    pub(super) fn join_equals(&self, mut join: Join) -> Result<Join> {
        for (left, right) in &mut join.on {
            if type_with_spellings(left, join.left.schema()).is_some() {
                *left = self.canonical(std::mem::take(left), join.left.schema())?;
                *right = self.canonical(std::mem::take(right), join.right.schema())?;
                join.join_constraint = JoinConstraint::On;
            }
        }
        Ok(join)
    }

    /// Plans DISTINCT or GROUP BY anew if a key has spellings. A group shows the least of those that its rows have.
    pub(super) fn group_equals(&self, node: LogicalPlan) -> Result<LogicalPlan> {
        let (input, keys, aggregates) = match &node {
            LogicalPlan::Aggregate(all) => (&all.input, all.group_expr.clone(), all.aggr_expr.clone()),
            LogicalPlan::Distinct(Distinct::All(input)) => {
                (input, input.schema().columns().into_iter().map(Expr::Column).collect(), Vec::new())
            }
            _ => return Ok(node),
        };
        let schema = input.schema();
        let single_keys = keys.iter().flat_map(|key| match key {
            Expr::GroupingSet(sets) => sets.distinct_expr(),
            key => vec![key],
        });
        let spelt = single_keys
            .enumerate()
            .filter_map(|(position, key)| Some((position, key, type_with_spellings(key, schema)?)));
        let spelt: Vec<_> = spelt.collect();
        if spelt.is_empty() {
            return Ok(node);
        }
        let named =
            |key: Expr| match spelt.iter().find(|(_, spelt, _)| (*spelt).clone().unalias() == key.clone().unalias()) {
                Some((position, ..)) => Ok(self.canonical(key.unalias(), schema)?.alias(format!("\u{3}key{position}"))),
                None => Ok(key),
            };
        let all_named = |keys: Vec<Expr>| keys.into_iter().map(named).collect::<Result<Vec<_>>>();
        let new_keys = keys.iter().cloned().map(|key| {
            Ok(Expr::GroupingSet(match key {
                Expr::GroupingSet(GroupingSet::Rollup(keys)) => GroupingSet::Rollup(all_named(keys)?),
                Expr::GroupingSet(GroupingSet::Cube(keys)) => GroupingSet::Cube(all_named(keys)?),
                Expr::GroupingSet(GroupingSet::GroupingSets(sets)) => {
                    GroupingSet::GroupingSets(sets.into_iter().map(all_named).collect::<Result<_>>()?)
                }
                key => return named(key),
            }))
        });
        let new_keys = new_keys.collect::<Result<Vec<_>>>()?;
        let follow_keys = |aggregate: Expr| {
            let followed = aggregate.transform_down(|expr| match expr {
                Expr::AggregateFunction(mut call) if call.func.name() == "grouping" => {
                    call.params.args = all_named(call.params.args)?;
                    Ok(Transformed::yes(Expr::AggregateFunction(call)))
                }
                other => Ok(Transformed::no(other)),
            });
            Ok(followed?.data)
        };
        let spellings = spelt.iter().map(|(position, key, _)| {
            let text = self.coerce((*key).clone().unalias(), schema, &Type::Text, Coercion::Explicit)?;
            Ok(datafusion::functions_aggregate::min_max::min_udaf()
                .call(vec![text])
                .alias(format!("{SPELLING}{position}")))
        });
        let aggregates = aggregates.into_iter().map(follow_keys).chain(spellings).collect::<Result<_>>()?;
        let grouped = LogicalPlan::Aggregate(Aggregate::try_new(Arc::clone(input), new_keys, aggregates)?);
        let mut columns: Vec<_> = grouped.schema().columns().into_iter().map(Expr::Column).collect();
        for ((position, _, data_type), spelling) in spelt.iter().zip(columns.split_off(node.schema().fields().len())) {
            // A key is NULL in the grouping sets that leave it out.
            let value = self.coerce(spelling, grouped.schema(), data_type, Coercion::Explicit)?;
            columns[*position] = when(columns[*position].clone().is_not_null(), value).end()?;
        }
        let named = columns.into_iter().zip(node.schema().iter());
        let named = named
            .filter(|(_, (_, field))| field.name() != Aggregate::INTERNAL_GROUPING_ID)
            .map(|(column, (qualifier, field))| column.alias_qualified(qualifier.cloned(), field.name()));
        Ok(LogicalPlanBuilder::from(grouped).project(named)?.build()?)
    }
}
