//! Delivers messages to listeners. A message of an Istream or a Dstream is in the progress log before it is sent, in
//! one record with the position that the queries have reached and with their pending changes. A restart resumes from
//! that record, so no row is lost or sent twice.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use stardb_query::results::{Message, QueryResult};
use stardb_storage::{BackpressurePermit, Commit, CommitNumber, Journal, Micros, ObjectId, QueryDefinition, Snapshot};
use stardb_types::{Error, Result};

use super::running::{QueryBody, RunningQuery};
use super::{Engine, NeededStreams, RefreshJob};
use crate::program::sink::MessageContent;
use crate::progress::{ProgressRecord, QueryProgress};
use crate::target::{TargetMessage, TargetQueue, TargetRows};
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

    /// Runs a job on this thread.
    fn run(&self, job: RefreshJob) -> Result<Arc<QueryResult>>;

    fn targets(&self) -> &TargetQueue;

    /// The last `seq` that any engine has recorded under the id [of a name](ObjectId::of_name).
    fn recorded_seq(&self, name: ObjectId) -> u64;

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

    /// Whether a record is durable once it is written. Otherwise the log queues its rows for targets, when it is.
    fn is_immediate(&self) -> bool {
        true
    }
}

impl ProgressLog for Journal {
    fn is_long(&self) -> bool {
        Journal::is_long(self)
    }

    fn write(&mut self, record: ProgressRecord, is_whole: bool) -> Result<()> {
        let bytes = record.encode()?;
        Ok(if is_whole { self.replace(bytes) } else { self.append(bytes) }?)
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
    /// The messages for targets that are in no progress record yet, and the rows of those that are until they are stored.
    pub for_targets: Vec<TargetMessage>,
    pub unstored: Vec<Arc<TargetRows>>,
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
            for_targets: Vec::new(),
            unstored: Vec::new(),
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
        self.for_targets.extend(fork.for_targets);
        self.bytes += fork.bytes;
        self.touched.extend(fork.touched);
        self.is_urgent |= fork.is_urgent;
        self.highest_seq = self.highest_seq.max(fork.highest_seq);
    }

    pub fn stop_logging(&mut self) {
        self.progress_log = None;
        self.logs_messages = false;
    }

    /// How many messages wait for listeners and for targets.
    pub fn waiting(&self) -> [usize; 2] {
        [self.messages.len(), self.for_targets.len()]
    }

    /// Discards the messages that have come since [`Self::waiting`] was called.
    pub fn truncate(&mut self, [messages, for_targets]: [usize; 2]) {
        self.messages.truncate(messages);
        self.for_targets.truncate(for_targets);
    }

    /// Targets that have rows to come, each with the clock's time at which some of those were made.
    pub fn unstored_since(&self) -> impl Iterator<Item = (ObjectId, Micros)> {
        let firsts = self.for_targets.chunk_by(|one, next| one.query.id == next.query.id).map(|own| &own[0]);
        let unlogged = firsts.filter_map(|message| Some((message.query.target()?.id, message.due())));
        self.unstored.iter().map(|rows| (rows.target.id, rows.due)).chain(unlogged)
    }

    pub fn forget_stored(&mut self, snapshot: &Snapshot) {
        self.unstored.retain(|rows| !rows.is_stored_in(snapshot));
    }

    /// Packs the messages for targets, and returns their rows.
    fn pack_for_targets(&mut self) -> Result<Vec<Arc<TargetRows>>> {
        let mut messages = std::mem::take(&mut self.for_targets);
        messages.sort_by_key(|message| message.query.id);
        let packed =
            messages.chunk_by(|one, next| one.query.id == next.query.id).map(|own| TargetRows::of(own).map(Arc::new));
        let packed = packed.collect::<Result<Vec<_>>>()?;
        self.unstored.extend_from_slice(&packed);
        Ok(packed)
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
        self.emit_built(query, content, None);
    }

    /// The same, for a message whose payloads may have been built already.
    pub fn emit_built(&mut self, query: &mut RunningQuery, content: MessageContent, built: Option<Message>) {
        let is_kept = query.keeps_messages();
        let definition = query.program.definition.clone();
        if query.is_named() && !is_kept {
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
        if let Some(result) = result.as_ref().ok().filter(|result| definition.target().is_some() && !result.is_empty())
        {
            let (seq, instant) = (query.seq, query.instant);
            self.for_targets.push(TargetMessage { query: definition.clone(), seq, instant, result: result.clone() });
            self.is_urgent = true;
        }
        let message = Arc::new(built.unwrap_or_else(|| query.message(result)));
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
    pub fn take_progress(&mut self, clock: Micros, whole: bool) -> Option<QueryProgress> {
        let has_clock = self.event_clock.is_some() || self.program.definition.since().is_some();
        if !self.is_named() || self.is_rstream() && self.published.is_none() && !self.program.has_now && !has_clock {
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
            event_time: self.event_clock.as_mut().map(|own| own.take_progress(clock, whole)),
            unstored: Vec::new(),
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
        let mut journal = self.outbox.progress_log.take();
        let written = self.outbox.pack_for_targets().and_then(|packed| {
            match &mut journal {
                Some(journal) => {
                    let is_whole = journal.is_long();
                    journal.write(self.progress_record(is_whole, &packed), is_whole)?;
                }
                None => {
                    self.outbox.touched.clear();
                    self.dropped_names.take_entries(false).for_each(drop);
                }
            }
            if journal.as_ref().is_none_or(|journal| journal.is_immediate()) {
                self.outbox.host.targets().push(packed);
            }
            Ok(())
        });
        self.outbox.progress_log = journal;
        if let Err(error) = &written {
            self.halt(error);
        }
        written
    }

    /// `packed` has the rows for targets that no record has yet.
    pub(super) fn progress_record(&mut self, is_whole: bool, packed: &[Arc<TargetRows>]) -> ProgressRecord {
        let mut touched = std::mem::take(&mut self.outbox.touched);
        let clock_of = |id: &ObjectId| self.queries.all.get(id)?.event_clock.as_ref();
        touched
            .extend(self.in_event_time.iter().filter(|id| clock_of(id).is_some_and(|own| own.has_unlogged(self.time))));
        let ids = if is_whole { self.queries.all.keys().copied().collect() } else { touched };
        let entries = ids
            .into_iter()
            .filter_map(|id| Some((id, self.queries.all.get_mut(&id)?.take_progress(self.time, is_whole)?)));
        let mut entries: BTreeMap<_, _> = entries.chain(self.dropped_names.take_entries(is_whole)).collect();
        for rows in if is_whole { &self.outbox.unstored } else { packed } {
            let entry = QueryProgress { seq: rows.seq, unstored: vec![rows.clone()], ..QueryProgress::default() };
            entries.entry(rows.counter).or_default().add(rows.counter, entry);
        }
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
