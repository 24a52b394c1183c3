//! Grouping and aggregation, which without functions is duplicate elimination. A group that changes
//! in a step takes back its row and gives a new one.

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use serde_bytes::ByteBuf;
use stardb_functions::memory::ENTRY_BYTES;
use stardb_storage::{Tolerance, Type};
use stardb_types::value::{ColumnBuilder, Value};
use stardb_types::{Error, Result};

use super::aggregator::{Aggregator, State};
use super::{Operator, OperatorConfig, Round};
use crate::approximate::ErrorBound;
use crate::delta::{Changes, Delta, RowCodec, RowError};
use crate::profile::{Moments, Stride, VALUE_STRIDE};
use crate::spec::AggregateCall;

/// A group's results, or why it has none.
type Shown = Result<Vec<Value<'static>>>;

struct Group {
    rows: i64,
    states: Vec<State>,
    shown: Option<Shown>,
    is_dirty: bool,
    bytes: usize,
}

impl Group {
    /// Brings its share of a total size up to date.
    fn measure(&mut self, key: &[u8], total: &mut usize) {
        let states = self.states.iter().map(|state| state.bytes() + size_of::<Value>());
        let bytes = self.shown.as_ref().map_or(0, |_| 2 * ENTRY_BYTES + key.len() + states.sum::<usize>());
        *total = *total + bytes - std::mem::replace(&mut self.bytes, bytes);
    }
}

pub(super) struct Aggregate {
    pub keys: usize,
    pub codec: RowCodec,
    pub aggregators: Vec<Aggregator>,
    /// The values that each measure has taken of late.
    values: Vec<Moments>,
    stride: Stride,
    tolerance: Option<Tolerance>,
    /// Whether large states become sketches.
    is_shrinking: bool,
    groups: IndexMap<Box<[u8]>, Group, RandomState>,
    bytes: usize,
}

struct Output {
    keys: Changes,
    values: Vec<ColumnBuilder>,
}

impl Output {
    fn new(measures: &[Aggregator]) -> Self {
        Self {
            keys: Changes::default(),
            values: measures.iter().map(|measure| ColumnBuilder::new(&measure.returns, 0)).collect(),
        }
    }

    fn push(&mut self, key: &[u8], values: &[Value], step: i64, count: i64) -> Result<()> {
        self.keys.push(key, step, count);
        self.values.iter_mut().zip(values).try_for_each(|(column, value)| column.push(value))
    }

    fn finish(self, codec: &RowCodec) -> Result<Delta> {
        let mut delta = self.keys.finish(codec)?;
        delta.columns.extend(self.values.into_iter().map(ColumnBuilder::finish));
        Ok(delta)
    }
}

impl Aggregate {
    pub fn new(
        keys: usize,
        functions: &[AggregateCall],
        (input, output): (&[Type], &[Type]),
        only_grows: bool,
        setting: &OperatorConfig,
    ) -> Result<Self> {
        let measure = |(function, returns)| Aggregator::new(function, input, returns, only_grows, setting.runtime);
        let measures: Vec<_> = functions.iter().zip(&output[keys..]).map(measure).collect::<Result<_>>()?;
        let mut aggregate = Self {
            keys,
            codec: RowCodec::new(&input[..keys])?,
            values: vec![Moments::default(); measures.len()],
            aggregators: measures,
            stride: Stride::default(),
            tolerance: setting.tolerance,
            is_shrinking: false,
            groups: IndexMap::default(),
            bytes: 0,
        };
        if keys == 0 {
            let mut only = vec![aggregate.position(&[])];
            aggregate.show(&mut only, 0, &mut Output::new(&aggregate.aggregators), &mut Round::at(0, usize::MAX))?;
        }
        Ok(aggregate)
    }

    fn position(&mut self, key: &[u8]) -> usize {
        self.groups.get_index_of(key).unwrap_or_else(|| {
            let states = self.aggregators.iter().map(|measure| measure.empty()).collect();
            self.groups.insert_full(key.into(), Group { rows: 0, states, shown: None, is_dirty: false, bytes: 0 }).0
        })
    }

    /// Ends a step for the groups that it has touched.
    fn show(&mut self, dirty: &mut Vec<usize>, step: i64, output: &mut Output, round: &mut Round) -> Result<()> {
        for position in dirty.iter() {
            let Some((key, group)) = self.groups.get_index_mut(*position) else { continue };
            for (measure, state) in self.aggregators.iter().zip(&mut group.states).filter(|_| self.is_shrinking) {
                if group.rows == 0 {
                    *state = measure.empty();
                }
                self.tolerance.iter().try_for_each(|tolerance| measure.shrink(state, tolerance))?;
            }
            let results = self.aggregators.iter().zip(&mut group.states).map(|(measure, state)| measure.result(state));
            let shown: Option<Shown> = (group.rows > 0 || self.keys == 0).then(|| results.collect());
            if !matches!((&group.shown, &shown), (Some(Ok(before)), Some(Ok(after))) if before == after) {
                for (shown, count) in [(&group.shown, -1), (&shown, 1)] {
                    match shown {
                        Some(Ok(values)) => output.push(key, values, step, count)?,
                        Some(Err(error)) => round.errors.push(RowError { step, error: error.clone(), count }),
                        None => {}
                    }
                }
                group.shown = shown;
            }
            group.measure(key, &mut self.bytes);
            group.is_dirty = false;
        }
        // From the last, so that no removal moves a group that is still to go.
        dirty.retain(|position| self.groups[*position].shown.is_none());
        dirty.sort_unstable();
        dirty.drain(..).rev().for_each(|position| _ = self.groups.swap_remove_index(position));
        Ok(())
    }
}

