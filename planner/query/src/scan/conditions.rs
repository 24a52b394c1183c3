//! Recognises the conditions that a stream's indexes can answer.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, Operator};
use stardb_functions::function::Call;
use stardb_functions::scalar::search::{MATCHES, Phrase, Search};
use stardb_functions::scalar::time::CLOCK_HOLDS;
use stardb_functions::scalar::{postgis, space};
use stardb_storage::space::{Predicate, WGS84};
use stardb_storage::text::distinct_terms;
use stardb_storage::{Filter, Micros, ShapeKind, Type};
use stardb_syntax::Window;
use stardb_types::value::datetime::DAY;
use stardb_types::{Error, Result};

use super::{Attribute, StreamSource, comparisons};
use crate::scan::TimeWindow;

pub(crate) struct RecognisedCondition {
    pub index_condition: IndexCondition,
    /// Whether every row that meets the index condition meets the SQL condition, so that no recheck is needed.
    pub is_exact: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum IndexCondition {
    Times(RangeInclusive<Micros>),
    /// Event times that move with the clock. Only the plan of a continuous query has this condition.
    Window(TimeWindow),
    Region(Vec<u8>, Predicate),
    Terms(Vec<String>),
}

impl IndexCondition {
    pub fn narrow(&self, filter: &mut Filter) -> Result<()> {
        match self {
            Self::Times(times) => filter.narrow_times(times.clone()),
            Self::Window(_) => return Err(Error::internal("a moving window is not part of a filter")),
            Self::Region(shape, predicate) => {
                let region = space::prepared(shape, *predicate)?;
                region.check_srid(WGS84)?;
                filter.regions.push(region);
            }
            Self::Terms(terms) => filter.terms.extend_from_slice(terms),
        }
        Ok(())
    }

