//! The running operators of many queries. Equal parts of their plans are one node, with one synopsis.
//!
//! A round visits the nodes that have a change waiting, and no others, in the order that its [`agenda`] gives. Where a
//! node has many readers with conditions, its router gives each only the rows that it may want, and those that differ
//! only in constants are one [`shared_plan`].

mod agenda;
mod attach;
mod delay;
mod dump;
mod inspect;
mod members;
mod sampling;
mod saved;
mod shared_plan;
mod sources;
mod watch;

use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use slab::Slab;
use stardb_functions::long_work::repeatably;
use stardb_query::scan::TimeWindow;
use stardb_storage::{self as storage, Micros, ObjectId, Snapshot, Table, interrupt};
use stardb_types::{Error, Result};

use self::agenda::{Admission, Agenda};
pub(super) use self::attach::{AttachOptions, Attachment};
pub(super) use self::delay::{Delay, Earliest};
use self::dump::{DumpExtent, PastStreams};
pub(super) use self::saved::SavedSynopses;
use self::shared_plan::{Member, SharedPlan};
pub(super) use self::sources::stream_in;
use self::sources::{RowWindowStore, Source, SourceGroup};
use self::watch::CommitProgress;
pub(super) use self::watch::{NodeEffort, NodeWatchdog, Stage};
use crate::delta::{Delta, Encoded, RowError, RowErrors};
use crate::operators::{ChangeProperties, NowLifetime, Operator, Round};
use crate::panes::Timeline;
use crate::profile::{Profile, Volume};
use crate::routing::{Route, Router};

/// The first so many readers of a node or of a stream's window have operators of their own, and see every row.
const FEW_READERS: usize = 8;
/// A node with more users than this is not taken for a heavy query: they stay where they are.
const MAX_WATCHED_USERS: usize = 4096;

pub(super) type NodeId = u32;
type Users = IndexSet<ObjectId, RandomState>;

enum NodeBody {
    Stream(Box<Source>),
    Store(Box<RowWindowStore>),
    /// A table, and how many of its columns the node gives.
    Table(Arc<Table>, usize),
    Operator(Box<dyn Operator>),
    SharedPlan(Box<SharedPlan>),
}

struct Node {
    key: Arc<attach::NodeKey>,
    body: NodeBody,
    inputs: Vec<NodeId>,
    /// The nodes that read all of this node's rows.
    consumers: IndexSet<NodeId, RandomState>,
    /// Finds the other readers of each row.
    router: Router,
    /// The route by which this node gets its input's rows, if it is not a consumer of all.
    route: Option<Box<Route>>,
    /// The queries whose plans contain this node.
    users: Users,
    /// The queries whose result is this node's result.
    roots: Users,
    properties: ChangeProperties,
    /// The rows that fail in this node itself, not in its inputs.
    errors: RowErrors,
    max_bytes: usize,
    /// The stream, if the node's only input derives from that stream's rows and never loses a row. Only such an
    /// operator's synopsis is saved.
    append_only_stream: Option<ObjectId>,
    /// The name that the node's synopsis is saved under.
    saved_name: u64,
    has_failed: bool,
    profile: Profile,
}

impl Node {
    fn bytes(&self) -> usize {
        match &self.body {
            NodeBody::Store(store) => store.window.bytes(),
            NodeBody::Operator(operator) => operator.bytes(),
            NodeBody::Stream(_) | NodeBody::Table(..) | NodeBody::SharedPlan(_) => 0,
        }
    }

    fn enforce_limit(&mut self) -> Result<()> {
        if let NodeBody::Operator(operator) = &mut self.body {
            return dump::enforce_limit(&mut **operator, self.max_bytes);
        }
        if self.bytes() > self.max_bytes { Err(storage::Error::StateLimit(self.max_bytes).into()) } else { Ok(()) }
    }
}

/// What a round has done to one query.
#[derive(Default)]
pub(super) struct AffectedQuery {
    /// The changes of its row errors.
    pub errors: Vec<RowError>,
    /// Its part of a shared plan's output.
    pub rows: Range<usize>,
}

