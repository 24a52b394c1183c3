//! PostGIS's functions that read, write, take apart and build geometry.

use geo::{
    BooleanOps, Coord, CoordsIter, Geometry, GeometryCollection, LineString, MapCoords, MultiLineString, MultiPoint,
    MultiPolygon, Point, RemoveRepeatedPoints, Validation,
};
use stardb_storage::space::{Rect, Shape, WGS84};
use stardb_types::value::Value;
use stardb_types::value::geometry::{self, rectangle};
use stardb_types::{Error, Result, bail};

use crate::function::{Args, FunctionRegistry};

const WEB_MERCATOR: i32 = 3857;
const EQUATOR_RADIUS: f64 = 6_378_137.0;
const WORLD_HALF_WIDTH: f64 = 20_037_508.342_789_244;
const WKT_PLACES: i64 = 15;
const GEOJSON_PLACES: i64 = 9;
const MAX_GEOHASH: i64 = 20;

pub(super) fn value(geometry: impl Into<Geometry>, srid: i32) -> Result<Value<'static>> {
    Ok(Shape::new(geometry, srid).encode().into())
}

pub(super) fn bounds(geometry: &Geometry) -> Option<Rect> {
    Some(Rect::around(geometry.coords_iter().map(|point| point.x_y()))).filter(|rect| !rect.is_empty())
}

/// The bounds as PostGIS keeps them: in reals, rounded outward.
fn real_bounds(geometry: &Geometry) -> Option<Rect> {
    let down =
        |side: f64| f64::from(if f64::from(side as f32) > side { (side as f32).next_down() } else { side as f32 });
    bounds(geometry).map(|rect| Rect {
        west: down(rect.west),
        south: down(rect.south),
        east: -down(-rect.east),
        north: -down(-rect.north),
    })
}

/// A rectangle that holds every point that `&&` says overlaps a value.
pub fn loose_bounds(value: &[u8]) -> Result<Vec<u8>> {
    let rect = real_bounds(&Shape::decode(value)?.geometry).unwrap_or(Rect::around([(0.0, 0.0)]));
    let rect = Rect::around(
        [(rect.west, rect.south), (rect.east, rect.north)].map(|(x, y)| (x.clamp(-1e30, 1e30), y.clamp(-1e30, 1e30))),
    );
    let largest = [rect.west, rect.south, rect.east, rect.north].into_iter().map(f64::abs).fold(1.0, f64::max);
    Ok(Shape::new(rectangle(&rect.widened(largest * 1e-6)), WGS84).encode())
}

fn srid_argument(args: &Args, position: usize, otherwise: i32) -> i32 {
    args.get(position).map_or(otherwise, |srid| srid.int().max(0) as i32)
}

pub(super) fn register(functions: &mut FunctionRegistry) {
    input_and_output(functions);
    accessors(functions);
    builders(functions);
    functions.add("postgis_version", "text", |_| Ok("3.3 USE_GEOS=1 USE_PROJ=1 USE_STATS=1".into()));
    functions.add("postgis_lib_version", "text", |_| Ok("3.3.0".into()));
}

