//! Hands an engine a cluster's commits in their order, and takes the owner's pages and messages to the log.
//!
//! Time is a commit too: when an instant is due, the engine proposes a tick, and every commit after that
//! has a later time.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use stardb_continuous::{Book, Engine, Needs};
use stardb_storage::{CommitNumber, Event, Message, Page, Snapshot};
use stardb_types::{Code, Error, Result};

use super::mirror::Mirror;
use crate::member::{Member, RETRY};
use crate::peer::unavailable;
use crate::state::{Command, Epoch, Outcome, Owner};

/// The rows of at most this many commits, or about this many rows, are fetched together.
const RUN_COMMITS: usize = 256;
const RUN_ROWS: usize = 200_000;
/// An owner with nothing to send records its progress this often, which lets all nodes drop old commits.
const PAGE_EVERY: Duration = Duration::from_millis(100);
const TICK_EVERY: Duration = Duration::from_millis(10);
const ENTRY_BYTES: usize = 8 << 20;

/// What is to go into the next entry.
struct Outbox {
    page: Option<Page>,
    messages: Vec<(String, Arc<Message>)>,
    bytes: usize,
    published: Instant,
}

pub(super) struct Follower {
    pub member: Arc<Member>,
    owner: Option<Owner>,
    /// The last commit that the engine has been given.
    cursor: Arc<AtomicU64>,
    mirror: Mutex<Mirror>,
    outbox: Mutex<Outbox>,
    ticked: Mutex<Instant>,
    is_woken: AtomicBool,
    /// Whether the engine can no longer be trusted or go on.
    has_failed: Arc<AtomicBool>,
}

struct Pages(Arc<Follower>);

impl Book for Pages {
    fn is_long(&self) -> bool {
        false
    }

    fn write(&mut self, page: Page, _: bool) -> Result<()> {
        // Messages go only with a page.
        if matches!(&*self.0.outbox.lock(), Outbox { page: Some(_), bytes: ENTRY_BYTES.., .. }) {
            self.0.propose();
        }
        let mut outbox = self.0.outbox.lock();
        outbox.bytes +=
            page.entries.values().flat_map(|entry| &entry.messages).map(|message| message.bytes()).sum::<usize>();
        outbox.page.get_or_insert_default().add(page);
        Ok(())
    }
}

impl Follower {
    fn new(member: &Arc<Member>, owner: Option<Owner>, cursor: Arc<AtomicU64>, snapshot: &Snapshot) -> Arc<Self> {
        let has_failed = Arc::<AtomicBool>::default();
        // Only an owner can start again, so only it lets a failure to reach some rows count for all its queries.
        let mirror = Mirror::new(member.clone(), snapshot, owner.map(|_| has_failed.clone()));
        Arc::new(Self {
            member: member.clone(),
            owner,
            cursor,
            mirror: Mutex::new(mirror),
            outbox: Mutex::new(Outbox { page: None, messages: Vec::new(), bytes: 0, published: Instant::now() }),
            ticked: Mutex::new(Instant::now()),
            is_woken: AtomicBool::new(true),
            has_failed,
        })
    }

    /// An owner starts where the last page says, and gets the sum of the pages. Another engine starts at the present.
    pub fn start(member: &Arc<Member>, owner: Option<Owner>) -> Result<(Arc<Self>, Option<Page>)> {
        let mut replica = member.machine.lock();
        let page = owner.map(|_| {
            replica.compact();
            replica.state.page.clone()
        });
        let commit = page.as_ref().map_or(replica.commit(), |page| page.commit);
        let snapshot = replica.history.at(commit).ok_or_else(fallen_behind)?.commit.snapshot.clone();
        Ok((Self::new(member, owner, replica.history.cursor(commit), &snapshot), page))
    }

    pub fn from_founding(member: &Arc<Member>, needs: &Needs) -> Result<Arc<Self>> {
        let mut replica = member.machine.lock();
        let founded = replica.state.founded;
        let snapshot = replica.history.at(founded).ok_or_else(fallen_behind)?.commit.snapshot.clone();
        let follower = Self::new(member, None, replica.history.cursor(founded), &snapshot);
        drop(replica);
        follower.supply(needs).map(|_| follower)
    }

    pub fn book(self: &Arc<Self>) -> Box<dyn Book> {
        Box::new(Pages(self.clone()))
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.mirror.lock().snapshot.clone()
    }

    pub fn is_owner(&self) -> bool {
        self.owner.is_some()
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }

    pub fn fail(&self) {
        self.has_failed.store(true, Ordering::Relaxed);
    }

    /// Takes note of a refresh's error. One that is the cluster's must not become a named query's result.
    pub fn note(&self, error: &Error) {
        if self.is_owner() && error.code == Code::CannotConnectNow {
            self.fail();
        }
    }

    pub fn supply(&self, needs: &Needs) -> Result<Option<Arc<Snapshot>>> {
        self.mirror.lock().widen(needs)
    }

    pub fn is_heard(&self, channel: &str) -> bool {
        self.member.machine.lock().state.seats.values().any(|seat| seat.heard.contains(channel))
    }

    pub fn for_each_heard(&self, visit: &mut dyn FnMut(&str)) {
        self.member.machine.lock().state.seats.values().flat_map(|seat| &seat.heard).for_each(|channel| visit(channel));
    }

    pub fn send(&self, channel: &str, message: &Arc<Message>) {
        if self.is_heard(channel) {
            let mut outbox = self.outbox.lock();
            outbox.bytes += message.bytes();
            outbox.messages.push((channel.to_owned(), message.clone()));
        }
    }

