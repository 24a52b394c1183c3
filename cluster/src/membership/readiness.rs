//! Whether a cluster can spare a node.

use std::sync::Arc;

use futures::future::join_all;

use super::{Membership, StatusRequest};
use crate::placement::NodeId;

impl Membership {
    /// Why no node should be stopped now. Polls the nodes directly, since the agreed state may not show a recent
    /// failure.
    pub async fn why_none_can_stop(self: &Arc<Self>) -> Option<&'static str> {
        let ask = async |node: NodeId| self.consensus.call_briefly(node, StatusRequest, self).await.ok().map(|_| node);
        let believed = self.consensus.machine.lock().state.up_nodes();
        let up: Vec<_> = join_all(believed.into_iter().map(ask)).await.into_iter().flatten().collect();
        let replica = self.consensus.machine.lock();
        let state = &replica.state;
        let snapshot = self.consensus.database.snapshot();
        let voters: Vec<_> = state.membership.voter_ids().collect();
        let voting = voters.iter().filter(|node| up.contains(node)).count();
        let staying = state.nodes.values().filter(|entry| !entry.is_leaving).count();
        let lacks_copies = state.placements.iter().any(|(id, placement)| {
            let wanted = snapshot.stream(*id).map_or(0, |stream| stream.definition.replicas).min(staying);
            placement.leaves.iter().any(|leaf| leaf.holders.iter().filter(|node| up.contains(node)).count() < wanted)
        });
        if !up.contains(&self.consensus.id) {
            Some("the node has not caught up with its cluster")
        } else if voting < voters.len() && 2 * voting.saturating_sub(1) <= voters.len() {
            Some("a voting node is down, and the cluster cannot spare another")
        } else {
            lacks_copies.then_some("some cells do not have all their copies")
        }
    }
}
