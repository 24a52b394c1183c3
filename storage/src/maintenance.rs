//! Background work that changes no answer: merging small segments, freeing those that retention
//! or `max_size` has given up, and writing checkpoints so that old files can go.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::database::Shared;
use crate::segment::{MAX_SEGMENT_BYTES, Rows, seal};
use crate::slot::SPLIT_ROWS;
use crate::stream::HEAD_ROWS;
use crate::{Micros, Result, Segment, Snapshot, Stream};

/// A head of this many segments does not wait for the next round.
pub(crate) const LONG_HEAD: usize = 64;
const ROUND_EVERY: Duration = Duration::from_secs(1);
/// How many segments of about one size are merged, in the head and in a slot.
const HEAD_FAN_IN: usize = 8;
const SLOT_FAN_IN: usize = 4;
/// Segments of this many rows are left as they are.
const FULL_ROWS: usize = 65_536;
const CHECKPOINT_LOG_BYTES: u64 = 64 << 20;

/// Wakes the maintenance thread.
#[derive(Default)]
pub(crate) struct Alarm {
    stopped: Mutex<bool>,
    bell: Condvar,
}

impl Alarm {
    pub fn ring(&self) {
        self.bell.notify_one();
    }

    pub fn stop(&self) {
        *self.stopped.lock() = true;
        self.ring();
    }

    /// Waits for the next round, and says whether there is one.
    fn wait(&self) -> bool {
        let mut stopped = self.stopped.lock();
        if !*stopped {
            self.bell.wait_for(&mut stopped, ROUND_EVERY);
        }
        !*stopped
    }
}

pub(crate) fn run(shared: &Shared) {
    while shared.alarm.wait() {
        if let Err(error) = round(shared, false) {
            tracing::error!(%error, "maintenance failed and will be tried again");
        }
    }
}

pub(crate) fn round(shared: &Shared, force_checkpoint: bool) -> Result<()> {
    let _alone = shared.maintaining.lock();
    for stream in shared.snapshot().streams() {
        let horizon = stream.horizon(shared.clock.now());
        let given_up = given_up(stream, horizon);
        if !given_up.is_empty() {
            replace(shared, stream, &given_up, &[]);
        }
    }
    for stream in shared.snapshot().streams() {
        for group in merges(stream) {
            let rows = Rows::of(&stream.definition, &group, stream.floor)?;
            replace(shared, stream, &group, &seal(&stream.definition, &rows, |_| Ok(()))?);
        }
    }
    checkpoint(shared, force_checkpoint)
}

/// The segments that have expired whole, and the oldest ones while the rest exceed `max_size`.
fn given_up(stream: &Stream, horizon: Micros) -> Vec<Arc<Segment>> {
    let max_size = stream.definition.max_size.unwrap_or(usize::MAX);
    if horizon == Micros::MIN && stream.bytes() <= max_size {
        return Vec::new();
    }
    let mut segments: Vec<_> = stream.segments().cloned().collect();
    segments.sort_by_key(|segment| *segment.span().end());
    let mut bytes = stream.bytes();
    segments.retain(|segment| {
        let goes = *segment.span().end() < horizon || bytes > max_size;
        bytes -= if goes { segment.bytes() } else { 0 };
        goes
    });
    segments
}

/// Groups of segments of about one size. Merging by size rewrites a row only a few times.
fn merges(stream: &Stream) -> Vec<Vec<Arc<Segment>>> {
    let mut tiers: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for segment in stream.segments().filter(|segment| segment.rows() < FULL_ROWS) {
        let tier = match segment.rows() {
            ..HEAD_ROWS => (None, segment.rows().ilog(HEAD_FAN_IN)),
            _ => (Some(stream.slot_of(segment)), segment.rows().ilog(SLOT_FAN_IN)),
        };
        tiers.entry(tier).or_default().push(segment.clone());
    }
    let max_bytes = stream.definition.max_size.map_or(usize::MAX, |size| size / 16).min(MAX_SEGMENT_BYTES);
    let mut groups = Vec::new();
    for ((slot, _), segments) in tiers {
        // A merge must not be cut up again, or it would be repeated for ever.
        let (fan_in, max_rows) = match slot {
            Some(slot) if slot == stream.slot_at(slot.start()) => (SLOT_FAN_IN, SLOT_FAN_IN * FULL_ROWS),
            Some(_) => (SLOT_FAN_IN, SPLIT_ROWS - 1),
            None => (HEAD_FAN_IN, SPLIT_ROWS - 1),
        };
        let mut rest = segments.as_slice();
        while rest.len() >= fan_in {
            let (mut rows, mut bytes) = (0, 0);
            let fitting = rest.iter().take_while(|segment| {
                (rows, bytes) = (rows + segment.rows(), bytes + segment.bytes());
                rows <= max_rows && bytes <= max_bytes
            });
            let (group, later) = rest.split_at(fitting.count().max(1));
            groups.extend((group.len() > 1).then(|| group.to_vec()));
            rest = later;
        }
    }
    groups
}

/// Swaps segments, unless a TRUNCATE or DROP has removed them meanwhile.
fn replace(shared: &Shared, stream: &Stream, old: &[Arc<Segment>], new: &[Arc<Segment>]) {
    let _writer = shared.writer.lock();
    let mut next = Snapshot::clone(&shared.snapshot());
    if let Ok(stream) = next.stream_mut(&stream.definition.name, stream.definition.id)
        && stream.remove(old)
    {
        stream.add(new);
        shared.publish(Arc::new(next));
    }
}

/// Writes a checkpoint if the log is long or a segment file is no longer needed.
fn checkpoint(shared: &Shared, force: bool) -> Result<()> {
    let Some(directory) = &shared.directory else {
        return Ok(());
    };
    let writer = shared.writer.lock();
    let snapshot = shared.snapshot();
    let segments = || snapshot.streams().flat_map(|stream| stream.segments());
    let logged = writer.log.as_ref().map_or(0, |log| log.appended_bytes);
    let with_files = segments().filter(|segment| segment.file.get().is_some());
    if !force && logged < CHECKPOINT_LOG_BYTES && with_files.count() >= writer.files.len() {
        return Ok(());
    }
    let named_before = writer.files.clone();
    drop(writer);

    for segment in segments().filter(|segment| segment.rows() >= HEAD_ROWS && segment.file.get().is_none()) {
        directory.write_segment(segment, shared.ids.take(1))?;
    }
    let named: HashSet<_> = segments().filter_map(|segment| Some(segment.file.get()?.keep())).collect();
    shared.writer.lock().files.extend(&named);
    directory.write_checkpoint(&snapshot, shared.ids.take(0))?;
    directory.trim_log(snapshot.commit)?;
    for id in named_before.difference(&named) {
        directory.remove_segment(*id)?;
        shared.writer.lock().files.remove(id);
    }
    if let Some(log) = &mut shared.writer.lock().log {
        log.appended_bytes -= logged;
    }
    tracing::debug!(commit = snapshot.commit.0, "wrote a checkpoint");
    Ok(())
}
