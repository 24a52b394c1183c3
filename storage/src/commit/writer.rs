//! What only the holder of the writer's lock may touch.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::disk::{Log, Piece, PieceId};
use crate::segment::SegmentFile;
use crate::{Error, Result};

/// Held while the next snapshot is made and published.
pub(crate) struct Writer {
    pub log: Option<Log>,
    /// How much has been logged since the last checkpoint.
    pub logged_bytes: u64,
    /// In a cluster, the rows that wait for their commit.
    pub staged: BTreeMap<PieceId, Piece>,
    /// After a failed write or fsync nobody knows what the log holds, so nothing more is added.
    pub failure: Option<String>,
    /// The segment files that the checkpoint or the log names.
    pub files: HashMap<u64, Arc<SegmentFile>>,
    /// The ids in `files` that the checkpoint being written no longer refers to.
    pub unneeded: Vec<u64>,
}

impl Writer {
    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), |reason| Err(Error::Stopped(reason)))
    }

    /// Keeps a file until a checkpoint no longer refers to it.
    pub fn keep_file(&mut self, file: &Arc<SegmentFile>) {
        file.set_referenced(true);
        self.unneeded.retain(|id| *id != file.id);
        self.files.insert(file.id, file.clone());
    }
}
