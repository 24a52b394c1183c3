//! Runs a statement: queries, writes, COPY and changes to the catalog.
//!
//! [`execute`] runs a parsed statement against a storage transaction. INSERT and COPY build their columns without
//! DataFusion. This crate opens no socket and keeps no session: its caller owns transactions and channels.

pub mod cache;
pub mod connectors;
pub mod copy;
mod ddl;
mod dropping;
mod execute;
mod locking;
mod outcome;
mod recheck;
mod topic_model;
mod write;

pub use cache::StatementCache;
pub use ddl::renew_queries_of;
pub use execute::{arguments, describe, execute, snapshot_for};
pub use outcome::StatementOutcome;
pub use recheck::recheck;
pub use write::store_into;
