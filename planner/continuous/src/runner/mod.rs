//! The engines of one node, and their threads.
//!
//! A lone node has one engine for all its queries. A member of a cluster has one for its sessions' bare queries, and
//! another while it is the owner of the named ones. Each follows the change feed through a [`CommitSource`].

mod host;
mod source;
mod thread;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use stardb_query::Runtime;
use stardb_query::results::{Message, QueryReport, QueryResult, RunningQueries};
use stardb_storage::{Database, FeedCursor, ObjectId, Resumed, Snapshot};
use stardb_types::{Error, Result};
use tokio::runtime::Handle;

use self::host::NodeServices;
use self::source::LocalSource;
pub use self::source::{CommitSource, Listeners};
use self::thread::Runners;
pub use self::thread::{BareQuery, Runner};
use crate::engine::{Engine, NamedQueries, ProgressLog};
use crate::program::Program;
use crate::progress::ProgressRecord;
use crate::target::TargetQueue;

pub struct Engines {
    node: Arc<NodeServices>,
    runners: Arc<Runners>,
    /// The runner of the named queries, if they run on this node.
    named: Mutex<Option<Arc<Runner>>>,
    has_started: OnceLock<()>,
}

impl Engines {
    /// Each engine may hold `memory` bytes.
    pub fn new(
        database: Arc<Database>,
        runtime: Arc<Runtime>,
        listeners: Arc<dyn Listeners>,
        memory: usize,
    ) -> Arc<Self> {
        let node = NodeServices {
            database,
            runtime,
            listeners,
            memory,
            tasks: Handle::current(),
            prepared: Mutex::default(),
            bare: Mutex::default(),
            targets: Arc::default(),
        };
        Arc::new(Self {
            node: Arc::new(node),
            runners: Arc::default(),
            named: Mutex::default(),
            has_started: OnceLock::new(),
        })
    }

    /// Starts a lone node's stored queries, and follows the commits that they had not finished.
    pub fn start_lone(self: &Arc<Self>, cursor: FeedCursor, resumed: Resumed) -> Result<()> {
        let Resumed { snapshot, journal, records } = resumed;
        let database = self.node.database.clone();
        let progress = ProgressRecord::sum_of(records)?;
        database.clock().advance_to(progress.furthest().time);
        let unfinished = database.events_until_now(&cursor);
        let source = LocalSource { database, cursor, listeners: self.node.listeners.clone() };
        let node = self.node.clone();
        let runner = Runner::start(&self.node, &self.runners, self.clone(), Arc::new(source), move |host| {
            let log = journal.map(|journal| Box::new(journal) as Box<dyn ProgressLog>);
            let named = Some(NamedQueries { progress, log, assignment: None });
            let saved = saved_synopses(&node.database);
            let mut engine = Engine::resume(
                node.runtime.clone(),
                node.memory,
                host,
                snapshot,
                named,
                saved,
                Some(node.tasks.clone()),
            );
            engine.follow(unfinished);
            engine
        })?;
        self.replace_named(Some(runner));
        Ok(())
    }

    /// Starts an engine at a snapshot. Given `named`, the engine runs the named queries, and otherwise bare ones.
    pub fn start(
        self: &Arc<Self>,
        source: Arc<dyn CommitSource>,
        snapshot: Arc<Snapshot>,
        named: Option<NamedQueries>,
    ) -> Result<Arc<Runner>> {
        let node = self.node.clone();
        Runner::start(&self.node, &self.runners, self.clone(), source, move |host| {
            Engine::resume(node.runtime.clone(), node.memory, host, snapshot, named, HashMap::new(), None)
        })
    }

    /// The rows that the queries on this node have for their targets.
    pub fn targets(&self) -> &Arc<TargetQueue> {
        &self.node.targets
    }

    pub fn all(&self) -> Vec<Arc<Runner>> {
        self.runners.all()
    }

    pub fn named(&self) -> Option<Arc<Runner>> {
        self.named.lock().clone()
    }

    /// Sets the runner of the named queries, and returns the previous one.
    pub fn replace_named(&self, runner: Option<Arc<Runner>>) -> Option<Arc<Runner>> {
        std::mem::replace(&mut self.named.lock(), runner)
    }

