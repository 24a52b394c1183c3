//! ST_Buffer.

use std::f64::consts::TAU;

use geo::algorithm::buffer::{BufferStyle, LineCap, LineJoin};
use geo::orient::Direction;
use geo::{
    Bearing, BooleanOps, Buffer, Coord, CoordsIter, Destination, Geodesic, Geometry, LineString, MapCoords,
    MultiPolygon, Orient, Point, Polygon,
};
use i_overlay::core::fill_rule::FillRule;
use i_overlay::float::simplify::SimplifyShape;
use i_overlay::mesh::float::stroke::offset::StrokeOffset;
use i_overlay::mesh::float::style::StrokeStyle;
use stardb_storage::interrupt;
use stardb_storage::space::{WGS84, crossings, spheroid_metres};
use stardb_types::value::Value;
use stardb_types::{Error, Result, bail};

use super::postgis::{bounds, value};
use super::shape_building::simplest;
use crate::function::{Args, FunctionRegistry};

const QUARTER_SEGMENTS: i64 = 8;
const STRETCH_EDGES: usize = 64;
/// geo's buffer is on a grid of about a billion steps across the shape, which is too coarse below this share of it.
const THIN: f64 = 1e-4;

pub(super) fn register(functions: &mut FunctionRegistry) {
    functions.add("st_buffer", "geometry, float8, int4? -> geometry", |args| {
        let shape = args.planar(0)?;
        value(buffer(&shape.geometry, args)?, shape.srid)
    });
    for signature in ["geometry, float8, text -> geometry", "geography, float8, text -> geography"] {
        functions.add("st_buffer", signature, |_| Err(Error::unsupported("ST_Buffer with a style")));
    }
    functions.add("st_buffer", "geography, float8, int4? -> geography", geography_buffer);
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
        Geometry::Point(centre) if distance > 0.0 => circle(centre.0, distance, segments).into(),
        _ if let Some(rect) = bounds(geometry)
            && distance > 0.0
            && distance < THIN * (rect.east - rect.west).max(rect.north - rect.south)
            && polygons_in(geometry).0.is_empty() =>
        {
            simplest(thin_buffer(geometry, distance, segments))
        }
        _ if let paths = crossings::paths(geometry)
            && !crossings::are_nearly_straight(&paths) =>
        {
            simplest(buffer_in_steps(geometry, &paths, distance, step))
        }
        _ => simplest(geometry.buffer_with_style(round(distance, step))),
    })
}

fn circle(centre: Coord, radius: f64, segments: i64) -> Polygon {
    let angle = |index: i64| TAU / segments as f64 * index as f64;
    let vertex = |index: i64| centre + Coord { x: angle(index).cos(), y: -angle(index).sin() } * radius;
    Polygon::new((0..segments).map(vertex).collect(), Vec::new())
}

/// The buffer of lines and points, on a grid of 64 bits.
fn thin_buffer(geometry: &Geometry, distance: f64, segments: i64) -> MultiPolygon {
    crossings::reserve_for_overlay(&[geometry]);
    let step = TAU / segments as f64;
    let path = |line: &LineString| line.coords().map(|point| [point.x, point.y]).collect::<Vec<_>>();
    let (lines, points): (Vec<_>, Vec<_>) =
        crossings::paths(geometry).into_iter().partition(|line| line.lines().any(|edge| edge.start != edge.end));
    let style = StrokeStyle::new(2.0 * distance)
        .line_join(LineJoin::Round(step))
        .start_cap(LineCap::Round(step))
        .end_cap(LineCap::Round(step));
    let mut shapes = lines.iter().map(path).collect::<Vec<_>>().stroke_as::<i64>(style, false);
    let circles = points
        .iter()
        .filter_map(|point| point.0.first())
        .map(|centre| circle(*centre, distance, segments).orient(Direction::Default));
    shapes.extend(circles.map(|circle| vec![path(circle.exterior())]));
    let polygon = |rings: Vec<Vec<[f64; 2]>>| {
        let mut rings = rings.into_iter().map(LineString::from);
        Polygon::new(rings.next().unwrap_or_else(LineString::empty), rings.collect())
    };
    shapes.simplify_shape_as::<i64>(FillRule::NonZero).into_iter().map(polygon).collect()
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
    let geometry = args.planar(0)?.geometry;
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
    use geo::Area;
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
