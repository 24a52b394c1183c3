//! PostGIS's functions that build a geometry from others.

use geo::{
    Coord, CoordsIter, Geometry, GeometryCollection, LineString, MultiLineString, MultiPoint, MultiPolygon, Point,
    Validation,
};
use stardb_storage::Dimensions;
use stardb_storage::space::{Rect, Shape};
use stardb_types::value::Value;
use stardb_types::value::geometry::{self, rectangle};
use stardb_types::{Error, Result, bail};

use super::postgis::{bounds, srid_argument, value};
use crate::function::{Args, FunctionRegistry};

pub(super) fn register(functions: &mut FunctionRegistry) {
    functions.add("st_setsrid", "geometry, int4 -> geometry", |args| {
        Ok(Shape { srid: srid_argument(args, 1, 0), ..args.shape(0)? }.encode().into())
    });
    functions.add("st_makeenvelope", "float8, float8, float8, float8, int4? -> geometry", |args| {
        let [west, south, east, north] = [0, 1, 2, 3].map(|position| args[position].float());
        value(rectangle(&Rect { west, south, east, north }), srid_argument(args, 4, 0))
    });
    functions.add("st_envelope", "geometry -> geometry", |args| match args.shape(0)? {
        shape if let Some(rect) = bounds(&shape.geometry) => match rect.west == rect.east && rect.south == rect.north {
            true => value(Point::new(rect.west, rect.south), shape.srid),
            false => value(rectangle(&rect), shape.srid),
        },
        shape => Ok(shape.encode().into()),
    });
    functions.add("st_expand", "geometry, float8, float8?, float8?, float8? -> geometry", expand);
    functions.add("st_expand", "box2d, float8, float8? -> box2d", |args| {
        let [west, south, east, north] = geometry::box_sides(args[0].bytes());
        let [x, y, ..] = margins(args);
        Ok(geometry::box_value([west - x, south - y, east + x, north + y]).into())
    });
    functions.add("st_makevalid", "geometry -> geometry", |args| {
        let shape = args.shape(0)?;
        match &shape.geometry {
            geometry if bounds(geometry).is_none() || geometry.is_valid() => Ok(shape.encode().into()),
            _ if shape.dimensions != Dimensions::XY => Err(Error::unsupported("ST_MakeValid of a shape with Z or M")),
            Geometry::Polygon(_) | Geometry::MultiPolygon(_) => {
                value(super::overlay::made_valid(&shape.geometry)?, shape.srid)
            }
            _ => Err(Error::unsupported("ST_MakeValid of anything but polygons")),
        }
    });
    for (name, build) in [("st_collect", collect as fn(Vec<Shape>) -> Result<Shape>), ("st_makeline", make_line)] {
        let of_parts = move |parts: &[Value]| {
            let shapes = parts
                .iter()
                .filter(|part| !part.is_null())
                .map(|part| Shape::decode(part.bytes()))
                .collect::<Result<Vec<_>, _>>()?;
            let Some(first) = shapes.first() else { return Ok(Value::Null) };
            shapes.iter().try_for_each(|shape| Shape::check_srids(first.effective_srid(), shape.effective_srid()))?;
            let srid = first.srid;
            Ok(Shape { srid, ..build(shapes)? }.encode().into())
        };
        functions.add(name, "geometry[] -> geometry", move |args| of_parts(args[0].elements()));
        functions.add(name, "geometry, geometry -> geometry", move |args| of_parts(args));
    }
}

/// How much is added in X, Y, Z and M. A single number is for all of them.
fn margins(args: &Args) -> [f64; 4] {
    [1, 2, 3, 4].map(|position| args.get(if args.len() == 2 { 1 } else { position }).map_or(0.0, Value::float))
}

/// The bounding box made larger. Its first two corners and the last have the least Z and M, and the others the greatest.
fn expand(args: &Args) -> Result<Value<'static>> {
    let shape = args.shape(0)?;
    let [x, y, z, m] = margins(args);
    let by = if shape.dimensions.has_z { [z, m] } else { [m, m] };
    let Some(Rect { west, south, east, north }) = bounds(&shape.geometry) else { return Ok(shape.encode().into()) };
    let count = shape.dimensions.extra();
    let ordinates = |axis: usize| shape.extras.iter().copied().skip(axis).step_by(count);
    let low: Vec<_> = (0..count).map(|axis| ordinates(axis).fold(f64::INFINITY, f64::min) - by[axis]).collect();
    let high: Vec<_> = (0..count).map(|axis| ordinates(axis).fold(f64::NEG_INFINITY, f64::max) + by[axis]).collect();
    let geometry = rectangle(&Rect { west: west - x, south: south - y, east: east + x, north: north + y }).into();
    Ok(Shape { geometry, extras: [&low[..], &low, &high, &high, &low].concat(), ..shape }.encode().into())
}

fn collect(shapes: Vec<Shape>) -> Result<Shape> {
    fn all<T: TryFrom<Geometry>>(parts: &[Geometry]) -> Option<Vec<T>> {
        parts.iter().map(|part| T::try_from(part.clone()).ok()).collect()
    }
    let dimensions = shapes[0].dimensions;
    if shapes.iter().any(|shape| shape.dimensions != dimensions) {
        bail!(InvalidParameterValue, "ST_Collect takes shapes that have the same dimensions");
    }
    let extras = shapes.iter().flat_map(|shape| &shape.extras).copied().collect();
    let parts: Vec<_> = shapes.into_iter().map(|shape| shape.geometry).collect();
    let uniform = (all(&parts).map(MultiPoint).map(Geometry::from))
        .or_else(|| all(&parts).map(MultiLineString).map(Geometry::from))
        .or_else(|| all(&parts).map(MultiPolygon).map(Geometry::from));
    Ok(Shape {
        geometry: uniform.unwrap_or(Geometry::GeometryCollection(GeometryCollection(parts))),
        srid: 0,
        dimensions,
        extras,
    })
}

fn make_line(shapes: Vec<Shape>) -> Result<Shape> {
    let dimensions = Dimensions::of_bits(shapes.iter().fold(0, |bits, shape| bits | shape.dimensions.bits()));
    let count = dimensions.extra();
    let mut points: Vec<Coord> = Vec::new();
    let mut extras = Vec::new();
    for shape in shapes {
        let part = super::dimensions::with_dimensions(shape, dimensions, 0.0);
        let continues = matches!(&part.geometry, Geometry::LineString(line) if line.0.first() == points.last());
        if !matches!(part.geometry, Geometry::Point(_) | Geometry::MultiPoint(_) | Geometry::LineString(_)) {
            bail!(InvalidParameterValue, "ST_MakeLine takes points and lines");
        }
        let vertices = part.geometry.coords_iter().enumerate().skip(usize::from(continues));
        for (position, point) in vertices.filter(|(_, point)| !point.x.is_nan()) {
            points.push(point);
            extras.extend(&part.extras[position * count..][..count]);
        }
    }
    Ok(Shape { geometry: LineString(points).into(), srid: 0, dimensions, extras })
}
