//! What the engine does when it is short of time: queries with `max_error` are sampled, and heavy ones move to lanes.
//!
//! All sampled queries get the same relative error, which minimises the largest error. The engine picks the least error
//! at which it has time to spare, and no query's error exceeds its own `max_error`.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use stardb_storage::{Micros, ObjectId};
use stardb_types::Result;

use super::running::{QueryBody, RunningQuery};
use super::watchdog::{STALL, reads_of, too_slow};
use super::{Engine, Role};
use crate::approximate::Weights;

/// The load is judged over periods at least this long.
const PERIOD: Duration = Duration::from_millis(250);
/// The share of its time at which the engine is overloaded, and the share that sampling aims at.
const OVERLOADED: f64 = 0.85;
const AIM: f64 = 0.55;
/// Sampling starts at `FIRST_ERROR` times the largest `max_error`, and stops below `LAST_ERROR` times it.
const FIRST_ERROR: f64 = 1.0 / 2.0;
const LAST_ERROR: f64 = 1.0 / 64.0;
/// Rates are set for this share of an error, since a window changes before they are set again.
const MARGIN: f64 = 0.8;
/// An engine that takes in a commit this late is overloaded, whatever it has spent its time on.
const BEHIND: Micros = 300_000;
/// At this delay a read-only user's heavy query that cannot move is ended.
const FAR_BEHIND: Micros = 1_000_000;
/// Two clocks may drift apart by this much in a period.
const DRIFT: Micros = 1000;
/// A query is heavy if it has taken this long in a period, and at least a third of what the heaviest has.
const HEAVY: Duration = Duration::from_millis(80);
/// Skipped rows are repaired in batches that take about this long.
const REPAIR_TIME: Duration = Duration::from_millis(40);

pub(super) struct Load {
    since: Instant,
    busy: Duration,
    has_stalled: bool,
    is_behind: bool,
    is_far_behind: bool,
    /// The least that a commit has been late by, which in a cluster is the difference between two clocks.
    least_delay: Micros,
    /// The time spent on each query's messages.
    sending: HashMap<ObjectId, Duration>,
    /// The share of the last period that the engine has worked for.
    usage: f64,
    /// The queries that can be sampled, and the error that they are sampled for, or zero.
    pub tolerant: BTreeSet<ObjectId>,
    error: f64,
    repair_rows: usize,
    next_repair: Instant,
}

impl Default for Load {
    fn default() -> Self {
        let busy = Duration::ZERO;
        let sending = HashMap::default();
        let tolerant = BTreeSet::new();
        let now = Instant::now();
        Self {
            since: now,
            busy,
            has_stalled: false,
            is_behind: false,
            is_far_behind: false,
            least_delay: Micros::MAX,
            sending,
            usage: 0.0,
            tolerant,
            error: 0.0,
            repair_rows: 256,
            next_repair: now,
        }
    }
}

impl Load {
    pub fn note(&mut self, busy: Duration) {
        self.busy += busy;
        self.has_stalled |= busy >= STALL;
    }

    pub fn note_delay(&mut self, delay: Micros) {
        self.least_delay = self.least_delay.min(delay);
        self.is_behind |= delay - self.least_delay > BEHIND;
        self.is_far_behind = delay - self.least_delay > FAR_BEHIND;
    }

    pub fn forget_delays(&mut self) {
        self.least_delay = Micros::MAX;
    }

    pub fn note_sending(&mut self, query: ObjectId, busy: Duration) {
        *self.sending.entry(query).or_default() += busy;
    }

    /// Adjusts the target error to the load. The work for a sample goes with the inverse square of its error.
    fn set_error(&mut self, largest: f64) {
        let error = match std::mem::take(&mut self.is_behind) || self.usage > OVERLOADED {
            true => (2.0 * self.error).max(FIRST_ERROR * largest),
            false => self.error * (self.usage / AIM).sqrt(),
        };
        self.error = if error < LAST_ERROR * largest { 0.0 } else { error.min(largest) };
    }
}

impl Engine {
    /// Measures the load, relieves the engine if it is late, and sets the sampling rates. Called between events.
    pub(super) fn manage_load(&mut self) {
        self.watchdog.state.lock().may_move = self.may_move() && self.has_room_for_a_lane();
        let elapsed = self.load.since.elapsed();
        if elapsed >= PERIOD {
            self.load.usage = std::mem::take(&mut self.load.busy).div_duration_f64(elapsed);
            let mut costs = std::mem::take(&mut self.load.sending);
            let nodes = [self.stepwise.take_busy(), self.periodic.take_busy()];
            let is_late = std::mem::take(&mut self.load.has_stalled) || self.load.usage > OVERLOADED;
            if is_late {
                for (graph, nodes) in [&self.stepwise, &self.periodic].into_iter().zip(nodes) {
                    nodes.into_iter().for_each(|(node, busy)| {
                        graph.users_of(node).for_each(|id| *costs.entry(id).or_default() += busy)
                    });
                }
                self.relieve(costs);
            } else {
                self.watchdog.blame([]);
            }
            let tolerances = self
                .load
                .tolerant
                .iter()
                .filter_map(|id| self.queries.all.get(id)?.program.definition.limits.tolerance);
            let largest = tolerances.map(|tolerance| tolerance.max_error).fold(0.0, f64::max);
            self.load.set_error(largest);
            self.load.since = Instant::now();
            self.load.least_delay = self.load.least_delay.saturating_add(DRIFT);
        }
        for id in self.load.tolerant.clone() {
            if self.queries.all.get(&id).is_some_and(|query| elapsed >= PERIOD || query.always_samples()) {
                self.with_query(id, Self::set_rates);
            }
        }
    }

