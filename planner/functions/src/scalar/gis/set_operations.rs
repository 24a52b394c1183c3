//! Intersections, unions and differences of any two geometries, and the functions that cut one into pieces.
//!
//! Areas are left to [`Area`]. Lines are cut wherever they meet anything, and each piece is kept or dropped whole.

use std::cell::{Cell, OnceCell};

use foldhash::{HashMap, HashSet};
use geo::indexed::IntervalTreeMultiPolygon;
use geo::line_intersection::LineIntersection;
use geo::{Contains, Coord, Geometry, Intersects, MultiPolygon};
use i_overlay::core::overlay_rule::OverlayRule;
use stardb_storage::ShapeKind;
use stardb_storage::space::{Overlap, Rect, Shape, WGS84};
use stardb_types::value::Value;
use stardb_types::value::geometry::rectangle;
use stardb_types::{Error, Result, bail};

use super::edges::{Edge, Edges, Key, key, places};
use super::editing::start_at;
use super::figure::{Figure, Path, Vertex, check_finite, read_planar};
use crate::function::{Args, FunctionRegistry};
use crate::scalar::overlay::Area;
use crate::scalar::postgis::{bounds, value};
use crate::scalar::projection::Plane;

/// After so many places an area gets an index.
const UNINDEXED_PLACES: usize = 16;
const MAX_SUBDIVISIONS: usize = 50;

pub(super) fn register(functions: &mut FunctionRegistry) {
    for (name, rule) in [
        ("st_intersection", OverlayRule::Intersect),
        ("st_union", OverlayRule::Union),
        ("st_difference", OverlayRule::Difference),
        ("st_symdifference", OverlayRule::Xor),
    ] {
        functions.add(name, "geometry, geometry -> geometry", move |args| {
            let (first, second) = (args.shape(0)?, args.shape(1)?);
            Shape::check_srids(first.effective_srid(), second.effective_srid())?;
            let given = match (bounds(&first.geometry), bounds(&second.geometry), rule) {
                (_, None, OverlayRule::Intersect) | (None, _, OverlayRule::Union | OverlayRule::Xor) => second,
                (None, _, _) | (_, None, _) => first,
                _ => return value(overlay(&operand(args, 0)?, &operand(args, 1)?, rule).geometry(), first.srid),
            };
            Ok(given.encode().into())
        });
    }
    functions.add("st_intersection", "geography, geography -> geography", |args| {
        let pair = [operand(args, 0)?, operand(args, 1)?];
        if let Some(empty) = pair.iter().rfind(|geometry| bounds(geometry).is_none()) {
            return value(empty.clone(), WGS84);
        }
        let plane = Plane::for_geography(&Geometry::GeometryCollection(pair.iter().cloned().collect()))?;
        let shared = overlay(&plane.project(&pair[0])?, &plane.project(&pair[1])?, OverlayRule::Intersect);
        value(if shared.is_empty() { shared.geometry() } else { plane.unproject(&shared.geometry())? }, WGS84)
    });
    functions.add("st_union", "geometry[] -> geometry", union_of_all);
    functions.add("st_unaryunion", "geometry -> geometry", |args| {
        value(dissolved(&operand(args, 0)?).geometry(), args.shape(0)?.srid)
    });
    functions.add("st_split", "geometry, geometry -> geometry", split);
    functions.add("st_linemerge", "geometry -> geometry", |args| {
        if bounds(&args.shape(0)?.geometry).is_none() {
            return Ok(args[0].clone().into_owned());
        }
        let merged = merge_lines(Parts::of(&operand(args, 0)?).lines);
        let merged = Figure::simplest(merged).unwrap_or(Figure::Many(ShapeKind::GeometryCollection, Vec::new()));
        value(merged.geometry(), args.shape(0)?.srid)
    });
    let subdivided = |args: &Args| {
        let most = args.get(1).map_or(256, Value::int);
        if most < 5 {
            bail!(InvalidParameterValue, "a piece must be allowed at least 5 vertices");
        }
        let (srid, mut pieces) = (args.shape(0)?.srid, Vec::new());
        subdivide(Figure::of(&operand(args, 0)?), most as usize, 0, &mut pieces);
        pieces.iter().map(|piece| value(piece.geometry(), srid)).collect()
    };
    functions.add("st_subdivide", "geometry, int4? -> geometry[]", subdivided).returns_set();
}

