//! Raft's log and vote: in memory, and as a series of changes that one thread fsyncs in groups.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::path::Path;
use std::sync::{Arc, mpsc};

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use openraft::{EntryPayload, LogState, RaftLogReader};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use stardb_storage::{RecordLog, vital};
use tokio::sync::oneshot;

use super::RaftTypes;

/// The entries of one message stop at this size.
const MESSAGE_BYTES: usize = 4 << 20;

#[derive(Serialize, Deserialize)]
enum Change {
    Vote(VoteOf<RaftTypes>),
    Append(Vec<EntryOf<RaftTypes>>),
    TruncateFrom(u64),
    /// Repeats the vote, whose own record may go with the purged entries.
    Purge(LogIdOf<RaftTypes>, Option<VoteOf<RaftTypes>>),
}

#[derive(Default)]
struct CachedLog {
    /// Each entry with the number of its record.
    entries: BTreeMap<u64, (u64, EntryOf<RaftTypes>)>,
    purged: Option<LogIdOf<RaftTypes>>,
    vote: Option<VoteOf<RaftTypes>>,
    next_record: u64,
}

impl CachedLog {
    fn apply(&mut self, record: u64, change: Change) {
        self.next_record = record + 1;
        match change {
            Change::Vote(vote) => self.vote = Some(vote),
            Change::Append(entries) => {
                self.entries.extend(entries.into_iter().map(|entry| (entry.log_id.index, (record, entry))))
            }
            Change::TruncateFrom(index) => _ = self.entries.split_off(&index),
            Change::Purge(last, vote) => {
                self.entries = self.entries.split_off(&(last.index + 1));
                self.purged = Some(last);
                self.vote = vote;
            }
        }
    }
}

type Done = Box<dyn FnOnce(io::Result<()>) + Send>;

/// An encoded record, which is empty to ask for a new file; after a purge, the first record to keep once this one is durable; and the callback to run then.
struct WriteJob(Vec<u8>, Option<u64>, Done);

#[derive(Clone, Default)]
pub(crate) struct LogStore {
    cache: Arc<Mutex<CachedLog>>,
    /// `None` keeps the log in memory.
    writer: Option<mpsc::Sender<WriteJob>>,
}

fn write(mut record_log: RecordLog, jobs: &mpsc::Receiver<WriteJob>) {
    let mut outcome = Ok(());
    while let Ok(first) = jobs.recv() {
        let mut group: Vec<_> = std::iter::once(first).chain(jobs.try_iter()).collect();
        let mut records: Vec<_> = group.iter_mut().map(|job| std::mem::take(&mut job.0)).collect();
        let rotates = records.extract_if(.., |record| record.is_empty()).count() > 0;
        // After a failed write nobody knows what the file holds, so nothing more is added.
        outcome = outcome.and_then(|()| if records.is_empty() { Ok(()) } else { record_log.append(&records) });
        outcome = outcome.and_then(|()| if rotates { record_log.rotate() } else { Ok(()) });
        outcome =
            outcome.and_then(|()| group.iter().filter_map(|job| job.1).try_for_each(|first| record_log.trim(first)));
        group.into_iter().for_each(|job| job.2(outcome.clone().map_err(io::Error::other)));
    }
}

impl LogStore {
    pub fn open(folder: &Path) -> stardb_storage::Result<Self> {
        let mut cache = CachedLog::default();
        let record_log = RecordLog::open(folder, |record, bytes| {
            cache.apply(record, bincode::deserialize(bytes)?);
            Ok(())
        })?;
        cache.next_record = record_log.next();
        let (writer, jobs) = mpsc::channel();
        std::thread::spawn(move || vital::run("writer of Raft's log", || write(record_log, &jobs)));
        Ok(Self { cache: Arc::new(Mutex::new(cache)), writer: Some(writer) })
    }

    /// Makes a change at once, and calls `done` when it is durable.
    fn change(&self, change: Change, done: Done) -> io::Result<()> {
        let bytes = self.writer.as_ref().map(|_| bincode::serialize(&change)).transpose().map_err(io::Error::other)?;
        let mut cache = self.cache.lock();
        let is_purge = matches!(change, Change::Purge(..));
        let record = cache.next_record;
        cache.apply(record, change);
        let first_needed = is_purge.then(|| cache.entries.values().next().map_or(record, |(first, _)| *first));
        match self.writer.as_ref().zip(bytes) {
            Some((writer, bytes)) => {
                writer.send(WriteJob(bytes, first_needed, done)).map_err(|_| io::ErrorKind::BrokenPipe)?
            }
            None => done(Ok(())),
        }
        Ok(())
    }

    async fn change_durably(&self, change: Change) -> io::Result<()> {
        let (sender, done) = oneshot::channel();
        self.change(change, Box::new(|outcome| _ = sender.send(outcome)))?;
        done.await.map_err(io::Error::other)?
    }

