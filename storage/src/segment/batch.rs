//! Some rows of a segment, and the expressions that are evaluated on them.

use std::any::Any;
use std::cell::RefCell;
use std::fmt::Debug;

use arrow::array::ArrayRef;

use super::OpenSegment;
use crate::{Column, Result, Type};

/// A scan works on this many rows at a time, whose values fit the processor's cache.
pub const BATCH_ROWS: usize = 4096;

/// A value that the caller computes for each row, the same each time. Storage knows no SQL.
pub trait Expression: Any + Debug + Send + Sync {
    fn data_type(&self) -> &Type;

    fn evaluate(&self, batch: &RowBatch) -> Result<ArrayRef>;

    /// The column that the value follows from, if there is just one.
    fn only_column(&self) -> Option<usize> {
        None
    }

    /// A depth of the quadtree at which all points in a cell have the same value.
    fn cell_depth(&self) -> Option<u32> {
        None
    }

    /// A number for each row that is cheaper than its value. Rows with the same label have the same value, in any
    /// segment.
    fn labels(&self, _batch: &RowBatch) -> Result<Option<Vec<i64>>> {
        Ok(None)
    }
}

/// Decodes each column once, however many expressions read it.
pub struct RowBatch<'a> {
    pub segment: &'a OpenSegment,
    pub rows: &'a [u32],
    decoded: RefCell<Vec<(usize, ArrayRef)>>,
}

impl<'a> RowBatch<'a> {
    pub fn new(segment: &'a OpenSegment, rows: &'a [u32]) -> Self {
        Self { segment, rows, decoded: RefCell::default() }
    }

    pub fn column(&self, position: usize, column: &Column) -> Result<ArrayRef> {
        self.remembered(position, || self.segment.read_column(position, column, self.rows))
    }

    /// The values at a position, which `compute` gives the first time.
    pub(crate) fn remembered(&self, position: usize, compute: impl FnOnce() -> Result<ArrayRef>) -> Result<ArrayRef> {
        if let Some((_, values)) = self.decoded.borrow().iter().find(|(known, _)| *known == position) {
            return Ok(values.clone());
        }
        let values = compute()?;
        self.decoded.borrow_mut().push((position, values.clone()));
        Ok(values)
    }

    /// The x and the y of each row, if every location is just those.
    pub fn points(&self) -> Result<Option<[Vec<f64>; 2]>> {
        let segment = self.segment;
        (segment.are_points(self.rows) && segment.has_plain_points()?).then(|| segment.points_of(self.rows)).transpose()
    }
}
