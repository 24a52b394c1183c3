//! The parts of a segment, and their bytes: Arrow IPC for arrays, bincode for the quadtree.

use std::io::Write;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray};
use arrow::buffer::Buffer;
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamDecoder;

use super::quadtree::Quadtree;
use crate::Result;
use crate::file::write_columns;
use crate::text::{Dictionary, InvertedIndex};

#[derive(Debug, Clone)]
pub(crate) enum Part {
    Array(ArrayRef),
    Quadtree(Arc<Quadtree>),
    Text(Arc<InvertedIndex>),
}

impl Part {
    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::Array(array) => array.to_data().get_slice_memory_size().unwrap_or(0),
            Self::Quadtree(quadtree) => quadtree.bytes(),
            Self::Text(text) => text.bytes(),
        }
    }

    pub(super) fn saved_bytes(&self) -> usize {
        if let Self::Array(array) = self { super::repetitive::saved_bytes(array) } else { 0 }
    }

    /// A text index is the length of its dictionary, the dictionary, and each row's term ids.
    pub fn encode(&self, out: &mut impl Write) -> Result<()> {
        match self {
            Self::Array(array) => write_columns(std::slice::from_ref(array), out),
            Self::Quadtree(quadtree) => Ok(bincode::serialize_into(out, quadtree)?),
            Self::Text(text) => {
                let mut dictionary = Vec::new();
                write_columns(&[Arc::new(StringArray::from_iter_values(text.dictionary.iter()))], &mut dictionary)?;
                bincode::serialize_into(&mut *out, &dictionary.len())?;
                out.write_all(&dictionary).map_err(ArrowError::from)?;
                write_columns(&[Arc::new(text.row_lists())], out)
            }
        }
    }

    pub(super) fn decode_array(bytes: Buffer) -> Result<Self> {
        Ok(Self::Array(array(bytes)?))
    }

    pub(super) fn decode_quadtree(bytes: &[u8]) -> Result<Self> {
        Ok(Self::Quadtree(bincode::deserialize(bytes)?))
    }

    pub(super) fn decode_text(bytes: Buffer) -> Result<Self> {
        let start = size_of::<u64>();
        let length = bincode::deserialize::<&[u8]>(&bytes)?.len();
        let terms = array(bytes.slice_with_length(start, length))?;
        let dictionary = Dictionary::of_distinct(terms.as_string::<i32>().iter().flatten());
        let lists = array(bytes.slice(start + length))?;
        Ok(Self::Text(Arc::new(InvertedIndex::from_lists(dictionary, lists.as_list()))))
    }
}

/// The array shares the buffer's memory.
fn array(mut bytes: Buffer) -> Result<ArrayRef> {
    let batch = StreamDecoder::new().decode(&mut bytes)?;
    let array = batch.and_then(|batch| batch.columns().first().cloned());
    Ok(array.ok_or_else(|| ArrowError::IpcError("a column is missing".into()))?)
}
