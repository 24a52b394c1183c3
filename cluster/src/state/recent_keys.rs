//! The unique keys that the latest commits have added to each stream. A transaction has checked its keys against the
//! rows up to some commit, and these tell every node alike whether it may repeat a later one.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use stardb_storage::{CommitNumber, KeySummary, Micros};

/// A commit's keys are kept for this long and up to this number in all. After that only their times are.
const KEPT_FOR: Micros = 10_000_000;
const KEPT_KEYS: usize = 2 << 20;
const KEPT_COMMITS: usize = 16_384;

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub(crate) struct RecentKeys {
    /// Each commit with its time, oldest first.
    commits: VecDeque<(CommitNumber, Micros, KeySummary)>,
    /// How many of the first commits have lost their keys, and how many keys the others have.
    coarse: usize,
    keys: usize,
    /// Nothing is known of the commits up to this one.
    forgotten: CommitNumber,
}

impl RecentKeys {
    /// Nothing is known of the commits of the lone node that a cluster has grown from.
    pub fn may_repeat(&self, keys: &KeySummary, founding_commit: CommitNumber) -> bool {
        let mut later = self.commits.iter().rev().take_while(|(commit, ..)| *commit > keys.checked);
        keys.checked < self.forgotten.max(founding_commit) || later.any(|(.., other)| other.may_meet(keys))
    }

    pub fn add(&mut self, commit: CommitNumber, time: Micros, keys: KeySummary) {
        self.keys += keys.hashes.as_ref().map_or(0, |hashes| hashes.len());
        self.commits.push_back((commit, time, keys));
        let is_long = self.commits.len() > KEPT_COMMITS;
        while let Some((_, added, oldest)) = self.commits.get_mut(self.coarse)
            && (self.keys > KEPT_KEYS || time.saturating_sub(*added) > KEPT_FOR || is_long && self.coarse == 0)
        {
            self.keys -= oldest.hashes.take().map_or(0, |hashes| hashes.len());
            self.coarse += 1;
        }
        if let Some((commit, ..)) = self.commits.pop_front_if(|_| is_long) {
            self.forgotten = commit;
            self.coarse -= 1;
        }
    }
}
