//! The functions that thin out or smooth the vertices of a geometry.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use geo::{Coord, Intersects, Line, LineString, Polygon};
use stardb_storage::space::crossings;
use stardb_storage::{ShapeKind, interrupt};
use stardb_types::bail;
use stardb_types::value::Value;

use super::figure::{Figure, Path, Vertex};
use super::values::{add_edit, counts_of, read, read_planar};
use crate::function::FunctionRegistry;
use stardb_storage::space::edges::{Edges, key};

pub(super) fn register(functions: &mut FunctionRegistry) {
    functions.add("st_simplify", "geometry, float8, bool? -> geometry", |args| {
        let (mut figure, frame) = read(args, 0)?;
        if !figure.is_empty() {
            simplify(&mut figure, args[1].float(), args.get(2).is_some_and(Value::bool));
            if figure.is_empty() {
                return Ok(Value::Null);
            }
        }
        Ok(frame.value(&figure))
    });
    add_edit(functions, "st_simplifypreservetopology", ", float8", |figure, args| {
        read_planar(args, 0)?;
        simplify_keeping_topology(figure, args[1].float());
        Ok(())
    });
    add_edit(functions, "st_simplifyvw", ", float8", |figure, args| {
        figure.edit_paths(|path, place| by_area(path, args[1].float(), if place == Some(0) { 4 } else { 2 }));
        figure.drop_collapsed();
        Ok(())
    });
    functions.in_one_pass(vertex_by_vertex);
}

fn vertex_by_vertex(functions: &mut FunctionRegistry) {
    add_edit(functions, "st_removerepeatedpoints", ", float8?", |figure, args| {
        remove_repeated(figure, args.get(1).map_or(0.0, Value::float));
        Ok(())
    });
    add_edit(functions, "st_chaikinsmoothing", ", int4?, bool?", |figure, args| {
        let rounds = args.get(1).map_or(1, Value::int);
        if !(1..=5).contains(&rounds) {
            bail!(InvalidParameterValue, "ST_ChaikinSmoothing takes 1 to 5 iterations");
        }
        stardb_storage::space::Shape::check_vertices(counts_of(args)?.vertices << rounds)?;
        let keeps_start = args.get(2).is_some_and(Value::bool);
        figure.edit_paths(|path, place| (0..rounds).for_each(|_| cut_corners(path, place.is_none() || keeps_start)));
        Ok(())
    });
}

/// The vertex between two others that is farthest from the edge which joins them, and the square of how far.
fn farthest(path: &[Vertex], first: usize, last: usize) -> (usize, f64) {
    interrupt::tick();
    let (from, to) = (path[first].coord(), path[last].coord());
    let along = to - from;
    let length_squared = along.x * along.x + along.y * along.y;
    let scale = if length_squared > 0.0 { length_squared } else { 1.0 };
    let mut best = (first, -1.0);
    for (position, vertex) in path.iter().enumerate().take(last).skip(first + 1) {
        let offset = vertex.coord() - from;
        // Times the scale, which spares a division.
        let distance = match offset.x * along.x + offset.y * along.y {
            ..=0.0 => vertex.distance_squared(&path[first]) * scale,
            dot if dot >= length_squared => vertex.distance_squared(&path[last]) * scale,
            _ => (offset.x * along.y - offset.y * along.x).powi(2),
        };
        if distance > best.1 {
            best = (position, distance);
        }
    }
    (best.0, best.1 / scale)
}

/// Douglas and Peucker's method. `may_join` can forbid an edge that is within the tolerance.
fn by_distance(path: &mut Path, tolerance: f64, least: usize, mut may_join: impl FnMut(usize, usize) -> bool) {
    if path.len() <= least.max(2) {
        return;
    }
    // The vertices that stay are moved to the front, where no later step reads.
    let (mut kept, mut first) = (1, 0);
    let mut ends = Vec::with_capacity(16);
    ends.push(path.len() - 1);
    while let Some(&last) = ends.last() {
        let (middle, distance) = if last > first + 1 { farthest(path, first, last) } else { (first, 0.0) };
        let is_needed = distance > tolerance * tolerance || kept + ends.len() < least;
        if middle != first && (is_needed || !may_join(first, last)) {
            ends.push(middle);
        } else {
            path[kept] = path[last];
            (kept, first) = (kept + 1, last);
            ends.pop();
        }
    }
    path.truncate(kept);
}

pub(super) fn simplify(figure: &mut Figure, tolerance: f64, keeps_collapsed: bool) {
    figure.edit_paths(|path, place| {
        let may_collapse = !keeps_collapsed && path.len() > 2;
        by_distance(path, tolerance, if keeps_collapsed && place == Some(0) { 4 } else { 2 }, |_, _| true);
        if may_collapse && matches!(&path[..], [from, to] if from.coord() == to.coord()) {
            path.clear();
        }
    });
    figure.drop_collapsed();
}

