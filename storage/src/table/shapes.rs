//! Prepared shapes, which are kept beside their rows for as long as queries join with them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{Array, AsArray};
use foldhash::HashMap;

use super::Table;
use crate::space::{Predicate, Region};

/// Those of one chunk, by column and row.
#[derive(Debug, Default)]
pub(super) struct PreparedShapes {
    regions: HashMap<(usize, usize), Arc<Region>>,
    bytes: usize,
    used: Option<Instant>,
}

impl Table {
    /// The regions of the geometries at some ascending rows of a column, with `None` for a NULL. `prepare` makes those
    /// that are not kept yet.
    pub fn regions<E>(
        &self,
        column: usize,
        predicate: Predicate,
        rows: impl Iterator<Item = usize>,
        prepare: impl Fn(&[u8], Predicate) -> Result<Arc<Region>, E>,
    ) -> Result<Vec<Option<Arc<Region>>>, E> {
        let mut rows = rows.peekable();
        let mut regions = Vec::new();
        let mut first = 0;
        for chunk in self.chunks.values() {
            let shapes = chunk.rows.column(column).as_binary::<i64>();
            let mut kept = chunk.prepared.lock();
            kept.used = Some(Instant::now());
            while let Some(row) = rows.next_if(|row| *row < first + shapes.len()).map(|row| row - first) {
                let is_kept = kept.regions.get(&(column, row)).is_some_and(|region| region.source().1 == predicate);
                if shapes.is_valid(row) && !is_kept {
                    let region = prepare(shapes.value(row), predicate)?;
                    kept.bytes += region.bytes();
                    kept.bytes -= kept.regions.insert((column, row), region).map_or(0, |old| old.bytes());
                }
                regions.push(kept.regions.get(&(column, row)).cloned());
            }
            first += shapes.len();
        }
        Ok(regions)
    }

    /// Drops the prepared shapes that have been idle for longer than some time, and returns the size of the others.
    pub(crate) fn trim_shapes(&self, most_idle: Duration) -> usize {
        let mut bytes = 0;
        for mut kept in self.chunks.values().filter_map(|chunk| chunk.prepared.try_lock()) {
            if kept.used.is_some_and(|used| used.elapsed() > most_idle) {
                *kept = PreparedShapes::default();
            }
            bytes += kept.bytes;
        }
        bytes
    }
}
