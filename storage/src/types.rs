//! Column types and the Arrow types that hold them.
//!
//! Each type with values of its own has an Arrow type of its own, so a value keeps its type
//! through any expression without the help of field metadata.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, IntervalUnit, TimeUnit};
use serde::{Deserialize, Serialize};

use crate::shape_type::ShapeType;

/// The most digits that a `numeric` may declare.
pub const MAX_NUMERIC_DIGITS: u8 = 38;
/// The digits and decimal places of a `numeric` that declares none.
pub const FREE_NUMERIC: (u8, i8) = (76, 36);

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Type {
    Bool,
    Int2,
    Int4,
    Int8,
    Float4,
    Float8,
    /// Precision and scale, if declared.
    Numeric(Option<(u8, i8)>),
    Text,
    Varchar(Option<u32>),
    Bytea,
    Date,
    Timestamp,
    Timestamptz,
    Interval,
    Uuid,
    Json,
    Jsonb,
    Array(Box<Type>),
    /// What it is declared to hold, and its SRID. Without a declaration it takes any kind, with or without Z and M.
    Geometry(Option<ShapeType>, Option<i32>),
    Geography(Option<ShapeType>),
    /// The id of an entry in PostgreSQL's catalog.
    Oid,
    /// The catalog's one-byte `"char"`.
    Char,
    /// A time of day, without a zone.
    Time,
    /// A bounding box: its least X and Y, and then its greatest.
    Box2d,
    /// A row of named values. No column of a stream or a table has this type.
    Record(Arc<[(String, Type)]>),
    /// The type of `ctid`: a number of 32 bits and one of 16, most significant byte first.
    Tid,
}

impl Type {
    pub const GEOMETRY: Self = Self::Geometry(None, None);
    pub const GEOGRAPHY: Self = Self::Geography(None);
    pub const NUMERIC: Self = Self::Numeric(None);

    pub fn array_of(element: Self) -> Self {
        Self::Array(Box::new(element))
    }

    pub fn arrow(&self) -> DataType {
        match self {
            Self::Bool => DataType::Boolean,
            Self::Int2 => DataType::Int16,
            Self::Int4 => DataType::Int32,
            Self::Int8 => DataType::Int64,
            Self::Float4 => DataType::Float32,
            Self::Float8 => DataType::Float64,
            Self::Numeric(None) => DataType::Decimal256(FREE_NUMERIC.0, FREE_NUMERIC.1),
            Self::Numeric(Some((precision, scale))) => DataType::Decimal128(*precision, *scale),
            Self::Text | Self::Varchar(_) => DataType::Utf8,
            Self::Bytea => DataType::Binary,
            Self::Date => DataType::Date32,
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Timestamptz => DataType::Timestamp(TimeUnit::Microsecond, Some("+00:00".into())),
            Self::Interval => DataType::Interval(IntervalUnit::MonthDayNano),
            Self::Uuid => DataType::FixedSizeBinary(16),
            Self::Json => DataType::Struct(vec![Field::new("json", DataType::Utf8, true)].into()),
            Self::Jsonb => DataType::LargeUtf8,
            Self::Array(element) => DataType::List(Arc::new(Field::new_list_field(element.arrow(), true))),
            Self::Geometry(..) => DataType::LargeBinary,
            Self::Geography(_) => DataType::BinaryView,
            Self::Oid => DataType::UInt32,
            Self::Char => DataType::UInt8,
            Self::Time => DataType::Time64(TimeUnit::Microsecond),
            Self::Box2d => DataType::FixedSizeBinary(32),
            Self::Tid => DataType::FixedSizeBinary(6),
            Self::Record(fields) => {
                let field = |(position, (name, field)): (usize, &(String, Self))| {
                    Field::new(Self::arrow_field_name(position, name), field.arrow(), true)
                };
                DataType::Struct(fields.iter().enumerate().map(field).collect())
            }
        }
    }

    /// The name that a record's field has in Arrow, where no two may have the same.
    pub fn arrow_field_name(position: usize, name: &str) -> String {
        format!("{position}:{name}")
    }

