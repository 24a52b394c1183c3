//! A log of numbered records that are only bytes: a node's staged rows, and its Raft entries.

use std::path::{Path, PathBuf};

use super::{Log, Record, log, log_end};
use crate::error::AtPath;
use crate::{CommitNumber, Error, Result, file};

pub struct RecordLog {
    folder: PathBuf,
    /// Started when it is first needed.
    log: Option<Log>,
    next: u64,
}

impl RecordLog {
    /// Opens or creates a log, and calls `visit` with the number and the bytes of each record in it.
    pub fn open(folder: &Path, mut visit: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<Self> {
        std::fs::create_dir_all(folder).at(folder)?;
        if let Some(parent) = folder.parent() {
            file::sync_folder(parent)?;
        }
        let mut next: Option<u64> = None;
        for first in file::numbered(folder, log::EXTENSION)? {
            let path = log::path(folder, first);
            if next.is_some_and(|next| next != first) {
                return Err(Error::damaged(&path, "records are missing before it"));
            }
            next = Some(first);
            log::read(&path, |record| {
                next = Some(record.commit.0 + 1);
                visit(record.commit.0, record.steps)
            })?;
        }
        let next = next.unwrap_or(1);
        log_end::check(folder, next - 1)?;
        Ok(Self { folder: folder.to_owned(), log: None, next })
    }

    /// Removes the log in `folder`, if there is one.
    pub fn remove(folder: &Path) -> Result<()> {
        let end = log_end::path(folder);
        if end.exists() {
            std::fs::remove_file(&end).at(&end)?;
            if let Some(parent) = folder.parent() {
                file::sync_folder(parent)?;
            }
        }
        if folder.exists() { std::fs::remove_dir_all(folder).at(folder) } else { Ok(()) }
    }

    /// The number that the next record gets.
    pub fn next(&self) -> u64 {
        self.next
    }

    /// Adds one or more records, which are durable on return.
    pub fn append(&mut self, records: &[Vec<u8>]) -> Result<()> {
        let log = match &mut self.log {
            Some(log) => log,
            None => self.log.insert(Log::start(&self.folder, CommitNumber(self.next))?),
        };
        let numbered = (self.next..).map(CommitNumber).zip(records);
        log.append(&Vec::from_iter(numbered.map(|(commit, steps)| Record { commit, time: 0, next_id: 0, steps })))?;
        self.next += records.len() as u64;
        Ok(())
    }

    /// Starts a new file, so that [`Self::trim`] can remove all records so far.
    pub fn rotate(&mut self) -> Result<()> {
        self.log = None;
        self.log = Some(Log::start(&self.folder, CommitNumber(self.next))?);
        Ok(())
    }

    /// Removes the files that hold only records before some number.
    pub fn trim(&self, first_needed: u64) -> Result<()> {
        log::trim(&self.folder, first_needed)
    }
}
