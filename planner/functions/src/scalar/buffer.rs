//! ST_Buffer.

use std::f64::consts::TAU;

use geo::winding_order::WindingOrder;
use geo::{Coord, CoordsIter, Geometry, LineString, Polygon, Winding};
use i_overlay::core::overlay_rule::OverlayRule;
use stardb_storage::space::edges::Edges;
use stardb_storage::space::{WGS84, crossings};
use stardb_types::value::Value;
use stardb_types::{Error, Result, bail};

use super::offset::{Cap, Join, Offset, Side};
use super::overlay::{Area, geometry_of, in_order, ring_of, twice_area, without_repeats};
use super::postgis::{bounds, value};
use super::projection::Plane;
use crate::function::{Args, FunctionRegistry};

const QUARTER_SEGMENTS: i64 = 8;
const MITRE_LIMIT: f64 = 5.0;
/// So many rings are joined in one step.
const RINGS_AT_ONCE: usize = 2;
/// Curves may cross this often and still be taken in one step.
const CROSSINGS_A_VERTEX: usize = 2;

pub(super) fn register(functions: &mut FunctionRegistry) {
    for style in ["int4?", "text"] {
        functions.add("st_buffer", &format!("geometry, float8, {style} -> geometry"), |args| {
            let shape = args.planar(0)?;
            value(buffer(&shape.geometry, args)?, shape.srid)
        });
    }
    for style in ["int4?", "text"] {
        functions.add("st_buffer", &format!("geography, float8, {style} -> geography"), geography_buffer);
    }
}

struct Style {
    quarter_segments: i64,
    cap: Cap,
    join: Join,
    /// The one side of a line that is buffered.
    side: Option<Side>,
}

impl Style {
    /// From a number of segments, or from words such as `endcap=flat join=mitre`.
    fn of(given: Option<&Value>) -> Result<Self> {
        let mut style = Self { quarter_segments: QUARTER_SEGMENTS, cap: Cap::Round, join: Join::Round, side: None };
        let mut limit = MITRE_LIMIT;
        match given {
            Some(Value::Text(words)) => words.split_whitespace().try_for_each(|word| style.set(word, &mut limit))?,
            Some(segments) => style.quarter_segments = segments.int(),
            None => {}
        }
        if let Join::Mitre(own) = &mut style.join {
            *own = limit;
        }
        Ok(Self { cap: if style.side.is_some() { Cap::Flat } else { style.cap }, ..style })
    }

    fn set(&mut self, word: &str, limit: &mut f64) -> Result<()> {
        match word.split_once('=').unwrap_or_default() {
            ("endcap", "round") => self.cap = Cap::Round,
            ("endcap", "flat" | "butt") => self.cap = Cap::Flat,
            ("endcap", "square") => self.cap = Cap::Square,
            ("join", "round") => self.join = Join::Round,
            ("join", "mitre" | "miter") => self.join = Join::Mitre(MITRE_LIMIT),
            ("join", "bevel") => self.join = Join::Bevel,
            ("side", "both") => self.side = None,
            ("side", "left") => self.side = Some(Side::Left),
            ("side", "right") => self.side = Some(Side::Right),
            ("quad_segs", count) if let Ok(count) = count.parse::<i32>() => self.quarter_segments = count.into(),
            ("mitre_limit" | "miter_limit", ratio) if let Ok(ratio @ 0.0..1e6) = ratio.parse() => *limit = ratio,
            _ => bail!(
                InvalidParameterValue,
                "\"{word}\" is not a setting of endcap, join, mitre_limit, quad_segs or side"
            ),
        }
        Ok(())
    }
}

