//! The guard, a plan node above each operator. A guard makes its operator cancellable, and cuts the operator's batches
//! into pieces that the next operator can process within the memory limit.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use datafusion::common::DataFusionError;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::{BinaryExpr, Column, InListExpr, LikeExpr};
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties, replace_children_if_necessary,
};
use futures::{Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use stardb_functions::long_work::cancellable;
use stardb_storage::interrupt;
use stardb_types::{Result, batch_of, width};

use super::Attempt;
use super::window::Buffered;
use crate::PlanContext;
use crate::execution::subquery::Subquery;

type DataFusionResult<T> = Result<T, DataFusionError>;
/// The rows that a window operator buffers, for each of its partitions.
type WindowBuffers = Arc<[Mutex<Buffered>]>;

/// What a guard knows of the operator that consumes its batches.
#[derive(Clone, Default)]
struct Consumer {
    /// The expressions without a column, whose values the consumer copies for each row.
    constants: Vec<Arc<dyn PhysicalExpr>>,
    buffers: Option<WindowBuffers>,
}

#[derive(Clone)]
struct Guard {
    input: Arc<dyn ExecutionPlan>,
    /// The input's buffers, if the input is a window operator.
    buffers: Option<WindowBuffers>,
    consumer: Consumer,
    context: Arc<PlanContext>,
    attempt: Arc<Attempt>,
}

/// Puts a guard above each operator of a plan that has been optimised.
pub(crate) fn guard(
    plan: Arc<dyn ExecutionPlan>,
    context: &Arc<PlanContext>,
    attempt: &Arc<Attempt>,
) -> Result<Arc<dyn ExecutionPlan>> {
    guard_for(plan, Consumer::default(), context, attempt)
}

fn guard_for(
    mut plan: Arc<dyn ExecutionPlan>,
    consumer: Consumer,
    context: &Arc<PlanContext>,
    attempt: &Arc<Attempt>,
) -> Result<Arc<dyn ExecutionPlan>> {
    // A filter would otherwise buffer 8,192 rows of any size before it emitted a batch.
    if let Some(filter) = plan.downcast_ref::<FilterExec>().filter(|_| has_variable_width(&*plan)) {
        plan = Arc::new(filter.with_batch_size(1)?);
    }
    let functions = plan.downcast_ref::<WindowAggExec>().map(WindowAggExec::window_expr);
    let functions =
        functions.or_else(|| plan.downcast_ref::<BoundedWindowAggExec>().map(BoundedWindowAggExec::window_expr));
    let buffers: Option<WindowBuffers> = functions.map(|functions| {
        let buffered = |_| Mutex::new(Buffered::new(context.runtime.memory.reservation("Window"), functions.len()));
        (0..plan.output_partitioning().partition_count()).map(buffered).collect()
    });
    let mut as_consumer = Consumer { constants: Vec::new(), buffers: buffers.clone() };
    plan.apply_expressions(&mut |expr| {
        add_copied_constants(expr, true, &mut as_consumer.constants)?;
        Ok(TreeNodeRecursion::Continue)
    })?;
    let inputs =
        plan.children().into_iter().map(|input| guard_for(input.clone(), as_consumer.clone(), context, attempt));
    let inputs = inputs.collect::<Result<_>>()?;
    Ok(Arc::new(Guard {
        input: replace_children_if_necessary(plan, inputs)?,
        buffers,
        consumer,
        context: context.clone(),
        attempt: attempt.clone(),
    }))
}

fn has_variable_width(plan: &dyn ExecutionPlan) -> bool {
    plan.schema().fields().iter().any(|field| width::is_variable(field.data_type()))
}

/// Finds the constants that DataFusion expands into columns. Comparisons and our own functions take constants as
/// scalars.
fn add_copied_constants(
    expr: &Arc<dyn PhysicalExpr>,
    is_copied: bool,
    found: &mut Vec<Arc<dyn PhysicalExpr>>,
) -> DataFusionResult<()> {
    let function = expr.downcast_ref::<ScalarFunctionExpr>();
    // A subquery counts as volatile only so that it is not run while the query is planned.
    let varies_by_row = |part: &Arc<dyn PhysicalExpr>| {
        let is_subquery =
            part.downcast_ref::<ScalarFunctionExpr>().is_some_and(|function| function.fun().inner().is::<Subquery>());
        Ok(part.is::<Column>() || part.is_volatile_node() && !is_subquery)
    };
    if !expr.exists(varies_by_row)? {
        let varies = expr.data_type(&Schema::empty()).is_ok_and(|data_type| width::is_variable(&data_type));
        if is_copied && varies {
            found.push(expr.clone());
        }
        return Ok(());
    }
    let takes_constants =
        expr.is::<BinaryExpr>() || expr.is::<InListExpr>() || expr.is::<LikeExpr>() || function.is_some();
    expr.children().into_iter().try_for_each(|operand| add_copied_constants(operand, !takes_constants, found))
}

fn size_of_constants(constants: &[Arc<dyn PhysicalExpr>]) -> usize {
    // A constant that fails to evaluate is skipped, because it may be in a branch that no row takes.
    let size = |constant: &Arc<dyn PhysicalExpr>| {
        let value = constant.evaluate(&batch_of(Arc::new(Schema::empty()), Vec::new(), 1).ok()?).ok()?;
        Some(width::held_bytes(&value))
    };
    constants.iter().filter_map(size).sum()
}

/// The bytes of constants that an expression copies for each row.
pub(crate) fn copied_bytes(expr: &Arc<dyn PhysicalExpr>) -> usize {
    let mut constants = Vec::new();
    add_copied_constants(expr, true, &mut constants).map_or(0, |()| size_of_constants(&constants))
}

impl fmt::Debug for Guard {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.input.fmt(out)
    }
}