fn refuse_heights(shape: &Shape) -> Result<()> {
    match shape.dimensions.has_z {
        true => Err(Error::unsupported("an overlay of a geometry with Z").hint("Use ST_Force2D first.")),
        false => Ok(()),
    }
}

fn operand(args: &Args, position: usize) -> Result<Geometry> {
    refuse_heights(&args.shape(position)?)?;
    Ok(read_planar(args, position)?.geometry)
}

fn union_of_all(args: &Args) -> Result<Value<'static>> {
    let given = args[0].elements().iter().filter(|shape| !shape.is_null());
    let mut shapes = given.map(|shape| Shape::decode(shape.bytes())).collect::<Result<Vec<_>, _>>()?;
    let Some((srid, effective)) = shapes.first().map(|first| (first.srid, first.effective_srid())) else {
        return Ok(Value::Null);
    };
    shapes.iter().try_for_each(|shape| Shape::check_srids(effective, shape.effective_srid()))?;
    if shapes.len() == 1 || shapes.iter().all(|shape| bounds(&shape.geometry).is_none()) {
        return Ok(shapes.iter().max_by_key(|shape| shape.kind() as u8).map(Shape::encode).into());
    }
    shapes.retain(|shape| bounds(&shape.geometry).is_some());
    shapes.iter().try_for_each(|shape| refuse_heights(shape).and(check_finite(&shape.geometry)))?;
    let all = Geometry::GeometryCollection(shapes.into_iter().map(|shape| shape.geometry).collect());
    value(dissolved(&all).geometry(), srid)
}

fn coords(path: &[Vertex]) -> Vec<Coord> {
    let mut coords = Vec::from_iter(path.iter().map(Vertex::coord));
    coords.dedup();
    coords
}

fn line(coords: impl IntoIterator<Item = Coord>) -> Figure {
    Figure::Line(coords.into_iter().map(Vertex::from).collect())
}

/// A geometry by dimension. Its polygons do not overlap, and have their insides to the right of their rings.
#[derive(Default)]
struct Parts {
    points: Vec<Coord>,
    lines: Vec<Vec<Coord>>,
    polygons: Vec<geo::Polygon>,
}

impl Parts {
    fn of(geometry: &Geometry) -> Self {
        let mut parts = Self::default();
        for mut part in Figure::of(geometry).into_simple().into_iter().filter(|part| !part.is_empty()) {
            part.orient(true);
            match &part {
                Figure::Polygon(_) => parts.polygons.extend(geo::Polygon::try_from(part.geometry())),
                _ => match coords(part.paths()[0]) {
                    path if path.len() == 1 => parts.points.extend(path),
                    path => parts.lines.push(path),
                },
            }
        }
        if matches!(geometry, Geometry::GeometryCollection(_)) {
            parts.dissolve_polygons();
        }
        parts
    }

    fn dissolve_polygons(&mut self) {
        if self.polygons.len() > 1 {
            let united = in_order(Area::united(&mut Vec::from_iter(&self.polygons)), &[self]);
            self.polygons = united.iter().filter_map(|polygon| polygon.geometry().try_into().ok()).collect();
        }
    }

    fn rings(&self) -> impl Iterator<Item = &[Coord]> {
        let rings =
            self.polygons.iter().flat_map(|polygon| [polygon.exterior()].into_iter().chain(polygon.interiors()));
        rings.map(|ring| &ring.0[..])
    }
}

/// The polygons of an area. As in PostGIS, each ring starts at its vertex that came first after the start of a given ring.
fn in_order(area: Area, given: &[&Parts]) -> Vec<Figure> {
    let mut ranks = HashMap::default();
    for vertex in given.iter().flat_map(|parts| parts.rings()).flat_map(|ring| &ring[1..]) {
        let next = ranks.len();
        ranks.entry(key(*vertex)).or_insert(next);
    }
    let rank = |vertex: &Vertex| ranks.get(&key(vertex.coord())).copied().unwrap_or(usize::MAX);
    let mut figure = Figure::of(&area.into_geometry());
    figure.edit_paths(|ring, _| {
        let first = (0..ring.len() - 1).min_by_key(|position| rank(&ring[*position]));
        start_at(ring, first.unwrap_or(0));
    });
    let mut polygons = figure.into_simple();
    polygons.retain(|polygon| !polygon.is_empty());
    polygons.sort_by_cached_key(|polygon| polygon.vertices().next().map(rank));
    polygons
}

