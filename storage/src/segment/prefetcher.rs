//! Prefetches the rows that a scan will read into the CPU cache, while the search for more rows goes on.
//!
//! A region's border is thousands of short runs of rows, each in a cache line of its own.

use crate::encoding::Packed;
use std::ops::Range;
use std::sync::Arc;

const LINE_BYTES: usize = 64;
/// Past this many bytes, the hardware prefetcher detects the run.
const RUN_BYTES: usize = 8 * LINE_BYTES;
const LISTED_ROWS: usize = 16;

/// Fetches the start of some values.
#[inline]
pub(crate) fn prefetch<T>(values: &[T]) {
    let Range { start, end } = values.as_ptr_range();
    let mut line = start.map_addr(|start| start & !(LINE_BYTES - 1));
    let end = end.addr().min(start.addr() + RUN_BYTES);
    while line.addr() < end {
        branches::prefetch_read_data::<_, 0>(line);
        line = line.wrapping_byte_add(LINE_BYTES);
    }
}

/// Packed columns of which some rows will be read.
pub(super) struct Prefetcher(pub Vec<Arc<Packed>>);

impl Prefetcher {
    /// Prefetches the start of `rows`, or the first of the `listed` rows if there is a list.
    #[inline]
    pub fn fetch(&self, rows: &Range<u32>, listed: Option<&[u32]>) {
        for values in &self.0 {
            match listed {
                None => prefetch(values.bytes_of(rows.clone())),
                Some(listed) => {
                    listed.iter().take(LISTED_ROWS).for_each(|row| prefetch(values.bytes_of(*row..row + 1)))
                }
            }
        }
    }
}
