//! A node: one database with its continuous queries, alone or in a cluster.
//!
//! A lone node answers for every cell, and its own log record is the commit. When a second joins it, both become
//! members, which agree on one `state` through `raft` and share each stream's cells out (`placement`).
//!
//! This crate knows nothing of sessions or the PostgreSQL protocol. It reaches them through [`Clients`].

mod clients;
mod member;
mod membership;
mod mending;
mod monitor;
mod moves;
mod node;
mod placement;
mod placing;
mod queries;
mod raft;
mod reads;
mod reports;
mod router;
mod rpc;
mod sampling;
mod state;
mod vacuum;

pub use clients::{Clients, Notification};
pub use node::{FIRST_NODE, Node, backup_columns, backup_rows};
pub use rpc::{DEFAULT_PEER, PeerOptions, PeerTls};

/// Decodes `bytes` as each kind of message between nodes, for fuzzing. Returns whether any decoding succeeded.
#[doc(hidden)]
pub fn is_peer_message(bytes: &[u8]) -> bool {
    member::is_request(bytes) | bincode::deserialize::<stardb_types::Error>(bytes).is_ok()
}
