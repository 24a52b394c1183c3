//! Writes anew the segments that still hold rows or columns which no query can see.

use std::sync::Arc;

use super::install::{install, replace};
use crate::commit::Committer;
use crate::{Error, Micros, ObjectId, Result, Segment, Stream, segment};

/// A pass is repeated if a commit or a merge has replaced one of its segments meanwhile.
const MAX_PASSES: usize = 100;

fn has_dead_data(stream: &Stream, segment: &Segment, horizon: Micros) -> bool {
    let mut columns = stream.definition.columns.iter().enumerate();
    segment.deleted_count() > 0
        || *segment.span().start() < horizon
        || columns.any(|(position, column)| column.is_dropped && segment.has_values(position))
}

/// Returns whether the segment was still there to be replaced.
fn rewrite(committer: &Committer, stream: &Stream, segment: &Arc<Segment>, horizon: Micros) -> Result<bool> {
    let open = segment.open();
    let expired: Vec<_> =
        (0..).zip(open.times()?.iter()).filter(|(_, time)| **time < horizon).map(|(row, _)| row).collect();
    let old = std::slice::from_ref(segment);
    match segment.without(&expired) {
        Some(rest) => install(committer, stream, old, &[Arc::new(segment::merge(&stream.definition, &[rest])?)]),
        None => replace(committer, stream, old, &[]),
    }
}

/// Erases from a stream's segments what has been deleted or dropped, and what had expired by `now`.
pub(super) fn erase(committer: &Committer, id: ObjectId, now: Micros) -> Result<()> {
    for _ in 0..MAX_PASSES {
        let Some(stream) = committer.snapshot().stream(id).cloned() else { return Ok(()) };
        let horizon = stream.horizon(now);
        let dead: Vec<_> =
            stream.segments().filter(|segment| has_dead_data(&stream, segment, horizon)).cloned().collect();
        let mut is_done = true;
        for segment in dead {
            is_done &= rewrite(committer, &stream, &segment, horizon)?;
        }
        if is_done {
            return Ok(());
        }
    }
    Err(Error::Conflict(committer.snapshot().with_id(id).map_or("", |relation| relation.name()).to_owned()))
}
