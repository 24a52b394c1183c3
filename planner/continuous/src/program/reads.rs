//! Which rows of which streams a query follows.

use stardb_query::scan::TimeWindow;
use stardb_storage::space::{CellRanges, Rect};
use stardb_storage::{Filter, ObjectId, QueryArea};

use super::Strategy;
use crate::spec::Operation;

/// One window of a query on a stream.
pub(crate) struct StreamRead {
    pub stream: ObjectId,
    /// [`Rect::EVERYWHERE`] if no region limits the rows.
    pub bounds: Rect,
    pub time_window: TimeWindow,
}

impl StreamRead {
    fn new(stream: ObjectId, filter: &Filter, time_window: TimeWindow) -> Self {
        Self { stream, bounds: filter.regions.first().map_or(Rect::EVERYWHERE, |region| region.bounds()), time_window }
    }
}

impl Strategy {
    /// A query that is evaluated anew follows no stream.
    pub(crate) fn stream_reads(&self) -> Vec<StreamRead> {
        let of_operation = |operation: &Operation| {
            let mut filter = Filter::new(CellRanges::all());
            match operation {
                Operation::Stream { stream, conditions, time_window, .. } => {
                    // A faulty region fails the query when it is loaded.
                    _ = conditions.iter().try_for_each(|condition| condition.narrow(&mut filter));
                    Some(StreamRead::new(stream.id, &filter, *time_window))
                }
                Operation::Rows { store, .. } => Some(StreamRead::new(store.stream.id, &filter, store.time_window)),
                _ => None,
            }
        };
        match self {
            Self::Panes(plan) => vec![StreamRead::new(plan.stream.id, &plan.aggregation.filter, plan.time_window)],
            Self::Operators(plan) => {
                plan.spec.parts().into_iter().filter_map(|part| of_operation(&part.operation)).collect()
            }
            Self::Reevaluate(_) => Vec::new(),
        }
    }

    /// The area with all the rows that the query follows, if they are in regions of one stream.
    pub(super) fn area(&self) -> Option<QueryArea> {
        let reads = self.stream_reads();
        let stream = reads.first()?.stream;
        let bounds = reads.iter().fold(Rect::EMPTY, |bounds, read| bounds.union(&read.bounds));
        let is_regional = reads.iter().all(|read| read.stream == stream && read.bounds != Rect::EVERYWHERE);
        (is_regional && !bounds.on_globe().is_empty()).then_some(QueryArea { stream, bounds })
    }
}
