//! The queries that are evaluated anew at each refresh. That happens outside the engine, so a slow query holds up no
//! other. A query that is still running at its next instant goes on to the latest instant that is due, and skips
//! others.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::Shared;
use futures::{Future, FutureExt};
use stardb_functions::EvalContext;
use stardb_query::results::{Message, QueryReport, QueryResult, RunningQueries};
use stardb_query::{PlanContext, Runtime};
use stardb_storage::{CommitNumber, Micros, ObjectId, Snapshot};
use stardb_types::{Cause, Error, Result};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Engine;
use super::running::{QueryBody, RunningQuery};
use super::watchdog::{EXPENDABLE_LAG, too_slow};
use crate::Program;

type RefreshResult = Result<Arc<QueryResult>>;
type Promise = Shared<oneshot::Receiver<RefreshResult>>;

struct Running {
    number: (Micros, CommitNumber),
    done: oneshot::Sender<RefreshResult>,
    promise: Promise,
    _cancels: DropGuard,
}

#[derive(Default)]
pub(super) struct Reevaluation {
    running: Option<Running>,
    /// The latest instant that has come while a job was running.
    missed: Option<Micros>,
}

impl Reevaluation {
    /// The instant whose result is being computed.
    pub fn running_instant(&self) -> Option<Micros> {
        Some(self.running.as_ref()?.number.0)
    }
}

/// One refresh of a re-evaluated query.
pub struct RefreshJob {
    program: Arc<Program>,
    runtime: Arc<Runtime>,
    snapshot: Arc<Snapshot>,
    instant: Micros,
    /// The commit after which `[NOW]` windows start. The refresh after a restart leaves their rows to the next instant.
    since: Option<CommitNumber>,
    /// The results of the queries that this query reads.
    inputs: Vec<(ObjectId, Promise)>,
    cancel: CancellationToken,
    /// How long the job may take, if the query is a read-only user's.
    timeout: Option<Duration>,
}

/// Gives the results that were current at a job's instant.
struct AtInstant(Vec<(ObjectId, RefreshResult)>, Arc<dyn RunningQueries>);

impl RunningQueries for AtInstant {
    fn latest_result(&self, query: ObjectId) -> Option<RefreshResult> {
        self.0.iter().find(|(id, _)| *id == query).map(|(_, answer)| answer.clone())
    }

    fn reports(&self, queries: Option<&[ObjectId]>) -> Result<Vec<QueryReport>> {
        self.1.reports(queries)
    }

    fn messages(&self, queries: &[ObjectId], first: u64) -> Result<Vec<(ObjectId, Arc<Message>)>> {
        self.1.messages(queries, first)
    }
}

impl RefreshJob {
    pub async fn run(&self, results: Arc<dyn RunningQueries>) -> RefreshResult {
        let mut inputs = Vec::new();
        for (id, promise) in &self.inputs {
            inputs.push((*id, promise.clone().await.unwrap_or_else(|_| Err(Error::cancelled()))));
        }
        let eval = EvalContext::new(self.runtime.memory.clone(), self.snapshot.clone(), Arc::default(), self.instant);
        let eval = EvalContext { cancel: self.cancel.clone(), ..eval };
        let context = PlanContext {
            results: Arc::new(AtInstant(inputs, results)),
            ..PlanContext::new(self.runtime.clone(), eval)
        };
        let work = AssertUnwindSafe(self.program.evaluate(&context, self.instant, self.since)).catch_unwind();
        let answer = match self.timeout {
            Some(timeout) => tokio::time::timeout(timeout, work).await.map_err(|_| too_slow())?,
            None => work.await,
        };
        answer.unwrap_or_else(|_| Err(Error::internal("the refresh panicked")))
    }
}

