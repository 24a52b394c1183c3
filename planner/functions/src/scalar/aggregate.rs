//! `sum`, `min` and `max` with PostgreSQL's types and order, and sliding windows without drift.
//!
//! DataFusion's own aggregates are used wherever they give the same answer.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{DataFusionError, ScalarValue};
use datafusion::functions_aggregate::array_agg::DistinctArrayAggAccumulator;
use datafusion::functions_aggregate::{min_max, sum};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, GroupsAccumulator, Signature, Volatility};
use datafusion::physical_expr::{PhysicalExpr, PhysicalSortExpr};
use stardb_storage::{MAX_NUMERIC_DIGITS, Type, interrupt};
use stardb_types::value::{Value, type_of};
use stardb_types::width::{self, owned_and_checked};
use stardb_types::{Result, bail};

use super::arithmetic::checked;
use super::array::compare;
use super::float_sum::FloatSums;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    /// The sum for an average, which adds reals as doubles.
    WideSum,
    Min,
    Max,
}

impl Reduction {
    const ALL: [Self; 4] = [Self::Sum, Self::WideSum, Self::Min, Self::Max];

    pub fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::WideSum => "wide sum",
            Self::Min => "min",
            Self::Max => "max",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|reduction| reduction.name() == name)
    }

    /// The type that values are converted to first, and the type of the result.
    pub fn types(self, given: &Type) -> Result<(Type, Type)> {
        let input = match (self, given) {
            (Self::Min | Self::Max, Type::Bool | Type::Json | Type::Jsonb | Type::Uuid | Type::Bytea) => None,
            (Self::Min | Self::Max, _) => Some(given.clone()),
            (_, Type::Int2 | Type::Int4) => Some(Type::Int8),
            (_, Type::Int8) => Some(Type::Numeric(Some((MAX_NUMERIC_DIGITS - 10, 0)))),
            // DataFusion's sum of decimals wraps round, so it needs digits to spare.
            (_, Type::Numeric(Some((precision, scale)))) if *precision > MAX_NUMERIC_DIGITS - 10 => {
                Some(Type::Numeric((*scale <= 10).then_some((MAX_NUMERIC_DIGITS - 10, *scale))))
            }
            (Self::WideSum, Type::Float4) => Some(Type::Float8),
            _ => (given.is_number() || *given == Type::Interval).then(|| given.clone()),
        };
        let Some(input) = input else {
            let name = if self == Self::WideSum { "avg" } else { self.name() };
            bail!(UndefinedFunction, "function {name}({}) does not exist", given.base());
        };
        let result = match (self, &input) {
            (Self::Sum | Self::WideSum, Type::Numeric(Some((precision, scale)))) => {
                Type::Numeric(Some((precision + 10, *scale)))
            }
            _ => input.clone(),
        };
        Ok((input, result))
    }

    /// The aggregate for values that have been converted to `input`.
    pub fn for_type(self, input: &Type) -> Arc<AggregateUDF> {
        match (self, input) {
            (_, Type::Interval | Type::Float4 | Type::Float8 | Type::Array(_)) => self.generic(),
            (Self::Sum | Self::WideSum, _) => sum::sum_udaf(),
            (Self::Min, _) => min_max::min_udaf(),
            (Self::Max, _) => min_max::max_udaf(),
        }
    }

    /// An aggregate that has the right result type for any argument, and works on values one by one.
    pub fn generic(self) -> Arc<AggregateUDF> {
        Arc::new(AggregateUDF::new_from_impl(Generic(self, Signature::user_defined(Volatility::Immutable))))
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Generic(Reduction, Signature);

impl AggregateUDFImpl for Generic {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>, DataFusionError> {
        match given {
            [_] => Ok(given.to_vec()),
            _ => Err(DataFusionError::Plan(format!("{} takes one argument", self.name()))),
        }
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType, DataFusionError> {
        Ok(self.0.types(&type_of(&given[0])?)?.1.arrow())
    }

    fn accumulator(&self, input: AccumulatorArgs) -> Result<Box<dyn Accumulator>, DataFusionError> {
        let reducer = Reducer { reduction: self.0, data_type: type_of(input.return_type())?, total: Value::Null };
        if input.is_distinct {
            return Ok(Box::new(OfDistinct(
                DistinctArrayAggAccumulator::try_new(input.return_type(), None, true)?,
                reducer,
            )));
        }
        Ok(Box::new(reducer))
    }

    fn state_fields(&self, input: StateFieldsArgs) -> Result<Vec<FieldRef>, DataFusionError> {
        let value = input.return_type().clone();
        let state = if input.is_distinct { DataType::new_list(value, true) } else { value };
        Ok(vec![Arc::new(Field::new(format!("{}[state]", input.name), state, true))])
    }

    fn groups_accumulator_supported(&self, input: AccumulatorArgs) -> bool {
        matches!(self.0, Reduction::Sum | Reduction::WideSum)
            && *input.return_type() == DataType::Float64
            && !input.is_distinct
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>, DataFusionError> {
        Ok(Box::new(FloatSums::default()))
    }
}

#[derive(Debug, Clone)]
struct Reducer {
    reduction: Reduction,
    data_type: Type,
    total: Value<'static>,
}

impl Accumulator for Reducer {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<(), DataFusionError> {
        for value in (0..columns[0].len()).map(|row| Value::at(&columns[0], row)).filter(|value| !value.is_null()) {
            self.total = match (self.reduction, &self.total, value) {
                (_, Value::Null, value) => value.into_owned(),
                (Reduction::Min, total, value) if compare(&value, total).is_lt() => value.into_owned(),
                (Reduction::Max, total, value) if compare(&value, total).is_gt() => value.into_owned(),
                (Reduction::Min | Reduction::Max, ..) => continue,
                (_, Value::Interval(total), value) => total.plus(value.interval())?.into(),
                (_, total, value) => {
                    Value::Float(checked(total.float() + value.float(), total.float(), value.float(), false)?)
                        .fit(&self.data_type)?
                }
            };
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<(), DataFusionError> {
        self.update_batch(states)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>, DataFusionError> {
        Ok(vec![self.evaluate()?])
    }

    fn evaluate(&mut self) -> Result<ScalarValue, DataFusionError> {
        Ok(self.total.to_scalar(&self.data_type)?)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.total.heap_bytes()
    }
}

/// Gathers the distinct values, and reduces them at the end.
#[derive(Debug)]
struct OfDistinct(DistinctArrayAggAccumulator, Reducer);

impl Accumulator for OfDistinct {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<(), DataFusionError> {
        self.0.update_batch(columns)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<(), DataFusionError> {
        self.0.merge_batch(states)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>, DataFusionError> {
        self.0.state()
    }

    fn evaluate(&mut self) -> Result<ScalarValue, DataFusionError> {
        let mut reducer = self.1.clone();
        reducer.update_batch(&[self.0.evaluate()?.to_array()?.as_list::<i32>().values().clone()])?;
        reducer.evaluate()
    }

    fn size(&self) -> usize {
        self.0.size()
    }
}

/// Wraps an aggregate for a window, with a [check](interrupt) after each row's result. If the window's start moves,
/// each frame is aggregated afresh, as PostgreSQL does, because subtracting a float that has left does not undo adding it.
pub fn windowed(aggregate: Arc<AggregateUDF>, slides: bool) -> Arc<AggregateUDF> {
    Arc::new(AggregateUDF::new_from_impl(Windowed(aggregate, slides)))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Windowed(Arc<AggregateUDF>, bool);

impl AggregateUDFImpl for Windowed {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>, DataFusionError> {
        self.0.coerce_types(given)
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType, DataFusionError> {
        self.0.return_type(given)
    }

    fn default_value(&self, data_type: &DataType) -> Result<ScalarValue, DataFusionError> {
        self.0.default_value(data_type)
    }

    fn state_fields(&self, input: StateFieldsArgs) -> Result<Vec<FieldRef>, DataFusionError> {
        self.0.state_fields(input)
    }

    fn accumulator(&self, input: AccumulatorArgs) -> Result<Box<dyn Accumulator>, DataFusionError> {
        let Self(aggregate, slides) = self;
        if !slides {
            return Ok(Box::new(GrowingFrame(aggregate.accumulator(input)?)));
        }
        Ok(Box::new(Frame {
            aggregate: self.0.clone(),
            return_field: input.return_field,
            schema: input.schema.clone(),
            exprs: input.exprs.to_vec(),
            expr_fields: input.expr_fields.to_vec(),
            rows: VecDeque::new(),
        }))
    }
}

#[derive(Debug)]
struct GrowingFrame(Box<dyn Accumulator>);

impl Accumulator for GrowingFrame {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<(), DataFusionError> {
        reserve_for(columns);
        self.0.update_batch(columns)
    }

    fn evaluate(&mut self) -> Result<ScalarValue, DataFusionError> {
        self.0.evaluate().map(owned_and_checked)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>, DataFusionError> {
        self.0.state()
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<(), DataFusionError> {
        self.0.merge_batch(states)
    }

    fn size(&self) -> usize {
        self.0.size()
    }
}

/// An aggregate may keep a copy of all that it is given.
fn reserve_for(columns: &[ArrayRef]) {
    interrupt::reserve(width::columns_bytes(columns));
}

#[derive(Debug)]
struct Frame {
    aggregate: Arc<AggregateUDF>,
    return_field: FieldRef,
    schema: arrow::datatypes::Schema,
    exprs: Vec<Arc<dyn PhysicalExpr>>,
    expr_fields: Vec<FieldRef>,
    /// The frame's rows in pieces, oldest first.
    rows: VecDeque<Vec<ArrayRef>>,
}

impl Accumulator for Frame {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<(), DataFusionError> {
        self.rows.push_back(columns.to_vec());
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn retract_batch(&mut self, columns: &[ArrayRef]) -> Result<(), DataFusionError> {
        let mut leaving = columns[0].len();
        while let Some(piece) = self.rows.pop_front() {
            let length = piece[0].len();
            if length > leaving {
                self.rows.push_front(piece.iter().map(|array| array.slice(leaving, length - leaving)).collect());
                break;
            }
            leaving -= length;
        }
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue, DataFusionError> {
        let no_order: &[PhysicalSortExpr] = &[];
        let mut fresh = self.aggregate.accumulator(AccumulatorArgs {
            return_field: self.return_field.clone(),
            schema: &self.schema,
            ignore_nulls: false,
            order_bys: no_order,
            is_reversed: false,
            name: self.aggregate.name(),
            is_distinct: false,
            exprs: &self.exprs,
            expr_fields: &self.expr_fields,
        })?;
        for piece in &self.rows {
            interrupt::tick();
            fresh.update_batch(piece)?;
        }
        fresh.evaluate().map(owned_and_checked)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>, DataFusionError> {
        Err(DataFusionError::Internal("a window frame has no partial state".into()))
    }

    fn merge_batch(&mut self, _: &[ArrayRef]) -> Result<(), DataFusionError> {
        self.state().map(drop)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.rows.len() * size_of::<Vec<ArrayRef>>()
    }
}
