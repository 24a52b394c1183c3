//! What a statement can learn of the running continuous queries.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use serde::{Deserialize, Serialize};
use stardb_functions::accuracy::Accuracy;
use stardb_storage::{Micros, ObjectId, Type};
use stardb_types::{Error, OutputColumn, Result};

/// A query's whole result at one instant, or the rows that it has gained or lost.
#[derive(Debug)]
pub struct QueryResult {
    pub columns: Arc<[OutputColumn]>,
    pub batches: Vec<RecordBatch>,
    /// `None` if the result is exact.
    pub accuracy: Option<Accuracy>,
}

impl QueryResult {
    pub fn is_empty(&self) -> bool {
        self.batches.iter().all(|batch| batch.num_rows() == 0)
    }

    /// Encodes the result for another node: the columns and the accuracy, then the rows as an Arrow IPC stream.
    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut writer = StreamWriter::try_new(Vec::new(), &OutputColumn::schema(&self.columns))?;
        self.batches.iter().try_for_each(|batch| writer.write(batch))?;
        let columns: Vec<_> = self.columns.iter().map(|column| (&column.name, &column.data_type)).collect();
        Ok([bincode::serialize(&(columns, &self.accuracy))?, writer.into_inner()?].concat())
    }

    pub fn decode(mut bytes: &[u8]) -> Result<Self> {
        let (columns, accuracy): (Vec<(String, Type)>, _) = bincode::deserialize_from(&mut bytes)?;
        Ok(Self {
            columns: columns.into_iter().map(|(name, data_type)| OutputColumn::new(name, data_type)).collect(),
            batches: StreamReader::try_new(bytes, None)?.collect::<Result<_, _>>()?,
            accuracy,
        })
    }
}

/// The status of a running query, as `star.queries` shows it.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct QueryReport {
    pub id: ObjectId,
    pub seq: u64,
    /// The query's latest instant.
    pub instant: Micros,
    pub lag: Micros,
    pub state_bytes: usize,
    pub method: String,
    pub error: Option<Error>,
    /// Whether the query has been moved to a lane, which is an extra engine for heavy queries.
    pub runs_apart: bool,
    /// Whether the query is computed only when somebody asks for its result.
    pub is_dormant: bool,
    /// The member of a cluster that runs the query.
    pub node: Option<u64>,
    /// How many rows have come too late, if the query has a lateness.
    pub late_rows: Option<u64>,
    pub accuracy: Option<Accuracy>,
    pub constraints: Vec<Constraint>,
}

/// A k-constraint that has been observed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Constraint {
    pub kind: String,
    pub stream: ObjectId,
    pub columns: Vec<usize>,
    pub k: u64,
    pub violations: u64,
    /// Whether the constraint currently holds, so that the query drops rows from its state by it.
    pub holds: bool,
}

/// What a statement can learn of the running queries.
pub trait RunningQueries: Send + Sync {
    /// A query's result as of its latest instant, unless the query is not running.
    fn latest_result(&self, _query: ObjectId) -> Option<Result<Arc<QueryResult>>> {
        None
    }

    /// The reports of some queries, or of all.
    fn reports(&self, _queries: Option<&[ObjectId]>) -> Result<Vec<QueryReport>> {
        Ok(Vec::new())
    }

    /// What EXPLAIN ANALYZE shows of a running query.
    fn profile(&self, _query: ObjectId) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// The retained messages of some queries, from the sequence number `first` on.
    fn messages(&self, _queries: &[ObjectId], _first: u64) -> Result<Vec<(ObjectId, Arc<Message>)>> {
        Ok(Vec::new())
    }
}

pub struct NoQueries;

impl RunningQueries for NoQueries {}

/// One notification, in its parts.
#[derive(Debug, Serialize, Deserialize)]
pub struct Message {
    pub seq: u64,
    pub time: Micros,
    pub parts: Vec<String>,
}

impl Message {
    /// The approximate memory that the message takes.
    pub fn bytes(&self) -> usize {
        64 + self.parts.iter().map(|part| 24 + part.len()).sum::<usize>()
    }
}
