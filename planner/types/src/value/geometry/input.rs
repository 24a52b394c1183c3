//! Reads WKT, EWKT, hex EWKB and GeoJSON.

use std::borrow::Cow;

use geo::{Coord, CoordsIter, Geometry, LineString, MultiLineString, MultiPoint, MultiPolygon, Point, Polygon};
use geozero::ToGeo;
use stardb_storage::Dimensions;
use stardb_storage::space::{MAX_NESTING, Shape, WGS84};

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
        Some(b'{') => parse_geojson(body, 0)?,
        Some(b'B' | b'b') => parse_box(body)?,
        _ => parse_wkt(body)?,
    };
    Ok(Shape { srid: srid.unwrap_or(shape.srid), ..shape })
}

/// Reads `BOX(1 2,3 4)` or `BOX3D(1 2,3 4)`.
fn parse_box(text: &str) -> Result<Shape> {
    let malformed = || invalid(text, "A box has two corners.");
    let (kind, corners) = text.strip_suffix(')').and_then(|text| text.split_once('(')).ok_or_else(malformed)?;
    let corner = |text: &str| text.split_ascii_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>().ok();
    let corners = corners.split(',').map(corner).collect::<Option<Vec<_>>>();
    let corners =
        corners.filter(|_| ["box", "box3d"].contains(&kind.to_ascii_lowercase().as_str())).ok_or_else(malformed)?;
    match corners.iter().map(Vec::as_slice).collect::<Vec<_>>()[..] {
        [&[x, y], &[other_x, other_y]] | [&[x, y, 0.0], &[other_x, other_y, 0.0]] => {
            Ok(super::from_box(&super::box_value([x.min(other_x), y.min(other_y), x.max(other_x), y.max(other_y)])))
        }
        [[_, _, _], [_, _, _]] => Err(Error::unsupported("a box with heights")),
        _ => Err(malformed()),
    }
}

/// Reads GeoJSON, which is in the SRID `otherwise` unless it has a `crs`.
pub fn parse_geojson(text: &str, otherwise: i32) -> Result<Shape> {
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
    let srid = if json["crs"].is_null() { otherwise } else { srid_of_crs(&json["crs"])? };
    if json["type"] == "Point" && json["coordinates"] == serde_json::json!([]) {
        return Ok(Shape::new(Point::new(f64::NAN, f64::NAN), srid));
    }
    if !is_sound(&json) {
        return Err(invalid(text, "A position needs two numbers."));
    }
    let geometry =
        geozero::geojson::GeoJson(text).to_geo().map_err(|_| invalid(text, "It is not a GeoJSON geometry."))?;
    Shape::check_vertices(geometry.coords_count())?;
    let mut heights = Vec::new();
    add_heights(&json, &mut heights);
    if heights.iter().all(Option::is_none) {
        return Ok(Shape::new(geometry, srid));
    } else if heights.len() != geometry.coords_count() {
        return Err(invalid(text, "A ring must end where it starts."));
    }
    let extras = heights.into_iter().map(Option::unwrap_or_default).collect();
    Ok(Shape { dimensions: Dimensions { has_z: true, has_m: false }, extras, ..Shape::new(geometry, srid) })
}

/// Adds the third number of each position.
fn add_heights(json: &serde_json::Value, heights: &mut Vec<Option<f64>>) {
    match json {
        serde_json::Value::Array(items) if items.first().is_some_and(serde_json::Value::is_number) => {
            heights.push(json[2].as_f64())
        }
        serde_json::Value::Array(items) => items.iter().for_each(|item| add_heights(item, heights)),
        serde_json::Value::Object(_) => {
            for name in ["coordinates", "geometries", "geometry", "features"] {
                add_heights(&json[name], heights);
            }
        }
        _ => {}
    }
}

