//! H3 cells under the names of the h3 and h3_postgis extensions. A cell is its index as text.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::ColumnarValue;
use geo::indexed::IntervalTreeMultiPolygon;
use geo::{Contains, Geometry, Intersects, LineString, LinesIter, MultiPolygon, Point, Polygon};
use h3o::{CellIndex, LatLng, Resolution};
use rstar::{AABB, RTree};
use stardb_storage::interrupt;
use stardb_storage::space::{Shape, WGS84};
use stardb_types::value::Value;
use stardb_types::{Code, Error, Result, bail};

use super::gis::values::read_planar;
use super::h3_cells::h3_cells;
use super::points::Points;
use super::postgis::value;
use crate::function::{Args, FunctionRegistry};

const MAX_CELLS: u64 = 1_000_000;

fn invalid(error: impl std::fmt::Display) -> Error {
    Code::InvalidParameterValue.error(error)
}

fn cell(value: &Value) -> Result<CellIndex> {
    value.text().parse().map_err(|_| invalid(format_args!("\"{}\" is not an H3 cell", value.text())))
}

fn resolution(number: i64) -> Result<Resolution> {
    let resolution = u8::try_from(number).ok().and_then(|number| Resolution::try_from(number).ok());
    resolution.ok_or_else(|| invalid("an H3 resolution is between 0 and 15"))
}

/// The resolution given second, or else one step from the cell's own.
fn other_resolution(args: &Args, step: i64) -> Result<Resolution> {
    resolution(args.get(1).map_or(i64::from(u8::from(cell(&args[0])?.resolution())) + step, Value::int))
}

fn cells(count: u64, cells: impl Iterator<Item = CellIndex>) -> Result<Value<'static>> {
    if count > MAX_CELLS {
        bail!(ProgramLimitExceeded, "an H3 function gives at most {MAX_CELLS} cells");
    }
    Ok(cells.map(|cell| cell.to_string()).collect())
}

fn cells_of_points(columns: &[ColumnarValue], rows: usize) -> Result<Option<ArrayRef>> {
    let [points, ColumnarValue::Scalar(ScalarValue::Int32(Some(resolution)))] = columns else { return Ok(None) };
    let Some(Points { x, y, nulls }) = Points::of(points, rows) else { return Ok(None) };
    let Some(cells) = h3_cells(&x, &y, *resolution) else { return Ok(None) };
    let (offsets, text, _) = StringArray::from_iter_values(cells.iter().map(CellIndex::to_string)).into_parts();
    Ok(Some(Arc::new(StringArray::try_new(offsets, text, nulls)?)))
}

/// The cells whose centres are in a shape's polygons. A coarser cell is dropped or taken whole if no ring comes near it.
fn cover(args: &Args) -> Result<Value<'static>> {
    let (shape, finest) = (read_planar(args, 0)?, resolution(args[1].int())?);
    Shape::check_srids(shape.effective_srid(), WGS84)?;
    let polygons = match shape.geometry {
        Geometry::Polygon(polygon) => MultiPolygon(vec![polygon]),
        Geometry::MultiPolygon(polygons) => polygons,
        _ => bail!(InvalidParameterValue, "only polygons are covered by H3 cells"),
    };
    let inside = IntervalTreeMultiPolygon::new(&polygons);
    let edges = RTree::bulk_load(polygons.lines_iter().collect());
    let mut found = Vec::new();
    let mut open = Vec::from_iter(CellIndex::base_cells());
    while let Some(cell) = open.pop() {
        interrupt::tick();
        let centre = LatLng::from(cell);
        let is_near_a_ring = || {
            // A cell's descendants are all well within two edges of its centre.
            let height = 2.0 * cell.resolution().edge_length_rads().to_degrees();
            let width = height / (centre.lat().abs() + height).min(90.0).to_radians().cos();
            let corner = |side: f64| Point::new(centre.lng() + side * width, centre.lat() + side * height);
            let around = geo::Rect::new(corner(-1.0), corner(1.0));
            let wraps = centre.lng().abs() + width > 180.0;
            let reach = if wraps {
                [(-180.0, around.min().y), (180.0, around.max().y)]
            } else {
                [around.min().x_y(), around.max().x_y()]
            };
            let mut near = edges.locate_in_envelope_intersecting(AABB::from_corners(reach[0].into(), reach[1].into()));
            near.any(|edge| wraps || edge.intersects(&around))
        };
        match cell.resolution().succ().filter(|finer| *finer <= finest && is_near_a_ring()) {
            Some(finer) => open.extend(cell.children(finer)),
            None if inside.contains(&Point::new(centre.lng(), centre.lat())) => {
                found.extend(cell.children(finest).take(MAX_CELLS as usize + 1));
                if found.len() as u64 > MAX_CELLS {
                    break;
                }
            }
            None => {}
        }
    }
    cells(found.len() as u64, found.into_iter())
}

