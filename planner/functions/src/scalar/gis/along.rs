//! Places along a line, by the fraction of its length or by its measures, and directions.

use std::f64::consts::TAU;

use stardb_storage::space::Shape;
use stardb_storage::{Dimensions, ShapeKind};
use stardb_types::value::Value;
use stardb_types::{Error, Result, bail};

use super::figure::{Figure, MULTI_KINDS, Path, Vertex};
use super::values::{Frame, line_of, point_of, read, read_pair};
use crate::function::{Args, FunctionRegistry};

pub(super) fn register(functions: &mut FunctionRegistry) {
    by_fraction(functions);
    by_measure(functions);
    trajectories(functions);
    functions.add("st_azimuth", "geometry, geometry -> float8", |args| {
        let (from, to, _) = read_pair(args)?;
        Ok(point_of(&from)?.zip(point_of(&to)?).and_then(|(from, to)| azimuth(&from, &to)).into())
    });
    functions.add("st_angle", "geometry, geometry, geometry?, geometry? -> float8", |args| {
        let (mut points, mut srid) = (Vec::new(), None);
        for position in 0..args.len() {
            let (figure, frame) = read(args, position)?;
            Shape::check_srids(*srid.get_or_insert(frame.effective_srid()), frame.effective_srid())?;
            match (figure, args.len()) {
                (Figure::Line(line), 2) => points.extend(line.first().into_iter().chain(line.last())),
                (figure, _) => points.extend(point_of(&figure)?),
            }
        }
        let directions = match &points[..] {
            [a, b, c] if args.len() == 3 => azimuth(b, a).zip(azimuth(b, c)),
            [a, b, c, d] => azimuth(a, b).zip(azimuth(c, d)),
            _ => None,
        };
        Ok(directions.map(|(first, second)| (second - first).rem_euclid(TAU)).into())
    });
}

/// Clockwise from north.
fn azimuth(from: &Vertex, to: &Vertex) -> Option<f64> {
    (from.coord() != to.coord()).then(|| (TAU + TAU / 4.0 - (to.y - from.y).atan2(to.x - from.x)) % TAU)
}

fn fraction(value: &Value) -> Result<f64> {
    match value.float() {
        fraction @ 0.0..=1.0 => Ok(fraction),
        _ => bail!(InvalidParameterValue, "a fraction of a line must be from 0 to 1"),
    }
}

/// A line that is not empty, with how far along it each vertex is.
struct Route<'a> {
    line: &'a [Vertex],
    distances: Vec<f64>,
    length: f64,
}

impl<'a> Route<'a> {
    fn new(line: &'a [Vertex], distance: fn(&Vertex, &Vertex) -> f64) -> Self {
        let mut length = 0.0;
        let mut distances = Vec::with_capacity(line.len());
        distances.push(0.0);
        distances.extend(line.array_windows().map(|[from, to]| {
            length += distance(from, to);
            length
        }));
        Self { line, distances, length }
    }

    fn at(&self, distance: f64) -> Vertex {
        match self.distances.partition_point(|own| *own <= distance) {
            next if distance <= 0.0 || next == 0 => self.line[0],
            next if next == self.line.len() => self.line[next - 1],
            next => {
                let start = self.distances[next - 1];
                self.line[next - 1].towards(&self.line[next], (distance - start) / (self.distances[next] - start))
            }
        }
    }

    /// A point if the two distances are at one place.
    fn between(&self, from: f64, to: f64) -> Figure {
        let inner = self.line.iter().zip(&self.distances).filter(|(_, own)| from < **own && **own < to);
        let mut path = Path::from_iter([self.at(from)].into_iter().chain(inner.map(|(vertex, _)| *vertex)));
        path.push(self.at(to));
        path.dedup();
        if let [only] = path[..] { only.into() } else { Figure::Line(path) }
    }
}

