//! Copies the rows of cells that are moving to this node, and deletes those of cells that have moved away.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::AsArray;
use futures::TryStreamExt;
use stardb_query::scan::remote::ScanRequest;
use stardb_storage::space::CellRanges;
use stardb_storage::{CommitNumber, Segment, Snapshot, Stream};
use stardb_types::Result;
use tokio::time::{Instant, sleep, timeout};

use crate::placement::Leaf;
use crate::raft::{Checkpoints, Consensus, RETRY_DELAY};
use crate::reads::Reads;
use crate::state::{Command, Placements, ReplicatedState};

/// How often the rows of cells that have moved away are deleted. That rewrites segments, so moves are batched.
const FORGET_EVERY: Duration = Duration::from_secs(10);

/// No further stream joins a batch of copies after this time.
const BATCH_TIME: Duration = Duration::from_secs(1);

/// Cells of a stream whose rows up to the commit `since` this node lacks. They are read as of `commit`.
struct MissingCells {
    stream: Arc<Stream>,
    commit: CommitNumber,
    cells: CellRanges,
    since: CommitNumber,
}

fn joined_since(replica: &ReplicatedState, leaf: &Leaf) -> Option<CommitNumber> {
    leaf.joining.iter().find(|(node, _)| *node == replica.id).map(|(_, since)| *since)
}

/// At most one entry for each stream, so that a stream whose source is lost does not hold up the others.
fn missing_cells(replica: &ReplicatedState, snapshot: &Snapshot) -> Vec<MissingCells> {
    let mut missing = Vec::new();
    for (id, placement) in replica.state.placements.iter() {
        let since = |leaf: &Leaf| {
            joined_since(replica, leaf).filter(|_| leaf.leader(&|node| replica.state.is_up(node)).is_some())
        };
        if let (Some(first), Some(stream)) = (placement.leaves.iter().filter_map(since).min(), snapshot.stream(*id)) {
            let cells = placement.cells(|leaf| since(leaf) == Some(first));
            missing.push(MissingCells { stream: stream.clone(), commit: snapshot.commit, cells, since: first });
        }
    }
    missing
}

pub(crate) struct CellMover {
    pub consensus: Arc<Consensus>,
    pub reads: Arc<Reads>,
    pub checkpoints: Arc<Checkpoints>,
}

impl CellMover {
    pub async fn move_cells(self: &Arc<Self>) {
        let mut forgotten = Instant::now();
        let mut seen = Placements::default();
        loop {
            let has_changed = self.consensus.machine.until(|replica| !Arc::ptr_eq(&replica.state.placements, &seen));
            _ = timeout(20 * RETRY_DELAY, has_changed).await;
            let missing = {
                let replica = self.consensus.machine.lock();
                seen = replica.state.placements.clone();
                missing_cells(&replica, &self.consensus.database.snapshot())
            };
            let mut missing = missing.into_iter().peekable();
            while missing.peek().is_some() {
                if let Err(error) = self.copy_some(&mut missing).await {
                    tracing::warn!(%error, "some cells could not be copied, which will be tried again");
                    sleep(4 * RETRY_DELAY).await;
                }
            }
            if forgotten.elapsed() > FORGET_EVERY {
                if let Err(error) = self.consensus.in_background(self, |mover| mover.forget(false)).await {
                    tracing::error!(%error, "the rows of cells that have moved away could not be removed");
                }
                forgotten = Instant::now();
            }
        }
    }

    /// Copies the cells of the next streams, which then share a checkpoint and a commit.
    async fn copy_some(self: &Arc<Self>, missing: &mut impl Iterator<Item = MissingCells>) -> Result<()> {
        let start = Instant::now();
        let mut copies = Vec::new();
        let mut outcome = Ok(());
        while outcome.is_ok()
            && start.elapsed() < BATCH_TIME
            && let Some(next) = missing.next()
        {
            let copy = (next.stream.definition.id, next.cells.clone(), next.since);
            outcome = self.copy(next).await.map(|is_installed| copies.extend(is_installed.then_some(copy)));
        }
        if !copies.is_empty() {
            self.checkpoints.checkpoint().await?;
            self.consensus.propose(Command::CopiedAll(copies)).await?;
        }
        outcome
    }

    /// Returns whether the rows are in this node's stream now.
    async fn copy(self: &Arc<Self>, MissingCells { stream, commit, cells, since }: MissingCells) -> Result<bool> {
        let mut segments = Vec::new();
        let mut batches =
            self.reads.run_scan(commit, ScanRequest::copy(stream.definition.clone(), cells.clone(), since));
        while let Some(batch) = batches.try_next().await? {
            let store = self.consensus.in_background(self, move |mover| {
                let segments = batch.column(0).as_binary::<i64>().iter().flatten().map(|bytes| {
                    let segment = Segment::decode(bytes)?;
                    mover.consensus.database.write_file(&segment).map(|()| segment)
                });
                Ok(segments.collect::<Result<Vec<_>, _>>()?)
            });
            segments.extend(store.await?);
        }
        let rows = segments.iter().map(|segment| segment.rows()).sum::<usize>();
        tracing::debug!(stream = stream.definition.id.0, rows, "copied some cells");
        let install =
            move |mover: &Arc<Self>| Ok(mover.consensus.database.replace_cells(&stream, &cells, since, &segments)?);
        self.consensus.in_background(self, install).await
    }

    /// Deletes the rows of cells that have moved away. Rows stay while their cell has fewer copies than it should,
    /// since they may be the last copy.
    pub fn forget(&self, is_thorough: bool) -> Result<()> {
        let replica = self.consensus.machine.lock();
        let snapshot = self.consensus.database.snapshot();
        let state = &replica.state;
        let is_safe = |leaf: &Leaf| {
            leaf.is_settled() && leaf.holders.iter().all(|node| *node != self.consensus.id && state.is_up(*node))
        };
        let gone: Vec<_> = state.placements.iter().map(|(id, placement)| (*id, placement.cells(is_safe))).collect();
        drop(replica);
        for (stream, cells) in gone.iter().filter_map(|(id, cells)| Some((snapshot.stream(*id)?, cells))) {
            self.consensus.database.forget_cells(stream, cells, is_thorough)?;
        }
        Ok(())
    }
}
