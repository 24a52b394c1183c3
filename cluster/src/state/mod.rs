//! What all nodes agree on: the members, the partition maps, and how far the continuous queries have come.
//!
//! With the catalog and the tables, which are in storage, this is Raft's state machine. Every node applies
//! the same [`Command`]s in the same order, and no outcome depends on a clock or on another node.

mod apply;
mod backlog;
mod command;
mod history;
mod queries;
mod recent_keys;
mod shards;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use openraft::type_config::alias::{LogIdOf, StoredMembershipOf};
use serde::{Deserialize, Serialize};
use stardb_continuous::ProgressRecord;
use stardb_storage::{CommitNumber, ObjectId, PieceId};

pub(crate) use self::apply::ReplicatedState;
pub(crate) use self::command::{Command, Proposal, ProposalId, ProposalOutcome, Route, Write};
pub(crate) use self::history::CommitPlacement;
pub(crate) use self::queries::is_read;
pub(crate) use self::shards::{Anchored, Lease, Shard, Shards, Territories, centre_of};
use crate::placement::{NodeId, Placement};

openraft::declare_raft_types!(
    /// A proposer learns the outcome from its own state machine.
    pub(crate) RaftTypes: D = Proposal, R = ()
);

pub(crate) type Placements = Arc<BTreeMap<ObjectId, Arc<Placement>>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Health {
    /// The node has been admitted, and the leader has not yet marked it as up or down.
    Joining,
    Up,
    Down,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct NodeEntry {
    pub address: String,
    pub health: Health,
    pub is_leaving: bool,
    /// The node's proposals and staged pieces of earlier generations are void.
    pub generation: u64,
    /// The channels that the node's sessions listen to.
    pub channels: BTreeSet<String>,
    /// The node's committed pieces that are not yet in a checkpoint of that node, each with its commit.
    pub unsaved_pieces: Vec<(CommitNumber, PieceId)>,
}

impl NodeEntry {
    pub fn new(address: String, health: Health) -> Self {
        Self {
            address,
            health,
            is_leaving: false,
            generation: 0,
            channels: BTreeSet::new(),
            unsaved_pieces: Vec::new(),
        }
    }
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub(crate) struct ClusterState {
    /// A random number that tells clusters apart.
    pub cluster: u64,
    /// The last commit of the lone node that the cluster has grown from.
    pub founding_commit: CommitNumber,
    pub applied: Option<LogIdOf<RaftTypes>>,
    pub membership: StoredMembershipOf<RaftTypes>,
    pub nodes: BTreeMap<NodeId, NodeEntry>,
    /// The highest node id so far. Ids are never reused.
    pub last_node: NodeId,
    pub placements: Placements,
    /// These three are serialized separately, after the other fields, since format 1 has only the first.
    ///
    /// All progress records that the shards have published, merged into one. The positions are in `shards`.
    #[serde(skip)]
    pub progress: ProgressRecord,
    #[serde(skip)]
    pub shards: Shards,
    #[serde(skip)]
    pub last_commits: LastCommits,
}

/// The commits of the last checkpoint of each node and the last writes to each stream.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub(crate) struct LastCommits {
    /// The commit of the last checkpoint that each node has reported.
    pub checkpointed: BTreeMap<NodeId, CommitNumber>,
    /// The last commit that appended rows to each stream.
    pub written: BTreeMap<ObjectId, CommitNumber>,
    pub keys: BTreeMap<ObjectId, recent_keys::RecentKeys>,
}

impl ClusterState {
    pub fn is_up(&self, node: NodeId) -> bool {
        self.nodes.get(&node).is_some_and(|entry| entry.health == Health::Up)
    }

    pub fn up_nodes(&self) -> Vec<NodeId> {
        self.nodes.keys().copied().filter(|node| self.is_up(*node)).collect()
    }

    pub fn has_left(&self, node: NodeId) -> bool {
        (1..=self.last_node).contains(&node) && !self.nodes.contains_key(&node)
    }

    /// The nodes that can be given cells, starting at one that differs from stream to stream.
    pub fn workers(&self, stream: ObjectId) -> Vec<NodeId> {
        let staying = self.nodes.iter().filter(|(_, entry)| entry.health == Health::Up && !entry.is_leaving);
        let mut workers: Vec<_> = staying.map(|(node, _)| *node).collect();
        if workers.is_empty() {
            workers.extend(self.nodes.keys());
        }
        let first = self.placements.range(..stream).count() % workers.len().max(1);
        workers.rotate_left(first);
        workers
    }

    /// Whether a node has or is to have any cell.
    pub fn has_cells(&self, node: NodeId) -> bool {
        let mut leaves = self.placements.values().flat_map(|placement| &placement.leaves);
        leaves.any(|leaf| leaf.wanted.contains(&node) || leaf.receivers().any(|other| other == node))
    }

    /// A stream with rows in a leaf that `node` holds and that has no holder that is up.
    pub fn stranded_on(&self, node: NodeId) -> Option<ObjectId> {
        let is_stranded = |placement: &Placement| {
            placement
                .leaves
                .iter()
                .any(|leaf| leaf.holders.contains(&node) && leaf.leader(&|node| self.is_up(node)).is_none())
        };
        self.placements.iter().find(|(_, placement)| placement.has_rows && is_stranded(placement)).map(|(id, _)| *id)
    }
}
