//! Columns as bytes, in Arrow's IPC stream format.

use std::io::Write;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::error::ArrowError;
use arrow::ipc::MetadataVersion;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};

use crate::Result;

/// Writes columns of one length as an Arrow IPC stream.
pub(crate) fn write_columns(columns: &[ArrayRef], out: &mut impl Write) -> Result<()> {
    let batch = RecordBatch::try_from_iter(columns.iter().map(|array| ("", array.clone())))?;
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
