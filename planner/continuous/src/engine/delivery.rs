//! From messages to listeners. A message of an Istream or a Dstream is in the journal before it is
//! sent, on one page with the point that the queries have reached and with what they still owe. So a
//! restart goes on from there, and no row is lost or doubled.

use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use stardb_functions::accuracy::Method;
use stardb_query::results::Message;
use stardb_storage::{BackpressurePermit, Commit, CommitNumber, Journal, Micros, ObjectId, QueryDefinition, Snapshot};
use stardb_types::{Error, Result};

use super::running::{Body, RunningQuery};
use super::{Engine, NeededStreams, RefreshJob};
use crate::approximate::ErrorBound;
use crate::program::sink::Content;
use crate::progress::{ProgressRecord, QueryProgress};
use crate::{Program, payload};

/// How many values of an Rstream's `seq` one page reserves.
const SEQ_BLOCK: u64 = 1000;
/// Messages are sent, and changes are written, at the latest when this much has gathered.
const OUTBOX_BYTES: usize = 8 << 20;
/// And when a message has waited this long for the commits after its own.
const OUTBOX_TIME: Duration = Duration::from_millis(20);

/// What the engine needs of its caller.
pub trait Host: Send + Sync {
    fn now(&self) -> Micros;

    fn has_manual_clock(&self) -> bool;
    fn has_listeners(&self, channel: &str) -> bool;
    fn for_each_channel(&self, visit: &mut dyn FnMut(&str));
    /// The message of a named query is for listeners on all nodes.
    fn send(&self, query: &Arc<QueryDefinition>, message: &Arc<Message>, is_named: bool);
    /// The present snapshot with the rows that are needed, if it may have lacked some.
    fn supply(&self, add_needs: &dyn Fn(&mut NeededStreams)) -> Result<Option<Arc<Snapshot>>>;
    /// The plan of a query that has just been committed, if its creator has left it.
    fn prepared(&self, query: ObjectId) -> Option<Arc<Program>>;
    /// Runs a job, and then passes its outcome to [`Engine::finish`].
    fn start(&self, job: RefreshJob);

    /// Holds back the writers for a commit that a lane has yet to follow, unless the pages do that.
    fn hold_back(&self, commit: &Commit, is_read: &dyn Fn(ObjectId) -> bool) -> Option<BackpressurePermit>;

    /// Says that the engine is late for the queries of certain relations, or of none in particular.
    fn blame(&self, relations: &[ObjectId]);

    /// Whether a query has not been dropped, by a commit that the engine may have yet to reach.
    fn is_wanted(&self, query: ObjectId) -> bool;

    /// Has the engine called soon, from another thread.
    fn wake(&self);
}

/// Where the pages go: a node's own journal, or a cluster's log.
pub trait ProgressLog: Send {
    /// Whether the next page should be a whole one.
    fn is_long(&self) -> bool;
    /// No message that follows is heard before the page is durable.
    fn write(&mut self, page: ProgressRecord, is_whole: bool) -> Result<()>;
}

impl ProgressLog for Journal {
    fn is_long(&self) -> bool {
        Journal::is_long(self)
    }

    fn write(&mut self, page: ProgressRecord, is_whole: bool) -> Result<()> {
        let record = page.encode()?;
        Ok(if is_whole { self.replace(&record) } else { self.append(&record) }?)
    }
}

/// Where a query's messages go.
pub enum Audience {
    /// The channel of a query in the catalog.
    Everyone,
    /// The channel of one session's bare query.
    Session,
    /// A COPY, which takes the rows led by `seq` and the instant.
    Pipe(Box<dyn FnMut(Result<Vec<RecordBatch>>) + Send>),
}

pub(super) struct Outbox {
    pub host: Arc<dyn Host>,
    pub journal: Option<Box<dyn ProgressLog>>,
    /// Why the journal cannot be written, after which no named query runs.
    pub failure: Option<Error>,
    /// Each message, and whether its query is a named one.
    messages: Vec<(Arc<QueryDefinition>, Arc<Message>, bool)>,
    bytes: usize,
    waiting_since: Instant,
    /// What the lanes have for the next page.
    pub carried: ProgressRecord,
    /// The checkpoints that wait until every query has recorded a commit.
    pub flushes: Vec<(CommitNumber, mpsc::Sender<()>)>,
    /// The queries that may have something for the journal, and whether that cannot wait.
    pub touched: BTreeSet<ObjectId>,
    pub is_urgent: bool,
    /// The highest `seq` of any Rstream, and the highest that the journal allows.
    pub highest_seq: u64,
    reserved_seq: u64,
}

