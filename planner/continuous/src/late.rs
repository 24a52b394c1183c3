//! Tells the rows that came too late for a query from the others in its streams.
//!
//! A query's watermark is the event time up to which its instants have come. It only rises. So a row is late exactly if
//! some commit that is not after its own found the watermark at or past its time, and a few commits stand for all.

use std::sync::Arc;

use stardb_storage::{CommitNumber, Micros, OpenSegment, Segment};
use stardb_types::Result;

/// A commit that has brought late rows, and the watermark then.
pub(crate) type Watermark = (CommitNumber, Micros);

#[derive(Debug, Default, Clone)]
pub(crate) struct LateRows {
    /// Ascending in both.
    pub watermarks: Vec<Watermark>,
}

impl LateRows {
    /// Takes the rows of a commit, and returns how many of them are late.
    pub fn note(&mut self, segment: &Arc<Segment>, (commit, watermark): Watermark) -> Result<usize> {
        if *segment.span().start() > watermark {
            return Ok(0);
        }
        let mut times = segment.open().times_of(&segment.live_rows())?;
        times.retain(|time| *time <= watermark);
        if times.iter().max() > self.watermarks.last().map(|(_, known)| known) {
            self.watermarks.push((commit, watermark));
        }
        Ok(times.len())
    }

    pub fn may_be_in(&self, segment: &Segment) -> bool {
        let first = self.watermarks.partition_point(|(_, watermark)| watermark < segment.span().start());
        self.watermarks.get(first).is_some_and(|(commit, _)| segment.commit_span().end() >= commit)
    }

    /// Takes the late ones out of some rows of a segment, and returns them.
    pub fn take_from(&self, segment: &OpenSegment, rows: &mut Vec<u32>) -> Result<Vec<u32>> {
        if !self.may_be_in(segment.segment()) {
            return Ok(Vec::new());
        }
        let mut stamps = segment.times_of(rows)?.into_iter().zip(segment.arrivals_of(rows)?);
        let is_late = |(time, arrival): (Micros, stardb_storage::Arrival)| {
            let first = self.watermarks.partition_point(|(_, watermark)| *watermark < time);
            self.watermarks.get(first).is_some_and(|(commit, _)| arrival.commit >= *commit)
        };
        Ok(rows.extract_if(.., |_| stamps.next().is_some_and(is_late)).collect())
    }

    /// Forgets what matters only to the rows before a time.
    pub fn forget_before(&mut self, time: Micros) {
        self.watermarks.drain(..self.watermarks.partition_point(|(_, watermark)| *watermark < time));
    }
}