    /// A lone node's one runner.
    pub fn lone(&self) -> Result<Arc<Runner>> {
        self.named().ok_or_else(|| Error::unavailable("this node is joining a cluster"))
    }

    /// Takes the named queries from a lone node's engine, and returns the progress that another engine resumes from.
    pub fn hand_over(&self) -> Result<ProgressRecord> {
        let lone = self.lone()?;
        self.replace_named(None);
        lone.when_current(|engine| {
            let progress = engine.whole_progress();
            engine.retire();
            progress
        })?
    }

    /// A lone node as of one commit, and all that its named queries need to go on from there.
    pub async fn snapshot_with_progress(&self) -> Result<(Arc<Snapshot>, ProgressRecord)> {
        // This waits for the lanes, so it runs on another thread, where it does not delay a cancel.
        let runner = self.lone()?;
        let take_snapshot =
            move || runner.when_current(|engine| Ok((engine.snapshot().clone(), engine.whole_progress()?)))?;
        self.node.tasks.spawn_blocking(take_snapshot).await.map_err(|_| Error::panicked())?
    }

    /// The reports of the named queries, if they run here and their engine is not busy for long.
    pub fn local_reports(&self) -> Option<Vec<QueryReport>> {
        self.named()?.reports_if_free()
    }

    /// Ends every query on this node.
    pub fn stop(&self, error: &Error) {
        let all = self.runners.take_all();
        let error = error.clone();
        self.replace_named(None);
        self.node.tasks.spawn_blocking(move || all.iter().for_each(|runner| runner.stop(&error)));
    }

    /// Returns once the refreshes that are due have been done on this node.
    pub async fn finish_refreshes(&self) {
        for runner in self.all() {
            _ = runner.finish_refreshes().await;
        }
    }

    /// Returns once a lone node's engine has started, so that a new listener hears nothing from before.
    pub fn wait_until_started(&self) {
        if self.has_started.get().is_none() && !self.node.database.is_replica() {
            if let Some(runner) = self.named() {
                runner.with_engine(|_| ());
            }
            _ = self.has_started.set(());
        }
    }

    /// Brings the named queries up to the latest commit, if they run here. Otherwise they catch up when they are read.
    pub fn catch_up(&self) {
        if let Some(runner) = self.named() {
            _ = runner.when_current(|_| ());
        }
    }

    /// Has a lone node's journal and saved synopses keep nothing that has been deleted.
    pub fn vacuum(&self) -> Result<()> {
        self.lone()?.when_current(Engine::rewrite_progress)??;
        self.save_synopses();
        Ok(())
    }

    pub fn save_synopses(&self) {
        if let Some(runner) = self.named() {
            runner.save_synopses();
        }
    }

    /// Leaves the plan of a named query for the engine, until the guard is dropped.
    pub fn prepare(&self, program: Arc<Program>) -> PreparedProgram {
        let id = program.definition.id;
        self.node.prepared.lock().insert(id, program);
        PreparedProgram { node: self.node.clone(), id }
    }
}

/// The synopses that were saved last, or none if they cannot be read.
fn saved_synopses(database: &Database) -> HashMap<u128, Vec<u8>> {
    let Some(store) = database.synopses() else { return HashMap::new() };
    store.load().unwrap_or_else(|error| {
        tracing::warn!(%error, "the saved synopses cannot be read");
        HashMap::new()
    })
}

/// The running queries of a lone node.
impl RunningQueries for Engines {
    fn latest_result(&self, query: ObjectId) -> Option<Result<Arc<QueryResult>>> {
        self.lone().and_then(|runner| runner.answer(query)).unwrap_or_else(|error| Some(Err(error)))
    }

    fn reports(&self, queries: Option<&[ObjectId]>) -> Result<Vec<QueryReport>> {
        self.lone()?.when_current(|engine| engine.reports(queries))
    }

    fn profile(&self, query: ObjectId) -> Result<Vec<String>> {
        self.lone()?.profile(query)
    }

    fn messages(&self, queries: &[ObjectId], first: u64) -> Result<Vec<(ObjectId, Arc<Message>)>> {
        self.lone()?.messages(queries, first)
    }
}

pub struct PreparedProgram {
    node: Arc<NodeServices>,
    id: ObjectId,
}

impl Drop for PreparedProgram {
    fn drop(&mut self) {
        self.node.prepared.lock().remove(&self.id);
    }
}
