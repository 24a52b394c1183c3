//! Flattens the aliases, projections, filters and joins below a node into scans and conditions.

use std::collections::BTreeMap;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, JoinType, NullEquality, TableReference};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan};
use stardb_functions::function::{Call, Dependence};
use stardb_types::value::Value;

use crate::PlanContext;
use crate::execution::nodes;
use crate::opaque;

const MAX_SCANS: usize = 8;

/// A cross product of scans, filtered by conditions. A column is qualified by the position of its scan.
#[derive(Default)]
pub(super) struct Flat<'a> {
    pub scans: Vec<&'a TableScan>,
    pub conditions: Vec<Expr>,
    /// Each scan that is the right side of a left, semi or anti join, with that join's kind and conditions.
    pub one_sided: BTreeMap<usize, (JoinType, Vec<Expr>)>,
}

impl<'a> Flat<'a> {
    /// Adds a plan's scans and conditions, and returns the plan's columns as expressions over the scans.
    pub fn add(&mut self, plan: &'a LogicalPlan, context: &PlanContext) -> Option<Vec<Expr>> {
        match plan {
            LogicalPlan::TableScan(scan) if scan.fetch.is_none() && self.scans.len() < MAX_SCANS => {
                let side = TableReference::bare(self.scans.len().to_string());
                let column = |name: &str| Expr::Column(Column::new(Some(side.clone()), name));
                for filter in &scan.filters {
                    let renamed = filter.clone().transform_up(|part| match part.try_as_col() {
                        Some(found) => Ok(Transformed::yes(column(&found.name))),
                        None => Ok(Transformed::no(part)),
                    });
                    self.conditions.push(renamed.ok()?.data);
                }
                self.scans.push(scan);
                Some(scan.projected_schema.fields().iter().map(|field| column(field.name())).collect())
            }
            LogicalPlan::SubqueryAlias(alias) => self.add(&alias.input, context),
            LogicalPlan::Projection(list) => {
                let columns = self.add(&list.input, context)?;
                // An expression may double in size at each select list.
                let inlined = |expr| {
                    substitute(expr, list.input.schema(), &columns, context).filter(|expr| !nodes::is_large(expr))
                };
                list.expr.iter().map(inlined).collect()
            }
            LogicalPlan::Filter(filter) => {
                let columns = self.add(&filter.input, context)?;
                let condition = substitute(&filter.predicate, filter.input.schema(), &columns, context)?;
                self.conditions.extend(split_conjunction_owned(condition));
                Some(columns)
            }
            LogicalPlan::Join(join) if join.null_equality == NullEquality::NullEqualsNothing && !join.null_aware => {
                let (first, second, kind) = match join.join_type {
                    JoinType::Inner | JoinType::Left | JoinType::LeftSemi | JoinType::LeftAnti => {
                        (&join.left, &join.right, join.join_type)
                    }
                    JoinType::RightSemi | JoinType::RightAnti => (&join.right, &join.left, join.join_type.swap()),
                    _ => return None,
                };
                let left = self.add(first, context)?;
                let (own, side) = (self.conditions.len(), self.scans.len());
                let right = self.add(second, context)?;
                let are_columns = right.iter().all(|column| column.try_as_col().is_some());
                let mut columns = [left, right].concat();
                let schema = first.schema().join(second.schema()).ok()?;
                let equalities = join.on.iter().map(|(left, right)| left.clone().eq(right.clone()));
                for condition in equalities.chain(join.filter.clone()) {
                    self.conditions
                        .extend(split_conjunction_owned(substitute(&condition, &schema, &columns, context)?));
                }
                if kind != JoinType::Inner {
                    (self.scans.len() == side + 1).then_some(())?;
                    self.one_sided.insert(side, (kind, self.conditions.split_off(own)));
                }
                columns.truncate(join.schema.fields().len());
                (are_columns || kind != JoinType::Left).then_some(columns)
            }
            _ => None,
        }
    }
}

/// An expression with its columns replaced, its aliases removed and its constants folded.
pub(super) fn substitute(expr: &Expr, schema: &DFSchema, columns: &[Expr], context: &PlanContext) -> Option<Expr> {
    let substituted = expr.clone().transform_up(|part| {
        Ok(match part {
            Expr::Column(column) => Transformed::yes(columns[schema.index_of_column(&column)?].clone()),
            Expr::Alias(alias) => Transformed::yes(*alias.expr),
            part => constant(&part, context).map_or(Transformed::no(part), Transformed::yes),
        })
    });
    Some(substituted.ok()?.data)
}

fn constant(expr: &Expr, context: &PlanContext) -> Option<Expr> {
    if let Some(value) = opaque::value_of(expr) {
        return Some(Expr::Literal(value.clone(), None));
    }
    let (call, operands) = Call::of(expr).filter(|(call, _)| call.dependence() != Dependence::Volatile)?;
    let values = operands.iter().map(|operand| Value::of_scalar(operand.as_literal()?).ok());
    let value = call.evaluate(&values.collect::<Option<Vec<_>>>()?, &context.eval).ok()?;
    Some(Expr::Literal(value.to_scalar(&call.returns).ok()?, None))
}

/// The positions of the scans that an expression has columns of.
pub(super) fn scans_of(expr: &Expr) -> impl Iterator<Item = Option<usize>> {
    expr.column_refs().into_iter().map(|column| column.relation.as_ref()?.table().parse().ok())
}

/// Whether every column of an expression is from one scan.
pub(super) fn is_over(expr: &Expr, scan: usize) -> bool {
    scans_of(expr).all(|own| own == Some(scan))
}
