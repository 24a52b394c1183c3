//! Counts and sums over a stream that may be sampled, and the statistics for their error bounds.
//!
//! Rows arrive with their counts already scaled, so the aggregate is the usual one. The unit of sampling is a row of
//! the stream, which a join may have turned into many rows. So the operator tracks each stream row's whole contribution
//! to a group, and identifies the stream row by the sampler's mark.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{AsArray, Int64Array};
use arrow::datatypes::Int64Type;
use foldhash::HashMap;
use parking_lot::Mutex;
use stardb_functions::accuracy::{Method, UNBOUNDED, tail_exponent};
use stardb_functions::aggregate::multiset::number_at;
use stardb_functions::aggregate::{Additive, ExactSum};
use stardb_functions::memory::ENTRY_BYTES;
use stardb_types::{Error, Result};

use super::aggregate::Aggregate;
use super::{Operator, OperatorConfig, Round};
use crate::approximate::{ErrorBound, Population, SamplingSchedule, Stratum, bound};
use crate::delta::Delta;
use crate::operators::sampler::{SampleMark, group_id};

/// At most this many of the largest groups have their own sampling rates. The others are exact.
const STRATA: usize = 256;
/// Where all groups share a rate, it is chosen for the largest groups that together hold this fraction of the rows.
const BOUNDED_SHARE: f64 = 0.9;
/// A group needs this many marked rows for its mean and deviation to count as known.
const KNOWN_ROWS: i64 = 16;
/// The histogram of contributions drops this many low bits of each float, so that similar sizes share a bucket.
const BLURRED_BITS: u32 = 49;

/// The contributions of the marked rows to one count or sum.
#[derive(Default, Clone)]
struct Contributions {
    /// The sum of the contributions before scaling, and the sum of their squares.
    sum: ExactSum,
    squares: ExactSum,
    variance: ExactSum,
    /// A histogram of the scaled contributions' absolute values.
    sizes: BTreeMap<u64, i64>,
}

struct Group {
    /// The group's row count after scaling.
    rows: i64,
    /// The number of marked stream rows that contribute to the group.
    marked: i64,
    measures: Vec<Contributions>,
}

impl Group {
    /// Counts one marked row in or out, given what it adds to each measure after scaling.
    fn add(&mut self, scaled: &[f64], weight: f64, sign: i64) {
        self.marked += sign;
        for (measure, scaled) in self.measures.iter_mut().zip(scaled) {
            measure.sum.add(scaled / weight, sign);
            measure.squares.add((scaled / weight).powi(2), sign);
            if weight > 1.0 {
                measure.variance.add(scaled * scaled * (1.0 - 1.0 / weight), sign);
                let size = scaled.abs().to_bits() >> BLURRED_BITS;
                let count = measure.sizes.entry(size).or_default();
                *count += sign;
                if *count == 0 {
                    measure.sizes.remove(&size);
                }
            }
        }
    }
}

/// How many rows a join has made of one marked row, and what they add to each measure.
type Joined = (i64, Vec<f64>);

pub(super) struct Estimate {
    aggregate: Aggregate,
    is_stratified: bool,
    confidence: f64,
    schedule: Arc<Mutex<SamplingSchedule>>,
    groups: HashMap<i64, Group>,
    /// Present if the input has a join: the totals for each group and marked row.
    joined: Option<HashMap<(i64, SampleMark), Joined>>,
    /// The number of rows before scaling.
    taken: i64,
}

fn value_of(sum: &ExactSum) -> f64 {
    sum.value().unwrap_or(f64::INFINITY)
}

impl Estimate {
    pub fn new(aggregate: Aggregate, is_stratified: bool, has_join: bool, config: &OperatorConfig) -> Result<Self> {
        let (Some(tolerance), Some(schedule)) = (config.tolerance, config.schedule.clone()) else {
            return Err(Error::internal("only a query with max_error is sampled"));
        };
        let groups = HashMap::default();
        let joined = has_join.then(HashMap::default);
        Ok(Self { aggregate, is_stratified, confidence: tolerance.confidence, schedule, groups, joined, taken: 0 })
    }

