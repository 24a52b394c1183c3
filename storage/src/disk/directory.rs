//! Names, writes and removes the files of a data directory, which it holds locked.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use super::record::{Record, encode_steps};
use super::{file, log};
use crate::error::AtPath;
use crate::{CommitNumber, Error, Result, Segment, Snapshot};

pub(super) const SEGMENT_EXTENSION: &str = "segment";

/// A segment's file, which goes with the segment unless a commit or a checkpoint has named it.
#[derive(Debug)]
pub(crate) struct SegmentFile {
    pub id: u64,
    path: PathBuf,
    kept: AtomicBool,
}

impl SegmentFile {
    /// Leaves the file's removal to a later checkpoint, and returns its id.
    pub fn keep(&self) -> u64 {
        self.kept.store(true, Ordering::Relaxed);
        self.id
    }
}

impl Drop for SegmentFile {
    fn drop(&mut self) {
        if !*self.kept.get_mut() {
            // Recovery removes it if this fails.
            _ = fs::remove_file(&self.path);
        }
    }
}

pub(crate) struct Directory {
    root: PathBuf,
    pub(super) log: PathBuf,
    pub(super) segments: PathBuf,
    pub(super) checkpoint: PathBuf,
    _lock: File,
}

impl Directory {
    pub fn open(root: PathBuf) -> Result<Self> {
        let root = std::path::absolute(&root).at(&root)?;
        let created = root.ancestors().take_while(|folder| !folder.exists()).count();
        let (log, segments) = (root.join("log"), root.join("segments"));
        for folder in [&log, &segments] {
            fs::create_dir_all(folder).at(folder)?;
        }
        root.ancestors().take(created + 1).try_for_each(file::sync_folder)?;
        let lock = File::create(root.join("lock")).at(&root)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { checkpoint: root.join("checkpoint"), root, log, segments, _lock: lock }),
            Err(TryLockError::WouldBlock) => Err(Error::Locked(root)),
            Err(TryLockError::Error(error)) => Err(error).at(&root),
        }
    }

    fn segment_path(&self, id: u64) -> PathBuf {
        self.segments.join(format!("{id:012}.{SEGMENT_EXTENSION}"))
    }

    fn segment_file(&self, id: u64, kept: bool) -> SegmentFile {
        SegmentFile { id, path: self.segment_path(id), kept: AtomicBool::new(kept) }
    }

    /// Gives a segment a file, which is durable on return.
    pub fn write_segment(&self, segment: &Segment, id: u64) -> Result<()> {
        let file = self.segment_file(id, false);
        file::write(&file.path, |out| segment.encode(out))?;
        file::sync_folder(&self.segments)?;
        _ = segment.file.set(file);
        Ok(())
    }

    pub(super) fn read_segment(&self, id: u64) -> Result<Segment> {
        let file = self.segment_file(id, true);
        let segment = file::read(&file.path, Segment::decode)?;
        _ = segment.file.set(file);
        Ok(segment)
    }

    pub fn remove_segment(&self, id: u64) -> Result<()> {
        remove(&self.segment_path(id))
    }

    /// Replaces the checkpoint, durably and at once.
    pub fn write_checkpoint(&self, snapshot: &Snapshot, next_id: u64) -> Result<()> {
        let record = Record {
            commit: snapshot.commit,
            time: snapshot.time,
            next_id,
            steps: &encode_steps(&snapshot.as_steps())?,
        };
        let draft = self.checkpoint.with_extension("new");
        file::write(&draft, |out| Ok(bincode::serialize_into(out, &record)?))?;
        fs::rename(&draft, &self.checkpoint).at(&draft)?;
        file::sync_folder(&self.root)
    }

    /// Removes the log files that hold nothing after a checkpointed commit.
    pub fn trim_log(&self, commit: CommitNumber) -> Result<()> {
        let firsts = file::numbered(&self.log, log::EXTENSION)?;
        let covered = firsts.windows(2).take_while(|pair| pair[1] <= commit.0 + 1);
        covered.into_iter().try_for_each(|pair| remove(&log::path(&self.log, pair[0])))
    }
}

fn remove(path: &Path) -> Result<()> {
    fs::remove_file(path).at(path)
}
