//! Finds a segment's rows that match conditions on place, time and terms.
//!
//! The quadtree gives runs of rows, the rarest term's postings cut those runs, and only what is
//! left is tested row by row, and only against the conditions that could still fail.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use arrow::array::{Array, AsArray};

use super::Segment;
use super::quadtree::Run;
use crate::space::{CellKey, CellRanges, Overlap, Region, bucket_key, point_key};
use crate::{Micros, Result};

/// The conditions that the indexes answer. A row matches if it meets all of them.
#[derive(Debug, Clone)]
pub struct Filter {
    pub cells: CellRanges,
    pub times: RangeInclusive<Micros>,
    /// Regions in longitude and latitude that the location is in.
    pub regions: Vec<Arc<Region>>,
    /// Terms of the keywords column.
    pub terms: Vec<String>,
}

impl Filter {
    /// Matches every row in some cells.
    pub fn new(cells: CellRanges) -> Self {
        Self { cells, times: Micros::MIN..=Micros::MAX, regions: Vec::new(), terms: Vec::new() }
    }

    /// Also requires the event time to lie in a range.
    pub fn narrow_times(&mut self, times: RangeInclusive<Micros>) {
        let (start, end) = times.into_inner();
        self.times = start.max(*self.times.start())..=end.min(*self.times.end());
    }

    /// Whether a segment has any time in common with the filter.
    pub fn may_match(&self, segment: &Segment) -> bool {
        self.times.start().max(segment.span.start()) <= self.times.end().min(segment.span.end())
    }
}

/// `Vec::retain` from a position on, without a branch to mispredict.
fn keep_from(rows: &mut Vec<u32>, start: usize, keep: impl Fn(usize) -> bool) {
    let mut kept = start;
    for position in start..rows.len() {
        let row = rows[position];
        rows[kept] = row;
        kept += usize::from(keep(row as usize));
    }
    rows.truncate(kept);
}

impl Segment {
    /// The matching rows, in ascending order.
    pub fn select(&self, filter: &Filter) -> Result<Vec<u32>> {
        let mut rows = Vec::new();
        let Some(postings) = self.postings(&filter.terms).filter(|_| filter.may_match(self)) else {
            return Ok(rows);
        };
        let mut rarest = postings.first().copied();
        let cut_by_time = !(filter.times.contains(self.span.start()) && filter.times.contains(self.span.end()));
        let (times, from, to) = (self.times(), *filter.times.start(), *filter.times.end());
        for run in self.runs(filter) {
            let start = rows.len();
            match &mut rarest {
                None => rows.extend(run.rows.clone()),
                Some(remaining) => {
                    *remaining = &remaining[remaining.partition_point(|row| *row < run.rows.start)..];
                    rows.extend(remaining.iter().take_while(|row| **row < run.rows.end));
                }
            }
            if cut_by_time {
                keep_from(&mut rows, start, |row| (times[row] >= from) & (times[row] <= to));
            }
            for others in postings.iter().skip(1) {
                keep_from(&mut rows, start, |row| others.binary_search(&(row as u32)).is_ok());
            }
            for region in filter.regions.iter().filter(|_| run.on_border) {
                if (run.rows.start as usize) < self.x.len() {
                    keep_from(&mut rows, start, |row| region.covers(self.x[row], self.y[row]));
                } else {
                    let unindexed = rows.split_off(start);
                    self.keep_covered(region, &unindexed, &mut rows)?;
                }
            }
        }
        Ok(rows)
    }

    /// Each term's rows, shortest first, or `None` if a term is in no row.
    fn postings(&self, terms: &[String]) -> Option<Vec<&[u32]>> {
        let rows_of = |term: &String| {
            let index = self.text.as_ref()?;
            Some(index.rows_of(index.dictionary.find(term)?))
        };
        let mut postings = terms.iter().map(rows_of).collect::<Option<Vec<_>>>()?;
        postings.sort_by_key(|rows| rows.len());
        Some(postings)
    }

    /// The runs of rows that lie in the filter's cells and are not outside its regions.
    fn runs(&self, filter: &Filter) -> Vec<Run> {
        let mut runs = self.quadtree.runs(|rect| {
            let overlaps = filter.regions.iter().map(|region| region.overlap(rect));
            overlaps.min().unwrap_or(Overlap::Inside)
        });
        runs.push(Run { rows: self.x.len() as u32..self.rows() as u32, on_border: true });
        let mut within = Vec::with_capacity(runs.len());
        for keys in filter.cells.ranges() {
            let Range { start, end } = self.first_row_from(keys.start)..self.first_row_from(keys.end);
            let later = &runs[runs.partition_point(|run| run.rows.end <= start)..];
            within.extend(
                later.iter().take_while(|run| run.rows.start < end).map(|run| Run {
                    rows: run.rows.start.max(start)..run.rows.end.min(end),
                    on_border: run.on_border,
                }),
            );
        }
        within
    }

    /// The first row whose key is at least `key`.
    fn first_row_from(&self, key: CellKey) -> u32 {
        let (mut low, mut high) = match key {
            0 => return 0,
            CellRanges::END.. => return self.rows() as u32,
            _ => (0, self.rows()),
        };
        while low < high {
            let row = low.midpoint(high);
            let found = match self.x.get(row) {
                Some(x) => point_key(*x, self.y[row]),
                None => bucket_key(self.times()[row], self.ordinals[row]),
            };
            (low, high) = if found < key { (row + 1, high) } else { (low, row) };
        }
        low as u32
    }

    /// Tests rows that are outside the spatial index.
    fn keep_covered(&self, region: &Region, rows: &[u32], kept: &mut Vec<u32>) -> Result<()> {
        let Some(column) = self.layout.location else {
            return Ok(());
        };
        let values = self.columns[column].as_binary::<i64>();
        for &row in rows {
            let position = row as usize - self.x.len();
            if values.is_valid(position) && region.covers_value(values.value(position))? {
                kept.push(row);
            }
        }
        Ok(())
    }
}
