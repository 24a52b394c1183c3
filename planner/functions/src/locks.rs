//! The locks that the sessions of one node wait for: advisory ones, and those of FOR UPDATE on a table's rows.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use parking_lot::{Condvar, Mutex};
use stardb_storage::{ObjectId, RowId};
use stardb_types::{Error, Result, Settings, bail};
use tokio_util::sync::CancellationToken;

use crate::blocking;

const MAX_LOCKS_OF_SESSION: usize = 1_000_000;
/// Each waiting statement takes a thread.
const MAX_WAITING: usize = 256;
/// A waiting statement looks this often for a cancel, a timeout and a deadlock.
const CHECK_TIME: Duration = Duration::from_millis(20);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum LockKey {
    Advisory(i64),
    AdvisoryPair(i64, i64),
    Row(ObjectId, RowId),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LockMode {
    pub is_shared: bool,
    pub ends_with_transaction: bool,
}

/// A session's hold on a key, which it may have taken several times.
struct Hold {
    session: i32,
    mode: LockMode,
    count: u64,
}

#[derive(Default)]
struct State {
    holds: HashMap<LockKey, Vec<Hold>>,
    keys_of_sessions: HashMap<i32, HashSet<LockKey>>,
    waiting: HashMap<i32, (LockKey, LockMode)>,
}

impl State {
    fn blockers(&self, session: i32, key: LockKey, mode: LockMode) -> impl Iterator<Item = i32> {
        let conflicts = move |hold: &&Hold| hold.session != session && !(hold.mode.is_shared && mode.is_shared);
        self.holds.get(&key).into_iter().flatten().filter(conflicts).map(|hold| hold.session)
    }

    fn is_deadlocked(&self, session: i32) -> bool {
        let mut visited = HashSet::default();
        let mut unvisited = vec![session];
        while let Some(waiter) = unvisited.pop() {
            if let Some((key, mode)) = self.waiting.get(&waiter) {
                unvisited.extend(self.blockers(waiter, *key, *mode).filter(|blocker| visited.insert(*blocker)));
            }
        }
        visited.contains(&session)
    }

    fn add(&mut self, session: i32, key: LockKey, mode: LockMode) -> Result<()> {
        let keys = self.keys_of_sessions.entry(session).or_default();
        if keys.len() >= MAX_LOCKS_OF_SESSION {
            bail!(ProgramLimitExceeded, "a session may hold at most {MAX_LOCKS_OF_SESSION} locks");
        }
        keys.insert(key);
        let holds = self.holds.entry(key).or_default();
        match holds.iter_mut().find(|hold| hold.session == session && hold.mode == mode) {
            Some(hold) => hold.count += 1,
            None => holds.push(Hold { session, mode, count: 1 }),
        }
        Ok(())
    }

    /// Drops the session's holds on a key that `ends` chooses.
    fn remove(&mut self, session: i32, key: LockKey, mut ends: impl FnMut(&mut Hold) -> bool) {
        let Some(holds) = self.holds.get_mut(&key) else { return };
        holds.retain_mut(|hold| hold.session != session || !ends(hold));
        if holds.iter().all(|hold| hold.session != session)
            && let Some(keys) = self.keys_of_sessions.get_mut(&session)
            && keys.remove(&key)
            && keys.is_empty()
        {
            self.keys_of_sessions.remove(&session);
        }
        if holds.is_empty() {
            self.holds.remove(&key);
        }
    }
}

#[derive(Default)]
pub struct Locks {
    state: Mutex<State>,
    released: Condvar,
    /// Spares every transaction the mutex while no lock is held.
    is_used: AtomicBool,
}

impl Locks {
    pub fn is_blocked(&self, session: i32, key: LockKey, mode: LockMode) -> bool {
        self.is_used.load(Ordering::Acquire) && self.state.lock().blockers(session, key, mode).next().is_some()
    }

    pub fn try_lock(&self, session: i32, key: LockKey, mode: LockMode) -> Result<bool> {
        self.take_if_free(&mut self.state.lock(), session, key, mode)
    }

    fn take_if_free(&self, state: &mut State, session: i32, key: LockKey, mode: LockMode) -> Result<bool> {
        if state.blockers(session, key, mode).next().is_some() {
            return Ok(false);
        }
        self.is_used.store(true, Ordering::Release);
        state.add(session, key, mode).map(|()| true)
    }

    pub fn lock(
        &self,
        session: i32,
        key: LockKey,
        mode: LockMode,
        settings: &Settings,
        cancel: &CancellationToken,
    ) -> Result<()> {
        if self.try_lock(session, key, mode)? {
            return Ok(());
        }
        let start = Instant::now();
        blocking(true, || {
            let mut state = self.state.lock();
            if state.waiting.len() >= MAX_WAITING {
                bail!(ConfigurationLimitExceeded, "at most {MAX_WAITING} statements may wait for locks");
            }
            state.waiting.insert(session, (key, mode));
            let mut wait = || {
                while !self.take_if_free(&mut state, session, key, mode)? {
                    if cancel.is_cancelled() {
                        return Err(Error::cancelled());
                    } else if state.is_deadlocked(session) {
                        bail!(DeadlockDetected, "deadlock detected");
                    } else if settings.lock_timeout().is_some_and(|most| start.elapsed().as_micros() >= most as u128) {
                        bail!(LockNotAvailable, "canceling statement due to lock timeout");
                    }
                    self.released.wait_for(&mut state, CHECK_TIME);
                }
                Ok(())
            };
            let outcome = wait();
            state.waiting.remove(&session);
            outcome
        })
    }

    /// Undoes one taking of a lock, and returns whether the session had it.
    pub fn unlock(&self, session: i32, key: LockKey, mode: LockMode) -> bool {
        let mut was_held = false;
        let mut state = self.state.lock();
        state.remove(session, key, |hold| {
            was_held |= hold.mode == mode;
            hold.count -= u64::from(hold.mode == mode);
            hold.count == 0
        });
        self.after_release(&state);
        was_held
    }

    /// Releases a session's locks of the modes that `ends` chooses.
    pub fn release(&self, session: i32, ends: impl Fn(LockMode) -> bool) {
        if self.is_used.load(Ordering::Acquire) {
            let mut state = self.state.lock();
            let Some(keys) = state.keys_of_sessions.get(&session).cloned() else { return };
            keys.into_iter().for_each(|key| state.remove(session, key, |hold| ends(hold.mode)));
            self.after_release(&state);
        }
    }

    fn after_release(&self, state: &State) {
        self.is_used.store(!state.holds.is_empty(), Ordering::Release);
        self.released.notify_all();
    }
}
