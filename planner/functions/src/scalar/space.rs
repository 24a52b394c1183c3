//! The predicates that the spatial index answers (INSIDE and PostGIS's), and the constructors of points, boxes and
//! circles.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use arrow::buffer::NullBuffer;
use arrow::datatypes::Float64Type;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{ColumnarValue, Expr};
use geo::{MultiPolygon, Point};
use stardb_storage::Type;
use stardb_storage::space::{Circle, Predicate, Rect, Shape, WGS84, point_array, read_point};
use stardb_types::value::{Value, geometry};
use stardb_types::{Error, Result, bail};

pub use super::region_cache::{forget_unused_regions, prepared};
use crate::function::{Args, Call, FunctionRegistry};

/// PostGIS takes geographies that are nearer than this to touch.
const TOUCHING_METRES: f64 = 1e-5;

/// Which argument of a predicate function is the location.
#[derive(Clone, Copy, PartialEq)]
enum Location {
    First,
    Second,
    Either,
}

/// The predicate that a function tests and which argument is the location, given its arguments' type and its distance.
fn predicate_of(name: &str, data_type: &Type, distance: Option<f64>) -> Option<(Predicate, Location)> {
    Some(match (name, data_type) {
        ("INSIDE" | "st_coveredby", Type::Geometry(..)) => (Predicate::Covers, Location::First),
        ("st_covers", Type::Geometry(..)) => (Predicate::Covers, Location::Second),
        ("st_within", Type::Geometry(..)) => (Predicate::Contains, Location::First),
        ("st_contains", Type::Geometry(..)) => (Predicate::Contains, Location::Second),
        ("st_intersects", Type::Geometry(..)) => (Predicate::Intersects, Location::Either),
        ("st_dwithin", Type::Geometry(..)) => (Predicate::Within(distance?), Location::Either),
        ("st_intersects", Type::Geography(_)) => (Predicate::WithinMetres(TOUCHING_METRES), Location::Either),
        ("st_dwithin", Type::Geography(_)) => (Predicate::WithinMetres(distance?), Location::Either),
        _ => return None,
    })
}

/// The location, the shape and the predicate of a condition that an index can answer. Where either
/// argument could be the location, `first_is_location` decides.
pub fn predicate(
    condition: &Expr,
    first_is_location: impl Fn(&Expr, &Expr) -> bool,
) -> Option<(&Expr, &Expr, Predicate)> {
    let (call, [first, second, rest @ ..]) = Call::of(condition)? else { return None };
    let distance = match rest {
        [Expr::Literal(ScalarValue::Float64(distance), _)] => *distance,
        _ => None,
    };
    let (predicate, location) = predicate_of(call.name(), &call.types[0], distance)?;
    let (first, second) = (without_geography_cast(first), without_geography_cast(second));
    let in_order = location == Location::First || location == Location::Either && first_is_location(first, second);
    Some(if in_order { (first, second, predicate) } else { (second, first, predicate) })
}

/// Strips a cast to geography. The cast only folds coordinates onto the globe, which a region does by itself.
pub fn without_geography_cast(expr: &Expr) -> &Expr {
    match Call::of(expr) {
        Some((call, [inner])) if call.is_cast() && call.returns == Type::GEOGRAPHY && call.types[0].is_spatial() => {
            inner
        }
        _ => expr,
    }
}

fn holds(name: &str, args: &Args) -> Result<Value<'static>> {
    let Some((predicate, location)) = predicate_of(name, &args.types[0], args.get(2).map(Value::float)) else {
        return Err(Error::internal(format_args!("{name} is not a predicate")));
    };
    let (first, second) = (args[0].bytes(), args[1].bytes());
    let in_order = location == Location::First || location == Location::Either && first.len() <= second.len();
    let (location, shape) = if in_order { (first, second) } else { (second, first) };
    Ok(prepared(shape, predicate)?.covers_value(location)?.into())
}

