//! One aggregate function's state for one group, which rows can leave as well as enter.
//!
//! Sums are exact, so nothing drifts. A function that has no such state keeps its rows, and is
//! computed afresh for a group that has changed.

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{Array, AsArray};
use bigdecimal::BigDecimal;
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use stardb_functions::accuracy::Method;
use stardb_functions::scalar::aggregate::Reduction;
use stardb_functions::scalar::sketch::Sketched;
use stardb_functions::scalar::topk::{Form, MAX_APPROXIMATE_K, TopK};
use stardb_functions::scalar::{array, spread};
use stardb_query::Runtime;
use stardb_query::execution::expression::{self, PhysicalExpression};
use stardb_storage::aggregate::sketch::{self, BUCKET_BITS, REGISTER_BITS};
use stardb_storage::text::{FREQUENT_TERMS, distinct_terms};
use stardb_storage::{Tolerance, Type, interrupt};
use stardb_types::value::{ColumnBuilder, Value, type_of};
use stardb_types::{Result, width};

use super::exact_sum::ExactSum;
use super::ordered::{Multiset, Ordered, bucket_of, number_of, size_of_value};
use super::sketches::{FrequentTerms, Registers};
use crate::approximate::Doubt;
use crate::delta::{Codec, Delta, ENTRY_BYTES, Encoded};
use crate::spec::Function;

/// A state with no more values than this is never worth a sketch.
const FEW_VALUES: usize = 64;

/// How many rows have each term. The ranking takes in the changes only when it is asked for.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Terms {
    counts: HashMap<Arc<str>, i64>,
    unranked: HashMap<String, i64>,
    ranking: BTreeSet<(Reverse<i64>, Arc<str>)>,
}

impl Terms {
    fn top(&mut self, aggregate: &TopK) -> Value<'static> {
        for (term, change) in std::mem::take(&mut self.unranked) {
            let (term, before) = self.counts.remove_entry(term.as_str()).unwrap_or_else(|| (term.into(), 0));
            self.ranking.remove(&(Reverse(before), term.clone()));
            if before + change != 0 {
                self.ranking.insert((Reverse(before + change), term.clone()));
                self.counts.insert(term, before + change);
            }
        }
        aggregate.finish_ranked(self.ranking.iter().map(|(Reverse(rows), term)| (&**term, *rows as u64)))
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum State {
    Count(i64),
    Integers {
        count: i64,
        sum: i128,
    },
    /// The count, the sum and the sum of the squares.
    Numerics(Box<[Ordered; 3]>),
    Floats {
        count: i64,
        sums: Box<[ExactSum; 2]>,
    },
    /// The least or greatest value so far, where none ever leaves.
    Best(Option<Ordered>),
    Values(Multiset<Ordered>),
    Terms(Box<Terms>),
    /// Each row's place in the order, and its arguments.
    Rows(Multiset<(Box<[u8]>, Vec<Ordered>)>),
    Distinct(Multiset<Ordered>, Box<State>),
    Registers(Box<Registers>),
    Frequent(Box<FrequentTerms>),
    /// The edges of buckets that have so many bits.
    Histogram(u32, Multiset<Ordered>),
}

impl State {
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Count(_) | Self::Integers { .. } => 0,
                Self::Numerics(_) | Self::Floats { .. } => 4 * ENTRY_BYTES,
                Self::Best(best) => best.as_ref().map_or(0, |best| size_of_value(&best.0)),
                Self::Values(values) | Self::Histogram(_, values) => values.bytes,
                Self::Registers(registers) => registers.bytes(),
                Self::Frequent(terms) => terms.bytes(),
                Self::Terms(terms) => 2 * ENTRY_BYTES * terms.counts.len() + ENTRY_BYTES * terms.unranked.len(),
                Self::Rows(rows) => rows.bytes,
                Self::Distinct(seen, inner) => seen.bytes + inner.bytes(),
            }
    }
}

