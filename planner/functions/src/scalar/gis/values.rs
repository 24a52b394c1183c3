//! Reads a function's arguments as [`Figure`]s, and writes its result.

use geo::Geometry;
use stardb_storage::space::crossings::each_path;
use stardb_storage::space::{Shape, WGS84};
use stardb_storage::{Dimensions, ShapeKind};
use stardb_types::value::Value;
use stardb_types::value::geometry::as_ewkb;
use stardb_types::{Error, Result, bail};

use super::figure::{Figure, MULTI_KINDS, Path, Vertex};
use crate::function::{Args, FunctionRegistry};

/// What a geometry value has besides its figure.
#[derive(Debug, Clone, Copy)]
pub struct Frame {
    pub srid: i32,
    pub dimensions: Dimensions,
}

impl Frame {
    pub fn effective_srid(self) -> i32 {
        if self.srid == 0 { WGS84 } else { self.srid }
    }

    pub fn flat(self) -> Self {
        Self { dimensions: Dimensions::XY, ..self }
    }

    pub fn without_measures(self) -> Self {
        Self { dimensions: Dimensions { has_m: false, ..self.dimensions }, ..self }
    }

    pub fn value(self, figure: &Figure) -> Value<'static> {
        let mut out = Vec::with_capacity(self.most_bytes(figure));
        self.write(figure, &mut out);
        out.into()
    }

    fn most_bytes(self, figure: &Figure) -> usize {
        let path = |vertices: usize| 4 + 8 * (2 + self.dimensions.extra()) * vertices;
        13 + match figure {
            Figure::Point(_) => path(1),
            Figure::Line(line) => path(line.len()),
            Figure::Polygon(rings) => rings.iter().map(|ring| path(ring.len())).sum(),
            Figure::Many(_, parts) => parts.iter().map(|part| self.most_bytes(part)).sum(),
        }
    }

    /// Little-endian EWKB, as [`Shape::encode`] gives it. A ring is closed if it has come open.
    fn write(self, figure: &Figure, out: &mut Vec<u8>) {
        let count = |count: usize, out: &mut Vec<u8>| out.extend((count as u32).to_le_bytes());
        out.extend([1, figure.kind() as u8, 0, 0, (self.dimensions.bits() as u8) << 6 | u8::from(self.srid != 0) << 5]);
        if self.srid != 0 {
            out.extend(self.srid.to_le_bytes());
        }
        match figure {
            Figure::Point(point) => self.write_vertices(&[point.unwrap_or(Vertex::of([f64::NAN; 4]))], out),
            Figure::Line(line) => {
                count(line.len(), out);
                self.write_vertices(line, out);
            }
            Figure::Polygon(rings) => {
                count(rings.len(), out);
                for ring in rings {
                    let missing = usize::from(ring.first().map(Vertex::coord) != ring.last().map(Vertex::coord));
                    count(ring.len() + missing, out);
                    self.write_vertices(ring, out);
                    self.write_vertices(&ring[..missing], out);
                }
            }
            Figure::Many(_, parts) => {
                count(parts.len(), out);
                parts.iter().for_each(|part| Self { srid: 0, ..self }.write(part, out));
            }
        }
    }

    fn write_vertices(self, vertices: &[Vertex], out: &mut Vec<u8>) {
        fn put<const N: usize>(vertices: &[Vertex], ordinates: impl Fn(&Vertex) -> [f64; N], out: &mut Vec<u8>) {
            let start = out.len();
            out.resize(start + 8 * N * vertices.len(), 0);
            for (bytes, vertex) in out[start..].as_chunks_mut::<8>().0.as_chunks_mut::<N>().0.iter_mut().zip(vertices) {
                *bytes = ordinates(vertex).map(f64::to_le_bytes);
            }
        }
        match (self.dimensions.has_z, self.dimensions.has_m) {
            (false, false) => put(vertices, |vertex| [vertex.x, vertex.y], out),
            (true, false) => put(vertices, |vertex| [vertex.x, vertex.y, vertex.z], out),
            (false, true) => put(vertices, |vertex| [vertex.x, vertex.y, vertex.m], out),
            (true, true) => put(vertices, Vertex::ordinates, out),
        }
    }

    pub fn optional(self, figure: Option<Figure>) -> Value<'static> {
        figure.map_or(Value::Null, |figure| self.value(&figure))
    }
}

