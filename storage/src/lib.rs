//! Streams and tables, in memory and on disk.
//!
//! A [`Database`] is a sequence of immutable [`Snapshot`]s, one per commit number. A
//! [`Transaction`] collects [`Change`]s, and a commit applies them to the newest snapshot, logs
//! them and publishes the result. Readers hold a snapshot and never wait for a commit.
//!
//! This crate knows nothing of SQL or the network, and gets its time from a [`Clock`].

pub mod aggregate;
mod alarm;
mod catalog;
mod clock;
mod commit;
pub mod connector;
mod database;
mod datum;

mod disk;
mod encoding;
mod equality;
mod error;
pub mod extract;
mod feed;
mod file;
mod fingerprint;
pub mod interrupt;
pub mod kernel;
mod maintenance;
pub mod parallel;
pub mod rank;

mod segment;

mod slot;
mod snapshot;
pub mod space;

mod stream;
mod table;
pub mod text;

mod access;
mod shape_type;
mod types;

mod view;
pub mod vital;

#[cfg(debug_assertions)]
pub use clock::HOST_SHIFT;

pub use access::{PUBLIC, Policy, Privilege, Properties, User};
pub use catalog::{
    Check, Column, CommitNumber, Computed, Constraints, Creator, Dormancy, Identity, Index, IndexedColumns, Key,
    LookupSources, ObjectId, Predecessor, QueryArea, QueryClauses, QueryDefinition, QueryLimits, QueryTarget,
    RelationRef, Rename, Sequence, SqlView, StoredSql, StreamDefinition, TableDefinition, Temporary, Tolerance,
};
pub use clock::{Clock, EXPIRY_GRACE, MAX_PAUSE, Micros, host_time};
pub use commit::{EncodedSteps, MAX_NODES, OnRepeat, PreparedTransaction, Savepoint, TemporaryTables, Transaction};
pub use database::{Database, Options};
pub use datum::Datum;
pub use disk::{BlobStore, Journal, Piece, PieceId, RecordLog, Resumed, backup};
pub use equality::{canonical_values, without_trailing_zeros};
pub use error::{Error, Result};
pub use feed::{BackpressurePermit, ChangeFeed, Event, FeedCursor, Subscription};
pub use file::{decode_array, encode_array};
pub use fingerprint::{Fingerprint, KeyProbe, fingerprints, fingerprints_of_rows};
pub use segment::{
    Arrival, BATCH_ROWS, Condition, Expression, Filter, OpenSegment, RowBatch, Segment, TextTest, ValueTest,
    open_segment_file, write_segment_file,
};
pub use shape_type::{Dimensions, ShapeKind, ShapeType};
pub use slot::Slot;
pub use snapshot::AccessStamp;
pub use snapshot::{Change, Commit, Relation, Snapshot};
pub use stream::{
    ArrivalSet, Cutoff, Deletion, FirstRows, KeySummary, RemoteStream, RowSet, RowSetBuilder, Selected, Stream,
    size_limit,
};
pub use table::{RowId, Table};
pub use types::{FREE_NUMERIC, MAX_NUMERIC_DIGITS, Type};
pub use view::ViewReport;
