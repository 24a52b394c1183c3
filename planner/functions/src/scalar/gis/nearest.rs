//! The nearest and the farthest places of two geometries, and the distances that follow from them.

use geo::line_intersection::line_intersection;
use geo::{Intersects, Line};
use stardb_storage::interrupt;
use stardb_storage::space::edges::places;
use stardb_types::value::Value;
use stardb_types::{Error, Result, bail};

use super::editing::segmentize;
use super::figure::{Figure, Path, Vertex};
use super::values::{Frame, frame_of, read, read_pair};
use crate::function::{Args, FunctionRegistry};

/// A place on each of two geometries.
type Pair = [Vertex; 2];

pub(super) fn register(functions: &mut FunctionRegistry) {
    type Find = fn(&Figure, &Figure) -> Option<Pair>;
    let line: fn(Pair) -> Figure = |pair| Figure::Line(pair.to_vec());
    for (name, find, result) in [
        ("st_closestpoint", nearest::<false> as Find, (|[own, _]| own.into()) as fn(Pair) -> Figure),
        ("st_shortestline", nearest::<false>, line),
        ("st_longestline", farthest::<false>, line),
    ] {
        functions.add(name, "geometry, geometry -> geometry", move |args| {
            let (first, second, frame) = read_pair(args)?;
            Ok(frame.flat().optional(find(&first, &second).map(result)))
        });
    }
    let greatest = |args: &Args| -> Result<Option<f64>> {
        let (first, second, _) = read_pair(args)?;
        Ok(farthest::<false>(&first, &second).map(|[from, to]| from.distance(&to)))
    };
    functions.add("st_maxdistance", "geometry, geometry -> float8", move |args| Ok(greatest(args)?.into()));
    functions.add("st_dfullywithin", "geometry, geometry, float8 -> bool", move |args| {
        Ok(greatest(args)?.is_some_and(|distance| distance <= args[2].float()).into())
    });
    functions.add("st_hausdorffdistance", "geometry, geometry, float8? -> float8", |args| {
        let [first, second] = densified(args)?;
        Ok((!first.is_empty() && !second.is_empty()).then(|| reach(&first, &second).max(reach(&second, &first))).into())
    });
    functions.add("st_frechetdistance", "geometry, geometry, float8? -> float8", |args| {
        let [first, second] = densified(args)?.map(|figure| Path::from_iter(figure.vertices().copied()));
        Ok(frechet(&first, &second).into())
    });
    in_space(functions);
}

fn in_space(functions: &mut FunctionRegistry) {
    for (name, is_nearest, is_line) in
        [("st_3dclosestpoint", true, false), ("st_3dshortestline", true, true), ("st_3dlongestline", false, true)]
    {
        functions.add(name, "geometry, geometry -> geometry", move |args| {
            let (pair, frame) = pair_in_space(args, is_nearest)?;
            Ok(frame.optional(pair.map(|pair| if is_line { Figure::Line(pair.to_vec()) } else { pair[0].into() })))
        });
    }
    for (name, within, is_nearest) in
        [("st_3ddistance", "st_3ddwithin", true), ("st_3dmaxdistance", "st_3ddfullywithin", false)]
    {
        let distance = move |args: &Args| -> Result<Option<f64>> {
            Ok(pair_in_space(args, is_nearest)?.0.map(|[from, to]| from.distance_in_space(&to)))
        };
        functions.add(name, "geometry, geometry -> float8", move |args| Ok(distance(args)?.into()));
        functions.add(within, "geometry, geometry, float8 -> bool", move |args| {
            Ok(distance(args)?.is_some_and(|distance| distance <= args[2].float()).into())
        });
    }
    functions.in_one_pass(lengths);
}

fn lengths(functions: &mut FunctionRegistry) {
    for (name, dimension) in [("st_3dlength", 1), ("st_3dperimeter", 2)] {
        functions.add(name, "geometry -> float8", move |args| {
            let parts = read(args, 0)?.0.into_simple();
            let paths = parts.iter().filter(|part| part.dimension() == dimension).flat_map(Figure::paths);
            Ok(paths
                .flat_map(<[Vertex]>::array_windows)
                .fold(0.0, |sum, [from, to]| sum + from.distance_in_space(to))
                .into())
        });
    }
}

