//! ST_AsMVTGeom, which brings a geometry onto the grid of a vector tile.

use geo::Geometry;
use i_overlay::core::fill_rule::FillRule;
use i_overlay::core::overlay::{IntOverlayOptions, Overlay, ShapeType};
use i_overlay::core::overlay_rule::OverlayRule;
use i_overlay::i_float::int::point::IntPoint;
use stardb_storage::ShapeKind;
use stardb_storage::space::Rect;
use stardb_types::value::Value;
use stardb_types::value::geometry::{box_sides, rectangle};
use stardb_types::{Result, bail};

use super::editing::{snap, start_at};
use super::figure::{Figure, Path, Vertex};
use super::mvt::EXTENT;
use super::set_operations::overlay;
use super::simplify::simplify;
use super::values::{check_finite, frame_of};
use crate::function::{Args, FunctionRegistry};
use crate::scalar::postgis::bounds;

const BUFFER: i64 = 256;
/// The grid of a tile reaches no further.
const FARTHEST: f64 = (1 << 29) as f64;

pub(super) fn register(functions: &mut FunctionRegistry) {
    functions.add("st_asmvtgeom", "geometry, box2d, int4?, int4?, bool? -> geometry", as_tile_geometry).named(&[
        ("geom", ""),
        ("bounds", ""),
        ("extent", "4096"),
        ("buffer", "256"),
        ("clip_geom", "true"),
    ]);
}

fn as_tile_geometry(args: &Args) -> Result<Value<'static>> {
    let [west, south, east, north] = box_sides(args[1].bytes());
    let extent = args.get(2).map_or(EXTENT.into(), Value::int) as f64;
    if !(east > west && north > south && extent > 0.0) {
        bail!(InvalidParameterValue, "the bounds and the extent of a tile must be above 0");
    }
    let shape = args.shape(0)?;
    check_finite(&shape.geometry)?;
    let buffer = args.get(4).is_none_or(Value::bool).then(|| args.get(3).map_or(BUFFER, Value::int) as f64);
    Ok(frame_of(args, 0)?.flat().optional(onto_tile(
        &shape.geometry,
        Rect { west, south, east, north },
        extent,
        buffer,
    )?))
}

/// The parts of a geometry's highest dimension in a tile's whole numbers, unless nothing is left of them. With a buffer,
/// they are cut off that far beyond the tile.
pub fn onto_tile(geometry: &Geometry, tile: Rect, extent: f64, buffer: Option<f64>) -> Result<Option<Figure>> {
    let (x_scale, y_scale) = (extent / (tile.east - tile.west), -extent / (tile.north - tile.south));
    let figure = Figure::of(geometry);
    let dimension = figure.dimension();
    let is_speck = |rect: Rect| (rect.east - rect.west) * x_scale < 0.5 && (rect.south - rect.north) * y_scale < 0.5;
    if dimension > 0 && bounds(geometry).is_none_or(is_speck) {
        return Ok(None);
    }
    let Some(mut figure) = of_dimension(figure, dimension) else { return Ok(None) };
    figure.edit_vertices(|vertex| {
        (vertex.x, vertex.y) = (x_scale * vertex.x - tile.west * x_scale, y_scale * vertex.y - tile.north * y_scale);
    });
    let onto_grid = |figure: &mut Figure| snap(figure, [0.0; 4], [1.0, 1.0, 0.0, 0.0]);
    onto_grid(&mut figure);
    simplify(&mut figure, 0.0, false);
    if let Figure::Many(ShapeKind::MultiPoint, points) = &mut figure {
        points.sort_by_cached_key(|point| point.vertices().next().map(|point| (point.x as i64, point.y as i64)));
        points.dedup();
    }
    let Some([low, high]) = figure.extent() else { return Ok(None) };
    let (least, most) = buffer.map_or((-FARTHEST, FARTHEST), |buffer| {
        (-buffer.clamp(-FARTHEST, FARTHEST), (extent + buffer).clamp(-FARTHEST, FARTHEST))
    });
    if low.x.max(low.y) > most || high.x.min(high.y) < least {
        return Ok(None);
    }
    let is_within = low.x.min(low.y) >= least && high.x.max(high.y) <= most;
    if !is_within && [low.x, low.y, high.x, high.y].iter().any(|side| side.abs() > 1e100) {
        bail!(InvalidParameterValue, "the geometry reaches too far beyond the tile");
    }
    if dimension == 2 {
        return Ok(valid_on_grid(&figure, (!is_within).then_some([least, most])));
    } else if !is_within {
        let frame = rectangle(&Rect { west: least, south: least, east: most, north: most }).into();
        figure = overlay(&figure.geometry(), &frame, OverlayRule::Intersect);
        onto_grid(&mut figure);
    }
    Ok(of_dimension(figure, dimension))
}

