//! Numbers integers, pairs and values from zero in the order of their first appearance, so that states can sit in
//! arrays.

use std::hash::BuildHasher;

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array, new_empty_array};
use arrow::buffer::NullBuffer;
use arrow::compute::{SortOptions, concat, sort_to_indices, take};
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use foldhash::HashMap;
use foldhash::fast::RandomState;
use hashbrown::HashTable;

use crate::rank::{extent, has_ranks, ranks};
use crate::{Result, Type, canonical_values};

/// The number of what has not appeared.
pub const UNSEEN: u32 = u32::MAX;
/// A table with a place for every integer in a range has at most this many places.
const MAX_TABLE: u64 = 1 << 22;
/// About what an entry of a hash table takes besides its key.
const ENTRY_BYTES: usize = 32;

/// A number for each of some rows.
#[derive(Debug)]
pub(crate) enum Ids {
    Same { id: u32, rows: usize },
    Each(Vec<u32>),
}

impl Ids {
    pub fn into_vec(self) -> Vec<u32> {
        match self {
            Self::Same { id, rows } => vec![id; rows],
            Self::Each(ids) => ids,
        }
    }
}

/// Integers that lie close together are looked up in a table, and others by their hashes.
#[derive(Debug, Default)]
pub(super) struct Numbering {
    /// The integer that has each number. NULL's has any.
    keys: Vec<i64>,
    null: Option<u32>,
    /// The number of `base` and of each integer after it. While it is empty, `hashed` is in use.
    table: Vec<u32>,
    base: i64,
    hashed: HashMap<i64, u32>,
    extent: Option<(i64, i64)>,
    lookups: u64,
}

