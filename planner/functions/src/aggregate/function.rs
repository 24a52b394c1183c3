//! What an aggregate tells the binder and the executors.

use std::any::Any;
use std::fmt::Debug;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use bigdecimal::BigDecimal;
use datafusion::logical_expr::{AggregateUDF, GroupsAccumulator};
use datafusion::logical_expr_common::dyn_eq::{DynEq, DynHash};
use stardb_storage::Type;
use stardb_storage::aggregate::{Measure, PartialState};
use stardb_types::value::{Coercion, Value};
use stardb_types::{Error, Result};

use super::fold::AnyFold;

/// An aggregate of one operand, whose NULLs are skipped. The first three methods are enough for it to run in any query.
pub trait Aggregate: Any + Debug + DynEq + DynHash + Send + Sync {
    /// Aggregates that differ must have different names.
    fn name(&self) -> &str;

    /// The result type for an operand's type, or an error if the aggregate does not take that type. Unless a
    /// [`Self::vectorized`] function takes over, the converted operand type must give the same result type.
    fn result_type(&self, given: &Type) -> Result<Type>;

    fn fold(&self, types: &Types) -> Arc<dyn AnyFold>;

    /// What the binder does to the operand first. A literal string or a parameter has no type yet.
    fn conversion(&self, _given: Option<&Type>) -> Result<Conversion> {
        Ok(Conversion::None)
    }

    /// The result over no rows, which must be the fold's.
    fn empty_result(&self) -> Value<'static> {
        Value::Null
    }

    fn distinct(&self) -> Distinct {
        Distinct::Applies
    }

    /// The fold for a continuous query, which must retract unless the input `only_grows`. With none, the query keeps
    /// each group's rows, and folds them again when they change.
    fn incremental_fold(&self, types: &Types, _only_grows: bool) -> Option<Arc<dyn AnyFold>> {
        Some(self.fold(types)).filter(|fold| fold.retracts())
    }

    /// The state that the storage kernel is to compute of a stream's column, if the result follows from one.
    fn measure(&self, _column: &StoredColumn) -> Option<Measure> {
        None
    }

    /// The result from the state of that measure. `types.input` is the column's type.
    fn finish_measure(&self, _measure: Measure, state: &PartialState, _types: &Types) -> Result<Value<'static>> {
        Err(unexpected(state))
    }

    /// A DataFusion aggregate that gives the same result as the fold, faster. It must have the same name as this
    /// aggregate.
    fn vectorized(&self, _given: &Type) -> Option<Arc<AggregateUDF>> {
        None
    }

    /// An accumulator that computes the fold for many groups at once. Its partial state must be its result.
    fn groups_accumulator(&self, _output: &Type) -> Option<Box<dyn GroupsAccumulator>> {
        None
    }

    /// Whether the result is a total over the rows, which a sample can estimate.
    fn additive(&self) -> Option<Additive> {
        None
    }
}

impl PartialEq for dyn Aggregate {
    fn eq(&self, other: &Self) -> bool {
        self.dyn_eq(other as &dyn Any)
    }
}

impl Eq for dyn Aggregate {}

impl Hash for dyn Aggregate {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.dyn_hash(state);
    }
}

/// The types of an aggregate's converted operand and of its result.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Types {
    pub input: Type,
    pub output: Type,
}

pub enum Conversion {
    None,
    Cast(Type, Coercion),
    /// Equal values, such as a day and 24 hours, are converted to one representation.
    Comparable,
    /// A float is refused if its square could overflow unnoticed.
    Squarable,
}

/// What DISTINCT before the operand does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Distinct {
    Applies,
    /// Repeats do not change the result.
    Redundant,
    /// The query is refused under this name.
    Unsupported(&'static str),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Additive {
    Count,
    Sum,
    /// A sum that is then divided by a count.
    AveragedSum,
}

/// A stream's column as the operand of an aggregate.
pub struct StoredColumn<'a> {
    pub position: usize,
    pub data_type: &'a Type,
    /// The type that the plan casts the column to. The kernel reads the column as it is stored.
    pub cast: Option<&'a Type>,
    pub is_location: bool,
    pub is_keywords: bool,
}

impl Types {
    /// The digits after the point in the input's values.
    pub(super) fn scale(&self) -> i64 {
        if let Type::Numeric(Some((_, scale))) = self.input { scale.into() } else { 0 }
    }

    /// Converts a result that the kernel has computed on the input's integer representation to a SQL value.
    pub(super) fn exact_result(&self, digits: i128) -> Result<Value<'static>> {
        if matches!(self.input, Type::Numeric(_)) {
            return Ok(BigDecimal::new(digits.into(), self.scale()).into());
        }
        if let Ok(integer) = i64::try_from(digits)
            && !matches!(self.output, Type::Numeric(_))
        {
            return Value::Int(integer).fit(&self.output);
        }
        let integer = if self.output.is_number() { &self.output } else { &Type::Int8 };
        Value::from(BigDecimal::from(digits)).cast(&Type::NUMERIC, integer, Coercion::Assignment, &Default::default())
    }
}

pub(super) fn unexpected(state: &PartialState) -> Error {
    Error::internal(format_args!("an aggregate has not asked for the state {state:?}"))
}
