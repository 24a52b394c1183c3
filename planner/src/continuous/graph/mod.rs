//! The running operators of many queries. Equal parts of their plans are one node, with one synopsis.
//!
//! A node is younger than its inputs, so a round visits the nodes that have a change waiting in the
//! order of their ids, and no others.

mod attach;
mod saved;
mod sources;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use stardb_storage::standing::{Reach, Timeline};
use stardb_storage::{self as storage, Micros, ObjectId, Snapshot, Table};

pub(super) use self::attach::{Attachment, Terms};
pub(super) use self::saved::Saved;
use self::saved::Since;
pub(super) use self::sources::stream_in;
use self::sources::{Source, Store, Tap};
use super::delta::{Delta, Fault, Faults};
use super::operators::{Lifetime, Nature, Operator, Round};
use crate::{Error, Result};

pub(super) type NodeId = u32;

enum Body {
    Stream(Source),
    Store(Box<Store>),
    Table(Arc<Table>),
    Operator(Box<dyn Operator>),
}

struct Node {
    key: Arc<attach::Key>,
    body: Body,
    inputs: Vec<NodeId>,
    consumers: IndexSet<NodeId, RandomState>,
    /// The queries whose plans have it, and those whose result it is.
    users: IndexSet<ObjectId, RandomState>,
    roots: IndexSet<ObjectId, RandomState>,
    nature: Nature,
    /// The rows that fail in this very node.
    faults: Faults,
    max_bytes: usize,
    /// The stream, if all its input is that stream's rows as they come, with none ever leaving.
    follows: Option<ObjectId>,
    /// What its saved synopsis is known by.
    name: u64,
    has_failed: bool,
}

impl Node {
    fn bytes(&self) -> usize {
        match &self.body {
            Body::Store(store) => store.window.bytes(),
            Body::Operator(operator) => operator.bytes(),
            Body::Stream(_) | Body::Table(_) => 0,
        }
    }

    fn check_size(&self) -> Result<()> {
        if self.bytes() > self.max_bytes { Err(storage::Error::StateLimit(self.max_bytes).into()) } else { Ok(()) }
    }
}

/// What a round has done to the queries.
#[derive(Default)]
pub(super) struct Outcome {
    pub deltas: HashMap<NodeId, Delta>,
    /// The queries that it has reached, each with the faults that have come and gone.
    pub reached: IndexMap<ObjectId, Vec<Fault>, RandomState>,
    /// Those that cannot go on.
    pub failed: Vec<(ObjectId, Error)>,
    pending: BTreeSet<NodeId>,
}

pub(super) struct Graph {
    /// Whether a commit comes in steps, and the clock visits every instant. Otherwise only the net
    /// change matters, and all is step zero.
    is_stepwise: bool,
    pub snapshot: Arc<Snapshot>,
    pub time: Micros,
    nodes: HashMap<NodeId, Node>,
    by_key: HashMap<Arc<attach::Key>, NodeId>,
    next_id: NodeId,
    taps: HashMap<(ObjectId, Reach), Tap>,
    timelines: HashMap<ObjectId, Timeline>,
    tables: HashMap<ObjectId, NodeId>,
    /// The nodes of continuous queries that are read.
    results: HashMap<ObjectId, NodeId>,
    /// The operators that the clock alone can change.
    timed: BTreeSet<NodeId>,
    nows: HashMap<NodeId, Lifetime>,
}

