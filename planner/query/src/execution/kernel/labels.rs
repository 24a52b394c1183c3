//! Cheap numbers that an expression's value follows from, so that it is computed once for each.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::Float64Type;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Case, Expr};
use serde::{Deserialize, Serialize};
use stardb_functions::function::Call;
use stardb_functions::scalar::format::ignores_seconds;
use stardb_functions::scalar::h3_cells::h3_cells;
use stardb_functions::scalar::points::{QUADTREE_CELL, grid_cells, grid_size};
use stardb_functions::scalar::space::without_geography_cast;
use stardb_storage::space::{DEPTH, cell_at};
use stardb_storage::{Column, Condition, Micros, RowBatch, Type};
use stardb_types::Result;
use stardb_types::value::datetime::{DAY, MINUTE, SECOND};
use stardb_types::value::{Interval, Zone, unit_name};

use crate::scan::{Attribute, StreamSource, combined};

/// The fields of a time that stay the same for a minute.
const COARSE_UNITS: &[&str] = &[
    "minute", "hour", "day", "dow", "isodow", "doy", "week", "month", "quarter", "year", "isoyear", "decade", "century",
];
/// From 1980 to 2200. Since some years before, every named zone's minutes start with those of UTC. Until the end, a
/// quotient of seconds since 1970 has places enough not to round up to a whole number.
const MODERN: Range<Micros> = 3652 * DAY..84_000 * DAY;
/// How often a time may be moved, by a year at most.
const MAX_MOVES: usize = 3;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Labels {
    /// The event time's minute, or its second.
    Minute,
    Second,
    /// The location's cell in a grid of some width and height, or at a resolution of H3.
    Grid([f64; 2]),
    H3(i32),
    /// Its cell at a depth of the quadtree.
    Cell(u32),
    /// A column of doubles, at a position, times a power of ten and rounded.
    Rounded(usize, Arc<Column>, f64),
    /// The first of some conditions that holds.
    Branch(Arc<[Condition]>),
}

fn text(expr: &Expr) -> Option<&str> {
    expr.as_literal()?.try_as_str()?
}

fn has_whole_minutes(zone: Zone) -> bool {
    zone.offset_at(MODERN.start) % 60 == 0
}

fn is_whole_minutes(interval: &Expr) -> bool {
    let Some(ScalarValue::IntervalMonthDayNano(Some(interval))) = interval.as_literal() else { return false };
    let interval = Interval::from(*interval);
    interval.micros % MINUTE == 0 && interval.months == 0 && interval.span().abs() <= (366 * DAY).into()
}

fn is_column(expr: &Expr, column: Option<usize>, source: &StreamSource) -> bool {
    column.is_some_and(|column| source.attribute(expr) == Some(Attribute::Stored(column)))
}

/// Whether an expression is the event time, moved by whole minutes at most so often.
fn is_time(expr: &Expr, moves: usize, source: &StreamSource) -> bool {
    let moved = match Call::of(expr).map(|(call, operands)| (call.name(), operands, &call.returns)) {
        Some(("timezone", [zone, time], _))
            if text(zone).and_then(Zone::parse_in_value).is_some_and(has_whole_minutes) =>
        {
            time
        }
        Some(("+" | "-", [time, interval], _)) if is_whole_minutes(interval) => time,
        Some(("::", [time], Type::Timestamp | Type::Timestamptz)) => time,
        _ => return is_column(expr, Some(source.stream.definition.indexed.time), source),
    };
    moves > 0 && is_time(moved, moves - 1, source)
}

/// The nearest whole number to a product. A large value, or one near a tie, has its own bits, which are larger than any.
#[inline]
fn rounded_label(value: f64, factor: f64) -> i64 {
    let scaled = value * factor;
    let whole = (scaled + 0.5_f64.copysign(scaled)) as i64;
    if scaled.abs() < 1e10 && (scaled - whole as f64).abs() < 0.499 { whole } else { value.to_bits() as i64 }
}

impl Labels {
    /// The labels for an expression over a stream, if all of its columns are within parts that have the same.
    pub fn of(expr: &Expr, source: &StreamSource) -> Option<Self> {
        let mut found = Vec::new();
        let mut is_labelled = true;
        _ = expr.apply(|part| {
            let Some(labels) = Self::of_part(part, source) else {
                is_labelled &= part.try_as_col().is_none();
                return Ok(TreeNodeRecursion::Continue);
            };
            found.push(labels);
            Ok(TreeNodeRecursion::Jump)
        });
        let mut found = found.into_iter();
        let first = found.next().filter(|_| is_labelled)?;
        found.try_fold(first, |known, next| match (known, next) {
            (Self::Minute, Self::Minute) => Some(Self::Minute),
            (Self::Minute | Self::Second, Self::Minute | Self::Second) => Some(Self::Second),
            (Self::Grid(one), Self::Grid(other)) if one == other => Some(Self::Grid(one)),
            (Self::H3(one), Self::H3(other)) if one == other => Some(Self::H3(one)),
            _ => None,
        })
    }

