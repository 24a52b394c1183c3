//! Names, writes and removes the files of a data directory, which it holds locked.

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::sync::Arc;

use super::record::{Record, ReplicaState, encode_steps};
use super::{SegmentFile, file, log};
use crate::error::AtPath;
use crate::segment::Cache;
use crate::{CommitNumber, Error, Result, Segment, Snapshot};

pub(super) const SEGMENT_EXTENSION: &str = "segment";

pub(crate) struct Directory {
    root: PathBuf,
    pub(super) log: PathBuf,
    pub(super) segments: PathBuf,
    pub(super) checkpoint: PathBuf,
    pub(super) messages: PathBuf,
    pub(super) staged: PathBuf,
    /// The snapshot of the views.
    pub views: PathBuf,
    /// That of the continuous queries' synopses.
    pub synopses: PathBuf,
    _lock: File,
}

impl Directory {
    pub fn open(root: PathBuf) -> Result<Self> {
        let root = std::path::absolute(&root).at(&root)?;
        let created = root.ancestors().take_while(|folder| !folder.exists()).count();
        let [log, segments, messages] = ["log", "segments", "messages"].map(|name| root.join(name));
        for folder in [&log, &segments, &messages] {
            fs::create_dir_all(folder).at(folder)?;
        }
        root.ancestors().take(created + 1).try_for_each(file::sync_folder)?;
        let lock = File::create(root.join("lock")).at(&root)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self {
                checkpoint: root.join("checkpoint"),
                staged: root.join("staged"),
                views: root.join("views"),
                synopses: root.join("synopses"),
                root,
                log,
                segments,
                messages,
                _lock: lock,
            }),
            Err(TryLockError::WouldBlock) => Err(Error::Locked(root)),
            Err(TryLockError::Error(error)) => Err(error).at(&root),
        }
    }

    fn segment_path(&self, id: u64) -> PathBuf {
        self.segments.join(format!("{id:012}.{SEGMENT_EXTENSION}"))
    }

    /// Writes a segment's file, which is durable on return.
    pub fn write_segment(&self, segment: &Segment, id: u64) -> Result<SegmentFile> {
        let file = SegmentFile::write(id, self.segment_path(id), segment)?;
        file::sync_folder(&self.segments).map(|()| file)
    }

    pub(super) fn open_segment(&self, id: u64, cache: &Arc<Cache>) -> Result<Arc<Segment>> {
        let (outline, file) = SegmentFile::open(id, self.segment_path(id))?;
        Ok(Segment::on_disk(outline, file, cache))
    }

    pub(super) fn remove_segment(&self, id: u64) -> Result<()> {
        let path = self.segment_path(id);
        fs::remove_file(&path).at(&path)
    }

    /// Replaces the checkpoint, durably and at once.
    pub fn write_checkpoint(&self, snapshot: &Snapshot, next_id: u64, replica: Option<ReplicaState>) -> Result<()> {
        let record = Record {
            commit: snapshot.commit,
            time: snapshot.time,
            next_id,
            steps: &encode_steps(&snapshot.as_steps())?,
        };
        let draft = self.checkpoint.with_extension("new");
        file::write(&draft, &bincode::serialize(&(record, replica))?)?;
        fs::rename(&draft, &self.checkpoint).at(&draft)?;
        file::sync_folder(&self.root)
    }

    /// Removes the log files that hold nothing after a checkpointed commit.
    pub fn trim_log(&self, commit: CommitNumber) -> Result<()> {
        log::trim(&self.log, commit.0 + 1)
    }
}