impl Operator for Aggregate {
    fn step(&mut self, inputs: &[&Delta], round: &mut Round) -> Result<Delta> {
        let (delta, mut output, mut dirty) = (inputs[0], Output::new(&self.aggregators), Vec::new());
        let keys = self.codec.encode_keys(&delta.columns[..self.keys])?;
        let prepared = self.aggregators.iter().map(|measure| measure.prepare(delta)).collect::<Result<Vec<_>>>()?;
        for row in self.stride.rows(delta.len(), VALUE_STRIDE).filter(|row| delta.counts[*row] > 0) {
            self.aggregators
                .iter()
                .zip(&mut self.values)
                .for_each(|(measure, values)| _ = measure.addend(delta, row).map(|value| values.add(value)));
        }
        for (step, rows) in delta.by_step() {
            for row in rows {
                let position = self.position(keys.get(row));
                let group = &mut self.groups[position];
                dirty.extend((!std::mem::replace(&mut group.is_dirty, true)).then_some(position));
                group.rows += delta.counts[row];
                for ((measure, state), prepared) in self.aggregators.iter().zip(&mut group.states).zip(&prepared) {
                    measure.add(state, delta, prepared, row)?;
                }
            }
            self.show(&mut dirty, step, &mut output, round)?;
        }
        output.finish(&self.codec)
    }

    fn held(&self) -> Result<Delta> {
        let mut output = Output::new(&self.aggregators);
        for (key, group) in &self.groups {
            group.shown.iter().flatten().try_for_each(|values| output.push(key, values, 0, 1))?;
        }
        output.finish(&self.codec)
    }

    fn stored(&self) -> Vec<usize> {
        vec![0]
    }

    fn shrink(&mut self) -> Result<()> {
        let Some(tolerance) = self.tolerance.filter(|_| !self.is_shrinking) else { return Ok(()) };
        self.is_shrinking = true;
        self.aggregators.iter_mut().for_each(Aggregator::start_shrinking);
        // What has been shown is exact, and stands until its group changes.
        for (key, group) in &mut self.groups {
            self.aggregators
                .iter()
                .zip(&mut group.states)
                .try_for_each(|(measure, state)| measure.shrink(state, &tolerance))?;
            group.measure(key, &mut self.bytes);
        }
        Ok(())
    }

    fn error_bound(&self) -> Result<Option<ErrorBound>> {
        let Some(tolerance) = self.tolerance.filter(|_| self.is_shrinking) else { return Ok(None) };
        let states = self.groups.values().flat_map(|group| &group.states);
        Ok(states.filter_map(|state| state.error_bound(tolerance.confidence)).reduce(ErrorBound::beside))
    }

    fn describe(&self) -> Vec<String> {
        let known = self
            .aggregators
            .iter()
            .zip(&self.values)
            .filter(|(measure, values)| values.count > 0.0 && !measure.is_count());
        let values = known.map(|(measure, values)| {
            format!("Values of {}: {values}", stardb_query::binder::output_name(measure.name()))
        });
        [format!("Groups: {}", self.groups.len())].into_iter().chain(values).collect()
    }

    fn save(&self) -> Option<Vec<u8>> {
        (!self.is_shrinking).then_some(())?;
        let groups = self.groups.iter().map(|(key, group)| {
            let states = group.states.iter().map(|state| state.encode().map(ByteBuf::from));
            Ok((key, group.rows, states.collect::<Result<Vec<_>>>()?))
        });
        bincode::serialize(&groups.collect::<Result<Vec<_>>>().ok()?).ok()
    }

    fn restore(&mut self, saved: &[u8], round: &mut Round) -> Result<()> {
        let groups: Vec<(Box<[u8]>, i64, Vec<&[u8]>)> = bincode::deserialize(saved).map_err(Error::internal)?;
        let mut all = Vec::new();
        for (key, rows, states) in groups {
            let position = *all.push_mut(self.position(&key));
            let group = &mut self.groups[position];
            group.rows = rows;
            group.states.iter_mut().zip(states).try_for_each(|(state, encoded)| state.restore(encoded))?;
        }
        self.show(&mut all, 0, &mut Output::new(&self.aggregators), round)
    }

    fn bytes(&self) -> usize {
        self.bytes
    }
}
