//! Shapes that go round a geometry, and points that stand for one.

use std::collections::BinaryHeap;
use std::f64::consts::TAU;

use delaunator::{EMPTY, next_halfedge, prev_halfedge};
use geo::{Coord, CoordsIter, Geometry, Line, Polygon, Vector2DOps};
use rand::prelude::*;
use stardb_storage::space::Shape;
use stardb_storage::{Type, interrupt};
use stardb_types::value::Value;
use stardb_types::{Error, Result, bail};

use super::editing::start_at;
use super::figure::{Figure, Path, Vertex};
use super::values::{frame_of, read, read_planar};
use crate::function::{Args, FunctionRegistry};
use crate::scalar::postgis::value;
use stardb_storage::space::edges::key;

pub(super) fn register(functions: &mut FunctionRegistry) {
    functions.add("st_convexhull", "geometry -> geometry", |args| {
        read_planar(args, 0)?;
        let (figure, frame) = read(args, 0)?;
        Ok(convex_hull(&figure).map_or_else(|| frame.value(&figure), |hull| frame.without_measures().value(&hull)))
    });
    functions.add("st_orientedenvelope", "geometry -> geometry", |args| {
        let figure = Figure::of(&read_planar(args, 0)?.geometry);
        Ok(frame_of(args, 0)?.flat().value(&match convex_hull(&figure) {
            Some(Figure::Polygon(rings)) => Figure::Polygon(vec![narrowest_rectangle(&rings[0])]),
            thin => thin.unwrap_or(Figure::empty(2)),
        }))
    });
    functions.add("st_concavehull", "geometry, float8, bool? -> geometry", concave_hull);
    functions.add("st_minimumboundingcircle", "geometry, int4? -> geometry", |args| {
        let shape = read_planar(args, 0)?;
        let Some((centre, radius)) = bounding_circle(&shape.geometry) else {
            return value(geo::Point::new(f64::NAN, f64::NAN), shape.srid);
        };
        let edges = match args.get(1).map_or(48, Value::int) {
            quarter @ 1..=1024 => 4 * quarter as u32,
            _ => bail!(InvalidParameterValue, "a quarter circle has 1 to 1024 segments"),
        };
        // The edges touch the circle, so that the polygon has all of it.
        let step = TAU / f64::from(edges);
        let reach = radius * (step / 2.0).tan().hypot(1.0);
        let corner = |edge: u32| centre + Coord::from((step * f64::from(edge)).sin_cos()) * reach;
        match radius > 0.0 {
            true => value(Polygon::new((0..edges).map(corner).collect(), Vec::new()), shape.srid),
            false => value(geo::Point(centre), shape.srid),
        }
    });
    let radius = |args: &Args| {
        let shape = read_planar(args, 0)?;
        let (centre, radius) = bounding_circle(&shape.geometry).unwrap_or((Coord { x: f64::NAN, y: f64::NAN }, 0.0));
        Ok(Value::Array(vec![value(geo::Point(centre), shape.srid)?, radius.into()]))
    };
    functions.add("st_minimumboundingradius", "geometry -> text[]", radius).returning(|_, _| {
        Type::Record([("center".to_owned(), Type::GEOMETRY), ("radius".to_owned(), Type::Float8)].into())
    });
    functions.add("st_pointonsurface", "geometry -> geometry", |args| {
        let (figure, frame) = read(args, 0)?;
        let frame = match figure.dimension() {
            _ if figure.is_empty() => frame,
            2 => frame.flat(),
            _ => frame.without_measures(),
        };
        Ok(frame.value(&Figure::Point(point_on_surface(figure))))
    });
}

/// A polygon that runs clockwise from its lowest vertex, or else a line or a point.
fn convex_hull(figure: &Figure) -> Option<Figure> {
    let mut places = Vec::from_iter(figure.vertices().map(Vertex::coord));
    let mut hull = geo::convex_hull::quick_hull(&mut places).0;
    hull.dedup();
    let mut ring = Path::from_iter(hull.iter().rev().map(|place| Vertex::from(*place)));
    if figure.vertices().any(|vertex| vertex.z != 0.0) {
        let heights = foldhash::HashMap::from_iter(figure.vertices().map(|vertex| (key(vertex.coord()), vertex.z)));
        ring.iter_mut().for_each(|vertex| vertex.z = heights[&key(vertex.coord())]);
    }
    let by_height = |own: &Vertex, other: &Vertex| own.y.total_cmp(&other.y).then(own.x.total_cmp(&other.x));
    let lowest = (0..ring.len().max(2) - 1)
        .filter(|_| !ring.is_empty())
        .min_by(|own, other| by_height(&ring[*own], &ring[*other]))?;
    Some(if ring.len() == 1 {
        ring[0].into()
    } else if super::figure::signed_area(&ring) == 0.0 {
        let highest = ring.iter().copied().max_by(by_height)?;
        let is_pair = figure.vertices().all(|vertex| [ring[lowest].coord(), highest.coord()].contains(&vertex.coord()));
        let starts_high = is_pair && figure.vertices().next()?.coord() == highest.coord();
        Figure::Line(if starts_high { vec![highest, ring[lowest]] } else { vec![ring[lowest], highest] })
    } else {
        start_at(&mut ring, lowest);
        Figure::Polygon(vec![ring])
    })
}

