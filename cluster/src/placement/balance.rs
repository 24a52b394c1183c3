//! The load monitor's changes to a layout: it replaces workers that are gone, and evens out the load.
//!
//! A copy's rank is its position among a cell's nodes. Each rank is balanced on its own, so that both the queries,
//! which go to the first copy, and the writes, which go to all, are even. Moves begin well above the mean and end close
//! to it, so they do not go back and forth.

use std::collections::BTreeMap;

use stardb_storage::space::{FIRST_BUCKET, Overlap, Rect, cell_bounds};

use super::partition::{buckets, max_leaves};
use super::{Keys, LeafAssignment, Load, NodeId, Placement, children};

/// Cells move when a worker's load is outside these multiples of the mean, by more than sampling error explains.
const UNDERLOADED: f64 = 0.5;
const OVERLOADED: f64 = 1.15;
const DEVIATIONS: f64 = 2.0;
/// Cells stop moving when the worker's load is down to this multiple of the mean.
const RELIEVED: f64 = 1.04;
/// As fractions of the mean load: a cell that is not worth moving, and one that is cold.
const NEGLIGIBLE: f64 = 1.0 / 200.0;
const COLD: f64 = 1.0 / 64.0;
const MAX_STEPS: usize = 1000;

struct Cell {
    keys: Keys,
    bounds: Option<Rect>,
    nodes: Vec<NodeId>,
    load: f64,
    /// Whether the cell is held by exactly the nodes that it is wanted on.
    is_settled: bool,
}

pub(crate) struct Balancer<'a> {
    cells: Vec<Cell>,
    load: &'a Load,
    workers: &'a [NodeId],
    copies: usize,
}

impl<'a> Balancer<'a> {
    pub fn new(placement: &Placement, load: &'a Load, workers: &'a [NodeId], copies: usize) -> Self {
        let cells = placement.leaves.iter().map(|leaf| Cell {
            keys: leaf.keys.clone(),
            bounds: cell_bounds(&leaf.keys),
            nodes: leaf.wanted.clone(),
            load: load.of(&leaf.keys),
            is_settled: leaf.is_settled(),
        });
        Self { cells: cells.collect(), load, workers, copies: copies.min(workers.len()) }
    }

    pub fn layout(self) -> LeafAssignment {
        self.cells.into_iter().map(|cell| (cell.keys, cell.nodes)).collect()
    }

    fn mean(&self) -> f64 {
        self.cells.iter().map(|cell| cell.load).sum::<f64>() / self.workers.len() as f64
    }

    /// Each worker's load from its copies of some rank.
    fn loads(&self, rank: usize) -> BTreeMap<NodeId, f64> {
        let mut loads: BTreeMap<_, _> = self.workers.iter().map(|worker| (*worker, 0.0)).collect();
        for cell in &self.cells {
            if let Some(load) = cell.nodes.get(rank).and_then(|node| loads.get_mut(node)) {
                *load += cell.load;
            }
        }
        loads
    }

    fn split(&mut self, position: usize) {
        let cell = self.cells.remove(position);
        let child = |keys: Keys| Cell {
            load: self.load.of(&keys),
            bounds: cell_bounds(&keys),
            keys,
            nodes: cell.nodes.clone(),
            is_settled: false,
        };
        self.cells.splice(position..position, children(&cell.keys).map(child));
    }

    /// Gives a cell's copy of some rank to a worker. If the worker has a copy already, the two copies swap ranks.
    fn give(&mut self, position: usize, rank: usize, worker: NodeId) {
        let cell = &mut self.cells[position];
        match cell.nodes.iter().position(|node| *node == worker) {
            Some(other) => cell.nodes.swap(rank, other),
            None => cell.nodes[rank] = worker,
        }
        cell.is_settled = false;
    }

    /// Gives every cell its number of copies, all on workers, and every worker its share of the buckets.
    pub fn repair(&mut self) {
        for cell in &mut self.cells {
            cell.nodes.retain(|node| self.workers.contains(node));
            cell.nodes.truncate(self.copies);
        }
        for rank in 0..self.copies {
            let mut loads = self.loads(rank);
            let mean = self.mean();
            let mut last = None;
            for cell in self.cells.iter_mut().filter(|cell| cell.nodes.len() == rank) {
                let free = || loads.iter().filter(|(worker, _)| !cell.nodes.contains(worker));
                let neighbour = free().find(|(worker, load)| Some(**worker) == last && **load + cell.load <= mean);
                last = neighbour.or_else(|| free().min_by(|a, b| a.1.total_cmp(b.1))).map(|(worker, _)| *worker);
                cell.nodes.extend(last);
                if let Some(load) = last.and_then(|worker| loads.get_mut(&worker)) {
                    *load += cell.load;
                }
            }
        }
        self.spread_buckets();
    }

    fn spread_buckets(&mut self) {
        let first = self.cells.partition_point(|cell| cell.keys.start < FIRST_BUCKET);
        while self.cells.len() - first < buckets(self.workers.len()).count() {
            (first..self.cells.len()).rev().for_each(|position| self.split(position));
        }
        for rank in 0..self.copies {
            loop {
                let count =
                    |worker: &&NodeId| self.cells[first..].iter().filter(|cell| cell.nodes[rank] == **worker).count();
                let (Some(most), Some(least)) =
                    (self.workers.iter().max_by_key(count), self.workers.iter().min_by_key(count))
                else {
                    return;
                };
                let can_go = |cell: &Cell| cell.nodes[rank] == *most && !cell.nodes[..rank].contains(least);
                match self.cells[first..].iter().position(can_go).filter(|_| count(&most) > count(&least) + 1) {
                    Some(position) => self.give(first + position, rank, *least),
                    None => break,
                }
            }
        }
    }

