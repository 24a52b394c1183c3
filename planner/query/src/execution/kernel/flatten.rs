//! Flattens the aliases, projections, filters and inner joins below an aggregate into scans and conditions.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, JoinType};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan};
use stardb_functions::function::{Call, Dependence};
use stardb_types::value::Value;

use crate::PlanContext;
use crate::opaque;

/// A cross product of scans, filtered by conditions. A column is qualified by the position of its scan.
#[derive(Default)]
pub(super) struct Flat<'a> {
    pub scans: Vec<&'a TableScan>,
    pub conditions: Vec<Expr>,
}

impl<'a> Flat<'a> {
    /// Adds a plan's scans and conditions, and returns the plan's columns as expressions over the scans.
    pub fn add(&mut self, plan: &'a LogicalPlan, context: &PlanContext) -> Option<Vec<Expr>> {
        match plan {
            LogicalPlan::TableScan(scan) if scan.fetch.is_none() && self.scans.len() < 2 => {
                let side = self.scans.len().to_string();
                let column = |name: &str| Expr::Column(Column::new(Some(side.as_str()), name));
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
                list.expr.iter().map(|expr| substitute(expr, list.input.schema(), &columns, context)).collect()
            }
            LogicalPlan::Filter(filter) => {
                let columns = self.add(&filter.input, context)?;
                let condition = substitute(&filter.predicate, filter.input.schema(), &columns, context)?;
                self.conditions.extend(split_conjunction_owned(condition));
                Some(columns)
            }
            LogicalPlan::Join(join) if join.join_type == JoinType::Inner && join.on.is_empty() => {
                let columns = [self.add(&join.left, context)?, self.add(&join.right, context)?].concat();
                if let Some(filter) = &join.filter {
                    self.conditions.extend(split_conjunction_owned(substitute(
                        filter,
                        &join.schema,
                        &columns,
                        context,
                    )?));
                }
                Some(columns)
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

/// Whether every column of an expression is from one scan.
pub(super) fn is_over(expr: &Expr, scan: usize) -> bool {
    let side = scan.to_string();
    expr.column_refs().iter().all(|column| column.relation.as_ref().is_some_and(|name| name.table() == side))
}
