//! The long jobs, one step at a time: merging slots, building and saving views, and reading
//! segments back in after a restart.

use std::collections::HashSet;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::{ROUND_EVERY, build_views, merge, merges, report, saved_views};
use crate::database::Shared;
use crate::{Result, Segment, Stream, view};

/// While bulk rows arrive, each step is followed by a rest this many times as long.
const REST_FACTOR: u32 = 9;
/// They count as arriving as long as some came within this time.
const LULL: Duration = Duration::from_millis(250);

/// A merge that has failed leaves the others to go ahead for this long.
const RETRY_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Slow {
    /// The views that the last snapshot has.
    saved: Vec<(u128, usize)>,
    /// The segments that were on disk at the start, newest last.
    cold: Vec<Weak<Segment>>,
    /// How many there had been at the last step.
    bulk_commits: u64,
    /// The first segments of the merges that have failed, and when they did.
    failed: Vec<(Weak<Segment>, Instant)>,
}

pub(crate) fn run(shared: &Shared) {
    let (mut pause, mut last_saved) = (ROUND_EVERY, Instant::now());
    while shared.slow_alarm.wait(pause) {
        let (start, sealed) = (Instant::now(), shared.bulk_commits.load(Ordering::Relaxed));
        let has_worked = shared.slow_alarm.round("slow maintenance", || shared.slow.lock().step(shared)) == Some(true);
        pause = if has_worked { Duration::ZERO } else { ROUND_EVERY };
        if shared.snapshot_interval.is_some_and(|interval| last_saved.elapsed() >= interval) {
            shared.slow_alarm.round("slow maintenance", || shared.slow.lock().save_views(shared));
            last_saved = Instant::now();
        }
        let (rested, mut seen) = (Instant::now() + start.elapsed() * REST_FACTOR, sealed);
        while Instant::now() < rested
            && let now = shared.bulk_commits.load(Ordering::Relaxed)
            && std::mem::replace(&mut seen, now) != now
            && shared.slow_alarm.wait(LULL)
        {}
    }
}

/// The decoded size of a segment from before the start is known only once it has been read. If that is more than the
/// merge was planned for, the next round plans again.
fn merge_if_as_planned(shared: &Shared, stream: &Stream, group: &[Arc<Segment>]) -> Result<()> {
    let total = || group.iter().map(|segment| segment.decoded_bytes()).sum::<usize>();
    let planned = total();
    group.iter().try_for_each(|segment| segment.measure())?;
    if total() > planned { Ok(()) } else { merge(shared, stream, group) }
}

impl Slow {
    /// Takes up the state that a restart finds, saved views included.
    pub fn resume(&mut self, shared: &Shared) {
        let snapshot = shared.snapshot();
        let mut segments: Vec<_> = snapshot.streams().flat_map(|stream| stream.sealed()).collect();
        segments.sort_by_key(|segment| *segment.span().end());
        self.cold = segments.into_iter().map(Arc::downgrade).collect();
        let Some(directory) = shared.directory.as_ref().filter(|_| shared.snapshot_interval.is_some()) else {
            return;
        };
        match saved_views::restore(&directory.views, &snapshot) {
            Ok(()) => self.saved = saved_views::fingerprint(&snapshot),
            Err(error) => tracing::warn!(%error, "the saved views cannot be read and will be built again"),
        }
    }

    /// Does a little of each job that is due, and says whether there was any.
    pub fn step(&mut self, shared: &Shared) -> Result<bool> {
        let (snapshot, now) = (shared.snapshot(), shared.clock.now());
        let streams: Vec<_> = snapshot.streams().map(Arc::as_ref).collect();
        view::choose(&Vec::from_iter(streams.iter().map(|stream| stream.for_advisor())), now, shared.memory_limit / 8);
        let bulk_commits = shared.bulk_commits.load(Ordering::Relaxed);
        let (is_loading, mut has_worked) =
            (std::mem::replace(&mut self.bulk_commits, bulk_commits) != bulk_commits, false);
        for stream in streams {
            let (start, groups) = (Instant::now(), merges::of_slots(stream, now, shared.memory_limit));
            // A merge builds the views of its result, so those of its parts would be built in vain.
            let merging: HashSet<_> = groups.iter().flatten().map(Arc::as_ptr).collect();
            let staying = stream.sealed().iter().rev().filter(|segment| !merging.contains(&Arc::as_ptr(segment)));
            for segment in staying.take_while(|_| start.elapsed() < LULL) {
                has_worked |= build_views(stream, segment)?;
            }
            let is_roomy = shared.cache.has_room(shared.memory_limit / 32);
            let at_once = if is_roomy && !is_loading { rayon::current_num_threads() } else { 1 };
            has_worked |= self.merge_some(shared, stream, &groups, at_once);
        }
        if let Some(segment) = self.cold.pop() {
            if let Some(segment) = segment.upgrade().filter(|segment| shared.cache.has_room(segment.bytes())) {
                segment.parts().try_for_each(|part| part.map(drop))?;
            }
            has_worked = true;
        }
        Ok(has_worked)
    }

    /// Does the first few merges side by side, and says whether there were any. They have threads of
    /// their own, because a query waits for those of the pool.
    fn merge_some(&mut self, shared: &Shared, stream: &Stream, groups: &[Vec<Arc<Segment>>], at_once: usize) -> bool {
        self.failed.retain(|(_, when)| when.elapsed() < RETRY_AFTER);
        let has_failed =
            |first: &Arc<Segment>| self.failed.iter().any(|(other, _)| other.as_ptr() == Arc::as_ptr(first));
        let mut bytes = 0;
        let chosen = groups.iter().filter(|group| !has_failed(&group[0])).take(at_once).take_while(|group| {
            bytes += group.iter().map(|segment| segment.decoded_bytes()).sum::<usize>();
            bytes <= shared.memory_limit / 20
        });
        let chosen: Vec<_> = chosen.collect();
        std::thread::scope(|scope| {
            let merges: Vec<_> =
                chosen.iter().map(|group| scope.spawn(|| report(merge_if_as_planned(shared, stream, group)))).collect();
            for (group, merge) in chosen.iter().zip(merges) {
                if !matches!(merge.join(), Ok(Some(()))) {
                    self.failed.push((Arc::downgrade(&group[0]), Instant::now()));
                }
            }
        });
        !chosen.is_empty()
    }

    /// Takes a snapshot of the views if they have changed.
    pub fn save_views(&mut self, shared: &Shared) -> Result<()> {
        let snapshot = shared.snapshot();
        let views = saved_views::fingerprint(&snapshot);
        if let Some(directory) = &shared.directory
            && shared.snapshot_interval.is_some()
            && views != self.saved
        {
            saved_views::save(&directory.views, &snapshot)?;
            self.saved = views;
        }
        Ok(())
    }
}
