//! Reads a stream whose rows are on several nodes.
//!
//! What a plan asks of a stream is a [`ScanRequest`], which each worker runs for the cells that it leads. The
//! [`Cluster`] chooses those workers and sends them the request.

mod request;
mod stats;

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use arrow::array::{AsArray, RecordBatch};
use futures::StreamExt;
use futures::stream::BoxStream;
use serde_bytes::ByteBuf;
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
use stardb_storage::{Fingerprint, FirstRows, KeyProbe, RowSet};

pub type BatchStream = BoxStream<'static, Result<RecordBatch>>;

/// Where the rows that match a filter are.
pub struct RowLocation {
    pub nodes: Vec<u64>,
    /// The cells to scan, if this node's own snapshot has all of the rows.
    pub local_cells: Option<CellRanges>,
}

pub struct NodeReport {
    pub id: u64,
    pub address: Option<String>,
    pub role: &'static str,
    pub state: &'static str,
    /// The number of rows in the cells that the node leads, and in all cells that it stores.
    pub rows: Option<[u64; 2]>,
    pub load: Option<f64>,
    pub runs_queries: bool,
    pub sent_bytes: Option<u64>,
    /// How far the clock of the node's machine is ahead of the cluster's clock.
    pub clock_skew: Option<stardb_storage::Micros>,
}

#[derive(Clone)]
pub struct PartitionReport {
    pub stream: ObjectId,
    pub keys: Range<CellKey>,
    /// The nodes that have all of the leaf's rows. The first is the leaf's leader, which answers scans.
    pub replicas: Vec<u64>,
    pub moving_to: Vec<u64>,
    pub rows: Option<u64>,
    pub load: Option<f64>,
}

/// The nodes that a statement can use.
pub trait Cluster: Send + Sync {
    fn locate(&self, commit: CommitNumber, stream: ObjectId, filter: &Filter) -> RowLocation;

    /// Runs a request once for each of its cells, on the rows as of a commit. The run fails unless every cell is
    /// scanned.
    fn run(&self, commit: CommitNumber, request: ScanRequest) -> BatchStream;

    /// Runs many small requests that each give [one value a worker](ScanRequest::is_summary), with one call to each
    /// worker. A request that fails anywhere gives `None`.
    fn run_together(&self, commit: CommitNumber, requests: Vec<ScanRequest>) -> Vec<Option<Vec<ByteBuf>>>;

    /// The first of `count` numbers in a row that a sequence has not given before.
    fn draw(&self, sequence: ObjectId, count: u64) -> Result<u64>;

    fn nodes(&self) -> Result<Vec<NodeReport>>;

    fn partitions(&self) -> Result<Vec<PartitionReport>>;
}

#[derive(Default)]
struct ClusterSlot(OnceLock<Weak<dyn Cluster>>);

/// Registers the cluster that has the streams' rows. Without a cluster, all rows are in a statement's snapshot.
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

    pub fn start(&self, filter: &Filter, kind: ScanKind) -> BatchStream {
        (self.send)(ScanRequest::new(self.definition.clone(), filter, kind))
    }

    /// Runs a request on the workers, waits for all the values that they return, and decodes each.
    pub fn gather<T>(&self, filter: &Filter, kind: ScanKind, decode: impl Fn(&[u8]) -> Result<T>) -> Result<Vec<T>> {
        stardb_functions::blocking(true, || self.values(self.start(filter, kind), decode).collect())
    }

    /// Waits for each value that the workers return, and decodes it.
    fn values<T>(
        &self,
        mut batches: BatchStream,
        decode: impl Fn(&[u8]) -> Result<T>,
    ) -> impl Iterator<Item = Result<T>> {
        let next = move || {
            let wait = || futures::executor::block_on(self.cancel.run_until_cancelled(batches.next()));
            stardb_functions::blocking(true, wait).unwrap_or_else(|| Some(Err(Error::cancelled())))
        };
        std::iter::from_fn(next).flat_map(move |batch| match batch {
            Ok(batch) => batch.column(0).as_binary::<i64>().iter().flatten().map(&decode).collect(),
            Err(error) => vec![Err(error)],
        })
    }

    /// The matching rows that were committed after `after`, as segments. `on_segment` is called as each segment
    /// arrives.
    pub fn rows_after(
        &self,
        filter: &Filter,
        after: CommitNumber,
        on_segment: impl Fn(&Arc<Segment>) -> Result<()>,
    ) -> Result<Vec<Arc<Segment>>> {
        self.gather(filter, ScanKind::Rows { after, up_to: CommitNumber(u64::MAX) }, |bytes| {
            let segment = Segment::decode(bytes)?;
            on_segment(&segment)?;
            Ok(segment)
        })
    }
}