/// Answers whether a place is on a geometry.
struct Cover<'a> {
    parts: &'a Parts,
    rings: OnceCell<Edges<'a>>,
    lines: OnceCell<Edges<'a>>,
    points: HashSet<Key>,
    insides: OnceCell<IntervalTreeMultiPolygon<f64>>,
    asked: Cell<usize>,
}

impl<'a> Cover<'a> {
    fn new(parts: &'a Parts) -> Self {
        let points = parts.points.iter().copied().map(key).collect();
        Self {
            parts,
            points,
            rings: OnceCell::new(),
            lines: OnceCell::new(),
            insides: OnceCell::new(),
            asked: 0.into(),
        }
    }

    fn rings(&self) -> &Edges<'a> {
        self.rings.get_or_init(|| Edges::new(self.parts.rings().collect()))
    }

    fn lines(&self) -> &Edges<'a> {
        self.lines.get_or_init(|| Edges::new(self.parts.lines.iter().map(Vec::as_slice).collect()))
    }

    fn area_has(&self, place: Coord) -> bool {
        let polygons = &self.parts.polygons;
        if polygons.is_empty() || self.asked.replace(self.asked.get() + 1) < UNINDEXED_PLACES {
            return polygons.iter().any(|polygon| polygon.intersects(&place));
        }
        self.insides.get_or_init(|| IntervalTreeMultiPolygon::new(&MultiPolygon(polygons.clone()))).contains(&place)
            || self.rings().has(place)
    }

    fn has(&self, place: Coord) -> bool {
        self.points.contains(&key(place)) || self.area_has(place) || self.lines().has(place)
    }
}

/// Where the edges of one index are cut: the path, the edge and the place.
type Cuts = Vec<(usize, usize, Coord)>;

fn cut(cuts: &mut Cuts, edge: &Edge, meeting: LineIntersection<f64>) {
    cuts.extend(places(meeting).map(|place| (edge.path, edge.position, place)));
}

/// The paths of an index, in pieces from cut to cut.
fn pieces(edges: &Edges, mut cuts: Cuts) -> Vec<Vec<Coord>> {
    let along = |(path, position, place): &(usize, usize, Coord)| {
        let offset = *place - edges.paths[*path][*position];
        offset.x.abs() + offset.y.abs()
    };
    cuts.sort_by(|own, other| {
        (own.0, own.1).cmp(&(other.0, other.1)).then_with(|| along(own).total_cmp(&along(other)))
    });
    let mut cuts = cuts.into_iter().peekable();
    let mut pieces = Vec::new();
    for (number, path) in edges.paths.iter().enumerate() {
        let mut piece = vec![path[0]];
        for (position, end) in path[1..].iter().enumerate() {
            while let Some((.., place)) = cuts.next_if(|cut| (cut.0, cut.1) == (number, position)) {
                piece.extend((piece.last() != Some(&place)).then_some(place));
                if piece.len() > 1 {
                    pieces.push(std::mem::replace(&mut piece, vec![place]));
                }
            }
            piece.extend((piece.last() != Some(end)).then_some(*end));
        }
        pieces.extend(Some(piece).filter(|piece| piece.len() > 1));
    }
    pieces
}

/// The same for an edge in either direction.
fn edge_key(from: Coord, to: Coord) -> [Key; 2] {
    [key(from).min(key(to)), key(from).max(key(to))]
}

/// The lines of two geometries in pieces that meet only at their ends, and the places where the two only touch.
struct Network {
    /// The pieces of each geometry's lines.
    lines: [Vec<Vec<Coord>>; 2],
    /// The edges that each geometry's rings share with a line.
    on_rings: [HashSet<[Key; 2]>; 2],
    meetings: Vec<Coord>,
}

