//! Vector tiles of a relation. They are made from SQL in the user's session, so they have the user's rights.

use std::collections::HashMap;
use std::fmt::Write;

use geo::{Coord, MapCoordsInPlace};
use serde_json::json;
use stardb_functions::scalar::gis::figure::{Figure, Vertex};
use stardb_functions::scalar::gis::mvt::{EXTENT, TileBuilder};
use stardb_functions::scalar::gis::tile_geometry::onto_tile;
use stardb_functions::scalar::points::QUADTREE_CELL;
use stardb_functions::scalar::reference_systems::{WORLD_HALF_WIDTH, from_map, onto_map};
use stardb_functions::scalar::text::quote_literal;
use stardb_session::Session;
use stardb_storage::space::{DEPTH, Rect, Shape, WGS84, cell_bounds, read_point};
use stardb_storage::{Relation, Type};
use stardb_syntax::quoted;
use stardb_types::value::Value;
use stardb_types::{Result, bail};

use crate::embedded::query;

const MAX_ZOOM: u32 = 24;
/// A tile with more points has cells in their place.
const MAX_POINTS: i64 = 4096;
const MAX_FEATURES: usize = 500_000;
/// A tile is 64 cells wide.
const CELL_LEVELS: u32 = 6;
/// How far beyond a tile its lines and polygons go on, in its own units.
const BUFFER: f64 = 64.0;
/// Mercator's projection has no poles. This is far beyond the edge of the map.
const MAX_LATITUDE: f64 = 89.9;

pub(super) struct Tile {
    zoom: u32,
    /// In web Mercator.
    bounds: Rect,
    /// The longitudes and the latitudes that belong to it and to no neighbour.
    degrees: Rect,
}

impl Tile {
    pub fn parse(zoom: &str, column: &str, row: &str) -> Result<Self> {
        let numbers = (zoom.parse::<u32>(), column.parse::<u32>(), row.strip_suffix(".mvt").map(str::parse::<u32>));
        let (zoom, column, row) = match numbers {
            (Ok(zoom @ ..=MAX_ZOOM), Ok(column), Some(Ok(row))) if column.max(row) >> zoom == 0 => (zoom, column, row),
            _ => bail!(UndefinedObject, "there is no tile {zoom}/{column}/{row}"),
        };
        let share = |index: u32| 2.0 * f64::from(index) / f64::from(1 << zoom) - 1.0;
        let edge = |index: u32| share(index) * WORLD_HALF_WIDTH;
        let bounds = Rect { west: edge(column), south: -edge(row + 1), east: edge(column + 1), north: -edge(row) };
        let latitude = |y: f64| from_map(Coord { x: 0.0, y }).y;
        let east = 180.0 * share(column + 1);
        let degrees = Rect {
            west: 180.0 * share(column),
            south: latitude(bounds.south).next_up(),
            east: if east < 180.0 { east.next_down() } else { east },
            north: latitude(bounds.north),
        };
        Ok(Self { zoom, bounds, degrees })
    }

    /// A longitude in its own units.
    fn x_of(&self, longitude: f64) -> f64 {
        ((longitude - self.degrees.west) / 360.0 * f64::from(EXTENT) * f64::from(1 << self.zoom)).round_ties_even()
    }

    fn y_of(&self, latitude: f64) -> f64 {
        let scale = f64::from(EXTENT) / (self.bounds.east - self.bounds.west);
        ((self.bounds.north - onto_map(Coord { x: 0.0, y: latitude }).y) * scale).round_ties_even()
    }

    /// The middle of what it has of a cell of the quadtree.
    fn middle_of(&self, first_key: u64, depth: u32) -> Coord {
        let cell = cell_bounds(&(first_key..first_key + (1 << (2 * (DEPTH - depth))))).unwrap_or(self.degrees);
        let Rect { west, south, east, north } = self.degrees;
        Coord {
            x: cell.west.max(west).midpoint(cell.east.min(east)),
            y: cell.south.max(south).midpoint(cell.north.min(north)),
        }
    }

    fn figure(&self, value: &[u8]) -> Result<Option<Figure>> {
        if let Some((x, y)) = read_point(value) {
            return Ok(Some(Vertex::from(Coord { x: self.x_of(x), y: self.y_of(y) }).into()));
        }
        let mut geometry = Shape::decode_without_empty_parts(value)?.geometry;
        geometry
            .map_coords_in_place(|place| onto_map(Coord { y: place.y.clamp(-MAX_LATITUDE, MAX_LATITUDE), ..place }));
        onto_tile(&geometry, self.bounds, EXTENT.into(), Some(BUFFER))
    }
}

/// A relation as a layer of a map.
pub(super) struct Layer {
    name: String,
    /// The SQL for its geometry in longitude and latitude.
    shape: String,
    /// The SQL for the filters of the request, each after an AND.
    filters: String,
    properties: Vec<(String, Type)>,
}

