//! A node's latest commits, for the workers and the engines that are a little behind it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use stardb_storage::space::CellRanges;
use stardb_storage::{Commit, CommitNumber, ObjectId, Snapshot};

use super::{Placements, Write};

/// A commit is kept at least this long. An older one is made from a later one by leaving rows out.
const KEPT: Duration = Duration::from_secs(2);
/// Bare queries that fall further behind than this are ended.
const KEPT_FOR_CURSORS: Duration = Duration::from_secs(60);

/// A commit, with the partition maps that say in which cells this node's snapshot of it is whole.
#[derive(Clone)]
pub(crate) struct Epoch {
    pub commit: Arc<Commit>,
    pub placements: Placements,
    /// How many rows the cluster has appended, since some start.
    pub rows: usize,
    /// The cells that the commit has rows in.
    pub touched: Arc<[(ObjectId, CellRanges)]>,
    applied: Instant,
}

impl Epoch {
    pub fn number(&self) -> CommitNumber {
        self.commit.snapshot.commit
    }
}

pub(crate) struct History {
    earlier: VecDeque<Epoch>,
    pub latest: Epoch,
    /// The last commit that each engine has followed.
    cursors: Vec<Weak<AtomicU64>>,
}

impl History {
    pub fn starting(snapshot: Arc<Snapshot>, placements: Placements) -> Self {
        let latest = Epoch {
            commit: Arc::new(Commit::of(snapshot)),
            placements,
            rows: 0,
            touched: Arc::default(),
            applied: Instant::now(),
        };
        Self { earlier: VecDeque::new(), latest, cursors: Vec::new() }
    }

    pub fn push(&mut self, commit: Commit, placements: Placements, write: Option<&Write>) {
        let routes = write.iter().flat_map(|write| &write.routes);
        let epoch = Epoch {
            commit: Arc::new(commit),
            placements,
            rows: self.latest.rows + write.map_or(0, |write| write.rows),
            touched: routes.map(|(stream, route)| (*stream, route.touched.clone())).collect(),
            applied: Instant::now(),
        };
        self.earlier.push_back(std::mem::replace(&mut self.latest, epoch));
    }

    pub fn first(&self) -> &Epoch {
        self.earlier.front().unwrap_or(&self.latest)
    }

    pub fn at(&self, commit: CommitNumber) -> Option<&Epoch> {
        let position = commit.0.checked_sub(self.first().number().0)? as usize;
        self.earlier.get(position).or((position == self.earlier.len()).then_some(&self.latest))
    }

    /// Keeps the commits from a cursor on, for as long as that lives.
    pub fn cursor(&mut self, commit: CommitNumber) -> Arc<AtomicU64> {
        let cursor = Arc::new(AtomicU64::new(commit.0));
        self.cursors.push(Arc::downgrade(&cursor));
        cursor
    }

    /// Takes out the commits before `needed` that nothing waits for. `present` may have merged the latest one's segments.
    pub fn trim(&mut self, needed: CommitNumber, present: Arc<Snapshot>) -> Vec<Epoch> {
        self.cursors.retain(|cursor| cursor.strong_count() > 0);
        let slowest = self.cursors.iter().filter_map(Weak::upgrade).map(|cursor| cursor.load(Ordering::Relaxed)).min();
        let has_passed = |commit: CommitNumber, since: Instant| {
            let is_followed = slowest.is_none_or(|slowest| commit.0 <= slowest);
            commit <= needed && since.elapsed() > if is_followed { KEPT } else { KEPT_FOR_CURSORS }
        };
        let successors = self.earlier.iter().chain([&self.latest]).skip(1);
        let count = successors.take_while(|next| has_passed(next.number(), next.applied)).count();
        let mut trimmed: Vec<_> = self.earlier.drain(..count).collect();
        if self.earlier.is_empty()
            && slowest.is_none_or(|slowest| slowest == present.commit.0)
            && needed == present.commit
        {
            trimmed.push(self.latest.clone());
            self.latest.commit = Arc::new(Commit::of(present));
        }
        trimmed
    }
}
