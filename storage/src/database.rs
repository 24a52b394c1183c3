//! Opens a database, and owns its committer and maintenance threads.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

use crate::committer::{self, Queue};
use crate::disk::{Directory, Log, Recovered, SegmentFile};
use crate::feed::Backlog;
use crate::maintenance::{self, Alarm, Slow};
use crate::segment::Cache;
use crate::{Clock, Feed, Journal, Page, Result, Segment, Snapshot, Transaction};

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
}

/// Held while the next snapshot is made and published.
pub(crate) struct Writer {
    pub log: Option<Log>,
    /// After a failed write or fsync nobody knows what the log holds, so nothing more is added.
    pub failure: Option<String>,
    /// The segment files that the checkpoint or the log names.
    pub files: HashMap<u64, Arc<SegmentFile>>,
}

impl Writer {
    /// Keeps a file until a checkpoint does without it.
    pub fn name(&mut self, file: &Arc<SegmentFile>) {
        file.set_named(true);
        self.files.insert(file.id, file.clone());
    }
}

pub(crate) struct Shared {
    pub clock: Clock,
    pub directory: Option<Directory>,
    pub memory_limit: usize,
    pub snapshot_interval: Option<Duration>,
    pub cache: Arc<Cache>,
    pub uncommitted_bytes: AtomicUsize,
    /// Counts the large segments that have been committed.
    pub bulk_commits: AtomicU64,
    pub ids: Ids,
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

    /// Writes a segment to a durable file, if the database has a directory.
    pub fn give_file(&self, segment: &Arc<Segment>) -> Result<()> {
        if let Some(directory) = &self.directory {
            segment.settle(directory.write_segment(segment, self.ids.take(1))?, &self.cache);
        }
        Ok(())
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
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    resumed: Resumed,
}

impl Database {
    /// Opens or creates a database, with every commit that was ever acknowledged.
    pub fn open(options: Options) -> Result<Self> {
        let directory = options.directory.map(Directory::open).transpose()?;
        let cache = Arc::new(Cache::new(options.memory_limit / 2));
        let recovered = directory.as_ref().map(|directory| directory.recover(&cache)).transpose()?;
        let Recovered { snapshot, next_id, log, files, resumed, events } = recovered.unwrap_or_default();
        options.clock.advance_to(snapshot.time.max(resumed.page.time));
        let shared = Arc::new(Shared {
            clock: options.clock,
            directory,
            memory_limit: options.memory_limit,
            snapshot_interval: options.snapshot_interval,
            cache,
            uncommitted_bytes: AtomicUsize::new(0),
            bulk_commits: AtomicU64::new(0),
            ids: Ids(AtomicU64::new(next_id)),
            queue: Queue::new(),
            backlog: Backlog::default(),
            checkpoint_alarm: Alarm::default(),
            checkpointing: Mutex::new(()),
            writer: Mutex::new(Writer { log, files, failure: None }),
            quick_alarm: Alarm::default(),
            slow_alarm: Alarm::default(),
            slow: Mutex::default(),
            maintaining: Mutex::new(()),
            visible: RwLock::new(Arc::new(snapshot)),
        });
        shared.backlog.push(events);
        shared.slow.lock().resume(&shared);
        let threads = [
            committer::run as fn(&Shared),
            maintenance::run_quick,
            maintenance::run_slow,
            maintenance::run_checkpoints,
        ]
        .map(|work| {
            let shared = shared.clone();
            std::thread::spawn(move || work(&shared))
        });
        Ok(Self { shared, threads: threads.into(), resumed })
    }

    /// The feed for the one follower of the commits, and where it starts.
    pub fn follow(&mut self) -> (Feed, Resumed) {
        (Feed(self.shared.clone()), std::mem::take(&mut self.resumed))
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
