//! The functions that move, reorder, add and remove the vertices of a geometry.

use std::cmp::Ordering;

use stardb_storage::ShapeKind;
use stardb_storage::space::Shape;
use stardb_types::value::Value;
use stardb_types::{Result, bail};

use super::figure::{Figure, Path, Vertex, signed_area};
use super::values::{Frame, add_edit, decode, frame_of, line_of, point_of, read};
use crate::function::{Args, FunctionRegistry};

/// For each of X, Y and Z: its shares of X, Y and Z, and what is added.
type Matrix = [[f64; 4]; 3];

pub(super) fn register(functions: &mut FunctionRegistry) {
    transformations(functions);
    order(functions);
    lines(functions);
    functions
        .add("st_snaptogrid", "geometry, float8, float8? -> geometry", |args| {
            let (mut figure, frame) = read(args, 0)?;
            snap(&mut figure, [0.0; 4], [args[1].float(), args[args.len() - 1].float(), 0.0, 0.0]);
            Ok(frame.value(&figure))
        })
        .kernel(crate::scalar::points::snapped);
    add_edit(functions, "st_snaptogrid", &", float8".repeat(4), |figure, args| {
        snap(figure, [args[1].float(), args[2].float(), 0.0, 0.0], [args[3].float(), args[4].float(), 0.0, 0.0]);
        Ok(())
    });
    add_edit(functions, "st_snaptogrid", ", geometry, float8, float8, float8, float8", |figure, args| {
        let origin = point_of(&read(args, 1)?.0)?.unwrap_or_default();
        snap(figure, origin.ordinates(), [2, 3, 4, 5].map(|position| args[position].float()));
        Ok(())
    });
    add_edit(functions, "st_segmentize", ", float8", |figure, args| {
        let longest = positive_length(args)?;
        let pieces = |from: &Vertex, to: &Vertex| (from.distance(to) / longest).ceil();
        segmentize(figure, pieces, Vertex::towards)
    });
}

pub(super) fn positive_length(args: &Args) -> Result<f64> {
    match args[1].float() {
        length if length > 0.0 => Ok(length),
        _ => bail!(InvalidParameterValue, "the length of a segment must be above 0"),
    }
}

/// Cuts each edge into equal pieces.
pub(super) fn segmentize(
    figure: &mut Figure,
    pieces: impl Fn(&Vertex, &Vertex) -> f64,
    towards: impl Fn(&Vertex, &Vertex, f64) -> Vertex,
) -> Result<()> {
    let edges = figure.paths().into_iter().flat_map(<[Vertex]>::array_windows);
    let counts = Vec::from_iter(edges.map(|[from, to]| pieces(from, to) as usize));
    Shape::check_vertices(counts.iter().fold(0, |sum, count| count.saturating_add(sum)))?;
    let mut counts = counts.into_iter();
    figure.edit_paths(|path, _| {
        let mut cut = Vec::from_iter(path.first().copied());
        for ([from, to], count) in path.array_windows().zip(&mut counts) {
            cut.extend((1..count).map(|piece| towards(from, to, piece as f64 / count as f64)));
            cut.extend((from != to || path.len() == 2).then_some(to));
        }
        *path = cut;
    });
    Ok(())
}

/// Moves the vertices onto a grid, and drops what collapses. A size of 0 leaves an ordinate as it is.
pub(super) fn snap(figure: &mut Figure, origin: [f64; 4], sizes: [f64; 4]) {
    figure.edit_vertices(|vertex| {
        let given = vertex.ordinates();
        *vertex = Vertex::of(std::array::from_fn(|axis| match sizes[axis] {
            size if size > 0.0 => ((given[axis] - origin[axis]) / size).round_ties_even() * size + origin[axis],
            _ => given[axis],
        }));
    });
    figure.edit_paths(|path, _| path.dedup());
    figure.drop_collapsed();
}

fn rotation(angle: f64, x: f64, y: f64) -> Matrix {
    let (sine, cosine) = angle.sin_cos();
    [
        [cosine, -sine, 0.0, x - cosine * x + sine * y],
        [sine, cosine, 0.0, y - sine * x - cosine * y],
        [0.0, 0.0, 1.0, 0.0],
    ]
}

