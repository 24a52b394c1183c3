//! From a query's syntax tree to a [`Plan`], whose names and types are settled.
//!
//! 1. [`rewrite`] turns literals, casts and special forms into calls, so that DataFusion decides
//!    none of their types, and [`select`] handles what depends on the FROM clause.
//! 2. DataFusion resolves names against [`provider`] and builds a plan, unless one of the [`templates`] has it.
//! 3. [`bind`] chooses overloads and inserts PostgreSQL's implicit casts.
//! 4. [`Plan::run`] hands the plan to [`execution`]. A subquery that cannot be a join is run for each row by [`apply`].

mod apply;
mod bind;
mod constants;
pub mod equality;
mod expansion;
mod forms;
mod formula;
mod lookups;
mod percentile;
mod provider;
mod rewrite;
pub mod scalar;
mod select;
mod series;
mod set_operation;
mod templates;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::Field;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use stardb_functions::long_work::spawn_until_cancelled;
use stardb_syntax::ast;
use stardb_types::value::{canonical, type_of};
use stardb_types::{Code, OutputColumn, Result, Rows, batch_of, width};

pub use self::forms::cast_to;
pub use self::formula::Formula;
pub use self::provider::{Local, ROW_ID, with_ids};
pub use self::select::output_name;
pub use self::set_operation::COPY_NUMBER;
use crate::PlanContext;
use crate::execution::direct::Direct;
use crate::execution::{self, bounded};

/// A query whose names and types are settled.
pub struct Plan {
    logical: LogicalPlan,
    pub columns: Vec<OutputColumn>,
    pub context: Arc<PlanContext>,
}

impl Plan {
    pub fn new(query: &ast::Query, context: &Arc<PlanContext>) -> Result<Self> {
        Self::with_locals(query, HashMap::new(), context)
    }

    /// Plans a query in which some names stand for given rows.
    pub fn with_locals(query: &ast::Query, locals: HashMap<String, Local>, context: &Arc<PlanContext>) -> Result<Self> {
        expansion::check(query)?;
        context.runtime.memory.metered_planning(|| Self::bound(query, locals, context))
    }

    fn bound(query: &ast::Query, locals: HashMap<String, Local>, context: &Arc<PlanContext>) -> Result<Self> {
        let mut query = query.clone();
        let rewritten = rewrite::query(&mut query, context)?;
        let provider = provider::Provider::new(context, &rewritten, locals);
        let planned = context.runtime.extension::<templates::Templates>().plan(query, &provider)?;
        let context = &if context.is_continuous {
            Arc::new(context.detached(context.eval.statement_time))
        } else {
            context.clone()
        };
        let logical = bind::Binder { context, rewritten: &rewritten }.plan(planned)?;
        let column =
            |field: &Arc<Field>| Ok(OutputColumn::new(select::output_name(field.name()), type_of(field.data_type())?));
        Ok(Self {
            columns: logical.schema().fields().iter().map(column).collect::<Result<_>>()?,
            logical,
            context: context.clone(),
        })
    }

    /// The bound plan, and what its expressions are evaluated in.
    pub fn into_parts(self) -> (LogicalPlan, Arc<PlanContext>) {
        (self.logical, self.context)
    }

