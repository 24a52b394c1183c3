//! Takes `now()` out of the select list of an Rstream, so that the rest of the query can be incremental. The columns that
//! need it are computed when a result is built.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, TimestampMicrosecondArray};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, Limit, LogicalPlan, Projection, Sort, lit};
use stardb_query::PlanContext;
use stardb_query::execution::expression::numbered;
use stardb_query::execution::simplify::simplify;
use stardb_query::execution::subquery::Subquery;
use stardb_storage::{Micros, Type};
use stardb_types::{OutputColumn, Result};

use super::translate::types_of;
use super::{clock, not_incremental};
use crate::delta::Delta;
use crate::operators::Expressions;

/// Makes the columns of a result from those of its plan and the instant.
pub(crate) struct Stamping {
    pub plan_columns: Vec<OutputColumn>,
    columns: Expressions,
}

fn has_clock(expr: &Expr) -> Result<bool> {
    Ok(expr.exists(|part| Ok(clock::is_clock(part)))?)
}

/// An expression over the columns of a plan, with each of them replaced by what stands for it.
fn substituted(expr: Expr, plan: &LogicalPlan, values: &[Expr]) -> Result<Expr> {
    let replace = |part: Expr| match &part {
        Expr::Column(column) => Ok(Transformed::yes(values[plan.schema().index_of_column(column)?].clone())),
        _ => Ok(Transformed::no(part)),
    };
    Ok(expr.unalias().transform_up(replace)?.data)
}

/// The plan without the clock in its top select lists, and each of its columns as an expression over the new plan's.
fn without_clock(plan: &LogicalPlan) -> Result<(LogicalPlan, Vec<Expr>)> {
    let unchanged = || (plan.clone(), plan.schema().columns().into_iter().map(Expr::from).collect());
    Ok(match plan {
        LogicalPlan::Projection(list) => {
            let (input, below) = without_clock(&list.input)?;
            let mut kept = Vec::new();
            let mut values = Vec::new();
            for expr in &list.expr {
                let value = substituted(expr.clone(), &list.input, &below)?;
                let (computed, value) = match value {
                    timed if has_clock(&timed)? => {
                        (timed.column_refs().into_iter().cloned().map(Expr::from).collect(), timed)
                    }
                    column @ Expr::Column(_) => (vec![column.clone()], column),
                    other => {
                        let name = format!("{} before the clock", expr.schema_name());
                        (vec![other.alias(&name)], datafusion::logical_expr::ident(name))
                    }
                };
                computed.into_iter().for_each(|expr| kept.extend((!kept.contains(&expr)).then_some(expr)));
                values.push(value);
            }
            kept.extend(kept.is_empty().then(|| lit(true).alias("a row before the clock")));
            (LogicalPlan::Projection(Projection::try_new(kept, Arc::new(input))?), values)
        }
        LogicalPlan::Sort(sort) => {
            let (input, values) = without_clock(&sort.input)?;
            let mut keys = Vec::new();
            for key in &sort.expr {
                let value = substituted(key.expr.clone(), &sort.input, &values)?;
                // A key that is the same for all rows orders nothing.
                keys.extend((value.any_column_refs() || !has_clock(&value)?).then(|| key.with_expr(value)));
            }
            match keys.is_empty() {
                true if sort.fetch.is_none() => (input, values),
                _ => (LogicalPlan::Sort(Sort { expr: keys, input: Arc::new(input), fetch: sort.fetch }), values),
            }
        }
        LogicalPlan::Limit(limit) => {
            let (input, values) = without_clock(&limit.input)?;
            (LogicalPlan::Limit(Limit { input: Arc::new(input), ..limit.clone() }), values)
        }
        _ => unchanged(),
    })
}

/// Whether the select lists at the top of a plan read the clock.
fn is_stamped(plan: &LogicalPlan) -> Result<bool> {
    Ok(match plan {
        LogicalPlan::Projection(list) => {
            list.expr.iter().map(has_clock).collect::<Result<Vec<_>>>()?.contains(&true) || is_stamped(&list.input)?
        }
        LogicalPlan::Sort(Sort { input, .. }) | LogicalPlan::Limit(Limit { input, .. }) => is_stamped(input)?,
        _ => false,
    })
}

impl Stamping {
    pub(super) fn take_from(plan: LogicalPlan, context: &PlanContext) -> Result<(LogicalPlan, Option<Self>)> {
        if !is_stamped(&plan)? {
            return Ok((plan, None));
        }
        let (plan, values) = without_clock(&plan)?;
        let types = types_of(plan.schema())?;
        let positions = Vec::from_iter((0..types.len()).map(numbered));
        let positional = |value: Expr| {
            let timed = substituted(value, &plan, &positions)?.transform_up(|part| {
                Ok(if clock::is_clock(&part) { Transformed::yes(numbered(types.len())) } else { Transformed::no(part) })
            })?;
            timed.data.apply(|part| {
                match Subquery::of(part) {
                    Some(_) => not_incremental("a subquery beside the clock"),
                    None => clock::check(part),
                }?;
                Ok(TreeNodeRecursion::Continue)
            })?;
            simplify(timed.data)
        };
        let columns = values.into_iter().map(positional).collect::<Result<Vec<_>>>()?;
        let columns = Expressions::new(&columns, &[&types[..], &[Type::Timestamptz]].concat(), &context.runtime)?;
        let plan_columns = types.into_iter().map(|data_type| OutputColumn::new("", data_type)).collect();
        Ok((plan, Some(Self { plan_columns, columns })))
    }

    pub fn columns_at(&self, rows: &RecordBatch, instant: Micros) -> Result<Vec<ArrayRef>> {
        let instants =
            TimestampMicrosecondArray::from_value(instant, rows.num_rows()).with_data_type(Type::Timestamptz.arrow());
        let columns = [rows.columns(), &[Arc::new(instants) as ArrayRef]].concat();
        self.columns.evaluate_all(&Delta::of(columns, rows.num_rows(), 0, 1))
    }
}
