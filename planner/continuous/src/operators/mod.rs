//! The relation-to-relation operators. Each takes the changes of its inputs, keeps what it must in a
//! synopsis, and gives the changes of its result.

mod aggregate;
mod aggregator;
mod estimate;
mod evaluate;

mod filter;
mod join;

mod bloom_set;
mod plain;
mod row_window;
pub(crate) mod sampler;

mod temporal;
mod top;

use std::sync::Arc;

use parking_lot::Mutex;
use stardb_query::Runtime;
use stardb_query::results::Constraint;
use stardb_storage::{Micros, Tolerance};
use stardb_types::{Error, Result};
use xxhash_rust::xxh3::xxh3_64;

pub(super) use self::evaluate::Expressions;
pub(super) use self::plain::{Lifetime, Pick};
pub(super) use self::row_window::{RowWindow, Stamp};
use crate::approximate::{ErrorBound, Schedule, Stratum};
use crate::delta::{Delta, RowError};
use crate::spec::{Operation, OperatorPlan, SetKind};

/// One pass through the operators.
pub(crate) struct Round {
    /// The clock before it and after it.
    pub before: Micros,
    pub now: Micros,
    /// Whether its steps are instants between those two. Otherwise all of it happens at `now`.
    pub steps_are_instants: bool,
    /// The most that the operator at hand may give at once.
    pub max_bytes: usize,
    /// Those of the operator at hand.
    pub errors: Vec<RowError>,
}

impl Round {
    pub fn at(now: Micros, max_bytes: usize) -> Self {
        Self { before: now, now, steps_are_instants: false, max_bytes, errors: Vec::new() }
    }

    /// Makes one of some rows a fault.
    pub fn fail(&mut self, rows: &Delta, row: usize, error: Error) {
        self.errors.push(RowError { step: rows.steps[row], error, count: rows.counts[row] });
    }
}

pub(crate) trait Operator: Send + Sync {
    /// Takes the changes of its inputs, which are empty where there are none.
    fn step(&mut self, inputs: &[&Delta], round: &mut Round) -> Result<Delta> {
        let changed = inputs.iter().enumerate().filter(|(_, delta)| !delta.is_empty());
        Delta::merge(changed.map(|(input, delta)| self.pass(input, delta, round)).collect::<Result<_>>()?)
    }

    /// The inputs whose rows give its whole result through [`Self::pass`]. With none, [`Self::held`] does.
    fn replayed(&self) -> Vec<usize> {
        Vec::new()
    }

    /// What some rows of an input give, with no change to the synopsis.
    fn pass(&self, _input: usize, _rows: &Delta, _round: &mut Round) -> Result<Delta> {
        Err(Error::internal("the operator needs its synopsis"))
    }

    fn held(&self) -> Result<Delta> {
        Ok(Delta::default())
    }

    /// The inputs whose present rows it must [`load`](Self::load) before it starts, in order.
    fn stored(&self) -> Vec<usize> {
        Vec::new()
    }

    /// An input that it must load only now, before it can take these changes.
    fn starts_storing(&mut self, _inputs: &[&Delta]) -> Option<usize> {
        None
    }

    fn load(&mut self, _input: usize, rows: &Delta, round: &mut Round) -> Result<()> {
        self.step(&[rows], round).map(drop)
    }

    /// Whether [`Self::pass`] can meet a fault.
    fn can_fail(&self) -> bool {
        false
    }

    /// The next instant at which the clock alone changes its result.
    fn next_due(&self, _now: Micros) -> Option<Micros> {
        None
    }

    /// The changes that follow an instant of its query at once.
    fn after_instant(&mut self) -> Result<Delta> {
        Ok(Delta::default())
    }

    /// Its synopsis as bytes, unless it is to be loaded anew after a restart.
    fn save(&self) -> Option<Vec<u8>> {
        self.stored().is_empty().then(Vec::new)
    }

    fn restore(&mut self, _saved: &[u8], _round: &mut Round) -> Result<()> {
        Ok(())
    }

    fn bytes(&self) -> usize {
        0
    }

    /// Gives up what memory it can, when there is too little.
    fn shrink(&mut self) -> Result<()> {
        Ok(())
    }

    /// The inputs whose rows it has dropped and needs for some changes. It is given each of those as it was before the
    /// changes, through [`Self::recall`].
    fn misses(&mut self, _inputs: &[&Delta], _round: &Round) -> Result<Vec<usize>> {
        Ok(Vec::new())
    }

    fn recall(&mut self, _input: usize, _rows: &Delta) -> Result<()> {
        Ok(())
    }

    /// If it has dropped rows that its whole result needs: empty operators that drop none, whose results add up to its own.
    fn twins(&self, _max_bytes: usize) -> Vec<Box<dyn Operator>> {
        Vec::new()
    }

