//! Background work, on three threads.
//!
//! The quick thread merges the head and frees what retention or `max_size` has given up. The slow
//! thread merges slots, builds views and saves them. The third writes checkpoints.

mod checkpoint;
pub(crate) mod expiry;
pub(crate) mod merges;
mod saved_views;
mod slow;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

pub(crate) use self::checkpoint::{Capture, run as run_checkpoints};
pub(crate) use self::slow::{Slow, run as run_slow};
use crate::database::Shared;
use crate::view::CellView;
use crate::{Result, Segment, Snapshot, Stream, segment, vital};

/// A head of this many segments does not wait for the next round.
pub(crate) const LONG_HEAD: usize = 64;
const ROUND_EVERY: Duration = Duration::from_secs(1);

/// Wakes a maintenance thread.
#[derive(Default)]
pub(crate) struct Alarm {
    stopped: Mutex<bool>,
    bell: Condvar,
    /// Whether the thread's latest round has panicked.
    pub has_panicked: AtomicBool,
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

    /// Runs one round of the thread's work. It changes nothing that others see until it is done, so after a panic
    /// the next round can start afresh.
    fn round<T>(&self, name: &str, work: impl FnOnce() -> Result<T>) -> Option<T> {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            vital::begin_round(name);
            work()
        }));
        self.has_panicked.store(outcome.is_err(), Ordering::Relaxed);
        report(outcome.inspect_err(|_| tracing::error!("the {name} has panicked and starts again")).ok()?)
    }
}

pub(crate) fn run_quick(shared: &Shared) {
    while shared.quick_alarm.wait(ROUND_EVERY) {
        shared.quick_alarm.round("quick maintenance", || quick_round(shared));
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
    let possible = shared.possible_times();
    // A node may be asked for the rows of a commit by another whose clock is behind its own.
    let surely_past = if shared.is_replica() { snapshot.time.min(*possible.start()) } else { *possible.start() };
    let now = *possible.end();
    // One stream's damaged file must not keep the others from their upkeep.
    let mut outcome = Ok(());
    let mut for_each_stream = |work: &dyn Fn(&Stream) -> Result<()>| {
        for stream in shared.snapshot().streams() {
            outcome = work(stream).and(outcome.clone());
        }
    };
    for_each_stream(&|stream| expiry::expire(shared, stream, stream.horizon(surely_past), now));
    if !shared.is_replica() {
        for_each_stream(&|stream| expiry::keep_to_size(shared, stream, now));
    }
    for_each_stream(&|stream| {
        // What a deletion has left of a segment has no file yet.
        if shared.directory.is_some() {
            stream.sealed().iter().try_for_each(|segment| shared.take_in(segment))?;
        }
        merges::of_head(stream, now, shared.memory_limit).iter().try_for_each(|group| merge(shared, stream, group))
    });
    let snapshot = shared.snapshot();
    let views = snapshot.streams().flat_map(|stream| stream.sealed()).map(|segment| segment.derived_bytes());
    let others = shared.uncommitted_bytes.load(Ordering::Relaxed) + shared.continuous_bytes.load(Ordering::Relaxed);
    shared.cache.set_pinned(snapshot.pinned_bytes() + views.sum::<usize>() + others);
    outcome
}

/// Puts one segment in the place of some.
fn merge(shared: &Shared, stream: &Stream, group: &[Arc<Segment>]) -> Result<()> {
    install(shared, stream, group, &[Arc::new(segment::merge(&stream.definition, group)?)])
}

/// Puts some segments in the place of others. They have their files and their views before a query sees them.
fn install(shared: &Shared, stream: &Stream, old: &[Arc<Segment>], new: &[Arc<Segment>]) -> Result<()> {
    for segment in new.iter().filter(|segment| !segment.is_small()) {
        build_views(stream, segment)?;
        shared.take_in(segment)?;
    }
    replace(shared, stream, old, new);
    Ok(())
}

/// Builds the chosen views that a segment lacks, and says whether there were any.
pub(crate) fn build_views(stream: &Stream, segment: &Arc<Segment>) -> Result<bool> {
    let mut missing = stream.advisor.chosen();
    missing.retain(|definition| definition.is_for(segment));
    let present = CellView::all_of(segment);
    missing.retain(|definition| present.iter().all(|view| view.definition != *definition));
    let open = segment.open();
    for definition in &missing {
        let view = CellView::build(definition.clone(), &open, &stream.definition.columns)?;
        segment.views().write().push(Arc::new(view));
    }
    Ok(!missing.is_empty())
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