/// The nearest or the farthest places of the two arguments. One that has no Z is at any height.
fn pair_in_space(args: &Args, is_nearest: bool) -> Result<(Option<Pair>, Frame)> {
    let (first, second, mut frame) = read_pair(args)?;
    let have_heights = [frame.dimensions.has_z, frame_of(args, 1)?.dimensions.has_z];
    frame.dimensions.has_z |= have_heights[1];
    let pair = match (have_heights, is_nearest) {
        ([true, true], false) => farthest::<true>(&first, &second),
        ([false, false], false) => farthest::<false>(&first, &second),
        ([false, false], true) => nearest::<false>(&first, &second),
        (_, false) => return Err(Error::unsupported("the greatest distance of a geometry with Z from one without")),
        _ if first.dimension().max(second.dimension()) == 2 => {
            return Err(
                Error::unsupported("the distance in space from a polygon").hint("Use ST_Boundary for its rings.")
            );
        }
        ([true, true], true) => nearest::<true>(&first, &second),
        ([is_first, _], true) => nearest::<false>(&first, &second).map(|pair| {
            let (figure, place) = if is_first { (&first, pair[0]) } else { (&second, pair[1]) };
            let z = nearest::<false>(figure, &place.into()).map_or(0.0, |[own, _]| own.z);
            pair.map(|place| Vertex { z, ..place })
        }),
    };
    Ok((pair, frame.without_measures()))
}

/// The two arguments, with each edge cut into pieces of the fraction that is the third.
fn densified(args: &Args) -> Result<[Figure; 2]> {
    let (first, second, _) = read_pair(args)?;
    let mut figures = [first, second];
    match args.get(2).map(Value::float) {
        None | Some(..=0.0) => {}
        Some(fraction @ ..=1.0) => {
            for figure in &mut figures {
                segmentize(figure, |_, _| (1.0 / fraction).round(), Vertex::towards)?;
            }
        }
        _ => bail!(InvalidParameterValue, "the fraction must be from 0 to 1"),
    }
    Ok(figures)
}

/// The square of the length of a step, of which Z counts only in space.
fn squared<const IN_SPACE: bool>([x, y, z]: [f64; 3]) -> f64 {
    if IN_SPACE { x * x + y * y + z * z } else { x * x + y * y }
}

fn place_of(vertex: &Vertex) -> [f64; 3] {
    [vertex.x, vertex.y, vertex.z]
}

/// Unlike `f64::max`, it is one instruction.
fn greater(own: f64, other: f64) -> f64 {
    if own > other { own } else { other }
}

/// Some vertices in a row, and the box round them.
struct Stretch<'a> {
    vertices: &'a [Vertex],
    low: [f64; 3],
    high: [f64; 3],
}

impl Stretch<'_> {
    fn around(vertices: &[Vertex]) -> Stretch<'_> {
        let [mut low, mut high] = [place_of(&vertices[0]); 2];
        for place in vertices[1..].iter().map(place_of) {
            low = std::array::from_fn(|axis| if place[axis] < low[axis] { place[axis] } else { low[axis] });
            high = std::array::from_fn(|axis| greater(place[axis], high[axis]));
        }
        Stretch { vertices, low, high }
    }

    /// The square of a distance that no two of their places are below.
    fn gap<const IN_SPACE: bool>(&self, other: &Self) -> f64 {
        let gap = |axis: usize| greater(self.low[axis] - other.high[axis], other.low[axis] - self.high[axis]);
        squared::<IN_SPACE>(std::array::from_fn(|axis| greater(gap(axis), 0.0)))
    }

    /// The square of a distance that no two of their places are above.
    fn span<const IN_SPACE: bool>(&self, other: &Self) -> f64 {
        let span = |axis: usize| greater(self.high[axis] - other.low[axis], other.high[axis] - self.low[axis]);
        squared::<IN_SPACE>(std::array::from_fn(span))
    }

    /// A lone vertex is an edge that stays where it is.
    fn edges(&self) -> impl Iterator<Item = Pair> {
        self.vertices.windows(self.vertices.len().min(2)).map(|ends| [ends[0], ends[ends.len() - 1]])
    }
}