/// Leaves out a stretch only if no other vertex is in the area that it sweeps on its way to the new edge. So no edge
/// comes to cross another, and no ring changes sides.
fn simplify_keeping_topology(figure: &mut Figure, tolerance: f64) {
    let geometry = figure.geometry();
    let edges = Edges::new(crossings::paths(&geometry).into_iter().filter(|path| path.len() > 1).collect());
    let mut number = 0;
    figure.edit_paths(|path, place| {
        let Some(given) = edges.paths.get(number).filter(|_| path.len() > 1) else { return };
        by_distance(path, tolerance, if place.is_some() { 5 } else { 2 }, |first, last| {
            let stretch = &given[first..=last];
            let shortcut = Line::new(given[first], given[last]);
            let mut swept = None;
            let is_in_the_way = |vertex: Coord| {
                let is_near = geo::Distance::distance(&geo::Euclidean, vertex, &shortcut) <= tolerance;
                is_near
                    && vertex != shortcut.start
                    && vertex != shortcut.end
                    && (shortcut.intersects(&vertex)
                        || swept
                            .get_or_insert_with(|| Polygon::new(LineString(stretch.to_vec()), Vec::new()))
                            .intersects(&vertex))
            };
            let others =
                edges.near(stretch).filter(|edge| edge.path != number || !(first..last).contains(&edge.position));
            !others.flat_map(|edge| [edge.line.start, edge.line.end]).any(is_in_the_way)
        });
        number += 1;
    });
}

/// Visvalingam and Whyatt's method.
fn by_area(path: &mut Path, threshold: f64, least: usize) {
    let count = path.len();
    let area = |before: usize, at: usize, after: usize| {
        let [a, b] = [before, after]
            .map(|other| [0, 1, 2].map(|axis| path[other].ordinates()[axis] - path[at].ordinates()[axis]));
        let cross = [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]];
        cross.iter().map(|part| part * part).sum::<f64>().sqrt() / 2.0
    };
    let mut links = Vec::from_iter((0..count).map(|at| Some((at.wrapping_sub(1), at + 1))));
    let entry = |at: usize, (before, after): (usize, usize)| {
        let area = (before < count && after < count).then(|| area(before, at, after));
        area.filter(|area| *area < threshold).map(|area| Reverse((area.to_bits(), at, before, after)))
    };
    let mut smallest = BinaryHeap::from_iter((1..count).filter_map(|at| entry(at, (at - 1, at + 1))));
    let mut left = count;
    while let Some(Reverse((_, at, before, after))) = smallest.pop().filter(|_| left > least) {
        if let (Some(own), Some((first, _)), Some((_, last))) = (links[at], links[before], links[after])
            && own == (before, after)
        {
            (links[before], links[at], links[after]) = (Some((first, after)), None, Some((before, last)));
            smallest.extend(entry(before, (first, after)).into_iter().chain(entry(after, (before, last))));
            left -= 1;
        }
    }
    let mut links = links.iter();
    path.retain(|_| links.next().is_some_and(Option::is_some));
}

fn remove_repeated(figure: &mut Figure, tolerance: f64) {
    let is_near = |own: &Vertex, other: &Vertex| match tolerance > 0.0 {
        true => own.distance_squared(other) <= tolerance * tolerance,
        false => own == other,
    };
    match figure {
        Figure::Many(ShapeKind::MultiPoint, points) => {
            let cell = |point: &Vertex, x: f64, y: f64| match tolerance > 0.0 {
                true => key(Coord { x: (point.x / tolerance).floor() + x, y: (point.y / tolerance).floor() + y }),
                false => key(point.coord()),
            };
            let steps: &[f64] = if tolerance > 0.0 { &[-1.0, 0.0, 1.0] } else { &[0.0] };
            let mut seen = foldhash::HashMap::<_, Path>::default();
            points.retain(|point| {
                let Figure::Point(Some(point)) = point else { return false };
                let cells = steps.iter().flat_map(|x| steps.iter().map(|y| cell(point, *x, *y)));
                let is_new =
                    !cells.filter_map(|cell| seen.get(&cell)).flatten().any(|other| point.distance(other) <= tolerance);
                seen.entry(cell(point, 0.0, 0.0)).or_default().extend(is_new.then_some(point));
                is_new
            });
        }
        Figure::Many(_, parts) => parts.iter_mut().for_each(|part| remove_repeated(part, tolerance)),
        _ => figure.edit_paths(|path, place| {
            let least = if place.is_some() { 4 } else { 2 };
            let mut kept = path.len().min(1);
            for position in 1..path.len() {
                let may_drop = kept + path.len() - position > least;
                if may_drop && is_near(&path[kept - 1], &path[position]) {
                    if position + 1 < path.len() {
                        continue;
                    }
                    // The end stays, in the place of the vertex before it.
                    kept -= 1;
                }
                path[kept] = path[position];
                kept += 1;
            }
            path.truncate(kept);
        }),
    }
}

/// One round of Chaikin's method.
fn cut_corners(path: &mut Path, keeps_ends: bool) {
    let [first, _, .., last] = path[..] else { return };
    let mut cut =
        Vec::from_iter(path.array_windows().map(|[from, to]| [from.towards(to, 0.25), from.towards(to, 0.75)]))
            .into_flattened();
    if keeps_ends {
        cut[0] = first;
        cut.pop();
        cut.push(last);
    } else {
        start_after_first(&mut cut);
    }
    *path = cut;
}

fn start_after_first(ring: &mut Path) {
    ring.rotate_left(1);
    ring.push(ring[0]);
}
