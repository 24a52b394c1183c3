//! `approx_count_distinct`, by HyperLogLog.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use stardb_storage::Type;
use stardb_storage::aggregate::sketch::{self, REGISTER_BITS};
use stardb_storage::aggregate::{Measure, Mergeable, PartialState};
use stardb_types::Result;
use stardb_types::value::Value;

use super::fold::{AnyFold, Fold};
use super::function::{Aggregate, Conversion, Distinct, StoredColumn, Types, unexpected};
use super::hyperloglog::Registers;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct ApproxCountDistinct;

impl Aggregate for ApproxCountDistinct {
    fn name(&self) -> &str {
        "approx_count_distinct"
    }

    fn result_type(&self, _: &Type) -> Result<Type> {
        Ok(Type::Int8)
    }

    fn fold(&self, _: &Types) -> Arc<dyn AnyFold> {
        Arc::new(Self)
    }

    fn conversion(&self, _: Option<&Type>) -> Result<Conversion> {
        Ok(Conversion::Comparable)
    }

    fn empty_result(&self) -> Value<'static> {
        Value::Int(0)
    }

    fn distinct(&self) -> Distinct {
        Distinct::Redundant
    }

    fn incremental_fold(&self, _: &Types, only_grows: bool) -> Option<Arc<dyn AnyFold>> {
        Some(Arc::new(Incremental { only_grows }))
    }

    fn measure(&self, column: &StoredColumn) -> Option<Measure> {
        (column.cast.is_none() && !column.is_location).then_some(Measure::Distinct(column.position))
    }

    fn finish_measure(&self, _: Measure, state: &PartialState, _: &Types) -> Result<Value<'static>> {
        let PartialState::Registers(registers) = state else { return Err(unexpected(state)) };
        Ok(Value::Int(registers.count() as i64))
    }
}

fn hashes(column: &ArrayRef) -> Result<ArrayRef> {
    let hashes = sketch::hashes(column)?.into_iter().map(|hash| hash.map(u64::cast_signed));
    Ok(Arc::new(Int64Array::from_iter(hashes)))
}

/// The state is the same registers that views keep.
impl Fold for ApproxCountDistinct {
    type State = sketch::Registers;

    fn empty(&self) -> Self::State {
        Default::default()
    }

    fn update(&self, registers: &mut Self::State, hash: Value, _: i64) -> Result<()> {
        registers.add(hash.int().cast_unsigned());
        Ok(())
    }

    fn merge(&self, registers: &mut Self::State, other: Self::State) -> Result<()> {
        registers.merge(&other);
        Ok(())
    }

    fn finish(&self, registers: &mut Self::State) -> Result<Value<'static>> {
        Ok(Value::Int(registers.count() as i64))
    }

    fn heap_bytes(&self, registers: &Self::State) -> usize {
        registers.bytes()
    }

    fn prepare(&self, column: &ArrayRef) -> Result<ArrayRef> {
        hashes(column)
    }
}

/// The fold for a continuous query, whose registers give their count cheaply after each row.
struct Incremental {
    only_grows: bool,
}

impl Fold for Incremental {
    type State = Registers;
    const RETRACTS: bool = true;

    fn empty(&self) -> Registers {
        Registers::new(REGISTER_BITS, self.only_grows)
    }

    fn update(&self, registers: &mut Registers, hash: Value, times: i64) -> Result<()> {
        registers.add(hash.int().cast_unsigned(), times);
        Ok(())
    }

    fn merge(&self, registers: &mut Registers, other: Registers) -> Result<()> {
        registers.merge(other);
        Ok(())
    }

    fn finish(&self, registers: &mut Registers) -> Result<Value<'static>> {
        Ok(Value::Int(registers.count() as i64))
    }

    fn heap_bytes(&self, registers: &Registers) -> usize {
        registers.bytes()
    }

    fn prepare(&self, column: &ArrayRef) -> Result<ArrayRef> {
        hashes(column)
    }
}