/// The edge of a line that is nearest to a point, and the nearest place on it.
fn locate(line: &[Vertex], point: &Vertex) -> (usize, Vertex) {
    let mut best = (f64::INFINITY, 0, line[0]);
    for (edge, [from, to]) in line.array_windows().enumerate() {
        let place = point.nearest_on(from, to);
        let distance = place.distance_squared(point);
        if distance < best.0 {
            best = (distance, edge, place);
        }
    }
    (best.1, best.2)
}

/// The first two arguments, unless one is empty.
fn line_and_point(args: &Args) -> Result<Option<(Path, Vertex)>> {
    let (line, point, _) = read_pair(args)?;
    Ok(Some(line_of(line)?).filter(|line| !line.is_empty()).zip(point_of(&point)?))
}

fn by_fraction(functions: &mut FunctionRegistry) {
    for (name, distance) in [
        ("st_lineinterpolatepoint", Vertex::distance as fn(&Vertex, &Vertex) -> f64),
        ("st_3dlineinterpolatepoint", Vertex::distance_in_space),
    ] {
        functions.add(name, "geometry, float8 -> geometry", move |args| {
            let (line, frame) = read(args, 0)?;
            let (line, fraction) = (line_of(line)?, fraction(&args[1])?);
            let route = Route::new(&line, distance);
            Ok(frame.value(&Figure::Point((!line.is_empty()).then(|| route.at(route.length * fraction)))))
        });
    }
    functions
        .add("st_lineinterpolatepoints", "geometry, float8, bool? -> geometry", |args| {
            let (line, frame) = read(args, 0)?;
            let (line, step) = (line_of(line)?, fraction(&args[1])?);
            let count = if step > 0.0 && args.get(2).is_none_or(Value::bool) { (1.0 / step) as usize } else { 1 };
            Shape::check_vertices(count)?;
            let route = Route::new(&line, Vertex::distance);
            let points = (1..=count)
                .filter(|_| !line.is_empty())
                .map(|steps| route.at(route.length * step * steps as f64).into());
            Ok(frame.value(&Figure::simplest(points.collect()).unwrap_or(Figure::Point(None))))
        })
        .named(&[("geometry", ""), ("fraction", ""), ("repeat", "true")]);
    functions.add("st_linelocatepoint", "geometry, geometry -> float8", |args| {
        let Some((line, point)) = line_and_point(args)? else { return Ok(Value::Null) };
        let (edge, place) = locate(&line, &point);
        let route = Route::new(&line, Vertex::distance);
        let distance = route.distances[edge] + line[edge].distance(&place);
        Ok(if route.length > 0.0 { (distance / route.length).min(1.0) } else { 0.0 }.into())
    });
    functions.add("st_linesubstring", "geometry, float8, float8 -> geometry", |args| {
        let (figure, frame) = read(args, 0)?;
        let (from, to) = (fraction(&args[1])?, fraction(&args[2])?);
        if from > to {
            bail!(InvalidParameterValue, "the first fraction must not be above the second");
        } else if !matches!(figure, Figure::Line(_) | Figure::Many(ShapeKind::MultiLineString, _)) {
            bail!(InvalidParameterValue, "the geometry must be a line");
        }
        let routes = Vec::from_iter(figure.paths().into_iter().map(|line| Route::new(line, Vertex::distance)));
        let length: f64 = routes.iter().map(|route| route.length).sum();
        let mut start = 0.0;
        let mut parts = Vec::new();
        for route in &routes {
            let (from, to) = (from * length - start, to * length - start);
            parts.extend((from <= route.length && to >= 0.0).then(|| route.between(from, to)));
            start += route.length;
        }
        Ok(frame.optional(match figure {
            Figure::Many(..) if !parts.is_empty() => Some(collection(parts)),
            _ => parts.pop(),
        }))
    });
}

/// Lines as a multiline, points as a multipoint, and both as a collection.
fn collection(parts: Vec<Figure>) -> Figure {
    let are_all = |dimension: &usize| parts.iter().all(|part| part.dimension() == *dimension);
    let kind =
        [1, 0].into_iter().find(are_all).map_or(ShapeKind::GeometryCollection, |dimension| MULTI_KINDS[dimension]);
    Figure::Many(kind, parts)
}

