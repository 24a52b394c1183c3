//! Tracks the most frequent terms in bounded space. Rows can be retracted as well as added.

use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

/// The sketch has `DEPTH` rows of `1 << WIDTH_BITS` cells.
const DEPTH: usize = 4;
const WIDTH_BITS: usize = 13;
/// Pruning keeps this many candidate terms beyond `k`, and runs when the candidates have doubled.
const SPARE_TERMS: usize = 128;

/// A Count-Min sketch of terms (Cormode and Muthukrishnan, 2005), and the terms that it has the highest counts for.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FrequentTerms {
    k: usize,
    cells: Vec<i64>,
    candidates: HashSet<String>,
    /// The count that a term must exceed to become a candidate.
    threshold: i64,
}

fn cells_of(term: &str) -> [usize; DEPTH] {
    let hash = xxh3_64(term.as_bytes()) as usize;
    std::array::from_fn(|row| row << WIDTH_BITS | hash >> (row * WIDTH_BITS) & ((1 << WIDTH_BITS) - 1))
}

impl FrequentTerms {
    pub const BYTES: usize = 8 * (DEPTH << WIDTH_BITS);

    pub fn new(k: usize) -> Self {
        Self { k, cells: vec![0; DEPTH << WIDTH_BITS], candidates: HashSet::default(), threshold: 0 }
    }

    fn count(&self, term: &str) -> i64 {
        cells_of(term).into_iter().map(|cell| self.cells[cell]).min().unwrap_or(0)
    }

    pub fn add(&mut self, term: &str, times: i64) {
        let counts = cells_of(term).map(|cell| {
            self.cells[cell] += times;
            self.cells[cell]
        });
        if counts.iter().all(|count| *count > self.threshold) && !self.candidates.contains(term) {
            self.candidates.insert(term.to_owned());
            if self.candidates.len() > 2 * (self.k + SPARE_TERMS) {
                self.prune();
            }
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.cells.iter_mut().zip(other.cells).for_each(|(own, more)| *own += more);
        self.candidates.extend(other.candidates);
        self.threshold = self.threshold.max(other.threshold);
    }

    /// The candidates with their counts, from the most frequent on.
    pub fn ranked(&self) -> Vec<(&str, u64)> {
        let counted = self.candidates.iter().map(|term| (term.as_str(), self.count(term).max(0) as u64));
        let mut ranked: Vec<_> = counted.filter(|(_, count)| *count > 0).collect();
        ranked.sort_unstable_by_key(|(term, count)| (std::cmp::Reverse(*count), *term));
        ranked
    }

    pub fn prune(&mut self) {
        let ranked = self.ranked();
        let kept = self.k + SPARE_TERMS;
        let threshold = ranked.get(kept - 1).map_or(0, |(_, count)| *count as i64);
        if ranked.len() > kept || ranked.len() < self.candidates.len() {
            self.candidates = ranked.into_iter().take(kept).map(|(term, _)| term.to_owned()).collect();
        }
        self.threshold = threshold;
    }

    /// The relative amount by which a top term's count may be too high, or be below the count of a term that is left
    /// out.
    pub fn error(&self, confidence: f64) -> f64 {
        let ranked = self.ranked();
        let Some((_, last)) = ranked.iter().take(self.k).next_back() else { return 0.0 };
        // In each row a term shares its cell with about as much as a cell chosen at random holds.
        let chance = ((1.0 - confidence) / self.k as f64).powf(1.0 / DEPTH as f64);
        let mut cells = self.cells.clone();
        ranked.iter().flat_map(|(term, _)| cells_of(term)).for_each(|cell| cells[cell] = 0);
        let unexplained = cells.iter().copied().max().unwrap_or(0);
        cells.copy_from_slice(&self.cells);
        let place = ((1.0 - chance) * (cells.len() - 1) as f64) as usize;
        let noise = *cells.select_nth_unstable(place).1 as f64;
        let last = *last as f64;
        (noise + (unexplained as f64 - last).max(0.0)) / (last - noise).max(1.0)
    }

    pub fn bytes(&self) -> usize {
        Self::BYTES + 48 * self.candidates.len()
    }
}
