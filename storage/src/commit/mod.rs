//! From one snapshot to the next.
//!
//! [`Committer::apply`] is the only way to a new commit, and [`Committer::publish`] makes it visible and puts it in the
//! change feed. A lone node numbers its own commits: one thread takes the transactions that wait, logs them with one
//! fsync, and publishes them together. A member of a cluster applies the commits that Raft has ordered.

mod clock;
mod ids;
mod queue;
mod store;
mod transaction;
mod writer;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use parking_lot::{Mutex, MutexGuard, RwLock};

pub(crate) use self::clock::CommitClock;
pub(crate) use self::ids::Ids;
pub use self::ids::MAX_NODES;
use self::queue::{CommitQueue, CommitRequest, CommitWork, OnCommit, Waiter};
pub(crate) use self::store::{MemoryBudget, SegmentStore};
use self::transaction::KeyCheck;
pub(crate) use self::transaction::as_conflict;
pub use self::transaction::{EncodedSteps, OnRepeat, PreparedTransaction, Savepoint, TemporaryTables, Transaction};
pub(crate) use self::writer::Writer;
use crate::alarm::Alarm;
use crate::disk::Record;
use crate::snapshot::Step;
use crate::{Change, ChangeFeed, Commit, CommitNumber, Error, Micros, Result, Snapshot, Stream, vital};

/// A connection's thread commits by itself only while commits take less than this.
const SHORT_COMMIT: Duration = Duration::from_millis(1);
/// A head of this many segments wakes maintenance before its next round is due.
const LONG_HEAD: usize = 64;

pub(crate) struct Committer {
    pub clock: CommitClock,
    pub store: SegmentStore,
    pub memory: MemoryBudget,
    pub feed: Arc<ChangeFeed>,
    /// Wakes quick maintenance when a stream's head has grown long.
    pub long_head: Alarm,
    queue: CommitQueue,
    writer: Mutex<Writer>,
    visible: RwLock<Arc<Snapshot>>,
    committed_rows: AtomicU64,
    large_segments: AtomicU64,
}

impl Committer {
    pub fn new(
        clock: CommitClock,
        store: SegmentStore,
        memory: MemoryBudget,
        feed: ChangeFeed,
        writer: Writer,
        snapshot: Snapshot,
    ) -> Self {
        Self {
            clock,
            store,
            memory,
            feed: Arc::new(feed),
            long_head: Alarm::default(),
            queue: CommitQueue::new(),
            writer: Mutex::new(writer),
            visible: RwLock::new(Arc::new(snapshot)),
            committed_rows: 0.into(),
            large_segments: 0.into(),
        }
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.visible.read().clone()
    }

