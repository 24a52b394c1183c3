//! What rows are grouped by, and where those values come from.

use std::any::Any;
use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::DataType;
use dyn_eq::DynEq;
use dyn_hash::DynHash;

use crate::{Column, Expression, Micros, OpenSegment, Result, RowBatch, Type};

/// If a segment spans more time buckets than this, each row's bucket is computed on its own.
pub(crate) const MAX_TIME_BUCKETS: usize = 512;

/// Maps event times to the labels of their buckets, such as the start of the local hour.
pub trait TimeBucketing: Any + DynEq + DynHash + Debug + Send + Sync {
    /// The label of a time, and a later time before which the label stays the same.
    fn bucket(&self, time: Micros) -> (i64, Micros);
}

dyn_eq::eq_trait_object!(TimeBucketing);
dyn_hash::hash_trait_object!(TimeBucketing);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum GroupKey {
    Column(usize),
    /// Gives `Int64` labels.
    Time(Arc<dyn TimeBucketing>),
}

impl GroupKey {
    pub fn data_type(&self, columns: &[Column]) -> DataType {
        match self {
            Self::Column(column) => columns[*column].data_type.arrow(),
            Self::Time(_) => DataType::Int64,
        }
    }

    /// The key's value for each of `rows`.
    pub fn read(&self, segment: &OpenSegment, rows: &[u32], columns: &[Column]) -> Result<ArrayRef> {
        match self {
            Self::Column(column) => segment.read(*column, columns, rows),
            Self::Time(bucketing) => {
                let times = segment.times_of(rows)?;
                Ok(Arc::new(Int64Array::from_iter_values(times.into_iter().map(|time| bucketing.bucket(time).0))))
            }
        }
    }
}

/// What keys and measures name by position: a stream's columns, and after those some that are computed.
#[derive(Clone, Copy)]
pub(crate) struct Columns<'a> {
    pub stored: &'a [Column],
    pub derived: &'a [Arc<dyn Expression>],
}

impl<'a> Columns<'a> {
    pub fn stored(stored: &'a [Column]) -> Self {
        Self { stored, derived: &[] }
    }

    pub fn expression(&self, position: usize) -> Option<&'a dyn Expression> {
        Some(&*self.derived[position.checked_sub(self.stored.len())?])
    }

    pub fn data_type(&self, position: usize) -> &'a Type {
        self.expression(position).map_or_else(|| &self.stored[position].data_type, Expression::data_type)
    }

    pub fn read(&self, position: usize, batch: &RowBatch) -> Result<ArrayRef> {
        match self.expression(position) {
            Some(expression) => batch.remembered(position, || expression.evaluate(batch)),
            None => batch.column(position, &self.stored[position]),
        }
    }
}