impl Numbering {
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.keys[..]) + size_of_val(&self.table[..]) + ENTRY_BYTES * self.hashed.len()
    }

    /// Chooses between the table and hashing, and makes room for some keys.
    fn prepare(&mut self, keys: &[i64]) {
        let (least, greatest) = extent(keys);
        let (least, greatest) =
            self.extent.map_or((least, greatest), |(low, high)| (low.min(least), high.max(greatest)));
        self.extent = Some((least, greatest));
        self.lookups += keys.len() as u64;
        let had_table = !self.table.is_empty();
        if had_table && least >= self.base && greatest.abs_diff(self.base) < self.table.len() as u64 {
            return;
        }
        // The two thresholds keep it from going back and forth.
        let span = greatest.abs_diff(least);
        let wants_table = span < MAX_TABLE && span < (self.lookups + 16) * if had_table { 64 } else { 16 };
        let known = self.keys.iter().copied().zip(0..).filter(|(_, id)| Some(*id) != self.null);
        if wants_table {
            let spare = span as i64 / 4 + 16;
            self.base = least.saturating_sub(spare);
            self.table = vec![UNSEEN; greatest.abs_diff(self.base) as usize + spare as usize];
            self.hashed = HashMap::default();
            known.for_each(|(key, id)| self.table[key.abs_diff(self.base) as usize] = id);
        } else if had_table || self.hashed.is_empty() {
            self.table = Vec::new();
            self.hashed = known.collect();
        }
    }

    /// The number of each key. The position of each that is new is added to `firsts`.
    pub fn number(&mut self, keys: &[i64], nulls: Option<&NullBuffer>, firsts: &mut Vec<u32>) -> Vec<u32> {
        if keys.is_empty() {
            return Vec::new();
        }
        self.prepare(keys);
        let nulls = nulls.filter(|nulls| nulls.null_count() > 0);
        let mut ids = if nulls.is_none() { self.find(keys) } else { vec![UNSEEN; keys.len()] };
        if !ids.contains(&UNSEEN) {
            return ids;
        }
        for (position, id) in ids.iter_mut().enumerate().filter(|(_, id)| **id == UNSEEN) {
            let key = keys[position];
            let known = match self.table.is_empty() {
                _ if nulls.is_some_and(|nulls| nulls.is_null(position)) => self.null.get_or_insert(UNSEEN),
                false => &mut self.table[key.wrapping_sub(self.base) as usize],
                true => self.hashed.entry(key).or_insert(UNSEEN),
            };
            if *known == UNSEEN {
                *known = self.keys.len() as u32;
                self.keys.push(key);
                firsts.push(position as u32);
            }
            *id = *known;
        }
        ids
    }

    /// The number of each key, or [`UNSEEN`].
    fn find(&self, keys: &[i64]) -> Vec<u32> {
        if !self.table.is_empty() {
            let id = |key: &i64| self.table.get(key.wrapping_sub(self.base) as usize).copied().unwrap_or(UNSEEN);
            return keys.iter().map(id).collect();
        }
        // Rows are in the order of their places, so the same few cells of a grid come again and again.
        let look_up = |key: i64| (key, self.hashed.get(&key).copied().unwrap_or(UNSEEN));
        let mut recent = [look_up(0); 256];
        let id = |key: &i64| {
            let entry = &mut recent[((*key as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as usize];
            if entry.0 != *key {
                *entry = look_up(*key);
            }
            entry.1
        };
        keys.iter().map(id).collect()
    }
}

/// Numbers pairs of numbers.
#[derive(Debug, Default)]
pub(super) struct PairNumbering {
    numbering: Numbering,
    /// How many of a key's low bits hold the second number.
    bits: u32,
}

impl PairNumbering {
    pub fn len(&self) -> usize {
        self.numbering.len()
    }

    pub fn bytes(&self) -> usize {
        self.numbering.bytes()
    }

    pub fn pair(&self, id: u32) -> (u32, u32) {
        let key = self.numbering.keys[id as usize];
        ((key >> self.bits) as u32, (key & ((1 << self.bits) - 1)) as u32)
    }

    /// All of `second` are below `limit`.
    pub fn number(&mut self, first: Ids, second: Ids, limit: usize) -> Ids {
        let bits = limit.next_power_of_two().ilog2().max(self.bits);
        let key = |first: u32, second: u32| i64::from(first) << bits | i64::from(second);
        if bits > self.bits {
            let pairs = (0..self.len() as u32).map(|id| self.pair(id));
            let keys = Vec::from_iter(pairs.map(|(first, second)| key(first, second)));
            self.numbering = Numbering { lookups: self.numbering.lookups, ..Numbering::default() };
            self.numbering.number(&keys, None, &mut Vec::new());
            self.bits = bits;
        }
        let mut number = |keys: &[i64]| self.numbering.number(keys, None, &mut Vec::new());
        if let (Ids::Same { id: first, rows }, Ids::Same { id: second, .. }) = (&first, &second) {
            return Ids::Same { id: number(&[key(*first, *second)])[0], rows: *rows };
        }
        let pairs = first.into_vec().into_iter().zip(second.into_vec());
        Ids::Each(number(&Vec::from_iter(pairs.map(|(first, second)| key(first, second)))))
    }
}

/// Numbers strings of bytes, which it keeps one after another.
#[derive(Debug, Default)]
struct BytesNumbering {
    bytes: Vec<u8>,
    ends: Vec<usize>,
    /// A part of each string's hash, so that growing reads no string, and its number.
    table: HashTable<(u32, u32)>,
    hasher: RandomState,
}

/// The table takes its tags from the high bits, and its places from the low ones.
fn widened(hash: u32) -> u64 {
    u64::from(hash).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

impl BytesNumbering {
    #[inline]
    fn find(&self, key: &[u8]) -> Result<u32, u32> {
        let hash = self.hasher.hash_one(key) as u32;
        let bytes_of = |id: usize| &self.bytes[id.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[id]];
        let found = self.table.find(widened(hash), |(own, id)| *own == hash && bytes_of(*id as usize) == key);
        found.map(|(_, id)| *id).ok_or(hash)
    }

    /// Adds a key that [`Self::find`] has given the hash of.
    fn add(&mut self, key: &[u8], hash: u32) -> u32 {
        let id = self.ends.len() as u32;
        self.bytes.extend_from_slice(key);
        self.ends.push(self.bytes.len());
        self.table.insert_unique(widened(hash), (hash, id), |(hash, _)| widened(*hash));
        id
    }
}

#[derive(Debug)]
enum ValueKeys {
    Ranks(Numbering),
    Encoded(RowConverter, BytesNumbering),
}

/// Maps bytes that differ as the values do.
fn map_encoded(converter: &RowConverter, values: &ArrayRef, mut id: impl FnMut(&[u8]) -> u32) -> Result<Vec<u32>> {
    const NO_TEXT: &[u8] = &[0xFF];
    Ok(match values.as_string_opt::<i32>() {
        Some(texts) => texts.iter().map(|text| id(text.map_or(NO_TEXT, str::as_bytes))).collect(),
        None => converter.convert_columns(std::slice::from_ref(values))?.iter().map(|row| id(row.data())).collect(),
    })
}

/// Numbers the values of one type, NULL among them. Values that PostgreSQL takes for equal get one number.
#[derive(Debug)]
pub struct ValueNumbering {
    data_type: DataType,
    keys: ValueKeys,
    /// The values in the order of their numbers.
    values: Vec<ArrayRef>,
    value_bytes: usize,
}

impl ValueNumbering {
    pub fn new(data_type: &Type) -> Result<Self> {
        let keys = match has_ranks(data_type) {
            true => ValueKeys::Ranks(Numbering::default()),
            false => {
                ValueKeys::Encoded(RowConverter::new(vec![SortField::new(data_type.arrow())])?, Default::default())
            }
        };
        Ok(Self { data_type: data_type.arrow(), keys, values: Vec::new(), value_bytes: 0 })
    }

    /// Lets it spend as much on being quick as if it had been asked so often.
    pub fn expect_lookups(&mut self, count: u64) {
        if let ValueKeys::Ranks(numbering) = &mut self.keys {
            numbering.lookups += count;
        }
    }

    pub fn count(&self) -> usize {
        match &self.keys {
            ValueKeys::Ranks(numbering) => numbering.len(),
            ValueKeys::Encoded(_, ids) => ids.ends.len(),
        }
    }

    pub fn bytes(&self) -> usize {
        match &self.keys {
            ValueKeys::Ranks(numbering) => numbering.bytes() + self.value_bytes,
            ValueKeys::Encoded(_, ids) => ENTRY_BYTES * ids.ends.len() + ids.bytes.capacity() + self.value_bytes,
        }
    }

    pub fn number(&mut self, values: &ArrayRef) -> Result<Vec<u32>> {
        let values = canonical_values(values);
        let mut firsts = Vec::new();
        let ids = match &mut self.keys {
            ValueKeys::Ranks(numbering) => {
                numbering.number(&ranks(&values).unwrap_or_default(), values.nulls(), &mut firsts)
            }
            ValueKeys::Encoded(converter, ids) => {
                let mut position = 0;
                map_encoded(converter, &values, |encoded| {
                    position += 1;
                    ids.find(encoded).unwrap_or_else(|hash| {
                        firsts.push(position - 1);
                        ids.add(encoded, hash)
                    })
                })?
            }
        };
        if !firsts.is_empty() {
            let new = take(&values, &UInt32Array::from(firsts), None)?;
            self.value_bytes += new.get_buffer_memory_size();
            self.values.push(new);
        }
        Ok(ids)
    }

    /// The number that each value has, or [`UNSEEN`]. NULL has none here.
    pub fn find(&self, values: &ArrayRef) -> Result<Vec<u32>> {
        let values = canonical_values(values);
        let mut ids: Vec<_> = match &self.keys {
            ValueKeys::Ranks(numbering) => numbering.find(&ranks(&values).unwrap_or_default()),
            ValueKeys::Encoded(converter, ids) => {
                map_encoded(converter, &values, |encoded| ids.find(encoded).unwrap_or(UNSEEN))?
            }
        };
        if let Some(nulls) = values.nulls() {
            (!nulls.inner()).set_indices().for_each(|row| ids[row] = UNSEEN);
        }
        Ok(ids)
    }

    /// The place of each value among the distinct ones, with NULL last, and how many those are.
    pub fn dense_ranks(values: &ArrayRef, data_type: &Type) -> Result<(Vec<u32>, usize)> {
        let mut numbering = Self::new(data_type)?;
        let mut numbers = numbering.number(values)?;
        let sorted = sort_to_indices(&numbering.values()?, Some(SortOptions::default().nulls_last()), None)?;
        let mut places = vec![0; sorted.len()];
        sorted.values().iter().zip(0..).for_each(|(number, place)| places[*number as usize] = place);
        numbers.iter_mut().for_each(|number| *number = places[*number as usize]);
        Ok((numbers, places.len()))
    }

    /// The value that has each number.
    pub fn values(&self) -> Result<ArrayRef> {
        Ok(match self.values.as_slice() {
            [] => new_empty_array(&self.data_type),
            [only] => only.clone(),
            all => concat(&all.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>())?,
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn keys_are_numbered_as_a_map_numbers_them_however_they_are_spread() {
        let mut random = StdRng::seed_from_u64(21);
        for _ in 0..300 {
            let mut numbering = Numbering::default();
            let mut naive = std::collections::HashMap::new();
            let centre = *[0, i64::MIN, i64::MAX, 1 << 40].choose(&mut random).unwrap();
            for _ in 0..12 {
                let reach = *[1, 30, 3000, 100_000, i64::MAX].choose(&mut random).unwrap();
                let count = random.random_range(0..600);
                let keys =
                    Vec::from_iter((0..count).map(|_| centre.saturating_add(random.random_range(-reach..reach))));
                let valid_share = *[1.0, 0.9].choose(&mut random).unwrap();
                let nulls = NullBuffer::from_iter((0..count).map(|_| random.random_bool(valid_share)));
                let expected = keys.iter().zip(&nulls).map(|(key, is_valid)| {
                    let next = naive.len() as u32;
                    *naive.entry(is_valid.then_some(*key)).or_insert(next)
                });
                assert_eq!(numbering.number(&keys, Some(&nulls), &mut Vec::new()), expected.collect::<Vec<_>>());
            }
            assert!(naive.iter().all(|(key, id)| key.is_none_or(|key| numbering.find(&[key]) == [*id])));
        }
    }
}
