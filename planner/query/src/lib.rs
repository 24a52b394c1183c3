//! Snapshot queries, from a syntax tree to rows.
//!
//! DataFusion plans general SQL, but types, operators and casts are ours, so that answers are PostgreSQL's. Scans,
//! filter-and-aggregate and spatial joins go to storage.

pub mod binder;
pub mod catalog;
mod context;
pub mod execution;
mod opaque;
pub mod results;
pub mod scan;

pub use context::{Parameters, PlanContext, Runtime};
