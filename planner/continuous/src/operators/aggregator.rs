//! One call of an aggregate in a continuous query, and its state for each group.
//!
//! An aggregate that has an incremental fold is updated row by row. Any other keeps its rows, and is computed again for
//! a group that has changed.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use datafusion::logical_expr::{Expr, ExprSchemable};
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use stardb_functions::accuracy::Method;
use stardb_functions::aggregate::multiset::{FEW_VALUES, Multiset, Ordered, number_of, size_of_value};
use stardb_functions::aggregate::{self, Additive, AnyFold, Distinct, GroupState, Registers, Types};
use stardb_functions::memory::ENTRY_BYTES;
use stardb_query::Runtime;
use stardb_query::execution::expression::{self, PhysicalExpression};
use stardb_storage::aggregate::sketch;
use stardb_storage::{Tolerance, Type, interrupt};
use stardb_types::value::{ColumnBuilder, Value, type_of};
use stardb_types::{Error, Result, width};

use super::seen_values::SeenValues;
use crate::approximate::ErrorBound;
use crate::delta::{Delta, Encoded, RowCodec};
use crate::spec::AggregateCall;

/// Each row's sort key under the call's ORDER BY, and its arguments.
type Rows = Multiset<(Box<[u8]>, Vec<Ordered>)>;

pub(super) enum AggregateState {
    Folded(Box<dyn GroupState>),
    /// The fold sees each value only when its first row comes and when its last row goes.
    Distinct(Box<(SeenValues, Box<dyn GroupState>)>),
    /// What a distinct count shrinks to.
    Registers(Box<Registers>),
    Rows(Box<Rows>),
}

impl AggregateState {
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Folded(state) => state.bytes(),
                Self::Distinct(parts) => parts.0.bytes() + parts.1.bytes(),
                Self::Registers(registers) => registers.bytes(),
                Self::Rows(rows) => rows.bytes,
            }
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        match self {
            Self::Folded(state) => state.encode(),
            Self::Distinct(parts) => Ok(bincode::serialize(&(parts.0.to_multiset(), parts.1.encode()?))?),
            Self::Registers(_) => Err(Error::internal("a state that has been shrunk is not saved")),
            Self::Rows(rows) => Ok(bincode::serialize(rows)?),
        }
    }

    /// Fills an empty state with an [encoded](Self::encode) one.
    pub fn restore(&mut self, encoded: &[u8]) -> Result<()> {
        match self {
            Self::Folded(state) => state.merge(encoded)?,
            Self::Distinct(parts) => {
                let (seen, folded): (Multiset<Ordered>, &[u8]) = bincode::deserialize(encoded)?;
                seen.counts.iter().for_each(|(value, count)| _ = parts.0.add(&value.0, *count));
                parts.1.merge(folded)?;
            }
            Self::Registers(_) => return Err(Error::internal("a state that has been shrunk is not empty")),
            Self::Rows(rows) => *rows = bincode::deserialize(encoded)?,
        }
        Ok(())
    }

    /// The error that shrinking has introduced, or `None` if the state is exact.
    pub fn error_bound(&self, confidence: f64) -> Option<ErrorBound> {
        let (method, error) = match self {
            Self::Folded(state) => state.error(confidence)?,
            Self::Registers(registers) => (Method::HyperLogLog, registers.error(confidence)),
            Self::Distinct(_) | Self::Rows(_) => return None,
        };
        Some(ErrorBound::of(method, error))
    }
}

enum Strategy {
    Fold { fold: Arc<dyn AnyFold>, removes_repeats: bool },
    Recompute { function: Box<AggregateFunctionExpr>, order: RowCodec },
}

/// What [`Aggregator::add`] needs of a batch besides its columns.
#[derive(Default)]
pub(super) struct Prepared {
    /// The operand as the fold takes it. A literal has one row.
    operand: Option<ArrayRef>,
    hashes: Option<Vec<Option<u64>>>,
    order: Option<Encoded>,
}

