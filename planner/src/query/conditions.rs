//! Recognises the conditions that a stream's indexes can answer.

use std::ops::RangeInclusive;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use stardb_storage::space::{Predicate, WGS84};
use stardb_storage::text::distinct_terms;
use stardb_storage::{Filter, Micros, ShapeKind, Type};

use super::scan::{Attribute, StreamSource};
use crate::Result;
use crate::functions::{Call, postgis, space};
use crate::value::datetime::DAY;

pub(super) struct Condition {
    demand: Demand,
    /// Whether every row that meets the demand meets the condition.
    pub is_exact: bool,
}

enum Demand {
    Times(RangeInclusive<Micros>),
    Region(Vec<u8>, Predicate),
    /// The location is in or near the bounds of a shape, which is all that `&&` asks.
    Bounds(Vec<u8>),
    Terms(Vec<String>),
}

impl Condition {
    pub fn narrow(self, filter: &mut Filter) -> Result<()> {
        match self.demand {
            Demand::Times(times) => filter.narrow_times(times),
            Demand::Region(shape, predicate) => {
                let region = space::prepared(&shape, predicate)?;
                region.check_srid(WGS84)?;
                filter.regions.push(region);
            }
            Demand::Bounds(shape) => {
                filter.regions.push(space::prepared(&postgis::loose_bounds(&shape)?, Predicate::Intersects)?)
            }
            Demand::Terms(terms) => filter.terms.extend(terms),
        }
        Ok(())
    }
}

pub(super) fn recognise(expr: &Expr, source: &StreamSource) -> Option<Condition> {
    if let Expr::BinaryExpr(BinaryExpr { left, op, right }) = expr {
        return match (&**left, &**right) {
            (column, Expr::Literal(value, _)) => time_bound(source.attribute(column)?, *op, value, source),
            (Expr::Literal(value, _), column) => time_bound(source.attribute(column)?, op.swap()?, value, source),
            _ => None,
        };
    }
    let layout = source.stream.definition.layout;
    let is = |expr: &Expr, column: Option<usize>| matches!(source.attribute(expr), Some(Attribute::Stored(found)) if Some(found) == column);
    if let Some((location, shape, predicate)) = space::predicate(expr, |first, _| is(first, layout.location)) {
        let shape = geometry_literal(shape).filter(|_| is(location, layout.location))?;
        return Some(Condition { demand: Demand::Region(shape, predicate), is_exact: true });
    }
    let (call, operands) = Call::of(expr)?;
    let demand = match (call.name(), operands) {
        ("&&", [location, shape] | [shape, location]) if is(location, layout.location) && is_point_column(source) => {
            return Some(Condition { demand: Demand::Bounds(geometry_literal(shape)?), is_exact: false });
        }
        ("CONTAINS", [text, Expr::Literal(ScalarValue::Utf8(Some(words)), _)]) if is(text, layout.keywords) => {
            Demand::Terms(Some(distinct_terms(words)).filter(|terms| !terms.is_empty())?)
        }
        _ => return None,
    };
    Some(Condition { demand, is_exact: true })
}

pub(super) fn geometry_literal(expr: &Expr) -> Option<Vec<u8>> {
    match expr.as_literal()? {
        ScalarValue::LargeBinary(value) | ScalarValue::BinaryView(value) => value.clone(),
        _ => None,
    }
}

fn is_point_column(source: &StreamSource) -> bool {
    let definition = &source.stream.definition;
    definition
        .layout
        .location
        .is_some_and(|column| matches!(definition.columns[column].data_type, Type::Geometry(Some(ShapeKind::Point), _)))
}

fn time_bound(
    attribute: Attribute,
    operator: Operator,
    value: &ScalarValue,
    source: &StreamSource,
) -> Option<Condition> {
    // How far an event time can be from its cut, whatever the zone does.
    let slack = match attribute {
        Attribute::Stored(column) if column == source.stream.definition.layout.time => 0,
        Attribute::Stored(_) => return None,
        Attribute::Cut(cut) => 2 * cut.width,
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
    Some(Condition { demand: Demand::Times(times), is_exact: slack == 0 })
}