    /// Whether it gains by getting rows in the order of their arrival.
    fn minds_order(&self) -> bool {
        false
    }

    fn constraints(&self) -> Vec<Constraint> {
        Vec::new()
    }

    /// How far its result may be from the exact one, unless it is that.
    fn error_bound(&self) -> Result<Option<ErrorBound>> {
        Ok(None)
    }

    /// What sample rates for it follow from.
    fn strata(&self) -> Result<Vec<Stratum>> {
        Ok(Vec::new())
    }

    /// What it has learnt of its rows, for EXPLAIN ANALYZE.
    fn describe(&self) -> Vec<String> {
        Vec::new()
    }
}

/// One of some number of equal parts of all keys.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Share(u64, u64);

impl Share {
    const WHOLE: Self = Self(0, 1);

    /// Enough of them for each to fit well, given the size of the whole.
    fn all(bytes: usize, max_bytes: usize) -> impl Iterator<Item = Self> {
        let count = (2 * bytes / max_bytes) as u64 + 1;
        (0..count).map(move |number| Self(number, count))
    }

    fn has(self, key: &[u8]) -> bool {
        self.1 == 1 || xxh3_64(key) % self.1 == self.0
    }
}

/// What an operator is built for, besides its plan.
#[derive(Clone)]
pub(crate) struct OperatorConfig<'a> {
    pub runtime: &'a Runtime,
    pub lifetime: Lifetime,
    pub max_bytes: usize,
    pub is_adaptive: bool,
    pub tolerance: Option<Tolerance>,
    pub schedule: Option<Arc<Mutex<Schedule>>>,
}

impl<'a> OperatorConfig<'a> {
    pub fn exact(runtime: &'a Runtime, lifetime: Lifetime) -> Self {
        Self { runtime, lifetime, max_bytes: usize::MAX, is_adaptive: true, tolerance: None, schedule: None }
    }
}

/// How an operator's result can change.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ChangeProperties {
    /// It never loses a row.
    pub only_grows: bool,
    /// It reads no stream, and so seldom changes.
    pub is_steady: bool,
}

/// The operator for anything but a stream or a table, and the nature of its result.
pub(super) fn build(
    spec: &OperatorPlan,
    inputs: &[ChangeProperties],
    setting: &OperatorConfig,
) -> Result<(Box<dyn Operator>, ChangeProperties)> {
    let OperatorConfig { runtime, lifetime, .. } = *setting;
    let types = spec.inputs.first().map_or(&spec.types, |input| &input.types);
    let only_grows = inputs.iter().all(|input| input.only_grows);
    let (operator, keeps_growing): (Box<dyn Operator>, _) = match &spec.operation {
        Operation::Now(_) => (Box::new(plain::Now::new(lifetime)), false),
        Operation::Query(_) => (Box::new(plain::GivenRows::new(types)?), false),
        Operation::Constant(rows) => (Box::new(plain::GivenRows::of_constants(types, rows)?), true),
        Operation::Filter(condition) => (Box::new(filter::Filter::new(condition, types, setting)?), true),
        Operation::Project(columns) => (Box::new(evaluate::Project::new(columns, types, runtime)?), true),
        Operation::Temporal(reach) => (Box::new(temporal::Temporal::new(*reach, types)?), reach.from.is_none()),
        Operation::Join(join) => (Box::new(join::Join::new(join, &spec.inputs, inputs, setting)?), spec.is_monotone()),
        Operation::Union => (Box::new(plain::Union(inputs.len())), true),
        Operation::Copies => (Box::new(plain::Copies::new(types)?), true),
        Operation::Aggregate { keys, functions } => {
            let aggregate = aggregate::Aggregate::new(*keys, functions, (types, &spec.types), only_grows, setting)?;
            (Box::new(aggregate), functions.is_empty())
        }
        Operation::Estimate { keys, functions, is_stratified } => {
            let aggregate = aggregate::Aggregate::new(*keys, functions, (types, &spec.types), false, setting)?;
            let has_join = spec.has_join();
            (Box::new(estimate::Estimate::new(aggregate, *is_stratified, has_join, setting)?), false)
        }
        Operation::BloomSet(kind) => {
            (Box::new(bloom_set::BloomSet::new(*kind, types, inputs, setting.tolerance)?), *kind != SetKind::Except)
        }
        Operation::Top { order, skip, fetch } => {
            (Box::new(top::Top::new(order, (*skip, *fetch), types, only_grows)?), false)
        }
        Operation::Stream { .. } | Operation::Rows { .. } | Operation::Table(_) => {
            return Err(Error::internal("a source is not an operator"));
        }
    };
    let nature = ChangeProperties {
        only_grows: only_grows && keeps_growing,
        is_steady: inputs.iter().all(|input| input.is_steady),
    };
    Ok((operator, nature))
}