enum Argument {
    Column(usize),
    Literal(Value<'static>),
}

pub(super) struct Aggregator {
    function: AggregateCall,
    strategy: Strategy,
    arguments: Vec<Argument>,
    types: Vec<Type>,
    only_grows: bool,
    /// Whether any group's state may have become HyperLogLog registers.
    has_registers: bool,
    pub additive: Option<Additive>,
    pub returns: Type,
}

impl Aggregator {
    pub fn new(
        function: &AggregateCall,
        input: &[Type],
        returns: &Type,
        only_grows: bool,
        runtime: &Runtime,
    ) -> Result<Self> {
        let schema = expression::numbered_schema(input)?;
        let argument = |expr: &Expr| match expression::number_of(expr) {
            Some(column) => Ok(Argument::Column(column)),
            None => expr.as_literal().map_or(Ok(Value::Null), Value::of_scalar).map(Argument::Literal),
        };
        let types = function.arguments.iter().map(|expr| type_of(&expr.get_type(&*schema)?));
        let types = types.collect::<Result<Vec<_>>>()?;
        let aggregate = aggregate::of(&function.aggregate).filter(|_| types.len() == 1);
        let folding = aggregate.as_ref().and_then(|aggregate| {
            let types = Types { input: types[0].clone(), output: returns.clone() };
            let removes_repeats = function.is_distinct && aggregate.distinct() != Distinct::Redundant;
            Some(Strategy::Fold { fold: aggregate.incremental_fold(&types, only_grows)?, removes_repeats })
        });
        let recompute = || -> Result<_> {
            let physical = |expr: &Expr| Ok(PhysicalExpression::new(expr.clone(), &schema, runtime)?.physical);
            let arguments = function.arguments.iter().map(physical).collect::<Result<_>>()?;
            let builder = AggregateExprBuilder::new(function.aggregate.clone(), arguments);
            let (keys, options): (Vec<_>, Vec<_>) =
                function.order.iter().map(|(column, options)| (input[*column].clone(), *options)).unzip();
            Ok(Strategy::Recompute {
                function: builder.schema(schema.inner().clone()).alias(function.aggregate.name()).build()?.into(),
                order: RowCodec::ordered(&keys, &options)?,
            })
        };
        Ok(Self {
            strategy: folding.map_or_else(recompute, Ok)?,
            arguments: function.arguments.iter().map(argument).collect::<Result<_>>()?,
            function: function.clone(),
            types,
            only_grows,
            has_registers: false,
            additive: aggregate.and_then(|aggregate| aggregate.additive()),
            returns: returns.clone(),
        })
    }

    pub fn name(&self) -> &str {
        self.function.aggregate.name()
    }

    pub fn is_count(&self) -> bool {
        self.additive == Some(Additive::Count)
    }

    /// The state of a group that has no rows.
    pub fn empty(&self) -> AggregateState {
        match &self.strategy {
            Strategy::Fold { fold, removes_repeats: false } => AggregateState::Folded(fold.clone().start()),
            Strategy::Fold { fold, .. } => {
                AggregateState::Distinct(Box::new((SeenValues::default(), fold.clone().start())))
            }
            Strategy::Recompute { .. } => AggregateState::Rows(Box::default()),
        }
    }

    pub fn prepare(&self, delta: &Delta) -> Result<Prepared> {
        let fold = match &self.strategy {
            Strategy::Fold { fold, .. } => fold,
            Strategy::Recompute { order, .. } => {
                let keys: Vec<_> = self.function.order.iter().map(|(column, _)| *column).collect();
                return Ok(Prepared { order: Some(order.encode_keys(&delta.pick(&keys))?), ..Prepared::default() });
            }
        };
        let operand = match &self.arguments[0] {
            Argument::Column(column) => delta.columns[*column].clone(),
            Argument::Literal(value) => ColumnBuilder::collect(&self.types[0], [Ok(value.clone())])?,
        };
        let hashes = self.has_registers.then(|| sketch::hashes(&operand)).transpose()?;
        Ok(Prepared { operand: Some(fold.prepared(&operand)?), hashes, order: None })
    }

    /// Whether a row passes the call's FILTER.
    fn passes_filter(&self, delta: &Delta, row: usize) -> bool {
        let filter = self.function.filter.map(|column| delta.columns[column].as_boolean());
        filter.is_none_or(|filter| filter.is_valid(row) && filter.value(row))
    }

    /// What a row adds to a count (1) or a sum (its value). `None` if it is filtered out, NULL or not a number.
    pub fn addend(&self, delta: &Delta, row: usize) -> Option<f64> {
        let value = (self.passes_filter(delta, row) && self.arguments.len() == 1)
            .then(|| self.argument(0, delta, row))
            .filter(|value| !value.is_null())?;
        if self.is_count() { Some(1.0) } else { number_of(&value).filter(|_| self.types[0].is_number()) }
    }

    fn argument<'a>(&'a self, position: usize, delta: &'a Delta, row: usize) -> Value<'a> {
        match &self.arguments[position] {
            Argument::Column(column) => Value::at(&delta.columns[*column], row),
            Argument::Literal(value) => value.clone(),
        }
    }

