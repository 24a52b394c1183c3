//! Refreshes continuous queries when they fall due, and sends their results.
//!
//! Under the real clock each query has a task that sleeps until its next instant. Under the manual
//! one, setting the clock refreshes them all. Either way only the last due instant is run.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use stardb_planner::continuous::{Answer, ContinuousQuery, Refresh, Results};
use stardb_planner::{Env, Error, Parameters, Result};
use stardb_storage::{Change, Micros, ObjectId, QueryDefinition, Relation, Snapshot};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::{Node, Notification};

/// How many values of `seq` one commit reserves.
const SEQ_BLOCK: u64 = 1000;
/// A sleep is cut into these, so that a step of the system's clock is noticed.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// Where a query's results go.
pub(crate) enum Audience {
    /// The channel of a query in the catalog.
    Everyone,
    /// The channel of one session's bare query.
    Session,
    /// A COPY. The sender is dropped if the reader falls behind.
    Pipe(Mutex<Option<mpsc::Sender<Arc<Refresh>>>>),
}

struct Running {
    query: ContinuousQuery,
    audience: Audience,
    latest: Mutex<Option<Arc<Refresh>>>,
    /// Whether the transaction that made it has committed.
    started: AtomicBool,
    /// Held during a refresh.
    turn: tokio::sync::Mutex<()>,
    stop: CancellationToken,
}

#[derive(Default)]
pub(crate) struct Queries(Mutex<BTreeMap<ObjectId, Arc<Running>>>);

impl Results for Queries {
    fn latest(&self, query: ObjectId) -> Option<Arc<Refresh>> {
        self.get(query)?.latest.lock().clone()
    }
}

impl Queries {
    fn get(&self, id: ObjectId) -> Option<Arc<Running>> {
        self.0.lock().get(&id).cloned()
    }

    fn remove(&self, id: ObjectId) {
        if let Some(running) = self.0.lock().remove(&id) {
            running.stop.cancel();
        }
    }
}

/// Keeps a query known to the node. Dropping it ends the query, unless that is in the catalog.
pub(crate) struct Registration {
    node: Arc<Node>,
    running: Arc<Running>,
}

impl Registration {
    pub fn name(&self) -> &str {
        &self.running.query.definition.name
    }

    /// Starts the refreshes. A query in the catalog also sends its first result.
    pub fn start(&self) {
        let running = &self.running;
        if let (Audience::Everyone, Some(first)) = (&running.audience, running.latest.lock().clone()) {
            self.node.send(running, first);
        }
        running.started.store(true, Ordering::Release);
        if !self.node.database.clock().is_manual() {
            tokio::spawn(keep_refreshing(Arc::downgrade(&self.node), running.clone()));
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if !(matches!(self.running.audience, Audience::Everyone) && self.running.started.load(Ordering::Acquire)) {
            self.node.queries.remove(self.running.query.definition.id);
        }
    }
}

async fn keep_refreshing(node: Weak<Node>, running: Arc<Running>) {
    while let Some(node) = node.upgrade() {
        let instant = node.refresh(&running).await;
        let wait = Duration::from_micros(running.query.next_instant(instant).saturating_sub(node.now()).max(0) as u64);
        drop(node);
        if running.stop.run_until_cancelled(tokio::time::sleep(wait.min(LONGEST_SLEEP))).await.is_none() {
            return;
        }
    }
}

/// The catalog's definition of a query, unless it has been dropped.
fn stored<'a>(snapshot: &'a Snapshot, query: &QueryDefinition) -> Option<&'a QueryDefinition> {
    match snapshot.relation(&query.name) {
        Some(Relation::Query(found)) if found.id == query.id => Some(found),
        _ => None,
    }
}

impl Node {
    /// Makes a query's first result readable. It is not refreshed until it is started.
    pub(crate) fn register(
        self: &Arc<Self>,
        definition: Arc<QueryDefinition>,
        parameters: Parameters,
        first: Option<Arc<Answer>>,
        audience: Audience,
    ) -> Result<Registration> {
        let first = first.map(|answer| {
            Arc::new(Refresh {
                seq: 1,
                instant: definition.created,
                lag: self.now() - definition.created,
                answer: Ok(answer),
            })
        });
        let running = Arc::new(Running {
            query: ContinuousQuery::new(definition, parameters)?,
            audience,
            latest: Mutex::new(first),
            started: AtomicBool::new(false),
            turn: tokio::sync::Mutex::default(),
            stop: CancellationToken::new(),
        });
        self.queries.0.lock().insert(running.query.definition.id, running.clone());
        Ok(Registration { node: self.clone(), running })
    }

