//! Runs a plain aggregate query without DataFusion's optimiser and operators.
//!
//! Such a query is one aggregate that the kernel can compute, or has no FROM. Above that there may only be ORDER BY, LIMIT,
//! and select lists that use our own functions.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::{SortColumn, SortOptions, lexsort_to_indices, take};
use datafusion::common::DFSchema;
use datafusion::logical_expr::{ColumnarValue, Expr, FetchType, LogicalPlan, SkipType};
use stardb_functions::function::{Call, Dependence};
use stardb_types::{Result, bail};

use super::kernel::{self, KernelJob};
use crate::PlanContext;

pub(crate) struct Direct<'a> {
    /// Without one there is a single row, of no columns.
    job: Option<KernelJob>,
    /// The plan nodes above the aggregate, from the root down.
    steps: Vec<&'a LogicalPlan>,
}

fn is_simple(expr: &Expr) -> bool {
    match (expr, Call::of(expr)) {
        (Expr::Column(_) | Expr::Literal(..), _) => true,
        (Expr::Alias(alias), _) => is_simple(&alias.expr),
        (_, Some((call, operands))) => call.dependence() != Dependence::Volatile && operands.iter().all(is_simple),
        _ => false,
    }
}

impl<'a> Direct<'a> {
    pub fn of(mut plan: &'a LogicalPlan, context: &PlanContext) -> Option<Self> {
        let mut steps = Vec::new();
        while context.eval.settings.is_on("star.use_indexes") {
            let input = match plan {
                LogicalPlan::Aggregate(aggregate) => {
                    return Some(Self { job: Some(kernel::recognise(aggregate, context)?), steps });
                }
                LogicalPlan::EmptyRelation(empty) if empty.produce_one_row => return Some(Self { job: None, steps }),
                LogicalPlan::Projection(list) if list.expr.iter().all(is_simple) => &list.input,
                LogicalPlan::Sort(sort) if sort.expr.iter().all(|key| is_simple(&key.expr)) => &sort.input,
                LogicalPlan::Limit(limit) if skip_and_fetch(plan).is_some() => &limit.input,
                _ => break,
            };
            steps.push(plan);
            plan = input;
        }
        None
    }

    pub fn describe(&self) -> Vec<String> {
        let names = self.steps.iter().rev().filter_map(|step| match step {
            LogicalPlan::Sort(_) => Some(", sort"),
            LogicalPlan::Limit(_) => Some(", limit"),
            _ => None,
        });
        match &self.job {
            Some(job) => {
                vec![format!("Direct: aggregate{}", names.collect::<String>()), format!("  {}", job.describe())]
            }
            None => vec!["Direct: one row".to_owned()],
        }
    }

    /// The result's columns, and its number of rows.
    pub fn run(&self, context: &PlanContext) -> Result<(Vec<ArrayRef>, usize)> {
        let (mut columns, mut rows) =
            match self.job.as_ref().map(KernelJob::run).transpose()?.map(RecordBatch::into_parts) {
                Some((_, columns, rows)) => (columns, rows),
                None => (Vec::new(), 1),
            };
        for step in self.steps.iter().rev() {
            let input = |schema| Input { schema, columns: &columns, rows, context };
            columns = match (step, skip_and_fetch(step)) {
                (LogicalPlan::Projection(list), _) => {
                    list.expr.iter().map(|expr| input(list.input.schema()).array(expr)).collect::<Result<_>>()?
                }
                (LogicalPlan::Sort(sort), _) => {
                    let keys = sort.expr.iter().map(|key| {
                        let options = Some(SortOptions { descending: !key.asc, nulls_first: key.nulls_first });
                        Ok(SortColumn { values: input(sort.input.schema()).array(&key.expr)?, options })
                    });
                    let order = lexsort_to_indices(&keys.collect::<Result<Vec<_>>>()?, sort.fetch)?;
                    rows = order.len();
                    columns.iter().map(|array| take(array, &order, None)).collect::<Result<_, _>>()?
                }
                (_, Some((skip, fetch))) => {
                    let skip = skip.min(rows);
                    rows = fetch.min(rows - skip);
                    columns.iter().map(|array| array.slice(skip, rows)).collect()
                }
                _ => bail!(InternalError, "the step cannot be run directly"),
            };
        }
        Ok((columns, rows))
    }
}

/// The constant OFFSET and LIMIT of a limit.
fn skip_and_fetch(plan: &LogicalPlan) -> Option<(usize, usize)> {
    let LogicalPlan::Limit(limit) = plan else { return None };
    match (limit.get_skip_type().ok()?, limit.get_fetch_type().ok()?) {
        (SkipType::Literal(skip), FetchType::Literal(fetch)) => Some((skip, fetch.unwrap_or(usize::MAX))),
        _ => None,
    }
}

struct Input<'a> {
    schema: &'a DFSchema,
    columns: &'a [ArrayRef],
    rows: usize,
    context: &'a PlanContext,
}

impl Input<'_> {
    fn array(&self, expr: &Expr) -> Result<ArrayRef> {
        Ok(self.value(expr)?.into_array(self.rows)?)
    }

    fn value(&self, expr: &Expr) -> Result<ColumnarValue> {
        Ok(match (expr, Call::of(expr)) {
            (Expr::Column(column), _) => self.columns[self.schema.index_of_column(column)?].clone().into(),
            (Expr::Literal(value, _), _) => value.clone().into(),
            (Expr::Alias(alias), _) => self.value(&alias.expr)?,
            (_, Some((call, operands))) => {
                let operands = operands.iter().map(|operand| self.value(operand)).collect::<Result<Vec<_>>>()?;
                call.evaluate_columns(&operands, self.rows, &self.context.eval)?.into()
            }
            _ => bail!(InternalError, "the expression cannot be evaluated directly"),
        })
    }
}
