//! What a query asks of a stream's rows.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::{Condition, Expression, Segment, TextTest, ValueTest};
use crate::Micros;
use crate::space::{CellRanges, Region};

/// A row matches if it meets every part.
#[derive(Debug, Clone)]
pub struct Filter {
    pub cells: CellRanges,
    pub times: RangeInclusive<Micros>,
    /// Regions in longitude and latitude that the location is in.
    pub regions: Vec<Arc<Region>>,
    /// Terms of the keywords column.
    pub terms: Vec<String>,
    pub conditions: Vec<Condition>,
    /// Boolean expressions, each of which sees only the rows that have met all before it. They stay on this node.
    pub expressions: Vec<Arc<dyn Expression>>,
}

impl Filter {
    /// Matches every row in some cells.
    pub fn new(cells: CellRanges) -> Self {
        Self {
            cells,
            times: Micros::MIN..=Micros::MAX,
            regions: Vec::new(),
            terms: Vec::new(),
            conditions: Vec::new(),
            expressions: Vec::new(),
        }
    }

    /// Also requires the event time to lie in a range.
    pub fn narrow_times(&mut self, times: RangeInclusive<Micros>) {
        let (start, end) = times.into_inner();
        self.times = start.max(*self.times.start())..=end.min(*self.times.end());
    }

    /// Also requires a condition, in the form that the indexes serve best.
    pub fn require(&mut self, condition: Condition) {
        match condition {
            Condition::All(parts) => parts.into_iter().for_each(|part| self.require(part)),
            Condition::Region { region, holds: true } => self.regions.push(region),
            Condition::Text { test: TextTest::Term(term), holds: true } => self.terms.push(term),
            // Two bounds on a column become one range, which reads it once.
            Condition::Value { position, test: ValueTest::Ranks(ref ranges), .. }
                if let [range] = ranges.as_slice()
                    && let Some(known) = self.range_of(position) =>
            {
                *known = *known.start().max(range.start())..=*known.end().min(range.end());
            }
            other => {
                self.conditions.extend(other.spatial_part().filter(|_| !other.is_spatial()));
                self.conditions.push(other);
            }
        }
    }

    fn range_of(&mut self, wanted: usize) -> Option<&mut RangeInclusive<i64>> {
        self.conditions.iter_mut().find_map(|condition| match condition {
            Condition::Value { position, test: ValueTest::Ranks(ranges), .. } if *position == wanted => {
                if let [range] = ranges.as_mut_slice() { Some(range) } else { None }
            }
            _ => None,
        })
    }

    /// Whether a segment has any time in common with the filter.
    pub fn may_match(&self, segment: &Segment) -> bool {
        self.times.start().max(segment.meta().span.start()) <= self.times.end().min(segment.meta().span.end())
    }

    /// The conditions that the quadtree cannot settle.
    pub(crate) fn row_conditions(&self) -> impl Iterator<Item = &Condition> {
        self.conditions.iter().filter(|condition| !condition.is_spatial())
    }

    /// Whether it reads the text index.
    pub(crate) fn has_words(&self) -> bool {
        let has_none = |condition: &Condition| condition.all_tests(&mut |test| !matches!(test, Condition::Text { .. }));
        !(self.terms.is_empty() && self.conditions.iter().all(has_none))
    }
}
