//! Geometry values, which are little-endian, two-dimensional EWKB.
//!
//! The reader is written here because it takes clients' bytes: it trusts no count that the input is too short for, and
//! bounds the nesting. The existing crates reserve memory first.

use geo::{Coord, Geometry, GeometryCollection, LineString, MultiLineString, MultiPoint, MultiPolygon, Point, Polygon};

use super::Circle;
use crate::{Error, Result, ShapeKind};

pub const WGS84: i32 = 4326;
/// How deep geometry collections may nest.
pub const MAX_NESTING: usize = 32;
/// The most vertices that one geometry may have.
const MAX_VERTICES: usize = 1_000_000;
/// The length of a point with an SRID.
pub const POINT_BYTES: usize = 25;

const HAS_Z: u32 = 0x8000_0000;
const HAS_M: u32 = 0x4000_0000;
const HAS_SRID: u32 = 0x2000_0000;
const POINT_HEADER: [u8; 9] = [1, 1, 0, 0, 0x20, 0xE6, 0x10, 0, 0];
const BARE_POINT_HEADER: [u8; 5] = [1, 1, 0, 0, 0];

/// A decoded geometry value. An empty point is two NaNs, and SRID 0 means none.
#[derive(Debug, Clone, PartialEq)]
pub struct Shape {
    pub geometry: Geometry,
    pub srid: i32,
}

/// The coordinates of a value that is a point in longitude and latitude.
#[inline]
pub fn read_point(value: &[u8]) -> Option<(f64, f64)> {
    let (header, coordinates) = value.split_last_chunk::<16>()?;
    let ([x, y], _) = coordinates.as_chunks::<8>() else {
        return None;
    };
    (header == POINT_HEADER || header == BARE_POINT_HEADER).then(|| (f64::from_le_bytes(*x), f64::from_le_bytes(*y)))
}

/// A point with SRID 4326 as a value.
#[inline]
pub fn write_point(x: f64, y: f64) -> [u8; POINT_BYTES] {
    let mut value = [0; POINT_BYTES];
    value[..9].copy_from_slice(&POINT_HEADER);
    value[9..17].copy_from_slice(&x.to_le_bytes());
    value[17..].copy_from_slice(&y.to_le_bytes());
    value
}

impl Shape {
    pub fn new(geometry: impl Into<Geometry>, srid: i32) -> Self {
        let geometry = match geometry.into() {
            Geometry::Line(line) => LineString::from(line).into(),
            Geometry::Rect(rect) => rect.to_polygon().into(),
            Geometry::Triangle(triangle) => triangle.to_polygon().into(),
            other => other,
        };
        Self { geometry, srid }
    }

    /// Reads WKB or EWKB of either byte order, dropping Z and M. A circle gives its outline.
    pub fn decode(value: &[u8]) -> Result<Self> {
        if let Some(circle) = Circle::from_bytes(value) {
            return Ok(Self::new(circle.polygon(), WGS84));
        }
        let mut reader = Reader { rest: value, little_endian: true, dimensions: 2, srid: 0, vertices: 0 };
        let geometry = reader.geometry(0)?;
        if !reader.rest.is_empty() {
            return Err(invalid("bytes are left after the WKB"));
        }
        Ok(Self::new(geometry, reader.srid))
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut value = Vec::with_capacity(POINT_BYTES);
        write_geometry(&self.geometry, self.srid, &mut value);
        value
    }

    pub fn kind(&self) -> ShapeKind {
        Self::kind_of(&self.geometry)
    }

    pub fn kind_of(geometry: &Geometry) -> ShapeKind {
        match geometry {
            Geometry::Point(_) => ShapeKind::Point,
            Geometry::Line(_) | Geometry::LineString(_) => ShapeKind::LineString,
            Geometry::Polygon(_) | Geometry::Rect(_) | Geometry::Triangle(_) => ShapeKind::Polygon,
            Geometry::MultiPoint(_) => ShapeKind::MultiPoint,
            Geometry::MultiLineString(_) => ShapeKind::MultiLineString,
            Geometry::MultiPolygon(_) => ShapeKind::MultiPolygon,
            Geometry::GeometryCollection(_) => ShapeKind::GeometryCollection,
        }
    }

    /// The SRID, with none taken as longitude and latitude.
    pub fn effective_srid(&self) -> i32 {
        if self.srid == 0 { WGS84 } else { self.srid }
    }

    pub fn check_vertices(count: usize) -> Result<()> {
        match count <= MAX_VERTICES {
            true => Ok(()),
            false => Err(Error::Limit(format!("a geometry may have at most {MAX_VERTICES} vertices"))),
        }
    }

    /// Refuses two effective SRIDs that differ.
    pub fn check_srids(first: i32, second: i32) -> Result<()> {
        match first == second {
            true => Ok(()),
            false => Err(invalid(format!("operation on mixed SRIDs ({first} and {second})"))),
        }
    }
}

fn invalid(reason: impl Into<String>) -> Error {
    Error::InvalidGeometry(reason.into())
}

struct Reader<'a> {
    rest: &'a [u8],
    little_endian: bool,
    dimensions: u32,
    srid: i32,
    vertices: usize,
}

