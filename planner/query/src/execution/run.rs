//! Runs a bound plan, in a way that a cancel can stop.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use datafusion::common::tree_node::TreeNode;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use stardb_functions::long_work::spawn_until_cancelled;
use stardb_types::value::canonical;
use stardb_types::{Cause, OutputColumn, Result, Rows, batch_of, width};

use super::bounded::Attempt;
use super::direct::Direct;
use super::{bounded, compile, compile_optimised, subquery};
use crate::PlanContext;

type Batches = BoxStream<'static, Result<RecordBatch>>;

/// Starts a plan that gives these columns.
pub(crate) fn run(
    plan: LogicalPlan,
    columns: Vec<OutputColumn>,
    context: Arc<PlanContext>,
) -> BoxFuture<'static, Result<Rows>> {
    Box::pin(start(plan, columns, context))
}

async fn start(plan: LogicalPlan, columns: Vec<OutputColumn>, context: Arc<PlanContext>) -> Result<Rows> {
    let schema = OutputColumn::schema(&columns);
    let conform = move |arrays: &[ArrayRef], rows: usize| {
        let arrays = arrays.iter().zip(schema.fields());
        let arrays = arrays.map(|(array, field)| match array.data_type() == field.data_type() {
            true => Ok(array.clone()),
            false => Ok(arrow::compute::cast(&canonical(array)?.0, field.data_type())?),
        });
        batch_of(schema.clone(), arrays.collect::<Result<_>>()?, rows)
    };
    let plan = subquery::with_known_results(plan).await?;
    let is_streaming = is_streaming(&plan);
    let has_files = !is_streaming && context.runtime.spilling().is_some();
    let direct = match Direct::of(&plan, &context).and_then(|direct| direct.run(&context).transpose()) {
        Some(Ok((arrays, rows))) => return Ok(Rows::ready(columns, vec![conform(&arrays, rows)?])),
        Some(Err(error)) => Err(error),
        None => Ok(()),
    };
    let attempt = Attempt::in_memory(&context.runtime);
    let batches = if has_files {
        let started = match direct {
            Ok(()) => execute(plan.clone(), attempt.clone(), false, context.clone()).await,
            Err(error) => Err(error),
        };
        or_with_files(started, plan, attempt, context.clone())?
    } else {
        direct?;
        execute(plan, attempt, is_streaming, context.clone()).await?
    };
    let batches = batches.map(move |batch| {
        let batch = batch?;
        conform(batch.columns(), batch.num_rows())
    });
    Ok(Rows { columns, batches: until_cancelled(batches.boxed(), is_streaming, context) })
}

/// The batches of an attempt in memory. If that runs out of it before its first row, they are those of an attempt with
/// temporary files.
fn or_with_files(
    started: Result<Batches>,
    plan: LogicalPlan,
    mut attempt: Arc<Attempt>,
    context: Arc<PlanContext>,
) -> Result<Batches> {
    let mut batches = match started {
        Err(error) if error.cause == Cause::QueryMemory => futures::stream::iter([Err(error)]).boxed(),
        started => started?,
    };
    let chosen = async move {
        loop {
            let Some(first) = batches.next().await else { return Ok(futures::stream::empty().boxed()) };
            let is_out_of_memory = first.as_ref().is_err_and(|error| error.cause == Cause::QueryMemory);
            match is_out_of_memory.then(|| attempt.next(&context.runtime)).flatten() {
                Some(next) => attempt = next,
                None => return Result::<Batches>::Ok(futures::stream::iter([first]).chain(batches).boxed()),
            }
            drop(batches);
            batches = execute(plan.clone(), attempt.clone(), false, context.clone()).await?;
        }
    };
    Ok(futures::stream::once(chosen).try_flatten().boxed())
}

async fn execute(
    plan: LogicalPlan,
    attempt: Arc<Attempt>,
    is_streaming: bool,
    context: Arc<PlanContext>,
) -> Result<Batches> {
    let own = context.clone();
    let start = Box::pin(async move {
        let physical = bounded::guard(compile(plan, attempt.spills(), &own).await?, &own, &attempt)?;
        Ok(execute_stream(physical, attempt.task.clone())?.err_into().boxed())
    });
    run_step(is_streaming, &context, start).await
}

