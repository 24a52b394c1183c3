//! The only rules that run on a physical plan.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::SetMonotonicity;
use datafusion::physical_expr::window::{PlainAggregateWindowExpr, WindowExpr};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_optimizer::output_requirements::OutputRequirements;
use datafusion::physical_optimizer::{self as optimizer, PhysicalOptimizerRule};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec, PartitionMode, SortMergeJoinExec};
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning, PlanProperties,
    replace_children_if_necessary,
};

/// A query that spills keeps at most this many of the first rows of a sort in a heap.
const HEAP_ROWS: usize = 100;
/// A row that is kept in a heap costs as much as sorting about so many.
const HEAP_COST: usize = 30;

/// Of those left out, ProjectionPushdown would compute a select list for rows that WHERE excludes, and
/// AggregateStatistics would count one value in `k = 7` where no row has it. The others serve files, or order NULL, NaN
/// and ties in ways of their own.
pub(super) fn rules(spills: bool) -> Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>> {
    // Each rule with whether it runs.
    let rules: [(Arc<dyn PhysicalOptimizerRule + Send + Sync>, bool); 12] = [
        (Arc::new(OutputRequirements::new_add_mode()), true),
        (Arc::new(optimizer::join_selection::JoinSelection::new()), true),
        (Arc::new(HoldSmallerSides), true),
        (Arc::new(MergeJoins), spills),
        (Arc::new(AddBarriers), true),
        (Arc::new(optimizer::ensure_requirements::EnsureRequirements::new()), true),
        (Arc::new(optimizer::combine_partial_final_agg::CombinePartialFinalAggregate::new()), true),
        (Arc::new(optimizer::update_aggr_exprs::OptimizeAggregateOrder::new()), true),
        (Arc::new(OutputRequirements::new_remove_mode()), true),
        (Arc::new(WholeSorts { spills }), true),
        (Arc::new(optimizer::ensure_coop::EnsureCooperative::new()), true),
        (Arc::new(optimizer::sanity_checker::SanityCheckPlan::new()), true),
    ];
    rules.into_iter().filter(|(_, runs)| *runs).map(|(rule, _)| rule).collect()
}

/// Puts a barrier at each operator round which DataFusion moves or drops sorts wrongly:
///
/// - It sorts each branch of a union by the keys that vary there, and then loses the order.
/// - It takes a column that is constant on one side of an outer join for constant after it, where it may be NULL.
/// - It leaves the constant and the equal keys out of the sort for a window, which then misses them.
/// - It runs a window backwards to save a sort, though not every aggregate can take rows back.
/// - It takes a running minimum or maximum for sorted, wherever its NULLs are.
/// - It gives a LIMIT to a sort below an OFFSET, without the rows that are skipped.
#[derive(Debug)]
struct AddBarriers;

impl PhysicalOptimizerRule for AddBarriers {
    fn name(&self) -> &str {
        "add_barriers"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, _: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(plan.transform_up(with_barrier)?.data)
    }
}

/// DataFusion expects a join to give as many rows as its smaller side has, and so holds a stream that has been joined
/// with one table in memory to join it with the next. A join by a table's key gives as many as its larger side.
#[derive(Debug)]
struct HoldSmallerSides;

/// How many rows a plan gives if its joins are by keys, and whether that rests on any join.
fn joined_rows(plan: &Arc<dyn ExecutionPlan>) -> Result<(usize, bool)> {
    let inputs = plan.children().into_iter().map(joined_rows).collect::<Result<Vec<_>>>()?;
    let has_join = inputs.len() > 1 || inputs.iter().any(|(_, has_join)| *has_join);
    let most = inputs.into_iter().map(|(rows, _)| rows).max().unwrap_or(0);
    if has_join && plan.fetch().is_none() && !plan.is::<AggregateExec>() {
        return Ok((most, true));
    }
    let statistics = StatisticsContext::new().compute(plan.as_ref(), &StatisticsArgs::new())?;
    Ok((statistics.num_rows.get_value().copied().unwrap_or(most), false))
}

impl PhysicalOptimizerRule for HoldSmallerSides {
    fn name(&self) -> &str {
        "hold smaller sides"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, config: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        let many = config.optimizer.hash_join_single_partition_threshold_rows;
        let swapped = |node: Arc<dyn ExecutionPlan>| {
            if let Some(join) =
                node.downcast_ref::<HashJoinExec>().filter(|join| !join.null_aware && join.join_type().supports_swap())
                && let (held, true) = joined_rows(join.left())?
                && let (other, _) = joined_rows(join.right())?
                && held > many.max(other.saturating_mul(2))
            {
                let mode = if other < many { PartitionMode::CollectLeft } else { PartitionMode::Partitioned };
                return join.swap_inputs(mode).map(Transformed::yes);
            }
            Ok(Transformed::no(node))
        };
        Ok(plan.transform_up(swapped)?.data)
    }
}

/// Joins by sorting both sides, which can use temporary files, in place of by a hash table, which cannot.
#[derive(Debug)]
struct MergeJoins;

