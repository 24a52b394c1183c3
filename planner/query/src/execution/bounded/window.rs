//! Accounts for the memory that a window operator holds, and adds memory and cancellation checks to its functions.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::{DataFusionError, ScalarValue};
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::function::{ExpressionArgs, PartitionEvaluatorArgs, WindowUDFFieldArgs};
use datafusion::logical_expr::window_state::WindowAggState;
use datafusion::logical_expr::{
    PartitionEvaluator, Signature, WindowFrame, WindowFrameBound, WindowFrameUnits, WindowUDF, WindowUDFImpl,
};
use datafusion::physical_expr::PhysicalExpr;
use stardb_storage::interrupt;
use stardb_types::Result;
use stardb_types::width::{self, owned_and_checked};

type DataFusionResult<T> = Result<T, DataFusionError>;

/// The rows that have entered a window operator and not yet left it. Rows leave in the order in which they entered.
pub(super) struct Buffered {
    reservation: MemoryReservation,
    /// What the operator's results take for each row while they are computed.
    result_bytes: usize,
    /// For each buffered batch, the number of rows that are left and the bytes reserved for each row.
    batches: VecDeque<(usize, usize)>,
}

impl Buffered {
    pub fn new(reservation: MemoryReservation, functions: usize) -> Self {
        Self { reservation, result_bytes: functions * (size_of::<ScalarValue>() + 8), batches: VecDeque::new() }
    }

    pub fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let rows = batch.num_rows();
        // The operator concatenates its batches, and so holds each row twice.
        let bytes: usize = 2 * width::columns_bytes(batch.columns());
        let row_bytes = bytes.div_ceil(rows.max(1)) + self.result_bytes;
        self.reservation.try_grow(rows * row_bytes)?;
        self.batches.push_back((rows, row_bytes));
        Ok(())
    }

    pub fn remove(&mut self, mut rows: usize) {
        while let Some((left, row_bytes)) = self.batches.front_mut().filter(|_| rows > 0) {
            let taken = rows.min(*left);
            self.reservation.shrink(taken * *row_bytes);
            rows -= taken;
            *left -= taken;
            self.batches.pop_front_if(|(left, _)| *left == 0);
        }
    }
}

/// Rewrites a frame that covers the whole partition as an equivalent ROWS frame. DataFusion would otherwise evaluate
/// the function once, and copy the result for every row without any memory check.
pub(crate) fn evaluate_row_by_row(frame: &mut WindowFrame) {
    if frame.start_bound.is_unbounded() && frame.end_bound.is_unbounded() {
        let start = WindowFrameBound::Preceding(ScalarValue::UInt64(None));
        let end = WindowFrameBound::Following(ScalarValue::UInt64(Some(1 << 60)));
        *frame = WindowFrame::new_bounds(WindowFrameUnits::Rows, start, end);
    }
}

/// Adds an interrupt check after each result of a window function whose results can be large, such as `first_value` of
/// a text.
pub(crate) fn checked(function: Arc<WindowUDF>) -> Arc<WindowUDF> {
    Arc::new(WindowUDF::new_from_impl(Checked(function)))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Checked(Arc<WindowUDF>);

impl WindowUDFImpl for Checked {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn coerce_types(&self, given: &[DataType]) -> DataFusionResult<Vec<DataType>> {
        self.0.coerce_types(given)
    }

    fn expressions(&self, arguments: ExpressionArgs) -> Vec<Arc<dyn PhysicalExpr>> {
        self.0.expressions(arguments)
    }

    fn field(&self, arguments: WindowUDFFieldArgs) -> DataFusionResult<FieldRef> {
        self.0.field(arguments)
    }

    fn partition_evaluator(&self, arguments: PartitionEvaluatorArgs) -> DataFusionResult<Box<dyn PartitionEvaluator>> {
        let constants = arguments
            .input_exprs()
            .iter()
            .filter_map(|expr| expr.downcast_ref::<datafusion::physical_expr::expressions::Literal>());
        let constant_bytes = constants.map(|constant| width::scalar_bytes(constant.value())).sum();
        Ok(Box::new(CheckedEvaluator { inner: self.0.partition_evaluator_factory(arguments)?, constant_bytes }))
    }
}

#[derive(Debug)]
struct CheckedEvaluator {
    inner: Box<dyn PartitionEvaluator>,
    /// The size of the constant arguments. A default value among them may be copied into every row.
    constant_bytes: usize,
}

impl PartitionEvaluator for CheckedEvaluator {
    fn memoize(&mut self, state: &mut WindowAggState) -> DataFusionResult<()> {
        self.inner.memoize(state)
    }

    fn get_range(&self, row: usize, rows: usize) -> DataFusionResult<Range<usize>> {
        self.inner.get_range(row, rows)
    }

    fn is_causal(&self) -> bool {
        self.inner.is_causal()
    }

    fn evaluate_all(&mut self, values: &[ArrayRef], rows: usize) -> DataFusionResult<ArrayRef> {
        interrupt::reserve(rows * self.constant_bytes);
        self.inner.evaluate_all(values, rows)
    }

    fn evaluate(&mut self, values: &[ArrayRef], range: &Range<usize>) -> DataFusionResult<ScalarValue> {
        self.inner.evaluate(values, range).map(owned_and_checked)
    }

    fn supports_bounded_execution(&self) -> bool {
        self.inner.supports_bounded_execution()
    }

    fn uses_window_frame(&self) -> bool {
        self.inner.uses_window_frame()
    }
}
