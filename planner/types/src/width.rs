//! How large the values in a column are, and how to cut rows into pieces by that.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::ColumnarValue;
use stardb_storage::interrupt;

/// A call on a value of this size may take long enough to need a thread of its own.
pub const LARGE_BYTES: usize = 16 << 10;
/// About how large the copies of one piece's shared values may be.
const PIECE_BYTES: usize = 4 << 20;

/// Whether the values of a type can be of any size.
pub fn is_variable(data_type: &DataType) -> bool {
    !data_type.is_primitive() && !matches!(data_type, DataType::Boolean | DataType::Null | DataType::FixedSizeBinary(_))
}

pub fn is_view(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Utf8View | DataType::BinaryView)
}

/// The bytes that some rows take when each has its own copy of its value.
pub fn bytes_of(array: &dyn Array, rows: Range<usize>) -> usize {
    let narrow = |offsets: &[i32]| offsets[rows.start] as usize..offsets[rows.end] as usize;
    let wide = |offsets: &[i64]| (offsets[rows.end] - offsets[rows.start]) as usize;
    // A view starts with its value's length.
    let lengths = |views: &[u128]| views[rows.clone()].iter().map(|view| *view as u32 as usize).sum();
    match array.data_type() {
        DataType::Utf8 => narrow(array.as_string::<i32>().value_offsets()).len(),
        DataType::Binary => narrow(array.as_binary::<i32>().value_offsets()).len(),
        DataType::LargeUtf8 => wide(array.as_string::<i64>().value_offsets()),
        DataType::LargeBinary => wide(array.as_binary::<i64>().value_offsets()),
        DataType::Utf8View => lengths(array.as_string_view().views()),
        DataType::BinaryView => lengths(array.as_binary_view().views()),
        DataType::List(_) => {
            let list = array.as_list::<i32>();
            let elements = narrow(list.value_offsets());
            size_of::<i32>() * elements.len() + bytes_of(list.values(), elements)
        }
        DataType::Struct(_) => array.as_struct().columns().iter().map(|field| bytes_of(field, rows.clone())).sum(),
        other => rows.len() * other.primitive_width().unwrap_or(16),
    }
}

pub fn total_bytes(array: &dyn Array) -> usize {
    bytes_of(array, 0..array.len())
}

pub fn columns_bytes(columns: &[ArrayRef]) -> usize {
    columns.iter().map(|array| total_bytes(array)).sum()
}

pub fn scalar_bytes(value: &ScalarValue) -> usize {
    match value {
        ScalarValue::List(list) => total_bytes(&**list),
        ScalarValue::Struct(fields) => total_bytes(&**fields),
        other => other.size().saturating_sub(size_of::<ScalarValue>()),
    }
}

/// The memory that an argument already occupies.
pub fn held_bytes(argument: &ColumnarValue) -> usize {
    match argument {
        ColumnarValue::Array(array) => total_bytes(array).min(array.get_buffer_memory_size()),
        ColumnarValue::Scalar(value) => scalar_bytes(value),
    }
}

/// Whether any value of an argument has at least some size.
pub fn has_value_of_size(argument: &ColumnarValue, bytes: usize) -> bool {
    fn any_row(array: &dyn Array, rows: Range<usize>, bytes: usize) -> bool {
        let middle = rows.start.midpoint(rows.end);
        bytes_of(array, rows.clone()) >= bytes
            && (rows.len() == 1 || any_row(array, rows.start..middle, bytes) || any_row(array, middle..rows.end, bytes))
    }
    match argument {
        ColumnarValue::Array(array) => is_variable(array.data_type()) && any_row(array, 0..array.len(), bytes),
        ColumnarValue::Scalar(value) => scalar_bytes(value) >= bytes,
    }
}

/// Whether any value in a batch has at least some size.
pub fn has_wide_value(batch: &RecordBatch, bytes: usize) -> bool {
    batch.columns().iter().any(|array| has_value_of_size(&array.clone().into(), bytes))
}

/// Cuts rows into pieces that stay small when the Arrow views among `columns` are copied out, and `constant_bytes` are
/// copied for each row.
pub fn pieces(columns: &[ArrayRef], rows: usize, constant_bytes: usize) -> Vec<Range<usize>> {
    let views: Vec<_> = columns.iter().filter(|array| is_view(array.data_type())).collect();
    let bytes = |rows: Range<usize>| {
        rows.len() * constant_bytes + views.iter().map(|array| bytes_of(array, rows.clone())).sum::<usize>()
    };
    if bytes(0..rows) <= PIECE_BYTES {
        return Vec::from_iter(Some(0..rows));
    }
    let mut pieces = Vec::new();
    let mut start = 0;
    let mut gathered = 0;
    for row in 0..rows {
        gathered += bytes(row..row + 1);
        if gathered >= PIECE_BYTES || row + 1 == rows {
            pieces.push(start..row + 1);
            start = row + 1;
            gathered = 0;
        }
    }
    pieces
}

/// Copies one row's result out of its column, and runs an interrupt check. A list would otherwise only point into the
/// column, and be copied later without a check.
pub fn owned_and_checked(value: ScalarValue) -> ScalarValue {
    let value = value.compacted();
    interrupt::tick();
    value
}
