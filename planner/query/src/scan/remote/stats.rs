//! A stream's rows, bytes and views for the system views. Each row is counted once, however many replicas it has.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stardb_storage::space::CellRanges;
use stardb_storage::{Filter, Micros, Stream};
use stardb_types::Result;

use super::{ScanKind, StreamAccess};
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

    /// The sum over all workers.
    pub fn of(stream: &Arc<Stream>, context: &PlanContext) -> Result<Self> {
        let filter = Filter::new(CellRanges::all());
        let access = StreamAccess::to(stream, &filter, context);
        let Some(remote) = access.remote else {
            return Self::of_local_cells(stream, &access.cells, context.eval.statement_time);
        };
        let decode = |bytes: &[u8]| Ok(bincode::deserialize::<Self>(bytes)?);
        let mut all = Self::default();
        for stats in remote.gather(&filter, ScanKind::Stats(context.eval.statement_time), decode)? {
            stats.slots.into_iter().for_each(|(slot, more)| *all.slots.entry(slot).or_default() += more);
            for (definition, more) in stats.views {
                match all.views.iter_mut().find(|(known, _)| *known == definition) {
                    Some((_, sums)) => *sums = [sums[0] + more[0], sums[1] + more[1]],
                    None => all.views.push((definition, more)),
                }
            }
        }
        Ok(all)
    }

    pub fn total(&self) -> SlotStats {
        let mut total = SlotStats::default();
        self.slots.values().for_each(|slot| total += *slot);
        total
    }
}
