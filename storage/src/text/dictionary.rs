//! Numbers distinct strings in order of first appearance.

use std::hash::BuildHasher;
use std::sync::{LazyLock, OnceLock};

use crate::Result;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use std::ops::Range;

static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);

#[derive(Debug, Default, Clone)]
pub struct Dictionary {
    text: String,
    ends: Vec<u32>,
    /// Built when it is first needed, which it never is in a dictionary that is only passed on.
    ids: OnceLock<HashTable<u32>>,
}

#[inline]
fn entry<'a>(text: &'a str, ends: &[u32], id: u32) -> &'a str {
    let start = id.checked_sub(1).map_or(0, |before| ends[before as usize]);
    &text[start as usize..ends[id as usize] as usize]
}

impl Dictionary {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    #[inline]
    pub fn get(&self, id: u32) -> &str {
        entry(&self.text, &self.ends, id)
    }

    /// The bytes from a value on, and the value's length. A caller can so copy a short value at a fixed size.
    #[inline]
    pub(super) fn bytes_from(&self, id: u32) -> (&[u8], usize) {
        let start = id.checked_sub(1).map_or(0, |before| self.ends[before as usize]) as usize;
        (&self.text.as_bytes()[start..], self.ends[id as usize] as usize - start)
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        (0..self.len() as u32).map(|id| self.get(id))
    }

    /// A dictionary of values that are known to be distinct.
    pub fn of_distinct<'a>(values: impl Iterator<Item = &'a str>) -> Self {
        let mut dictionary = Self::default();
        values.for_each(|value| _ = dictionary.push(value));
        dictionary.packed()
    }

    /// Frees the spare capacity, and drops the hash table, which may lack the values that were pushed.
    pub(super) fn packed(mut self) -> Self {
        self.text.shrink_to_fit();
        self.ends.shrink_to_fit();
        Self { ids: OnceLock::new(), ..self }
    }

    pub fn ids(&self) -> &HashTable<u32> {
        self.ids.get_or_init(|| {
            let mut ids = HashTable::with_capacity(self.len());
            let hash = |id: &u32| HASHER.hash_one(self.get(*id));
            (0..self.len() as u32).for_each(|id| _ = ids.insert_unique(hash(&id), id, hash));
            ids
        })
    }

    #[inline]
    pub fn find(&self, value: &str) -> Option<u32> {
        self.ids().find(HASHER.hash_one(value), |id| self.get(*id) == value).copied()
    }

    /// The ids of the values that have a fragment in them, ascending.
    pub(crate) fn ids_containing(&self, fragment: &str) -> Vec<u32> {
        let finder = memchr::memmem::Finder::new(fragment);
        let mut ids = Vec::new();
        let mut start = 0;
        while let Some(found) = finder.find(&self.text.as_bytes()[start..]).map(|offset| start + offset) {
            let id = self.ends.partition_point(|end| *end as usize <= found);
            let Some(end) = self.ends.get(id) else { break };
            start = *end as usize;
            ids.extend((found + fragment.len() <= start).then_some(id as u32));
        }
        ids
    }

    #[inline]
    pub fn intern(&mut self, value: &str) -> u32 {
        self.find(value).unwrap_or_else(|| self.add(value))
    }

    /// Numbers a value without making it findable.
    pub(super) fn push(&mut self, value: &str) -> u32 {
        self.text.push_str(value);
        self.ends.push(self.text.len() as u32);
        self.ends.len() as u32 - 1
    }

    fn add(&mut self, value: &str) -> u32 {
        let id = self.push(value);
        let Self { text, ends, ids } = self;
        if let Some(ids) = ids.get_mut() {
            ids.insert_unique(HASHER.hash_one(value), id, |id| HASHER.hash_one(entry(text, ends, *id)));
        }
        id
    }

    /// The number of values, where each ends, and their text. The numbers take four bytes each.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let numbers = std::iter::once(self.len() as u32).chain(self.ends.iter().copied());
        numbers.flat_map(u32::to_le_bytes).chain(self.text.bytes()).collect()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (count, rest) = bytes.split_first_chunk()?;
        let (ends, text) = rest.split_at_checked(4 * u32::from_le_bytes(*count) as usize)?;
        let ends: Vec<_> = ends.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        let text = str::from_utf8(text).ok()?.to_owned();
        let is_valid = ends.is_sorted() && ends.iter().all(|end| text.is_char_boundary(*end as usize));
        is_valid.then(|| Self { text, ends, ids: OnceLock::new() })
    }

    /// One value of an encoded dictionary of `count` values, of which `read` gives ranges.
    pub(crate) fn read_one(id: usize, count: usize, read: impl Fn(Range<usize>) -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let [before, end]: [u32; 2] = bincode::deserialize(&read(4 * id..4 * id + 8)?)?;
        let text = 4 + 4 * count;
        read(text + if id == 0 { 0 } else { before as usize }..text + end as usize)
    }

    pub fn bytes(&self) -> usize {
        self.text.capacity()
            + 4 * self.ends.capacity()
            + self.ids.get().map_or(8 * self.len(), HashTable::allocation_size)
    }
}

impl<'a> FromIterator<&'a str> for Dictionary {
    fn from_iter<I: IntoIterator<Item = &'a str>>(values: I) -> Self {
        let mut dictionary = Self::default();
        values.into_iter().for_each(|value| _ = dictionary.intern(value));
        dictionary
    }
}
