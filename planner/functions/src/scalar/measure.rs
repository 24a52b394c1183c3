//! PostGIS's distances, areas, lengths, centroids and buffers: planar on geometry, and in metres
//! on geography.

use std::f64::consts::TAU;

use geo::algorithm::buffer::{BufferStyle, LineCap, LineJoin};
use geo::orient::Direction;
use geo::{
    Area, Bearing, BooleanOps, Buffer, Centroid, Coord, CoordsIter, Destination, Distance, Euclidean, Geodesic,
    GeodesicArea, Geometry, LineString, MapCoords, MultiPolygon, Orient, Point, Polygon,
};
use stardb_storage::interrupt;
use stardb_storage::space::{Earth, Geography, Shape, WGS84, crossings, read_point, spheroid_metres};
use stardb_types::value::Value;
use stardb_types::{Error, Result, bail};

use super::postgis::{bounds, simplest, value};
use crate::function::{Args, FunctionRegistry};

const QUARTER_SEGMENTS: i64 = 8;
const STRETCH_EDGES: usize = 64;

pub(super) fn register(functions: &mut FunctionRegistry) {
    for name in ["st_distance", "<->"] {
        functions.add(name, "geometry, geometry -> float8", |args| {
            if let (Some(first), Some(second)) = (read_point(args[0].bytes()), read_point(args[1].bytes())) {
                return Ok(Some(Euclidean.distance(Point::from(first), Point::from(second)))
                    .filter(|distance| !distance.is_nan())
                    .into());
            }
            Ok(both(args)?.map(|(first, second)| Euclidean.distance(&first, &second)).into())
        });
    }
    // PostGIS rounds to 10 nm, so that equal distances compare equal.
    let rounded = |metres: Option<f64>| Ok(metres.map(|metres| (metres * 1e8).round() / 1e8).into());
    functions.add("st_distance", "geography, geography, bool? -> float8", move |args| {
        rounded(metres(args, if args.get(2).is_none_or(Value::bool) { Earth::Spheroid } else { Earth::Sphere })?)
    });
    functions
        .add("st_distancesphere", "geometry, geometry -> float8", move |args| rounded(metres(args, Earth::Sphere)?));
    functions.add("<->", "geography, geography -> float8", |args| Ok(metres(args, Earth::Sphere)?.into()));
    functions.add("st_disjoint", "geometry, geometry -> bool", |args| {
        Ok(both(args)?.is_none_or(|(first, second)| !geo::Intersects::intersects(&first, &second)).into())
    });

    functions.add("st_area", "geometry -> float8", |args| {
        Ok(area(&args.shape(0)?.geometry, |ring| ring.unsigned_area()).into())
    });
    functions.add("st_area", "geography -> float8", |args| {
        Ok(area(&args.shape(0)?.geometry, |ring| ring.geodesic_area_signed().abs()).into())
    });
    for (name, of_polygons) in [("st_length", false), ("st_perimeter", true)] {
        let planar = |from: Coord, to: Coord| Euclidean.distance(from, to);
        functions.add(name, "geometry -> float8", move |args| {
            Ok(length(&args.shape(0)?.geometry, of_polygons, planar).into())
        });
        functions.add(name, "geography -> float8", move |args| {
            Ok(length(&args.shape(0)?.geometry, of_polygons, spheroid_metres).into())
        });
    }
    functions.add("st_centroid", "geometry -> geometry", |args| {
        let shape = args.shape(0)?;
        value(shape.geometry.centroid().unwrap_or(Point::new(f64::NAN, f64::NAN)), shape.srid)
    });
    functions.add("st_buffer", "geometry, float8, int4? -> geometry", |args| {
        let shape = args.shape(0)?;
        value(buffer(&shape.geometry, args)?, shape.srid)
    });
    functions.add("st_buffer", "geography, float8, int4? -> geography", geography_buffer);
}

/// The two arguments, unless one is empty.
fn both(args: &Args) -> Result<Option<(Geometry, Geometry)>> {
    let (first, second) = (args.shape(0)?, args.shape(1)?);
    Shape::check_srids(first.effective_srid(), second.effective_srid())?;
    Ok((bounds(&first.geometry).is_some() && bounds(&second.geometry).is_some())
        .then_some((first.geometry, second.geometry)))
}

