//! Chooses how a query is kept up to date, and turns its bound plan into that form.

pub(super) mod approximate;
mod clock;
mod indexed;
mod joins;
mod translate;

use std::sync::Arc;

use stardb_query::PlanContext;
use stardb_query::binder::Plan;
use stardb_syntax::{Query, StreamOperator};
use stardb_types::{Code, Error, Result};

pub(super) use self::indexed::PanePlan;
use self::translate::Translator;
use super::Strategy;

/// Stops the translation of a query that has to be evaluated anew, and names the cause.
fn not_incremental<T>(what: impl std::fmt::Display) -> Result<T> {
    Err(Code::FeatureNotSupported.error(what))
}

pub(super) fn strategy(plan: Plan, query: &Query, context: &Arc<PlanContext>) -> Result<Strategy> {
    let is_rstream = query.operator() == StreamOperator::Rstream;
    let incremental = || {
        let (logical, run_context) = plan.into_parts();
        let logical = clock::rewrite(logical, &run_context)?;
        if let Some(period) = query.sync.filter(|_| is_rstream)
            && let Some(indexed) = indexed::recognise(&logical, period, context)?
        {
            return Ok(Strategy::Panes(Box::new(indexed)));
        }
        let optimised = stardb_query::execution::optimise(logical, &run_context)?;
        let translator = Translator { context, has_sync: query.sync.is_some(), has_given_groups: false };
        translator.root(&optimised, is_rstream).map(Strategy::Operators)
    };
    incremental().or_else(|error: Error| match error.code {
        Code::FeatureNotSupported => Ok(Strategy::Reevaluate(error.message.clone())),
        _ => Err(error),
    })
}
