//! What continuous queries have sent and have still to send, which no replay of the rows could tell.
//!
//! It is a log of its own, so that sending a message neither waits for writers nor holds them up.
//! When it has grown long, one page that says everything replaces it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Log, Record, log, log_end};
use crate::{CommitNumber, Error, Micros, ObjectId, Relation, Result, Snapshot, file};

const SHORT_BYTES: u64 = 32 << 20;

/// One notification, in its parts.
#[derive(Debug, Serialize, Deserialize)]
pub struct Message {
    pub seq: u64,
    pub time: Micros,
    pub parts: Vec<String>,
}

/// Rows in a form of the writer's choice, each with a signed count.
pub type CountedRows = Vec<(Box<[u8]>, i64)>;

/// What has changed for one query.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Entry {
    pub seq: u64,
    /// The last commit that its latest refresh saw.
    pub refreshed: CommitNumber,
    pub messages: Vec<Arc<Message>>,
    /// To add to the changes of its result that have not been sent.
    pub pending: CountedRows,
    /// Whether the earlier ones are to be forgotten first.
    pub clears_pending: bool,
    /// To add to the result that was sent last, if that is kept.
    pub published: Option<CountedRows>,
}

/// How far a query has followed the database.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Point {
    pub commit: CommitNumber,
    pub time: Micros,
}

/// Where the queries are, if some run behind the others.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Ahead {
    /// That of all but those which are listed.
    pub point: Point,
    pub behind: BTreeMap<ObjectId, Point>,
}

/// Changes that are durable together.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Page {
    /// Every query has followed the database up to this commit and this time, and without `ahead` no further.
    pub commit: CommitNumber,
    pub time: Micros,
    pub ahead: Option<Ahead>,
    /// No Rstream has sent a higher `seq`.
    pub highest_seq: u64,
    pub entries: BTreeMap<ObjectId, Entry>,
}

impl Message {
    /// About the memory that it takes.
    pub fn bytes(&self) -> usize {
        64 + self.parts.iter().map(|part| 24 + part.len()).sum::<usize>()
    }
}

/// Adds up the counts of equal rows.
fn consolidate(rows: &mut CountedRows) {
    let mut sums = indexmap::IndexMap::<_, i64, foldhash::fast::RandomState>::default();
    rows.drain(..).for_each(|(row, count)| *sums.entry(row).or_default() += count);
    rows.extend(sums.into_iter().filter(|(_, count)| *count != 0));
}

impl Page {
    /// The furthest that any query has come.
    pub fn furthest(&self) -> Point {
        self.ahead.as_ref().map_or(Point { commit: self.commit, time: self.time }, |ahead| ahead.point)
    }

    /// Drops from a sum of pages what the queries of a snapshot no longer need.
    pub fn compact(&mut self, snapshot: &Snapshot) {
        self.entries.retain(|id, entry| {
            let Some(query) = snapshot.with_id(*id).and_then(Relation::as_query) else { return false };
            let (oldest, mut bytes) = (self.time.saturating_sub(query.limits.history), 0);
            let kept = entry.messages.iter().rev().take_while(|message| {
                let is_latest = bytes == 0;
                bytes += message.bytes();
                message.time >= oldest && (is_latest || bytes <= query.limits.history_size)
            });
            let dropped = entry.messages.len() - kept.count();
            entry.messages.drain(..dropped);
            entry.published.iter_mut().chain([&mut entry.pending]).for_each(consolidate);
            true
        });
    }

    /// Adds the changes of a later page.
    pub fn add(&mut self, later: Self) {
        (self.commit, self.time, self.highest_seq) = (later.commit, later.time, later.highest_seq);
        self.ahead = later.ahead;
        for (query, more) in later.entries {
            let entry = self.entries.entry(query).or_default();
            (entry.seq, entry.refreshed) = (more.seq, more.refreshed);
            entry.messages.extend(more.messages);
            entry.clears_pending |= more.clears_pending;
            if more.clears_pending {
                entry.pending.clear();
            }
            entry.pending.extend(more.pending);
            more.published.into_iter().for_each(|rows| entry.published.get_or_insert_default().extend(rows));
        }
    }
}

pub struct Journal {
    folder: PathBuf,
    /// Started when it is first needed.
    log: Option<Log>,
    next: u64,
    bytes: u64,
    /// The size of the last whole page.
    whole_bytes: u64,
}

impl Journal {
    /// Opens a journal, and sums up its pages.
    pub(super) fn open(folder: &Path) -> Result<(Self, Page)> {
        let mut journal = Self { folder: folder.to_owned(), log: None, next: 1, bytes: 0, whole_bytes: 0 };
        let mut all = Page::default();
        for first in file::numbered(folder, log::EXTENSION)? {
            let path = log::path(folder, first);
            journal.bytes += log::read(&path, |record| {
                let (is_whole, page) =
                    bincode::deserialize(record.steps).map_err(|error| Error::damaged(&path, error))?;
                match is_whole {
                    true => all = page,
                    false if record.commit.0 == journal.next => all.add(page),
                    false => return Err(Error::damaged(&path, "pages are missing before it")),
                }
                journal.next = record.commit.0 + 1;
                Ok(())
            })?;
        }
        log_end::check(folder, journal.next - 1)?;
        Ok((journal, all))
    }

    /// The page is durable on return.
    pub fn append(&mut self, page: &Page) -> Result<()> {
        self.write(page, false).map(drop)
    }

    /// Whether it is time for [`Self::replace`].
    pub fn is_long(&self) -> bool {
        self.bytes > SHORT_BYTES.max(3 * self.whole_bytes)
    }

    /// Makes one page stand for all before it.
    pub fn replace(&mut self, whole: &Page) -> Result<()> {
        let first = self.next;
        (self.log, self.bytes) = (None, 0);
        self.whole_bytes = self.write(whole, true)?;
        // Newest first, so that what a crash leaves of the old files has no gap.
        let mut older = file::numbered(&self.folder, log::EXTENSION)?.into_iter().rev().filter(|old| *old < first);
        older.try_for_each(|old| log::remove(&self.folder, old))
    }

    fn write(&mut self, page: &Page, is_whole: bool) -> Result<u64> {
        let (commit, steps) = (CommitNumber(self.next), bincode::serialize(&(is_whole, page))?);
        let log = match &mut self.log {
            Some(log) => log,
            None => self.log.insert(Log::start(&self.folder, commit)?),
        };
        log.append(&[Record { commit, time: page.time, next_id: 0, steps: &steps }])?;
        self.next += 1;
        self.bytes += steps.len() as u64;
        Ok(steps.len() as u64)
    }
}
