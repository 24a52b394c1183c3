//! Has the workers test a scan's conditions, so that they send only the rows that pass.

use std::sync::Arc;

use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{LogicalPlan, TableScan};

use super::flatten::Flat;
use super::input::StreamInput;
use super::sent;
use crate::PlanContext;
use crate::scan::StreamSource;
use crate::scan::remote::{StreamAccess, cluster_of};

/// The scan below a filter, with the filter's conditions too, if its rows are on other nodes that can test them.
pub(super) fn filtered_scan(plan: &LogicalPlan, context: &PlanContext) -> Option<LogicalPlan> {
    let LogicalPlan::Filter(filter) = plan else { return None };
    let LogicalPlan::TableScan(scan) = &*filter.input else { return None };
    let source = StreamSource::of(scan).filter(|_| cluster_of(&context.runtime).is_some())?;
    let mut flat = Flat::default();
    flat.add(plan, context)?;
    let mut input = StreamInput::new(source, 0)?;
    let rest = input.narrow(flat.conditions)?;
    // A condition may guard those after it against an error, so none is skipped.
    let can_be_sent =
        |condition| input.derived(condition).is_some_and(|test| sent::encode([&(Arc::new(test) as _)]).is_some());
    let count = rest.iter().take_while(|condition| can_be_sent(condition)).count();
    input.require(&rest[..count])?;
    sent::encode(&input.filter.expressions)?;
    StreamAccess::to(&source.stream, &input.filter, context).remote?;
    let source = provider_as_source(Arc::new(source.with_filter(input.filter)));
    Some(LogicalPlan::TableScan(TableScan { source, ..scan.clone() }))
}
