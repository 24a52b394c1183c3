//! Frees the rows that are past a stream's retention or `max_size`.
//!
//! Rows are freed a segment at a time. So a row with a stray time, such as a device's 2099 or 1970, is first split off
//! from its segment, where it would change when the other rows are freed.

use std::sync::Arc;

use super::install::{install, replace};
use crate::CommitNumber;
use crate::commit::Committer;
use crate::size_limit::{SegmentSize, excess_ahead};
use crate::{ArrivalSet, Change, Micros, Result, Segment, Slot, Stream};

const SECOND: Micros = 1_000_000;
const HOUR: Micros = 3600 * SECOND;

/// The time by which rows may be taken for expired and freed.
pub(super) fn surely_past(committer: &Committer) -> Micros {
    let earliest = *committer.clock.possible_times().start();
    // A node may be asked for the rows of a commit by another whose clock is behind its own.
    if committer.is_replica() { committer.snapshot().time.min(earliest) } else { earliest }
}

/// How far ahead of the clock a row may be and still share a segment with past rows. This is small compared with the
/// time for which the stream keeps rows.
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

/// Whether a segment has both past rows and rows that are more than `lead` ahead of the clock.
pub(crate) fn is_mixed(segment: &Segment, now: Micros, lead: Micros) -> bool {
    *segment.span().start() <= now && *segment.span().end() > now.saturating_add(lead)
}

/// Whether a segment is mixed and should be split now. Dense future rows, such as a timetable's, would be mixed again
/// at once, so their segment waits until an eighth of its rows are due.
pub(crate) fn should_split(segment: &Arc<Segment>, now: Micros, lead: Micros) -> Result<bool> {
    if !is_mixed(segment, now, lead) {
        return Ok(false);
    }
    let open = segment.open();
    let times = open.times_of(&segment.live_rows())?;
    let count_until = |time: Micros| times.iter().filter(|own| **own <= time).count();
    let due = count_until(now.saturating_add(lead / 2));
    Ok(8 * due >= times.len() || count_until(now.saturating_add(16 * lead)) == due)
}

/// Splits a segment into the rows in `from..=up_to` and the later ones. Earlier rows are dropped.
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
        if has_long_expired || should_split(&segment, now, lead)? {
            let pieces = split(&segment, horizon, now.saturating_add(lead / 2))?;
            // Each swap copies the head, so the small segments are swapped all at once.
            if segment.is_small() {
                old.push(segment);
                new.extend(pieces);
            } else {
                install(committer, stream, &[segment], &pieces)?;
            }
        }
    }
    if old.is_empty() { Ok(()) } else { install(committer, stream, &old, &new).map(drop) }
}

/// Deletes a lone node's rows past a stream's `max_size`. That changes answers, so it is a commit.
pub(super) fn enforce_max_size(committer: &Committer, stream: &Stream, now: Micros) -> Result<()> {
    let Some(max_size) = stream.definition.max_size.filter(|max_size| stream.bytes() > *max_size) else {
        return Ok(());
    };
    let name = &stream.definition.name;
    let id = stream.definition.id;
    let sizes: Vec<_> = stream.segments().map(|segment| SegmentSize::of(segment)).collect();
    let mut changes =
        Vec::from_iter(excess_ahead(&sizes, now, max_size).map(|rows| Change::CutOff { name: name.clone(), id, rows }));
    let oldest = oldest_over_limit(stream, now, max_size);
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

/// The segments to drop so that the past rows fit in `max_size`, oldest first. Slots are dropped whole, except for the
/// newest.
fn oldest_over_limit(stream: &Stream, now: Micros, max_size: usize) -> Vec<Arc<Segment>> {
    let mut segments: Vec<_> =
        stream.segments().filter(|segment| !SegmentSize::of(segment).is_ahead_of(now)).cloned().collect();
    let latest = |segment: &Segment| now.min(*segment.span().end());
    segments.sort_by_key(|segment| (latest(segment), *segment.commit_span().end()));
    let mut bytes: usize = segments.iter().map(|segment| segment.bytes()).sum();
    let slot = |segment: &Segment| Slot::of(latest(segment), latest(segment), stream.definition.retention);
    let newest = segments.last().map(|segment| slot(segment));
    let mut dropped_slot = None;
    segments.retain(|segment| {
        if bytes > max_size {
            dropped_slot = Some(slot(segment)).filter(|slot| Some(*slot) != newest);
        }
        let is_dropped = bytes > max_size || dropped_slot == Some(slot(segment));
        bytes -= if is_dropped { segment.bytes() } else { 0 };
        is_dropped
    });
    segments
}

/// Lets a lone node's stream forget its old deletions.
pub(super) fn forget_deletions(committer: &Committer, stream: &Stream, now: Micros) -> Result<()> {
    let Some(through) = stream.forgettable_deletions(now, CommitNumber::UNCOMMITTED) else { return Ok(()) };
    let change = Change::ForgetDeletions { name: stream.definition.name.clone(), id: stream.definition.id, through };
    let mut writer = committer.lock_writer();
    if committer.is_replica() { Ok(()) } else { committer.commit_change(&mut writer, change) }
}
