//! The relation-to-relation operators. Each takes the changes of its inputs, keeps what it must in a
//! synopsis, and gives the changes of its result.

mod aggregate;
mod aggregator;
mod estimate;
mod evaluate;

mod filter;
mod join;

mod bloom_set;
pub(crate) mod ordered;
mod plain;
mod row_window;
pub(crate) mod sampler;
mod seen_values;

mod temporal;
mod top;

use std::sync::Arc;

use parking_lot::Mutex;
use stardb_query::Runtime;
use stardb_query::results::Constraint;
use stardb_storage::{Micros, Tolerance};
use stardb_types::{Error, Result};
use xxhash_rust::xxh3::xxh3_64;

pub(super) use self::evaluate::{Expressions, Project, can_fail, is_widened_column};
pub(super) use self::filter::{Filter, conditions_of};
pub(super) use self::plain::{NowLifetime, WindowStub};
pub(super) use self::row_window::{RowWindow, Stamp};
use crate::approximate::{ErrorBound, SamplingSchedule, Stratum};
use crate::delta::{Delta, RowError};
use crate::spec::{Operation, OperatorPlan, SetKind};

/// One pass through the operators.
pub(crate) struct Round {
    /// The clock before the round and after it.
    pub before: Micros,
    pub now: Micros,
    /// Whether the round's steps are instants between `before` and `now`. Otherwise everything happens at `now`.
    pub steps_are_instants: bool,
    /// The most bytes that the running operator may emit at once.
    pub max_bytes: usize,
    /// The row errors of the running operator.
    pub errors: Vec<RowError>,
}

impl Round {
    pub fn at(now: Micros, max_bytes: usize) -> Self {
        Self { before: now, now, steps_are_instants: false, max_bytes, errors: Vec::new() }
    }

    /// Records that an expression has failed for one row of a delta.
    pub fn fail(&mut self, rows: &Delta, row: usize, error: Error) {
        self.errors.push(RowError { step: rows.steps[row], error, count: rows.counts[row] });
    }
}

/// An incremental operator. Its synopsis is the state that it keeps between rounds.
pub(crate) trait Operator: Send + Sync {
    /// Takes one delta for each input, empty if that input is unchanged, and returns the changes of the result.
    fn step(&mut self, inputs: &[&Delta], round: &mut Round) -> Result<Delta> {
        let changed = inputs.iter().enumerate().filter(|(_, delta)| !delta.is_empty());
        Delta::merge(changed.map(|(input, delta)| self.pass(input, delta, round)).collect::<Result<_>>()?)
    }

    /// The inputs whose rows, put through [`Self::pass`], give the whole result. If there are none,
    /// [`Self::current_rows`] gives the result.
    fn replayed_inputs(&self) -> Vec<usize> {
        Vec::new()
    }

    /// The output for some rows of an input, without changing the synopsis.
    fn pass(&self, _input: usize, _rows: &Delta, _round: &mut Round) -> Result<Delta> {
        Err(Error::internal("the operator needs its synopsis"))
    }

    /// The whole result, read from the synopsis.
    fn current_rows(&self) -> Result<Delta> {
        Ok(Delta::default())
    }

    /// The inputs whose current rows the operator must [`load`](Self::load) before it starts, in that order.
    fn stored_inputs(&self) -> Vec<usize> {
        Vec::new()
    }

    /// An input that has not been stored so far, and must be loaded before the operator can take these changes.
    fn starts_storing(&mut self, _inputs: &[&Delta]) -> Option<usize> {
        None
    }

    fn load(&mut self, _input: usize, rows: &Delta, round: &mut Round) -> Result<()> {
        self.step(&[rows], round).map(drop)
    }

    /// Whether [`Self::pass`] can produce a row error.
    fn can_fail(&self) -> bool {
        false
    }

    /// The next instant at which the clock alone changes the result.
    fn next_due(&self, _now: Micros) -> Option<Micros> {
        None
    }

    /// The changes that come right after an instant of the query, as when a `[NOW]` window empties.
    fn after_instant(&mut self) -> Result<Delta> {
        Ok(Delta::default())
    }

    /// The synopsis as bytes, or `None` if it must be loaded from the inputs after a restart.
    fn save(&self) -> Option<Vec<u8>> {
        self.stored_inputs().is_empty().then(Vec::new)
    }

    fn restore(&mut self, _saved: &[u8], _round: &mut Round) -> Result<()> {
        Ok(())
    }

    fn bytes(&self) -> usize {
        0
    }

    /// Frees what memory it can. Called when memory is short.
    fn shrink(&mut self) -> Result<()> {
        Ok(())
    }

    /// The inputs from which the operator has pruned rows that these changes need. The caller passes each such input,
    /// as it was before the changes, to [`Self::reload`].
    fn inputs_to_reload(&mut self, _inputs: &[&Delta], _round: &Round) -> Result<Vec<usize>> {
        Ok(Vec::new())
    }

    fn reload(&mut self, _input: usize, _rows: &Delta) -> Result<()> {
        Ok(())
    }

    /// If the operator has pruned rows that its whole result needs: empty copies that prune nothing, one for each
    /// [`KeyPartition`]. The union of their results is the whole result.
    fn partitioned_copies(&self, _max_bytes: usize) -> Vec<Box<dyn Operator>> {
        Vec::new()
    }

