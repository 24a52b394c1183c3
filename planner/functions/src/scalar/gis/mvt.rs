//! Mapbox vector tiles, version 2.1, and ST_AsMVT.

use indexmap::IndexSet;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint, message, uint32, uint64};
use stardb_storage::{ShapeKind, Type, interrupt};
use stardb_types::value::json::Json;
use stardb_types::value::{Locale, Value};
use stardb_types::{Result, bail};

use super::figure::{Figure, Vertex};
use super::formats::geometry_field;
use super::twkb::zigzag;
use super::values::decode;
use crate::function::{Args, FunctionRegistry};

/// The side of a tile in its own units, unless a call says otherwise.
pub const EXTENT: u32 = 4096;
/// The final step of the aggregate, which takes an array of the rows.
pub const TILE_OF_ROWS: &str = "st_asmvt of";

const MOVE_TO: u32 = 1;
const LINE_TO: u32 = 2;
const CLOSE_PATH: u32 = 7;

/// The numbers of the fields of a tile, of a layer and of a feature.
const LAYERS: u32 = 3;
const NAME: u32 = 1;
const FEATURES: u32 = 2;
const KEYS: u32 = 3;
const VALUES: u32 = 4;
const LAYER_EXTENT: u32 = 5;
const VERSION: u32 = 15;
const ID: u32 = 1;
const TAGS: u32 = 2;
const KIND: u32 = 3;
const GEOMETRY: u32 = 4;

#[derive(Message, PartialEq, Eq, Hash)]
struct Property {
    #[prost(oneof = "Scalar", tags = "1, 2, 3, 5, 6, 7")]
    scalar: Option<Scalar>,
}

/// A float is kept as its bits, which are written the same.
#[derive(prost::Oneof, PartialEq, Eq, Hash)]
enum Scalar {
    #[prost(string, tag = 1)]
    Text(String),
    #[prost(fixed32, tag = 2)]
    Float(u32),
    #[prost(fixed64, tag = 3)]
    Double(u64),
    #[prost(uint64, tag = 5)]
    Unsigned(u64),
    #[prost(sint64, tag = 6)]
    Signed(i64),
    #[prost(bool, tag = 7)]
    Bool(bool),
}

impl Scalar {
    fn integer(number: i64) -> Self {
        u64::try_from(number).map_or(Self::Signed(number), Self::Unsigned)
    }

    /// Arrays, objects and null have no such form.
    fn of_json(json: Json) -> Result<Option<Self>> {
        Ok(match (json.kind(), json.source().parse::<f64>()) {
            ("string", _) => json.unquoted()?.map(|text| Self::Text(text.into_owned())),
            ("boolean", _) => Some(Self::Bool(json.source() == "true")),
            ("number", Ok(number)) if number.fract() == 0.0 && number.abs() < 9e18 => {
                Some(Self::integer(json.source().parse().unwrap_or(number as i64)))
            }
            ("number", Ok(number)) => Some(Self::Double(number.to_bits())),
            _ => None,
        })
    }
}

/// A column that gives each feature a property, or one for each member of a jsonb object.
pub struct Column<'a> {
    key: u32,
    data_type: &'a Type,
}

/// Makes a tile of one layer. A feature is written when it is added, so that none needs memory of its own.
#[derive(Default)]
pub struct TileBuilder {
    features: Vec<u8>,
    keys: IndexSet<String, foldhash::fast::RandomState>,
    values: IndexSet<Property, foldhash::fast::RandomState>,
    /// The bytes of the feature that is being added, and of one of its lists.
    feature: Vec<u8>,
    list: Vec<u8>,
}

fn add_bytes(field: u32, bytes: &[u8], out: &mut Vec<u8>) {
    encode_key(field, WireType::LengthDelimited, out);
    encode_varint(bytes.len() as u64, out);
    out.extend_from_slice(bytes);
}

/// Writes the commands that draw a figure in a tile's whole numbers.
fn draw(figure: &Figure, out: &mut Vec<u8>) {
    let mut cursor = [0_i32; 2];
    let mut draw = |command: u32, vertices: &[Vertex]| {
        encode_varint((command | (vertices.len().max(1) as u32) << 3).into(), out);
        for vertex in vertices {
            let [x, y] = std::mem::replace(&mut cursor, [vertex.x as i32, vertex.y as i32]);
            encode_varint(zigzag(cursor[0].wrapping_sub(x).into()), out);
            encode_varint(zigzag(cursor[1].wrapping_sub(y).into()), out);
        }
    };
    match (figure, figure.dimension()) {
        (Figure::Point(point), _) => draw(MOVE_TO, point.as_slice()),
        (_, 0) => draw(MOVE_TO, &Vec::from_iter(figure.vertices().copied())),
        (_, dimension) => {
            for path in figure.paths().into_iter().filter(|path| path.len() > dimension) {
                draw(MOVE_TO, &path[..1]);
                draw(LINE_TO, &path[1..path.len() + 1 - dimension]);
                (dimension == 2).then(|| draw(CLOSE_PATH, &[]));
            }
        }
    }
}