/// A figure as stretches, about as many as each has vertices.
fn stretches(figure: &Figure) -> Vec<Stretch<'_>> {
    let paths = figure.paths();
    let edges = paths.iter().map(|path| path.len()).sum::<usize>().isqrt().clamp(8, 256);
    let of_path = |path: &'_ [Vertex]| (0..path.len().max(2) - 1).step_by(edges);
    paths
        .into_iter()
        .flat_map(|path| {
            of_path(path).map(move |first| Stretch::around(&path[first..path.len().min(first + edges + 1)]))
        })
        .collect()
}

fn nearest_of_edges([a, b]: Pair, [c, d]: Pair) -> Pair {
    if a != b
        && c != d
        && let Some(meeting) = line_intersection(Line::new(a.coord(), b.coord()), Line::new(c.coord(), d.coord()))
        && let Some(place) = places(meeting).next()
    {
        return [place.into(); 2];
    }
    shortest::<false>([
        [a, a.nearest_on(&c, &d)],
        [b, b.nearest_on(&c, &d)],
        [c.nearest_on(&a, &b), c],
        [d.nearest_on(&a, &b), d],
    ])
}

fn nearest_of_edges_in_space([a, b]: Pair, [c, d]: Pair) -> Pair {
    let dot = |[from, to]: [&Vertex; 2], [start, end]: [&Vertex; 2]| {
        (to.x - from.x) * (end.x - start.x) + (to.y - from.y) * (end.y - start.y) + (to.z - from.z) * (end.z - start.z)
    };
    // A fraction that is NaN, as for an edge of no length, gives the start.
    let at = |[from, to]: [&Vertex; 2], fraction: f64| {
        if fraction >= 1.0 { *to } else { from.towards(to, fraction.max(0.0)) }
    };
    let onto = |place: &Vertex, edge: [&Vertex; 2]| at(edge, dot([edge[0], place], edge) / dot(edge, edge));
    let (own, other, between) = ([&a, &b], [&c, &d], [&c, &a]);
    let shared = dot(own, other);
    let skew = dot(own, own) * dot(other, other) - shared * shared;
    let inner = at(own, (shared * dot(other, between) - dot(other, other) * dot(own, between)) / skew);
    shortest::<true>([
        [a, onto(&a, other)],
        [b, onto(&b, other)],
        [onto(&c, own), c],
        [onto(&d, own), d],
        [inner, onto(&inner, other)],
    ])
}

/// The first of those that are equally short.
fn shortest<const IN_SPACE: bool>(pairs: impl IntoIterator<Item = Pair>) -> Pair {
    let shorter =
        |best: Pair, pair: Pair| if length::<IN_SPACE>(&pair) < length::<IN_SPACE>(&best) { pair } else { best };
    pairs.into_iter().reduce(shorter).unwrap_or_default()
}

/// Its square.
fn length<const IN_SPACE: bool>([from, to]: &Pair) -> f64 {
    squared::<IN_SPACE>([to.x - from.x, to.y - from.y, to.z - from.z])
}

/// The first vertex of one of a figure's parts that a polygon of another has.
fn vertex_inside(figure: &Figure, other: &Figure) -> Option<Pair> {
    let areas = Some(other).filter(|other| other.dimension() == 2)?.geometry();
    figure.paths().into_iter().find(|path| areas.intersects(&path[0].coord())).map(|path| [path[0]; 2])
}

