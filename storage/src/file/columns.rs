//! Columns as bytes, in Arrow's IPC stream format.

use std::io::Write;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::error::ArrowError;
use arrow::ipc::MetadataVersion;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};

use crate::Column;
use crate::Result;
use arrow::array::{AsArray, UInt32Array, new_null_array};
use arrow::compute::take;
use serde_bytes::ByteBuf;
use std::sync::Arc;

/// Writes columns of one length as an Arrow IPC stream.
pub(crate) fn write_columns(columns: &[ArrayRef], out: &mut impl Write) -> Result<()> {
    // A view array would bring along the bytes of other rows, such as deleted ones.
    let compact = |array: &ArrayRef| array.as_binary_view_opt().map_or(array.clone(), |views| Arc::new(views.gc()));
    let batch = RecordBatch::try_from_iter(columns.iter().map(|array| ("", compact(array))))?;
    let options = IpcWriteOptions::try_new(8, false, MetadataVersion::V5)?;
    let mut writer = StreamWriter::try_new_with_options(out, batch.schema_ref(), options)?;
    writer.write(&batch)?;
    Ok(writer.finish()?)
}

/// Reads what [`write_columns`] wrote, and moves `bytes` past it.
pub(crate) fn read_columns(bytes: &mut &[u8]) -> Result<Vec<ArrayRef>> {
    let batches = StreamReader::try_new(bytes, None)?.collect::<Result<Vec<_>, _>>()?;
    match batches.as_slice() {
        [batch] => Ok(batch.columns().to_vec()),
        _ => Err(ArrowError::IpcError("expected one batch".into()).into()),
    }
}

/// An array as bytes. A column's [missing](Column::missing) value is one of length one.
pub fn encode_array(value: &ArrayRef) -> Result<ByteBuf> {
    let mut bytes = Vec::new();
    write_columns(std::slice::from_ref(value), &mut bytes).map(|()| bytes.into())
}

pub fn decode_array(mut bytes: &[u8]) -> Result<ArrayRef> {
    Ok(read_columns(&mut bytes)?.swap_remove(0))
}

/// The values of some rows from before a column was added.
pub(crate) fn missing_values(column: &Column, rows: usize) -> Result<ArrayRef> {
    match &column.missing {
        Some(value) => Ok(take(&decode_array(value)?, &UInt32Array::from(vec![0; rows]), None)?),
        None => Ok(new_null_array(&column.data_type.arrow(), rows)),
    }
}