fn buffer(geometry: &Geometry, args: &Args) -> Result<Geometry> {
    let distance = args[1].float();
    let Style { quarter_segments, cap, join, side } = Style::of(args.get(2))?;
    let segments = 4 * quarter_segments;
    if !(4..=4096).contains(&segments)
        || !geometry
            .coords_iter()
            .flat_map(|point| [point.x, point.y])
            .chain([distance])
            .all(|value| value.abs() < 1e15 || bounds(geometry).is_none())
    {
        bail!(
            InvalidParameterValue,
            "ST_Buffer takes finite coordinates, a finite distance, and 1 to 1024 segments a quarter circle"
        );
    }
    let offset = Offset { distance: distance.abs(), step: TAU / segments as f64, cap, join };
    Ok(match geometry {
        _ if bounds(geometry).is_none() => Polygon::empty().into(),
        Geometry::Point(centre) if distance > 0.0 && side.is_none() => {
            Polygon::new(offset.around(centre.0).into(), Vec::new()).into()
        }
        Geometry::LineString(_) | Geometry::MultiLineString(_) if let Some(side) = side => {
            let side = if (side == Side::Left) == (distance > 0.0) { Side::Left } else { Side::Right };
            let paths = crossings::paths(geometry).into_iter().map(without_repeats);
            let paths = Vec::from_iter(paths.filter(|path| distance != 0.0 && path.len() > 1));
            let by_strips = || {
                let strips = Vec::from_iter(paths.iter().flat_map(|path| offset.strips(path, side, false)));
                union_of(&strips).into_geometry()
            };
            within_curves(paths.iter().map(|path| offset.round_side(path, side)).collect()).unwrap_or_else(by_strips)
        }
        _ if side.is_some() => return Err(Error::unsupported("a buffer on one side of anything but lines")),
        _ => curves(geometry, &offset, distance)
            .and_then(within_curves)
            .unwrap_or_else(|| by_strips(geometry, &offset, distance)),
    })
}

fn is_closed(path: &[Coord]) -> bool {
    path.len() > 3 && path.first() == path.last()
}

/// The side of a polygon's ring that a buffer is on, unless the ring has no area.
fn side_of(ring: &[Coord], is_hole: bool, grows: bool) -> Option<Side> {
    let area = twice_area(ring);
    (area != 0.0).then_some(if (area < 0.0) == (grows != is_hole) { Side::Left } else { Side::Right })
}

/// Curves that wind clockwise round the buffer, unless the geometry's parts may overlap.
fn curves(geometry: &Geometry, offset: &Offset, distance: f64) -> Option<Vec<Vec<Coord>>> {
    let paths = Vec::from_iter(crossings::paths(geometry).into_iter().map(without_repeats));
    let polygons = match geometry {
        Geometry::Polygon(one) if distance != 0.0 => std::slice::from_ref(one),
        Geometry::MultiPolygon(many) if distance != 0.0 => &many.0,
        Geometry::MultiPoint(_) | Geometry::LineString(_) | Geometry::MultiLineString(_) if distance > 0.0 => {
            let round = |path: &Vec<Coord>| match path[..] {
                [only] => vec![offset.around(only)],
                _ if is_closed(path) => [Side::Left, Side::Right].map(|side| offset.beside_ring(path, side)).into(),
                _ => vec![offset.round_line(path)],
            };
            return Some(paths.iter().flat_map(round).collect());
        }
        _ => return None,
    };
    if !Edges::new(paths.iter().map(Vec::as_slice).collect()).are_separate_rings() {
        return None;
    }
    let are_holes = polygons.iter().flat_map(|polygon| (0..=polygon.interiors().len()).map(|place| place > 0));
    let curve = |(ring, is_hole): (&Vec<Coord>, bool)| {
        let mut curve = offset.beside_ring(ring, side_of(ring, is_hole, distance > 0.0)?);
        if distance < 0.0 {
            curve.get_mut(1..)?.reverse();
        }
        Some(curve)
    };
    paths.iter().zip(are_holes).map(curve).collect()
}

/// What some curves wind round clockwise, unless they cross so often that [`by_strips`] is faster.
fn within_curves(mut curves: Vec<Vec<Coord>>) -> Option<Geometry> {
    for curve in &mut curves {
        curve.extend(curve.first().copied());
        curve.dedup();
    }
    let edges = Edges::new(curves.iter().map(Vec::as_slice).collect());
    if let [only] = &curves[..]
        && twice_area(only) < 0.0
        && edges.are_separate_rings()
    {
        return Some(Polygon::new(LineString(curves.pop()?), Vec::new()).into());
    }
    let mut allowed = 0..CROSSINGS_A_VERTEX * curves.iter().map(Vec::len).sum::<usize>();
    let area = edges.all_meetings(&edges, |_, _, _| allowed.next().is_some()).then(|| Area::right_of(&curves))?;
    Some(geometry_of(in_order(area.into_polygons(), curves.iter().flatten())))
}

/// The union of the geometry and of strips beside its edges, or their difference.
fn by_strips(geometry: &Geometry, offset: &Offset, distance: f64) -> Geometry {
    let mut strips = Vec::new();
    if distance != 0.0 {
        add_strips(geometry, offset, distance > 0.0, &mut strips);
    }
    let rule = if distance > 0.0 { OverlayRule::Union } else { OverlayRule::Difference };
    Area::of(geometry).overlay(&union_of(&strips), rule).into_geometry()
}

