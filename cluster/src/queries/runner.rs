//! Runs one engine: on a thread of its own as commits and instants come, and on any session's thread that
//! needs it to be up to date now.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use stardb_continuous::{Audience, Book, Engine, Host, Job, Later, Program, SPARE_TIME_EVERY, TIDY_EVERY};
use stardb_functions::{CHECK_EVERY, STACK_BYTES, blocking, receive};
use stardb_query::results::{Answer, Report};
use stardb_storage::{Database, Feed, Guest, Message, Micros, ObjectId, Page, Resumed, interrupt, vital};
use stardb_types::{Error, Result};

use super::Engines;
use super::follower::Follower;
use super::link::{Link, Source};
use crate::member::Member;
use crate::state::Owner;

/// Rows that the clock moves within this time go through the operators together.
const SHORTEST_SLEEP: Duration = Duration::from_millis(1);

/// A statement follows fewer rows than this on its own thread, which a cancel cannot end meanwhile.
const FEW_ROWS: usize = 100;
const THREAD: &str = "engine of the continuous queries";

pub(super) struct Runner {
    engine: OnceLock<Mutex<Engine>>,
    link: Arc<Link>,
    /// Held while the synopses are saved, with a hash of what was saved last.
    saving: Mutex<u32>,
    held_bytes: AtomicUsize,
}