fn apply(figure: &mut Figure, matrix: Matrix) {
    figure.edit_vertices(|vertex| {
        [vertex.x, vertex.y, vertex.z] =
            matrix.map(|[a, b, c, added]| a * vertex.x + b * vertex.y + c * vertex.z + added);
    });
}

fn transformations(functions: &mut FunctionRegistry) {
    const SAME_Z: [f64; 4] = [0.0, 0.0, 1.0, 0.0];
    type OfNumbers = fn([f64; 12]) -> Matrix;
    let matrices: [(&str, usize, OfNumbers); 12] = [
        ("st_affine", 12, |[a, b, c, d, e, f, g, h, i, x, y, z]| [[a, b, c, x], [d, e, f, y], [g, h, i, z]]),
        ("st_affine", 6, |[a, b, d, e, x, y, ..]| [[a, b, 0.0, x], [d, e, 0.0, y], SAME_Z]),
        ("st_translate", 2, |[x, y, ..]| [[1.0, 0.0, 0.0, x], [0.0, 1.0, 0.0, y], SAME_Z]),
        ("st_translate", 3, |[x, y, z, ..]| [[1.0, 0.0, 0.0, x], [0.0, 1.0, 0.0, y], [0.0, 0.0, 1.0, z]]),
        ("st_scale", 2, |[x, y, ..]| [[x, 0.0, 0.0, 0.0], [0.0, y, 0.0, 0.0], SAME_Z]),
        ("st_scale", 3, |[x, y, z, ..]| [[x, 0.0, 0.0, 0.0], [0.0, y, 0.0, 0.0], [0.0, 0.0, z, 0.0]]),
        ("st_transscale", 4, |[dx, dy, x, y, ..]| [[x, 0.0, 0.0, dx * x], [0.0, y, 0.0, dy * y], SAME_Z]),
        ("st_rotate", 1, |[angle, ..]| rotation(angle, 0.0, 0.0)),
        ("st_rotate", 3, |[angle, x, y, ..]| rotation(angle, x, y)),
        ("st_rotatez", 1, |[angle, ..]| rotation(angle, 0.0, 0.0)),
        ("st_rotatex", 1, |[a, ..]| {
            [[1.0, 0.0, 0.0, 0.0], [0.0, a.cos(), -a.sin(), 0.0], [0.0, a.sin(), a.cos(), 0.0]]
        }),
        ("st_rotatey", 1, |[a, ..]| {
            [[a.cos(), 0.0, a.sin(), 0.0], [0.0, 1.0, 0.0, 0.0], [-a.sin(), 0.0, a.cos(), 0.0]]
        }),
    ];
    for (name, count, matrix) in matrices {
        add_edit(functions, name, &", float8".repeat(count), move |figure, args| {
            apply(figure, matrix(std::array::from_fn(|position| args.get(position + 1).map_or(0.0, Value::float))));
            Ok(())
        });
    }
    add_edit(functions, "st_rotate", ", float8, geometry", |figure, args| {
        let origin = point_of(&read(args, 2)?.0)?.unwrap_or_default();
        apply(figure, rotation(args[1].float(), origin.x, origin.y));
        Ok(())
    });
    add_edit(functions, "st_scale", ", geometry, geometry?", |figure, args| {
        let (factors, Frame { dimensions, .. }) = read(args, 1)?;
        let Some(Vertex { x, y, z, m }) = point_of(&factors)? else { return Ok(()) };
        let factors = [x, y, if dimensions.has_z { z } else { 1.0 }, if dimensions.has_m { m } else { 1.0 }];
        let origin = if args.len() > 2 { point_of(&read(args, 2)?.0)? } else { None };
        let origin = Vertex { m: 0.0, ..origin.unwrap_or_default() }.ordinates();
        figure.edit_vertices(|vertex| {
            let given = vertex.ordinates();
            *vertex =
                Vertex::of(std::array::from_fn(|axis| (given[axis] - origin[axis]) * factors[axis] + origin[axis]));
        });
        Ok(())
    });
    add_edit(functions, "st_flipcoordinates", "", |figure, _| {
        figure.edit_vertices(|vertex| std::mem::swap(&mut vertex.x, &mut vertex.y));
        Ok(())
    });
    add_edit(functions, "st_swapordinates", ", text", |figure, args| {
        let dimensions = frame_of(args, 0)?.dimensions;
        let letters = [b'x', b'y', if dimensions.has_z { b'z' } else { 0 }, if dimensions.has_m { b'm' } else { 0 }];
        let axes =
            args[1].text().bytes().map(|given| letters.iter().position(|letter| *letter == given.to_ascii_lowercase()));
        let [Some(first), Some(second)] = Vec::from_iter(axes.take(3))[..] else {
            bail!(
                InvalidParameterValue,
                "ST_SwapOrdinates takes two of the letters x, y, z and m that the geometry has"
            );
        };
        figure.edit_vertices(|vertex| {
            let mut ordinates = vertex.ordinates();
            ordinates.swap(first, second);
            *vertex = Vertex::of(ordinates);
        });
        Ok(())
    });
    add_edit(functions, "st_shiftlongitude", "", |figure, _| {
        figure.edit_vertices(|vertex| vertex.x += 360.0 * (f64::from(vertex.x < 0.0) - f64::from(vertex.x > 180.0)));
        Ok(())
    });
}