/// Reads a value that [`Shape::encode`] has made, which has been checked and is in one form.
struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn number(&mut self) -> Option<u32> {
        Some(u32::from_le_bytes(self.0.split_off(..4)?.try_into().ok()?))
    }

    fn vertices(&mut self, count: u32, dimensions: Dimensions) -> Option<Path> {
        fn take<const N: usize>(bytes: &[u8], vertex: impl Fn([f64; N]) -> [f64; 4]) -> Path {
            let vertices = bytes.as_chunks::<8>().0.as_chunks::<N>().0.iter();
            vertices.map(|bytes| Vertex::of(vertex(bytes.map(f64::from_le_bytes)))).collect()
        }
        let bytes = self.0.split_off(..8 * (2 + dimensions.extra()) * count as usize)?;
        Some(match (dimensions.has_z, dimensions.has_m) {
            (false, false) => take(bytes, |[x, y]| [x, y, 0.0, 0.0]),
            (true, false) => take(bytes, |[x, y, z]| [x, y, z, 0.0]),
            (false, true) => take(bytes, |[x, y, m]| [x, y, 0.0, m]),
            (true, true) => take(bytes, |all| all),
        })
    }

    /// The number of the kind, and the frame.
    fn header(&mut self) -> Option<(u8, Frame)> {
        let [1, kind, 0, 0, flags] = *self.0.split_off(..5)? else { return None };
        let srid = if flags & 0x20 != 0 { self.number()? as i32 } else { 0 };
        Some((kind, Frame { srid, dimensions: Dimensions::of_bits(u32::from(flags >> 6)) }))
    }

    fn many<T>(&mut self, mut read: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let count = self.number()? as usize;
        let mut items = Vec::with_capacity(count.min(self.0.len()));
        for _ in 0..count {
            items.push(read(self)?);
        }
        Some(items)
    }

    fn point(&mut self, dimensions: Dimensions) -> Option<Option<Vertex>> {
        let mut ordinates = [0.0; 4];
        for (ordinate, is_given) in ordinates.iter_mut().zip([true, true, dimensions.has_z, dimensions.has_m]) {
            if is_given {
                *ordinate = f64::from_le_bytes(self.0.split_off(..8)?.try_into().ok()?);
            }
        }
        Some(Some(Vertex::of(ordinates)).filter(|point| !(point.x.is_nan() && point.y.is_nan())))
    }

    fn figure(&mut self) -> Option<(Figure, Frame)> {
        let (kind, frame @ Frame { dimensions, .. }) = self.header()?;
        let path = |reader: &mut Self| reader.number().and_then(|count| reader.vertices(count, dimensions));
        let figure = match kind {
            1 => Figure::Point(self.point(dimensions)?),
            2 => Figure::Line(path(self)?),
            3 => Figure::Polygon(self.many(path)?),
            4..=7 => Figure::Many(
                MULTI_KINDS.get(usize::from(kind) - 4).copied().unwrap_or(ShapeKind::GeometryCollection),
                self.many(|reader| Some(reader.figure()?.0))?,
            ),
            _ => return None,
        };
        Some((figure, frame))
    }

    fn count(&mut self, counts: &mut Counts) -> Option<()> {
        let (kind, Frame { dimensions, .. }) = self.header()?;
        let mut path = |reader: &mut Self| {
            let count = reader.number()? as usize;
            counts.vertices += count;
            reader.0.split_off(..8 * (2 + dimensions.extra()) * count).map(drop)
        };
        match kind {
            1 => counts.vertices += usize::from(self.point(dimensions)?.is_some()),
            2 => path(self)?,
            3 => counts.rings += self.many(path)?.len(),
            _ => counts.parts = self.many(|reader| reader.count(counts))?.len(),
        }
        Some(())
    }
}

/// What a geometry has, as far as that is known without reading its lines.
pub struct Counts {
    pub vertices: usize,
    pub rings: usize,
    /// One, or the members of a collection.
    pub parts: usize,
}

pub fn counts_of(args: &Args) -> Result<Counts> {
    let mut counts = Counts { vertices: 0, rings: 0, parts: 1 };
    Reader(&as_ewkb(args[0].bytes())).count(&mut counts).ok_or_else(unusual_form)?;
    Ok(counts)
}

pub fn decode(value: &[u8]) -> Result<(Figure, Frame)> {
    Reader(&as_ewkb(value)).figure().ok_or_else(unusual_form)
}

fn unusual_form() -> Error {
    Error::internal("a geometry value is not in its usual form")
}

pub fn frame_of(args: &Args, position: usize) -> Result<Frame> {
    Ok(Reader(&as_ewkb(args[position].bytes())).header().ok_or_else(unusual_form)?.1)
}

pub fn read(args: &Args, position: usize) -> Result<(Figure, Frame)> {
    decode(args[position].bytes())
}

/// The first two arguments, which must have the same SRID, and the frame of the first.
pub fn read_pair(args: &Args) -> Result<(Figure, Figure, Frame)> {
    let ((first, frame), (second, other)) = (read(args, 0)?, read(args, 1)?);
    Shape::check_srids(frame.effective_srid(), other.effective_srid())?;
    Ok((first, second, frame))
}

pub fn line_of(figure: Figure) -> Result<Path> {
    match figure {
        Figure::Line(line) => Ok(line),
        _ => bail!(InvalidParameterValue, "the geometry must be a line"),
    }
}

pub fn point_of(figure: &Figure) -> Result<Option<Vertex>> {
    match figure {
        Figure::Point(point) => Ok(*point),
        _ => bail!(InvalidParameterValue, "the geometry must be a point"),
    }
}

/// Refuses the coordinates that the algorithms of the plane cannot order or multiply.
pub fn check_finite(geometry: &Geometry) -> Result<()> {
    let mut are_finite = true;
    each_path(geometry, &mut |path| {
        are_finite &= path.iter().fold(true, |all, place| all & (place.x.abs() < 1e100) & (place.y.abs() < 1e100));
    });
    if !are_finite {
        bail!(InvalidParameterValue, "the coordinates must be finite, and below 1e100");
    }
    Ok(())
}

/// An argument for the algorithms of the plane: with finite coordinates, and without Z, M and empty parts.
pub fn read_planar(args: &Args, position: usize) -> Result<Shape> {
    let shape = args.planar(position)?;
    check_finite(&shape.geometry)?;
    Ok(shape)
}

/// Adds a function that changes its first argument. `others` lists the further parameters, each after a comma.
pub fn add_edit(
    functions: &mut FunctionRegistry,
    name: &'static str,
    others: &str,
    change: impl Fn(&mut Figure, &Args) -> Result<()> + Send + Sync + 'static,
) {
    functions.add(name, &format!("geometry{others} -> geometry"), move |args| {
        let (mut figure, frame) = read(args, 0)?;
        change(&mut figure, args)?;
        Ok(frame.value(&figure))
    });
}
