//! The journal, in which the follower of the change feed records how far it has come.
//!
//! The journal is a separate log, so that writing to it neither waits for commits nor holds them up. Each record is a
//! delta to those before it. When the journal has grown long, one whole record replaces them all.
//!
//! A record starts with the bincode of the last [`CommitNumber`] that it covers. Storage reads nothing else of it.

use std::path::{Path, PathBuf};

use super::{Log, Record, log, log_end};
use crate::{CommitNumber, Error, Result, file};

const SHORT_BYTES: u64 = 32 << 20;

pub struct Journal {
    folder: PathBuf,
    /// Started when it is first needed.
    log: Option<Log>,
    next: u64,
    bytes: u64,
    /// The size of the last whole record.
    whole_bytes: u64,
}

/// The last commit that some records cover.
pub(super) fn covered_commit(records: &[Vec<u8>]) -> Result<CommitNumber> {
    Ok(records.last().map(|record| bincode::deserialize(record)).transpose()?.unwrap_or_default())
}

impl Journal {
    /// Opens a journal, and gives its records from the last whole one on.
    pub(super) fn open(folder: &Path) -> Result<(Self, Vec<Vec<u8>>)> {
        let mut journal = Self { folder: folder.to_owned(), log: None, next: 1, bytes: 0, whole_bytes: 0 };
        let mut records = Vec::new();
        for first in file::numbered(folder, log::EXTENSION)? {
            let path = log::path(folder, first);
            journal.bytes += log::read(&path, |record| {
                let mut bytes = record.steps;
                let is_whole: bool =
                    bincode::deserialize_from(&mut bytes).map_err(|error| Error::damaged(&path, error))?;
                if is_whole {
                    records.clear();
                } else if record.commit.0 != journal.next {
                    return Err(Error::damaged(&path, "records are missing before it"));
                }
                records.push(bytes.to_vec());
                journal.next = record.commit.0 + 1;
                Ok(())
            })?;
        }
        log_end::check(folder, journal.next - 1)?;
        Ok((journal, records))
    }

    /// The record is durable on return.
    pub fn append(&mut self, record: impl Into<Vec<u8>>) -> Result<()> {
        self.write(record.into(), false).map(drop)
    }

    /// Whether it is time for [`Self::replace`].
    pub fn is_long(&self) -> bool {
        self.bytes > SHORT_BYTES.max(3 * self.whole_bytes)
    }

    /// Makes one record stand for all before it.
    pub fn replace(&mut self, whole: impl Into<Vec<u8>>) -> Result<()> {
        let first = self.next;
        self.log = None;
        self.bytes = 0;
        self.whole_bytes = self.write(whole.into(), true)?;
        // Newest first, so that what a crash leaves of the old files has no gap.
        let mut older = file::numbered(&self.folder, log::EXTENSION)?.into_iter().rev().filter(|old| *old < first);
        older.try_for_each(|old| log::remove(&self.folder, old))
    }

    fn write(&mut self, mut bytes: Vec<u8>, is_whole: bool) -> Result<u64> {
        let number = CommitNumber(self.next);
        bytes.reserve_exact(1);
        bytes.insert(0, is_whole.into());
        let log = match &mut self.log {
            Some(log) => log,
            None => self.log.insert(Log::start(&self.folder, number)?),
        };
        log.append(&[Record { commit: number, time: 0, next_id: 0, steps: &bytes }])?;
        self.next += 1;
        self.bytes += bytes.len() as u64;
        Ok(bytes.len() as u64)
    }
}
