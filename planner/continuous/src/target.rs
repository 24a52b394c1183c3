//! The rows of INTO, on their way from an engine to the stream or table that is to store them.
//!
//! They are in the progress log before they are queued here. The commit that stores them also raises a counter under the
//! query's name to their `seq`, so rows that a restart queues again are known to be stored already.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, TimestampMicrosecondArray};
use arrow::compute::concat_batches;
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use stardb_query::results::QueryResult;
use stardb_storage::{Micros, ObjectId, QueryDefinition, QueryTarget, Snapshot, Type};
use stardb_types::{Error, OutputColumn, Result, batch_of};
use tokio::sync::Notify;

/// An engine waits while the rows that can be stored take more than this.
const QUEUED_BYTES: usize = 64 << 20;
/// One commit stores about this much at most.
const COMMIT_BYTES: usize = 16 << 20;
const RETRY_AFTER: Duration = Duration::from_millis(500);

/// The rows of some messages of one query.
#[derive(Debug, Serialize, Deserialize)]
pub struct TargetRows {
    pub query: ObjectId,
    /// The id [of the query's name](ObjectId::of_name).
    pub counter: ObjectId,
    pub target: QueryTarget,
    /// That of the last message.
    pub seq: u64,
    /// The clock's time at which the first message's instant came.
    pub due: Micros,
    /// A [`QueryResult`] with each row's instant in one more column.
    rows: ByteBuf,
}

/// A message with rows for a target.
pub(crate) struct TargetMessage {
    pub query: Arc<QueryDefinition>,
    pub seq: u64,
    pub instant: Micros,
    pub result: Arc<QueryResult>,
}

impl TargetMessage {
    pub fn due(&self) -> Micros {
        self.instant + self.query.lateness().unwrap_or(0)
    }
}

impl TargetRows {
    /// Packs one or more messages of a query that has a target.
    pub(crate) fn of(messages: &[TargetMessage]) -> Result<Self> {
        let (Some(first), Some(last)) = (messages.first(), messages.last()) else {
            return Err(Error::internal("no message"));
        };
        let batches =
            || messages.iter().flat_map(|message| message.result.batches.iter().map(|batch| (message.instant, batch)));
        let rows = concat_batches(&OutputColumn::schema(&first.result.columns), batches().map(|(_, batch)| batch))?;
        let instants = batches().flat_map(|(instant, batch)| std::iter::repeat_n(instant, batch.num_rows()));
        let instants = TimestampMicrosecondArray::from_iter_values(instants).with_data_type(Type::Timestamptz.arrow());
        let columns: Arc<[_]> =
            [&first.result.columns[..], &[OutputColumn::new("instant", Type::Timestamptz)]].concat().into();
        let arrays = [rows.columns(), &[Arc::new(instants) as ArrayRef]].concat();
        let batches = vec![batch_of(OutputColumn::schema(&columns), arrays, rows.num_rows())?];
        Ok(Self {
            query: first.query.id,
            counter: ObjectId::of_name(&first.query.name),
            target: first.query.target().cloned().ok_or_else(|| Error::internal("the query has no target"))?,
            seq: last.seq,
            due: first.due(),
            rows: QueryResult { columns, batches, accuracy: None }.encode()?.into(),
        })
    }

    /// The rows, with each one's instant in a last column.
    pub fn decode(&self) -> Result<QueryResult> {
        QueryResult::decode(&self.rows)
    }

    pub fn bytes(&self) -> usize {
        self.rows.len()
    }

    /// Whether an error is about the rows' values. Such rows wait for as long as their query exists.
    pub fn is_refusal(error: &Error) -> bool {
        matches!(&error.code.sqlstate()[..2], "22" | "23" | "42")
    }

    pub fn is_stored_in(&self, snapshot: &Snapshot) -> bool {
        snapshot.reserved_values(self.counter) >= self.seq
    }
}

/// What waits under one name.
#[derive(Default)]
struct Waiting {
    rows: BTreeMap<u64, Arc<TargetRows>>,
    /// Why the first rows could not be stored, and when.
    failure: Option<(Error, Instant)>,
}

