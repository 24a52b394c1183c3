//! The functions that cut a geometry into pieces, and ST_LineMerge, which joins pieces of lines.

use std::collections::BTreeMap;

use foldhash::HashMap;
use geo::Coord;
use geo::line_intersection::LineIntersection;
use i_overlay::core::overlay_rule::OverlayRule;
use stardb_storage::ShapeKind;
use stardb_storage::space::edges::{Edges, Key, key};
use stardb_storage::space::{Rect, Shape};
use stardb_types::value::Value;
use stardb_types::value::geometry::rectangle;
use stardb_types::{Error, Result, bail};

use super::figure::{Figure, Path, Vertex};
use super::noding::{Cuts, Parts, cut, pieces};
use super::plain_overlay::plain_split;
use super::set_operations::{operand, overlay, parts_of};
use super::values::frame_of;
use crate::function::{Args, FunctionRegistry};
use crate::scalar::overlay::{Area, in_order, rings_of, without_repeats};
use crate::scalar::postgis::bounds;

const MAX_SUBDIVISIONS: usize = 50;

pub(super) fn register(functions: &mut FunctionRegistry) {
    functions.add("st_split", "geometry, geometry -> geometry", split);
    functions.add("st_linemerge", "geometry -> geometry", |args| {
        if bounds(&args.shape(0)?.geometry).is_none() {
            return Ok(args[0].clone().into_owned());
        }
        let merged = merge_lines(Parts::of(&operand(args, 0)?).lines);
        let merged = Figure::simplest(merged).unwrap_or(Figure::Many(ShapeKind::GeometryCollection, Vec::new()));
        Ok(frame_of(args, 0)?.flat().value(&merged))
    });
    let subdivided = |args: &Args| {
        let most = args.get(1).map_or(256, Value::int);
        if most < 5 {
            bail!(InvalidParameterValue, "a piece must be allowed at least 5 vertices");
        }
        let (frame, mut pieces) = (frame_of(args, 0)?.flat(), Vec::new());
        subdivide(Figure::of(&operand(args, 0)?), most as usize, 0, &mut pieces);
        Ok(pieces.iter().map(|piece| frame.value(piece)).collect())
    };
    functions.add("st_subdivide", "geometry, int4? -> geometry[]", subdivided).returns_set();
}

fn split(args: &Args) -> Result<Value<'static>> {
    let frame = frame_of(args, 0)?;
    if frame.dimensions.has_m {
        return Err(Error::unsupported("ST_Split of a geometry with M").hint("Use ST_LineSubstring."));
    }
    Shape::check_srids(frame.effective_srid(), frame_of(args, 1)?.effective_srid())?;
    let blade = parts_of(&operand(args, 1)?);
    let blades = Edges::new(blade.lines.iter().map(Vec::as_slice).chain(rings_of(&blade.polygons)).collect());
    let mut parts = Vec::new();
    for part in Figure::of(&operand(args, 0)?).into_simple() {
        match part {
            Figure::Line(path) => parts.extend(split_line(path, &blades, &blade.points)?),
            Figure::Polygon(_) if blade.points.is_empty() && blade.polygons.is_empty() => {
                let own = Parts::of(&part.geometry());
                let pieces = plain_split(&blades, &Edges::new(rings_of(&own.polygons).collect()));
                let pieces = pieces.unwrap_or_else(|| Area::sliced(&own.polygons, &blade.lines).into_polygons());
                let pieces = in_order(pieces, own.after_starts());
                parts.extend(pieces.into_iter().map(|piece| Figure::of(&piece.into())));
            }
            _ => bail!(InvalidParameterValue, "ST_Split cuts a line by anything, and a polygon by lines"),
        }
    }
    Ok(frame.value(&Figure::Many(ShapeKind::GeometryCollection, parts)))
}

fn split_line(path: Path, blades: &Edges, points: &[Coord]) -> Result<Vec<Figure>> {
    let places = without_repeats(&Vec::from_iter(path.iter().map(Vertex::coord)));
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
    Ok(in_order_of_cuts(pieces(&edges.paths, cuts), points).into_iter().map(Figure::through).collect())
}

/// The pieces of a line in the order that PostGIS leaves them in. For each point in turn, the part after it takes the place of
/// the part that it cuts, and the part before it goes to the end. Fewer than two points leave them in the line's order.
fn in_order_of_cuts(pieces: Vec<Vec<Coord>>, points: &[Coord]) -> Vec<Vec<Coord>> {
    let starts = HashMap::from_iter(pieces.iter().enumerate().skip(1).map(|(number, piece)| (key(piece[0]), number)));
    // The place of each part, by its first piece.
    let mut places = BTreeMap::from([(0, 0)]);
    for &start in points.iter().filter(|_| points.len() > 1).filter_map(|point| starts.get(&key(*point))) {
        let end = places.len();
        if let Some((_, place)) = places.range_mut(..=start).next_back().filter(|(first, _)| **first != start) {
            let place = std::mem::replace(place, end);
            places.insert(start, place);
        }
    }
    let mut pieces = Vec::from_iter(pieces.into_iter().enumerate());
    pieces.sort_by_key(|(number, _)| places.range(..=number).next_back().map(|(_, place)| *place));
    pieces.into_iter().map(|(_, piece)| piece).collect()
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
        merged.extend((path.len() > 1).then(|| Figure::through(path)));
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