/// Reads a `crs` with a name such as `EPSG:3857` or `urn:ogc:def:crs:EPSG::3857`.
pub fn srid_of_crs(crs: &serde_json::Value) -> Result<i32> {
    let name = crs["properties"]["name"].as_str().unwrap_or_default().to_ascii_uppercase();
    match name.rsplit(':').next().and_then(|number| number.parse::<u16>().ok()) {
        Some(srid) if name.contains("EPSG:") => Ok(srid.into()),
        _ if name.ends_with("CRS84") => Ok(WGS84),
        _ => Err(Error::unsupported(format_args!("the GeoJSON crs {}", excerpt(&crs.to_string())))
            .hint("Name an EPSG code.")),
    }
}

fn parse_wkt(text: &str) -> Result<Shape> {
    Shape::check_vertices(memchr::memchr_iter(b',', text.as_bytes()).count() + 1)?;
    super::plain_wkt::read(text).map_or_else(|| any_wkt(text), |geometry| Ok(Shape::new(geometry, 0)))
}

fn any_wkt(text: &str) -> Result<Shape> {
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
    let is_missing = |word: &str| {
        ["CIRCULAR", "COMPOUND", "CURVE", "MULTICURVE", "MULTISURFACE", "POLYHEDRAL", "TIN", "TRIANGLE"]
            .iter()
            .any(|start| word.starts_with(start))
    };
    if let Some((kind, _)) =
        words(text).find(|(word, after)| is_missing(word) && after.trim_ascii_start().starts_with('('))
    {
        return Err(Error::unsupported(format_args!("geometry type {}", excerpt(&kind))));
    }
    let dimensions = dimensions_of(text);
    let parsed: wkt::Wkt<f64> = declared(text, dimensions).parse().map_err(|error| invalid(text, error))?;
    let mut converter = Converter { extras: Vec::new(), dimensions };
    let geometry = converter.geometry(&parsed).map_err(|reason| invalid(text, reason))?;
    Ok(Shape { geometry, srid: 0, dimensions, extras: converter.extras })
}

/// The words of WKT in capitals, each with the brackets or numbers that follow it.
fn words(text: &str) -> impl Iterator<Item = (String, &str)> {
    let mut rest = text.trim_ascii_start();
    std::iter::from_fn(move || {
        let (word, after) = rest.split_at(rest.find(|next: char| !next.is_ascii_alphabetic()).unwrap_or(rest.len()));
        // The letter of an exponent starts no word.
        let starts_word = |pair: &[u8]| pair[1].is_ascii_alphabetic() && !pair[0].is_ascii_digit() && pair[0] != b'.';
        let between;
        (between, rest) =
            after.split_at(after.as_bytes().windows(2).position(starts_word).map_or(after.len(), |end| end + 1));
        (word.len() + between.len() > 0).then(|| (word.to_ascii_uppercase(), between))
    })
}

/// PostGIS takes `POINTM(1 2 3)` and `POINT(1 2 3)`, where the standard wants `POINT M (1 2 3)` and `POINT Z (1 2 3)`.
fn dimensions_of(text: &str) -> Dimensions {
    for (word, after) in words(text) {
        if word.ends_with(['Z', 'M']) {
            return Dimensions { has_z: word.trim_end_matches('M').ends_with('Z'), has_m: word.ends_with('M') };
        }
        let mut counts = after.split(['(', ',', ')']).map(|position| position.split_ascii_whitespace().count());
        if let Some(count) = counts.find(|count| *count > 0) {
            return Dimensions { has_z: count > 2, has_m: count > 3 };
        }
    }
    Dimensions::XY
}

/// The text with the dimensions after each kind, as the standard has them.
fn declared(text: &str, dimensions: Dimensions) -> Cow<'_, str> {
    if dimensions == Dimensions::XY {
        return text.into();
    }
    let suffix = dimensions.suffix();
    let respelt = |(word, after): (String, &str)| match word.strip_suffix(suffix).unwrap_or(&word) {
        "" => after.to_owned(),
        kind if ["POINT", "STRING", "POLYGON", "COLLECTION"].iter().any(|end| kind.ends_with(end)) => {
            format!("{kind} {suffix} {after}")
        }
        _ => format!("{word}{after}"),
    };
    words(text).map(respelt).collect()
}

/// Turns parsed WKT into a geometry, and keeps each vertex's Z and M.
struct Converter {
    extras: Vec<f64>,
    dimensions: Dimensions,
}