fn order(functions: &mut FunctionRegistry) {
    type Change = fn(&mut Figure);
    let changes: [(&str, Change); 5] = [
        ("st_reverse", |figure| figure.edit_paths(|path, _| path.reverse())),
        ("st_forcerhr", |figure| figure.orient(true)),
        ("st_forcepolygoncw", |figure| figure.orient(true)),
        ("st_forcepolygonccw", |figure| figure.orient(false)),
        ("st_normalize", normalize),
    ];
    for (name, change) in changes {
        add_edit(functions, name, "", move |figure, _| {
            change(figure);
            Ok(())
        });
    }
}

fn by_place(own: &Vertex, other: &Vertex) -> Ordering {
    (own.x + 0.0).total_cmp(&(other.x + 0.0)).then((own.y + 0.0).total_cmp(&(other.y + 0.0)))
}

fn by_vertices(own: &[Vertex], other: &[Vertex]) -> Ordering {
    let first_difference =
        || own.iter().zip(other).map(|(own, other)| by_place(own, other)).find(|order| order.is_ne());
    own.len().cmp(&other.len()).then_with(|| first_difference().unwrap_or(Ordering::Equal))
}

/// The order of GEOS: by kind, and then by the number of vertices and their places.
fn by_shape(own: &Figure, other: &Figure) -> Ordering {
    let rank = |figure: &Figure| match figure {
        Figure::Many(ShapeKind::GeometryCollection, _) => 6,
        figure => 2 * figure.dimension() + usize::from(matches!(figure, Figure::Many(..))),
    };
    let (own_paths, other_paths) = (own.paths(), other.paths());
    let mut orders = own_paths.iter().zip(&other_paths).map(|(own, other)| by_vertices(own, other));
    let by_paths = || orders.find(|order| order.is_ne()).unwrap_or(own_paths.len().cmp(&other_paths.len()));
    rank(own).cmp(&rank(other)).then_with(by_paths)
}

/// Makes a ring start at one of its vertices.
pub(super) fn start_at(ring: &mut Path, position: usize) {
    ring.pop();
    ring.rotate_left(position);
    ring.extend(ring.first().copied());
}

fn start_at_least(ring: &mut Path) {
    let least = (0..ring.len().saturating_sub(1)).min_by(|own, other| by_place(&ring[*own], &ring[*other]));
    least.into_iter().for_each(|position| start_at(ring, position));
}

