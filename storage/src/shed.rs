//! The rows that `max_size` deletes, named by their arrivals.
//!
//! Merges are not logged, so a replay of the log meets the same rows in smaller segments. Each of
//! those lies wholly inside one that was deleted or wholly outside, so one of its rows tells which.

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Arrival, Micros, Result, Segment};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Shed {
    /// The latest event time among the rows.
    pub latest: Micros,
    /// Ascending, and with no row of the stream between the ends of one that is not in it.
    runs: Vec<RangeInclusive<Arrival>>,
}

impl Shed {
    pub(crate) fn of(segments: &[Arc<Segment>]) -> Result<Self> {
        let mut arrivals = Vec::new();
        for segment in segments {
            arrivals.extend(segment.open().arrivals()?);
        }
        arrivals.sort_unstable();
        let runs = arrivals.chunk_by(|a, b| a.commit == b.commit && a.ordinal + 1 == b.ordinal);
        Ok(Self {
            latest: segments.iter().map(|segment| *segment.span().end()).max().unwrap_or(Micros::MIN),
            runs: runs.map(|run| run[0]..=run[run.len() - 1]).collect(),
        })
    }

    pub(crate) fn has(&self, segment: &Segment) -> bool {
        let witness = segment.witness();
        self.runs.get(self.runs.partition_point(|run| *run.end() < witness)).is_some_and(|run| run.contains(&witness))
    }
}