fn geography_covers(shape: &[u8], location: &[u8]) -> Result<Value<'static>> {
    if read_point(location).is_none() {
        let [shape, other] = [shape, location].map(Shape::decode_without_empty_parts);
        return Ok(super::gis::geography::covers(&shape?.geometry, &other?.geometry)?.into());
    }
    Ok(prepared(shape, Predicate::WithinMetres(TOUCHING_METRES))?.covers_value(location)?.into())
}

pub(super) fn register(functions: &mut FunctionRegistry) {
    let geometries = "geometry, geometry -> bool";
    let geographies = "geography, geography -> bool";
    functions.add("INSIDE", geometries, |args| holds("INSIDE", args)).kernel(inside_constant);
    for name in ["st_coveredby", "st_covers", "st_within", "st_contains", "st_intersects"] {
        functions.add(name, geometries, move |args| holds(name, args));
    }
    functions.add("st_intersects", geographies, |args| holds("st_intersects", args));
    functions.add("st_covers", geographies, |args| geography_covers(args[0].bytes(), args[1].bytes()));
    functions.add("st_coveredby", geographies, |args| geography_covers(args[1].bytes(), args[0].bytes()));
    for signature in ["geometry, geometry, float8 -> bool", "geography, geography, float8 -> bool"] {
        functions.add("st_dwithin", signature, |args| holds("st_dwithin", args));
    }
    functions.add("bbox", "float8, float8, float8, float8 -> geometry", bbox);
    functions.add("circle", "float8, float8, float8 -> geometry", |args| {
        match Circle::new(args[0].float(), args[1].float(), args[2].float()) {
            Some(circle) => Ok(circle.to_bytes().into()),
            None => bail!(
                InvalidParameterValue,
                "circle takes a longitude within 180, a latitude within 90 and a radius in metres"
            ),
        }
    });
    let point = |args: &Args, srid: i64| {
        Ok(Shape::new(Point::new(args[0].float(), args[1].float()), srid.max(0) as i32).encode().into())
    };
    functions
        .add("st_point", "float8, float8, int4? -> geometry", move |args| {
            point(args, args.get(2).map_or(0, Value::int))
        })
        .named(&[("xcoordinate", ""), ("ycoordinate", ""), ("srid", "0")])
        .kernel(lon_lat_points);
    functions.add("st_makepoint", "float8, float8 -> geometry", move |args| point(args, 0));
}

fn bbox(args: &Args) -> Result<Value<'static>> {
    let [west, south, east, north] = [0, 1, 2, 3].map(|position| args[position].float());
    if south > north
        || ![west, south, east, north].iter().all(|side| side.is_finite())
        || west > east && (west > 180.0 || east < -180.0)
    {
        bail!(InvalidParameterValue, "bbox takes west, south, east and north, in that order");
    }
    let between = |west: f64, east: f64| geometry::rectangle(&Rect { west, south, east, north });
    let shape = match west <= east {
        true => Shape::new(between(west, east), WGS84),
        false => Shape::new(MultiPolygon(vec![between(west, 180.0), between(-180.0, east)]), WGS84),
    };
    Ok(shape.encode().into())
}

fn inside_constant(columns: &[ColumnarValue], _: usize) -> Result<Option<ArrayRef>> {
    let [ColumnarValue::Array(locations), ColumnarValue::Scalar(ScalarValue::LargeBinary(Some(region)))] = columns
    else {
        return Ok(None);
    };
    let region = prepared(region, Predicate::Covers)?;
    let covered =
        locations.as_binary::<i64>().iter().map(|value| value.map(|value| region.covers_value(value)).transpose());
    Ok(Some(Arc::new(covered.collect::<Result<BooleanArray, _>>()?)))
}

fn lon_lat_points(columns: &[ColumnarValue], _: usize) -> Result<Option<ArrayRef>> {
    let [ColumnarValue::Array(x), ColumnarValue::Array(y), ColumnarValue::Scalar(ScalarValue::Int32(Some(WGS84)))] =
        columns
    else {
        return Ok(None);
    };
    let [xs, ys] = [x, y].map(|axis| axis.as_primitive::<Float64Type>().values());
    Ok(Some(Arc::new(point_array(xs, ys, NullBuffer::union(x.nulls(), y.nulls())))))
}
