//! The functions that count, pick and list the parts of a geometry.

use stardb_storage::space::edges::key;
use stardb_storage::{ShapeKind, Type};
use stardb_types::bail;
use stardb_types::value::Value;
use stardb_types::value::geometry::as_ewkb;

use super::figure::{Figure, MULTI_KINDS, Vertex, signed_area};
use super::values::{Counts, Frame, add_edit, counts_of, read};
use crate::function::{Args, Argument, FunctionRegistry};
use crate::scalar::postgis::real_below;

pub(super) fn register(functions: &mut FunctionRegistry) {
    counts(functions);
    picks(functions);
    collections(functions);
    for (name, list) in [
        ("st_dump", dump_parts as Dump),
        ("st_dumppoints", dump_points),
        ("st_dumpsegments", dump_segments),
        ("st_dumprings", dump_rings),
    ] {
        let body = move |args: &Args| {
            let (figure, frame) = read(args, 0)?;
            if name == "st_dumprings" && !matches!(figure, Figure::Polygon(_)) {
                bail!(InvalidParameterValue, "the argument of {name} must be a polygon");
            }
            let mut rows = Rows { frame, path: Vec::new(), rows: Vec::new() };
            if !figure.is_empty() {
                rows.walk(&figure, list);
            }
            Ok(Value::Array(rows.rows))
        };
        functions.add(name, "geometry -> text[]", body).returns_set().returning(dump_type);
    }
}

fn counts(functions: &mut FunctionRegistry) {
    type Count = fn(Figure) -> Option<usize>;
    let holes: Count = |figure| if let Figure::Polygon(rings) = figure { Some(rings.len().max(1) - 1) } else { None };
    let counts: [(&str, Count); 4] = [
        ("st_numpoints", |figure| if let Figure::Line(line) = figure { Some(line.len()) } else { None }),
        ("st_numinteriorrings", holes),
        ("st_numinteriorring", holes),
        ("st_dimension", |figure| Some(figure.dimension())),
    ];
    for (name, count) in counts {
        functions
            .add(name, "geometry -> int4", move |args| Ok(count(read(args, 0)?.0).map(|count| count as i64).into()));
    }
    for (name, count) in [
        ("st_npoints", (|counts| counts.vertices) as fn(Counts) -> usize),
        ("st_nrings", |counts| counts.rings),
        ("st_numgeometries", |counts| if counts.vertices == 0 { 0 } else { counts.parts }),
    ] {
        functions.add(name, "geometry -> int4", move |args| Ok((count(counts_of(args)?) as i64).into()));
    }
    functions.add("st_iscollection", "geometry -> bool", |args| {
        Ok((args.shape(0)?.kind() as u8 > ShapeKind::Polygon as u8).into())
    });
    functions.add("st_isclosed", "geometry -> bool", |args| {
        let (figure, _) = read(args, 0)?;
        Ok((!figure.is_empty() && figure.paths().into_iter().all(is_closed)).into())
    });
    for (name, is_clockwise) in [("st_ispolygoncw", true), ("st_ispolygonccw", false)] {
        functions.add(name, "geometry -> bool", move |args| {
            let mut holds = true;
            read(args, 0)?.0.edit_paths(|ring, place| {
                holds &= place.is_none_or(|place| (signed_area(ring) <= 0.0) == (is_clockwise == (place == 0)));
            });
            Ok(holds.into())
        });
    }
    functions.add("st_orderingequals", "geometry, geometry -> bool", |args| {
        Ok((as_ewkb(args[0].bytes()) == as_ewkb(args[1].bytes())).into())
    });
}

fn is_closed(path: &[Vertex]) -> bool {
    path.first().zip(path.last()).is_some_and(|(first, last)| first.distance_in_space(last) == 0.0)
}

/// The item at a place that counts from 1.
fn nth<T>(items: Vec<T>, place: i64) -> Option<T> {
    items.into_iter().nth(usize::try_from(place - 1).ok()?)
}

/// A vertex of a line, by a place that counts from 1, or back from -1.
fn vertex_of(figure: Figure, place: i64) -> Option<Figure> {
    let Figure::Line(line) = figure else { return None };
    let place = if place < 0 { place + line.len() as i64 + 1 } else { place };
    nth(line, place).map(Figure::from)
}

