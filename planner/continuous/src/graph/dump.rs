//! Gives the rows that a node has, and loads them into another's synopsis.

use std::sync::Arc;

use stardb_storage::{self as storage, Micros, ObjectId, Segment, Snapshot, interrupt};
use stardb_types::Result;

use super::saved::Since;
use super::{Body, Graph, NodeId, stream_in};
use crate::delta::Delta;
use crate::operators::{Operator, Round};

/// An operator can give up memory after it has loaded as many rows as would fill its limit if each took this much.
const ROW_BYTES: usize = 2048;
/// What an operator may allocate for one batch beyond its limit, which counts as at least as much.
const STEP_BYTES: usize = 32 << 20;

/// The streams as they were before the round at hand.
pub(super) struct Past {
    pub snapshot: Arc<Snapshot>,
    pub time: Micros,
    /// The segments since that snapshot, and which of their rows earlier rounds have brought.
    pub appended: Vec<(ObjectId, Arc<Segment>, Vec<bool>)>,
}

/// Which rows of the streams a dump is of.
#[derive(Clone, Copy)]
pub(super) enum Extent<'a> {
    Present,
    Since(Since),
    Past(&'a Past),
}

pub(super) type Out<'a> = &'a mut dyn FnMut(Delta) -> Result<()>;

/// Has an operator give up memory when it nears its limit, and fails if it is past that all the same.
pub(super) fn fit(operator: &mut dyn Operator, max_bytes: usize) -> Result<()> {
    if operator.bytes() > max_bytes / 2 {
        operator.shrink()?;
    }
    if operator.bytes() > max_bytes { Err(storage::Error::StateLimit(max_bytes).into()) } else { Ok(()) }
}

/// Runs an operator on some rows. It fails if what it makes of them is far past its limit.
pub(super) fn within<T>(max_bytes: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let most = max_bytes.max(STEP_BYTES).saturating_add(STEP_BYTES);
    let watcher = |bytes| if bytes > most { Err(storage::Error::StateLimit(max_bytes)) } else { Ok(()) };
    interrupt::watch(&watcher, work)?
}

impl Graph {
    /// Gives a node's present rows, some at a time.
    pub fn dump(&self, id: NodeId, out: Out) -> Result<()> {
        self.watched((id, &self.nodes[&id].users), true, || self.dump_of(id, Extent::Present, out))
    }

    pub(super) fn dump_of(&self, id: NodeId, extent: Extent, out: Out) -> Result<()> {
        let (node, mut out) = (&self.nodes[&id], |delta: Delta| {
            interrupt::check();
            if delta.is_empty() { Ok(()) } else { out(delta) }
        });
        match (&node.body, extent) {
            (Body::Stream(source), Extent::Past(Past { snapshot, time, appended })) => {
                let stream = stream_in(snapshot, source.stream)?;
                source.dump(stream, *time, None, &mut |delta, _| out(delta))?;
                appended.iter().filter(|(id, ..)| *id == source.stream).try_for_each(|(_, segment, is_brought)| {
                    let segment = segment.open();
                    let mut rows = segment.select(&source.filter_at(*time))?;
                    rows.retain(|row| is_brought[*row as usize]);
                    out(source.stamped(stream, &segment, &rows)?.0)
                })
            }
            (Body::Stream(source), _) => {
                let since = if let Extent::Since(since) = extent { Some(since) } else { None };
                source.dump(self.stream(source.stream)?, self.time, since, &mut |delta, stamps| {
                    out(source.sampled(delta, stamps)?.0)
                })
            }
            (Body::Store(store), _) => out(store.window.held()?),
            (Body::Table(table), _) => {
                table.chunks().try_for_each(|(rows, _)| out(Delta::of(rows.columns().to_vec(), rows.num_rows(), 0, 1)))
            }
            (Body::Operator(operator), _) => {
                let mut uncounted = Round::at(self.time, node.max_bytes);
                self.replay(&**operator, &node.inputs, extent, &mut uncounted, &mut |rows, round| {
                    round.errors.clear();
                    out(rows)
                })
            }
        }
    }

    /// Gives an operator's whole result. The round gets the operator's own faults.
    pub(super) fn replay(
        &self,
        operator: &dyn Operator,
        inputs: &[NodeId],
        extent: Extent,
        round: &mut Round,
        out: &mut dyn FnMut(Delta, &mut Round) -> Result<()>,
    ) -> Result<()> {
        let twins = operator.twins(round.max_bytes);
        if twins.is_empty() && operator.replayed().is_empty() {
            return out(operator.held()?, round);
        } else if twins.is_empty() {
            return operator.replayed().into_iter().try_for_each(|input| {
                self.dump_of(inputs[input], extent, &mut |rows| {
                    out(within(round.max_bytes, || operator.pass(input, &rows, round))?, round)
                })
            });
        }
        for mut twin in twins {
            twin.stored()
                .into_iter()
                .try_for_each(|input| self.feed(&mut *twin, (input, inputs[input]), extent, round))?;
            self.replay(&*twin, inputs, extent, round, out)?;
        }
        Ok(())
    }

    /// Loads one of an operator's inputs, given its position and its node.
    pub(super) fn feed(
        &self,
        operator: &mut dyn Operator,
        (input, id): (usize, NodeId),
        extent: Extent,
        round: &mut Round,
    ) -> Result<()> {
        self.dump_of(id, extent, &mut |rows| {
            rows.pieces((round.max_bytes / ROW_BYTES).max(1)).try_for_each(|piece| {
                operator.load(input, &piece?, round)?;
                fit(operator, round.max_bytes)
            })
        })
    }
}
