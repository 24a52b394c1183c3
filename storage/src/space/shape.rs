//! Geometry values, which are little-endian EWKB.
//!
//! The reader is written here because it takes clients' bytes: it trusts no count that the input is too short for, and
//! bounds the nesting. The existing crates reserve memory first.

use geo::{
    Coord, CoordsIter, Geometry, GeometryCollection, LineString, MultiLineString, MultiPoint, MultiPolygon, Point,
    Polygon,
};

use super::Circle;
use crate::{Dimensions, Error, Result, ShapeKind};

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
    pub dimensions: Dimensions,
    /// The Z and then the M of each vertex, as far as it has them, in the order of `geometry.coords_iter()`.
    pub extras: Vec<f64>,
}

/// The X and Y of a value that is a point in longitude and latitude.
#[inline]
pub fn read_point(value: &[u8]) -> Option<(f64, f64)> {
    let (header, coordinates) = value.split_last_chunk::<16>()?;
    let ([x, y], _) = coordinates.as_chunks::<8>() else {
        return None;
    };
    if header == POINT_HEADER || header == BARE_POINT_HEADER {
        return Some((f64::from_le_bytes(*x), f64::from_le_bytes(*y)));
    }
    read_point_with_extras(value)
}

fn read_point_with_extras(value: &[u8]) -> Option<(f64, f64)> {
    let [1, 1, 0, 0, flags, rest @ ..] = value else { return None };
    let has_srid = u32::from(*flags) << 24 & HAS_SRID != 0;
    let ordinates = if has_srid { rest.strip_prefix(&WGS84.to_le_bytes())? } else { rest };
    let ([x, y, _, ..], _) = ordinates.as_chunks() else { return None };
    Some((f64::from_le_bytes(*x), f64::from_le_bytes(*y)))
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
        Self { geometry, srid, dimensions: Dimensions::XY, extras: Vec::new() }
    }

    /// Reads WKB or EWKB of either byte order. A circle gives its outline.
    pub fn decode(value: &[u8]) -> Result<Self> {
        if super::is_plain_point(value)
            && let Some((x, y)) = read_point(value)
        {
            let geometry = Geometry::Point(geo::Point::new(x, y));
            return Ok(Self { geometry, srid: WGS84, dimensions: Dimensions::XY, extras: Vec::new() });
        }
        if let Some(circle) = Circle::from_bytes(value) {
            return Ok(Self::new(circle.polygon(), WGS84));
        }
        let mut reader = Reader {
            rest: value,
            little_endian: true,
            dimensions: Dimensions::XY,
            extras: Vec::new(),
            srid: 0,
            vertices: 0,
        };
        let geometry = reader.geometry(0)?;
        if !reader.rest.is_empty() {
            return Err(invalid("bytes are left after the WKB"));
        }
        Ok(Self { geometry, srid: reader.srid, dimensions: reader.dimensions, extras: reader.extras })
    }

    /// Decodes a value for the planar algorithms, which would take an empty point among its parts for a place.
    pub fn decode_without_empty_parts(value: &[u8]) -> Result<Self> {
        let shape = Self::decode(value)?;
        Ok(Self::new(without_empty_parts(shape.geometry), shape.srid))
    }

    pub fn encode(&self) -> Vec<u8> {
        self.encode_as(Encoding { is_iso: false, is_little_endian: true })
    }

    pub fn encode_as(&self, encoding: Encoding) -> Vec<u8> {
        let mut writer = Writer {
            out: Vec::with_capacity(POINT_BYTES),
            encoding,
            dimensions: self.dimensions,
            extras: &self.extras,
        };
        writer.geometry(&self.geometry, if encoding.is_iso { 0 } else { self.srid });
        writer.out
    }

    /// The Z of each vertex, if the shape has it.
    pub fn heights(&self) -> impl Iterator<Item = f64> {
        self.extras.iter().copied().step_by(self.dimensions.extra().max(1)).filter(|_| self.dimensions.has_z)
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
    dimensions: Dimensions,
    extras: Vec<f64>,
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
        for _ in 0..self.dimensions.extra() {
            let ordinate = f64::from_le_bytes(self.take()?);
            self.extras.push(ordinate);
        }
        Ok(Coord { x, y })
    }

    fn line(&mut self) -> Result<LineString> {
        if self.dimensions.extra() > 0 || !self.little_endian {
            return self.many(Self::coordinate).map(LineString);
        }
        let count = u32::from_le_bytes(self.take()?) as usize;
        let bytes = self.rest.split_off(..16 * count).ok_or_else(|| invalid("the WKB ends early"))?;
        self.vertices += count;
        Shape::check_vertices(self.vertices)?;
        let pairs = bytes.as_chunks::<8>().0.as_chunks().0.iter();
        Ok(LineString(pairs.map(|[x, y]| Coord { x: f64::from_le_bytes(*x), y: f64::from_le_bytes(*y) }).collect()))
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
        let dimensions = Dimensions {
            has_z: code & HAS_Z != 0 || matches!(number / 1000, 1 | 3),
            has_m: code & HAS_M != 0 || matches!(number / 1000, 2 | 3),
        };
        if depth > 0 && dimensions != self.dimensions {
            return Err(invalid("the parts of a geometry have different dimensions"));
        }
        self.dimensions = dimensions;
        if code & HAS_SRID != 0 {
            let srid = i32::from_le_bytes(self.take()?);
            self.srid = if depth == 0 { srid.max(0) } else { self.srid };
        }
        Ok(match number % 1000 {
            1 => Point(self.coordinate()?).into(),
            2 => self.line()?.into(),
            3 => {
                let mut rings = self.many(Self::line)?;
                rings.retain(|ring| !ring.0.is_empty());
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

fn without_empty_parts(geometry: Geometry) -> Geometry {
    let is_somewhere = |point: Coord| !(point.x.is_nan() && point.y.is_nan());
    match geometry {
        Geometry::MultiPoint(points) => {
            MultiPoint(points.into_iter().filter(|point| is_somewhere(point.0)).collect()).into()
        }
        Geometry::MultiLineString(lines) => {
            MultiLineString(lines.into_iter().filter(|line| !line.0.is_empty()).collect()).into()
        }
        Geometry::MultiPolygon(parts) => {
            MultiPolygon(parts.into_iter().filter(|part| !part.exterior().0.is_empty()).collect()).into()
        }
        Geometry::GeometryCollection(parts) => {
            let parts = parts.into_iter().filter(|part| part.coords_iter().any(is_somewhere));
            Geometry::GeometryCollection(parts.map(without_empty_parts).collect())
        }
        other => other,
    }
}

#[derive(Clone, Copy)]
pub struct Encoding {
    /// The standard's WKB, which has no SRID and other codes for Z and M than PostGIS's EWKB.
    pub is_iso: bool,
    pub is_little_endian: bool,
}

struct Writer<'a> {
    out: Vec<u8>,
    encoding: Encoding,
    dimensions: Dimensions,
    /// The Z and M of the vertices that are still to come.
    extras: &'a [f64],
}

impl Writer<'_> {
    /// Writes bytes that are given least significant first.
    fn put<const N: usize>(&mut self, mut bytes: [u8; N]) {
        if !self.encoding.is_little_endian {
            bytes.reverse();
        }
        self.out.extend(bytes);
    }

    fn geometry(&mut self, geometry: &Geometry, srid: i32) {
        self.header(Shape::kind_of(geometry), srid);
        match geometry {
            Geometry::Point(point) => self.coordinate(&point.0),
            Geometry::Line(line) => self.line(&(*line).into()),
            Geometry::LineString(line) => self.line(line),
            Geometry::Polygon(polygon) => self.polygon(polygon),
            Geometry::Rect(rect) => self.polygon(&rect.to_polygon()),
            Geometry::Triangle(triangle) => self.polygon(&triangle.to_polygon()),
            Geometry::MultiPoint(points) => {
                self.parts(&points.0, ShapeKind::Point, |writer, point| writer.coordinate(&point.0))
            }
            Geometry::MultiLineString(lines) => self.parts(&lines.0, ShapeKind::LineString, Self::line),
            Geometry::MultiPolygon(polygons) => self.parts(&polygons.0, ShapeKind::Polygon, Self::polygon),
            Geometry::GeometryCollection(parts) => self.many(&parts.0, |writer, part| writer.geometry(part, 0)),
        }
    }

    fn header(&mut self, kind: ShapeKind, srid: i32) {
        let [z, m] = if self.encoding.is_iso { [1000, 2000] } else { [HAS_Z, HAS_M] };
        let flags = z * u32::from(self.dimensions.has_z)
            + m * u32::from(self.dimensions.has_m)
            + HAS_SRID * u32::from(srid != 0);
        self.out.push(self.encoding.is_little_endian.into());
        self.put((kind as u32 + flags).to_le_bytes());
        if srid != 0 {
            self.put(srid.to_le_bytes());
        }
    }

    fn many<T>(&mut self, items: &[T], write: impl Fn(&mut Self, &T)) {
        self.put((items.len() as u32).to_le_bytes());
        items.iter().for_each(|item| write(self, item));
    }

    fn parts<T>(&mut self, parts: &[T], kind: ShapeKind, write: impl Fn(&mut Self, &T)) {
        self.many(parts, |writer, part| {
            writer.header(kind, 0);
            write(writer, part);
        });
    }

    fn coordinate(&mut self, coordinate: &Coord) {
        self.put(coordinate.x.to_le_bytes());
        self.put(coordinate.y.to_le_bytes());
        for ordinate in self.extras.split_off(..self.dimensions.extra()).unwrap_or_default() {
            self.put(ordinate.to_le_bytes());
        }
    }

    fn line(&mut self, line: &LineString) {
        if self.dimensions.extra() > 0 || !self.encoding.is_little_endian {
            return self.many(&line.0, Self::coordinate);
        }
        self.put((line.0.len() as u32).to_le_bytes());
        let pairs = Vec::from_iter(line.0.iter().map(|vertex| [vertex.x, vertex.y].map(f64::to_le_bytes)));
        self.out.extend_from_slice(pairs.as_flattened().as_flattened());
    }

    fn polygon(&mut self, polygon: &Polygon) {
        let shell = Some(polygon.exterior()).filter(|shell| !shell.0.is_empty());
        let rings: Vec<_> = shell.into_iter().chain(polygon.interiors()).collect();
        self.many(&rings, |writer, ring| writer.line(ring));
    }
}
