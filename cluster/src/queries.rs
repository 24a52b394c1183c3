//! Runs the engine of the continuous queries: on a thread of its own as commits and instants come, and
//! on any session's thread that needs it to be up to date now.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use stardb_planner::continuous::{Answer, Audience, Engine, Host, Job, Program, Report, Results};
use stardb_planner::{Error, Result, Runtime, blocking};
use stardb_storage::{Database, Feed, Guest, Message, Micros, ObjectId};
use tokio::runtime::Handle;

use crate::Notification;
use crate::channels::Channels;

/// The engine looks at the clock at least this often, so that a step of the system's is noticed.
const TIDY_EVERY: Duration = Duration::from_secs(1);
/// Rows that the clock moves within this time go through the operators together.
const SHORTEST_SLEEP: Duration = Duration::from_millis(1);
/// Planning recurses over a statement, whose depth the parser bounds. Unused stack costs nothing.
const STACK_BYTES: usize = 256 << 20;

/// What the engine reaches the node through.
struct Link {
    feed: Feed,
    channels: Arc<Channels>,
    /// The plans of the queries whose transactions are still open.
    prepared: Mutex<HashMap<ObjectId, Arc<Program>>>,
    tasks: Handle,
    queries: Weak<Queries>,
}

impl Host for Link {
    fn now(&self) -> Micros {
        self.feed.now()
    }

    fn is_heard(&self, channel: &str) -> bool {
        self.channels.has_listeners(channel)
    }

    fn for_each_heard(&self, visit: &mut dyn FnMut(&str)) {
        self.channels.for_each_heard(visit);
    }

    fn send(&self, channel: &str, parts: &[String]) {
        if self.is_heard(channel) {
            let notification =
                |part: &String| Notification { process_id: 0, channel: channel.to_owned(), payload: part.clone() };
            self.channels.send(parts.iter().map(notification));
        }
    }

    fn prepared(&self, query: ObjectId) -> Option<Arc<Program>> {
        self.prepared.lock().remove(&query)
    }

    fn start(&self, job: Job) {
        let Some(queries) = self.queries.upgrade() else { return };
        self.tasks.spawn(async move {
            let outcome = job.run(queries.clone()).await;
            queries.with_engine(|engine| engine.finish(&job, outcome));
        });
    }
}

pub(crate) struct Queries {
    engine: OnceLock<Mutex<Engine>>,
    link: Arc<Link>,
    /// Held while the synopses are saved, with a hash of what was saved last.
    saving: Mutex<u32>,
}

impl Queries {
    /// Starts the stored queries, and follows the commits that they had not finished. Only what needs them
    /// waits for that.
    pub fn start(
        database: &mut Database,
        runtime: Arc<Runtime>,
        channels: Arc<Channels>,
        memory: usize,
    ) -> Result<Arc<Self>> {
        let ((feed, resumed), is_manual) = (database.follow(), database.clock().is_manual());
        let queries = Arc::new_cyclic(|queries| {
            let link =
                Link { feed, channels, prepared: Mutex::default(), tasks: Handle::current(), queries: queries.clone() };
            Self { engine: OnceLock::new(), link: Arc::new(link), saving: Mutex::default() }
        });
        let (link, weak, unfinished) =
            (queries.link.clone(), Arc::downgrade(&queries), queries.link.feed.take_until_now());
        let run = move || {
            let feed = link.feed.clone();
            let mut engine = Engine::resume(runtime, memory, link, resumed, feed.saved_synopses());
            engine.follow(unfinished);
            weak.upgrade().inspect(|queries| _ = queries.engine.set(Mutex::new(engine)));
            follow(&weak, &feed, is_manual);
        };
        std::thread::Builder::new()
            .stack_size(STACK_BYTES)
            .name("queries".to_owned())
            .spawn(run)
            .map_err(Error::internal)?;
        Ok(queries)
    }

