//! Runs one engine: on a thread of its own as commits and instants come, and on any session's thread that
//! needs it to be up to date now.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use stardb_functions::{CHECK_EVERY, STACK_BYTES, blocking, receive};
use stardb_query::results::{Message, QueryReport, QueryResult, RunningQueries};
use stardb_storage::{BlobStore, Micros, ObjectId, Subscription, interrupt, vital};
use stardb_types::{Error, Result};

use super::host::{EngineHost, NodeServices};
use super::source::CommitSource;
use crate::engine::{
    Audience, DormantRead, Engine, Host, NeededStreams, PendingAnswer, RefreshJob, SPARE_TIME_EVERY, TIDY_EVERY,
};
use crate::program::Program;

/// Rows that enter or leave windows within this time go through the operators as one batch.
const SHORTEST_SLEEP: Duration = Duration::from_millis(1);
const THREAD: &str = "engine of the continuous queries";

/// A node's runners, newest last. A runner without the named queries ends with its last bare query.
#[derive(Default)]
pub(super) struct Runners(Mutex<Vec<Weak<Runner>>>);

impl Runners {
    pub fn all(&self) -> Vec<Arc<Runner>> {
        let mut all = self.0.lock();
        all.retain(|runner| runner.strong_count() > 0);
        all.iter().filter_map(Weak::upgrade).collect()
    }

    pub fn take_all(&self) -> Vec<Arc<Runner>> {
        std::mem::take(&mut *self.0.lock()).iter().filter_map(Weak::upgrade).collect()
    }
}

pub struct Runner {
    engine: OnceLock<Mutex<Engine>>,
    host: Arc<EngineHost>,
    /// Held while the synopses are saved, with a checksum of what was saved last.
    saving: Mutex<Option<u32>>,
    held_bytes: AtomicUsize,
}