impl Network {
    fn new(covers: &[Cover; 2]) -> Self {
        let mut cuts = [Cuts::new(), Cuts::new()];
        let mut meetings = Vec::new();
        let mut shared = [Cuts::new(), Cuts::new()];
        for (own, other) in [(0, 0), (1, 1), (0, 1)] {
            covers[own].lines().meetings(covers[other].lines(), |first, second, meeting| {
                cut(&mut cuts[own], first, meeting);
                cut(&mut cuts[other], second, meeting);
                meetings.extend(places(meeting).filter(|_| own != other));
            });
        }
        for (own, other) in
            [(0, 0), (0, 1), (1, 0), (1, 1)].into_iter().filter(|(own, _)| !covers[*own].parts.lines.is_empty())
        {
            covers[own].lines().meetings(covers[other].rings(), |line, ring, meeting| {
                cut(&mut cuts[own], line, meeting);
                cut(&mut shared[other], ring, meeting);
                meetings.extend(places(meeting).filter(|_| own != other));
            });
        }
        let on_rings = [0, 1].map(|side| match std::mem::take(&mut shared[side]) {
            cuts if cuts.is_empty() => HashSet::default(),
            cuts => {
                let pieces = pieces(covers[side].rings(), cuts).into_iter().filter(|piece| piece.len() == 2);
                pieces.map(|piece| edge_key(piece[0], piece[1])).collect()
            }
        });
        Self {
            lines: [0, 1].map(|side| pieces(covers[side].lines(), std::mem::take(&mut cuts[side]))),
            on_rings,
            meetings,
        }
    }

    /// The pieces that a rule keeps, each once, without those that an area of the result covers.
    fn kept(self, covers: &[Cover; 2], rule: OverlayRule) -> Vec<Vec<Coord>> {
        let first_edge = |piece: &[Coord]| edge_key(piece[0], piece[1]);
        let edges =
            self.lines.each_ref().map(|pieces| HashSet::from_iter(pieces.iter().map(|piece| first_edge(piece))));
        let mut seen = HashSet::default();
        let is_kept = |piece: &Vec<Coord>| {
            let edge = first_edge(piece);
            let middle = if piece.len() > 2 { piece[piece.len() / 2] } else { (piece[0] + piece[1]) / 2.0 };
            let in_area = [0, 1].map(|side| self.on_rings[side].contains(&edge) || covers[side].area_has(middle));
            let on = [0, 1].map(|side| in_area[side] || edges[side].contains(&edge));
            let is_kept = match rule {
                OverlayRule::Intersect => on == [true; 2] && in_area != [true; 2],
                OverlayRule::Difference => !on[1] && !in_area[0],
                OverlayRule::Xor => on[0] != on[1] && in_area == [false; 2],
                _ => in_area == [false; 2],
            };
            is_kept && seen.insert(edge)
        };
        self.lines.into_iter().flatten().filter(is_kept).collect()
    }
}

/// Adds the edges and the places where two areas may touch without overlapping.
fn touches(covers: &[Cover; 2], lines: &mut Vec<Vec<Coord>>, meetings: &mut Vec<Coord>) {
    let mut shared = Vec::new();
    covers[0].rings().meetings(covers[1].rings(), |own, other, meeting| {
        let (own_way, other_way) = (own.line.delta(), other.line.delta());
        let runs_with = |way: Coord| own_way.x * way.x + own_way.y * way.y > 0.0;
        match meeting {
            LineIntersection::SinglePoint { is_proper: true, .. } => {}
            LineIntersection::Collinear { intersection: edge } if edge.start != edge.end && !runs_with(other_way) => {
                let ends = if runs_with(edge.delta()) { [edge.start, edge.end] } else { [edge.end, edge.start] };
                shared.push(((own.path, own.position), ends));
            }
            _ => meetings.extend(places(meeting)),
        }
    });
    shared.sort_by_key(|(edge, _)| *edge);
    lines.extend(shared.into_iter().map(|(_, ends)| ends.to_vec()));
}

fn overlay_of_parts(parts: [&Parts; 2], rule: OverlayRule) -> Vec<Figure> {
    let covers = parts.map(Cover::new);
    let [first, second] = parts.map(|parts| &parts.polygons);
    let mut polygons = match rule {
        OverlayRule::Intersect if first.is_empty() || second.is_empty() => Vec::new(),
        OverlayRule::Difference if first.is_empty() => Vec::new(),
        _ if first.is_empty() || second.is_empty() => {
            first.iter().chain(second).map(|polygon| Figure::of(&polygon.clone().into())).collect()
        }
        _ => in_order(Area::of_polygons(first, second, rule), &parts),
    };
    let mut network = Network::new(&covers);
    let mut meetings = std::mem::take(&mut network.meetings);
    let mut lines = network.kept(&covers, rule);
    let mut points = Vec::from_iter(parts.iter().flat_map(|parts| &parts.points).copied());
    points.retain(|point| match rule {
        OverlayRule::Intersect => covers.iter().all(|cover| cover.has(*point)),
        OverlayRule::Difference => !covers[1].has(*point),
        OverlayRule::Xor => covers[0].has(*point) != covers[1].has(*point),
        _ => true,
    });
    if rule == OverlayRule::Intersect {
        if !first.is_empty() && !second.is_empty() {
            touches(&covers, &mut lines, &mut meetings);
        }
        points.append(&mut meetings);
    }
    points.sort_by(|own, other| own.x.total_cmp(&other.x).then(own.y.total_cmp(&other.y)));
    points.dedup();
    let mut result = Parts { lines, ..Parts::default() };
    if !points.is_empty() {
        result.polygons = polygons.iter().filter_map(|polygon| polygon.geometry().try_into().ok()).collect();
        let cover = Cover::new(&result);
        points.retain(|point| !cover.has(*point));
    }
    polygons.extend(result.lines.into_iter().map(line));
    polygons.extend(points.into_iter().map(|point| Figure::from(Vertex::from(point))));
    polygons
}