    /// The type that holds every value of an Arrow type, if there is one.
    pub fn of(data_type: &DataType) -> Option<Self> {
        Some(match data_type {
            DataType::Boolean => Self::Bool,
            DataType::UInt8 => Self::Char,
            DataType::UInt32 => Self::Oid,
            DataType::Int8 | DataType::Int16 => Self::Int2,
            DataType::UInt16 | DataType::Int32 => Self::Int4,
            DataType::UInt64 | DataType::Int64 => Self::Int8,
            DataType::Float16 | DataType::Float32 => Self::Float4,
            DataType::Float64 => Self::Float8,
            DataType::Decimal256(..) => Self::NUMERIC,
            DataType::Decimal128(precision, scale) => Self::Numeric(Some((*precision, *scale))),
            DataType::Null | DataType::Utf8 | DataType::Utf8View => Self::Text,
            DataType::Binary => Self::Bytea,
            DataType::Date32 | DataType::Date64 => Self::Date,
            DataType::Timestamp(_, None) => Self::Timestamp,
            DataType::Timestamp(_, Some(_)) => Self::Timestamptz,
            DataType::Interval(_) | DataType::Duration(_) => Self::Interval,
            DataType::FixedSizeBinary(16) => Self::Uuid,
            DataType::Struct(_) if *data_type == Self::Json.arrow() => Self::Json,
            DataType::Struct(fields) => {
                let field = |field: &Arc<Field>| {
                    Some((field.name().split_once(':')?.1.to_owned(), Self::of(field.data_type())?))
                };
                Self::Record(fields.iter().map(field).collect::<Option<_>>()?)
            }
            DataType::Time64(TimeUnit::Microsecond) => Self::Time,
            DataType::FixedSizeBinary(32) => Self::Box2d,
            DataType::FixedSizeBinary(6) => Self::Tid,
            DataType::LargeUtf8 => Self::Jsonb,
            DataType::List(field) | DataType::LargeList(field) | DataType::FixedSizeList(field, _) => {
                match Self::of(field.data_type())? {
                    Self::Array(_) => return None,
                    element => Self::array_of(element),
                }
            }
            DataType::LargeBinary => Self::GEOMETRY,
            DataType::BinaryView => Self::GEOGRAPHY,
            DataType::Dictionary(_, values) => Self::of(values)?,
            _ => return None,
        })
    }

    /// The type without its declared length, precision, kind or SRID.
    pub fn base(&self) -> Self {
        match self {
            Self::Numeric(_) => Self::NUMERIC,
            Self::Varchar(_) => Self::Text,
            Self::Geometry(..) => Self::GEOMETRY,
            Self::Geography(_) => Self::GEOGRAPHY,
            Self::Array(element) => Self::array_of(element.base()),
            Self::Record(fields) => {
                Self::Record(fields.iter().map(|(name, field)| (name.clone(), field.base())).collect())
            }
            other => other.clone(),
        }
    }

    pub fn is_text(&self) -> bool {
        matches!(self, Self::Text | Self::Varchar(_))
    }

    pub fn is_integer(&self) -> bool {
        matches!(self, Self::Int2 | Self::Int4 | Self::Int8)
    }

    pub fn is_float(&self) -> bool {
        matches!(self, Self::Float4 | Self::Float8)
    }

    pub fn is_number(&self) -> bool {
        self.is_integer() || self.is_float() || matches!(self, Self::Numeric(_))
    }

    pub fn is_instant(&self) -> bool {
        matches!(self, Self::Date | Self::Timestamp | Self::Timestamptz)
    }

    /// Whether a text such as `now` or `today` can be a value of it.
    pub fn depends_on_clock(&self) -> bool {
        match self {
            Self::Array(element) => element.depends_on_clock(),
            other => other.is_instant() || *other == Self::Time,
        }
    }

    pub fn is_spatial(&self) -> bool {
        matches!(self, Self::Geometry(..) | Self::Geography(_))
    }
}

impl fmt::Display for Type {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Bool => "boolean",
            Self::Int2 => "smallint",
            Self::Int4 => "integer",
            Self::Int8 => "bigint",
            Self::Float4 => "real",
            Self::Float8 => "double precision",
            Self::Numeric(None) => "numeric",
            Self::Numeric(Some((digits, scale))) => return write!(out, "numeric({digits},{scale})"),
            Self::Text => "text",
            Self::Varchar(None) => "character varying",
            Self::Varchar(Some(length)) => return write!(out, "character varying({length})"),
            Self::Bytea => "bytea",
            Self::Date => "date",
            Self::Timestamp => "timestamp without time zone",
            Self::Timestamptz => "timestamp with time zone",
            Self::Interval => "interval",
            Self::Uuid => "uuid",
            Self::Json => "json",
            Self::Jsonb => "jsonb",
            Self::Array(element) => return write!(out, "{element}[]"),
            Self::Geometry(None, None) => "geometry",
            Self::Geometry(None, Some(srid)) => return write!(out, "geometry(Geometry,{srid})"),
            Self::Geometry(Some(kind), None) => return write!(out, "geometry({kind})"),
            Self::Geometry(Some(kind), Some(srid)) => {
                return write!(out, "geometry({kind},{srid})");
            }
            Self::Time => "time without time zone",
            Self::Box2d => "box2d",
            Self::Tid => "tid",
            Self::Record(_) => "record",
            Self::Oid => "oid",
            Self::Char => "\"char\"",
            Self::Geography(None) => "geography",
            Self::Geography(Some(kind)) => return write!(out, "geography({kind},4326)"),
        })
    }
}