    fn with_engine<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        blocking(true, || work(&mut self.engine.wait().lock()))
    }

    /// Works with the engine once it has followed every acknowledged commit, and the clock.
    fn when_current<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        self.with_engine(|engine| {
            let due = engine.next_due();
            engine.follow(self.link.feed.take_until_now());
            let result = work(engine);
            if engine.next_due() < due {
                self.link.feed.wake();
            }
            result
        })
    }

    pub fn wait_until_started(&self) {
        if self.engine.get().is_none() {
            self.with_engine(|_| ());
        }
    }

    pub fn catch_up(&self) {
        self.when_current(|_| ());
    }

    /// Returns once the refreshes that are due now have been done.
    pub async fn finish_refreshes(&self) {
        // A job that was running may be followed by one for the instant that it has missed.
        for _ in 0..2 {
            match self.when_current(|engine| engine.running_jobs()) {
                Some(jobs) => jobs.await,
                None => break,
            }
        }
    }

    /// Waits while the queries are far behind, which slows the writers down to their pace.
    pub fn wait_for_room(&self) {
        if self.link.feed.is_full() {
            blocking(true, || self.link.feed.wait_for_room());
        }
    }

    /// Takes a snapshot of the synopses if they have changed. Without one a restart is only slower.
    pub fn save_synopses(&self) {
        let mut saved = self.saving.lock();
        if self.link.feed.snapshot_interval().is_some() {
            let synopses = self.when_current(Engine::synopses);
            if let Err(error) = self.link.feed.save_synopses(&synopses, &mut saved) {
                tracing::warn!(%error, "the synopses cannot be saved");
            }
        }
    }

    /// Leaves the plan of a named query for the engine, until the guard is dropped.
    pub fn prepare(self: &Arc<Self>, program: Arc<Program>) -> Prepared {
        let id = program.definition.id;
        self.link.prepared.lock().insert(id, program);
        Prepared(self.clone(), id)
    }

    /// Runs a query that is not in the catalog, until the guard is dropped.
    pub fn start_own(self: &Arc<Self>, program: Arc<Program>, audience: Audience) -> Own {
        let own = Own { queries: self.clone(), id: program.definition.id, _guest: self.link.feed.guest() };
        self.when_current(|engine| engine.start_own(program, audience));
        own
    }
}

fn follow(queries: &Weak<Queries>, feed: &Feed, is_manual: bool) {
    let (mut tidied, mut saved, mut due) = (Instant::now(), Instant::now(), Micros::MIN);
    loop {
        let until_due =
            Duration::from_micros(if is_manual { u64::MAX } else { due.saturating_sub(feed.now()).max(0) as u64 });
        let is_open = feed.wait(until_due.min(TIDY_EVERY.saturating_sub(tidied.elapsed())).max(SHORTEST_SLEEP));
        let Some(queries) = queries.upgrade().filter(|_| is_open) else { return };
        let mut engine = queries.engine.wait().lock();
        let is_untidy = tidied.elapsed() >= TIDY_EVERY;
        engine.follow(if is_untidy || due <= feed.now() { feed.take_until_now() } else { feed.take() });
        if is_untidy {
            engine.tidy();
            tidied = Instant::now();
        }
        due = engine.next_due();
        parking_lot::MutexGuard::unlock_fair(engine);
        if feed.snapshot_interval().is_some_and(|interval| saved.elapsed() >= interval) && !queries.saving.is_locked() {
            saved = Instant::now();
            let saver = queries.clone();
            queries.link.tasks.spawn_blocking(move || saver.save_synopses());
        }
    }
}

impl Results for Queries {
    fn answer(&self, query: ObjectId) -> Option<Result<Arc<Answer>>> {
        self.when_current(|engine| engine.answer(query))
    }

    fn reports(&self) -> Vec<Report> {
        self.when_current(Engine::reports)
    }

    fn messages(&self, queries: &[ObjectId], first: u64) -> Vec<(ObjectId, Arc<Message>)> {
        self.when_current(|engine| engine.messages(queries, first))
    }
}

pub(crate) struct Prepared(Arc<Queries>, ObjectId);

impl Drop for Prepared {
    fn drop(&mut self) {
        self.0.link.prepared.lock().remove(&self.1);
    }
}

pub(crate) struct Own {
    queries: Arc<Queries>,
    id: ObjectId,
    _guest: Guest,
}

impl Drop for Own {
    fn drop(&mut self) {
        self.queries.with_engine(|engine| engine.remove(self.id));
    }
}