    fn overloaded_ranks(&self) -> Vec<usize> {
        let sampling_error = DEVIATIONS * self.load.noise * (self.workers.len() as f64).sqrt();
        let tolerated = self.mean() * (UNDERLOADED - sampling_error)..=self.mean() * (OVERLOADED + sampling_error);
        (0..self.copies).filter(|rank| self.loads(*rank).values().any(|load| !tolerated.contains(load))).collect()
    }

    pub fn is_overloaded(&self) -> bool {
        !self.overloaded_ranks().is_empty()
    }

    /// Has the most loaded workers hand over cells.
    pub fn rebalance(&mut self) {
        for rank in self.overloaded_ranks().first().map_or(0..0, |first| *first..self.copies) {
            let mut stuck = Vec::new();
            for _ in 0..MAX_STEPS {
                let loads = self.loads(rank);
                let limit = self.mean() * RELIEVED;
                let overloaded = loads.iter().filter(|(worker, load)| **load > limit && !stuck.contains(*worker));
                let Some((busiest, _)) = overloaded.max_by(|a, b| a.1.total_cmp(b.1)) else { break };
                if !self.relieve(*busiest, rank, &loads) {
                    stuck.push(*busiest);
                }
            }
        }
    }

    /// The workers that have the copy of `rank` of any cell that touches the cell at `position`.
    fn neighbours(&self, position: usize, rank: usize) -> Vec<NodeId> {
        let Some(bounds) = self.cells[position].bounds else { return Vec::new() };
        let touches = |cell: &&Cell| cell.bounds.is_some_and(|other| bounds.overlap(&other) != Overlap::Outside);
        self.cells.iter().filter(touches).map(|cell| cell.nodes[rank]).collect()
    }

    /// Moves or splits one cell of the `busiest` worker, and returns whether it could. It prefers cells that border on
    /// a worker with spare capacity, and then those with the most load for their size.
    fn relieve(&mut self, busiest: NodeId, rank: usize, loads: &BTreeMap<NodeId, f64>) -> bool {
        let mean = self.mean();
        let is_movable = |cell: &Cell| {
            cell.nodes[rank] == busiest && cell.load > mean * NEGLIGIBLE && cell.keys.start < FIRST_BUCKET
        };
        let offer = |position: usize| {
            let cell = &self.cells[position];
            let neighbours = self.neighbours(position, rank);
            let takers = loads.iter().filter(|(worker, load)| **load < mean && !cell.nodes[..rank].contains(worker));
            let is_far = |worker: &NodeId, load: f64| !neighbours.contains(worker) || load > mean * (2.0 - RELIEVED);
            let (far, load, taker) = takers
                .map(|(worker, load)| (is_far(worker, *load), *load, *worker))
                .min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)))?;
            Some((far, cell.load / (1.0 + self.load.size(&cell.keys)), position, taker, load))
        };
        let mut offers: Vec<_> =
            (0..self.cells.len()).filter(|position| is_movable(&self.cells[*position])).filter_map(offer).collect();
        offers.sort_by(|a, b| a.0.cmp(&b.0).then(b.1.total_cmp(&a.1)));
        let has_room = self.cells.len() + 3 <= max_leaves(self.workers.len());
        for (_, _, position, taker, taken) in offers {
            let Cell { keys, load, .. } = &self.cells[position];
            let fits = taken + load <= mean * RELIEVED && loads[&busiest] - load >= mean * (2.0 - RELIEVED);
            if !fits && has_room && self.load.is_divisible(keys) {
                self.split(position);
                return true;
            }
            // A cell that cannot be split goes if that leaves both workers clearly better off than the busiest is.
            if fits || (taken + load) * OVERLOADED < loads[&busiest] {
                self.give(position, rank, taker);
                return true;
            }
        }
        false
    }

    /// Merges four cold siblings that are on the same workers. When there are many leaves, it also moves cold siblings
    /// to the same workers, so that a later round can merge them.
    pub fn merge_cold(&mut self) {
        let cold = self.mean() * COLD;
        let mut position = 0;
        let is_crowded = self.cells.len() > max_leaves(self.workers.len()) / 2;
        while let Some(siblings) = self.cells.get_mut(position..position + 4) {
            let keys = siblings[0].keys.start..siblings[3].keys.end;
            let are_siblings = keys.start % (keys.end - keys.start) == 0
                && keys.end <= FIRST_BUCKET
                && siblings.iter().zip(children(&keys)).all(|(cell, child)| cell.keys == child && cell.is_settled);
            if are_siblings && self.load.of(&keys) <= cold {
                let largest =
                    siblings.iter().max_by(|a, b| self.load.size(&a.keys).total_cmp(&self.load.size(&b.keys)));
                let nodes = largest.map_or(Vec::new(), |cell| cell.nodes.clone());
                if siblings.iter().all(|cell| cell.nodes == nodes) {
                    let parent =
                        Cell { load: self.load.of(&keys), bounds: cell_bounds(&keys), keys, nodes, is_settled: true };
                    self.cells.splice(position..position + 4, [parent]);
                } else if is_crowded {
                    for cell in siblings.iter_mut() {
                        cell.nodes = nodes.clone();
                        cell.is_settled = false;
                    }
                }
            }
            position += 1;
        }
    }
}