fn picks(functions: &mut FunctionRegistry) {
    type Pick = fn(Figure, i64) -> Option<Figure>;
    let picks: [(&str, &str, Pick); 6] = [
        ("st_pointn", ", int4", vertex_of),
        ("st_startpoint", "", |figure, _| figure.vertices().next().map(|first| (*first).into())),
        ("st_endpoint", "", |figure, _| vertex_of(figure, -1)),
        ("st_geometryn", ", int4", |figure, place| match figure {
            _ if figure.is_empty() => None,
            Figure::Many(_, parts) => nth(parts, place),
            simple => (place == 1).then_some(simple),
        }),
        ("st_exteriorring", "", |figure, _| match figure {
            Figure::Polygon(rings) => Some(Figure::Line(nth(rings, 1).unwrap_or_default())),
            _ => None,
        }),
        ("st_interiorringn", ", int4", |figure, place| match figure {
            Figure::Polygon(rings) if place > 0 => nth(rings, place + 1).map(Figure::Line),
            _ => None,
        }),
    ];
    for (name, place, pick) in picks {
        functions.add(name, &format!("geometry{place} -> geometry"), move |args| {
            let (figure, frame) = read(args, 0)?;
            Ok(frame.optional(pick(figure, args.get(1).map_or(0, Value::int))))
        });
    }
    add_edit(functions, "st_boundary", "", |figure, _| {
        *figure = boundary(figure);
        Ok(())
    });
    add_edit(functions, "st_points", "", |figure, _| {
        *figure = Figure::Many(ShapeKind::MultiPoint, figure.vertices().map(|vertex| (*vertex).into()).collect());
        Ok(())
    });
    add_edit(functions, "st_boundingdiagonal", ", bool?", |figure, args| {
        let mut corners = figure.extent();
        if let Some([low, high]) = corners.as_mut().filter(|_| !args.get(1).is_some_and(Value::bool)) {
            *low = Vertex::of(low.ordinates().map(real_below));
            *high = Vertex::of(high.ordinates().map(|ordinate| -real_below(-ordinate)));
        }
        *figure = Figure::Line(corners.map(Vec::from).unwrap_or_default());
        Ok(())
    });
}

/// The rings of polygons, and the places where an odd number of lines end.
fn boundary(figure: &Figure) -> Figure {
    match figure {
        Figure::Point(_) => Figure::Point(None),
        Figure::Many(ShapeKind::MultiPoint, _) => Figure::Many(ShapeKind::MultiPoint, Vec::new()),
        Figure::Line(_) | Figure::Many(ShapeKind::MultiLineString, _) => {
            let mut ends = indexmap::IndexMap::new();
            for end in figure.paths().into_iter().flat_map(|line| [line[0], line[line.len() - 1]]) {
                ends.entry((key(end.coord()), end.z.to_bits())).or_insert((end, 0)).1 += 1;
            }
            let odd = ends.into_values().filter(|(_, count)| count % 2 == 1);
            Figure::Many(ShapeKind::MultiPoint, odd.map(|(end, _)| end.into()).collect())
        }
        Figure::Polygon(rings) => Figure::simplest(rings.iter().cloned().map(Figure::Line).collect())
            .unwrap_or(Figure::Many(ShapeKind::MultiLineString, Vec::new())),
        Figure::Many(_, parts) => {
            homogenized(Figure::Many(ShapeKind::GeometryCollection, parts.iter().map(boundary).collect()))
        }
    }
}

/// A figure with one part for each dimension that it has.
fn homogenized(figure: Figure) -> Figure {
    if figure.is_empty() {
        return if let Figure::Many(kind, _) = figure { Figure::Many(kind, Vec::new()) } else { figure };
    }
    let mut groups = [Vec::new(), Vec::new(), Vec::new()];
    for part in figure.into_simple().into_iter().filter(|part| !part.is_empty()) {
        groups[part.dimension()].push(part);
    }
    Figure::simplest(groups.into_iter().filter_map(Figure::simplest).collect()).unwrap_or(Figure::Point(None))
}

