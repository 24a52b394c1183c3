//! Shapefiles: the shapes in .shp, their rows in .dbf, the projection in .prj and the encoding in .cpg.

use std::fs::File;
use std::io::{BufReader, Write, read_to_string};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::Encoding;
use geo::coordinate_position::{CoordPos, coord_pos_relative_to_ring};
use serde_json::Value;
use shapefile::dbase::encoding::{DynEncoding, EncodingRs};
use shapefile::dbase::{FieldValue, ReaderBuilder};
use shapefile::{NO_DATA, Point, PointM, PointZ, PolygonRing, Shape, ShapeReader};
use stardb_functions::scalar::gis::figure::{Figure, Path, Vertex};
use stardb_functions::scalar::gis::values::Frame;
use stardb_storage::{Dimensions, ShapeKind};

use super::projection::srid_of;
use super::{OGR, Origin};
use crate::decode::names::GEOMETRY;

trait Place {
    const HAS_Z: bool = false;

    fn vertex(&self) -> Vertex;
}

impl Place for Point {
    fn vertex(&self) -> Vertex {
        Vertex { x: self.x, y: self.y, z: 0.0, m: NO_DATA }
    }
}

impl Place for PointM {
    fn vertex(&self) -> Vertex {
        Vertex { x: self.x, y: self.y, z: 0.0, m: self.m }
    }
}

impl Place for PointZ {
    const HAS_Z: bool = true;

    fn vertex(&self) -> Vertex {
        Vertex { x: self.x, y: self.y, z: self.z, m: self.m }
    }
}

fn path<P: Place>(places: &[P]) -> Path {
    places.iter().map(P::vertex).collect()
}

/// Each of these gives a figure, and whether it has heights.
fn points<P: Place>(places: &[P]) -> (Figure, bool) {
    (Figure::Many(ShapeKind::MultiPoint, path(places).into_iter().map(Figure::from).collect()), P::HAS_Z)
}

fn lines<P: Place>(parts: &[Vec<P>]) -> (Figure, bool) {
    (
        Figure::simplest(parts.iter().map(|part| Figure::Line(path(part))).collect()).unwrap_or(Figure::empty(1)),
        P::HAS_Z,
    )
}

/// The rings come in any order. A hole belongs to the smallest outline round it, and is an outline itself if there is none.
fn polygons<P: Place>(rings: &[PolygonRing<P>]) -> (Figure, bool) {
    let (outlines, holes): (Vec<_>, Vec<_>) = rings.iter().partition(|ring| matches!(ring, PolygonRing::Outer(_)));
    let mut polygons = Vec::from_iter(outlines.iter().map(|ring| vec![path(ring.points())]));
    let outlines =
        polygons.iter().filter(|_| !holes.is_empty()).map(|rings| rings[0].iter().map(Vertex::coord).collect());
    let outlines =
        Vec::from_iter(outlines.map(|ring: geo::LineString| (geo::BoundingRect::bounding_rect(&ring), ring)));
    for hole in holes.iter().map(|ring| path(ring.points())) {
        let has = |(rect, ring): &(Option<geo::Rect>, geo::LineString)| {
            let mut sides = hole.iter().map(|vertex| coord_pos_relative_to_ring(vertex.coord(), ring));
            rect.zip(hole.first()).is_some_and(|(rect, first)| geo::Intersects::intersects(&rect, &first.coord()))
                && sides.find(|side| *side != CoordPos::OnBoundary) == Some(CoordPos::Inside)
        };
        let size = |position: &usize| outlines[*position].0.map(|rect| (rect.width() * rect.height()).to_bits());
        match (0..outlines.len()).filter(|position| has(&outlines[*position])).min_by_key(size) {
            Some(position) => polygons[position].push(hole),
            None => polygons.push(vec![hole]),
        }
    }
    (Figure::simplest(polygons.into_iter().map(Figure::Polygon).collect()).unwrap_or(Figure::empty(2)), P::HAS_Z)
}

