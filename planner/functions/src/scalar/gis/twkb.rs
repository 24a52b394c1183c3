//! Tiny WKB, in which each ordinate is a varint of its rounded step from the vertex before.

use prost::encoding::{decode_varint, encode_varint};
use stardb_storage::space::{MAX_NESTING, Shape};
use stardb_storage::{Dimensions, ShapeKind};
use stardb_types::value::Value;
use stardb_types::{Result, bail};

use super::figure::{Figure, MULTI_KINDS, Path, Vertex};
use super::values::{Frame, read};
use crate::function::{Args, FunctionRegistry};
use crate::scalar::reference_systems::definition;

/// The bits of a geometry's second byte.
const HAS_BOX: u8 = 1;
const HAS_SIZE: u8 = 2;
const HAS_IDS: u8 = 4;
const HAS_EXTRAS: u8 = 8;
const IS_EMPTY: u8 = 16;
/// The decimal places of degrees, unless a call says otherwise. They keep about a metre.
const DEGREE_PLACES: i64 = 5;

pub(super) fn register(functions: &mut FunctionRegistry) {
    functions.add("st_astwkb", "geometry, int4?, int4?, int4?, bool?, bool? -> bytea", as_twkb).takes_nulls();
    functions.add("st_geomfromtwkb", "bytea -> geometry", |args| {
        let mut reader = Reader { rest: args[0].bytes(), layout: Layout::default(), last: [0; 4] };
        let Some(figure) = reader.geometry(0) else { bail!(InvalidParameterValue, "the bytes are not TWKB") };
        Shape::check_vertices(figure.vertices().count())?;
        Ok(Frame { srid: 0, dimensions: reader.layout.dimensions }.value(&figure))
    });
}

pub(super) fn zigzag(number: i64) -> u64 {
    (number << 1 ^ number >> 63) as u64
}

pub(super) fn signed(zigzag: u64) -> i64 {
    (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64)
}

#[derive(Clone, Copy, Default)]
struct Layout {
    dimensions: Dimensions,
    /// The decimal places of X, Y, Z and M.
    places: [i32; 4],
}

impl Layout {
    /// Each axis that is written, with what its ordinates are multiplied by.
    fn axes(&self) -> Vec<(usize, f64)> {
        let are_given = [true, true, self.dimensions.has_z, self.dimensions.has_m];
        (0..4).filter(|axis| are_given[*axis]).map(|axis| (axis, 10_f64.powi(self.places[axis]))).collect()
    }
}

fn as_twkb(args: &Args) -> Result<Value<'static>> {
    if args[0].is_null() {
        return Ok(Value::Null);
    }
    let (figure, frame) = read(args, 0)?;
    let given = |position: usize| args.get(position).filter(|value| !value.is_null());
    let is_in_degrees = definition(frame.srid).is_some_and(|(proj, _)| proj.starts_with("+proj=longlat"));
    let planar = given(1).map_or(if is_in_degrees { DEGREE_PLACES } else { 0 }, Value::int);
    let [z, m] = [2, 3].map(|position| given(position).map_or(0, Value::int));
    if !(-7..=7).contains(&planar) || ![z, m].iter().all(|places| (0..=7).contains(places)) {
        bail!(InvalidParameterValue, "TWKB has -7 to 7 decimal places in X and Y, and 0 to 7 in Z and M");
    }
    let flag = |position: usize, flag: u8| if given(position).is_some_and(Value::bool) { flag } else { 0 };
    let layout = Layout { dimensions: frame.dimensions, places: [planar, planar, z, m].map(|places| places as i32) };
    let mut out = Vec::new();
    write(&figure, layout, flag(4, HAS_SIZE) | flag(5, HAS_BOX), &mut out);
    Ok(out.into())
}

fn write(figure: &Figure, layout: Layout, wanted: u8, out: &mut Vec<u8>) {
    let Layout { dimensions, places: [planar, _, z, m] } = layout;
    let mut flags = if figure.is_empty() { wanted & HAS_SIZE | IS_EMPTY } else { wanted };
    if dimensions != Dimensions::XY {
        flags |= HAS_EXTRAS;
    }
    out.extend([figure.kind() as u8 | (zigzag(planar.into()) as u8) << 4, flags]);
    if flags & HAS_EXTRAS != 0 {
        out.push(u8::from(dimensions.has_z) | u8::from(dimensions.has_m) << 1 | (z as u8) << 2 | (m as u8) << 5);
    }
    let mut body = Writer { out: Vec::new(), axes: layout.axes(), last: [0; 4] };
    if flags & HAS_BOX != 0
        && let Some(corners) = figure.extent()
    {
        let [low, high] = corners.map(|corner| body.rounded(&corner));
        for (axis, _) in &body.axes {
            encode_varint(zigzag(low[*axis]), &mut body.out);
            encode_varint(zigzag(high[*axis].wrapping_sub(low[*axis])), &mut body.out);
        }
    }
    match figure {
        _ if figure.is_empty() => {}
        Figure::Many(ShapeKind::GeometryCollection, parts) => {
            encode_varint(parts.len() as u64, &mut body.out);
            parts.iter().for_each(|part| write(part, layout, wanted, &mut body.out));
        }
        _ => body.figure(figure),
    }
    if flags & HAS_SIZE != 0 {
        encode_varint(body.out.len() as u64, out);
    }
    out.extend(body.out);
}