impl PhysicalOptimizerRule for MergeJoins {
    fn name(&self) -> &str {
        "merge joins"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, _: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        let merging = |node: Arc<dyn ExecutionPlan>| {
            let Some(join) = node.downcast_ref::<HashJoinExec>().filter(|join| !join.null_aware) else {
                return Ok(Transformed::no(node));
            };
            let [left, right] = [join.left(), join.right()].map(|side| Barrier::over(side.clone(), false));
            let order = vec![Default::default(); join.on().len()];
            let filter = join.filter().cloned();
            let merge = SortMergeJoinExec::try_new(
                left,
                right,
                join.on().to_vec(),
                filter,
                *join.join_type(),
                order,
                join.null_equality(),
            )?;
            // A hash join has its smaller side on the left, and a merge join holds one key's rows of its right side.
            Ok(Transformed::yes(Barrier::over(merge.swap_inputs()?, false)))
        };
        Ok(plan.transform_up(merging)?.data)
    }
}

/// Sorts all rows, in place of keeping many of the first in a heap, which is slow and cannot use temporary files.
#[derive(Debug)]
struct WholeSorts {
    spills: bool,
}

impl PhysicalOptimizerRule for WholeSorts {
    fn name(&self) -> &str {
        "whole sorts"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, _: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        let whole = |node: Arc<dyn ExecutionPlan>| {
            let Some((sort, wanted)) = node.downcast_ref::<SortExec>().and_then(|sort| Some((sort, sort.fetch()?)))
            else {
                return Ok(Transformed::no(node));
            };
            let is_many = match self.spills {
                true => wanted > HEAP_ROWS,
                false => wanted > 100 * HEAP_ROWS && wanted > joined_rows(sort.input())?.0 / HEAP_COST,
            };
            if !is_many {
                return Ok(Transformed::no(node));
            }
            let sorted = SortExec::new(sort.expr().clone(), sort.input().clone())
                .with_preserve_partitioning(sort.preserve_partitioning());
            Ok(Transformed::yes(Arc::new(LocalLimitExec::new(Arc::new(sorted), wanted)) as Arc<dyn ExecutionPlan>))
        };
        Ok(plan.transform_up(whole)?.data)
    }
}

fn window_functions(node: &Arc<dyn ExecutionPlan>) -> Option<&[Arc<dyn WindowExpr>]> {
    let whole = node.downcast_ref::<WindowAggExec>().map(WindowAggExec::window_expr);
    whole.or_else(|| node.downcast_ref::<BoundedWindowAggExec>().map(BoundedWindowAggExec::window_expr))
}

fn with_barrier(mut node: Arc<dyn ExecutionPlan>) -> Result<Transformed<Arc<dyn ExecutionPlan>>> {
    if let Some(own) = window_functions(&node) {
        let input = node.children()[0].clone();
        let shares_sort = |below: &[Arc<dyn WindowExpr>]| {
            below[0].partition_by() == own[0].partition_by() && below[0].order_by().starts_with(own[0].order_by())
        };
        let claims_order = own
            .iter()
            .filter_map(|function| function.as_any().downcast_ref::<PlainAggregateWindowExpr>())
            .any(|function| function.get_aggregate_expr().set_monotonicity() != SetMonotonicity::NotMonotonic);
        if !window_functions(&input).is_some_and(shares_sort) {
            node = replace_children_if_necessary(node, vec![Barrier::over(input, false)])?;
        }
        return Ok(Transformed::yes(if claims_order { Barrier::over(node, false) } else { node }));
    }
    if let Some(limit) = node.downcast_ref::<GlobalLimitExec>().filter(|limit| limit.skip() > 0) {
        let mut rows = limit.input().clone();
        if let Some(fetch) = limit.fetch() {
            rows = Arc::new(GlobalLimitExec::new(rows, 0, Some(fetch.saturating_add(limit.skip()))));
        }
        return Ok(Transformed::yes(Barrier::over(Arc::new(GlobalLimitExec::new(rows, limit.skip(), None)), true)));
    }
    let kind = node.downcast_ref::<HashJoinExec>().map(HashJoinExec::join_type);
    let kind = kind.or_else(|| node.downcast_ref::<NestedLoopJoinExec>().map(NestedLoopJoinExec::join_type));

    Ok(match node.is::<UnionExec>() || kind.is_some_and(|kind| kind.is_outer()) {
        true => Transformed::yes(Barrier::over(node, false)),
        false => Transformed::no(node),
    })
}

/// Passes its input's rows on. No sort or limit moves through it.
#[derive(Debug)]
struct Barrier {
    input: Arc<dyn ExecutionPlan>,
    /// Whether it repeats what its input says of the rows' order and values.
    trusts_input: bool,
    properties: Arc<PlanProperties>,
}

impl Barrier {
    fn over(input: Arc<dyn ExecutionPlan>, trusts_input: bool) -> Arc<dyn ExecutionPlan> {
        let known = if trusts_input {
            input.equivalence_properties().clone()
        } else {
            EquivalenceProperties::new(input.schema())
        };
        let partitioning = Partitioning::UnknownPartitioning(input.output_partitioning().partition_count());
        let properties = PlanProperties::new(known, partitioning, input.pipeline_behavior(), input.boundedness());
        Arc::new(Self { input, trusts_input, properties: Arc::new(properties) })
    }
}

impl DisplayAs for Barrier {
    fn fmt_as(&self, _: DisplayFormatType, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.name())
    }
}

impl ExecutionPlan for Barrier {
    fn name(&self) -> &str {
        "Barrier"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut inputs: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::over(inputs.remove(0), self.trusts_input))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.input.execute(partition, context)
    }
}