enum Kind {
    Count,
    Sum,
    Spread,
    /// The order in which a better value comes first.
    Extreme(Ordering),
    TopK(TopK),
    /// `approx_count_distinct`.
    Distinct,
    Percentile(f64),
    Other(Box<Afresh>),
}

struct Afresh {
    function: AggregateFunctionExpr,
    order: Codec,
}

/// What [`Measure::add`] needs of some rows besides their columns.
pub(super) enum Prepared {
    Nothing,
    Order(Encoded),
    Hashes(Vec<Option<u64>>),
}

/// An aggregate function over the columns of an input.
pub(super) struct Measure {
    function: Function,
    kind: Kind,
    /// The column of each argument that is not a literal.
    columns: Vec<Option<usize>>,
    literals: Vec<Value<'static>>,
    types: Vec<Type>,
    only_grows: bool,
    /// Whether any of its states may be a sketch of distinct values.
    has_registers: bool,
    pub returns: Type,
    pub empty: State,
}

impl Measure {
    pub fn new(
        function: &Function,
        input: &[Type],
        returns: &Type,
        only_grows: bool,
        runtime: &Runtime,
    ) -> Result<Self> {
        let (schema, name) = (expression::numbered_schema(input)?, function.aggregate.name());
        let column = |argument: &Expr| schema.index_of_column(argument.try_as_col()?).ok();
        let literal = |argument: &Expr| argument.as_literal().map_or(Ok(Value::Null), Value::of_scalar);
        let type_of_argument =
            |argument: &Expr| type_of(&datafusion::logical_expr::ExprSchemable::get_type(argument, &*schema)?);
        let types = function.arguments.iter().map(type_of_argument).collect::<Result<Vec<_>>>()?;
        let numerics = || State::Numerics(Box::new(std::array::from_fn(|_| Ordered(BigDecimal::default().into()))));
        let floats = || State::Floats { count: 0, sums: Box::default() };
        let extreme = if only_grows { State::Best(None) } else { State::Values(Multiset::default()) };
        let (kind, state) = match (Reduction::named(name), types.as_slice()) {
            (None, [_]) if name == "count" => (Kind::Count, State::Count(0)),
            (Some(Reduction::Min), _) => (Kind::Extreme(Ordering::Less), extreme),
            (Some(Reduction::Max), _) => (Kind::Extreme(Ordering::Greater), extreme),
            (Some(_), [given]) if given.is_integer() => (Kind::Sum, State::Integers { count: 0, sum: 0 }),
            (Some(_), [given]) if given.is_number() => {
                (Kind::Sum, if given.is_float() { floats() } else { numerics() })
            }
            (None, [given]) if spread::is_one(name) => {
                (Kind::Spread, if given.is_float() { floats() } else { numerics() })
            }
            _ if let Some(top_k) = function.aggregate.inner().downcast_ref::<TopK>() => {
                (Kind::TopK(top_k.clone()), State::Terms(Box::default()))
            }
            _ if let Some(sketched) = function.aggregate.inner().downcast_ref::<Sketched>()
                && !function.is_distinct
                && column(&function.arguments[0]).is_some() =>
            {
                match sketched.fraction() {
                    Some(fraction) => (Kind::Percentile(fraction), State::Histogram(BUCKET_BITS, Multiset::default())),
                    None => (Kind::Distinct, State::Registers(Box::new(Registers::new(REGISTER_BITS, only_grows)))),
                }
            }
            _ => {
                let physical =
                    |argument: &Expr| Ok(PhysicalExpression::new(argument.clone(), &schema, runtime)?.physical);
                let arguments = function.arguments.iter().map(physical).collect::<Result<_>>()?;
                let builder = AggregateExprBuilder::new(function.aggregate.clone(), arguments);
                let (keys, options): (Vec<_>, Vec<_>) =
                    function.order.iter().map(|(column, options)| (input[*column].clone(), *options)).unzip();
                let function = builder.schema(schema.inner().clone()).alias(name).build()?;
                (
                    Kind::Other(Box::new(Afresh { function, order: Codec::ordered(&keys, &options)? })),
                    State::Rows(Multiset::default()),
                )
            }
        };
        let needs_distinct = function.is_distinct && !matches!(kind, Kind::Extreme(_) | Kind::Other(_));
        Ok(Self {
            columns: function.arguments.iter().map(column).collect(),
            literals: function.arguments.iter().map(literal).collect::<Result<_>>()?,
            empty: if needs_distinct { State::Distinct(Multiset::default(), Box::new(state)) } else { state },
            function: function.clone(),
            returns: returns.clone(),
            has_registers: matches!(kind, Kind::Distinct),
            types,
            only_grows,
            kind,
        })
    }

