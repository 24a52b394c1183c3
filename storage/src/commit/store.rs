//! Where segments are kept: in files, and in memory as far as the limit allows.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Ids;
use crate::disk::Directory;
use crate::segment::SegmentCache;

use crate::{Result, Segment};

pub(crate) struct SegmentStore {
    /// `None` keeps everything in memory.
    pub directory: Option<Arc<Directory>>,
    pub cache: Arc<SegmentCache>,
    pub ids: Arc<Ids>,
}

impl SegmentStore {
    /// Writes a large segment to a durable file, unless it has one or the database has no directory.
    pub fn write_file(&self, segment: &Arc<Segment>) -> Result<()> {
        if let Some(directory) = self.directory.as_ref().filter(|_| !segment.is_small() && segment.file().is_none()) {
            segment.attach_file(directory.write_segment(segment, self.ids.take(1))?, &self.cache);
        }
        Ok(())
    }
}

/// The memory limit, and what counts against it besides the stored rows.
pub(crate) struct MemoryBudget {
    pub limit: usize,
    uncommitted: AtomicUsize,
    continuous: AtomicUsize,
}

impl MemoryBudget {
    pub fn new(limit: usize) -> Self {
        Self { limit, uncommitted: 0.into(), continuous: 0.into() }
    }

    /// The rows of open transactions.
    pub fn uncommitted_bytes(&self) -> usize {
        self.uncommitted.load(Ordering::Relaxed)
    }

    /// Records that one transaction's rows have grown or shrunk.
    pub fn resize_uncommitted(&self, before: usize, after: usize) {
        self.uncommitted.fetch_add(after.wrapping_sub(before), Ordering::Relaxed);
    }

    /// The memory that the continuous queries hold. The cache evicts rows to make room for it.
    pub fn continuous_bytes(&self) -> usize {
        self.continuous.load(Ordering::Relaxed)
    }

    pub fn set_continuous_bytes(&self, bytes: usize) {
        self.continuous.store(bytes, Ordering::Relaxed);
    }
}
