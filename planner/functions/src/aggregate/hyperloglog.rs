//! HyperLogLog registers that support retracting rows as well as adding them.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use stardb_storage::aggregate::sketch::{distinct_count, register_of};

use crate::accuracy::tail_exponent;

#[derive(Debug, Clone, Serialize, Deserialize)]
enum Ranks {
    Sparse(HashMap<u32, u8>),
    Dense(Vec<u8>),
}

/// The registers of one HyperLogLog sketch.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Registers {
    bits: u32,
    ranks: Ranks,
    /// How many registers have each rank.
    by_rank: Vec<u32>,
    /// The number of rows with each register and rank, if rows can be retracted.
    rows: Option<HashMap<u32, i32>>,
}

impl Registers {
    pub fn new(bits: u32, only_grows: bool) -> Self {
        Self {
            bits,
            ranks: Ranks::Sparse(HashMap::default()),
            by_rank: vec![1 << bits],
            rows: (!only_grows).then(HashMap::default),
        }
    }

    /// The fewest bits that keep the count within a relative error.
    pub fn bits_for(error: f64, confidence: f64) -> Option<u32> {
        (8..=22).find(|bits| Self::error_with(*bits, confidence) <= error)
    }

    fn error_with(bits: u32, confidence: f64) -> f64 {
        1.04 * (2.0 * tail_exponent(confidence, 1) / f64::from(1 << bits)).sqrt()
    }

    pub fn error(&self, confidence: f64) -> f64 {
        Self::error_with(self.bits, confidence)
    }

    fn rank(&self, register: u32) -> u8 {
        match &self.ranks {
            Ranks::Sparse(ranks) => ranks.get(&register).copied().unwrap_or(0),
            Ranks::Dense(ranks) => ranks[register as usize],
        }
    }

    fn set_rank(&mut self, register: u32, before: u8, rank: u8) {
        self.by_rank.resize(self.by_rank.len().max(usize::from(rank) + 1), 0);
        self.by_rank[usize::from(before)] -= 1;
        self.by_rank[usize::from(rank)] += 1;
        match &mut self.ranks {
            Ranks::Dense(ranks) => ranks[register as usize] = rank,
            Ranks::Sparse(ranks) => {
                ranks.insert(register, rank);
                if ranks.len() > 1 << (self.bits - 4) {
                    self.ranks = Ranks::Dense((0..1 << self.bits).map(|register| self.rank(register)).collect());
                }
            }
        }
    }

    pub fn add(&mut self, hash: u64, times: i64) {
        let (register, rank) = register_of(hash, self.bits);
        self.add_rank(register, rank, times);
    }

    pub fn merge(&mut self, other: Self) {
        match &other.rows {
            Some(rows) => rows.iter().for_each(|(code, times)| self.add_rank(code >> 8, *code as u8, (*times).into())),
            None => match other.ranks {
                Ranks::Sparse(ranks) => ranks.into_iter().for_each(|(register, rank)| self.add_rank(register, rank, 1)),
                Ranks::Dense(ranks) => (0..).zip(ranks).for_each(|(register, rank)| self.add_rank(register, rank, 1)),
            },
        }
    }

    fn add_rank(&mut self, register: u32, rank: u8, times: i64) {
        let before = self.rank(register);
        let code = |rank: u8| register << 8 | u32::from(rank);
        let after = match &mut self.rows {
            None => before.max(rank),
            Some(rows) => {
                // Only whether the count is zero matters, so it may wrap round.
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
            Ranks::Sparse(ranks) => 10 * ranks.capacity(),
            Ranks::Dense(ranks) => ranks.len(),
        };
        size_of::<Self>() + ranks + self.rows.as_ref().map_or(0, |rows| 10 * rows.capacity())
    }
}