fn metres(args: &Args, earth: Earth) -> Result<Option<f64>> {
    Shape::check_srids(args.shape(0)?.effective_srid(), WGS84)?;
    Ok(both(args)?.and_then(|pair| match (pair, earth) {
        ((Geometry::Point(from), Geometry::Point(to)), Earth::Spheroid) => Some(spheroid_metres(from.0, to.0)),
        ((from, to), _) => Geography::new(&from).distance(&Geography::new(&to), earth),
    }))
}

fn total(parts: impl Iterator<Item = f64>) -> f64 {
    parts.fold(0.0, |sum, part| sum + part)
}

fn area(geometry: &Geometry, of_ring: fn(Polygon) -> f64) -> f64 {
    let ring = |ring: &LineString| of_ring(Polygon::new(ring.clone(), Vec::new()));
    let polygon = |polygon: &Polygon| ring(polygon.exterior()) - total(polygon.interiors().iter().map(ring));
    match geometry {
        Geometry::Polygon(one) => polygon(one),
        Geometry::MultiPolygon(many) => total(many.iter().map(polygon)),
        Geometry::GeometryCollection(parts) => total(parts.iter().map(|part| area(part, of_ring))),
        _ => 0.0,
    }
}

/// The length of a shape's lines, or of its polygons' rings.
fn length(geometry: &Geometry, of_polygons: bool, between: fn(Coord, Coord) -> f64) -> f64 {
    let line = |line: &LineString| total(line.lines().map(|edge| between(edge.start, edge.end)));
    let polygon = |polygon: &Polygon| line(polygon.exterior()) + total(polygon.interiors().iter().map(line));
    match (geometry, of_polygons) {
        (Geometry::LineString(one), false) => line(one),
        (Geometry::MultiLineString(many), false) => total(many.iter().map(line)),
        (Geometry::Polygon(one), true) => polygon(one),
        (Geometry::MultiPolygon(many), true) => total(many.iter().map(polygon)),
        (Geometry::GeometryCollection(parts), _) => total(parts.iter().map(|part| length(part, of_polygons, between))),
        _ => 0.0,
    }
}

fn buffer(geometry: &Geometry, args: &Args) -> Result<Geometry> {
    let distance = args[1].float();
    let segments = 4 * args.get(2).map_or(QUARTER_SEGMENTS, Value::int);
    if !(4..=4096).contains(&segments)
        || !geometry
            .coords_iter()
            .flat_map(|point| [point.x, point.y])
            .chain([distance])
            .all(|value| value.abs() < 1e15 || bounds(geometry).is_none())
    {
        bail!(
            InvalidParameterValue,
            "ST_Buffer takes finite coordinates, a finite distance, and 1 to 1024 segments a quarter circle"
        );
    }
    let step = TAU / segments as f64;
    Ok(match geometry {
        _ if bounds(geometry).is_none() => Polygon::empty().into(),
        Geometry::Point(centre) if distance > 0.0 => {
            let vertex = |index: i64| {
                centre.0 + Coord { x: (step * index as f64).cos(), y: -(step * index as f64).sin() } * distance
            };
            Polygon::new((0..segments).map(vertex).collect(), Vec::new()).into()
        }
        _ if let paths = crossings::paths(geometry)
            && !crossings::are_nearly_straight(&paths) =>
        {
            simplest(buffer_in_steps(geometry, &paths, distance, step))
        }
        _ => simplest(geometry.buffer_with_style(round(distance, step))),
    })
}

fn round(distance: f64, step: f64) -> BufferStyle<f64> {
    BufferStyle::new(distance).line_join(LineJoin::Round(step)).line_cap(LineCap::Round(step))
}

