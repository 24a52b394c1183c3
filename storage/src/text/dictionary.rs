//! Numbers distinct strings in order of first appearance.

use std::hash::BuildHasher;
use std::sync::{LazyLock, OnceLock};

use foldhash::HashMap;
use foldhash::fast::RandomState;
use hashbrown::HashTable;

static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);

#[derive(Debug, Default, Clone)]
pub(crate) struct Dictionary {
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

    #[inline]
    pub fn get(&self, id: u32) -> &str {
        entry(&self.text, &self.ends, id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        (0..self.len() as u32).map(|id| self.get(id))
    }

    /// Of values that are known to differ.
    pub fn of_distinct<'a>(values: impl Iterator<Item = &'a str>) -> Self {
        let mut dictionary = Self::default();
        values.for_each(|value| _ = dictionary.push(value));
        dictionary.text.shrink_to_fit();
        dictionary.ends.shrink_to_fit();
        dictionary
    }

    pub fn ids(&self) -> &HashTable<u32> {
        self.ids.get_or_init(|| {
            let (mut ids, hash) = (HashTable::with_capacity(self.len()), |id: &u32| HASHER.hash_one(self.get(*id)));
            (0..self.len() as u32).for_each(|id| _ = ids.insert_unique(hash(&id), id, hash));
            ids
        })
    }

    #[inline]
    pub fn find(&self, value: &str) -> Option<u32> {
        self.ids().find(HASHER.hash_one(value), |id| self.get(*id) == value).copied()
    }

    #[inline]
    pub fn intern(&mut self, value: &str) -> u32 {
        self.find(value).unwrap_or_else(|| self.add(value))
    }

    /// Numbers a value without making it findable.
    fn push(&mut self, value: &str) -> u32 {
        self.text.push_str(value);
        self.ends.push(self.text.len() as u32);
        self.ends.len() as u32 - 1
    }

    fn add(&mut self, value: &str) -> u32 {
        let (id, Self { text, ends, ids }) = (self.push(value), self);
        if let Some(ids) = ids.get_mut() {
            ids.insert_unique(HASHER.hash_one(value), id, |id| HASHER.hash_one(entry(text, ends, *id)));
        }
        id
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

/// Builds a dictionary from many values, finding the short ones without reading its text.
///
/// A value's key is its bytes with their count in the top byte if there are one to seven, and
/// otherwise its id.
pub(crate) struct Interner {
    dictionary: Dictionary,
    short: HashMap<u64, u32>,
}

impl Default for Interner {
    fn default() -> Self {
        Self::with_capacity(0)
    }
}

impl Interner {
    pub fn with_capacity(values: usize) -> Self {
        Self {
            // Its table has only the long values.
            dictionary: Dictionary { ids: HashTable::new().into(), ..Dictionary::default() },
            short: HashMap::with_capacity_and_hasher(values, RandomState::default()),
        }
    }

    pub fn len(&self) -> usize {
        self.dictionary.len()
    }

    #[inline]
    pub fn intern(&mut self, value: &str) -> u32 {
        let key = self.key(value.as_bytes());
        self.id(key)
    }

    /// The key of some UTF-8, from reads that may overlap.
    #[inline]
    pub fn key(&mut self, bytes: &[u8]) -> u64 {
        let length = bytes.len();
        let byte = |position: usize| u64::from(bytes[position]) << (8 * position);
        let four = |bytes: &[u8; 4]| u64::from(u32::from_le_bytes(*bytes));
        let content = match (length, bytes.first_chunk().zip(bytes.last_chunk())) {
            (1..4, _) => byte(0) | byte(length / 2) | byte(length - 1),
            (4..8, Some((first, last))) => four(first) | four(last) << (8 * (length - 4)),
            _ => return self.dictionary.intern(str::from_utf8(bytes).unwrap_or_default()).into(),
        };
        content | (length as u64) << 56
    }

    /// The key of the first bytes of some, in one read if enough follow them.
    #[inline]
    pub fn padded_key(&mut self, bytes: &[u8], length: usize) -> u64 {
        match (length, bytes.first_chunk()) {
            (1..8, Some(eight)) => u64::from_le_bytes(*eight) & !(u64::MAX << (8 * length)) | (length as u64) << 56,
            _ => self.key(&bytes[..length]),
        }
    }

    #[inline]
    pub fn id(&mut self, key: u64) -> u32 {
        if key >> 56 == 0 {
            return key as u32;
        }
        match self.short.get(&key) {
            Some(id) => *id,
            None => self.add_short(key),
        }
    }

    #[inline(never)]
    fn add_short(&mut self, key: u64) -> u32 {
        let id = self.dictionary.push(str::from_utf8(&key.to_le_bytes()[..(key >> 56) as usize]).unwrap_or_default());
        self.short.insert(key, id);
        id
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.dictionary.iter()
    }
}

impl From<Interner> for Dictionary {
    fn from(interner: Interner) -> Self {
        let Self { mut text, mut ends, .. } = interner.dictionary;
        text.shrink_to_fit();
        ends.shrink_to_fit();

        Self { text, ends, ids: OnceLock::new() }
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn the_interner_numbers_as_the_dictionary_does() {
        let (mut random, mut fast, mut naive) = (StdRng::seed_from_u64(2), Interner::default(), Dictionary::default());
        for _ in 0..20_000 {
            let value: String =
                (0..random.random_range(0..10)).map(|_| *['a', 'c', '\0', 'é'].choose(&mut random).unwrap()).collect();
            assert_eq!(fast.intern(&value), naive.intern(&value), "{value:?}");
        }
    }
}
