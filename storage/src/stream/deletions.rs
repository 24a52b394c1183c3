//! DELETE, and what a stream remembers of its latest ones.
//!
//! They tell whether two transactions have deleted the same row, and let a node delete the rows that it has copied
//! before a deletion, or has kept while it missed one.

use std::sync::Arc;

use rayon::prelude::*;
use rpds::RedBlackTreeMapSync;
use serde::{Deserialize, Serialize};

use super::{RowSet, Stream};
use crate::{CommitNumber, Error, Filter, Micros, Result, Segment};

/// A deletion is remembered for this long, and for up to twice as long.
const KEPT_FOR: Micros = 60_000_000;

/// What one commit has deleted.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Deletion {
    commit: CommitNumber,
    time: Micros,
    rows: Vec<Arc<RowSet>>,
}

#[derive(Debug, Default, Clone)]
pub(crate) struct Deletions {
    by_commit: RedBlackTreeMapSync<CommitNumber, Deletion>,
    /// Rows may have been deleted up to this commit without its being remembered which.
    pub unknown_through: CommitNumber,
}

impl Deletions {
    pub fn restored(kept: &[Deletion], unknown_through: CommitNumber) -> Self {
        Self { by_commit: kept.iter().map(|deletion| (deletion.commit, deletion.clone())).collect(), unknown_through }
    }

    pub fn kept(&self) -> Vec<Deletion> {
        self.by_commit.values().cloned().collect()
    }

    /// The last commit that has deleted rows.
    pub fn last_commit(&self) -> CommitNumber {
        self.by_commit.last().map_or(self.unknown_through, |(commit, _)| self.unknown_through.max(*commit))
    }

    pub fn after(&self, commit: CommitNumber) -> impl Iterator<Item = &Arc<RowSet>> {
        self.by_commit.range(CommitNumber(commit.0 + 1)..).flat_map(|(_, deletion)| &deletion.rows)
    }

    pub fn note(&mut self, commit: CommitNumber, time: Micros, rows: Arc<RowSet>) {
        let mut deletion = self.by_commit.get(&commit).cloned().unwrap_or(Deletion { commit, time, rows: Vec::new() });
        deletion.rows.push(rows);
        self.by_commit.insert_mut(commit, deletion);
    }

    pub fn forget(&mut self, through: CommitNumber) {
        for commit in Vec::from_iter(self.by_commit.range(..=through).map(|(commit, _)| *commit)) {
            self.by_commit.remove_mut(&commit);
        }
        self.unknown_through = self.unknown_through.max(through);
    }
}

impl Stream {
    /// Deletes some rows. With `skips_damaged`, a segment that turns out to be damaged stays as it is.
    pub fn delete_rows(&mut self, rows: &RowSet, skips_damaged: bool) -> Result<()> {
        let remainder = |segment: &Arc<Segment>| match rows.remainder(segment) {
            Err(Error::Damaged { .. }) if skips_damaged => Ok(Some(segment.clone())),
            outcome => outcome,
        };
        let large: Vec<_> = self.sealed.iter().filter(|segment| rows.may_have_rows_of(segment)).collect();
        if large.len() > 1 {
            large.into_par_iter().try_for_each(|segment| remainder(segment).map(drop))?;
        }
        self.delete(remainder)
    }

    /// Takes the rows that have been deleted after a commit out of segments which were copied at that commit.
    pub(crate) fn reapply_deletions(&mut self, after: CommitNumber) -> Result<()> {
        for rows in Vec::from_iter(self.deletions.after(after).cloned()) {
            self.delete_rows(&rows, true)?;
            rows.forget_found();
        }
        Ok(())
    }

    /// The last commit whose deletion is old enough to forget, once that is due. It is no later than `at_most`.
    pub fn forgettable_deletions(&self, now: Micros, at_most: CommitNumber) -> Option<CommitNumber> {
        let older_than = |age: Micros| {
            let all = self.deletions.by_commit.range(..=at_most);
            all.take_while(move |(_, deletion)| now.abs_diff(deletion.time) > age as u64).map(|(commit, _)| *commit)
        };
        older_than(2 * KEPT_FOR).next().and(older_than(KEPT_FOR).last())
    }

    /// The stream with only some of its rows, wherever those are.
    pub fn only(&self, rows: &Arc<RowSet>) -> Result<Self> {
        let filter = Filter { times: rows.times.clone(), ..Filter::new(crate::space::CellRanges::all()) };
        if let Some(remote) = self.remote_for(&filter) {
            return Ok(self.with_rows(&remote.listed_rows(&filter, rows)?));
        }
        let own = self.segments().map(|segment| segment.open().subset(&rows.rows_of(segment)?));
        Ok(self.with_rows(&own.filter_map(Result::transpose).collect::<Result<Vec<_>>>()?))
    }
}
