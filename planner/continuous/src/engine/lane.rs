//! A thread with an engine of its own, for queries that would make the others late.
//!
//! It gets the same commits and ticks as the main engine, in a queue, and may fall behind. Its pages and its named
//! queries' messages go back to the main engine, which has the only journal.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use stardb_query::results::{Message, QueryReport};
use stardb_storage::{BackpressurePermit, Commit, Event, Micros, ObjectId, QueryDefinition, Snapshot, vital};
use stardb_types::{Error, Result};

use super::{Engine, Host, NeededStreams, ProgressLog, RefreshJob, Role, SPARE_TIME_EVERY, TIDY_EVERY};
use crate::Program;
use crate::progress::ProgressRecord;

/// It reports after the commits that bring about this many rows.
const RUN_ROWS: usize = 1 << 13;

pub(super) type Work = Box<dyn FnOnce(&mut Engine) + Send>;

enum LaneCommand {
    /// The debt holds back the writers while the commit waits.
    Follow(Event, Option<BackpressurePermit>),
    Do(Work),
}

/// What a lane does about falling behind.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Lateness {
    SlowsWriters,
    /// Its heaviest queries are ended when an order has waited this long.
    EndsAfter(Duration),
}

pub(super) enum Output {
    Page(ProgressRecord),
    Message(Arc<QueryDefinition>, Arc<Message>),
}

#[derive(Default)]
struct State {
    /// Each with the moment at which it was given.
    orders: VecDeque<(LaneCommand, Instant)>,
    outputs: Vec<Output>,
    reports: Vec<QueryReport>,
    time: Micros,
    /// When the clock next gives it something to do, if it has nothing else.
    due: Option<Micros>,
    is_closed: bool,
}

struct LaneChannel {
    host: Arc<dyn Host>,
    lateness: Lateness,
    state: Mutex<State>,
    ordered: Condvar,
}

/// The thread ends when this is dropped.
pub(super) struct Lane(Arc<LaneChannel>);

impl Lane {
    /// Starts with no queries, at a point that an engine has reached.
    pub fn beside(main: &Engine, point: (Arc<Snapshot>, Micros), lateness: Lateness) -> Result<Self> {
        let state = Mutex::new(State { time: point.1, ..State::default() });
        let shared = Arc::new(LaneChannel { host: main.outbox.host.clone(), lateness, state, ordered: Condvar::new() });
        let book = main.outbox.journal.as_ref().map(|_| Box::new(LaneProgress(shared.clone())) as Box<dyn ProgressLog>);
        let post = super::Outbox::new(shared.clone(), book, 0);
        let engine = Engine::new(main.runtime.clone(), main.memory, point, Role::Lane, post);
        let (thread, own) = (
            std::thread::Builder::new().stack_size(stardb_functions::STACK_BYTES).name("heavy queries".to_owned()),
            shared.clone(),
        );
        let run = move || vital::run("thread for heavy queries", || own.run(engine));
        thread.spawn(run).map(|_| Self(shared)).map_err(Error::internal)
    }

    pub fn lateness(&self) -> Lateness {
        self.0.lateness
    }

    fn queue(&self, put: impl FnOnce(&mut VecDeque<(LaneCommand, Instant)>)) {
        let mut state = self.0.state.lock();
        put(&mut state.orders);
        state.due = None;
        self.0.ordered.notify_one();
    }

    /// A commit to something that its queries do not read is only a tick.
    pub fn follow(&self, event: &Event, is_read: &dyn Fn(ObjectId) -> bool) {
        let order = match event {
            Event::Commit(commit) if commit.concerns(is_read) => {
                let debt = (self.0.lateness == Lateness::SlowsWriters).then(|| self.0.host.hold_back(commit, is_read));
                LaneCommand::Follow(Event::Commit(commit.clone()), debt.flatten())
            }
            Event::Commit(Commit { snapshot, .. }) => {
                LaneCommand::Follow(Event::Tick(snapshot.clone(), snapshot.time), None)
            }
            Event::Tick(snapshot, time) => LaneCommand::Follow(Event::Tick(snapshot.clone(), *time), None),
            Event::Flush(_) => return,
        };
        self.queue(|orders| {
            let is_tick = |order: &LaneCommand| matches!(order, LaneCommand::Follow(Event::Tick(..), _));
            orders.pop_back_if(|(last, _)| is_tick(last) && is_tick(&order));
            orders.push_back((order, Instant::now()));
        });
    }

    /// Has some work done once the events so far have been followed.
    pub fn then(&self, work: Work) {
        self.queue(|orders| orders.push_back((LaneCommand::Do(work), Instant::now())));
    }

    /// Has it done after any other work, but without waiting for the events since.
    pub fn soon(&self, work: Work) {
        self.queue(|orders| {
            orders.insert(
                orders.iter().rposition(|(order, _)| matches!(order, LaneCommand::Do(_))).map_or(0, |last| last + 1),
                (LaneCommand::Do(work), Instant::now()),
            )
        });
    }

