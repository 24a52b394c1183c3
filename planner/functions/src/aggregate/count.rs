//! `count`.

use std::sync::Arc;

use stardb_storage::Type;
use stardb_storage::aggregate::{Measure, PartialState};
use stardb_types::Result;
use stardb_types::value::Value;

use super::fold::{AnyFold, Fold};
use super::function::{Additive, Aggregate, StoredColumn, Types, unexpected};

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Count;

impl Aggregate for Count {
    fn name(&self) -> &str {
        "count"
    }

    fn result_type(&self, _: &Type) -> Result<Type> {
        Ok(Type::Int8)
    }

    fn fold(&self, _: &Types) -> Arc<dyn AnyFold> {
        Arc::new(Self)
    }

    fn empty_result(&self) -> Value<'static> {
        Value::Int(0)
    }

    fn measure(&self, column: &StoredColumn) -> Option<Measure> {
        (column.cast.is_none() && !column.is_location).then_some(Measure::Count(column.position))
    }

    /// If the query also sums the column, the kernel gives the sum's state, which includes the count.
    fn finish_measure(&self, _: Measure, state: &PartialState, _: &Types) -> Result<Value<'static>> {
        let count = match state {
            PartialState::Count(count) => *count,
            PartialState::ExactSum(sum) => sum.count,
            PartialState::FloatSum(sum) => sum.count,
            PartialState::DistinctValues(values) => values.count() as u64,
            other => return Err(unexpected(other)),
        };
        Ok(Value::Int(count as i64))
    }

    fn additive(&self) -> Option<Additive> {
        Some(Additive::Count)
    }
}

impl Fold for Count {
    type State = i64;
    const RETRACTS: bool = true;

    fn empty(&self) -> i64 {
        0
    }

    fn update(&self, count: &mut i64, _: Value, times: i64) -> Result<()> {
        *count += times;
        Ok(())
    }

    fn merge(&self, count: &mut i64, other: i64) -> Result<()> {
        *count += other;
        Ok(())
    }

    fn finish(&self, count: &mut i64) -> Result<Value<'static>> {
        Ok(Value::Int(*count))
    }
}
