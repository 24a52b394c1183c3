//! A few rows as plain values, which cost less to build and to log than one-row Arrow arrays.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Float64Array, Int64Array, LargeBinaryArray, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

use crate::{Column, Result, Type};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Datum {
    Null,
    Bool(bool),
    /// Also a date as days, and a timestamp as microseconds.
    Int(i64),
    Float(f64),
    Text(String),
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
}

impl Datum {
    /// Whether the values of a type can be given in this form.
    pub fn holds(data_type: &Type) -> bool {
        matches!(data_type, Type::Bool | Type::Jsonb | Type::Bytea | Type::Geometry(..))
            || data_type.is_integer()
            || data_type.is_float()
            || data_type.is_text()
            || data_type.is_instant()
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Text(text) => text.len(),
                Self::Bytes(bytes) => bytes.len(),
                _ => 0,
            }
    }
}

/// Turns whole rows, one after another, into columns.
pub(crate) fn batch(columns: &[Column], data: &[Datum]) -> Result<RecordBatch> {
    let array = |(position, column): (usize, &Column)| -> Result<ArrayRef> {
        macro_rules! gather {
            ($array:ty, $variant:ident($value:ident) => $read:expr) => {{
                let values = data[position..].iter().step_by(columns.len());
                let read = values.map(|datum| if let Datum::$variant($value) = datum { Some($read) } else { None });
                Arc::new(<$array>::from_iter(read))
            }};
        }
        let wanted = column.data_type.arrow();
        let widest: ArrayRef = match wanted {
            DataType::Boolean => gather!(BooleanArray, Bool(value) => *value),
            DataType::Float32 | DataType::Float64 => gather!(Float64Array, Float(value) => *value),
            DataType::Utf8 | DataType::LargeUtf8 => gather!(StringArray, Text(value) => value),
            DataType::Binary | DataType::LargeBinary => gather!(LargeBinaryArray, Bytes(value) => value),
            _ => gather!(Int64Array, Int(value) => *value),
        };
        Ok(if *widest.data_type() == wanted { widest } else { cast(&widest, &wanted)? })
    };
    let arrays = columns.iter().enumerate().map(array).collect::<Result<_>>()?;
    Ok(RecordBatch::try_new(Column::schema(columns), arrays)?)
}
