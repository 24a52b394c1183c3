//! Continuous queries. Each one's result at an instant is that of the snapshot query at that instant.
//!
//! A query's [`Program`] says how it is kept up to date:
//!
//! - Filter-and-aggregate over one stream with SYNC runs on indexed [`panes`].
//! - Most other SQL becomes a plan of [`operators`] in a [`graph`], which passes on only what changes.
//! - The rest is evaluated anew at each refresh.
//!
//! The [`Engine`] follows the commits and the clock for all of them, and logs each message before it
//! is sent. The [`runner`] gives it a thread, its commits and its listeners.
//! A query with `lateness` or SLIDE has a [`timing`] of its own, and one with INTO a [`target`].
//! A query with `max_error` may become [`approximate`].

mod approximate;
mod delta;
mod engine;
mod graph;
mod late;
mod operators;
mod options;
pub mod panes;
mod payload;
mod profile;
mod program;
mod progress;
mod routing;
mod runner;
mod spec;
mod target;
#[cfg(test)]
mod tests;
mod timing;

pub use engine::{Audience, Engine, NamedQueries, NeededRows, NeededStreams, ProgressLog};
pub use options::options_of;
pub use payload::{MAX_PAYLOAD_BYTES, copy_columns, copy_rows, is_notice_of_drop};
pub use program::{
    NewQuery, Program, bound, columns_of, define, evaluate_once, explain, keeps_messages, profiles, uses_column,
};
pub use progress::{Assignment, Position, ProgressRecord, QueryPositions, QueryProgress};
pub use runner::{BareQuery, CommitSource, Engines, Listeners, PreparedProgram, Runner};
pub use target::{TargetQueue, TargetRows};
