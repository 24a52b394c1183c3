//! A segment as bytes for another node or a backup: its parts as they are in its file, so that it arrives indexed.

use std::sync::Arc;

use super::{Part, Segment, SegmentMeta, UnsortedRows};
use crate::file::{decode_record, encode_record, read_columns, write_columns};
use crate::{CommitNumber, Error, Result};

/// Below this many rows, indexing them again is cheaper than encoding each part.
const FEW_ROWS: usize = 256;

/// Takes a length and that many bytes off the front.
pub(super) fn take_bytes<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8]> {
    let taken: &[u8] = bincode::deserialize(bytes)?;
    *bytes = &bytes[size_of::<u64>() + taken.len()..];
    Ok(taken)
}

impl Segment {
    /// Leaves out the deleted rows.
    pub fn encode(self: &Arc<Self>) -> Result<Vec<u8>> {
        let open = self.open();
        if self.deleted_count() > 0 {
            return open.subset(&self.live_rows())?.ok_or(Error::Unsupported("a segment without rows"))?.encode();
        }
        let mut bytes = Vec::with_capacity(self.bytes() + 4096);
        bincode::serialize_into(&mut bytes, &(self.commit(), self.rows() >= FEW_ROWS))?;
        if self.rows() < FEW_ROWS {
            let UnsortedRows { indexed, columns, ordinals, commits } = UnsortedRows::of(&open)?;
            bincode::serialize_into(&mut bytes, &(indexed, ordinals, commits))?;
            return write_columns(&columns, &mut bytes).map(|()| bytes);
        }
        let mut put = |more: &[u8]| bincode::serialize_into(&mut bytes, serde_bytes::Bytes::new(more));
        put(&encode_record(self.meta())?)?;
        for id in 0..self.meta().parts.len() {
            put(&open.part(id)?.encode()?)?;
        }
        Ok(bytes)
    }

    pub fn decode(bytes: &[u8]) -> Result<Arc<Self>> {
        Self::decode_with(bytes, |mut bytes| {
            let meta: SegmentMeta = decode_record(take_bytes(&mut bytes)?)?;
            // A buffer of its own lets each part be evicted separately.
            let parts = meta.parts.iter().map(|info| Part::decode(info.kind, take_bytes(&mut bytes)?.to_vec(), &meta));
            let parts = parts.collect::<Result<_>>()?;
            Ok(Self::in_memory(meta, parts))
        })
    }

    pub(super) fn decode_with(mut bytes: &[u8], of_parts: fn(&[u8]) -> Result<Self>) -> Result<Arc<Self>> {
        let (commit, has_parts): (Option<CommitNumber>, bool) = bincode::deserialize_from(&mut bytes)?;
        let segment = if has_parts {
            of_parts(bytes)?
        } else {
            let (indexed, ordinals, commits) = bincode::deserialize_from(&mut bytes)?;
            UnsortedRows { indexed, columns: read_columns(&mut bytes)?, ordinals, commits }.to_segment()?
        };
        if let Some(commit) = commit {
            segment.set_commit(commit);
        }
        Ok(Arc::new(segment))
    }
}