impl DisplayAs for Guard {
    fn fmt_as(&self, _: DisplayFormatType, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.name())
    }
}

impl ExecutionPlan for Guard {
    fn name(&self) -> &str {
        "Guard"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> DataFusionResult<TreeNodeRecursion>,
    ) -> DataFusionResult<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        mut inputs: Vec<Arc<dyn ExecutionPlan>>,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { input: inputs.remove(0), ..Self::clone(&self) }))
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> DataFusionResult<SendableRecordBatchStream> {
        // An exchange buffers rows as a filter does, and takes its batch size from the task context.
        let exchange = self.input.downcast_ref::<RepartitionExec>().filter(|exchange| !exchange.preserve_order());
        let context = match exchange.is_some() && has_variable_width(&*self.input) {
            true => &self.context.runtime.unbatched_context,
            false => &self.attempt.task,
        };
        let input = self.input.execute(partition, context.clone())?;
        let pieces = Pieces {
            input,
            guard: self.clone(),
            partition,
            constant_bytes: None,
            ready: VecDeque::new(),
            copies: VecDeque::new(),
        };
        // DataFusion yields only at its scans, and an operator may emit very many batches for one scanned batch.
        Ok(make_cooperative(Box::pin(RecordBatchStreamAdapter::new(self.schema(), pieces.err_into()))))
    }
}

struct Pieces {
    input: SendableRecordBatchStream,
    guard: Guard,
    partition: usize,
    /// The size of the consumer's constants. It is computed at the first batch, when subqueries have their values.
    constant_bytes: Option<usize>,
    ready: VecDeque<RecordBatch>,
    /// The rest of one piece, in the copies that an operator which spills can take.
    copies: VecDeque<RecordBatch>,
}

impl Pieces {
    fn poll_input(&mut self, context: &mut Context<'_>) -> Result<Poll<Option<RecordBatch>>> {
        let mut poll = || Ok(self.input.poll_next_unpin(context).map(Option::transpose)?);
        let Some(buffers) = &self.guard.buffers else { return poll() };
        let polled = self.guard.context.runtime.memory.metered(0, poll)?;
        if let Poll::Ready(Some(batch)) = &polled {
            buffers[self.partition].lock().remove(batch.num_rows());
        }
        Ok(polled)
    }

    fn cut(&mut self, batch: RecordBatch) -> Result<()> {
        let Guard { consumer, context, attempt, .. } = &self.guard;
        let bytes = width::columns_bytes(batch.columns());
        attempt.observe(batch.num_rows(), bytes);
        context.runtime.memory.check_process_limit(bytes)?;
        if let Some(buffers) = &consumer.buffers {
            buffers[self.partition].lock().add(&batch)?;
        }
        let constant_bytes = *self.constant_bytes.get_or_insert_with(|| size_of_constants(&consumer.constants));
        match &width::pieces(batch.columns(), batch.num_rows(), constant_bytes)[..] {
            [_] => self.ready.push_back(batch),
            pieces => self.ready.extend(pieces.iter().map(|rows| batch.slice(rows.start, rows.len()))),
        }
        Ok(())
    }

    fn poll_piece(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<RecordBatch>>> {
        interrupt::check();
        if self.ready.is_empty() && self.copies.is_empty() {
            match ready!(self.poll_input(context)?) {
                Some(batch) => self.cut(batch)?,
                None => return Poll::Ready(Ok(None)),
            }
        }
        if self.guard.attempt.spills()
            && self.copies.is_empty()
            && let Some(piece) = self.ready.pop_front()
        {
            self.copies = self.guard.attempt.fitting(piece)?.into();
        }
        Poll::Ready(Ok(self.copies.pop_front().or_else(|| self.ready.pop_front())))
    }
}

impl Stream for Pieces {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let context = self.guard.context.clone();
        // What this operator allocates must not be charged to its consumer.
        interrupt::shield(|| cancellable(&context.eval.cancel, || self.poll_piece(task)))?.map(Result::transpose)
    }
}
