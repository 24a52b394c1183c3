//! Background work, on three threads.
//!
//! The [`quick`] thread merges the heads and frees the rows past retention or `max_size`. The [`slow`] thread merges
//! slots, builds views and saves them. The third writes [`checkpoint`]s.

mod checkpoint;
pub(crate) mod expiry;
mod install;
pub(crate) mod merges;
mod quick;
mod saved_views;
mod slow;
mod vacuum;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use self::checkpoint::Checkpointer;
pub(crate) use self::checkpoint::PendingCheckpoint;
pub(crate) use self::install::build_views;
use self::quick::QuickMaintenance;
use self::slow::SlowMaintenance;
use crate::ObjectId;
use crate::Result;
use crate::alarm::Alarm;
use crate::commit::Committer;

const ROUND_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Maintenance {
    committer: Arc<Committer>,
    pub quick: QuickMaintenance,
    pub slow: SlowMaintenance,
    pub checkpointer: Checkpointer,
}

impl Maintenance {
    /// The views are saved at `snapshot_interval`, if at all.
    pub fn new(committer: Arc<Committer>, snapshot_interval: Option<Duration>) -> Self {
        Self {
            quick: QuickMaintenance::new(committer.clone()),
            slow: SlowMaintenance::new(committer.clone(), snapshot_interval),
            checkpointer: Checkpointer::new(committer.clone()),
            committer,
        }
    }

    /// Does all the work of the quick and the slow thread that is due, writes a checkpoint and saves the views.
    pub fn catch_up(&self) -> Result<()> {
        self.quick.round()?;
        let mut slow = self.slow.pause();
        // Rows that keep arriving must not keep this from ending.
        let segments: usize = self.committer.snapshot().streams().map(|stream| stream.sealed().len()).sum();
        for _ in 0..=2 * segments {
            if !slow.step(&self.committer)? {
                break;
            }
        }
        self.quick.round()?;
        self.checkpointer.write_if_due(true)?;
        slow.save_views(&self.committer)
    }

    /// Erases from some streams' segments what no query can see, and then has a lone node's log and checkpoint follow.
    pub fn vacuum(&self, streams: &[ObjectId]) -> Result<()> {
        let mut slow = self.slow.pause();
        let now = expiry::surely_past(&self.committer);
        streams.iter().try_for_each(|id| vacuum::erase(&self.committer, *id, now))?;
        self.checkpointer.rotate_log()?;
        self.checkpointer.write_if_due(true)?;
        slow.save_views(&self.committer)
    }

    fn alarms(&self) -> [&Alarm; 3] {
        [&self.committer.long_head, &self.slow.alarm, &self.checkpointer.alarm]
    }

    /// Whether any thread has panicked, and has not got through a round since.
    pub fn is_failing(&self) -> bool {
        self.alarms().iter().any(|alarm| alarm.has_panicked.load(Ordering::Relaxed))
    }

    pub fn stop(&self) {
        self.alarms().into_iter().for_each(Alarm::stop);
    }
}
