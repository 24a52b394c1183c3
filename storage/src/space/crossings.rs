//! Bounds the memory of overlays and relations, which grows with the places where edges cross.
//!
//! A scribble of n edges has about n² of those. The geo crate cannot be stopped while it finds them, so they are
//! counted first.

use std::f64::consts::{PI, TAU};

use geo::{Coord, Geometry, Polygon};

use super::edges::{Edges, MEETING_BYTES};
use crate::interrupt;

/// Lines that turn less than this in all cannot cross more than about 100,000 times.
const LITTLE_TURNING: f64 = 300.0 * PI;

/// Gives the vertices of each line and each ring, and of each point that is not empty.
pub fn each_path<'a>(geometry: &'a Geometry, take: &mut impl FnMut(&'a [Coord])) {
    let rings = |polygon: &'a Polygon| [polygon.exterior()].into_iter().chain(polygon.interiors());
    let points = |points: &'a [geo::Point]| {
        let points = points.iter().filter(|point| !(point.x().is_nan() && point.y().is_nan()));
        points.map(|point| std::slice::from_ref(&point.0))
    };
    match geometry {
        Geometry::Point(one) => points(std::slice::from_ref(one)).for_each(take),
        Geometry::MultiPoint(many) => points(&many.0).for_each(take),
        Geometry::LineString(line) => take(&line.0),
        Geometry::MultiLineString(lines) => lines.iter().for_each(|line| take(&line.0)),
        Geometry::Polygon(one) => rings(one).for_each(|ring| take(&ring.0)),
        Geometry::MultiPolygon(many) => many.iter().flat_map(rings).for_each(|ring| take(&ring.0)),
        Geometry::GeometryCollection(parts) => parts.iter().for_each(|part| each_path(part, take)),
        Geometry::Line(_) | Geometry::Rect(_) | Geometry::Triangle(_) => {
            unreachable!("`Shape::new` has made it a line or a polygon")
        }
    }
}

/// The same in a list.
pub fn paths(geometry: &Geometry) -> Vec<&[Coord]> {
    let mut paths = Vec::new();
    each_path(geometry, &mut |path| paths.push(path));
    paths
}

/// Whether some paths are so straight that they cannot cross often.
fn are_nearly_straight(paths: &[&[Coord]]) -> bool {
    let turning = |path: &&[Coord]| {
        let steps = path.array_windows().map(|[from, to]| *to - *from).filter(|step| *step != Coord::zero());
        // An angle is at most its tangent.
        let angle = |(a, b): (Coord, Coord)| match a.x * b.x + a.y * b.y {
            ahead if ahead > 0.0 => ((a.x * b.y - a.y * b.x).abs() / ahead).min(PI / 2.0),
            _ => PI,
        };
        TAU + steps.clone().zip(steps.skip(1)).map(angle).sum::<f64>()
    };
    paths.iter().map(turning).sum::<f64>() < LITTLE_TURNING
}

/// Reserves the memory for an overlay of some paths with the [watchers](interrupt).
pub fn reserve_for_overlay(paths: &[&[Coord]]) {
    interrupt::reserve(paths.iter().map(|path| path.len()).sum::<usize>() * MEETING_BYTES / 2);
    if !are_nearly_straight(paths) {
        let is_bounded = |place: &Coord| place.x.abs() < 1e150 && place.y.abs() < 1e150;
        let edges = Edges::new(paths.iter().flat_map(|path| path.split(|place| !is_bounded(place))).collect());
        // The index reserves as it counts.
        edges.meetings(&edges, |_, _, _| {});
    }
}