impl Runner {
    /// Makes the engine on its thread. Only what needs it waits for that.
    fn start(
        engines: &Arc<Engines>,
        (feed, follower): (Option<Feed>, Option<Arc<Follower>>),
        is_manual: bool,
        make: impl FnOnce(Arc<Link>) -> Engine + Send + 'static,
    ) -> Result<Arc<Self>> {
        let runner = Arc::new_cyclic(|runner: &Weak<Self>| {
            let runner = runner.clone();
            let finish = Arc::new(move |job, outcome| {
                if let Some(runner) = runner.upgrade() {
                    runner.finish(job, outcome);
                }
            });
            let follower = follower.map_or_else(OnceLock::new, OnceLock::from);
            let link = Link { engines: engines.clone(), feed, follower, is_manual, finish };
            Self { engine: OnceLock::new(), link: Arc::new(link), saving: Mutex::default(), held_bytes: 0.into() }
        });
        let (link, weak) = (runner.link.clone(), Arc::downgrade(&runner));
        engines.all.lock().push(weak.clone());
        let run = move || {
            let engine = make(link.clone());
            weak.upgrade().inspect(|runner| _ = runner.engine.set(Mutex::new(engine)));
            follow(&weak, &link);
        };
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).name("queries".to_owned());
        thread.spawn(move || vital::run(THREAD, run)).map(|_| runner).map_err(Error::internal)
    }

    pub fn of_lone_node(engines: &Arc<Engines>, database: &mut Database) -> Result<Arc<Self>> {
        let (feed, Resumed { snapshot, journal, page }) = database.follow();
        let (unfinished, saved) = (feed.take_until_now(), feed.clone());
        Self::start(engines, (Some(feed), None), database.clock().is_manual(), move |link| {
            let (runtime, memory) = (link.engines.runtime.clone(), link.engines.memory);
            let named = Some((page, journal.map(|journal| Box::new(journal) as Box<dyn Book>)));
            let mut engine = Engine::resume(runtime, memory, link, snapshot, named, saved.saved_synopses());
            engine.follow(unfinished);
            engine
        })
    }

    /// An engine for the named queries in some term, or else one for bare queries.
    pub fn of_member(engines: &Arc<Engines>, member: &Arc<Member>, owner: Option<Owner>) -> Result<Arc<Self>> {
        let (follower, page) = Follower::start(member, owner)?;
        Self::start(engines, (None, Some(follower.clone())), member.database.clock().is_manual(), move |link| {
            let (runtime, memory) = (link.engines.runtime.clone(), link.engines.memory);
            let named = page.map(|page| (page, Some(follower.book())));
            Engine::resume(runtime, memory, link, follower.snapshot(), named, Default::default())
        })
    }

    /// Takes the outcome of a refresh that has run outside the engine.
    fn finish(&self, job: Job, outcome: Result<Arc<Answer>>) {
        if let (Source::Cluster(follower), Err(error)) = (self.link.source(), &outcome) {
            follower.note(error);
        }
        self.with_engine(|engine| engine.finish(job, outcome));
    }

    pub fn has_failed(&self) -> bool {
        self.link.follower.get().is_some_and(|follower| follower.has_failed())
    }

    pub fn takes_bare_queries(&self) -> bool {
        self.link.follower.get().is_some_and(|follower| !follower.is_owner() && !follower.has_failed())
    }

    /// The wait for the engine can be interrupted, and the work cannot.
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
                if let Some(follower) = self.link.follower.get() {
                    follower.publish(&mut engine);
                }
                result
            };
            interrupt::shield(|| vital::run(THREAD, guarded))
        })
    }

    /// Has the engine follow every commit that this node has applied, and the clock.
    fn follow_all(&self, engine: &mut Engine) -> Result<()> {
        match self.link.source() {
            Source::Lone(feed) => engine.follow(feed.take_until_now()),
            Source::Cluster(follower) => follower.follow(engine, !self.link.is_manual)?,
        }
        Ok(())
    }

    /// Wakes the engine's thread if some work gives it something to do sooner than it knows.
    fn rousing<T>(&self, engine: &mut Engine, work: impl FnOnce(&mut Engine) -> T) -> T {
        let due = engine.next_due();
        let result = work(engine);
        if engine.next_due() < due {
            self.link.wake();
        }
        result
    }

    /// Works with the engine once it is up to date. If that may take long, a statement leaves it to another thread.
    pub fn when_current<T>(self: &Arc<Self>, work: impl FnOnce(&mut Engine) -> T) -> Result<T> {
        let must_be_quick = interrupt::is_watched();
        let may_take_long = || match self.link.source() {
            Source::Lone(feed) => feed.queued_rows() >= FEW_ROWS,
            Source::Cluster(_) => true,
        };
        let done = self.with_engine(|engine| match must_be_quick && may_take_long() {
            true => Err(work),
            false => Ok(self.rousing(engine, |engine| self.follow_all(engine).map(|()| work(engine)))),
        });
        done.unwrap_or_else(|work| {
            let ((sender, followed), runner) = (mpsc::channel(), self.clone());
            let follow =
                move || runner.with_engine(|engine| runner.rousing(engine, |engine| runner.follow_all(engine)));
            self.link.engines.tasks.spawn_blocking(move || sender.send(follow()));
            receive(&followed).ok_or_else(Error::panicked)??;
            Ok(self.with_engine(|engine| self.rousing(engine, work)))
        })
    }

    /// The same for a question that may have to wait for the threads of heavy queries, while the others go on.
    pub fn ask<T>(self: &Arc<Self>, question: impl FnOnce(&mut Engine) -> Later<T>) -> Result<Vec<T>> {
        let later = self.when_current(question)?;
        let is_ready = later.is_ready();
        let found = later.wait();
        if !is_ready {
            self.with_engine(Engine::settle);
        }
        Ok(found)
    }

    pub fn answer(self: &Arc<Self>, query: ObjectId) -> Result<Option<Result<Arc<Answer>>>> {
        Ok(self.ask(|engine| engine.ask(&[query], |engine, ids| Vec::from_iter(engine.answer(ids[0]))))?.pop())
    }

    pub fn profile(self: &Arc<Self>, query: ObjectId) -> Result<Vec<String>> {
        self.ask(|engine| engine.ask(&[query], |engine, ids| Vec::from_iter(engine.profile(ids[0]))))?
            .pop()
            .unwrap_or(Ok(Vec::new()))
    }

    pub fn messages(self: &Arc<Self>, queries: &[ObjectId], first: u64) -> Result<Vec<(ObjectId, Arc<Message>)>> {
        self.ask(|engine| engine.ask(queries, move |engine, ids| engine.messages(ids, first)))
    }

    /// Returns once the refreshes that are due now have been done.
    pub async fn finish_refreshes(self: &Arc<Self>) -> Result<()> {
        // A job that was running may be followed by one for the instant that it has missed.
        for _ in 0..2 {
            let Some(jobs) = self.when_current(|engine| engine.running_jobs())? else { return Ok(()) };
            jobs.await;
        }
        // The last job's messages are out once it has let go of the engine.
        self.when_current(|_| ())
    }

    /// See [`Feed::wait_for_room`].
    pub fn wait_for_room(&self, relations: &[ObjectId], time: Duration) -> bool {
        match self.link.source() {
            Source::Lone(feed) => blocking(!time.is_zero(), || feed.wait_for_room(relations, time)),
            Source::Cluster(_) => true,
        }
    }

    /// Makes room in memory for what all the engines of this node hold.
    fn note_bytes(&self, engine: &Engine) {
        self.held_bytes.store(engine.held_bytes(), Ordering::Relaxed);
        let bytes = self.link.engines.all().iter().map(|runner| runner.held_bytes.load(Ordering::Relaxed)).sum();
        match self.link.source() {
            Source::Lone(feed) => feed.set_continuous_bytes(bytes),
            Source::Cluster(follower) => follower.member.database.set_continuous_bytes(bytes),
        }
    }

    /// Takes a snapshot of a lone node's synopses if they have changed. Without one a restart is only slower.
    pub fn save_synopses(self: &Arc<Self>) {
        let mut saved = self.saving.lock();
        if let Source::Lone(feed) = self.link.source()
            && feed.snapshot_interval().is_some()
            && let Ok(synopses) = self.when_current(Engine::synopses)
            && let Err(error) = feed.save_synopses(&synopses, &mut saved)
        {
            tracing::warn!(%error, "the synopses cannot be saved");
        }
    }

    pub fn start_own(self: Arc<Self>, program: Arc<Program>, audience: Audience, is_expendable: bool) -> Result<Own> {
        let guest = match self.link.source() {
            Source::Lone(feed) => Some(feed.guest(program.definition.reads.iter().map(|read| read.id).collect())),
            // The engine's time must not be before that of the result which the session has been given.
            Source::Cluster(follower) => (!self.link.is_manual).then(|| follower.tick()).transpose().map(|_| None)?,
        };
        let own = Own { runner: self.clone(), id: program.definition.id, guest };
        let engines = &*self.link.engines;
        engines.bare.lock().insert(own.id);
        self.when_current(|engine| engine.start_own(program, audience, is_expendable, engines)).map(|()| own)
    }

    /// What it says of its queries, unless it is busy for long.
    pub fn reports_if_free(&self) -> Option<Vec<Report>> {
        blocking(true, || self.engine.get()?.try_lock_for(Duration::from_secs(1)).map(|mut engine| engine.reports()))
    }

    pub fn hand_over(self: &Arc<Self>) -> Result<Page> {
        self.when_current(|engine| {
            let page = engine.whole_page();
            engine.retire();
            page
        })?
    }

    /// Has a lone node's engine, which has only bare queries left, follow the cluster that has grown from it.
    pub fn enter(&self, member: &Arc<Member>) {
        self.with_engine(|engine| {
            let Source::Lone(feed) = self.link.source() else { return };
            match Follower::from_founding(member, &engine.needs()) {
                Ok(follower) => _ = self.link.follower.set(follower),
                Err(error) => engine.fail_all(&error),
            }
            feed.wake();
        });
    }

    pub fn stop(&self, error: &Error) {
        self.link.follower.get().inspect(|follower| follower.fail());
        self.with_engine(|engine| engine.fail_all(error));
    }
}