/// The rectangle round a convex, clockwise ring that has the least width, by rotating calipers.
fn narrowest_rectangle(ring: &[Vertex]) -> Path {
    let corners = Vec::from_iter(ring[1..].iter().map(Vertex::coord));
    let corner = |position: usize| corners[position % corners.len()];
    let (mut best, mut opposite) = ((f64::INFINITY, Line::new(corner(0), corner(1))), 0);
    for (position, [from, to]) in ring.array_windows().enumerate() {
        let edge = Line::new(from.coord(), to.coord());
        let depth = |position: usize| (corner(position) - edge.start).wedge_product(edge.delta());
        opposite = opposite.max(position);
        while opposite < position + corners.len() && depth(opposite + 1) >= depth(opposite) {
            opposite += 1;
        }
        let width = depth(opposite) / edge.delta().magnitude();
        best = if width < best.0 { (width, edge) } else { best };
    }
    // Each side is the places whose product with its normal is a certain number.
    let along = best.1.delta();
    let normals = [along.left(), along];
    let [across, lengthways] = normals.map(|normal| {
        let products = corners.iter().map(|corner| corner.dot_product(normal));
        [products.clone().fold(f64::MAX, f64::min), products.fold(f64::MIN, f64::max)]
    });
    let meeting = |(side, end): (usize, usize)| {
        Vertex::from((normals[0] * across[side] + normals[1] * lengthways[end]) / along.magnitude_squared())
    };
    [(1, 0), (0, 0), (0, 1), (1, 1), (1, 0)].map(meeting).into()
}

fn concave_hull(args: &Args) -> Result<Value<'static>> {
    let Shape { geometry, srid, .. } = read_planar(args, 0)?;
    let ratio = args[1].float();
    if !(0.0..=1.0).contains(&ratio) {
        bail!(InvalidParameterValue, "the ratio of ST_ConcaveHull must be from 0 to 1");
    } else if args.get(2).is_some_and(Value::bool) {
        return Err(Error::unsupported("ST_ConcaveHull with holes"));
    }
    let figure = Figure::of(&geometry);
    match convex_hull(&figure) {
        Some(Figure::Polygon(_)) if ratio < 1.0 && figure.dimension() == 2 => {
            Err(Error::unsupported("ST_ConcaveHull of polygons").hint("Use ST_Points for their vertices."))
        }
        Some(Figure::Polygon(_)) if ratio < 1.0 => {
            let mut hull = Figure::Polygon(vec![eroded(&Path::from_iter(figure.vertices().copied()), ratio)]);
            hull.orient(true);
            value(hull.geometry(), srid)
        }
        hull => value(hull.map_or(Polygon::empty().into(), |hull| hull.geometry()), srid),
    }
}

/// The outline of a Delaunay triangulation without the outer triangles that have a long edge, the longest first, as
/// long as it stays one ring. The ratio places the longest edge that stays between the shortest and the longest of all.
fn eroded(places: &[Vertex], ratio: f64) -> Path {
    let mesh = delaunator::triangulate(&Vec::from_iter(
        places.iter().map(|place| delaunator::Point { x: place.x, y: place.y }),
    ));
    let ends = |edge: usize| (mesh.triangles[edge], mesh.triangles[next_halfedge(edge)]);
    let length = |edge: usize| places[ends(edge).0].distance(&places[ends(edge).1]);
    let lengths = || (0..mesh.triangles.len()).map(length);
    let shortest = lengths().fold(f64::MAX, f64::min);
    let limit = if ratio > 0.0 { shortest + ratio * (lengths().fold(0.0, f64::max) - shortest) } else { 0.0 };
    let size = |edge: usize| length(edge).max(length(next_halfedge(edge))).max(length(prev_halfedge(edge)));
    let entry = |edge: usize| (size(edge).to_bits(), edge);
    let mut outer =
        BinaryHeap::from_iter((0..mesh.triangles.len()).filter(|edge| mesh.halfedges[*edge] == EMPTY).map(entry));
    let mut next = vec![None; places.len()];
    outer.iter().for_each(|(_, edge)| next[ends(*edge).0] = Some(ends(*edge).1));
    while let Some((_, edge)) = outer.pop().filter(|(_, edge)| size(*edge) >= limit) {
        let ((from, to), apex) = (ends(edge), mesh.triangles[prev_halfedge(edge)]);
        if next[apex].is_none() {
            (next[from], next[apex]) = (Some(apex), Some(to));
            outer.extend([next_halfedge(edge), prev_halfedge(edge)].map(|inner| entry(mesh.halfedges[inner])));
        }
    }
    let count = next.iter().flatten().count();
    let outline = std::iter::successors(next.iter().position(Option::is_some), |place| next[*place]);
    outline.take(count + 1).map(|place| places[place]).collect()
}

