//! Sends an errand to the workers that lead its cells, and runs those that come here.
//!
//! Each cell is asked of exactly one node, as of the statement's commit, so one that is moving is counted
//! once. Rows carry their commits, so any node that holds a cell now can answer for an earlier moment. When
//! a worker fails before it has given anything, its cells are asked of their other copies.

mod plans;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use stardb_query::Runtime;
use stardb_query::scan::remote::{BatchStream, RowLocation, ScanRequest};
use stardb_storage::space::{CellRanges, Overlap, Rect};
use stardb_storage::{self as storage, CommitNumber, Filter, ObjectId, Stream};
use stardb_types::{Error, Result};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use self::plans::Plans;
use crate::placement::{Leaf, NodeId};
use crate::raft::{Consensus, PATIENCE, RETRY};
use crate::sampling::LoadSampler;

/// An errand for one worker, on the rows as of a commit.
#[derive(Serialize, Deserialize)]
pub(crate) struct WorkerScan {
    pub commit: CommitNumber,
    /// A commit in whose partition map the worker holds the errand's cells.
    pub mapped: CommitNumber,
    pub errand: ScanRequest,
}

type Sender = mpsc::Sender<Result<RecordBatch>>;

pub fn no_copy(stream: &str, leaf: &Leaf) -> Error {
    Error::unavailable(format_args!("some cells of stream \"{stream}\" have no copy on a node that is up"))
        .detail(format_args!("They are on the nodes {:?}.", leaf.held))
}

