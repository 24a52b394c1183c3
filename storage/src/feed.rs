//! The commits in their order, for the continuous queries to follow.
//!
//! It is silent while there is no such query. A checkpoint waits until the follower has made its own
//! state durable up to there, so a restart can always hand it the commits that it had not finished.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::change::Step;
use crate::database::Shared;
use crate::disk::blobs;
use crate::{Change, Error, Micros, ObjectId, Result, Segment, Snapshot};

/// Writers wait while the follower is this far behind.
const MAX_COMMITS: usize = 2048;
const MAX_ROWS: usize = 500_000;

/// What one commit did.
#[derive(Clone)]
pub struct Commit {
    /// The database after it.
    pub snapshot: Arc<Snapshot>,
    pub(crate) steps: Vec<Step>,
}

impl Commit {
    /// A commit that has done nothing.
    pub fn of(snapshot: Arc<Snapshot>) -> Self {
        Self { snapshot, steps: Vec::new() }
    }

    /// The segments that it appended and did not truncate again, each with its stream.
    pub fn appended(&self) -> impl Iterator<Item = (ObjectId, &Arc<Segment>)> {
        let mut emptied = Vec::new();
        self.steps.iter().rev().flat_map(move |step| {
            let (id, segments) = match step {
                Step::Append { id, segments, .. } if !emptied.contains(id) => (*id, segments.as_slice()),
                Step::Change(Change::Truncate { id, .. }) => (*emptied.push_mut(*id), &[][..]),
                _ => (ObjectId(0), &[][..]),
            };
            segments.iter().map(move |segment| (id, segment))
        })
    }

    /// The streams and tables whose rows it may have changed.
    pub fn touched(&self) -> impl Iterator<Item = ObjectId> {
        self.steps.iter().filter_map(|step| match step {
            Step::Append { id, .. } | Step::EditTable { id, .. } | Step::Change(Change::Truncate { id, .. }) => {
                Some(*id)
            }
            Step::Change(_) => None,
        })
    }

    pub fn changes(&self) -> impl Iterator<Item = &Change> {
        self.steps.iter().filter_map(|step| if let Step::Change(change) = step { Some(change) } else { None })
    }

    pub fn rows(&self) -> usize {
        self.appended().map(|(_, segment)| segment.rows()).sum()
    }
}

pub enum Event {
    Commit(Commit),
    /// The database at a time before which nothing more will commit.
    Tick(Arc<Snapshot>, Micros),
    /// A checkpoint waits for word that all before this is durable.
    Flush(mpsc::Sender<()>),
}

#[derive(Default)]
struct Waiting {
    events: Vec<Event>,
    rows: usize,
    /// The commits and the rows that have been taken and are still owed.
    owed: (usize, usize),
    is_woken: bool,
    is_closed: bool,
}

#[derive(Default)]
pub(crate) struct Backlog {
    waiting: Mutex<Waiting>,
    arrived: Condvar,
    taken: Condvar,
    /// How many queries outside the catalog follow the commits.
    guests: AtomicUsize,
}

impl Backlog {
    /// Whether anything follows a commit between two snapshots.
    pub fn is_followed(&self, before: &Snapshot, after: &Snapshot) -> bool {
        before.query_count() + after.query_count() + self.guests.load(Ordering::Relaxed) > 0
    }

    /// The caller holds the writer's lock, which keeps the events in order.
    pub fn push(&self, events: impl IntoIterator<Item = Event>) {
        let mut waiting = self.waiting.lock();
        if waiting.is_closed {
            return;
        }
        for event in events {
            waiting.rows += if let Event::Commit(commit) = &event { commit.rows() } else { 0 };
            waiting.events.push(event);
        }
        self.arrived.notify_one();
    }

    /// Asks the follower to catch up with a snapshot. The closure waits until it has.
    pub fn flush(&self, snapshot: &Arc<Snapshot>, now: Micros) -> impl FnOnce() -> Result<()> + use<> {
        let (sender, done) = mpsc::channel();
        match snapshot.query_count() {
            0 => _ = sender.send(()),
            _ => self.push([Event::Tick(snapshot.clone(), now), Event::Flush(sender)]),
        }
        move || done.recv().map_err(|_| Error::Stopped("the continuous queries cannot record their progress".into()))
    }

