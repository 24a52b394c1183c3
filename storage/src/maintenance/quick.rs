//! The work that must keep pace with the writers: merging the heads, and freeing what has expired.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::install::merge;
use super::{ROUND_EVERY, expiry, merges};
use crate::clock::EXPIRY_GRACE;
use crate::commit::Committer;
use crate::{Relation, Result, Snapshot, Stream};

pub(crate) struct QuickMaintenance {
    committer: Arc<Committer>,
    /// Held during a round.
    running: Mutex<()>,
}

impl QuickMaintenance {
    pub fn new(committer: Arc<Committer>) -> Self {
        Self { committer, running: Mutex::new(()) }
    }

    /// The thread's work, until its alarm is stopped.
    pub fn run(&self) {
        let alarm = &self.committer.long_head;
        while alarm.wait(ROUND_EVERY) {
            alarm.round("quick maintenance", || self.round());
        }
    }

    /// No round runs while this is held.
    pub fn pause(&self) -> MutexGuard<'_, ()> {
        self.running.lock()
    }

    pub(super) fn round(&self) -> Result<()> {
        let _alone = self.pause();
        let committer = &*self.committer;
        let surely_past = expiry::surely_past(committer);
        let grace = if committer.clock.get().is_manual() { 0 } else { EXPIRY_GRACE };
        let now = *committer.clock.possible_times().end();
        // One stream's damaged file must not keep the others from their upkeep.
        let mut outcome = Ok(());
        let mut for_each_stream = |work: &dyn Fn(&Stream) -> Result<()>| {
            for stream in committer.snapshot().streams() {
                outcome = work(stream).and(outcome.clone());
            }
        };
        for_each_stream(&|stream| expiry::expire(committer, stream, stream.horizon(surely_past - grace), now));
        if !committer.is_replica() {
            for_each_stream(&|stream| expiry::enforce_max_size(committer, stream, now));
            for_each_stream(&|stream| expiry::forget_deletions(committer, stream, now));
        }
        for_each_stream(&|stream| {
            // What a deletion has left of a segment has no file yet.
            if committer.store.directory.is_some() {
                stream.sealed().iter().try_for_each(|segment| committer.store.write_file(segment))?;
            }
            merges::of_head(stream, now, committer.memory.limit)
                .iter()
                .try_for_each(|group| merge(committer, stream, group))
        });
        let snapshot = committer.snapshot();
        let segments = || snapshot.streams().flat_map(|stream| stream.segments());
        segments().for_each(|segment| segment.trim_lookups());
        let views = segments().map(|segment| segment.derived_bytes());
        let shapes = trim_shapes(&snapshot, committer.memory.limit / 4);
        let others = shapes + committer.memory.uncommitted_bytes() + committer.memory.continuous_bytes();
        committer.store.cache.set_pinned(snapshot.pinned_bytes() + views.sum::<usize>() + others);
        outcome
    }
}

/// Drops the tables' prepared shapes that have been idle for an hour, or all if they exceed a budget. Returns the size
/// of those that are left.
fn trim_shapes(snapshot: &Snapshot, budget: usize) -> usize {
    let trim = |most_idle: Duration| {
        let bytes = |relation: &Relation| match relation {
            Relation::Table(table) => table.trim_shapes(most_idle),
            _ => 0,
        };
        snapshot.stored_relations().map(bytes).sum()
    };
    Some(trim(Duration::from_secs(3600))).filter(|bytes| *bytes <= budget).unwrap_or_else(|| trim(Duration::ZERO))
}
