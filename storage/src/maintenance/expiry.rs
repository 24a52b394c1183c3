//! Frees the rows that retention or `max_size` has given up.
//!
//! Rows go a segment at a time. So one with a stray time, such as a device's 2099 or 1970, is first taken out of the
//! segment of its neighbours, whose fate it must not change.

use std::sync::Arc;

use super::install::{install, replace};
use crate::commit::Committer;
use crate::size_limit::{SegmentSize, excess_ahead};
use crate::{ArrivalSet, Change, Micros, Result, Segment, Slot, Stream};

const SECOND: Micros = 1_000_000;
const HOUR: Micros = 3600 * SECOND;

/// How far past the clock a segment's rows may reach while they stay with those that have happened. It is small
/// beside the time for which the stream keeps rows.
pub(crate) fn allowed_lead(stream: &Stream, now: Micros) -> Micros {
    let by_retention =
        stream.definition.retention.map_or(24 * HOUR, |retention| (retention / 4).clamp(8 * SECOND, 2 * HOUR));
    if stream.definition.max_size.is_none() {
        return by_retention;
    }
    let mut ends: Vec<_> = stream.segments().map(|segment| *segment.span().end()).collect();
    ends.sort_unstable();
    let median_age = ends.get(ends.len() / 2).map_or(0, |end| now.saturating_sub(*end));
    (median_age / 8).clamp(2 * SECOND, HOUR).min(by_retention)
}

/// Whether a segment has both rows that have happened and rows that are far ahead.
pub(crate) fn is_mixed(segment: &Segment, now: Micros, lead: Micros) -> bool {
    *segment.span().start() <= now && *segment.span().end() > now.saturating_add(lead)
}

/// Whether a segment is mixed, and to be split now. Rows that lie densely ahead, as a timetable's do, would be mixed
/// again at once, so those wait until an eighth of them have come.
pub(crate) fn is_to_be_split(segment: &Arc<Segment>, now: Micros, lead: Micros) -> Result<bool> {
    if !is_mixed(segment, now, lead) {
        return Ok(false);
    }
    let open = segment.open();
    let times = open.times()?;
    let count_until = |time: Micros| times.iter().filter(|own| **own <= time).count();
    let come = count_until(now.saturating_add(lead / 2));
    Ok(8 * come >= times.len() || count_until(now.saturating_add(16 * lead)) == come)
}

/// The rows of a segment from one time up to another, and those after that.
pub(crate) fn split(segment: &Arc<Segment>, from: Micros, up_to: Micros) -> Result<Vec<Arc<Segment>>> {
    let open = segment.open();
    let times = open.times()?;
    let kept = (0..segment.rows() as u32).filter(|row| times[*row as usize] >= from);
    let (before, after): (Vec<_>, Vec<_>) = kept.partition(|row| times[*row as usize] <= up_to);
    Ok(open.subset(&before)?.into_iter().chain(open.subset(&after)?).collect())
}

/// Frees what has expired, and takes the rows with stray times out of the other segments.
pub(super) fn expire(committer: &Committer, stream: &Stream, horizon: Micros, now: Micros) -> Result<()> {
    let lead = allowed_lead(stream, now);
    // A slot is at most an eighth of the retention wide, so only sparse and stray rows lie so far before the horizon.
    let long_expired = horizon
        .saturating_sub(stream.definition.retention.map_or(Micros::MAX, |retention| (retention / 4).max(8 * SECOND)));
    let (expired, others): (Vec<_>, Vec<_>) =
        stream.segments().cloned().partition(|segment| *segment.span().end() < horizon);
    if !expired.is_empty() {
        replace(committer, stream, &expired, &[])?;
    }
    let mut old = Vec::new();
    let mut new = Vec::new();
    for segment in others {
        let has_long_expired = horizon > Micros::MIN && *segment.span().start() < long_expired;
        if has_long_expired || is_to_be_split(&segment, now, lead)? {
            let pieces = split(&segment, horizon, now.saturating_add(lead / 2))?;
            // Each swap copies the head, so its segments go together.
            if segment.is_small() {
                old.push(segment);
                new.extend(pieces);
            } else {
                install(committer, stream, &[segment], &pieces)?;
            }
        }
    }
    if old.is_empty() { Ok(()) } else { install(committer, stream, &old, &new) }
}

/// Deletes a lone node's rows past a stream's `max_size`. That changes answers, so it is a commit.
pub(super) fn keep_to_size(committer: &Committer, stream: &Stream, now: Micros) -> Result<()> {
    let Some(max_size) = stream.definition.max_size.filter(|max_size| stream.bytes() > *max_size) else {
        return Ok(());
    };
    let name = &stream.definition.name;
    let id = stream.definition.id;
    let sizes: Vec<_> = stream.segments().map(|segment| SegmentSize::of(segment)).collect();
    let mut changes =
        Vec::from_iter(excess_ahead(&sizes, now, max_size).map(|rows| Change::CutOff { name: name.clone(), id, rows }));
    let oldest = oldest_past(stream, now, max_size);
    if !oldest.is_empty() {
        changes.push(Change::DeleteArrivals { name: name.clone(), id, rows: ArrivalSet::of(&oldest)? });
    }
    let mut writer = committer.lock_writer();
    // A larger limit that has been set meanwhile must keep the rows.
    let is_unchanged =
        committer.snapshot().stream(id).is_some_and(|latest| latest.definition.max_size == Some(max_size));
    if committer.is_replica() || !is_unchanged {
        return Ok(());
    }
    changes.into_iter().try_for_each(|change| committer.commit_change(&mut writer, change))
}

/// The oldest slots of the rows that have happened, while the rest exceed `max_size`. Only the newest slot is
/// given up in part.
fn oldest_past(stream: &Stream, now: Micros, max_size: usize) -> Vec<Arc<Segment>> {
    let mut segments: Vec<_> =
        stream.segments().filter(|segment| !SegmentSize::of(segment).is_ahead_of(now)).cloned().collect();
    let latest = |segment: &Segment| now.min(*segment.span().end());
    segments.sort_by_key(|segment| (latest(segment), *segment.commit_span().end()));
    let mut bytes: usize = segments.iter().map(|segment| segment.bytes()).sum();
    let slot = |segment: &Segment| Slot::of(latest(segment), latest(segment), stream.definition.retention);
    let newest = segments.last().map(|segment| slot(segment));
    let mut broken = None;
    segments.retain(|segment| {
        if bytes > max_size {
            broken = Some(slot(segment)).filter(|slot| Some(*slot) != newest);
        }
        let goes = bytes > max_size || broken == Some(slot(segment));
        bytes -= if goes { segment.bytes() } else { 0 };
        goes
    });
    segments
}
