//! Finds a segment's rows by their cells and commits, and makes a segment of some of them, such as for another node.

use std::ops::Range;
use std::sync::Arc;

use super::merge::combine;
use super::{OpenSegment, Segment};
use crate::space::{CellKey, CellRanges, bucket_key, point_key};
use crate::{CommitNumber, Result};

impl OpenSegment {
    /// The key of a row's cell or bucket. Keys ascend with the rows.
    pub fn key_of(&self, row: usize) -> Result<CellKey> {
        let meta = self.meta();
        Ok(match meta.coordinates {
            [x, y] if row < meta.points => point_key(self.number(x, row)?, self.number(y, row)?),
            _ => bucket_key(self.number(meta.times, row)?, self.number(meta.ordinals, row)?),
        })
    }

    /// The first row whose key is at least `key`.
    pub fn first_row_from(&self, key: CellKey) -> Result<u32> {
        let (mut low, mut high) = match key {
            0 => return Ok(0),
            CellRanges::END.. => return Ok(self.rows() as u32),
            _ => (0, self.rows()),
        };
        while low < high {
            let row = low.midpoint(high);
            if self.key_of(row)? < key {
                low = row + 1;
            } else {
                high = row;
            }
        }
        Ok(low as u32)
    }

    /// The rows in some cells, deleted or not.
    pub fn rows_in(&self, cells: &CellRanges) -> Result<Vec<Range<u32>>> {
        cells.ranges().iter().map(|keys| Ok(self.first_row_from(keys.start)?..self.first_row_from(keys.end)?)).collect()
    }

    /// Keeps the rows that were committed after one commit and up to another.
    pub fn keep_committed(&self, rows: &mut Vec<u32>, after: CommitNumber, up_to: CommitNumber) -> Result<()> {
        let (first, last) = self.commit_span().into_inner();
        if last <= after || first > up_to {
            rows.clear();
        } else if first <= after || last > up_to {
            let mut commits = self.commits_of(rows)?.into_iter();
            rows.retain(|_| commits.next().is_some_and(|commit| commit > after.0 && commit <= up_to.0));
        }
        Ok(())
    }

    /// A segment of those of some ascending rows that have not been deleted, unless there are none.
    pub fn subset(&self, rows: &[u32]) -> Result<Option<Arc<Segment>>> {
        let mut rows = rows.to_vec();
        self.keep_live(&mut rows);
        if rows.is_empty() || rows.len() == self.rows() {
            return Ok((!rows.is_empty()).then(|| self.segment().clone()));
        }
        combine(&[(self, rows)], None).map(|segment| Some(Arc::new(segment)))
    }
}
