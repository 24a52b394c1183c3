//! The [`Host`] through which an engine uses its node: clock, change feed, listeners and tasks.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use stardb_functions::blocking;
use stardb_query::Runtime;
use stardb_query::results::{Message, NoQueries, QueryResult, RunningQueries};
use stardb_storage::{BackpressurePermit, Commit, Database, Micros, ObjectId, QueryDefinition, Snapshot};
use stardb_types::Result;
use tokio::runtime::Handle;

use super::source::{CommitSource, Listeners};
use crate::engine::{Host, NeededStreams, RefreshJob};
use crate::program::Program;
use crate::target::TargetQueue;

/// The node as all of its engines see it.
pub(super) struct NodeServices {
    pub database: Arc<Database>,
    pub runtime: Arc<Runtime>,
    /// The sessions on this node.
    pub listeners: Arc<dyn Listeners>,
    /// The memory limit of each engine, in bytes.
    pub memory: usize,
    pub tasks: Handle,
    /// The plans of the named queries whose transactions are still open.
    pub prepared: Mutex<HashMap<ObjectId, Arc<Program>>>,
    /// The bare queries that their sessions still want.
    pub bare: Mutex<HashSet<ObjectId>>,
    pub targets: Arc<TargetQueue>,
}

/// Hands an engine the result of a refresh job.
pub(super) type Finish = dyn Fn(RefreshJob, Result<Arc<QueryResult>>) + Send + Sync;

pub(super) struct EngineHost {
    pub node: Arc<NodeServices>,
    /// The results of the named queries on this node.
    pub local_results: Arc<dyn RunningQueries>,
    pub first_source: Arc<dyn CommitSource>,
    /// A lone node's engine gets another source when a cluster grows from the node.
    pub later_source: OnceLock<Arc<dyn CommitSource>>,
    pub finish: Arc<Finish>,
}

impl EngineHost {
    pub fn source(&self) -> &dyn CommitSource {
        &**self.later_source.get().unwrap_or(&self.first_source)
    }

    pub fn results(&self) -> Arc<dyn RunningQueries> {
        self.source().results().unwrap_or_else(|| self.local_results.clone())
    }
}

impl Host for EngineHost {
    fn now(&self) -> Micros {
        self.node.database.clock().now()
    }

    fn has_manual_clock(&self) -> bool {
        self.node.database.clock().is_manual()
    }

    fn has_listeners(&self, channel: &str) -> bool {
        self.source().listeners().has_listeners(channel)
    }

    fn for_each_channel(&self, visit: &mut dyn FnMut(&str)) {
        self.source().listeners().for_each_channel(visit);
    }

    fn hold_back(&self, commit: &Commit, is_read: &dyn Fn(ObjectId) -> bool) -> Option<BackpressurePermit> {
        let database = &self.node.database;
        (!database.is_replica()).then(|| database.feed().hold_back(commit, is_read))
    }

    fn blame(&self, relations: &[ObjectId]) {
        self.node.database.feed().set_slow_relations(relations);
    }

    fn is_wanted(&self, query: ObjectId) -> bool {
        self.node.database.snapshot().with_id(query).is_some() || self.node.bare.lock().contains(&query)
    }

    fn wake(&self) {
        self.source().cursor().wake();
    }

    fn send(&self, query: &Arc<QueryDefinition>, message: &Arc<Message>, is_named: bool) {
        let listeners = if is_named { self.source().listeners() } else { &*self.node.listeners };
        listeners.send_message(&query.name, message);
    }

    fn supply(&self, add_needs: &dyn Fn(&mut NeededStreams)) -> Result<Option<Arc<Snapshot>>> {
        self.source().supply(add_needs)
    }

    fn prepared(&self, query: ObjectId) -> Option<Arc<Program>> {
        self.node.prepared.lock().remove(&query)
    }

    fn run(&self, job: RefreshJob) -> Result<Arc<QueryResult>> {
        let result = blocking(true, || self.node.tasks.block_on(job.run(Arc::new(NoQueries))));
        result.inspect_err(|error| self.source().note_error(error))
    }

    fn targets(&self) -> &TargetQueue {
        &self.node.targets
    }

    fn recorded_seq(&self, name: ObjectId) -> u64 {
        self.source().recorded_seq(name)
    }

    fn start(&self, job: RefreshJob) {
        let finish = self.finish.clone();
        let results = self.results();
        self.node.tasks.spawn(async move {
            let result = job.run(results).await;
            finish(job, result);
        });
    }
}
