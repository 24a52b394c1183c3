//! Intersections, unions and differences of any two geometries.
//!
//! Areas are left to [`plain_overlay`] and to [`Area`]. Lines are cut wherever they meet anything, and each piece is kept or dropped whole.

use geo::line_intersection::LineIntersection;
use geo::{Coord, Geometry, Polygon};
use i_overlay::core::overlay_rule::OverlayRule;
use stardb_storage::Dimensions;
use stardb_storage::space::edges::places;
use stardb_storage::space::{Overlap, Rect, Shape, WGS84};
use stardb_types::value::Value;
use stardb_types::{Error, Result};

use super::figure::{Figure, Vertex};
use super::noding::{Cover, Network, Parts, add_nodes};
use super::plain_overlay::plain_overlay;
use super::values::{Frame, check_finite, frame_of, read_planar};
use crate::function::{Args, FunctionRegistry};
use crate::scalar::overlay::{Area, in_order};
use crate::scalar::postgis::{bounds, value};
use crate::scalar::projection::Plane;

pub(super) fn register(functions: &mut FunctionRegistry) {
    for (name, rule) in [
        ("st_intersection", OverlayRule::Intersect),
        ("st_union", OverlayRule::Union),
        ("st_difference", OverlayRule::Difference),
        ("st_symdifference", OverlayRule::Xor),
    ] {
        functions.add(name, "geometry, geometry -> geometry", move |args| {
            let (first, second) = (read_planar(args, 0)?, read_planar(args, 1)?);
            Shape::check_srids(first.effective_srid(), second.effective_srid())?;
            let given = match (bounds(&first.geometry), bounds(&second.geometry), rule) {
                (_, None, OverlayRule::Intersect) | (None, _, OverlayRule::Union | OverlayRule::Xor) => 1,
                (None, _, _) | (_, None, _) => 0,
                _ => {
                    (0..2).try_for_each(|position| refuse_heights(frame_of(args, position)?.dimensions))?;
                    return Ok(frame_of(args, 0)?.flat().value(&overlay(&first.geometry, &second.geometry, rule)));
                }
            };
            Ok(args[given].clone().into_owned())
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
        Ok(frame_of(args, 0)?.flat().value(&dissolved(&operand(args, 0)?)))
    });
}

fn refuse_heights(dimensions: Dimensions) -> Result<()> {
    match dimensions.has_z {
        true => Err(Error::unsupported("an overlay of a geometry with Z").hint("Use ST_Force2D first.")),
        false => Ok(()),
    }
}

pub(super) fn operand(args: &Args, position: usize) -> Result<Geometry> {
    refuse_heights(frame_of(args, position)?.dimensions)?;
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
    shapes.iter().try_for_each(|shape| refuse_heights(shape.dimensions).and(check_finite(&shape.geometry)))?;
    let all = Geometry::GeometryCollection(shapes.into_iter().map(|shape| shape.geometry).collect());
    Ok(Frame { srid, dimensions: Dimensions::XY }.value(&dissolved(&all)))
}

/// A geometry by dimension, with polygons that do not overlap.
pub(super) fn parts_of(geometry: &Geometry) -> Parts {
    let mut parts = Parts::of(geometry);
    if matches!(geometry, Geometry::GeometryCollection(_)) {
        dissolve_polygons(&mut parts);
    }
    parts
}

fn dissolve_polygons(parts: &mut Parts) {
    if parts.polygons.len() > 1 {
        let united = united(&mut Vec::from_iter(&parts.polygons));
        parts.polygons = in_order(united, parts.after_starts());
        parts.were_turned.clear();
    }
}

/// Unites neighbours first, so that the edges within a heap of polygons drop out early.
fn united(polygons: &mut [&Polygon]) -> Vec<Polygon> {
    if let [only] = polygons {
        return vec![Polygon::clone(only)];
    }
    let start = |polygon: &&Polygon| polygon.exterior()[0];
    let rect = Rect::around(polygons.iter().map(|polygon| start(polygon).x_y()));
    let is_wide = rect.east - rect.west > rect.north - rect.south;
    let along = |polygon: &&Polygon| if is_wide { start(polygon).x } else { start(polygon).y };
    let middle = polygons.len() / 2;
    polygons.select_nth_unstable_by(middle, |own, other| along(own).total_cmp(&along(other)));
    let (first, second) = polygons.split_at_mut(middle);
    let halves = [first, second].map(|half| Parts { polygons: united(half), ..Parts::default() });
    let by_sweep = || Area::of_polygons(&halves[0].polygons, &halves[1].polygons, OverlayRule::Union).into_polygons();
    plain_overlay(&halves.each_ref().map(Cover::new), OverlayRule::Union).unwrap_or_else(by_sweep)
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
                let runs_as_given = runs_with(edge.delta()) != covers[0].parts.were_turned.contains(&own.path);
                let ends = if runs_as_given { [edge.start, edge.end] } else { [edge.end, edge.start] };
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
    let given = || parts.iter().flat_map(|parts| parts.after_starts());
    let mut may_touch = false;
    let mut polygons = match rule {
        OverlayRule::Intersect if first.is_empty() || second.is_empty() => Vec::new(),
        OverlayRule::Difference if first.is_empty() => Vec::new(),
        _ if first.is_empty() || second.is_empty() => [&first[..], second].concat(),
        _ if let Some(polygons) = plain_overlay(&covers, rule) => in_order(polygons, given()),
        _ => {
            may_touch = true;
            in_order(Area::of_polygons(first, second, rule).into_polygons(), given())
        }
    };
    add_nodes(&mut polygons, &covers);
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
        if may_touch {
            touches(&covers, &mut lines, &mut meetings);
        }
        points.append(&mut meetings);
    }
    points.sort_by(|own, other| own.x.total_cmp(&other.x).then(own.y.total_cmp(&other.y)));
    points.dedup();
    let result = Parts { lines, polygons, ..Parts::default() };
    let cover = Cover::new(&result);
    points.retain(|point| !cover.has(*point));
    let polygons = result.polygons.into_iter().map(|polygon| Figure::of(&polygon.into()));
    let points = points.into_iter().map(|point| Figure::from(Vertex::from(point)));
    polygons.chain(result.lines.into_iter().map(Figure::through)).chain(points).collect()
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
    Figure::simplest(overlay_of_parts([&parts_of(first), &parts_of(second)], rule)).unwrap_or(empty)
}

