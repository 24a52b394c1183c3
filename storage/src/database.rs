//! Opens a database, and owns its committer and maintenance threads.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::thread::JoinHandle;

use parking_lot::{Mutex, RwLock};

use crate::committer::{self, Queue};
use crate::disk::{Directory, Log, Recovered};
use crate::maintenance::{self, Alarm};
use crate::{Clock, Result, Snapshot, Transaction};

#[derive(Debug)]
pub struct Options {
    /// `None` keeps everything in memory.
    pub directory: Option<PathBuf>,
    pub clock: Clock,
    /// Writes are refused when rows and indexes hold more bytes than this.
    pub memory_limit: usize,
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
    /// The segment files that the checkpoint or the log names.
    pub files: HashSet<u64>,
}

pub(crate) struct Shared {
    pub clock: Clock,
    pub directory: Option<Directory>,
    pub memory_limit: usize,
    pub uncommitted_bytes: AtomicUsize,
    pub ids: Ids,
    pub queue: Queue,
    pub writer: Mutex<Writer>,
    pub alarm: Alarm,
    /// Held during a round of maintenance.
    pub maintaining: Mutex<()>,
    visible: RwLock<Arc<Snapshot>>,
}

impl Shared {
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.visible.read().clone()
    }

    pub fn publish(&self, snapshot: Arc<Snapshot>) {
        let replaced = std::mem::replace(&mut *self.visible.write(), snapshot);
        drop(replaced);
    }
}

pub struct Database {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

impl Database {
    /// Opens or creates a database, with every commit that was ever acknowledged.
    pub fn open(options: Options) -> Result<Self> {
        let directory = options.directory.map(Directory::open).transpose()?;
        let recovered = directory.as_ref().map(Directory::recover).transpose()?;
        let Recovered { snapshot, next_id, log, files } = recovered.unwrap_or_default();
        options.clock.advance_to(snapshot.time);
        let shared = Arc::new(Shared {
            clock: options.clock,
            directory,
            memory_limit: options.memory_limit,
            uncommitted_bytes: AtomicUsize::new(0),
            ids: Ids(AtomicU64::new(next_id)),
            queue: Queue::new(),
            writer: Mutex::new(Writer { log, files }),
            alarm: Alarm::default(),
            maintaining: Mutex::new(()),
            visible: RwLock::new(Arc::new(snapshot)),
        });
        let threads = [committer::run as fn(&Shared), maintenance::run].map(|work| {
            let shared = shared.clone();
            std::thread::spawn(move || work(&shared))
        });
        Ok(Self { shared, threads: threads.into() })
    }

    pub fn clock(&self) -> &Clock {
        &self.shared.clock
    }

    /// The newest durable state.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.shared.snapshot()
    }

    pub fn begin(&self) -> Transaction {
        Transaction::new(self.shared.clone())
    }

    /// Does now what maintenance would do soon, and writes a checkpoint.
    pub fn checkpoint(&self) -> Result<()> {
        maintenance::round(&self.shared, true)
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.shared.queue.close();
        self.shared.alarm.stop();
        for thread in self.threads.drain(..) {
            _ = thread.join();
        }
    }
}