/// The centre and the radius of the smallest circle round a geometry, by Welzl's method.
fn bounding_circle(geometry: &Geometry) -> Option<(Coord, f64)> {
    let mut places = Vec::from_iter(geometry.coords_iter().filter(|place| !place.x.is_nan()));
    places.shuffle(&mut SmallRng::seed_from_u64(0));
    let squared = |offset: Coord| offset.x * offset.x + offset.y * offset.y;
    let is_outside = |place: Coord, (centre, reach): (Coord, f64)| squared(place - centre) > reach * (1.0 + 1e-14);
    let mut circle = (*places.first()?, 0.0);
    for (count, a) in places.iter().copied().enumerate() {
        if !is_outside(a, circle) {
            continue;
        }
        interrupt::check();
        circle = (a, 0.0);
        for (count, b) in places[..count].iter().copied().enumerate() {
            if !is_outside(b, circle) {
                continue;
            }
            circle = ((a + b) / 2.0, squared(a - b) / 4.0);
            for c in places[..count].iter().copied() {
                let (u, v) = (b - a, c - a);
                let turn = 2.0 * (u.x * v.y - u.y * v.x);
                if is_outside(c, circle) && turn != 0.0 {
                    let offset =
                        Coord { x: v.y * squared(u) - u.y * squared(v), y: u.x * squared(v) - v.x * squared(u) } / turn;
                    circle = (a + offset, squared(offset));
                }
            }
        }
    }
    Some((circle.0, places.iter().map(|place| squared(*place - circle.0)).fold(0.0, f64::max).sqrt()))
}

/// The middle of the widest stretch of a polygon along a line that halves it and passes no vertex, with its width.
fn middle_of(rings: &[Path]) -> (f64, Vertex) {
    let heights = || rings.iter().flatten().map(|vertex| vertex.y);
    let (low, high) = (heights().fold(f64::MAX, f64::min), heights().fold(f64::MIN, f64::max));
    let centre = low.midpoint(high);
    let below = heights().filter(|y| *y <= centre).fold(low, f64::max);
    let y = below.midpoint(heights().filter(|y| *y > centre).fold(high, f64::min));
    let edges = rings.iter().flat_map(|ring| ring.array_windows()).filter(|[from, to]| (from.y > y) != (to.y > y));
    let mut crossings =
        Vec::from_iter(edges.map(|[from, to]| from.x + (y - from.y) / ((to.y - from.y) / (to.x - from.x))));
    crossings.sort_by(f64::total_cmp);
    let stretches =
        crossings.as_chunks().0.iter().map(|[from, to]| (to - from, Coord { x: from.midpoint(*to), y }.into()));
    stretches.fold((0.0, rings[0][0]), |best, stretch| if stretch.0 > best.0 { stretch } else { best })
}

/// Inside the widest polygon, or else the vertex that is nearest to the centroid and, if there is one, ends no line.
fn point_on_surface(figure: Figure) -> Option<Vertex> {
    let mut parts = figure.into_simple();
    parts.retain(|part| !part.is_empty());
    let dimension = parts.iter().map(Figure::dimension).max()?;
    parts.retain(|part| part.dimension() == dimension);
    if dimension == 2 {
        let middles = parts
            .iter()
            .filter_map(|part| if let Figure::Polygon(rings) = part { Some(middle_of(rings)) } else { None });
        return middles.min_by(|own, other| other.0.total_cmp(&own.0)).map(|(_, middle)| middle);
    }
    let centre = Vertex::from(
        geo::Centroid::centroid(&geo::GeometryCollection::from_iter(parts.iter().map(Figure::geometry)))?.0,
    );
    let paths = Vec::from_iter(parts.iter().flat_map(Figure::paths));
    let by_distance = |own: &&Vertex, other: &&Vertex| own.distance(&centre).total_cmp(&other.distance(&centre));
    let inner = paths.iter().flat_map(|path| path.get(1..path.len() - 1).unwrap_or_default()).min_by(by_distance);
    inner.or_else(|| paths.iter().flat_map(|path| *path).min_by(by_distance)).copied()
}
