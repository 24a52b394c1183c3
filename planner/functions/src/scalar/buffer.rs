//! ST_Buffer.

use std::f64::consts::TAU;

use geo::winding_order::WindingOrder;
use geo::{CoordsIter, Geometry, LineString, Polygon, Winding};
use i_overlay::core::overlay_rule::OverlayRule;
use stardb_storage::space::{WGS84, crossings};
use stardb_types::value::Value;
use stardb_types::{Error, Result, bail};

use super::offset::{Cap, Join, Offset, Side};
use super::overlay::{Area, Ring};
use super::postgis::{bounds, value};
use super::projection::Plane;
use crate::function::{Args, FunctionRegistry};

const QUARTER_SEGMENTS: i64 = 8;
const MITRE_LIMIT: f64 = 5.0;
/// So many rings are joined in one step.
const RINGS_AT_ONCE: usize = 2;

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
        _ if let Some(side) = side => {
            if !matches!(geometry, Geometry::LineString(_) | Geometry::MultiLineString(_)) {
                return Err(Error::unsupported("a buffer on one side of anything but lines"));
            }
            let side = if (side == Side::Left) == (distance > 0.0) { Side::Left } else { Side::Right };
            let mut rings = Vec::new();
            for path in crossings::paths(geometry).iter().filter(|_| distance != 0.0) {
                add_beside(path, &[side], &offset, &mut rings);
            }
            union_of(&rings).into_geometry()
        }
        _ => area_of(geometry, &offset, distance).into_geometry(),
    })
}

fn area_of(geometry: &Geometry, offset: &Offset, distance: f64) -> Area {
    let mut rings = Vec::new();
    if distance != 0.0 {
        add_rings(geometry, offset, distance > 0.0, &mut rings);
    }
    Area::of(geometry)
        .overlay(&union_of(&rings), if distance > 0.0 { OverlayRule::Union } else { OverlayRule::Difference })
}

fn add_beside(path: &LineString, sides: &[Side], offset: &Offset, rings: &mut Vec<Ring>) {
    let mut path = path.0.clone();
    path.dedup();
    let is_closed = path.len() > 3 && path.first() == path.last();
    match path[..] {
        [] => {}
        [only] => rings.push(offset.around(only)),
        _ => rings.extend(sides.iter().flat_map(|side| offset.beside(&path, *side, is_closed))),
    }
}

/// Adds the rings that cover what a geometry gains, or loses.
fn add_rings(geometry: &Geometry, offset: &Offset, grows: bool, rings: &mut Vec<Ring>) {
    let mut add = |path: &LineString, sides: &[Side]| add_beside(path, sides, offset, rings);
    let polygons = match geometry {
        Geometry::GeometryCollection(parts) => {
            return parts.iter().for_each(|part| add_rings(part, offset, grows, rings));
        }
        Geometry::Polygon(polygon) => std::slice::from_ref(polygon),
        Geometry::MultiPolygon(polygons) => &polygons.0,
        _ if grows => return crossings::paths(geometry).iter().for_each(|path| add(path, &[Side::Left, Side::Right])),
        _ => return,
    };
    for polygon in polygons {
        let holes = polygon.interiors().iter().map(|hole| (hole, !grows));
        for (ring, is_outwards) in holes.chain([(polygon.exterior(), grows)]) {
            add(
                ring,
                match ring.winding_order() {
                    None => &[Side::Left, Side::Right],
                    Some(order) if (order == WindingOrder::Clockwise) == is_outwards => &[Side::Left],
                    Some(_) => &[Side::Right],
                },
            );
        }
    }
}

/// Joins rings in pairs, so that those which lie within others drop out early, and a cancel need not wait long.
fn union_of(rings: &[Ring]) -> Area {
    if rings.len() <= RINGS_AT_ONCE {
        return Area::within(rings);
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
        for _ in 0..6 {
            let corners = random.random_range(70..200);
            let corner = |corner: u32| {
                let (sine, cosine) = (TAU * f64::from(corner) / f64::from(corners)).sin_cos();
                let radius = random.random_range(5.0..10.0);
                (radius * cosine, radius * sine)
            };
            let star = Polygon::new((0..corners).map(corner).collect(), Vec::new());
            let outline = star.exterior().clone();
            for (is_area, distance) in [(true, 0.7_f64), (true, -0.2), (false, 0.1)] {
                let geometry = if is_area { star.clone().into() } else { outline.clone().into() };
                let offset = Offset { distance: distance.abs(), step: TAU / 32.0, cap: Cap::Round, join: Join::Round };
                let buffer = area_of(&geometry, &offset, distance).into_geometry();
                for _ in 0..300 {
                    let point = Point::new(random.random_range(-11.0..11.0), random.random_range(-11.0..11.0));
                    let away = Euclidean.distance(&point, &outline)
                        * if is_area && star.contains(&point) { -1.0 } else { 1.0 };
                    if (away / distance - 1.0).abs() > 0.02 {
                        assert_eq!(buffer.contains(&point), away < distance, "{corners} {distance} {point:?}");
                    }
                }
            }
        }
    }
}
