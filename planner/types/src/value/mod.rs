//! Single values, and PostgreSQL's ways of reading, printing and converting them.
//!
//! Rows travel as Arrow arrays. A [`Value`] is one cell of such an array, and is what parsing,
//! printing, casts and most functions are defined on. It does not carry its [`Type`].

mod array_text;
mod binary;
mod builder;
mod cast;
mod cells;
pub mod datetime;
mod datetime_input;
mod decimal;
pub mod geometry;
mod interval;
pub mod json;
pub mod numeric;
mod text;
mod zone;
mod zone_rules;

use std::borrow::Cow;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Decimal256Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type,
    IntervalMonthDayNanoType, Time64MicrosecondType, TimestampMicrosecondType, UInt8Type, UInt32Type,
};
use bigdecimal::BigDecimal;
use datafusion::common::ScalarValue;
use stardb_storage::{Micros, Type, interrupt};

pub use self::builder::ColumnBuilder;
pub use self::cast::{Coercion, cast_array, common_type, element_type};
pub use self::cells::Cells;
pub use self::decimal::Decimal;
pub use self::interval::{Interval, IntervalFields, unit_name};
pub use self::text::write_float;
pub use self::zone::Zone;
use crate::Result;

/// What reading and printing values depends on.
#[derive(Debug, Clone, Copy, Default)]
pub struct Locale {
    pub zone: Zone,
    /// Whether `01/02/2024` is the first of February.
    pub day_first: bool,
    /// What `now` and `today` mean.
    pub now: Micros,
    /// If set, a float is printed with this many digits fewer than its type's 6 or 15, as `extra_float_digits` of 0 or
    /// less asks. Otherwise the printed float reads back exactly.
    pub dropped_float_digits: Option<u8>,
}

#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    /// Any integer type; a date as days, and a timestamp as microseconds, since 1970; a time as microseconds.
    Int(i64),
    Float(f64),
    Numeric(#[serde(with = "numeric::as_text")] BigDecimal),
    /// Text, json and jsonb.
    Text(Cow<'a, str>),
    /// Bytea, uuid, box2d, geometry and geography.
    Bytes(Cow<'a, [u8]>),
    Interval(Interval),
    /// The elements of an array, or the fields of a record.
    Array(Vec<Value<'a>>),
}

impl<'a> Value<'a> {
    /// The memory that the value takes besides its own size.
    #[inline]
    pub fn heap_bytes(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            Self::Array(elements) => elements.iter().map(|element| size_of::<Self>() + element.heap_bytes()).sum(),
            _ => 0,
        }
    }

    /// A cell of an array whose data type is some [`Type::arrow`].
    pub fn at(array: &'a dyn Array, row: usize) -> Self {
        if array.is_null(row) {
            return Self::Null;
        }
        match array.data_type() {
            DataType::Null => Self::Null,
            DataType::Boolean => Self::Bool(array.as_boolean().value(row)),
            DataType::UInt8 => Self::Int(array.as_primitive::<UInt8Type>().value(row).into()),
            DataType::UInt32 => Self::Int(array.as_primitive::<UInt32Type>().value(row).into()),
            DataType::Int16 => Self::Int(array.as_primitive::<Int16Type>().value(row).into()),
            DataType::Int32 => Self::Int(array.as_primitive::<Int32Type>().value(row).into()),
            DataType::Int64 => Self::Int(array.as_primitive::<Int64Type>().value(row)),
            DataType::Float32 => Self::Float(array.as_primitive::<Float32Type>().value(row).into()),
            DataType::Float64 => Self::Float(array.as_primitive::<Float64Type>().value(row)),
            DataType::Decimal128(_, scale) => {
                let digits = array.as_primitive::<Decimal128Type>().value(row);
                Self::Numeric(BigDecimal::new(digits.into(), (*scale).into()))
            }
            DataType::Decimal256(..) => {
                Self::Numeric(numeric::from_free(array.as_primitive::<Decimal256Type>().value(row)))
            }
            DataType::Date32 => Self::Int(array.as_primitive::<Date32Type>().value(row).into()),
            DataType::Timestamp(..) => Self::Int(array.as_primitive::<TimestampMicrosecondType>().value(row)),
            DataType::Interval(_) => Self::Interval(array.as_primitive::<IntervalMonthDayNanoType>().value(row).into()),
            DataType::Utf8 => array.as_string::<i32>().value(row).into(),
            DataType::LargeUtf8 => array.as_string::<i64>().value(row).into(),
            DataType::Time64(_) => Self::Int(array.as_primitive::<Time64MicrosecondType>().value(row)),
            DataType::Struct(fields) if fields[0].name() == "json" => Self::at(array.as_struct().column(0), row),
            DataType::Struct(_) => array.as_struct().columns().iter().map(|field| Self::at(field, row)).collect(),
            DataType::Binary => array.as_binary::<i32>().value(row).into(),
            DataType::LargeBinary => array.as_binary::<i64>().value(row).into(),
            DataType::BinaryView => array.as_binary_view().value(row).into(),
            DataType::FixedSizeBinary(_) => array.as_fixed_size_binary().value(row).into(),
            DataType::List(_) => {
                let list = array.as_list::<i32>();
                let elements = list.offsets()[row]..list.offsets()[row + 1];
                elements.map(|element| Self::at(list.values(), element as usize)).collect()
            }
            other => unreachable!("{other} is not the Arrow type of any column"),
        }
    }

    pub fn into_owned(self) -> Value<'static> {
        match self {
            Self::Null => Value::Null,
            Self::Bool(value) => Value::Bool(value),
            Self::Int(value) => Value::Int(value),
            Self::Float(value) => Value::Float(value),
            Self::Numeric(value) => Value::Numeric(value),
            Self::Text(text) => text.into_owned().into(),
            Self::Bytes(bytes) => bytes.into_owned().into(),
            Self::Interval(value) => Value::Interval(value),
            Self::Array(elements) => elements.into_iter().map(Self::into_owned).collect(),
        }
    }

    pub fn to_array(&self, data_type: &Type) -> Result<ArrayRef> {
        let mut builder = ColumnBuilder::new(data_type, 1);
        builder.push(self)?;
        Ok(builder.finish())
    }

    pub fn to_scalar(&self, data_type: &Type) -> Result<ScalarValue> {
        Ok(match (self, data_type) {
            (Self::Int(value), Type::Int4) if let Ok(value) = i32::try_from(*value) => value.into(),
            (Self::Int(value), Type::Int8) => (*value).into(),
            (Self::Float(value), Type::Float8) => (*value).into(),
            (Self::Text(text), Type::Text) => (&**text).into(),
            _ => ScalarValue::try_from_array(&self.to_array(data_type)?, 0)?,
        })
    }

    pub fn of_scalar(scalar: &ScalarValue) -> Result<Value<'static>> {
        Ok(match scalar {
            ScalarValue::Int32(value) => (*value).into(),
            ScalarValue::Int64(value) => (*value).into(),
            ScalarValue::Float64(value) => (*value).into(),
            ScalarValue::Utf8(text) => text.clone().into(),
            ScalarValue::Decimal128(digits, _, scale) => {
                digits.map(|digits| BigDecimal::new(digits.into(), (*scale).into())).into()
            }
            _ => Value::at(&canonical(&scalar.to_array()?)?.0, 0).into_owned(),
        })
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }
}

