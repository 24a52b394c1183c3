//! A plan that several parts of a query read, such as a WITH query, and that must give them all the same rows.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::TableReference;
use datafusion::common::tree_node::TreeNode;
use datafusion::datasource::provider_as_source;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use futures::{StreamExt, TryStreamExt};
use stardb_types::{OutputColumn, Result, width};

use super::nodes;
use crate::PlanContext;
use crate::context::SharedRows;
use crate::scan::LeafSource;

/// What a join takes the rows to be, which are not known until they are read.
const ESTIMATED_ROWS: usize = 1000;

/// Whether two runs of a plan may give other rows: sums of floats follow the order of the rows, and a limit or a window
/// function may break ties either way.
pub fn may_vary(plan: &LogicalPlan) -> bool {
    let varies = |node: &LogicalPlan| {
        let is_limited_sort = matches!(node, LogicalPlan::Sort(sort) if sort.fetch.is_some());
        Ok(is_limited_sort
            || matches!(node, LogicalPlan::Aggregate(_) | LogicalPlan::Limit(_) | LogicalPlan::Window(_)))
    };
    nodes::is_volatile(plan) || plan.exists(varies).unwrap_or(true)
}

/// A plan with the same columns that runs the given one when it is first read, and keeps its rows.
pub fn evaluated_once(
    plan: LogicalPlan,
    name: String,
    rows: Arc<SharedRows>,
    context: &Arc<PlanContext>,
) -> Result<LogicalPlan> {
    let columns = nodes::numbered_columns(&plan)?;
    let names = plan.schema().columns();
    let schema = OutputColumn::schema(&columns);

    let context = context.clone();
    let label = format!("CteScan: {name}");
    let leaf = LeafSource::of_streams(
        move || label.clone(),
        schema,
        1,
        ESTIMATED_ROWS,
        move |_| {
            let rows = rows.clone();
            let collected = collect(plan.clone(), columns.clone(), context.clone());
            let batches = async move {
                let (batches, _) = rows.get_or_init(|| collected).await.as_ref().map_err(Clone::clone)?;
                Result::<_>::Ok(futures::stream::iter(batches.clone()).map(Ok))
            };
            futures::stream::once(batches).try_flatten().boxed()
        },
    );
    let scan =
        LogicalPlanBuilder::scan(TableReference::bare(name), provider_as_source(Arc::new(leaf)), None)?.build()?;
    let list = nodes::columns(&scan).into_iter().zip(&names).map(|(value, name)| nodes::named(value, name)).collect();
    nodes::project(scan, list)
}

async fn collect(
    plan: LogicalPlan,
    columns: Vec<OutputColumn>,
    context: Arc<PlanContext>,
) -> Result<(Vec<RecordBatch>, MemoryReservation)> {
    let reservation = context.runtime.memory.reservation("With");
    let mut rows = super::run(plan, columns, context).await?;
    let mut batches = Vec::new();
    while let Some(batch) = rows.batches.try_next().await? {
        reservation.try_grow(width::columns_bytes(batch.columns()))?;
        batches.push(batch);
    }
    Ok((batches, reservation))
}
