//! A [`WindowJob`] as a node of a plan, and as an operator.

use std::fmt;
use std::sync::Arc;

use arrow::compute::concat_batches;
use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::common::{DFSchemaRef, DataFusionError};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{
    Expr, Extension, LogicalPlan, UserDefinedLogicalNode, UserDefinedLogicalNodeCore, Window,
};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties, execute_stream,
};
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};
use futures::{TryStreamExt, stream};
use stardb_types::{Error, Result, width};
use tokio::sync::OnceCell;

use super::{DealtRows, PIECE_ROWS, WindowJob};
use crate::PlanContext;
use crate::scan::leaf;

type DataFusionResult<T> = Result<T, DataFusionError>;

pub fn rewrite(plan: LogicalPlan, context: &Arc<PlanContext>) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|node| {
        Ok(match node {
            LogicalPlan::Window(window) if WindowJob::of(&window, context).is_some() => {
                Transformed::yes(LogicalPlan::Extension(Extension { node: Arc::new(WindowNode(window)) }))
            }
            other => Transformed::no(other),
        })
    });
    Ok(rewritten?.data)
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Hash)]
struct WindowNode(Window);

impl UserDefinedLogicalNodeCore for WindowNode {
    fn name(&self) -> &str {
        "PartitionedWindow"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.0.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.0.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("PartitionedWindow")
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> DataFusionResult<Self> {
        Ok(Self(Window { input: Arc::new(inputs.remove(0)), ..self.0.clone() }))
    }
}

pub struct Planner(pub Arc<PlanContext>);

#[async_trait]
impl ExtensionPlanner for Planner {
    async fn plan_extension(
        &self,
        _: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        inputs: &[Arc<dyn ExecutionPlan>],
        session: &dyn Session,
        _: &PhysicalPlanningContext,
    ) -> DataFusionResult<Option<Arc<dyn ExecutionPlan>>> {
        let job = node.as_any().downcast_ref::<WindowNode>().and_then(|node| WindowJob::of(&node.0, &self.0));
        Ok(job.map(|job| {
            let properties = leaf::properties(job.schema.clone(), session.config().target_partitions());
            Arc::new(WindowExec { job: Arc::new(job), input: inputs[0].clone(), dealt: Arc::default(), properties })
                as _
        }))
    }
}

struct WindowExec {
    job: Arc<WindowJob>,
    input: Arc<dyn ExecutionPlan>,
    /// The first partition to start reads the input for all.
    dealt: Arc<OnceCell<Result<Arc<DealtRows>>>>,
    properties: Arc<PlanProperties>,
}

async fn read(job: &WindowJob, input: Arc<dyn ExecutionPlan>, context: Arc<TaskContext>) -> Result<Arc<DealtRows>> {
    let memory = job.context.runtime.memory.reservation("Window");
    let schema = input.schema();
    let mut input = execute_stream(input, context)?;
    let mut batches = Vec::new();
    let mut count = 0;
    while let Some(batch) = input.try_next().await? {
        // The batches are copied into one, and that into its pieces.
        memory.try_grow(2 * width::columns_bytes(batch.columns()))?;
        count += batch.num_rows();
        batches.push(batch);
    }
    stardb_functions::blocking(count > PIECE_ROWS, || {
        // A column of more than 2 GB is left to the plan with temporary files.
        let rows = concat_batches(&schema, &batches).map_err(|_| stardb_storage::Error::QueryOutOfMemory)?;
        drop(batches);
        job.deal(rows, memory).map(Arc::new)
    })
}

impl fmt::Debug for WindowExec {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())
    }
}

impl DisplayAs for WindowExec {
    fn fmt_as(&self, _: DisplayFormatType, out: &mut fmt::Formatter) -> fmt::Result {
        let calls = self.job.schema.fields().iter().skip(self.job.input.fields().len());
        write!(out, "{}: {}", self.name(), Vec::from_iter(calls.map(|field| field.name().as_str())).join(", "))
    }
}

impl ExecutionPlan for WindowExec {
    fn name(&self) -> &str {
        "PartitionedWindow"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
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
        let properties = self.properties.clone();
        Ok(Arc::new(Self { job: self.job.clone(), input: inputs.remove(0), dealt: Arc::default(), properties }))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> DataFusionResult<SendableRecordBatchStream> {
        let (job, input, dealt) = (self.job.clone(), self.input.clone(), self.dealt.clone());
        let shares = (self as &dyn ExecutionPlan).output_partitioning().partition_count();
        let output = stream::once(async move {
            let dealt = dealt.get_or_init(|| read(&job, input, context)).await.clone()?;
            Ok::<_, Error>(stream::iter(job.share(dealt, partition, shares)))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), output.try_flatten().map_err(DataFusionError::from))))
    }
}
