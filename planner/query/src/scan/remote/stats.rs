//! A stream's rows, bytes and views for the system views. Each row is counted once, however many replicas it has.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stardb_storage::space::CellRanges;
use stardb_storage::{Filter, Micros, Stream};
use stardb_types::Result;

use super::{ScanKind, ScanRequest, StreamAccess, cluster_of};
use crate::PlanContext;

#[derive(Default, Clone, Copy, Serialize, Deserialize)]
pub struct SlotStats {
    /// The rows that retention has not hidden.
    pub rows: i64,
    pub bytes: i64,
    pub resident_bytes: i64,
    pub segments: i64,
    pub segments_on_disk: i64,
}

impl std::ops::AddAssign for SlotStats {
    fn add_assign(&mut self, other: Self) {
        self.rows += other.rows;
        self.bytes += other.bytes;
        self.resident_bytes += other.resident_bytes;
        self.segments += other.segments;
        self.segments_on_disk += other.segments_on_disk;
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct StreamStats {
    /// By the start and the end of each slot.
    pub slots: BTreeMap<(Micros, Micros), SlotStats>,
    /// Each view's definition, bytes and hits.
    pub views: Vec<(String, [i64; 2])>,
}

impl StreamStats {
    pub(super) fn of_local_cells(stream: &Stream, cells: &CellRanges, now: Micros) -> Result<Self> {
        let mut stats = Self::default();
        let horizon = stream.horizon(now);
        for segment in stream.segments() {
            let open = segment.open();
            let slot = stream.slot_of(segment, now);
            let ranges = open.rows_in(cells)?;
            let rows_in_cells: usize = ranges.iter().map(ExactSizeIterator::len).sum();
            let share = |bytes: usize| (bytes as u128 * rows_in_cells as u128 / segment.rows() as u128) as i64;
            let rows = match *segment.span().start() < horizon || segment.deleted_count() > 0 {
                true => open.select(&Filter { times: horizon..=Micros::MAX, ..Filter::new(cells.clone()) })?.len(),
                false => rows_in_cells,
            };
            if rows_in_cells > 0 {
                *stats.slots.entry((slot.start(), slot.end())).or_default() += SlotStats {
                    rows: rows as i64,
                    bytes: share(segment.bytes()),
                    resident_bytes: share(segment.resident_bytes()),
                    segments: 1,
                    segments_on_disk: (!segment.is_in_memory()).into(),
                };
            }
        }
        stats
            .views
            .extend(stream.views().into_iter().map(|view| (view.definition, [view.bytes as i64, view.hits as i64])));
        Ok(stats)
    }

    /// Each stream of a statement's snapshot, with the sum over all its workers.
    pub fn of_all(context: &PlanContext) -> Result<Vec<(&Arc<Stream>, Self)>> {
        let filter = Filter::new(CellRanges::all());
        let now = context.eval.statement_time;
        let snapshot = &context.eval.snapshot;
        let accesses: Vec<_> =
            snapshot.streams().map(|stream| (stream, StreamAccess::to(stream, &filter, context))).collect();
        // What an open transaction has changed is added stream by stream.
        let is_plain = |stream: &Stream, access: &StreamAccess| {
            access.remote.is_some()
                && stream.pending_deletions.is_empty()
                && stream.segments().all(|segment| segment.is_committed())
        };
        let plain = accesses.iter().filter(|(stream, access)| is_plain(stream, access));
        let requests: Vec<_> = plain
            .map(|(stream, _)| ScanRequest::new(stream.definition.clone(), &filter, ScanKind::Stats(now)))
            .collect();
        let cluster = cluster_of(&context.runtime).filter(|_| !requests.is_empty());
        let mut answers =
            cluster.into_iter().flat_map(|cluster| cluster.run_together(snapshot.commit, requests.clone()));
        let decode = |bytes: &[u8]| Ok(bincode::deserialize::<Self>(bytes)?);
        let mut all = Vec::new();
        for (stream, access) in accesses {
            let answer = is_plain(stream, &access).then(|| answers.next()).flatten().flatten();
            let by_worker = match (answer, &access.remote) {
                (Some(values), _) => values.iter().map(|bytes| decode(bytes)).collect::<Result<_>>()?,
                (None, Some(remote)) => remote.gather(&filter, ScanKind::Stats(now), decode)?,
                (None, None) => vec![Self::of_local_cells(stream, &access.cells, now)?],
            };
            all.push((stream, Self::sum(by_worker)));
        }
        Ok(all)
    }

    fn sum(by_worker: Vec<Self>) -> Self {
        let mut all = Self::default();
        for stats in by_worker {
            stats.slots.into_iter().for_each(|(slot, more)| *all.slots.entry(slot).or_default() += more);
            for (definition, more) in stats.views {
                match all.views.iter_mut().find(|(known, _)| *known == definition) {
                    Some((_, sums)) => *sums = [sums[0] + more[0], sums[1] + more[1]],
                    None => all.views.push((definition, more)),
                }
            }
        }
        all
    }

    pub fn total(&self) -> SlotStats {
        let mut total = SlotStats::default();
        self.slots.values().for_each(|slot| total += *slot);
        total
    }
}