    pub fn close(&self) {
        let mut waiting = self.waiting.lock();
        *waiting = Waiting { is_closed: true, owed: waiting.owed, ..Waiting::default() };
        self.arrived.notify_all();
        self.taken.notify_all();
    }
}

impl Waiting {
    fn is_full(&self) -> bool {
        !self.is_closed && (self.events.len() + self.owed.0 >= MAX_COMMITS || self.rows + self.owed.1 >= MAX_ROWS)
    }
}

#[derive(Clone)]
pub struct Feed(pub(crate) Arc<Shared>);

/// Keeps the commits coming for a query that is not in the catalog.
pub struct Guest(Arc<Shared>);

impl Drop for Guest {
    fn drop(&mut self) {
        self.0.backlog.guests.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Counts a commit that has been taken as one that still waits.
pub struct Debt(Arc<Shared>, usize);

impl Drop for Debt {
    fn drop(&mut self) {
        let (commits, rows) = &mut self.0.backlog.waiting.lock().owed;
        (*commits, *rows) = (*commits - 1, *rows - self.1);
        self.0.backlog.taken.notify_all();
    }
}

impl Feed {
    pub fn owe(&self, commit: &Commit) -> Debt {
        let (commits, rows) = &mut self.0.backlog.waiting.lock().owed;
        (*commits, *rows) = (*commits + 1, *rows + commit.rows());
        Debt(self.0.clone(), commit.rows())
    }

    /// No commit after the next tick is left out.
    pub fn guest(&self) -> Guest {
        self.0.backlog.guests.fetch_add(1, Ordering::Relaxed);
        Guest(self.0.clone())
    }

    pub fn now(&self) -> Micros {
        self.0.clock.now()
    }

    /// The events so far.
    pub fn take(&self) -> Vec<Event> {
        let mut waiting = self.0.backlog.waiting.lock();
        waiting.rows = 0;
        self.0.backlog.taken.notify_all();
        std::mem::take(&mut waiting.events)
    }

    /// The events so far, and a tick for the present.
    pub fn take_until_now(&self) -> Vec<Event> {
        let _writer = self.0.writer.lock();
        let mut events = self.take();
        events.push(Event::Tick(self.0.snapshot(), self.now()));
        events
    }

    /// Waits for an event or a [`Self::wake`], at most for some time. Says whether the database is still open.
    pub fn wait(&self, time: Duration) -> bool {
        let mut waiting = self.0.backlog.waiting.lock();
        if waiting.events.is_empty() && !waiting.is_woken && !waiting.is_closed {
            self.0.backlog.arrived.wait_for(&mut waiting, time);
        }
        waiting.is_woken = false;
        !waiting.is_closed
    }

    pub fn wake(&self) {
        self.0.backlog.waiting.lock().is_woken = true;
        self.0.backlog.arrived.notify_one();
    }

    /// How often the synopses are to be saved, if at all.
    pub fn snapshot_interval(&self) -> Option<Duration> {
        self.0.snapshot_interval.filter(|_| self.0.directory.is_some())
    }

    /// Replaces the saved synopses, unless they have the checksum of the last ones.
    pub fn save_synopses(&self, synopses: &[(u128, Vec<u8>)], last: &mut u32) -> Result<()> {
        let checksum = synopses.iter().fold(0, |all, (_, bytes)| all ^ crc32fast::hash(bytes));
        if let Some(directory) = self.0.directory.as_ref().filter(|_| checksum != *last) {
            blobs::save(&directory.synopses, synopses.iter().cloned().map(Ok))?;
            *last = checksum;
        }
        Ok(())
    }

    /// The synopses that were saved last, or none if they cannot be read.
    pub fn saved_synopses(&self) -> HashMap<u128, Vec<u8>> {
        let directory = self.0.directory.as_ref().filter(|_| self.snapshot_interval().is_some());
        let saved = directory.map(|directory| blobs::load(&directory.synopses)).transpose();
        saved
            .inspect_err(|error| tracing::warn!(%error, "the saved synopses cannot be read"))
            .ok()
            .flatten()
            .unwrap_or_default()
    }

    pub fn is_full(&self) -> bool {
        self.0.backlog.waiting.lock().is_full()
    }

    pub fn wait_for_room(&self) {
        self.0.backlog.taken.wait_while(&mut self.0.backlog.waiting.lock(), |waiting| waiting.is_full());
    }
}
