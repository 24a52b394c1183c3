//! Numbers distinct strings in order of first appearance.

use std::hash::BuildHasher;
use std::sync::LazyLock;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);

#[derive(Debug, Default, Clone)]
pub(crate) struct Dictionary {
    text: String,
    ends: Vec<u32>,
    ids: HashTable<u32>,
}

fn entry<'a>(text: &'a str, ends: &[u32], id: u32) -> &'a str {
    let start = id.checked_sub(1).map_or(0, |before| ends[before as usize]);
    &text[start as usize..ends[id as usize] as usize]
}

impl Dictionary {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn get(&self, id: u32) -> &str {
        entry(&self.text, &self.ends, id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        (0..self.len() as u32).map(|id| self.get(id))
    }

    pub fn find(&self, value: &str) -> Option<u32> {
        self.ids.find(HASHER.hash_one(value), |id| self.get(*id) == value).copied()
    }

    #[inline]
    pub fn intern(&mut self, value: &str) -> u32 {
        self.find(value).unwrap_or_else(|| self.add(value))
    }

    fn add(&mut self, value: &str) -> u32 {
        let Self { text, ends, ids } = self;
        let id = ends.len() as u32;
        text.push_str(value);
        ends.push(text.len() as u32);
        let rehash = |id: &u32| HASHER.hash_one(entry(text, ends, *id));
        ids.insert_unique(HASHER.hash_one(value), id, rehash);
        id
    }

    pub fn bytes(&self) -> usize {
        self.text.capacity() + 4 * self.ends.capacity() + self.ids.allocation_size()
    }
}