    /// Counts a row in or out of its group's state.
    pub fn add(&self, state: &mut AggregateState, delta: &Delta, prepared: &Prepared, row: usize) -> Result<()> {
        if !self.passes_filter(delta, row) {
            return Ok(());
        }
        let times = delta.counts[row];
        let operand_row = if matches!(self.arguments.first(), Some(Argument::Column(_))) { row } else { 0 };
        let operand =
            || prepared.operand.as_ref().map(|column| Value::at(column, operand_row)).filter(|value| !value.is_null());
        match state {
            AggregateState::Folded(state) => {
                if let Some(value) = operand() {
                    state.update(value, times)?;
                }
            }
            AggregateState::Distinct(parts) => {
                let (seen, state) = &mut **parts;
                if let Some(value) = operand() {
                    let change = seen.add(&value, times);
                    if change != 0 {
                        state.update(value, change)?;
                    }
                }
            }
            AggregateState::Registers(registers) => {
                if let Some(hash) = prepared.hashes.as_ref().and_then(|hashes| hashes[operand_row]) {
                    registers.add(hash, times);
                }
            }
            AggregateState::Rows(rows) => {
                let sort_key = prepared.order.as_ref().map_or(&[][..], |order| order.get(row));
                let value = |position| Ordered(self.argument(position, delta, row).into_owned());
                let values: Vec<_> = (0..self.arguments.len()).map(value).collect();
                let bytes = sort_key.len() + values.iter().map(|value| size_of_value(&value.0)).sum::<usize>();
                rows.add((sort_key.into(), values), bytes + ENTRY_BYTES, times);
            }
        }
        Ok(())
    }

    pub fn result(&self, state: &mut AggregateState) -> Result<Value<'static>> {
        let value = match state {
            AggregateState::Folded(state) => state.finish()?,
            AggregateState::Distinct(parts) => parts.1.finish()?,
            AggregateState::Registers(registers) => Value::Int(registers.count() as i64),
            AggregateState::Rows(rows) => self.recompute(rows)?,
        };
        value.fit(&self.returns)
    }

    fn recompute(&self, rows: &Rows) -> Result<Value<'static>> {
        let Strategy::Recompute { function, .. } = &self.strategy else {
            return Err(Error::internal("only a function without a fold keeps its rows"));
        };
        let copies = |count: i64| if self.function.is_distinct { 1 } else { count as usize };
        let all = || rows.counts.iter().flat_map(|((_, values), count)| std::iter::repeat_n(values, copies(*count)));
        let column = |(position, data_type): (usize, &Type)| {
            let values = all().map(|values| {
                interrupt::tick();
                Ok(values[position].0.clone())
            });
            ColumnBuilder::collect(data_type, values)
        };
        let mut accumulator = function.create_accumulator()?;
        if !rows.counts.is_empty() {
            let columns = self.types.iter().enumerate().map(column).collect::<Result<Vec<_>>>()?;
            // The accumulator and its result each have a copy.
            interrupt::reserve(2 * width::columns_bytes(&columns));
            accumulator.update_batch(&columns)?;
        }
        Value::of_scalar(&accumulator.evaluate()?)
    }

    /// Makes [`Self::prepare`] also compute the hashes that sketches need. Call it before [`Self::shrink`].
    pub fn start_shrinking(&mut self) {
        self.has_registers = self.function.is_distinct && self.is_count();
    }

    /// Replaces a state by a sketch, if the aggregate has a smaller one that meets the tolerance.
    pub fn shrink(&self, state: &mut AggregateState, tolerance: &Tolerance) -> Result<()> {
        match state {
            AggregateState::Folded(state) => state.shrink(tolerance),
            AggregateState::Distinct(parts)
                if self.has_registers
                    && parts.0.len() > FEW_VALUES
                    && let Some(bits) = Registers::bits_for(tolerance.max_error, tolerance.confidence) =>
            {
                let seen = &parts.0;
                let values = ColumnBuilder::collect(&self.types[0], seen.iter().map(|(value, _)| Ok(value)))?;
                let mut registers = Registers::new(bits, self.only_grows);
                for (hash, (_, count)) in sketch::hashes(&values)?.into_iter().flatten().zip(seen.iter()) {
                    registers.add(hash, count);
                }
                *state = AggregateState::Registers(Box::new(registers));
            }
            _ => {}
        }
        Ok(())
    }
}