    fn set_rates(&mut self, query: &mut RunningQuery) -> Result<()> {
        let (QueryBody::Operators(sink), Some(schedule), Some(tolerance)) =
            (&query.body, &query.schedule, query.program.definition.limits.tolerance)
        else {
            return Ok(());
        };
        let error =
            if tolerance.always_samples { tolerance.max_error } else { self.load.error.min(tolerance.max_error) };
        let weights = match error {
            0.0 => Weights::even(1),
            _ if schedule.lock().is_due() => Weights::within(MARGIN * error, &self.periodic.strata(&sink.attachment)?),
            _ => return Ok(()),
        };
        schedule.lock().set(weights, self.periodic.snapshot.commit);
        Ok(())
    }

    /// Under a manual clock nothing is late.
    fn may_move(&self) -> bool {
        self.role != Role::Lane
            && self.unstarted.is_none()
            && self.outbox.failure.is_none()
            && !self.outbox.host.has_manual_clock()
    }

    /// Ends, moves or blames the heavy queries of a period, as the [watchdog](super::watchdog) does within one event.
    fn relieve(&mut self, mut costs: HashMap<ObjectId, Duration>) {
        let heaviest = costs.values().copied().max().unwrap_or_default();
        if self.watchdog.state.lock().should_shed_load() {
            let ended = costs.iter().filter(|(_, cost)| **cost >= heaviest / 3);
            self.queries.failed.extend(ended.map(|(id, _)| (*id, too_slow())));
            self.stop_failed();
        }
        costs.retain(|_, cost| *cost >= HEAVY.max(heaviest / 3));
        for (id, _) in Vec::from_iter(costs.extract_if(|id, _| !self.outbox.host.is_wanted(*id))) {
            self.remove(id);
        }
        if self.may_move() && !costs.is_empty() {
            self.move_heavy(&costs);
            let staying = costs.keys().filter_map(|id| self.queries.all.get(id));
            let ended = staying.filter(|query| query.is_expendable && self.load.is_far_behind);
            self.queries.failed.extend(Vec::from_iter(ended.map(|query| (query.program.definition.id, too_slow()))));
            self.stop_failed();
        }
        self.watchdog.blame(costs.keys().filter_map(|id| Some(&*self.queries.all.get(id)?.program.definition)));
    }

    /// Moves the heavy queries away from the light ones. A query that sampling may yet make light stays for now.
    fn move_heavy(&mut self, costs: &HashMap<ObjectId, Duration>) {
        let read = reads_of(self.queries.all.values().map(|query| &*query.program.definition));
        let heavy = costs.keys().filter_map(|id| Some((*id, self.queries.all.get(id)?)));
        let (sampled, exact): (Vec<_>, Vec<_>) =
            heavy.filter(|(_, query)| self.can_move(query, &read)).partition(|(id, _)| self.load.tolerant.contains(id));
        let is_at_max_error = |query: &RunningQuery| {
            query.program.definition.limits.tolerance.is_some_and(|tolerance| self.load.error >= tolerance.max_error)
        };
        let moved = if exact.is_empty() {
            sampled.into_iter().filter(|(_, query)| is_at_max_error(query)).collect()
        } else {
            exact
        };
        let is_worth_it = moved.len() < self.queries.all.len() || moved.iter().any(|(_, query)| query.is_expendable);
        let moved: BTreeSet<_> = moved.into_iter().map(|(id, _)| id).collect();
        if !moved.is_empty() && is_worth_it {
            self.move_to_lanes(&Vec::from_iter(moved));
        }
    }

    /// Repairs samples by adding skipped rows, if there is time. Returns whether to call this again soon.
    pub fn use_spare_time(&mut self) -> bool {
        self.manage_load();
        let needs_repair = |query: &RunningQuery| {
            !query.always_samples()
                && query.schedule.as_ref().is_some_and(|schedule| schedule.lock().to_repair().is_some())
        };
        let to_repair = self.load.tolerant.iter().copied().find(|id| {
            self.queries
                .all
                .get(id)
                .is_some_and(|query| needs_repair(query) && matches!(query.body, QueryBody::Operators(_)))
        });
        if let Some(id) = to_repair
            .filter(|_| self.load.error == 0.0 && self.load.usage < AIM && Instant::now() >= self.load.next_repair)
        {
            let start = Instant::now();
            if let Some(QueryBody::Operators(sink)) = self.queries.all.get(&id).map(|query| &query.body)
                && let Some((round, busy)) = self.periodic.repair(&sink.attachment, self.load.repair_rows)
            {
                // Finding the rows takes as long however few they are.
                let growth = REPAIR_TIME.max(start.elapsed() - busy).div_duration_f64(busy).clamp(0.25, 2.0);
                self.load.repair_rows = ((self.load.repair_rows as f64 * growth) as usize).clamp(16, 1 << 16);
                self.hold_changes(round);
                self.stop_failed();
            }
            self.load.next_repair = Instant::now() + start.elapsed();
        }
        to_repair.is_some() || self.load.error > 0.0
    }

    pub(super) fn describe_load(&self) -> String {
        let queued = self.stepwise.peak_queue_bytes.max(self.periodic.peak_queue_bytes);
        let place = if self.role == Role::Lane { "Thread for heavy queries" } else { "Main thread" };
        format!("{place}: busy={:.0}%, peak queues={queued} bytes", 100.0 * self.load.usage.min(1.0))
    }
}
