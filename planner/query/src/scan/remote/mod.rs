//! Reads a stream whose rows are on several nodes.
//!
//! What a plan asks of a stream is an [`Errand`], which each worker runs for the cells that it leads.
//! Choosing those workers and reaching them is the [`Cluster`]'s business.

mod request;
mod stats;

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use arrow::array::{AsArray, RecordBatch};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use stardb_storage::aggregate::{Aggregation, Groups};
use stardb_storage::space::{CellKey, CellRanges};
use stardb_storage::{
    self as storage, CommitNumber, Filter, Micros, ObjectId, RemoteStream, Segment, Stream, StreamDefinition,
};
use stardb_types::{Error, Result};
use tokio_util::sync::CancellationToken;

pub use self::request::{ScanKind, ScanRequest, WireAggregation};
pub use self::stats::StreamStats;
use crate::{PlanContext, Runtime};

pub type BatchStream = BoxStream<'static, Result<RecordBatch>>;

/// Where the rows that match a filter are.
pub struct RowLocation {
    pub nodes: Vec<u64>,
    /// The cells to scan, if this node's own snapshot has all of the rows.
    pub here: Option<CellRanges>,
}

pub struct NodeReport {
    pub id: u64,
    pub address: Option<String>,
    pub role: &'static str,
    pub state: &'static str,
    /// The rows in the cells that it leads, and in all that it holds.
    pub rows: Option<[u64; 2]>,
    pub load: Option<f64>,
    pub runs_queries: bool,
    pub sent_bytes: Option<u64>,
    /// How far its machine's clock is ahead of the one that it answers by.
    pub clock_skew: Option<stardb_storage::Micros>,
}

#[derive(Clone)]
pub struct PartitionReport {
    pub stream: ObjectId,
    pub keys: Range<CellKey>,
    /// The nodes that have all of its rows, the one that answers for it first.
    pub replicas: Vec<u64>,
    pub moving_to: Vec<u64>,
    pub rows: Option<u64>,
    pub load: Option<f64>,
}

/// The nodes that a statement can use.
pub trait Cluster: Send + Sync {
    fn locate(&self, commit: CommitNumber, stream: ObjectId, filter: &Filter) -> RowLocation;

    /// Runs an errand once for each of its cells, on the rows as of a commit. It fails unless all of them answer.
    fn run(&self, commit: CommitNumber, errand: ScanRequest) -> BatchStream;

    fn nodes(&self) -> Result<Vec<NodeReport>>;

    fn partitions(&self) -> Result<Vec<PartitionReport>>;
}

#[derive(Default)]
struct ClusterSlot(OnceLock<Weak<dyn Cluster>>);

/// Says where the rows of streams are. Until then all of them are in a statement's snapshot.
pub fn set_cluster(runtime: &Runtime, cluster: Weak<dyn Cluster>) {
    _ = runtime.extension::<ClusterSlot>().0.set(cluster);
}

pub fn cluster_of(runtime: &Runtime) -> Option<Arc<dyn Cluster>> {
    runtime.extension::<ClusterSlot>().0.get()?.upgrade()
}

/// One stream as of one commit, on all of its workers.
pub struct WorkerScans {
    definition: Arc<StreamDefinition>,
    send: Box<dyn Fn(ScanRequest) -> BatchStream + Send + Sync>,
    cancel: CancellationToken,
}

impl fmt::Debug for WorkerScans {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Remote({})", self.definition.name)
    }
}

impl WorkerScans {
    pub fn new(
        definition: Arc<StreamDefinition>,
        send: impl Fn(ScanRequest) -> BatchStream + Send + Sync + 'static,
    ) -> Self {
        Self { definition, send: Box::new(send), cancel: CancellationToken::new() }
    }

    pub fn start(&self, filter: &Filter, task: ScanKind) -> BatchStream {
        (self.send)(ScanRequest::new(self.definition.clone(), filter, task))
    }

