//! The sampling operator, which sits in a stream's source. A sampled row's count is multiplied by its weight, so every
//! count and sum above is scaled. A last column marks the rows whose contributions are tracked.

use std::sync::Arc;

use arrow::array::{BooleanArray, Int64Array};
use parking_lot::Mutex;
use stardb_functions::aggregate::multiset::number_at;
use stardb_query::Runtime;
use stardb_storage::{Arrival, Micros, Type};
use stardb_types::Result;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::approximate::SamplingSchedule;
use crate::delta::{Delta, RowCodec};
use crate::operators::{Expressions, Stamp};
use crate::profile::{Stride, VALUE_STRIDE};
use crate::spec::Sampling;

const WEIGHT_BITS: u32 = 20;
/// Of the rows with weight 1, one in this many is marked, for the profiler.
const PROFILED: u32 = 8;

/// A row's weight in the low bits, and above them a hash that identifies the row. Zero for a row that is not tracked.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct SampleMark(pub i64);

impl SampleMark {
    pub fn weight(self) -> i64 {
        (self.0 & ((1 << WEIGHT_BITS) - 1)).max(1)
    }
}

/// A group's id, which is a hash of its encoded keys.
pub(crate) fn group_id(keys: &[u8]) -> i64 {
    xxh3_64(keys) as i64
}

/// A row's random draw. It is a hash of the row's arrival, so the row gets the same draw when it enters and leaves.
#[derive(Clone, Copy)]
struct Draw(u64);

impl Draw {
    fn of(arrival: Arrival, seed: u64) -> Self {
        Self(xxh3_64_with_seed(&(u128::from(arrival.commit.0) << 32 | u128::from(arrival.ordinal)).to_le_bytes(), seed))
    }

    /// Whether the row is in a sample that takes one row in `weight`.
    fn is_taken_at(self, weight: u32) -> bool {
        (u64::from(self.0 as u32) * u64::from(weight)) >> 32 == 0
    }

    /// The row's position, from 0 to 1, in the order in which sampled rows are repaired to weight 1.
    fn repair_rank(self) -> f64 {
        f64::from((self.0 >> 32) as u32) / 2_f64.powi(32)
    }

    fn mark(self, weight: u32) -> i64 {
        if weight > 1 || self.is_taken_at(PROFILED) {
            (self.0 >> WEIGHT_BITS << WEIGHT_BITS) as i64 | i64::from(weight)
        } else {
            0
        }
    }
}

pub(crate) struct Sampler {
    pub schedule: Arc<Mutex<SamplingSchedule>>,
    seed: u64,
    keys: Option<(Expressions, RowCodec)>,
    values: Vec<usize>,
    stride: Mutex<Stride>,
}

impl Sampler {
    pub fn new(
        sampling: &Sampling,
        types: &[Type],
        (schedule, seed): (Arc<Mutex<SamplingSchedule>>, u64),
        runtime: &Runtime,
    ) -> Result<Self> {
        let compiled = |(keys, key_types): &(Vec<_>, Vec<_>)| -> Result<_> {
            Ok((Expressions::new(keys, types, runtime)?, RowCodec::new(key_types)?))
        };
        schedule.lock().values.resize(sampling.values.len(), Default::default());
        let keys = sampling.keys.as_ref().map(compiled).transpose()?;
        Ok(Self { schedule, seed, keys, values: sampling.values.clone(), stride: Mutex::default() })
    }

    /// Each row's group id, or `None` if its keys cannot be evaluated.
    fn groups(&self, rows: &Delta) -> Result<Vec<Option<i64>>> {
        let Some((keys, codec)) = &self.keys else { return Ok(vec![None; rows.len()]) };
        let (values, good) = keys.evaluate(rows, &mut |_, _| ())?;
        let encoded = codec.encode_keys(&values)?;
        let mut next = 0..;
        let is_good = |row: usize| good.as_ref().is_none_or(|good| good.value(row));
        Ok((0..rows.len())
            .map(|row| is_good(row).then(|| next.next()).flatten().map(|at| group_id(encoded.get(at))))
            .collect())
    }

