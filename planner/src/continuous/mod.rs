//! Continuous queries. Each one's result at an instant is that of the snapshot query at that instant.
//!
//! [`compile`] chooses how a query is kept up to date, and gives a [`Program`]:
//!
//! - Filter-and-aggregate over one stream with SYNC runs on storage's indexed panes.
//! - Most other SQL becomes a plan of [`operators`] in a [`graph`], which passes on only what changes.
//! - The rest is evaluated anew at each refresh.
//!
//! The [`Engine`] follows the commits and the clock for all of them, and logs each message before it
//! is sent. When it runs, and who hears of it, is its caller's business. It has threads only for heavy queries.
//! A query with `max_error` may become [`approximate`].

mod approximate;
mod compile;
mod delta;
mod engine;
mod graph;
mod operators;
mod options;
mod payload;
mod profile;
mod program;
mod sink;
mod spec;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use stardb_storage::{Message, Micros, ObjectId, Type};

pub use self::approximate::Accuracy;
pub(crate) use self::compile::{CLOCK_HOLDS, Finishes, register};
pub use self::engine::{Audience, Book, Engine, Host, Job, Later, Need, Needs, SPARE_TIME_EVERY, TIDY_EVERY};
pub use self::operators::Constraint;
pub(crate) use self::options::limits;
pub use self::payload::MAX_PAYLOAD_BYTES;
pub use self::program::Program;
pub(crate) use self::program::{define, explain, profiles, result_of};
use crate::query::batch_of;
use crate::value::Value;
use crate::{Error, OutputColumn, Result, bail};

const MAX_ANSWER_ROWS: usize = 1_000_000;
const MAX_ANSWER_BYTES: usize = 128 << 20;

fn check_answer_size(rows: usize, bytes: usize) -> Result<()> {
    if rows > MAX_ANSWER_ROWS || bytes > MAX_ANSWER_BYTES {
        bail!(
            ProgramLimitExceeded,
            "a continuous query's result may have {MAX_ANSWER_ROWS} rows and {} MB",
            MAX_ANSWER_BYTES >> 20
        );
    }
    Ok(())
}

/// A query's whole result at one instant, or the rows that it has gained or lost.
#[derive(Debug)]
pub struct Answer {
    pub columns: Arc<[OutputColumn]>,
    pub batches: Vec<RecordBatch>,
    /// `None` if it is exact.
    pub accuracy: Option<Accuracy>,
}

/// The columns, with a repeated name suffixed: `a`, `a_2`.
fn distinct_columns(columns: &[OutputColumn]) -> Vec<OutputColumn> {
    let written: HashSet<_> = columns.iter().map(|column| column.name.as_str()).collect();
    let mut taken = HashSet::new();
    let distinct = |column: &OutputColumn| {
        let suffixed = (2..).map(|number| format!("{}_{number}", column.name));
        let names = [column.name.clone()].into_iter().chain(suffixed.filter(|name| !written.contains(name.as_str())));
        OutputColumn::new(
            names.into_iter().find(|name| taken.insert(name.clone())).unwrap_or_default(),
            column.data_type.clone(),
        )
    };
    columns.iter().map(distinct).collect()
}

/// The columns of the COPY form.
pub fn led_columns(columns: &[OutputColumn]) -> Vec<OutputColumn> {
    [&[OutputColumn::new("seq", Type::Int8), OutputColumn::new("instant", Type::Timestamptz)], columns].concat()
}

impl Answer {
    /// Its rows as an Arrow IPC stream, for another node.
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

    /// The rows of the COPY form, each led by `seq` and the instant.
    pub fn led_rows(&self, seq: u64, instant: Micros) -> Result<Vec<RecordBatch>> {
        let schema = OutputColumn::schema(&led_columns(&self.columns));
        let led = |batch: &RecordBatch| {
            let repeated = |value: i64, data_type: Type| -> Result<ArrayRef> {
                Ok(Value::Int(value).to_scalar(&data_type)?.to_array_of_size(batch.num_rows())?)
            };
            let leaders = [repeated(seq as i64, Type::Int8)?, repeated(instant, Type::Timestamptz)?];
            batch_of(schema.clone(), [&leaders, batch.columns()].concat(), batch.num_rows())
        };
        self.batches.iter().map(led).collect()
    }
}

/// How a running query is doing.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Report {
    pub id: ObjectId,
    pub seq: u64,
    /// Its latest instant.
    pub instant: Micros,
    pub lag: Micros,
    pub state_bytes: usize,
    pub method: String,
    pub error: Option<Error>,
    /// Whether it has been moved to a thread for heavy queries.
    pub runs_apart: bool,
    pub accuracy: Option<Accuracy>,
    pub constraints: Vec<Constraint>,
}

/// What a statement can learn of the running queries.
pub trait Results: Send + Sync {
    /// A query's result as of its latest instant, unless the query is not running.
    fn answer(&self, _query: ObjectId) -> Option<Result<Arc<Answer>>> {
        None
    }

    fn reports(&self) -> Result<Vec<Report>> {
        Ok(Vec::new())
    }

    /// What EXPLAIN ANALYZE shows of a running query.
    fn profile(&self, _query: ObjectId) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// The messages that are kept of some queries, from a `seq` on.
    fn messages(&self, _queries: &[ObjectId], _first: u64) -> Result<Vec<(ObjectId, Arc<Message>)>> {
        Ok(Vec::new())
    }
}

pub(crate) struct NoQueries;

impl Results for NoQueries {}
