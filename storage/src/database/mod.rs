//! Opens a database, and runs its threads.

mod cells;
mod copy;
mod mending;
mod replica;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;

use crate::ObjectId;
use crate::commit::{CommitClock, Committer, Ids, MemoryBudget, SegmentStore, Writer};
use crate::disk::{Directory, Recovered};
use crate::maintenance::Maintenance;
use crate::segment::SegmentCache;
use crate::{
    BlobStore, ChangeFeed, Clock, Event, FeedCursor, Micros, RecordLog, Result, Resumed, Snapshot, Transaction, vital,
};
use std::collections::HashSet;
use std::path::Path;
use std::sync::atomic::Ordering;

#[derive(Debug)]
pub struct Options {
    /// `None` keeps everything in memory.
    pub directory: Option<PathBuf>,
    pub clock: Clock,
    /// Rows, indexes and views stay in memory up to half of this many bytes, and past that the
    /// oldest are read from their files. Writes are refused when what has no file exceeds it.
    pub memory_limit: usize,
    /// How often the views are saved for a quick restart, if at all.
    pub snapshot_interval: Option<Duration>,
}

pub struct Database {
    committer: Arc<Committer>,
    maintenance: Arc<Maintenance>,
    /// In a cluster, the log of the staged rows.
    staging: Mutex<Option<RecordLog>>,
    synopses: Option<BlobStore>,
    threads: Vec<JoinHandle<()>>,
    /// What recovery has found for the layers above, until they take it.
    cluster: Option<Vec<u8>>,
    resumed: Resumed,
}

fn spawn<T: Send + Sync + 'static>(name: &str, part: &Arc<T>, run: fn(&T)) -> JoinHandle<()> {
    let part = part.clone();
    let thread = std::thread::Builder::new().name(name.to_owned());
    thread.spawn(move || vital::run("storage thread", || run(&part))).unwrap_or_else(|error| vital::exit(error))
}

impl Database {
    /// Opens or creates a database, with every commit that was ever acknowledged.
    pub fn open(options: Options) -> Result<Self> {
        let directory = options.directory.map(Directory::open).transpose()?.map(Arc::new);
        let cache = Arc::new(SegmentCache::new(options.memory_limit / 2));
        let recovered = directory.as_ref().map(|directory| directory.recover(&cache)).transpose()?;
        let Recovered {
            snapshot,
            next_id,
            log,
            logged_bytes,
            staging,
            staged,
            cluster,
            files,
            resumed,
            unfollowed,
            ..
        } = recovered.unwrap_or_default();
        let synopses = directory.as_ref().zip(options.snapshot_interval);
        let synopses = synopses.map(|(directory, interval)| BlobStore { path: directory.synopses.clone(), interval });
        // Until a cluster member learns its id, any id but zero keeps it from acting as a lone node.
        let ids = Arc::new(Ids::new(next_id, cluster.is_some().into()));
        let committer = Arc::new(Committer::new(
            CommitClock::resume(options.clock, directory.clone(), &snapshot),
            SegmentStore { directory, cache, ids },
            MemoryBudget::new(options.memory_limit),
            ChangeFeed::resuming(unfollowed),
            Writer { log, logged_bytes, staged, files, unneeded: Vec::new(), failure: None },
            snapshot,
        ));
        let maintenance = Arc::new(Maintenance::new(committer.clone(), options.snapshot_interval));
        let threads = vec![
            spawn("commit", &committer, Committer::run),
            spawn("quick merges", &maintenance, |maintenance| maintenance.quick.run()),
            spawn("slow merges", &maintenance, |maintenance| maintenance.slow.run()),
            spawn("checkpoint", &maintenance, |maintenance| maintenance.checkpointer.run()),
        ];
        Ok(Self { committer, maintenance, staging: Mutex::new(staging), synopses, threads, cluster, resumed })
    }

    pub fn feed(&self) -> &Arc<ChangeFeed> {
        &self.committer.feed
    }

