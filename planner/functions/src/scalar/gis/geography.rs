//! The functions of geography that follow great circles or geodesics.

use std::cell::Cell;
use std::f64::consts::{PI, TAU};

use geo::{Coord, CoordsIter, GeodesicArea, Geometry, MapCoords, Point, Triangle};
use geographiclib_rs::{DirectGeodesic, Geodesic, InverseGeodesic};
use stardb_storage::space::{SPHERE_RADIUS, Vector, WGS84, sphere_metres, spheroid_metres};
use stardb_types::value::Value;
use stardb_types::{Error, Result, bail};

use super::editing::{positive_length, segmentize};
use super::figure::{Figure, Vertex};
use super::values::{point_of, read, read_planar};
use crate::function::{Args, FunctionRegistry};
use crate::scalar::postgis::value;

pub(super) fn register(functions: &mut FunctionRegistry) {
    let earth = Geodesic::wgs84();
    functions.add("st_azimuth", "geography, geography -> float8", move |args| {
        let points = point_of(&read(args, 0)?.0)?.zip(point_of(&read(args, 1)?.0)?);
        let azimuth = points.filter(|(from, to)| from.coord() != to.coord()).map(|(from, to)| {
            let (azimuth, ..): (f64, f64, f64) = earth.inverse(from.y, from.x, to.y, to.x);
            azimuth.to_radians().rem_euclid(TAU)
        });
        Ok(azimuth.into())
    });
    functions
        .add("st_project", "geography, float8, float8 -> geography", move |args| {
            let (point, frame) = read(args, 0)?;
            let Some(from) = point_of(&point)? else { return Ok(Value::Null) };
            let metres = args[1].float();
            if !(..=PI * SPHERE_RADIUS).contains(&metres.abs()) || !args[2].float().is_finite() {
                bail!(
                    InvalidParameterValue,
                    "ST_Project takes a finite azimuth and at most half the way round the earth"
                );
            }
            let (y, x) = if metres == 0.0 {
                (from.y, from.x)
            } else {
                earth.direct(from.y, from.x, args[2].float().to_degrees(), metres)
            };
            Ok(frame.value(&Vertex { x, y, ..from }.into()))
        })
        .named(&[("geog", ""), ("distance", ""), ("azimuth", "")]);
    functions.add("st_segmentize", "geography, float8 -> geography", |args| {
        let (mut figure, frame) = read(args, 0)?;
        let longest = positive_length(args)?;
        // As in PostGIS, an edge is halved until its pieces are short enough.
        let pieces = |from: &Vertex, to: &Vertex| {
            (sphere_metres(from.coord(), to.coord()) / longest).log2().ceil().max(0.0).exp2()
        };
        segmentize(&mut figure, pieces, along_great_circle)?;
        Ok(frame.value(&figure))
    });
    functions.add("st_centroid", "geography, bool? -> geography", centroid);
}

fn along_great_circle(from: &Vertex, to: &Vertex, fraction: f64) -> Vertex {
    let (start, end) = (Vector::of(from.coord()), Vector::of(to.coord()));
    let angle = start.angle(end);
    let Coord { x, y } =
        Vector([0.0; 3]).plus(start, ((1.0 - fraction) * angle).sin()).plus(end, (fraction * angle).sin()).coord();
    Vertex { x, y, ..from.towards(to, fraction) }
}

/// The mean of the points, of the edges by their lengths, or of a fan of triangles by their areas.
fn centroid(args: &Args) -> Result<Value<'static>> {
    let figure = Figure::of(&read_planar(args, 0)?.geometry);
    let Some(apex) = figure.vertices().next().map(Vertex::coord) else {
        return value(Geometry::GeometryCollection(Default::default()), WGS84);
    };
    let metres = if args.get(1).is_none_or(Value::bool) { spheroid_metres } else { sphere_metres };
    let total =
        |corners: &[Coord]| corners.iter().fold(Vector([0.0; 3]), |sum, corner| sum.plus(Vector::of(*corner), 1.0));
    let dimension = figure.dimension();
    let mut sum = Vector([0.0; 3]);
    for mut part in figure.into_simple().into_iter().filter(|part| part.dimension() == dimension) {
        part.orient(false);
        for path in part.paths() {
            for ends in path.windows(path.len().min(2)) {
                let (from, to) = (ends[0].coord(), ends[ends.len() - 1].coord());
                sum = match dimension {
                    0 => sum.plus(Vector::of(from), 1.0),
                    1 => sum.plus(total(&[from, to]), metres(from, to)),
                    _ => {
                        let area = Triangle::unchecked_winding(apex, from, to).to_polygon().geodesic_area_signed();
                        sum.plus(Vector::of(total(&[apex, from, to]).coord()), area)
                    }
                };
            }
        }
    }
    value(Point(if sum.dot(sum) > 0.0 { sum.coord() } else { apex }), WGS84)
}

/// Whether one geography has all of another. Seen from the earth's centre, great circles are straight lines.
pub fn covers(shape: &Geometry, other: &Geometry) -> Result<bool> {
    [shape, other].into_iter().try_for_each(super::values::check_finite)?;
    let places = Vec::from_iter(shape.coords_iter().chain(other.coords_iter()).map(Vector::of));
    let Some(first) = shape.coords_iter().next().filter(|_| other.coords_count() > 0) else { return Ok(false) };
    let middle = places.iter().fold(Vector([0.0; 3]), |sum, place| sum.plus(*place, 1.0));
    let faces_all = |(_, ahead): &(Coord, Vector)| places.iter().all(|place| place.dot(*ahead) > 1e-6);
    let Some((centre, ahead)) =
        [middle.coord(), first].into_iter().map(|centre| (centre, Vector::of(centre))).find(faces_all)
    else {
        return Err(Error::unsupported("covering a line or a polygon across more than a hemisphere"));
    };
    let east = Vector::of(Coord { x: centre.x + 90.0, y: 0.0 });
    let north = ahead.cross(east);
    // Both visit the vertices in the same order.
    let next = Cell::new(0);
    let seen = |_| {
        let place = places[next.replace(next.get() + 1)];
        Coord { x: place.dot(east), y: place.dot(north) } / place.dot(ahead)
    };
    let (shape, other) = (shape.map_coords(seen), other.map_coords(seen));
    Ok(super::set_operations::is_nearly_within(&other, &shape))
}
