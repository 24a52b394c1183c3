//! The part of the global quadtree that a segment's points occupy.
//!
//! Levels that separate nothing are skipped, and each node keeps the bounds of its own points,
//! which are tighter than its cell.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::space::{CellKey, FIRST_BUCKET, Rect};

pub(super) const LEAF_ROWS: usize = 32;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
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
#[derive(Debug, Serialize, Deserialize)]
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

    pub(super) fn bytes(&self) -> usize {
        self.nodes.len() * size_of::<Node>()
    }
}
