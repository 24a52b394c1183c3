//! The part of a segment's time that a view sums up, where a query's bounds cut the segment.
//!
//! The segment's time is divided into stretches. Those wholly within the bounds are summed up, and the rows of
//! the one that holds a bound are listed, so the view serves while the bound moves through that stretch.

use std::ops::RangeInclusive;

use arrow::temporal_conversions::timestamp_us_to_datetime;
use serde::{Deserialize, Serialize};

use crate::Micros;

const SECOND: Micros = 1_000_000;
/// A segment has between this many stretches and twice as many.
const STRETCHES: Micros = 32;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Trim {
    /// The stretches that hold the lower and the upper bound, each as its first and its last instant.
    lower: Option<(Micros, Micros)>,
    upper: Option<(Micros, Micros)>,
}

impl Trim {
    /// For some bounds within a span, if any whole stretch is left between them.
    pub fn at(lower: Option<Micros>, upper: Option<Micros>, span: &RangeInclusive<Micros>) -> Option<Self> {
        let length = SECOND << (span.end().saturating_sub(*span.start()) / SECOND / STRETCHES).checked_ilog2()?;
        let stretch = |bound: Micros| {
            let first = bound - bound.rem_euclid(length);
            (first, first.saturating_add(length - 1))
        };
        Some(Self { lower: lower.map(stretch), upper: upper.map(stretch) }).filter(|trim| trim.is_for(span))
    }

    pub fn is_whole(&self) -> bool {
        *self == Self::default()
    }

    /// For how long a bound that moves with the clock stays in its stretch.
    pub fn stretch(&self) -> Option<Micros> {
        self.lower.or(self.upper).map(|(first, last)| last - first + 1)
    }

    /// Whether a segment with some span is to have the view.
    pub fn is_for(&self, span: &RangeInclusive<Micros>) -> bool {
        let meets = |(first, last): (Micros, Micros)| first.max(*span.start()) <= last.min(*span.end());
        self.is_whole() || meets(self.summed().into_inner()) && self.lower.into_iter().chain(self.upper).any(meets)
    }

    pub fn summed(&self) -> RangeInclusive<Micros> {
        let start = self.lower.map_or(Micros::MIN, |(_, last)| last.saturating_add(1));
        start..=self.upper.map_or(Micros::MAX, |(first, _)| first - 1)
    }

    /// The times that are summed up or listed.
    pub fn kept(&self) -> RangeInclusive<Micros> {
        self.lower.map_or(Micros::MIN, |(first, _)| first)..=self.upper.map_or(Micros::MAX, |(_, last)| last)
    }

    /// For each end that is trimmed, whether a bound there leaves out no summed row and asks for none that is not kept.
    pub fn fits(&self, bounds: &RangeInclusive<Micros>) -> [Option<bool>; 2] {
        let kept = self.kept();
        let summed = self.summed();
        [
            self.lower.map(|_| (*kept.start()..=*summed.start()).contains(bounds.start())),
            self.upper.map(|_| (*summed.end()..=*kept.end()).contains(bounds.end())),
        ]
    }

    /// As in ` AFTER '2024-03-01 12:02:08Z'`.
    pub fn describe(&self) -> String {
        let ends = [("AFTER", self.lower.map(|_| *self.summed().start())), ("BEFORE", self.upper.map(|end| end.0))];
        let describe = |(word, time)| Some(format!(" {word} '{}Z'", timestamp_us_to_datetime(time?)?));
        ends.into_iter().filter_map(describe).collect()
    }
}
