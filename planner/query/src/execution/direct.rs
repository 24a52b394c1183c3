//! Runs a plain query without DataFusion's optimiser and operators, which cost more than such a query itself.
//!
//! Its rows come from one job of the [`kernel`], from a small table, its totals or one by key, or from nowhere. Above that there may only be
//! conditions, select lists, ORDER BY and LIMIT, and the elements of constant arrays.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, new_empty_array, new_null_array};
use arrow::compute::{SortColumn, SortOptions, concat, concat_batches, filter, lexsort_to_indices, take_arrays};
use datafusion::common::NullHandling;
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Expr, FetchType, JoinType, LogicalPlan, SkipType, Unnest};
use stardb_types::{Cause, Result, bail};

use super::evaluate::{Evaluator, is_portable};
use super::kernel::{self, KernelJob, Selection};
use super::totals::Totals;
use crate::PlanContext;
use crate::scan::LeafSource;

/// Longer arrays are left to the general plan.
const MAX_ELEMENTS: usize = 1 << 17;

/// So is a table with more rows, or more bytes.
const FEW_ROWS: usize = 1024;
const FEW_BYTES: usize = 256 << 10;

/// Some columns, and their number of rows.
type Columns = (Vec<ArrayRef>, usize);

enum Source<'a> {
    Aggregate(KernelJob),
    Selection(Selection),
    Totals(Totals<'a>),
    /// A few rows, and what EXPLAIN calls them.
    Row(Columns, &'static str),
}

pub(crate) struct Direct<'a> {
    source: Source<'a>,
    /// The plan nodes above the source from the root down, each with how many of its rows are wanted.
    steps: Vec<(&'a LogicalPlan, Option<usize>)>,
}

/// The row of a plan that is known to have at most one, if some conditions hold for it.
fn single_row(plan: &LogicalPlan, conditions: &[Expr]) -> Option<Columns> {
    match plan {
        LogicalPlan::EmptyRelation(empty) if empty.produce_one_row => Some((Vec::new(), 1)),
        LogicalPlan::TableScan(scan) if scan.projection.is_none() && scan.filters.is_empty() => {
            let leaf = LeafSource::of(scan)?;
            match leaf.by_key(conditions).or_else(|| leaf.batches.clone())?.as_slice() {
                [] => {
                    Some((plan.schema().fields().iter().map(|field| new_empty_array(field.data_type())).collect(), 0))
                }
                [row] if row.num_rows() <= 1 => Some((row.columns().to_vec(), row.num_rows())),
                _ => None,
            }
        }
        LogicalPlan::Join(join) if join.join_type == JoinType::Inner && join.on.is_empty() && join.filter.is_none() => {
            let (left, right) = single_row(&join.left, &[]).zip(single_row(&join.right, &[]))?;
            let rows = left.1.min(right.1);
            Some((left.0.iter().chain(&right.0).map(|array| array.slice(0, rows)).collect(), rows))
        }
        _ => None,
    }
}

/// The rows of a small table.
fn few_rows(plan: &LogicalPlan) -> Option<Columns> {
    let LogicalPlan::TableScan(scan) = plan else { return None };
    let is_small =
        |leaf: &&LeafSource| leaf.table().is_some_and(|table| table.rows() <= FEW_ROWS && table.bytes() <= FEW_BYTES);
    let leaf =
        LeafSource::of(scan).filter(is_small).filter(|_| scan.projection.is_none() && scan.filters.is_empty())?;
    let (_, columns, rows) = concat_batches(plan.schema().inner(), &leaf.all_batches()?).ok()?.into_parts();
    Some((columns, rows))
}

/// Whether a node gives just the elements of some arrays that need no rows.
fn spreads_constants(step: &Unnest) -> bool {
    let mut input = &*step.input;
    while let LogicalPlan::Projection(list) = input {
        input = &list.input;
    }
    matches!(input, LogicalPlan::EmptyRelation(_))
        && step.exec_columns.len() == step.schema.fields().len()
        && step.options.null_handling == NullHandling::Drop
}

/// The elements of one row's arrays side by side, with NULLs after the shorter ones.
fn elements_of(arrays: &[ArrayRef]) -> Result<Columns> {
    let elements = |array: &ArrayRef| {
        let list = array.as_list::<i32>();
        if list.is_empty() || list.is_null(0) { list.values().slice(0, 0) } else { list.value(0) }
    };
    let columns = Vec::from_iter(arrays.iter().map(elements));
    let rows = columns.iter().map(|column| column.len()).max().unwrap_or(0);
    let padded = |column: ArrayRef| match rows - column.len() {
        0 => Ok(column),
        missing => concat(&[&column, &new_null_array(column.data_type(), missing)]),
    };
    Ok((columns.into_iter().map(padded).collect::<Result<_, _>>()?, rows))
}

impl<'a> Direct<'a> {
    pub fn of(mut plan: &'a LogicalPlan, context: &PlanContext) -> Option<Self> {
        let mut steps = Vec::new();
        let mut wanted = None;
        let mut conditions = Vec::new();
        let mut may_be_scan = true;
        if !context.eval.settings.is_on("star.use_indexes") {
            return None;
        }
        let source = loop {
            if let Some(row) = single_row(plan, &std::mem::take(&mut conditions)) {
                break Source::Row(
                    row,
                    if matches!(plan, LogicalPlan::TableScan(_)) { "row by key" } else { "one row" },
                );
            }
            if let Some(rows) = few_rows(plan) {
                break Source::Row(rows, "small table");
            }
            if std::mem::take(&mut may_be_scan)
                && let Some(rows) = Selection::few(plan, wanted, context)
            {
                break Source::Selection(rows);
            }
            steps.push((plan, wanted));
            plan = match plan {
                LogicalPlan::Aggregate(aggregate) => {
                    steps.pop();
                    break match kernel::recognise(aggregate, context) {
                        Some(job) => Source::Aggregate(job),
                        None if let Some(totals) = Totals::of(aggregate) => Source::Totals(totals),
                        None => Source::Selection(
                            Selection::first_of_each(aggregate, context).filter(|(_, is_all)| *is_all)?.0,
                        ),
                    };
                }
                LogicalPlan::SubqueryAlias(alias) => &alias.input,
                LogicalPlan::Projection(list) if list.expr.iter().all(is_portable) => &list.input,
                LogicalPlan::Unnest(step) if spreads_constants(step) && !super::series::is_scan(plan) => &step.input,
                LogicalPlan::Filter(step) if is_portable(&step.predicate) => {
                    conditions = split_conjunction_owned(step.predicate.clone());
                    wanted = None;
                    &step.input
                }
                LogicalPlan::Sort(sort) if sort.expr.iter().all(|key| is_portable(&key.expr)) => {
                    if let Some(rows) =
                        wanted.take().and_then(|count| Selection::first(&sort.input, &sort.expr, count, context))
                    {
                        break Source::Selection(rows);
                    }
                    may_be_scan = true;
                    &sort.input
                }
                LogicalPlan::Limit(limit) => {
                    let (skip, fetch) = skip_and_fetch(plan)?;
                    wanted =
                        skip.checked_add(fetch.min(wanted.unwrap_or(usize::MAX))).filter(|count| *count < usize::MAX);
                    may_be_scan = true;
                    &limit.input
                }
                _ => return None,
            };
        };
        Some(Self { source, steps })
    }

    pub fn describe(&self) -> Vec<String> {
        let names = self.steps.iter().rev().filter_map(|(step, _)| match step {
            LogicalPlan::Sort(_) => Some(", sort"),
            LogicalPlan::Limit(_) => Some(", limit"),
            _ => None,
        });
        let (kind, line) = match &self.source {
            Source::Aggregate(job) => ("aggregate", job.describe()),
            Source::Selection(rows) => ("rows", rows.describe()),
            Source::Totals(_) => return vec!["Direct: totals of a small table".to_owned()],
            Source::Row(..) if self.has_elements() => return vec!["Direct: elements".to_owned()],
            Source::Row(_, name) => return vec![format!("Direct: {name}")],
        };
        vec![format!("Direct: {kind}{}", names.collect::<String>()), format!("  {line}")]
    }

    /// The result, unless it is better left to the general plan.
    pub fn run(&self, context: &PlanContext) -> Result<Option<Columns>> {
        let columns = |rows: RecordBatch| {
            let (_, columns, rows) = rows.into_parts();
            (columns, rows)
        };
        match &self.source {
            Source::Row(row, _) => match self.finish(row.clone(), context) {
                Err(error) if error.cause != Cause::Cancelled && (row.1 > 1 || self.has_elements()) => Ok(None),
                outcome => outcome.map(Some),
            },
            Source::Totals(totals) => match totals.run(context).and_then(|row| self.finish((row, 1), context)) {
                Err(error) if error.cause != Cause::Cancelled => Ok(None),
                outcome => outcome.map(Some),
            },
            Source::Aggregate(job) => self.finish(columns(job.run()?), context).map(Some),
            Source::Selection(selection) => {
                let memory = context.runtime.memory.reservation("Selection");
                let finish = |rows: RecordBatch| self.finish(columns(rows), context);
                match selection.run(&memory).and_then(|rows| rows.map(finish).transpose()) {
                    // The general plan works in smaller batches, and gives the rows that come before an error.
                    Err(error) if error.cause == Cause::Other && selection.is_tentative() => Ok(None),
                    outcome => outcome,
                }
            }
        }
    }

    fn has_elements(&self) -> bool {
        self.steps.iter().any(|(step, _)| matches!(step, LogicalPlan::Unnest(_)))
    }

    fn finish(&self, (mut columns, mut rows): Columns, context: &PlanContext) -> Result<Columns> {
        for (step, wanted) in self.steps.iter().rev() {
            let schema = step.inputs()[0].schema();
            let column = |column: &_| Ok(ArrayRef::clone(&columns[schema.index_of_column(column)?]));
            let input = Evaluator { column: &column, rows, context };
            columns = match (step, skip_and_fetch(step)) {
                (LogicalPlan::SubqueryAlias(_), _) => continue,
                (LogicalPlan::Unnest(_), _) => {
                    (columns, rows) = elements_of(&columns)?;
                    if rows > MAX_ELEMENTS {
                        bail!(ProgramLimitExceeded, "so many elements are better taken in batches");
                    }
                    continue;
                }
                (LogicalPlan::Projection(list), _) => {
                    list.expr.iter().map(|expr| input.array(expr)).collect::<Result<_>>()?
                }
                (LogicalPlan::Filter(step), _) => {
                    let passed =
                        arrow::compute::cast(&input.array(&step.predicate)?, &arrow::datatypes::DataType::Boolean)?;
                    rows = passed.as_boolean().true_count();
                    columns.iter().map(|array| filter(array, passed.as_boolean())).collect::<Result<_, _>>()?
                }
                (LogicalPlan::Sort(sort), _) => {
                    let keys = sort.expr.iter().map(|key| {
                        let options = Some(SortOptions { descending: !key.asc, nulls_first: key.nulls_first });
                        Ok(SortColumn { values: input.array(&key.expr)?, options })
                    });
                    let order = lexsort_to_indices(&keys.collect::<Result<Vec<_>>>()?, sort.fetch.or(*wanted))?;
                    rows = order.len();
                    take_arrays(&columns, &order, None)?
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