impl Runner {
    /// Builds the engine on its own thread, so that only the callers that need the engine wait for it.
    pub(super) fn start(
        node: &Arc<NodeServices>,
        runners: &Arc<Runners>,
        local_results: Arc<dyn RunningQueries>,
        source: Arc<dyn CommitSource>,
        make: impl FnOnce(Arc<EngineHost>) -> Engine + Send + 'static,
    ) -> Result<Arc<Self>> {
        let runner = Arc::new_cyclic(|runner: &Weak<Self>| {
            let runner = runner.clone();
            let finish = Arc::new(move |job, result| {
                if let Some(runner) = runner.upgrade() {
                    runner.finish(job, result);
                }
            });
            let host = EngineHost {
                node: node.clone(),
                local_results,
                first_source: source,
                later_source: OnceLock::new(),
                finish,
            };
            Self { engine: OnceLock::new(), host: Arc::new(host), saving: Mutex::default(), held_bytes: 0.into() }
        });
        let host = runner.host.clone();
        let weak = Arc::downgrade(&runner);
        let runners = runners.clone();
        runners.0.lock().push(weak.clone());
        let run = move || {
            let engine = make(host.clone());
            if let Some(runner) = weak.upgrade() {
                _ = runner.engine.set(Mutex::new(engine));
            }
            follow(&weak, &host, &runners);
        };
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).name("queries".to_owned());
        thread.spawn(move || vital::run(THREAD, run)).map(|_| runner).map_err(Error::internal)
    }

    pub fn source(&self) -> &dyn CommitSource {
        self.host.source()
    }

    /// Passes the engine the result of a refresh that has run outside it.
    fn finish(&self, job: RefreshJob, result: Result<Arc<QueryResult>>) {
        if let Err(error) = &result {
            self.source().note_error(error);
        }
        self.with_engine(|engine| engine.finish(job, result));
    }

    /// Runs `work` with the engine locked. The wait for the lock can be interrupted, and the work cannot.
    pub fn with_engine<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        blocking(true, || {
            let mut engine = loop {
                match self.engine.get().map(|engine| engine.try_lock_for(CHECK_EVERY)) {
                    Some(Some(engine)) => break engine,
                    Some(None) => {}
                    None => std::thread::sleep(SHORTEST_SLEEP),
                }
                interrupt::check();
            };
            // A panic would leave the engine half way through something.
            let guarded = || {
                let result = work(&mut engine);
                self.source().publish(&mut engine);
                result
            };
            interrupt::shield(|| vital::run(THREAD, guarded))
        })
    }

    /// Runs `work`, and wakes the engine's thread if the engine is then due earlier than before.
    fn waking_if_sooner<T>(&self, engine: &mut Engine, work: impl FnOnce(&mut Engine) -> T) -> T {
        let due = engine.next_due();
        let result = work(engine);
        if engine.next_due() < due || engine.is_replaying() {
            self.host.wake();
        }
        result
    }

    /// Runs `work` once the engine is up to date. If catching up may take long, a statement has another thread do it.
    pub fn when_current<T>(self: &Arc<Self>, work: impl FnOnce(&mut Engine) -> T) -> Result<T> {
        let must_be_quick = interrupt::is_watched();
        let done = self.with_engine(|engine| {
            if must_be_quick && !self.source().is_nearly_current() {
                return Err(work);
            }
            Ok(self.waking_if_sooner(engine, |engine| self.source().catch_up(engine).map(|()| work(engine))))
        });
        done.unwrap_or_else(|work| {
            let (sender, followed) = mpsc::channel();
            let runner = self.clone();
            let catch_up = move || {
                runner.with_engine(|engine| runner.waking_if_sooner(engine, |engine| runner.source().catch_up(engine)))
            };
            self.host.node.tasks.spawn_blocking(move || sender.send(catch_up()));
            receive(&followed).ok_or_else(Error::panicked)??;
            Ok(self.with_engine(|engine| self.waking_if_sooner(engine, work)))
        })
    }

    /// Like [`Self::when_current`], for a question that may have to wait for lanes. The engine is unlocked meanwhile.
    pub fn ask<T>(self: &Arc<Self>, question: impl FnOnce(&mut Engine) -> PendingAnswer<T>) -> Result<Vec<T>> {
        let pending = self.when_current(question)?;
        let is_ready = pending.is_ready();
        let found = pending.wait();
        if !is_ready {
            self.with_engine(Engine::flush);
        }
        Ok(found)
    }

    pub fn answer(self: &Arc<Self>, query: ObjectId) -> Result<Option<Result<Arc<QueryResult>>>> {
        let mut dormant = None;
        let mut answers = self.ask(|engine| {
            dormant = engine.read_dormant(query);
            engine.ask(&[query], |engine, ids| Vec::from_iter(engine.answer(ids[0])))
        })?;
        Ok(dormant.map(|read| self.compute(&read)).or(answers.pop()))
    }

    /// Computes a dormant query's result on the reader's thread.
    fn compute(&self, read: &DormantRead) -> Result<Arc<QueryResult>> {
        let start = Instant::now();
        let result = read.result();
        if DormantRead::should_wake(&result, start.elapsed()) {
            self.with_engine(|engine| engine.wake_at_next_refresh(read.definition.id, result.clone().err()));
        }
        result
    }

    pub fn profile(self: &Arc<Self>, query: ObjectId) -> Result<Vec<String>> {
        self.ask(|engine| engine.ask(&[query], |engine, ids| Vec::from_iter(engine.profile(ids[0]))))?
            .pop()
            .unwrap_or(Ok(Vec::new()))
    }

    pub fn messages(self: &Arc<Self>, queries: &[ObjectId], first: u64) -> Result<Vec<(ObjectId, Arc<Message>)>> {
        let mut dormant = Vec::new();
        let mut messages = self.ask(|engine| {
            dormant.extend(queries.iter().filter_map(|id| engine.read_dormant(*id)).filter(|read| read.seq() >= first));
            engine.ask(queries, move |engine, ids| engine.messages(ids, first))
        })?;
        for read in dormant {
            interrupt::check();
            messages.push((read.definition.id, Arc::new(read.message(self.compute(&read)))));
        }
        Ok(messages)
    }

    /// Returns once the refreshes that are due now have been done, and their rows for targets have been stored.
    pub async fn finish_refreshes(self: &Arc<Self>) -> Result<()> {
        let (time, mut jobs) = self.when_current(|engine| (engine.time(), engine.running_jobs()))?;
        // A job that was running may be followed by one for the instant that it has missed.
        for _ in 0..2 {
            let Some(running) = jobs else { break };
            running.await;
            // A job's messages are out once it has let go of the engine.
            jobs = self.when_current(|engine| engine.running_jobs())?;
        }
        while !self.when_current(|engine| engine.has_finished(time))? {
            tokio::time::sleep(2 * SHORTEST_SLEEP).await;
        }
        Ok(())
    }

    /// The engine's reports on the queries that are not dormant, unless the engine stays busy for a second.
    pub fn reports_if_free(&self) -> Option<Vec<QueryReport>> {
        blocking(true, || {
            self.engine.get()?.try_lock_for(Duration::from_secs(1)).map(|mut engine| engine.running_reports())
        })
    }

    /// Where the engine's synopses are saved. A member of a cluster saves none.
    fn synopsis_store(&self) -> Option<&BlobStore> {
        let database = &self.host.node.database;
        database.synopses().filter(|_| !database.is_replica())
    }

    /// Saves the synopses if they have changed. Without them a restart is only slower.
    pub(super) fn save_synopses(self: &Arc<Self>) {
        let mut saved_checksum = self.saving.lock();
        let Some(store) = self.synopsis_store() else { return };
        let Ok(synopses) = self.when_current(Engine::synopses) else { return };
        let checksum = synopses.iter().fold(0, |all, (_, bytes)| all ^ crc32fast::hash(bytes));
        if Some(checksum) != *saved_checksum {
            match store.save(synopses) {
                Ok(()) => *saved_checksum = Some(checksum),
                Err(error) => tracing::warn!(%error, "the synopses cannot be saved"),
            }
        }
    }

    /// Runs a bare query until the guard is dropped. An expendable query is ended rather than allowed to slow a writer.
    pub fn start_bare(
        self: Arc<Self>,
        program: Arc<Program>,
        audience: Audience,
        is_expendable: bool,
    ) -> Result<BareQuery> {
        let subscription = self.source().subscribe(program.definition.reads.iter().map(|read| read.id).collect())?;
        let query = BareQuery { runner: self.clone(), id: program.definition.id, subscription };
        self.host.node.bare.lock().insert(query.id);
        let results = self.host.results();
        self.when_current(|engine| engine.start_bare(program, audience, is_expendable, &*results)).map(|()| query)
    }

    /// Switches a lone node's engine, which has only bare queries left, to another source.
    pub fn switch_source(&self, make: impl FnOnce(&NeededStreams) -> Result<Arc<dyn CommitSource>>) {
        self.with_engine(|engine| {
            match make(&engine.needs()) {
                Ok(source) => _ = self.host.later_source.set(source),
                Err(error) => engine.fail_all(&error),
            }
            self.host.first_source.cursor().wake();
        });
    }

    pub(super) fn stop(&self, error: &Error) {
        self.source().fail();
        self.with_engine(|engine| engine.fail_all(error));
    }
}