    pub fn run(self) -> BoxFuture<'static, Result<Rows>> {
        Box::pin(self.start())
    }

    /// Runs the query, and gives its whole result as one batch.
    pub async fn whole_result(self) -> Result<RecordBatch> {
        let reservation = self.context.runtime.memory.reservation("Result");
        let mut rows = self.run().await?;
        let mut batches = Vec::new();
        while let Some(batch) = rows.batches.try_next().await? {
            reservation.try_grow(2 * width::columns_bytes(batch.columns()))?;
            batches.push(batch);
        }
        Ok(arrow::compute::concat_batches(&OutputColumn::schema(&rows.columns), &batches)?)
    }

    async fn start(self) -> Result<Rows> {
        let Self { logical, columns, context } = self;
        let schema = OutputColumn::schema(&columns);
        let conform = move |arrays: &[ArrayRef], rows: usize| {
            let arrays = arrays.iter().zip(schema.fields());
            let arrays =
                arrays.map(|(array, field)| Ok(arrow::compute::cast(&canonical(array)?.0, field.data_type())?));
            batch_of(schema.clone(), arrays.collect::<Result<_>>()?, rows)
        };
        if let Some(direct) = Direct::of(&logical, &context) {
            let (arrays, rows) = direct.run(&context)?;
            return Ok(Rows::ready(columns, vec![conform(&arrays, rows)?]));
        }
        let is_streaming = is_streaming(&logical);
        let own = context.clone();
        let start = async move {
            let physical = bounded::guard(compile(logical, &own).await?, &own)?;
            Ok(execute_stream(physical, own.runtime.task_context.clone())?)
        };
        let batches = run_step(is_streaming, &context, start).await?;
        let batches = batches.map(move |batch| {
            let batch = batch?;
            conform(batch.columns(), batch.num_rows())
        });
        Ok(Rows { columns, batches: until_cancelled(batches.boxed(), is_streaming, context) })
    }

    /// The operators that the query runs as, a line each, and if asked the outcome of running them.
    pub async fn explain(self, analyze: bool) -> Result<Vec<String>> {
        let mut lines = match Direct::of(&self.logical, &self.context) {
            Some(direct) => direct.describe(),
            None => {
                let physical = compile(self.logical.clone(), &self.context).await?;
                let tree = DisplayableExecutionPlan::new(physical.as_ref()).indent(false).to_string();
                tree.lines().map(select::without_marks).collect()
            }
        };
        if analyze {
            let start = std::time::Instant::now();
            let count = |rows: usize, batch: RecordBatch| async move { Ok(rows + batch.num_rows()) };
            let rows = self.run().await?.batches.try_fold(0, count).await?;
            lines.push(format!("Rows: {rows}"));
            lines.push(format!("Execution Time: {:.3} ms", start.elapsed().as_secs_f64() * 1e3));
        }
        Ok(lines)
    }
}

/// Whether a plan only passes rows on, and so never works long between two checks, as a sort does.
fn is_streaming(plan: &LogicalPlan) -> bool {
    use LogicalPlan::{EmptyRelation, Filter, Limit, Projection, SubqueryAlias, TableScan, Values};
    let walk = plan.apply_with_subqueries(|node| {
        Ok(match node {
            EmptyRelation(_) | Filter(_) | Limit(_) | Projection(_) | SubqueryAlias(_) | TableScan(_) | Values(_) => {
                TreeNodeRecursion::Continue
            }
            _ => TreeNodeRecursion::Stop,
        })
    });
    matches!(walk, Ok(TreeNodeRecursion::Continue))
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
fn until_cancelled(
    batches: BoxStream<'static, Result<RecordBatch>>,
    is_streaming: bool,
    context: Arc<PlanContext>,
) -> BoxStream<'static, Result<RecordBatch>> {
    futures::stream::try_unfold((batches, context), move |(mut batches, context)| async move {
        let next = async move { Ok((batches.try_next().await?, batches)) };
        let (batch, batches) = run_step(is_streaming, &context, next).await?;
        Ok(batch.map(|batch| (batch, (batches, context))))
    })
    .boxed()
}

/// From a bound plan to its operators.
async fn compile(plan: LogicalPlan, context: &Arc<PlanContext>) -> Result<Arc<dyn ExecutionPlan>> {
    if !apply::has_subqueries(&plan)? {
        return execution::compile(plan, context).await;
    }
    // DataFusion can turn only some subqueries into joins, and tells which by failing.
    match execution::compile(plan.clone(), context).await {
        Ok(physical) => Ok(physical),
        Err(error) if matches!(error.code, Code::QueryCanceled | Code::OutOfMemory) => Err(error),
        Err(_) => execution::compile(apply::row_by_row(plan, context)?, context).await,
    }
}