    /// Waits for the values that a task gives.
    pub fn gather<T>(&self, filter: &Filter, task: ScanKind, decode: impl Fn(&[u8]) -> Result<T>) -> Result<Vec<T>> {
        let all = self.start(filter, task).try_fold(Vec::new(), |mut all, batch| {
            let values = batch.column(0).as_binary::<i64>().iter().flatten().map(&decode).collect::<Result<Vec<_>>>();
            std::future::ready(values.map(|values| all.extend(values)).map(|()| all))
        });
        let all =
            stardb_functions::blocking(true, || futures::executor::block_on(self.cancel.run_until_cancelled(all)));
        all.ok_or_else(Error::cancelled)?
    }

    /// The matching rows that were committed after a commit, as segments, each of which `take` gets on arrival.
    pub fn rows_after(
        &self,
        filter: &Filter,
        after: CommitNumber,
        take: impl Fn(&Arc<Segment>) -> Result<()>,
    ) -> Result<Vec<Arc<Segment>>> {
        self.gather(filter, ScanKind::Rows { after, up_to: CommitNumber(u64::MAX) }, |bytes| {
            let segment = Segment::decode(bytes)?;
            take(&segment).map(|()| segment)
        })
    }
}

fn for_storage(error: Error) -> storage::Error {
    storage::Error::Remote(Arc::new(error))
}

impl RemoteStream for WorkerScans {
    fn aggregate(&self, aggregation: &Aggregation) -> storage::Result<Vec<Groups>> {
        let groups =
            |job| self.gather(&aggregation.filter, ScanKind::Aggregate(job), |bytes| Ok(Groups::decode(bytes)?));
        WireAggregation::of(aggregation).and_then(groups).map_err(for_storage)
    }

    fn rows(&self, filter: &Filter, newest: Option<(&[usize], usize)>) -> storage::Result<Vec<Arc<Segment>>> {
        let Some((partition, count)) = newest else {
            return self.rows_after(filter, CommitNumber(0), |_| Ok(())).map_err(for_storage);
        };
        let task = ScanKind::Newest { partition: partition.to_vec(), count };
        self.gather(filter, task, |bytes| Ok(Segment::decode(bytes)?)).map_err(for_storage)
    }
}

/// How a statement reaches the rows that match a filter.
pub struct StreamAccess {
    pub nodes: Vec<u64>,
    /// The stream, which passes aggregations and windows on to the workers if they are needed.
    pub stream: Arc<Stream>,
    pub cells: CellRanges,
    pub remote: Option<Arc<WorkerScans>>,
}

impl StreamAccess {
    pub fn to(stream: &Arc<Stream>, filter: &Filter, env: &PlanContext) -> Self {
        let local = |nodes, cells| Self { nodes, stream: stream.clone(), cells, remote: None };
        let Some(cluster) = cluster_of(&env.runtime).filter(|_| !stream.is_uncommitted) else {
            return local(Vec::new(), CellRanges::all());
        };
        let commit = env.eval.snapshot.commit;
        let RowLocation { nodes, here } = cluster.locate(commit, stream.definition.id, filter);
        // The rows of the statement's own transaction are on this node, whatever their cells.
        let own = || Vec::from_iter(stream.segments().filter(|segment| !segment.is_committed()).cloned());
        if let Some(cells) = here.filter(|cells| !stream.is_copy() && (*cells == CellRanges::all() || own().is_empty()))
        {
            return local(nodes, cells);
        }
        let (own, runtime) = (Arc::new(stream.with_rows(&own())), env.runtime.clone());
        let send = move |errand: ScanRequest| {
            let own = own.segments().next().map(|_| errand.run(&own, &CellRanges::all(), &runtime, Default::default()));
            cluster.run(commit, errand).chain(futures::stream::iter(own.into_iter().flatten())).boxed()
        };
        let remote = Arc::new(WorkerScans {
            cancel: env.eval.cancel.clone(),
            ..WorkerScans::new(stream.definition.clone(), send)
        });
        let stream = Arc::new(stream.with_rows(&[]).backed_by(Micros::MAX, remote.clone()));
        Self { nodes, stream, cells: CellRanges::all(), remote: Some(remote) }
    }
}

/// The stream as one whose rows all come through [`Access::to`], unless they are here.
pub fn whole_stream(stream: &Arc<Stream>, env: &PlanContext) -> Arc<Stream> {
    StreamAccess::to(stream, &Filter::new(CellRanges::all()), env).stream
}