    /// A lone node's one cursor in the feed, and where its follower starts.
    pub fn follow(&mut self) -> (FeedCursor, Resumed) {
        (self.feed().cursor(), std::mem::take(&mut self.resumed))
    }

    /// A lone node's events so far, and a tick for the present.
    pub fn events_until_now(&self, cursor: &FeedCursor) -> Vec<Event> {
        let _writer = self.committer.lock_writer();
        let mut events = cursor.take();
        events.push(Event::Tick(self.snapshot(), self.clock().now()));
        events
    }

    /// Where the follower of the feed may save its state for a quick restart, if anywhere.
    pub fn synopses(&self) -> Option<&BlobStore> {
        self.synopses.as_ref()
    }

    /// The state that [`Self::checkpoint_replica`] was last given.
    pub fn take_cluster_state(&mut self) -> Option<Vec<u8>> {
        self.cluster.take()
    }

    /// Fails once a write to the disk has failed. Nothing more is written after that.
    pub fn check(&self) -> Result<()> {
        self.committer.lock_writer().check()
    }

    /// Whether some maintenance has panicked, and has not got through a round since.
    pub fn is_maintenance_failing(&self) -> bool {
        self.maintenance.is_failing()
    }

    /// Runs `action` between two commits of a lone node, after all effects of the earlier ones.
    pub fn between_commits(&self, action: impl FnOnce()) {
        let _writer = self.committer.lock_writer();
        action();
    }

    /// The range that the true time lies in. It is wider than one instant for an hour after the clock has jumped.
    pub fn possible_times(&self) -> RangeInclusive<Micros> {
        self.committer.clock.possible_times()
    }

    /// Reports the memory that the continuous queries hold, so that the cache evicts rows to make room for it.
    pub fn set_continuous_bytes(&self, bytes: usize) {
        self.committer.memory.set_continuous_bytes(bytes);
    }

    /// How many rows have been added to its streams since it was opened.
    pub fn committed_rows(&self) -> u64 {
        self.committer.committed_rows()
    }

    pub fn memory_limit(&self) -> usize {
        self.committer.memory.limit
    }

    pub fn clock(&self) -> &Clock {
        self.committer.clock.get()
    }

    /// The newest durable state.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.committer.snapshot()
    }

    /// Lets more or fewer bytes of rows stay in memory, between a tenth and half of the limit.
    pub fn resize_cache(&self, bytes: isize) {
        self.committer.store.cache.resize(bytes);
    }

    pub fn begin(&self) -> Transaction {
        Transaction::new(self.committer.clone())
    }

    /// Does now what maintenance would do soon, writes a checkpoint and saves the views.
    pub fn checkpoint(&self) -> Result<()> {
        self.maintenance.catch_up()
    }

    /// Erases the deleted and expired rows of some streams, and their dropped columns. On a lone node the log and the
    /// checkpoint then have no deleted row of any table either. [`Self::remove_unneeded_files`] must follow.
    pub fn vacuum(&self, streams: &[ObjectId]) -> Result<()> {
        self.maintenance.vacuum(streams)
    }

    /// Removes the segment files that only running queries still have.
    pub fn remove_unneeded_files(&self) -> Result<()> {
        let Some(directory) = &self.committer.store.directory else { return Ok(()) };
        let mut files = directory.segment_files();
        let writer = self.committer.lock_writer();
        let snapshot = self.snapshot();
        let segments = snapshot.streams().flat_map(|stream| stream.segments());
        let needed: HashSet<_> = segments.filter_map(|segment| Some(segment.file()?.id)).collect();
        files.retain(|file| {
            file.is_published.load(Ordering::Relaxed) && !file.is_referenced() && !needed.contains(&file.id)
        });
        drop(writer);
        directory.unlink(&files)
    }

    /// A folder for the temporary files of queries, which a start empties.
    pub fn spill_folder(&self) -> Option<&Path> {
        Some(&self.committer.store.directory.as_ref()?.spill)
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.maintenance.stop();
        self.committer.close();
        for thread in self.threads.drain(..) {
            _ = thread.join();
        }
    }
}