    fn of_part(expr: &Expr, source: &StreamSource) -> Option<Self> {
        let location = source.stream.definition.indexed.location;
        match (expr, Call::of(expr).map(|(call, operands)| (call.name(), operands))) {
            (Expr::Case(case), _) => Self::of_case(case, source),
            (_, Some(("st_snaptogrid", [point, sizes @ ..]))) if is_column(point, location, source) => {
                grid_size(&sizes.iter().map(Expr::as_literal).collect::<Option<Vec<_>>>()?).map(Self::Grid)
            }
            (
                _,
                Some((
                    "h3_latlng_to_cell" | "h3_lat_lng_to_cell",
                    [point, Expr::Literal(ScalarValue::Int32(resolution), _)],
                )),
            ) if is_column(without_geography_cast(point), location, source) => resolution.map(Self::H3),
            (_, Some((QUADTREE_CELL, [point, Expr::Literal(ScalarValue::Int32(Some(depth)), _)])))
                if is_column(point, location, source) =>
            {
                u32::try_from(*depth).ok().filter(|depth| *depth <= DEPTH).map(Self::Cell)
            }
            (_, Some(("round", [number, Expr::Literal(ScalarValue::Int32(Some(places @ 0..=9)), _)]))) => {
                let (_, [float]) =
                    Call::of(number).filter(|(call, _)| call.is_cast() && call.returns == Type::NUMERIC)?
                else {
                    return None;
                };
                let Attribute::Stored(position) = source.attribute(float)? else { return None };
                let column = source.stream.definition.columns[position].clone();
                (column.data_type == Type::Float8)
                    .then(|| Self::Rounded(position, Arc::new(column), 10_f64.powi(*places)))
            }
            _ => Self::of_time(expr, source).filter(|_| has_whole_minutes(source.context.eval.locale().zone)),
        }
    }

    /// For a choice between constants by conditions that storage can test.
    fn of_case(case: &Case, source: &StreamSource) -> Option<Self> {
        let condition = |(when, then): &(Box<Expr>, Box<Expr>)| {
            let test =
                combined::recognise(when, true, source).filter(|test| test.is_exact && !then.any_column_refs())?;
            Some(test.condition)
        };
        let is_plain = case.expr.is_none() && case.else_expr.as_ref().is_none_or(|value| !value.any_column_refs());
        is_plain.then(|| case.when_then_expr.iter().map(condition).collect::<Option<_>>().map(Self::Branch))?
    }

    fn of_time(expr: &Expr, source: &StreamSource) -> Option<Self> {
        let Some((call, operands)) = Call::of(expr) else {
            return source.attribute(expr)?.truncation().map(|_| Self::Minute);
        };
        let minute_if = |holds: bool| holds.then_some(Self::Minute);
        let (labels, time) = match (call.name(), operands) {
            ("::", [time]) => (minute_if(call.returns == Type::Date), time),
            ("extract" | "date_part" | "date_trunc", [unit, time]) => {
                (minute_if(COARSE_UNITS.contains(&unit_name(text(unit)?).or(text(unit))?)), time)
            }
            ("to_char", [time, template]) => (minute_if(ignores_seconds(text(template)?)), time),
            ("date_bin", [stride, time, Expr::Literal(ScalarValue::TimestampMicrosecond(Some(origin), _), _)]) => {
                (minute_if(is_whole_minutes(stride) && origin % MINUTE == 0), time)
            }
            ("floor", [quotient]) => {
                let (_, [seconds, divisor]) = Call::of(quotient).filter(|(call, _)| call.name() == "/")? else {
                    return None;
                };
                let (_, [field, time]) = Call::of(seconds).filter(|(call, _)| call.name() == "extract seconds")? else {
                    return None;
                };
                let ScalarValue::Decimal128(Some(divisor @ 1..), _, 0) = divisor.as_literal()? else { return None };
                (text(field)? == "epoch").then_some(())?;
                (minute_if(divisor % 60 == 0).or(Some(Self::Second)), time)
            }
            _ => return None,
        };
        labels.filter(|_| is_time(time, MAX_MOVES, source))
    }

    pub fn compute(&self, batch: &RowBatch) -> Result<Option<Vec<i64>>> {
        let span = batch.segment.span();
        let times = || batch.segment.times_of(batch.rows).map(Vec::into_iter);
        Ok(match self {
            Self::Minute | Self::Second if !(MODERN.contains(span.start()) && MODERN.contains(span.end())) => None,
            Self::Minute => Some(times()?.map(|time| time / MINUTE).collect()),
            Self::Second => Some(times()?.map(|time| time / SECOND).collect()),
            Self::Grid(size) => batch.points()?.map(|points| grid_cells(points, *size)),
            Self::Cell(depth) => {
                batch.points()?.map(|[x, y]| x.iter().zip(y).map(|(x, y)| cell_at(*x, y, *depth) as i64).collect())
            }
            Self::H3(resolution) => {
                let cells = batch.points()?.and_then(|[x, y]| h3_cells(&x, &y, *resolution));
                cells.map(|cells| cells.into_iter().map(|cell| u64::from(cell) as i64).collect())
            }
            Self::Rounded(position, column, factor) => {
                let values = batch.column(*position, column)?;
                let label = |value: Option<f64>| value.map_or(i64::MIN, |value| rounded_label(value, *factor));
                Some(values.as_primitive::<Float64Type>().iter().map(label).collect())
            }
            Self::Branch(conditions) => {
                let mut branches = vec![0; batch.rows.len()];
                for condition in conditions.iter().rev() {
                    for (branch, holds) in branches.iter_mut().zip(&batch.test(condition)?) {
                        *branch = (*branch + 1) * i64::from(!holds);
                    }
                }
                Some(branches)
            }
        })
    }
}
