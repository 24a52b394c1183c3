//! The sessions of a node, as other sessions and the server reach them.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use stardb_cluster::Node;
use stardb_functions::locks::Locks;
use stardb_functions::{Activity, Identity, Sessions};
use stardb_query::scan::remote::Cluster;
use stardb_storage::ObjectId;
use stardb_types::{Error, Result};
use tokio_util::sync::CancellationToken;

use crate::Canceller;

/// A session as others reach it.
pub(crate) struct SessionEntry {
    pub activity: Mutex<Activity>,
    /// The key that a cancel request must present.
    pub secret: i32,
    pub canceller: Arc<Canceller>,
    pub ending: CancellationToken,
}

pub struct SessionRegistry {
    entries: Mutex<BTreeMap<i32, Arc<SessionEntry>>>,
    closing: CancellationToken,
    node: Weak<Node>,
    locks: Locks,
    /// Statements that take this long are logged.
    pub(crate) slow: Option<Duration>,
    pub(crate) seconds: Histogram,
    pub(crate) errors: Family<[(&'static str, &'static str); 1], Counter>,
}

impl SessionRegistry {
    pub(crate) fn new(node: Weak<Node>, slow: Option<Duration>) -> Self {
        let seconds = Histogram::new(exponential_buckets(0.000_25, 4.0, 10));
        Self {
            entries: Mutex::default(),
            closing: CancellationToken::new(),
            node,
            locks: Locks::default(),
            slow,
            seconds,
            errors: Family::default(),
        }
    }

    pub(crate) fn add(&self, activity: Activity, canceller: Arc<Canceller>) -> Arc<SessionEntry> {
        let id = activity.identity.process_id;
        let ending = self.closing.child_token();
        let entry =
            Arc::new(SessionEntry { activity: Mutex::new(activity), secret: rand::random(), canceller, ending });
        self.entries.lock().insert(id, entry.clone());
        entry
    }

    pub(crate) fn remove(&self, process_id: i32) {
        self.entries.lock().remove(&process_id);
        self.locks.release(process_id, |_| true);
    }

    fn find(&self, process_id: i32) -> Option<Arc<SessionEntry>> {
        self.entries.lock().get(&process_id).cloned()
    }

    pub fn count(&self) -> usize {
        self.entries.lock().len()
    }

    /// Cancels a session's statement for someone who knows its secret.
    pub fn cancel_with(&self, process_id: i32, secret: i32) {
        if let Some(entry) = self.find(process_id).filter(|entry| entry.secret == secret) {
            entry.canceller.cancel();
        }
    }

    /// Tells every session to end, and any later one too.
    pub fn close(&self) {
        self.closing.cancel();
        self.entries.lock().values().for_each(|entry| entry.canceller.cancel());
    }
}

/// Releases the locks of a session's transaction when that ends.
pub(crate) struct TransactionLocks(pub Arc<SessionRegistry>, pub i32);

impl Drop for TransactionLocks {
    fn drop(&mut self) {
        self.0.locks.release(self.1, |mode| mode.ends_with_transaction);
    }
}

impl Sessions for SessionRegistry {
    fn locks(&self) -> &Locks {
        &self.locks
    }

    fn is_alone(&self) -> bool {
        self.node.upgrade().is_some_and(|node| node.is_alone())
    }

    fn draw(&self, sequence: ObjectId) -> Result<u64> {
        self.node.upgrade().ok_or_else(Error::terminated)?.draw(sequence, 1)
    }

    fn activities(&self) -> Vec<Activity> {
        self.entries.lock().values().map(|entry| entry.activity.lock().clone()).collect()
    }

    fn identity(&self, process_id: i32) -> Option<Arc<Identity>> {
        Some(self.find(process_id)?.activity.lock().identity.clone())
    }

    fn cancel(&self, process_id: i32) {
        if let Some(entry) = self.find(process_id) {
            entry.canceller.cancel();
        }
    }

    fn terminate(&self, process_id: i32) {
        if let Some(entry) = self.find(process_id) {
            entry.ending.cancel();
            entry.canceller.cancel();
        }
    }
}