/// Runs a plan, and gives its whole result as one batch.
pub(crate) async fn whole_result(
    plan: LogicalPlan,
    columns: Vec<OutputColumn>,
    context: Arc<PlanContext>,
) -> Result<RecordBatch> {
    let reservation = context.runtime.memory.reservation("Result");
    let mut rows = run(plan, columns, context).await?;
    let mut batches = Vec::new();
    while let Some(batch) = rows.batches.try_next().await? {
        reservation.try_grow(2 * width::columns_bytes(batch.columns()))?;
        batches.push(batch);
    }
    Ok(arrow::compute::concat_batches(&OutputColumn::schema(&rows.columns), &batches)?)
}

/// The operators that a plan runs as, a line each.
pub(crate) async fn explain(plan: LogicalPlan, context: &Arc<PlanContext>) -> Result<Vec<String>> {
    let plan = subquery::with_known_results(plan).await?;
    if let Some(direct) = Direct::of(&plan, context) {
        return Ok(direct.describe());
    }
    let physical = compile(plan, false, context).await?;
    Ok(lines_of(physical.as_ref()))
}

/// A leaf may show lines of its own below it, each after a tab.
pub(super) fn lines_of(operators: &dyn ExecutionPlan) -> Vec<String> {
    let tree = DisplayableExecutionPlan::new(operators).indent(false).to_string();
    let mut indent = 0;
    let line = |line: &str| match line.strip_prefix('\t') {
        Some(below) => format!("{:indent$}  {below}", ""),
        None => {
            indent = line.len() - line.trim_start().len();
            line.to_owned()
        }
    };
    tree.lines().map(line).collect()
}

/// All rows of a plan, and the operators that have given them.
pub(super) struct ComputedRows {
    pub plan: Arc<dyn ExecutionPlan>,
    pub batches: Vec<RecordBatch>,
    pub memory: MemoryReservation,
}

/// Runs a part of an optimised plan in memory.
pub(super) async fn rows_of_optimised(plan: LogicalPlan, context: &Arc<PlanContext>) -> Result<ComputedRows> {
    let attempt = Attempt::in_memory(&context.runtime);
    let plan = Box::pin(compile_optimised(plan, false, context)).await?;
    let memory = context.runtime.memory.reservation("Join");
    let mut stream = execute_stream(bounded::guard(plan.clone(), context, &attempt)?, attempt.task.clone())?;
    let mut batches = Vec::new();
    while let Some(batch) = stream.try_next().await? {
        memory.try_grow(width::columns_bytes(batch.columns()))?;
        batches.push(batch);
    }
    Ok(ComputedRows { plan, batches, memory })
}

/// Whether a plan only passes rows on, and so never works long between two checks, as a sort does.
fn is_streaming(plan: &LogicalPlan) -> bool {
    use LogicalPlan::{EmptyRelation, Filter, Limit, Projection, SubqueryAlias, TableScan, Values};
    let holds_rows = plan.exists(|node| {
        Ok(match node {
            EmptyRelation(_) | Limit(_) | SubqueryAlias(_) | TableScan(_) | Values(_) => false,
            Filter(_) | Projection(_) => subquery::is_in(node),
            _ => !super::series::is_scan(node),
        })
    });
    matches!(holds_rows, Ok(false))
}

/// A step of a plan that is not streaming gets a task of its own, which a cancel need not wait for.
async fn run_step<T: Send + 'static>(
    is_streaming: bool,
    context: &PlanContext,
    step: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    match is_streaming {
        true => stardb_functions::until_cancelled(&context.eval.cancel, step).await,
        false => spawn_until_cancelled(&context.eval.cancel, step).await,
    }
}

/// Ends a stream with an error as soon as its statement is cancelled.
fn until_cancelled(batches: Batches, is_streaming: bool, context: Arc<PlanContext>) -> Batches {
    futures::stream::try_unfold((batches, context), move |(mut batches, context)| async move {
        let next = async move { Ok((batches.try_next().await?, batches)) };
        let (batch, batches) = run_step(is_streaming, &context, next).await?;
        Ok(batch.map(|batch| (batch, (batches, context))))
    })
    .boxed()
}
