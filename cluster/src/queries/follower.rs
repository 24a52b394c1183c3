//! Hands an engine a cluster's commits in their order, and takes a shard's progress records and messages to Raft's
//! log.
//!
//! Time is a commit too: when an instant is due, the engine proposes a tick, and every commit after that
//! has a later time.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use stardb_continuous::{CommitSource, Engine, Listeners, NeededStreams, ProgressLog, ProgressRecord, TargetQueue};
use stardb_query::results::{Message, RunningQueries};
use stardb_storage::{Commit, CommitNumber, Event, FeedCursor, Micros, ObjectId, Snapshot, Subscription};
use stardb_types::{Code, Error, Result};

use super::mirror::Mirror;
use crate::raft::{Consensus, RETRY_DELAY};
use crate::reads::Reads;
use crate::state::{Command, CommitPlacement, Lease, ProposalOutcome, ReplicatedState};

/// The rows of at most this many commits, or about this many rows, are fetched together.
const RUN_COMMITS: usize = 256;
const RUN_ROWS: usize = 200_000;
/// A shard with nothing to send records its progress this often, which lets all nodes drop old commits.
const RECORD_EVERY: Duration = Duration::from_millis(100);
const TICK_EVERY: Duration = Duration::from_millis(10);
const ENTRY_BYTES: usize = 8 << 20;

/// The progress record and the messages for a shard's next Raft entry.
struct PendingEntry {
    progress: Option<ProgressRecord>,
    messages: Vec<(String, Arc<Message>)>,
    bytes: usize,
    published: Instant,
}

pub(super) struct Follower {
    consensus: Arc<Consensus>,
    results: Arc<dyn RunningQueries>,
    targets: Arc<TargetQueue>,
    /// `None` for an engine of bare queries.
    lease: Option<Lease>,
    /// The last commit that the engine has been given.
    cursor: FeedCursor,
    mirror: Mutex<Mirror>,
    pending: Mutex<PendingEntry>,
    ticked: Mutex<Instant>,
    /// The shard's whole progress at the latest barrier, until it is asked for.
    at_barrier: Mutex<Option<ProgressRecord>>,
    /// Whether the engine can no longer be trusted or go on.
    has_failed: Arc<AtomicBool>,
}

struct RaftProgressLog(Arc<Follower>);

impl ProgressLog for RaftProgressLog {
    fn is_long(&self) -> bool {
        false
    }

    fn is_immediate(&self) -> bool {
        false
    }

    fn write(&mut self, progress: ProgressRecord, _: bool) -> Result<()> {
        // A full entry is proposed only if it has a progress record, since messages are never sent without one.
        if matches!(&*self.0.pending.lock(), PendingEntry { progress: Some(_), bytes: ENTRY_BYTES.., .. }) {
            self.0.propose();
        }
        let mut pending = self.0.pending.lock();
        pending.bytes +=
            progress.entries.values().flat_map(|entry| &entry.messages).map(|message| message.bytes()).sum::<usize>();
        pending.bytes += progress.entries.values().map(|entry| entry.state_bytes()).sum::<usize>();
        pending.progress.get_or_insert_default().add(progress);
        Ok(())
    }
}

impl Follower {
    /// Starts after a commit that is still in the history.
    pub fn new(
        consensus: &Arc<Consensus>,
        reads: &Arc<Reads>,
        results: Arc<dyn RunningQueries>,
        targets: Arc<TargetQueue>,
        lease: Option<Lease>,
        replica: &ReplicatedState,
        after: CommitNumber,
    ) -> Result<Arc<Self>> {
        let snapshot = replica.history.snapshot(after).ok_or_else(fallen_behind)?;
        let has_failed = Arc::<AtomicBool>::default();
        // Only a shard's engine can restart, so only there does a failure to reach some rows fail the whole engine.
        let mirror = Mirror::new(consensus.clone(), reads.clone(), &snapshot, lease.map(|_| has_failed.clone()));
        Ok(Arc::new(Self {
            consensus: consensus.clone(),
            results,
            targets,
            lease,
            cursor: consensus.database.feed().cursor_after(after),
            mirror: Mutex::new(mirror),
            pending: Mutex::new(PendingEntry {
                progress: None,
                messages: Vec::new(),
                bytes: 0,
                published: Instant::now(),
            }),
            ticked: Mutex::new(Instant::now()),
            at_barrier: Mutex::default(),
            has_failed,
        }))
    }

    /// Fetches the rows that some queries need, and returns the new snapshot if the mirror lacked any.
    pub fn fetch(&self, needs: &NeededStreams) -> Result<Option<Arc<Snapshot>>> {
        self.mirror.lock().widen(needs)
    }

    fn has_real_clock(&self) -> bool {
        !self.consensus.database.clock().is_manual()
    }

