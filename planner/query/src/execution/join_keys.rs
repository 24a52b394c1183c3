//! Turns the equalities in a join's condition into its keys.
//!
//! A join's keys take NULLs for equal either all or not at all, and DataFusion's rules mix the two kinds. So IS NOT
//! DISTINCT FROM becomes a key only when they have finished.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DataFusionError, JoinType, NullEquality};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, LogicalPlan};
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
        let keyed = if matches_nulls(&keyed.data) { Transformed::no(node) } else { keyed };
        Ok(keyed.update_data(without_spanning_keys))
    }
}

/// Whether one of the relations that some inner joins put together has all the columns of an expression.
fn is_of_one_relation(expr: &Expr, plan: &LogicalPlan) -> bool {
    let has_columns = |input: &LogicalPlan| expr.column_refs().iter().all(|column| input.schema().has_column(column));
    match plan {
        LogicalPlan::Filter(filter) => is_of_one_relation(expr, &filter.input),
        LogicalPlan::Join(join) if join.join_type == JoinType::Inner => {
            [&join.left, &join.right].into_iter().any(|input| has_columns(input) && is_of_one_relation(expr, input))
        }
        _ => true,
    }
}

/// The rule that reorders inner joins drops a key such as `a.x + b.y = c.z` if it joins `c` before the other two meet.
/// It keeps a condition that is no key.
fn without_spanning_keys(mut node: LogicalPlan) -> LogicalPlan {
    if let LogicalPlan::Join(join) = &mut node
        && join.join_type == JoinType::Inner
        && join.null_equality == NullEquality::NullEqualsNothing
    {
        let spans = |(left, right): &mut (Expr, Expr)| {
            !is_of_one_relation(left, &join.left) || !is_of_one_relation(right, &join.right)
        };
        let equalities = join.on.extract_if(.., spans).map(|(left, right)| left.eq(right));
        join.filter = conjunction(join.filter.take().into_iter().chain(equalities));
    }
    node
}

/// Gives keys to the joins that are left without any.
pub(super) fn with_null_keys(plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<LogicalPlan, DataFusionError> {
    let keyed = plan.transform_up(|node| match &node {
        LogicalPlan::Join(join) if join.on.is_empty() => ExtractEquijoinPredicate::new().rewrite(node, config),
        _ => Ok(Transformed::no(node)),
    });
    Ok(keyed?.data)
}
