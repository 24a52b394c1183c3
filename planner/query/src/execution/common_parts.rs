//! DataFusion's rule that computes a repeated expression once, kept from plans that repeat a window function: it would
//! move the call into a select list, where none can run.

use std::collections::HashSet;

use datafusion::common::DataFusionError;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::common_subexpr_eliminate::CommonSubexprEliminate;
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

#[derive(Debug)]
pub(super) struct CommonParts;

impl OptimizerRule for CommonParts {
    fn name(&self) -> &str {
        "common_parts"
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>, DataFusionError> {
        let mut seen = HashSet::new();
        let repeats_a_window = plan.exists(|node| {
            let LogicalPlan::Window(window) = node else { return Ok(false) };
            Ok(window.window_expr.iter().any(|call| !seen.insert(call.clone().unalias())))
        })?;
        if repeats_a_window { Ok(Transformed::no(plan)) } else { CommonSubexprEliminate::new().rewrite(plan, config) }
    }
}
