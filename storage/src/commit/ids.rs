//! The ids of objects, table rows and segment files.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::{ObjectId, RowId};

/// Two nodes whose ids differ by a multiple of this would give out the same ids.
pub const MAX_NODES: u64 = 256;

/// One counter for all ids. In a cluster the node's own id is mixed in, so that no two nodes give out the same.
pub(crate) struct Ids {
    next: AtomicU64,
    /// The node's id in its cluster, or zero.
    node: AtomicU64,
}

impl Ids {
    pub fn new(next: u64, node: u64) -> Self {
        Self { next: next.into(), node: node.into() }
    }

    pub fn set_node(&self, node: u64) {
        self.node.store(node, Ordering::Relaxed);
    }

    pub fn is_in_cluster(&self) -> bool {
        self.node.load(Ordering::Relaxed) > 0
    }

    /// No id from this one on has been used.
    pub fn next(&self) -> u64 {
        self.next.load(Ordering::Relaxed)
    }

    /// The first of `count` unused ids.
    pub fn take(&self, count: u64) -> u64 {
        self.next.fetch_add(count, Ordering::Relaxed)
    }

    /// Skips the ids below `next`, which another node has reached.
    pub fn skip_to(&self, next: u64) {
        self.next.fetch_max(next, Ordering::Relaxed);
    }

    pub fn for_object(&self) -> ObjectId {
        match self.node.load(Ordering::Relaxed) {
            0 => ObjectId(self.take(1)),
            node => ObjectId(self.take(2 * MAX_NODES).next_multiple_of(MAX_NODES) + node % MAX_NODES),
        }
    }

    pub fn for_rows(&self, count: usize) -> Vec<RowId> {
        let node = self.node.load(Ordering::Relaxed) % MAX_NODES;
        let first = self.take(count as u64) | node << (u64::BITS - MAX_NODES.ilog2());
        (first..).take(count).collect()
    }
}
