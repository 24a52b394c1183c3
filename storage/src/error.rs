//! What can go wrong in storage.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::error::ArrowError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("{kind} \"{name}\" already exists")]
    Exists { kind: &'static str, name: String },
    #[error("cannot drop \"{name}\" because continuous query \"{query}\" uses it")]
    InUse { name: String, query: String },
    #[error("cannot drop \"{name}\" because column \"{column}\" of \"{relation}\" is generated from it")]
    Generates { name: String, relation: String, column: String },
    #[error("could not serialize access to \"{0}\" due to a concurrent change")]
    Conflict(String),
    #[error("could not serialize access to \"{0}\" due to concurrent writes")]
    Overtaken(String),
    #[error("duplicate key value violates unique constraint \"{key}\"")]
    DuplicateKey {
        relation: String,
        key: String,
        /// The key's columns with their names, and the offending row's values in them.
        values: RecordBatch,
        /// That row's position among those being inserted.
        position: usize,
    },
    #[error("invalid geometry: {0}")]
    InvalidGeometry(String),
    #[error("{0} is not supported")]
    Unsupported(&'static str),
    #[error("{0}")]
    Limit(String),
    #[error("the stored rows would exceed the memory limit of {0} bytes")]
    OutOfMemory(usize),
    #[error("the query needs more memory than is left for queries")]
    QueryOutOfMemory,
    #[error("the query's state would exceed its limit of {0} bytes")]
    StateLimit(usize),
    #[error("value out of range: overflow")]
    Overflow,
    #[error("the scan was cancelled")]
    Cancelled,
    #[error("could not access \"{path}\": {source}")]
    Io { path: PathBuf, source: Arc<std::io::Error> },
    #[error("file \"{path}\" is damaged: {reason}")]
    Damaged { path: PathBuf, reason: String },
    /// Bytes that do not decode, though their checksum matches.
    #[error("{0} cannot be read")]
    Malformed(&'static str),
    #[error("file \"{path}\" has format version {found}, and this StarDB reads only versions up to {newest}")]
    UnknownFormat { path: PathBuf, found: u32, newest: u32 },
    #[error("data directory \"{0}\" is in use by another server")]
    Locked(PathBuf),
    #[error("directory \"{0}\" has a database in it already")]
    Occupied(PathBuf),
    #[error("writes are refused until a restart, because {0}")]
    Stopped(String),
    #[error("the transaction may have committed, which will show after a restart: {0}")]
    InDoubt(String),
    #[error(
        "data directory \"{0}\" is open to other accounts, and cannot be made private: use a folder of its own inside it"
    )]
    Exposed(PathBuf),
    /// What went wrong on or with another node, or in an expression that the caller has supplied.
    #[error("{0}")]
    External(Arc<dyn std::error::Error + Send + Sync>),
    #[error(transparent)]
    Arrow(Arc<ArrowError>),
    #[error(transparent)]
    Encoding(Arc<bincode::Error>),
}

impl Error {
    pub(crate) fn damaged(path: &Path, reason: impl ToString) -> Self {
        Self::Damaged { path: path.to_owned(), reason: reason.to_string() }
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::Arrow(error.into())
    }
}

impl From<bincode::Error> for Error {
    fn from(error: bincode::Error) -> Self {
        Self::Encoding(error.into())
    }
}

/// Names the file in an I/O error.
pub(crate) trait AtPath<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> AtPath<T> for std::io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|source| Error::Io { path: path.to_owned(), source: source.into() })
    }
}
