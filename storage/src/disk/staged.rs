//! Rows that a node in a cluster keeps until their transaction commits.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{ObjectId, Segment};

/// Rows of one transaction, each segment with its stream.
pub type Piece = Vec<(ObjectId, Arc<Segment>)>;

/// Names a staged piece by the node that sent it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PieceId {
    pub node: u64,
    pub generation: u64,
    pub transaction: u64,
    pub round: u32,
}