/// The changes of a query's result: some rows of a delta, which may have been encoded already.
pub(super) struct ResultChanges<'a> {
    pub delta: &'a Delta,
    pub rows: Range<usize>,
    pub encoded: Option<&'a Encoded>,
}

/// What a round has done to the queries.
#[derive(Default)]
pub(super) struct RoundChanges {
    /// The queries whose result or row errors have changed.
    pub affected: IndexMap<ObjectId, AffectedQuery, RandomState>,
    /// The queries that cannot go on.
    pub failed: Vec<(ObjectId, Error)>,
    agenda: Agenda,
    /// The output of each shared plan.
    encoded: HashMap<NodeId, Encoded>,
}

impl RoundChanges {
    /// A query's changes, given the [`AffectedQuery::rows`] that it has.
    pub fn changes(&self, attachment: &Attachment, rows: Range<usize>) -> Option<ResultChanges<'_>> {
        let delta = self.agenda.changes(attachment.root)?;
        let rows = if attachment.member.is_some() { rows } else { 0..delta.len() };
        Some(ResultChanges { delta, rows, encoded: self.encoded.get(&attachment.root) })
    }
}

pub(super) struct Graph {
    /// Whether a commit comes in steps, and the clock visits every instant. Otherwise only the net
    /// change matters, and all is step zero.
    is_stepwise: bool,
    pub snapshot: Arc<Snapshot>,
    pub time: Micros,
    /// Set if the graph is that of one query in event time.
    pub delay: Option<Delay>,
    /// How many rows have entered or left its windows.
    pub moved_rows: usize,
    nodes: HashMap<NodeId, Node>,
    by_key: HashMap<Arc<attach::NodeKey>, NodeId>,
    next_id: NodeId,
    /// The members of all shared plans.
    members: Slab<Member>,
    source_groups: HashMap<(ObjectId, TimeWindow), SourceGroup>,
    timelines: HashMap<ObjectId, Timeline>,
    tables: BTreeSet<NodeId>,
    /// The nodes that hold the results of queries which other queries read.
    results: HashMap<ObjectId, NodeId>,
    /// The operators that the clock alone can change.
    timed: BTreeSet<NodeId>,
    /// The `[NOW]` windows.
    now_windows: HashMap<NodeId, NowLifetime>,
    /// The time that each node has taken since [`Self::take_busy`] was last called.
    busy: HashMap<NodeId, Duration>,
    /// The most bytes that the queues between nodes have held at once.
    pub peak_queue_bytes: usize,
    admission: Admission,
    /// Whether any source has been asked to keep its rows in order.
    keeps_order: bool,
    pub watchdog: Option<Arc<dyn NodeWatchdog>>,
    progress: Option<CommitProgress>,
    #[cfg(test)]
    is_first_in_first_out: bool,
}

