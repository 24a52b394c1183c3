//! Sessions, with their transactions, portals, users and channels.
//!
//! This crate knows nothing of the PostgreSQL protocol. The protocol, the console and the demo each drive a [`Session`].

mod cancel;
mod channels;
mod committing;
mod frontend;
mod logins;
mod metrics;
mod registry;
mod session;
mod targets;
mod users;

pub use cancel::Canceller;
pub use channels::Mailbox;
pub use frontend::Frontend;
pub use metrics::metrics;
pub use registry::SessionRegistry;
pub use session::{Cursor, Description, Login, Reply, Session, Status, Tag};
pub use users::{Access, Verifier};
