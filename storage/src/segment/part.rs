//! The parts of a segment, and their bytes.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use arrow::buffer::Buffer;
use arrow::ipc::reader::StreamDecoder;

use super::meta::{PartInfo, PartKind, SegmentMeta};
use super::quadtree::Quadtree;
use crate::encoding::Packed;
use crate::file::write_columns;
use crate::text::Dictionary;
use crate::{Error, Result};

#[derive(Debug, Clone)]
pub(super) enum Part {
    Array(ArrayRef),
    Packed(Arc<Packed>),
    Quadtree(Arc<Quadtree>),
    Dictionary(Arc<Dictionary>),
}

impl Part {
    pub fn info(&self) -> PartInfo {
        let (kind, bytes) = match self {
            Self::Array(array) => (PartKind::Array, array_bytes(array)),
            Self::Packed(packed) => (PartKind::Packed(packed.shape()), packed.bytes().len()),
            Self::Quadtree(quadtree) => (PartKind::Quadtree, quadtree.bytes()),
            Self::Dictionary(dictionary) => (PartKind::Dictionary, dictionary.bytes()),
        };
        PartInfo { kind, bytes }
    }

    pub fn encode(&self) -> Result<Cow<'_, [u8]>> {
        Ok(match self {
            Self::Array(array) => {
                let mut bytes = Vec::new();
                write_columns(std::slice::from_ref(array), &mut bytes)?;
                bytes.into()
            }
            Self::Packed(packed) => packed.bytes().into(),
            Self::Quadtree(quadtree) => quadtree.encode().into(),
            Self::Dictionary(dictionary) => dictionary.encode().into(),
        })
    }

    pub fn decode(kind: PartKind, bytes: Vec<u8>, meta: &SegmentMeta) -> Result<Self> {
        Ok(match kind {
            PartKind::Array => Self::Array(decode_array(bytes.into())?),
            PartKind::Packed(shape) => Self::Packed(Arc::new(Packed::decode(shape, bytes)?)),
            PartKind::Quadtree => {
                Self::Quadtree(Quadtree::decode(&bytes, meta.points).ok_or(Error::Malformed("a quadtree"))?.into())
            }
            PartKind::Dictionary => {
                let distinct = meta.text.as_ref().map(|text| text.distinct_terms);
                let dictionary = Dictionary::decode(&bytes).filter(|dictionary| Some(dictionary.len()) == distinct);
                Self::Dictionary(dictionary.ok_or(Error::Malformed("a dictionary"))?.into())
            }
        })
    }
}

pub(super) fn array_bytes(array: &ArrayRef) -> usize {
    match array.data_type().primitive_width() {
        Some(width) => width * array.len(),
        None => array.to_data().get_slice_memory_size().unwrap_or(0),
    }
}

/// Reads Arrow IPC. The array shares the buffer's memory.
pub(super) fn decode_array(mut bytes: Buffer) -> Result<ArrayRef> {
    let batch = StreamDecoder::new().decode(&mut bytes)?;
    batch.and_then(|batch| batch.columns().first().cloned()).ok_or(Error::Malformed("an array"))
}
