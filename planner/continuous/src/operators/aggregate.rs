//! Grouping and aggregation, which without aggregate calls is duplicate elimination. A group that changes in a step
//! retracts its old row and emits a new one.

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use serde_bytes::ByteBuf;
use stardb_functions::memory::ENTRY_BYTES;
use stardb_storage::{Tolerance, Type};
use stardb_types::value::{ColumnBuilder, Value};
use stardb_types::{Error, Result};

use super::aggregator::{AggregateState, Aggregator};
use super::{Operator, OperatorConfig, Round};
use crate::approximate::ErrorBound;
use crate::delta::{Changes, Delta, RowCodec, RowError};
use crate::profile::{Moments, Stride, VALUE_STRIDE};
use crate::spec::AggregateCall;

/// A group's results, or why it has none.
type GroupResult = Result<Vec<Value<'static>>>;

struct Group {
    rows: i64,
    states: Vec<AggregateState>,
    /// The result that was last emitted, if the group is in the output.
    emitted: Option<GroupResult>,
    is_dirty: bool,
    bytes: usize,
}

impl Group {
    /// Recomputes the group's size, and adjusts `total` by the difference.
    fn update_bytes(&mut self, key: &[u8], total: &mut usize) {
        let states = self.states.iter().map(|state| state.bytes() + size_of::<Value>());
        let bytes = self.emitted.as_ref().map_or(0, |_| 2 * ENTRY_BYTES + key.len() + states.sum::<usize>());
        *total = *total + bytes - std::mem::replace(&mut self.bytes, bytes);
    }
}

pub(super) struct Aggregate {
    pub keys: usize,
    pub codec: RowCodec,
    pub aggregators: Vec<Aggregator>,
    /// Statistics of each aggregator's recent input values, for EXPLAIN ANALYZE.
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
    fn new(aggregators: &[Aggregator]) -> Self {
        Self {
            keys: Changes::default(),
            values: aggregators.iter().map(|aggregator| ColumnBuilder::new(&aggregator.returns, 0)).collect(),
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
        config: &OperatorConfig,
    ) -> Result<Self> {
        let aggregator = |(function, returns)| Aggregator::new(function, input, returns, only_grows, config.runtime);
        let aggregators: Vec<_> = functions.iter().zip(&output[keys..]).map(aggregator).collect::<Result<_>>()?;
        let mut aggregate = Self {
            keys,
            codec: RowCodec::new(&input[..keys])?,
            values: vec![Moments::default(); aggregators.len()],
            aggregators,
            stride: Stride::default(),
            tolerance: config.tolerance,
            is_shrinking: false,
            groups: IndexMap::default(),
            bytes: 0,
        };
        if keys == 0 {
            let mut only = vec![aggregate.position(&[])];
            aggregate.emit_changes(
                &mut only,
                0,
                &mut Output::new(&aggregate.aggregators),
                &mut Round::at(0, usize::MAX),
            )?;
        }
        Ok(aggregate)
    }

    fn position(&mut self, key: &[u8]) -> usize {
        self.groups.get_index_of(key).unwrap_or_else(|| {
            let states = self.aggregators.iter().map(|aggregator| aggregator.empty()).collect();
            self.groups.insert_full(key.into(), Group { rows: 0, states, emitted: None, is_dirty: false, bytes: 0 }).0
        })
    }

    /// Ends a step: emits the changed results of the `dirty` groups, and removes the groups that have become empty.
    fn emit_changes(
        &mut self,
        dirty: &mut Vec<usize>,
        step: i64,
        output: &mut Output,
        round: &mut Round,
    ) -> Result<()> {
        for position in dirty.iter() {
            let Some((key, group)) = self.groups.get_index_mut(*position) else { continue };
            for (aggregator, state) in self.aggregators.iter().zip(&mut group.states).filter(|_| self.is_shrinking) {
                if group.rows == 0 {
                    *state = aggregator.empty();
                }
                self.tolerance.iter().try_for_each(|tolerance| aggregator.shrink(state, tolerance))?;
            }
            let results =
                self.aggregators.iter().zip(&mut group.states).map(|(aggregator, state)| aggregator.result(state));
            let emitted: Option<GroupResult> = (group.rows > 0 || self.keys == 0).then(|| results.collect());
            if !matches!((&group.emitted, &emitted), (Some(Ok(before)), Some(Ok(after))) if before == after) {
                for (emitted, count) in [(&group.emitted, -1), (&emitted, 1)] {
                    match emitted {
                        Some(Ok(values)) => output.push(key, values, step, count)?,
                        Some(Err(error)) => round.errors.push(RowError { step, error: error.clone(), count }),
                        None => {}
                    }
                }
                group.emitted = emitted;
            }
            group.update_bytes(key, &mut self.bytes);
            group.is_dirty = false;
        }
        // Highest position first, so that no `swap_remove` moves a group that is still to be removed.
        dirty.retain(|position| self.groups[*position].emitted.is_none());
        dirty.sort_unstable();
        for position in dirty.drain(..).rev() {
            self.groups.swap_remove_index(position);
        }
        Ok(())
    }
}

impl Operator for Aggregate {
    fn step(&mut self, inputs: &[&Delta], round: &mut Round) -> Result<Delta> {
        let delta = inputs[0];
        let mut output = Output::new(&self.aggregators);
        let mut dirty = Vec::new();
        let keys = self.codec.encode_keys(&delta.columns[..self.keys])?;
        let prepared =
            self.aggregators.iter().map(|aggregator| aggregator.prepare(delta)).collect::<Result<Vec<_>>>()?;
        for row in self.stride.rows(delta.len(), VALUE_STRIDE).filter(|row| delta.counts[*row] > 0) {
            for (aggregator, values) in self.aggregators.iter().zip(&mut self.values) {
                if let Some(value) = aggregator.addend(delta, row) {
                    values.add(value);
                }
            }
        }
        for (step, rows) in delta.by_step() {
            for row in rows {
                let position = self.position(keys.get(row));
                let group = &mut self.groups[position];
                if !group.is_dirty {
                    group.is_dirty = true;
                    dirty.push(position);
                }
                group.rows += delta.counts[row];
                for ((aggregator, state), prepared) in self.aggregators.iter().zip(&mut group.states).zip(&prepared) {
                    aggregator.add(state, delta, prepared, row)?;
                }
            }
            self.emit_changes(&mut dirty, step, &mut output, round)?;
        }
        output.finish(&self.codec)
    }

