//! Writes the whole state as one record, so that the log before it and unused segment files can go.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use super::ROUND_EVERY;
use crate::CommitNumber;
use crate::alarm::Alarm;
use crate::commit::{Committer, Writer};
use crate::disk::ReplicaState;
use crate::segment::SegmentFile;
use crate::{Result, Snapshot};

/// A restart replays at most about this much of the log.
const LOG_BYTES: u64 = 16 << 20;
/// A checkpoint is followed by a rest this many times as long as it took to write.
const REST_FACTOR: u32 = 30;

/// Writes checkpoints. It has a thread of its own because it waits for the continuous queries.
pub(crate) struct Checkpointer {
    committer: Arc<Committer>,
    pub alarm: Alarm,
    writing: Mutex<()>,
}

impl Checkpointer {
    pub fn new(committer: Arc<Committer>) -> Self {
        Self { committer, alarm: Alarm::default(), writing: Mutex::new(()) }
    }

    /// No other checkpoint is written while this is held.
    pub fn pause(&self) -> MutexGuard<'_, ()> {
        self.writing.lock()
    }

    /// The thread's work, until its alarm is stopped.
    pub fn run(&self) {
        let mut pause = ROUND_EVERY;
        while self.alarm.wait(pause) {
            let began = self.alarm.round("checkpointer", || self.write_if_due(false)).flatten();
            pause = began.map_or(ROUND_EVERY, |began| (began.elapsed() * REST_FACTOR).max(ROUND_EVERY));
        }
    }

    /// Starts a lone node's next log file, so that the next checkpoint removes all records so far.
    pub(super) fn rotate_log(&self) -> Result<()> {
        let mut writer = self.committer.lock_writer();
        let directory = self.committer.store.directory.as_ref().filter(|_| !self.committer.is_replica());
        let Some(directory) = directory else { return Ok(()) };
        writer.check()?;
        // After a failure the new file may exist, and would make the old one look needless.
        let log = directory.start_log(CommitNumber(self.committer.snapshot().commit.0 + 1));
        writer.log = Some(log.inspect_err(|error| writer.failure = Some(error.to_string()))?);
        Ok(())
    }

    /// Writes a lone node's checkpoint if it is due, and returns when the writing began.
    pub(super) fn write_if_due(&self, force: bool) -> Result<Option<Instant>> {
        let committer = &*self.committer;
        let _alone = self.pause();
        let mut writer = committer.lock_writer();
        if committer.store.directory.is_none()
            || committer.is_replica()
            || !force && !PendingCheckpoint::is_due(committer, &writer)
        {
            return Ok(None);
        }
        let checkpoint = PendingCheckpoint::take(committer, &mut writer);
        let wait_for_queries = committer.feed.flush(&checkpoint.snapshot, committer.clock.get().now());
        drop(writer);
        wait_for_queries()?;
        let began = Instant::now();
        checkpoint.write(committer, None).map(|()| Some(began))
    }
}

/// The state that a checkpoint has captured and is yet to write.
pub(crate) struct PendingCheckpoint {
    snapshot: Arc<Snapshot>,
    logged_bytes: u64,
}

fn needed_files(snapshot: &Snapshot, writer: &Writer) -> HashMap<u64, Arc<SegmentFile>> {
    let staged = writer.staged.values().flatten().map(|(_, segment)| segment);
    let segments = snapshot.streams().flat_map(|stream| stream.segments()).chain(staged);
    segments.filter_map(|segment| segment.file()).map(|file| (file.id, file.clone())).collect()
}

impl PendingCheckpoint {
    /// Whether the log is long, or a segment file is no longer needed.
    pub fn is_due(committer: &Committer, writer: &Writer) -> bool {
        let snapshot = committer.snapshot();
        let needed = needed_files(&snapshot, writer);
        // A checkpoint has the tables in it, and must not cost more than the log that it replaces.
        writer.logged_bytes >= LOG_BYTES.max(snapshot.pinned_bytes() as u64)
            || writer.files.keys().any(|id| !needed.contains_key(id))
    }

    pub fn take(committer: &Committer, writer: &mut Writer) -> Self {
        let snapshot = committer.snapshot();
        let needed = needed_files(&snapshot, writer);
        writer.unneeded.clear();
        needed.values().for_each(|file| writer.keep_file(file));
        writer.unneeded = writer.files.keys().copied().filter(|id| !needed.contains_key(id)).collect();
        Self { snapshot, logged_bytes: writer.logged_bytes }
    }

    pub fn write(self, committer: &Committer, replica: Option<ReplicaState>) -> Result<()> {
        if let Some(directory) = &committer.store.directory {
            directory.write_checkpoint(&self.snapshot, committer.store.ids.next(), replica)?;
            directory.trim_log(self.snapshot.commit)?;
        }
        let mut writer = committer.lock_writer();
        let released: Vec<_> =
            std::mem::take(&mut writer.unneeded).iter().filter_map(|id| writer.files.remove(id)).collect();
        writer.logged_bytes -= self.logged_bytes;
        // A query that still reads one of these keeps it on disk until it ends.
        released.iter().for_each(|file| file.set_referenced(false));
        drop(writer);
        tracing::debug!(commit = self.snapshot.commit.0, "wrote a checkpoint");
        Ok(())
    }
}