fn read_measured(args: &Args, position: usize) -> Result<(Figure, Frame)> {
    match read(args, position)? {
        (_, frame) if !frame.dimensions.has_m => bail!(InvalidParameterValue, "the geometry has no M"),
        (figure, _) if figure.dimension() == 2 => Err(Error::unsupported("locating by measure in a polygon")),
        measured => Ok(measured),
    }
}

/// The stretches of a path whose measures are in a range.
fn stretches(path: &[Vertex], low: f64, high: f64) -> Vec<Path> {
    let is_within = |vertex: &Vertex| low <= vertex.m && vertex.m <= high;
    let mut stretches = Vec::from_iter(path.first().filter(|first| is_within(first)).map(|first| vec![*first]));
    for [from, to] in path.array_windows().filter(|[from, to]| from.m.max(to.m) >= low && from.m.min(to.m) <= high) {
        let limited = |end: &Vertex| match end.m.max(low).min(high) {
            m if m == end.m => *end,
            m => Vertex { m, ..from.towards(to, (m - from.m) / (to.m - from.m)) },
        };
        match stretches.last_mut() {
            Some(stretch) if is_within(from) => stretch.push(limited(to)),
            _ => stretches.push(vec![limited(from), limited(to)]),
        }
    }
    stretches.iter_mut().for_each(Vec::dedup);
    stretches
}

fn by_measure(functions: &mut FunctionRegistry) {
    functions.add("st_addmeasure", "geometry, float8, float8 -> geometry", |args| {
        let (mut figure, frame) = read(args, 0)?;
        if !matches!(figure, Figure::Line(_) | Figure::Many(ShapeKind::MultiLineString, _)) {
            bail!(InvalidParameterValue, "the geometry must be a line");
        }
        let length: f64 = figure.paths().into_iter().map(|line| Route::new(line, Vertex::distance).length).sum();
        let (first, range) = (args[1].float(), args[2].float() - args[1].float());
        let mut start = 0.0;
        figure.edit_paths(|line, _| {
            let Route { distances, length: own, .. } = Route::new(line, Vertex::distance);
            let edges = (line.len().max(2) - 1) as f64;
            for (position, (vertex, distance)) in line.iter_mut().zip(distances).enumerate() {
                vertex.m = first
                    + if length > 0.0 { range * (start + distance) / length } else { range * position as f64 / edges };
            }
            start += own;
        });
        Ok(Frame { dimensions: Dimensions { has_m: true, ..frame.dimensions }, ..frame }.value(&figure))
    });
    functions.add("st_interpolatepoint", "geometry, geometry -> float8", |args| {
        let (line, point) = (line_of(read_measured(args, 0)?.0)?, point_of(&read(args, 1)?.0)?);
        Ok(point.filter(|_| !line.is_empty()).map(|point| locate(&line, &point).1.m).into())
    });
    functions.add("st_locatealong", "geometry, float8 -> geometry", |args| {
        let (figure, frame) = read_measured(args, 0)?;
        let found = figure.paths().into_iter().flat_map(|path| stretches(path, args[1].float(), args[1].float()));
        Ok(frame.value(&Figure::Many(ShapeKind::MultiPoint, found.flatten().map(Figure::from).collect())))
    });
    functions.add("st_filterbym", "geometry, float8?, float8?, bool? -> geometry", filter_by_measure).takes_nulls();
    functions.add("st_locatebetween", "geometry, float8, float8 -> geometry", |args| {
        let (figure, frame) = read_measured(args, 0)?;
        let (low, high) = (args[1].float().min(args[2].float()), args[1].float().max(args[2].float()));
        let found = figure.paths().into_iter().flat_map(|path| stretches(path, low, high));
        let parts = found.map(|path| if let [only] = path[..] { only.into() } else { Figure::Line(path) }).collect();
        Ok(frame.value(&match figure {
            Figure::Many(ShapeKind::GeometryCollection, _) => Figure::Many(ShapeKind::GeometryCollection, parts),
            _ if figure.dimension() == 0 => Figure::Many(ShapeKind::MultiPoint, parts),
            _ => collection(parts),
        }))
    });
}