    /// Removes the time windows from `conditions`, and returns their intersection.
    pub fn take_time_window(conditions: &mut Vec<Self>) -> TimeWindow {
        let mut all = TimeWindow::default();
        conditions.retain(|condition| {
            let Self::Window(window) = condition else { return true };
            all = all.intersect(*window);
            false
        });
        all
    }
}

/// The time operand and its window, if an expression is a continuous query's condition on the clock.
pub fn clock_condition(expr: &Expr) -> Option<(&Expr, TimeWindow)> {
    let (_, [time, from, to]) = Call::of(expr).filter(|(call, _)| call.name() == CLOCK_HOLDS)? else { return None };
    let offset = |bound: &Expr| if let Some(ScalarValue::Int64(offset)) = bound.as_literal() { *offset } else { None };
    Some((time, TimeWindow { from: offset(from), to: offset(to) }))
}

/// The index condition for a SQL condition, if there is one. A stream's window applies before the condition, so a ROWS
/// window allows only a lower bound on the time, which cannot bring older rows into the window.
pub(crate) fn recognise(expr: &Expr, source: &StreamSource) -> Option<RecognisedCondition> {
    let condition = condition_of(expr, source)?;
    match (&source.window, &condition.index_condition) {
        (Some(Window::Rows { .. }), IndexCondition::Window(TimeWindow { to: None, .. })) => Some(condition),
        (Some(Window::Rows { .. }), IndexCondition::Times(times)) if *times.end() == Micros::MAX => {
            Some(RecognisedCondition { is_exact: false, ..condition })
        }
        (Some(Window::Rows { .. } | Window::Now), _) => None,
        _ => Some(condition),
    }
}

pub(super) fn condition_of(expr: &Expr, source: &StreamSource) -> Option<RecognisedCondition> {
    if let Some((column, operator, value)) = comparisons::with_constant(expr) {
        return time_bound(source.attribute(column)?, operator, value, source);
    }
    let indexed = source.stream.definition.indexed;
    let is_column = |expr: &Expr, column: Option<usize>| {
        let attribute = source.attribute(expr);
        matches!(attribute, Some(Attribute::Stored(found)) if Some(found) == column)
    };
    if let Some((time, window)) = clock_condition(expr) {
        return is_column(time, Some(indexed.time))
            .then_some(RecognisedCondition { index_condition: IndexCondition::Window(window), is_exact: true });
    }
    if let Some((location, shape, predicate)) = space::predicate(expr, |first, _| is_column(first, indexed.location)) {
        let shape = geometry_literal(shape).filter(|_| is_column(location, indexed.location))?;
        return Some(RecognisedCondition { index_condition: IndexCondition::Region(shape, predicate), is_exact: true });
    }
    let (call, operands) = Call::of(expr)?;
    let index_condition = match (call.name(), operands) {
        ("&&", [location, shape] | [shape, location])
            if is_column(location, indexed.location) && is_point_column(source) =>
        {
            IndexCondition::Region(postgis::overlapping_points(&geometry_literal(shape)?)?, Predicate::Intersects)
        }
        ("CONTAINS", [text, Expr::Literal(ScalarValue::Utf8(Some(words)), _)]) if is_column(text, indexed.keywords) => {
            IndexCondition::Terms(Some(distinct_terms(words)).filter(|terms| !terms.is_empty())?)
        }
        (MATCHES, [text, Expr::Literal(ScalarValue::Utf8(Some(search)), _)]) if is_column(text, indexed.keywords) => {
            // A snapshot query can hand storage all of a search, as a combined condition.
            return needed_terms(&Search::parse(search)).filter(|terms| terms.is_exact || source.context.is_continuous);
        }
        _ => return None,
    };
    Some(RecognisedCondition { index_condition, is_exact: true })
}

/// The terms that each text which matches a search has.
fn needed_terms(search: &Search) -> Option<RecognisedCondition> {
    let [phrases] = &search.alternatives[..] else { return None };
    let wanted = phrases.iter().filter(|phrase| !phrase.is_negated);
    let terms = BTreeSet::from_iter(wanted.flat_map(Phrase::whole_terms).cloned());
    let is_exact = phrases.iter().all(|phrase| !phrase.is_negated && !phrase.is_prefix && phrase.terms.len() == 1);
    (!terms.is_empty())
        .then(|| RecognisedCondition { index_condition: IndexCondition::Terms(Vec::from_iter(terms)), is_exact })
}

pub(crate) fn geometry_literal(expr: &Expr) -> Option<Vec<u8>> {
    match expr.as_literal()? {
        ScalarValue::LargeBinary(value) | ScalarValue::BinaryView(value) => value.clone(),
        _ => None,
    }
}

fn is_point_column(source: &StreamSource) -> bool {
    let definition = &source.stream.definition;
    definition.indexed.location.is_some_and(|column| {
        matches!(
            definition.columns[column].data_type,
            Type::Geometry(Some(stardb_storage::ShapeType { kind: Some(ShapeKind::Point), .. }), _)
        )
    })
}

fn time_bound(
    attribute: Attribute,
    operator: Operator,
    value: &ScalarValue,
    source: &StreamSource,
) -> Option<RecognisedCondition> {
    // A bound on the distance between an event time and its truncation, even when the zone's offset changes.
    let slack = match attribute {
        Attribute::Stored(column) if column == source.stream.definition.indexed.time => 0,
        Attribute::Stored(_) | Attribute::Commit | Attribute::Ordinal => return None,
        Attribute::Truncated(truncation) => 2 * truncation.width,
    };
    let time = match value {
        ScalarValue::TimestampMicrosecond(Some(time), _) => *time,
        ScalarValue::Date32(Some(days)) => Micros::from(*days).saturating_mul(DAY),
        _ => return None,
    };
    let (low, high) = (time.saturating_sub(slack), time.saturating_add(slack));
    let times = match operator {
        Operator::Eq => low..=high,
        Operator::Gt => low.saturating_add(1)..=Micros::MAX,
        Operator::GtEq => low..=Micros::MAX,
        Operator::Lt => Micros::MIN..=high.saturating_sub(1),
        Operator::LtEq => Micros::MIN..=high,
        _ => return None,
    };
    Some(RecognisedCondition { index_condition: IndexCondition::Times(times), is_exact: slack == 0 })
}