    pub fn prepare(&self, delta: &Delta) -> Result<Prepared> {
        Ok(match (&self.kind, self.columns.first()) {
            (Kind::Other(afresh), _) => {
                let keys: Vec<_> = self.function.order.iter().map(|(column, _)| *column).collect();
                Prepared::Order(afresh.order.encode_keys(&delta.pick(&keys))?)
            }
            (_, Some(Some(column))) if self.has_registers => Prepared::Hashes(sketch::hashes(&delta.columns[*column])?),
            _ => Prepared::Nothing,
        })
    }

    pub fn name(&self) -> &str {
        self.function.aggregate.name()
    }

    fn takes(&self, delta: &Delta, row: usize) -> bool {
        let filter = self.function.filter.map(|column| delta.columns[column].as_boolean());
        filter.is_none_or(|filter| filter.is_valid(row) && filter.value(row))
    }

    /// What a row adds to a count, or else its number, if it has one and counts.
    pub fn addend(&self, delta: &Delta, row: usize) -> Option<f64> {
        let value = (self.takes(delta, row) && self.columns.len() == 1)
            .then(|| self.argument(0, delta, row))
            .filter(|value| !value.is_null())?;
        if matches!(self.kind, Kind::Count) {
            Some(1.0)
        } else {
            number_of(&value).filter(|_| self.types[0].is_number())
        }
    }

    fn argument<'a>(&'a self, position: usize, delta: &'a Delta, row: usize) -> Value<'a> {
        match self.columns[position] {
            Some(column) => Value::at(&delta.columns[column], row),
            None => self.literals[position].clone(),
        }
    }

    pub fn add(&self, state: &mut State, delta: &Delta, prepared: &Prepared, row: usize) {
        if !self.takes(delta, row) {
            return;
        }
        if let (State::Registers(registers), Prepared::Hashes(hashes)) = (&mut *state, prepared) {
            hashes[row].inspect(|hash| registers.add(*hash, delta.counts[row]));
        } else if let (State::Rows(rows), Prepared::Order(order)) = (&mut *state, prepared) {
            let values =
                (0..self.columns.len()).map(|position| Ordered(self.argument(position, delta, row).into_owned()));
            let values: Vec<_> = values.collect();
            let bytes = order.get(row).len() + values.iter().map(|value| size_of_value(&value.0)).sum::<usize>();
            rows.add((order.get(row).into(), values), bytes + ENTRY_BYTES, delta.counts[row]);
        } else if let value = self.argument(0, delta, row)
            && !value.is_null()
        {
            self.add_value(state, value, delta.counts[row]);
        }
    }

