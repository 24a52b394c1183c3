//! Runs a [`WorkerScan`] on another node as a stage of datafusion-distributed, over Arrow Flight.
//!
//! The library's planner does not promise where a leaf runs, so the stages are made here: one for each
//! worker, pinned to it. That also lets one worker's cells be asked again without the others'.

use std::fmt;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use datafusion::common::DataFusionError;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, SessionStateBuilder, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties};
use datafusion::prelude::SessionConfig;
use datafusion_distributed::grpc::create_worker_client;
use datafusion_distributed::{
    ChannelResolver, DistributedExec, DistributedExt, NetworkBoundary, NetworkCoalesceExec, RouteTasksEvent,
    RouteTasksEventResponse, Stage, Worker, WorkerChannel, WorkerQueryContext,
};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use futures::{StreamExt, TryStreamExt};
use stardb_query::scan::remote::BatchStream;
use stardb_types::{Error, Result};
use url::Url;

use super::{Reads, WorkerScan};
use crate::placement::NodeId;
use crate::rpc::Caller;

type DataFusionResult<T> = Result<T, DataFusionError>;

/// datafusion-distributed keeps only the text of an error, so our error is encoded in the text, between two of these.
const MARK: char = '\u{1}';
/// What a worker may send ahead of a slow reader.
const BUFFER_BYTES: usize = 8 << 20;

fn pack(error: Error) -> DataFusionError {
    let bytes = bincode::serialize(&error).unwrap_or_default();
    DataFusionError::Execution(format!("{MARK}{}{MARK}", BASE64_STANDARD.encode(bytes)))
}

fn unpack(node: NodeId, error: &DataFusionError) -> Error {
    let text = error.to_string();
    let ours =
        text.split(MARK).nth(1).and_then(|packed| bincode::deserialize(&BASE64_STANDARD.decode(packed).ok()?).ok());
    ours.unwrap_or_else(|| Error::unavailable(format_args!("node {node} has failed to answer")).detail(text))
}

/// The leaf of a stage.
struct WorkerScanExec {
    node: NodeId,
    scan: Arc<WorkerScan>,
    reads: Weak<Reads>,
    properties: Arc<PlanProperties>,
}

impl WorkerScanExec {
    fn new(node: NodeId, scan: WorkerScan, reads: Weak<Reads>) -> Arc<Self> {
        let columns = EquivalenceProperties::new(scan.request.schema());
        let partitioning = Partitioning::UnknownPartitioning(1);
        let properties =
            Arc::new(PlanProperties::new(columns, partitioning, EmissionType::Incremental, Boundedness::Bounded));
        Arc::new(Self { node, scan: Arc::new(scan), reads, properties })
    }
}

impl fmt::Debug for WorkerScanExec {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "WorkerScan: {} on node {}", self.scan.request.definition.name, self.node)
    }
}

impl DisplayAs for WorkerScanExec {
    fn fmt_as(&self, _: DisplayFormatType, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{self:?}")
    }
}

impl ExecutionPlan for WorkerScanExec {
    fn name(&self) -> &str {
        "WorkerScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> DataFusionResult<TreeNodeRecursion>,
    ) -> DataFusionResult<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Arc<dyn ExecutionPlan>>) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> DataFusionResult<SendableRecordBatchStream> {
        let reads = self.reads.upgrade().ok_or_else(|| pack(Error::unavailable("the node is stopping")))?;
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), reads.run_locally(self.scan.clone()).map_err(pack))))
    }
}

#[derive(Debug, Clone)]
struct Codec(Weak<Reads>);

impl PhysicalExtensionCodec for Codec {
    fn try_decode(
        &self,
        bytes: &[u8],
        _: &[Arc<dyn ExecutionPlan>],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        let (node, scan) = bincode::deserialize(bytes).map_err(|error| pack(error.into()))?;
        Ok(WorkerScanExec::new(node, scan, self.0.clone()))
    }

    fn try_encode(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        out: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> DataFusionResult<()> {
        let leaf = leaf_of(&plan)?;
        bincode::serialize_into(out, &(leaf.node, &*leaf.scan)).map_err(|error| pack(error.into()))
    }
}

fn leaf_of(plan: &Arc<dyn ExecutionPlan>) -> DataFusionResult<&WorkerScanExec> {
    plan.downcast_ref().ok_or_else(|| pack(Error::internal("a stage is not a worker's scan")))
}

/// A worker's URL is `node:ID`.
fn route(event: RouteTasksEvent) -> Option<DataFusionResult<RouteTasksEventResponse>> {
    let url = |leaf: &WorkerScanExec| {
        Url::parse(&format!("node:{}", leaf.node)).map_err(|error| pack(Error::internal(error)))
    };
    Some(leaf_of(event.plan).and_then(url).map(|url| RouteTasksEventResponse::new(vec![url])))
}

#[async_trait]
impl ChannelResolver for Caller {
    async fn get_worker_client_for_url(&self, url: &Url) -> DataFusionResult<Box<dyn WorkerChannel>> {
        let channel = url.path().parse().map_err(Error::internal).and_then(|node| self.channel(node));
        channel.map(create_worker_client).map_err(pack)
    }
}

pub(crate) struct Plans {
    context: Arc<TaskContext>,
    worker: Worker,
}

impl Plans {
    pub(super) fn new(reads: Weak<Reads>, caller: Caller) -> Self {
        let codec = Codec(reads);
        let mut config = SessionConfig::new()
            .with_distributed_user_codec(codec.clone())
            .with_distributed_channel_resolver(caller)
            .with_distributed_route_tasks_handler(route);
        // These fail only if the settings of the library are missing, and the resolver has brought them.
        _ = config.set_distributed_metrics_collection(false);
        _ = config.set_distributed_compression(None);
        _ = config.set_distributed_worker_connection_buffer_budget_bytes(BUFFER_BYTES);
        let session = move |mut query: WorkerQueryContext| {
            // A worker's scan calls no function, and registering all functions would cost more than most scans do.
            let config = query.builder.config().take().unwrap_or_default().with_distributed_user_codec(codec.clone());
            let builder = SessionStateBuilder::new().with_config(config.with_create_default_catalog_and_schema(false));
            let builder = builder.with_optimizer_rules(Vec::new()).with_physical_optimizer_rules(Vec::new());
            let runtime = query.builder.runtime_env().take().unwrap_or_default();
            std::future::ready(Ok(builder.with_runtime_env(runtime).build()))
        };
        Self {
            context: Arc::new(TaskContext::default().with_session_config(config)),
            worker: Worker::from_session_builder(session),
        }
    }

    pub fn worker(&self) -> Worker {
        self.worker.clone()
    }

    pub(super) fn run(&self, node: NodeId, scan: WorkerScan) -> Result<BatchStream> {
        let boundary = NetworkCoalesceExec::try_new(WorkerScanExec::new(node, scan, Weak::new()), 1, 1)?;
        let mut stage = boundary.input_stage().clone();
        if let Stage::Local(local) = &mut stage {
            local.query_id = uuid::Uuid::from_u128(rand::random());
            local.num = 1;
        }
        let plan = DistributedExec::new(boundary.with_input_stage(stage)?);
        Ok(plan.execute(0, self.context.clone())?.map_err(move |error| unpack(node, &error)).boxed())
    }
}