    fn ids(&self, rows: &Delta) -> Result<Vec<i64>> {
        let keys = self.aggregate.codec.encode_keys(&rows.columns[..self.aggregate.keys])?;
        Ok((0..rows.len()).map(|row| group_id(keys.get(row))).collect())
    }

    fn with_ids(&self, mut rows: Delta) -> Result<Delta> {
        rows.columns.push(Arc::new(Int64Array::from(self.ids(&rows)?)));
        Ok(rows)
    }

    fn track(&mut self, rows: &Delta) -> Result<()> {
        let marks = rows.columns[rows.columns.len() - 1].as_primitive::<Int64Type>();
        let measures = &self.aggregate.aggregators;
        let mut scaled = Vec::new();
        for (row, id) in self.ids(rows)?.into_iter().enumerate() {
            let mark = SampleMark(marks.value(row));
            let count = rows.counts[row];
            let empty = || Group { rows: 0, marked: 0, measures: vec![Contributions::default(); measures.len()] };
            let group = self.groups.entry(id).or_insert_with(empty);
            let weight = mark.weight() as f64;
            group.rows += count;
            self.taken += count / mark.weight();
            if mark != SampleMark(0) {
                scaled.clear();
                scaled.extend(
                    measures.iter().map(|measure| measure.addend(rows, row).unwrap_or(0.0) * count.abs() as f64),
                );
                if let Some(joined) = &mut self.joined {
                    let (joined_rows, sums) = joined.entry((id, mark)).or_insert_with(|| (0, vec![0.0; scaled.len()]));
                    if *joined_rows != 0 {
                        group.add(sums, weight, -1);
                    }
                    *joined_rows += count;
                    sums.iter_mut().zip(&scaled).for_each(|(sum, more)| *sum += more * count.signum() as f64);
                    if *joined_rows != 0 {
                        group.add(sums, weight, 1);
                    } else {
                        joined.remove(&(id, mark));
                    }
                } else {
                    group.add(&scaled, weight, count.signum());
                }
            }
            if group.rows == 0 && group.marked == 0 {
                self.groups.remove(&id);
            }
        }
        Ok(())
    }

    /// Each group that the result has, with the estimate of each measure.
    fn estimates(&self) -> Result<Vec<(i64, Vec<f64>)>> {
        let rows = self.aggregate.current_rows()?;
        let values = |row: usize| {
            rows.columns[self.aggregate.keys..].iter().map(|column| number_at(column, row).unwrap_or(0.0)).collect()
        };
        Ok(self.ids(&rows)?.into_iter().enumerate().map(|(row, id)| (id, values(row))).collect())
    }

    fn exponent(&self) -> f64 {
        tail_exponent(self.confidence, self.groups.len().max(1) * self.aggregate.aggregators.len())
    }

    fn has_average(&self) -> bool {
        self.aggregate.aggregators.iter().any(|measure| measure.additive == Some(Additive::AveragedSum))
    }

    /// The error bound of a group whose rows were sampled with at most `weight`.
    fn error_of(&self, group: &Group, estimates: &[f64], weight: u32) -> f64 {
        let error_of = |((tracked, estimate), measure): ((&Contributions, &f64), &super::aggregator::Aggregator)| {
            // The sample may happen to have none of the rows with that weight.
            let usual = if measure.is_count() { 1.0 } else { estimate.abs() / group.rows as f64 };
            let seen =
                tracked.sizes.last_key_value().map_or(0.0, |(size, _)| f64::from_bits((size + 1) << BLURRED_BITS));
            bound(*estimate, value_of(&tracked.variance), seen.max(f64::from(weight) * usual), self.exponent())
        };
        let error =
            group.measures.iter().zip(estimates).zip(&self.aggregate.aggregators).map(error_of).fold(0.0, f64::max);
        match self.has_average() {
            false => error,
            true if error < 1.0 => (2.0 * error / (1.0 - error)).min(UNBOUNDED),
            true => UNBOUNDED,
        }
    }
}