pub(crate) fn to_storage_error(error: Error) -> storage::Error {
    storage::Error::External(Arc::new(error))
}

impl RemoteStream for WorkerScans {
    fn aggregate(&self, aggregation: &Aggregation) -> storage::Result<Vec<Groups>> {
        let groups =
            |wire| self.gather(&aggregation.filter, ScanKind::Aggregate(wire), |bytes| Ok(Groups::decode(bytes)?));
        WireAggregation::of(aggregation).and_then(groups).map_err(to_storage_error)
    }

    fn rows(&self, filter: &Filter) -> Box<dyn Iterator<Item = storage::Result<Arc<Segment>>> + '_> {
        let kind = ScanKind::Rows { after: CommitNumber(0), up_to: CommitNumber(u64::MAX) };
        let segments = self.values(self.start(filter, kind), |bytes| Ok(Segment::decode(bytes)?));
        Box::new(segments.map(|segment| segment.map_err(to_storage_error)))
    }

    fn first_rows(&self, filter: &Filter, order: &FirstRows) -> storage::Result<Vec<Arc<Segment>>> {
        let kind = ScanKind::First(order.clone());
        self.gather(filter, kind, |bytes| Ok(Segment::decode(bytes)?)).map_err(to_storage_error)
    }

    fn listed_rows(&self, filter: &Filter, rows: &Arc<RowSet>) -> storage::Result<Vec<Arc<Segment>>> {
        self.gather(filter, ScanKind::Listed(rows.clone()), |bytes| Ok(Segment::decode(bytes)?))
            .map_err(to_storage_error)
    }

    fn taken_keys(&self, filter: &Filter, probes: Vec<KeyProbe>) -> storage::Result<Vec<Fingerprint>> {
        let decode = |bytes: &[u8]| Ok(bincode::deserialize::<Vec<Fingerprint>>(bytes)?);
        Ok(self.gather(filter, ScanKind::Keys(Arc::new(probes)), decode).map_err(to_storage_error)?.concat())
    }
}

/// The access path to the rows that match a filter: this node's snapshot, or the workers.
pub struct StreamAccess {
    pub nodes: Vec<u64>,
    /// The stream to read. If its rows are remote, it forwards aggregations and windows to the workers.
    pub stream: Arc<Stream>,
    pub cells: CellRanges,
    pub remote: Option<Arc<WorkerScans>>,
}

impl StreamAccess {
    /// Whether all rows that match a filter are on this node.
    pub fn is_local(&self, filter: &Filter) -> bool {
        self.stream.remote_for(filter).is_none()
    }

    pub fn to(stream: &Arc<Stream>, filter: &Filter, context: &PlanContext) -> Self {
        let local = |nodes, cells| Self { nodes, stream: stream.clone(), cells, remote: None };
        let Some(cluster) = cluster_of(&context.runtime).filter(|_| !stream.is_uncommitted) else {
            return local(Vec::new(), CellRanges::all());
        };
        let commit = context.eval.snapshot.commit;
        let RowLocation { nodes, local_cells: here } = cluster.locate(commit, stream.definition.id, filter);
        // The rows of the statement's own transaction are on this node, whatever their cells.
        let uncommitted = || Vec::from_iter(stream.segments().filter(|segment| !segment.is_committed()).cloned());
        if let Some(cells) =
            here.filter(|cells| !stream.is_copy() && (*cells == CellRanges::all() || uncommitted().is_empty()))
        {
            return local(nodes, cells);
        }
        let uncommitted = Arc::new(stream.with_rows(&uncommitted()));
        let runtime = context.runtime.clone();
        let deleted = stream.pending_deletions.clone();
        let send = move |mut request: ScanRequest| {
            let uncommitted = uncommitted
                .segments()
                .next()
                .map(|_| request.run(&uncommitted, &CellRanges::all(), &runtime, Default::default()));
            request.deleted.clone_from(&deleted);
            cluster.run(commit, request).chain(futures::stream::iter(uncommitted.into_iter().flatten())).boxed()
        };
        let remote = Arc::new(WorkerScans {
            cancel: context.eval.cancel.clone(),
            ..WorkerScans::new(stream.definition.clone(), send)
        });
        let stream = Arc::new(stream.with_rows(&[]).backed_by(Micros::MAX, remote.clone()));
        Self { nodes, stream, cells: CellRanges::all(), remote: Some(remote) }
    }
}

/// The stream with access to all of its rows, local or remote, through [`StreamAccess::to`].
pub fn whole_stream(stream: &Arc<Stream>, context: &PlanContext) -> Arc<Stream> {
    StreamAccess::to(stream, &Filter::new(CellRanges::all()), context).stream
}
