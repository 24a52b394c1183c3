//! The load of any cell, |O| x |Q|, estimated from samples of a stream's rows and queries.

use serde::{Deserialize, Serialize};
use stardb_storage::space::{CellKey, Overlap, Rect, cell_bounds};

use super::Keys;

/// A stored row counts as one that arrives in this many seconds.
const STORED_SECONDS: f64 = 3600.0;

/// Keys and rectangles, each with a weight.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub(crate) struct Sample {
    pub arriving: Vec<(CellKey, f64)>,
    pub queries: Vec<(Rect, f64)>,
}

/// Cuts weighted items down to about `most`, evenly along their order, and keeps their total weight.
pub(crate) fn downsample<T: Copy>(items: &mut Vec<(T, f64)>, most: usize) {
    if items.len() > most {
        let step = items.iter().map(|(_, weight)| weight).sum::<f64>() / most as f64;
        let mut carry = step * rand::random::<f64>();
        items.retain_mut(|(_, weight)| {
            carry += *weight;
            *weight = (carry / step).floor() * step;
            carry -= *weight;
            *weight > 0.0
        });
    }
}

/// Sorted keys, and the prefix sums of their weights.
struct Sums(Vec<CellKey>, Vec<f64>);

impl Sums {
    fn new(mut keys: Vec<(CellKey, f64)>) -> Self {
        keys.sort_by_key(|(key, _)| *key);
        let sums = keys.iter().scan(0.0, |sum, (_, weight)| Some(std::mem::replace(sum, *sum + weight) + weight));
        Self(keys.iter().map(|(key, _)| *key).collect(), std::iter::once(0.0).chain(sums).collect())
    }

    fn positions(&self, keys: &Keys) -> [usize; 2] {
        [keys.start, keys.end].map(|bound| self.0.partition_point(|key| *key < bound))
    }

    fn of(&self, keys: &Keys) -> f64 {
        let [first, end] = self.positions(keys);
        self.1[end] - self.1[first]
    }
}

pub(crate) struct Load {
    objects: Sums,
    stored: Sums,
    queries: Vec<(Rect, f64)>,
    /// The sampling error of the arriving rows: their standard deviation, as a fraction of all objects.
    pub(super) noise: f64,
}

impl Load {
    /// The weights in `rates` are per second. Those in `stored` are rows, weighted up by the size of their views.
    pub fn new(rates: &Sample, stored: Vec<(CellKey, f64)>) -> Self {
        let slowed = stored.iter().map(|(key, rows)| (*key, rows / STORED_SECONDS));
        let objects = Sums::new(slowed.chain(rates.arriving.iter().copied()).collect());
        let deviation = rates.arriving.iter().map(|(_, weight)| weight * weight).sum::<f64>().sqrt();
        let noise = deviation / objects.1[objects.0.len()].max(f64::MIN_POSITIVE);
        Self { objects, stored: Sums::new(stored), queries: rates.queries.clone(), noise }
    }

    pub fn with_queries(mut self, rates: impl Iterator<Item = (Rect, f64)>) -> Self {
        self.queries.extend(rates);
        self
    }

    pub fn of(&self, keys: &Keys) -> f64 {
        let objects = self.objects.of(keys);
        if objects == 0.0 {
            return 0.0;
        }
        let cell = cell_bounds(keys);
        let meets =
            |rect: &Rect| cell.map_or(*rect == Rect::EVERYWHERE, |cell| rect.overlap(&cell) != Overlap::Outside);
        objects * (1.0 + self.queries.iter().filter(|(rect, _)| meets(rect)).map(|(_, rate)| rate).sum::<f64>())
    }

    /// What moving a cell would have to copy.
    pub(super) fn size(&self, keys: &Keys) -> f64 {
        self.stored.of(keys)
    }

    /// Whether a cell's load is known well enough, and is in more than one place.
    pub(super) fn is_divisible(&self, keys: &Keys) -> bool {
        let [first, end] = self.objects.positions(keys);
        end - first >= 4 && self.objects.0[first] != self.objects.0[end - 1]
    }
}
