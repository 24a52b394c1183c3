//! Finds a table's rows by a column that has a declared index.
//!
//! Each chunk sorts its own rows by their hashes when it is first searched, so a change costs no more than a chunk.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;

use super::{Chunk, RowId, Table};
use crate::Result;
use crate::fingerprint::fingerprints;

/// Part of a value's hash and the position of its row, ascending. NULLs are left out.
pub(super) type SortedHashes = Arc<[(u32, u32)]>;

fn hashes(values: &ArrayRef) -> Result<impl Iterator<Item = (u32, u32)>> {
    let all = fingerprints(0, std::slice::from_ref(values))?;
    Ok(all.into_iter().zip(0..).filter_map(|(fingerprint, row)| Some((fingerprint?.1 as u32, row))))
}

impl Chunk {
    fn sorted_by(&self, column: usize) -> Result<SortedHashes> {
        let mut kept = self.sorted.lock();
        if let Some((_, sorted)) = kept.iter().find(|(own, _)| *own == column) {
            return Ok(sorted.clone());
        }
        let mut sorted = Vec::from_iter(hashes(self.rows.column(column))?);
        sorted.sort_unstable();
        Ok(kept.push_mut((column, sorted.into())).1.clone())
    }
}

impl Table {
    /// Some rows with their ids, among which are all that have a value in a column.
    pub fn rows_with(&self, column: usize, value: &ArrayRef) -> Result<Vec<(RecordBatch, Vec<RowId>)>> {
        let Some((wanted, _)) = hashes(value)?.next() else { return Ok(Vec::new()) };
        let mut found = Vec::new();
        for chunk in self.chunks.values() {
            let sorted = chunk.sorted_by(column)?;
            let later = &sorted[sorted.partition_point(|(hash, _)| *hash < wanted)..];
            let rows = Vec::from_iter(later.iter().take_while(|(hash, _)| *hash == wanted).map(|(_, row)| *row));
            if !rows.is_empty() {
                let ids = rows.iter().map(|row| chunk.ids[*row as usize]).collect();
                found.push((take_record_batch(&chunk.rows, &UInt32Array::from(rows))?, ids));
            }
        }
        Ok(found)
    }

    /// Builds the declared indexes of the chunks that lack them.
    pub fn build_indexes(&self) -> Result<()> {
        for column in self.definition.constraints.indexed_columns() {
            self.chunks.values().try_for_each(|chunk| chunk.sorted_by(column).map(drop))?;
        }
        Ok(())
    }
}
