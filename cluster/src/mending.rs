//! Fetches the rows of this node's damaged segments from the other nodes that have them.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::AsArray;
use futures::TryStreamExt;
use stardb_query::scan::remote::ScanRequest;
use stardb_storage::{CommitNumber, Filter, Segment, Stream};
use stardb_types::Result;
use tokio::time::sleep;

use crate::moves::CellMover;

const LOOK_EVERY: Duration = Duration::from_millis(250);
const RETRY_AFTER: Duration = Duration::from_secs(5);

pub(crate) async fn mend_damage(mover: &Arc<CellMover>) {
    loop {
        sleep(LOOK_EVERY).await;
        let snapshot = mover.consensus.database.snapshot();
        for stream in snapshot.streams().filter(|stream| stream.segments().any(|segment| segment.is_damaged())) {
            if let Err(error) = mend(mover, stream.clone(), snapshot.commit).await {
                tracing::warn!(%error, stream = stream.definition.name, "a damaged segment cannot be mended for now");
                sleep(RETRY_AFTER).await;
            }
        }
    }
}

/// Other nodes have cut their rows into other segments. So this asks for the rows in a damaged segment's times and
/// commits, and keeps those that no sound segment has.
async fn mend(mover: &Arc<CellMover>, stream: Arc<Stream>, commit: CommitNumber) -> Result<()> {
    let CellMover { consensus, reads, checkpoints } = &**mover;
    let placement = consensus.machine.lock().state.placements.get(&stream.definition.id).cloned();
    let Some(cells) = placement.map(|map| map.cells(|leaf| leaf.receivers().any(|node| node == consensus.id))) else {
        return Ok(());
    };
    let (damaged, mut sound): (Vec<_>, Vec<_>) = stream.segments().cloned().partition(|segment| segment.is_damaged());
    let first_fetched = sound.len();
    // All scans start now, while the workers still have this commit.
    let scan = |segment: &Arc<Segment>| {
        let filter = Filter { times: segment.span(), ..Filter::new(cells.clone()) };
        reads.run_scan(commit, ScanRequest::of_commits(stream.definition.clone(), &filter, segment.commit_span()))
    };
    for mut batches in Vec::from_iter(damaged.iter().map(scan)) {
        while let Some(batch) = batches.try_next().await? {
            let keep_missing = move |mover: &Arc<CellMover>| {
                for bytes in batch.column(0).as_binary::<i64>().iter().flatten() {
                    sound.extend(mover.consensus.database.rows_missing_from(&sound, &Segment::decode(bytes)?)?);
                }
                Ok(sound)
            };
            sound = consensus.in_background(mover, keep_missing).await?;
        }
    }
    let count = damaged.len();
    let install =
        move |mover: &Arc<CellMover>| Ok(mover.consensus.database.mend(&stream, &damaged, &sound[first_fetched..])?);
    if consensus.in_background(mover, install).await? {
        checkpoints.checkpoint().await?;
        tracing::info!(segments = count, "mended damaged segments from other nodes' copies");
    }
    Ok(())
}
