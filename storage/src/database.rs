//! Opens a database, and owns its committer and maintenance threads.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use crate::committer::{self, Queue};
use crate::disk::{Directory, Log, Recovered, Series};
use crate::feed::Backlog;
use crate::maintenance::{self, Alarm, Slow};
use crate::replica::{Piece, PieceId};
use crate::segment::{Cache, SegmentFile};
use crate::settled_time::SettledTime;
use crate::text::InvertedIndex;
use crate::{Clock, Error, Feed, Journal, Micros, Page, Result, Segment, Snapshot, Transaction, vital};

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

/// One counter for the ids of objects, table rows and segment files.
pub(crate) struct Ids(AtomicU64);

impl Ids {
    /// The first of `count` unused ids.
    pub fn take(&self, count: u64) -> u64 {
        self.0.fetch_add(count, Ordering::Relaxed)
    }

    /// Gives out no more ids below one that another node has reached.
    pub fn pass(&self, next: u64) {
        self.0.fetch_max(next, Ordering::Relaxed);
    }
}

/// Held while the next snapshot is made and published.
pub(crate) struct Writer {
    pub log: Option<Log>,
    /// How much has been logged since the last checkpoint.
    pub logged_bytes: u64,
    /// In a cluster, the rows that wait for their commit.
    pub staged: BTreeMap<PieceId, Piece>,
    /// After a failed write or fsync nobody knows what the log holds, so nothing more is added.
    pub failure: Option<String>,
    /// The segment files that the checkpoint or the log names.
    pub files: HashMap<u64, Arc<SegmentFile>>,
    /// Those of them that the checkpoint which is being written does without.
    pub unneeded: Vec<u64>,
}

impl Writer {
    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), |reason| Err(Error::Stopped(reason)))
    }

    /// Keeps a file until a checkpoint does without it.
    pub fn name(&mut self, file: &Arc<SegmentFile>) {
        file.set_named(true);
        self.unneeded.retain(|id| *id != file.id);
        self.files.insert(file.id, file.clone());
    }
}

pub(crate) struct Shared {
    pub clock: Clock,
    settled_time: Mutex<SettledTime>,
    pub directory: Option<Directory>,
    pub memory_limit: usize,
    pub snapshot_interval: Option<Duration>,
    pub cache: Arc<Cache>,
    pub uncommitted_bytes: AtomicUsize,
    /// What the continuous queries hold, for which rows leave memory.
    pub continuous_bytes: AtomicUsize,
    /// Counts the large segments that have been committed.
    pub bulk_commits: AtomicU64,
    committed_rows: AtomicU64,
    pub ids: Ids,
    /// Its id in a cluster, or zero.
    pub node: AtomicU64,
    /// The log of the staged rows.
    pub staging: Mutex<Option<Series>>,
    pub queue: Queue,
    pub backlog: Backlog,
    pub writer: Mutex<Writer>,
    pub quick_alarm: Alarm,
    pub slow_alarm: Alarm,
    pub checkpoint_alarm: Alarm,
    pub checkpointing: Mutex<()>,
    /// Held during a round of the quick maintenance.
    pub maintaining: Mutex<()>,
    pub slow: Mutex<Slow>,
    visible: RwLock<Arc<Snapshot>>,
}