impl Graph {
    pub fn new(is_stepwise: bool, snapshot: Arc<Snapshot>, time: Micros) -> Self {
        let (nodes, by_key, taps, timelines, tables, results, timed, nows) = Default::default();
        Self { is_stepwise, snapshot, time, nodes, by_key, next_id: 0, taps, timelines, tables, results, timed, nows }
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// A query's share of the synopses in its plan.
    pub fn bytes(&self, attachment: &Attachment) -> usize {
        attachment.nodes.iter().map(|id| &self.nodes[id]).map(|node| node.bytes() / node.users.len()).sum()
    }

    /// The rows that fail anywhere in a query's plan.
    pub fn faults(&self, attachment: &Attachment) -> Faults {
        let mut faults = Faults::default();
        attachment.nodes.iter().for_each(|id| faults.add_all(&self.nodes[id].faults));
        faults
    }

    /// Gives a node's present rows, some at a time.
    pub fn dump(&self, id: NodeId, out: &mut dyn FnMut(Delta) -> Result<()>) -> Result<()> {
        self.dump_since(id, None, &mut Round::at(self.time, self.nodes[&id].max_bytes), out)
    }

    /// The same for the rows that have come since some point. `round` gets the node's own faults.
    fn dump_since(
        &self,
        id: NodeId,
        since: Option<Since>,
        round: &mut Round,
        out: &mut dyn FnMut(Delta) -> Result<()>,
    ) -> Result<()> {
        let (node, mut out) = (&self.nodes[&id], |delta: Delta| if delta.is_empty() { Ok(()) } else { out(delta) });
        match &node.body {
            Body::Stream(source) => {
                source.dump(self.stream(source.stream)?, self.time, since, &mut |delta, _| out(delta))
            }
            Body::Store(store) => out(store.window.held()?),
            Body::Table(table) => {
                table.chunks().try_for_each(|(rows, _)| out(Delta::of(rows.columns().to_vec(), rows.num_rows(), 0, 1)))
            }
            Body::Operator(operator) if operator.replayed().is_empty() => out(operator.held()?),
            Body::Operator(operator) => operator.replayed().into_iter().try_for_each(|input| {
                let mut below = Round::at(self.time, node.max_bytes);
                self.dump_since(node.inputs[input], since, &mut below, &mut |rows| {
                    out(operator.pass(input, &rows, round)?)
                })
            }),
        }
    }

    /// Passes on what a node gives in a round.
    fn emit(&mut self, id: NodeId, result: Result<Delta>, faults: Vec<Fault>, outcome: &mut Outcome) {
        let Some(node) = self.nodes.get_mut(&id).filter(|node| !node.has_failed) else { return };
        let delta = match result.and_then(|delta| node.check_size().map(|()| delta)) {
            Ok(delta) => delta,
            Err(error) => {
                node.has_failed = true;
                return outcome.failed.extend(node.users.iter().map(|query| (*query, error.clone())));
            }
        };
        if !faults.is_empty() {
            faults.iter().for_each(|fault| node.faults.add(&fault.error, fault.count));
            node.users.iter().for_each(|query| outcome.reached.entry(*query).or_default().extend_from_slice(&faults));
        }
        if !delta.is_empty() {
            outcome.pending.extend(&node.consumers);
            node.roots.iter().for_each(|query| _ = outcome.reached.entry(*query).or_default());
            outcome.deltas.insert(id, delta);
        }
    }

    /// Runs the operators that have changes waiting.
    fn run(&mut self, mut outcome: Outcome, mut round: Round) -> Outcome {
        while let Some(id) = outcome.pending.pop_first() {
            // It is out of the graph meanwhile, because it may have to read the nodes below it.
            let Some(mut node) = self.nodes.remove(&id) else { continue };
            round.max_bytes = node.max_bytes;
            let result = guarded(|| self.step(&mut node, &outcome.deltas, &mut round));
            self.nodes.insert(id, node);
            self.emit(id, result, std::mem::take(&mut round.faults), &mut outcome);
        }
        outcome
    }

    fn step(&self, node: &mut Node, deltas: &HashMap<NodeId, Delta>, round: &mut Round) -> Result<Delta> {
        let (Body::Operator(operator), false, none) = (&mut node.body, node.has_failed, Delta::default()) else {
            return Ok(Delta::default());
        };
        let inputs: Vec<_> = node.inputs.iter().map(|input| deltas.get(input).unwrap_or(&none)).collect();
        if let Some(input) = operator.starts_storing(&inputs) {
            let mut uncounted = Round::at(self.time, node.max_bytes);
            self.dump(node.inputs[input], &mut |rows| {
                operator.load(input, &rows, &mut uncounted)?;
                if operator.bytes() > node.max_bytes {
                    Err(storage::Error::StateLimit(node.max_bytes).into())
                } else {
                    Ok(())
                }
            })?;
            // That input has had this round already, and the operator has not.
            operator.load(input, &inputs[input].clone().negated(), &mut uncounted)?;
        }
        operator.step(&inputs, round)
    }

    /// Takes in a change to the result of a query with SYNC.
    pub fn follow_result(&mut self, query: ObjectId, delta: &Delta, faults: Vec<Fault>) -> Outcome {
        let (mut outcome, mut round) = (Outcome::default(), Round::at(self.time, usize::MAX));
        if let Some(&id) = self.results.get(&query)
            && let Some(Node { body: Body::Operator(operator), .. }) = self.nodes.get_mut(&id)
        {
            let result = operator.step(&[delta], &mut round);
            self.emit(id, result, faults, &mut outcome);
        }
        self.run(outcome, round)
    }

    /// Empties the `[NOW]` windows whose stay has ended.
    pub fn end_nows(&mut self, has_ended: impl Fn(Lifetime) -> bool) -> Outcome {
        let ended: Vec<_> = self.nows.iter().filter(|(_, lifetime)| has_ended(**lifetime)).map(|(id, _)| *id).collect();
        let mut outcome = Outcome::default();
        for id in ended {
            if let Some(Node { body: Body::Operator(operator), .. }) = self.nodes.get_mut(&id) {
                let leaving = operator.after_instant();
                self.emit(id, leaving, Vec::new(), &mut outcome);
            }
        }
        self.run(outcome, Round::at(self.time, usize::MAX))
    }
}

/// Makes a panic the failure of the queries at hand, and of no others.
pub(super) fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(Error::internal("a continuous query panicked")))
}
