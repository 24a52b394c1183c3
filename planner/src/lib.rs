//! STAR SQL to running plans.
//!
//! [`syntax`] parses a statement. [`execute`] runs it in an [`Env`] against a storage transaction.
//! DataFusion plans general SQL, but types, operators and casts are ours, so that answers are
//! PostgreSQL's. Scans, filter-and-aggregate and spatial joins go to the storage kernels, and
//! INSERT and COPY bypass DataFusion.
//!
//! This crate opens no socket and keeps no session: its caller owns transactions and channels.

mod activity;
mod catalog;
pub mod continuous;
pub mod copy;
mod ddl;
mod dropping;
mod env;
mod error;
mod execute;
mod functions;
mod long_work;
mod memory;
mod query;
pub mod remote;
mod settings;
pub mod syntax;
mod topic_model;
pub mod type_oid;
pub mod value;
mod write;

pub use activity::{Activity, Sessions};
pub use ddl::parse_size;
pub use env::{Effect, Env, Identity, Parameters};
pub use error::{Code, Error, Report, Result};
pub use execute::{Outcome, arguments, describe, execute, snapshot_for};
pub use functions::time::parse_instant;
pub use long_work::{CHECK_EVERY, blocking, cancellable, detached, receive, until_cancelled};
pub use memory::{Held, QueryMemory};
pub use query::bounded::width::has_wide_value;
pub use query::{OutputColumn, Rows, Runtime};
pub use settings::Settings;

/// The stack of a thread that plans. Planning recurses over a statement, whose depth the parser bounds, and
/// unused stack costs nothing.
pub const STACK_BYTES: usize = 256 << 20;