impl Operator for Estimate {
    fn step(&mut self, inputs: &[&Delta], round: &mut Round) -> Result<Delta> {
        self.track(inputs[0])?;
        let changes = self.aggregate.step(inputs, round)?;
        self.with_ids(changes)
    }

    fn current_rows(&self) -> Result<Delta> {
        self.with_ids(self.aggregate.current_rows()?)
    }

    fn stored_inputs(&self) -> Vec<usize> {
        vec![0]
    }

    fn save(&self) -> Option<Vec<u8>> {
        None
    }

    fn bytes(&self) -> usize {
        let measures = self.aggregate.aggregators.len();
        let joined = self.joined.as_ref().map_or(0, HashMap::len);
        let groups = self.groups.len() * measures * (size_of::<Contributions>() + 2 * ENTRY_BYTES);
        self.aggregate.bytes() + groups + joined * (ENTRY_BYTES + 8 * measures) + self.schedule.lock().bytes()
    }

    fn error_bound(&self) -> Result<Option<ErrorBound>> {
        let widest = self.schedule.lock().widest();
        if widest.is_exact() {
            return Ok(None);
        }
        let error_of = |(id, estimates): (i64, Vec<f64>)| match widest.of(id) {
            1 => (id, 0.0),
            weight => (id, self.groups.get(&id).map_or(UNBOUNDED, |group| self.error_of(group, &estimates, weight))),
        };
        let by_group: HashMap<_, _> = self.estimates()?.into_iter().map(error_of).collect();
        let mut error_bound =
            ErrorBound::of(Method::Sample, by_group.values().copied().reduce(f64::max).unwrap_or(UNBOUNDED));
        let rows: i64 = self.groups.values().map(|group| group.rows).sum();
        error_bound.accuracy.sample_rate =
            if rows > 0 { self.taken as f64 / rows as f64 } else { 1.0 / f64::from(widest.of(0)) };
        if self.aggregate.keys > 0 {
            error_bound.accuracy.may_lack_groups = widest.samples_unknown_groups(|id| by_group.contains_key(id));
            error_bound.by_group = by_group;
        }
        Ok(Some(error_bound))
    }

    fn strata(&self) -> Result<Vec<Stratum>> {
        let known = |(id, estimates): (i64, Vec<f64>)| Some((id, self.groups.get(&id)?, estimates));
        let mut groups: Vec<_> = self.estimates()?.into_iter().filter_map(known).collect();
        groups.sort_unstable_by_key(|(id, group, _)| (-group.rows, *id));
        if !self.is_stratified {
            let mut left = BOUNDED_SHARE * groups.iter().map(|(_, group, _)| group.rows as f64).sum::<f64>();
            let larger = groups
                .iter()
                .take_while(|(_, group, _)| {
                    left -= group.rows as f64;
                    left > 0.0
                })
                .count();
            groups = groups.into_iter().skip(larger).take(1).collect();
        }
        let stratum = |(id, group, estimates): (i64, &Group, Vec<f64>)| {
            let population = |(tracked, estimate): (&Contributions, f64)| {
                let mean = value_of(&tracked.sum) / group.marked as f64;
                let deviation = (value_of(&tracked.squares) / group.marked as f64 - mean * mean).max(0.0).sqrt();
                Population { size: (estimate / mean).abs(), mean, deviation }
            };
            let populations = group.measures.iter().zip(estimates).map(population).collect();
            Stratum {
                group: self.is_stratified.then_some(id),
                populations,
                exponent: self.exponent(),
                has_average: self.has_average(),
            }
        };
        Ok(groups.into_iter().take(STRATA).filter(|(_, group, _)| group.marked >= KNOWN_ROWS).map(stratum).collect())
    }

    fn describe(&self) -> Vec<String> {
        self.aggregate.describe()
    }
}
