//! A thread with an engine of its own, for queries that would make the others late.
//!
//! A lane gets the same commits and ticks as the main engine, in a queue, and may fall behind. Its progress records and
//! its named queries' messages go back to the main engine, which alone writes the progress log.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use stardb_query::results::{Message, QueryReport, QueryResult};
use stardb_storage::{BackpressurePermit, Commit, Event, Micros, ObjectId, QueryDefinition, Snapshot, vital};
use stardb_types::{Error, Result};

use super::{Engine, Host, NeededStreams, ProgressLog, RefreshJob, Role, SPARE_TIME_EVERY, TIDY_EVERY};
use crate::Program;
use crate::progress::ProgressRecord;
use crate::target::TargetQueue;

/// A lane reports its progress after a run of commits with about this many rows.
const RUN_ROWS: usize = 1 << 13;

pub(super) type Work = Box<dyn FnOnce(&mut Engine) + Send>;

enum LaneCommand {
    /// The permit holds back the writers while the commit waits.
    Follow(Event, Option<BackpressurePermit>),
    Do(Work),
}

/// What a lane does about falling behind.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum LagPolicy {
    SlowsWriters,
    /// The lane's heaviest queries are ended when a command has waited this long.
    EndsAfter(Duration),
}

pub(super) enum LaneOutput {
    Progress(ProgressRecord),
    Message(Arc<QueryDefinition>, Arc<Message>),
}

#[derive(Default)]
struct State {
    /// Each command with the time at which it was queued.
    commands: VecDeque<(LaneCommand, Instant)>,
    outputs: Vec<LaneOutput>,
    reports: Vec<QueryReport>,
    time: Micros,
    /// When the clock next gives the lane work, or `None` while it has commands to process.
    due: Option<Micros>,
    is_closed: bool,
}

struct LaneChannel {
    host: Arc<dyn Host>,
    lateness: LagPolicy,
    state: Mutex<State>,
    has_commands: Condvar,
}

/// The thread ends when this is dropped.
pub(super) struct Lane(Arc<LaneChannel>);

impl Lane {
    /// Starts a lane with no queries, at a position that the main engine has reached.
    pub fn spawn(main: &Engine, position: (Arc<Snapshot>, Micros), lateness: LagPolicy) -> Result<Self> {
        let state = Mutex::new(State { time: position.1, ..State::default() });
        let channel =
            Arc::new(LaneChannel { host: main.outbox.host.clone(), lateness, state, has_commands: Condvar::new() });
        let progress_log =
            main.outbox.progress_log.as_ref().map(|_| Box::new(LaneProgress(channel.clone())) as Box<dyn ProgressLog>);
        let outbox = super::Outbox::new(channel.clone(), progress_log, 0);
        let engine = Engine::new(main.runtime.clone(), main.memory, position, Role::Lane, outbox);
        let thread =
            std::thread::Builder::new().stack_size(stardb_functions::STACK_BYTES).name("heavy queries".to_owned());
        let thread_channel = channel.clone();
        let run = move || vital::run("thread for heavy queries", || thread_channel.run(engine));
        thread.spawn(run).map(|_| Self(channel)).map_err(Error::internal)
    }

    pub fn lag_policy(&self) -> LagPolicy {
        self.0.lateness
    }

    fn queue(&self, put: impl FnOnce(&mut VecDeque<(LaneCommand, Instant)>)) {
        let mut state = self.0.state.lock();
        put(&mut state.commands);
        state.due = None;
        self.0.has_commands.notify_one();
    }

    /// Queues an event. A commit to relations that the lane's queries do not read is queued as a tick.
    pub fn follow(&self, event: &Event, is_read: &dyn Fn(ObjectId) -> bool) {
        let command = match event {
            Event::Commit(commit) if commit.concerns(is_read) => {
                let permit =
                    (self.0.lateness == LagPolicy::SlowsWriters).then(|| self.0.host.hold_back(commit, is_read));
                LaneCommand::Follow(Event::Commit(commit.clone()), permit.flatten())
            }
            Event::Commit(Commit { snapshot, .. }) => {
                LaneCommand::Follow(Event::Tick(snapshot.clone(), snapshot.time), None)
            }
            Event::Tick(snapshot, time) => LaneCommand::Follow(Event::Tick(snapshot.clone(), *time), None),
            Event::Flush(_) => return,
        };
        self.queue(|commands| {
            let is_tick = |command: &LaneCommand| matches!(command, LaneCommand::Follow(Event::Tick(..), _));
            commands.pop_back_if(|(last, _)| is_tick(last) && is_tick(&command));
            commands.push_back((command, Instant::now()));
        });
    }

    /// Queues work behind all events so far.
    pub fn run_after_events(&self, work: Work) {
        self.queue(|commands| commands.push_back((LaneCommand::Do(work), Instant::now())));
    }

    /// Queues work behind any other queued work, but ahead of the events that came after that.
    pub fn run_before_events(&self, work: Work) {
        self.queue(|commands| {
            commands.insert(
                commands
                    .iter()
                    .rposition(|(command, _)| matches!(command, LaneCommand::Do(_)))
                    .map_or(0, |last| last + 1),
                (LaneCommand::Do(work), Instant::now()),
            )
        });
    }

