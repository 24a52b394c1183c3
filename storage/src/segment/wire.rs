//! A segment as bytes for another node: its parts as they are in its file, so that it arrives indexed.

use std::sync::Arc;

use arrow::buffer::Buffer;

use super::{Segment, SegmentMeta, UnsortedRows};
use crate::file::{read_columns, write_columns};
use crate::{CommitNumber, Result};

/// Below this many rows, indexing them again is cheaper than encoding each part.
const FEW_ROWS: usize = 256;

impl Segment {
    pub fn encode(self: &Arc<Self>) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.bytes() + 4096);
        bincode::serialize_into(&mut bytes, &(self.commit(), self.rows() >= FEW_ROWS))?;
        if self.rows() < FEW_ROWS {
            let UnsortedRows { indexed, columns, ordinals, commits } = UnsortedRows::of(&self.open())?;
            bincode::serialize_into(&mut bytes, &(indexed, ordinals, commits))?;
            return write_columns(&columns, &mut bytes).map(|()| bytes);
        }
        bincode::serialize_into(&mut bytes, &self.meta)?;
        for part in self.parts() {
            let start = bytes.len() + size_of::<u64>();
            bytes.resize(start, 0);
            part?.encode(&mut bytes)?;
            let length = (bytes.len() - start) as u64;
            bytes[start - size_of::<u64>()..start].copy_from_slice(&length.to_le_bytes());
        }
        Ok(bytes)
    }

    pub fn decode(mut bytes: &[u8]) -> Result<Arc<Self>> {
        let (commit, has_parts): (Option<CommitNumber>, bool) = bincode::deserialize_from(&mut bytes)?;
        let segment = if has_parts {
            Self::of_parts(bytes)?
        } else {
            let (indexed, ordinals, commits) = bincode::deserialize_from(&mut bytes)?;
            UnsortedRows { indexed, columns: read_columns(&mut bytes)?, ordinals, commits }.to_segment()?
        };
        if let Some(commit) = commit {
            segment.set_commit(commit);
        }
        Ok(Arc::new(segment))
    }

    fn of_parts(mut bytes: &[u8]) -> Result<Self> {
        let meta: SegmentMeta = bincode::deserialize_from(&mut bytes)?;
        let parts = (0..meta.bytes.len()).map(|index| {
            let part: &[u8] = bincode::deserialize(bytes)?;
            bytes = &bytes[size_of::<u64>() + part.len()..];
            // A buffer of its own lets each part be evicted separately.
            meta.decode_part(index, Buffer::from(part)).map(Some)
        });
        let parts = parts.collect::<Result<_>>()?;
        Ok(Self::new(meta, parts))
    }
}
