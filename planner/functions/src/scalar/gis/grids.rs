//! Grids of squares and of hexagons, the tiles of a map, and the cells of geohashes.

use geo::{Coord, Point, Polygon};
use stardb_storage::Type;
use stardb_storage::space::{DEPTH, Rect, cell_at, on_globe, read_point};
use stardb_types::value::Value;
use stardb_types::value::geometry::{box_value, rectangle};
use stardb_types::{Result, bail};

use super::values::{point_of, read, read_planar};
use crate::function::{Args, Argument, FunctionRegistry};
use crate::scalar::points::QUADTREE_CELL;
use crate::scalar::postgis::{GEOHASH_DIGITS, bounds, value};
use crate::scalar::reference_systems::{WEB_MERCATOR, WORLD_HALF_WIDTH};

const MAX_CELLS: f64 = 5_000_000.0;
/// Half the height of a hexagon whose edges are 1.
const APOTHEM: f64 = 0.866_025_403_784_438_7;

/// The cell in a column and a row of the grid that has an origin and a length of edge.
type Cell = fn(Coord, f64, i64, i64) -> Polygon;

fn square(origin: Coord, size: f64, column: i64, row: i64) -> Polygon {
    let corner = |step: i64| origin + Coord { x: (column + step) as f64, y: (row + step) as f64 } * size;
    rectangle(&Rect { west: corner(0).x, south: corner(0).y, east: corner(1).x, north: corner(1).y })
}

/// Odd columns are half a cell higher.
fn hexagon(origin: Coord, size: f64, column: i64, row: i64) -> Polygon {
    let centre = (1.5 * column as f64, row as f64 + 0.5 * (column & 1) as f64);
    let corners = [(-1.0, 0.0), (-0.5, -0.5), (0.5, -0.5), (1.0, 0.0), (0.5, 0.5), (-0.5, 0.5)];
    let corner =
        |(x, y): (f64, f64)| origin + Coord { x: size * (centre.0 + x), y: size * 2.0 * APOTHEM * (centre.1 + y) };
    Polygon::new(corners.into_iter().map(corner).collect(), Vec::new())
}

/// The cells of a grid that reach into a box, by their columns and then their rows.
fn cells_over(rect: Rect, size: f64, are_hexagons: bool) -> Result<Vec<(i64, i64)>> {
    let span =
        |low: f64, high: f64, step: f64, shift: f64| ((low / step + shift).floor(), (high / step + shift).floor());
    let (columns, rows) = match are_hexagons {
        true => (
            (((rect.west - size) / (1.5 * size)).ceil(), ((rect.east + size) / (1.5 * size)).floor()),
            [0.5, 0.0].map(|shift| span(rect.south, rect.north, 2.0 * APOTHEM * size, shift)),
        ),
        false => (span(rect.west, rect.east, size, 0.0), [span(rect.south, rect.north, size, 0.0); 2]),
    };
    let count = (columns.1 - columns.0 + 1.0) * (rows[1].1 - rows[1].0 + 1.0);
    if count > MAX_CELLS
        || ![columns.0, columns.1, rows[0].0, rows[0].1].iter().all(|index| index.abs() < f64::from(i32::MAX))
    {
        bail!(ProgramLimitExceeded, "a grid has at most {MAX_CELLS} cells, and their numbers are integers");
    }
    let of_column = |column: i64| {
        let (first, last) = rows[(column & 1) as usize];
        (first as i64..=last as i64).map(move |row| (column, row))
    };
    Ok((columns.0 as i64..=columns.1 as i64).flat_map(of_column).collect())
}

fn grid_type(_: &[Type], _: &[Argument]) -> Type {
    let fields = [("geom", Type::GEOMETRY), ("i", Type::Int4), ("j", Type::Int4)];
    Type::array_of(Type::Record(fields.map(|(name, data_type)| (name.to_owned(), data_type)).into()))
}

