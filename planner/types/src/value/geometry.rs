//! Geometry as text: WKT, EWKT, hex EWKB and GeoJSON in, and PostGIS's WKT and GeoJSON out.

use std::borrow::Cow;
use std::fmt::Write;

use geo::{Coord, CoordsIter, Geometry, GeometryCollection, LineString, MapCoordsInPlace, Point, Polygon};
use geozero::ToGeo;
use stardb_storage::space::{Circle, MAX_NESTING, Rect, Shape, WGS84};
use stardb_storage::{ShapeKind, Type};

use crate::error::excerpt;
use crate::{Code, Error, Result, bail};

fn invalid(text: &str, reason: impl ToString) -> Error {
    Code::InvalidTextRepresentation
        .error(format_args!("invalid input syntax for type geometry: \"{}\"", excerpt(text)))
        .detail(excerpt(&reason.to_string()))
        .hint("A geometry is WKT such as 'POINT(-73.98 40.75)', EWKT, hex EWKB or GeoJSON.")
}

pub fn parse(text: &str) -> Result<Shape> {
    let mut body = text.trim_ascii();
    let mut srid = None;
    if let Some((prefix, rest)) = body.split_once(';').filter(|_| !body.starts_with('{')) {
        let number = prefix.to_ascii_lowercase().strip_prefix("srid=").and_then(|number| number.parse::<i32>().ok());
        srid = Some(number.ok_or_else(|| invalid(text, "The SRID is not a number."))?.max(0));
        body = rest;
    }
    let shape = match body.bytes().next() {
        Some(b'0') => Shape::decode(&hex::decode(body).map_err(|error| invalid(text, error))?)?,
        Some(b'{') => Shape::new(parse_geojson(body)?, WGS84),
        Some(b'B' | b'b') => Shape::new(parse_box(body).ok_or_else(|| invalid(text, "A box has two corners."))?, 0),
        _ => Shape::new(parse_wkt(body)?, 0),
    };
    Ok(Shape { srid: srid.unwrap_or(shape.srid), ..shape })
}

/// Reads `BOX(1 2,3 4)` or `BOX3D(1 2 0,3 4 0)`.
fn parse_box(text: &str) -> Option<Polygon> {
    let (kind, corners) = text.strip_suffix(')')?.split_once('(')?;
    let corner = |text: &str| {
        let mut numbers = text.split_ascii_whitespace().map(str::parse::<f64>);
        Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
    };
    let (first, second) =
        corners.split_once(',').filter(|_| ["box", "box3d"].contains(&kind.to_ascii_lowercase().as_str()))?;
    Some(rectangle(&Rect::around([corner(first)?, corner(second)?])))
}

/// A rectangle with its corners in PostGIS's order.
pub fn rectangle(&Rect { west, south, east, north }: &Rect) -> Polygon {
    Polygon::new(vec![(west, south), (west, north), (east, north), (east, south), (west, south)].into(), Vec::new())
}

pub fn parse_geojson(text: &str) -> Result<Geometry> {
    // geozero's reader indexes into positions without checking their length, and closes rings that are open.
    fn is_sound(json: &serde_json::Value) -> bool {
        match json {
            serde_json::Value::Array(items) if items.iter().any(serde_json::Value::is_number) => items.len() >= 2,
            serde_json::Value::Array(items) => {
                items.iter().all(|item| item.as_array().is_none_or(|inner| !inner.is_empty()) && is_sound(item))
            }
            serde_json::Value::Object(members) => {
                members.iter().filter(|(name, _)| *name != "properties").all(|(_, member)| is_sound(member))
            }
            _ => true,
        }
    }
    // Estimate the vertices before memory is spent on parsing. A position has up to four numbers.
    Shape::check_vertices(text.matches(',').count() / 4)?;
    let json: serde_json::Value = serde_json::from_str(text).map_err(|error| invalid(text, error))?;
    if json["type"] == "Point" && json["coordinates"] == serde_json::json!([]) {
        return Ok(Point::new(f64::NAN, f64::NAN).into());
    }
    if !is_sound(&json) {
        return Err(invalid(text, "A position needs two numbers."));
    }
    let geometry = geozero::geojson::GeoJson(text).to_geo().map_err(|error| invalid(text, error))?;
    Shape::check_vertices(geometry.coords_count())?;
    Ok(geometry)
}

