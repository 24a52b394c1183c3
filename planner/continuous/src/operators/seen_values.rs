//! How many rows of a group have each value, for an aggregate with DISTINCT.

use std::borrow::Borrow;
use std::hash::Hash;

use foldhash::HashMap;
use stardb_functions::aggregate::multiset::{Multiset, Ordered, size_of_value};
use stardb_types::value::Value;

/// What a hash table takes for an entry, with its spare room.
const SLOT_BYTES: usize = 40;

/// Integers and texts are equal only if they are the same, so they are hashed. Other values are compared.
#[derive(Default)]
pub(super) struct SeenValues {
    integers: HashMap<i64, i64>,
    texts: HashMap<String, i64>,
    text_bytes: usize,
    others: Multiset<Ordered>,
}

/// Adds to a key's count, and returns the count before.
fn add_to<K>(counts: &mut HashMap<K::Owned, i64>, key: &K, count: i64) -> i64
where
    K: ToOwned<Owned: Borrow<K> + Hash + Eq> + Hash + Eq + ?Sized,
{
    match counts.get_mut(key) {
        None if count == 0 => 0,
        None => counts.insert(key.to_owned(), count).unwrap_or(0),
        Some(known) if *known + count != 0 => std::mem::replace(known, *known + count),
        Some(_) => {
            counts.remove(key);
            if counts.capacity() > 8 * counts.len().max(1) {
                counts.shrink_to_fit();
            }
            -count
        }
    }
}

impl SeenValues {
    /// As [`Multiset::add`].
    pub fn add(&mut self, value: &Value, count: i64) -> i64 {
        let before = match value {
            Value::Int(value) => add_to(&mut self.integers, value, count),
            Value::Text(text) => {
                let before = add_to::<str>(&mut self.texts, text, count);
                self.text_bytes += usize::from(before + count != 0) * text.len();
                self.text_bytes -= usize::from(before != 0) * text.len();
                before
            }
            _ => return self.others.add(Ordered(value.clone().into_owned()), size_of_value(value), count),
        };
        i64::from(before + count > 0) - i64::from(before > 0)
    }

    pub fn len(&self) -> usize {
        self.integers.len() + self.texts.len() + self.others.counts.len()
    }

    pub fn bytes(&self) -> usize {
        SLOT_BYTES * (self.integers.len() + 2 * self.texts.len()) + self.text_bytes + self.others.bytes
    }

    /// Each value with its count, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (Value<'_>, i64)> {
        let integers = self.integers.iter().map(|(value, count)| (Value::Int(*value), *count));
        let texts = self.texts.iter().map(|(text, count)| (Value::Text(text.into()), *count));
        integers.chain(texts).chain(self.others.counts.iter().map(|(value, count)| (value.0.clone(), *count)))
    }

    /// The form in which the values are saved.
    pub fn to_multiset(&self) -> Multiset<Ordered> {
        let counts = self.iter().map(|(value, count)| (Ordered(value.into_owned()), count));
        Multiset { counts: counts.collect(), bytes: self.bytes() }
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn hashed_values_come_and_go_as_compared_ones_do() {
        let mut random = StdRng::seed_from_u64(1);
        let kinds: [fn(i64) -> Value<'static>; 3] =
            [Value::Int, |number| Value::Text(number.to_string().into()), |number| Value::Float(number as f64)];
        for kind in kinds {
            let (mut fast, mut naive) = (SeenValues::default(), Multiset::default());
            for _ in 0..5000 {
                let (value, count) = (kind(random.random_range(-100..100)), random.random_range(-2..=2));
                assert_eq!(fast.add(&value, count), naive.add(Ordered(value), 0, count));
            }
            assert_eq!(fast.to_multiset().counts, naive.counts);
            naive.counts.iter().for_each(|(value, count)| _ = fast.add(&value.0, -count));
            assert_eq!((fast.len(), fast.bytes()), (0, 0));
        }
    }
}
