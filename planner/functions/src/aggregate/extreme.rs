//! `min` and `max`, in PostgreSQL's order, and TimescaleDB's `first` and `last`.

use std::cmp::Ordering;
use std::sync::Arc;

use datafusion::functions_aggregate::min_max::{max_udaf, min_udaf};
use datafusion::logical_expr::AggregateUDF;
use serde::{Deserialize, Serialize};
use stardb_storage::aggregate::{Measure, PartialState};
use stardb_storage::{Tolerance, Type};
use stardb_types::value::{Coercion, Value};
use stardb_types::{Result, bail};

use super::fold::{AnyFold, Fold};
use super::function::{Aggregate, Conversion, Distinct, StoredColumn, Types, unexpected};
use super::multiset::{FEW_VALUES, Multiset, Ordered, bucket_of, size_of_value};
use crate::accuracy::Method;
use crate::scalar::order::compare;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Extreme {
    Min,
    Max,
}

impl Aggregate for Extreme {
    fn name(&self) -> &str {
        match self {
            Self::Min => "min",
            Self::Max => "max",
        }
    }

    fn result_type(&self, given: &Type) -> Result<Type> {
        if matches!(
            given,
            Type::Bool
                | Type::Json
                | Type::Jsonb
                | Type::Uuid
                | Type::Tid
                | Type::Bytea
                | Type::Record(_)
                | Type::Box2d
        ) {
            bail!(UndefinedFunction, "function {}({}) does not exist", self.name(), given.base());
        }
        Ok(given.clone())
    }

    fn fold(&self, _: &Types) -> Arc<dyn AnyFold> {
        Arc::new(BestSoFar(if *self == Self::Min { Ordering::Less } else { Ordering::Greater }))
    }

    fn conversion(&self, given: Option<&Type>) -> Result<Conversion> {
        let Some(given) = given else { return Ok(Conversion::None) };
        Ok(Conversion::Cast(self.result_type(given)?, Coercion::Assignment))
    }

    fn distinct(&self) -> Distinct {
        Distinct::Redundant
    }

    fn incremental_fold(&self, types: &Types, only_grows: bool) -> Option<Arc<dyn AnyFold>> {
        let has_buckets = types.input.is_integer() || types.input.is_float();
        Some(if only_grows { self.fold(types) } else { Arc::new(AllValues { extreme: *self, has_buckets }) })
    }

    fn measure(&self, column: &StoredColumn) -> Option<Measure> {
        (column.cast.is_none() && Measure::accepts(column.data_type)).then_some(match self {
            Self::Min => Measure::Min(column.position),
            Self::Max => Measure::Max(column.position),
        })
    }

    fn finish_measure(&self, measure: Measure, state: &PartialState, types: &Types) -> Result<Value<'static>> {
        match state {
            PartialState::Extreme(best) if types.input.is_float() => Ok(best.float(measure).into()),
            PartialState::Extreme(best) => {
                best.exact(measure).map_or(Ok(Value::Null), |digits| types.exact_result(digits))
            }
            other => Err(unexpected(other)),
        }
    }

    fn vectorized(&self, given: &Type) -> Option<Arc<AggregateUDF>> {
        let is_in_same_order = !given.is_float() && !matches!(given, Type::Interval | Type::Array(_));
        is_in_same_order.then(|| if *self == Self::Min { min_udaf() } else { max_udaf() })
    }
}

/// `first` or `last`, as the extreme of records with a time and a value. The binder takes the value out.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Bookend(Extreme);

impl Bookend {
    pub const FIRST: Self = Self(Extreme::Min);
    pub const LAST: Self = Self(Extreme::Max);
}

impl Aggregate for Bookend {
    fn name(&self) -> &str {
        if *self == Self::FIRST { "first" } else { "last" }
    }

    fn result_type(&self, given: &Type) -> Result<Type> {
        Ok(given.clone())
    }

    fn fold(&self, types: &Types) -> Arc<dyn AnyFold> {
        self.0.fold(types)
    }

    fn distinct(&self) -> Distinct {
        Distinct::Redundant
    }

    fn incremental_fold(&self, types: &Types, only_grows: bool) -> Option<Arc<dyn AnyFold>> {
        self.0.incremental_fold(types, only_grows)
    }
}

/// Keeps only the best value so far. The field is how a better value compares with that value.
struct BestSoFar(Ordering);

impl Fold for BestSoFar {
    type State = Value<'static>;

    fn empty(&self) -> Self::State {
        Value::Null
    }

    fn update(&self, best: &mut Self::State, value: Value, _: i64) -> Result<()> {
        if best.is_null() || compare(&value, best) == self.0 {
            *best = value.into_owned();
        }
        Ok(())
    }

    fn merge(&self, best: &mut Self::State, other: Self::State) -> Result<()> {
        if other.is_null() { Ok(()) } else { self.update(best, other, 1) }
    }

    fn finish(&self, best: &mut Self::State) -> Result<Value<'static>> {
        Ok(best.clone())
    }

    fn heap_bytes(&self, best: &Self::State) -> usize {
        best.heap_bytes()
    }
}

/// Keeps every value, so that the next best is known when the best is retracted.
struct AllValues {
    extreme: Extreme,
    /// Whether the values can be rounded to the buckets of a histogram.
    has_buckets: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct Values {
    values: Multiset<Ordered>,
    /// The precision of the buckets, once the values have been rounded.
    bucket_bits: Option<u32>,
}

impl Fold for AllValues {
    type State = Values;
    const RETRACTS: bool = true;

    fn empty(&self) -> Values {
        Values::default()
    }

    fn update(&self, state: &mut Values, value: Value, times: i64) -> Result<()> {
        let value = match state.bucket_bits {
            Some(bits) => bucket_of(&value, bits),
            None => Ordered(value.into_owned()),
        };
        let bytes = size_of_value(&value.0);
        state.values.add(value, bytes, times);
        Ok(())
    }

    fn merge(&self, state: &mut Values, other: Values) -> Result<()> {
        state.bucket_bits = state.bucket_bits.or(other.bucket_bits);
        other.values.counts.into_iter().try_for_each(|(value, times)| self.update(state, value.0, times))
    }

    fn finish(&self, state: &mut Values) -> Result<Value<'static>> {
        let mut values = state.values.counts.keys();
        let best = if self.extreme == Extreme::Min { values.next() } else { values.next_back() };
        Ok(best.map(|best| best.0.clone()).into())
    }

    fn heap_bytes(&self, state: &Values) -> usize {
        state.values.bytes
    }

    fn shrink(&self, state: &mut Values, tolerance: &Tolerance) {
        if self.has_buckets && state.bucket_bits.is_none() && state.values.counts.len() > FEW_VALUES {
            let bits = (1.0 / tolerance.max_error).log2().ceil() as u32;
            state.bucket_bits = Some(bits);
            for (value, times) in std::mem::take(&mut state.values).counts {
                state.values.add(bucket_of(&value.0, bits), size_of::<Value>(), times);
            }
        }
    }

    fn error(&self, state: &Values, _: f64) -> Option<(Method, f64)> {
        state.bucket_bits.map(|bits| (Method::Histogram, 0.5_f64.powi(bits as i32)))
    }
}
