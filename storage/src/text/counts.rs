//! TopK's partial state: for each term, how many rows have it. That is exact unless it is thinned.

use std::cmp::Reverse;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Dictionary, StopWords};

/// A summary of the frequent terms keeps this many.
pub const FREQUENT_TERMS: usize = 2048;

/// Leaves at most [`FREQUENT_TERMS`] by taking one amount off every count (Misra and Gries, 1982). However such
/// summaries are merged, no count ends up lower by more than the sum of all counts over that number.
pub(crate) fn keep_frequent<T, C: Copy + Ord + std::ops::SubAssign>(counts: &mut Vec<(T, C)>) {
    if counts.len() > FREQUENT_TERMS {
        let cut = counts.select_nth_unstable_by_key(FREQUENT_TERMS, |(_, count)| Reverse(*count)).1.1;
        counts.retain(|(_, count)| *count > cut);
        counts.iter_mut().for_each(|(_, count)| *count -= cut);
        counts.shrink_to_fit();
    }
}

#[derive(Debug, Default, Clone)]
pub struct TermCounts {
    terms: Dictionary,
    rows: Vec<u64>,
}

impl TermCounts {
    pub fn add(&mut self, term: &str, rows: u64) {
        let id = self.terms.intern(term) as usize;
        self.rows.resize(self.terms.len(), 0);
        self.rows[id] += rows;
    }

    pub fn merge(&mut self, other: &Self) {
        other.iter().for_each(|(term, rows)| self.add(term, rows));
    }

    /// Keeps only the frequent terms, if there are far more.
    pub fn thin(&mut self) {
        if self.rows.len() > 2 * FREQUENT_TERMS {
            let mut counts = self.iter().collect();
            let mut thinned = Self::default();
            keep_frequent(&mut counts);
            counts.into_iter().for_each(|(term, rows)| thinned.add(term, rows));
            *self = thinned;
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.terms.iter().zip(self.rows.iter().copied())
    }

    /// The `k` terms found in most rows, with ties in byte order.
    pub fn top(&self, k: usize, stop_words: &StopWords) -> Vec<(&str, u64)> {
        let mut ranked: Vec<_> = self.iter().map(|(term, rows)| (Reverse(rows), term)).collect();
        let enough = k.saturating_add(stop_words.count());
        if enough < ranked.len() {
            ranked.select_nth_unstable(enough);
            ranked.truncate(enough);
        }
        ranked.retain(|(_, term)| !stop_words.contains(term));
        ranked.sort_unstable();
        ranked.into_iter().take(k).map(|(Reverse(rows), term)| (term, rows)).collect()
    }

    pub fn bytes(&self) -> usize {
        self.terms.bytes() + 8 * self.rows.capacity()
    }
}

impl Serialize for TermCounts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Vec::from_iter(self.iter()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for TermCounts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut counts = Self::default();
        Vec::<(&str, u64)>::deserialize(deserializer)?.into_iter().for_each(|(term, rows)| counts.add(term, rows));
        Ok(counts)
    }
}
