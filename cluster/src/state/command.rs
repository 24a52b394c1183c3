//! What goes through Raft. The rows of streams never do.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stardb_continuous::ProgressRecord;
use stardb_query::results::Message;
use stardb_storage::space::CellRanges;
use stardb_storage::{CommitNumber, EncodedSteps, Micros, ObjectId, PieceId};
use stardb_types::Error;

use super::{Lease, Territories};
use crate::Notification;
use crate::placement::{LeafAssignment, NodeId};
use stardb_storage::KeySummary;

/// Identifies a proposal. A node that does not know what became of a proposal starts a new generation. Once that fence
/// has been applied, the proposal either has been applied or never will be, and can safely be made again.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct ProposalId {
    pub node: NodeId,
    pub generation: u64,
    pub number: u64,
}

impl ProposalId {
    pub fn piece(&self, round: u32) -> PieceId {
        PieceId { node: self.node, generation: self.generation, transaction: self.number, round }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Proposal {
    pub id: ProposalId,
    /// The leader's clock.
    pub time: Micros,
    pub command: Arc<Command>,
}

impl fmt::Display for Proposal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:?}", self.id)
    }
}

/// Where a transaction's rows of one stream have gone.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub(crate) struct Route {
    /// The layout that the rows were routed by, if they are the stream's first.
    pub layout: Option<LeafAssignment>,
    /// Cells that together contain all the rows, and the cells whose rows each node has staged.
    pub touched: CellRanges,
    pub sent: BTreeMap<NodeId, CellRanges>,
    pub has_unindexed_locations: bool,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub(crate) struct Write {
    pub steps: EncodedSteps,
    pub routes: BTreeMap<ObjectId, Route>,
    /// The staged pieces, by node and round.
    pub pieces: Vec<(NodeId, u32)>,
    pub rows: usize,
    pub notifications: Vec<Notification>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    Commit(Write),
    /// A commit that only moves the clock.
    Tick,
    /// Ends the proposer's generation. After a restart the node has no listeners and runs no queries.
    Fence {
        has_restarted: bool,
    },
    /// A progress record of a shard, and the messages that it allows to be sent.
    Publish {
        lease: Lease,
        progress: ProgressRecord,
        messages: Vec<(String, Arc<Message>)>,
    },
    /// Hands the owner's shard over. Only the logs of format 1 have it.
    SetOwner(NodeId),
    SetChannels {
        added: Vec<String>,
        removed: Vec<String>,
    },
    SetLayout(ObjectId, LeafAssignment),
    /// The proposer has copied the rows of some cells up to a commit.
    Copied(ObjectId, CellRanges, CommitNumber),
    /// The proposer has a checkpoint of a commit.
    Checkpointed(CommitNumber),
    /// Nodes, and whether each is up.
    SetHealth(Vec<(NodeId, bool)>),
    Admit(String),
    Leave(NodeId),
    Remove(NodeId),
    /// The proposer lacks rows that it has acknowledged, and so holds no cell any more.
    RowsLost,
    /// A commit that adds unique keys to streams.
    CommitKeyed(Write, Vec<KeySummary>),
    /// `SetLayout` and `Copied` for many streams in one commit. Only the logs of format 1 have those two.
    SetLayouts(Vec<(ObjectId, LeafAssignment)>),
    CopiedAll(Vec<(ObjectId, CellRanges, CommitNumber)>),
    /// Starts a shard anew, because its engine has failed.
    Restart(Lease),
    /// Adds a shard to another node's.
    HandOver(Lease, NodeId),
    SetTerritories(Vec<(ObjectId, Territories)>),
    /// A tick at which every shard keeps its whole progress, for a backup.
    Barrier,
}

impl Command {
    /// The approximate size of the command. Zero for the kinds that are always small.
    pub fn bytes(&self) -> usize {
        match self {
            Self::CommitKeyed(write, keys) => {
                write.steps.bytes()
                    + keys
                        .iter()
                        .filter_map(|keys| keys.hashes.as_ref())
                        .map(|hashes| size_of_val(&hashes[..]))
                        .sum::<usize>()
            }
            Self::Commit(write) => {
                write.steps.bytes()
                    + write.notifications.iter().map(|notification| notification.payload.len()).sum::<usize>()
            }
            Self::Publish { progress, messages, .. } => {
                let kept = progress.entries.values().flat_map(|entry| &entry.messages);
                kept.chain(messages.iter().map(|(_, message)| message)).map(|message| message.bytes()).sum()
            }
            _ => 0,
        }
    }
}

/// What became of a proposal, which its proposer learns by applying it.
#[derive(Debug, Clone)]
pub(crate) enum ProposalOutcome {
    Done,
    Admitted(NodeId),
    Refused(Error),
    /// The proposal was made for a partition map or a lease that has changed since.
    Stale,
    /// The proposal's generation has ended.
    Void,
}