fn follow(runner: &Weak<Runner>, link: &Link) {
    let (mut tidied, mut saved, mut due) = (Instant::now(), Instant::now(), Micros::MIN);
    let mut patience = TIDY_EVERY;
    loop {
        let until_due =
            Duration::from_micros(if link.is_manual { u64::MAX } else { due.saturating_sub(link.now()).max(0) as u64 });
        let sleep = until_due.min(patience).min(TIDY_EVERY.saturating_sub(tidied.elapsed())).max(SHORTEST_SLEEP);
        let is_open = match link.source() {
            Source::Lone(feed) => feed.wait(sleep),
            Source::Cluster(follower) => follower.wait(sleep),
        };
        let Some(runner) = runner.upgrade().filter(|_| is_open) else { return };
        vital::begin_round(THREAD);
        let mut engine = runner.engine.wait().lock();
        let is_untidy = tidied.elapsed() >= TIDY_EVERY;
        match link.source() {
            Source::Lone(feed) => {
                engine.follow(if is_untidy || due <= feed.now() { feed.take_until_now() } else { feed.take() })
            }
            Source::Cluster(follower) => follower.keep_up(&mut engine, !link.is_manual, is_untidy),
        }
        if is_untidy {
            engine.tidy();
            runner.note_bytes(&engine);
            tidied = Instant::now();
        }
        link.follower.get().inspect(|follower| follower.publish(&mut engine));
        patience = if engine.use_spare_time() { SPARE_TIME_EVERY } else { TIDY_EVERY };
        due = engine.next_due();
        parking_lot::MutexGuard::unlock_fair(engine);
        if let Source::Lone(feed) = link.source()
            && feed.snapshot_interval().is_some_and(|interval| saved.elapsed() >= interval)
            && !runner.saving.is_locked()
        {
            saved = Instant::now();
            link.engines.tasks.spawn_blocking(move || runner.save_synopses());
        }
    }
}

pub(crate) struct Own {
    runner: Arc<Runner>,
    id: ObjectId,
    guest: Option<Guest>,
}

impl Drop for Own {
    /// The engine may be busy for long, even with this very query.
    fn drop(&mut self) {
        let runner = self.runner.clone();
        let id = self.id;
        let guest = self.guest.take();
        self.runner.link.engines.bare.lock().remove(&id);
        self.runner.link.engines.tasks.spawn_blocking(move || {
            runner.with_engine(|engine| engine.remove(id));
            drop(guest);
        });
    }
}