    /// Whether the operator gains by getting rows in the order of their arrival.
    fn wants_arrival_order(&self) -> bool {
        false
    }

    fn constraints(&self) -> Vec<Constraint> {
        Vec::new()
    }

    /// How far the result may be from the exact one. `None` if it is exact.
    fn error_bound(&self) -> Result<Option<ErrorBound>> {
        Ok(None)
    }

    /// The statistics from which the query's sampling rates are chosen.
    fn strata(&self) -> Result<Vec<Stratum>> {
        Ok(Vec::new())
    }

    /// The operator's statistics, as lines for EXPLAIN ANALYZE.
    fn describe(&self) -> Vec<String> {
        Vec::new()
    }
}

/// One hash partition of all keys: its number, and the number of partitions.
#[derive(Debug, Clone, Copy, PartialEq)]
struct KeyPartition(u64, u64);

impl KeyPartition {
    const WHOLE: Self = Self(0, 1);

    /// Enough partitions of `bytes` of state for each to take at most about half of `max_bytes`.
    fn all(bytes: usize, max_bytes: usize) -> impl Iterator<Item = Self> {
        let count = (2 * bytes / max_bytes) as u64 + 1;
        (0..count).map(move |number| Self(number, count))
    }

    fn has(self, key: &[u8]) -> bool {
        self.1 == 1 || xxh3_64(key) % self.1 == self.0
    }
}

/// What is needed to build an operator, besides its plan.
#[derive(Clone)]
pub(crate) struct OperatorConfig<'a> {
    pub runtime: &'a Runtime,
    pub lifetime: NowLifetime,
    pub max_bytes: usize,
    pub is_adaptive: bool,
    pub tolerance: Option<Tolerance>,
    pub schedule: Option<Arc<Mutex<SamplingSchedule>>>,
}

impl<'a> OperatorConfig<'a> {
    pub fn exact(runtime: &'a Runtime, lifetime: NowLifetime) -> Self {
        Self { runtime, lifetime, max_bytes: usize::MAX, is_adaptive: true, tolerance: None, schedule: None }
    }
}

/// How an operator's result can change.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ChangeProperties {
    /// The result never loses a row.
    pub only_grows: bool,
    /// The result depends on no stream, and so seldom changes.
    pub is_steady: bool,
}

/// Builds the operator for anything but a stream or a table, and says how its result can change.
pub(super) fn build(
    plan: &OperatorPlan,
    inputs: &[ChangeProperties],
    config: &OperatorConfig,
) -> Result<(Box<dyn Operator>, ChangeProperties)> {
    let OperatorConfig { runtime, lifetime, .. } = *config;
    let types = plan.inputs.first().map_or(&plan.types, |input| &input.types);
    let only_grows = inputs.iter().all(|input| input.only_grows);
    let (operator, keeps_growing): (Box<dyn Operator>, _) = match &plan.operation {
        Operation::Now(_) => (Box::new(plain::Now::new(lifetime)), false),
        Operation::Query(_) => (Box::new(plain::GivenRows::new(types)?), false),
        Operation::Constant(rows) => (Box::new(plain::GivenRows::of_constants(types, rows)?), true),
        Operation::Filter(condition) => (Box::new(filter::Filter::new(condition, types, config)?), true),
        Operation::Project(columns) => (Box::new(evaluate::Project::new(columns, types, runtime)?), true),
        Operation::Temporal(time_window) => {
            (Box::new(temporal::Temporal::new(*time_window, types)?), time_window.from.is_none())
        }
        Operation::Join(join) => (Box::new(join::Join::new(join, &plan.inputs, inputs, config)?), plan.is_monotone()),
        Operation::Union => (Box::new(plain::Union(inputs.len())), true),
        Operation::Copies => (Box::new(plain::Copies::new(types)?), true),
        Operation::Aggregate { keys, functions } => {
            let aggregate = aggregate::Aggregate::new(*keys, functions, (types, &plan.types), only_grows, config)?;
            (Box::new(aggregate), functions.is_empty())
        }
        Operation::Estimate { keys, functions, is_stratified } => {
            let aggregate = aggregate::Aggregate::new(*keys, functions, (types, &plan.types), false, config)?;
            let has_join = plan.has_join();
            (Box::new(estimate::Estimate::new(aggregate, *is_stratified, has_join, config)?), false)
        }
        Operation::BloomSet(kind) => {
            (Box::new(bloom_set::BloomSet::new(*kind, types, inputs, config.tolerance)?), *kind != SetKind::Except)
        }
        Operation::Ordered(spec) => (ordered::build(spec, types, &plan.types)?, spec.is_streaming),
        Operation::Top { order, skip, fetch } => {
            (Box::new(top::Top::new(order, (*skip, *fetch), types, only_grows)?), false)
        }
        Operation::Stream { .. } | Operation::Rows { .. } | Operation::Table(..) => {
            return Err(Error::internal("a source is not an operator"));
        }
    };
    let properties = ChangeProperties {
        only_grows: only_grows && keeps_growing,
        is_steady: inputs.iter().all(|input| input.is_steady),
    };
    Ok((operator, properties))
}
