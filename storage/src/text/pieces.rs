//! Term counts that are still in the ids of their segments.
//!
//! Most terms are too rare to be among the top ones, and are never looked up as text: a term that
//! is in `t` rows in all is in at least `t / n` rows of one of `n` pieces.

use std::cmp::Reverse;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Dictionary, StopWords, TermCounts};

/// More pieces than this are added up as text, which lets go of their dictionaries.
const MAX_PIECES: usize = 48;

/// Counts the ids of one dictionary.
pub(crate) struct IdCounter {
    counts: Vec<u32>,
    /// The ids that have been counted, and one slot to spare.
    seen: Vec<u32>,
    distinct: usize,
}

impl IdCounter {
    pub fn new(ids: usize) -> Self {
        Self { counts: vec![0; ids], seen: vec![0; ids + 1], distinct: 0 }
    }

    /// Adds numbers of rows to ids.
    #[inline]
    pub fn add(&mut self, more: impl IntoIterator<Item = (u32, u32)>) {
        let counts = self.counts.as_mut_slice();
        let seen = self.seen.as_mut_slice();
        let mut distinct = self.distinct;
        for (id, rows) in more {
            let count = &mut counts[id as usize];
            seen[distinct] = id;
            distinct += usize::from(*count == 0);
            *count += rows;
        }
        self.distinct = distinct;
    }

    /// Each id with its count, leaving the counter empty.
    pub fn take(&mut self) -> Vec<(u32, u32)> {
        let seen = &self.seen[..std::mem::take(&mut self.distinct)];
        seen.iter().map(|id| (*id, std::mem::take(&mut self.counts[*id as usize]))).collect()
    }
}

#[derive(Debug, Clone)]
struct Piece {
    dictionary: Arc<Dictionary>,
    /// Distinct ids, each with its number of rows.
    counts: Vec<(u32, u32)>,
}

#[derive(Debug, Default, Clone)]
pub struct TermPieces {
    pieces: Vec<Piece>,
    by_text: Option<TermCounts>,
    /// Whether only the frequent terms matter.
    is_frequent_only: bool,
}

impl TermPieces {
    pub(crate) fn new(dictionary: Arc<Dictionary>, counts: Vec<(u32, u32)>) -> Self {
        Self { pieces: vec![Piece { dictionary, counts }], ..Self::default() }
    }

    pub(crate) fn of_frequent() -> Self {
        Self { is_frequent_only: true, ..Self::default() }
    }

    pub(crate) fn merge(&mut self, other: Self) {
        self.pieces.extend(other.pieces);
        if let Some(more) = other.by_text {
            self.by_text.get_or_insert_default().merge(&more);
        }
        if self.pieces.len() > MAX_PIECES {
            let by_text = self.by_text.get_or_insert_default();
            self.pieces.drain(..).for_each(|piece| piece.add_to(by_text));
        }
        if self.is_frequent_only
            && let Some(by_text) = &mut self.by_text
        {
            by_text.thin();
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.pieces.iter().map(|piece| 8 * piece.counts.len()).sum::<usize>()
            + self.by_text.as_ref().map_or(0, TermCounts::bytes)
    }

    /// The counts of all terms.
    pub fn all(&self) -> TermCounts {
        let mut all = self.by_text.clone().unwrap_or_default();
        self.pieces.iter().for_each(|piece| piece.add_to(&mut all));
        all
    }

    /// The exact counts of some terms, among which are the top `k`.
    pub fn top_candidates(&self, k: usize, stop_words: &StopWords) -> TermCounts {
        let largest = self.pieces.iter().max_by_key(|piece| piece.counts.len());
        let Some(largest) = largest.filter(|_| self.by_text.is_none()) else {
            return self.all();
        };
        let mut likely = largest.counts.clone();
        let enough = k.saturating_add(stop_words.count());
        if enough < likely.len() {
            likely.select_nth_unstable_by_key(enough, |(_, rows)| Reverse(*rows));
            likely.truncate(enough);
        }
        let likely = self.totals(&likely.iter().map(|(id, _)| largest.dictionary.get(*id)).collect());
        let top = likely.top(k, stop_words);
        let Some((_, needed)) = top.last().filter(|_| top.len() == k) else {
            return self.all();
        };
        let share = needed.div_ceil(self.pieces.len() as u64);
        let frequent = self.pieces.iter().flat_map(|piece| {
            let counts = piece.counts.iter().filter(|(_, rows)| u64::from(*rows) >= share);
            counts.map(|(id, _)| piece.dictionary.get(*id))
        });
        let candidates: Dictionary = frequent.collect();
        if candidates.len() > largest.counts.len() { self.all() } else { self.totals(&candidates) }
    }

    /// The counts of the given terms.
    fn totals(&self, terms: &Dictionary) -> TermCounts {
        let mut rows = vec![0; terms.len()];
        for piece in &self.pieces {
            let ids = terms.iter().enumerate().filter_map(|(term, text)| Some((piece.dictionary.find(text)?, term)));
            let mut wanted: Vec<_> = ids.collect();
            wanted.sort_unstable();
            let mut maybe = [false; 1024];
            wanted.iter().for_each(|(id, _)| maybe[*id as usize % 1024] = true);
            for (id, count) in piece.counts.iter().filter(|(id, _)| maybe[*id as usize % 1024]) {
                if let Ok(position) = wanted.binary_search_by_key(id, |(id, _)| *id) {
                    rows[wanted[position].1] += u64::from(*count);
                }
            }
        }
        let mut totals = TermCounts::default();
        terms.iter().zip(rows).for_each(|(term, rows)| totals.add(term, rows));
        totals
    }
}

/// Ids are local, so terms go to another node as text.
impl Serialize for TermPieces {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut all = self.all();
        if self.is_frequent_only {
            all.thin();
        }
        all.iter().collect::<Vec<_>>().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for TermPieces {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let counts = Vec::<(&str, u64)>::deserialize(deserializer)?;
        let mut all = TermCounts::default();
        counts.into_iter().for_each(|(term, rows)| all.add(term, rows));
        Ok(Self { by_text: Some(all), ..Self::default() })
    }
}

impl Piece {
    fn add_to(&self, totals: &mut TermCounts) {
        // In a loop of their own, the look-ups wait for memory side by side.
        let terms = Vec::from_iter(self.counts.iter().map(|(id, _)| self.dictionary.get(*id)));
        terms.into_iter().zip(&self.counts).for_each(|(term, (_, rows))| totals.add(term, (*rows).into()));
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn the_leaders_have_the_top_of_all_terms() {
        let mut random = StdRng::seed_from_u64(3);
        let stop_words = StopWords::english();
        for _ in 0..200 {
            let mut pieces = TermPieces::default();
            for _ in 0..*[1, 2, 7, 60].choose(&mut random).unwrap() {
                let mut dictionary = Dictionary::default();
                let mut counter = IdCounter::new(700);
                for _ in 0..random.random_range(0..900) {
                    let rank = 700_f64.powf(random.random()) as usize;
                    counter.add([(dictionary.intern(&if rank == 2 { "the".into() } else { format!("t{rank}") }), 1)]);
                }
                pieces.merge(TermPieces::new(Arc::new(dictionary), counter.take()));
            }
            let k = random.random_range(0..30);
            assert_eq!(pieces.top_candidates(k, &stop_words).top(k, &stop_words), pieces.all().top(k, &stop_words));
        }
    }
}
