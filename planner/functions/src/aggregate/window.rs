//! Aggregates over window frames, which can be cancelled and do not accumulate rounding errors as a frame slides.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::{DataFusionError, ScalarValue};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, Signature};
use datafusion::physical_expr::{PhysicalExpr, PhysicalSortExpr};
use stardb_storage::interrupt;
use stardb_types::Result;
use stardb_types::width::{self, owned_and_checked};

/// Wraps an aggregate for a window, with a [check](interrupt) after each row's result. If the window's start moves,
/// each frame is aggregated afresh, as PostgreSQL does, because subtracting a float does not exactly undo adding it.
pub fn windowed(aggregate: Arc<AggregateUDF>, slides: bool) -> Arc<AggregateUDF> {
    Arc::new(AggregateUDF::new_from_impl(Windowed(aggregate, slides)))
}

/// The aggregate that [`windowed`] has wrapped, or else the function itself.
pub(super) fn unwrapped(function: &AggregateUDF) -> &AggregateUDF {
    function.inner().downcast_ref::<Windowed>().map_or(function, |windowed| &windowed.0)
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
