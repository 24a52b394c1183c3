//! A member's checkpoints, after which it lets go of the log entries and the commits that nobody needs.

use std::sync::Arc;
use std::time::Duration;

use stardb_types::{Error, Result};
use tokio::time::{Instant, sleep, timeout};

use super::{CLUSTER_TIMEOUT, Consensus, LogStore};
use crate::state::Command;

const TIDY_EVERY: Duration = Duration::from_millis(250);
const CHECKPOINT_PAUSE: Duration = Duration::from_secs(1);
/// A checkpoint is followed by a rest this many times as long as it took.
const REST_FACTOR: u32 = 10;
/// A node that is further behind than this gets a snapshot, and loses its listeners.
const KEPT_ENTRIES: usize = 20_000;
const KEPT_BYTES: usize = 32 << 20;

/// Keeps a member's Raft log and its history of commits short.
pub(crate) struct Checkpoints {
    pub consensus: Arc<Consensus>,
    pub log: LogStore,
}

impl Checkpoints {
    pub async fn trim_history(&self) {
        loop {
            sleep(TIDY_EVERY).await;
            stardb_storage::vital::begin_round("work of a member");
            let mut replica = self.consensus.machine.lock();
            let recorded = replica.state.shards.oldest().commit;
            let trimmed = replica.history.trim(recorded, self.consensus.database.snapshot());
            // A piece may arrive after the fence that has made it void.
            self.consensus.database.discard(|piece| replica.is_void(piece));
            drop(replica);
            // Dropping a snapshot may delete files.
            self.consensus.tasks.spawn_blocking(move || drop(trimmed));
        }
    }

    /// Writes a checkpoint, once the named queries have no more use for the commits before it, and returns its Raft
    /// index.
    pub async fn checkpoint(self: &Arc<Self>) -> Result<Option<u64>> {
        let write = self.consensus.in_background(self, |checkpoints| {
            checkpoints.consensus.machine.checkpoint(|commit| {
                let has_passed =
                    checkpoints.consensus.machine.until(|replica| replica.state.shards.oldest().commit >= commit);
                let waited = checkpoints.consensus.block_on(async { timeout(CLUSTER_TIMEOUT, has_passed).await });
                waited.map_err(|_| Error::unavailable("the continuous queries have not recorded their progress"))
            })
        });
        let (commit, index) = write.await?;
        self.consensus.propose(Command::Checkpointed(commit)).await?;
        Ok(index)
    }

    /// Removes the entries up to an index, which a checkpoint must cover.
    pub async fn purge_log(&self, index: u64) -> Result<()> {
        let purge = async {
            while !self.log.has_purged(index).await.map_err(Error::internal)? {
                // openraft purges only as far as its last snapshot, and not what it is sending to another node.
                _ = self.consensus.raft.trigger().snapshot().await;
                sleep(TIDY_EVERY / 10).await;
                _ = self.consensus.raft.trigger().purge_log(index).await;
            }
            Ok(())
        };
        timeout(3 * CLUSTER_TIMEOUT, purge).await.map_err(|_| Error::unavailable("another node still needs the log"))?
    }

    pub async fn write_checkpoints(self: &Arc<Self>) {
        let mut durable = 0;
        let mut pause = CHECKPOINT_PAUSE;
        loop {
            sleep(pause).await;
            pause = CHECKPOINT_PAUSE;
            let purgeable = self.log.purgeable(KEPT_ENTRIES, KEPT_BYTES);
            let is_long = self.log.purgeable(2 * KEPT_ENTRIES, 2 * KEPT_BYTES).is_some_and(|index| index > durable);
            if is_long || self.consensus.database.wants_checkpoint() {
                let began = Instant::now();
                match self.checkpoint().await {
                    Ok(index) => {
                        durable = index.unwrap_or(0);
                        pause = pause.max((began.elapsed() * REST_FACTOR).min(CLUSTER_TIMEOUT));
                    }
                    Err(error) => tracing::warn!(%error, "a checkpoint failed and will be tried again"),
                }
                if purgeable.is_some() {
                    _ = self.consensus.raft.trigger().snapshot().await;
                }
            }
            // openraft purges only as far as the last snapshot that it has finished.
            if let Some(index) = purgeable.filter(|_| durable > 0) {
                _ = self.consensus.raft.trigger().purge_log(index.min(durable)).await;
            }
        }
    }
}
