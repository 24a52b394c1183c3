//! From a bound plan to its rows.
//!
//! [`optimise`] turns what subqueries it can into joins and runs DataFusion's rules. The [`small_sides`] of joins run
//! first. Then [`kernel`] and [`nearest`] hand what they can to storage, [`indexed_join`] spares nested loops, [`window`]
//! and [`ordered_arrays`] spare sorts, and [`bounded`] keeps the other operators within the memory limit.
//! A plain query runs [`direct`], without DataFusion.

pub(crate) mod bounded;
mod common_parts;
pub(crate) mod direct;
mod distinct;
mod eager;
mod evaluate;
pub mod expression;
mod indexed_join;
mod join_keys;
pub mod kernel;
mod nearest;
pub(crate) mod nodes;
mod ordered_arrays;
mod push_down;
mod run;
mod series;
pub(crate) mod shared;
pub mod short_circuit;
pub mod simplify;
mod small_sides;
pub mod subquery;
mod totals;
mod window;
mod wire_expression;

use std::sync::{Arc, LazyLock};

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::{self, Optimizer, OptimizerRule};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use stardb_types::Result;

pub(crate) use self::run::{explain, run, whole_result};
use crate::PlanContext;
use crate::scan::{LeafSource, StreamSource};

/// A scan of fewer rows than this is not worth spreading over threads.
const PARALLEL_ROWS: usize = 32_768;

/// The only logical rules that run. Each keeps PostgreSQL's meaning, which DataFusion's rules for expressions and
/// subqueries do not.
fn rules(is_continuous: bool) -> Optimizer {
    type Rule = Arc<dyn OptimizerRule + Send + Sync>;
    // The others would hide a condition on the clock, or make plans that incremental operators run worse.
    const ALWAYS: bool = true;
    let rules: [(Rule, bool); 14] = [
        (Arc::new(optimizer::optimize_unions::OptimizeUnions::new()), ALWAYS),
        (Arc::new(simplify::Simplify), ALWAYS),
        (Arc::new(optimizer::eliminate_join::EliminateJoin::new()), ALWAYS),
        (Arc::new(join_keys::PlainKeys), ALWAYS),
        (Arc::new(optimizer::eliminate_duplicated_expr::EliminateDuplicatedExpr::new()), ALWAYS),
        (Arc::new(optimizer::eliminate_filter::EliminateFilter::new()), ALWAYS),
        (Arc::new(optimizer::eliminate_cross_join::EliminateCrossJoin::new()), ALWAYS),
        (Arc::new(optimizer::eliminate_limit::EliminateLimit::new()), ALWAYS),
        (Arc::new(optimizer::propagate_empty_relation::PropagateEmptyRelation::new()), ALWAYS),
        (Arc::new(optimizer::eliminate_outer_join::EliminateOuterJoin::new()), ALWAYS),
        (Arc::new(optimizer::push_down_limit::PushDownLimit::new()), !is_continuous),
        (Arc::new(push_down::PushDown), ALWAYS),
        (Arc::new(common_parts::CommonParts), !is_continuous),
        (Arc::new(optimizer::optimize_projections::OptimizeProjections::new()), ALWAYS),
    ];
    Optimizer::with_rules(rules.into_iter().filter(|(_, runs)| *runs).map(|(rule, _)| rule).collect())
}

/// The logical plan that runs in place of a bound one.
pub fn optimise(plan: LogicalPlan, context: &Arc<PlanContext>) -> Result<LogicalPlan> {
    static RULES: LazyLock<[Optimizer; 2]> = LazyLock::new(|| [rules(false), rules(true)]);
    let plan = series::rewrite(subquery::joins::rewrite(plan, context)?, context)?;
    // Each rule hashes or copies the plan's constants, which may be large.
    let after_each_rule = |_: &LogicalPlan, _: &dyn OptimizerRule| stardb_storage::interrupt::check();
    let plan = RULES[usize::from(context.is_continuous)].optimize(plan, &context.runtime.serial, after_each_rule)?;
    Ok(join_keys::with_null_keys(plan, &context.runtime.serial)?)
}

/// With `spills`, the plan has only operators that can use temporary files, as far as there are such.
async fn compile(plan: LogicalPlan, spills: bool, context: &Arc<PlanContext>) -> Result<Arc<dyn ExecutionPlan>> {
    compile_optimised(context.runtime.memory.metered_planning(|| optimise(plan, context))?, spills, context).await
}

async fn compile_optimised(
    mut plan: LogicalPlan,
    spills: bool,
    context: &Arc<PlanContext>,
) -> Result<Arc<dyn ExecutionPlan>> {
    if !spills && context.eval.settings.is_on("star.use_indexes") {
        plan = small_sides::rewrite(plan, context)?;
    }
    let plan = context.runtime.memory.metered_planning(|| with_own_operators(plan, spills, context))?;
    let mut rows = 0;
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            rows += StreamSource::of(scan).map_or(0, |source| source.max_rows(&scan.filters));
            rows += LeafSource::of(scan).filter(|leaf| leaf.is_divided()).map_or(0, |_| PARALLEL_ROWS);
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    let state = match context.runtime.spilling().filter(|_| spills) {
        Some(spilling) => &spilling.state,
        None if rows < PARALLEL_ROWS => &context.runtime.serial,
        None => &context.runtime.parallel,
    };
    let planner = DefaultPhysicalPlanner::with_extension_planners(vec![
        Arc::new(indexed_join::Planner),
        Arc::new(window::Planner(context.clone())),
    ]);
    Ok(planner.create_physical_plan(&plan, state).await?)
}

fn with_own_operators(mut plan: LogicalPlan, spills: bool, context: &Arc<PlanContext>) -> Result<LogicalPlan> {
    if spills {
        plan = distinct::rewrite(plan, |_| true)?;
    }
    if context.eval.settings.is_on("star.use_indexes") {
        if !spills {
            plan = kernel::rewrite(distinct::rewrite(plan, distinct::has_slow_sets)?, context)?;
            plan = window::rewrite(ordered_arrays::rewrite(plan)?, context)?;
        }
        plan = indexed_join::rewrite(nearest::rewrite(plan)?, spills)?;
    }
    bounded::share_across_joins(short_circuit::rewrite(plan)?, &context.runtime)
}
