//! Reads out a node's whole result, and loads it into another node's synopsis.

use std::sync::Arc;

use stardb_storage::{self as storage, Micros, ObjectId, Segment, Snapshot, interrupt};
use stardb_types::{Error, Result};

use super::attach::ResultId;
use super::saved::StreamPosition;
use super::{Graph, NodeBody, NodeId, stream_in};
use crate::delta::Delta;
use crate::operators::{Operator, Round};
use stardb_storage::Stream;

/// An operator is loaded in batches of `max_bytes / ROW_BYTES` rows, and can free memory after each.
const ROW_BYTES: usize = 2048;
/// How far beyond its limit an operator may allocate for one batch. A smaller limit counts as this much.
const STEP_BYTES: usize = 32 << 20;

/// The streams as they were before the round at hand.
pub(super) struct PastStreams {
    pub snapshot: Arc<Snapshot>,
    pub time: Micros,
    /// The segments appended since that snapshot, and which of their rows earlier rounds have delivered.
    pub appended: Vec<(ObjectId, Arc<Segment>, Vec<bool>)>,
}

/// Which rows of the streams a dump covers.
#[derive(Clone, Copy)]
pub(super) enum DumpExtent<'a> {
    Present,
    Since(StreamPosition),
    Past(&'a PastStreams),
    /// Only these rows of the one stream.
    Only(&'a Stream),
}

pub(super) type Out<'a> = &'a mut dyn FnMut(Delta) -> Result<()>;

/// Has an operator free memory once it is past half its limit, and fails if it is then still past the limit.
pub(super) fn enforce_limit(operator: &mut dyn Operator, max_bytes: usize) -> Result<()> {
    if operator.bytes() > max_bytes / 2 {
        operator.shrink()?;
    }
    if operator.bytes() > max_bytes { Err(storage::Error::StateLimit(max_bytes).into()) } else { Ok(()) }
}

/// Runs an operator's `work`, and fails it if it allocates far more than `max_bytes`.
pub(super) fn with_allocation_limit<T>(max_bytes: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let most = max_bytes.max(STEP_BYTES).saturating_add(STEP_BYTES);
    let watcher = |bytes| if bytes > most { Err(storage::Error::StateLimit(max_bytes)) } else { Ok(()) };
    interrupt::watch(&watcher, work)?
}

impl Graph {
    /// Gives a query's present rows, some at a time.
    pub fn dump(&self, result: ResultId, out: Out) -> Result<()> {
        self.dump_result(result, DumpExtent::Present, out)
    }

    /// Gives what some rows of a stream contribute to a query, if that is its [sole](crate::spec::OperatorPlan::sole_stream) one.
    pub fn dump_only(&self, result: ResultId, rows: &Stream, out: Out) -> Result<()> {
        self.dump_result(result, DumpExtent::Only(rows), out)
    }

    fn dump_result(&self, (root, member): ResultId, extent: DumpExtent, out: Out) -> Result<()> {
        let Some(member) = member else {
            return self.watched((root, &self.nodes[&root].users), true, || self.dump_of(root, extent, out));
        };
        let query = [self.members[member as usize].query].into_iter().collect();
        self.watched((root, &query), true, || {
            self.dump_member(member, extent, &mut |rows, _| if rows.is_empty() { Ok(()) } else { out(rows) })
        })
    }

    pub(super) fn dump_of(&self, id: NodeId, extent: DumpExtent, out: Out) -> Result<()> {
        let node = &self.nodes[&id];
        let mut out = |delta: Delta| {
            interrupt::check();
            if delta.is_empty() { Ok(()) } else { out(delta) }
        };
        match (&node.body, extent) {
            (NodeBody::Stream(source), DumpExtent::Past(PastStreams { snapshot, time, appended })) => {
                let stream = stream_in(snapshot, source.stream)?;
                source.dump(stream, *time, None, &mut |delta, _| out(delta))?;
                appended.iter().filter(|(id, ..)| *id == source.stream).try_for_each(|(_, segment, is_delivered)| {
                    let segment = segment.open();
                    let mut rows = segment.select(&source.filter_at(*time))?;
                    rows.retain(|row| is_delivered[*row as usize]);
                    if let Some(late) = &source.late {
                        late.read().take_from(&segment, &mut rows)?;
                    }
                    out(source.stamped(stream, &segment, &rows)?.0)
                })
            }
            (NodeBody::Stream(source), DumpExtent::Only(rows)) => {
                source.dump(rows, self.time, None, &mut |delta, _| out(delta))
            }
            (NodeBody::Stream(source), _) => {
                let since = if let DumpExtent::Since(since) = extent { Some(since) } else { None };
                source.dump(self.stream(source.stream)?, self.time, since, &mut |delta, stamps| {
                    out(source.sampled(delta, stamps)?.0)
                })
            }
            (NodeBody::SharedPlan(_), _) => Err(Error::internal("only its members read a shared plan")),
            (NodeBody::Store(store), _) => out(store.window.current_rows()?),
            (NodeBody::Table(table, width), _) => table
                .chunks()
                .try_for_each(|(rows, _)| out(Delta::of(rows.columns()[..*width].to_vec(), rows.num_rows(), 0, 1))),
            (NodeBody::Operator(operator), _) => {
                let mut uncounted = Round::at(self.time, node.max_bytes);
                self.replay(&**operator, &node.inputs, extent, &mut uncounted, &mut |rows, round| {
                    round.errors.clear();
                    out(rows)
                })
            }
        }
    }

    /// Gives an operator's whole result. The operator's own row errors go to `round`.
    pub(super) fn replay(
        &self,
        operator: &dyn Operator,
        inputs: &[NodeId],
        extent: DumpExtent,
        round: &mut Round,
        out: &mut dyn FnMut(Delta, &mut Round) -> Result<()>,
    ) -> Result<()> {
        let copies = operator.partitioned_copies(round.max_bytes);
        if copies.is_empty() && operator.replayed_inputs().is_empty() {
            return out(operator.current_rows()?, round);
        } else if copies.is_empty() {
            return operator.replayed_inputs().into_iter().try_for_each(|input| {
                self.dump_of(inputs[input], extent, &mut |rows| {
                    out(with_allocation_limit(round.max_bytes, || operator.pass(input, &rows, round))?, round)
                })
            });
        }
        for mut copy in copies {
            copy.stored_inputs()
                .into_iter()
                .try_for_each(|input| self.load_input(&mut *copy, (input, inputs[input]), extent, round))?;
            self.replay(&*copy, inputs, extent, round, out)?;
        }
        Ok(())
    }

    /// Loads one of an operator's inputs, given its position and its node.
    pub(super) fn load_input(
        &self,
        operator: &mut dyn Operator,
        (input, id): (usize, NodeId),
        extent: DumpExtent,
        round: &mut Round,
    ) -> Result<()> {
        self.dump_of(id, extent, &mut |rows| {
            rows.pieces((round.max_bytes / ROW_BYTES).max(1)).try_for_each(|piece| {
                operator.load(input, &piece?, round)?;
                enforce_limit(operator, round.max_bytes)
            })
        })
    }
}
