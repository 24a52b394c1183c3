//! Delivers messages to listeners. A message of an Istream or a Dstream is in the progress log before it is sent, in
//! one record with the position that the queries have reached and with their pending changes. A restart resumes from
//! that record, so no row is lost or sent twice.

use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use stardb_query::results::Message;
use stardb_storage::{BackpressurePermit, Commit, CommitNumber, Journal, Micros, ObjectId, QueryDefinition, Snapshot};
use stardb_types::{Error, Result};

use super::running::{QueryBody, RunningQuery};
use super::{Engine, NeededStreams, RefreshJob};
use crate::program::sink::MessageContent;
use crate::progress::{ProgressRecord, QueryProgress};
use crate::{Program, payload};

/// How many values of an Rstream's `seq` one progress record reserves.
const SEQ_BLOCK: u64 = 1000;
/// Messages are sent, and pending changes are logged, at the latest when this many bytes have gathered.
const OUTBOX_BYTES: usize = 8 << 20;
/// Messages are also sent once the oldest has waited this long while later commits are processed.
const OUTBOX_TIME: Duration = Duration::from_millis(20);

/// What the engine needs of its caller.
pub trait Host: Send + Sync {
    fn now(&self) -> Micros;

    fn has_manual_clock(&self) -> bool;
    fn has_listeners(&self, channel: &str) -> bool;
    fn for_each_channel(&self, visit: &mut dyn FnMut(&str));
    /// The message of a named query is for listeners on all nodes.
    fn send(&self, query: &Arc<QueryDefinition>, message: &Arc<Message>, is_named: bool);
    /// The present snapshot with the needed rows fetched, or `None` if the engine's own snapshot already has them.
    fn supply(&self, add_needs: &dyn Fn(&mut NeededStreams)) -> Result<Option<Arc<Snapshot>>>;
    /// The plan of a query that has just been committed, if its creator has left it.
    fn prepared(&self, query: ObjectId) -> Option<Arc<Program>>;
    /// Runs a job, and then passes its result to [`Engine::finish`].
    fn start(&self, job: RefreshJob);

    /// Holds back the writers until a lane has followed a commit. `None` in a cluster, where progress records do that.
    fn hold_back(&self, commit: &Commit, is_read: &dyn Fn(ObjectId) -> bool) -> Option<BackpressurePermit>;

    /// Names the relations whose queries make the engine late, so that mainly their writers wait. The list may be
    /// empty.
    fn blame(&self, relations: &[ObjectId]);

    /// Whether a query still exists. It may have been dropped by a commit that the engine has not reached yet.
    fn is_wanted(&self, query: ObjectId) -> bool;

    /// Wakes the engine's thread. Any thread may call this.
    fn wake(&self);
}

/// Where progress records go: a lone node's journal, or a cluster's Raft log.
pub trait ProgressLog: Send {
    /// Whether the next record should be a whole one, which replaces all earlier records.
    fn is_long(&self) -> bool;
    /// No later message may reach a listener before this record is durable.
    fn write(&mut self, record: ProgressRecord, is_whole: bool) -> Result<()>;
}

impl ProgressLog for Journal {
    fn is_long(&self) -> bool {
        Journal::is_long(self)
    }

    fn write(&mut self, record: ProgressRecord, is_whole: bool) -> Result<()> {
        let bytes = record.encode()?;
        Ok(if is_whole { self.replace(&bytes) } else { self.append(&bytes) }?)
    }
}

/// Where a query's messages go.
pub enum Audience {
    /// The channel of a query in the catalog.
    Everyone,
    /// The channel of one session's bare query.
    Session,
    /// A COPY, which takes the rows prefixed with `seq` and the instant.
    Pipe(Box<dyn FnMut(Result<Vec<RecordBatch>>) + Send>),
}

