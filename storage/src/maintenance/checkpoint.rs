//! Writes the whole state as one record, so that the log before it and unused segment files can go.

use std::collections::HashMap;

use crate::Result;
use crate::database::Shared;

/// A restart replays at most about this much of the log.
const LOG_BYTES: u64 = 16 << 20;

/// Writes a checkpoint if the log is long or a segment file is no longer needed.
pub(super) fn write_if_due(shared: &Shared, force: bool) -> Result<()> {
    let Some(directory) = &shared.directory else {
        return Ok(());
    };
    let mut writer = shared.writer.lock();
    let snapshot = shared.snapshot();
    let files = snapshot.streams().flat_map(|stream| stream.sealed()).filter_map(|segment| segment.file());
    let needed: HashMap<_, _> = files.map(|file| (file.id, file)).collect();
    let unneeded: Vec<_> = writer.files.keys().copied().filter(|id| !needed.contains_key(id)).collect();
    let logged = writer.log.as_ref().map_or(0, |log| log.appended_bytes);
    // A checkpoint has the tables in it, and must not cost more than the log that it replaces.
    if !force && logged < LOG_BYTES.max(snapshot.pinned_bytes() as u64) && unneeded.is_empty() {
        return Ok(());
    }
    needed.into_values().for_each(|file| writer.name(file));
    drop(writer);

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
    Ok(())
}
