//! Has the workers test a scan's conditions, so that they send only the rows that pass.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{LogicalPlan, TableScan};
use stardb_storage::Expression;

use super::flatten::Flat;
use super::input::StreamInput;
use super::sent;
use crate::PlanContext;
use crate::scan::StreamSource;
use crate::scan::remote::{StreamAccess, cluster_of};

/// A filter over one stream, whose scan has the conditions too, if its rows are on other nodes that can test them.
pub(super) fn filtered_on_workers(plan: &LogicalPlan, context: &PlanContext) -> Option<LogicalPlan> {
    (matches!(plan, LogicalPlan::Filter(_)) && cluster_of(&context.runtime).is_some()).then_some(())?;
    let mut flat = Flat::default();
    flat.add(plan, context)?;
    let [scan] = flat.scans[..] else { return None };
    let source = StreamSource::of(scan)?;
    let mut input = StreamInput::new(source, 0)?;
    let rest = input.narrow(flat.conditions)?;
    StreamAccess::to(&source.stream, &input.filter, context).remote?;
    // A condition may guard those after it against an error, so none is skipped.
    let tests =
        rest.iter().map_while(|condition| Some(Arc::new(input.derived_truth(condition)?) as Arc<dyn Expression>));
    input.filter.expressions = tests.take_while(|test| sent::encode([test]).is_some()).collect();
    sent::encode(&input.filter.expressions)?;
    let source = provider_as_source(Arc::new(source.with_filter(input.filter, &scan.filters)));
    let narrowed = plan.clone().transform_up(|node| match node {
        LogicalPlan::TableScan(scan) => {
            Ok(Transformed::yes(LogicalPlan::TableScan(TableScan { source: source.clone(), ..scan })))
        }
        other => Ok(Transformed::no(other)),
    });
    Some(narrowed.ok()?.data)
}
