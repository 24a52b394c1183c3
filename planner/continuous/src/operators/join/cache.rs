//! A subresult cache: for the keys of one input's changes, the combinations of the other inputs' rows that they join
//! with (A-Caching; Babu et al., 2005). A cache is added where most of the rows that a route visits lead to no result,
//! and dropped when it has more evictions than hits.

use foldhash::HashMap;
use stardb_functions::memory::ENTRY_BYTES;

use super::route::ProbeCost;

/// A cache is tried where this many rows are visited for each change and combination.
const WASTE: usize = 4;
/// A cache may take this much, however small the synopses are.
const SMALL_BYTES: usize = 64 << 10;
/// The most reviews to skip before a cache that did not pay off is tried again.
const MAX_BACKOFF: usize = 64;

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
    /// Hits and evictions since the last review.
    hits: usize,
    evictions: usize,
}

impl Cache {
    pub fn get(&mut self, keys: &[u8]) -> Option<&Subresult> {
        let result = self.results.get(keys)?;
        self.hits += 1;
        Some(result)
    }

    /// Clears the cache first if it has outgrown half the size of the join's synopses.
    pub fn insert(&mut self, keys: &[u8], result: Subresult, synopsis_bytes: usize) {
        if self.bytes > SMALL_BYTES.max(synopsis_bytes / 2) {
            self.clear();
        }
        self.bytes += result.bytes(keys);
        self.results.insert(keys.into(), result);
    }

    pub fn remove(&mut self, keys: &[u8]) {
        if let Some(result) = self.results.remove(keys) {
            self.bytes -= result.bytes(keys);
            self.evictions += 1;
        }
    }

    pub fn clear(&mut self) {
        if self.bytes > 0 {
            self.bytes = 0;
            self.evictions += self.results.len();
            self.results = HashMap::default();
        }
    }

    pub fn keys(&self) -> usize {
        self.results.len()
    }
}

/// Decides whether an input has a cache.
#[derive(Default)]
pub(super) struct CachePolicy {
    pub cache: Option<Cache>,
    /// How many caches have been dropped.
    pub dropped: usize,
    /// The reviews to skip before another cache is tried.
    backoff: usize,
}

impl CachePolicy {
    pub fn review(&mut self, cost: ProbeCost) {
        match &mut self.cache {
            Some(cache) if cache.evictions > cache.hits => self.drop_cache(),
            Some(cache) => {
                cache.hits = 0;
                cache.evictions = 0;
            }
            None if self.backoff > 0 => self.backoff -= 1,
            None => self.cache = (cost.visits > WASTE * (cost.changes + cost.combinations)).then(Cache::default),
        }
    }

    pub fn drop_cache(&mut self) {
        if self.cache.take().is_some() {
            self.dropped += 1;
            self.backoff = MAX_BACKOFF.min(1 << self.dropped.min(16));
        }
    }
}
