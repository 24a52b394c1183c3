//! The change feed: every commit in order, for the continuous queries to follow with a [`FeedCursor`].
//!
//! A lone node has one cursor, and keeps an event only until the cursor has taken it. Its feed leaves out the commits
//! that no query reads. A member of a cluster [keeps a history](ChangeFeed::keep_history) of all commits instead, since
//! another node may ask for a recent snapshot, or this one may have to take the queries over.

mod backlog;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::{Condvar, Mutex};

use self::backlog::{Backlog, Lags};
use crate::{Commit, CommitNumber, Error, Micros, ObjectId, Result, Snapshot};

/// A history keeps a commit at least this long.
const KEPT: Duration = Duration::from_secs(2);
/// A history keeps a commit this long for a cursor that has not passed it.
const KEPT_FOR_CURSORS: Duration = Duration::from_secs(60);
/// The position of a cursor that gets no more events.
const RETIRED: u64 = u64::MAX;

pub enum Event {
    Commit(Commit),
    /// The database at a time before which nothing more will commit.
    Tick(Arc<Snapshot>, Micros),
    /// A checkpoint waits for the reply that the queries have recorded all earlier events. So a restart can always hand
    /// them the commits that they had not finished.
    Flush(mpsc::Sender<()>),
}

#[derive(Default)]
struct CursorState {
    /// The position of the last event that it has passed.
    position: AtomicU64,
    is_woken: AtomicBool,
}

#[derive(Default)]
struct FeedState {
    /// Each event, and when it was published.
    events: VecDeque<(Event, Instant)>,
    /// The position of the last event. In a history all events are commits, whose positions are their numbers.
    last: u64,
    cursors: Vec<Weak<CursorState>>,
    keeps_history: bool,
    /// How many [`Subscription`]s there are, and how many of them read each relation.
    subscriptions: usize,
    subscribed: HashMap<ObjectId, usize>,
    backlog: Backlog,
    is_closed: bool,
}

impl FeedState {
    fn push(&mut self, event: Event) {
        if !self.is_closed {
            self.events.push_back((event, Instant::now()));
            self.last += 1;
        }
    }

    /// Adds a commit for a lone node's queries, or only a tick if it does not concern them. Returns whether it does.
    fn push_for_queries(&mut self, commit: Commit) -> bool {
        let snapshot = &commit.snapshot;
        let is_read = |id| self.subscribed.contains_key(&id) || snapshot.readers_of(id).next().is_some();
        if commit.concerns(is_read) {
            self.backlog.queued.add(&Lags::of(&commit, is_read));
            self.push(Event::Commit(commit));
            return true;
        }
        let tick = Event::Tick(snapshot.clone(), snapshot.time);
        match self.events.back_mut() {
            Some((last @ Event::Tick(..), _)) => *last = tick,
            _ => self.push(tick),
        }
        false
    }

    fn first(&self) -> u64 {
        self.last + 1 - self.events.len() as u64
    }

    fn positions(&self) -> impl Iterator<Item = u64> {
        self.cursors.iter().filter_map(Weak::upgrade).map(|cursor| cursor.position.load(Ordering::Relaxed))
    }
}

#[derive(Default)]
pub struct ChangeFeed {
    state: Mutex<FeedState>,
    /// Wakes the cursors.
    published: Condvar,
    /// Wakes the writers that wait for room.
    room_freed: Condvar,
}

impl ChangeFeed {
    /// Starts with the commits from before a restart, any of which a query may have to start from.
    pub(crate) fn resuming(commits: Vec<Commit>) -> Self {
        let mut state = FeedState::default();
        commits.into_iter().for_each(|commit| state.push(Event::Commit(commit)));
        Self { state: Mutex::new(state), ..Self::default() }
    }

    /// Adds the commits that follow a snapshot. The caller holds the writer's lock, which keeps them in order.
    pub(crate) fn publish(&self, before: &Snapshot, commits: Vec<Commit>) {
        let mut state = self.state.lock();
        let mut queries_before = before.query_count();
        let mut wakes_cursors = false;
        for commit in commits {
            let queries_after = commit.snapshot.query_count();
            if state.keeps_history {
                state.push(Event::Commit(commit));
                wakes_cursors = true;
            } else if queries_before + queries_after + state.subscriptions > 0 {
                wakes_cursors |= state.push_for_queries(commit);
            }
            queries_before = queries_after;
        }
        if wakes_cursors {
            self.published.notify_all();
        }
    }

