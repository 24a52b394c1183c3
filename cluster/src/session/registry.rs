//! The sessions of a node: what each is doing, how long their statements take, and how to stop them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use stardb_planner::{Activity, Identity, Sessions};
use tokio_util::sync::CancellationToken;

use super::{Canceller, Session, Status};

/// So much of a statement is shown and logged.
const SHOWN_BYTES: usize = 1024;

/// A session as others reach it.
pub(super) struct Entry {
    activity: Mutex<Activity>,
    /// What a request to cancel must know.
    secret: i32,
    canceller: Arc<Canceller>,
    ending: CancellationToken,
}

pub struct Registry {
    entries: Mutex<BTreeMap<i32, Arc<Entry>>>,
    closing: CancellationToken,
    /// Statements that take this long are logged.
    slow: Option<Duration>,
    pub(crate) seconds: Histogram,
    pub(crate) errors: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Registry {
    pub(crate) fn new(slow: Option<Duration>) -> Self {
        let seconds = Histogram::new(exponential_buckets(0.000_25, 4.0, 10));
        Self { entries: Mutex::default(), closing: CancellationToken::new(), slow, seconds, errors: Family::default() }
    }

    pub(super) fn add(&self, activity: Activity, canceller: Arc<Canceller>) -> Arc<Entry> {
        let (id, ending) = (activity.identity.process_id, self.closing.child_token());
        let entry = Arc::new(Entry { activity: Mutex::new(activity), secret: rand::random(), canceller, ending });
        self.entries.lock().insert(id, entry.clone());
        entry
    }

    pub(super) fn remove(&self, process_id: i32) {
        self.entries.lock().remove(&process_id);
    }

    fn find(&self, process_id: i32) -> Option<Arc<Entry>> {
        self.entries.lock().get(&process_id).cloned()
    }

    pub fn count(&self) -> usize {
        self.entries.lock().len()
    }

    /// Cancels a session's statement for someone who knows its secret.
    pub fn cancel_with(&self, process_id: i32, secret: i32) {
        self.find(process_id).filter(|entry| entry.secret == secret).inspect(|entry| entry.canceller.cancel());
    }

    /// Tells every session to end, and any later one too.
    pub fn close(&self) {
        self.closing.cancel();
        self.entries.lock().values().for_each(|entry| entry.canceller.cancel());
    }
}

impl Sessions for Registry {
    fn activities(&self) -> Vec<Activity> {
        self.entries.lock().values().map(|entry| entry.activity.lock().clone()).collect()
    }

    fn identity(&self, process_id: i32) -> Option<Arc<Identity>> {
        Some(self.find(process_id)?.activity.lock().identity.clone())
    }

    fn cancel(&self, process_id: i32) {
        self.find(process_id).inspect(|entry| entry.canceller.cancel());
    }

    fn terminate(&self, process_id: i32) {
        if let Some(entry) = self.find(process_id) {
            entry.ending.cancel();
            entry.canceller.cancel();
        }
    }
}

/// The start of a statement, up to any place where a password may follow.
fn shown(sql: &str) -> &str {
    const WORD: &[u8] = b"password";
    let sql = &sql[..sql.floor_char_boundary(SHOWN_BYTES)];
    let secret = sql.as_bytes().windows(WORD.len()).position(|word| word.eq_ignore_ascii_case(WORD));
    secret.map_or(sql, |start| &sql[..start + WORD.len()])
}

/// What is kept of a prepared statement's text.
pub struct Text {
    pub(super) shown: String,
    pub(super) bytes: usize,
}

impl Text {
    pub fn of(sql: &str) -> Self {
        Self { shown: shown(sql).to_owned(), bytes: sql.len() }
    }
}

impl Session {
    pub fn secret(&self) -> i32 {
        self.entry.secret
    }

    /// Is cancelled when the session is to end.
    pub fn ending(&self) -> &CancellationToken {
        &self.entry.ending
    }

    /// Notes that it starts on some SQL.
    pub fn begin_work(&mut self, sql: &str) {
        self.end_work();
        let (now, mut activity) = (self.node.now(), self.entry.activity.lock());
        shown(sql).clone_into(&mut activity.statement);
        (activity.state, activity.state_change, activity.statement_start) = ("active", now, Some(now));
        activity.transaction_start = Some(self.transaction.as_ref().map_or(now, |open| open.started));
        (self.working_since, self.working_bytes) = (Some(Instant::now()), sql.len());
    }

    pub(super) fn text_at_work(&self) -> Text {
        Text { shown: self.entry.activity.lock().statement.clone(), bytes: self.working_bytes }
    }

    /// Notes that it has done what it was asked.
    pub fn end_work(&mut self) {
        let (registry, mut activity) = (&self.node.sessions, self.entry.activity.lock());
        activity.state = match self.status() {
            Status::Idle => "idle",
            Status::InTransaction => "idle in transaction",
            Status::Failed => "idle in transaction (aborted)",
        };
        activity.transaction_start = self.transaction.as_ref().map(|open| open.started);
        let Some(taken) = self.working_since.map(|since| since.elapsed()) else { return };
        activity.state_change = self.node.now();
        self.settings().get("application_name").unwrap_or_default().clone_into(&mut activity.application);
        registry.seconds.observe(taken.as_secs_f64());
        let slow = registry.slow.filter(|slow| taken >= *slow).map(|_| activity.statement.clone());
        drop(activity);
        self.working_since = None;
        if let Some(sql) = slow {
            let (ms, user, pid) = (taken.as_millis(), &self.identity.user, self.identity.process_id);
            tracing::warn!(ms, ?user, pid, ?sql, "a statement was slow");
        }
    }
}
