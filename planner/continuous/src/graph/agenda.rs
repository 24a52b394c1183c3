//! The scheduler within a round: which node runs next, and the queues between the nodes.
//!
//! A change waits in its producer's queue until its last reader has run. Of the nodes that can run, the one that
//! frees most memory for its time goes first, as in Chain (Babcock et al., 2003). A source only adds to the queues, so
//! its rows are not read until nothing else is left to do, and a burst is admitted in pieces that fit.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::ops::{Range, RangeInclusive};

use foldhash::HashMap;
use stardb_types::Error;

use super::NodeId;
use super::sources::PendingRows;
use crate::delta::Delta;
use crate::profile::Volume;
use crate::routing::{Match, Matches};

/// The queues should hold about this much at most, which also keeps them in the processor's cache.
const QUEUE_BYTES: usize = 2 << 20;
const ADMITTED_ROWS: RangeInclusive<usize> = 64..=1 << 15;

/// How many new rows a round takes. The number adapts, to keep the queues near `QUEUE_BYTES`.
pub(super) struct Admission(usize);

impl Default for Admission {
    fn default() -> Self {
        Self(2048)
    }
}

impl Admission {
    #[cfg(test)]
    pub const UNBOUNDED: Self = Self(usize::MAX);

    pub fn rows(&self) -> usize {
        self.0
    }

    /// Adapts to a round that took `rows` rows and had at most `queued` bytes in its queues.
    pub fn note(&mut self, rows: usize, queued: usize) {
        if rows == self.0 || queued > QUEUE_BYTES {
            self.0 =
                (rows * QUEUE_BYTES / queued.max(QUEUE_BYTES / 2)).clamp(*ADMITTED_ROWS.start(), *ADMITTED_ROWS.end());
        }
    }
}

struct Queue {
    delta: Delta,
    matches: Matches,
    bytes: usize,
    readers: usize,
}

#[derive(Default)]
pub(super) struct Agenda {
    /// The nodes whose only input has run, by their priority.
    ready: BinaryHeap<(i64, Reverse<NodeId>)>,
    /// The other nodes that have work. A node's id is above its inputs', so the first can run once none is ready.
    waiting: BTreeSet<NodeId>,
    pub pending_rows: HashMap<NodeId, PendingRows>,
    queues: HashMap<NodeId, Queue>,
    /// For each node that its input's router has found rows for: that input, and a range of its queue's matches.
    routed: HashMap<NodeId, (NodeId, Range<usize>)>,
    bytes: usize,
    pub peak_bytes: usize,
    /// Set in the naive twin, which runs the nodes in the order in which they got work. It counts those nodes.
    #[cfg(test)]
    pub first_in_first_out: Option<i64>,
}

impl Agenda {
    pub fn wait(&mut self, id: NodeId) {
        self.waiting.insert(id);
    }

    pub fn make_ready(&mut self, id: NodeId, priority: i64) {
        #[cfg(test)]
        let priority = self.first_in_first_out.as_mut().map_or(priority, |count| -std::mem::replace(count, *count + 1));
        self.waiting.remove(&id);
        self.ready.push((priority, Reverse(id)));
    }

    pub fn next(&mut self) -> Option<NodeId> {
        #[cfg(test)]
        if let Some(source) = self.first_in_first_out.and(self.pending_rows.keys().min()) {
            return self.waiting.take(source);
        }
        self.ready.pop().map(|(_, Reverse(id))| id).or_else(|| self.waiting.pop_first())
    }

    /// Queues a node's output for some readers of all its rows, and for the nodes that have matches among them.
    pub fn enqueue(&mut self, id: NodeId, delta: Delta, matches: Matches, mut readers: usize) {
        let mut start = 0;
        for run in matches.all.chunk_by(|a, b| a.subscriber.node == b.subscriber.node) {
            self.routed.insert(run[0].subscriber.node, (id, start..start + run.len()));
            self.make_ready(run[0].subscriber.node, 0);
            start += run.len();
            readers += 1;
        }
        let bytes = delta.bytes() + size_of_val(&matches.all[..]);
        self.queues.insert(id, Queue { delta, matches, bytes, readers });
        self.bytes += bytes;
        self.peak_bytes = self.peak_bytes.max(self.bytes);
    }

    pub fn changes(&self, id: NodeId) -> Option<&Delta> {
        self.queues.get(&id).map(|queue| &queue.delta)
    }

    /// For a node that has been routed to: its input's changes, its matches among them, and the matches that have failed.
    pub fn routed_to(&self, id: NodeId) -> Option<(&Delta, &[Match], &HashMap<Match, Error>)> {
        let (input, range) = self.routed.get(&id)?;
        let Queue { delta, matches, .. } = self.queues.get(input)?;
        Some((delta, &matches.all[range.clone()], &matches.failed))
    }

    pub fn volume(&self, id: NodeId) -> Volume {
        self.queues.get(&id).map_or(Volume::default(), |queue| Volume { rows: queue.delta.len(), bytes: queue.bytes })
    }

    /// One of a node's readers has taken its changes.
    pub fn release(&mut self, id: NodeId) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        queue.readers -= 1;
        if queue.readers == 0
            && let Some(queue) = self.queues.remove(&id)
        {
            self.bytes -= queue.bytes;
        }
    }
}
