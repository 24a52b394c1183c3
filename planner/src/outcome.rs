//! What a statement leaves for its session to send or to start.

use std::sync::Arc;

use stardb_continuous::Program;
use stardb_query::results::QueryResult;
use stardb_types::Rows;

use crate::copy::{CopyIn, CopyOut};

pub enum StatementOutcome {
    /// The command's tag.
    Done(String),
    /// Rows, and the command's tag unless that is `SELECT` with the row count.
    Rows(Rows, Option<String>),
    CopyIn(Box<CopyIn>),
    CopyOut(Rows, CopyOut),
    /// A continuous query that the transaction has created.
    CreatedQuery(Arc<Program>),
    /// A continuous query with no name, with its first result, for the session to keep running.
    StartedQuery(Arc<Program>, Arc<QueryResult>),
}