fn collections(functions: &mut FunctionRegistry) {
    let take = |figure: &mut Figure| std::mem::replace(figure, Figure::Point(None));
    add_edit(functions, "st_multi", "", move |figure, _| {
        if !matches!(figure, Figure::Many(..)) {
            let kind = MULTI_KINDS[figure.dimension()];
            *figure = Figure::Many(kind, Vec::from_iter(Some(take(figure)).filter(|part| !part.is_empty())));
        }
        Ok(())
    });
    // No geometry has curves, but tile servers call this on all.
    add_edit(functions, "st_curvetoline", "", |_, _| Ok(()));
    add_edit(functions, "st_forcecollection", "", move |figure, _| {
        let parts = match take(figure) {
            Figure::Many(_, parts) => parts,
            simple => vec![simple],
        };
        *figure = Figure::Many(ShapeKind::GeometryCollection, parts);
        Ok(())
    });
    add_edit(functions, "st_collectionhomogenize", "", move |figure, _| {
        *figure = homogenized(take(figure));
        Ok(())
    });
    add_edit(functions, "st_collectionextract", ", int4?", move |figure, args| {
        let dimension = match args.get(1).map_or(0, Value::int) {
            0 if figure.is_empty() => return Ok(()),
            0 => figure.dimension(),
            kind @ 1..=3 => kind as usize - 1,
            _ => bail!(InvalidParameterValue, "ST_CollectionExtract takes 1 for points, 2 for lines or 3 for polygons"),
        };
        *figure = match take(figure) {
            many @ Figure::Many(..) => {
                let parts = many.into_simple().into_iter();
                let parts = parts.filter(|part| part.dimension() == dimension && !part.is_empty());
                Figure::Many(MULTI_KINDS[dimension], parts.collect())
            }
            simple if simple.dimension() == dimension => simple,
            _ => Figure::empty(dimension),
        };
        Ok(())
    });
}

fn dump_type(_: &[Type], _: &[Argument]) -> Type {
    let fields = [("path".to_owned(), Type::array_of(Type::Int4)), ("geom".to_owned(), Type::GEOMETRY)];
    Type::array_of(Type::Record(fields.into()))
}

/// Adds the rows of a point, a line or a polygon.
type Dump = fn(&Figure, &mut Rows);

/// The rows of a dump, and the path to the part that is next.
struct Rows {
    frame: Frame,
    path: Vec<usize>,
    rows: Vec<Value<'static>>,
}

impl Rows {
    fn walk(&mut self, figure: &Figure, dump: Dump) {
        let Figure::Many(_, parts) = figure else { return dump(figure, self) };
        for (position, part) in parts.iter().enumerate() {
            self.path.push(position + 1);
            self.walk(part, dump);
            self.path.pop();
        }
    }

    fn add(&mut self, steps: impl IntoIterator<Item = usize>, part: &Figure) {
        let path = self.path.iter().copied().chain(steps).map(|step| step as i64).collect();
        self.rows.push(Value::Array(vec![path, self.frame.value(part)]));
    }

    /// Adds a row for each run of so many vertices.
    fn add_runs(&mut self, figure: &Figure, length: usize, part: fn(&[Vertex]) -> Figure) {
        for (ring, path) in figure.paths().into_iter().enumerate() {
            let ring = matches!(figure, Figure::Polygon(_)).then_some(ring + 1);
            for (position, run) in path.windows(length).enumerate() {
                self.add(ring.into_iter().chain([position + 1]), &part(run));
            }
        }
    }
}

fn dump_parts(figure: &Figure, rows: &mut Rows) {
    rows.add([], figure);
}

fn dump_points(figure: &Figure, rows: &mut Rows) {
    rows.add_runs(figure, 1, |run| run[0].into());
}

fn dump_segments(figure: &Figure, rows: &mut Rows) {
    rows.add_runs(figure, 2, |run| Figure::Line(run.to_vec()));
}

fn dump_rings(figure: &Figure, rows: &mut Rows) {
    for (position, ring) in figure.paths().into_iter().enumerate() {
        rows.add([position], &Figure::Polygon(vec![ring.to_vec()]));
    }
}
