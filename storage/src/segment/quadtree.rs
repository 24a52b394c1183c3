//! The part of the global quadtree that a segment's points occupy.
//!
//! Levels that separate nothing are skipped, and each node keeps the bounds of its own points,
//! which are tighter than its cell and free of rounding.

use std::ops::Range;

use crate::space::{Overlap, Rect, point_key};

const LEAF_ROWS: usize = 32;

#[derive(Debug)]
struct Node {
    bounds: Rect,
    rows: Range<u32>,
    /// The position of the first node that is not below this one.
    after: u32,
}

/// The nodes in depth-first order.
#[derive(Debug)]
pub(super) struct Quadtree(Vec<Node>);

/// Rows that all match, or that all have to be tested.
#[derive(Debug)]
pub(super) struct Run {
    pub rows: Range<u32>,
    pub on_border: bool,
}

impl Quadtree {
    /// Builds the tree over points in key order.
    pub fn new(x: &[f64], y: &[f64]) -> Self {
        let keys: Vec<_> = x.iter().zip(y).map(|(x, y)| point_key(*x, *y)).collect();
        let mut tree = Self(Vec::new());
        if !keys.is_empty() {
            tree.add(0..keys.len(), &keys, x, y);
        }
        tree.0.shrink_to_fit();
        tree
    }

    fn add(&mut self, rows: Range<usize>, keys: &[u64], x: &[f64], y: &[f64]) -> Rect {
        let position = self.0.len();
        self.0.push(Node { bounds: Rect::EMPTY, rows: rows.start as u32..rows.end as u32, after: 0 });
        let differing = keys[rows.start] ^ keys[rows.end - 1];
        let mut bounds = Rect::EMPTY;
        if rows.len() <= LEAF_ROWS || differing == 0 {
            bounds = Rect::around(rows.map(|row| (x[row], y[row])));
        } else {
            let shift = differing.ilog2() & !1;
            let mut start = rows.start;
            while start < rows.end {
                let quadrant = keys[start] >> shift;
                let length = keys[start..rows.end].partition_point(|key| key >> shift == quadrant);
                bounds = bounds.union(&self.add(start..start + length, keys, x, y));
                start += length;
            }
        }
        self.0[position].bounds = bounds;
        self.0[position].after = self.0.len() as u32;
        bounds
    }

    /// The runs of rows that are not outside a region, in order.
    pub fn runs(&self, overlap: impl Fn(&Rect) -> Overlap) -> Vec<Run> {
        let mut runs: Vec<Run> = Vec::new();
        let mut position = 0;
        while let Some(node) = self.0.get(position) {
            let overlap = overlap(&node.bounds);
            let on_border = overlap == Overlap::Border;
            if on_border && node.after as usize > position + 1 {
                position += 1;
                continue;
            }
            position = node.after as usize;
            match runs.last_mut() {
                _ if overlap == Overlap::Outside => {}
                Some(last) if last.rows.end == node.rows.start && last.on_border == on_border => {
                    last.rows.end = node.rows.end;
                }
                _ => runs.push(Run { rows: node.rows.clone(), on_border }),
            }
        }
        runs
    }

    pub fn bytes(&self) -> usize {
        self.0.len() * size_of::<Node>()
    }
}
