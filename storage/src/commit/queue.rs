//! The transactions that wait to commit on a lone node.
//!
//! Transactions that only append a few rows to one stream become one commit, and share a segment and a log record.

use std::sync::atomic::{AtomicBool, Ordering};

use futures_channel::oneshot;
use parking_lot::{Condvar, Mutex};

use super::KeyCheck;
use super::SegmentStore;
use crate::snapshot::{RowBuffer, Step};
use crate::{CommitNumber, Result, disk};

pub(crate) type OnCommit = Box<dyn FnOnce() + Send + Sync>;

pub(super) struct Waiter {
    pub outcome: oneshot::Sender<Result<CommitNumber>>,
    pub on_commit: Option<OnCommit>,
}

pub(crate) enum CommitWork {
    /// Steps, and their bytes for the log.
    Steps(Vec<Step>, Vec<u8>),
    FewRows(RowBuffer),
}

impl CommitWork {
    pub fn of_steps(store: &SegmentStore, steps: Vec<Step>) -> Result<Self> {
        let encoded = if store.directory.is_some() { disk::encode_steps(&steps)? } else { Vec::new() };
        Ok(Self::Steps(steps, encoded))
    }

    pub fn into_steps(self, store: &SegmentStore) -> Result<(Vec<Step>, Vec<u8>)> {
        match self {
            Self::Steps(steps, encoded) => Ok((steps, encoded)),
            Self::FewRows(rows) => {
                let encoded = rows.as_data().map(|data| disk::encode_data(&rows.stream, data)).transpose()?;
                let steps = vec![rows.seal(|segment| store.write_file(segment))?];
                match encoded.filter(|_| steps[0].segments().iter().all(|segment| segment.is_small())) {
                    Some(encoded) => Ok((steps, encoded)),
                    None => Self::of_steps(store, steps)?.into_steps(store),
                }
            }
        }
    }
}

/// One commit, and the transactions that wait for it.
pub(super) struct CommitRequest {
    pub work: CommitWork,
    pub key_checks: Vec<KeyCheck>,
    pub waiters: Vec<Waiter>,
}

/// The transactions that wait to commit. Each connection has at most one here.
pub(crate) struct CommitQueue {
    /// `None` once the database is closing.
    waiting: Mutex<Option<Vec<CommitRequest>>>,
    arrived: Condvar,
    /// Whether the last group was one transaction, and was quick.
    pub is_uncontended: AtomicBool,
}

impl CommitQueue {
    pub fn new() -> Self {
        Self { waiting: Mutex::new(Some(Vec::new())), arrived: Condvar::new(), is_uncontended: AtomicBool::new(false) }
    }

    pub fn close(&self) {
        *self.waiting.lock() = None;
        self.arrived.notify_one();
    }

    pub fn push(&self, mut request: CommitRequest) {
        self.is_uncontended.store(false, Ordering::Relaxed);
        if let Some(waiting) = &mut *self.waiting.lock() {
            match (waiting.last_mut(), request.work) {
                (
                    Some(CommitRequest { work: CommitWork::FewRows(earlier), key_checks, waiters }),
                    CommitWork::FewRows(rows),
                ) if earlier.can_absorb(&rows) => {
                    earlier.absorb(rows);
                    waiters.append(&mut request.waiters);
                    // The rows are of one stream, so the earliest check stands for all.
                    key_checks.append(&mut request.key_checks);
                    key_checks.sort_by_key(|check| check.checked);
                    key_checks.truncate(1);
                }
                (_, work) => waiting.push(CommitRequest { work, ..request }),
            }
        }
        self.arrived.notify_one();
    }

    pub fn next_group(&self) -> Option<Vec<CommitRequest>> {
        let mut waiting = self.waiting.lock();
        self.arrived.wait_while(&mut waiting, |waiting| waiting.as_ref().is_some_and(Vec::is_empty));
        waiting.as_mut().map(std::mem::take)
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.lock().as_ref().is_some_and(Vec::is_empty)
    }
}
