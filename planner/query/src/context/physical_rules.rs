//! The only rules that run on a physical plan.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_optimizer::output_requirements::OutputRequirements;
use datafusion::physical_optimizer::{self as optimizer, PhysicalOptimizerRule};
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning, PlanProperties,
};

/// Of those left out, ProjectionPushdown would compute a select list for rows that WHERE excludes. The others serve
/// files, or order NULL, NaN and ties in ways of their own.
pub(super) fn rules() -> Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>> {
    vec![
        Arc::new(HideUnions),
        Arc::new(OutputRequirements::new_add_mode()),
        Arc::new(optimizer::aggregate_statistics::AggregateStatistics::new()),
        Arc::new(optimizer::join_selection::JoinSelection::new()),
        Arc::new(optimizer::limited_distinct_aggregation::LimitedDistinctAggregation::new()),
        Arc::new(optimizer::ensure_requirements::EnsureRequirements::new()),
        Arc::new(optimizer::combine_partial_final_agg::CombinePartialFinalAggregate::new()),
        Arc::new(optimizer::update_aggr_exprs::OptimizeAggregateOrder::new()),
        Arc::new(OutputRequirements::new_remove_mode()),
        Arc::new(optimizer::ensure_coop::EnsureCooperative::new()),
        Arc::new(optimizer::sanity_checker::SanityCheckPlan::new()),
    ]
}

/// Keeps sorts above unions. DataFusion would sort each branch by the keys that vary there, and then lose the order.
#[derive(Debug)]
struct HideUnions;

impl PhysicalOptimizerRule for HideUnions {
    fn name(&self) -> &str {
        "hide_unions"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, _: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        let hide = |node: Arc<dyn ExecutionPlan>| {
            Ok(if node.is::<UnionExec>() { Transformed::yes(Unordered::over(node)) } else { Transformed::no(node) })
        };
        Ok(plan.transform_up(hide)?.data)
    }
}

/// Passes its input's rows on, and says nothing of their order or their values.
#[derive(Debug)]
struct Unordered {
    input: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
}

impl Unordered {
    fn over(input: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        let partitioning = Partitioning::UnknownPartitioning(input.output_partitioning().partition_count());
        let properties = PlanProperties::new(
            EquivalenceProperties::new(input.schema()),
            partitioning,
            input.pipeline_behavior(),
            input.boundedness(),
        );
        Arc::new(Self { input, properties: Arc::new(properties) })
    }
}

impl DisplayAs for Unordered {
    fn fmt_as(&self, _: DisplayFormatType, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.name())
    }
}

impl ExecutionPlan for Unordered {
    fn name(&self) -> &str {
        "Unordered"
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
        Ok(Self::over(inputs.remove(0)))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.input.execute(partition, context)
    }
}
