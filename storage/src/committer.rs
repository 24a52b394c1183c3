//! Group commit: one thread numbers the waiting transactions, logs them with one fsync, and
//! publishes the snapshot that they lead to.

use std::sync::Arc;

use futures_channel::oneshot;
use parking_lot::{Condvar, Mutex};

use crate::database::Shared;
use crate::disk::Record;
use crate::snapshot::Step;
use crate::{CommitNumber, Error, Result, Snapshot};

struct Request {
    steps: Vec<Step>,
    encoded: Vec<u8>,
    reply: oneshot::Sender<Result<CommitNumber>>,
}

/// The transactions that wait to commit. Each connection has at most one here.
pub(crate) struct Queue {
    /// `None` once the database is closing.
    waiting: Mutex<Option<Vec<Request>>>,
    arrived: Condvar,
}

impl Queue {
    pub fn new() -> Self {
        Self { waiting: Mutex::new(Some(Vec::new())), arrived: Condvar::new() }
    }

    pub fn submit(&self, steps: Vec<Step>, encoded: Vec<u8>) -> oneshot::Receiver<Result<CommitNumber>> {
        let (reply, outcome) = oneshot::channel();
        if let Some(waiting) = &mut *self.waiting.lock() {
            waiting.push(Request { steps, encoded, reply });
        }
        self.arrived.notify_one();
        outcome
    }

    pub fn close(&self) {
        *self.waiting.lock() = None;
        self.arrived.notify_one();
    }

    fn next_group(&self) -> Option<Vec<Request>> {
        let mut waiting = self.waiting.lock();
        self.arrived.wait_while(&mut waiting, |waiting| waiting.as_ref().is_some_and(Vec::is_empty));
        waiting.as_mut().map(std::mem::take)
    }
}

/// Commits until the queue is closed.
pub(crate) fn run(shared: &Shared) {
    // After a failed write or fsync nobody knows what the log holds, so nothing more is added.
    let mut failure: Option<String> = None;
    while let Some(group) = shared.queue.next_group() {
        let outcomes = match &failure {
            None => commit_group(shared, &group).map_err(|error| {
                tracing::error!(%error, "the log cannot be written");
                failure.insert(error.to_string()).clone()
            }),
            Some(reason) => Err(reason.clone()),
        };
        let outcomes =
            outcomes.unwrap_or_else(|reason| group.iter().map(|_| Err(Error::Stopped(reason.clone()))).collect());
        for (request, outcome) in group.into_iter().zip(outcomes) {
            _ = request.reply.send(outcome);
        }
    }
}

fn commit_group(shared: &Shared, group: &[Request]) -> Result<Vec<Result<CommitNumber>>> {
    let mut writer = shared.writer.lock();
    let mut state = Snapshot::clone(&shared.snapshot());
    let now = shared.clock.now();
    let mut records = Vec::new();
    let mut outcomes = Vec::new();
    for request in group {
        let mut next = state.clone();
        next.commit.0 += 1;
        let time = now.max(state.time);
        next.time = time;
        let applied = request.steps.iter().try_for_each(|step| next.apply(step));
        outcomes.push(applied.map(|()| {
            for segment in request.steps.iter().flat_map(Step::segments) {
                segment.stamp(next.commit);
                writer.files.extend(segment.file.get().map(|file| file.keep()));
            }
            records.push(Record { commit: next.commit, time, next_id: shared.ids.take(0), steps: &request.encoded });
            state = next;
            state.commit
        }));
    }
    if let Some(log) = writer.log.as_mut().filter(|_| !records.is_empty()) {
        log.append(&records)?;
    }
    shared.clock.advance_to(state.time);
    let head_is_long = state.streams().any(|stream| stream.head().len() >= crate::maintenance::LONG_HEAD);
    shared.publish(Arc::new(state));
    if head_is_long {
        shared.alarm.ring();
    }
    Ok(outcomes)
}
