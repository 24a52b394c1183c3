//! Samples of where a node's rows and queries go, from which the monitor balances the cells.

use std::collections::HashMap;

use parking_lot::Mutex;
use stardb_storage::space::{CellKey, Rect};
use stardb_storage::{Filter, ObjectId, Piece, Segment};

use crate::placement::{Sample, downsample};

/// The most rectangles that a node keeps of a stream's queries.
const SAMPLED_QUERIES: usize = 128;

/// The most keys that a node keeps of a stream's arriving rows.
const SAMPLED_KEYS: usize = 4096;

/// Keys that stand for a segment's rows, each with its share of them.
pub(crate) fn weighted_keys(segment: &Segment) -> impl Iterator<Item = (CellKey, f64)> {
    let weight = segment.rows() as f64 / segment.quantiles().len() as f64;
    segment.quantiles().iter().map(move |key| (*key, weight))
}

/// The rows and queries since the monitor last asked.
#[derive(Default)]
pub(crate) struct LoadSampler(Mutex<HashMap<ObjectId, Sample>>);

impl LoadSampler {
    pub fn note_query(&self, stream: ObjectId, filter: &Filter) {
        let mut samples = self.0.lock();
        let queries = &mut samples.entry(stream).or_default().queries;
        queries.push((filter.regions.first().map_or(Rect::EVERYWHERE, |region| region.bounds()), 1.0));
        if queries.len() > 2 * SAMPLED_QUERIES {
            downsample(queries, SAMPLED_QUERIES);
        }
    }

    pub fn note_rows(&self, rows: &Piece) {
        let mut samples = self.0.lock();
        for (stream, segment) in rows {
            let arriving = &mut samples.entry(*stream).or_default().arriving;
            arriving.extend(weighted_keys(segment));
            if arriving.len() > 2 * SAMPLED_KEYS {
                arriving.sort_by_key(|(key, _)| *key);
                downsample(arriving, SAMPLED_KEYS);
            }
        }
    }

    pub fn take(&self) -> HashMap<ObjectId, Sample> {
        std::mem::take(&mut self.0.lock())
    }
}