    /// Asks a lone node's queries to record their progress up to a snapshot. The closure waits until they have.
    pub(crate) fn flush(&self, snapshot: &Arc<Snapshot>, now: Micros) -> impl FnOnce() -> Result<()> + use<> {
        let (sender, done) = mpsc::channel();
        if snapshot.query_count() == 0 {
            _ = sender.send(());
        } else {
            let mut state = self.state.lock();
            state.push(Event::Tick(snapshot.clone(), now));
            state.push(Event::Flush(sender));
            self.published.notify_all();
        }
        move || done.recv().map_err(|_| Error::Stopped("the continuous queries cannot record their progress".into()))
    }

    pub(crate) fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        state.events.clear();
        self.published.notify_all();
        self.room_freed.notify_all();
    }

    /// A cursor before all events that a lone node's feed has.
    pub(crate) fn cursor(self: &Arc<Self>) -> FeedCursor {
        let first = self.state.lock().first();
        self.cursor_after(CommitNumber(first - 1))
    }

    /// A cursor in the history, which keeps the commits from there on.
    pub fn cursor_after(self: &Arc<Self>, commit: CommitNumber) -> FeedCursor {
        let state = Arc::new(CursorState { position: commit.0.into(), is_woken: true.into() });
        self.state.lock().cursors.push(Arc::downgrade(&state));
        FeedCursor { feed: self.clone(), state }
    }

    /// Forgets all events, and keeps each commit after the latest snapshot until it is [trimmed](Self::trim).
    pub fn keep_history(&self, latest: Arc<Snapshot>) {
        let mut state = self.state.lock();
        let had_history = std::mem::replace(&mut state.keeps_history, true);
        for cursor in state.cursors.drain(..).filter_map(|cursor| cursor.upgrade()).filter(|_| !had_history) {
            cursor.position.store(RETIRED, Ordering::Relaxed);
        }
        state.backlog.queued.clear();
        state.last = latest.commit.0;
        state.events = [(Event::Commit(Commit::of(latest)), Instant::now())].into();
        self.published.notify_all();
    }

    /// A commit in the history.
    pub fn commit(&self, number: CommitNumber) -> Option<Commit> {
        let state = self.state.lock();
        match state.events.get(number.0.checked_sub(state.first())? as usize)? {
            (Event::Commit(commit), _) => Some(commit.clone()),
            _ => None,
        }
    }

    pub fn first_commit(&self) -> CommitNumber {
        CommitNumber(self.state.lock().first())
    }

    /// Takes out of the history the commits before `needed` that nothing waits for. Dropping them may delete files.
    ///
    /// `present` is the latest commit's snapshot with the merges since. An idle history keeps only that.
    pub fn trim(&self, needed: CommitNumber, present: Arc<Snapshot>) -> Vec<Event> {
        let mut state = self.state.lock();
        state.cursors.retain(|cursor| cursor.strong_count() > 0);
        let slowest = state.positions().min();
        let has_passed = |(commit, (_, published)): &(u64, &(Event, Instant))| {
            let is_followed = slowest.is_none_or(|slowest| *commit <= slowest);
            *commit <= needed.0 && published.elapsed() > if is_followed { KEPT } else { KEPT_FOR_CURSORS }
        };
        let count = (state.first()..).zip(&state.events).skip(1).take_while(has_passed).count();
        let mut trimmed: Vec<_> = state.events.drain(..count).map(|(event, _)| event).collect();
        let is_idle = slowest.is_none_or(|slowest| slowest == present.commit.0) && needed == present.commit;
        if is_idle && state.events.len() == 1 {
            trimmed.push(std::mem::replace(&mut state.events[0].0, Event::Commit(Commit::of(present))));
        }
        trimmed
    }

    /// Keeps every commit to `relations` after the next tick in the feed, until the subscription is dropped.
    pub fn subscribe(self: &Arc<Self>, relations: Vec<ObjectId>) -> Subscription {
        let mut state = self.state.lock();
        state.subscriptions += 1;
        relations.iter().for_each(|relation| *state.subscribed.entry(*relation).or_default() += 1);
        Subscription { feed: self.clone(), relations }
    }

    /// The permit holds back only the writers of the relations that `is_read` names.
    pub fn hold_back(self: &Arc<Self>, commit: &Commit, is_read: &dyn Fn(ObjectId) -> bool) -> BackpressurePermit {
        let lags = Lags::of(commit, is_read);
        self.state.lock().backlog.held.add(&lags);
        BackpressurePermit { feed: self.clone(), lags }
    }

    /// Says which relations' queries make the engine late, so that the writers of others wait much later.
    pub fn set_slow_relations(&self, relations: &[ObjectId]) {
        self.state.lock().backlog.slow_relations = relations.to_vec();
        self.room_freed.notify_all();
    }

    /// The rows in the events that have not been taken.
    pub fn queued_rows(&self) -> usize {
        self.state.lock().backlog.queued.rows()
    }

    /// Waits up to `time` until the queries can take more commits to `relations`, and returns whether they can.
    pub fn wait_for_room(&self, relations: &[ObjectId], time: Duration) -> bool {
        let mut state = self.state.lock();
        let is_full = |state: &mut FeedState| {
            !state.is_closed
                && !state.keeps_history
                && relations.iter().any(|relation| state.backlog.is_full(*relation))
        };
        !is_full(&mut state)
            || !time.is_zero() && !self.room_freed.wait_while_for(&mut state, is_full, time).timed_out()
    }
}