impl Reader<'_> {
    /// The next bytes, least significant first.
    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk::<N>().ok_or_else(|| invalid("the WKB ends early"))?;
        self.rest = rest;
        let mut bytes = *bytes;
        if !self.little_endian {
            bytes.reverse();
        }
        Ok(bytes)
    }

    fn many<T>(&mut self, mut read: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let count = u32::from_le_bytes(self.take()?);
        (0..count).map(|_| read(self)).collect()
    }

    fn coordinate(&mut self) -> Result<Coord> {
        self.vertices += 1;
        Shape::check_vertices(self.vertices)?;
        let (x, y) = (f64::from_le_bytes(self.take()?), f64::from_le_bytes(self.take()?));
        for _ in 2..self.dimensions {
            self.take::<8>()?;
        }
        Ok(Coord { x, y })
    }

    fn line(&mut self) -> Result<LineString> {
        self.many(Self::coordinate).map(LineString)
    }

    fn parts<T: TryFrom<Geometry>>(&mut self, depth: usize) -> Result<Vec<T>> {
        self.many(|reader| T::try_from(reader.geometry(depth + 1)?).map_err(|_| invalid("a part is of the wrong kind")))
    }

    fn geometry(&mut self, depth: usize) -> Result<Geometry> {
        if depth > MAX_NESTING {
            return Err(Error::Limit(format!("a geometry nests deeper than {MAX_NESTING}")));
        }
        self.little_endian = match self.take()? {
            [order @ (0 | 1)] => order == 1,
            _ => return Err(invalid("unknown byte order in WKB")),
        };
        let code = u32::from_le_bytes(self.take()?);
        let number = code & !(HAS_Z | HAS_M | HAS_SRID);
        self.dimensions = 2 + (code & (HAS_Z | HAS_M) | (number / 1000).min(3)).count_ones();
        if code & HAS_SRID != 0 {
            let srid = i32::from_le_bytes(self.take()?);
            self.srid = if depth == 0 { srid.max(0) } else { self.srid };
        }
        Ok(match number % 1000 {
            1 => Point(self.coordinate()?).into(),
            2 => self.line()?.into(),
            3 => {
                let rings = self.many(Self::line)?;
                if !rings.iter().all(LineString::is_closed) {
                    return Err(invalid("a polygon's ring is not closed"));
                }
                let mut rings = rings.into_iter();
                Polygon::new(rings.next().unwrap_or_else(LineString::empty), rings.collect()).into()
            }
            4 => MultiPoint(self.parts(depth)?).into(),
            5 => MultiLineString(self.parts(depth)?).into(),
            6 => MultiPolygon(self.parts(depth)?).into(),
            7 => Geometry::GeometryCollection(GeometryCollection(self.parts(depth)?)),
            _ => return Err(invalid(format!("unknown WKB type {number}"))),
        })
    }
}

fn write_geometry(geometry: &Geometry, srid: i32, out: &mut Vec<u8>) {
    write_header(Shape::kind_of(geometry), srid, out);
    match geometry {
        Geometry::Point(point) => write_coordinate(&point.0, out),
        Geometry::Line(line) => write_line(&(*line).into(), out),
        Geometry::LineString(line) => write_line(line, out),
        Geometry::Polygon(polygon) => write_polygon(polygon, out),
        Geometry::Rect(rect) => write_polygon(&rect.to_polygon(), out),
        Geometry::Triangle(triangle) => write_polygon(&triangle.to_polygon(), out),
        Geometry::MultiPoint(points) => write_many(&points.0, out, |point, out| {
            write_header(ShapeKind::Point, 0, out);
            write_coordinate(&point.0, out);
        }),
        Geometry::MultiLineString(lines) => write_many(&lines.0, out, |line, out| {
            write_header(ShapeKind::LineString, 0, out);
            write_line(line, out);
        }),
        Geometry::MultiPolygon(polygons) => write_many(&polygons.0, out, |polygon, out| {
            write_header(ShapeKind::Polygon, 0, out);
            write_polygon(polygon, out);
        }),
        Geometry::GeometryCollection(parts) => {
            write_many(&parts.0, out, |part, out| write_geometry(part, 0, out));
        }
    }
}

fn write_header(kind: ShapeKind, srid: i32, out: &mut Vec<u8>) {
    out.push(1);
    out.extend((kind as u32 | if srid == 0 { 0 } else { HAS_SRID }).to_le_bytes());
    if srid != 0 {
        out.extend(srid.to_le_bytes());
    }
}

fn write_many<T>(items: &[T], out: &mut Vec<u8>, write: impl Fn(&T, &mut Vec<u8>)) {
    out.extend((items.len() as u32).to_le_bytes());
    items.iter().for_each(|item| write(item, out));
}

fn write_coordinate(coordinate: &Coord, out: &mut Vec<u8>) {
    out.extend(coordinate.x.to_le_bytes());
    out.extend(coordinate.y.to_le_bytes());
}

fn write_line(line: &LineString, out: &mut Vec<u8>) {
    write_many(&line.0, out, write_coordinate);
}

fn write_polygon(polygon: &Polygon, out: &mut Vec<u8>) {
    let shell = Some(polygon.exterior()).filter(|shell| !shell.0.is_empty());
    let rings: Vec<_> = shell.into_iter().chain(polygon.interiors()).collect();
    write_many(&rings, out, |ring, out| write_line(ring, out));
}
