//! The overlay of two areas whose rings cross and nowhere just touch, by Weiler and Atherton's method.
//!
//! It follows the rings from crossing to crossing, so it looks closely only at the edges that meet.

use geo::coordinate_position::{CoordPos, coord_pos_relative_to_ring};
use geo::kernels::{Kernel, Orientation, RobustKernel};
use geo::line_intersection::LineIntersection;
use geo::{Coord, LineString, Polygon};
use i_overlay::core::overlay_rule::OverlayRule;

use super::noding::Cover;
use crate::scalar::overlay::twice_area;

/// With more holes, and several outlines, a sweep finds faster which hole is in which.
const MAX_HOLES: usize = 64;

struct Crossing {
    place: Coord,
    /// For each of the two areas, the ring and the edge.
    edges: [(usize, usize); 2],
    /// Whether the first area's ring goes into the second area here. If so, the second's leaves the first.
    enters: bool,
}

/// Gives `None` if the rings are not that plain.
pub(super) fn plain_overlay(areas: &[Cover; 2], rule: OverlayRule) -> Option<Vec<Polygon>> {
    let mut crossings = Vec::new();
    let only_cross = areas[0].rings().all_meetings(areas[1].rings(), |own, other, meeting| {
        let LineIntersection::SinglePoint { intersection: place, is_proper: true } = meeting else { return false };
        let enters = RobustKernel::orient2d(other.line.start, other.line.end, own.line.end) == Orientation::Clockwise;
        crossings.push(Crossing { place, edges: [own, other].map(|edge| (edge.path, edge.position)), enters });
        true
    });
    if !only_cross || !areas.iter().all(|area| area.rings().are_separate_rings()) {
        return None;
    }
    let traced = |insides: [bool; 2]| polygons_of(trace(areas, &crossings, insides)?);
    match rule {
        OverlayRule::Intersect => traced([true, true]),
        OverlayRule::Union => traced([false, false]),
        OverlayRule::Difference => traced([false, true]),
        OverlayRule::Xor => Some([traced([false, true])?, traced([true, false])?].concat()),
        _ => None,
    }
}

/// The rings that are made of the parts of each area's rings that are inside the other area, or else outside it.
fn trace(areas: &[Cover; 2], crossings: &[Crossing], insides: [bool; 2]) -> Option<Vec<Vec<Coord>>> {
    let mut rings = Vec::new();
    // For each crossing, the way on from it, and the crossing where that ends.
    let mut ways: Vec<Option<(Vec<Coord>, usize)>> = vec![None; crossings.len()];
    for side in 0..2 {
        let paths = &areas[side].rings().paths;
        // What is taken away is on the other hand of its rings.
        let is_turned = insides[side] && !insides[1 - side];
        let along = |number: &usize| {
            let Crossing { place, edges, .. } = crossings[*number];
            let offset = place - paths[edges[side].0][edges[side].1];
            (edges[side], (offset.x.abs() + offset.y.abs()).to_bits())
        };
        let mut order = Vec::from_iter(0..crossings.len());
        order.sort_unstable_by_key(along);
        if order.array_windows().any(|[own, next]| along(own) == along(next)) {
            return None;
        }
        let mut rest = &order[..];
        for (number, path) in paths.iter().enumerate() {
            let own =
                rest.split_off(..rest.partition_point(|crossing| crossings[*crossing].edges[side].0 == number))?;
            if own.is_empty() && areas[1 - side].area_has(path[0]) == insides[side] {
                rings.push(if is_turned { path.iter().rev().copied().collect() } else { path.to_vec() });
            }
            for (position, &start) in own.iter().enumerate() {
                let end = own[(position + 1) % own.len()];
                let (from, to) = (&crossings[start], &crossings[end]);
                if from.enters == to.enters {
                    return None;
                } else if (from.enters == (side == 0)) != insides[side] {
                    continue;
                }
                let (first, last) = (from.edges[side].1 + 1, to.edges[side].1);
                let mut way = match position + 1 < own.len() {
                    true => [&[from.place], &path[first..=last], &[to.place]].concat(),
                    false => [&[from.place], &path[first..], &path[1..=last], &[to.place]].concat(),
                };
                if is_turned {
                    way.reverse();
                    ways[end] = Some((way, start));
                } else {
                    ways[start] = Some((way, end));
                }
            }
        }
    }
    for start in 0..ways.len() {
        let (mut ring, mut next) = (Vec::new(), start);
        while let Some((way, end)) = ways[next].take() {
            ring.extend(way);
            next = end;
        }
        ring.dedup();
        rings.extend(Some(ring).filter(|ring| !ring.is_empty()));
    }
    Some(rings)
}

/// Puts each ring that runs counterclockwise into the smallest of the others that goes round it.
fn polygons_of(rings: Vec<Vec<Coord>>) -> Option<Vec<Polygon>> {
    let (mut outlines, mut holes) = (Vec::new(), Vec::new());
    for ring in rings {
        match twice_area(&ring) {
            area if area < 0.0 => outlines.push((-area, Polygon::new(LineString(ring), Vec::new()))),
            area if area > 0.0 => holes.push(ring),
            _ => return None,
        }
    }
    let is_alone = outlines.len() == 1;
    if !is_alone && holes.len() > MAX_HOLES {
        return None;
    }
    outlines.sort_by(|own, other| own.0.total_cmp(&other.0));
    let mut inside = vec![Vec::new(); outlines.len()];
    for hole in holes {
        let has = |outline: &Polygon| coord_pos_relative_to_ring(hole[0], outline.exterior()) == CoordPos::Inside;
        inside[outlines.iter().position(|(_, outline)| is_alone || has(outline))?].push(LineString(hole));
    }
    Some(
        outlines
            .into_iter()
            .zip(inside)
            .map(|((_, outline), holes)| Polygon::new(outline.into_inner().0, holes))
            .collect(),
    )
}
