//! Conditions on places, words and values, in any combination of AND, OR and NOT.
//!
//! A NOT is always on a single test. So a test that is unknown, because of a NULL, can count as false.

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Column;
use crate::space::{Overlap, Rect, Region};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Condition {
    All(Vec<Condition>),
    Any(Vec<Condition>),
    /// The location is in a region, or is known not to be.
    Region {
        region: Arc<Region>,
        holds: bool,
    },
    /// The keywords column passes a test, or does not. A NULL passes none.
    Text {
        test: TextTest,
        holds: bool,
    },
    Value {
        position: usize,
        column: Arc<Column>,
        test: ValueTest,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum TextTest {
    Term(String),
    /// Some term may have this in it. Other rows can pass too, where that is cheaper than leaving them out.
    Fragment(String),
    /// Some term starts with this.
    Prefix(String),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum ValueTest {
    IsNull(bool),
    /// The value's [rank](crate::rank) is in one of some ranges, which ascend and are apart.
    Ranks(Vec<RangeInclusive<i64>>),
    /// The bytes of a text or a UUID are among some that ascend, or are not.
    Among {
        values: Vec<Vec<u8>>,
        holds: bool,
    },
}

impl ValueTest {
    /// The test for being in any of some ranges, or in none of them.
    pub fn of_ranges(mut ranges: Vec<RangeInclusive<i64>>, holds: bool) -> Self {
        ranges.retain(|range| !range.is_empty());
        ranges.sort_unstable_by_key(|range| *range.start());
        ranges.dedup_by(|next, last| {
            let overlaps = next.start() <= last.end();
            if overlaps {
                *last = *last.start()..=*last.end().max(next.end());
            }
            overlaps
        });
        if holds {
            return Self::Ranks(ranges);
        }
        let starts = [Some(i64::MIN)].into_iter().chain(ranges.iter().map(|range| range.end().checked_add(1)));
        let ends = ranges.iter().map(|range| range.start().checked_sub(1)).chain([Some(i64::MAX)]);
        let gaps = starts.zip(ends).filter_map(|(start, end)| Some(start?..=end?));
        Self::Ranks(gaps.filter(|gap| !gap.is_empty()).collect())
    }

    pub fn among(mut values: Vec<Vec<u8>>, holds: bool) -> Self {
        values.sort_unstable();
        values.dedup();
        Self::Among { values, holds }
    }

    /// Whether only single values pass.
    pub(super) fn is_equality(&self) -> bool {
        match self {
            Self::IsNull(_) => false,
            Self::Ranks(ranges) => ranges.iter().all(|range| range.start() == range.end()),
            Self::Among { holds, .. } => *holds,
        }
    }
}

impl Condition {
    /// Whether every test in it passes a check.
    pub(crate) fn all_tests(&self, check: &mut impl FnMut(&Self) -> bool) -> bool {
        match self {
            Self::All(parts) | Self::Any(parts) => parts.iter().all(|part| part.all_tests(check)),
            test => check(test),
        }
    }

    /// Whether it is about the location alone.
    pub(crate) fn is_spatial(&self) -> bool {
        self.all_tests(&mut |test| matches!(test, Self::Region { .. }))
    }

    /// A condition on the location alone that follows from this one.
    pub(super) fn spatial_part(&self) -> Option<Self> {
        match self {
            Self::Region { .. } => Some(self.clone()),
            Self::Any(parts) => parts.iter().map(Self::spatial_part).collect::<Option<_>>().map(Self::Any),
            Self::All(parts) => {
                let spatial: Vec<_> = parts.iter().filter_map(Self::spatial_part).collect();
                (!spatial.is_empty()).then_some(Self::All(spatial))
            }
            Self::Text { .. } | Self::Value { .. } => None,
        }
    }

    /// Whether it holds for the points of a rectangle.
    pub(super) fn overlap(&self, rect: &Rect) -> Overlap {
        match self {
            Self::All(parts) => parts.iter().map(|part| part.overlap(rect)).min().unwrap_or(Overlap::Inside),
            Self::Any(parts) => parts.iter().map(|part| part.overlap(rect)).max().unwrap_or(Overlap::Outside),
            Self::Region { region, holds } => match (region.overlap(rect), holds) {
                (Overlap::Inside, false) => Overlap::Outside,
                (Overlap::Outside, false) => Overlap::Inside,
                (overlap, _) => overlap,
            },
            Self::Text { .. } | Self::Value { .. } => Overlap::Border,
        }
    }
}