impl Engine {
    pub(super) fn reevaluate(&mut self, query: &mut RunningQuery, instant: Micros) -> Result<()> {
        let QueryBody::Reevaluated(state) = &mut query.body else { return Ok(()) };
        if state.running.is_some() {
            state.missed = Some(instant);
            return Ok(());
        }
        let inputs = query.program.definition.reads.iter().filter_map(|read| {
            let promise = self.promise_of(read.id).or_else(|| {
                let (done, promise) = oneshot::channel();
                _ = done.send(self.answer(read.id)?);
                Some(promise.shared())
            });
            Some((read.id, promise?))
        });
        let inputs = inputs.collect();
        let cancel = CancellationToken::new();
        let (done, promise) = oneshot::channel();
        let number = (instant, self.snapshot.commit);
        state.running =
            Some(Running { number, done, promise: promise.shared(), _cancels: cancel.clone().drop_guard() });
        let program = query.program.clone();
        let runtime = self.runtime.clone();
        let snapshot = self.snapshot.clone();
        let since = (instant > query.instant || query.latest.is_some()).then_some(query.refreshed);
        let period = Duration::from_micros(query.program.period.unwrap_or_default() as u64);
        let timeout = query.is_expendable.then(|| period + EXPENDABLE_LAG);
        self.outbox.host.start(RefreshJob { program, runtime, snapshot, instant, since, inputs, cancel, timeout });
        Ok(())
    }

    /// A job that reads no other query's result, for [`Host::run`](super::Host::run).
    pub(super) fn job_at(&self, program: &Arc<Program>, snapshot: Arc<Snapshot>, instant: Micros) -> RefreshJob {
        RefreshJob {
            program: program.clone(),
            runtime: self.runtime.clone(),
            snapshot,
            instant,
            since: None,
            inputs: Vec::new(),
            cancel: CancellationToken::new(),
            timeout: None,
        }
    }

    fn promise_of(&self, id: ObjectId) -> Option<Promise> {
        let QueryBody::Reevaluated(state) = &self.queries.all.get(&id)?.body else { return None };
        Some(state.running.as_ref()?.promise.clone())
    }

    /// Resolves when the jobs that are running now have been finished, unless there are none.
    pub fn running_jobs(&self) -> Option<impl Future<Output = ()> + use<>> {
        let visited = self.periods.values().flat_map(|period| &period.visited);
        let promises: Vec<_> = visited.filter_map(|id| self.promise_of(*id)).collect();
        (!promises.is_empty()).then(|| futures::future::join_all(promises).map(drop))
    }

    /// Whether any query is still at its first evaluation.
    pub fn lacks_results(&self) -> bool {
        let mut visited =
            self.periods.values().flat_map(|period| &period.visited).filter_map(|id| self.queries.all.get(id));
        visited.any(|query| matches!(query.body, QueryBody::Reevaluated(_)) && query.latest.is_none())
    }

    /// Takes the result of a job, and sends the query's message.
    pub fn finish(&mut self, job: RefreshJob, result: RefreshResult) {
        if let Some(lane) = self.lane_of(job.program.definition.id) {
            return lane.run_before_events(Box::new(|engine| engine.finish(job, result)));
        }
        self.with_query(job.program.definition.id, |engine, query| {
            let QueryBody::Reevaluated(state) = &mut query.body else { return Ok(()) };
            let Some(running) = state.running.take_if(|running| running.number == (job.instant, job.snapshot.commit))
            else {
                return Ok(());
            };
            if let Some(error) = result.as_ref().err().filter(|error| error.cause == Cause::TooSlow) {
                return Err(error.clone());
            }
            let missed = state.missed.take();
            query.lag = engine.outbox.host.now() - job.instant;
            if job.since.is_some() {
                query.refreshed = job.snapshot.commit;
            }
            let for_targets = engine.outbox.for_targets.len();
            engine.accept_result(query, job.instant, result.clone())?;
            // The result after a restart stands for one that has been stored already.
            if job.since.is_none() {
                engine.outbox.for_targets.truncate(for_targets);
            }
            _ = running.done.send(result);
            missed.map_or(Ok(()), |instant| engine.reevaluate(query, instant))
        });
        self.flush();
    }

    /// Makes a whole result the query's latest, and publishes it.
    pub(super) fn accept_result(
        &mut self,
        query: &mut RunningQuery,
        instant: Micros,
        result: RefreshResult,
    ) -> Result<()> {
        if let Err(error) = &result {
            tracing::warn!(query = query.program.definition.name, %error, "a refresh failed");
        }
        query.set_latest(Some(result));
        query.instant = instant;
        query.seq += u64::from(query.is_rstream());
        self.outbox.touched.insert(query.program.definition.id);
        if !query.is_rstream() && query.published.is_none() {
            // The initial result is not sent. It is logged at once, because a restart could not compute it again.
            self.outbox.is_urgent = true;
            return self.start_publishing(query);
        }
        self.announce(query, true)
    }
}
