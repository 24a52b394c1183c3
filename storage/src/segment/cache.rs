//! Keeps the parts of the segments that have files within a memory budget.
//!
//! The parts that were used longest ago leave first. A part that is read takes another's place only if that has not
//! been used since the reader's own last use. So one large scan displaces nothing, and a scan that is repeated keeps a
//! steady share in memory.

use std::sync::Weak;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The list of what to evict next is made anew at least this often while it is in use.
const LIST_LASTS: Duration = Duration::from_millis(100);

/// Something that has entries in the cache.
pub(super) trait Cached: Send + Sync {
    /// The tick of each entry's last use, and its number.
    fn entries(&self) -> Vec<(u64, usize)>;

    /// Drops an entry unless it has been used since a tick, and returns the bytes that this frees.
    fn evict(&self, entry: usize, used: u64) -> usize;
}

#[derive(Debug, Default)]
struct Owners {
    all: Vec<Weak<dyn Cached>>,
    /// Entries with their last uses and their owners, the next to be evicted last.
    victims: Vec<(u64, usize, Weak<dyn Cached>)>,
    listed: Option<Instant>,
}

impl Owners {
    fn list_victims(&mut self) {
        self.all.retain(|owner| owner.strong_count() > 0);
        self.victims.clear();
        for owner in &self.all {
            let entries = owner.upgrade().map(|owner| owner.entries()).unwrap_or_default();
            self.victims.extend(entries.into_iter().map(|(used, entry)| (used, entry, owner.clone())));
        }
        self.victims.sort_unstable_by_key(|(used, ..)| std::cmp::Reverse(*used));
        self.listed = Some(Instant::now());
    }
}

#[derive(Debug)]
pub(crate) struct SegmentCache {
    max_budget: usize,
    budget: AtomicUsize,
    /// What tables, views and the head take of the budget. They cannot be evicted.
    pinned: AtomicUsize,
    used: AtomicUsize,
    /// Counts the uses of entries.
    ticks: AtomicU64,
    owners: Mutex<Owners>,
}

impl SegmentCache {
    pub fn new(budget: usize) -> Self {
        Self {
            max_budget: budget,
            budget: AtomicUsize::new(budget),
            pinned: AtomicUsize::new(0),
            used: AtomicUsize::new(0),
            ticks: AtomicU64::new(1),
            owners: Mutex::default(),
        }
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        self.pinned.load(Ordering::Relaxed) + self.used.load(Ordering::Relaxed) + bytes
            <= self.budget.load(Ordering::Relaxed)
    }

    pub fn resize(&self, bytes: isize) {
        let budget = self.budget.load(Ordering::Relaxed).saturating_add_signed(bytes);
        self.budget.store(budget.clamp(self.max_budget / 5, self.max_budget), Ordering::Relaxed);
        self.make_room(0, u64::MAX);
    }

    pub fn set_pinned(&self, bytes: usize) {
        self.pinned.store(bytes, Ordering::Relaxed);
        self.make_room(0, u64::MAX);
    }

    pub(super) fn tick(&self) -> u64 {
        self.ticks.fetch_add(1, Ordering::Relaxed)
    }

    /// Takes in an owner that holds some bytes already.
    pub(super) fn add(&self, owner: Weak<dyn Cached>, bytes: usize) {
        let mut owners = self.owners.lock();
        if owners.all.len() == owners.all.capacity() {
            owners.all.retain(|owner| owner.strong_count() > 0);
        }
        owners.all.push(owner);
        self.used.fetch_add(bytes, Ordering::Relaxed);
        drop(owners);
        self.make_room(0, u64::MAX);
    }

    /// Charges `bytes` to the cache, unless that would evict what has been used since a tick. Returns whether they fit.
    pub(super) fn admit(&self, bytes: usize, unused_since: u64) -> bool {
        let fits = bytes <= self.max_budget && self.make_room(bytes, unused_since);
        self.used.fetch_add(if fits { bytes } else { 0 }, Ordering::Relaxed);
        fits
    }

    pub(super) fn release(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Ordering::Relaxed);
    }

    fn make_room(&self, bytes: usize, unused_since: u64) -> bool {
        if self.has_room(bytes) {
            return true;
        }
        let mut owners = self.owners.lock();
        let mut is_fresh = false;
        while !self.has_room(bytes) {
            let is_stale = owners.victims.is_empty() || owners.listed.is_none_or(|time| time.elapsed() > LIST_LASTS);
            if is_stale && !std::mem::replace(&mut is_fresh, true) {
                owners.list_victims();
            }
            let Some((used, entry, owner)) = owners.victims.pop_if(|(used, ..)| *used < unused_since) else {
                return false;
            };
            self.release(owner.upgrade().map_or(0, |owner| owner.evict(entry, used)));
        }
        true
    }
}
