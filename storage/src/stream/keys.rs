//! Finds out which of some unique keys a stream's rows have.

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Stream;
use crate::fingerprint::{Fingerprint, KeyProbe};
use crate::space::CellRanges;
use crate::{CommitNumber, Filter, Micros, ObjectId, Result, Segment, StreamDefinition};

/// A [`KeySummary`] lists the keys of at most this many rows.
const LISTED_ROWS: usize = 1 << 20;

/// The keys that a transaction adds to a stream, for a cluster to compare with those of other transactions.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KeySummary {
    pub stream: ObjectId,
    /// No row had any of the keys at this commit.
    pub checked: CommitNumber,
    pub times: RangeInclusive<Micros>,
    /// Their hashes in ascending order, unless they are too many.
    pub hashes: Option<Arc<[u64]>>,
}

fn times_of(segments: &[&Arc<Segment>]) -> Option<RangeInclusive<Micros>> {
    let spans = segments.iter().map(|segment| segment.span());
    spans.reduce(|all, next| *all.start().min(next.start())..=*all.end().max(next.end()))
}

impl KeySummary {
    pub(crate) fn of(stream: &StreamDefinition, checked: CommitNumber, rows: &[&Arc<Segment>]) -> Result<Option<Self>> {
        let mut hashes = None;
        if rows.iter().map(|segment| segment.rows()).sum::<usize>() <= LISTED_ROWS {
            let mut all = Vec::new();
            for segment in rows {
                all.extend(
                    segment
                        .open()
                        .keys_of(stream, &segment.live_rows())?
                        .into_iter()
                        .map(|(probe, _)| probe.key.hash()),
                );
            }
            all.sort_unstable();
            hashes = Some(all.into());
        }
        Ok(times_of(rows).map(|times| Self { stream: stream.id, checked, times, hashes }))
    }

    /// Whether the two may have a key in common.
    pub fn may_meet(&self, other: &Self) -> bool {
        let overlap = self.times.start() <= other.times.end() && other.times.start() <= self.times.end();
        overlap
            && self.hashes.as_ref().zip(other.hashes.as_ref()).is_none_or(|(ours, theirs)| {
                let (few, many) = if ours.len() < theirs.len() { (ours, theirs) } else { (theirs, ours) };
                few.iter().any(|hash| many.binary_search(hash).is_ok())
            })
    }
}

fn find_keys<'a>(
    stream: &StreamDefinition,
    segments: impl Iterator<Item = &'a Arc<Segment>>,
    mut probes: Vec<KeyProbe>,
    cells: &CellRanges,
) -> Result<Vec<Fingerprint>> {
    probes.sort_unstable_by_key(|probe| probe.time);
    let mut found = Vec::new();
    for segment in segments {
        let later = &probes[probes.partition_point(|probe| probe.time < *segment.span().start())..];
        let within = &later[..later.partition_point(|probe| probe.time <= *segment.span().end())];
        if !within.is_empty() {
            found.extend(segment.open().find_keys(stream, within, cells)?);
        }
    }
    Ok(found)
}

impl Stream {
    /// Those of some keys that a row in some cells has, wherever it is.
    pub fn taken_keys(&self, mut probes: Vec<KeyProbe>, cells: &CellRanges) -> Result<Vec<Fingerprint>> {
        let times = probes.iter().map(|probe| probe.time);
        let Some((earliest, latest)) = times.clone().min().zip(times.max()) else { return Ok(Vec::new()) };
        let filter = Filter { times: earliest..=latest, ..Filter::new(cells.clone()) };
        if let Some(remote) = self.remote_for(&filter) {
            return remote.taken_keys(&filter, probes);
        }
        let segments = self.segments_for(&filter);
        let newest = segments.iter().map(|segment| *segment.span().end()).max();
        probes.retain(|probe| Some(probe.time) <= newest);
        find_keys(&self.definition, segments.iter(), probes, cells)
    }

    /// Whether a row that has no commit yet has the key of one that was committed after `checked`.
    pub(crate) fn repeats_key_since(&self, checked: CommitNumber) -> Result<bool> {
        let later = self.segments().filter(|segment| segment.may_be_after(checked));
        let (others, own): (Vec<_>, Vec<_>) = later.partition(|segment| segment.is_committed());
        let Some(times) = times_of(&own) else { return Ok(false) };
        let filter = Filter { times, ..Filter::new(CellRanges::all()) };
        let mut probes = Vec::new();
        for segment in others.into_iter().filter(|segment| filter.may_match(segment)) {
            let open = segment.open();
            let mut rows = segment.live_rows();
            open.keep_committed(&mut rows, checked, CommitNumber::UNCOMMITTED)?;
            open.keep_in_times(&mut rows, &filter)?;
            if !rows.is_empty() {
                probes.extend(open.keys_of(&self.definition, &rows)?.into_iter().map(|(probe, _)| probe));
            }
        }
        Ok(!find_keys(&self.definition, own.into_iter(), probes, &filter.cells)?.is_empty())
    }

    /// The stream without the rows of the open transaction that looks at it.
    pub fn committed(&self) -> Self {
        let mut stream = self.clone();
        stream.remove(&Vec::from_iter(self.segments().filter(|segment| !segment.is_committed()).cloned()));
        stream
    }
}
