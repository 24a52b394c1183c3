//! Tells the cluster which channels this node's sessions listen to. The shards build messages only for those.

use std::sync::Arc;
use std::time::Duration;

use stardb_types::{Error, Result};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use crate::clients::Clients;
use crate::raft::{CLUSTER_TIMEOUT, Consensus};
use crate::state::Command;

const PRUNE_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct ChannelRegistry {
    consensus: Arc<Consensus>,
    clients: Arc<dyn Clients>,
    /// Held while this node's set of channels is changed.
    changing: Mutex<()>,
}

impl ChannelRegistry {
    pub fn new(consensus: Arc<Consensus>, clients: Arc<dyn Clients>) -> Self {
        Self { consensus, clients, changing: Mutex::new(()) }
    }

    /// Returns once the shards will build the messages for some channels.
    pub async fn register(&self, mut added: Vec<String>) -> Result<()> {
        let _guard = timeout(CLUSTER_TIMEOUT, self.changing.lock())
            .await
            .map_err(|_| Error::unavailable("the cluster does not answer"))?;
        if let Some(entry) = self.consensus.machine.lock().state.nodes.get(&self.consensus.id) {
            added.retain(|channel| !entry.channels.contains(channel));
        }
        if !added.is_empty() {
            self.consensus.propose(Command::SetChannels { added, removed: Vec::new() }).await?;
        }
        Ok(())
    }

    /// Periodically unregisters the channels that no session here listens to any more.
    pub async fn prune(&self) {
        let consensus = &self.consensus;
        loop {
            sleep(PRUNE_EVERY).await;
            let _guard = self.changing.lock().await;
            let registered =
                consensus.machine.lock().state.nodes.get(&consensus.id).map(|entry| entry.channels.clone());
            let removed: Vec<_> =
                registered.into_iter().flatten().filter(|channel| !self.clients.has_listeners(channel)).collect();
            if !removed.is_empty() {
                // A proposal whose outcome is unknown could undo a later LISTEN, so it must be fenced off.
                let generation = consensus.machine.lock().generation();
                if consensus.propose(Command::SetChannels { added: Vec::new(), removed }).await.is_err() {
                    consensus.fence(generation).await;
                }
            }
        }
    }
}
