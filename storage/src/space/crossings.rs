//! Bounds the memory of overlays and relations, which grows with the places where edges cross.
//!
//! A scribble of n edges has about n² of those. The geo crate cannot be stopped while it finds them, so they are
//! counted first.

use std::f64::consts::{PI, TAU};

use geo::{Geometry, Intersects, Line, LineString};
use rstar::{RTree, RTreeObject};

use crate::interrupt;

/// About what an overlay takes for one crossing.
const CROSSING_BYTES: usize = 400;
/// Lines that turn less than this in all cannot cross more than about 100,000 times.
const LITTLE_TURNING: f64 = 300.0 * PI;

/// The lines and the rings of a geometry. A point is a line that stays where it is.
pub fn paths(geometry: &Geometry) -> Vec<LineString> {
    let rings = |polygon: &geo::Polygon| {
        [polygon.exterior()].into_iter().chain(polygon.interiors()).cloned().collect::<Vec<_>>()
    };
    match geometry {
        Geometry::Point(point) => vec![vec![point.0].into()],
        Geometry::MultiPoint(points) => points.iter().map(|point| vec![point.0].into()).collect(),
        Geometry::Line(line) => vec![line.into()],
        Geometry::LineString(line) => vec![line.clone()],
        Geometry::MultiLineString(lines) => lines.0.clone(),
        Geometry::Polygon(polygon) => rings(polygon),
        Geometry::MultiPolygon(polygons) => polygons.iter().flat_map(rings).collect(),
        Geometry::GeometryCollection(parts) => parts.iter().flat_map(paths).collect(),
        Geometry::Rect(rect) => rings(&rect.to_polygon()),
        Geometry::Triangle(triangle) => rings(&triangle.to_polygon()),
    }
}

/// Whether some paths are so straight that they cannot cross often.
fn are_nearly_straight(paths: &[LineString]) -> bool {
    let turning = |path: &LineString| {
        let steps: Vec<_> =
            path.lines().map(|edge| edge.delta()).filter(|step| (step.x, step.y) != (0.0, 0.0)).collect();
        // An angle is at most its tangent.
        let angle = |[a, b]: &[geo::Coord; 2]| match a.x * b.x + a.y * b.y {
            ahead if ahead > 0.0 => ((a.x * b.y - a.y * b.x).abs() / ahead).min(PI / 2.0),
            _ => PI,
        };
        TAU + steps.array_windows().map(angle).sum::<f64>()
    };
    paths.iter().map(turning).sum::<f64>() < LITTLE_TURNING
}

/// Reserves the memory for an overlay of some geometries with the [watchers](interrupt).
pub fn reserve_for_overlay(geometries: &[&Geometry]) {
    let paths: Vec<_> = geometries.iter().flat_map(|geometry| paths(geometry)).collect();
    interrupt::reserve(paths.iter().map(|path| path.0.len()).sum::<usize>() * CROSSING_BYTES / 2);
    if are_nearly_straight(&paths) {
        return;
    }
    let edges: Vec<Line> = paths.iter().flat_map(LineString::lines).collect();
    let is_bounded = |edge: &&Line| [edge.start, edge.end].iter().all(|end| end.x.abs() < 1e150 && end.y.abs() < 1e150);
    let tree = RTree::bulk_load(edges.iter().filter(is_bounded).copied().collect());
    let mut meetings = 0;
    for edge in tree.iter() {
        meetings +=
            tree.locate_in_envelope_intersecting(edge.envelope()).filter(|other| edge.intersects(*other)).count();
        // An edge meets itself and its two neighbours, and each crossing is met from both sides.
        meetings = meetings.saturating_sub(3);
        interrupt::reserve((edges.len() + meetings) * CROSSING_BYTES / 2);
    }
}
