//! The sampling operator, which sits in a stream's source. A row that it takes counts for as many as its weight,
//! so every count and sum above is scaled. A last column marks the rows whose contributions are tracked.

use std::sync::Arc;

use arrow::array::{BooleanArray, Int64Array};
use parking_lot::Mutex;
use stardb_functions::aggregate::multiset::number_at;
use stardb_query::Runtime;
use stardb_storage::{Arrival, Micros, Type};
use stardb_types::Result;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::approximate::Schedule;
use crate::delta::{Delta, RowCodec};
use crate::operators::{Expressions, Stamp};
use crate::profile::{Stride, VALUE_STRIDE};
use crate::spec::Sampling;

const WEIGHT_BITS: u32 = 20;
/// Of the rows that are taken whole, one in so many is marked, for the profiler.
const PROFILED: u32 = 8;

/// A row's weight, and enough bits to tell it from the others. It is zero for a row that is not tracked.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Mark(pub i64);

impl Mark {
    pub fn weight(self) -> i64 {
        (self.0 & ((1 << WEIGHT_BITS) - 1)).max(1)
    }
}

/// What a group is known by, given its encoded keys.
pub(crate) fn group_id(keys: &[u8]) -> i64 {
    xxh3_64(keys) as i64
}

/// A row's lot, which is the same whenever it is drawn.
#[derive(Clone, Copy)]
struct Lot(u64);

impl Lot {
    fn of(arrival: Arrival, seed: u64) -> Self {
        Self(xxh3_64_with_seed(&(u128::from(arrival.commit.0) << 32 | u128::from(arrival.ordinal)).to_le_bytes(), seed))
    }

    fn wins(self, weight: u32) -> bool {
        (u64::from(self.0 as u32) * u64::from(weight)) >> 32 == 0
    }

    /// Where it comes in the order in which rows are made up for, from 0 to 1.
    fn turn(self) -> f64 {
        f64::from((self.0 >> 32) as u32) / 2_f64.powi(32)
    }

    fn mark(self, weight: u32) -> i64 {
        if weight > 1 || self.wins(PROFILED) {
            (self.0 >> WEIGHT_BITS << WEIGHT_BITS) as i64 | i64::from(weight)
        } else {
            0
        }
    }
}

pub(crate) struct Sampler {
    pub schedule: Arc<Mutex<Schedule>>,
    seed: u64,
    keys: Option<(Expressions, RowCodec)>,
    values: Vec<usize>,
    stride: Mutex<Stride>,
}

impl Sampler {
    pub fn new(
        sampling: &Sampling,
        types: &[Type],
        (schedule, seed): (Arc<Mutex<Schedule>>, u64),
        runtime: &Runtime,
    ) -> Result<Self> {
        let compiled = |(keys, key_types): &(Vec<_>, Vec<_>)| -> Result<_> {
            Ok((Expressions::new(keys, types, runtime)?, RowCodec::new(key_types)?))
        };
        schedule.lock().values.resize(sampling.values.len(), Default::default());
        let keys = sampling.keys.as_ref().map(compiled).transpose()?;
        Ok(Self { schedule, seed, keys, values: sampling.values.clone(), stride: Mutex::default() })
    }

    /// Each row's group, unless its keys fail.
    fn groups(&self, rows: &Delta) -> Result<Vec<Option<i64>>> {
        let Some((keys, codec)) = &self.keys else { return Ok(vec![None; rows.len()]) };
        let (values, good) = keys.evaluate(rows, &mut |_, _| ())?;
        let (encoded, mut next) = (codec.encode_keys(&values)?, 0..);
        let is_good = |row: usize| good.as_ref().is_none_or(|good| good.value(row));
        Ok((0..rows.len())
            .map(|row| is_good(row).then(|| next.next()).flatten().map(|at| group_id(encoded.get(at))))
            .collect())
    }

    /// Each row's epoch and its weight there, if that is more than one.
    fn weights(&self, schedule: &Schedule, rows: &Delta, stamps: &[Stamp]) -> Result<Vec<Option<(usize, u32)>>> {
        let mut last = None;
        let epochs = stamps.iter().map(|(_, Arrival { commit, .. })| match last {
            Some((known, position)) if known == *commit => position,
            _ => last.insert((*commit, schedule.position_of(*commit))).1,
        });
        let epochs: Vec<_> = epochs.collect();
        let needs_groups = epochs.iter().flatten().any(|epoch| schedule.epochs[*epoch].weights.tells_groups_apart());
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

    /// The sample of some rows that enter or leave, with its stamps.
    pub fn sample(&self, rows: Delta, stamps: Vec<Stamp>) -> Result<(Delta, Vec<Stamp>)> {
        let mut schedule = self.schedule.lock();
        for row in self.stride.lock().rows(rows.len(), VALUE_STRIDE) {
            for (column, sizes) in self.values.iter().zip(&mut schedule.values) {
                number_at(&rows.columns[*column], row).inspect(|value| sizes.add(value.abs()));
            }
        }
        schedule.offered += rows.len();
        let (mut is_taken, mut counts, mut marks, mut kept) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (row, (sampled, stamp)) in self.weights(&schedule, &rows, &stamps)?.into_iter().zip(stamps).enumerate() {
            let (lot, mut weight) = (Lot::of(stamp.1, self.seed), 1);
            if let Some((position, given)) = sampled {
                let epoch = &mut schedule.epochs[position];
                weight = if lot.turn() < epoch.repaired { 1 } else { given };
                epoch.rows += usize::from(rows.counts[row] > 0);
                epoch.times = Some(widened(epoch.times.take(), stamp.0));
            }
            if *is_taken.push_mut(lot.wins(weight)) {
                counts.push(rows.counts[row] * i64::from(weight));
                marks.push(lot.mark(weight));
                kept.push(stamp);
            }
        }
        let mut taken = Delta { counts, ..rows.filter(&BooleanArray::from(is_taken))? };
        taken.columns.push(Arc::new(Int64Array::from(marks)));
        Ok((taken, kept))
    }

    /// What turns some rows of the window into whole ones, if they are of an epoch and their turn is before `until`.
    pub fn repair(&self, rows: &Delta, stamps: &[Stamp], (epoch, until): (usize, f64)) -> Result<Delta> {
        let schedule = self.schedule.lock();
        let (mut order, mut counts, mut marks) = (Vec::new(), Vec::new(), Vec::new());
        for (row, sampled) in (0..).zip(self.weights(&schedule, rows, stamps)?) {
            let lot = Lot::of(stamps[row as usize].1, self.seed);
            let is_due = |position| position == epoch && (schedule.epochs[epoch].repaired..until).contains(&lot.turn());
            let Some((_, weight)) = sampled.filter(|(position, _)| is_due(*position)) else { continue };
            let before = lot.wins(weight).then(|| (-i64::from(weight), lot.mark(weight)));
            for (count, mark) in [(1, lot.mark(1))].into_iter().chain(before) {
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
