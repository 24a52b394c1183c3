//! PostGIS's functions that build a geometry from others.

use geo::{
    Coord, CoordsIter, Geometry, GeometryCollection, LineString, MapCoords, MultiLineString, MultiPoint, MultiPolygon,
    Point, Validation,
};
use stardb_storage::Dimensions;
use stardb_storage::space::{Rect, Shape, WGS84};
use stardb_types::value::Value;
use stardb_types::value::geometry::{self, rectangle};
use stardb_types::{Error, Result, bail};

use super::postgis::{bounds, srid_argument, value};
use crate::function::{Args, FunctionRegistry};

const WEB_MERCATOR: i32 = 3857;
const EQUATOR_RADIUS: f64 = 6_378_137.0;
const WORLD_HALF_WIDTH: f64 = 20_037_508.342_789_244;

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
    functions.add("st_expand", "geometry, float8 -> geometry", expand);
    functions.add("st_expand", "box2d, float8 -> box2d", |args| {
        let [west, south, east, north] = geometry::box_sides(args[0].bytes());
        let by = args[1].float();
        Ok(geometry::box_value([west - by, south - by, east + by, north + by]).into())
    });
    functions.add("st_tileenvelope", "int4, int4, int4 -> geometry", |args| {
        let zoom = args[0].int();
        let column = args[1].int();
        let row = args[2].int();
        if !(0..32).contains(&zoom) || ![column, row].iter().all(|index| (0..1 << zoom).contains(index)) {
            bail!(InvalidParameterValue, "there is no tile {zoom}/{column}/{row}");
        }
        let edge = |index: i64| 2.0 * WORLD_HALF_WIDTH / (1_i64 << zoom) as f64 * index as f64 - WORLD_HALF_WIDTH;
        value(
            rectangle(&Rect {
                west: edge(column),
                south: 0.0 - edge(row + 1),
                east: edge(column + 1),
                north: 0.0 - edge(row),
            }),
            WEB_MERCATOR,
        )
    });
    functions.add("st_transform", "geometry, int4 -> geometry", transform);
    functions
        .add("st_snaptogrid", "geometry, float8, float8? -> geometry", |args| {
            let shape = args.shape(0)?;
            let width = args[1].float();
            let snap =
                |value: f64, size: f64| if size > 0.0 { (value / size).round_ties_even() * size + 0.0 } else { value };
            let height = args.get(2).map_or(width, Value::float);
            let snapped =
                shape.geometry.map_coords(|point| Coord { x: snap(point.x, width), y: snap(point.y, height) });
            Ok(without_collapsed(Shape { geometry: snapped, ..shape }).encode().into())
        })
        .kernel(super::points::snapped);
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

/// The bounding box made larger. Its first two corners and the last have the least Z and M, and the others the greatest.
fn expand(args: &Args) -> Result<Value<'static>> {
    let shape = args.shape(0)?;
    let by = args[1].float();
    let Some(Rect { west, south, east, north }) = bounds(&shape.geometry) else { return Ok(shape.encode().into()) };
    let count = shape.dimensions.extra();
    let ordinates = |axis: usize| shape.extras.iter().copied().skip(axis).step_by(count);
    let low: Vec<_> = (0..count).map(|axis| ordinates(axis).fold(f64::INFINITY, f64::min) - by).collect();
    let high: Vec<_> = (0..count).map(|axis| ordinates(axis).fold(f64::NEG_INFINITY, f64::max) + by).collect();
    let geometry = rectangle(&Rect { west: west - by, south: south - by, east: east + by, north: north + by }).into();
    Ok(Shape { geometry, extras: [&low[..], &low, &high, &high, &low].concat(), ..shape }.encode().into())
}

/// Removes repeated points, and the lines and rings that are too short without them.
fn without_collapsed(shape: Shape) -> Shape {
    let mut thinning = Thinning { count: shape.dimensions.extra(), given: &shape.extras, kept: Vec::new() };
    let geometry = thinning.geometry(&shape.geometry);
    Shape { geometry, extras: thinning.kept, ..shape }
}

/// Moves the Z and M of each vertex that stays from `given` to `kept`. A vertex has `count` of them.
struct Thinning<'a> {
    count: usize,
    given: &'a [f64],
    kept: Vec<f64>,
}

impl Thinning<'_> {
    fn line(&mut self, line: &LineString, least: usize) -> Option<LineString> {
        let vertex = |point: &Coord| (*point, self.given.split_off(..self.count).unwrap_or_default());
        let mut vertices: Vec<_> = line.coords().map(vertex).collect();
        vertices.dedup();
        if vertices.len() < least {
            return None;
        }
        self.kept.extend(vertices.iter().flat_map(|(_, extras)| *extras));
        Some(vertices.into_iter().map(|(point, _)| point).collect())
    }

    fn polygon(&mut self, polygon: &geo::Polygon) -> Option<geo::Polygon> {
        let shell = self.line(polygon.exterior(), 4);
        let least = if shell.is_some() { 4 } else { usize::MAX };
        let holes = polygon.interiors().iter().filter_map(|ring| self.line(ring, least)).collect();
        Some(geo::Polygon::new(shell?, holes))
    }

    fn geometry(&mut self, geometry: &Geometry) -> Geometry {
        match geometry {
            Geometry::LineString(whole) => self.line(whole, 2).unwrap_or_else(LineString::empty).into(),
            Geometry::MultiLineString(lines) => {
                MultiLineString(lines.iter().filter_map(|part| self.line(part, 2)).collect()).into()
            }
            Geometry::Polygon(whole) => self.polygon(whole).unwrap_or_else(geo::Polygon::empty).into(),
            Geometry::MultiPolygon(parts) => {
                MultiPolygon(parts.iter().filter_map(|part| self.polygon(part)).collect()).into()
            }
            Geometry::GeometryCollection(parts) => {
                let part = |part: &Geometry| {
                    let before = self.kept.len();
                    let part = Some(self.geometry(part)).filter(|part| bounds(part).is_some());
                    self.kept.truncate(if part.is_some() { self.kept.len() } else { before });
                    part
                };
                Geometry::GeometryCollection(parts.iter().filter_map(part).collect())
            }
            points => {
                self.kept.extend(self.given.split_off(..self.count * points.coords_count()).unwrap_or_default());
                points.clone()
            }
        }
    }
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

fn transform(args: &Args) -> Result<Value<'static>> {
    let shape = args.shape(0)?;
    let to = args[1].int() as i32;
    let project = match (shape.effective_srid(), to) {
        (from, to) if from == to => |point: Coord| point,
        (WGS84, WEB_MERCATOR) if shape.geometry.coords_iter().any(|point| point.y.abs() > 90.0) => {
            bail!(InvalidParameterValue, "a latitude beyond 90 cannot be transformed")
        }
        (WGS84, WEB_MERCATOR) => |point: Coord| {
            let lon = stardb_storage::space::onto_globe(point.x, 0.0).0;
            Coord { x: lon.to_radians(), y: point.y.to_radians().tan().asinh() } * EQUATOR_RADIUS
        },
        (WEB_MERCATOR, WGS84) => |point: Coord| {
            let lon = stardb_storage::space::onto_globe((point.x / EQUATOR_RADIUS).to_degrees(), 0.0).0;
            Coord { x: lon, y: (point.y / EQUATOR_RADIUS).sinh().atan().to_degrees() }
        },
        (from, to) => {
            return Err(Error::unsupported(format_args!("transforming SRID {from} to {to}")).hint("4326 and 3857 are."));
        }
    };
    Ok(Shape { geometry: shape.geometry.map_coords(project), srid: to, ..shape }.encode().into())
}