    fn add_value(&self, state: &mut State, value: Value, times: i64) {
        match state {
            State::Count(count) => *count += times,
            State::Integers { count, sum } => {
                (*count, *sum) = (*count + times, *sum + i128::from(value.int()) * i128::from(times))
            }
            State::Numerics(powers) => {
                let value = if let Value::Numeric(value) = value { value } else { value.int().into() };
                let mut power = BigDecimal::from(times);
                for Ordered(total) in &mut powers[..if matches!(self.kind, Kind::Spread) { 3 } else { 2 }] {
                    *total = (total.numeric() + &power).into();
                    power *= &value;
                }
            }
            State::Floats { count, sums } => {
                *count += times;
                sums[0].add(value.float(), times);
                if matches!(self.kind, Kind::Spread) {
                    sums[1].add_product(value.float(), value.float(), times);
                }
            }
            State::Best(best) => {
                let is_better = |best: &Ordered| matches!(self.kind, Kind::Extreme(order) if array::compare(&value, &best.0) == order);
                if best.as_ref().is_none_or(is_better) {
                    *best = Some(Ordered(value.into_owned()));
                }
            }
            State::Values(values) => {
                let bytes = size_of_value(&value);
                values.add(Ordered(value.into_owned()), bytes, times);
            }
            State::Terms(terms) => distinct_terms(value.text())
                .into_iter()
                .for_each(|term| *terms.unranked.entry(term).or_default() += times),
            State::Distinct(seen, inner) => {
                match seen.add(Ordered(value.clone().into_owned()), size_of_value(&value), times) {
                    0 => {}
                    change => self.add_value(inner, value, change),
                }
            }
            State::Histogram(bits, buckets) => _ = buckets.add(bucket_of(&value, *bits), size_of::<Value>(), times),
            State::Frequent(terms) => distinct_terms(value.text())
                .iter()
                .filter(|term| self.counts_term(term))
                .for_each(|term| terms.add(term, times)),
            State::Rows(_) | State::Registers(_) => unreachable!("it takes more than a value"),
        }
    }