impl Graph {
    pub fn new(is_stepwise: bool, snapshot: Arc<Snapshot>, time: Micros) -> Self {
        Self {
            is_stepwise,
            snapshot,
            time,
            delay: None,
            moved_rows: 0,
            nodes: HashMap::default(),
            by_key: HashMap::default(),
            next_id: 0,
            members: Slab::new(),
            source_groups: HashMap::default(),
            timelines: HashMap::default(),
            tables: BTreeSet::new(),
            results: HashMap::default(),
            timed: BTreeSet::new(),
            now_windows: HashMap::default(),
            busy: HashMap::default(),
            peak_queue_bytes: 0,
            admission: Admission::default(),
            keeps_order: false,
            watchdog: None,
            progress: None,
            #[cfg(test)]
            is_first_in_first_out: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// A query's share of the synopses in its plan.
    pub fn bytes(&self, attachment: &Attachment) -> usize {
        attachment.nodes.iter().map(|id| &self.nodes[id]).map(|node| node.bytes() / node.users.len()).sum()
    }

    /// The rows that fail anywhere in a query's plan.
    pub fn row_errors(&self, attachment: &Attachment) -> RowErrors {
        let mut errors = RowErrors::default();
        attachment.nodes.iter().for_each(|id| errors.add_all(&self.nodes[id].errors));
        attachment.member.iter().for_each(|member| errors.add_all(&self.members[*member as usize].errors));
        errors
    }

    /// Has a query's operators give up what memory they can.
    pub fn shrink(&mut self, attachment: &Attachment) -> Result<()> {
        attachment.nodes.iter().try_for_each(|id| match self.nodes.get_mut(id) {
            Some(Node { body: NodeBody::Operator(operator), .. }) => operator.shrink(),
            _ => Ok(()),
        })
    }

    /// Makes the graph its naive twin, which admits a burst whole and runs the nodes in the order in which they get
    /// work.
    #[cfg(test)]
    pub fn make_first_in_first_out(&mut self) {
        self.is_first_in_first_out = true;
        self.admission = Admission::UNBOUNDED;
    }

    fn start_round(&self) -> RoundChanges {
        #[cfg(test)]
        if self.is_first_in_first_out {
            let mut round_changes = RoundChanges::default();
            round_changes.agenda.first_in_first_out = Some(0);
            return round_changes;
        }
        RoundChanges::default()
    }

    /// Queues a node's output for its consumers, or fails the node's queries if the output is an error.
    fn emit(&mut self, id: NodeId, result: Result<Delta>, errors: Vec<RowError>, round_changes: &mut RoundChanges) {
        let Some(node) = self.nodes.get_mut(&id).filter(|node| !node.has_failed) else { return };
        let routed = result.and_then(|delta| {
            let matches = catch_panics(|| node.enforce_limit().and_then(|()| node.router.route(&delta)))?;
            Ok((delta, matches))
        });
        let (delta, matches) = match routed {
            Ok(routed) => routed,
            Err(error) => {
                node.has_failed = true;
                return round_changes.failed.extend(node.users.iter().map(|query| (*query, error.clone())));
            }
        };
        if !errors.is_empty() {
            errors.iter().for_each(|row_error| node.errors.add(&row_error.error, row_error.count));
            node.users
                .iter()
                .for_each(|query| round_changes.affected.entry(*query).or_default().errors.extend_from_slice(&errors));
        }
        if delta.is_empty() {
            return;
        }
        let node = &self.nodes[&id];
        // If the node is some query's root, the sinks count as one more reader, when the round is over.
        let readers = node.consumers.len() + usize::from(!node.roots.is_empty());
        for (id, consumer) in node.consumers.iter().map(|id| (*id, &self.nodes[id])) {
            match consumer.inputs.len() {
                1 => round_changes.agenda.make_ready(id, consumer.profile.release_rate(readers) as i64),
                _ => round_changes.agenda.wait(id),
            }
        }
        for query in &node.roots {
            round_changes.affected.entry(*query).or_default();
        }
        round_changes.agenda.enqueue(id, delta, matches, readers);
    }

    /// Runs the nodes that have work. A round that brings stream rows needs `past`, for joins that reload pruned rows.
    fn run(&mut self, mut round_changes: RoundChanges, mut round: Round, past: Option<&PastStreams>) -> RoundChanges {
        let mut start = Instant::now();
        while let Some(id) = round_changes.agenda.next() {
            // The node is taken out of the graph while it runs, because it may have to read the nodes below it.
            let Some(mut node) = self.nodes.remove(&id) else { continue };
            let intake = round_changes.agenda.pending_rows.remove(&id);
            let mut inputs = node.inputs.clone();
            round.max_bytes = node.max_bytes;
            let users = std::mem::take(&mut node.users);
            let mut shared = None;
            let result = self.watched((id, &users), false, || match (&node.body, &intake) {
                _ if node.has_failed => Ok(Delta::default()),
                (NodeBody::SharedPlan(plan), _) => {
                    let (delta, owners, encoded) =
                        self.step_shared_plan((id, plan), intake.as_ref(), &round_changes.agenda)?;
                    shared = Some((owners, encoded));
                    Ok(delta)
                }
                (_, Some(intake)) => self.read_pending(&mut node.body, intake),
                (_, None) => self.step((id, &mut node), &round_changes.agenda, &mut round, past),
            });
            if let Some((owners, encoded)) = shared.filter(|_| result.is_ok()) {
                self.deal_out(owners, &mut round_changes);
                round_changes.encoded.insert(id, encoded);
            }
            node.users = users;
            inputs.sort_unstable();
            inputs.dedup();
            self.nodes.insert(id, node);
            self.emit(id, result, std::mem::take(&mut round.errors), &mut round_changes);
            let mut taken = Volume { rows: intake.map_or(0, |intake| intake.rows()), bytes: 0 };
            let routed_rows = round_changes.agenda.routed_to(id).map(|(_, matches, _)| matches.len());
            for input in inputs {
                let volume = round_changes.agenda.volume(input);
                taken.rows += routed_rows.unwrap_or(volume.rows);
                taken.bytes += volume.bytes;
                round_changes.agenda.release(input);
            }
            let end = Instant::now();
            let elapsed = end - start;
            start = end;
            *self.busy.entry(id).or_default() += elapsed;
            if let Some(node) = self.nodes.get_mut(&id) {
                node.profile.note(self.time, taken, round_changes.agenda.volume(id), elapsed);
            }
        }
        self.peak_queue_bytes = self.peak_queue_bytes.max(round_changes.agenda.peak_bytes);
        round_changes
    }

    fn step(
        &self,
        (id, node): (NodeId, &mut Node),
        agenda: &Agenda,
        round: &mut Round,
        past: Option<&PastStreams>,
    ) -> Result<Delta> {
        let NodeBody::Operator(operator) = &mut node.body else { return Ok(Delta::default()) };
        if let Some((rows, matches, _)) = agenda.routed_to(id) {
            let rows = rows.reordered(matches.iter().map(|found| found.row).collect())?;
            return dump::with_allocation_limit(node.max_bytes, || operator.step(&[&rows], round));
        }
        let none = Delta::default();
        let inputs: Vec<_> = node.inputs.iter().map(|input| agenda.changes(*input).unwrap_or(&none)).collect();
        if let Some(input) = operator.starts_storing(&inputs) {
            let mut uncounted = Round::at(self.time, node.max_bytes);
            self.load_input(&mut **operator, (input, node.inputs[input]), DumpExtent::Present, &mut uncounted)?;
            // The loaded rows include this round's changes, which the step below applies, so those are taken out again.
            operator.load(input, &inputs[input].clone().negated(), &mut uncounted)?;
        }
        for input in operator.inputs_to_reload(&inputs, round)? {
            let past = past.ok_or_else(|| Error::internal("rows have come that no stream has brought"))?;
            self.dump_of(node.inputs[input], DumpExtent::Past(past), &mut |rows| operator.reload(input, &rows))?;
        }
        dump::with_allocation_limit(node.max_bytes, || operator.step(&inputs, round))
    }

    /// Takes in a change to the result of a query with SYNC.
    pub fn follow_result(&mut self, query: ObjectId, delta: &Delta, errors: Vec<RowError>) -> RoundChanges {
        let mut round_changes = self.start_round();
        let mut round = Round::at(self.time, usize::MAX);
        if let Some(&id) = self.results.get(&query)
            && let Some(Node { body: NodeBody::Operator(operator), .. }) = self.nodes.get_mut(&id)
        {
            let result = operator.step(&[delta], &mut round);
            self.emit(id, result, errors, &mut round_changes);
        }
        self.run(round_changes, round, None)
    }

    /// Empties the `[NOW]` windows whose lifetime has ended.
    pub fn end_now_windows(&mut self, has_ended: impl Fn(NowLifetime) -> bool) -> RoundChanges {
        let ended: Vec<_> =
            self.now_windows.iter().filter(|(_, lifetime)| has_ended(**lifetime)).map(|(id, _)| *id).collect();
        let mut round_changes = self.start_round();
        for id in ended {
            if let Some(Node { body: NodeBody::Operator(operator), .. }) = self.nodes.get_mut(&id) {
                let leaving = operator.after_instant();
                self.emit(id, leaving, Vec::new(), &mut round_changes);
            }
        }
        self.run(round_changes, Round::at(self.time, usize::MAX), None)
    }
}

/// Runs work for some queries. A panic in the work fails only those queries, and the load of other statements does not
/// fail it.
pub(super) fn catch_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(|| repeatably(work))).unwrap_or_else(|payload| {
        match interrupt::is_interruption(&*payload) {
            true => resume_unwind(payload),
            false => Err(Error::internal("a continuous query panicked")),
        }
    })
}
