//! Whether a member is sound, and whether its cluster can spare a node.

use std::sync::Arc;

use futures::future::join_all;
use openraft::async_runtime::watch::WatchReceiver;
use openraft::errors::Fatal;
use stardb_storage::vital;
use stardb_types::Code;
use tokio::time::sleep;

use super::roster::Status;
use super::{Member, RETRY};
use crate::peer::Request;
use crate::placement::NodeId;
use crate::state::Command;

impl Member {
    /// Ends the process if Raft panics. After an error of the disk it only stops, as the database does.
    pub(super) async fn watch_raft(&self) {
        let mut metrics = self.raft.server_metrics();
        while metrics.changed().await.is_ok() {}
        if let Err(Fatal::Panicked) = self.raft.is_initialized().await {
            vital::exit("Raft has panicked");
        }
    }

    /// Has the cluster take this node's cells from it if it lacks some of their rows, so that it copies them anew.
    pub(super) async fn give_up_lost_cells(&self) {
        while self.machine.lock().lacks_rows {
            match self.propose(Command::Lost).await {
                Err(error) if error.code == Code::DataCorrupted => vital::exit(error),
                Err(_) => sleep(RETRY).await,
                Ok(_) => {}
            }
        }
    }

    /// Why no node should be stopped now. It asks the nodes themselves, since one may just have gone.
    pub async fn why_none_can_stop(self: &Arc<Self>) -> Option<&'static str> {
        let ask = async |node: NodeId| self.call_briefly::<Status>(node, Request::Status).await.ok().map(|_| node);
        let believed = self.machine.lock().state.up_nodes();
        let up: Vec<_> = join_all(believed.into_iter().map(ask)).await.into_iter().flatten().collect();
        let replica = self.machine.lock();
        let state = &replica.state;
        let snapshot = &replica.history.latest.commit.snapshot;
        let voters: Vec<_> = state.membership.voter_ids().collect();
        let voting = voters.iter().filter(|node| up.contains(node)).count();
        let staying = state.seats.values().filter(|seat| !seat.is_leaving).count();
        let lacks_copies = state.placements.iter().any(|(id, placement)| {
            let wanted = snapshot.stream(*id).map_or(0, |stream| stream.definition.replicas).min(staying);
            placement.leaves.iter().any(|leaf| leaf.held.iter().filter(|node| up.contains(node)).count() < wanted)
        });
        if !up.contains(&self.id) {
            Some("the node has not caught up with its cluster")
        } else if voting < voters.len() && 2 * voting.saturating_sub(1) <= voters.len() {
            Some("a voting node is down, and the cluster cannot spare another")
        } else {
            lacks_copies.then_some("some cells do not have all their copies")
        }
    }
}