    pub(crate) async fn resume_queries(self: &Arc<Self>) -> Result<()> {
        for definition in self.database.snapshot().queries() {
            self.register(definition.clone(), Parameters::default(), None, Audience::Everyone)?.start();
        }
        self.refresh_all().await;
        Ok(())
    }

    /// Ends the queries that are no longer in the catalog.
    pub(crate) fn end_dropped_queries(&self) {
        let is_named = |running: &Arc<Running>| matches!(running.audience, Audience::Everyone);
        let named: Vec<_> = self.started_queries().into_iter().filter(is_named).collect();
        let snapshot = self.database.snapshot();
        for running in named.iter().filter(|running| stored(&snapshot, &running.query.definition).is_none()) {
            self.queries.remove(running.query.definition.id);
        }
    }

    fn started_queries(&self) -> Vec<Arc<Running>> {
        self.queries.0.lock().values().filter(|running| running.started.load(Ordering::Acquire)).cloned().collect()
    }

    pub(crate) async fn refresh_all(&self) {
        for running in self.started_queries() {
            self.refresh(&running).await;
        }
    }

    /// Refreshes a query if it is due, and returns the instant that it is now at.
    async fn refresh(&self, running: &Running) -> Micros {
        let _turn = running.turn.lock().await;
        let (definition, latest) = (&running.query.definition, running.latest.lock().clone());
        let (instant, snapshot) = (running.query.last_instant(self.now()), self.database.snapshot());
        if latest.as_ref().is_some_and(|latest| latest.instant >= instant) {
            return instant;
        }
        for read in definition.reads.values().filter_map(|id| self.queries.get(*id)) {
            Box::pin(self.refresh(&read)).await;
        }
        let seq = latest.map_or(definition.reserved_seq, |latest| latest.seq) + 1;
        let reserved = match (&running.audience, stored(&snapshot, definition)) {
            (Audience::Everyone, None) => return instant,
            (Audience::Everyone, Some(stored)) if seq > stored.reserved_seq => {
                self.commit_change(Change::ReserveSeq {
                    name: definition.name.clone(),
                    id: definition.id,
                    seq: seq + SEQ_BLOCK,
                })
                .await
            }
            _ => Ok(()),
        };
        let env = Env {
            results: self.queries.clone(),
            cancel: running.stop.clone(),
            ..running.query.env(self.runtime.clone(), snapshot, instant)
        };
        let answer = match reserved {
            Ok(()) => AssertUnwindSafe(running.query.evaluate(env))
                .catch_unwind()
                .await
                .unwrap_or_else(|_| Err(Error::internal("the refresh panicked"))),
            Err(error) => Err(error),
        };
        if running.stop.is_cancelled()
            || matches!(running.audience, Audience::Everyone) && stored(&self.database.snapshot(), definition).is_none()
        {
            return instant;
        }
        if let Err(error) = &answer {
            tracing::warn!(query = definition.name, %error, "a refresh failed");
        }
        let refresh = Arc::new(Refresh { seq, instant, lag: self.now() - instant, answer });
        *running.latest.lock() = Some(refresh.clone());
        self.send(running, refresh);
        instant
    }

    fn send(&self, running: &Running, refresh: Arc<Refresh>) {
        let channel = &running.query.definition.name;
        match &running.audience {
            Audience::Pipe(sender) => _ = sender.lock().take_if(|sender| sender.try_send(refresh).is_err()),
            _ if self.channels.has_listeners(channel) => {
                let payloads = refresh.payloads(channel).into_iter();
                self.channels.send(payloads.map(|payload| Notification {
                    process_id: 0,
                    channel: channel.clone(),
                    payload,
                }));
            }
            _ => {}
        }
    }
}
