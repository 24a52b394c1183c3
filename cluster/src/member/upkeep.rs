//! What every member does now and then: checkpoints, and letting go of what nobody needs.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use stardb_types::Result;
use tokio::time::{Instant, sleep, timeout};

use super::{Member, PATIENCE};
use crate::peer::unavailable;
use crate::state::Command;

const TIDY_EVERY: Duration = Duration::from_millis(250);
const CHECKPOINT_PAUSE: Duration = Duration::from_secs(1);
/// A checkpoint is followed by a rest this many times as long as it took.
const REST_FACTOR: u32 = 10;
/// A node that is further behind than this gets a snapshot, and loses its listeners.
const KEPT_ENTRIES: usize = 20_000;
const KEPT_BYTES: usize = 32 << 20;

impl Member {
    pub(super) async fn tidy(&self) {
        loop {
            sleep(TIDY_EVERY).await;
            stardb_storage::vital::begin_round("work of a member");
            let mut replica = self.machine.lock();
            let paged = replica.state.page.commit;
            let trimmed = replica.history.trim(paged, self.database.snapshot());
            // A piece may arrive after the fence that has made it void.
            self.database.discard(|piece| replica.is_void(piece));
            drop(replica);
            // Dropping a snapshot may delete files.
            self.peers.tasks.spawn_blocking(move || drop(trimmed));
        }
    }

    /// Tells the cluster what this node has abandoned, and which channels it has ceased to listen to.
    pub(super) async fn keep_word(&self) {
        loop {
            sleep(4 * TIDY_EVERY).await;
            self.give_up_lost_cells().await;
            if self.needs_fence.swap(false, Ordering::Relaxed) {
                let generation = self.machine.lock().generation();
                self.fence(generation).await;
            }
            let _alone = self.hearing.lock().await;
            let heard = self.machine.lock().state.seats.get(&self.id).map(|seat| seat.heard.clone());
            let removed: Vec<_> =
                heard.into_iter().flatten().filter(|channel| !self.channels.has_listeners(channel)).collect();
            if !removed.is_empty() {
                // If its outcome is unknown it could undo a later LISTEN, until it is fenced off.
                let generation = self.machine.lock().generation();
                if self.propose(Command::Hear { added: Vec::new(), removed }).await.is_err() {
                    self.fence(generation).await;
                }
            }
        }
    }

    /// Returns once the node that runs the named queries will build their messages for some channels.
    pub async fn hear(&self, mut added: Vec<String>) -> Result<()> {
        let _alone =
            timeout(PATIENCE, self.hearing.lock()).await.map_err(|_| unavailable("the cluster does not answer"))?;
        if let Some(seat) = self.machine.lock().state.seats.get(&self.id) {
            added.retain(|channel| !seat.heard.contains(channel));
        }
        if !added.is_empty() {
            self.propose(Command::Hear { added, removed: Vec::new() }).await?;
        }
        Ok(())
    }

    /// Writes a checkpoint, once the named queries have no more use for the commits before it, and gives its index.
    pub async fn checkpoint(self: &Arc<Self>) -> Result<Option<u64>> {
        let write = self.in_background(|member| {
            member.machine.checkpoint(|commit| {
                let has_passed = member.machine.until(|replica| replica.state.page.commit >= commit);
                let waited = member.wait_for(async { timeout(PATIENCE, has_passed).await });
                waited.map_err(|_| unavailable("the continuous queries have not recorded their progress"))
            })
        });
        let (commit, index) = write.await?;
        self.propose(Command::Checkpointed(commit)).await?;
        Ok(index)
    }

    pub(super) async fn write_checkpoints(self: &Arc<Self>) {
        let (mut durable, mut pause) = (0, CHECKPOINT_PAUSE);
        loop {
            sleep(std::mem::replace(&mut pause, CHECKPOINT_PAUSE)).await;
            let purgeable = self.log.purgeable(KEPT_ENTRIES, KEPT_BYTES);
            let is_long = self.log.purgeable(2 * KEPT_ENTRIES, 2 * KEPT_BYTES).is_some_and(|index| index > durable);
            if is_long || self.database.wants_checkpoint() {
                let began = Instant::now();
                match self.checkpoint().await {
                    Ok(index) => {
                        (durable, pause) =
                            (index.unwrap_or(0), pause.max((began.elapsed() * REST_FACTOR).min(PATIENCE)))
                    }
                    Err(error) => tracing::warn!(%error, "a checkpoint failed and will be tried again"),
                }
                if purgeable.is_some() {
                    _ = self.raft.trigger().snapshot().await;
                }
            }
            // It goes only as far as the last snapshot that has been finished.
            if let Some(index) = purgeable.filter(|_| durable > 0) {
                _ = self.raft.trigger().purge_log(index.min(durable)).await;
            }
        }
    }
}