/// The messages that wait to be sent, and the progress log that must be written first.
pub(super) struct Outbox {
    pub host: Arc<dyn Host>,
    pub progress_log: Option<Box<dyn ProgressLog>>,
    /// Whether kept messages are for a progress log, which is this outbox's or that of the one that it will join.
    logs_messages: bool,
    /// Why the progress log cannot be written. Once this is set, no named query runs.
    pub failure: Option<Error>,
    /// Each message, and whether its query is a named one.
    messages: Vec<(Arc<QueryDefinition>, Arc<Message>, bool)>,
    bytes: usize,
    waiting_since: Instant,
    /// The progress of the lanes' queries, to go into the next record.
    pub lane_progress: ProgressRecord,
    /// The checkpoints that wait until every query has recorded a commit.
    pub flushes: Vec<(CommitNumber, mpsc::Sender<()>)>,
    /// The queries that may have something for the progress log, and whether it must be written at the next flush.
    pub touched: BTreeSet<ObjectId>,
    pub is_urgent: bool,
    /// The highest `seq` of any Rstream, and the highest that the progress log has reserved.
    pub highest_seq: u64,
    reserved_seq: u64,
}

impl Outbox {
    pub fn new(host: Arc<dyn Host>, journal: Option<Box<dyn ProgressLog>>, reserved_seq: u64) -> Self {
        Self {
            host,
            logs_messages: journal.is_some(),
            progress_log: journal,
            failure: None,
            messages: Vec::new(),
            bytes: 0,
            waiting_since: Instant::now(),
            lane_progress: ProgressRecord::default(),
            flushes: Vec::new(),
            touched: BTreeSet::new(),
            is_urgent: false,
            highest_seq: 0,
            reserved_seq,
        }
    }

    /// Makes empty outboxes for other threads, which [`Self::join`] then adds to this one.
    pub fn forks(&self) -> impl Fn() -> Self + Sync + use<> {
        let (host, logs_messages) = (self.host.clone(), self.logs_messages);
        move || Self { logs_messages, ..Self::new(host.clone(), None, 0) }
    }

    pub fn join(&mut self, fork: Self) {
        if self.messages.is_empty() {
            self.waiting_since = fork.waiting_since;
        }
        self.messages.extend(fork.messages);
        self.bytes += fork.bytes;
        self.touched.extend(fork.touched);
        self.is_urgent |= fork.is_urgent;
        self.highest_seq = self.highest_seq.max(fork.highest_seq);
    }

    pub fn stop_logging(&mut self) {
        self.progress_log = None;
        self.logs_messages = false;
    }

    pub fn waiting(&self) -> usize {
        self.messages.len()
    }

    /// Discards all but the first `kept` messages.
    pub fn truncate(&mut self, kept: usize) {
        self.messages.truncate(kept);
    }

    pub fn has_waited_long(&self) -> bool {
        !self.messages.is_empty() && self.waiting_since.elapsed() >= OUTBOX_TIME
    }

    pub fn put(&mut self, query: Arc<QueryDefinition>, message: Arc<Message>, is_named: bool) {
        if self.messages.is_empty() {
            self.waiting_since = Instant::now();
        }
        self.bytes += message.bytes();
        self.messages.push((query, message, is_named));
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= OUTBOX_BYTES
    }

    /// Advances a query's `seq` and instant, and queues its next message.
    pub fn emit(&mut self, query: &mut RunningQuery, time: Micros, content: MessageContent) {
        query.seq += 1;
        query.instant = time;
        self.emit_current(query, content);
    }

    /// Queues a message with a query's present `seq`.
    pub fn emit_current(&mut self, query: &mut RunningQuery, content: MessageContent) {
        let is_kept = query.is_named() && !query.is_rstream();
        let definition = query.program.definition.clone();
        if query.is_named() && query.is_rstream() {
            self.highest_seq = self.highest_seq.max(query.seq);
        }
        let result = match content {
            MessageContent::NoListeners => return,
            MessageContent::Rows(result) => Ok(result),
            MessageContent::Error(error) => Err(error),
        };
        if let Audience::Pipe(pipe) = &mut query.audience {
            return pipe(result.and_then(|result| crate::payload::copy_rows(&result, query.seq, query.instant)));
        }
        let message = Arc::new(query.message(result));
        if is_kept {
            query.history.push(message.clone());
            query.history.trim(query.instant.saturating_sub(definition.limits.history), definition.limits.history_size);
            if self.logs_messages {
                query.history.unlogged.push(message.clone());
            }
            self.touched.insert(definition.id);
            self.is_urgent = true;
        }
        self.put(definition, message, query.is_named());
    }
}

