//! Back-pressure: how far the continuous queries are behind with each stream and table.
//!
//! Commits are counted by relation, so a query that is behind holds up only the writers of what it reads.

use foldhash::HashMap;

use crate::{Commit, ObjectId};

/// The writers of a stream or a table wait while a query has this many of its commits or rows to process.
const MAX_COMMITS: usize = 2048;
const MAX_ROWS: usize = 500_000;
/// A relation's queue may be this many times as long if the slow queries are those of other relations.
const OTHER_RELATION_FACTOR: usize = 8;

#[derive(Default, Clone, Copy)]
struct Lag {
    commits: usize,
    rows: usize,
}

/// Commits and rows that wait, by relation.
#[derive(Default)]
pub(super) struct Lags(HashMap<ObjectId, Lag>);

impl Lags {
    /// What one commit adds for the relations that are read.
    pub fn of(commit: &Commit, is_read: impl Fn(ObjectId) -> bool) -> Self {
        let touched = commit.touched().filter(|id| is_read(*id));
        let mut lags: HashMap<_, _> = touched.map(|id| (id, Lag { commits: 1, rows: 0 })).collect();
        for (id, segment) in commit.appended() {
            lags.entry(id).and_modify(|lag| lag.rows += segment.rows());
        }
        Self(lags)
    }

    pub fn add(&mut self, more: &Self) {
        for (id, lag) in &more.0 {
            let sum = self.0.entry(*id).or_default();
            sum.commits += lag.commits;
            sum.rows += lag.rows;
        }
    }

    pub fn subtract(&mut self, less: &Self) {
        for (id, lag) in &less.0 {
            let sum = self.0.entry(*id).or_insert(*lag);
            sum.commits -= lag.commits;
            sum.rows -= lag.rows;
            if sum.commits == 0 {
                self.0.remove(id);
            }
        }
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn rows(&self) -> usize {
        self.0.values().map(|lag| lag.rows).sum()
    }

    fn get(&self, relation: ObjectId) -> Lag {
        self.0.get(&relation).copied().unwrap_or_default()
    }
}

#[derive(Default)]
pub(super) struct Backlog {
    /// What is in the feed and has not been taken.
    pub queued: Lags,
    /// What has been taken, and is still held by a [`BackpressurePermit`](super::BackpressurePermit).
    pub held: Lags,
    /// The relations whose queries make the engine late, if it knows them.
    pub slow_relations: Vec<ObjectId>,
}

impl Backlog {
    /// Whether the writers of a relation have to wait.
    pub fn is_full(&self, relation: ObjectId) -> bool {
        let queued = self.queued.get(relation);
        let held = self.held.get(relation);
        let room = if self.slow_relations.is_empty() || self.slow_relations.contains(&relation) {
            1
        } else {
            OTHER_RELATION_FACTOR
        };
        queued.commits / room + held.commits >= MAX_COMMITS || queued.rows / room + held.rows >= MAX_ROWS
    }
}
