//! Finds a table's rows by their ids and keys, in a time that hardly grows with the table.
//!
//! The index is a few sorted runs, each at least twice as long as the next, which all states of the table share. A
//! deleted row's entries stay until the table is compacted.

use std::sync::Arc;

use crate::fingerprint::Fingerprint;

/// A key, and the number of the row that had it last.
pub(super) type Entry = (Fingerprint, u64);

#[derive(Debug, Default, Clone)]
pub(super) struct RowIndex {
    /// Oldest first.
    runs: Vec<Arc<[Entry]>>,
}

impl RowIndex {
    pub fn len(&self) -> usize {
        self.runs.iter().map(|run| run.len()).sum()
    }

    /// The last row that has had a key.
    pub fn find(&self, key: Fingerprint) -> Option<u64> {
        let find_in =
            |run: &Arc<[Entry]>| run.binary_search_by_key(&key, |(key, _)| *key).ok().map(|found| run[found].1);
        self.runs.iter().rev().find_map(find_in)
    }

    /// Adds the entries of rows that are newer than all others.
    pub fn add(&mut self, mut entries: Vec<Entry>) {
        if entries.is_empty() {
            return;
        }
        entries.sort_unstable();
        while let Some(older) = self.runs.pop_if(|last| last.len() < 2 * entries.len()) {
            // The stable sort only merges the two runs, and leaves the newer of two equal keys first.
            entries.extend_from_slice(&older);
            entries.sort_by_key(|(key, _)| *key);
            entries.dedup_by_key(|(key, _)| *key);
        }
        self.runs.push(entries.into());
    }
}