impl RunningQuery {
    /// The message with the query's present `seq` and instant.
    pub fn message(&mut self, result: Result<Arc<stardb_query::results::QueryResult>>) -> Message {
        let definition = &self.program.definition;
        let stamp = (self.seq, self.instant);
        let message = result.and_then(|result| {
            let is_latest = matches!(&self.latest, Some(Ok(latest)) if Arc::ptr_eq(latest, &result));
            let runs = match self.packed.take_if(|_| is_latest) {
                Some(runs) => runs,
                None => payload::pack(&definition.name, &definition.columns, &result)?,
            };
            let message =
                payload::of_rows(&definition.name, stamp, self.program.operator, result.accuracy.as_ref(), &runs);
            if is_latest {
                self.packed = Some(runs);
            }
            Ok(message)
        });
        message.unwrap_or_else(|error| payload::of_error(&definition.name, stamp, &error))
    }

    fn unlogged_bytes(&self) -> usize {
        let pending = if let QueryBody::Operators(sink) = &self.body { sink.pending.unlogged_bytes() } else { 0 };
        pending + self.published.as_ref().map_or(0, |published| published.rows.unlogged_bytes())
    }

    /// Takes the query's progress that has not been logged yet, or with `whole` all that the progress log must hold.
    pub fn take_progress(&mut self, whole: bool) -> Option<QueryProgress> {
        if !self.is_named() || self.is_rstream() && self.published.is_none() && !self.program.has_now {
            return None;
        }
        let has_changes = !self.is_rstream();
        let (clears_pending, pending) = match &mut self.body {
            QueryBody::Operators(sink) => sink.pending.take_unlogged(whole && has_changes),
            _ => (true, Vec::new()),
        };
        let unlogged = std::mem::take(&mut self.history.unlogged);
        Some(QueryProgress {
            seq: self.seq,
            refreshed: self.refreshed,
            messages: if whole { self.history.messages.iter().cloned().collect() } else { unlogged },
            clears_pending,
            pending,
            published: self.published.as_mut().map(|published| published.rows.take_unlogged(whole).1),
        })
    }
}

impl Engine {
    /// Removes those of a query's kept messages whose `seq` is in an ascending list.
    pub(super) fn delete_messages(&mut self, query: ObjectId, seqs: &[u64]) {
        let Some(history) = self.queries.all.get_mut(&query).map(|query| &mut query.history) else { return };
        history.messages.retain(|message| seqs.binary_search(&message.seq).is_err());
        history.bytes = history.messages.iter().map(|message| message.bytes()).sum();
        if self.outbox.progress_log.is_some() {
            history
                .unlogged
                .extend(seqs.iter().map(|seq| Arc::new(Message { seq: *seq, time: self.time, parts: Vec::new() })));
        }
        self.outbox.touched.insert(query);
        self.outbox.is_urgent = true;
    }

    /// Replaces the progress log's records with one whole record, which has nothing that has been deleted.
    pub fn rewrite_progress(&mut self) -> Result<()> {
        let record = self.whole_progress()?;
        let written = self.outbox.progress_log.as_mut().map_or(Ok(()), |journal| journal.write(record, true));
        written.inspect_err(|error| self.halt(error))
    }

