//! The nearest and the farthest places of two geometries, and the distances that follow from them.

use geo::line_intersection::line_intersection;
use geo::{Intersects, Line};
use stardb_storage::interrupt;
use stardb_types::value::Value;
use stardb_types::{Result, bail};

use super::editing::segmentize;
use super::figure::{Figure, Path, Vertex, read, read_pair};
use crate::function::{Args, FunctionRegistry};

/// A place on each of two geometries.
type Pair = [Vertex; 2];

pub(super) fn register(functions: &mut FunctionRegistry) {
    type Find = fn(&Figure, &Figure) -> Option<Pair>;
    let line: fn(Pair) -> Figure = |pair| Figure::Line(pair.to_vec());
    for (name, find, result) in [
        ("st_closestpoint", nearest as Find, (|[own, _]| own.into()) as fn(Pair) -> Figure),
        ("st_shortestline", nearest, line),
        ("st_longestline", farthest, line),
    ] {
        functions.add(name, "geometry, geometry -> geometry", move |args| {
            let (first, second, frame) = read_pair(args)?;
            Ok(frame.flat().optional(find(&first, &second).map(result)))
        });
    }
    let greatest = |args: &Args| -> Result<Option<f64>> {
        let (first, second, _) = read_pair(args)?;
        Ok(farthest(&first, &second).map(|[from, to]| from.distance(&to)))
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

/// Some vertices in a row, and the box round them.
struct Stretch<'a> {
    vertices: &'a [Vertex],
    low: Vertex,
    high: Vertex,
}

impl Stretch<'_> {
    fn around(vertices: &[Vertex]) -> Stretch<'_> {
        let (mut low, mut high) = (vertices[0], vertices[0]);
        for vertex in vertices {
            (low.x, low.y, high.x, high.y) =
                (low.x.min(vertex.x), low.y.min(vertex.y), high.x.max(vertex.x), high.y.max(vertex.y));
        }
        Stretch { vertices, low, high }
    }

    /// The square of a distance that no two of their places are below.
    fn gap(&self, other: &Self) -> f64 {
        let x = (self.low.x - other.high.x).max(other.low.x - self.high.x).max(0.0);
        x * x + (self.low.y - other.high.y).max(other.low.y - self.high.y).max(0.0).powi(2)
    }

    /// The square of a distance that no two of their places are above.
    fn span(&self, other: &Self) -> f64 {
        let x = (self.high.x - other.low.x).max(other.high.x - self.low.x);
        x * x + (self.high.y - other.low.y).max(other.high.y - self.low.y).powi(2)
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
        && let Some(place) = super::edges::places(meeting).next()
    {
        return [place.into(); 2];
    }
    let pairs =
        [[a, a.nearest_on(&c, &d)], [b, b.nearest_on(&c, &d)], [c.nearest_on(&a, &b), c], [d.nearest_on(&a, &b), d]];
    pairs.into_iter().reduce(|best, pair| if length(&pair) < length(&best) { pair } else { best }).unwrap_or([a, c])
}

fn length([from, to]: &Pair) -> f64 {
    from.distance_squared(to)
}

/// The first vertex of one of a figure's parts that a polygon of another has.
fn vertex_inside(figure: &Figure, other: &Figure) -> Option<Pair> {
    let areas = Some(other).filter(|other| other.dimension() == 2)?.geometry();
    figure.paths().into_iter().find(|path| areas.intersects(&path[0].coord())).map(|path| [path[0]; 2])
}

/// Of pairs that are equally near, the first along the first figure.
pub(super) fn nearest(first: &Figure, second: &Figure) -> Option<Pair> {
    if let Some(pair) = vertex_inside(first, second).or_else(|| vertex_inside(second, first)) {
        return Some(pair);
    }
    let (own, others) = (stretches(first), stretches(second));
    let pairs = || own.iter().flat_map(|own| others.iter().map(move |other| (own, other)));
    let mut bound =
        pairs().map(|(own, other)| own.vertices[0].distance_squared(&other.vertices[0])).reduce(f64::min)?;
    let mut best: Option<Pair> = None;
    for stretch in &own {
        interrupt::tick();
        let near = Vec::from_iter(others.iter().filter(|other| stretch.gap(other) <= bound));
        for edge in stretch.edges().take_while(|_| !near.is_empty()) {
            let edge_box = Stretch::around(&edge);
            for other in &near {
                if edge_box.gap(other) > bound {
                    continue;
                }
                for other in other.edges() {
                    if edge_box.gap(&Stretch::around(&other)) > bound {
                        continue;
                    }
                    let pair = nearest_of_edges(edge, other);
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

pub(super) fn farthest(first: &Figure, second: &Figure) -> Option<Pair> {
    let (own, others) = (stretches(first), stretches(second));
    let starts = own.iter().flat_map(|own| others.iter().map(|other| length(&[own.vertices[0], other.vertices[0]])));
    let mut bound = starts.reduce(f64::max)?;
    let mut best: Option<Pair> = None;
    for stretch in &own {
        interrupt::tick();
        let far = Vec::from_iter(others.iter().filter(|other| stretch.span(other) >= bound));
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
            if least > greatest && place.gap(other) < least {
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
