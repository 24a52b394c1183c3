//! GeoJSON with options and of a row, encoded polylines, and the standard's readers of one kind of geometry.

use geo::{Coord, CoordsIter, Geometry, LineString};
use stardb_storage::space::{Shape, WGS84};
use stardb_storage::{ShapeKind, Type};
use stardb_types::value::{Value, geometry, json};
use stardb_types::{Result, bail};

use super::twkb::{signed, zigzag};
use super::values::decode;
use crate::function::{Args, FunctionRegistry};
use crate::scalar::postgis::{srid_argument, value};

const GEOJSON_PLACES: i64 = 9;
const POLYLINE_PLACES: i64 = 5;
/// The options of ST_AsGeoJSON, which are bits.
const WITH_BOX: i64 = 1;
const WITH_SHORT_CRS: i64 = 2;
const WITH_LONG_CRS: i64 = 4;
const WITH_CRS_UNLESS_WGS84: i64 = 8;

pub(super) fn register(functions: &mut FunctionRegistry) {
    for kind in ["geometry", "geography"] {
        functions
            .add("st_asgeojson", &format!("{kind}, int4?, int4? -> text"), |args| {
                let options = args.get(2).map_or(WITH_CRS_UNLESS_WGS84, Value::int);
                Ok(geojson(args.shape(0)?, places(args, 1), options).into())
            })
            .named(&[("geom", ""), ("maxdecimaldigits", "9"), ("options", "8")]);
    }
    functions.add("st_asgeojson", "any, text?, int4? -> text", feature).named(&[
        ("r", ""),
        ("geom_column", ""),
        ("maxdecimaldigits", "9"),
    ]);
    functions.add("st_asencodedpolyline", "geometry, int4? -> text", encode_polyline);
    functions.add("st_linefromencodedpolyline", "text, int4? -> geometry", decode_polyline);
    for (kind, from_text, from_bytes) in [
        (ShapeKind::Point, "st_pointfromtext", "st_pointfromwkb"),
        (ShapeKind::LineString, "st_linefromtext", "st_linefromwkb"),
        (ShapeKind::Polygon, "st_polygonfromtext", "st_polygonfromwkb"),
        (ShapeKind::Polygon, "st_polyfromtext", "st_polyfromwkb"),
        (ShapeKind::MultiPoint, "st_mpointfromtext", "st_mpointfromwkb"),
        (ShapeKind::MultiLineString, "st_mlinefromtext", "st_mlinefromwkb"),
        (ShapeKind::MultiPolygon, "st_mpolyfromtext", "st_mpolyfromwkb"),
        (ShapeKind::GeometryCollection, "st_geomcollfromtext", "st_geomcollfromwkb"),
    ] {
        let of_kind = move |shape: Shape, args: &Args| {
            Ok((shape.kind() == kind)
                .then(|| Shape { srid: srid_argument(args, 1, shape.srid), ..shape }.encode())
                .into())
        };
        functions
            .add(from_text, "text, int4? -> geometry", move |args| of_kind(geometry::parse(args[0].text())?, args));
        functions.add(from_bytes, "bytea, int4? -> geometry", move |args| of_kind(args.shape(0)?, args));
    }
}

fn places(args: &Args, position: usize) -> usize {
    args.get(position).map_or(GEOJSON_PLACES, Value::int).clamp(0, 30) as usize
}