    fn current_rows(&self) -> Result<Delta> {
        let mut output = Output::new(&self.aggregators);
        for (key, group) in &self.groups {
            group.emitted.iter().flatten().try_for_each(|values| output.push(key, values, 0, 1))?;
        }
        output.finish(&self.codec)
    }

    fn stored_inputs(&self) -> Vec<usize> {
        vec![0]
    }

    fn shrink(&mut self) -> Result<()> {
        let Some(tolerance) = self.tolerance.filter(|_| !self.is_shrinking) else { return Ok(()) };
        self.is_shrinking = true;
        self.aggregators.iter_mut().for_each(Aggregator::start_shrinking);
        // The results already emitted are exact, and stay as they are until their groups change.
        for (key, group) in &mut self.groups {
            self.aggregators
                .iter()
                .zip(&mut group.states)
                .try_for_each(|(aggregator, state)| aggregator.shrink(state, &tolerance))?;
            group.update_bytes(key, &mut self.bytes);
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
            .filter(|(aggregator, values)| values.count > 0.0 && !aggregator.is_count());
        let values = known.map(|(aggregator, values)| format!("Values of {}: {values}", aggregator.name()));
        [format!("Groups: {}", self.groups.len())].into_iter().chain(values).collect()
    }

    fn save(&self) -> Option<Vec<u8>> {
        if self.is_shrinking {
            return None;
        }
        let groups = self.groups.iter().map(|(key, group)| {
            let states = group.states.iter().map(|state| state.encode().map(ByteBuf::from));
            Ok((key, group.rows, states.collect::<Result<Vec<_>>>()?))
        });
        bincode::serialize(&groups.collect::<Result<Vec<_>>>().ok()?).ok()
    }

    fn restore(&mut self, saved: &[u8], round: &mut Round) -> Result<()> {
        /// A group's key, its number of rows, and the state of each aggregate.
        type SavedGroup<'a> = (Box<[u8]>, i64, Vec<&'a [u8]>);
        let groups: Vec<SavedGroup> = bincode::deserialize(saved).map_err(Error::internal)?;
        let mut all = Vec::new();
        for (key, rows, states) in groups {
            let position = self.position(&key);
            all.push(position);
            let group = &mut self.groups[position];
            group.rows = rows;
            group.states.iter_mut().zip(states).try_for_each(|(state, encoded)| state.restore(encoded))?;
        }
        self.emit_changes(&mut all, 0, &mut Output::new(&self.aggregators), round)
    }

    fn bytes(&self) -> usize {
        self.bytes
    }
}