/// What a task sends, until the reader drops the stream and so cancels it.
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
        let everything = || RowLocation { nodes: vec![self.consensus.id], here: Some(CellRanges::all()) };
        let (state, epoch) = (&replica.state, replica.history.at(commit));
        let placement = match epoch.map_or(&state.placements, |epoch| &epoch.placements).get(&stream) {
            _ if commit < state.founded => return everything(),
            Some(placement) => placement,
            None => return RowLocation { nodes: Vec::new(), here: None },
        };
        let is_here = |leaf: &Leaf| epoch.is_some() && !replica.lacks_rows && leaf.held.contains(&self.consensus.id);
        if placement.leaves.iter().all(is_here) {
            return everything();
        }
        let leaves: Vec<_> = placement.overlapped(filter).collect();
        if epoch.is_some() && leaves.iter().copied().all(is_here) {
            return RowLocation {
                nodes: vec![self.consensus.id],
                here: Some(CellRanges::new(leaves.iter().map(|leaf| leaf.keys.clone()))),
            };
        }
        let nodes: BTreeSet<_> = leaves.iter().filter_map(|leaf| leaf.leader(&|node| state.is_up(node))).collect();
        RowLocation { nodes: nodes.into_iter().collect(), here: None }
    }

    pub fn run_scan(self: &Arc<Self>, commit: CommitNumber, errand: ScanRequest) -> BatchStream {
        let ((sender, receiver), cancel, reads) = (mpsc::channel(2), CancellationToken::new(), self.clone());
        let stopped = cancel.clone();
        self.consensus.tasks.spawn(async move {
            // The reader must not take the end of a task that has panicked for the end of the rows.
            let work =
                futures::FutureExt::catch_unwind(std::panic::AssertUnwindSafe(reads.gather(commit, errand, &sender)));
            match stopped.run_until_cancelled(work).await {
                Some(Ok(Err(error))) => _ = sender.send(Err(error)).await,
                Some(Err(_)) => _ = sender.send(Err(Error::internal("a distributed plan panicked"))).await,
                _ => {}
            }
        });
        replies(cancel, receiver)
    }

    async fn gather(self: &Arc<Self>, commit: CommitNumber, mut errand: ScanRequest, sender: &Sender) -> Result<()> {
        let (mut failed, mut failing) = (BTreeSet::new(), None);
        for attempt in 0.. {
            let mut trouble = None;
            match self.assign(commit, &errand, &failed, attempt % 3 == 2) {
                Err(error) => (trouble, failed) = (Some(error), BTreeSet::new()),
                Ok(orders) => {
                    let forward = async |(node, order): (NodeId, WorkerScan)| {
                        (node, order.errand.cells.clone(), self.forward(node, order, sender).await)
                    };
                    errand.cells = CellRanges::default();
                    for (node, cells, outcome) in join_all(orders.into_iter().map(forward)).await {
                        if let Some(error) = outcome? {
                            (errand.cells, trouble, _) = (errand.cells.union(&cells), Some(error), failed.insert(node));
                        }
                    }
                }
            }
            let Some(error) = trouble else { break };
            if !error.is_unavailable() || failing.get_or_insert_with(Instant::now).elapsed() > PATIENCE / 2 {
                return Err(error);
            }
            if attempt > 0 {
                sleep(RETRY).await;
            }
        }
        Ok(())
    }

    /// Shares an errand's cells out among workers that are up and have not failed, by the map of its own commit
    /// if that is still known, or else by the latest.
    fn assign(
        &self,
        commit: CommitNumber,
        errand: &ScanRequest,
        failed: &BTreeSet<NodeId>,
        is_latest: bool,
    ) -> Result<Vec<(NodeId, WorkerScan)>> {
        let (replica, definition, filter) =
            (self.consensus.machine.lock(), &errand.definition, errand.filter(&errand.cells));
        let kept = |epoch: &&crate::state::CommitPlacement| {
            epoch.placements.get(&definition.id).is_some_and(|map| map.emptied <= commit)
        };
        let epochs = [replica.history.at(commit).filter(kept), Some(&replica.history.latest).filter(kept)];
        let epoch = if is_latest { epochs[1].or(epochs[0]) } else { epochs[0].or(epochs[1]) };
        let epoch = epoch.ok_or_else(|| storage::Error::Conflict(definition.name.clone()))?;
        let mut shares = BTreeMap::<_, Vec<_>>::new();
        let placement = &epoch.placements[&definition.id];
        for leaf in placement.overlapped(&filter) {
            let can_answer = |node| (node == self.consensus.id || replica.state.is_up(node)) && !failed.contains(&node);
            let node = leaf.leader(&can_answer).ok_or_else(|| match epochs[1] {
                // Nothing will ever make another copy of rows that have been deleted since.
                None if leaf.leader(&|node| replica.state.is_up(node)).is_none() => {
                    storage::Error::Conflict(definition.name.clone()).into()
                }
                _ => no_copy(&definition.name, leaf),
            })?;
            shares.entry(node).or_default().push(leaf);
        }
        let order = |leaves: Vec<&Leaf>| {
            let cells = CellRanges::new(leaves.iter().flat_map(|leaf| errand.cells.within(&leaf.keys)));
            let bounds = leaves.iter().filter_map(|leaf| placement.bounds_of(leaf)).collect::<Vec<_>>();
            let errand = errand.share(cells, |zone| {
                bounds.iter().any(|cell| zone.bounds().overlap(cell) != Overlap::Outside || *cell == Rect::EVERYWHERE)
            });
            WorkerScan { commit, mapped: epoch.number, errand }
        };
        Ok(shares.into_iter().map(|(node, leaves)| (node, order(leaves))).collect())
    }

    /// Passes on a worker's batches. A failure before the first is given as a value, since another worker can step in.
    async fn forward(self: &Arc<Self>, node: NodeId, order: WorkerScan, sender: &Sender) -> Result<Option<Error>> {
        let most = if order.errand.is_summary() { 1 } else { usize::MAX };
        let batches = match node == self.consensus.id {
            true => self.work(Arc::new(order)),
            false => self.plans.run(node, order)?,
        };
        let (mut batches, mut has_given) = (batches.take(most), false);
        loop {
            match self.consensus.unless_lost(node, batches.try_next()).await {
                Ok(Some(batch)) => (has_given, _) = (true, sender.send(Ok(batch)).await),
                Ok(None) => return Ok(None),
                Err(error) if has_given => return Err(error),
                Err(error) => return Ok(Some(error)),
            }
        }
    }

    /// Runs an order on this node's rows.
    pub fn work(self: &Arc<Self>, order: Arc<WorkerScan>) -> BatchStream {
        let ((sender, receiver), cancel, reads) = (mpsc::channel(2), CancellationToken::new(), self.clone());
        let stopped = cancel.clone();
        self.consensus.tasks.spawn(async move {
            let work = async {
                reads.consensus.wait_for_commit(order.commit.max(order.mapped)).await?;
                let start = reads.consensus.in_background(&reads, move |reads| {
                    let stream = reads.rows_for(&order)?;
                    let mut batches = order.errand.run(&stream, &order.errand.cells, &reads.runtime, stopped);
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

    /// The stream as of an order's commit, from a snapshot in which this node has all rows of its cells.
    fn rows_for(&self, WorkerScan { commit, mapped, errand }: &WorkerScan) -> Result<Arc<Stream>> {
        let (id, replica) = (errand.definition.id, self.consensus.machine.lock());
        if replica.lacks_rows {
            return Err(Error::unavailable(format_args!("node {} lacks rows that it had", self.consensus.id)));
        }
        let epochs = [replica.history.at(*commit), Some(&replica.history.latest), replica.history.at(*mapped)];
        let epoch = epochs.into_iter().flatten().find(|epoch| {
            epoch
                .placements
                .get(&id)
                .is_some_and(|map| map.emptied <= *commit && map.holds(self.consensus.id, &errand.cells))
        });
        let Some(epoch) = epoch else {
            return Err(match replica.state.placements.get(&id).is_some_and(|map| map.emptied <= *commit) {
                true => Error::unavailable(format_args!("some cells have moved away from node {}", self.consensus.id)),
                false => storage::Error::Conflict(errand.definition.name.clone()).into(),
            });
        };
        // Only the latest snapshot has the merges and views that have been made since its commit.
        let earlier = replica.history.snapshot(epoch.number).filter(|_| epoch.number < replica.commit());
        let snapshot = earlier.unwrap_or_else(|| self.consensus.database.snapshot());
        drop(replica);
        let stream = snapshot.stream(id).ok_or_else(|| Error::internal("a stream has a map and does not exist"))?;
        if errand.needs_all && stream.rewritten > *commit || stream.is_cut_off_since(*commit) {
            return Err(storage::Error::Conflict(errand.definition.name.clone()).into());
        }
        Ok(if snapshot.commit == *commit { stream.clone() } else { Arc::new(stream.as_of(*commit)?) })
    }
}
