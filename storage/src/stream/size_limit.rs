//! Which rows a stream drops to stay within its `max_size`.
//!
//! Rows that are dated ahead of the clock would always be the newest, and so in time push all others out. They are
//! therefore counted separately. Past rows may take all of `max_size`. Future rows get what is left, or an eighth of
//! `max_size` if that is more, and are dropped in the order of their arrival.

use serde::{Deserialize, Serialize};

use crate::{CommitNumber, Cutoff, Micros, Segment};

/// What the limit needs to know of a segment, or of the part of one that a node answers for.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct SegmentSize {
    pub earliest: Micros,
    pub latest: Micros,
    pub last_commit: CommitNumber,
    pub bytes: usize,
}

impl SegmentSize {
    pub fn of(segment: &Segment) -> Self {
        let (earliest, latest) = segment.span().into_inner();
        Self { earliest, latest, last_commit: *segment.commit_span().end(), bytes: segment.bytes() }
    }

    pub fn is_ahead_of(&self, now: Micros) -> bool {
        self.earliest > now
    }
}

/// The rows ahead of the clock that are to go, if there are too many.
pub fn excess_ahead(sizes: &[SegmentSize], now: Micros, max_size: usize) -> Option<Cutoff> {
    let (mut ahead, others): (Vec<SegmentSize>, Vec<_>) = sizes.iter().partition(|size| size.is_ahead_of(now));
    let total = |sizes: &[SegmentSize]| sizes.iter().map(|size| size.bytes).sum::<usize>();
    let room = max_size.saturating_sub(total(&others)).max(max_size / 8);
    let mut bytes = total(&ahead);
    if bytes <= room {
        return None;
    }
    ahead.sort_by_key(|size| (size.last_commit, size.latest));
    // A little more is dropped than needed, since each cutoff reloads the stream's continuous queries.
    let dropped = ahead.iter().take_while(|size| {
        let is_too_much = bytes > room - room / 8;
        bytes -= size.bytes;
        is_too_much
    });
    let cutoffs = dropped.map(|size| Cutoff { from: size.earliest, through: (size.last_commit, size.latest) });
    cutoffs.reduce(|earlier, later| Cutoff { from: earlier.from.min(later.from), ..later })
}