/// The offsets of a winding line cross each other about as often as the square of its vertices. So short stretches
/// are buffered, and joined in pairs, with a [check](interrupt) between two steps.
fn buffer_in_steps(geometry: &Geometry, paths: &[LineString], distance: f64, step: f64) -> MultiPolygon {
    fn band(stretches: &[&[Coord]], distance: f64, step: f64) -> MultiPolygon {
        interrupt::check();
        match stretches {
            [] => MultiPolygon::empty(),
            [[point]] => Point(*point).buffer_with_style(round(distance, step)),
            [stretch] => LineString::new(stretch.to_vec()).buffer_with_style(round(distance, step)),
            _ => {
                let (first, second) = stretches.split_at(stretches.len() / 2);
                let [first, second] = [first, second].map(|half| Geometry::from(band(half, distance, step)));
                crossings::reserve_for_overlay(&[&first, &second]);
                polygons_in(&first).union(&polygons_in(&second))
            }
        }
    }
    let stretches = paths.iter().flat_map(|LineString(points)| {
        // Each stretch ends where the next begins.
        let starts = (0..points.len().saturating_sub(1).max(points.len().min(1))).step_by(STRETCH_EDGES);
        starts.map(|start| &points[start..points.len().min(start + STRETCH_EDGES + 1)])
    });
    let band = band(&stretches.collect::<Vec<_>>(), distance.abs(), step);
    let areas = polygons_in(geometry);
    if !areas.0.is_empty() {
        crossings::reserve_for_overlay(&[geometry]);
    }
    // Parts that overlap must add up, and not cancel each other.
    let areas = geo::unary_union(&areas.orient(Direction::Default));
    if distance > 0.0 { areas.union(&band) } else { areas.difference(&band) }
}

fn polygons_in(geometry: &Geometry) -> MultiPolygon {
    match geometry {
        Geometry::Polygon(polygon) => polygon.clone().into(),
        Geometry::MultiPolygon(polygons) => polygons.clone(),
        Geometry::GeometryCollection(parts) => parts.iter().flat_map(polygons_in).collect(),
        _ => MultiPolygon::empty(),
    }
}

/// Buffers in a plane that keeps distances and bearings from the shape's first point.
fn geography_buffer(args: &Args) -> Result<Value<'static>> {
    /// Beyond this the plane stretches distances by more than about a thousandth.
    const MAX_METRES: f64 = 500_000.0;
    let geometry = args.shape(0)?.geometry;
    let Some(origin) = geometry.coords_iter().next().map(Point).filter(|_| bounds(&geometry).is_some()) else {
        return value(Polygon::empty(), WGS84);
    };
    let flat = geometry.try_map_coords(|point| {
        let metres = spheroid_metres(origin.0, point);
        let bearing = Geodesic.bearing(origin, Point(point)).to_radians();
        match metres <= MAX_METRES {
            true => Ok(Coord { x: bearing.sin(), y: bearing.cos() } * metres),
            false => Err(Error::unsupported("ST_Buffer of a geography more than 500 km across")),
        }
    })?;
    let onto_globe =
        |point: Coord| Geodesic.destination(origin, point.x.atan2(point.y).to_degrees(), point.x.hypot(point.y)).0;
    value(buffer(&flat, args)?.map_coords(onto_globe), WGS84)
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn a_buffer_in_steps_covers_what_one_in_one_piece_does() {
        let mut random = StdRng::seed_from_u64(1);
        let step = TAU / 32.0;
        for _ in 0..6 {
            let corners = random.random_range(70..200);
            let corner = |corner: u32| {
                let (sine, cosine) = (TAU * f64::from(corner) / f64::from(corners)).sin_cos();
                let radius = random.random_range(5.0..10.0);
                (radius * cosine, radius * sine)
            };
            let outline: LineString = (0..corners).map(corner).collect();
            let star = Geometry::from(Polygon::new(outline.clone(), Vec::new()));
            for (geometry, distance) in [(&star, 0.7), (&star, -0.2), (&outline.into(), 0.1)] {
                let stepped = buffer_in_steps(geometry, &crossings::paths(geometry), distance, step);
                let whole = geometry.buffer_with_style(round(distance, step));
                assert!(stepped.xor(&whole).unsigned_area() < 0.002 * whole.unsigned_area(), "{corners} {distance}");
            }
        }
    }
}
