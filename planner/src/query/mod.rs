//! Runs a query.
//!
//! 1. [`rewrite`] turns literals, casts and special forms into calls, so that DataFusion decides
//!    none of their types, and [`select`] handles what depends on the FROM clause.
//! 2. DataFusion resolves names against [`provider`] and builds a plan, unless one of the [`templates`] has it.
//! 3. [`bind`] chooses overloads and inserts PostgreSQL's implicit casts.
//! 4. A STAR-shaped query now goes [`direct`] to the kernel. For others DataFusion optimises,
//!    pushing [`conditions`] into each [`scan`].
//! 5. [`kernel`] and [`spatial_join`] hand what they can to the storage kernels.
//! 6. [`bounded`] keeps the other operators within the memory limit.

mod apply;
mod bind;
pub(crate) mod bounded;
mod conditions;
mod constants;
mod direct;
pub(crate) mod equality;
mod expansion;
mod forms;
mod formula;
pub(crate) mod kernel;
mod leaf;
mod lookups;
mod nearest;
mod opaque;
mod percentile;
mod provider;
mod rewrite;
mod runtime;
pub(crate) mod scalar;
pub(crate) mod scan;
mod select;
mod series;
mod set_operation;
pub(crate) mod short_circuit;
mod spatial_join;
mod templates;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use datafusion::physical_plan::execute_stream;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use stardb_storage::Type;

pub(crate) use self::conditions::{Demand, clock_condition};
use self::direct::Direct;
pub(crate) use self::forms::cast_to;
pub(crate) use self::formula::Formula;
pub(crate) use self::leaf::{Batches, Leaf};
#[cfg(debug_assertions)]
pub(crate) use self::provider::{BORROWED, BORROWED_AGGREGATES};
pub(crate) use self::provider::{Local, ROW_ID, with_ids};
pub use self::runtime::Runtime;
pub(crate) use self::scan::{Attribute, Cut, StreamSource};
pub(crate) use self::select::output_name;
pub(crate) use self::set_operation::COPY_NUMBER;
use crate::long_work::spawn_until_cancelled;
use crate::syntax::ast;
use crate::value::{ColumnBuilder, Value, canonical, type_of};
use crate::{Env, QueryMemory, Result};

#[derive(Debug, Clone, PartialEq)]
pub struct OutputColumn {
    pub name: String,
    pub data_type: Type,
}

impl OutputColumn {
    pub fn new(name: impl Into<String>, data_type: Type) -> Self {
        Self { name: name.into(), data_type }
    }

    pub(crate) fn schema(columns: &[Self]) -> SchemaRef {
        let fields = columns.iter().map(|column| Field::new(&column.name, column.data_type.arrow(), true));
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    }

    /// A batch of rows that have these columns.
    pub fn batch(columns: &[Self], rows: &[Vec<Value>]) -> Result<RecordBatch> {
        let arrays = columns.iter().enumerate().map(|(position, column)| {
            ColumnBuilder::collect(&column.data_type, rows.iter().map(|row| Ok(row[position].clone())))
        });
        batch_of(Self::schema(columns), arrays.collect::<Result<_>>()?, rows.len())
    }
}

/// A batch that may have no columns.
pub(crate) fn batch_of(schema: SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    Ok(RecordBatch::try_new_with_options(schema, columns, &RecordBatchOptions::new().with_row_count(Some(rows)))?)
}

/// A result that is computed as it is read. Dropping it stops the work.
pub struct Rows {
    pub columns: Vec<OutputColumn>,
    pub batches: BoxStream<'static, Result<RecordBatch>>,
}

impl Rows {
    pub fn ready(columns: Vec<OutputColumn>, batches: Vec<RecordBatch>) -> Self {
        Self { columns, batches: futures::stream::iter(batches).map(Ok).boxed() }
    }

    pub fn of_values(columns: Vec<OutputColumn>, rows: &[Vec<Value>]) -> Result<Self> {
        let batch = OutputColumn::batch(&columns, rows)?;
        Ok(Self::ready(columns, vec![batch]))
    }

    /// The whole result as one batch.
    pub(crate) async fn concatenated(mut self, memory: &Arc<QueryMemory>) -> Result<RecordBatch> {
        let reservation = memory.reservation("Result");
        let mut batches = Vec::new();
        while let Some(batch) = self.batches.try_next().await? {
            reservation.try_grow(2 * bounded::width::columns_bytes(batch.columns()))?;
            batches.push(batch);
        }
        Ok(arrow::compute::concat_batches(&OutputColumn::schema(&self.columns), &batches)?)
    }
}

