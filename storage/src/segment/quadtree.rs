//! The part of the global quadtree that a segment's points occupy.
//!
//! Levels that separate nothing are skipped, and each node keeps the bounds of its own points,
//! which are tighter than its cell.

use std::ops::Range;

use crate::space::{CellKey, FIRST_BUCKET, Rect};

pub(super) const LEAF_ROWS: usize = 32;
pub(super) const MAX_CHILDREN: usize = 4;
/// A node is stored as seven numbers of four bytes.
pub(super) const NODE_BYTES: usize = 28;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Node {
    /// West, south, east and north, rounded outwards.
    bounds: [f32; 4],
    rows: [u32; 2],
    /// The position of the first child times eight, plus the number of children.
    children: u32,
}

impl Node {
    #[inline]
    pub fn bounds(&self) -> Rect {
        let [west, south, east, north] = self.bounds.map(f64::from);
        Rect { west, south, east, north }
    }

    #[inline]
    pub fn rows(&self) -> Range<u32> {
        self.rows[0]..self.rows[1]
    }

    #[inline]
    pub fn children(&self) -> Range<usize> {
        let first = self.children as usize / 8;
        first..first + self.children as usize % 8
    }
}

/// The root, if there is a point, comes first, and a node's children are next to each other.
#[derive(Debug)]
pub(crate) struct Quadtree {
    pub nodes: Vec<Node>,
}

impl Quadtree {
    /// Those of some sorted keys that belong to points.
    pub(super) fn keys_of_points(keys: &[CellKey]) -> &[CellKey] {
        &keys[..keys.partition_point(|key| *key < FIRST_BUCKET)]
    }

    /// Builds the tree over points in key order.
    pub(super) fn new(keys: &[CellKey], x: &[f64], y: &[f64]) -> Self {
        let mut tree = Self { nodes: Vec::with_capacity(1 + 4 * keys.len() / LEAF_ROWS) };
        if !keys.is_empty() {
            tree.nodes.push(Node { rows: [0, keys.len() as u32], ..Node::default() });
            tree.fill(0, keys, x, y);
        }
        tree.nodes = tree.nodes.as_slice().to_vec();
        tree
    }

    fn fill(&mut self, position: usize, keys: &[CellKey], x: &[f64], y: &[f64]) -> Rect {
        let [first, end] = self.nodes[position].rows.map(|row| row as usize);
        let differing = keys[first] ^ keys[end - 1];
        let bounds = if end - first <= LEAF_ROWS || differing == 0 {
            Rect::around(x[first..end].iter().copied().zip(y[first..end].iter().copied()))
        } else {
            let shift = differing.ilog2() & !1;
            let first_child = self.nodes.len();
            let mut start = first;
            while start < end {
                let quadrant = keys[start] >> shift;
                let length = keys[start..end].partition_point(|key| key >> shift == quadrant);
                self.nodes.push(Node { rows: [start as u32, (start + length) as u32], ..Node::default() });
                start += length;
            }
            let children = first_child..self.nodes.len();
            self.nodes[position].children = (8 * first_child + children.len()) as u32;
            children.fold(Rect::EMPTY, |bounds, child| bounds.union(&self.fill(child, keys, x, y)))
        };
        let down = |side: f64| if f64::from(side as f32) > side { (side as f32).next_down() } else { side as f32 };
        self.nodes[position].bounds =
            [down(bounds.west), down(bounds.south), -down(-bounds.east), -down(-bounds.north)];
        bounds
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.bytes());
        for Node { bounds, rows: [first, end], children } in &self.nodes {
            let [west, south, east, north] = bounds.map(f32::to_bits);
            bytes.extend([west, south, east, north, *first, *end, *children].map(u32::to_le_bytes).as_flattened());
        }
        bytes
    }

    /// Refuses nodes that do not form a tree over this many points.
    pub(super) fn decode(bytes: &[u8], points: usize) -> Option<Self> {
        let nodes = decode_nodes(bytes);
        let is_valid = |(position, node): (usize, &Node)| {
            node.children().is_empty()
                || node.children().start > position
                    && nodes.get(node.children()).is_some_and(|own| covers(node.rows(), own))
        };
        (covers(0..points as u32, &nodes[..nodes.len().min(1)]) && nodes.iter().enumerate().all(is_valid))
            .then_some(Self { nodes })
    }

    pub(super) fn bytes(&self) -> usize {
        self.nodes.len() * NODE_BYTES
    }
}

pub(super) fn decode_nodes(bytes: &[u8]) -> Vec<Node> {
    let node = |words: &[[u8; 4]; 7]| {
        let [west, south, east, north, first, end, children] = words.map(u32::from_le_bytes);
        Node { bounds: [west, south, east, north].map(f32::from_bits), rows: [first, end], children }
    };
    bytes.as_chunks().0.as_chunks().0.iter().map(node).collect()
}

/// Whether some nodes divide a range of rows among them, in order.
pub(super) fn covers(rows: Range<u32>, nodes: &[Node]) -> bool {
    let next = |start: u32, node: &Node| (node.rows[0] == start && node.rows[1] > start).then_some(node.rows[1]);
    nodes.iter().try_fold(rows.start, next) == Some(rows.end)
}
