//! Sends a scan request to the workers that lead its cells, and runs the scans that other nodes send here.
//!
//! Each cell is asked of exactly one node, as of the statement's commit, so a cell that is moving is counted once. Rows
//! carry their commits, so any node that holds a cell now can answer for an earlier moment. When a worker fails before
//! it has given anything, its cells are asked of their other copies.

mod plans;
mod together;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use stardb_query::Runtime;
use stardb_query::execution::kernel::sent;
use stardb_query::scan::remote::{BatchStream, RowLocation, ScanRequest};
use stardb_storage::space::{CellRanges, Overlap, Rect};
use stardb_storage::{self as storage, CommitNumber, Filter, ObjectId, Stream};
use stardb_types::{Error, Result};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use self::plans::Plans;
pub(crate) use self::together::SummariesRequest;
use crate::placement::{Leaf, NodeId};
use crate::raft::{CLUSTER_TIMEOUT, Consensus, RETRY_DELAY};
use crate::sampling::LoadSampler;
use stardb_types::Cause;

/// One worker's share of a scan request, on the rows as of a commit.
#[derive(Serialize, Deserialize)]
pub(crate) struct WorkerScan {
    pub commit: CommitNumber,
    /// A commit in whose partition map the worker holds the request's cells.
    pub placement_commit: CommitNumber,
    pub request: ScanRequest,
    /// The request's expressions, for a worker on another node.
    pub expressions: Option<Arc<ByteBuf>>,
}

type Sender = mpsc::Sender<Result<RecordBatch>>;

pub fn no_copy_error(stream: &str, leaf: &Leaf) -> Error {
    Error::unavailable(format_args!("some cells of stream \"{stream}\" have no copy on a node that is up"))
        .detail(format_args!("They are on the nodes {:?}.", leaf.holders))
}

/// The batches that a task sends. Dropping the stream cancels the task.
fn replies(cancel: CancellationToken, receiver: mpsc::Receiver<Result<RecordBatch>>) -> BatchStream {
    let state = (receiver, cancel.drop_guard());
    futures::stream::unfold(state, async |(mut receiver, guard)| Some((receiver.recv().await?, (receiver, guard))))
        .boxed()
}

/// Reads streams whose rows are spread over the cluster.
pub(crate) struct Reads {
    consensus: Arc<Consensus>,
    sampler: Arc<LoadSampler>,
    runtime: Arc<Runtime>,
    pub plans: Plans,
}

impl Reads {
    pub fn new(consensus: Arc<Consensus>, sampler: Arc<LoadSampler>, runtime: Arc<Runtime>) -> Arc<Self> {
        Arc::new_cyclic(|reads| Self {
            plans: Plans::new(reads.clone(), consensus.caller.clone()),
            consensus,
            sampler,
            runtime,
        })
    }

    pub fn locate(&self, commit: CommitNumber, stream: ObjectId, filter: &Filter) -> RowLocation {
        self.sampler.note_query(stream, filter);
        let replica = self.consensus.machine.lock();
        let everything = || RowLocation { nodes: vec![self.consensus.id], local_cells: Some(CellRanges::all()) };
        let state = &replica.state;
        let maps = replica.history.at(commit);
        let placement = match maps.map_or(&state.placements, |maps| &maps.placements).get(&stream) {
            _ if commit < state.founding_commit => return everything(),
            Some(placement) => placement,
            None => return RowLocation { nodes: Vec::new(), local_cells: None },
        };
        let is_damaged =
            self.consensus.database.snapshot().stream(stream).is_some_and(|stream| stream.check_sound(filter).is_err());
        let is_here = |leaf: &Leaf| {
            maps.is_some() && !replica.lacks_rows && !is_damaged && leaf.holders.contains(&self.consensus.id)
        };
        if placement.leaves.iter().all(is_here) {
            return everything();
        }
        let leaves: Vec<_> = placement.overlapped(filter).collect();
        if maps.is_some() && leaves.iter().copied().all(is_here) {
            return RowLocation {
                nodes: vec![self.consensus.id],
                local_cells: Some(CellRanges::new(leaves.iter().map(|leaf| leaf.keys.clone()))),
            };
        }
        let nodes: BTreeSet<_> = leaves.iter().filter_map(|leaf| leaf.leader(&|node| state.is_up(node))).collect();
        RowLocation { nodes: nodes.into_iter().collect(), local_cells: None }
    }