/// Of pairs that are equally near, the first along the first figure.
pub(super) fn nearest<const IN_SPACE: bool>(first: &Figure, second: &Figure) -> Option<Pair> {
    if let Some(pair) = vertex_inside(first, second).or_else(|| vertex_inside(second, first)) {
        return Some(pair);
    }
    let length = length::<IN_SPACE>;
    let (own, others) = (stretches(first), stretches(second));
    let pairs = || own.iter().flat_map(|own| others.iter().map(move |other| (own, other)));
    let mut bound = pairs().map(|(own, other)| length(&[own.vertices[0], other.vertices[0]])).reduce(f64::min)?;
    let mut best: Option<Pair> = None;
    for stretch in &own {
        interrupt::tick();
        let near = Vec::from_iter(others.iter().filter(|other| stretch.gap::<IN_SPACE>(other) <= bound));
        for edge in stretch.edges().take_while(|_| !near.is_empty()) {
            let edge_box = Stretch::around(&edge);
            for other in &near {
                if edge_box.gap::<IN_SPACE>(other) > bound {
                    continue;
                }
                for other in other.edges() {
                    if edge_box.gap::<IN_SPACE>(&Stretch::around(&other)) > bound {
                        continue;
                    }
                    let pair =
                        if IN_SPACE { nearest_of_edges_in_space(edge, other) } else { nearest_of_edges(edge, other) };
                    if length(&pair) == 0.0 {
                        return Some(pair);
                    } else if best.is_none_or(|best| length(&pair) < length(&best)) {
                        (best, bound) = (Some(pair), bound.min(length(&pair)));
                    }
                }
            }
        }
    }
    best
}

pub(super) fn farthest<const IN_SPACE: bool>(first: &Figure, second: &Figure) -> Option<Pair> {
    let length = length::<IN_SPACE>;
    let (own, others) = (stretches(first), stretches(second));
    let starts = own.iter().flat_map(|own| others.iter().map(|other| length(&[own.vertices[0], other.vertices[0]])));
    let mut bound = starts.reduce(f64::max)?;
    let mut best: Option<Pair> = None;
    for stretch in &own {
        interrupt::tick();
        let far = Vec::from_iter(others.iter().filter(|other| stretch.span::<IN_SPACE>(other) >= bound));
        for vertex in stretch.vertices {
            for pair in far.iter().flat_map(|other| other.vertices).map(|other| [*vertex, *other]) {
                if length(&pair) >= bound && best.is_none_or(|best| length(&pair) > length(&best)) {
                    (best, bound) = (Some(pair), length(&pair));
                }
            }
        }
    }
    best
}

/// How far the vertices of a figure get from the lines, rings and points of another.
pub(super) fn reach(figure: &Figure, other: &Figure) -> f64 {
    let others = stretches(other);
    let mut greatest: f64 = 0.0;
    for vertex in figure.vertices() {
        interrupt::tick();
        let place = Stretch::around(std::slice::from_ref(vertex));
        let mut least =
            others.iter().map(|other| vertex.distance_squared(&other.vertices[0])).fold(f64::INFINITY, f64::min);
        for other in &others {
            if least > greatest && place.gap::<false>(other) < least {
                least = other
                    .edges()
                    .map(|[from, to]| vertex.distance_squared(&vertex.nearest_on(&from, &to)))
                    .fold(least, f64::min);
            }
        }
        greatest = greatest.max(least);
    }
    greatest.sqrt()
}

/// The discrete Fréchet distance, with one row of its table in memory.
fn frechet(first: &[Vertex], second: &[Vertex]) -> Option<f64> {
    let mut row = vec![f64::INFINITY; second.len()];
    for (position, own) in first.iter().enumerate() {
        interrupt::check();
        let (mut diagonal, mut left) = (if position == 0 { 0.0 } else { f64::INFINITY }, f64::INFINITY);
        for (cell, other) in row.iter_mut().zip(second) {
            left = own.distance_squared(other).max(diagonal.min(*cell).min(left));
            diagonal = std::mem::replace(cell, left);
        }
    }
    row.last().filter(|_| !first.is_empty()).map(|distance| distance.sqrt())
}