#[derive(Default)]
struct QueueState {
    by_counter: HashMap<ObjectId, Waiting>,
    has_writer: bool,
}

/// A node's rows that wait for its writer.
#[derive(Default)]
pub struct TargetQueue {
    state: Mutex<QueueState>,
    has_rows: Notify,
    has_room: Condvar,
}

impl TargetQueue {
    /// Queues rows that are durable, and waits while too many are queued.
    pub fn push(&self, all: impl IntoIterator<Item = Arc<TargetRows>>) {
        let mut all = all.into_iter().peekable();
        if all.peek().is_none() {
            return;
        }
        let mut state = self.state.lock();
        all.for_each(|rows| _ = state.by_counter.entry(rows.counter).or_default().rows.insert(rows.seq, rows));
        self.has_rows.notify_one();
        self.has_room.wait_while(&mut state, |state| {
            let sound = state.by_counter.values().filter(|waiting| waiting.failure.is_none());
            state.has_writer
                && sound.flat_map(|waiting| waiting.rows.values()).map(|rows| rows.bytes()).sum::<usize>()
                    > QUEUED_BYTES
        });
    }

    pub fn set_has_writer(&self, has_writer: bool) {
        self.state.lock().has_writer = has_writer;
        self.has_room.notify_all();
    }

    /// Waits for rows, and gives those for one commit of each query. [`Self::settle`] must follow for each.
    pub async fn next(&self) -> Vec<Vec<Arc<TargetRows>>> {
        let first_rows = |waiting: &Waiting| {
            let query = waiting.rows.values().next().map(|rows| rows.query);
            let mut bytes = 0;
            let fits = |rows: &&Arc<TargetRows>| {
                let has_room = bytes < COMMIT_BYTES;
                bytes += rows.bytes();
                has_room && Some(rows.query) == query
            };
            Vec::from_iter(waiting.rows.values().take_while(fits).cloned())
        };
        let is_due =
            |waiting: &&Waiting| waiting.failure.as_ref().is_none_or(|(_, failed)| failed.elapsed() >= RETRY_AFTER);
        loop {
            let (commits, is_idle) = {
                let waiting = &self.state.lock().by_counter;
                (Vec::from_iter(waiting.values().filter(is_due).map(first_rows)), waiting.is_empty())
            };
            match commits.is_empty() {
                false => return commits,
                true if is_idle => self.has_rows.notified().await,
                true => _ = tokio::time::timeout(RETRY_AFTER, self.has_rows.notified()).await,
            }
        }
    }

    /// Takes out the rows up to some that have been stored, or notes why they could not be.
    pub fn settle(&self, last: &TargetRows, outcome: Result<()>) {
        let by_counter = &mut self.state.lock().by_counter;
        let Some(waiting) = by_counter.get_mut(&last.counter) else { return };
        waiting.failure = outcome.err().map(|error| (error, Instant::now()));
        if waiting.failure.is_none() {
            waiting.rows.retain(|seq, _| *seq > last.seq);
        }
        if waiting.rows.is_empty() {
            by_counter.remove(&last.counter);
        }
        self.has_room.notify_all();
    }

    /// Why the rows under a name cannot be stored.
    pub(crate) fn failure_of(&self, counter: ObjectId) -> Option<Error> {
        self.state.lock().by_counter.get(&counter)?.failure.as_ref().map(|(error, _)| error.clone())
    }

    /// Whether waiting for all rows to be stored might take for ever.
    pub(crate) fn is_stuck(&self, snapshot: &Snapshot) -> bool {
        let state = self.state.lock();
        let is_stuck = |waiting: &Waiting| {
            let has_query = waiting.rows.values().next().is_some_and(|rows| snapshot.with_id(rows.query).is_some());
            waiting.failure.as_ref().is_some_and(|(error, _)| has_query || !TargetRows::is_refusal(error))
        };
        !state.has_writer || state.by_counter.values().any(is_stuck)
    }
}