    pub fn progress_log(self: &Arc<Self>) -> Box<dyn ProgressLog> {
        Box::new(RaftProgressLog(self.clone()))
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.mirror.lock().snapshot.clone()
    }

    pub fn take_progress_at(&self, barrier: CommitNumber) -> Option<ProgressRecord> {
        self.at_barrier.lock().take_if(|progress| progress.commit == barrier)
    }

    fn is_shard(&self) -> bool {
        self.lease.is_some()
    }

    /// Whether the engine is a shard's, and has come further than Raft's log says.
    fn has_unrecorded(&self) -> bool {
        let oldest = |lease: Lease| self.consensus.machine.lock().state.shards.oldest_on(lease.node);
        self.lease.and_then(oldest).is_some_and(|oldest| oldest.commit < self.cursor.commit())
    }

    /// Makes a commit at the present time, and returns once this node has applied it.
    fn tick(&self) -> Result<()> {
        *self.ticked.lock() = Instant::now();
        if !self.consensus.machine.lock().has_room_for_tick() {
            return Err(Error::unavailable("some continuous queries are too far behind for the others to go on")
                .hint("See star.nodes."));
        }
        self.consensus
            .block_on(self.consensus.propose(Command::Tick))
            .map(drop)
            .map_err(|error| Error::unavailable(error.message.clone()))
    }

    /// Hands the engine every commit that this node has applied, and then a tick if `may_tick` is set and an instant is
    /// due.
    fn follow(&self, engine: &mut Engine, may_tick: bool) -> Result<()> {
        self.follow_applied(engine)?;
        if may_tick && engine.next_due() <= self.consensus.database.clock().now() {
            self.tick()?;
            self.follow_applied(engine)?;
        }
        Ok(())
    }

    fn follow_applied(&self, engine: &mut Engine) -> Result<()> {
        let last = self.consensus.machine.lock().last_commit();
        while self.cursor.commit() < last && !self.has_failed() {
            let followed = self.next_run(engine.next_start()).and_then(|run| self.mirror.lock().follow(&run));
            let (commits, lost) = followed.inspect_err(|error| {
                if !error.is_unavailable() {
                    self.fail();
                    engine.fail_all(error);
                }
            })?;
            lost.iter().for_each(|(stream, error)| engine.fail_readers(*stream, error));
            let cursor = commits.last().map_or(self.cursor.commit(), |commit| commit.snapshot.commit);
            engine.follow(commits.into_iter().map(Event::Commit).collect());
            self.cursor.advance_to(cursor);
            let is_at_barrier = self.is_shard() && self.consensus.machine.lock().barrier == Some(cursor);
            if is_at_barrier && engine.next_start().is_none() {
                *self.at_barrier.lock() = engine.whole_progress().ok();
            }
            self.publish(engine);
        }
        self.check()
    }

    pub fn check(&self) -> Result<()> {
        if self.has_failed() { Err(Error::unavailable("the continuous queries are starting again")) } else { Ok(()) }
    }

    /// The next commits, up to `last` or a barrier. A commit that changes the catalog is returned alone, since it may start queries
    /// and delete rows.
    fn next_run(&self, last: Option<CommitNumber>) -> Result<Vec<(Commit, CommitPlacement)>> {
        let ReplicatedState { history, barrier, .. } = &*self.consensus.machine.lock();
        let last = last.into_iter().chain(barrier.filter(|barrier| *barrier > self.cursor.commit())).min();
        let at = |number: u64| Some((history.commit(CommitNumber(number))?, history.at(CommitNumber(number))?.clone()));
        let next = self.cursor.commit().0 + 1;
        let first = history.at(self.cursor.commit()).and_then(|_| at(next)).ok_or_else(fallen_behind)?;
        let is_plain = |commit: &Commit| commit.changes().next().is_none();
        let later = (next + 1..=last.map_or(u64::MAX, |last| last.0)).map_while(at).take(RUN_COMMITS);
        let later = later.take_while(|(commit, placement)| {
            is_plain(&first.0) && is_plain(commit) && placement.rows - first.1.rows < RUN_ROWS
        });
        Ok(std::iter::once(first.clone()).chain(later).collect())
    }

    fn propose(&self) {
        let fresh = PendingEntry { progress: None, messages: Vec::new(), bytes: 0, published: Instant::now() };
        let PendingEntry { progress, messages, .. } = std::mem::replace(&mut *self.pending.lock(), fresh);
        if let (Some(lease), Some(progress), false) = (self.lease, progress, self.has_failed()) {
            let unstored = Vec::from_iter(progress.unstored());
            let outcome =
                self.consensus.block_on(self.consensus.propose(Command::Publish { lease, progress, messages }));
            match outcome {
                Ok(ProposalOutcome::Done) => self.targets.push(unstored),
                _ => self.fail(),
            }
        }
    }
}

