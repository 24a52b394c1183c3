//! Kernels of functions on text.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int32Array, ListBuilder, StringBuilder};
use arrow::compute::cast;
use arrow::compute::kernels::concat_elements::concat_elements_utf8;
use arrow::datatypes::DataType;
use datafusion::logical_expr::ColumnarValue;
use stardb_types::{Result, width};

use super::kernels::constant;

/// A longer text is left to a function's body, which minds the memory limit and a cancel.
const LONG_BYTES: usize = 1024;

pub(super) fn ascii_lengths(columns: &[ColumnarValue], rows: usize) -> Result<Option<ArrayRef>> {
    let texts = columns[0].to_array(rows)?;
    Ok(texts.as_string_opt::<i32>().filter(|texts| texts.is_ascii()).map(|texts| {
        let lengths = texts.offsets().lengths().map(|length| length as i32).collect();
        Arc::new(Int32Array::new(lengths, texts.nulls().cloned())) as ArrayRef
    }))
}

/// A column of short texts or of integers, as text.
fn short_texts(column: &ColumnarValue, rows: usize) -> Result<Option<ArrayRef>> {
    let is_plain = column.data_type() == DataType::Utf8 || column.data_type().is_signed_integer();
    let is_short =
        is_plain && rows * 2 * LONG_BYTES < i32::MAX as usize && !width::has_value_of_size(column, LONG_BYTES);
    is_short.then(|| Ok(cast(&column.to_array(rows)?, &DataType::Utf8)?)).transpose()
}

pub(super) fn concatenated(columns: &[ColumnarValue], rows: usize) -> Result<Option<ArrayRef>> {
    let Some((left, right)) = short_texts(&columns[0], rows)?.zip(short_texts(&columns[1], rows)?) else {
        return Ok(None);
    };
    Ok(Some(Arc::new(concat_elements_utf8(left.as_string::<i32>(), right.as_string())?)))
}

/// Splits texts at a constant ASCII character.
pub(super) fn split(columns: &[ColumnarValue], rows: usize) -> Result<Option<ArrayRef>> {
    let [texts, separator] = columns else { return Ok(None) };
    let separator = constant(separator).and_then(|separator| <[u8; 1]>::try_from(separator.text().as_bytes()).ok());
    let Some(([separator], texts)) = separator.zip(short_texts(texts, rows)?) else { return Ok(None) };
    let texts = texts.as_string::<i32>();
    let bytes = (texts.offsets()[texts.len()] - texts.offsets()[0]) as usize;
    let mut lists = ListBuilder::with_capacity(StringBuilder::with_capacity(bytes / 4, bytes), texts.len());
    for text in texts {
        if let Some(text) = text.filter(|text| !text.is_empty()) {
            let mut start = 0;
            for end in memchr::memchr_iter(separator, text.as_bytes()).chain([text.len()]) {
                lists.values().append_value(&text[start..end]);
                start = end + 1;
            }
        }
        lists.append(text.is_some());
    }
    Ok(Some(Arc::new(lists.finish())))
}
