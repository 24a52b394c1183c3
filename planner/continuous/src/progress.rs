//! The progress of the named queries: what they have sent and have still to send, which replaying rows cannot recover.
//!
//! These types are part of the stored format: they are the records of a lone node's journal, and go through Raft in a
//! cluster. A record must start with its commit number, which storage reads.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stardb_query::results::Message;
use stardb_storage::{CommitNumber, Micros, ObjectId, QueryDefinition, Relation, Snapshot};
use stardb_types::Result;

/// Rows in a form of the writer's choice, each with a signed count.
pub type CountedRows = Vec<(Box<[u8]>, i64)>;

/// What has changed for one query.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct QueryProgress {
    pub seq: u64,
    /// The last commit that the query's latest refresh saw.
    pub refreshed: CommitNumber,
    /// A message without parts deletes the earlier one with its `seq`.
    pub messages: Vec<Arc<Message>>,
    /// Rows to add to the query's pending changes, which are the changes of its result that have not been sent.
    pub pending: CountedRows,
    /// Whether the earlier pending changes are to be discarded first.
    pub clears_pending: bool,
    /// Rows to add to the result that was sent last, if the query keeps that result.
    pub published: Option<CountedRows>,
}

/// How far a query has followed the database.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub commit: CommitNumber,
    pub time: Micros,
}

/// Where the queries are, if some run behind the others.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct QueryPositions {
    /// The position of every query that is not in `behind`.
    pub furthest: Position,
    pub behind: BTreeMap<ObjectId, Position>,
}

/// Which named queries an engine runs, and from where it goes on with each.
pub trait Assignment: Send {
    /// `None` for another engine's query. A query that was created after its position starts at its creation.
    fn position_of(&self, query: &QueryDefinition) -> Option<Position>;

    /// All that [`Self::position_of`] may return.
    fn positions(&self) -> BTreeSet<Position>;
}

/// A lone node's engine runs all queries.
impl Assignment for QueryPositions {
    fn position_of(&self, query: &QueryDefinition) -> Option<Position> {
        Some(*self.behind.get(&query.id).unwrap_or(&self.furthest))
    }

    fn positions(&self) -> BTreeSet<Position> {
        self.behind.values().copied().chain([self.furthest]).collect()
    }
}

/// The progress of the named queries since the previous record. A record becomes durable atomically.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct ProgressRecord {
    /// Every query has followed the database up to this commit and this time, and without `positions` no further.
    pub commit: CommitNumber,
    pub time: Micros,
    pub positions: Option<QueryPositions>,
    /// No Rstream has sent a higher `seq`.
    pub highest_seq: u64,
    pub entries: BTreeMap<ObjectId, QueryProgress>,
}

/// Adds up the counts of equal rows.
fn consolidate(rows: &mut CountedRows) {
    let mut sums = indexmap::IndexMap::<_, i64, foldhash::fast::RandomState>::default();
    rows.drain(..).for_each(|(row, count)| *sums.entry(row).or_default() += count);
    rows.extend(sums.into_iter().filter(|(_, count)| *count != 0));
}

/// The messages that no later one deletes.
pub(crate) fn without_deleted(mut messages: Vec<Arc<Message>>) -> Vec<Arc<Message>> {
    let deleted: foldhash::HashSet<_> =
        messages.iter().filter(|message| message.parts.is_empty()).map(|message| message.seq).collect();
    messages.retain(|message| !deleted.contains(&message.seq));
    messages
}

/// The size to cut the longest histories to so that all fit in `room`, unless they do already.
pub(crate) fn largest_share(mut sizes: Vec<usize>, mut room: usize) -> Option<usize> {
    sizes.sort_unstable();
    sizes.iter().enumerate().find_map(|(position, bytes)| {
        let share = room / (sizes.len() - position);
        room = room.saturating_sub(*bytes);
        (share < *bytes).then_some(share)
    })
}

impl QueryProgress {
    /// Drops the messages before a time, and the oldest past a size, which the latest one may exceed. Returns the size
    /// of the rest.
    fn trim(&mut self, oldest: Micros, max_bytes: usize) -> usize {
        let mut bytes = 0;
        let kept = self.messages.iter().rev().take_while(|message| {
            let is_kept = message.time >= oldest && (bytes == 0 || bytes + message.bytes() <= max_bytes);
            bytes += if is_kept { message.bytes() } else { 0 };
            is_kept
        });
        let dropped = self.messages.len() - kept.count();
        self.messages.drain(..dropped);
        bytes
    }
}

impl ProgressRecord {
    /// The sum of a journal's records.
    pub fn sum_of(records: Vec<Vec<u8>>) -> Result<Self> {
        let mut sum = Self::default();
        for record in records {
            sum.add(bincode::deserialize(&record)?);
        }
        Ok(sum)
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        Ok(bincode::serialize(self)?)
    }

    /// The furthest that any query has come.
    pub fn furthest(&self) -> Position {
        self.positions
            .as_ref()
            .map_or(Position { commit: self.commit, time: self.time }, |positions| positions.furthest)
    }

    /// Drops from a sum of records what the queries of some snapshots no longer need, and the oldest messages past
    /// `max_bytes` in all.
    pub fn compact(&mut self, snapshots: &[Arc<Snapshot>], max_bytes: usize) {
        let mut sizes = Vec::new();
        self.entries.retain(|id, entry| {
            let query = snapshots.iter().find_map(|snapshot| snapshot.with_id(*id).and_then(Relation::as_query));
            let Some(query) = query else { return false };
            entry.messages = without_deleted(std::mem::take(&mut entry.messages));
            sizes.push(entry.trim(self.time.saturating_sub(query.limits.history), query.limits.history_size));
            entry.published.iter_mut().chain([&mut entry.pending]).for_each(consolidate);
            true
        });
        if let Some(most) = largest_share(sizes, max_bytes) {
            self.entries.values_mut().for_each(|entry| _ = entry.trim(Micros::MIN, most));
        }
    }

    /// Adds the changes of a later record.
    pub fn add(&mut self, later: Self) {
        self.commit = later.commit;
        self.time = later.time;
        self.highest_seq = later.highest_seq;
        self.positions = later.positions;
        for (query, more) in later.entries {
            let entry = self.entries.entry(query).or_default();
            entry.seq = more.seq;
            entry.refreshed = more.refreshed;
            entry.messages.extend(more.messages);
            entry.clears_pending |= more.clears_pending;
            if more.clears_pending {
                entry.pending.clear();
            }
            entry.pending.extend(more.pending);
            if let Some(rows) = more.published {
                entry.published.get_or_insert_default().extend(rows);
            }
        }
    }
}