impl Shared {
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.visible.read().clone()
    }

    /// The clock's time, and the [settled](SettledTime) one.
    fn read_clock(&self) -> (Micros, Micros) {
        if self.clock.is_manual() {
            let now = self.clock.now();
            return (now, now);
        }
        let mut settled = self.settled_time.lock();
        let now = self.clock.now();
        let time = settled.observe(now, Instant::now());
        if let Some(directory) = &self.directory {
            settled.save(directory);
        }
        (now, time)
    }

    /// The clock's time. If that is in doubt, a restart will know.
    pub fn time_for_commit(&self) -> Micros {
        self.read_clock().0
    }

    /// What the time may really be, if the clock has jumped within the last hour.
    pub fn possible_times(&self) -> RangeInclusive<Micros> {
        let (now, settled) = self.read_clock();
        now.min(settled)..=now.max(settled)
    }

    /// Writes a segment to a durable file, if the database has a directory.
    pub fn give_file(&self, segment: &Arc<Segment>) -> Result<()> {
        if let Some(directory) = &self.directory {
            segment.settle(directory.write_segment(segment, self.ids.take(1))?, &self.cache);
        }
        Ok(())
    }

    /// Gives a large segment that is to be stored here its file, and meanwhile the rest of its text index.
    pub fn take_in(&self, segment: &Arc<Segment>) -> Result<()> {
        if segment.is_small() || segment.file().is_some() {
            return Ok(());
        }
        let open = segment.open();
        let (text, mut written) = (open.text()?, Ok(()));
        rayon::in_place_scope(|scope| {
            scope.spawn(|_| text.into_iter().for_each(InvertedIndex::complete));
            written = self.give_file(segment);
        });
        written
    }

    pub fn count_committed(&self, segment: &Segment) {
        self.bulk_commits.fetch_add(u64::from(!segment.is_small()), Ordering::Relaxed);
        self.committed_rows.fetch_add(segment.rows() as u64, Ordering::Relaxed);
    }

    pub fn is_replica(&self) -> bool {
        self.node.load(Ordering::Relaxed) > 0
    }

    /// Publishes the snapshot of a new commit.
    pub fn publish_commit(&self, snapshot: Arc<Snapshot>) {
        self.clock.advance_to(snapshot.time);
        let head_is_long = snapshot.streams().any(|stream| stream.head().len() >= maintenance::LONG_HEAD);
        self.publish(snapshot);
        if head_is_long {
            self.quick_alarm.ring();
        }
    }

    pub fn publish(&self, snapshot: Arc<Snapshot>) {
        let replaced = std::mem::replace(&mut *self.visible.write(), snapshot);
        drop(replaced);
    }
}

/// Where the continuous queries take up their work.
#[derive(Default)]
pub struct Resumed {
    /// The database as they had last seen it. The feed has the commits since.
    pub snapshot: Arc<Snapshot>,
    /// `None` in memory.
    pub journal: Option<Journal>,
    /// All that the journal holds.
    pub page: Page,
}

pub struct Database {
    pub(crate) shared: Arc<Shared>,
    cluster: Option<Vec<u8>>,
    threads: Vec<JoinHandle<()>>,
    resumed: Resumed,
}

impl Database {
    /// Opens or creates a database, with every commit that was ever acknowledged.
    pub fn open(options: Options) -> Result<Self> {
        let directory = options.directory.map(Directory::open).transpose()?;
        let cache = Arc::new(Cache::new(options.memory_limit / 2));
        let recovered = directory.as_ref().map(|directory| directory.recover(&cache)).transpose()?;
        let Recovered { snapshot, next_id, log, logged_bytes, staging, staged, cluster, files, resumed, events } =
            recovered.unwrap_or_default();
        options.clock.advance_to(snapshot.time);
        options.clock.advance_to(resumed.page.furthest().time);
        let now = options.clock.now();
        let saved_time = directory.as_ref().and_then(Directory::read_settled_time);
        let settled_time = saved_time.unwrap_or(if snapshot.commit.0 > 0 { snapshot.time } else { now });
        if now < snapshot.time {
            tracing::warn!(seconds = (snapshot.time - now) / 1_000_000, "the clock is behind the last commit");
        }
        let shared = Arc::new(Shared {
            clock: options.clock,
            settled_time: Mutex::new(SettledTime::resume(settled_time, now, saved_time.is_some())),
            continuous_bytes: AtomicUsize::new(0),
            directory,
            memory_limit: options.memory_limit,
            snapshot_interval: options.snapshot_interval,
            cache,
            uncommitted_bytes: AtomicUsize::new(0),
            bulk_commits: AtomicU64::new(0),
            committed_rows: AtomicU64::new(0),
            ids: Ids(AtomicU64::new(next_id)),
            // Until it learns its id, a node in a cluster must only not act as a lone one.
            node: AtomicU64::new(cluster.is_some().into()),
            staging: Mutex::new(staging),
            queue: Queue::new(),
            backlog: Backlog::default(),
            checkpoint_alarm: Alarm::default(),
            checkpointing: Mutex::new(()),
            writer: Mutex::new(Writer { log, logged_bytes, staged, files, unneeded: Vec::new(), failure: None }),
            quick_alarm: Alarm::default(),
            slow_alarm: Alarm::default(),
            slow: Mutex::default(),
            maintaining: Mutex::new(()),
            visible: RwLock::new(Arc::new(snapshot)),
        });
        shared.backlog.restore(events);
        shared.slow.lock().resume(&shared);
        let threads = [
            committer::run as fn(&Shared),
            maintenance::run_quick,
            maintenance::run_slow,
            maintenance::run_checkpoints,
        ]
        .map(|work| {
            let shared = shared.clone();
            std::thread::spawn(move || vital::run("storage thread", || work(&shared)))
        });
        Ok(Self { shared, cluster, threads: threads.into(), resumed })
    }