    pub fn take_outputs(&self) -> Vec<LaneOutput> {
        std::mem::take(&mut self.0.state.lock().outputs)
    }

    pub fn next_due(&self) -> Micros {
        self.0.state.lock().due.unwrap_or(Micros::MAX)
    }

    /// How far the lane is behind the clock, or zero if it is idle.
    pub fn lag(&self) -> Micros {
        let state = self.0.state.lock();
        if state.due.is_none() { self.0.host.now() - state.time } else { 0 }
    }

    /// The lane's latest report on a query.
    pub fn report(&self, query: ObjectId) -> Option<QueryReport> {
        self.0.state.lock().reports.iter().find(|report| report.id == query).cloned()
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        *self.0.state.lock() = State { is_closed: true, ..State::default() };
        self.0.has_commands.notify_one();
    }
}

impl LaneChannel {
    /// The next run of events, up to and including one piece of work. Empty after a timeout, and `None` once closed.
    fn next_commands(&self, timeout: Duration) -> Option<Vec<(LaneCommand, Instant)>> {
        let mut state = self.state.lock();
        let mut commands = Vec::new();
        let mut rows = 0;
        self.has_commands.wait_while_for(&mut state, |state| state.commands.is_empty() && !state.is_closed, timeout);
        while let Some(command) = state.commands.pop_front_if(|_| rows < RUN_ROWS) {
            rows += match &command.0 {
                LaneCommand::Follow(Event::Commit(commit), _) => commit.rows(),
                LaneCommand::Follow(..) => 0,
                LaneCommand::Do(_) => RUN_ROWS,
            };
            commands.push(command);
        }
        (!state.is_closed).then_some(commands)
    }

    fn run(&self, mut engine: Engine) {
        let mut tidied = Instant::now();
        let mut timeout = TIDY_EVERY;
        while let Some(commands) = self.next_commands(timeout) {
            let mut events = Vec::new();
            let mut permits = Vec::new();
            let mut last = None;
            vital::begin_round("thread for heavy queries");
            if let LagPolicy::EndsAfter(timeout) = self.lateness {
                engine.watchdog.state.lock().set_behind(commands.first().map(|(_, queued)| (*queued, timeout)));
            }
            for (command, _) in commands {
                match command {
                    LaneCommand::Follow(event, permit) => {
                        events.push(event);
                        permits.push(permit);
                    }
                    LaneCommand::Do(work) => last = Some(work),
                }
            }
            engine.follow(events);
            if tidied.elapsed() >= TIDY_EVERY {
                engine.tidy();
                tidied = Instant::now();
            }
            let start = Instant::now();
            _ = engine.write_progress();
            engine.flush();
            engine.load.note(start.elapsed());
            drop(permits);
            if let Some(work) = last {
                work(&mut engine);
            }
            let reports = engine.running_reports();
            let due = engine.next_due();
            let mut state = self.state.lock();
            state.reports = reports;
            state.time = engine.time;
            state.due = state.commands.is_empty().then_some(due);
            drop(state);
            self.host.wake();
            timeout = if engine.use_spare_time() { SPARE_TIME_EVERY } else { TIDY_EVERY };
        }
    }
}

struct LaneProgress(Arc<LaneChannel>);

impl ProgressLog for LaneProgress {
    fn is_long(&self) -> bool {
        false
    }

    fn write(&mut self, record: ProgressRecord, _: bool) -> Result<()> {
        self.0.state.lock().outputs.push(LaneOutput::Progress(record));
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
            true => self.state.lock().outputs.push(LaneOutput::Message(query.clone(), message.clone())),
            false => self.host.send(query, message, false),
        }
    }

    /// The main engine has already asked for the rows that the lane's queries need.
    fn supply(&self, _: &dyn Fn(&mut NeededStreams)) -> Result<Option<Arc<Snapshot>>> {
        Ok(None)
    }

    fn prepared(&self, _: ObjectId) -> Option<Arc<Program>> {
        None
    }

    fn start(&self, job: RefreshJob) {
        self.host.start(job);
    }

    fn run(&self, job: RefreshJob) -> Result<Arc<QueryResult>> {
        self.host.run(job)
    }

    fn targets(&self) -> &TargetQueue {
        self.host.targets()
    }

    fn recorded_seq(&self, name: ObjectId) -> u64 {
        self.host.recorded_seq(name)
    }

    fn hold_back(&self, commit: &Commit, is_read: &dyn Fn(ObjectId) -> bool) -> Option<BackpressurePermit> {
        self.host.hold_back(commit, is_read)
    }

    /// A lane's back-pressure permits already name the relations that it is late for.
    fn blame(&self, _: &[ObjectId]) {}

    fn is_wanted(&self, query: ObjectId) -> bool {
        !self.state.lock().is_closed && self.host.is_wanted(query)
    }

    fn wake(&self) {
        self.host.wake();
    }
}
