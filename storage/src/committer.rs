//! Group commit: one thread numbers the waiting transactions, logs them with one fsync, and
//! publishes the snapshot that they lead to.
//!
//! Transactions that only add a few rows to one stream become one commit, so that they share a
//! segment and a log record. A transaction that has no company is committed by its own thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use parking_lot::{Condvar, Mutex};

use crate::database::{Shared, Writer};
use crate::disk::{self, Record};
use crate::snapshot::{Step, Unsealed};
use crate::{Change, Commit, CommitNumber, Error, Event, Result, Snapshot, vital};

/// A connection's thread may wait this long for the disk.
const SHORT_COMMIT: Duration = Duration::from_millis(1);

pub(crate) type OnCommit = Box<dyn FnOnce() + Send + Sync>;

struct Reply {
    outcome: oneshot::Sender<Result<CommitNumber>>,
    on_commit: Option<OnCommit>,
}

pub(crate) enum Work {
    /// Steps, and their bytes for the log.
    Steps(Vec<Step>, Vec<u8>),
    FewRows(Unsealed),
}

impl Work {
    pub fn of_steps(shared: &Shared, steps: Vec<Step>) -> Result<Self> {
        let encoded = if shared.directory.is_some() { disk::encode_steps(&steps)? } else { Vec::new() };
        Ok(Self::Steps(steps, encoded))
    }

    fn into_steps(self, shared: &Shared) -> Result<(Vec<Step>, Vec<u8>)> {
        match self {
            Self::Steps(steps, encoded) => Ok((steps, encoded)),
            Self::FewRows(rows) => {
                let encoded = rows.as_data().map(|data| disk::encode_data(&rows.stream, data)).transpose()?;
                let steps = vec![rows.seal(|segment| shared.take_in(segment))?];
                match encoded.filter(|_| steps[0].segments().iter().all(|segment| segment.is_small())) {
                    Some(encoded) => Ok((steps, encoded)),
                    None => Self::of_steps(shared, steps)?.into_steps(shared),
                }
            }
        }
    }
}

/// One commit, and the transactions that wait for it.
struct Request {
    work: Work,
    replies: Vec<Reply>,
}

/// The transactions that wait to commit. Each connection has at most one here.
pub(crate) struct Queue {
    /// `None` once the database is closing.
    waiting: Mutex<Option<Vec<Request>>>,
    arrived: Condvar,
    /// Whether the last group was one transaction, and was quick.
    is_calm: AtomicBool,
}

impl Queue {
    pub fn new() -> Self {
        Self { waiting: Mutex::new(Some(Vec::new())), arrived: Condvar::new(), is_calm: AtomicBool::new(false) }
    }

    pub fn close(&self) {
        *self.waiting.lock() = None;
        self.arrived.notify_one();
    }

    fn push(&self, work: Work, reply: Reply) {
        self.is_calm.store(false, Ordering::Relaxed);
        if let Some(waiting) = &mut *self.waiting.lock() {
            match (waiting.last_mut(), work) {
                (Some(Request { work: Work::FewRows(earlier), replies }), Work::FewRows(rows))
                    if earlier.can_take(&rows) =>
                {
                    earlier.take(rows);
                    replies.push(reply);
                }
                (_, work) => waiting.push(Request { work, replies: vec![reply] }),
            }
        }
        self.arrived.notify_one();
    }

    fn next_group(&self) -> Option<Vec<Request>> {
        let mut waiting = self.waiting.lock();
        self.arrived.wait_while(&mut waiting, |waiting| waiting.as_ref().is_some_and(Vec::is_empty));
        waiting.as_mut().map(std::mem::take)
    }

    fn is_idle(&self) -> bool {
        self.waiting.lock().as_ref().is_some_and(Vec::is_empty)
    }
}

pub(crate) fn submit(
    shared: &Shared,
    work: Work,
    on_commit: Option<OnCommit>,
) -> oneshot::Receiver<Result<CommitNumber>> {
    let (sender, outcome) = oneshot::channel();
    let reply = Reply { outcome: sender, on_commit };
    let is_alone = matches!(work, Work::FewRows(_)) && shared.queue.is_calm.load(Ordering::Relaxed);
    match is_alone.then(|| shared.writer.try_lock()).flatten() {
        Some(mut writer) => commit(shared, &mut writer, vec![Request { work, replies: vec![reply] }]),
        None => shared.queue.push(work, reply),
    }
    outcome
}