impl Layer {
    /// A stream is drawn by its location, and any other relation by its first geometry.
    pub async fn find(session: &mut Session, name: &str, query_string: &str) -> Result<Self> {
        let stream = session.with_rights(|_, snapshot| match snapshot.relation(name) {
            Some(Relation::Stream(stream)) => Some(stream.definition.clone()),
            _ => None,
        });
        let mut properties = match &stream {
            Some(stream) => {
                stream.columns.iter().map(|column| (column.name.clone(), column.data_type.clone())).collect()
            }
            None => query(session, &format!("SELECT * FROM {} LIMIT 0", quoted(name)), |_| Ok(())).await?,
        };
        let indexed = stream.as_ref().map(|stream| &stream.indexed);
        let location = indexed.and_then(|indexed| indexed.location);
        let Some(position) = location.or_else(|| properties.iter().position(|(_, data_type)| data_type.is_spatial()))
        else {
            bail!(UndefinedColumn, "\"{name}\" has no geometry to draw");
        };
        let column = |position: usize| quoted(&properties[position].0);
        let shape = match properties[position].1 {
            Type::Geography(_) => format!("{}::geometry", column(position)),
            Type::Geometry(_, srid) if srid == Some(WGS84) || location.is_some() => column(position),
            _ => format!("ST_Transform({}, {WGS84})", column(position)),
        };
        let mut filters = String::new();
        for (key, value) in form_urlencoded::parse(query_string.as_bytes()) {
            let filtered = match &*key {
                "after" | "before" => indexed.map(|indexed| indexed.time),
                "contains" => indexed.and_then(|indexed| indexed.keywords),
                _ => bail!(InvalidParameterValue, "a tile's filters are after, before and contains, not \"{key}\""),
            };
            let Some(filtered) = filtered else {
                bail!(InvalidParameterValue, "\"{name}\" is not a stream that \"{key}\" can filter");
            };
            _ = write!(filters, " AND {} {key} {}", column(filtered), quote_literal(&value));
        }
        properties.retain(|(_, data_type)| !data_type.is_spatial());
        Ok(Self { name: name.to_owned(), shape, filters, properties })
    }

    /// TileJSON 3. It has no bounds, since a live relation's change.
    pub async fn description(&self, session: &mut Session, tiles_url: &str) -> Result<String> {
        query(session, &format!("SELECT FROM {} WHERE true{} LIMIT 0", quoted(&self.name), self.filters), |_| Ok(()))
            .await?;
        let fields =
            self.properties.iter().map(|(name, data_type)| (name.clone(), data_type.base().to_string().into()));
        let fields = serde_json::Map::from_iter([("count".to_owned(), "bigint".into())].into_iter().chain(fields));
        let layers = [json!({"id": self.name, "fields": fields})];
        let description = json!({
            "tilejson": "3.0.0", "name": self.name, "tiles": [tiles_url], "minzoom": 0, "maxzoom": MAX_ZOOM, "vector_layers": layers,
        });
        Ok(description.to_string())
    }

    pub async fn draw(&self, session: &mut Session, tile: &Tile) -> Result<Vec<u8>> {
        let Self { name, shape, filters, properties } = self;
        let Rect { west, south, east, north } = tile.degrees;
        let envelope = format!(
            "ST_MakeEnvelope({}, {WGS84})",
            [west, south, east, north].map(|side| format!("'{side:e}'")).join(", ")
        );
        let mut rows = format!("FROM {} WHERE ST_Intersects({shape}, {envelope}){filters}", quoted(name));
        let depth = DEPTH.min(tile.zoom + CELL_LEVELS);
        let cell = format!("{QUADTREE_CELL}({shape}, {depth})");
        let (mut cells, mut has_rows_to_draw) = (Vec::new(), false);
        let count = |row: &[Value]| {
            match row[0] {
                Value::Int(first_key) => cells.push((first_key as u64, row[1].int())),
                _ => has_rows_to_draw = true,
            }
            Ok(())
        };
        query(session, &format!("SELECT {cell}, count(*) {rows} GROUP BY 1"), count).await?;
        let (mut builder, locale) = (TileBuilder::default(), session.locale());
        let points: i64 = cells.iter().map(|(_, count)| count).sum();
        if points > MAX_POINTS {
            cells.sort_unstable();
            let column = builder.column("count", &Type::Int8);
            let mut heights = HashMap::new();
            for (first_key, count) in cells {
                let middle = tile.middle_of(first_key, depth);
                let y = *heights.entry(middle.y.to_bits()).or_insert_with(|| tile.y_of(middle.y));
                let place = Coord { x: tile.x_of(middle.x), y };
                builder.add_feature(&Vertex::from(place).into(), None, [(&column, &count.into())], &locale)?;
            }
            rows += &format!(" AND {cell} IS NULL");
        } else {
            has_rows_to_draw |= points > 0;
            builder.reserve(points as usize * properties.len());
        }
        if !has_rows_to_draw {
            return Ok(builder.finish(name, EXTENT));
        }
        let columns = Vec::from_iter(properties.iter().map(|(name, data_type)| builder.column(name, data_type)));
        let mut features = 0;
        let draw = |row: &[Value]| {
            let Some(figure) = tile.figure(row[0].bytes())? else { return Ok(()) };
            features += 1;
            if features > MAX_FEATURES {
                bail!(ProgramLimitExceeded, "a tile has at most {MAX_FEATURES} lines and polygons");
            }
            builder.add_feature(&figure, None, columns.iter().zip(&row[1..]), &locale)
        };
        let names = String::from_iter(properties.iter().map(|(name, _)| format!(", {}", quoted(name))));
        query(session, &format!("SELECT {shape}{names} {rows}"), draw).await?;
        Ok(builder.finish(name, EXTENT))
    }
}
