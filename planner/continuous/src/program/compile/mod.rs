//! Chooses how a query is kept up to date, and turns its bound plan into that form.

pub(super) mod approximate;
mod clock;
mod indexed;
mod joins;
mod ordered;
mod stamping;
mod translate;

use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::LogicalPlan;
use stardb_query::PlanContext;
use stardb_query::binder::Plan;
use stardb_syntax::{Query, StreamOperator};
use stardb_types::{Code, Error, Result};

pub(super) use self::indexed::PanePlan;
pub(super) use self::ordered::keeps_rows_in_order;
pub(super) use self::stamping::Stamping;
use self::translate::Translator;
use super::Strategy;
use crate::timing::Timing;

/// Stops the translation of a query that has to be evaluated anew, and names the cause.
fn not_incremental<T>(what: impl std::fmt::Display) -> Result<T> {
    Err(Code::FeatureNotSupported.error(what))
}

/// Also sets whether a query in event time is streaming.
pub(super) fn strategy(
    plan: Plan,
    query: &Query,
    mut timing: Option<&mut Timing>,
    context: &Arc<PlanContext>,
) -> Result<(Strategy, Option<Stamping>)> {
    let is_rstream = query.operator() == StreamOperator::Rstream;
    let has_period = query.period().is_some();
    if let Some(timing) = &mut timing {
        timing.selects_by_clock = selects_by_clock(plan.logical())?;
    }
    let incremental = || {
        let (mut logical, run_context) = plan.into_parts();
        let mut stamping = None;
        if is_rstream && has_period {
            (logical, stamping) = Stamping::take_from(logical, context)?;
        }
        let logical = clock::rewrite(logical, &run_context)?;
        if let Some(period) = query.sync.filter(|_| is_rstream && timing.is_none())
            && let Some(indexed) = indexed::recognise(&logical, period, context)?
        {
            return Ok((Strategy::Panes(Box::new(indexed)), stamping));
        }
        let optimised = stardb_query::execution::optimise(logical, &run_context)?;
        let is_in_event_time = timing.is_some();
        let translator = Translator { context, has_sync: has_period, is_in_event_time, has_given_groups: false };
        let mut plan = translator.root(&optimised, is_rstream)?;
        let streaming = ordered::streaming(&plan.spec).filter(|_| query.operator() == StreamOperator::Istream);
        match timing.filter(|timing| timing.lateness.is_some()).zip(streaming) {
            Some((timing, spec)) => {
                timing.is_streaming = true;
                timing.has_states = keeps_rows_in_order(&plan.spec);
                plan.spec = spec;
            }
            // Running the query whole is cheaper than keeping all of its rows.
            None if has_period && keeps_rows_in_order(&plan.spec) => {
                return not_incremental("a window function or crossings");
            }
            None => {}
        }
        Ok((Strategy::Operators(plan), stamping))
    };
    incremental().or_else(|error: Error| match error.code {
        Code::FeatureNotSupported => Ok((Strategy::Reevaluate(error.message.clone()), None)),
        _ => Err(error),
    })
}

/// Whether a plan reads the clock anywhere but in its select list and its order.
fn selects_by_clock(plan: &LogicalPlan) -> Result<bool> {
    let mut is_top = true;
    let visit = plan.apply_with_subqueries(|node| {
        is_top &= matches!(node, LogicalPlan::Projection(_) | LogicalPlan::Sort(_));
        node.apply_expressions(|expr| match !is_top && expr.exists(|part| Ok(clock::reads_clock(part)))? {
            true => Ok(TreeNodeRecursion::Stop),
            false => Ok(TreeNodeRecursion::Continue),
        })
    })?;
    Ok(visit == TreeNodeRecursion::Stop)
}

/// Whether a plan has aggregates by some key, and no condition on the clock.
pub(super) fn groups_all_rows(plan: &LogicalPlan) -> Result<bool> {
    let is_grouping = |node: &LogicalPlan| matches!(node, LogicalPlan::Aggregate(own) if !own.group_expr.is_empty() && !own.aggr_expr.is_empty());
    let is_timed = |node: &LogicalPlan| match node {
        LogicalPlan::Filter(filter) => filter.predicate.exists(|part| Ok(clock::reads_clock(part))),
        _ => Ok(false),
    };
    Ok(plan.exists(|node| Ok(is_grouping(node)))? && !plan.exists(is_timed)?)
}
