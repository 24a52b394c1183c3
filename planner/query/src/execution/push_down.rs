//! DataFusion's rule that moves conditions towards the scans, kept from the moves that would change a result.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DataFusionError};
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};
use stardb_functions::function::Call;
use stardb_functions::scalar::search::MATCHES;
use stardb_functions::scalar::time::CLOCK_HOLDS;
use stardb_types::Result;

use super::nodes;
use super::simplify::simplify;

const INDEXED: [&str; 8] =
    ["INSIDE", "&&", "st_intersects", "st_within", "st_contains", "CONTAINS", MATCHES, CLOCK_HOLDS];

#[derive(Debug)]
pub(super) struct PushDown;

impl OptimizerRule for PushDown {
    fn name(&self) -> &str {
        "push_down"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(
        &self,
        mut node: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>, DataFusionError> {
        if !matches!(node, LogicalPlan::Filter(_) | LogicalPlan::Join(_)) {
            return Ok(Transformed::no(node));
        }
        // Those above a barrier that must stay there come first, and then the barrier itself.
        let (mut conditions, mut held) = (Vec::new(), Vec::new());
        while let LogicalPlan::Filter(filter) = node {
            // The rule combines comparisons with constants, and is right only for simplified ones. A select list that a
            // condition has just passed may have given it new constants.
            let (barriers, own): (Vec<_>, Vec<_>) =
                split_conjunction_owned(filter.predicate).into_iter().partition(nodes::is_barrier);
            if !barriers.is_empty() {
                held.push(conditions.extract_if(.., |condition| may_show_values(condition)).collect());
                held.push(barriers);
            }
            conditions.splice(
                0..0,
                conjunction(own).map(simplify).transpose()?.into_iter().flat_map(split_conjunction_owned),
            );
            node = Arc::unwrap_or_clone(filter.input);
        }
        // An aggregate without keys has its row even if its input has none.
        let is_barrier = matches!(&node, LogicalPlan::Aggregate(aggregate) if aggregate.group_expr.is_empty());
        // A condition may double in size at each select list that it passes.
        let is_list = matches!(node, LogicalPlan::Projection(_));
        let (kept, moved): (Vec<_>, _) = conditions.into_iter().partition(|condition| {
            is_barrier
                || repeats_call_on_window(condition, &node)
                || is_list && nodes::is_large(condition)
                || nodes::any_part(condition, nodes::is_volatile_call)
        });
        let mut layers = [kept].into_iter().chain(held.into_iter().rev());
        Ok(Transformed::yes(
            layers.try_fold(push(moved, node, config)?, |plan, layer| nodes::filter(plan, conjunction(layer)))?,
        ))
    }
}

/// Whether a condition could fail on a row. The tests of a column that the indexes answer cannot.
fn may_show_values(condition: &Expr) -> bool {
    let is_indexed = Call::of(condition).is_some_and(|(call, operands)| match operands {
        [Expr::Column(_), others @ ..] | [others @ .., Expr::Column(_)]
            if call.name() != MATCHES || !operands[1].any_column_refs() =>
        {
            INDEXED.contains(&call.name()) && !others.iter().any(Expr::any_column_refs)
        }
        _ => false,
    });
    !is_indexed && nodes::can_fail(condition)
}

/// The rule copies a condition on one side's key of a join to the other side's. One that can fail must not meet the
/// values that only the other side has, so then the rule does not get to see the keys.
fn push(conditions: Vec<Expr>, mut input: LogicalPlan, config: &dyn OptimizerConfig) -> Result<LogicalPlan> {
    let mut keys = match &mut input {
        LogicalPlan::Join(join) if !join.null_aware && conditions.iter().chain(&join.filter).any(nodes::can_fail) => {
            std::mem::take(&mut join.on)
        }
        _ => Vec::new(),
    };
    let pushed = PushDownFilter::new().rewrite(nodes::filter(input, conjunction(conditions))?, config)?.data;
    if keys.is_empty() {
        return Ok(pushed);
    }
    let restored = pushed.transform_down(|mut node| {
        let LogicalPlan::Join(join) = &mut node else { return Ok(Transformed::no(node)) };
        join.on.append(&mut keys);
        Ok(Transformed::new(node, true, datafusion::common::tree_node::TreeNodeRecursion::Stop))
    });
    Ok(restored?.data)
}

/// Whether a condition reads what a select list computes from a window function. It could go no further than that
/// function, and the work would be done twice.
fn repeats_call_on_window(condition: &Expr, node: &LogicalPlan) -> bool {
    let LogicalPlan::Projection(list) = node else { return false };
    let mut below = &*list.input;
    while let LogicalPlan::Projection(inner) = below {
        below = &inner.input;
    }
    let LogicalPlan::Window(window) = below else { return false };
    let is_window_value =
        |column: &&Column| window.schema.has_column(column) && !window.input.schema().has_column(column);
    let computed = condition.column_refs().into_iter().filter_map(|column| list.schema.index_of_column(column).ok());
    computed
        .map(|position| &list.expr[position])
        .any(|expr| nodes::can_fail(expr) && expr.column_refs().iter().any(is_window_value))
}