/// Accessors for code that knows the value's type and that it is not NULL.
macro_rules! accessors {
    ($($name:ident: $variant:ident($inner:ident) -> $output:ty = $read:expr;)*) => {
        impl<'a> Value<'a> {
            $(
                #[inline]
                pub fn $name(&self) -> $output {
                    match self {
                        Self::$variant($inner) => $read,
                        other => unreachable!("{other:?} is not {}", stringify!($variant)),
                    }
                }
            )*
        }
    };
}

accessors! {
    bool: Bool(value) -> bool = *value;
    int: Int(value) -> i64 = *value;
    float: Float(value) -> f64 = *value;
    numeric: Numeric(value) -> &BigDecimal = value;
    text: Text(value) -> &str = value;
    bytes: Bytes(value) -> &[u8] = value;
    interval: Interval(value) -> Interval = *value;
    elements: Array(value) -> &[Value<'a>] = value;
}

/// The text is copied, so the value may outlive it.
impl From<Cow<'_, str>> for Value<'_> {
    fn from(text: Cow<'_, str>) -> Self {
        text.into_owned().into()
    }
}

macro_rules! conversions {
    ($($source:ty => $variant:ident,)*) => {
        $(impl<'a> From<$source> for Value<'a> {
            #[inline]
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        })*
    };
}

conversions! {
    bool => Bool,
    i32 => Int,
    u32 => Int,
    i64 => Int,
    f64 => Float,
    BigDecimal => Numeric,
    &'a str => Text,
    String => Text,
    &'a [u8] => Bytes,
    Vec<u8> => Bytes,
    Interval => Interval,
}

impl<'a, T: Into<Value<'a>>> From<Option<T>> for Value<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

impl<'a, T: Into<Value<'a>>> FromIterator<T> for Value<'a> {
    fn from_iter<I: IntoIterator<Item = T>>(elements: I) -> Self {
        Self::Array(elements.into_iter().inspect(|_| interrupt::tick()).map(Into::into).collect())
    }
}

/// The type for an Arrow type that DataFusion came up with.
pub fn type_of(data_type: &DataType) -> Result<Type> {
    Type::of(data_type).ok_or_else(|| crate::Error::unsupported("an array of more than one dimension"))
}

/// An array in the one Arrow type that StarDB uses for its values, and its type.
pub fn canonical(array: &ArrayRef) -> Result<(ArrayRef, Type)> {
    let data_type = type_of(array.data_type())?;
    let options = arrow::compute::CastOptions { safe: false, ..Default::default() };
    Ok((arrow::compute::cast_with_options(array, &data_type.arrow(), &options)?, data_type))
}
