//! PostGIS's distances, areas, lengths and centroids: planar on geometry, and in metres on geography.

use geo::{Area, Centroid, Coord, CoordsIter, Distance, Euclidean, GeodesicArea, Geometry, LineString, Point, Polygon};
use stardb_storage::space::{
    Earth, Geography, Shape, WGS84, read_point, sphere_metres, sphere_metres_of_pairs, spheroid_metres,
};
use stardb_types::Result;
use stardb_types::value::Value;

use super::points;
use super::postgis::bounds;
use crate::function::{Args, FunctionRegistry};

pub(super) fn register(functions: &mut FunctionRegistry) {
    for name in ["st_distance", "<->"] {
        functions
            .add(name, "geometry, geometry -> float8", |args| {
                if let (Some(first), Some(second)) = (read_point(args[0].bytes()), read_point(args[1].bytes())) {
                    return Ok(Some(Euclidean.distance(Point::from(first), Point::from(second)))
                        .filter(|distance| !distance.is_nan())
                        .into());
                }
                Ok(both(args)?.map(|(first, second)| Euclidean.distance(&first, &second)).into())
            })
            .kernel(points::distance(|| |from, to| Euclidean.distance(from, to)));
    }
    // PostGIS rounds to 10 nm, so that equal distances compare equal.
    let rounded = |metres: f64| (metres * 1e8).round() / 1e8;
    functions
        .add("st_distance", "geography, geography, bool? -> float8", move |args| {
            let earth = if args.get(2).is_none_or(Value::bool) { Earth::Spheroid } else { Earth::Sphere };
            Ok(metres(args, earth)?.map(rounded).into())
        })
        .kernel(points::distance(move || move |from, to| rounded(spheroid_metres(from, to))));
    functions
        .add("st_distancesphere", "geometry, geometry -> float8", move |args| {
            Ok(metres(args, Earth::Sphere)?.map(rounded).into())
        })
        .kernel(points::distance(move || {
            let mut metres = sphere_metres_of_pairs();
            move |from, to| rounded(metres(from, to))
        }));
    functions
        .add("<->", "geography, geography -> float8", |args| Ok(metres(args, Earth::Sphere)?.into()))
        .kernel(points::distance(sphere_metres_of_pairs));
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
            Ok(length(&args.shape(0)?.geometry, of_polygons, planar, &mut std::iter::empty()).into())
        });
        functions.add(name, "geography -> float8", move |args| {
            let shape = args.shape(0)?;
            Ok(length(&shape.geometry, of_polygons, spheroid_metres, &mut shape.heights()).into())
        });
    }
    functions.add("st_centroid", "geometry -> geometry", |args| {
        let shape = args.planar(0)?;
        let centre = shape.geometry.centroid().unwrap_or(Point::new(f64::NAN, f64::NAN));
        let dimensions = if centre.x().is_nan() { args.shape(0)?.dimensions } else { shape.dimensions };
        Ok(super::dimensions::with_dimensions(Shape::new(centre, shape.srid), dimensions, f64::NAN).encode().into())
    });
}

/// The two arguments, unless one is empty.
fn both(args: &Args) -> Result<Option<(Geometry, Geometry)>> {
    let (first, second) = (args.planar(0)?, args.planar(1)?);
    Shape::check_srids(first.effective_srid(), second.effective_srid())?;
    Ok((bounds(&first.geometry).is_some() && bounds(&second.geometry).is_some())
        .then_some((first.geometry, second.geometry)))
}

fn metres(args: &Args, earth: Earth) -> Result<Option<f64>> {
    Shape::check_srids(args.shape(0)?.effective_srid(), WGS84)?;
    Ok(both(args)?.and_then(|pair| match (pair, earth) {
        ((Geometry::Point(from), Geometry::Point(to)), Earth::Spheroid) => Some(spheroid_metres(from.0, to.0)),
        ((Geometry::Point(from), Geometry::Point(to)), Earth::Sphere) => {
            Some(sphere_metres(from.0, to.0)).filter(|metres| !metres.is_nan())
        }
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

/// The length of a shape's lines, or of its polygons' rings. It counts the climb between any `heights` of the vertices.
fn length(
    geometry: &Geometry,
    of_polygons: bool,
    between: fn(Coord, Coord) -> f64,
    heights: &mut dyn Iterator<Item = f64>,
) -> f64 {
    let mut line = |line: &LineString| {
        let vertices: Vec<_> = line.coords().map(|point| (*point, heights.next().unwrap_or(0.0))).collect();
        total(vertices.windows(2).map(|ends| between(ends[0].0, ends[1].0).hypot(ends[1].1 - ends[0].1)))
    };
    match (geometry, of_polygons) {
        (Geometry::LineString(one), false) => line(one),
        (Geometry::MultiLineString(many), false) => total(many.iter().map(line)),
        (Geometry::Polygon(one), true) => total(rings(one).map(line)),
        (Geometry::MultiPolygon(many), true) => total(many.iter().flat_map(rings).map(line)),
        (Geometry::GeometryCollection(parts), _) => {
            total(parts.iter().map(|part| length(part, of_polygons, between, heights)))
        }
        (other, _) => {
            heights.take(other.coords_count()).for_each(drop);
            0.0
        }
    }
}

fn rings(polygon: &Polygon) -> impl Iterator<Item = &LineString> {
    std::iter::once(polygon.exterior()).chain(polygon.interiors())
}