fn input_and_output(functions: &mut FunctionRegistry) {
    let with_srid = |shape: Shape, args: &Args| value(shape.geometry, srid_argument(args, 1, shape.srid));
    for name in ["st_geomfromtext", "st_geometryfromtext", "st_geomfromewkt"] {
        functions.add(name, "text, int4? -> geometry", move |args| with_srid(geometry::parse(args[0].text())?, args));
    }
    for name in ["st_geogfromtext", "st_geographyfromtext"] {
        functions.add(name, "text -> geography", move |args| with_srid(geometry::parse(args[0].text())?, args));
    }
    for name in ["st_geomfromwkb", "st_geomfromewkb"] {
        functions.add(name, "bytea, int4? -> geometry", move |args| with_srid(args.shape(0)?, args));
    }
    for source in ["text", "json", "jsonb"] {
        functions.add("st_geomfromgeojson", &format!("{source} -> geometry"), |args| {
            value(geometry::parse_geojson(args[0].text())?, WGS84)
        });
    }
    functions.add("geography", "geography -> geography", |args| Ok(args[0].clone().into_owned()));
    let places = |args: &Args, otherwise: i64| args.get(1).map_or(otherwise, Value::int).clamp(0, 30) as usize;
    for kind in ["geometry", "geography"] {
        functions.add("geometry", &format!("{kind} -> geometry"), |args| Ok(args[0].clone().into_owned()));
        let as_text = format!("{kind}, int4? -> text");
        functions.add("st_astext", &as_text, move |args| {
            Ok(geometry::to_wkt(&args.shape(0)?.geometry, places(args, WKT_PLACES)).into())
        });
        functions.add("st_asewkt", &as_text, move |args| {
            let shape = args.shape(0)?;
            let prefix = if shape.srid == 0 { String::new() } else { format!("SRID={};", shape.srid) };
            // Unlike WKT, EWKT has no brackets round each point of a multipoint.
            let mut text = geometry::to_wkt(&shape.geometry, places(args, WKT_PLACES));
            if text.starts_with("MULTIPOINT(") {
                text = text.replace("((", "(").replace("),(", ",").replace("))", ")");
            }
            Ok((prefix + &text).into())
        });
        functions.add("st_asgeojson", &as_text, move |args| {
            let shape = args.shape(0)?;
            let mut text = geometry::to_geojson(&shape.geometry, Some(places(args, GEOJSON_PLACES)));
            if shape.effective_srid() != WGS84 {
                text = text.replacen(
                    ',',
                    &format!(r#","crs":{{"type":"name","properties":{{"name":"EPSG:{}"}}}},"#, shape.srid),
                    1,
                );
            }
            Ok(text.into())
        });
        let little_endian = |args: &Args| match args.get(1).map(Value::text) {
            Some(order) if !order.eq_ignore_ascii_case("ndr") => Err(Error::unsupported("big-endian WKB")),
            _ => args.shape(0),
        };
        functions.add("st_asbinary", &format!("{kind}, text? -> bytea"), move |args| {
            value(little_endian(args)?.geometry, 0)
        });
        functions
            .add("st_asewkb", &format!("{kind}, text? -> bytea"), move |args| Ok(little_endian(args)?.encode().into()));
        functions.add("st_geohash", &as_text, geohash);
    }
}

fn accessors(functions: &mut FunctionRegistry) {
    for (name, of) in [("st_x", Point::x as fn(Point) -> f64), ("st_y", Point::y)] {
        functions.add(name, "geometry -> float8", move |args| match args.shape(0)?.geometry {
            Geometry::Point(point) => Ok((!(point.x().is_nan() && point.y().is_nan())).then(|| of(point)).into()),
            _ => bail!(InvalidParameterValue, "the argument of {name} must be a point"),
        });
    }
    type Side = fn(Rect) -> f64;
    let sides: [(&str, Side); 4] = [
        ("st_xmin", |rect| rect.west),
        ("st_ymin", |rect| rect.south),
        ("st_xmax", |rect| rect.east),
        ("st_ymax", |rect| rect.north),
    ];
    for (name, side) in sides {
        functions.add(name, "geometry -> float8", move |args| Ok(bounds(&args.shape(0)?.geometry).map(side).into()));
    }
    for kind in ["geometry", "geography"] {
        functions.add("st_srid", &format!("{kind} -> int4"), |args| Ok(args.shape(0)?.srid.into()));
        functions.add("geometrytype", &format!("{kind} -> text"), |args| {
            Ok(format!("{:?}", args.shape(0)?.kind()).to_uppercase().into())
        });
    }
    functions.add("st_geometrytype", "geometry -> text", |args| Ok(format!("ST_{:?}", args.shape(0)?.kind()).into()));
    functions.add("st_isempty", "geometry -> bool", |args| Ok(bounds(&args.shape(0)?.geometry).is_none().into()));
    functions.add("st_npoints", "geometry -> int4", |args| {
        Ok((args.shape(0)?.geometry.coords_iter().filter(|point| !point.x.is_nan()).count() as i64).into())
    });
    functions.add("st_isvalid", "geometry -> bool", |args| {
        let geometry = args.shape(0)?.geometry;
        Ok((bounds(&geometry).is_none() || geometry.is_valid()).into())
    });
    functions.add("&&", "geometry, geometry -> bool", |args| {
        let boxes = real_bounds(&args.shape(0)?.geometry).zip(real_bounds(&args.shape(1)?.geometry));
        Ok(boxes
            .is_some_and(|(first, second)| first.overlap(&second) != stardb_storage::space::Overlap::Outside)
            .into())
    });
    // The final step of `ST_Extent`, which is planned as two minimums and two maximums.
    functions.add("box of", "float8, float8, float8, float8 -> box2d", |args| {
        Ok(geometry::box_value([0, 1, 2, 3].map(|side| args[side].float())).into())
    });
    functions.add("st_makebox2d", "geometry, geometry -> box2d", |args| {
        match (args.shape(0)?.geometry, args.shape(1)?.geometry) {
            (Geometry::Point(a), Geometry::Point(b)) if !a.x().is_nan() && !b.x().is_nan() => {
                Shape::check_srids(args.shape(0)?.effective_srid(), args.shape(1)?.effective_srid())?;
                Ok(geometry::box_value([a.x().min(b.x()), a.y().min(b.y()), a.x().max(b.x()), a.y().max(b.y())]).into())
            }
            _ => bail!(InvalidParameterValue, "ST_MakeBox2D takes two points"),
        }
    });
}

fn builders(functions: &mut FunctionRegistry) {
    functions.add("st_setsrid", "geometry, int4 -> geometry", |args| {
        value(args.shape(0)?.geometry, srid_argument(args, 1, 0))
    });
    functions.add("st_makeenvelope", "float8, float8, float8, float8, int4? -> geometry", |args| {
        let [west, south, east, north] = [0, 1, 2, 3].map(|position| args[position].float());
        value(rectangle(&Rect { west, south, east, north }), srid_argument(args, 4, 0))
    });
    functions.add("st_envelope", "geometry -> geometry", |args| match args.shape(0)? {
        Shape { geometry, srid }
            if geometry.coords_count() > 1
                && let Some(rect) = bounds(&geometry) =>
        {
            value(rectangle(&rect), srid)
        }
        shape => Ok(shape.encode().into()),
    });
    functions.add("st_expand", "geometry, float8 -> geometry", |args| match (args.shape(0)?, args[1].float()) {
        (Shape { geometry, srid }, by) if let Some(Rect { west, south, east, north }) = bounds(&geometry) => {
            value(rectangle(&Rect { west: west - by, south: south - by, east: east + by, north: north + by }), srid)
        }
        (shape, _) => Ok(shape.encode().into()),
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
    functions.add("st_snaptogrid", "geometry, float8, float8? -> geometry", |args| {
        let shape = args.shape(0)?;
        let width = args[1].float();
        let snap = |value: f64, size: f64| if size > 0.0 { (value / size).round_ties_even() * size } else { value };
        let height = args.get(2).map_or(width, Value::float);
        let snapped = shape.geometry.map_coords(|point| Coord { x: snap(point.x, width), y: snap(point.y, height) });
        value(without_collapsed(snapped), shape.srid)
    });
    functions.add("st_makevalid", "geometry -> geometry", |args| {
        let shape = args.shape(0)?;
        let polygons = match &shape.geometry {
            geometry if bounds(geometry).is_none() || geometry.is_valid() => return Ok(shape.encode().into()),
            Geometry::Polygon(polygon) => MultiPolygon(vec![polygon.clone()]),
            Geometry::MultiPolygon(polygons) => polygons.clone(),
            _ => return Err(Error::unsupported("ST_MakeValid of anything but polygons")),
        };
        stardb_storage::space::crossings::reserve_for_overlay(&[&shape.geometry]);
        value(simplest(polygons.union(&MultiPolygon::empty())), shape.srid)
    });
    for (name, build) in [("st_collect", collect as fn(Vec<Geometry>) -> Result<Geometry>), ("st_makeline", make_line)]
    {
        let of_parts = move |parts: &[Value]| {
            let shapes = parts
                .iter()
                .filter(|part| !part.is_null())
                .map(|part| Shape::decode(part.bytes()))
                .collect::<Result<Vec<_>, _>>()?;
            let Some(first) = shapes.first() else { return Ok(Value::Null) };
            shapes.iter().try_for_each(|shape| Shape::check_srids(first.effective_srid(), shape.effective_srid()))?;
            let srid = first.srid;
            value(build(shapes.into_iter().map(|shape| shape.geometry).collect())?, srid)
        };
        functions.add(name, "geometry[] -> geometry", move |args| of_parts(args[0].elements()));
        functions.add(name, "geometry, geometry -> geometry", move |args| of_parts(args));
    }
}

pub(super) fn simplest(mut polygons: MultiPolygon) -> Geometry {
    match polygons.0.len() {
        0 => geo::Polygon::empty().into(),
        1 => polygons.0.remove(0).into(),
        _ => polygons.into(),
    }
}

/// Removes repeated points, and the lines and rings that are too short without them.
fn without_collapsed(geometry: Geometry) -> Geometry {
    let line =
        |line: &LineString, least: usize| Some(line.remove_repeated_points()).filter(|line| line.0.len() >= least);
    let polygon = |polygon: &geo::Polygon| {
        Some(geo::Polygon::new(
            line(polygon.exterior(), 4)?,
            polygon.interiors().iter().filter_map(|ring| line(ring, 4)).collect(),
        ))
    };
    match geometry {
        Geometry::LineString(whole) => line(&whole, 2).unwrap_or_else(LineString::empty).into(),
        Geometry::MultiLineString(lines) => {
            MultiLineString(lines.iter().filter_map(|part| line(part, 2)).collect()).into()
        }
        Geometry::Polygon(whole) => polygon(&whole).unwrap_or_else(geo::Polygon::empty).into(),
        Geometry::MultiPolygon(polygons) => MultiPolygon(polygons.iter().filter_map(polygon).collect()).into(),
        Geometry::GeometryCollection(parts) => {
            Geometry::GeometryCollection(parts.into_iter().map(without_collapsed).collect())
        }
        points => points,
    }
}

fn collect(parts: Vec<Geometry>) -> Result<Geometry> {
    fn all<T: TryFrom<Geometry>>(parts: &[Geometry]) -> Option<Vec<T>> {
        parts.iter().map(|part| T::try_from(part.clone()).ok()).collect()
    }
    let uniform = (all(&parts).map(MultiPoint).map(Geometry::from))
        .or_else(|| all(&parts).map(MultiLineString).map(Geometry::from))
        .or_else(|| all(&parts).map(MultiPolygon).map(Geometry::from));
    Ok(uniform.unwrap_or(Geometry::GeometryCollection(GeometryCollection(parts))))
}

fn make_line(parts: Vec<Geometry>) -> Result<Geometry> {
    let mut points: Vec<Coord> = Vec::new();
    for part in parts {
        let continues = matches!(&part, Geometry::LineString(line) if line.0.first() == points.last());
        if !matches!(part, Geometry::Point(_) | Geometry::MultiPoint(_) | Geometry::LineString(_)) {
            bail!(InvalidParameterValue, "ST_MakeLine takes points and lines");
        }
        points.extend(part.coords_iter().skip(usize::from(continues)).filter(|point| !point.x.is_nan()));
    }
    Ok(LineString(points).into())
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
    value(shape.geometry.map_coords(project), to)
}

fn geohash(args: &Args) -> Result<Value<'static>> {
    let Some(rect) = bounds(&args.shape(0)?.geometry) else { return Ok(Value::Null) };
    if rect.west < -180.0 || rect.east > 180.0 || rect.south < -90.0 || rect.north > 90.0 {
        bail!(InvalidParameterValue, "a geohash needs coordinates in degrees");
    }
    // Geohash crates stop at 60 bits. Bisection gives the 20 characters that PostGIS does.
    let hash = |x: f64, y: f64, length: i64| -> String {
        let mut axes = [(x, -180.0, 180.0), (y, -90.0, 90.0)];
        let mut bits = (0..).map(|index: usize| {
            let (value, low, high) = &mut axes[index % 2];
            let middle = f64::midpoint(*low, *high);
            *(if *value >= middle { low } else { high }) = middle;
            usize::from(*value >= middle)
        });
        (0..length)
            .map(|_| {
                char::from(
                    b"0123456789bcdefghjkmnpqrstuvwxyz"[bits.by_ref().take(5).fold(0, |digit, bit| digit * 2 + bit)],
                )
            })
            .collect()
    };
    Ok(match args.get(1).map(Value::int).filter(|length| *length > 0) {
        Some(length) => hash(rect.west.midpoint(rect.east), rect.south.midpoint(rect.north), length.min(100)),
        None => {
            let (low, high) = (hash(rect.west, rect.south, MAX_GEOHASH), hash(rect.east, rect.north, MAX_GEOHASH));
            low.chars().zip(high.chars()).take_while(|(low, high)| low == high).map(|(shared, _)| shared).collect()
        }
    }
    .into())
}
