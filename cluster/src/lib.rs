//! A node: one database with its continuous queries, channels and sessions, alone or in a cluster.
//!
//! A lone node answers for every cell, and its own log record is the commit. When a second joins it
//! (`joining`), both become members (`member`), which agree on one `state` through Raft (`consensus`) and share
//! each stream's cells out (`placement`).
//!
//! This crate knows nothing of the PostgreSQL protocol: the server and the demo both drive it
//! through a [`Session`].

mod backup;
mod channels;
mod commit;
mod consensus;
mod health;
mod joining;
mod logins;
mod member;
mod metrics;
mod node;
mod peer;
mod placement;
mod queries;
mod session;
mod state;
mod users;

pub use channels::{Mailbox, Notification};
pub use node::Node;
pub use peer::{DEFAULT_PEER, PeerOptions, PeerTls};
pub use session::{Canceller, Cursor, Description, Login, Registry, Reply, Session, Status, Tag};
pub use users::{Access, Verifier};

/// Reads some bytes as each kind of message between nodes, for fuzzing. Says whether they were any.
#[doc(hidden)]
pub fn is_peer_message(bytes: &[u8]) -> bool {
    bincode::deserialize::<peer::Request>(bytes).is_ok()
        | bincode::deserialize::<member::Order>(bytes).is_ok()
        | bincode::deserialize::<stardb_types::Error>(bytes).is_ok()
}