/// Adds the rings that cover what a geometry gains, or loses.
fn add_strips(geometry: &Geometry, offset: &Offset, grows: bool, strips: &mut Vec<Vec<Coord>>) {
    let mut add = |path: &[Coord], only: Option<Side>| match &without_repeats(path)[..] {
        [] => {}
        [point] => strips.push(offset.around(*point)),
        path => {
            let sides = [Side::Left, Side::Right].into_iter().filter(|side| only.is_none_or(|only| only == *side));
            strips.extend(sides.flat_map(|side| offset.strips(path, side, is_closed(path))));
        }
    };
    let polygons = match geometry {
        Geometry::GeometryCollection(parts) => {
            return parts.iter().for_each(|part| add_strips(part, offset, grows, strips));
        }
        Geometry::Polygon(polygon) => std::slice::from_ref(polygon),
        Geometry::MultiPolygon(polygons) => &polygons.0,
        _ if grows => return crossings::each_path(geometry, &mut |path| add(path, None)),
        _ => return,
    };
    for polygon in polygons {
        let holes = polygon.interiors().iter().map(|hole| (hole, !grows));
        for (ring, is_outwards) in holes.chain([(polygon.exterior(), grows)]) {
            let side = |order| if (order == WindingOrder::Clockwise) == is_outwards { Side::Left } else { Side::Right };
            add(&ring.0, ring.winding_order().map(side));
        }
    }
}

/// Joins rings in pairs, so that those which lie within others drop out early, and a cancel need not wait long.
fn union_of(rings: &[Vec<Coord>]) -> Area {
    if rings.len() <= RINGS_AT_ONCE {
        return Area::within(&Vec::from_iter(rings.iter().map(|ring| ring_of(ring))));
    }
    let (first, second) = rings.split_at(rings.len() / 2);
    union_of(first).overlay(&union_of(second), OverlayRule::Union)
}

fn geography_buffer(args: &Args) -> Result<Value<'static>> {
    let geometry = args.planar(0)?.geometry;
    if bounds(&geometry).is_none() {
        return value(Polygon::empty(), WGS84);
    }
    let plane = Plane::for_geography(&geometry)?;
    value(plane.unproject(&buffer(&plane.project(&geometry)?, args)?)?, WGS84)
}

#[cfg(test)]
mod tests {
    use geo::line_measures::{Distance, Euclidean};
    use geo::{Contains, Point};
    use rand::prelude::*;

    use super::*;

    #[test]
    fn a_buffer_has_the_points_within_its_distance() {
        let mut random = StdRng::seed_from_u64(1);
        let mut by_curves = 0;
        for round in 0..40 {
            let corners = if round < 6 { random.random_range(70..200) } else { random.random_range(3..14) };
            let corner = |corner: u32| {
                let (sine, cosine) = (TAU * f64::from(corner) / f64::from(corners)).sin_cos();
                let radius = random.random_range(5.0..10.0);
                (radius * cosine, radius * sine)
            };
            let star = Polygon::new((0..corners).map(corner).collect(), Vec::new());
            let outline = star.exterior().clone();
            for (is_area, distance) in
                [(true, 0.7_f64), (true, -0.2), (false, 0.1), (true, -random.random_range(2.0..9.0)), (false, 6.0)]
            {
                let geometry = if is_area { star.clone().into() } else { outline.clone().into() };
                let offset = Offset { distance: distance.abs(), step: TAU / 32.0, cap: Cap::Round, join: Join::Round };
                let buffers = [
                    Some(by_strips(&geometry, &offset, distance)),
                    curves(&geometry, &offset, distance).and_then(within_curves),
                ];
                by_curves += usize::from(buffers[1].is_some());
                for _ in 0..300 {
                    let point = Point::new(random.random_range(-11.0..11.0), random.random_range(-11.0..11.0));
                    let away = Euclidean.distance(&point, &outline)
                        * if is_area && star.contains(&point) { -1.0 } else { 1.0 };
                    if (away / distance - 1.0).abs() > 0.02 {
                        for buffer in buffers.iter().flatten() {
                            assert_eq!(buffer.contains(&point), away < distance, "{corners} {distance} {point:?}");
                        }
                    }
                }
            }
        }
        assert!(by_curves > 100);
    }
}