/// The work of an engine's thread, until its runner is dropped or its source ends.
fn follow(runner: &Weak<Runner>, host: &EngineHost, runners: &Runners) {
    let mut tidied = Instant::now();
    let mut saved = Instant::now();
    let mut due = Micros::MIN;
    let mut longest_sleep = TIDY_EVERY;
    loop {
        let until_due = match host.has_manual_clock() {
            true => Duration::MAX,
            false => Duration::from_micros(due.saturating_sub(host.now()).max(0) as u64),
        };
        let until_tidying = TIDY_EVERY.saturating_sub(tidied.elapsed());
        let is_open = host.source().wait(until_due.min(longest_sleep).min(until_tidying).max(SHORTEST_SLEEP));
        let Some(runner) = runner.upgrade().filter(|_| is_open) else { return };
        vital::begin_round(THREAD);
        let mut engine = runner.engine.wait().lock();
        let is_tidying = tidied.elapsed() >= TIDY_EVERY;
        host.source().keep_up(&mut engine, due, is_tidying);
        if engine.replay() {
            host.wake();
        }
        if is_tidying {
            engine.tidy();
            runner.held_bytes.store(engine.held_bytes(), Ordering::Relaxed);
            let held = runners.all().iter().map(|runner| runner.held_bytes.load(Ordering::Relaxed)).sum();
            host.node.database.set_continuous_bytes(held);
            tidied = Instant::now();
        }
        host.source().publish(&mut engine);
        longest_sleep = if engine.use_spare_time() { SPARE_TIME_EVERY } else { TIDY_EVERY };
        due = engine.next_due();
        MutexGuard::unlock_fair(engine);
        if runner.synopsis_store().is_some_and(|store| saved.elapsed() >= store.interval) && !runner.saving.is_locked()
        {
            saved = Instant::now();
            host.node.tasks.spawn_blocking(move || runner.save_synopses());
        }
    }
}

/// Keeps a bare query running.
pub struct BareQuery {
    runner: Arc<Runner>,
    id: ObjectId,
    subscription: Option<Subscription>,
}

impl Drop for BareQuery {
    /// The engine may be busy for long, even with this very query.
    fn drop(&mut self) {
        let runner = self.runner.clone();
        let id = self.id;
        let subscription = self.subscription.take();
        self.runner.host.node.bare.lock().remove(&id);
        self.runner.host.node.tasks.spawn_blocking(move || {
            runner.with_engine(|engine| engine.remove(id));
            drop(subscription);
        });
    }
}