struct Writer {
    out: Vec<u8>,
    axes: Vec<(usize, f64)>,
    last: [i64; 4],
}

impl Writer {
    fn rounded(&self, vertex: &Vertex) -> [i64; 4] {
        let mut rounded = [0; 4];
        for (axis, scale) in &self.axes {
            rounded[*axis] = (vertex.ordinates()[*axis] * scale).round() as i64;
        }
        rounded
    }

    fn step_to(&mut self, next: [i64; 4]) {
        for (axis, _) in &self.axes {
            encode_varint(zigzag(next[*axis].wrapping_sub(self.last[*axis])), &mut self.out);
        }
        self.last = next;
    }

    /// Leaves out the vertices that round to the one before, as long as enough others stay.
    fn path(&mut self, path: &[Vertex], least: usize) {
        let mut spare = 0..path.len().saturating_sub(least);
        let mut rounded = Vec::from_iter(path.iter().map(|vertex| self.rounded(vertex)));
        rounded.dedup_by(|own, before| own == before && spare.next().is_some());
        encode_varint(rounded.len() as u64, &mut self.out);
        rounded.into_iter().for_each(|next| self.step_to(next));
    }

    fn figure(&mut self, figure: &Figure) {
        match figure {
            Figure::Point(point) => point.iter().for_each(|point| self.step_to(self.rounded(point))),
            Figure::Line(line) => self.path(line, 2),
            Figure::Polygon(rings) => {
                encode_varint(rings.len() as u64, &mut self.out);
                rings.iter().for_each(|ring| self.path(ring, 4));
            }
            Figure::Many(_, parts) => {
                encode_varint(parts.iter().filter(|part| **part != Figure::Point(None)).count() as u64, &mut self.out);
                parts.iter().for_each(|part| self.figure(part));
            }
        }
    }
}

/// Each method gives `None` for bytes that are not TWKB. Each part takes a byte, so no count is trusted.
struct Reader<'a> {
    rest: &'a [u8],
    layout: Layout,
    last: [i64; 4],
}

impl Reader<'_> {
    fn number(&mut self) -> Option<u64> {
        decode_varint(&mut self.rest).ok()
    }

    fn skip(&mut self, numbers: u64) -> Option<()> {
        (0..numbers).try_for_each(|_| self.number().map(drop))
    }

    fn vertex(&mut self, axes: &[(usize, f64)]) -> Option<Vertex> {
        let mut ordinates = [0.0; 4];
        for (axis, scale) in axes {
            self.last[*axis] = self.last[*axis].wrapping_add(signed(self.number()?));
            ordinates[*axis] = self.last[*axis] as f64 / scale;
        }
        Some(Vertex::of(ordinates))
    }

    fn path(&mut self, axes: &[(usize, f64)]) -> Option<Path> {
        let count = self.number().filter(|count| *count <= self.rest.len() as u64)?;
        stardb_storage::interrupt::reserve(count as usize * size_of::<Vertex>());
        (0..count).map(|_| self.vertex(axes)).collect()
    }

    fn simple(&mut self, dimension: usize, axes: &[(usize, f64)]) -> Option<Figure> {
        stardb_storage::interrupt::tick();
        Some(match dimension {
            0 => self.vertex(axes)?.into(),
            1 => Figure::Line(self.path(axes).filter(|line| line.len() != 1)?),
            _ => {
                let count = self.number()?;
                let ring = |_| {
                    let mut ring = self.path(axes)?;
                    ring.extend(
                        ring.first().copied().filter(|first| Some(first.coord()) != ring.last().map(Vertex::coord)),
                    );
                    (ring.len() >= 4).then_some(ring)
                };
                Figure::Polygon((0..count).map(ring).collect::<Option<_>>()?)
            }
        })
    }

    fn geometry(&mut self, depth: usize) -> Option<Figure> {
        let [first, flags] = *self.rest.split_off(..2).filter(|_| depth <= MAX_NESTING)? else { return None };
        let extras = if flags & HAS_EXTRAS != 0 { *self.rest.split_off_first()? } else { 0 };
        let dimensions = Dimensions { has_z: extras & 1 != 0, has_m: extras & 2 != 0 };
        if depth > 0 && dimensions != self.layout.dimensions {
            return None;
        }
        let planar = signed((first >> 4).into()) as i32;
        self.layout = Layout { dimensions, places: [planar, planar, (extras >> 2 & 7).into(), (extras >> 5).into()] };
        self.last = [0; 4];
        let (axes, is_empty) = (self.layout.axes(), flags & IS_EMPTY != 0);
        self.skip(u64::from(flags & HAS_SIZE != 0))?;
        self.skip(if flags & HAS_BOX != 0 && !is_empty { 2 * axes.len() as u64 } else { 0 })?;
        match usize::from(first & 15) {
            kind @ 1..=3 if is_empty => Some(Figure::empty(kind - 1)),
            kind @ 1..=3 => self.simple(kind - 1, &axes),
            kind @ 4..=7 => {
                let count = if is_empty { 0 } else { self.number()? };
                self.skip(if flags & HAS_IDS != 0 { count } else { 0 })?;
                let part = |_| if kind == 7 { self.geometry(depth + 1) } else { self.simple(kind - 4, &axes) };
                let parts = (0..count).map(part).collect::<Option<_>>()?;
                Some(Figure::Many(MULTI_KINDS.get(kind - 4).copied().unwrap_or(ShapeKind::GeometryCollection), parts))
            }
            _ => None,
        }
    }
}
