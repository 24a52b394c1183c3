//! Hands storage the parts of a plan that read one stream.
//!
//! The parts compose. A plan's [`input`] is the stream with conditions that the indexes answer, with any others as
//! [`derived`] expressions, and perhaps joined with tables by a [`lookup`] or by their [`zones`]. Over that there can be
//! an [`aggregate`], or a [`selection`] of the first rows. In a cluster the expressions are [`sent`] to the workers.

mod aggregate;
mod derived;
mod empty_groups;
mod flatten;
mod input;
mod job;
mod labels;
mod lookup;
mod nearest_rows;
mod selection;
pub mod sent;
mod table_side;
mod window_rows;
mod worker_filter;
mod zones;

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::Transformed;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use stardb_types::Result;

pub use self::aggregate::recognise;
pub use self::job::{KernelJob, KernelOutput};
pub(super) use self::nearest_rows::NearestRows;
pub(crate) use self::selection::Selection;
use self::window_rows::with_first_rows;
pub(crate) use self::zones::MAX_ZONES;
use super::expression::numbered;
use crate::PlanContext;
use crate::scan::leaf::{LeafSource, in_batches};

/// What a join is told of the size of a job's result.
const ESTIMATED_ROWS: usize = 1000;

fn aggregate_leaf(job: KernelJob) -> LeafSource {
    let job = Arc::new(job);
    let described = job.clone();
    LeafSource::new(
        move || described.describe(),
        job.output.schema.clone(),
        1,
        ESTIMATED_ROWS,
        move |_| {
            let job = job.clone();
            in_batches(move || job.run())
        },
    )
}

fn selection_leaf(selection: Selection, context: &Arc<PlanContext>) -> LeafSource {
    let selection = Arc::new(selection);
    let described = selection.clone();
    let context = context.clone();
    LeafSource::new(
        move || described.describe(),
        selection.schema.clone(),
        1,
        ESTIMATED_ROWS,
        move |_| {
            let selection = selection.clone();
            let memory = context.runtime.memory.reservation("Selection");
            in_batches(move || {
                Ok(selection.run(&memory)?.unwrap_or_else(|| RecordBatch::new_empty(selection.schema.clone())))
            })
        },
    )
}

pub(super) fn rewrite(plan: LogicalPlan, context: &Arc<PlanContext>) -> Result<LogicalPlan> {
    let mut jobs = 0;
    let mut scan = |leaf: LeafSource, schema: &DFSchema| {
        let columns = schema
            .iter()
            .enumerate()
            .map(|(position, (qualifier, field))| numbered(position).alias_qualified(qualifier.cloned(), field.name()));
        // DataFusion compares scans by name and schema, and runs subqueries that compare equal only once.
        jobs += 1;
        LogicalPlanBuilder::scan(format!("kernel_{jobs}"), provider_as_source(Arc::new(leaf)), None)?
            .project(columns)?
            .build()
    };
    let limited = plan.transform_down_with_subqueries(|mut node| {
        if let LogicalPlan::Filter(filter) = &mut node
            && let Some(input) =
                with_first_rows(filter, context, &mut |rows, schema| scan(selection_leaf(rows, context), schema).ok())
        {
            filter.input = input.into();
            return Ok(Transformed::yes(node));
        }
        Ok(Transformed::no(node))
    });
    let rewritten = limited?.data.transform_up_with_subqueries(|mut node| {
        match &mut node {
            LogicalPlan::Aggregate(aggregate) if let Some(job) = recognise(aggregate, context) => {
                node = scan(aggregate_leaf(job), &aggregate.schema)?;
            }
            LogicalPlan::Aggregate(aggregate)
                if let Some((inner, left)) = empty_groups::without_unmatched(aggregate)
                    && let Some(job) = recognise(&inner, context) =>
            {
                node = empty_groups::with_empty_groups(aggregate, left, scan(aggregate_leaf(job), &aggregate.schema)?)?;
            }
            LogicalPlan::Aggregate(aggregate) => match Selection::first_of_each(aggregate, context) {
                Some((rows, true)) => node = scan(selection_leaf(rows, context), &aggregate.schema)?,
                Some((rows, false)) => {
                    aggregate.input = scan(selection_leaf(rows, context), aggregate.input.schema())?.into()
                }
                None => return Ok(Transformed::no(node)),
            },
            LogicalPlan::Sort(sort)
                if let Some(rows) =
                    sort.fetch.and_then(|count| Selection::first(&sort.input, &sort.expr, count, context))
                    && !rows.is_tentative() =>
            {
                sort.input = scan(selection_leaf(rows, context), sort.input.schema())?.into();
            }
            _ => return Ok(Transformed::no(node)),
        }
        Ok(Transformed::yes(node))
    });
    let filtered = rewritten?.data.transform_up_with_subqueries(|node| {
        Ok(worker_filter::filtered_on_workers(&node, context).map_or(Transformed::no(node), Transformed::yes))
    });
    Ok(filtered?.data)
}
