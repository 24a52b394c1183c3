//! Which of a query's rows are sampled, and how thinly.
//!
//! A row's weight follows from its commit, its group and its value alone. So a row leaves a window with the weight that
//! it entered with, and a new rate needs no change to earlier rows. Once there is spare time, the sample is repaired:
//! the skipped rows that are still in the window are added, a share at a time, until the result is exact.

use std::ops::RangeInclusive;

use foldhash::HashMap;
use stardb_storage::{CommitNumber, Micros};

use super::Population;
use crate::profile::Moments;

/// The most rows that one sampled row stands for.
pub(crate) const MAX_WEIGHT: u32 = 1 << 16;
/// The most rows in an epoch, roughly. Each repair of a share of an epoch reads all of the epoch's rows.
const EPOCH_ROWS: usize = 1 << 20;
/// A new epoch starts only after this many rows per existing epoch, which keeps epochs few.
const SPACING_ROWS: usize = 256;
/// A value this many deviations above the mean could alone spoil a sum, and is never skipped.
const OUTLYING: f64 = 4.0;
/// How many values must have been seen before any counts as an outlier.
const KNOWN_VALUES: f64 = 16.0;

/// The distributions of the values that one group's counts and sums aggregate.
pub(crate) struct Stratum {
    /// `None` stands for all groups, where a row does not tell which it will be in.
    pub(crate) group: Option<i64>,
    pub(crate) populations: Vec<Population>,
    pub(crate) exponent: f64,
    /// Whether a sum is divided by a count, so that their errors add up.
    pub(crate) has_average: bool,
}

/// Sampling weights by group. With weight w, one row in w is taken.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Weights {
    others: u32,
    by_group: HashMap<i64, u32>,
}

impl Weights {
    pub fn even(weight: u32) -> Self {
        Self { others: weight, by_group: HashMap::default() }
    }

    /// The thinnest sample that keeps each stratum within an error. Weights are rounded, so that they seldom change.
    pub fn within(error: f64, strata: &[Stratum]) -> Self {
        let mut weights = Self::even(1);
        for Stratum { group, populations, exponent, has_average } in strata {
            let error = if *has_average { error / (2.0 + error) } else { error };
            let weight =
                populations.iter().map(|values| values.weight(error, *exponent)).fold(f64::from(MAX_WEIGHT), f64::min);
            let weight = weight as u32 & u32::MAX << (weight as u32).ilog2().saturating_sub(2);
            match group {
                None => weights.others = weight,
                Some(group) => {
                    if weight > 1 {
                        weights.by_group.insert(*group, weight);
                    }
                }
            }
        }
        weights
    }

    pub fn of(&self, group: i64) -> u32 {
        self.by_group.get(&group).map_or(self.others, |weight| self.others.max(*weight))
    }

    pub fn is_exact(&self) -> bool {
        self.others == 1 && self.by_group.is_empty()
    }

    pub fn is_stratified(&self) -> bool {
        !self.by_group.is_empty()
    }

    /// Whether any group for which `is_known` is false is sampled.
    pub fn samples_unknown_groups(&self, is_known: impl Fn(&i64) -> bool) -> bool {
        self.others > 1 || !self.by_group.keys().all(is_known)
    }
}

/// A range of commits whose rows are sampled with the same weights.
pub(crate) struct Epoch {
    pub commits: RangeInclusive<CommitNumber>,
    pub weights: Weights,
    /// For each column of values, the size above which a row is always taken.
    pub ceilings: Vec<f64>,
    /// The share of the epoch's rows that have been repaired.
    pub repaired: f64,
    /// How many rows the sampler has seen in this epoch, and their event times.
    pub rows: usize,
    pub times: Option<RangeInclusive<Micros>>,
}

#[derive(Default)]
pub(crate) struct SamplingSchedule {
    /// Oldest first. Commits outside every epoch are not sampled.
    pub(crate) epochs: Vec<Epoch>,
    /// The sizes of the values in each column.
    pub(crate) values: Vec<Moments>,
    /// The least weight of any row, if sampling is what keeps the query within its memory.
    floor: Option<u32>,
    /// The rows since the weights were last set.
    pub(crate) offered: usize,
}

