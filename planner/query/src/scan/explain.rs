//! What an aggregation would read, for EXPLAIN.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};
use stardb_storage::aggregate::Aggregation;
use stardb_storage::{Micros, Stream};
use stardb_types::Result;

use crate::scan::source::ScanExtent;

#[derive(Default, Serialize, Deserialize)]
pub struct ScanFigures {
    pub extent: ScanExtent,
    /// The numbers of cells inside the regions, cells that views answer for, border rows tested, and rows read.
    counts: [usize; 4],
    views: BTreeSet<String>,
}

impl ScanFigures {
    pub fn of(aggregation: &Aggregation, stream: &Stream, now: Micros) -> Result<Self> {
        let usage = stardb_storage::kernel::usage(aggregation, stream)?;
        Ok(Self {
            extent: ScanExtent::of(stream, &aggregation.filter, now),
            counts: [usage.cells, usage.view_cells, usage.border_rows, usage.rows],
            views: usage.views(stream).into_iter().collect(),
        })
    }

    /// Adds what another worker reads.
    pub fn merge(mut self, other: Self) -> Self {
        self.extent.add(other.extent);
        self.counts.iter_mut().zip(other.counts).for_each(|(sum, more)| *sum += more);
        self.views.extend(other.views);
        self
    }
}

impl fmt::Display for ScanFigures {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [cells, view_cells, border_rows, rows] = self.counts;
        let views = Vec::from_iter(&self.views);
        write!(
            out,
            "cells={cells}, view_cells={view_cells}, border_rows={border_rows}, rows_read={rows}, views={views:?}"
        )
    }
}