impl TileBuilder {
    pub fn column<'a>(&mut self, name: &str, data_type: &'a Type) -> Column<'a> {
        Column { key: if *data_type == Type::Jsonb { 0 } else { self.key(name) }, data_type }
    }

    /// Makes room for so many more values that differ.
    pub fn reserve(&mut self, values: usize) {
        self.values.reserve(values);
    }

    /// Adds a feature, whose figure is not empty.
    pub fn add_feature<'a>(
        &mut self,
        figure: &Figure,
        id: Option<u64>,
        properties: impl IntoIterator<Item = (&'a Column<'a>, &'a Value<'a>)>,
        locale: &Locale,
    ) -> Result<()> {
        self.feature.clear();
        self.list.clear();
        id.iter().for_each(|id| uint64::encode(ID, id, &mut self.feature));
        properties.into_iter().try_for_each(|(column, value)| self.add_property(column, value, locale))?;
        if !self.list.is_empty() {
            add_bytes(TAGS, &self.list, &mut self.feature);
        }
        uint32::encode(KIND, &(figure.dimension() as u32 + 1), &mut self.feature);
        self.list.clear();
        draw(figure, &mut self.list);
        add_bytes(GEOMETRY, &self.list, &mut self.feature);
        add_bytes(FEATURES, &self.feature, &mut self.features);
        Ok(())
    }

    fn key(&mut self, name: &str) -> u32 {
        self.keys.get_index_of(name).unwrap_or_else(|| self.keys.insert_full(name.to_owned()).0) as u32
    }

    fn tag(&mut self, key: u32, scalar: Scalar) {
        encode_varint(key.into(), &mut self.list);
        encode_varint(self.values.insert_full(Property { scalar: Some(scalar) }).0 as u64, &mut self.list);
    }

    fn add_property(&mut self, column: &Column, value: &Value, locale: &Locale) -> Result<()> {
        let scalar = match (value, column.data_type) {
            (Value::Null, _) => return Ok(()),
            (_, Type::Jsonb) => {
                for (name, member) in Json::of_value(value.text()).members().unwrap_or_default() {
                    if let Some(scalar) = Scalar::of_json(member)? {
                        let key = self.key(&name);
                        self.tag(key, scalar);
                    }
                }
                return Ok(());
            }
            (Value::Bool(truth), _) => Scalar::Bool(*truth),
            (Value::Int(number), integer) if integer.is_integer() => Scalar::integer(*number),
            (Value::Float(number), Type::Float4) => Scalar::Float((*number as f32).to_bits()),
            (Value::Float(number), _) => Scalar::Double(number.to_bits()),
            (Value::Text(text), Type::Text) => Scalar::Text(str::to_owned(text)),
            _ => Scalar::Text(value.to_text(column.data_type, locale)),
        };
        self.tag(column.key, scalar);
        Ok(())
    }

    /// A tile without features has no bytes.
    pub fn finish(self, name: &str, extent: u32) -> Vec<u8> {
        let (mut layer, mut tile) = (Vec::with_capacity(self.features.len() + 32 * self.values.len()), Vec::new());
        add_bytes(NAME, name.as_bytes(), &mut layer);
        layer.extend_from_slice(&self.features);
        self.keys.iter().for_each(|key| add_bytes(KEYS, key.as_bytes(), &mut layer));
        self.values.iter().for_each(|value| message::encode(VALUES, value, &mut layer));
        uint32::encode(LAYER_EXTENT, &extent, &mut layer);
        uint32::encode(VERSION, &2, &mut layer);
        if !self.features.is_empty() {
            add_bytes(LAYERS, &layer, &mut tile);
        }
        tile
    }
}

pub(super) fn register(functions: &mut FunctionRegistry) {
    functions.add(TILE_OF_ROWS, "any, text?, int4?, text?, text? -> bytea", tile_of_rows).takes_nulls();
}

fn tile_of_rows(args: &Args) -> Result<Value<'static>> {
    let given = |position: usize| args.get(position).filter(|value| !value.is_null());
    let Some(Type::Record(fields)) = (if let Type::Array(row) = &args.types[0] { Some(&**row) } else { None }) else {
        bail!(DatatypeMismatch, "the first argument of ST_AsMVT must be a row");
    };
    let Ok(extent @ 1..) = u32::try_from(given(2).map_or(EXTENT.into(), Value::int)) else {
        bail!(InvalidParameterValue, "the extent of a tile must be above 0");
    };
    let geometry = geometry_field(fields, given(3).map(Value::text))?;
    let id =
        given(4).map(|name| fields.iter().position(|(own, data_type)| own == name.text() && data_type.is_integer()));
    if id == Some(None) {
        bail!(UndefinedColumn, "the row has no integer column {}", args[4].text());
    }
    let properties = Vec::from_iter((0..fields.len()).filter(|field| *field != geometry && Some(Some(*field)) != id));
    let mut tile = TileBuilder::default();
    let columns = Vec::from_iter(properties.iter().map(|field| tile.column(&fields[*field].0, &fields[*field].1)));
    let locale = args.locale();
    for row in given(0).map_or(&[][..], Value::elements).iter().filter(|row| !row.is_null()).map(Value::elements) {
        interrupt::tick();
        let Value::Bytes(shape) = &row[geometry] else { continue };
        let (figure, _) = decode(shape)?;
        if figure.kind() == ShapeKind::GeometryCollection {
            bail!(InvalidParameterValue, "a vector tile cannot hold a collection");
        } else if !figure.is_empty() {
            let id = id.flatten().map(|id| &row[id]).filter(|id| !id.is_null());
            let values = columns.iter().zip(properties.iter().map(|field| &row[*field]));
            tile.add_feature(&figure, id.and_then(|id| id.int().try_into().ok()), values, &locale)?;
        }
    }
    Ok(tile.finish(given(1).map_or("default", Value::text), extent).into())
}
