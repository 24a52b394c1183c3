//! Cheap numbers that an expression's value follows from, so that it is computed once for each.

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::Expr;
use stardb_functions::function::Call;
use stardb_functions::scalar::h3_cells::h3_cells;
use stardb_functions::scalar::points::{grid_cells, grid_size};
use stardb_functions::scalar::space::without_geography_cast;
use stardb_storage::{RowBatch, Type};
use stardb_types::Result;
use stardb_types::value::datetime::{MINUTE, SECOND};
use stardb_types::value::{Zone, unit_name};

use crate::scan::{Attribute, StreamSource};

/// The fields of a time that stay the same for a minute.
const COARSE_UNITS: &[&str] = &[
    "minute", "hour", "day", "dow", "isodow", "doy", "week", "month", "quarter", "year", "isoyear", "decade", "century",
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Labels {
    /// The event time's minute in a time zone.
    Minute(Zone),
    /// The location's cell in a grid of some width and height, or at a resolution of H3.
    Grid([f64; 2]),
    H3(i32),
}

impl Labels {
    /// The labels for an expression over a stream, if all of its columns are within calls that have the same.
    pub fn of(expr: &Expr, source: &StreamSource) -> Option<Self> {
        let mut found = None;
        let mut is_labelled = true;
        _ = expr.apply(|part| {
            let Some(labels) = Self::of_part(part, source) else {
                is_labelled &= part.try_as_col().is_none();
                return Ok(TreeNodeRecursion::Continue);
            };
            is_labelled &= *found.get_or_insert(labels) == labels;
            Ok(TreeNodeRecursion::Jump)
        });
        found.filter(|_| is_labelled)
    }

    fn of_part(expr: &Expr, source: &StreamSource) -> Option<Self> {
        let minute = Self::Minute(source.context.eval.locale().zone);
        let Some((call, operands)) = Call::of(expr) else {
            return source.attribute(expr)?.truncation().map(|_| minute);
        };
        let indexed = source.stream.definition.indexed;
        let is = |expr: &Expr, column: Option<usize>| {
            column.is_some_and(|column| source.attribute(expr) == Some(Attribute::Stored(column)))
        };
        match (call.name(), operands) {
            ("::", [time]) if call.returns == Type::Date && is(time, Some(indexed.time)) => Some(minute),
            ("extract" | "date_part" | "date_trunc", [Expr::Literal(ScalarValue::Utf8(Some(unit)), _), time]) => {
                let is_coarse = COARSE_UNITS.contains(&unit_name(unit).unwrap_or(unit));
                (is_coarse && is(time, Some(indexed.time))).then_some(minute)
            }
            ("st_snaptogrid", [location, sizes @ ..]) if is(location, indexed.location) => {
                grid_size(&sizes.iter().map(Expr::as_literal).collect::<Option<Vec<_>>>()?).map(Self::Grid)
            }
            (
                "h3_latlng_to_cell" | "h3_lat_lng_to_cell",
                [location, Expr::Literal(ScalarValue::Int32(resolution), _)],
            ) if is(without_geography_cast(location), indexed.location) => resolution.map(Self::H3),
            _ => None,
        }
    }

    pub fn compute(self, batch: &RowBatch) -> Result<Option<Vec<i64>>> {
        Ok(match self {
            Self::Minute(zone) => {
                let (earliest, latest) = batch.segment.span().into_inner();
                // Long ago, a zone's minutes did not start with those of UTC.
                let is_aligned = |time| i64::from(zone.offset_at(time)) * SECOND % MINUTE == 0;
                let mut times = batch.segment.times_of(batch.rows)?;
                times.iter_mut().for_each(|time| *time = time.div_euclid(MINUTE));
                (is_aligned(earliest) && is_aligned(latest)).then_some(times)
            }
            Self::Grid(size) => batch.points()?.map(|points| grid_cells(points, size)),
            Self::H3(resolution) => {
                let cells = batch.points()?.and_then(|[x, y]| h3_cells(&x, &y, resolution));
                cells.map(|cells| cells.into_iter().map(|cell| u64::from(cell) as i64).collect())
            }
        })
    }
}
