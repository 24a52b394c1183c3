//! The first few rows of a stream in the order of one column, or of each partition, without sorting the others.
//!
//! A row becomes a candidate only if it is as good as the worst that its partition has kept. In the order of time,
//! segments and parts of segments that cannot have a better row are not read.

use std::cmp::Reverse;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::Array;
use serde::{Deserialize, Serialize};

use crate::aggregate::{Columns, GroupKey, Grouper, Ids, MemoryWatcher};
use crate::parallel::Helpers;
use crate::rank::{extent, ranks};
use crate::{
    Arrival, BATCH_ROWS, CommitNumber, Error, Filter, Micros, OpenSegment, Result, RowBatch, Segment, Stream,
    StreamDefinition, canonical_values,
};

/// A search by time starts with a slice of a segment if that is at most one part in so many of its span.
const SLICE_PARTS: u64 = 128;

/// Some rows of each of some segments, ascending.
pub type Selected = Vec<(Arc<Segment>, Vec<u32>)>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FirstRows {
    /// The columns for each value of which rows are chosen.
    pub partition: Vec<usize>,
    /// A column that has [ranks](crate::rank). Rows that tie in it are in the order of their arrival.
    pub column: usize,
    pub is_descending: bool,
    pub nulls_first: bool,
    pub count: usize,
    /// Whether the rows that tie with the last are chosen too.
    pub keeps_ties: bool,
}

impl FirstRows {
    /// The rows of a window that is counted in rows.
    pub fn newest(stream: &StreamDefinition, partition: &[usize], count: usize) -> Self {
        let column = stream.indexed.time;
        Self {
            partition: partition.to_vec(),
            column,
            is_descending: true,
            nulls_first: false,
            count,
            keeps_ties: false,
        }
    }

    /// Maps a rank to a score, of which the greatest comes first, and back.
    fn score(&self, rank: i64) -> i64 {
        if self.is_descending { rank } else { !rank }
    }
}

#[derive(Clone, Copy)]
struct Candidate {
    group: u32,
    score: i64,
    /// Sets a NULL apart from the value that has its score.
    null_order: i8,
    arrival: Arrival,
    segment: u32,
    row: u32,
}

struct Search<'a> {
    order: &'a FirstRows,
    columns: Columns<'a>,
    time_column: usize,
    watcher: MemoryWatcher<'a>,
    grouper: Grouper<'a>,
    /// For each group, the least score that can still be chosen.
    thresholds: Vec<i64>,
    candidates: Vec<Candidate>,
    /// How many candidates the last pruning has left.
    kept: usize,
    reported_bytes: usize,
}

