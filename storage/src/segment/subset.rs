//! Makes a segment of some of another's rows, such as for another node. Nothing is sorted or tokenised again.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::UInt32Array;
use arrow::compute::take;

use super::build::SortedRows;
use super::quadtree::Quadtree;
use super::{OpenSegment, Segment};
use crate::space::{CellKey, CellRanges, bucket_key, point_key};
use crate::{CommitNumber, Result};

impl OpenSegment {
    /// The key of a row's cell or bucket. Keys ascend with the rows.
    pub fn key_of(&self, row: usize) -> Result<CellKey> {
        let [x, y] = self.points()?;
        Ok(match x.get(row) {
            Some(x) => point_key(*x, y[row]),
            None => bucket_key(self.times()?[row], self.ordinals()?[row]),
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

    pub fn rows_in(&self, cells: &CellRanges) -> Result<Vec<Range<u32>>> {
        cells.ranges().iter().map(|keys| Ok(self.first_row_from(keys.start)?..self.first_row_from(keys.end)?)).collect()
    }

    /// Keeps the rows that were committed after one commit and up to another.
    pub fn keep_committed(&self, rows: &mut Vec<u32>, after: CommitNumber, up_to: CommitNumber) -> Result<()> {
        let (first, last) = self.commit_span().into_inner();
        if last <= after || first > up_to {
            rows.clear();
        } else if first <= after || last > up_to {
            let commits = self.commits()?;
            rows.retain(|row| (after.0 + 1..=up_to.0).contains(&commits[*row as usize]));
        }
        Ok(())
    }

    /// A segment of some rows, which must ascend, unless there are none.
    pub fn subset(&self, rows: &[u32]) -> Result<Option<Arc<Segment>>> {
        if rows.is_empty() || rows.len() == self.rows() {
            return Ok((!rows.is_empty()).then(|| self.segment().clone()));
        }
        let meta = &self.meta;
        let all = UInt32Array::from(rows.to_vec());
        let (indexed, unindexed) = rows.split_at(rows.partition_point(|row| (*row as usize) < meta.points));

        let [x, y] = self.points()?.map(|axis| indexed.iter().map(|row| axis[*row as usize]).collect::<Vec<_>>());
        let keys: Vec<_> = x.iter().zip(&y).map(|(x, y)| point_key(*x, *y)).collect();
        let unindexed = UInt32Array::from_iter_values(unindexed.iter().map(|row| row - meta.points as u32));
        let columns = (0..meta.columns).map(|column| match self.stored(column)? {
            None if self.array(column)?.len() < self.rows() => Ok(take(self.array(column)?, &unindexed, None)?),
            None => self.read_stored(column, &all),

            // A few rows would drag a whole dictionary along.
            Some(_) if rows.len() < super::SMALL_ROWS => self.read_stored(column, &all),
            Some(array) => Ok(take(array, &all, None)?),
        });
        let arrivals = self.arrivals_of(&all)?;
        let sorted = SortedRows {
            indexed: meta.indexed,
            columns: columns.collect::<Result<_>>()?,
            quadtree: Quadtree::new(&keys, &x, &y),
            points: [x, y],
            ordinals: arrivals.iter().map(|arrival| arrival.ordinal).collect(),
            commits: self.is_committed().then(|| arrivals.iter().map(|arrival| arrival.commit.0).collect()),
        };
        Ok(Some(Arc::new(Segment::assemble(sorted, self.text()?.map(|text| text.subset(rows))))))
    }
}