const OPEN: CommitNumber = CommitNumber(u64::MAX);

impl SamplingSchedule {
    pub(crate) fn position_of(&self, commit: CommitNumber) -> Option<usize> {
        let position = self.epochs.partition_point(|epoch| *epoch.commits.end() < commit);
        self.epochs.get(position).filter(|epoch| epoch.commits.contains(&commit)).map(|_| position)
    }

    fn open(&self) -> Option<&Epoch> {
        self.epochs.last().filter(|epoch| *epoch.commits.end() == OPEN)
    }

    /// Whether enough rows have come for new weights to be worth computing.
    pub fn is_due(&self) -> bool {
        self.offered >= SPACING_ROWS * (1 + self.epochs.len())
    }

    /// Sets the weights for the commits after `last`, the latest that the query has processed.
    pub(crate) fn set(&mut self, mut weights: Weights, last: CommitNumber) {
        weights.others = weights.others.max(self.floor.unwrap_or(1));
        self.offered = 0;
        if self.open().map_or(weights.is_exact(), |open| open.weights == weights && open.rows < EPOCH_ROWS) {
            return;
        }
        if let Some(open) = self.epochs.last_mut().filter(|epoch| *epoch.commits.end() == OPEN) {
            open.commits = *open.commits.start()..=last;
        }
        self.epochs.retain(|epoch| epoch.times.is_some());
        if !weights.is_exact() {
            self.begin(weights, CommitNumber(last.0 + 1));
        }
    }

    fn begin(&mut self, weights: Weights, first: CommitNumber) {
        let ceiling = |sizes: &Moments| {
            if sizes.count < KNOWN_VALUES { f64::INFINITY } else { sizes.mean + OUTLYING * sizes.deviation() }
        };
        let ceilings = self.values.iter().map(ceiling).collect();
        self.epochs.push(Epoch { commits: first..=OPEN, weights, ceilings, repaired: 0.0, rows: 0, times: None });
    }

    /// Halves the sampling rate of all rows, or returns false if it is at its minimum. The query must then be reloaded.
    pub fn thin(&mut self) -> bool {
        let weight = 2 * self.floor.unwrap_or(1);
        self.floor = Some(weight.min(MAX_WEIGHT));
        self.epochs = Vec::new();
        self.begin(Weights::even(weight.min(MAX_WEIGHT)), CommitNumber(0));
        weight <= MAX_WEIGHT
    }

    /// Forgets the rows that have left a window which starts at some time.
    pub fn expire(&mut self, start: Micros) {
        for epoch in
            self.epochs.iter_mut().filter(|epoch| epoch.times.as_ref().is_some_and(|times| *times.end() < start))
        {
            epoch.times = None;
            epoch.rows = 0;
        }
        self.epochs.retain(|epoch| epoch.times.is_some() || *epoch.commits.end() == OPEN);
    }

    /// The epoch to repair next, which is the newest, since older ones leave the window sooner anyway.
    pub(crate) fn to_repair(&self) -> Option<usize> {
        self.epochs.len().checked_sub(1).filter(|_| self.open().is_none() && self.floor.is_none())
    }

    pub fn note_repair(&mut self, epoch: usize, until: f64) {
        if until >= 1.0 { _ = self.epochs.remove(epoch) } else { self.epochs[epoch].repaired = until }
    }

    /// The largest weight of each group among the rows in the window.
    pub(crate) fn widest(&self) -> Weights {
        let mut widest = Weights::even(1);
        for Epoch { weights, .. } in self.epochs.iter().filter(|epoch| epoch.times.is_some()) {
            widest.others = widest.others.max(weights.others);
            for (group, weight) in &weights.by_group {
                let known = widest.by_group.entry(*group).or_default();
                *known = *weight.max(known);
            }
        }
        widest
    }

    pub fn bytes(&self) -> usize {
        self.epochs.iter().map(|epoch| size_of::<Epoch>() + 17 * epoch.weights.by_group.capacity()).sum()
    }
}