    /// Starts a new file, so that a purge can remove all records so far.
    pub async fn rotate(&self) -> io::Result<()> {
        let Some(writer) = &self.writer else { return Ok(()) };
        let (sender, done) = oneshot::channel();
        let job = WriteJob(Vec::new(), None, Box::new(|outcome| _ = sender.send(outcome)));
        writer.send(job).map_err(|_| io::ErrorKind::BrokenPipe)?;
        done.await.map_err(io::Error::other)?
    }

    /// Whether the entries up to an index have been purged. Their files are gone on return.
    pub async fn has_purged(&self, index: u64) -> io::Result<bool> {
        let has_purged = self.cache.lock().purged.is_some_and(|last| last.index >= index);
        if has_purged { self.rotate().await.map(|()| true) } else { Ok(false) }
    }

    /// The last index that can be purged while some entries and bytes are kept for slow nodes.
    pub fn purgeable(&self, kept_entries: usize, kept_bytes: usize) -> Option<u64> {
        let cache = self.cache.lock();
        let mut bytes = 0;
        let mut newest_first = cache.entries.iter().rev().enumerate();
        let (_, (index, _)) = newest_first.find(|(count, (_, (_, entry)))| {
            bytes += size_of_entry(entry);
            *count >= kept_entries || bytes > kept_bytes
        })?;
        Some(*index)
    }
}

fn size_of_entry(entry: &EntryOf<RaftTypes>) -> usize {
    if let EntryPayload::Normal(proposal) = &entry.payload { proposal.command.bytes() } else { 0 }
}

impl RaftLogReader<RaftTypes> for LogStore {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<RaftTypes>>> {
        Ok(self.cache.lock().entries.range(range).map(|(_, (_, entry))| entry.clone()).collect())
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<EntryOf<RaftTypes>>> {
        let mut entries = self.try_get_log_entries(start..end).await?;
        let mut bytes = 0;
        entries.retain(|entry| {
            let has_room = bytes < MESSAGE_BYTES;
            bytes += size_of_entry(entry);
            has_room
        });
        Ok(entries)
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<RaftTypes>>> {
        Ok(self.cache.lock().vote)
    }
}

impl RaftLogStorage<RaftTypes> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<RaftTypes>> {
        let cache = self.cache.lock();
        let last = cache.entries.values().next_back().map(|(_, entry)| entry.log_id);
        Ok(LogState { last_purged_log_id: cache.purged, last_log_id: last.or(cache.purged) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<RaftTypes>) -> io::Result<()> {
        self.change_durably(Change::Vote(*vote)).await
    }

    async fn append<I: IntoIterator<Item = EntryOf<RaftTypes>> + Send>(
        &mut self,
        entries: I,
        callback: IOFlushed<RaftTypes>,
    ) -> io::Result<()> {
        self.change(Change::Append(entries.into_iter().collect()), Box::new(|outcome| callback.io_completed(outcome)))
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<RaftTypes>>) -> io::Result<()> {
        self.change_durably(Change::TruncateFrom(last.map_or(0, |last| last.index + 1))).await
    }

    async fn purge(&mut self, last: LogIdOf<RaftTypes>) -> io::Result<()> {
        let vote = self.cache.lock().vote;
        self.change_durably(Change::Purge(last, vote)).await
    }
}

#[cfg(test)]
mod tests {
    use openraft::Vote;
    use openraft::storage::RaftLogStorageExt;
    use openraft::testing::{blank_ent, log_id};

    use super::*;

    #[tokio::test]
    async fn the_log_and_the_vote_are_the_same_after_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        // Each start begins a file, so the purge below can remove the one with the vote.
        let reopened = || LogStore::open(folder.path()).unwrap();
        reopened().save_vote(&Vote::new(2, 1)).await.unwrap();
        reopened().blocking_append((0..10).map(|index| blank_ent::<RaftTypes>(1, 1, index))).await.unwrap();
        reopened().truncate_after(Some(log_id::<RaftTypes>(1, 1, 6))).await.unwrap();
        reopened().blocking_append([blank_ent::<RaftTypes>(2, 1, 7)]).await.unwrap();
        reopened().purge(log_id::<RaftTypes>(1, 1, 6)).await.unwrap();
        let mut log = reopened();
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 2);
        assert_eq!(log.read_vote().await.unwrap(), Some(Vote::new(2, 1)));
        let ids: Vec<_> = log.try_get_log_entries(..).await.unwrap().iter().map(|entry| entry.log_id).collect();
        assert_eq!(ids, [log_id::<RaftTypes>(2, 1, 7)]);
        assert_eq!(log.get_log_state().await.unwrap().last_purged_log_id, Some(log_id::<RaftTypes>(1, 1, 6)));
    }
}
