//! Writes WKT, EWKT and GeoJSON as PostGIS does.

use std::fmt::Write;

use geo::{Coord, Geometry, LineString, Point, Polygon};
use stardb_storage::space::Shape;
use stardb_storage::{Dimensions, ShapeKind, Type};

/// Writes a coordinate with at most so many decimal places, or with all that it needs.
pub fn write_ordinate(value: f64, places: Option<usize>, out: &mut String) {
    if value == 0.0 {
        return out.push('0');
    }
    let start = out.len();
    if !(value.abs() < 1e15 && value.abs() > 1e-8) {
        let mut text = String::new();
        crate::value::write_float(value, &Type::Float8, &mut text);
        if let Some((digits, places)) = text.split_once('e').map(|(digits, _)| digits).zip(places)
            && digits.split_once('.').is_some_and(|(_, decimals)| decimals.len() > places)
        {
            let rounded = format!("{value:.places$e}").parse().unwrap_or(value);
            text.clear();
            crate::value::write_float(rounded, &Type::Float8, &mut text);
        }
        return out.push_str(&text.replace("e-0", "e-"));
    } else if value.abs() < 1e-4 {
        _ = write!(out, "{value}");
    } else {
        let mut buffer = zmij::Buffer::new();
        let shortest = buffer.format_finite(value);
        out.push_str(shortest.strip_suffix(".0").unwrap_or(shortest));
    }
    let decimals = out[start..].bytes().rev().position(|byte| byte == b'.').unwrap_or(0);
    let Some(places) = places.filter(|places| decimals > *places) else { return };
    // It is the shortest digits that are rounded, which differs from rounding the float only in a tie.
    let rounded = if decimals == places + 1 && out.ends_with('5') {
        out[start..].parse::<bigdecimal::BigDecimal>().unwrap_or_default().round(places as i64).to_plain_string()
    } else {
        format!("{value:.places$}")
    };
    let rounded = if rounded.contains('.') { rounded.trim_end_matches('0').trim_end_matches('.') } else { &rounded };
    out.replace_range(start.., if rounded == "-0" { "0" } else { rounded });
}

/// The nested lists of coordinates that WKT and GeoJSON both write.
struct Lists<'a> {
    out: String,
    places: Option<usize>,
    format: Format,
    dimensions: Dimensions,
    /// The Z and M of the vertices that are still to come.
    extras: &'a [f64],
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Wkt,
    Ewkt,
    GeoJson,
}

impl Lists<'_> {
    fn list<T>(&mut self, items: impl IntoIterator<Item = T>, mut write: impl FnMut(&mut Self, T)) {
        self.out.push(if self.format == Format::GeoJson { '[' } else { '(' });
        let start = self.out.len();
        for item in items {
            if self.out.len() > start {
                self.out.push(',');
            }
            write(self, item);
        }
        if self.format == Format::GeoJson {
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
        let write = |lists: &mut Self, value: f64| match value.is_finite() || lists.format != Format::GeoJson {
            true => write_ordinate(value, lists.places, &mut lists.out),
            false => lists.out.push_str("null"),
        };
        let extras = self.extras.split_off(..self.dimensions.extra()).unwrap_or_default().iter().copied();
        if self.format == Format::GeoJson {
            self.list([point.x, point.y].into_iter().chain(extras.take(self.dimensions.has_z.into())), write);
        } else {
            write(self, point.x);
            for ordinate in [point.y].into_iter().chain(extras) {
                self.out.push(' ');
                write(self, ordinate);
            }
        }
    }

    /// EWKT has no brackets round each point of a multipoint.
    fn point(&mut self, point: &Point, is_bare: bool) {
        if point.x().is_nan() && point.y().is_nan() {
            _ = self.extras.split_off(..self.dimensions.extra());
            self.list([], Self::position);
        } else if is_bare {
            self.position(&point.0);
        } else {
            self.list([&point.0], Self::position);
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
            _ if self.format != Format::GeoJson => {
                let name = format!("{kind:?}").to_uppercase();
                match (self.format, self.dimensions.suffix()) {
                    (Format::Ewkt, "M") => write!(self.out, "{name}M"),
                    (Format::Ewkt, _) | (_, "") => write!(self.out, "{name}"),
                    (_, suffix) => write!(self.out, "{name} {suffix} "),
                }
            }
            ShapeKind::GeometryCollection => write!(self.out, "{{\"type\":\"{kind:?}\",\"geometries\":"),
            _ => write!(self.out, "{{\"type\":\"{kind:?}\",\"coordinates\":"),
        };
        match geometry {
            Geometry::Point(point) => self.point(point, self.format == Format::GeoJson),
            Geometry::Line(line) => self.line(&(*line).into()),
            Geometry::LineString(line) => self.line(line),
            Geometry::Polygon(polygon) => self.polygon(polygon),
            Geometry::Rect(rect) => self.polygon(&rect.to_polygon()),
            Geometry::Triangle(triangle) => self.polygon(&triangle.to_polygon()),
            Geometry::MultiPoint(points) => {
                self.list(points, |lists, point| lists.point(point, lists.format != Format::Wkt))
            }
            Geometry::MultiLineString(lines) => self.list(lines, Self::line),
            Geometry::MultiPolygon(polygons) => self.list(polygons, Self::polygon),
            Geometry::GeometryCollection(parts) => self.list(parts, Self::geometry),
        }
        if self.format == Format::GeoJson {
            self.out.push('}');
        }
    }
}

fn write(shape: &Shape, places: Option<usize>, format: Format) -> String {
    let mut lists =
        Lists { out: String::with_capacity(64), places, format, dimensions: shape.dimensions, extras: &shape.extras };
    lists.geometry(&shape.geometry);
    lists.out
}

pub fn to_wkt(shape: &Shape, places: usize) -> String {
    write(shape, Some(places), Format::Wkt)
}

pub fn to_ewkt(shape: &Shape, places: usize) -> String {
    let text = write(shape, Some(places), Format::Ewkt);
    if shape.srid == 0 { text } else { format!("SRID={};{text}", shape.srid) }
}

/// GeoJSON, with a `crs` if the shape has an SRID other than `implied`.
pub fn to_geojson(shape: &Shape, places: Option<usize>, implied: i32) -> String {
    let text = write(shape, places, Format::GeoJson);
    if shape.srid == 0 || shape.srid == implied {
        return text;
    }
    text.replacen(',', &format!(r#","crs":{{"type":"name","properties":{{"name":"EPSG:{}"}}}},"#, shape.srid), 1)
}

#[cfg(test)]
mod tests {
    use bigdecimal::BigDecimal;
    use rand::prelude::*;

    use super::*;

    #[test]
    fn an_ordinate_is_its_shortest_digits_rounded() {
        let mut random = StdRng::seed_from_u64(21);
        for _ in 0..50_000 {
            let digits = random.random_range(-99_999_999_999_999_999_i64..99_999_999_999_999_999);
            let digits = digits / 10_i64.pow(random.random_range(0..17));
            let value: f64 = format!("{digits}e-{}", random.random_range(3..18)).parse().unwrap();
            let places = random.random_range(0..16);
            let expected = zmij::Buffer::new().format(value).parse::<BigDecimal>().unwrap().round(places).normalized();
            let mut written = String::new();
            write_ordinate(value, Some(places as usize), &mut written);
            assert!(value.abs() <= 1e-8 || written == expected.to_plain_string(), "{value} {places}: {written}");
        }
    }
}