impl Converter {
    fn coordinate(&mut self, vertex: &wkt::types::Coord<f64>) -> Result<Coord, &'static str> {
        if (Dimensions { has_z: vertex.z.is_some(), has_m: vertex.m.is_some() }) != self.dimensions {
            return Err("The parts have different dimensions.");
        }
        self.extras.extend(vertex.z.into_iter().chain(vertex.m));
        Ok(Coord { x: vertex.x, y: vertex.y })
    }

    fn point(&mut self, point: &wkt::types::Point<f64>) -> Result<Point, &'static str> {
        if let Some(vertex) = point.coord() {
            return self.coordinate(vertex).map(Point);
        }
        self.extras.extend(std::iter::repeat_n(f64::NAN, self.dimensions.extra()));
        Ok(Point::new(f64::NAN, f64::NAN))
    }

    fn line(&mut self, line: &wkt::types::LineString<f64>) -> Result<LineString, &'static str> {
        if line.coords().len() == 1 {
            return Err("A line needs two points.");
        }
        line.coords().iter().map(|vertex| self.coordinate(vertex)).collect()
    }

    fn polygon(&mut self, polygon: &wkt::types::Polygon<f64>) -> Result<Polygon, &'static str> {
        let rings = polygon.rings().iter().map(|ring| self.line(ring)).collect::<Result<Vec<_>, _>>()?;
        if !rings.iter().all(|ring| ring.0.len() >= 4 && ring.is_closed()) {
            return Err("A ring needs four points, the last the same as the first.");
        }
        let mut rings = rings.into_iter();
        Ok(Polygon::new(rings.next().unwrap_or_else(LineString::empty), rings.collect()))
    }

    fn geometry(&mut self, parsed: &wkt::Wkt<f64>) -> Result<Geometry, &'static str> {
        Ok(match parsed {
            wkt::Wkt::Point(point) => self.point(point)?.into(),
            wkt::Wkt::LineString(line) => self.line(line)?.into(),
            wkt::Wkt::Polygon(polygon) => self.polygon(polygon)?.into(),
            wkt::Wkt::MultiPoint(parts) => {
                MultiPoint(parts.points().iter().map(|part| self.point(part)).collect::<Result<_, _>>()?).into()
            }
            wkt::Wkt::MultiLineString(parts) => {
                MultiLineString(parts.line_strings().iter().map(|part| self.line(part)).collect::<Result<_, _>>()?)
                    .into()
            }
            wkt::Wkt::MultiPolygon(parts) => {
                MultiPolygon(parts.polygons().iter().map(|part| self.polygon(part)).collect::<Result<_, _>>()?).into()
            }
            wkt::Wkt::GeometryCollection(parts) => Geometry::GeometryCollection(
                parts.geometries().iter().map(|part| self.geometry(part)).collect::<Result<_, _>>()?,
            ),
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn the_quick_reader_reads_what_the_general_one_does() {
        let mut random = StdRng::seed_from_u64(21);
        let texts = [
            "POINT(1 -2.5)",
            "linestring (0 0, 1e2 1.25,3 4)",
            "POLYGON((0 0,4 0,4 4,0 0),(1 1,2 1,2 2,1 1))",
            "MULTIPOLYGON(((0 0,1 0,1 1,0 0)), ((5 5,6 5,6 6,5 5)))",
        ];
        let mut taken = 0;
        for _ in 0..30_000 {
            let mut text = (*texts.choose(&mut random).unwrap()).to_owned();
            for _ in 0..random.random_range(0..3) {
                let at = random.random_range(0..text.len());
                let piece =
                    ["", " ", "\n", "7", ".", "-", "+", "e", ",", "(", ")", " 3", "Z"].choose(&mut random).unwrap();
                text.replace_range(at..at + random.random_range(0..2), piece);
            }
            if let Some(geometry) = super::super::plain_wkt::read(&text) {
                assert_eq!(
                    any_wkt(&text).ok().map(|shape| shape.encode()),
                    Some(Shape::new(geometry, 0).encode()),
                    "{text}"
                );
                taken += 1;
            }
        }
        assert!(taken > 10_000);
    }
}