    /// Each row's epoch in the schedule and its weight there, or `None` if the weight is 1.
    fn weights(
        &self,
        schedule: &SamplingSchedule,
        rows: &Delta,
        stamps: &[Stamp],
    ) -> Result<Vec<Option<(usize, u32)>>> {
        let mut last = None;
        let epochs = stamps.iter().map(|(_, Arrival { commit, .. })| match last {
            Some((known, position)) if known == *commit => position,
            _ => last.insert((*commit, schedule.position_of(*commit))).1,
        });
        let epochs: Vec<_> = epochs.collect();
        let needs_groups = epochs.iter().flatten().any(|epoch| schedule.epochs[*epoch].weights.is_stratified());
        let groups = if needs_groups { self.groups(rows)? } else { Vec::new() };
        let weigh = |(row, position): (usize, Option<usize>)| {
            let epoch = &schedule.epochs[position?];
            let is_outlying = |(column, ceiling): (&usize, &f64)| {
                number_at(&rows.columns[*column], row).is_some_and(|value| value.is_nan() || value.abs() > *ceiling)
            };
            let weight = epoch.weights.of(groups.get(row).copied().flatten().unwrap_or_default());
            (weight > 1 && !self.values.iter().zip(&epoch.ceilings).any(is_outlying)).then_some((position?, weight))
        };
        Ok(epochs.into_iter().enumerate().map(weigh).collect())
    }

    /// Samples rows that enter or leave the window. Returns the rows taken, with their stamps.
    pub fn sample(&self, rows: Delta, stamps: Vec<Stamp>) -> Result<(Delta, Vec<Stamp>)> {
        let mut schedule = self.schedule.lock();
        for row in self.stride.lock().rows(rows.len(), VALUE_STRIDE) {
            for (column, sizes) in self.values.iter().zip(&mut schedule.values) {
                if let Some(value) = number_at(&rows.columns[*column], row) {
                    sizes.add(value.abs());
                }
            }
        }
        schedule.offered += rows.len();
        let mut is_taken = Vec::new();
        let mut counts = Vec::new();
        let mut marks = Vec::new();
        let mut kept = Vec::new();
        for (row, (sampled, stamp)) in self.weights(&schedule, &rows, &stamps)?.into_iter().zip(stamps).enumerate() {
            let draw = Draw::of(stamp.1, self.seed);
            let mut weight = 1;
            if let Some((position, given)) = sampled {
                let epoch = &mut schedule.epochs[position];
                weight = if draw.repair_rank() < epoch.repaired { 1 } else { given };
                epoch.rows += usize::from(rows.counts[row] > 0);
                epoch.times = Some(widened(epoch.times.take(), stamp.0));
            }
            let takes_row = draw.is_taken_at(weight);
            is_taken.push(takes_row);
            if takes_row {
                counts.push(rows.counts[row] * i64::from(weight));
                marks.push(draw.mark(weight));
                kept.push(stamp);
            }
        }
        let mut taken = Delta { counts, ..rows.filter(&BooleanArray::from(is_taken))? };
        taken.columns.push(Arc::new(Int64Array::from(marks)));
        Ok((taken, kept))
    }

    /// The changes that undo the sampling of the rows of `epoch` whose repair rank is below `until`: each is added with
    /// weight 1, and its scaled copy, if it was taken, is retracted.
    pub fn repair(&self, rows: &Delta, stamps: &[Stamp], (epoch, until): (usize, f64)) -> Result<Delta> {
        let schedule = self.schedule.lock();
        let mut order = Vec::new();
        let mut counts = Vec::new();
        let mut marks = Vec::new();
        for (row, sampled) in (0..).zip(self.weights(&schedule, rows, stamps)?) {
            let draw = Draw::of(stamps[row as usize].1, self.seed);
            let is_due =
                |position| position == epoch && (schedule.epochs[epoch].repaired..until).contains(&draw.repair_rank());
            let Some((_, weight)) = sampled.filter(|(position, _)| is_due(*position)) else { continue };
            let before = draw.is_taken_at(weight).then(|| (-i64::from(weight), draw.mark(weight)));
            for (count, mark) in [(1, draw.mark(1))].into_iter().chain(before) {
                order.push(row);
                counts.push(count);
                marks.push(mark);
            }
        }
        let mut changes = Delta { counts, ..rows.reordered(order)? };
        changes.columns.push(Arc::new(Int64Array::from(marks)));
        Ok(changes)
    }
}

fn widened(times: Option<std::ops::RangeInclusive<Micros>>, time: Micros) -> std::ops::RangeInclusive<Micros> {
    times.map_or(time..=time, |times| time.min(*times.start())..=time.max(*times.end()))
}
