//! A subresult cache: for the keys of one input's changes, the combinations of the other inputs' rows that they join
//! with (A-Caching; Babu et al., 2005). It is added where most of the rows that a route visits lead nowhere, and dropped
//! when it is emptied more than it is used.

use foldhash::HashMap;
use stardb_functions::memory::ENTRY_BYTES;

use super::route::Effort;

/// A cache is tried where this many rows are visited for each change and combination.
const WASTE: usize = 4;
/// It may take this much, however small the synopses are.
const SMALL_BYTES: usize = 64 << 10;
/// The most reviews to pass before a cache that has not paid is tried again.
const MAX_REST: usize = 64;

/// For each combination, a slot for each input, and its count.
#[derive(Default)]
pub(super) struct Subresult {
    pub slots: Vec<u32>,
    pub counts: Vec<i64>,
}

impl Subresult {
    fn bytes(&self, keys: &[u8]) -> usize {
        2 * ENTRY_BYTES + keys.len() + 4 * self.slots.len() + 8 * self.counts.len()
    }
}

#[derive(Default)]
pub(super) struct Cache {
    results: HashMap<Box<[u8]>, Subresult>,
    pub bytes: usize,
    /// Since the last review.
    hits: usize,
    losses: usize,
}

impl Cache {
    pub fn get(&mut self, keys: &[u8]) -> Option<&Subresult> {
        self.results.get(keys).inspect(|_| self.hits += 1)
    }

    /// It may take half as much as the join's synopses.
    pub fn insert(&mut self, keys: &[u8], result: Subresult, synopsis_bytes: usize) {
        if self.bytes > SMALL_BYTES.max(synopsis_bytes / 2) {
            self.clear();
        }
        self.bytes += result.bytes(keys);
        self.results.insert(keys.into(), result);
    }

    pub fn remove(&mut self, keys: &[u8]) {
        if let Some(result) = self.results.remove(keys) {
            (self.bytes, self.losses) = (self.bytes - result.bytes(keys), self.losses + 1);
        }
    }

    pub fn clear(&mut self) {
        if self.bytes > 0 {
            (self.bytes, self.losses) = (0, self.losses + std::mem::take(&mut self.results).len());
        }
    }

    pub fn keys(&self) -> usize {
        self.results.len()
    }
}

#[derive(Default)]
pub(super) struct Caching {
    pub cache: Option<Cache>,
    /// How many caches have been dropped, and the reviews to pass before the next.
    pub dropped: usize,
    rest: usize,
}

impl Caching {
    pub fn review(&mut self, effort: Effort) {
        match &mut self.cache {
            Some(cache) if cache.losses > cache.hits => self.give_up(),
            Some(cache) => (cache.hits, cache.losses) = (0, 0),
            None if self.rest > 0 => self.rest -= 1,
            None => self.cache = (effort.visits > WASTE * (effort.changes + effort.combinations)).then(Cache::default),
        }
    }

    pub fn give_up(&mut self) {
        if self.cache.take().is_some() {
            self.dropped += 1;
            self.rest = MAX_REST.min(1 << self.dropped.min(16));
        }
    }
}