impl Outbox {
    pub fn new(host: Arc<dyn Host>, journal: Option<Box<dyn ProgressLog>>, reserved_seq: u64) -> Self {
        let (failure, outbox, touched) = Default::default();
        Self {
            host,
            journal,
            failure,
            messages: outbox,
            bytes: 0,
            waiting_since: Instant::now(),
            carried: ProgressRecord::default(),
            flushes: Vec::new(),
            touched,
            is_urgent: false,
            highest_seq: 0,
            reserved_seq,
        }
    }

    pub fn waiting(&self) -> usize {
        self.messages.len()
    }

    /// Takes back all but so many messages.
    pub fn take_back(&mut self, kept: usize) {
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

    /// Gives a query its next message.
    pub fn emit(&mut self, standing: &mut RunningQuery, time: Micros, content: Content) {
        standing.seq += 1;
        standing.instant = time;
        self.repeat(standing, content);
    }

    /// Sends the message that has a query's present `seq`.
    pub fn repeat(&mut self, standing: &mut RunningQuery, content: Content) {
        let (is_kept, definition) =
            (standing.is_named() && !standing.sends_results(), standing.program.definition.clone());
        if standing.is_named() && standing.sends_results() {
            self.highest_seq = self.highest_seq.max(standing.seq);
        }
        let answer = match content {
            Content::Unheard => return,
            Content::Rows(answer) => Ok(answer),
            Content::Error(error) => Err(error),
        };
        if let Audience::Pipe(pipe) = &mut standing.audience {
            return pipe(answer.and_then(|answer| crate::payload::led_rows(&answer, standing.seq, standing.instant)));
        }
        let message = Arc::new(standing.message(answer));
        if is_kept {
            standing.history.push(message.clone());
            standing
                .history
                .trim(standing.instant.saturating_sub(definition.limits.history), definition.limits.history_size);
            standing.history.unlogged.extend(self.journal.is_some().then(|| message.clone()));
            self.touched.insert(definition.id);
            self.is_urgent = true;
        }
        self.put(definition, message, standing.is_named());
    }
}

impl RunningQuery {
    /// The message with the query's present `seq` and instant.
    pub fn message(&mut self, answer: Result<Arc<stardb_query::results::QueryResult>>) -> Message {
        let (definition, stamp) = (&self.program.definition, (self.seq, self.instant));
        let message = answer.and_then(|answer| {
            let is_latest = matches!(&self.latest, Some(Ok(latest)) if Arc::ptr_eq(latest, &answer));
            let runs = match self.packed.take_if(|_| is_latest) {
                Some(runs) => runs,
                None => payload::pack(&definition.name, &definition.columns, &answer)?,
            };
            let message =
                payload::of_rows(&definition.name, stamp, self.program.operator, answer.accuracy.as_ref(), &runs);
            if is_latest {
                self.packed = Some(runs);
            }
            Ok(message)
        });
        message.unwrap_or_else(|error| payload::of_error(&definition.name, stamp, &error))
    }

    fn unlogged_bytes(&self) -> usize {
        let pending = if let Body::Operators(sink) = &self.body { sink.pending.unlogged_bytes() } else { 0 };
        pending + self.published.as_ref().map_or(0, |published| published.rows.unlogged_bytes())
    }