impl Search<'_> {
    fn add(&mut self, position: u32, segment: &OpenSegment, filter: &Filter) -> Result<()> {
        for rows in segment.select(filter)?.chunks(BATCH_ROWS) {
            self.add_batch(position, &RowBatch::new(segment, rows))?;
            if self.candidates.len() >= self.order.count.max(4 * self.kept).max(self.grouper.count() * 4) {
                self.prune();
            }
            let bytes = self.grouper.bytes() + size_of_val(&self.thresholds[..]) + size_of_val(&self.candidates[..]);
            (self.watcher)(bytes.saturating_sub(self.reported_bytes))?;
            self.reported_bytes = self.reported_bytes.max(bytes);
        }
        Ok(())
    }

    fn add_batch(&mut self, segment: u32, batch: &RowBatch) -> Result<()> {
        let order = self.order;
        let groups = self.grouper.groups_of(0, batch)?;
        self.thresholds.resize(self.grouper.count(), i64::MIN);
        let best_of = |(least, greatest): (i64, i64)| order.score(least).max(order.score(greatest));
        match groups {
            // Canonical values have ranks that are one more at most.
            Ids::Same { id, .. } => {
                let values = self.columns.read(order.column, batch)?;
                let best = ranks(&values).filter(|_| values.null_count() == 0).map(|ranks| best_of(extent(&ranks)));
                if best.is_some_and(|best| best.saturating_add(1) < self.thresholds[id as usize]) {
                    return Ok(());
                }
            }
            // Most partitions soon have a row that no row of an older segment can beat.
            Ids::Each(ref groups) if order.column == self.time_column => {
                let best = best_of(batch.segment.span().into_inner());
                let open = batch.rows.iter().zip(groups).filter(|(_, group)| self.thresholds[**group as usize] <= best);
                let (rows, groups): (Vec<u32>, Vec<u32>) = open.unzip();
                return self.add_candidates(segment, &RowBatch::new(batch.segment, &rows), &groups);
            }
            Ids::Each(_) => {}
        }
        self.add_candidates(segment, batch, &groups.into_vec())
    }

    fn add_candidates(&mut self, segment: u32, batch: &RowBatch, groups: &[u32]) -> Result<()> {
        let order = self.order;
        let values = canonical_values(&self.columns.read(order.column, batch)?);
        let mut scores = ranks(&values).ok_or(Error::Unsupported("this order of rows"))?.into_owned();
        scores.iter_mut().for_each(|rank| *rank = order.score(*rank));
        let (null_score, null_order) = if order.nulls_first { (i64::MAX, 1) } else { (i64::MIN, -1) };
        if let Some(nulls) = values.nulls() {
            (!nulls.inner()).set_indices().for_each(|position| scores[position] = null_score);
        }
        let mut passing = Vec::new();
        for (position, (group, score)) in groups.iter().zip(&scores).enumerate() {
            let threshold = &mut self.thresholds[*group as usize];
            if score >= threshold {
                passing.push(position);
                if order.count == 1 {
                    *threshold = *score;
                }
            }
        }
        let rows = Vec::from_iter(passing.iter().map(|position| batch.rows[*position]));
        let arrivals = batch.segment.arrivals_of(&rows)?;
        self.candidates.extend(passing.into_iter().zip(arrivals).map(|(position, arrival)| Candidate {
            group: groups[position],
            score: scores[position],
            null_order: if values.is_null(position) { null_order } else { 0 },
            arrival: match order.is_descending {
                true => arrival,
                false => Arrival { commit: CommitNumber(!arrival.commit.0), ordinal: !arrival.ordinal },
            },
            segment,
            row: batch.rows[position],
        }));
        Ok(())
    }

    /// Drops the candidates that others have beaten.
    fn prune(&mut self) {
        let Self { candidates, thresholds, order, .. } = self;
        candidates.retain(|candidate| candidate.score >= thresholds[candidate.group as usize]);
        // With a count of one, only ties are left to decide.
        if order.count > 1 || candidates.len() > thresholds.len() {
            candidates.sort_unstable_by_key(|own| (own.group, Reverse((own.score, own.null_order, own.arrival))));
            let mut group = None;
            let mut taken = 0;
            candidates.retain(|candidate| {
                taken = if group.replace(candidate.group) == Some(candidate.group) { taken + 1 } else { 1 };
                let threshold = &mut thresholds[candidate.group as usize];
                if taken == order.count {
                    *threshold = candidate.score;
                }
                taken <= order.count || order.keeps_ties && candidate.score == *threshold
            });
        }
        self.kept = candidates.len();
    }

    /// The event times that can still be chosen, given that there is one partition and the order is by time.
    fn useful_times(&self) -> RangeInclusive<Micros> {
        let bound = self.order.score(self.thresholds.first().copied().unwrap_or(i64::MIN));
        if self.order.is_descending { bound..=Micros::MAX } else { Micros::MIN..=bound }
    }

    /// Searches growing slices from the segment's best end.
    fn add_by_time(&mut self, position: u32, segment: &Arc<Segment>, filter: &mut Filter) -> Result<()> {
        let asked = filter.times.clone();
        filter.narrow_times(segment.span());
        filter.narrow_times(self.useful_times());
        if !filter.times.is_empty() {
            let segment = segment.open();
            let span = segment.span().end().abs_diff(*segment.span().start());
            let mut width =
                (span / segment.rows() as u64).max(1).saturating_mul(self.order.count.saturating_mul(2).max(16) as u64);
            if !filter.regions.is_empty() || filter.has_words() || segment.effort(filter)? < BATCH_ROWS {
                width = u64::MAX;
            }
            while !filter.times.is_empty() {
                let (start, end) = filter.times.clone().into_inner();
                let reach =
                    if width <= span / SLICE_PARTS { width.min(end.abs_diff(start)) } else { end.abs_diff(start) };
                let rest;
                (filter.times, rest) = match self.order.is_descending {
                    true => (end - reach as i64..=end, start..=end - reach as i64 - 1),
                    false => (start..=start + reach as i64, start + reach as i64 + 1..=end),
                };
                self.add(position, &segment, filter)?;
                if self.kept < self.order.count && self.candidates.len() >= self.order.count {
                    self.prune();
                }
                filter.times = rest;
                filter.narrow_times(self.useful_times());
                width = width.saturating_mul(8);
            }
        }
        filter.times = asked;
        Ok(())
    }
}

