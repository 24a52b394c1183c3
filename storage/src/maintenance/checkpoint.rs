//! Writes the whole state as one record, so that the log before it and unused segment files can go.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use super::ROUND_EVERY;
use crate::database::{Shared, Writer};
use crate::disk::ReplicaState;
use crate::segment::SegmentFile;
use crate::{Result, Snapshot};

/// A restart replays at most about this much of the log.
const LOG_BYTES: u64 = 16 << 20;
/// A checkpoint is followed by a rest this many times as long as it took to write.
const REST_FACTOR: u32 = 30;

/// It has a thread of its own because it waits for the continuous queries.
pub(crate) fn run(shared: &Shared) {
    let mut pause = ROUND_EVERY;
    while shared.checkpoint_alarm.wait(pause) {
        let began = shared.checkpoint_alarm.round("checkpointer", || write_if_due(shared, false)).flatten();
        pause = began.map_or(ROUND_EVERY, |began| (began.elapsed() * REST_FACTOR).max(ROUND_EVERY));
    }
}

/// Writes a lone node's checkpoint if it is due, and returns when the writing began.
pub(super) fn write_if_due(shared: &Shared, force: bool) -> Result<Option<Instant>> {
    let _alone = shared.checkpointing.lock();
    let mut writer = shared.writer.lock();
    if shared.directory.is_none() || shared.is_replica() || !force && !Capture::is_due(shared, &writer) {
        return Ok(None);
    }
    let capture = Capture::take(shared, &mut writer);
    let wait_for_queries = shared.backlog.flush(&capture.snapshot, shared.clock.now());
    drop(writer);
    wait_for_queries()?;
    let began = Instant::now();
    capture.write(shared, None).map(|()| Some(began))
}

/// The moment that a checkpoint is of.
pub(crate) struct Capture {
    snapshot: Arc<Snapshot>,
    logged_bytes: u64,
}

fn needed_files(snapshot: &Snapshot, writer: &Writer) -> HashMap<u64, Arc<SegmentFile>> {
    let staged = writer.staged.values().flatten().map(|(_, segment)| segment);
    let segments = snapshot.streams().flat_map(|stream| stream.sealed()).chain(staged);
    segments.filter_map(|segment| segment.file()).map(|file| (file.id, file.clone())).collect()
}

impl Capture {
    /// Whether the log is long, or a segment file is no longer needed.
    pub fn is_due(shared: &Shared, writer: &Writer) -> bool {
        let snapshot = shared.snapshot();
        let needed = needed_files(&snapshot, writer);
        // A checkpoint has the tables in it, and must not cost more than the log that it replaces.
        writer.logged_bytes >= LOG_BYTES.max(snapshot.pinned_bytes() as u64)
            || writer.files.keys().any(|id| !needed.contains_key(id))
    }

    pub fn take(shared: &Shared, writer: &mut Writer) -> Self {
        let snapshot = shared.snapshot();
        let needed = needed_files(&snapshot, writer);
        writer.unneeded.clear();
        needed.values().for_each(|file| writer.name(file));
        writer.unneeded = writer.files.keys().copied().filter(|id| !needed.contains_key(id)).collect();
        Self { snapshot, logged_bytes: writer.logged_bytes }
    }

    pub fn write(self, shared: &Shared, replica: Option<ReplicaState>) -> Result<()> {
        if let Some(directory) = &shared.directory {
            directory.write_checkpoint(&self.snapshot, shared.ids.take(0), replica)?;
            directory.trim_log(self.snapshot.commit)?;
        }
        let mut writer = shared.writer.lock();
        let released: Vec<_> =
            std::mem::take(&mut writer.unneeded).iter().filter_map(|id| writer.files.remove(id)).collect();
        writer.logged_bytes -= self.logged_bytes;
        // A query that still reads one of these keeps it on disk until it ends.
        released.iter().for_each(|file| file.set_named(false));
        drop(writer);
        tracing::debug!(commit = self.snapshot.commit.0, "wrote a checkpoint");
        Ok(())
    }
}