    /// What the journal has yet to hear of it, or all that it must hold.
    pub fn entry(&mut self, whole: bool) -> Option<QueryProgress> {
        if !self.is_named() || self.sends_results() && self.published.is_none() && !self.program.has_now {
            return None;
        }
        let has_changes = !self.sends_results();
        let (clears_pending, pending) = match &mut self.body {
            Body::Operators(sink) => sink.pending.take_unlogged(whole && has_changes),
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
    /// Tells a query's sink how far its operators' result may be from the exact one.
    pub(super) fn update_error_bound(&mut self, standing: &mut RunningQuery) -> Result<()> {
        if let (Body::Operators(sink), Some(_)) = (&mut standing.body, standing.program.definition.limits.tolerance) {
            let shortened = standing.program.window.map(|window| {
                let mut doubt = ErrorBound::of(Method::ShorterWindow, 0.0);
                doubt.accuracy.window = Some(window);
                doubt
            });
            let own = self.graph(standing.program.period.is_some()).doubt(&sink.attachment)?;
            sink.set_doubt(own.into_iter().chain(shortened).reduce(ErrorBound::then));
        }
        Ok(())
    }

    /// Ends a sink's instant if asked, and gives its query the messages.
    pub(super) fn drain_sink(&mut self, standing: &mut RunningQuery, ends_instant: bool) -> Result<()> {
        let is_heard = standing.sends_results() && standing.is_heard(&*self.outbox.host);
        self.update_error_bound(standing)?;
        let Body::Operators(sink) = &mut standing.body else { return Ok(()) };
        if ends_instant {
            sink.is_heard = is_heard;
            sink.finish(self.time)?;
        }
        let messages = sink.take_messages(self.time)?;
        if std::mem::take(&mut sink.has_changed) {
            standing.set_latest(None);
        }
        self.outbox.touched.insert(standing.program.definition.id);
        messages.into_iter().for_each(|(time, content)| self.outbox.emit(standing, time, content));
        Ok(())
    }

    /// Sends the messages that wait, once the journal has what it must.
    pub fn flush(&mut self) {
        self.stop_failed();
        self.collect();
        // No page can say where the queries are while some have yet to start again.
        if self.unstarted.is_some() {
            return;
        }
        let oldest = (!self.outbox.flushes.is_empty()).then(|| self.points().commit);
        let flushes: Vec<_> = self.outbox.flushes.extract_if(.., |(commit, _)| Some(*commit) <= oldest).collect();
        let is_due = self.outbox.is_urgent || self.outbox.highest_seq > self.outbox.reserved_seq || !flushes.is_empty();
        if !is_due || self.record().is_ok() {
            self.outbox
                .messages
                .drain(..)
                .for_each(|(query, message, is_named)| self.outbox.host.send(&query, &message, is_named));
            self.outbox.bytes = 0;
            flushes.into_iter().for_each(|(_, done)| _ = done.send(()));
        }
    }

    /// Whether so much waits for the journal that it should not wait for a message.
    pub(super) fn has_much_unlogged(&self) -> bool {
        let touched = self.outbox.touched.iter().filter_map(|id| self.queries.all.get(id));
        touched.map(|standing| standing.unlogged_bytes()).sum::<usize>() >= OUTBOX_BYTES
    }

    /// Writes a page for the present point.
    pub fn record(&mut self) -> Result<()> {
        self.outbox.failure.clone().map_or(Ok(()), Err)?;
        if self.unstarted.is_some() {
            return Ok(());
        }
        if self.outbox.journal.is_some() {
            self.catch_up_periodic();
            self.stop_failed();
            self.collect();
        }
        if self.outbox.highest_seq > self.outbox.reserved_seq {
            self.outbox.reserved_seq = self.outbox.highest_seq + SEQ_BLOCK;
        }
        self.outbox.is_urgent = false;
        let Some(mut journal) = self.outbox.journal.take() else {
            self.outbox.touched.clear();
            return Ok(());
        };
        let is_whole = journal.is_long();
        let written = journal.write(self.progress_record(is_whole), is_whole);
        self.outbox.journal = Some(journal);
        written.inspect_err(|error| self.halt(error))
    }

    pub(super) fn progress_record(&mut self, is_whole: bool) -> ProgressRecord {
        let touched = std::mem::take(&mut self.outbox.touched);
        let ids = if is_whole { self.queries.all.keys().copied().collect() } else { touched };
        let entries = ids.into_iter().filter_map(|id| Some((id, self.queries.all.get_mut(&id)?.entry(is_whole)?)));
        let entries = entries.collect();
        let carried = std::mem::take(&mut self.outbox.carried);
        let mut page = if is_whole { self.sum_of_lanes() } else { carried };
        page.add(ProgressRecord { highest_seq: self.outbox.reserved_seq, entries, ..self.points() });
        page
    }

    /// Stops the named queries, and takes back their messages that are not in the journal. A restart
    /// goes on from the last page.
    fn halt(&mut self, error: &Error) {
        tracing::error!(%error, "the journal of the continuous queries cannot be written");
        self.outbox.failure = Some(error.clone());
        self.rejoin(|_| true);
        for (query, message, _) in std::mem::take(&mut self.outbox.messages) {
            match self.queries.all.get_mut(&query.id).filter(|standing| standing.is_named()) {
                Some(standing) => {
                    standing.history.messages.retain(|kept| kept.seq < message.seq);
                    standing.seq = standing.seq.min(message.seq - 1);
                }
                None => self.outbox.host.send(&query, &message, false),
            }
        }
        for id in self.names.values().copied().collect::<Vec<_>>() {
            self.with_query(id, |engine, standing| {
                engine.disconnect(standing);
                standing.set_latest(Some(Err(error.clone())));
                // It has the `seq` of the message before it, which a restart will go on from.
                let message = standing.message(Err(error.clone()));
                engine.outbox.host.send(&standing.program.definition, &Arc::new(message), true);
                Ok(())
            });
        }
    }
}