fn geojson(shape: Shape, places: usize, options: i64) -> String {
    let text = geometry::to_geojson(&shape, Some(places), shape.srid);
    let prefix = match options {
        _ if shape.srid == 0 => None,
        _ if options & WITH_LONG_CRS != 0 => Some("urn:ogc:def:crs:EPSG::"),
        _ if options & WITH_SHORT_CRS != 0 || options & WITH_CRS_UNLESS_WGS84 != 0 && shape.srid != WGS84 => {
            Some("EPSG:")
        }
        _ => None,
    };
    let crs =
        prefix.map(|prefix| format!(r#","crs":{{"type":"name","properties":{{"name":"{prefix}{}"}}}}"#, shape.srid));
    let mut members = crs.unwrap_or_default();
    let axes = 2 + usize::from(shape.dimensions.has_z);
    if options & WITH_BOX != 0
        && let Some(corners) = decode(&shape.encode()).ok().and_then(|(figure, _)| figure.extent())
    {
        let sides = corners.iter().flat_map(|corner| corner.ordinates().into_iter().take(axes));
        members += &format!(r#","bbox":[{}]"#, Vec::from_iter(sides.map(|side| format!("{side:.places$}"))).join(","));
    }
    if members.is_empty() { text } else { text.replacen(',', &(members + ","), 1) }
}

/// The position of the field that is a row's geometry: the one with a name, or else the first.
pub(super) fn geometry_field(fields: &[(String, Type)], name: Option<&str>) -> Result<usize> {
    let is_wanted = |(own, data_type): &(String, Type)| data_type.is_spatial() && name.is_none_or(|name| name == own);
    match fields.iter().position(is_wanted) {
        Some(position) => Ok(position),
        None => bail!(UndefinedColumn, "the row has no geometry column {}", name.unwrap_or("at all")),
    }
}

fn feature(args: &Args) -> Result<Value<'static>> {
    let Type::Record(fields) = &args.types[0] else {
        return match &args[0] {
            Value::Text(text) if args.len() == 1 => {
                Ok(geojson(geometry::parse(text)?, places(args, 1), WITH_CRS_UNLESS_WGS84).into())
            }
            _ => bail!(UndefinedFunction, "ST_AsGeoJSON takes a geometry or a row, not {}", args.types[0]),
        };
    };
    let position = geometry_field(fields, args.get(1).map(Value::text).filter(|name| !name.is_empty()))?;
    let values = args[0].elements();
    let shape = match &values[position] {
        Value::Null => r#"{"type": null}"#.to_owned(),
        shape => geojson(Shape::decode(shape.bytes())?, places(args, 2), WITH_CRS_UNLESS_WGS84),
    };
    let mut properties = Vec::new();
    for (_, ((name, data_type), value)) in fields.iter().zip(values).enumerate().filter(|(own, _)| *own != position) {
        properties.push(format!("{}: {}", json::quote(name), value.to_json(data_type, Some(&args.locale()))?));
    }
    Ok(format!(r#"{{"type": "Feature", "geometry": {shape}, "properties": {{{}}}}}"#, properties.join(", ")).into())
}

fn polyline_scale(args: &Args) -> f64 {
    10_f64.powi(args.get(1).map(Value::int).filter(|places| (0..=9).contains(places)).unwrap_or(POLYLINE_PLACES) as i32)
}

/// Each step in latitude and then in longitude is a zigzag number, in letters of five bits.
fn encode_polyline(args: &Args) -> Result<Value<'static>> {
    let shape = args.planar(0)?;
    if shape.effective_srid() != WGS84 || !matches!(shape.geometry, Geometry::LineString(_) | Geometry::MultiPoint(_)) {
        bail!(InvalidParameterValue, "an encoded polyline is a line or a multipoint in SRID 4326");
    }
    let (scale, mut before, mut text) = (polyline_scale(args), [0_i64; 2], String::new());
    for (axis, degrees) in shape.geometry.coords_iter().flat_map(|place| [(0, place.y), (1, place.x)]) {
        let ordinate = (degrees * scale).round() as i64;
        let step = ordinate.wrapping_sub(std::mem::replace(&mut before[axis], ordinate));
        let mut rest = zigzag(step);
        while rest >= 32 {
            text.push(char::from(95 + (rest & 31) as u8));
            rest >>= 5;
        }
        text.push(char::from(63 + rest as u8));
    }
    Ok(text.into())
}

fn decode_polyline(args: &Args) -> Result<Value<'static>> {
    let numbers = Vec::from_iter(args[0].text().as_bytes().split_inclusive(|letter| *letter < 95));
    let is_number = |letters: &&[u8]| letters.len() < 10 && letters.iter().all(|letter| (63..127).contains(letter));
    if numbers.len() % 2 == 1 || !numbers.iter().all(is_number) || args[0].text().ends_with(|letter| letter >= '_') {
        bail!(InvalidTextRepresentation, "the text is not an encoded polyline");
    }
    let step = |letters: &[u8]| {
        signed(letters.iter().rev().fold(0, |number, letter| number << 5 | u64::from((letter - 63) & 31))) as f64
    };
    let (scale, mut place) = (polyline_scale(args), Coord::zero());
    let places = numbers.as_chunks().0.iter().map(|[y, x]| {
        place = place + Coord { x: step(x), y: step(y) };
        place / scale
    });
    value(LineString::from_iter(places), WGS84)
}
