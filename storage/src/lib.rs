//! Streams and tables, in memory and on disk.
//!
//! A [`Database`] is a sequence of immutable [`Snapshot`]s, one per commit number. A
//! [`Transaction`] collects [`Change`]s, and a commit applies them to the newest snapshot, logs
//! them and publishes the result. Readers hold a snapshot and never wait for a commit.
//!
//! This crate knows nothing of SQL or the network, and gets its time from a [`Clock`].

pub mod aggregate;
mod change;
mod clock;
mod committer;
mod database;
mod datum;
mod definition;
mod deletion;
mod disk;
mod equality;
mod error;
pub mod extract;
mod feed;
pub mod interrupt;
mod maintenance;
pub mod replica;
mod segment;
mod settled_time;
pub mod size_limit;
mod slot;
mod snapshot;
pub mod space;
pub mod standing;
mod stream;
mod table;
pub mod text;
mod transaction;
mod types;
mod unsealed;
mod view;
pub mod vital;
mod window;

pub use change::Change;
#[cfg(debug_assertions)]
pub use clock::HOST_SHIFT;
pub use clock::{Clock, MAX_PAUSE, Micros, host_time};
pub use database::{Database, Options, Resumed};
pub use datum::Datum;
pub use definition::{
    Column, Computed, Layout, ObjectId, QueryDefinition, QueryLimits, Read, StreamDefinition, TableDefinition,
    Tolerance, User, Uses,
};
pub use deletion::{Cutoff, Shed};
pub use disk::{Ahead, CountedRows, Entry, Journal, Message, Page, Point, Series, backup, read_segment_file};
pub use equality::{canonical_values, without_trailing_zeros};
pub use error::{Error, Result};
pub use feed::{Commit, Debt, Event, Feed, Guest};
pub use segment::{Arrival, Filter, OpenSegment, Segment};
pub use slot::Slot;
pub use snapshot::{CommitNumber, Relation, Snapshot};
pub use stream::Stream;
pub use table::{RowId, Table};
pub use transaction::{Savepoint, Transaction};
pub use types::{FREE_NUMERIC, MAX_NUMERIC_DIGITS, ShapeKind, Type};
pub use view::ViewReport;