pub fn parse_wkt(text: &str) -> Result<Geometry> {
    Shape::check_vertices(text.matches(',').count() + 1)?;
    let mut depth = 0;
    let mut closed_at = None;
    for (position, byte) in text.bytes().enumerate().filter(|(_, byte)| matches!(byte, b'(' | b')')) {
        depth += if byte == b'(' { 1 } else { -1 };
        if depth > MAX_NESTING as i32 {
            bail!(ProgramLimitExceeded, "a geometry nests deeper than {MAX_NESTING}");
        }
        closed_at = closed_at.or((depth == 0).then_some(position));
    }
    if closed_at.is_some_and(|position| !text[position + 1..].trim_ascii().is_empty()) {
        return Err(invalid(text, "Text follows the geometry."));
    }
    let parsed: wkt::Wkt<f64> = declare_dimensions(text).parse().map_err(|error| invalid(text, error))?;
    from_wkt(parsed).map_err(|reason| invalid(text, reason))
}

/// PostGIS takes `POINT(1 2 3)`, where the standard wants `POINT Z (1 2 3)`.
fn declare_dimensions(text: &str) -> Cow<'_, str> {
    let Some((kind, rest)) = text.split_once('(').filter(|(kind, _)| !kind.trim_ascii().contains(' ')) else {
        return text.into();
    };
    let first = rest.trim_start_matches(['(', ' ']).split([',', ')']).next().unwrap_or_default();
    match first.split_ascii_whitespace().count() {
        _ if kind.trim_ascii().ends_with(['Z', 'z', 'M', 'm']) || first.contains('(') => text.into(),
        3 => format!("{kind} Z({rest}").into(),
        4 => format!("{kind} ZM({rest}").into(),
        _ => text.into(),
    }
}

fn from_wkt(parsed: wkt::Wkt<f64>) -> Result<Geometry, String> {
    let check_rings = |polygon: &wkt::types::Polygon<f64>| {
        let ends = |ring: &wkt::types::LineString<f64>| {
            [ring.coords().first(), ring.coords().last()].map(|end| end.map(|end| (end.x, end.y)))
        };
        match polygon.rings().iter().all(|ring| ring.coords().len() >= 4 && ends(ring)[0] == ends(ring)[1]) {
            true => Ok(()),
            false => Err("A ring needs four points, the last the same as the first.".to_owned()),
        }
    };
    match &parsed {
        wkt::Wkt::Point(point) if point.coord().is_none() => return Ok(Point::new(f64::NAN, f64::NAN).into()),
        wkt::Wkt::LineString(line) if line.coords().len() == 1 => return Err("A line needs two points.".to_owned()),
        wkt::Wkt::Polygon(polygon) => check_rings(polygon)?,
        wkt::Wkt::MultiPolygon(parts) => parts.polygons().iter().try_for_each(check_rings)?,
        wkt::Wkt::GeometryCollection(parts) => {
            let parts = parts.geometries().iter().cloned().map(from_wkt).collect::<Result<_, _>>()?;
            return Ok(Geometry::GeometryCollection(GeometryCollection(parts)));
        }
        _ => {}
    }
    Geometry::try_from(parsed).map_err(|error| error.to_string())
}

