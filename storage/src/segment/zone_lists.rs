//! A join index: what a segment has in each zone that it has been joined with.
//!
//! The same zones are asked about again and again with other time bounds, and most of a small
//! zone's rows lie on its border. So a zone's matches of all times are found once, and then only cut.

use std::sync::{Arc, Weak};

use foldhash::HashMap;

use super::{Filter, Matches, OpenSegment, SearchOptions, SegmentView};
use crate::space::{CellRanges, Region};
use crate::{Micros, Result};

/// A segment's lists start afresh when they have this many bytes for each of its rows.
const BYTES_A_ROW: usize = 16;
/// A segment's span is cut into at most so many periods. Only the rows of those that hold a bound are tested.
const PERIODS: usize = 64;

/// The addresses of the zone and of the view, and the least rows of a view's cell.
type ZoneKey = (usize, usize, usize);

#[derive(Debug)]
struct ZoneMatches {
    /// Its rows are apart, in the order of their periods, with the period of each.
    found: Matches,
    rows: Vec<u32>,
    periods: Vec<u8>,
    /// They keep the addresses in its name from being used again.
    _owners: (Weak<Region>, Option<Weak<dyn SegmentView>>),
}

#[derive(Debug, Default)]
pub(super) struct ZoneLists {
    lists: HashMap<ZoneKey, Arc<ZoneMatches>>,
    pub bytes: usize,
}

impl OpenSegment {
    /// The same as [`Self::find`] among all rows.
    pub(crate) fn find_in_zone(&self, filter: &Filter, zone: &Arc<Region>, reading: &SearchOptions) -> Result<Matches> {
        let find = |filter: &Filter| self.find(filter, 0..u32::MAX, Some(zone), reading);
        let has_only_times = filter.regions.is_empty() && filter.terms.is_empty() && filter.cells == CellRanges::all();
        if !has_only_times || self.is_small() || !self.is_in_memory() || self.has_unindexed_locations()? {
            return find(filter);
        }
        let SearchOptions { view, cell_rows, .. } = *reading;
        let name = (Arc::as_ptr(zone).addr(), view.map_or(0, |view| Arc::as_ptr(view).addr()), cell_rows);
        let known = self.zone_lists.read().lists.get(&name).cloned();
        let (list, border_rows) = match known {
            Some(list) => (list, 0),
            None => {
                let mut found = find(&Filter::new(CellRanges::all()))?;
                let bytes = size_of::<(ZoneKey, ZoneMatches, Region)>()
                    + found.rows.len() * (size_of::<u32>() + size_of::<u8>())
                    + size_of_val(&found.cells[..]);
                let (rows, periods) = self.by_period(std::mem::take(&mut found.rows))?;
                let (border_rows, _owners) = (found.border_rows, (Arc::downgrade(zone), view.map(Arc::downgrade)));
                let (list, mut kept) =
                    (Arc::new(ZoneMatches { found, rows, periods, _owners }), self.zone_lists.write());
                if kept.bytes + bytes > BYTES_A_ROW * self.rows() {
                    *kept = ZoneLists::default();
                }
                kept.lists.insert(name, list.clone());
                kept.bytes += bytes;
                (list, border_rows)
            }
        };
        // The rows of the period that holds a bound, or none at that end of the list if the bound cuts nothing.
        let around = |bound: Micros, cuts: bool, end: usize| {
            let start = |period: u8| list.periods.partition_point(|other| *other < period);
            cuts.then(|| self.periods()(bound)).map_or(end..end, |period| start(period)..start(period + 1))
        };
        let (from, to, span) = (*filter.times.start(), *filter.times.end(), self.span());
        let (first, last) = (around(from, from > *span.start(), 0), around(to, to < *span.end(), list.rows.len()));
        let inner = first.end..last.start.max(first.end);
        let mut rows = Vec::with_capacity(first.len() + inner.len() + last.len());
        rows.extend_from_slice(&list.rows[first]);
        rows.extend_from_slice(&list.rows[inner.end..last.end.max(inner.end)]);
        self.keep_in_times(&mut rows, filter)?;
        rows.extend_from_slice(&list.rows[inner]);
        Ok(Matches { rows, border_rows, ..list.found.clone() })
    }

    /// Gives the period of the span that a time is in, or the nearest.
    fn periods(&self) -> impl Fn(Micros) -> u8 {
        let (earliest, latest) = self.span().into_inner();
        let shift = (latest.abs_diff(earliest) / PERIODS as u64 + 1).next_power_of_two().ilog2();
        move |time| (time.clamp(earliest, latest).abs_diff(earliest) >> shift) as u8
    }

    /// Sorts rows by their periods, and gives those too.
    fn by_period(&self, rows: Vec<u32>) -> Result<(Vec<u32>, Vec<u8>)> {
        let (times, period, mut next) = (self.times()?, self.periods(), [0; PERIODS + 1]);
        let periods: Vec<_> = rows.iter().map(|row| period(times[*row as usize])).collect();
        periods.iter().for_each(|period| next[usize::from(*period) + 1] += 1);
        (0..PERIODS).for_each(|period| next[period + 1] += next[period]);
        let mut sorted = (vec![0; rows.len()], vec![0; rows.len()]);
        for (row, period) in rows.into_iter().zip(periods) {
            let place = &mut next[usize::from(period)];
            (sorted.0[*place], sorted.1[*place]) = (row, period);
            *place += 1;
        }
        Ok(sorted)
    }
}
