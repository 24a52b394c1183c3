//! Narrows a search to the rows that postings and key indexes list for its conditions.

use super::meta::Layout;
use super::{Condition, Filter, OpenSegment, RowBatch, ValueTest};
use crate::Result;
use crate::rank::float_of_rank;
use crate::space::Rect;

/// Scanning is quicker than an index that lists more than one row in so many.
const SELECTIVITY: usize = 32;
/// How many rows show whether a condition is selective.
const SAMPLE_ROWS: usize = 256;

/// The rows of some lists, ascending and each once.
pub(super) fn union(lists: &[impl AsRef<[u32]>]) -> Vec<u32> {
    let mut rows = Vec::with_capacity(lists.iter().map(|list| list.as_ref().len()).sum());
    lists.iter().for_each(|list| rows.extend_from_slice(list.as_ref()));
    // This sort merges the runs that ascend already.
    rows.sort();
    rows.dedup();
    rows
}

impl OpenSegment {
    /// Ascending rows among which are all that meet a filter's times and conditions, if an index lists few.
    pub(super) fn candidates(&self, filter: &Filter) -> Result<Option<Vec<u32>>> {
        let by_conditions = self.fewest_candidates(&filter.conditions)?;
        if by_conditions.as_ref().is_some_and(|rows| rows.len() <= SAMPLE_ROWS) || !self.is_brief(filter) {
            return Ok(by_conditions);
        }
        let by_time = self.indexed_rows(self.meta().indexed.time, &ValueTest::Ranks(vec![filter.times.clone()]));
        Ok(by_conditions.into_iter().chain(by_time).min_by_key(Vec::len))
    }

    fn fewest_candidates(&self, conditions: &[Condition]) -> Result<Option<Vec<u32>>> {
        let lists = conditions.iter().filter_map(|condition| self.candidates_for(condition).transpose());
        Ok(lists.collect::<Result<Vec<_>>>()?.into_iter().min_by_key(Vec::len))
    }

    fn candidates_for(&self, condition: &Condition) -> Result<Option<Vec<u32>>> {
        Ok(match condition {
            Condition::All(parts) => self.fewest_candidates(parts)?,
            Condition::Any(parts) => {
                let lists = parts.iter().map(|part| self.candidates_for(part));
                lists.collect::<Result<Option<Vec<_>>>>()?.map(|lists| union(&lists))
            }
            Condition::Text { test, holds: true } => self.rows_passing(test)?.map(|passing| passing.rows.clone()),
            Condition::Value { position, test, .. } => self.indexed_rows(*position, test),
            Condition::Region { .. } | Condition::Text { holds: false, .. } => None,
        })
    }

    fn indexed_rows(&self, position: usize, test: &ValueTest) -> Option<Vec<u32>> {
        let index = self.data.indexes.get(position)?;
        let lists = index.lists(test)?;
        (lists.iter().map(|list| list.len()).sum::<usize>() * SELECTIVITY <= self.rows()).then(|| union(&lists))
    }

    /// Whether a filter's times are a small part of the span.
    fn is_brief(&self, filter: &Filter) -> bool {
        let (earliest, latest) = self.span().into_inner();
        let length = latest.min(*filter.times.end()).abs_diff(earliest.max(*filter.times.start()));
        length < latest.abs_diff(earliest) / (2 * SELECTIVITY as u64)
    }

    /// Tells the key indexes of a search, which may build those that it has use for.
    pub(super) fn want_indexes(&self, filter: &Filter) -> Result<()> {
        if filter.regions.is_empty() && filter.terms.is_empty() && self.is_brief(filter) {
            self.want_index(self.meta().indexed.time, || Ok(true))?;
        }
        filter.conditions.iter().try_for_each(|condition| self.want_indexes_for(condition))
    }

    fn want_indexes_for(&self, condition: &Condition) -> Result<()> {
        match condition {
            Condition::All(parts) | Condition::Any(parts) => {
                parts.iter().try_for_each(|part| self.want_indexes_for(part))
            }
            Condition::Value { position, test, .. } if test.is_equality() => {
                self.want_index(*position, || self.passes_few(condition, SELECTIVITY))
            }
            _ => Ok(()),
        }
    }

    /// Whether at most one row in so many meets a condition, going by a sample.
    pub fn passes_few(&self, condition: &Condition, one_in: usize) -> Result<bool> {
        let sample = Vec::from_iter((0..self.rows() as u32).step_by(self.rows().div_ceil(SAMPLE_ROWS).max(1)));
        Ok(RowBatch::new(self, &sample).test(condition)?.count_set_bits() * one_in <= sample.len())
    }

    /// A rectangle round the points that meet a filter's conditions on the columns which hold their x and y.
    pub(super) fn coordinate_bounds(&self, filter: &Filter) -> Option<Rect> {
        let mut bounds = None;
        for condition in &filter.conditions {
            if let Condition::Value { position, test: ValueTest::Ranks(ranges), .. } = condition
                && let Some(Layout::Numbers { values, .. }) = self.meta().columns.get(*position)
                && let Some(axis) = self.meta().coordinates.iter().position(|part| part == values)
                && let Some((first, last)) = ranges.first().zip(ranges.last())
            {
                let rect = bounds.get_or_insert(Rect::EVERYWHERE);
                let (low, high) =
                    if axis == 0 { (&mut rect.west, &mut rect.east) } else { (&mut rect.south, &mut rect.north) };
                // An open end is NaN, which these pass over.
                *low = low.max(float_of_rank(*first.start()));
                *high = high.min(float_of_rank(*last.end()));
            }
        }
        bounds
    }

    /// About how many rows a search looks at, at most. It does not read the text index.
    pub fn effort(&self, filter: &Filter) -> Result<usize> {
        if self.is_small() || !self.is_in_memory() {
            return Ok(self.rows());
        }
        let mut least = self.rows();
        for rect in filter.regions.iter().map(|region| region.bounds()).chain(self.coordinate_bounds(filter)) {
            least = least.min(self.rows_near(&rect, self.rows() / 1024)? + self.rows() - self.point_count());
        }
        for condition in &filter.conditions {
            if let Condition::Value { position, test, .. } = condition
                && let Some(index) = self.data.indexes.get(*position)
                && let Some(lists) = index.lists(test)
            {
                least = least.min(lists.iter().map(|list| list.len()).sum());
            }
        }
        Ok(least)
    }
}
