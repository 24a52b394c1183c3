//! A node: one database with its continuous queries, channels and sessions.
//!
//! One node is a cluster of one. It answers for every cell, and its own log record is the commit.
//! This crate knows nothing of the PostgreSQL protocol: the server and the demo both drive it
//! through a [`Session`].

mod channels;
mod node;
mod queries;
mod session;
mod users;

pub use channels::{Mailbox, Notification};
pub use node::Node;
pub use session::{Canceller, Cursor, Description, Reply, Session, Status, Tag};
pub use users::{Access, Verifier};
