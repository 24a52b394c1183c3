//! Overlays and splits areas whose rings are only crossed and nowhere just touched, by Weiler and Atherton's method.
//!
//! It follows the rings from crossing to crossing, so it looks closely only at the edges that meet.

use geo::coordinate_position::{CoordPos, coord_pos_relative_to_ring};
use geo::kernels::{Kernel, Orientation, RobustKernel};
use geo::line_intersection::LineIntersection;
use geo::{Coord, LineString, Polygon};
use i_overlay::core::overlay_rule::OverlayRule;
use stardb_storage::space::edges::Edges;

use super::noding::Cover;
use crate::scalar::overlay::twice_area;

/// With more holes, and several outlines, a sweep finds faster which hole is in which.
const MAX_HOLES: usize = 64;

struct Crossing {
    place: Coord,
    /// For each of the two sides, the path and the edge.
    edges: [(usize, usize); 2],
    /// Whether the first path goes into the second's area here. If so, the second path leaves the first's.
    enters: bool,
}

fn crossings(first: &Edges, second: &Edges) -> Option<Vec<Crossing>> {
    let mut crossings = Vec::new();
    let only_cross = first.all_meetings(second, |own, other, meeting| {
        let LineIntersection::SinglePoint { intersection: place, is_proper: true } = meeting else { return false };
        let enters = RobustKernel::orient2d(other.line.start, other.line.end, own.line.end) == Orientation::Clockwise;
        crossings.push(Crossing { place, edges: [own, other].map(|edge| (edge.path, edge.position)), enters });
        true
    });
    only_cross.then_some(crossings)
}

/// For each of one side's paths, the numbers of its crossings in order, unless two are at one place.
fn along_paths(paths: &[&[Coord]], crossings: &[Crossing], side: usize) -> Option<Vec<Vec<usize>>> {
    let along = |number: &usize| {
        let Crossing { place, edges, .. } = crossings[*number];
        let offset = place - paths[edges[side].0][edges[side].1];
        (edges[side], (offset.x.abs() + offset.y.abs()).to_bits())
    };
    let mut order = Vec::from_iter(0..crossings.len());
    order.sort_unstable_by_key(along);
    let mut of_paths = vec![Vec::new(); paths.len()];
    order.iter().for_each(|number| of_paths[crossings[*number].edges[side].0].push(*number));
    order.array_windows().all(|[own, next]| along(own) != along(next)).then_some(of_paths)
}

/// The part of one side's path between two crossings, which may lead past the start of a ring.
fn way_between(path: &[Coord], side: usize, [from, to]: [&Crossing; 2], passes_start: bool) -> Vec<Coord> {
    let (first, last) = (from.edges[side].1 + 1, to.edges[side].1);
    match passes_start {
        false => [&[from.place], &path[first..=last], &[to.place]].concat(),
        true => [&[from.place], &path[first..], &path[1..=last], &[to.place]].concat(),
    }
}

/// Some vertices, and the number of the way that goes on from their end.
type Way = Option<(Vec<Coord>, usize)>;

/// Joins ways to rings. Gives the number of each way's ring.
fn join(mut ways: Vec<Way>, rings: &mut Vec<Vec<Coord>>) -> Vec<usize> {
    let mut numbers = vec![0; ways.len()];
    for start in 0..ways.len() {
        let (mut ring, mut next) = (Vec::new(), start);
        while let Some((way, end)) = ways[next].take() {
            ring.extend(way);
            numbers[next] = rings.len();
            next = end;
        }
        ring.dedup();
        rings.extend(Some(ring).filter(|ring| !ring.is_empty()));
    }
    numbers
}

/// The pieces that some lines cut an area into, or `None` if they are not that plain.
pub(super) fn plain_split(lines: &Edges, area: &Edges) -> Option<Vec<Polygon>> {
    let crossings = crossings(lines, area)?;
    let is_open = |line: &&[Coord]| line.first() != line.last();
    if !area.are_separate_rings() || !lines.paths.iter().all(is_open) || !lines.all_meetings(lines, |_, _, _| false) {
        return None;
    }
    // First the ways along the rings from each crossing, and then those across the area.
    let count = crossings.len();
    let (mut ways, mut rings) = (vec![None; 2 * count], Vec::new());
    for (line, own) in lines.paths.iter().zip(along_paths(&lines.paths, &crossings, 0)?) {
        for &[start, end] in own.array_windows() {
            if crossings[start].enters == crossings[end].enters {
                return None;
            } else if crossings[start].enters {
                let way = way_between(line, 0, [&crossings[start], &crossings[end]], false);
                ways[count + end] = Some((way.iter().rev().copied().collect(), start));
                ways[count + start] = Some((way, end));
            }
        }
    }
    let chords = Vec::from_iter((count..2 * count).filter_map(|way| Some([way, count + ways[way].as_ref()?.1])));
    for (ring, own) in area.paths.iter().zip(along_paths(&area.paths, &crossings, 1)?) {
        rings.extend(own.is_empty().then(|| ring.to_vec()));
        for (position, &start) in own.iter().enumerate() {
            let end = own[(position + 1) % own.len()];
            let way = way_between(ring, 1, [&crossings[start], &crossings[end]], position + 1 == own.len());
            ways[start] = Some((way, if ways[count + end].is_some() { count + end } else { end }));
        }
    }
    let numbers = join(ways, &mut rings);
    // A line that only joins a hole to its outline has the same piece on both hands.
    chords.iter().all(|[forth, back]| numbers[*forth] != numbers[*back]).then(|| polygons_of(rings))?
}

/// Gives `None` if the rings are not that plain.
pub(super) fn plain_overlay(areas: &[Cover; 2], rule: OverlayRule) -> Option<Vec<Polygon>> {
    let crossings = crossings(areas[0].rings(), areas[1].rings())?;
    if !areas.iter().all(|area| area.rings().are_separate_rings()) {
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
    let mut ways: Vec<Way> = vec![None; crossings.len()];
    for side in 0..2 {
        let paths = &areas[side].rings().paths;
        // What is taken away is on the other hand of its rings.
        let is_turned = insides[side] && !insides[1 - side];
        for (path, own) in paths.iter().zip(along_paths(paths, crossings, side)?) {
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
                let mut way = way_between(path, side, [from, to], position + 1 == own.len());
                if is_turned {
                    way.reverse();
                    ways[end] = Some((way, start));
                } else {
                    ways[start] = Some((way, end));
                }
            }
        }
    }
    join(ways, &mut rings);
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