/// Keeps the vertices whose measures are in a range, of which either end may be NULL.
fn filter_by_measure(args: &Args) -> Result<Value<'static>> {
    if args[0].is_null() {
        return Ok(Value::Null);
    }
    let (mut figure, frame) = read(args, 0)?;
    let given = |position: usize| args.get(position).filter(|value| !value.is_null());
    let range = given(1).map_or(f64::MIN, Value::float)..=given(2).map_or(f64::MAX, Value::float);
    if range.is_empty() {
        bail!(InvalidParameterValue, "the least measure must not be above the greatest");
    } else if !frame.dimensions.has_m {
        return Ok(frame.value(&figure));
    }
    figure.edit_paths(|path, _| path.retain(|vertex| range.contains(&vertex.m)));
    figure.edit(&mut |part| {
        if let Figure::Point(point) = part {
            point.take_if(|point| !range.contains(&point.m));
        }
    });
    figure.drop_collapsed();
    Ok(if given(3).is_some_and(Value::bool) { frame } else { frame.without_measures() }.value(&figure))
}

fn is_trajectory(line: &[Vertex]) -> bool {
    line.array_windows().all(|[from, to]| from.m < to.m)
}

/// The time at which two trajectories are nearest, and their distance then, if they share any time.
fn closest_approach(args: &Args) -> Result<Option<(f64, f64)>> {
    let [first, second] = [line_of(read_measured(args, 0)?.0)?, line_of(read_measured(args, 1)?.0)?];
    if ![&first, &second].iter().all(|line| line.len() > 1 && is_trajectory(line)) {
        bail!(InvalidParameterValue, "a trajectory is a line whose M grows from each point to the next");
    }
    let shared = first[0].m.max(second[0].m)..=first[first.len() - 1].m.min(second[second.len() - 1].m);
    let mut times =
        Vec::from_iter(first.iter().chain(&second).map(|vertex| vertex.m).filter(|time| shared.contains(time)));
    times.sort_by(f64::total_cmp);
    let at = |line: &[Vertex], time: f64| {
        let next = line.partition_point(|vertex| vertex.m < time).max(1);
        line[next - 1].towards(&line[next], (time - line[next - 1].m) / (line[next].m - line[next - 1].m)).ordinates()
    };
    let gaps = Vec::from_iter(times.into_iter().map(|time| {
        let (own, other) = (at(&first, time), at(&second, time));
        Vertex::of([own[0] - other[0], own[1] - other[1], own[2] - other[2], time])
    }));
    let nearest = |[from, to]: &[Vertex; 2]| {
        let change = [to.x - from.x, to.y - from.y, to.z - from.z];
        let fraction = -(from.x * change[0] + from.y * change[1] + from.z * change[2])
            / change.iter().map(|part| part * part).sum::<f64>();
        let gap = from.towards(to, if fraction > 0.0 { fraction.min(1.0) } else { 0.0 });
        (gap.m, gap.distance_in_space(&Vertex::default()))
    };
    Ok(gaps.array_windows().map(nearest).min_by(|own, other| own.1.total_cmp(&other.1)))
}

fn trajectories(functions: &mut FunctionRegistry) {
    functions.add("st_isvalidtrajectory", "geometry -> bool", |args| {
        Ok(matches!(read(args, 0)?, (Figure::Line(line), frame) if frame.dimensions.has_m && is_trajectory(&line))
            .into())
    });
    let pair = "geometry, geometry -> float8";
    functions.add("st_closestpointofapproach", pair, |args| Ok(closest_approach(args)?.map(|(time, _)| time).into()));
    functions.add("st_distancecpa", pair, |args| Ok(closest_approach(args)?.map(|(_, distance)| distance).into()));
    functions.add("st_cpawithin", "geometry, geometry, float8 -> bool", |args| {
        Ok(closest_approach(args)?.is_some_and(|(_, distance)| distance <= args[2].float()).into())
    });
}
