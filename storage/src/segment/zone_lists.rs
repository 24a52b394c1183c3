//! A join index: what a segment has in each zone that it has been joined with.
//!
//! The same zones are queried again and again with other time bounds, and most of a small zone's rows lie on its
//! border. So a zone's matches are found once for all times, and later only filtered.

use std::sync::{Arc, Weak};

use foldhash::HashMap;

use super::{Condition, Filter, Matches, OpenSegment, SearchOptions, SegmentView};
use crate::space::{CellRanges, Region};
use crate::{Micros, Result};

/// A segment's lists start afresh when they have this many bytes for each of its rows.
const BYTES_PER_ROW: usize = 16;
/// A segment's span is cut into at most so many periods. Only the rows of those that hold a bound are tested.
const PERIODS: usize = 64;

/// The addresses of the zone and of the view, and the least rows of a view's cell.
type ZoneKey = (usize, usize, usize);

#[derive(Debug)]
struct ZoneMatches {
    /// The matches without their rows. Those are in `rows`, sorted by period, with each row's period in `periods`.
    matches: Matches,
    rows: Vec<u32>,
    periods: Vec<u8>,
    /// Keeps the addresses in the [`ZoneKey`] from being reused.
    _owners: (Weak<Region>, Option<Weak<dyn SegmentView>>),
}

#[derive(Debug, Default)]
pub(super) struct ZoneLists {
    lists: HashMap<ZoneKey, Arc<ZoneMatches>>,
    pub bytes: usize,
}

impl OpenSegment {
    /// The same as [`Self::find`] among all rows.
    pub(crate) fn find_in_zone(&self, filter: &Filter, zone: &Arc<Region>, options: &SearchOptions) -> Result<Matches> {
        let find = |filter: &Filter| self.find(filter, 0..u32::MAX, Some(zone), options);
        let is_everywhere = filter.regions.is_empty()
            && filter.cells == CellRanges::all()
            && !filter.conditions.iter().any(Condition::is_spatial);
        if !is_everywhere
            || !filter.terms.is_empty()
            || self.is_small()
            || !self.is_in_memory()
            || self.has_unindexed_locations()?
        {
            return find(filter);
        }
        let SearchOptions { view, cell_rows, .. } = *options;
        let key = (Arc::as_ptr(zone).addr(), view.map_or(0, |view| Arc::as_ptr(view).addr()), cell_rows);
        let known = self.zone_lists.read().lists.get(&key).cloned();
        let (list, border_rows) = match known {
            Some(list) => (list, 0),
            None => {
                let mut matches = find(&Filter::new(CellRanges::all()))?;
                let bytes = size_of::<(ZoneKey, ZoneMatches, Region)>()
                    + matches.rows.len() * (size_of::<u32>() + size_of::<u8>())
                    + size_of_val(&matches.cells[..]);
                let (rows, periods) = self.by_period(std::mem::take(&mut matches.rows))?;
                let border_rows = matches.border_rows;
                let _owners = (Arc::downgrade(zone), view.map(Arc::downgrade));
                let list = Arc::new(ZoneMatches { matches, rows, periods, _owners });
                let mut kept = self.zone_lists.write();
                if kept.bytes + bytes > BYTES_PER_ROW * self.rows() {
                    *kept = ZoneLists::default();
                }
                kept.lists.insert(key, list.clone());
                kept.bytes += bytes;
                (list, border_rows)
            }
        };
        // The rows of the period that holds a bound, or none at that end of the list if the bound cuts nothing.
        let around = |bound: Micros, cuts: bool, end: usize| {
            let start = |period: u8| list.periods.partition_point(|other| *other < period);
            cuts.then(|| self.periods()(bound)).map_or(end..end, |period| start(period)..start(period + 1))
        };
        let from = *filter.times.start();
        let to = *filter.times.end();
        let span = self.span();
        let first = around(from, from > *span.start(), 0);
        let last = around(to, to < *span.end(), list.rows.len());
        let inner = first.end..last.start.max(first.end);
        let mut rows = Vec::with_capacity(first.len() + inner.len() + last.len());
        rows.extend_from_slice(&list.rows[first]);
        rows.extend_from_slice(&list.rows[inner.end..last.end.max(inner.end)]);
        self.keep_in_times(&mut rows, filter)?;
        rows.extend_from_slice(&list.rows[inner]);
        self.keep_meeting(&mut rows, &filter.conditions)?;
        self.keep_true(&mut rows, filter)?;
        Ok(Matches { rows, border_rows, ..list.matches.clone() })
    }

    /// Gives the period of the span that a time is in, or the nearest.
    fn periods(&self) -> impl Fn(Micros) -> u8 {
        let (earliest, latest) = self.span().into_inner();
        let shift = (latest.abs_diff(earliest) / PERIODS as u64 + 1).next_power_of_two().ilog2();
        move |time| (time.clamp(earliest, latest).abs_diff(earliest) >> shift) as u8
    }

    /// Sorts rows by their periods, and gives those too.
    fn by_period(&self, rows: Vec<u32>) -> Result<(Vec<u32>, Vec<u8>)> {
        let period = self.periods();
        let mut next = [0; PERIODS + 1];
        let periods: Vec<_> = self.times_of(&rows)?.into_iter().map(period).collect();
        periods.iter().for_each(|period| next[usize::from(*period) + 1] += 1);
        (0..PERIODS).for_each(|period| next[period + 1] += next[period]);
        let mut sorted = (vec![0; rows.len()], vec![0; rows.len()]);
        for (row, period) in rows.into_iter().zip(periods) {
            let place = &mut next[usize::from(period)];
            sorted.0[*place] = row;
            sorted.1[*place] = period;
            *place += 1;
        }
        Ok(sorted)
    }
}
