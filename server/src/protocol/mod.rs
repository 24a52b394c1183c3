//! The PostgreSQL protocol, on pgwire's messages, TLS negotiation and SCRAM.
//!
//! The loop is ours, because it must wait on the socket and on notifications at once, stream
//! results, and commit at Sync.

mod acceptor;
mod codec;
mod connection;
mod extended;
mod progress;
mod results;
mod startup_options;
mod wire;

pub use acceptor::{ACCEPT_PAUSE, Acceptor, Tls, keep_alive};