    pub fn result(&self, state: &mut State) -> Result<Value<'static>> {
        let name = self.name();
        if matches!(&self.kind, Kind::TopK(top) if top.form == Form::Approximate) {
            self.sketch_terms(state);
        }
        let value: Value = match (state, &self.kind) {
            (State::Registers(registers), _) => (registers.count() as i64).into(),
            (State::Frequent(terms), Kind::TopK(aggregate)) => {
                terms.prune();
                aggregate.finish_ranked(terms.ranked().into_iter())
            }
            (State::Histogram(_, buckets), Kind::Percentile(fraction)) => sketch::percentile(
                buckets.counts.iter().map(|(edge, count)| (edge.0.clone(), *count as u64)),
                *fraction,
            )
            .into(),
            (State::Distinct(_, inner), _) => return self.result(inner),
            (State::Count(count), _) => (*count).into(),
            (State::Integers { count: 0, .. } | State::Floats { count: 0, .. }, _) => Value::Null,
            (State::Integers { sum, .. }, _) => i64::try_from(*sum).map_err(|_| spread::overflow())?.into(),
            (State::Numerics(powers), Kind::Spread) => {
                spread::of_sums(name, &powers.each_ref().map(|power| power.0.numeric().clone()))?.into()
            }
            (State::Numerics(powers), _) => {
                (*powers[0].0.numeric() != BigDecimal::default()).then(|| powers[1].0.clone()).into()
            }
            (State::Floats { count, sums }, Kind::Spread) => {
                let deviations = sums[0].deviations(&sums[1], *count).ok_or_else(spread::overflow)?;
                spread::of_deviations(name, *count as u64, deviations).into()
            }
            (State::Floats { sums, .. }, _) => sums[0].value().ok_or_else(spread::overflow)?.into(),
            (State::Best(best), _) => best.as_ref().map(|best| best.0.clone()).into(),
            (State::Values(values) | State::Histogram(_, values), Kind::Extreme(Ordering::Less)) => {
                values.counts.keys().next().map(|least| least.0.clone()).into()
            }
            (State::Values(values) | State::Histogram(_, values), _) => {
                values.counts.keys().next_back().map(|greatest| greatest.0.clone()).into()
            }
            (State::Terms(terms), Kind::TopK(aggregate)) => terms.top(aggregate),
            (State::Rows(rows), Kind::Other(afresh)) => {
                let copies = |count: i64| if self.function.is_distinct { 1 } else { count as usize };
                let all =
                    || rows.counts.iter().flat_map(|((_, values), count)| std::iter::repeat_n(values, copies(*count)));
                let column = |(position, data_type): (usize, &Type)| {
                    ColumnBuilder::collect(
                        data_type,
                        all().inspect(|_| interrupt::tick()).map(|values| Ok(values[position].0.clone())),
                    )
                };
                let mut accumulator = afresh.function.create_accumulator()?;
                if !rows.counts.is_empty() {
                    let columns = self.types.iter().enumerate().map(column).collect::<Result<Vec<_>>>()?;
                    // The accumulator and its result each have a copy.
                    interrupt::reserve(2 * width::columns_bytes(&columns));
                    accumulator.update_batch(&columns)?;
                }
                Value::of_scalar(&accumulator.evaluate()?)?
            }
            _ => unreachable!("the state is another function's"),
        };
        value.fit(&self.returns)
    }

    fn counts_term(&self, term: &str) -> bool {
        !matches!(&self.kind, Kind::TopK(top) if top.stop_words.contains(term))
    }

    fn sketch_terms(&self, state: &mut State) {
        if let (State::Terms(terms), Kind::TopK(top)) = (&mut *state, &self.kind)
            && top.k <= MAX_APPROXIMATE_K
            && terms.counts.len() + terms.unranked.len() > FREQUENT_TERMS
        {
            let mut sketch = FrequentTerms::new(top.k);
            terms.top(top);
            terms
                .ranking
                .iter()
                .filter(|(_, term)| self.counts_term(term))
                .for_each(|(rows, term)| sketch.add(term, rows.0));
            *state = State::Frequent(Box::new(sketch));
        }
    }

    /// Turns a state into a sketch, if there is one for it that is smaller. Rows must be prepared after this.
    pub fn shrink(&self, state: &mut State, tolerance: &Tolerance) -> Result<()> {
        match (&*state, &self.kind) {
            (State::Distinct(seen, _), Kind::Count)
                if seen.counts.len() > FEW_VALUES
                    && let Some(bits) = Registers::bits_for(tolerance.max_error, tolerance.confidence) =>
            {
                let values =
                    ColumnBuilder::collect(&self.types[0], seen.counts.keys().map(|value| Ok(value.0.clone())))?;
                let mut registers = Registers::new(bits, self.only_grows);
                sketch::hashes(&values)?
                    .into_iter()
                    .flatten()
                    .zip(seen.counts.values())
                    .for_each(|(hash, count)| registers.add(hash, *count));
                *state = State::Registers(Box::new(registers));
            }
            (State::Values(values), _)
                if values.counts.len() > FEW_VALUES && (self.types[0].is_integer() || self.types[0].is_float()) =>
            {
                let (bits, mut buckets) = ((1.0 / tolerance.max_error).log2().ceil() as u32, Multiset::default());
                values
                    .counts
                    .iter()
                    .for_each(|(value, count)| _ = buckets.add(bucket_of(&value.0, bits), size_of::<Value>(), *count));
                *state = State::Histogram(bits, buckets);
            }
            _ => self.sketch_terms(state),
        }
        Ok(())
    }

    /// Has [`Self::prepare`] serve the sketches too.
    pub fn start_shrinking(&mut self) {
        self.has_registers |= self.function.is_distinct && matches!(self.kind, Kind::Count);
    }

    /// How far a state is from the exact one, unless the query has asked for it to be a sketch.
    pub fn doubt(&self, state: &State, confidence: f64) -> Option<Doubt> {
        match (state, &self.kind) {
            (State::Registers(registers), Kind::Count) => {
                Some(Doubt::of(Method::HyperLogLog, registers.error(confidence)))
            }
            (State::Histogram(bits, _), Kind::Extreme(_)) => {
                Some(Doubt::of(Method::Histogram, 0.5_f64.powi(*bits as i32)))
            }
            (State::Frequent(terms), Kind::TopK(top)) if top.form != Form::Approximate => {
                Some(Doubt::of(Method::CountMin, terms.error(confidence)))
            }
            _ => None,
        }
    }
}