fn normalize(figure: &mut Figure) {
    match figure {
        Figure::Point(_) => {}
        Figure::Line(line) if line.len() > 1 && by_place(&line[0], &line[line.len() - 1]).is_eq() => {
            start_at_least(line);
            if signed_area(line) > 0.0 {
                line.reverse();
            }
        }
        Figure::Line(line) => {
            let mut orders = line.iter().zip(line.iter().rev()).map(|(own, other)| by_place(own, other));
            if orders.find(|order| order.is_ne()) == Some(Ordering::Greater) {
                line.reverse();
            }
        }
        Figure::Polygon(_) => {
            figure.orient(true);
            figure.edit_paths(|ring, _| start_at_least(ring));
            if let Figure::Polygon(rings) = figure
                && let [_, holes @ ..] = &mut rings[..]
            {
                holes.sort_by(|own, other| by_vertices(other, own));
            }
        }
        Figure::Many(_, parts) => {
            parts.iter_mut().for_each(normalize);
            parts.sort_by(|own, other| by_shape(other, own));
        }
    }
}

fn position_in(place: i64, count: usize) -> Result<usize> {
    match usize::try_from(place) {
        Ok(position) if position < count => Ok(position),
        _ => bail!(InvalidParameterValue, "the line has no position {place}; they count from 0"),
    }
}

fn lines(functions: &mut FunctionRegistry) {
    let mut add = |name: &'static str, others: &str, change: fn(&mut Path, &Args) -> Result<()>| {
        add_edit(functions, name, others, move |figure, args| match figure {
            Figure::Line(line) => change(line, args),
            _ => bail!(InvalidParameterValue, "the first argument of {name} must be a line"),
        });
    };
    add("st_addpoint", ", geometry, int4?", |line, args| {
        let place = args.get(2).map(Value::int).filter(|place| *place != -1).unwrap_or(line.len() as i64);
        let position = position_in(place, line.len() + 1)?;
        line.splice(position..position, point_of(&read(args, 1)?.0)?);
        Ok(())
    });
    add("st_setpoint", ", int4, geometry", |line, args| {
        let position = position_in(args[1].int() + if args[1].int() < 0 { line.len() as i64 } else { 0 }, line.len())?;
        line[position] = point_of(&read(args, 2)?.0)?.unwrap_or(line[position]);
        Ok(())
    });
    add("st_removepoint", ", int4", |line, args| {
        if line.len() < 3 {
            bail!(InvalidParameterValue, "a line keeps at least two points");
        }
        line.remove(position_in(args[1].int(), line.len())?);
        Ok(())
    });
    add("st_scroll", ", geometry", |line, args| {
        let start = point_of(&read(args, 1)?.0)?;
        match line.iter().position(|vertex| Some(*vertex) == start) {
            Some(position) if line.len() > 1 && line[0].coord() == line[line.len() - 1].coord() => {
                start_at(line, position)
            }
            _ => bail!(InvalidParameterValue, "ST_Scroll takes a closed line and one of its vertices"),
        }
        Ok(())
    });
    functions.add("st_linefrommultipoint", "geometry -> geometry", |args| match read(args, 0)? {
        (points @ Figure::Many(ShapeKind::MultiPoint, _), frame) => {
            Ok(frame.value(&Figure::Line(points.vertices().copied().collect())))
        }
        _ => bail!(InvalidParameterValue, "the geometry must be a multipoint"),
    });
    functions.add("st_makepolygon", "geometry, geometry[]? -> geometry", |args| {
        let (outline, frame) = read(args, 0)?;
        let mut rings = vec![ring_of(outline)?];
        for hole in args.get(1).map_or(&[][..], Value::elements).iter().filter(|hole| !hole.is_null()) {
            rings.push(ring_of(decode(hole.bytes())?.0)?);
        }
        Ok(frame.value(&Figure::Polygon(rings)))
    });
    functions.add("st_polygon", "geometry, int4 -> geometry", |args| {
        let (outline, frame) = read(args, 0)?;
        Ok(Frame { srid: args[1].int().max(0) as i32, ..frame }.value(&Figure::Polygon(vec![ring_of(outline)?])))
    });
}

fn ring_of(figure: Figure) -> Result<Path> {
    match line_of(figure)? {
        ring if ring.len() >= 4 && ring[0].coord() == ring[ring.len() - 1].coord() => Ok(ring),
        _ => bail!(InvalidParameterValue, "a ring must be closed, and have at least four points"),
    }
}
