//! From a bound plan to running operators.
//!
//! DataFusion optimises the plan. Then [`kernel`], [`nearest`] and [`spatial_join`] hand what they can to storage, and
//! [`bounded`] keeps the other operators within the memory limit. A plain aggregate goes [`direct`] to the kernel.

pub(crate) mod bounded;
pub(crate) mod direct;
pub mod expression;
pub mod kernel;
mod nearest;
pub(crate) mod opaque;
pub mod short_circuit;
mod spatial_join;

use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use stardb_types::Result;

use crate::PlanContext;
use crate::scan::StreamSource;

/// A scan of fewer rows than this is not worth spreading over threads.
const PARALLEL_ROWS: usize = 32_768;

pub(crate) async fn compile(plan: LogicalPlan, context: &Arc<PlanContext>) -> Result<Arc<dyn ExecutionPlan>> {
    let plan = context.runtime.memory.metered_planning(|| optimise(plan, context))?;
    let mut rows = 0;
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            rows += StreamSource::of(scan).map_or(0, |source| source.max_rows(&scan.filters));
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    let state = if rows < PARALLEL_ROWS { &context.runtime.serial } else { &context.runtime.parallel };
    let planner = DefaultPhysicalPlanner::with_extension_planners(vec![Arc::new(spatial_join::Planner)]);
    Ok(planner.create_physical_plan(&plan, state).await?)
}

fn optimise(plan: LogicalPlan, context: &Arc<PlanContext>) -> Result<LogicalPlan> {
    let mut plan = context.runtime.serial.optimize(&plan)?;
    if context.eval.settings.is_on("star.use_indexes") {
        plan = spatial_join::rewrite(nearest::rewrite(kernel::rewrite(plan, context)?)?)?;
    }
    bounded::share_across_joins(short_circuit::rewrite(plan)?, &context.runtime)
}