impl Stream {
    /// The first of the rows that match a filter. Segments with later times come first, if the order is descending.
    pub fn first_rows(&self, filter: &Filter, order: &FirstRows, watcher: MemoryWatcher) -> Result<Selected> {
        let mut segments = match self.remote_for(filter) {
            _ if order.count == 0 => return Ok(Vec::new()),
            Some(remote) => remote.first_rows(filter, order)?,
            None => self.segments_for(filter),
        };
        segments.sort_by_key(|segment| {
            let (earliest, latest) = segment.span().into_inner();
            Reverse(order.score(if order.is_descending { latest } else { earliest }))
        });
        let columns = Columns::stored(&self.definition.columns);
        let keys = Vec::from_iter(order.partition.iter().copied().map(GroupKey::Column));
        let is_by_time = keys.is_empty() && order.column == self.definition.indexed.time;
        let search = |positions: &Vec<u32>| -> Result<Search> {
            let mut search = Search {
                grouper: Grouper::new(&keys, columns, false)?,
                thresholds: Vec::new(),
                candidates: Vec::new(),
                kept: 0,
                reported_bytes: 0,
                time_column: self.definition.indexed.time,
                order,
                columns,
                watcher,
            };
            let mut filter = filter.clone();
            for position in positions.iter().copied() {
                let segment = &segments[position as usize];
                match is_by_time {
                    true => search.add_by_time(position, segment, &mut filter)?,
                    false => search.add(position, &segment.open(), &filter)?,
                }
            }
            search.prune();
            Ok(search)
        };
        // Shares number their partitions differently, so only a search without any is divided.
        let helpers = if keys.is_empty() && !is_by_time { self.helpers(filter)? } else { Helpers::None };
        let count = if helpers == Helpers::None { 1 } else { rayon::current_num_threads() };
        let shares = Vec::from_iter(
            (0..count as u32).map(|first| Vec::from_iter((first..segments.len() as u32).step_by(count))),
        );
        let merged = helpers.map(&shares, search)?.into_iter().reduce(|mut all, share| {
            all.thresholds = vec![i64::MIN];
            all.candidates.extend(share.candidates);
            all.prune();
            all
        });
        let candidates = merged.map(|search| search.candidates).unwrap_or_default();
        let mut chosen: Selected = segments.into_iter().map(|segment| (segment, Vec::new())).collect();
        candidates.iter().for_each(|candidate| chosen[candidate.segment as usize].1.push(candidate.row));
        chosen.retain(|(_, rows)| !rows.is_empty());
        chosen.iter_mut().for_each(|(_, rows)| rows.sort_unstable());
        Ok(chosen)
    }
}