    pub fn run_scan(self: &Arc<Self>, commit: CommitNumber, request: ScanRequest) -> BatchStream {
        let (sender, receiver) = mpsc::channel(2);
        let cancel = CancellationToken::new();
        let reads = self.clone();
        let stopped = cancel.clone();
        self.consensus.tasks.spawn(async move {
            // The reader must not take the end of a task that has panicked for the end of the rows.
            let work =
                futures::FutureExt::catch_unwind(std::panic::AssertUnwindSafe(reads.gather(commit, request, &sender)));
            match stopped.run_until_cancelled(work).await {
                Some(Ok(Err(error))) => _ = sender.send(Err(error)).await,
                Some(Err(_)) => _ = sender.send(Err(Error::internal("a distributed plan panicked"))).await,
                _ => {}
            }
        });
        replies(cancel, receiver)
    }

    /// Fails at once if a scan needs a cell whose nodes are all known to be down. A scan itself waits a while for them.
    pub fn check_copies(&self, request: &ScanRequest) -> Result<()> {
        let filter = request.filter(&request.cells);
        let state = &self.consensus.machine.lock().state;
        let mut leaves =
            state.placements.get(&request.definition.id).into_iter().flat_map(|map| map.overlapped(&filter));
        let lost = leaves.find(|leaf| leaf.leader(&|node| state.is_up(node)).is_none());
        lost.map_or(Ok(()), |leaf| Err(no_copy_error(&request.definition.name, leaf)))
    }

    async fn gather(self: &Arc<Self>, commit: CommitNumber, mut request: ScanRequest, sender: &Sender) -> Result<()> {
        let expressions = sent::encode(&request.expressions).map(Arc::new);
        if expressions.is_none() && !request.expressions.is_empty() {
            return Err(Error::unavailable("some cells have moved to another node since the query was planned"));
        }
        let mut failed = BTreeSet::new();
        let mut failing_since = None;
        let mut damage: Option<Error> = None;
        for attempt in 0.. {
            let mut last_error = None;
            match self.assign(commit, &request, &failed, attempt % 3 == 2) {
                // No other node has the rows of the damaged file.
                Err(_) if let Some(damage) = damage => return Err(damage),
                Err(error) => {
                    last_error = Some(error);
                    failed.clear();
                }
                Ok(scans) => {
                    let forward = async |(node, scan): (NodeId, WorkerScan)| {
                        let scan = WorkerScan { expressions: expressions.clone(), ..scan };
                        (node, scan.request.cells.clone(), self.forward(node, scan, sender).await)
                    };
                    request.cells = CellRanges::default();
                    for (node, cells, outcome) in join_all(scans.into_iter().map(forward)).await {
                        if let Some(error) = outcome? {
                            request.cells = request.cells.union(&cells);
                            last_error = Some(error);
                            failed.insert(node);
                        }
                    }
                }
            }
            let Some(error) = last_error else { break };
            if error.cause == Cause::Damaged {
                damage = Some(error);
                continue;
            }
            if !error.is_unavailable() || failing_since.get_or_insert_with(Instant::now).elapsed() > CLUSTER_TIMEOUT / 2
            {
                return Err(error);
            }
            if attempt > 0 {
                sleep(RETRY_DELAY).await;
            }
        }
        Ok(())
    }

    /// Divides a request's cells among workers that are up and have not failed. It uses the partition map of `commit`
    /// if that is still known, and otherwise the latest. `is_latest` reverses that preference.
    fn assign(
        &self,
        commit: CommitNumber,
        request: &ScanRequest,
        failed: &BTreeSet<NodeId>,
        is_latest: bool,
    ) -> Result<Vec<(NodeId, WorkerScan)>> {
        let replica = self.consensus.machine.lock();
        let definition = &request.definition;
        let filter = request.filter(&request.cells);
        let kept = |maps: &&crate::state::CommitPlacement| {
            maps.placements.get(&definition.id).is_some_and(|map| map.emptied_at <= commit)
        };
        let candidates = [replica.history.at(commit).filter(kept), Some(&replica.history.latest).filter(kept)];
        let maps = if is_latest { candidates[1].or(candidates[0]) } else { candidates[0].or(candidates[1]) };
        let maps = maps.ok_or_else(|| storage::Error::Conflict(definition.name.clone()))?;
        let mut shares = BTreeMap::<_, Vec<_>>::new();
        let placement = &maps.placements[&definition.id];
        for leaf in placement.overlapped(&filter) {
            let can_answer = |node| (node == self.consensus.id || replica.state.is_up(node)) && !failed.contains(&node);
            let node = leaf.leader(&can_answer).ok_or_else(|| match candidates[1] {
                // Nothing will ever make another copy of rows that have been deleted since.
                None if leaf.leader(&|node| replica.state.is_up(node)).is_none() => {
                    storage::Error::Conflict(definition.name.clone()).into()
                }
                _ => no_copy_error(&definition.name, leaf),
            })?;
            shares.entry(node).or_default().push(leaf);
        }
        let to_scan = |leaves: Vec<&Leaf>| {
            let cells = CellRanges::new(leaves.iter().flat_map(|leaf| request.cells.within(&leaf.keys)));
            let bounds = leaves.iter().filter_map(|leaf| placement.bounds_of(leaf)).collect::<Vec<_>>();
            let request = request.for_worker(cells, |zone| {
                bounds.iter().any(|cell| zone.bounds().overlap(cell) != Overlap::Outside || *cell == Rect::EVERYWHERE)
            });
            WorkerScan { commit, placement_commit: maps.number, request, expressions: None }
        };
        Ok(shares.into_iter().map(|(node, leaves)| (node, to_scan(leaves))).collect())
    }