/// Commits a change of the database's own. A failure is logged, and stops all writes.
pub(crate) fn commit_change(shared: &Shared, writer: &mut Writer, change: Change) -> Result<()> {
    let work = Work::of_steps(shared, vec![Step::Change(change)])?;
    commit(shared, writer, vec![Request { work, replies: Vec::new() }]);
    Ok(())
}

/// Commits until the queue is closed.
pub(crate) fn run(shared: &Shared) {
    while let Some(group) = shared.queue.next_group() {
        commit(shared, &mut shared.writer.lock(), group);
    }
}

/// A panic here may leave a commit in the log that the snapshot lacks, whichever thread it is on.
fn commit(shared: &Shared, writer: &mut Writer, group: Vec<Request>) {
    vital::run("committer", || commit_and_reply(shared, writer, group));
}

fn commit_and_reply(shared: &Shared, writer: &mut Writer, group: Vec<Request>) {
    vital::begin_round("committer");
    let start = Instant::now();
    let (works, replies): (Vec<_>, Vec<_>) = group.into_iter().map(|request| (request.work, request.replies)).unzip();
    let outcomes = writer.check().and_then(|()| {
        apply_and_log(shared, writer, works).map_err(|error| {
            tracing::error!(%error, "the log cannot be written");
            Error::InDoubt(writer.failure.insert(error.to_string()).clone())
        })
    });
    let outcomes = outcomes.unwrap_or_else(|error| vec![Err(error); replies.len()]);
    let is_single = replies.iter().map(Vec::len).sum::<usize>() == 1;
    shared
        .queue
        .is_calm
        .store(is_single && start.elapsed() < SHORT_COMMIT && shared.queue.is_idle(), Ordering::Relaxed);
    for (replies, outcome) in replies.into_iter().zip(outcomes) {
        for reply in replies {
            if let Some(action) = reply.on_commit.filter(|_| outcome.is_ok()) {
                action();
            }
            _ = reply.outcome.send(outcome.clone());
        }
    }
}

fn apply_and_log(shared: &Shared, writer: &mut Writer, works: Vec<Work>) -> Result<Vec<Result<CommitNumber>>> {
    let mut state = shared.snapshot();
    let now = shared.time_for_commit();
    let (mut applied, mut events) = (Vec::new(), Vec::new());
    let mut apply = |work: Work| {
        let (steps, encoded) = work.into_steps(shared)?;
        let mut next = Snapshot::clone(&state);
        let time = shared.clock.after(state.time, now);
        next.begin_commit(CommitNumber(state.commit.0 + 1), time);
        steps.iter().try_for_each(|step| next.apply(step))?;
        for segment in steps.iter().flat_map(Step::segments) {
            segment.stamp(next.commit);
            segment.file().into_iter().for_each(|file| writer.name(file));
            shared.count_committed(segment);
        }
        applied.push((next.commit, time, encoded));
        let before = std::mem::replace(&mut state, Arc::new(next));
        if shared.backlog.is_followed(&before, &state) {
            events.push(Event::Commit(Commit { snapshot: state.clone(), steps }));
        }
        Ok(state.commit)
    };
    let outcomes = works.into_iter().map(&mut apply).collect();
    let next_id = shared.ids.take(0);
    let records: Vec<_> =
        applied.iter().map(|(commit, time, steps)| Record { commit: *commit, time: *time, next_id, steps }).collect();
    if let Some(log) = writer.log.as_mut().filter(|_| !records.is_empty()) {
        log.append(&records)?;
    }
    writer.logged_bytes += records.iter().map(|record| size_of::<Record>() + record.steps.len()).sum::<usize>() as u64;
    shared.publish_commit(state);
    if !events.is_empty() {
        shared.backlog.push(events);
    }
    Ok(outcomes)
}
