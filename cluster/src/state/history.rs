//! Where the rows of the latest commits are, for the reads and the engines that are a little behind.
//!
//! The commits themselves are in the database's change feed, which keeps the same ones.

use std::collections::VecDeque;
use std::sync::Arc;

use stardb_storage::space::CellRanges;
use stardb_storage::{ChangeFeed, Commit, CommitNumber, Database, Event, ObjectId, Snapshot};

use super::{Placements, Write};

/// The partition maps as of a commit. They say in which cells this node's snapshot of it is whole.
#[derive(Clone)]
pub(crate) struct CommitPlacement {
    pub number: CommitNumber,
    pub placements: Placements,
    /// How many rows the cluster has appended since this history started. Only differences are meaningful.
    pub rows: usize,
    /// The same for the bytes of its changes to tables and the catalog.
    pub bytes: usize,
    /// The cells that the commit has rows in.
    pub touched: Arc<[(ObjectId, CellRanges)]>,
}

impl CommitPlacement {
    pub fn has_unindexed_locations(&self, stream: ObjectId) -> bool {
        self.placements.get(&stream).is_some_and(|placement| placement.has_unindexed_locations)
    }
}

pub(crate) struct PlacementHistory {
    feed: Arc<ChangeFeed>,
    earlier: VecDeque<CommitPlacement>,
    pub latest: CommitPlacement,
}

impl PlacementHistory {
    /// Starts at the database's latest commit.
    pub fn starting(database: &Database, placements: Placements) -> Self {
        let snapshot = database.snapshot();
        let latest =
            CommitPlacement { number: snapshot.commit, placements, rows: 0, bytes: 0, touched: Arc::default() };
        database.feed().keep_history(snapshot);
        Self { feed: database.feed().clone(), earlier: VecDeque::new(), latest }
    }

    pub fn push(&mut self, number: CommitNumber, placements: Placements, write: Option<&Write>) {
        let routes = write.iter().flat_map(|write| &write.routes);
        let placement = CommitPlacement {
            number,
            placements,
            rows: self.latest.rows + write.map_or(0, |write| write.rows),
            bytes: self.latest.bytes + write.map_or(0, |write| write.steps.bytes()),
            touched: routes.map(|(stream, route)| (*stream, route.touched.clone())).collect(),
        };
        self.earlier.push_back(std::mem::replace(&mut self.latest, placement));
    }

    pub fn first(&self) -> &CommitPlacement {
        self.earlier.front().unwrap_or(&self.latest)
    }

    pub fn at(&self, commit: CommitNumber) -> Option<&CommitPlacement> {
        let position = commit.0.checked_sub(self.first().number.0)? as usize;
        self.earlier.get(position).or((position == self.earlier.len()).then_some(&self.latest))
    }

    pub fn commit(&self, number: CommitNumber) -> Option<Commit> {
        self.feed.commit(number)
    }

    pub fn snapshot(&self, number: CommitNumber) -> Option<Arc<Snapshot>> {
        Some(self.commit(number)?.snapshot)
    }

    /// See [`ChangeFeed::trim`].
    pub fn trim(&mut self, needed: CommitNumber, present: Arc<Snapshot>) -> Vec<Event> {
        let trimmed = self.feed.trim(needed, present);
        let first = self.feed.first_commit();
        while self.earlier.pop_front_if(|placement| placement.number < first).is_some() {}
        trimmed
    }
}
