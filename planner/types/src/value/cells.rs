//! Reads the values of a column one after another, having looked at its type once.

use arrow::array::{Array, AsArray, LargeBinaryArray, RecordBatch, StringArray};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Float64Type, Int32Type, Int64Type, TimestampMicrosecondType};

use super::Value;

pub struct Cells<'a> {
    nulls: Option<&'a NullBuffer>,
    values: Values<'a>,
}

enum Values<'a> {
    Int32(&'a [i32]),
    Int64(&'a [i64]),
    Float64(&'a [f64]),
    Text(&'a StringArray),
    Shapes(&'a LargeBinaryArray),
    Other(&'a dyn Array),
}

impl<'a> Cells<'a> {
    pub fn of(array: &'a dyn Array) -> Self {
        let values = match array.data_type() {
            DataType::Int32 => Values::Int32(array.as_primitive::<Int32Type>().values()),
            DataType::Int64 => Values::Int64(array.as_primitive::<Int64Type>().values()),
            DataType::Timestamp(..) => Values::Int64(array.as_primitive::<TimestampMicrosecondType>().values()),
            DataType::Float64 => Values::Float64(array.as_primitive::<Float64Type>().values()),
            DataType::Utf8 => Values::Text(array.as_string()),
            DataType::LargeBinary => Values::Shapes(array.as_binary()),
            _ => Values::Other(array),
        };
        Self { nulls: array.nulls(), values }
    }

    pub fn of_batch(batch: &'a RecordBatch) -> Vec<Self> {
        batch.columns().iter().map(|array| Self::of(array)).collect()
    }

    /// Sets a value to what [`Value::at`] gives. Moving a value that has just been made would stall the processor.
    #[inline(always)]
    pub fn read(&self, row: usize, value: &mut Value<'a>) {
        match self.values {
            _ if self.nulls.is_some_and(|nulls| nulls.is_null(row)) => *value = Value::Null,
            Values::Int32(values) => *value = Value::Int(values[row].into()),
            Values::Int64(values) => *value = Value::Int(values[row]),
            Values::Float64(values) => *value = Value::Float(values[row]),
            Values::Text(values) => *value = Value::Text(values.value(row).into()),
            Values::Shapes(values) => *value = Value::Bytes(values.value(row).into()),
            Values::Other(array) => *value = Value::at(array, row),
        }
    }
}
