//! Keeps Raft's voters and learners in step with the nodes of the agreed state.

use std::collections::{BTreeMap, BTreeSet};

use openraft::async_runtime::watch::WatchReceiver;
use openraft::{BasicNode, ChangeMembers};
use stardb_types::{Error, Result};
use tokio::time::{sleep, timeout};

use super::POLL_EVERY;
use crate::placement::NodeId;
use crate::raft::{CLUSTER_TIMEOUT, Consensus};
use crate::state::{Command, Health};

pub(crate) const MAX_VOTERS: usize = 5;

/// The leader's task, which runs for as long as the node is a member.
pub(crate) async fn reconcile_voters(consensus: &Consensus) {
    loop {
        sleep(POLL_EVERY).await;
        if consensus.raft.is_leader()
            && let Ok(Err(error)) = timeout(CLUSTER_TIMEOUT, reconcile_once(consensus)).await
        {
            tracing::debug!(%error, "the membership could not be changed");
        }
    }
}

/// Makes one change that brings Raft's membership closer to the nodes of the agreed state.
async fn reconcile_once(consensus: &Consensus) -> Result<()> {
    let membership = consensus.raft.metrics().borrow_watched().membership_config.membership().clone();
    let known: BTreeSet<_> = membership.nodes().map(|(node, _)| *node).collect();
    let voters: BTreeSet<_> = membership.voter_ids().collect();
    let (nodes, added, removed, removable) = {
        let state = &consensus.machine.lock().state;
        let nodes: BTreeMap<_, _> =
            state.nodes.iter().map(|(node, entry)| (*node, (entry.health, entry.is_leaving))).collect();
        let removed: BTreeSet<_> =
            known.iter().copied().filter(|node| state.has_left(*node) && !voters.contains(node)).collect();
        let is_done =
            |node: &NodeId| nodes[node].1 && !state.has_cells(*node) && state.shards.lease_of(*node).is_none();
        let removable = nodes.keys().copied().find(|node| is_done(node) && !voters.contains(node));
        let added = state.nodes.iter().filter(|(node, _)| !known.contains(node));
        let added: BTreeMap<_, _> = added.map(|(node, entry)| (*node, BasicNode::new(&entry.address))).collect();
        (nodes, added, removed, removable)
    };
    let change = async |change: ChangeMembers<NodeId, BasicNode>| {
        consensus.raft.change_membership(change, true).await.map(drop).map_err(Error::unavailable)
    };

    if !added.is_empty() {
        return change(ChangeMembers::AddNodes(added)).await;
    }
    // Nodes that are up are preferred as voters, and then nodes that vote already.
    let mut staying: Vec<_> = nodes
        .iter()
        .filter(|(_, (_, is_leaving))| !is_leaving)
        .map(|(node, (health, _))| (*health != Health::Up, !voters.contains(node), *node))
        .collect();
    staying.retain(|(is_down, is_learner, _)| !(*is_down && *is_learner));
    staying.sort_unstable();
    let mut wanted: BTreeSet<_> = staying.iter().take(MAX_VOTERS).map(|(.., node)| *node).collect();
    if !wanted.contains(&consensus.id) {
        match staying.first() {
            Some((false, false, successor)) => {
                return consensus.raft.trigger().transfer_leader(*successor).await.map_err(Error::unavailable);
            }
            _ => wanted.insert(consensus.id),
        };
    }
    if wanted != voters || membership.get_joint_config().len() > 1 {
        return change(ChangeMembers::ReplaceAllVoters(wanted)).await;
    }
    if !removed.is_empty() {
        return change(ChangeMembers::RemoveNodes(removed)).await;
    }
    if let Some(node) = removable {
        consensus.propose(Command::Remove(node)).await?;
    }
    Ok(())
}
