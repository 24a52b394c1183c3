//! Filter-and-aggregate over a stream, straight from its segments.
//!
//! Each segment numbers the groups of its matching rows and folds its columns into [`Partial`]
//! states in tight loops. States are only ever merged, never subtracted.

mod fold;
mod keys;
mod partial;

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::row::{RowConverter, SortField};
use foldhash::HashMap;
use rayon::prelude::*;

pub use self::keys::{Key, TimeCut};
pub use self::partial::{Measure, Partial};
use crate::{Error, Filter, Result, Segment, Stream};

/// The segments are cut into this many shares whatever the number of cores, and the shares are
/// merged in order, so a sum of floats does not depend on which thread was faster.
const SHARES: usize = 8;

#[derive(Debug, Clone)]
pub struct Aggregation {
    pub filter: Filter,
    pub keys: Vec<Key>,
    pub measures: Vec<Measure>,
}

/// The groups of an aggregation. Without keys there is exactly one.
#[derive(Debug)]
pub struct Groups {
    /// An array for each key, with a row for each group.
    pub keys: Vec<ArrayRef>,
    /// For each group, a state for each measure.
    pub states: Vec<Vec<Partial>>,
}

/// Groups by their keys in Arrow's row format.
#[derive(Default)]
struct Totals {
    positions: HashMap<Box<[u8]>, usize>,
    states: Vec<Vec<Partial>>,
}

impl Totals {
    fn position(&mut self, key: &[u8], empty: &[Partial]) -> usize {
        if let Some(position) = self.positions.get(key) {
            return *position;
        }
        self.positions.insert(key.into(), self.states.len());
        self.states.push(empty.to_vec());
        self.states.len() - 1
    }

    fn keys(&self) -> Vec<&[u8]> {
        let mut keys = vec![[].as_slice(); self.states.len()];
        self.positions.iter().for_each(|(key, position)| keys[*position] = key);
        keys
    }
}

impl Aggregation {
    /// Runs on all cores, and gives up soon after `is_cancelled` says so.
    pub fn run(&self, stream: &Stream, is_cancelled: &(dyn Fn() -> bool + Sync)) -> Result<Groups> {
        let columns = &stream.definition.columns;
        let fields = self.keys.iter().map(|key| SortField::new(key.data_type(columns)));
        let converter = RowConverter::new(fields.collect())?;
        let empty: Vec<_> = self.measures.iter().map(|measure| Partial::empty(measure, columns)).collect();
        let segments = stream.segments_for(&self.filter);
        let fold_share = |share: &[Arc<Segment>]| {
            let mut totals = Totals::default();
            for segment in share {
                if is_cancelled() {
                    return Err(Error::Cancelled);
                }
                self.fold_segment(stream, segment, &converter, &empty, &mut totals)?;
            }
            Ok(totals)
        };
        let shares = segments.par_chunks(segments.len().div_ceil(SHARES).max(1));
        let mut shares = shares.map(fold_share).collect::<Result<Vec<_>>>()?.into_iter();

        let mut totals = shares.next().unwrap_or_default();
        if self.keys.is_empty() {
            totals.position(&[], &empty);
        }
        for share in shares {
            for (key, states) in share.keys().into_iter().zip(&share.states) {
                let position = totals.position(key, &empty);
                totals.states[position].iter_mut().zip(states).for_each(|(total, state)| total.merge(state));
            }
        }
        let parser = converter.parser();
        Ok(Groups {
            keys: converter.convert_rows(totals.keys().into_iter().map(|key| parser.parse(key)))?,
            states: totals.states,
        })
    }

    fn fold_segment(
        &self,
        stream: &Stream,
        segment: &Segment,
        converter: &RowConverter,
        empty: &[Partial],
        totals: &mut Totals,
    ) -> Result<()> {
        let rows = segment.select(&self.filter)?.into();
        let Some(grouping) = keys::group(segment, &rows, &self.keys, &stream.definition.columns)? else {
            return Ok(());
        };
        let positions: Vec<usize> = match grouping.keys.as_slice() {
            [] => vec![totals.position(&[], empty)],
            keys => converter.convert_columns(keys)?.iter().map(|key| totals.position(key.data(), empty)).collect(),
        };
        for (index, measure) in self.measures.iter().enumerate() {
            let mut target = fold::Target { states: &mut totals.states, positions: &positions, measure: index };
            fold::fold(measure, segment, rows.values(), &grouping, &mut target);
        }
        Ok(())
    }
}