/// Of two geometries that have finite coordinates.
pub(super) fn overlay(first: &Geometry, second: &Geometry, rule: OverlayRule) -> Figure {
    let [own, other] = [first, second].map(|geometry| geo::HasDimensions::dimensions(geometry) as usize);
    let empty = Figure::empty(
        match rule {
            OverlayRule::Intersect => own.min(other),
            OverlayRule::Difference => own,
            _ => own.max(other),
        }
        .saturating_sub(1),
    );
    let are_apart =
        bounds(first).zip(bounds(second)).is_none_or(|(own, other)| own.overlap(&other) == Overlap::Outside);
    if are_apart && rule == OverlayRule::Intersect {
        return empty;
    }
    Figure::simplest(overlay_of_parts([&Parts::of(first), &Parts::of(second)], rule)).unwrap_or(empty)
}

/// The union of a geometry's own parts.
pub(super) fn dissolved(geometry: &Geometry) -> Figure {
    let mut parts = Parts::of(geometry);
    if matches!(geometry, Geometry::MultiPolygon(_)) {
        parts.dissolve_polygons();
    }
    let united = overlay_of_parts([&parts, &Parts::default()], OverlayRule::Union);
    Figure::simplest(united).unwrap_or_else(|| Figure::of(geometry))
}

fn split(args: &Args) -> Result<Value<'static>> {
    let Shape { srid, dimensions, .. } = args.shape(0)?;
    if dimensions.has_m {
        return Err(Error::unsupported("ST_Split of a geometry with M").hint("Use ST_LineSubstring."));
    }
    Shape::check_srids(args.shape(0)?.effective_srid(), args.shape(1)?.effective_srid())?;
    let blade = Parts::of(&operand(args, 1)?);
    let blades = Edges::new(blade.lines.iter().map(Vec::as_slice).chain(blade.rings()).collect());
    let mut parts = Vec::new();
    for part in Figure::of(&operand(args, 0)?).into_simple() {
        match part {
            Figure::Line(path) => parts.extend(split_line(path, &blades, &blade.points)?),
            Figure::Polygon(_) if blade.points.is_empty() && blade.polygons.is_empty() => {
                let own = Parts::of(&part.geometry());
                parts.extend(in_order(Area::sliced(&own.polygons, &blade.lines), &[&own]));
            }
            _ => bail!(InvalidParameterValue, "ST_Split cuts a line by anything, and a polygon by lines"),
        }
    }
    value(Figure::Many(ShapeKind::GeometryCollection, parts).geometry(), srid)
}

fn split_line(path: Path, blades: &Edges, points: &[Coord]) -> Result<Vec<Figure>> {
    let places = coords(&path);
    if places.len() < 2 {
        return Ok(vec![Figure::Line(path)]);
    }
    let edges = Edges::new(vec![&places]);
    let mut cuts = Cuts::new();
    let mut runs_along = false;
    edges.meetings(blades, |edge, _, meeting| {
        runs_along |=
            matches!(meeting, LineIntersection::Collinear { intersection } if intersection.start != intersection.end);
        cut(&mut cuts, edge, meeting);
    });
    if runs_along {
        bail!(InvalidParameterValue, "the blade runs along the line that it is to split");
    }
    for point in points {
        let on = edges
            .near(std::slice::from_ref(point))
            .filter(|edge| geo::Distance::distance(&geo::Euclidean, *point, &edge.line) == 0.0);
        cuts.extend(on.map(|edge| (edge.path, edge.position, *point)));
    }
    Ok(pieces(&edges, cuts).into_iter().map(line).collect())
}

