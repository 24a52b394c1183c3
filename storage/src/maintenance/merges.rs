//! Chooses the segments to merge. A row is rewritten only as often as its segment grows severalfold.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::expiry::{allowed_lead, is_mixed};
use crate::slot::SPLIT_ROWS;
use crate::{Micros, Segment, Slot, Stream};
use std::collections::HashSet;

type MergeGroup = Vec<Arc<Segment>>;

/// How many segments of about one size are merged, in the head and in a slot that is filling.
const HEAD_FAN_IN: usize = 8;
const SLOT_FAN_IN: usize = 4;
/// Late rows wait in their own segments until there is one for this many rows of the slot's largest segment.
const LATE_PART: usize = 8;
/// A segment is written anew once one in this many of its rows has been deleted.
const DELETED_PART: usize = 8;
/// Keeps the offsets of text columns far from overflow.
const MAX_BYTES: usize = 1 << 30;
/// A merge of the head may take this much under any memory limit, so that its result can be sealed.
const LEAST_HEAD_BYTES: usize = 8 << 20;
/// When history is loaded, its slots widen with the clock only up to this many rows.
const SPARSE_ROWS: usize = 1 << 18;

/// The merges of small segments that are due. Segments far ahead of the clock are merged only with each other.
pub(crate) fn of_head(stream: &Stream, now: Micros, memory_limit: usize) -> Vec<MergeGroup> {
    let latest = now.saturating_add(allowed_lead(stream, now));
    let (ahead, others): (MergeGroup, MergeGroup) =
        stream.head().iter().cloned().partition(|segment| *segment.span().end() > latest);
    let max_bytes = (max_bytes(stream) / 4).min((memory_limit / 32).max(LEAST_HEAD_BYTES));
    let tiers = [others, ahead].map(|segments| tiers(&segments, HEAD_FAN_IN));
    tiers.iter().flatten().flat_map(|tier| fitting(tier, HEAD_FAN_IN, SPLIT_ROWS - 1, max_bytes)).collect()
}

/// The merges of sealed segments that are due, newest slot first.
pub(super) fn of_slots(stream: &Stream, now: Micros, memory_limit: usize) -> Vec<MergeGroup> {
    // A slot's age is taken from the newest rows, so that old data is as finely cut as it was live.
    let frontier = stream.sealed().iter().map(|segment| *segment.span().start()).max().unwrap_or(now).min(now);
    // A merge holds its rows about four times over.
    let max_bytes = max_bytes(stream).min(memory_limit / 32);
    let mut groups = Vec::new();
    let lead = allowed_lead(stream, now);
    let unmixed: MergeGroup = stream
        .sealed()
        .iter()
        .filter(|segment| !is_mixed(segment, now, lead) && !segment.is_damaged())
        .cloned()
        .collect();
    for (slot, segments) in by_slot(stream, &unmixed, now).into_iter().rev() {
        if rows(&segments) <= SPARSE_ROWS {
            groups.extend(of_slot(segments, slot.end() <= now, max_bytes));
        } else {
            let slots = by_slot(stream, &segments, frontier).into_iter().rev();
            groups.extend(slots.flat_map(|(slot, segments)| of_slot(segments, slot.end() <= frontier, max_bytes)));
        }
    }
    let merging: HashSet<_> = groups.iter().flatten().map(Arc::as_ptr).collect();
    let wasteful = unmixed.into_iter().filter(|segment| segment.deleted_count() * DELETED_PART >= segment.rows());
    groups.extend(wasteful.filter(|segment| !merging.contains(&Arc::as_ptr(segment))).map(|segment| vec![segment]));
    groups
}

fn max_bytes(stream: &Stream) -> usize {
    stream.definition.max_size.map_or(MAX_BYTES, |size| (size / 16).min(MAX_BYTES))
}

fn rows(segments: &[Arc<Segment>]) -> usize {
    segments.iter().map(|segment| segment.rows()).sum()
}

fn by_slot(stream: &Stream, segments: &[Arc<Segment>], now: Micros) -> BTreeMap<Slot, MergeGroup> {
    let mut slots: BTreeMap<_, MergeGroup> = BTreeMap::new();
    segments.iter().for_each(|segment| slots.entry(stream.slot_of(segment, now)).or_default().push(segment.clone()));
    slots
}

fn of_slot(mut segments: MergeGroup, is_closed: bool, max_bytes: usize) -> Vec<MergeGroup> {
    segments.retain(|segment| segment.decoded_bytes() < max_bytes - max_bytes / LATE_PART);
    segments.sort_by_key(|segment| *segment.span().start());
    let is_worthwhile = |group: &MergeGroup| {
        let largest = group.iter().map(|segment| segment.rows()).max().unwrap_or(0);
        (rows(group) - largest) * LATE_PART >= largest
    };
    let mut groups = if is_closed { fitting(&segments, 2, usize::MAX, max_bytes) } else { Vec::new() };
    groups.retain(is_worthwhile);
    if groups.is_empty() {
        let tiers = tiers(&segments, SLOT_FAN_IN);
        groups.extend(tiers.iter().flat_map(|tier| fitting(tier, SLOT_FAN_IN, usize::MAX, max_bytes)));
    }
    groups
}

/// The segments by size, each tier `fan_in` times the one before.
fn tiers(segments: &[Arc<Segment>], fan_in: usize) -> Vec<MergeGroup> {
    let mut tiers: BTreeMap<_, MergeGroup> = BTreeMap::new();
    segments.iter().for_each(|segment| tiers.entry(segment.rows().ilog(fan_in)).or_default().push(segment.clone()));
    tiers.into_values().collect()
}

/// Runs of segments that stay within some rows and bytes, while at least `fan_in` are left.
fn fitting(mut segments: &[Arc<Segment>], fan_in: usize, max_rows: usize, max_bytes: usize) -> Vec<MergeGroup> {
    let mut groups = Vec::new();
    while segments.len() >= fan_in {
        let mut rows = 0;
        let mut bytes = 0;
        let fitting = segments.iter().take_while(|segment| {
            rows += segment.rows();
            bytes += segment.decoded_bytes();
            rows <= max_rows && bytes <= max_bytes
        });
        let (group, later) = segments.split_at(fitting.count().max(1));
        groups.extend((group.len() > 1).then(|| group.to_vec()));
        segments = later;
    }
    groups
}
