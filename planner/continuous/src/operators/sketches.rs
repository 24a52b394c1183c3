//! Aggregate states of bounded size, which rows can leave as well as enter.

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use stardb_storage::aggregate::sketch::{distinct_count, register_of};
use xxhash_rust::xxh3::xxh3_64;

use crate::approximate::risk;

/// A Count-Min sketch has this many rows, of two to this power cells.
const DEPTH: usize = 4;
const WIDTH_BITS: usize = 13;
/// It keeps so many more terms than are asked for, and up to twice as many.
const SPARE_TERMS: usize = 128;

#[derive(Debug, Clone, Serialize, Deserialize)]
enum Ranks {
    Few(HashMap<u32, u8>),
    All(Vec<u8>),
}

/// HyperLogLog.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Registers {
    bits: u32,
    ranks: Ranks,
    /// How many registers have each rank.
    by_rank: Vec<u32>,
    /// The rows with each register and rank, if any can leave.
    rows: Option<HashMap<u32, i32>>,
}

impl Registers {
    pub fn new(bits: u32, only_grows: bool) -> Self {
        Self {
            bits,
            ranks: Ranks::Few(HashMap::default()),
            by_rank: vec![1 << bits],
            rows: (!only_grows).then(HashMap::default),
        }
    }

    /// The fewest bits that keep the count within a relative error.
    pub fn bits_for(error: f64, confidence: f64) -> Option<u32> {
        (8..=22).find(|bits| Self::error_with(*bits, confidence) <= error)
    }

    fn error_with(bits: u32, confidence: f64) -> f64 {
        1.04 * (2.0 * risk(confidence, 1) / f64::from(1 << bits)).sqrt()
    }

    pub fn error(&self, confidence: f64) -> f64 {
        Self::error_with(self.bits, confidence)
    }

    fn rank(&self, register: u32) -> u8 {
        match &self.ranks {
            Ranks::Few(ranks) => ranks.get(&register).copied().unwrap_or(0),
            Ranks::All(ranks) => ranks[register as usize],
        }
    }

    fn set_rank(&mut self, register: u32, before: u8, rank: u8) {
        self.by_rank.resize(self.by_rank.len().max(usize::from(rank) + 1), 0);
        self.by_rank[usize::from(before)] -= 1;
        self.by_rank[usize::from(rank)] += 1;
        match &mut self.ranks {
            Ranks::All(ranks) => ranks[register as usize] = rank,
            Ranks::Few(ranks) => {
                ranks.insert(register, rank);
                if ranks.len() > 1 << (self.bits - 4) {
                    self.ranks = Ranks::All((0..1 << self.bits).map(|register| self.rank(register)).collect());
                }
            }
        }
    }

    pub fn add(&mut self, hash: u64, times: i64) {
        let (register, rank) = register_of(hash, self.bits);
        let (before, code) = (self.rank(register), |rank: u8| register << 8 | u32::from(rank));
        let after = match &mut self.rows {
            None => before.max(rank),
            Some(rows) => {
                // Only whether it is zero matters, which a count that wraps round still tells.
                let count = rows.entry(code(rank)).or_default();
                *count = count.wrapping_add(times as i32);
                if *count == 0 {
                    rows.remove(&code(rank));
                }
                (1..=before.max(rank)).rfind(|rank| rows.contains_key(&code(*rank))).unwrap_or(0)
            }
        };
        if after != before {
            self.set_rank(register, before, after);
        }
    }

    pub fn count(&self) -> u64 {
        distinct_count(&self.by_rank)
    }

    pub fn bytes(&self) -> usize {
        let ranks = match &self.ranks {
            Ranks::Few(ranks) => 10 * ranks.capacity(),
            Ranks::All(ranks) => ranks.len(),
        };
        size_of::<Self>() + ranks + self.rows.as_ref().map_or(0, |rows| 10 * rows.capacity())
    }
}

/// A Count-Min sketch of terms (Cormode and Muthukrishnan, 2005), and the terms that it has the highest counts for.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct FrequentTerms {
    k: usize,
    cells: Vec<i64>,
    leaders: HashSet<String>,
    /// The count that a term needs to join them.
    floor: i64,
}

fn cells_of(term: &str) -> [usize; DEPTH] {
    let hash = xxh3_64(term.as_bytes()) as usize;
    std::array::from_fn(|row| row << WIDTH_BITS | hash >> (row * WIDTH_BITS) & ((1 << WIDTH_BITS) - 1))
}

impl FrequentTerms {
    pub const BYTES: usize = 8 * (DEPTH << WIDTH_BITS);

    pub fn new(k: usize) -> Self {
        Self { k, cells: vec![0; DEPTH << WIDTH_BITS], leaders: HashSet::default(), floor: 0 }
    }

    fn count(&self, term: &str) -> i64 {
        cells_of(term).into_iter().map(|cell| self.cells[cell]).min().unwrap_or(0)
    }

    pub fn add(&mut self, term: &str, times: i64) {
        let counts = cells_of(term).map(|cell| {
            self.cells[cell] += times;
            self.cells[cell]
        });
        if counts.iter().all(|count| *count > self.floor) && !self.leaders.contains(term) {
            self.leaders.insert(term.to_owned());
            if self.leaders.len() > 2 * (self.k + SPARE_TERMS) {
                self.prune();
            }
        }
    }

    /// The leaders with their counts, from the most frequent on.
    pub fn ranked(&self) -> Vec<(&str, u64)> {
        let counted = self.leaders.iter().map(|term| (term.as_str(), self.count(term).max(0) as u64));
        let mut ranked: Vec<_> = counted.filter(|(_, count)| *count > 0).collect();
        ranked.sort_unstable_by_key(|(term, count)| (std::cmp::Reverse(*count), *term));
        ranked
    }

    pub fn prune(&mut self) {
        let (ranked, kept) = (self.ranked(), self.k + SPARE_TERMS);
        let floor = ranked.get(kept - 1).map_or(0, |(_, count)| *count as i64);
        if ranked.len() > kept || ranked.len() < self.leaders.len() {
            self.leaders = ranked.into_iter().take(kept).map(|(term, _)| term.to_owned()).collect();
        }
        self.floor = floor;
    }

    /// How far the top terms' counts may be too high, or below that of a term which is left out.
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
        let (noise, last) = (*cells.select_nth_unstable(place).1 as f64, *last as f64);
        (noise + (unexplained as f64 - last).max(0.0)) / (last - noise).max(1.0)
    }

    pub fn bytes(&self) -> usize {
        Self::BYTES + 48 * self.leaders.len()
    }
}
