//! Writes the whole state as one record, so that the log before it and unused segment files can go.

use std::collections::HashMap;
use std::time::Instant;

use super::{ROUND_EVERY, report};
use crate::Result;
use crate::database::Shared;

/// A restart replays at most about this much of the log.
const LOG_BYTES: u64 = 16 << 20;
/// A checkpoint is followed by a rest this many times as long as it took to write.
const REST_FACTOR: u32 = 30;

/// It has a thread of its own because it waits for the continuous queries.
pub(crate) fn run(shared: &Shared) {
    let mut pause = ROUND_EVERY;
    while shared.checkpoint_alarm.wait(pause) {
        let began = report(write_if_due(shared, false)).flatten();
        pause = began.map_or(ROUND_EVERY, |began| (began.elapsed() * REST_FACTOR).max(ROUND_EVERY));
    }
}

/// Writes a checkpoint if the log is long or a segment file is no longer needed, and returns when
/// the writing began.
pub(super) fn write_if_due(shared: &Shared, force: bool) -> Result<Option<Instant>> {
    let Some(directory) = &shared.directory else {
        return Ok(None);
    };
    let _alone = shared.checkpointing.lock();
    let mut writer = shared.writer.lock();
    let snapshot = shared.snapshot();
    let files = snapshot.streams().flat_map(|stream| stream.sealed()).filter_map(|segment| segment.file());
    let needed: HashMap<_, _> = files.map(|file| (file.id, file)).collect();
    let unneeded: Vec<_> = writer.files.keys().copied().filter(|id| !needed.contains_key(id)).collect();
    let logged = writer.log.as_ref().map_or(0, |log| log.appended_bytes);
    // A checkpoint has the tables in it, and must not cost more than the log that it replaces.
    if !force && logged < LOG_BYTES.max(snapshot.pinned_bytes() as u64) && unneeded.is_empty() {
        return Ok(None);
    }
    needed.into_values().for_each(|file| writer.name(file));
    let wait_for_queries = shared.backlog.flush(&snapshot, shared.clock.now());
    drop(writer);

    wait_for_queries()?;
    let began = Instant::now();
    directory.write_checkpoint(&snapshot, shared.ids.take(0))?;
    directory.trim_log(snapshot.commit)?;
    let mut writer = shared.writer.lock();
    let released: Vec<_> = unneeded.iter().filter_map(|id| writer.files.remove(id)).collect();
    if let Some(log) = &mut writer.log {
        log.appended_bytes -= logged;
    }
    drop(writer);
    // A query that still reads one of these keeps it on disk until it ends.
    released.into_iter().for_each(|file| file.set_named(false));
    tracing::debug!(commit = snapshot.commit.0, "wrote a checkpoint");
    Ok(Some(began))
}