pub(super) fn register(functions: &mut FunctionRegistry) {
    for (kind, centre, boundary) in [
        ("geometry", "h3_cell_to_geometry", "h3_cell_to_boundary_geometry"),
        ("geography", "h3_cell_to_geography", "h3_cell_to_boundary_geography"),
    ] {
        for name in ["h3_latlng_to_cell", "h3_lat_lng_to_cell"] {
            functions
                .add(name, &format!("{kind}, int4 -> text"), |args| {
                    let shape = args.shape(0)?;
                    Shape::check_srids(shape.effective_srid(), WGS84)?;
                    let Geometry::Point(point) = shape.geometry else {
                        bail!(InvalidParameterValue, "only a point has an H3 cell")
                    };
                    Ok(LatLng::new(point.y(), point.x())
                        .map_err(invalid)?
                        .to_cell(resolution(args[1].int())?)
                        .to_string()
                        .into())
                })
                .kernel(cells_of_points);
        }
        functions.add("h3_polygon_to_cells", &format!("{kind}, int4 -> text[]"), cover).returns_set();
        let lon_lat = |point: &LatLng| (point.lng(), point.lat());
        functions.add(centre, &format!("text -> {kind}"), move |args| {
            value(Point::from(lon_lat(&cell(&args[0])?.into())), WGS84)
        });
        functions.add(boundary, &format!("text -> {kind}"), move |args| {
            value(
                Polygon::new(LineString::from_iter(cell(&args[0])?.boundary().iter().map(lon_lat)), Vec::new()),
                WGS84,
            )
        });
    }
    functions.add("h3_is_valid_cell", "text -> bool", |args| Ok(cell(&args[0]).is_ok().into()));
    functions
        .add("h3_get_resolution", "text -> int4", |args| Ok(i64::from(u8::from(cell(&args[0])?.resolution())).into()));
    functions.add("h3_cell_to_parent", "text, int4? -> text", |args| {
        let parent = cell(&args[0])?.parent(other_resolution(args, -1)?);
        Ok(parent.ok_or_else(|| invalid("a parent cannot be finer than its cell"))?.to_string().into())
    });
    functions
        .add("h3_cell_to_children", "text, int4? -> text[]", |args| {
            let parent = cell(&args[0])?;
            let finer = other_resolution(args, 1)?;
            cells(parent.children_count(finer), parent.children(finer))
        })
        .returns_set();
    functions
        .add("h3_grid_disk", "text, int4? -> text[]", |args| {
            let steps = u32::try_from(args.get(1).map_or(1, Value::int)).map_err(invalid)?;
            cells(
                h3o::max_grid_disk_size(steps),
                std::iter::once(cell(&args[0])?).flat_map(|centre| centre.grid_disk::<Vec<_>>(steps)),
            )
        })
        .returns_set();
    functions.add("h3_grid_distance", "text, text -> int8", |args| {
        Ok(cell(&args[0])?.grid_distance(cell(&args[1])?).map_err(invalid)?.into())
    });
    functions.add("h3_cell_area", "text, text? -> float8", |args| match args.get(1).map_or("km^2", Value::text) {
        "km^2" => Ok(cell(&args[0])?.area_km2().into()),
        "m^2" => Ok(cell(&args[0])?.area_m2().into()),
        "rads^2" => Ok(cell(&args[0])?.area_rads2().into()),
        _ => Err(invalid("the unit is km^2, m^2 or rads^2")),
    });
}