/// A query whose names and types are settled.
pub(crate) struct Plan {
    logical: LogicalPlan,
    pub columns: Vec<OutputColumn>,
    pub env: Arc<Env>,
}

impl Plan {
    pub fn new(query: &ast::Query, env: &Arc<Env>) -> Result<Self> {
        Self::with_locals(query, HashMap::new(), env)
    }

    /// Plans a query in which some names stand for given rows.
    pub fn with_locals(query: &ast::Query, locals: HashMap<String, Local>, env: &Arc<Env>) -> Result<Self> {
        expansion::check(query)?;
        env.runtime.memory.metered_planning(|| Self::bound(query, locals, env))
    }

    fn bound(query: &ast::Query, locals: HashMap<String, Local>, env: &Arc<Env>) -> Result<Self> {
        let mut query = query.clone();
        let rewritten = rewrite::query(&mut query, env)?;
        let provider = provider::Provider::new(env, &rewritten, locals);
        let planned = env.runtime.templates.plan(query, &provider)?;
        let env = &if env.is_standing { Arc::new(env.detached(env.statement_time)) } else { env.clone() };
        let logical = bind::Binder { env, rewritten: &rewritten }.plan(planned)?;
        let column =
            |field: &Arc<Field>| Ok(OutputColumn::new(select::output_name(field.name()), type_of(field.data_type())?));
        Ok(Self {
            columns: logical.schema().fields().iter().map(column).collect::<Result<_>>()?,
            logical,
            env: env.clone(),
        })
    }

    /// The bound plan, and what its expressions are evaluated in.
    pub fn into_parts(self) -> (LogicalPlan, Arc<Env>) {
        (self.logical, self.env)
    }

    pub fn run(self) -> BoxFuture<'static, Result<Rows>> {
        Box::pin(self.start())
    }

    async fn start(self) -> Result<Rows> {
        let Self { logical, columns, env } = self;
        let schema = OutputColumn::schema(&columns);
        let conform = move |arrays: &[ArrayRef], rows: usize| {
            let arrays = arrays.iter().zip(schema.fields());
            let arrays =
                arrays.map(|(array, field)| Ok(arrow::compute::cast(&canonical(array)?.0, field.data_type())?));
            batch_of(schema.clone(), arrays.collect::<Result<_>>()?, rows)
        };
        if let Some(direct) = Direct::of(&logical, &env) {
            let (arrays, rows) = direct.run(&env)?;
            return Ok(Rows::ready(columns, vec![conform(&arrays, rows)?]));
        }
        let is_streaming = is_streaming(&logical);
        let own = env.clone();
        let start = async move {
            let physical = bounded::guard(own.runtime.compile(logical, &own).await?, &own)?;
            Ok(execute_stream(physical, own.runtime.context.clone())?)
        };
        let batches = run_step(is_streaming, &env, start).await?;
        let batches = batches.map(move |batch| {
            let batch = batch?;
            conform(batch.columns(), batch.num_rows())
        });
        Ok(Rows { columns, batches: until_cancelled(batches.boxed(), is_streaming, env) })
    }

    /// The operators that the query runs as, a line each, and if asked the outcome of running them.
    pub async fn explain(self, analyze: bool) -> Result<Vec<String>> {
        let mut lines = match Direct::of(&self.logical, &self.env) {
            Some(direct) => direct.describe(),
            None => {
                let physical = self.env.runtime.compile(self.logical.clone(), &self.env).await?;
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
    env: &Env,
    step: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    match is_streaming {
        true => crate::until_cancelled(&env.cancel, step).await,
        false => spawn_until_cancelled(&env.cancel, step).await,
    }
}

/// Ends a stream with an error as soon as its statement is cancelled.
fn until_cancelled(
    batches: BoxStream<'static, Result<RecordBatch>>,
    is_streaming: bool,
    env: Arc<Env>,
) -> BoxStream<'static, Result<RecordBatch>> {
    futures::stream::try_unfold((batches, env), move |(mut batches, env)| async move {
        let next = async move { Ok((batches.try_next().await?, batches)) };
        let (batch, batches) = run_step(is_streaming, &env, next).await?;
        Ok(batch.map(|batch| (batch, (batches, env))))
    })
    .boxed()
}