/// The listeners on all nodes.
impl Listeners for Follower {
    fn has_listeners(&self, channel: &str) -> bool {
        self.consensus.machine.lock().state.nodes.values().any(|entry| entry.channels.contains(channel))
    }

    fn for_each_channel(&self, visit: &mut dyn FnMut(&str)) {
        self.consensus
            .machine
            .lock()
            .state
            .nodes
            .values()
            .flat_map(|entry| &entry.channels)
            .for_each(|channel| visit(channel));
    }

    fn send_message(&self, channel: &str, message: &Arc<Message>) {
        if self.has_listeners(channel) {
            let mut pending = self.pending.lock();
            pending.bytes += message.bytes();
            pending.messages.push((channel.to_owned(), message.clone()));
        }
    }
}

impl CommitSource for Follower {
    fn cursor(&self) -> &FeedCursor {
        &self.cursor
    }

    fn listeners(&self) -> &dyn Listeners {
        self
    }

    fn catch_up(&self, engine: &mut Engine) -> Result<()> {
        self.follow(engine, self.has_real_clock())
    }

    fn keep_up(&self, engine: &mut Engine, _: Micros, is_tidying: bool) {
        let has_real_clock = self.has_real_clock();
        if has_real_clock && engine.next_due() <= self.consensus.database.clock().now() {
            let rest = TICK_EVERY.saturating_sub(self.ticked.lock().elapsed());
            if self.consensus.machine.lock().last_commit() == self.cursor.commit() {
                std::thread::sleep(rest);
            }
        }
        let may_tick = has_real_clock && self.ticked.lock().elapsed() >= TICK_EVERY;
        if let Err(error) = self.follow(engine, may_tick) {
            tracing::debug!(%error, "the continuous queries cannot go on for now");
            // The shard then starts anew without the queries that need the lost cells.
            let is_behind = self.cursor.commit() < self.consensus.machine.lock().last_commit();
            if self.is_shard() && is_behind && !self.consensus.machine.lock().state.lost_cells().is_empty() {
                self.fail();
            }
            std::thread::sleep(RETRY_DELAY);
        }
        engine.flush();
        if is_tidying && !self.has_failed() {
            self.mirror.lock().narrow(|| engine.needs());
        }
    }

    /// Always false, because catching up may have to wait for other nodes.
    fn is_nearly_current(&self) -> bool {
        false
    }

    /// No subscription is needed, since a member's feed has all commits. The tick keeps the engine's time from being
    /// before that of the first result, which the session has been given already.
    fn subscribe(&self, _: Vec<ObjectId>) -> Result<Option<Subscription>> {
        if self.has_real_clock() {
            self.tick()?;
        }
        Ok(None)
    }

    fn wait(&self, time: Duration) -> bool {
        self.cursor.wait(if self.has_unrecorded() { time.min(RECORD_EVERY) } else { time }) && !self.has_failed()
    }

    /// Proposes a shard's messages together with a progress record, and now and then a progress record alone.
    fn publish(&self, engine: &mut Engine) {
        if !self.is_shard() || self.has_failed() {
            return;
        }
        let has_unrecorded = self.has_unrecorded();
        let pending = self.pending.lock();
        let is_due = pending.progress.is_some()
            || !pending.messages.is_empty()
            || has_unrecorded && pending.published.elapsed() >= RECORD_EVERY;
        drop(pending);
        if is_due {
            _ = engine.write_progress();
            engine.flush();
            self.propose();
        }
    }

    fn supply(&self, add_needs: &dyn Fn(&mut NeededStreams)) -> Result<Option<Arc<Snapshot>>> {
        // Otherwise each of a failed engine's queries would wait for a lost cell in turn.
        self.check()?;
        let mut needs = NeededStreams::default();
        add_needs(&mut needs);
        self.fetch(&needs)
    }

    fn results(&self) -> Option<Arc<dyn RunningQueries>> {
        Some(self.results.clone())
    }

    fn recorded_seq(&self, name: ObjectId) -> u64 {
        self.consensus.machine.lock().state.progress.entries.get(&name).map_or(0, |entry| entry.seq)
    }

    fn takes_bare_queries(&self) -> bool {
        !self.is_shard() && !self.has_failed()
    }

    /// Fails a shard's engine if a refresh found the cluster unavailable. Such an error must not become a named
    /// query's result.
    fn note_error(&self, error: &Error) {
        if self.is_shard() && error.is_unavailable() {
            self.fail();
        }
    }

    fn fail(&self) {
        self.has_failed.store(true, Ordering::Relaxed);
    }

    fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }
}

fn fallen_behind() -> Error {
    Code::ConfigurationLimitExceeded.error("the query has fallen too far behind the cluster's commits")
}
