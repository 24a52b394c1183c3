//! Builds a dictionary from many values, finding the short ones without reading its text.
//!
//! A value's key is its bytes with their count in the top byte if there are one to seven, and
//! otherwise its id.

use std::hash::BuildHasher;
use std::hint::select_unpredictable;

use foldhash::fast::RandomState;

use super::Dictionary;

const BATCH: usize = 512;

/// The table has at least this many places for each value.
const SPARSENESS: usize = 2;
const EMPTY: u32 = u32::MAX;

pub(crate) struct Interner {
    /// Holds all values, but its hash table has only the long ones.
    dictionary: Dictionary,
    /// The key of each id.
    keys: Vec<u64>,
    /// The ids of the short values, by open addressing. It holds no keys, so that it stays in the cache.
    places: Vec<u32>,
    hasher: RandomState,
}

fn places_for(values: usize) -> Vec<u32> {
    vec![EMPTY; (SPARSENESS * values.max(4)).next_power_of_two()]
}

impl Interner {
    pub fn with_capacity(values: usize) -> Self {
        let dictionary = Dictionary::default();
        dictionary.ids();
        Self {
            dictionary,
            keys: Vec::with_capacity(values),
            places: places_for(values),
            hasher: RandomState::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.keys.len()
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
            _ => return self.long_key(bytes),
        };
        content | (length as u64) << 56
    }

    fn long_key(&mut self, bytes: &[u8]) -> u64 {
        let key = self.dictionary.intern(str::from_utf8(bytes).unwrap_or_default()).into();
        self.keys.resize(self.dictionary.len(), key);
        key
    }

    /// The key of the first `length` of `bytes`, in one read if at least eight bytes are there.
    #[inline]
    pub fn padded_key(&mut self, bytes: &[u8], length: usize) -> u64 {
        match (length, bytes.first_chunk()) {
            (1..8, Some(eight)) => u64::from_le_bytes(*eight) & !(u64::MAX << (8 * length)) | (length as u64) << 56,
            _ => self.key(&bytes[..length]),
        }
    }

    /// Appends the ids of some keys. The first pass has no branch, so its cache misses overlap.
    pub fn append_ids(&mut self, keys: &[u64], ids: &mut Vec<u32>) {
        for keys in keys.chunks(BATCH) {
            let start = ids.len();
            let mut others = [0_u16; BATCH];
            let mut count = 0;
            let likely = |key: &u64| select_unpredictable(key >> 56 == 0, *key as u32, self.places[self.home(*key)]);
            ids.extend(keys.iter().map(likely));
            for ((position, key), id) in (0..).zip(keys).zip(&ids[start..]) {
                others[count % BATCH] = position;
                let last = self.keys.len().saturating_sub(1);
                count += usize::from((self.keys.get(last.min(*id as usize)) != Some(key)) | (*id == EMPTY));
            }
            others[..count].iter().for_each(|other| ids[start + *other as usize] = self.id(keys[*other as usize]));
        }
    }

    #[inline]
    fn home(&self, key: u64) -> usize {
        self.hasher.hash_one(key) as usize & (self.places.len() - 1)
    }

    /// The place that has a short key's id, or the empty one where it belongs.
    #[inline]
    fn place(&self, key: u64) -> usize {
        let mut place = self.home(key);
        while self.keys.get(self.places[place] as usize).is_some_and(|other| *other != key) {
            place = (place + 1) & (self.places.len() - 1);
        }
        place
    }

    #[inline]
    fn id(&mut self, key: u64) -> u32 {
        if key >> 56 == 0 {
            return key as u32;
        }
        let place = self.place(key);
        if self.places[place] == EMPTY { self.add_short(key, place) } else { self.places[place] }
    }

    #[inline(never)]
    fn add_short(&mut self, key: u64, place: usize) -> u32 {
        let id = self.dictionary.push(str::from_utf8(&key.to_le_bytes()[..(key >> 56) as usize]).unwrap_or_default());
        self.keys.push(key);
        self.places[place] = id;
        if self.len() * SPARSENESS > self.places.len() {
            self.places = places_for(self.len());
            for (key, id) in self.keys.iter().zip(0..).filter(|(key, _)| **key >> 56 > 0) {
                let place = self.place(*key);
                self.places[place] = id;
            }
        }
        id
    }

    /// Adds the values of another interner, and returns their ids here.
    pub fn absorb(&mut self, other: &Self) -> Vec<u32> {
        let own =
            |key: &u64| if key >> 56 == 0 { self.long_key(other.dictionary.get(*key as u32).as_bytes()) } else { *key };
        let keys: Vec<_> = other.keys.iter().map(own).collect();
        let mut ids = Vec::with_capacity(other.len());
        self.append_ids(&keys, &mut ids);
        ids
    }

    /// The values so far. Only [`Dictionary::get`] works on them.
    pub fn dictionary(&self) -> &Dictionary {
        &self.dictionary
    }

    pub fn into_dictionary(self) -> Dictionary {
        self.dictionary.packed()
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn the_interner_numbers_as_the_dictionary_does() {
        let mut random = StdRng::seed_from_u64(2);
        let mut fast = Interner::with_capacity(0);
        let mut naive = Dictionary::default();
        for _ in 0..20_000 {
            let value: String =
                (0..random.random_range(0..10)).map(|_| *['a', 'c', '\0', 'é'].choose(&mut random).unwrap()).collect();
            assert_eq!(fast.intern(&value), naive.intern(&value), "{value:?}");
        }
        let mut other = Interner::with_capacity(0);
        let mut ids = Vec::new();
        let values: Vec<_> = naive.iter().step_by(3).chain(["new", "a new long one"]).collect();
        let values = values.repeat(3);
        let keys: Vec<_> = values.iter().map(|value| other.key(value.as_bytes())).collect();
        other.append_ids(&keys, &mut ids);
        let new_ids = fast.absorb(&other);
        let dictionary = fast.into_dictionary();
        assert_eq!(dictionary.len(), naive.len() + 2);
        assert_eq!(ids.iter().map(|id| dictionary.get(new_ids[*id as usize])).collect::<Vec<_>>(), values);
    }
}
