//! What storage can aggregate: keys, measures, and the partial states of groups.
//!
//! States are only ever merged, never subtracted. Views, panes and workers all keep them in these forms.

mod grouper;
mod keys;
mod numbering;
mod partial;

pub mod sketch;
mod states;
mod values;

use std::sync::Arc;

use arrow::array::ArrayRef;

pub(crate) use self::grouper::Grouper;
pub(crate) use self::keys::{Columns, MAX_TIME_BUCKETS};
pub use self::keys::{GroupKey, TimeBucketing};
pub(crate) use self::numbering::Ids;
pub use self::numbering::{UNSEEN, ValueNumbering};
pub use self::partial::{Covariance, ExactSpread, Extreme, FloatSpread, Measure, Mergeable, PartialState, Sum};
pub use self::states::{GroupedRows, StateColumn};
pub use self::values::{AllValues, DistinctValues};
use crate::file::{read_columns, write_columns};
use crate::space::Region;
use crate::{Expression, Filter, Result, StreamDefinition};

/// A region that the rows are joined with.
#[derive(Debug, Clone)]
pub struct Zone {
    pub region: Arc<Region>,
    /// Zones with one label share their groups.
    pub label: u32,
}

#[derive(Debug, Clone)]
pub struct Aggregation {
    pub filter: Filter,
    /// If given, a row counts once for each zone that it is in.
    pub zones: Option<Vec<Zone>>,
    pub keys: Vec<GroupKey>,
    pub measures: Vec<Measure>,
    /// Values that keys and measures name by the positions after the last column. They stay on this node.
    pub derived: Vec<Arc<dyn Expression>>,
    pub use_views: bool,
}

/// The groups that have any row.
#[derive(Debug)]
pub struct Groups {
    /// The label of each group's zones, or zero.
    pub labels: Vec<u32>,
    /// An array for each key, with a row for each group.
    pub keys: Vec<ArrayRef>,
    /// For each group, a state for each measure.
    pub states: Vec<Vec<PartialState>>,
}

impl Groups {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if !self.keys.is_empty() {
            write_columns(&self.keys, &mut bytes)?;
        }
        Ok(bincode::serialize(&(&self.labels, serde_bytes::Bytes::new(&bytes), &self.states))?)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (labels, mut keys, states): (_, &[u8], _) = bincode::deserialize(bytes)?;
        Ok(Self { labels, keys: if keys.is_empty() { Vec::new() } else { read_columns(&mut keys)? }, states })
    }
}

/// Is called with the bytes by which an aggregation's groups have grown. An error ends the aggregation.
pub type MemoryWatcher<'a> = &'a (dyn Fn(usize) -> Result<()> + Sync);

impl Aggregation {
    /// An aggregation of stored columns, without zones, that may use views.
    pub fn new(filter: Filter, keys: Vec<GroupKey>, measures: Vec<Measure>) -> Self {
        Self { filter, zones: None, keys, measures, derived: Vec::new(), use_views: true }
    }

    pub(crate) fn columns<'a>(&'a self, stream: &'a StreamDefinition) -> Columns<'a> {
        Columns { stored: &stream.columns, derived: &self.derived }
    }

    /// Whether it has any of the caller's expressions.
    pub fn has_expressions(&self) -> bool {
        !(self.derived.is_empty() && self.filter.expressions.is_empty())
    }

    /// The states of a group that has no row.
    pub fn empty_states(&self, stream: &StreamDefinition) -> Vec<PartialState> {
        self.measures.iter().map(|measure| PartialState::empty(*measure, self.columns(stream))).collect()
    }
}