/// The union of a geometry's own parts.
pub(super) fn dissolved(geometry: &Geometry) -> Figure {
    let mut parts = parts_of(geometry);
    if matches!(geometry, Geometry::MultiPolygon(_)) {
        dissolve_polygons(&mut parts);
    }
    let united = overlay_of_parts([&parts, &Parts::default()], OverlayRule::Union);
    Figure::simplest(united).unwrap_or_else(|| Figure::of(geometry))
}

/// Whether all that a geometry has outside of another is within the error of rounding from it, for coordinates near 1.
pub(super) fn is_nearly_within(geometry: &Geometry, other: &Geometry) -> bool {
    let boxes = bounds(geometry).zip(bounds(other));
    if boxes.is_none_or(|(own, other)| other.widened(1e-14).overlap(&own) != Overlap::Inside) {
        return false;
    }
    let outside = overlay(geometry, other, OverlayRule::Difference);
    let is_near =
        |place: Vertex| geo::Distance::distance(&geo::Euclidean, &Geometry::Point(place.coord().into()), other) < 1e-14;
    let middles =
        outside.paths().into_iter().flat_map(<[Vertex]>::array_windows).map(|[from, to]| from.towards(to, 0.5));
    outside.vertices().copied().chain(middles).all(is_near) && geo::Area::unsigned_area(&outside.geometry()) < 1e-14
}