/// A ring, without its last vertex, cut to a square by Sutherland and Hodgman's method. As in PostGIS, the vertices that
/// this adds are rounded towards 0.
fn cut_to_square(ring: &[Vertex], [least, most]: [f64; 2]) -> Vec<[f64; 2]> {
    let mut ring = Vec::from_iter(ring[1..].iter().map(|vertex| [vertex.x, vertex.y]));
    for (axis, limit, inwards) in [(1, least, 1.0), (0, most, -1.0), (1, most, -1.0), (0, least, 1.0)] {
        let is_inside = |place: &[f64; 2]| (place[axis] - limit) * inwards > 0.0;
        let mut cut = Vec::with_capacity(ring.len());
        for (from, to) in ring.last().into_iter().chain(&ring).zip(&ring) {
            if is_inside(from) != is_inside(to) {
                let across = 1 - axis;
                let shift = (to[across] - from[across]) * (limit - from[axis]) / (to[axis] - from[axis]);
                let mut place = [limit; 2];
                place[across] = (from[across] + shift).trunc();
                cut.push(place);
            }
            cut.extend(is_inside(to).then_some(to));
        }
        ring = cut;
    }
    ring
}

fn of_dimension(figure: Figure, dimension: usize) -> Option<Figure> {
    Figure::simplest(
        figure.into_simple().into_iter().filter(|part| part.dimension() == dimension && !part.is_empty()).collect(),
    )
}

/// Polygons in whole numbers that are valid, and wind as the format asks. A ring starts where the given ones
/// cross, or else where one of them starts.
fn valid_on_grid(figure: &Figure, square: Option<[f64; 2]>) -> Option<Figure> {
    let corner = |[x, y]: [f64; 2]| IntPoint::new(x as i32, y as i32);
    let ring = |ring: &[Vertex]| match square {
        Some(square) => Vec::from_iter(cut_to_square(ring, square).into_iter().map(corner)),
        None => Vec::from_iter(ring[1..].iter().map(|vertex| corner([vertex.x, vertex.y]))),
    };
    let rings = Vec::from_iter(figure.paths().into_iter().map(ring));
    let mut overlay = Overlay::new_custom(0, IntOverlayOptions::ogc(), Default::default());
    overlay.add_source(&rings, ShapeType::Subject);
    let given = foldhash::HashMap::from_iter(rings.iter().flatten().zip(0_usize..));
    let starts = foldhash::HashSet::from_iter(figure.paths().into_iter().map(|ring| corner([ring[0].x, ring[0].y])));
    let path = |ring: &Vec<IntPoint<i32>>| {
        let corners = ring.iter().chain(ring.first());
        let mut path = Path::from_iter(corners.map(|corner| Vertex::of([corner.x.into(), corner.y.into(), 0.0, 0.0])));
        let first = (0..ring.len()).min_by_key(|position| {
            (
                given.contains_key(&ring[*position]),
                !starts.contains(&ring[*position]),
                -ring[*position].y,
                ring[*position].x,
            )
        });
        start_at(&mut path, first.unwrap_or(0));
        path
    };
    let mut polygons = overlay.overlay(OverlayRule::Subject, FillRule::EvenOdd);
    polygons.sort_by_cached_key(|rings| rings[0].iter().filter_map(|corner| given.get(corner)).min());
    Figure::simplest(polygons.iter().map(|rings| Figure::Polygon(rings.iter().map(path).collect())).collect())
}