pub(super) fn register(functions: &mut FunctionRegistry) {
    for (name, grid, cell) in
        [("st_square", "st_squaregrid", square as Cell), ("st_hexagon", "st_hexagongrid", hexagon)]
    {
        functions.add(name, "float8, int4, int4, geometry? -> geometry", move |args| {
            let (origin, srid) = match args.len() {
                4 => read(args, 3).and_then(|(origin, frame)| Ok((point_of(&origin)?, frame.srid)))?,
                _ => (Some(Default::default()), 0),
            };
            let Some(origin) = origin else { bail!(InvalidParameterValue, "the origin of a cell must not be empty") };
            value(cell(origin.coord(), args[0].float(), args[1].int(), args[2].int()), srid)
        });
        let cells = move |args: &Args| {
            let (size, shape) = (args[0].float(), read_planar(args, 1)?);
            let Some(rect) = bounds(&shape.geometry).filter(|_| size > 0.0) else {
                return Ok(Value::Array(Vec::new()));
            };
            let row = |(column, row): (i64, i64)| {
                Ok(Value::Array(vec![
                    value(cell(Coord::zero(), size, column, row), shape.srid)?,
                    column.into(),
                    row.into(),
                ]))
            };
            cells_over(rect, size, name == "st_hexagon")?.into_iter().map(row).collect()
        };
        functions.add(grid, "float8, geometry -> text[]", cells).returns_set().returning(grid_type);
    }
    functions.add("st_tileenvelope", "int4, int4, int4, geometry?, float8? -> geometry", tile_envelope).named(&[
        ("zoom", ""),
        ("x", ""),
        ("y", ""),
        (
            "bounds",
            "SRID=3857;LINESTRING(-20037508.342789244 -20037508.342789244,20037508.342789244 20037508.342789244)",
        ),
        ("margin", "0"),
    ]);
    functions.add(QUADTREE_CELL, "geometry, int4 -> int8", |args| {
        let Ok(depth @ 0..=DEPTH) = u32::try_from(args[1].int()) else {
            bail!(InvalidParameterValue, "a depth of the quadtree is from 0 to {DEPTH}");
        };
        let point = read_point(args[0].bytes()).filter(|(x, y)| on_globe(*x, *y));
        Ok(point.map(|(x, y)| cell_at(x, y, depth) as i64).into())
    });
    functions.add("st_box2dfromgeohash", "text, int4? -> box2d", |args| {
        let Rect { west, south, east, north } = geohash_cell(args)?;
        Ok(box_value([west, south, east, north]).into())
    });
    functions.add("st_geomfromgeohash", "text, int4? -> geometry", |args| value(rectangle(&geohash_cell(args)?), 0));
    functions.add("st_pointfromgeohash", "text, int4? -> geometry", |args| {
        let Rect { west, south, east, north } = geohash_cell(args)?;
        value(Point::new(west.midpoint(east), south.midpoint(north)), 0)
    });
}

fn tile_envelope(args: &Args) -> Result<Value<'static>> {
    let [zoom, column, row] = [0, 1, 2].map(|position| args[position].int());
    if !(0..32).contains(&zoom) || ![column, row].iter().all(|index| (0..1 << zoom).contains(index)) {
        bail!(InvalidParameterValue, "there is no tile {zoom}/{column}/{row}");
    }
    let half = WORLD_HALF_WIDTH;
    let (world, srid) = match args.len() {
        3 => (Some(Rect { west: -half, south: -half, east: half, north: half }), WEB_MERCATOR),
        _ => args.shape(3).map(|shape| (bounds(&shape.geometry), shape.srid))?,
    };
    let margin = args.get(4).map_or(0.0, Value::float);
    let Some(world) = world.filter(|world| world.west < world.east && world.south < world.north && margin >= -0.5)
    else {
        bail!(InvalidParameterValue, "the bounds must have an area, and the margin must be at least -0.5");
    };
    let count = (1_i64 << zoom) as f64;
    let x = |column: f64| world.west + (world.east - world.west) / count * column;
    let y = |row: f64| (world.north - (world.north - world.south) / count * row).clamp(world.south, world.north);
    let (column, row) = (column as f64, row as f64);
    let (west, east) = if 1.0 + 2.0 * margin > count {
        (world.west, world.east)
    } else {
        (x(column - margin), x(column + 1.0 + margin))
    };
    value(rectangle(&Rect { west, south: y(row + 1.0 + margin), east, north: y(row - margin) }), srid)
}

fn geohash_cell(args: &Args) -> Result<Rect> {
    let length = args.get(1).and_then(|length| usize::try_from(length.int()).ok()).unwrap_or(usize::MAX);
    let mut axes = [[-180.0, 180.0], [-90.0, 90.0]];
    for (position, letter) in args[0].text().bytes().take(length).enumerate() {
        let Some(digit) = GEOHASH_DIGITS.iter().position(|digit| *digit == letter.to_ascii_lowercase()) else {
            bail!(InvalidParameterValue, "\"{}\" is not a geohash", args[0].text());
        };
        for bit in 0..5 {
            let axis: &mut [f64; 2] = &mut axes[(position + bit) % 2];
            axis[usize::from(digit & 16 >> bit == 0)] = axis[0].midpoint(axis[1]);
        }
    }
    let [[west, east], [south, north]] = axes;
    Ok(Rect { west, south, east, north })
}
