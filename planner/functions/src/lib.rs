//! SQL's functions, operators and aggregates, and the limits on time and memory that they run under.
//!
//! A function sees its arguments and an [`EvalContext`]. This crate knows nothing of queries or plans.

pub mod accuracy;
mod activity;
pub mod aggregate;
pub mod borrowed;
mod client;
mod context;
pub mod function;
pub mod locks;
pub mod long_work;
pub mod memory;
mod rights;
pub mod scalar;

pub use activity::{Activity, Identity, Sessions};
pub use client::{Client, Effect, outdated};
pub use context::EvalContext;
pub use long_work::{CHECK_EVERY, STACK_BYTES, blocking, cancellable, detached, receive, until_cancelled};
pub use memory::{QueryMemory, ReservedMemory};
pub use rights::{Clearance, Rights};