    /// Passes on a worker's batches. A failure before the first batch is returned as `Ok(Some(error))`, since another
    /// worker can step in.
    async fn forward(self: &Arc<Self>, node: NodeId, scan: WorkerScan, sender: &Sender) -> Result<Option<Error>> {
        let most = if scan.request.is_summary() { 1 } else { usize::MAX };
        let batches = match node == self.consensus.id {
            true => self.run_locally(Arc::new(scan)),
            false => self.plans.run(node, scan)?,
        };
        let mut batches = batches.take(most);
        let mut has_sent = false;
        loop {
            match self.consensus.unless_down(node, batches.try_next()).await {
                Ok(Some(batch)) => {
                    has_sent = true;
                    _ = sender.send(Ok(batch)).await;
                }
                Ok(None) => return Ok(None),
                Err(error) if has_sent => return Err(error),
                Err(error) => return Ok(Some(error)),
            }
        }
    }

    /// Runs a scan on this node's rows.
    pub fn run_locally(self: &Arc<Self>, scan: Arc<WorkerScan>) -> BatchStream {
        let (sender, receiver) = mpsc::channel(2);
        let cancel = CancellationToken::new();
        let reads = self.clone();
        let stopped = cancel.clone();
        self.consensus.tasks.spawn(async move {
            let work = async {
                reads.consensus.wait_for_commit(scan.commit.max(scan.placement_commit)).await?;
                let start = reads.consensus.in_background(&reads, move |reads| {
                    let stream = reads.rows_for(&scan)?;
                    let mut request = scan.request.clone();
                    if let Some(bytes) = scan.expressions.as_ref().filter(|_| request.expressions.is_empty()) {
                        request.expressions =
                            sent::decode(bytes, &request.definition, &reads.runtime, stopped.clone())?;
                    }
                    let mut batches = request.run(&stream, &request.cells, &reads.runtime, stopped);
                    Ok((batches.next(), batches))
                });
                // No thread waits for a reader who is slow.
                let (mut next, mut batches) = start.await?;
                while let Some(batch) = next
                    && sender.send(batch).await.is_ok()
                {
                    (next, batches) =
                        reads.consensus.in_background(&reads, move |_| Ok((batches.next(), batches))).await?;
                }
                Ok(())
            };
            if let Err(error) = work.await {
                _ = sender.send(Err(error)).await;
            }
        });
        replies(cancel, receiver)
    }

    /// The stream as of a scan's commit, from a snapshot in which this node has all rows of its cells.
    fn rows_for(
        &self,
        WorkerScan { commit, placement_commit: mapped, request, .. }: &WorkerScan,
    ) -> Result<Arc<Stream>> {
        let id = request.definition.id;
        let replica = self.consensus.machine.lock();
        if replica.lacks_rows {
            return Err(Error::unavailable(format_args!("node {} lacks rows that it had", self.consensus.id)));
        }
        let candidates = [replica.history.at(*commit), Some(&replica.history.latest), replica.history.at(*mapped)];
        let maps = candidates.into_iter().flatten().find(|maps| {
            maps.placements
                .get(&id)
                .is_some_and(|map| map.emptied_at <= *commit && map.holds(self.consensus.id, &request.cells))
        });
        let Some(maps) = maps else {
            return Err(match replica.state.placements.get(&id).is_some_and(|map| map.emptied_at <= *commit) {
                true => Error::unavailable(format_args!("some cells have moved away from node {}", self.consensus.id)),
                false => storage::Error::Conflict(request.definition.name.clone()).into(),
            });
        };
        // Only the latest snapshot has the merges and views that have been made since its commit.
        let earlier = replica.history.snapshot(maps.number).filter(|_| maps.number < replica.last_commit());
        let snapshot = earlier.unwrap_or_else(|| self.consensus.database.snapshot());
        drop(replica);
        let stream = snapshot.stream(id).ok_or_else(|| Error::internal("a stream has a map and does not exist"))?;
        stream.check_sound(&request.filter(&request.cells))?;
        if request.needs_all && stream.rewritten > *commit || stream.has_lost_rows_since(*commit) {
            return Err(storage::Error::Conflict(request.definition.name.clone()).into());
        }
        Ok(if snapshot.commit == *commit { stream.clone() } else { Arc::new(stream.as_of(*commit)?) })
    }
}
