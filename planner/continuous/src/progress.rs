//! The progress of the named queries: what they have sent and have still to send, which replaying rows cannot recover.
//!
//! These types are part of the stored format: they are the records of a lone node's journal, and go through Raft in a
//! cluster. A record must start with its commit number, which storage reads.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::ByteBuf;
use stardb_query::results::Message;
use stardb_storage::{CommitNumber, Micros, ObjectId, QueryDefinition, Relation, Snapshot};
use stardb_types::Result;

use crate::late::Watermark;
use crate::target::TargetRows;

/// The last `seq` is remembered for at least this many names of dropped queries.
pub(crate) const KEPT_NAMES: usize = 100_000;

/// Rows in a form of the writer's choice, each with a signed count.
pub type CountedRows = Vec<(Box<[u8]>, i64)>;

/// What has changed for one query.
///
/// An entry under the id [of a name](ObjectId::of_name) outlasts the queries with that name. It has the highest `seq` that
/// any of them is known to have sent, the commit of that as `refreshed`, and their `unstored` rows.
#[derive(Debug, Default, Clone)]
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
    pub event_time: Option<Box<EventTimeProgress>>,
    /// More rows for a target, in the order of their `seq`.
    pub unstored: Vec<Arc<TargetRows>>,
}

/// What has changed for a query in event time.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct EventTimeProgress {
    /// The event time that it has come to and the one that it may come to, unless both follow from its position.
    pub(crate) times: Option<[Micros; 2]>,
    pub(crate) late_rows: u64,
    /// More watermarks, and how many of the latest are then kept.
    pub(crate) watermarks: Vec<Watermark>,
    pub(crate) kept_watermarks: usize,
    /// Replaces the earlier one.
    pub(crate) checkpoint: Option<Arc<Checkpoint>>,
}

/// The states of a query's streaming operators, once they had taken the rows up to an event time.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub time: Micros,
    pub states: Vec<ByteBuf>,
}

/// Format 1 has `clears_pending` in a byte of its own. Its second bit now says whether the last two fields follow.
const HAS_MORE: u8 = 2;

impl Serialize for QueryProgress {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { seq, refreshed, messages, pending, clears_pending, published, event_time, unstored } = self;
        let has_more = event_time.is_some() || !unstored.is_empty();
        let flags = u8::from(*clears_pending) | if has_more { HAS_MORE } else { 0 };
        let first = (seq, refreshed, messages, pending, flags, published);
        if has_more { (first, (event_time, unstored)).serialize(serializer) } else { first.serialize(serializer) }
    }
}

impl<'de> Deserialize<'de> for QueryProgress {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_tuple(2, ProgressVisitor)
    }
}

struct ProgressVisitor;

impl<'de> Visitor<'de> for ProgressVisitor {
    type Value = QueryProgress;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("the progress of a query")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut parts: A) -> Result<QueryProgress, A::Error> {
        let missing = |position| de::Error::invalid_length(position, &self);
        let (seq, refreshed, messages, pending, flags, published): (_, _, _, _, u8, _) =
            parts.next_element()?.ok_or_else(|| missing(0))?;
        let (event_time, unstored) =
            if flags & HAS_MORE == 0 { Default::default() } else { parts.next_element()?.ok_or_else(|| missing(1))? };
        let clears_pending = flags & !HAS_MORE != 0;
        Ok(QueryProgress { seq, refreshed, messages, pending, clears_pending, published, event_time, unstored })
    }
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

/// The commit after which a name must have been dropped to be remembered, if there are far too many.
pub(crate) fn oldest_kept_name(commits: impl Iterator<Item = CommitNumber>) -> Option<CommitNumber> {
    let mut commits = Vec::from_iter(commits);
    let forgotten = commits.len().checked_sub(KEPT_NAMES).filter(|forgotten| *forgotten > KEPT_NAMES / 8)?;
    Some(*commits.select_nth_unstable(forgotten).1)
}

impl QueryProgress {
    /// Adds the changes of a later entry.
    pub fn add(&mut self, id: ObjectId, later: Self) {
        if id.is_of_name() {
            let known = self.unstored.last().map(|rows| rows.seq);
            self.unstored.extend(later.unstored.into_iter().filter(|rows| Some(rows.seq) > known));
            self.seq = self.seq.max(later.seq);
            self.refreshed = self.refreshed.max(later.refreshed);
            return;
        }
        self.seq = later.seq;
        self.refreshed = later.refreshed;
        self.messages.extend(later.messages);
        self.clears_pending |= later.clears_pending;
        if later.clears_pending {
            self.pending.clear();
        }
        self.pending.extend(later.pending);
        if let Some(rows) = later.published {
            self.published.get_or_insert_default().extend(rows);
        }
        let earlier = std::mem::replace(&mut self.event_time, later.event_time);
        if let Some((sum, earlier)) = self.event_time.as_mut().zip(earlier) {
            let more = std::mem::replace(&mut sum.watermarks, earlier.watermarks);
            sum.watermarks.extend(more);
            sum.watermarks.drain(..sum.watermarks.len().saturating_sub(sum.kept_watermarks));
            sum.checkpoint = sum.checkpoint.take().or(earlier.checkpoint);
        }
    }

    /// About what the entry takes besides its messages.
    pub fn state_bytes(&self) -> usize {
        let states =
            self.event_time.iter().flat_map(|progress| &progress.checkpoint).flat_map(|checkpoint| &checkpoint.states);
        let unstored = self.unstored.iter().map(|rows| rows.bytes());
        64 * self.pending.len() + states.map(|state| state.len()).chain(unstored).sum::<usize>()
    }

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
        let oldest = oldest_kept_name(self.entries.range(ObjectId::FIRST_OF_NAME..).map(|(_, entry)| entry.refreshed));
        self.entries.retain(|id, entry| {
            if id.is_of_name() {
                entry.unstored.retain(|rows| !snapshots.iter().any(|snapshot| rows.is_stored_in(snapshot)));
                return Some(entry.refreshed) >= oldest || !entry.unstored.is_empty();
            }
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
        later.entries.into_iter().for_each(|(id, entry)| self.entries.entry(id).or_default().add(id, entry));
    }

    /// The rows that its entries have for targets.
    pub fn unstored(&self) -> impl Iterator<Item = Arc<TargetRows>> {
        self.entries.range(ObjectId::FIRST_OF_NAME..).flat_map(|(_, entry)| &entry.unstored).cloned()
    }
}
