//! The long jobs, one step at a time: merging slots, building views and declared indexes, saving views, and reading
//! segments back in after a restart.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::install::{build_views, merge};
use super::{ROUND_EVERY, merges, saved_views};
use crate::alarm::{Alarm, log_failure};
use crate::commit::Committer;
use crate::{Result, Segment, Stream, view};

/// While bulk rows arrive, each step is followed by a rest this many times as long.
const REST_FACTOR: u32 = 9;
/// A bulk load counts as running while a large segment was committed within this time.
const LULL: Duration = Duration::from_millis(250);

/// A failed merge is skipped for this long, so that the others can go ahead.
const RETRY_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct SlowJobs {
    snapshot_interval: Option<Duration>,
    /// The views that the last snapshot has.
    saved: Vec<(u128, usize)>,
    /// The segments that were on disk at the start, newest last.
    cold: Vec<Weak<Segment>>,
    /// How many large segments had been committed at the last step.
    large_segments: u64,
    /// The first segments of the merges that have failed, and when they did.
    failed: Vec<(Weak<Segment>, Instant)>,
}

pub(crate) struct SlowMaintenance {
    committer: Arc<Committer>,
    pub alarm: Alarm,
    jobs: Mutex<SlowJobs>,
}

impl SlowMaintenance {
    pub fn new(committer: Arc<Committer>, snapshot_interval: Option<Duration>) -> Self {
        let mut jobs = SlowJobs { snapshot_interval, ..SlowJobs::default() };
        jobs.resume(&committer);
        Self { committer, alarm: Alarm::default(), jobs: Mutex::new(jobs) }
    }

    /// The thread takes no step while this is held.
    pub fn pause(&self) -> MutexGuard<'_, SlowJobs> {
        self.jobs.lock()
    }

    /// The thread's work, until its alarm is stopped.
    pub fn run(&self) {
        let snapshot_interval = self.jobs.lock().snapshot_interval;
        let mut pause = ROUND_EVERY;
        let mut last_saved = Instant::now();
        while self.alarm.wait(pause) {
            let start = Instant::now();
            let large_segments = self.committer.large_segments();
            let has_worked = self.alarm.round("slow maintenance", || self.jobs.lock().step(&self.committer));
            pause = if has_worked == Some(true) { Duration::ZERO } else { ROUND_EVERY };
            if snapshot_interval.is_some_and(|interval| last_saved.elapsed() >= interval) {
                self.alarm.round("slow maintenance", || self.jobs.lock().save_views(&self.committer));
                last_saved = Instant::now();
            }
            self.rest_during_load(Instant::now() + start.elapsed() * REST_FACTOR, large_segments);
        }
    }

    /// Waits, at most until some moment, for as long as large segments keep being committed.
    fn rest_during_load(&self, until: Instant, mut large_segments: u64) {
        while Instant::now() < until {
            let before = std::mem::replace(&mut large_segments, self.committer.large_segments());
            if large_segments == before || !self.alarm.wait(LULL) {
                break;
            }
        }
    }
}

impl SlowJobs {
    /// Takes up the state that a restart finds, saved views included.
    fn resume(&mut self, committer: &Committer) {
        let snapshot = committer.snapshot();
        let mut segments: Vec<_> = snapshot.streams().flat_map(|stream| stream.sealed()).collect();
        segments.sort_by_key(|segment| *segment.span().end());
        self.cold = segments.into_iter().map(Arc::downgrade).collect();
        let Some(directory) = committer.store.directory.as_ref().filter(|_| self.snapshot_interval.is_some()) else {
            return;
        };
        match saved_views::restore(&directory.views, &snapshot) {
            Ok(()) => self.saved = saved_views::fingerprint(&snapshot),
            Err(error) => tracing::warn!(%error, "the saved views cannot be read and will be built again"),
        }
    }

    /// Does a little of each job that is due, and says whether there was any.
    pub fn step(&mut self, committer: &Committer) -> Result<bool> {
        let snapshot = committer.snapshot();
        let now = committer.clock.get().now();
        let streams: Vec<_> = snapshot.streams().map(Arc::as_ref).collect();
        view::choose(
            &Vec::from_iter(streams.iter().map(|stream| stream.for_advisor())),
            now,
            committer.memory.limit / 8,
        );
        let large_segments = committer.large_segments();
        let is_loading = std::mem::replace(&mut self.large_segments, large_segments) != large_segments;
        let mut has_worked = false;
        for stream in streams {
            let start = Instant::now();
            let groups = merges::of_slots(stream, now, committer.memory.limit);
            // A merge builds the views of its result, so views of its inputs would be built in vain.
            let merging: HashSet<_> = groups.iter().flatten().map(Arc::as_ptr).collect();
            let staying = stream.sealed().iter().rev().filter(|segment| !merging.contains(&Arc::as_ptr(segment)));
            for segment in staying.take_while(|_| start.elapsed() < LULL) {
                has_worked |= build_views(stream, segment)?;
                stream
                    .definition
                    .constraints
                    .indexed_columns()
                    .try_for_each(|position| segment.keep_index(position))?;
            }
            let is_roomy = committer.store.cache.has_room(committer.memory.limit / 32);
            let at_once = if is_roomy && !is_loading { rayon::current_num_threads() } else { 1 };
            has_worked |= self.merge_some(committer, stream, &groups, at_once);
        }
        if let Some(segment) = self.cold.pop() {
            if let Some(segment) = segment.upgrade().filter(|segment| committer.store.cache.has_room(segment.bytes())) {
                segment.open().load()?;
            }
            has_worked = true;
        }
        Ok(has_worked)
    }

    /// Runs the first few merges in parallel, and returns whether there were any. They get threads of their own,
    /// because queries wait for the pool's threads.
    fn merge_some(
        &mut self,
        committer: &Committer,
        stream: &Stream,
        groups: &[Vec<Arc<Segment>>],
        at_once: usize,
    ) -> bool {
        self.failed.retain(|(_, when)| when.elapsed() < RETRY_AFTER);
        let has_failed =
            |first: &Arc<Segment>| self.failed.iter().any(|(other, _)| other.as_ptr() == Arc::as_ptr(first));
        let mut bytes = 0;
        let chosen = groups.iter().filter(|group| !has_failed(&group[0])).take(at_once).take_while(|group| {
            let is_first = bytes == 0;
            bytes += group.iter().map(|segment| segment.decoded_bytes()).sum::<usize>();
            is_first || bytes <= committer.memory.limit / 20
        });
        let chosen: Vec<_> = chosen.collect();
        std::thread::scope(|scope| {
            let merges: Vec<_> =
                chosen.iter().map(|group| scope.spawn(|| log_failure(merge(committer, stream, group)))).collect();
            for (group, merge) in chosen.iter().zip(merges) {
                if !matches!(merge.join(), Ok(Some(()))) {
                    self.failed.push((Arc::downgrade(&group[0]), Instant::now()));
                }
            }
        });
        !chosen.is_empty()
    }

    /// Takes a snapshot of the views if they have changed.
    pub fn save_views(&mut self, committer: &Committer) -> Result<()> {
        let snapshot = committer.snapshot();
        let views = saved_views::fingerprint(&snapshot);
        if let Some(directory) = &committer.store.directory
            && self.snapshot_interval.is_some()
            && views != self.saved
        {
            saved_views::save(&directory.views, &snapshot)?;
            self.saved = views;
        }
        Ok(())
    }
}