/// As hexadecimal WKB.
fn shape_cell(shape: &Shape) -> Result<Value> {
    let (figure, has_z) = match shape {
        Shape::NullShape => return Ok(Value::Null),
        Shape::Point(point) => (point.vertex().into(), false),
        Shape::PointM(point) => (point.vertex().into(), false),
        Shape::PointZ(point) => (point.vertex().into(), true),
        Shape::Multipoint(shape) => points(shape.points()),
        Shape::MultipointM(shape) => points(shape.points()),
        Shape::MultipointZ(shape) => points(shape.points()),
        Shape::Polyline(shape) => lines(shape.parts()),
        Shape::PolylineM(shape) => lines(shape.parts()),
        Shape::PolylineZ(shape) => lines(shape.parts()),
        Shape::Polygon(shape) => polygons(shape.rings()),
        Shape::PolygonM(shape) => polygons(shape.rings()),
        Shape::PolygonZ(shape) => polygons(shape.rings()),
        Shape::Multipatch(_) => bail!("the file has multipatches, which are not read. {OGR}"),
    };
    let has_m = !figure.is_empty() && figure.vertices().all(|vertex| vertex.m > -1e38);
    Ok(hex::encode(Frame { srid: 0, dimensions: Dimensions { has_z, has_m } }.value(&figure).bytes()).into())
}

fn field_cell(value: Option<FieldValue>) -> Value {
    let date = |date: shapefile::dbase::Date| format!("{:04}-{:02}-{:02}", date.year(), date.month(), date.day());
    let number =
        |number: f64| if number.fract() == 0.0 && number.abs() < 9e15 { (number as i64).into() } else { number.into() };
    match value {
        Some(FieldValue::Character(text)) => text.into(),
        Some(FieldValue::Memo(text)) => text.into(),
        Some(FieldValue::Numeric(Some(value)) | FieldValue::Currency(value) | FieldValue::Double(value)) => {
            number(value)
        }
        Some(FieldValue::Float(value)) => value.and_then(|value| value.to_string().parse::<f64>().ok()).into(),
        Some(FieldValue::Integer(value)) => value.into(),
        Some(FieldValue::Logical(truth)) => truth.into(),
        Some(FieldValue::Date(day)) => day.filter(|day| day.month() > 0).map(date).into(),
        Some(FieldValue::DateTime(instant)) => {
            let time = instant.time();
            format!("{} {}:{:02}:{:02}", date(instant.date()), time.hours(), time.minutes(), time.seconds()).into()
        }
        Some(FieldValue::Numeric(None)) | None => Value::Null,
    }
}

/// Writes JSON Lines. `sibling` opens the file of the same name with another extension.
pub(super) fn write(
    shapes: File,
    mut sibling: impl FnMut(&str) -> Result<Option<File>>,
    encoding: Option<&'static Encoding>,
    out: &mut dyn Write,
) -> Result<Origin> {
    let crs = sibling("prj")?.map(|file| srid_of(&read_to_string(file)?)).transpose()?;
    let declared = sibling("cpg")?.map(read_to_string).transpose()?.and_then(|name| {
        let labelled = |prefix: &str| Encoding::for_label(format!("{prefix}{}", name.trim()).as_bytes());
        labelled("")
            .or(labelled("windows-"))
            .map(|known| EncodingRs::from(known).into())
            .or(DynEncoding::from_name(name.trim()))
    });
    let mut builder = ReaderBuilder::new();
    if let Some(encoding) = encoding.map(|given| EncodingRs::from(given).into()).or(declared) {
        builder = builder.with_encoding(encoding);
    }
    let table = sibling("dbf")?.context("the shapefile's .dbf file is not beside it")?;
    let mut table = builder
        .build(BufReader::new(table))
        .context("cannot read the .dbf file. If it is the encoding, give --encoding")?;
    let names = Vec::from_iter(table.fields().iter().map(|field| field.name().to_owned()));
    let mut records = table.iter_records();
    // The reader passes over deleted rows, which would give the later ones the wrong shapes.
    let unlike =
        || format!("the .shp and the .dbf file have different numbers of rows, as when some are marked deleted. {OGR}");
    for shape in ShapeReader::new(BufReader::new(shapes))?.iter_shapes() {
        let mut record = records.next().with_context(unlike)??;
        write!(out, "{{\"{GEOMETRY}\":{}", shape_cell(&shape?)?)?;
        for name in &names {
            write!(out, ",{}:{}", Value::from(name.as_str()), field_cell(record.remove(name)))?;
        }
        writeln!(out, "}}")?;
    }
    ensure!(records.next().is_none(), unlike());
    Ok(Origin { description: "a shapefile, with a line for each shape".to_owned(), crs })
}
