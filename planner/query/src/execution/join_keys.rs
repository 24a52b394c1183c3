//! Turns the equalities in a join's condition into its keys.
//!
//! A join's keys take NULLs for equal either all or not at all, and DataFusion's rules mix the two kinds. So IS NOT
//! DISTINCT FROM becomes a key only when they have finished.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DataFusionError, NullEquality};
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

#[derive(Debug)]
pub(super) struct PlainKeys;

fn matches_nulls(node: &LogicalPlan) -> bool {
    matches!(node, LogicalPlan::Join(join) if join.null_equality == NullEquality::NullEqualsNull)
}

impl OptimizerRule for PlainKeys {
    fn name(&self) -> &str {
        "plain_keys"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(
        &self,
        node: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>, DataFusionError> {
        if !matches!(node, LogicalPlan::Join(_)) {
            return Ok(Transformed::no(node));
        }
        let keyed = ExtractEquijoinPredicate::new().rewrite(node.clone(), config)?;
        Ok(if matches_nulls(&keyed.data) { Transformed::no(node) } else { keyed })
    }
}

/// Gives keys to the joins that are left without any.
pub(super) fn with_null_keys(plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<LogicalPlan, DataFusionError> {
    let keyed = plan.transform_up(|node| match &node {
        LogicalPlan::Join(join) if join.on.is_empty() => ExtractEquijoinPredicate::new().rewrite(node, config),
        _ => Ok(Transformed::no(node)),
    });
    Ok(keyed?.data)
}
