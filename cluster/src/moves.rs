//! Copies the cells that this node has joined, and forgets those that it has given up.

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
use crate::raft::{Checkpoints, Consensus, RETRY};
use crate::reads::Reads;
use crate::state::{Command, Placements, ReplicatedState};

/// Rewriting a segment waits this long for more of its cells to go.
const FORGET_EVERY: Duration = Duration::from_secs(10);

/// Some cells of a stream as of a commit, and the earlier commit up to which their rows are lacking.
struct MissingCells {
    stream: Arc<Stream>,
    commit: CommitNumber,
    cells: CellRanges,
    since: CommitNumber,
}

fn joined_since(replica: &ReplicatedState, leaf: &Leaf) -> Option<CommitNumber> {
    leaf.joining.iter().find(|(node, _)| *node == replica.id).map(|(_, since)| *since)
}

/// A lack for each stream that has any, so that one whose source is lost does not hold up the others.
fn missing_cells(replica: &ReplicatedState, snapshot: &Snapshot) -> Vec<MissingCells> {
    let mut lacks = Vec::new();
    for (id, placement) in replica.state.placements.iter() {
        let since = |leaf: &Leaf| {
            joined_since(replica, leaf).filter(|_| leaf.leader(&|node| replica.state.is_up(node)).is_some())
        };
        if let (Some(first), Some(stream)) = (placement.leaves.iter().filter_map(since).min(), snapshot.stream(*id)) {
            let cells = placement.cells(|leaf| since(leaf) == Some(first));
            lacks.push(MissingCells { stream: stream.clone(), commit: snapshot.commit, cells, since: first });
        }
    }
    lacks
}

pub(crate) struct CellMover {
    pub consensus: Arc<Consensus>,
    pub reads: Arc<Reads>,
    pub checkpoints: Arc<Checkpoints>,
}

impl CellMover {
    pub async fn move_cells(self: &Arc<Self>) {
        let (mut forgotten, mut seen) = (Instant::now(), Placements::default());
        loop {
            let has_changed = self.consensus.machine.until(|replica| !Arc::ptr_eq(&replica.state.placements, &seen));
            _ = timeout(20 * RETRY, has_changed).await;
            let lacks = {
                let replica = self.consensus.machine.lock();
                seen = replica.state.placements.clone();
                missing_cells(&replica, &self.consensus.database.snapshot())
            };
            for lack in lacks {
                if let Err(error) = self.copy(lack).await {
                    tracing::warn!(%error, "some cells could not be copied, which will be tried again");
                    sleep(4 * RETRY).await;
                }
            }
            if forgotten.elapsed() > FORGET_EVERY {
                if let Err(error) = self.consensus.in_background(self, |mover| mover.forget()).await {
                    tracing::error!(%error, "the rows of cells that have moved away could not be removed");
                }
                forgotten = Instant::now();
            }
        }
    }

    async fn copy(self: &Arc<Self>, MissingCells { stream, commit, cells, since }: MissingCells) -> Result<()> {
        let (id, mut segments) = (stream.definition.id, Vec::new());
        let mut batches =
            self.reads.run_scan(commit, ScanRequest::copy(stream.definition.clone(), cells.clone(), since));
        while let Some(batch) = batches.try_next().await? {
            let take_in = self.consensus.in_background(self, move |mover| {
                let segments = batch.column(0).as_binary::<i64>().iter().flatten().map(|bytes| {
                    let segment = Segment::decode(bytes)?;
                    mover.consensus.database.index_and_write(&segment).map(|()| segment)
                });
                Ok(segments.collect::<Result<Vec<_>, _>>()?)
            });
            segments.extend(take_in.await?);
        }
        let (rows, copied) = (segments.iter().map(|segment| segment.rows()).sum::<usize>(), cells.clone());
        let install =
            move |mover: &Arc<Self>| Ok(mover.consensus.database.replace_cells(&stream, &copied, since, &segments)?);
        if self.consensus.in_background(self, install).await? {
            self.checkpoints.checkpoint().await?;
            self.consensus.propose(Command::Copied(id, cells, since)).await?;
            tracing::debug!(stream = id.0, rows, "copied some cells");
        }
        Ok(())
    }

    /// Rows stay while their cell has fewer copies than it should, since they may be all that is left of it.
    fn forget(&self) -> Result<()> {
        let replica = self.consensus.machine.lock();
        let (snapshot, state) = (self.consensus.database.snapshot(), &replica.state);
        let is_safe = |leaf: &Leaf| {
            leaf.is_settled() && leaf.held.iter().all(|node| *node != self.consensus.id && state.is_up(*node))
        };
        let gone: Vec<_> = state.placements.iter().map(|(id, placement)| (*id, placement.cells(is_safe))).collect();
        drop(replica);
        for (stream, cells) in gone.iter().filter_map(|(id, cells)| Some((snapshot.stream(*id)?, cells))) {
            self.consensus.database.forget_cells(stream, cells)?;
        }
        Ok(())
    }
}