    pub fn take_outputs(&self) -> Vec<Output> {
        std::mem::take(&mut self.0.state.lock().outputs)
    }

    pub fn next_due(&self) -> Micros {
        self.0.state.lock().due.unwrap_or(Micros::MAX)
    }

    /// How far it is behind the clock with work to do.
    pub fn lag(&self) -> Micros {
        let state = self.0.state.lock();
        if state.due.is_none() { self.0.host.now() - state.time } else { 0 }
    }

    /// Its latest report of a query.
    pub fn report(&self, query: ObjectId) -> Option<QueryReport> {
        self.0.state.lock().reports.iter().find(|report| report.id == query).cloned()
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        *self.0.state.lock() = State { is_closed: true, ..State::default() };
        self.0.ordered.notify_one();
    }
}

impl LaneChannel {
    /// The next piece of work or run of events, which is none after a wait in vain.
    fn next_orders(&self, patience: Duration) -> Option<Vec<(LaneCommand, Instant)>> {
        let (mut state, mut orders, mut rows) = (self.state.lock(), Vec::new(), 0);
        self.ordered.wait_while_for(&mut state, |state| state.orders.is_empty() && !state.is_closed, patience);
        while let Some(order) = state.orders.pop_front_if(|_| rows < RUN_ROWS) {
            rows += match &order.0 {
                LaneCommand::Follow(Event::Commit(commit), _) => commit.rows(),
                LaneCommand::Follow(..) => 0,
                LaneCommand::Do(_) => RUN_ROWS,
            };
            orders.push(order);
        }
        (!state.is_closed).then_some(orders)
    }

    fn run(&self, mut engine: Engine) {
        let (mut tidied, mut patience) = (Instant::now(), TIDY_EVERY);
        while let Some(orders) = self.next_orders(patience) {
            let (mut events, mut debts, mut last) = (Vec::new(), Vec::new(), None);
            vital::begin_round("thread for heavy queries");
            if let Lateness::EndsAfter(patience) = self.lateness {
                engine.watchdog.state.lock().set_behind(orders.first().map(|(_, given)| (*given, patience)));
            }
            for (order, _) in orders {
                match order {
                    LaneCommand::Follow(event, debt) => _ = (events.push(event), debts.push(debt)),
                    LaneCommand::Do(work) => last = Some(work),
                }
            }
            engine.follow(events);
            if tidied.elapsed() >= TIDY_EVERY {
                engine.tidy();
                tidied = Instant::now();
            }
            let start = Instant::now();
            _ = engine.record();
            engine.flush();
            engine.load.note(start.elapsed());
            drop(debts);
            last.into_iter().for_each(|work| work(&mut engine));
            let (reports, due) = (engine.reports(), engine.next_due());
            let mut state = self.state.lock();
            (state.reports, state.time, state.due) = (reports, engine.time, state.orders.is_empty().then_some(due));
            drop(state);
            self.host.wake();
            patience = if engine.use_spare_time() { SPARE_TIME_EVERY } else { TIDY_EVERY };
        }
    }
}

struct LaneProgress(Arc<LaneChannel>);

impl ProgressLog for LaneProgress {
    fn is_long(&self) -> bool {
        false
    }

    fn write(&mut self, page: ProgressRecord, _: bool) -> Result<()> {
        self.0.state.lock().outputs.push(Output::Page(page));
        Ok(())
    }
}

impl Host for LaneChannel {
    fn now(&self) -> Micros {
        self.host.now()
    }

    fn has_manual_clock(&self) -> bool {
        self.host.has_manual_clock()
    }

    fn has_listeners(&self, channel: &str) -> bool {
        self.host.has_listeners(channel)
    }

    fn for_each_channel(&self, visit: &mut dyn FnMut(&str)) {
        self.host.for_each_channel(visit);
    }

    fn send(&self, query: &Arc<QueryDefinition>, message: &Arc<Message>, is_named: bool) {
        match is_named {
            true => self.state.lock().outputs.push(Output::Message(query.clone(), message.clone())),
            false => self.host.send(query, message, false),
        }
    }

    /// The main engine has asked for the rows that its queries need.
    fn supply(&self, _: &dyn Fn(&mut NeededStreams)) -> Result<Option<Arc<Snapshot>>> {
        Ok(None)
    }

    fn prepared(&self, _: ObjectId) -> Option<Arc<Program>> {
        None
    }

    fn start(&self, job: RefreshJob) {
        self.host.start(job);
    }

    fn hold_back(&self, commit: &Commit, is_read: &dyn Fn(ObjectId) -> bool) -> Option<BackpressurePermit> {
        self.host.hold_back(commit, is_read)
    }

    /// Its debts say for whom it is late.
    fn blame(&self, _: &[ObjectId]) {}

    fn is_wanted(&self, query: ObjectId) -> bool {
        !self.state.lock().is_closed && self.host.is_wanted(query)
    }

    fn wake(&self) {
        self.host.wake();
    }
}