    /// Sends the queued messages, after writing any progress record that they depend on.
    pub fn flush(&mut self) {
        self.stop_failed();
        self.collect_lane_outputs();
        // No progress record can give the queries' positions while some of them have yet to resume.
        if self.unstarted.is_some() {
            return;
        }
        let oldest = (!self.outbox.flushes.is_empty()).then(|| self.positions_record().commit);
        let flushes: Vec<_> = self.outbox.flushes.extract_if(.., |(commit, _)| Some(*commit) <= oldest).collect();
        let is_due = self.outbox.is_urgent || self.outbox.highest_seq > self.outbox.reserved_seq || !flushes.is_empty();
        if !is_due || self.write_progress().is_ok() {
            self.outbox
                .messages
                .drain(..)
                .for_each(|(query, message, is_named)| self.outbox.host.send(&query, &message, is_named));
            self.outbox.bytes = 0;
            flushes.into_iter().for_each(|(_, done)| _ = done.send(()));
        }
    }

    /// Whether the unlogged changes are so large that they should be logged without waiting for a message.
    pub(super) fn has_much_unlogged(&self) -> bool {
        let touched = self.outbox.touched.iter().filter_map(|id| self.queries.all.get(id));
        touched.map(|query| query.unlogged_bytes()).sum::<usize>() >= OUTBOX_BYTES
    }

    /// Writes a progress record for the present position.
    pub fn write_progress(&mut self) -> Result<()> {
        if let Some(error) = &self.outbox.failure {
            return Err(error.clone());
        }
        if self.unstarted.is_some() {
            return Ok(());
        }
        if self.outbox.progress_log.is_some() {
            self.catch_up_periodic();
            self.stop_failed();
            self.collect_lane_outputs();
        }
        if self.outbox.highest_seq > self.outbox.reserved_seq {
            self.outbox.reserved_seq = self.outbox.highest_seq + SEQ_BLOCK;
        }
        self.outbox.is_urgent = false;
        let Some(mut journal) = self.outbox.progress_log.take() else {
            self.outbox.touched.clear();
            return Ok(());
        };
        let is_whole = journal.is_long();
        let written = journal.write(self.progress_record(is_whole), is_whole);
        self.outbox.progress_log = Some(journal);
        if let Err(error) = &written {
            self.halt(error);
        }
        written
    }

    pub(super) fn progress_record(&mut self, is_whole: bool) -> ProgressRecord {
        let touched = std::mem::take(&mut self.outbox.touched);
        let ids = if is_whole { self.queries.all.keys().copied().collect() } else { touched };
        let entries =
            ids.into_iter().filter_map(|id| Some((id, self.queries.all.get_mut(&id)?.take_progress(is_whole)?)));
        let entries = entries.collect();
        let carried = std::mem::take(&mut self.outbox.lane_progress);
        let mut record = if is_whole { self.sum_of_lanes() } else { carried };
        record.add(ProgressRecord { highest_seq: self.outbox.reserved_seq, entries, ..self.positions_record() });
        record
    }

    /// Stops the named queries, and discards their messages that are not in the progress log. A restart resumes from
    /// the last record.
    fn halt(&mut self, error: &Error) {
        tracing::error!(%error, "the journal of the continuous queries cannot be written");
        self.outbox.failure = Some(error.clone());
        self.rejoin(|_| true);
        self.outbox.bytes = 0;
        for (definition, message, _) in std::mem::take(&mut self.outbox.messages) {
            match self.queries.all.get_mut(&definition.id).filter(|query| query.is_named()) {
                Some(query) => {
                    while let Some(unsent) = query.history.messages.pop_back_if(|kept| kept.seq >= message.seq) {
                        query.history.bytes -= unsent.bytes();
                    }
                    query.seq = query.seq.min(message.seq - 1);
                }
                None => self.outbox.host.send(&definition, &message, false),
            }
        }
        for id in self.names.values().copied().collect::<Vec<_>>() {
            self.with_query(id, |engine, query| {
                engine.disconnect(query);
                query.set_latest(Some(Err(error.clone())));
                // The error repeats the `seq` of the message before it, from which a restart will resume.
                let message = query.message(Err(error.clone()));
                engine.outbox.host.send(&query.program.definition, &Arc::new(message), true);
                Ok(())
            });
        }
    }
}
