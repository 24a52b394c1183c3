//! A segment as bytes for another node: its parts as they are in its file, so that it arrives indexed.

use std::io::Write;
use std::sync::Arc;

use arrow::buffer::Buffer;
use arrow::error::ArrowError;

use super::{Outline, Segment};
use crate::{CommitNumber, Result};

impl Segment {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.bytes() + 4096);
        bincode::serialize_into(&mut bytes, &(&self.outline, self.commit()))?;
        for part in self.parts() {
            let start = bytes.len() + size_of::<u64>();
            bytes.write_all(&[0; size_of::<u64>()]).map_err(ArrowError::from)?;
            part?.encode(&mut bytes)?;
            let length = (bytes.len() - start) as u64;
            bytes[start - size_of::<u64>()..start].copy_from_slice(&length.to_le_bytes());
        }
        Ok(bytes)
    }

    pub fn decode(mut bytes: &[u8]) -> Result<Arc<Self>> {
        let (outline, commit): (Outline, Option<CommitNumber>) = bincode::deserialize_from(&mut bytes)?;
        let parts = (0..outline.bytes.len()).map(|index| {
            let part: &[u8] = bincode::deserialize(bytes)?;
            bytes = &bytes[size_of::<u64>() + part.len()..];
            // A buffer of its own lets each part leave memory alone.
            outline.decode_part(index, Buffer::from(part)).map(Some)
        });
        let parts = parts.collect::<Result<_>>()?;
        let segment = Self::new(outline, parts);
        commit.into_iter().for_each(|commit| segment.stamp(commit));
        Ok(Arc::new(segment))
    }
}
