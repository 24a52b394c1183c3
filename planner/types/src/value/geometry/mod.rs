//! Geometry values: their text in and out, the checks of a column's type, and boxes.

mod input;
mod output;
mod plain_wkt;

use std::borrow::Cow;

use geo::{Coord, MapCoordsInPlace, Polygon};
use stardb_storage::ShapeType;
use stardb_storage::space::{Circle, Rect, Shape, WGS84};

pub use self::input::{parse, parse_geojson, srid_of_crs};
pub use self::output::{to_ewkt, to_geojson, to_wkt, write_ordinate};
use crate::{Code, Result, bail};

/// A rectangle with its corners in PostGIS's order.
pub fn rectangle(&Rect { west, south, east, north }: &Rect) -> Polygon {
    Polygon::new(vec![(west, south), (west, north), (east, north), (east, south), (west, south)].into(), Vec::new())
}

/// Checks a shape against a column's kind, dimensions and SRID. A shape without an SRID adopts the column's.
pub fn conform(shape: Shape, declared: Option<ShapeType>, srid: Option<i32>) -> Result<Shape> {
    if let Some(srid) = srid.filter(|srid| shape.srid != 0 && shape.srid != *srid) {
        bail!(InvalidParameterValue, "geometry SRID ({}) does not match column SRID ({srid})", shape.srid);
    }
    if let Some(kind) = declared.and_then(|declared| declared.kind).filter(|kind| *kind != shape.kind()) {
        bail!(InvalidParameterValue, "geometry type ({:?}) does not match column type ({kind:?})", shape.kind());
    }
    let wanted = declared.map_or(shape.dimensions, |declared| declared.dimensions);
    for (name, has, wants) in [("Z", shape.dimensions.has_z, wanted.has_z), ("M", shape.dimensions.has_m, wanted.has_m)]
    {
        if has && !wants {
            let error =
                Code::InvalidParameterValue.error(format_args!("geometry has {name} dimension but column does not"));
            return Err(error.hint(format_args!("Use ST_Force2D, or a type such as geometry(Point{name}, 4326).")));
        } else if wants && !has {
            bail!(InvalidParameterValue, "column has {name} dimension but geometry does not");
        }
    }
    Ok(Shape { srid: srid.unwrap_or(shape.srid), ..shape })
}

/// Folds coordinates into range, each on its own, as PostGIS does for geography.
pub fn onto_globe(mut shape: Shape) -> Shape {
    shape.geometry.map_coords_in_place(|point| Coord::from(stardb_storage::space::onto_globe(point.x, point.y)));
    shape
}

/// A geometry value as a client gets it.
pub fn as_ewkb(value: &[u8]) -> Cow<'_, [u8]> {
    match Circle::from_bytes(value) {
        Some(circle) => Shape::new(circle.polygon(), WGS84).encode().into(),
        None => value.into(),
    }
}

/// The value of a `box2d`, from its least X and Y and its greatest.
pub fn box_value(sides: [f64; 4]) -> Vec<u8> {
    sides.into_iter().flat_map(|side| (side + 0.0).to_le_bytes()).collect()
}

pub fn box_sides(value: &[u8]) -> [f64; 4] {
    let (sides, _) = value.as_chunks();
    std::array::from_fn(|side| f64::from_le_bytes(sides[side]))
}

/// The bounding box of a shape, unless that is empty.
pub(super) fn to_box(shape: &Shape) -> Option<Vec<u8>> {
    let mut points = geo::CoordsIter::coords_iter(&shape.geometry).filter(|point| !point.x.is_nan());
    let first = points.next()?;
    let wider = |[west, south, east, north]: [f64; 4], point: geo::Coord| {
        [west.min(point.x), south.min(point.y), east.max(point.x), north.max(point.y)]
    };
    Some(box_value(points.fold([first.x, first.y, first.x, first.y], wider)))
}

/// A box as a polygon, or as a line or a point if it has no area.
pub(super) fn from_box(value: &[u8]) -> Shape {
    let [west, south, east, north] = box_sides(value);
    let geometry: geo::Geometry = match (west == east, south == north) {
        (true, true) => geo::Point::new(west, south).into(),
        (false, false) => {
            Polygon::new(vec![(west, south), (west, north), (east, north), (east, south)].into(), Vec::new()).into()
        }
        _ => geo::LineString::from(vec![(west, south), (east, north)]).into(),
    };
    Shape::new(geometry, 0)
}
