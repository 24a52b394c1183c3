//! Views: partial aggregates kept on a segment's quadtree nodes.
//!
//! A [`ViewDefinition`] says what is grouped and measured, a [`CellView`] holds that for one
//! segment, the [`Advisor`] chooses definitions from the queries that it hears of, and [`saved`]
//! keeps the views over a restart. None of it changes an answer.

mod advisor;
mod cells;
pub(crate) mod saved;

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

pub use self::advisor::ViewReport;
pub(crate) use self::advisor::{Advisor, choose};
pub(crate) use self::cells::CellView;
use crate::aggregate::{Aggregation, Key, Measure, TimeCut};
use crate::{Micros, StreamDefinition};

const MINUTE: Micros = 60_000_000;
/// Every time zone of today starts its hours on one of these.
const GRAINS: [Micros; 3] = [60 * MINUTE, 15 * MINUTE, MINUTE];
/// Smaller cells are read row by row. Terms and values repeat less than keys do.
const CELL_ROWS: usize = 128;
const BULKY_CELL_ROWS: usize = 8192;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct ViewDefinition {
    /// The columns that it groups by, ascending.
    columns: Vec<usize>,
    /// It also groups by stretches of time this long.
    grain: Option<Micros>,
    measures: Vec<Measure>,
    /// It has only the rows with this term.
    keyword: Option<String>,
}

impl ViewDefinition {
    /// The smallest view for an aggregation whose rows reach up to `latest`, if any could serve it.
    pub fn wanted_by(aggregation: &Aggregation, latest: Micros) -> Option<Self> {
        let (mut columns, mut grain) = (Vec::new(), None);
        for key in &aggregation.keys {
            match key {
                Key::Column(column) => columns.push(*column),
                Key::Time(cut) => {
                    let first = cut.cut(latest).1;
                    let fitting =
                        GRAINS.into_iter().find(|grain| first % grain == 0 && cut.cut(first).1 % grain == 0)?;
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
        (terms.len() <= 1).then(|| Self { columns, grain, measures, keyword: terms.first().cloned() })
    }

    /// Whether it has the rows, the columns and the measures of another.
    pub fn has_all_of(&self, other: &Self) -> bool {
        self.keyword == other.keyword
            && other.columns.iter().all(|column| self.columns.contains(column))
            && other.measures.iter().all(|measure| self.measures.contains(measure))
    }

    /// Whether its stretches of time are at least as fine as another's.
    pub fn is_as_fine_as(&self, other: &Self) -> bool {
        other.grain.is_none_or(|coarse| self.grain.is_some_and(|fine| fine <= coarse))
    }

    /// Whether none of its groups is cut by an aggregation's bounds or keys within a span of time.
    pub fn fits_times(&self, aggregation: &Aggregation, span: &RangeInclusive<Micros>) -> bool {
        let (times, earliest, latest) = (&aggregation.filter.times, *span.start(), *span.end());
        let is_aligned = |time: Micros| self.grain.is_some_and(|grain| time % grain == 0);
        let ends_are_aligned = |cut: &dyn TimeCut| {
            let ends = std::iter::successors(Some(earliest), |time| Some(cut.cut(*time).1)).skip(1);
            let ends = ends.take_while(|end| *end <= latest);
            ends.enumerate().all(|(count, end)| count < crate::aggregate::MAX_STRETCHES && is_aligned(end))
        };
        (*times.start() <= earliest || is_aligned(*times.start()))
            && (*times.end() >= latest || is_aligned(times.end() + 1))
            && aggregation.keys.iter().all(|key| match key {
                Key::Column(_) => true,
                Key::Time(cut) => ends_are_aligned(cut.as_ref()),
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
            Measure::Count(column) => format!("count({})", name(column)),
            Measure::Sum(column) => format!("sum({})", name(column)),
            Measure::Min(column) => format!("min({})", name(column)),
            Measure::Max(column) => format!("max({})", name(column)),
            Measure::Spread(column) => format!("variance({})", name(column)),
        });
        let grain = self.grain.map(|grain| format!("{} min", grain / MINUTE));
        let keys: Vec<_> = self.columns.iter().map(name).chain(grain).collect();
        let mut text = measures.collect::<Vec<_>>().join(", ");
        text.extend((!keys.is_empty()).then(|| format!(" BY {}", keys.join(", "))));
        text.extend(self.keyword.iter().map(|keyword| format!(" CONTAINS '{keyword}'")));
        text
    }
}
