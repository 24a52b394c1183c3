//! The data directory: a checkpoint, the log since then, and the segment files that they name.
//!
//! A large segment is written to its own file before its transaction commits, so its rows reach
//! the disk once and the log only names it. `docs/format.md` describes the files.

pub mod backup;
pub(crate) mod blobs;
mod directory;

mod format1;
mod journal;
mod log;
mod log_end;
mod record;
mod recovery;

mod record_log;
mod staged;

pub use blobs::BlobStore;
pub(crate) use directory::Directory;
pub use journal::Journal;
pub(crate) use log::Log;
pub(crate) use record::{Record, ReplicaState, encode_data, encode_piece, encode_steps, no_file, read_image};
pub use record_log::RecordLog;
pub(crate) use recovery::Recovered;
pub use recovery::Resumed;
pub use staged::{Piece, PieceId};