    /// No new snapshot appears while this is held.
    pub fn lock_writer(&self) -> MutexGuard<'_, Writer> {
        self.writer.lock()
    }

    pub fn is_replica(&self) -> bool {
        self.store.ids.is_in_cluster()
    }

    /// How many rows have been committed since the start.
    pub fn committed_rows(&self) -> u64 {
        self.committed_rows.load(Ordering::Relaxed)
    }

    /// How many large segments have been committed since the start.
    pub fn large_segments(&self) -> u64 {
        self.large_segments.load(Ordering::Relaxed)
    }

    /// Makes the commit that follows a snapshot. `take_steps` applies a transaction's steps, and returns them.
    /// After an error nothing has changed.
    pub fn apply(
        &self,
        writer: &mut Writer,
        before: &Snapshot,
        time: Micros,
        take_steps: impl FnOnce(&mut Snapshot, &mut Writer) -> Result<Vec<Step>>,
    ) -> Result<Commit> {
        let mut next = Snapshot { is_replica: self.is_replica(), ..before.clone() };
        next.begin_commit(CommitNumber(before.commit.0 + 1), self.clock.get().after(before.time, time));
        let steps = take_steps(&mut next, writer)?;
        for segment in steps.iter().flat_map(Step::segments) {
            segment.set_commit(next.commit);
            if let Some(file) = segment.file() {
                file.is_published.store(true, Ordering::Relaxed);
                writer.keep_file(file);
            }
            self.large_segments.fetch_add(u64::from(!segment.is_small()), Ordering::Relaxed);
            self.committed_rows.fetch_add(segment.rows() as u64, Ordering::Relaxed);
        }
        Ok(Commit { snapshot: Arc::new(next), steps: steps.into() })
    }

    /// Makes durable commits visible to readers and to the change feed. The caller holds the writer's lock.
    pub fn publish(&self, commits: Vec<Commit>) {
        if let Some(last) = commits.last() {
            let before = self.jump_to(last.snapshot.clone());
            self.feed.publish(&before, commits);
        }
    }

    /// Makes the snapshot of a later commit visible, and returns the one before. The caller holds the writer's lock.
    pub fn jump_to(&self, snapshot: Arc<Snapshot>) -> Arc<Snapshot> {
        self.clock.get().advance_to(snapshot.time);
        let has_long_head = snapshot.streams().any(|stream| stream.head().len() >= LONG_HEAD);
        let before = std::mem::replace(&mut *self.visible.write(), snapshot);
        if has_long_head {
            self.long_head.wake();
        }
        before
    }

    /// Changes how a stream's rows are divided into segments, without a commit. `rewrite` gets the stream's latest
    /// state and returns whether to keep its changes. Returns whether they were kept.
    pub fn rewrite_stream(&self, stream: &Stream, rewrite: impl FnOnce(&mut Stream) -> Result<bool>) -> Result<bool> {
        let _writer = self.writer.lock();
        let mut next = Snapshot::clone(&self.snapshot());
        let Ok(latest) = next.stream_mut(&stream.definition.name, stream.definition.id) else { return Ok(false) };
        let mark = |stream: &Stream| {
            stream
                .sealed()
                .iter()
                .filter_map(|segment| segment.file())
                .for_each(|file| file.is_published.store(true, Ordering::Relaxed))
        };
        mark(latest);
        let is_kept = rewrite(latest)?;
        if is_kept {
            mark(latest);
            // Dropping the old snapshot may delete files, so it happens after the readers' lock is released.
            let _before = std::mem::replace(&mut *self.visible.write(), Arc::new(next));
        }
        Ok(is_kept)
    }

    /// Commits on a lone node. A small transaction commits on the calling thread if there is no contention.
    fn submit(
        &self,
        work: CommitWork,
        is_small: bool,
        key_checks: Vec<KeyCheck>,
        on_commit: Option<OnCommit>,
    ) -> oneshot::Receiver<Result<CommitNumber>> {
        let (sender, outcome) = oneshot::channel();
        let waiter = Waiter { outcome: sender, on_commit };
        let is_alone = is_small && self.queue.is_uncontended.load(Ordering::Relaxed);
        let request = CommitRequest { work, key_checks, waiters: vec![waiter] };
        match is_alone.then(|| self.writer.try_lock()).flatten() {
            Some(mut writer) => self.commit_group(&mut writer, vec![request]),
            None => self.queue.push(request),
        }
        outcome
    }

    /// Commits a change that a lone node's maintenance makes. A failure is logged, and stops all writes.
    pub fn commit_change(&self, writer: &mut Writer, change: Change) -> Result<()> {
        let work = CommitWork::of_steps(&self.store, vec![Step::Change(change)])?;
        self.commit_group(writer, vec![CommitRequest { work, key_checks: Vec::new(), waiters: Vec::new() }]);
        Ok(())
    }

    /// The commit thread's work, until [`Self::close`].
    pub fn run(&self) {
        while let Some(group) = self.queue.next_group() {
            self.commit_group(&mut self.writer.lock(), group);
        }
    }

    pub fn close(&self) {
        self.queue.close();
        self.feed.close();
    }

    /// A panic here may leave a commit in the log that the snapshot lacks, so it ends the process on any thread.
    fn commit_group(&self, writer: &mut Writer, group: Vec<CommitRequest>) {
        vital::run("committer", || self.commit_and_reply(writer, group));
    }

    fn commit_and_reply(&self, writer: &mut Writer, group: Vec<CommitRequest>) {
        vital::begin_round("committer");
        let start = Instant::now();
        let (works, waiters): (Vec<_>, Vec<_>) =
            group.into_iter().map(|request| ((request.work, request.key_checks), request.waiters)).unzip();
        let outcomes = writer.check().and_then(|()| {
            self.apply_and_log(writer, works).map_err(|error| {
                tracing::error!(%error, "the log cannot be written");
                let reason = error.to_string();
                writer.failure = Some(reason.clone());
                Error::InDoubt(reason)
            })
        });
        let outcomes = outcomes.unwrap_or_else(|error| vec![Err(error); waiters.len()]);
        let is_single = waiters.iter().map(Vec::len).sum::<usize>() == 1;
        let is_uncontended = is_single && start.elapsed() < SHORT_COMMIT && self.queue.is_idle();
        self.queue.is_uncontended.store(is_uncontended, Ordering::Relaxed);
        for (waiters, outcome) in waiters.into_iter().zip(outcomes) {
            for waiter in waiters {
                if let Some(action) = waiter.on_commit.filter(|_| outcome.is_ok()) {
                    action();
                }
                _ = waiter.outcome.send(outcome.clone());
            }
        }
    }

    /// Gives each transaction's outcome. The outer error is the log's.
    fn apply_and_log(
        &self,
        writer: &mut Writer,
        works: Vec<(CommitWork, Vec<KeyCheck>)>,
    ) -> Result<Vec<Result<CommitNumber>>> {
        let mut latest = self.snapshot();
        let now = self.clock.time_for_commit();
        let mut commits = Vec::new();
        let mut logged = Vec::new();
        let mut apply = |(work, key_checks): (CommitWork, Vec<KeyCheck>)| {
            let (steps, encoded) = work.into_steps(&self.store)?;
            let commit = self.apply(writer, &latest, now, |next, _| {
                // A step may move a manual clock, and replaying it must start from the time before that.
                let time = next.time;
                steps.iter().try_for_each(|step| next.apply(step))?;
                for KeyCheck { stream, checked, .. } in key_checks {
                    if latest.stream(stream).is_some_and(|before| before.written > checked)
                        && let Some(stream) = next.stream(stream)
                        && stream.repeats_key_since(checked)?
                    {
                        return Err(Error::Overtaken(stream.definition.name.clone()));
                    }
                }
                logged.push((next.commit, time, encoded));
                Ok(steps)
            })?;
            latest = commit.snapshot.clone();
            commits.push(commit);
            Ok(latest.commit)
        };
        let outcomes = works.into_iter().map(&mut apply).collect();
        let next_id = self.store.ids.next();
        let records: Vec<_> = logged
            .iter()
            .map(|(commit, time, steps)| Record { commit: *commit, time: *time, next_id, steps })
            .collect();
        if let Some(log) = writer.log.as_mut().filter(|_| !records.is_empty()) {
            log.append(&records)?;
        }
        writer.logged_bytes +=
            records.iter().map(|record| size_of::<Record>() + record.steps.len()).sum::<usize>() as u64;
        self.publish(commits);
        Ok(outcomes)
    }
}
