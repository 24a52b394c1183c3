//! Mapbox vector tiles, version 2.1, and ST_AsMVT.

use indexmap::IndexSet;
use prost::Message;
use stardb_storage::Type;
use stardb_storage::space::Shape;
use stardb_types::value::json::Json;
use stardb_types::value::{Locale, Value};
use stardb_types::{Result, bail};

use super::figure::{Figure, Vertex};
use super::formats::geometry_field;
use crate::function::{Args, FunctionRegistry};

/// The side of a tile in its own units, unless a call says otherwise.
pub const EXTENT: u32 = 4096;
/// The final step of the aggregate, which takes an array of the rows.
pub const TILE_OF_ROWS: &str = "st_asmvt of";

const MOVE_TO: u32 = 1;
const LINE_TO: u32 = 2;
const CLOSE_PATH: u32 = 7;

#[derive(Message)]
struct Tile {
    #[prost(message, repeated, tag = 3)]
    layers: Vec<Layer>,
}

#[derive(Message)]
struct Layer {
    #[prost(string, required, tag = 1)]
    name: String,
    #[prost(message, repeated, tag = 2)]
    features: Vec<Feature>,
    #[prost(string, repeated, tag = 3)]
    keys: Vec<String>,
    #[prost(message, repeated, tag = 4)]
    values: Vec<Property>,
    #[prost(uint32, required, tag = 5)]
    extent: u32,
    #[prost(uint32, required, tag = 15)]
    version: u32,
}

#[derive(Message)]
struct Feature {
    #[prost(uint64, optional, tag = 1)]
    id: Option<u64>,
    #[prost(uint32, repeated, tag = 2)]
    tags: Vec<u32>,
    /// 1 for points, 2 for lines and 3 for polygons.
    #[prost(uint32, required, tag = 3)]
    kind: u32,
    #[prost(uint32, repeated, tag = 4)]
    geometry: Vec<u32>,
}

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

/// Makes a tile of one layer.
#[derive(Default)]
pub struct TileBuilder {
    features: Vec<Feature>,
    keys: IndexSet<String, foldhash::fast::RandomState>,
    values: IndexSet<Property, foldhash::fast::RandomState>,
}

/// The commands that draw a figure in a tile's whole numbers.
fn commands(figure: &Figure) -> Vec<u32> {
    let mut commands = Vec::new();
    let mut cursor = [0_i32; 2];
    let mut draw = |command: u32, vertices: &[Vertex]| {
        commands.push(command | (vertices.len().max(1) as u32) << 3);
        for (axis, ordinate) in vertices.iter().flat_map(|vertex| [(0, vertex.x as i32), (1, vertex.y as i32)]) {
            let step = ordinate.wrapping_sub(std::mem::replace(&mut cursor[axis], ordinate));
            commands.push((step << 1 ^ step >> 31) as u32);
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
    commands
}

impl TileBuilder {
    /// Starts a feature, whose figure is not empty.
    pub fn add_feature(&mut self, figure: &Figure, id: Option<u64>) {
        self.features.push(Feature {
            id,
            tags: Vec::new(),
            kind: figure.dimension() as u32 + 1,
            geometry: commands(figure),
        });
    }

    fn key(&mut self, name: &str) -> u32 {
        self.keys.get_index_of(name).unwrap_or_else(|| self.keys.insert_full(name.to_owned()).0) as u32
    }

    fn tag(&mut self, name: &str, scalar: Option<Scalar>) {
        if scalar.is_some() {
            let tags = [self.key(name), self.values.insert_full(Property { scalar }).0 as u32];
            self.features.last_mut().into_iter().for_each(|feature| feature.tags.extend(tags));
        }
    }

    /// Gives the latest feature a property, or one for each member of a jsonb object.
    pub fn add_property(&mut self, name: &str, value: &Value, data_type: &Type, locale: &Locale) -> Result<()> {
        let scalar = match (value, data_type) {
            (Value::Null, _) => return Ok(()),
            (_, Type::Jsonb) => {
                for (name, member) in Json::of_value(value.text()).members().unwrap_or_default() {
                    self.tag(&name, Scalar::of_json(member)?);
                }
                return Ok(());
            }
            (Value::Bool(truth), _) => Scalar::Bool(*truth),
            (Value::Int(number), integer) if integer.is_integer() => Scalar::integer(*number),
            (Value::Float(number), Type::Float4) => Scalar::Float((*number as f32).to_bits()),
            (Value::Float(number), _) => Scalar::Double(number.to_bits()),
            _ => Scalar::Text(value.to_text(data_type, locale)),
        };
        self.tag(name, Some(scalar));
        Ok(())
    }

    /// A tile without features has no bytes.
    pub fn finish(self, name: &str, extent: u32) -> Vec<u8> {
        let Self { features, keys, values } = self;
        let layer = Layer {
            name: name.to_owned(),
            features,
            keys: Vec::from_iter(keys),
            values: Vec::from_iter(values),
            extent,
            version: 2,
        };
        Tile { layers: Vec::from_iter(Some(layer).filter(|layer| !layer.features.is_empty())) }.encode_to_vec()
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
    for (name, _) in properties.iter().map(|field| &fields[*field]).filter(|(_, data_type)| *data_type != Type::Jsonb) {
        tile.key(name);
    }
    let locale = args.locale();
    for row in given(0).map_or(&[][..], Value::elements).iter().filter(|row| !row.is_null()).map(Value::elements) {
        let Value::Bytes(shape) = &row[geometry] else { continue };
        let figure = match Shape::decode(shape)?.geometry {
            geo::Geometry::GeometryCollection(_) => {
                bail!(InvalidParameterValue, "a vector tile cannot hold a collection")
            }
            geometry => Figure::of(&geometry),
        };
        if !figure.is_empty() {
            let id = id.flatten().map(|id| &row[id]).filter(|id| !id.is_null());
            tile.add_feature(&figure, id.and_then(|id| id.int().try_into().ok()));
            properties
                .iter()
                .try_for_each(|field| tile.add_property(&fields[*field].0, &row[*field], &fields[*field].1, &locale))?;
        }
    }
    Ok(tile.finish(given(1).map_or("default", Value::text), extent).into())
}