/// Checks a shape against a column's kind and SRID. A shape without an SRID adopts the column's.
pub fn conform(shape: Shape, kind: Option<ShapeKind>, srid: Option<i32>) -> Result<Shape> {
    if let Some(srid) = srid.filter(|srid| shape.srid != 0 && shape.srid != *srid) {
        bail!(InvalidParameterValue, "geometry SRID ({}) does not match column SRID ({srid})", shape.srid);
    }
    if let Some(kind) = kind.filter(|kind| *kind != shape.kind()) {
        bail!(InvalidParameterValue, "geometry type ({:?}) does not match column type ({kind:?})", shape.kind());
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

/// Writes a coordinate with at most so many decimal places, or with all that it needs.
pub fn write_ordinate(value: f64, places: Option<usize>, out: &mut String) {
    let plain = value.abs() < 1e15 && value.abs() > 1e-8;
    let shortest = format!("{value}");
    let decimals = shortest.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    match places {
        _ if value == 0.0 => out.push('0'),
        _ if !plain => {
            let mut text = String::new();
            super::write_float(value, &Type::Float8, &mut text);
            out.push_str(&text.replace("e-0", "e-"));
        }
        Some(places) if decimals > places => {
            let rounded =
                shortest.parse::<bigdecimal::BigDecimal>().unwrap_or_default().round(places as i64).normalized();
            _ = write!(out, "{}", rounded.to_plain_string());
        }
        _ => out.push_str(&shortest),
    }
}

/// The nested lists of coordinates that WKT and GeoJSON both write.
struct Lists<'a> {
    out: &'a mut String,
    places: Option<usize>,
    json: bool,
}

impl Lists<'_> {
    fn list<T>(&mut self, items: impl IntoIterator<Item = T>, mut write: impl FnMut(&mut Self, T)) {
        self.out.push(if self.json { '[' } else { '(' });
        let start = self.out.len();
        for item in items {
            if self.out.len() > start {
                self.out.push(',');
            }
            write(self, item);
        }
        if self.json {
            self.out.push(']');
        } else if self.out.len() > start {
            self.out.push(')');
        } else {
            self.out.pop();
            let after_name = self.out.ends_with(|letter: char| letter.is_ascii_alphabetic());
            self.out.push_str(if after_name { " EMPTY" } else { "EMPTY" });
        }
    }

    fn position(&mut self, point: &Coord) {
        let write = |lists: &mut Self, value: f64| match value.is_finite() || !lists.json {
            true => write_ordinate(value, lists.places, lists.out),
            false => lists.out.push_str("null"),
        };
        if self.json {
            self.list([point.x, point.y], write);
        } else {
            write(self, point.x);
            self.out.push(' ');
            write(self, point.y);
        }
    }

    fn point(&mut self, point: &Point) {
        match Some(&point.0).filter(|point| !(point.x.is_nan() && point.y.is_nan())) {
            Some(point) if self.json => self.position(point),
            point => self.list(point, Self::position),
        }
    }

    fn line(&mut self, line: &LineString) {
        self.list(&line.0, Self::position);
    }

    fn polygon(&mut self, polygon: &Polygon) {
        let shell = Some(polygon.exterior()).filter(|shell| !shell.0.is_empty());
        self.list(shell.into_iter().chain(polygon.interiors()), Self::line);
    }

    fn geometry(&mut self, geometry: &Geometry) {
        let kind = Shape::kind_of(geometry);
        _ = match kind {
            _ if !self.json => write!(self.out, "{}", format!("{kind:?}").to_uppercase()),
            ShapeKind::GeometryCollection => write!(self.out, "{{\"type\":\"{kind:?}\",\"geometries\":"),
            _ => write!(self.out, "{{\"type\":\"{kind:?}\",\"coordinates\":"),
        };
        match geometry {
            Geometry::Point(point) => self.point(point),
            Geometry::Line(line) => self.line(&(*line).into()),
            Geometry::LineString(line) => self.line(line),
            Geometry::Polygon(polygon) => self.polygon(polygon),
            Geometry::Rect(rect) => self.polygon(&rect.to_polygon()),
            Geometry::Triangle(triangle) => self.polygon(&triangle.to_polygon()),
            Geometry::MultiPoint(points) => self.list(points, Self::point),
            Geometry::MultiLineString(lines) => self.list(lines, Self::line),
            Geometry::MultiPolygon(polygons) => self.list(polygons, Self::polygon),
            Geometry::GeometryCollection(parts) => self.list(parts, Self::geometry),
        }
        if self.json {
            self.out.push('}');
        }
    }
}

pub fn to_wkt(geometry: &Geometry, places: usize) -> String {
    let mut text = String::new();
    Lists { out: &mut text, places: Some(places), json: false }.geometry(geometry);
    text
}

pub fn to_geojson(geometry: &Geometry, places: Option<usize>) -> String {
    let mut text = String::new();
    Lists { out: &mut text, places, json: true }.geometry(geometry);
    text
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
