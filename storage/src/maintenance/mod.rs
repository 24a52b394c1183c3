//! Background work, on three threads.
//!
//! The quick thread merges the head and frees what retention or `max_size` has given up. The slow
//! thread merges slots, builds views and saves them. The third writes checkpoints.

mod checkpoint;
pub(crate) mod merges;
mod slow;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

pub(crate) use self::checkpoint::{Capture, run as run_checkpoints};
pub(crate) use self::slow::{Slow, run as run_slow};
use crate::database::Shared;
use crate::view::CellView;
use crate::{Change, Micros, Result, Segment, Shed, Snapshot, Stream, committer, segment};

/// A head of this many segments does not wait for the next round.
pub(crate) const LONG_HEAD: usize = 64;
const ROUND_EVERY: Duration = Duration::from_secs(1);

/// Wakes a maintenance thread.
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

    /// Waits at most for some time, and says whether to go on.
    fn wait(&self, time: Duration) -> bool {
        let mut stopped = self.stopped.lock();
        if !*stopped && !time.is_zero() {
            self.bell.wait_for(&mut stopped, time);
        }
        !*stopped
    }
}

pub(crate) fn run_quick(shared: &Shared) {
    while shared.quick_alarm.wait(ROUND_EVERY) {
        report(quick_round(shared));
    }
}

fn report<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| tracing::error!(%error, "maintenance failed and will be tried again")).ok()
}

/// Does all the work of the quick and the slow thread that is due, and writes a checkpoint and a snapshot.
pub(crate) fn catch_up(shared: &Shared) -> Result<()> {
    quick_round(shared)?;
    let mut slow = shared.slow.lock();
    // Rows that keep arriving must not keep this from ending.
    let segments: usize = shared.snapshot().streams().map(|stream| stream.sealed().len()).sum();
    for _ in 0..=2 * segments {
        if !slow.step(shared)? {
            break;
        }
    }
    quick_round(shared)?;
    checkpoint::write_if_due(shared, true)?;
    slow.save_views(shared)
}

fn quick_round(shared: &Shared) -> Result<()> {
    let _alone = shared.maintaining.lock();
    let snapshot = shared.snapshot();
    for stream in snapshot.streams() {
        // A node may be asked for the rows of a commit by another whose clock is behind its own, and
        // it is the cluster that keeps to `max_size`.
        let (now, max_size) = match shared.is_replica() {
            true => (snapshot.time, None),
            false => (shared.clock.now(), stream.definition.max_size),
        };
        let horizon = stream.horizon(now);
        let given_up = given_up(stream, horizon, max_size.unwrap_or(usize::MAX)).into_iter();
        let (expired, oldest): (Vec<_>, Vec<_>) = given_up.partition(|segment| *segment.span().end() < horizon);
        if !expired.is_empty() {
            replace(shared, stream, &expired, &[]);
        }
        if !oldest.is_empty() {
            shed(shared, stream, &oldest)?;
        }
    }
    let snapshot = shared.snapshot();
    for stream in snapshot.streams() {
        merges::of_head(stream).iter().try_for_each(|group| merge(shared, stream, group))?;
    }
    let views = snapshot.streams().flat_map(|stream| stream.sealed()).map(|segment| segment.derived_bytes());
    shared.cache.set_pinned(snapshot.pinned_bytes() + views.sum::<usize>());
    Ok(())
}

/// The segments that have expired whole, and the oldest slots while the rest exceed `max_size`.
/// Only the newest slot is given up in part.
fn given_up(stream: &Stream, horizon: Micros, max_size: usize) -> Vec<Arc<Segment>> {
    if horizon == Micros::MIN && stream.bytes() <= max_size {
        return Vec::new();
    }
    let mut segments: Vec<_> = stream.segments().cloned().collect();
    segments.sort_by_key(|segment| *segment.span().end());
    let mut bytes = stream.bytes();
    let slot = |segment: &Segment| stream.slot_of(segment, Micros::MIN);
    let (newest, mut broken) = (segments.last().map(|segment| slot(segment)), None);
    segments.retain(|segment| {
        if bytes > max_size {
            broken = Some(slot(segment)).filter(|slot| Some(*slot) != newest);
        }
        let goes = *segment.span().end() < horizon || bytes > max_size || broken == Some(slot(segment));
        bytes -= if goes { segment.bytes() } else { 0 };
        goes
    });
    segments
}

/// Puts one segment in the place of some. It has its file and its views before a query sees it.
fn merge(shared: &Shared, stream: &Stream, group: &[Arc<Segment>]) -> Result<()> {
    let merged = Arc::new(segment::merge(&stream.definition, group)?);
    if !merged.is_small() {
        build_views(stream, &merged)?;
        shared.give_file(&merged)?;
    }
    replace(shared, stream, group, &[merged]);
    Ok(())
}

/// Builds the chosen views that a segment lacks, and says whether there were any.
pub(crate) fn build_views(stream: &Stream, segment: &Arc<Segment>) -> Result<bool> {
    let mut missing = stream.advisor.chosen();
    missing.retain(|definition| definition.is_for(segment));
    missing.retain(|definition| segment.views().read().iter().all(|view| view.definition != *definition));
    let open = segment.open();
    for definition in &missing {
        let view = CellView::build(definition.clone(), &open, &stream.definition.columns)?;
        segment.views().write().push(Arc::new(view));
    }
    Ok(!missing.is_empty())
}

/// Deletes segments by a commit, since that changes answers, unless any has been merged meanwhile.
fn shed(shared: &Shared, stream: &Stream, segments: &[Arc<Segment>]) -> Result<()> {
    let (name, id, rows) = (stream.definition.name.clone(), stream.definition.id, Shed::of(segments)?);
    let mut writer = shared.writer.lock();
    if !shared.is_replica()
        && Snapshot::clone(&shared.snapshot()).stream_mut(&name, id).is_ok_and(|stream| stream.remove(segments))
    {
        committer::commit_change(shared, &mut writer, Change::Shed { name, id, rows })?;
    }
    Ok(())
}

/// Swaps segments, unless something else has removed any of them meanwhile.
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
