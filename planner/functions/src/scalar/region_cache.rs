//! The regions that have been prepared lately, by their geometry values.

use std::sync::{Arc, LazyLock};

use hashbrown::HashTable;
use parking_lot::Mutex;
use stardb_storage::space::{Predicate, Region, read_point};
use stardb_types::Result;
use xxhash_rust::xxh3::xxh3_64;

const MAX_BYTES: usize = 64 << 20;
const HASHED_BYTES: usize = 512;

struct Entry {
    region: Arc<Region>,
    /// Whether it has been asked for since the last [`forget_unused_regions`].
    is_used: bool,
}

#[derive(Default)]
struct Cache {
    /// The latest region of each value.
    entries: HashTable<Entry>,
    bytes: usize,
}

static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);

impl Cache {
    fn retain(&mut self, stays: impl FnMut(&mut Entry) -> bool) {
        self.entries.retain(stays);
        self.bytes = self.entries.iter().map(|entry| entry.region.bytes()).sum();
    }
}

/// A large shape is looked up again for each row, so only its first and last bytes are hashed.
fn hash(value: &[u8]) -> u64 {
    let ends = value.len().min(HASHED_BYTES);
    xxh3_64(&value[..ends]) ^ xxh3_64(&value[value.len() - ends..]).wrapping_add(value.len() as u64).rotate_left(17)
}

/// The prepared region for a geometry value.
pub fn prepared(value: &[u8], predicate: Predicate) -> Result<Arc<Region>> {
    if read_point(value).is_some() {
        return Ok(Arc::new(Region::new(value, predicate)?));
    }
    if let Some(entry) = CACHE.lock().entries.find_mut(hash(value), |entry| entry.region.source() == (value, predicate))
    {
        entry.is_used = true;
        return Ok(entry.region.clone());
    }
    let region = Arc::new(Region::new(value, predicate)?);
    let mut cache = CACHE.lock();
    if cache.bytes > MAX_BYTES {
        // Dropping some at random keeps most of a set of shapes that is a little too large.
        cache.retain(|_| rand::random_ratio(7, 8));
    }
    cache.bytes += region.bytes();
    cache
        .entries
        .entry(hash(value), |known| known.region.source().0 == value, |known| hash(known.region.source().0))
        .insert(Entry { region: region.clone(), is_used: true });
    Ok(region)
}

/// Drops the regions that nothing holds, and that have not been asked for since the last call.
pub fn forget_unused_regions() {
    CACHE.lock().retain(|entry| std::mem::take(&mut entry.is_used) || Arc::strong_count(&entry.region) > 1);
}
