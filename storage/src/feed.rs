//! The commits in their order, for the continuous queries to follow.
//!
//! It is silent while there is no such query. A checkpoint waits until the follower has made its own
//! state durable up to there, so a restart can always hand it the commits that it had not finished.
//!
//! The commits that wait are counted for each stream and table, so a query that is behind holds up only the writers of
//! what it reads. A commit to something that no query reads is only a tick.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::database::Shared;
use crate::disk::blobs;
use crate::{Commit, Error, Micros, ObjectId, Result, Snapshot};

/// The writers of a stream or a table wait while a query has this much of it to take in.
const MAX_COMMITS: usize = 2048;
const MAX_ROWS: usize = 500_000;
/// So many times as much of one may wait while the follower is late for the queries of others.
const BYSTANDER_ROOM: usize = 8;

pub enum Event {
    Commit(Commit),
    /// The database at a time before which nothing more will commit.
    Tick(Arc<Snapshot>, Micros),
    /// A checkpoint waits for word that all before this is durable.
    Flush(mpsc::Sender<()>),
}

#[derive(Default, Clone, Copy)]
struct Lag {
    commits: usize,
    rows: usize,
}

type Lags = foldhash::HashMap<ObjectId, Lag>;

fn add_lags(sums: &mut Lags, more: &Lags) {
    for (id, lag) in more {
        let sum = sums.entry(*id).or_default();
        sum.commits += lag.commits;
        sum.rows += lag.rows;
    }
}

#[derive(Default)]
struct Waiting {
    events: Vec<Event>,
    /// What the events have, and what has been taken and is still owed.
    queued: Lags,
    owed: Lags,
    /// How many queries outside the catalog read each relation.
    guest_reads: foldhash::HashMap<ObjectId, usize>,
    /// The relations whose queries the follower is late for, if it knows.
    blamed: Vec<ObjectId>,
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

    /// Starts with the commits from before a restart, any of which a query may have to start from.
    pub fn restore(&self, events: Vec<Event>) {
        self.waiting.lock().events = events;
    }

    /// The caller holds the writer's lock, which keeps the events in order.
    pub fn push(&self, events: impl IntoIterator<Item = Event>) {
        let waiting = &mut *self.waiting.lock();
        for event in events.into_iter().filter(|_| !waiting.is_closed) {
            if let Event::Commit(commit) = &event {
                let snapshot = &commit.snapshot;
                let is_read = |id| waiting.guest_reads.contains_key(&id) || snapshot.readers_of(id).next().is_some();
                if !commit.concerns(is_read) {
                    waiting.events.pop_if(|last| matches!(last, Event::Tick(..)));
                    waiting.events.push(Event::Tick(snapshot.clone(), snapshot.time));
                    continue;
                }
                add_lags(&mut waiting.queued, &lags_of(commit, is_read));
            }
            waiting.events.push(event);
            self.arrived.notify_one();
        }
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
        waiting.is_closed = true;
        waiting.events.clear();
        self.arrived.notify_all();
        self.taken.notify_all();
    }
}

impl Waiting {
    fn is_full(&self, relation: ObjectId) -> bool {
        let [queued, owed] = [&self.queued, &self.owed].map(|lags| lags.get(&relation).copied().unwrap_or_default());
        let room = if self.blamed.is_empty() || self.blamed.contains(&relation) { 1 } else { BYSTANDER_ROOM };
        let commits = queued.commits / room + owed.commits;
        let rows = queued.rows / room + owed.rows;
        !self.is_closed && (commits >= MAX_COMMITS || rows >= MAX_ROWS)
    }
}

#[derive(Clone)]
pub struct Feed(pub(crate) Arc<Shared>);

/// Keeps the commits to some relations coming for a query that is not in the catalog.
pub struct Guest(Arc<Shared>, Vec<ObjectId>);

impl Drop for Guest {
    fn drop(&mut self) {
        let reads = &mut self.0.backlog.waiting.lock().guest_reads;
        for relation in &self.1 {
            if *reads.entry(*relation).and_modify(|count| *count -= 1).or_default() == 0 {
                reads.remove(relation);
            }
        }
        self.0.backlog.guests.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Counts a commit that has been taken as one that still waits.
pub struct Debt(Arc<Shared>, Lags);

impl Drop for Debt {
    fn drop(&mut self) {
        let owed = &mut self.0.backlog.waiting.lock().owed;
        for (relation, paid) in &self.1 {
            let lag = owed.entry(*relation).or_insert(*paid);
            lag.commits -= paid.commits;
            lag.rows -= paid.rows;
            if lag.commits == 0 {
                owed.remove(relation);
            }
        }
        self.0.backlog.taken.notify_all();
    }
}

impl Feed {
    /// The debt holds back only the writers of the relations that `is_read` names.
    pub fn owe(&self, commit: &Commit, is_read: &dyn Fn(ObjectId) -> bool) -> Debt {
        let lags = lags_of(commit, is_read);
        add_lags(&mut self.0.backlog.waiting.lock().owed, &lags);
        Debt(self.0.clone(), lags)
    }

    /// Says for the queries of which relations the follower is late, so that the writers of others wait much later.
    pub fn blame(&self, relations: &[ObjectId]) {
        self.0.backlog.waiting.lock().blamed = relations.to_vec();
        self.0.backlog.taken.notify_all();
    }

    /// No commit to the relations after the next tick is left out.
    pub fn guest(&self, relations: Vec<ObjectId>) -> Guest {
        self.0.backlog.guests.fetch_add(1, Ordering::Relaxed);
        let reads = &mut self.0.backlog.waiting.lock().guest_reads;
        relations.iter().for_each(|relation| *reads.entry(*relation).or_default() += 1);
        Guest(self.0.clone(), relations)
    }

    /// The newest state, which the events may be far behind.
    pub fn latest(&self) -> Arc<Snapshot> {
        self.0.snapshot()
    }

    /// See [`Database::set_continuous_bytes`](crate::Database::set_continuous_bytes).
    pub fn set_continuous_bytes(&self, bytes: usize) {
        self.0.continuous_bytes.store(bytes, Ordering::Relaxed);
    }

    pub fn now(&self) -> Micros {
        self.0.clock.now()
    }

    /// The rows in the events so far.
    pub fn queued_rows(&self) -> usize {
        self.0.backlog.waiting.lock().queued.values().map(|lag| lag.rows).sum()
    }

    /// The events so far.
    pub fn take(&self) -> Vec<Event> {
        let mut waiting = self.0.backlog.waiting.lock();
        waiting.queued.clear();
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

    /// Waits at most for some time until the queries can take more commits to some relations, and says whether they can.
    pub fn wait_for_room(&self, relations: &[ObjectId], time: Duration) -> bool {
        let mut waiting = self.0.backlog.waiting.lock();
        let is_full = |waiting: &mut Waiting| relations.iter().any(|relation| waiting.is_full(*relation));
        !is_full(&mut waiting)
            || !time.is_zero() && !self.0.backlog.taken.wait_while_for(&mut waiting, is_full, time).timed_out()
    }
}

/// What a commit adds to the lag of each relation that is read.
fn lags_of(commit: &Commit, is_read: impl Fn(ObjectId) -> bool) -> Lags {
    let mut lags: Lags =
        commit.touched().filter(|id| is_read(*id)).map(|id| (id, Lag { commits: 1, rows: 0 })).collect();
    for (id, segment) in commit.appended() {
        lags.entry(id).and_modify(|lag| lag.rows += segment.rows());
    }
    lags
}