/// One engine's place in the feed.
pub struct FeedCursor {
    feed: Arc<ChangeFeed>,
    state: Arc<CursorState>,
}

impl FeedCursor {
    /// Takes a lone node's events out of the feed.
    pub fn take(&self) -> Vec<Event> {
        let mut state = self.feed.state.lock();
        if state.keeps_history {
            return Vec::new();
        }
        self.state.position.store(state.last, Ordering::Relaxed);
        state.backlog.queued.clear();
        self.feed.room_freed.notify_all();
        state.events.drain(..).map(|(event, _)| event).collect()
    }

    /// The last commit of the history that it has passed.
    pub fn commit(&self) -> CommitNumber {
        CommitNumber(self.state.position.load(Ordering::Relaxed))
    }

    pub fn advance_to(&self, commit: CommitNumber) {
        self.state.position.store(commit.0, Ordering::Relaxed);
    }

    /// Waits for an event or a [`Self::wake`], at most for some time. Says whether the database is still open.
    pub fn wait(&self, time: Duration) -> bool {
        let mut state = self.feed.state.lock();
        let is_idle = |state: &mut FeedState| {
            let is_woken = self.state.is_woken.swap(false, Ordering::Relaxed);
            self.state.position.load(Ordering::Relaxed) >= state.last && !is_woken && !state.is_closed
        };
        self.feed.published.wait_while_for(&mut state, is_idle, time);
        !state.is_closed
    }

    pub fn wake(&self) {
        let _nobody_is_about_to_wait = self.feed.state.lock();
        self.state.is_woken.store(true, Ordering::Relaxed);
        self.feed.published.notify_all();
    }
}

/// Keeps the commits to some relations in a lone node's feed, for a query that is not in the catalog.
pub struct Subscription {
    feed: Arc<ChangeFeed>,
    relations: Vec<ObjectId>,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut state = self.feed.state.lock();
        state.subscriptions -= 1;
        for relation in &self.relations {
            if *state.subscribed.entry(*relation).and_modify(|count| *count -= 1).or_default() == 0 {
                state.subscribed.remove(relation);
            }
        }
    }
}

/// Counts a commit that has been taken as one that still waits, until this is dropped.
pub struct BackpressurePermit {
    feed: Arc<ChangeFeed>,
    lags: Lags,
}

impl Drop for BackpressurePermit {
    fn drop(&mut self) {
        self.feed.state.lock().backlog.held.subtract(&self.lags);
        self.feed.room_freed.notify_all();
    }
}