    fn cursor(&self) -> CommitNumber {
        CommitNumber(self.cursor.load(Ordering::Relaxed))
    }

    pub fn wake(&self) {
        let _no_one_is_about_to_wait = self.member.machine.lock();
        self.is_woken.store(true, Ordering::Relaxed);
        self.member.machine.changed.notify_all();
    }

    /// Waits for a commit, at most for some time, and says whether the engine is to go on.
    pub fn wait(&self, time: Duration) -> bool {
        let mut replica = self.member.machine.lock();
        let owes_page = self.is_owner() && replica.state.page.commit < self.cursor();
        let is_idle = |replica: &mut crate::state::Replica| {
            replica.commit() == self.cursor() && !self.is_woken.swap(false, Ordering::Relaxed)
        };
        self.member.machine.changed.wait_while_for(
            &mut replica,
            is_idle,
            if owes_page { time.min(PAGE_EVERY) } else { time },
        );
        !self.has_failed()
    }

    /// Makes a commit at the present time, and returns once this node has applied it.
    pub fn tick(&self) -> Result<()> {
        *self.ticked.lock() = Instant::now();
        self.member
            .wait_for(self.member.propose(Command::Tick))
            .map(drop)
            .map_err(|error| unavailable(error.message.clone()))
    }

    /// What the engine's own thread does when it wakes.
    pub fn keep_up(&self, engine: &mut Engine, has_real_clock: bool, is_untidy: bool) {
        if has_real_clock && engine.next_due() <= self.member.database.clock().now() {
            let rest = TICK_EVERY.saturating_sub(self.ticked.lock().elapsed());
            if self.member.machine.lock().commit() == self.cursor() {
                std::thread::sleep(rest);
            }
        }
        let may_tick = has_real_clock && self.ticked.lock().elapsed() >= TICK_EVERY;
        if let Err(error) = self.follow(engine, may_tick) {
            tracing::debug!(%error, "the continuous queries cannot go on for now");
            std::thread::sleep(RETRY);
        }
        engine.settle();
        if is_untidy && !self.has_failed() {
            self.mirror.lock().narrow(|| engine.needs());
        }
    }

    /// Hands the engine every commit that this node has applied, and a tick if it may and an instant is due.
    pub fn follow(&self, engine: &mut Engine, may_tick: bool) -> Result<()> {
        self.follow_applied(engine)?;
        if may_tick && engine.next_due() <= self.member.database.clock().now() {
            self.tick()?;
            self.follow_applied(engine)?;
        }
        Ok(())
    }

    fn follow_applied(&self, engine: &mut Engine) -> Result<()> {
        let last = self.member.machine.lock().commit();
        while self.cursor() < last && !self.has_failed() {
            let followed = self.next_run(engine.next_start()).and_then(|run| self.mirror.lock().follow(&run));
            let (commits, lost) = followed.inspect_err(|error| {
                if error.code != Code::CannotConnectNow {
                    self.fail();
                    engine.fail_all(error);
                }
            })?;
            lost.iter().for_each(|(stream, error)| engine.fail_readers(*stream, error));
            let cursor = commits.last().map_or(self.cursor(), |commit| commit.snapshot.commit);
            engine.follow(commits.into_iter().map(Event::Commit).collect());
            self.cursor.store(cursor.0, Ordering::Relaxed);
            self.publish(engine);
        }
        if self.has_failed() { Err(unavailable("the continuous queries are starting again")) } else { Ok(()) }
    }

    /// The next commits. One that changes the catalog comes alone, since it may start queries and delete rows.
    fn next_run(&self, last: Option<CommitNumber>) -> Result<Vec<Epoch>> {
        let (replica, next) = (self.member.machine.lock(), self.cursor().0 + 1);
        let first = replica.history.at(CommitNumber(next)).filter(|_| replica.history.at(self.cursor()).is_some());
        let (first, is_plain) =
            (first.ok_or_else(fallen_behind)?, |epoch: &Epoch| epoch.commit.changes().next().is_none());
        let later = (next + 1..=last.map_or(u64::MAX, |last| last.0))
            .map_while(|commit| replica.history.at(CommitNumber(commit)))
            .take(RUN_COMMITS);
        let later = later.take_while(|epoch| is_plain(first) && is_plain(epoch) && epoch.rows - first.rows < RUN_ROWS);
        Ok(std::iter::once(first).chain(later).cloned().collect())
    }

    /// Puts the owner's messages into the log with a page, and now and then a page alone.
    pub fn publish(&self, engine: &mut Engine) {
        if !self.is_owner() || self.has_failed() {
            return;
        }
        let owes_page = self.member.machine.lock().state.page.commit < self.cursor();
        let outbox = self.outbox.lock();
        let is_due = outbox.page.is_some()
            || !outbox.messages.is_empty()
            || owes_page && outbox.published.elapsed() >= PAGE_EVERY;
        drop(outbox);
        if is_due {
            _ = engine.record();
            engine.settle();
            self.propose();
        }
    }

    fn propose(&self) {
        let fresh = Outbox { page: None, messages: Vec::new(), bytes: 0, published: Instant::now() };
        let Outbox { page, messages, .. } = std::mem::replace(&mut *self.outbox.lock(), fresh);
        if let (Some(owner), Some(page), false) = (self.owner, page, self.has_failed()) {
            let outcome = self.member.wait_for(self.member.propose(Command::Publish { owner, page, messages }));
            if !matches!(outcome, Ok(Outcome::Done)) {
                self.fail();
            }
        }
    }
}

fn fallen_behind() -> Error {
    Code::ConfigurationLimitExceeded.error("the query has fallen too far behind the cluster's commits")
}
