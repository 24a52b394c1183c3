//! Deletes the rows of a TRUNCATE, or those past `max_size`, in a way that does not depend on how they are cut into segments.
//!
//! Maintenance merges and splits segments without logging that, and each node of a cluster does so in its own way. So
//! a deletion names rows by their times and their arrivals.

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Arrival, CommitNumber, Micros, Result, Segment, Stream};

/// A stream remembers this many cutoffs, to apply them to segments that were copied before the cutoff.
const KEPT_CUTOFFS: usize = 16;

/// Some rows, by their arrivals.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ArrivalSet {
    /// The latest event time among the rows.
    pub latest: Micros,
    /// Ascending ranges of arrivals. Every row of the stream within a range is in the set.
    runs: Vec<RangeInclusive<Arrival>>,
}

impl ArrivalSet {
    pub(crate) fn of(segments: &[Arc<Segment>]) -> Result<Self> {
        let mut arrivals = Vec::new();
        for segment in segments {
            arrivals.extend(segment.open().arrivals_of(&segment.live_rows())?);
        }
        arrivals.sort_unstable();
        let runs = arrivals.chunk_by(|a, b| a.commit == b.commit && a.ordinal + 1 == b.ordinal);
        Ok(Self {
            latest: segments.iter().map(|segment| *segment.span().end()).max().unwrap_or(Micros::MIN),
            runs: runs.map(|run| run[0]..=run[run.len() - 1]).collect(),
        })
    }

    /// The first run that does not end before an arrival.
    fn run_from(&self, arrival: Arrival) -> Option<&RangeInclusive<Arrival>> {
        self.runs.get(self.runs.partition_point(|run| *run.end() < arrival))
    }

    pub(crate) fn remainder(&self, segment: &Arc<Segment>) -> Result<Option<Arc<Segment>>> {
        let (first, last) = segment.commit_span().into_inner();
        let next_run = self.run_from(Arrival { commit: first, ordinal: 0 });
        if *segment.span().start() > self.latest || next_run.is_none_or(|run| run.start().commit > last) {
            return Ok(Some(segment.clone()));
        }
        let open = segment.open();
        let stays = |arrival: &Arrival| self.run_from(*arrival).is_none_or(|run| !run.contains(arrival));
        let live = segment.live_rows();
        let rows = live.iter().copied().zip(open.arrivals_of(&live)?).filter(|(_, arrival)| stays(arrival));
        open.subset(&Vec::from_iter(rows.map(|(row, _)| row)))
    }
}

/// The rows with an event time of `from` or later that had arrived by `through`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Cutoff {
    pub from: Micros,
    /// The last commit, and the latest event time among that commit's rows.
    pub through: (CommitNumber, Micros),
}

impl Cutoff {
    pub fn of_all_rows(through: CommitNumber) -> Self {
        Self { from: Micros::MIN, through: (through, Micros::MAX) }
    }

    pub fn is_of_all_rows(&self) -> bool {
        self.from == Micros::MIN
    }

    fn has(&self, commit: CommitNumber, time: Micros) -> bool {
        time >= self.from && (commit, time) <= self.through
    }

    pub(crate) fn remainder(&self, segment: &Arc<Segment>) -> Result<Option<Arc<Segment>>> {
        let (earliest, latest) = segment.span().into_inner();
        let (first, last) = segment.commit_span().into_inner();
        if latest < self.from || (first, earliest) > self.through {
            return Ok(Some(segment.clone()));
        }
        if self.has(last, earliest) && self.has(last, latest) {
            return Ok(None);
        }
        let open = segment.open();
        let live = segment.live_rows();
        let rows = live.iter().copied().zip(open.arrivals_of(&live)?.into_iter().zip(open.times_of(&live)?));
        let rows = rows.filter(|(_, (arrival, time))| !self.has(arrival.commit, *time));
        open.subset(&Vec::from_iter(rows.map(|(row, _)| row)))
    }
}

impl Stream {
    /// Puts what is left of each segment in its place.
    pub(crate) fn delete(&mut self, remainder: impl Fn(&Arc<Segment>) -> Result<Option<Arc<Segment>>>) -> Result<()> {
        let mut changed = Vec::new();
        let mut rests = Vec::new();
        for segment in self.segments() {
            let rest = remainder(segment)?;
            if !rest.as_ref().is_some_and(|rest| Arc::ptr_eq(rest, segment)) {
                changed.push(segment.clone());
                rests.extend(rest);
            }
        }
        self.remove(&changed);
        self.add(&rests);
        Ok(())
    }

    pub fn cut_off(&mut self, cutoff: Cutoff) -> Result<()> {
        self.delete(|segment| cutoff.remainder(segment))?;
        self.cutoffs.retain(|earlier| earlier.from < cutoff.from || earlier.through > cutoff.through);
        self.cutoffs.push(cutoff);
        if self.cutoffs.len() > KEPT_CUTOFFS {
            // The first may be that of a TRUNCATE.
            self.cutoffs.remove(1);
        }
        Ok(())
    }

    /// The commit whose rows the latest TRUNCATE in an open transaction has deleted.
    pub(crate) fn truncated_through(&self) -> Option<CommitNumber> {
        self.cutoffs.iter().rfind(|cutoff| cutoff.is_of_all_rows()).map(|cutoff| cutoff.through.0)
    }

    /// Takes the rows that have been cut off out of segments which were copied before that.
    pub(crate) fn reapply_cutoffs(&mut self) -> Result<()> {
        self.cutoffs.clone().into_iter().try_for_each(|cutoff| self.delete(|segment| cutoff.remainder(segment)))
    }

    /// Whether rows that it had at a commit may have been deleted since.
    pub fn has_lost_rows_since(&self, commit: CommitNumber) -> bool {
        self.last_cutoff > commit
    }
}
