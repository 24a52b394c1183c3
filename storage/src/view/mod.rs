//! Views: partial aggregates kept on a segment's quadtree nodes.
//!
//! A [`ViewDefinition`] says what is grouped and measured, a [`CellView`] holds that for one
//! segment, and the [`Advisor`] chooses definitions from the queries that have run. None of it changes an answer.

mod advisor;
mod cells;

mod sparse;
mod trim;

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::advisor::ViewReport;
pub(crate) use self::advisor::{Advisor, StreamViews, choose};
pub(crate) use self::cells::CellView;
use self::trim::Trim;
use crate::aggregate::{Aggregation, GroupKey, Measure, TimeBucketing};
use crate::{Condition, Micros, Segment, StreamDefinition, Type};

const MINUTE: Micros = 60_000_000;
/// The lengths of time that a view may group by. Every current time zone starts its hours on a multiple of one.
const GRAINS: [Micros; 4] = [60 * MINUTE, 15 * MINUTE, 5 * MINUTE, MINUTE];
/// A view serves a condition on a column by grouping by it, if that has at most so many values.
const FEW_VALUES: usize = 64;
/// Smaller cells are read row by row. Terms and values repeat less than keys do.
const CELL_ROWS: usize = 128;
const BULKY_CELL_ROWS: usize = 8192;
/// A smaller segment that a time bound cuts is read row by row.
const TRIMMED_ROWS: usize = 1 << 14;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct ViewDefinition {
    /// The columns that it groups by, ascending.
    columns: Vec<usize>,
    /// The length of the time buckets that the view also groups by.
    grain: Option<Micros>,
    measures: Vec<Measure>,
    /// If set, the view has only the rows with this term.
    keyword: Option<String>,
    trim: Trim,
}

impl ViewDefinition {
    /// The smallest view for an aggregation whose rows reach up to `latest`, if any could serve it. `sample` shows which
    /// columns have few values.
    pub fn wanted_by(aggregation: &Aggregation, latest: Micros, sample: &Arc<Segment>) -> Option<Self> {
        if aggregation.has_expressions() || aggregation.measures.iter().any(|measure| measure.keeps_values()) {
            return None;
        }
        let mut columns = Vec::new();
        let mut can_be_grouped = |test: &Condition| {
            let Condition::Value { position, column, .. } = test else { return false };
            columns.push(*position);
            column.data_type == Type::Bool
                || sample
                    .open()
                    .distinct_texts(*position)
                    .is_ok_and(|texts| texts.is_some_and(|texts| texts.len() <= FEW_VALUES))
        };
        if !aggregation.filter.row_conditions().all(|condition| condition.all_tests(&mut can_be_grouped)) {
            return None;
        }
        let mut grain = None;
        for key in &aggregation.keys {
            match key {
                GroupKey::Column(column) => columns.push(*column),
                GroupKey::Time(bucketing) => {
                    let first = bucketing.bucket(latest).1;
                    let fitting = GRAINS
                        .into_iter()
                        .find(|grain| first % grain == 0 && bucketing.bucket(first).1 % grain == 0)?;
                    grain = Some(grain.map_or(fitting, |other: Micros| other.min(fitting)));
                }
            }
        }
        let mut measures = [aggregation.measures.as_slice(), &[Measure::Rows]].concat();
        measures.sort_unstable();
        measures.dedup();
        columns.sort_unstable();
        columns.dedup();
        let terms = &aggregation.filter.terms;
        (terms.len() <= 1).then(|| Self {
            columns,
            grain,
            measures,
            keyword: terms.first().cloned(),
            trim: Trim::default(),
        })
    }

    /// This view as a segment needs it for an aggregation: trimmed, if the time bounds cut its groups.
    pub fn fitted_to(&self, aggregation: &Aggregation, segment: &Segment) -> Option<Self> {
        let times = &aggregation.filter.times;
        let span = segment.span();
        let trim = match self.keeps_groups_whole(times, &span) {
            [true, true] => Trim::default(),
            _ if segment.rows() < TRIMMED_ROWS => return None,
            [lower, upper] => Trim::at((!lower).then_some(*times.start()), (!upper).then_some(*times.end()), &span)?,
        };
        Some(Self { trim, ..self.clone() }).filter(|view| view.fits_times(aggregation, &span))
    }