    /// The feed for the one follower of the commits, and where it starts.
    pub fn follow(&mut self) -> (Feed, Resumed) {
        (Feed(self.shared.clone()), std::mem::take(&mut self.resumed))
    }

    /// The state that [`Self::checkpoint_replica`] was last given.
    pub fn take_cluster_state(&mut self) -> Option<Vec<u8>> {
        self.cluster.take()
    }

    /// Fails once the disk has, after which nothing more is written.
    pub fn check(&self) -> Result<()> {
        self.shared.writer.lock().check()
    }

    /// Whether some maintenance has panicked, and has not got through a round since.
    pub fn is_maintenance_failing(&self) -> bool {
        let Shared { quick_alarm, slow_alarm, checkpoint_alarm, .. } = &*self.shared;
        [quick_alarm, slow_alarm, checkpoint_alarm].iter().any(|alarm| alarm.has_panicked.load(Ordering::Relaxed))
    }

    /// Does something between two commits of a lone node, after all that the earlier ones lead to.
    pub fn between_commits(&self, action: impl FnOnce()) {
        let _writer = self.shared.writer.lock();
        action();
    }

    /// What the time may really be. That is more than one instant for an hour after the clock has jumped.
    pub fn possible_times(&self) -> RangeInclusive<Micros> {
        self.shared.possible_times()
    }

    /// Has rows leave memory for what the continuous queries hold.
    pub fn set_continuous_bytes(&self, bytes: usize) {
        self.shared.continuous_bytes.store(bytes, Ordering::Relaxed);
    }

    /// How many rows have been added to its streams since it was opened.
    pub fn committed_rows(&self) -> u64 {
        self.shared.committed_rows.load(Ordering::Relaxed)
    }

    pub fn clock(&self) -> &Clock {
        &self.shared.clock
    }

    /// The newest durable state.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.shared.snapshot()
    }

    /// Lets more or fewer bytes of rows stay in memory, between a tenth and half of the limit.
    pub fn resize_cache(&self, bytes: isize) {
        self.shared.cache.resize(bytes);
    }

    pub fn begin(&self) -> Transaction {
        Transaction::new(self.shared.clone())
    }

    /// Does now what maintenance would do soon, and writes a checkpoint and a snapshot of the views.
    pub fn checkpoint(&self) -> Result<()> {
        maintenance::catch_up(&self.shared)
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.shared.queue.close();
        self.shared.quick_alarm.stop();
        self.shared.slow_alarm.stop();
        self.shared.checkpoint_alarm.stop();
        self.shared.backlog.close();
        for thread in self.threads.drain(..) {
            _ = thread.join();
        }
    }
}