/// Joins lines at the places where just two end. A joined line runs the way that most of its parts do.
fn merge_lines(lines: Vec<Vec<Coord>>) -> Vec<Figure> {
    let end = |(number, is_start): (usize, bool)| lines[number][if is_start { 0 } else { lines[number].len() - 1 }];
    let mut ends = Vec::from_iter((0..lines.len()).flat_map(|number| [(number, true), (number, false)]));
    let mut at = HashMap::<Key, Vec<(usize, bool)>>::default();
    ends.iter().for_each(|own| at.entry(key(end(*own))).or_default().push(*own));
    let is_joint = |own: (usize, bool)| at[&key(end(own))].len() == 2;
    ends.sort_by(|own, other| {
        let (a, b) = (end(*own), end(*other));
        is_joint(*own).cmp(&is_joint(*other)).then(a.x.total_cmp(&b.x)).then(a.y.total_cmp(&b.y))
    });
    let mut is_used = vec![false; lines.len()];
    let mut merged = Vec::new();
    for start in ends {
        let (mut path, mut forwards) = (vec![end(start)], 0);
        let mut next = Some(start);
        while let Some((number, is_start)) = next.filter(|(number, _)| !is_used[*number]) {
            is_used[number] = true;
            match is_start {
                true => path.extend(&lines[number][1..]),
                false => path.extend(lines[number].iter().rev().skip(1)),
            }
            forwards += if is_start { 1 } else { -1 };
            let far = (number, !is_start);
            next = at[&key(end(far))].iter().copied().find(|other| is_joint(far) && *other != far);
        }
        if forwards < 0 {
            path.reverse();
        }
        merged.extend((path.len() > 1).then(|| line(path)));
    }
    merged
}

/// Halves a figure across its longer side until each piece has few vertices. A polygon is cut through a vertex.
fn subdivide(figure: Figure, most: usize, depth: usize, pieces: &mut Vec<Figure>) {
    let geometry = figure.geometry();
    let Some(rect) = bounds(&geometry) else { return };
    let dimension = figure.dimension();
    if matches!(figure, Figure::Many(..)) && dimension > 0 {
        let parts = figure.into_simple().into_iter().filter(|part| part.dimension() == dimension);
        return parts.for_each(|part| subdivide(part, most, depth, pieces));
    } else if figure.vertices().count() <= most || depth > MAX_SUBDIVISIONS {
        return pieces.push(figure);
    }
    let is_tall = rect.east - rect.west <= rect.north - rect.south;
    let (low, high) = if is_tall { (rect.south, rect.north) } else { (rect.west, rect.east) };
    let centre = low.midpoint(high);
    let sides = figure.vertices().filter(|_| dimension == 2).map(|vertex| if is_tall { vertex.y } else { vertex.x });
    let pivot = sides.min_by(|own, other| (own - centre).abs().total_cmp(&(other - centre).abs()));
    let pivot = pivot.filter(|pivot| low < *pivot && *pivot < high).unwrap_or(centre);
    let margin = high - low + 1.0;
    let whole = Rect {
        west: rect.west - margin,
        south: rect.south - margin,
        east: rect.east + margin,
        north: rect.north + margin,
    };
    let half = rectangle(&if is_tall { Rect { north: pivot, ..whole } } else { Rect { east: pivot, ..whole } }).into();
    for rule in [OverlayRule::Intersect, OverlayRule::Difference] {
        let mut piece = overlay(&geometry, &half, rule);
        if piece.dimension() == dimension {
            super::simplify::simplify(&mut piece, 0.0, true);
            subdivide(piece, most, depth + 1, pieces);
        }
    }
}

/// Whether all that a geometry has outside of another is within the error of rounding from it, for coordinates near 1.
pub(super) fn is_nearly_within(geometry: &Geometry, other: &Geometry) -> bool {
    let outside = overlay(geometry, other, OverlayRule::Difference);
    let is_near =
        |place: Vertex| geo::Distance::distance(&geo::Euclidean, &Geometry::Point(place.coord().into()), other) < 1e-14;
    let middles =
        outside.paths().into_iter().flat_map(<[Vertex]>::array_windows).map(|[from, to]| from.towards(to, 0.5));
    outside.vertices().copied().chain(middles).all(is_near) && geo::Area::unsigned_area(&outside.geometry()) < 1e-14
}