    /// Whether a segment should get this view once the advisor has chosen it.
    pub fn is_for(&self, segment: &Segment) -> bool {
        self.trim.is_for(&segment.span())
    }

    /// Whether this view has the rows, the columns and the measures of `other`.
    pub fn has_all_of(&self, other: &Self) -> bool {
        self.keyword == other.keyword
            && other.columns.iter().all(|column| self.columns.contains(column))
            && other.measures.iter().all(|measure| self.measures.contains(measure))
    }

    /// Whether this view covers the same times as `other`, in buckets that are at least as fine.
    pub fn is_as_fine_as(&self, other: &Self) -> bool {
        self.trim == other.trim && other.grain.is_none_or(|coarse| self.grain.is_some_and(|fine| fine <= coarse))
    }

    fn is_aligned(&self, time: Micros) -> bool {
        self.grain.is_some_and(|grain| time % grain == 0)
    }

    /// Whether the lower and the upper of some bounds lie outside a span, or between its groups.
    fn keeps_groups_whole(&self, times: &RangeInclusive<Micros>, span: &RangeInclusive<Micros>) -> [bool; 2] {
        [
            times.start() <= span.start() || self.is_aligned(*times.start()),
            times.end() >= span.end() || self.is_aligned(times.end() + 1),
        ]
    }

    /// Whether none of its groups is cut by an aggregation's bounds or keys within a span of time.
    pub fn fits_times(&self, aggregation: &Aggregation, span: &RangeInclusive<Micros>) -> bool {
        let times = &aggregation.filter.times;
        let earliest = *span.start();
        let latest = *span.end();
        let ends_are_aligned = |bucketing: &dyn TimeBucketing| {
            let ends = std::iter::successors(Some(earliest), |time| Some(bucketing.bucket(*time).1)).skip(1);
            let ends = ends.take_while(|end| *end <= latest);
            ends.enumerate().all(|(count, end)| count < crate::aggregate::MAX_TIME_BUCKETS && self.is_aligned(end))
        };
        let mut ends = self.trim.fits(times).into_iter().zip(self.keeps_groups_whole(times, span));
        ends.all(|(trimmed, whole)| trimmed.unwrap_or(whole))
            && aggregation.keys.iter().all(|key| match key {
                GroupKey::Column(_) => true,
                GroupKey::Time(bucketing) => ends_are_aligned(bucketing.as_ref()),
            })
    }

    /// How many rows a cell needs to be worth a view.
    pub fn cell_rows(&self) -> usize {
        if self.measures.iter().any(|measure| measure.is_bulky()) { BULKY_CELL_ROWS } else { CELL_ROWS }
    }

    /// As in `count, sum(fare) BY topic, 60 min CONTAINS 'rain'`.
    pub fn describe(&self, stream: &StreamDefinition) -> String {
        let name = |column: &usize| stream.columns[*column].name.clone();
        let measures = self.measures.iter().map(|measure| match measure {
            Measure::Rows => "count".to_owned(),
            Measure::Terms => "terms".to_owned(),
            Measure::FrequentTerms => "frequent terms".to_owned(),
            Measure::Distinct(column) => format!("distinct({})", name(column)),
            Measure::Histogram(column) => format!("histogram({})", name(column)),
            Measure::Values(column) | Measure::DistinctValues(column) => format!("values({})", name(column)),
            Measure::Count(column) => format!("count({})", name(column)),
            Measure::Sum(column) => format!("sum({})", name(column)),
            Measure::Min(column) => format!("min({})", name(column)),
            Measure::Max(column) => format!("max({})", name(column)),
            Measure::Spread(column) | Measure::Covariance(column) => format!("variance({})", name(column)),
        });
        let grain = self.grain.map(|grain| format!("{} min", grain / MINUTE));
        let keys: Vec<_> = self.columns.iter().map(name).chain(grain).collect();
        let mut text = measures.collect::<Vec<_>>().join(", ");
        text.extend((!keys.is_empty()).then(|| format!(" BY {}", keys.join(", "))));
        text.extend(self.keyword.iter().map(|keyword| format!(" CONTAINS '{keyword}'")));
        text + &self.trim.describe()
    }
}
