//! Prefetches the rows that a scan will read into the CPU cache, while the search for more rows goes on.
//!
//! A region's border is thousands of short runs of rows, each in a cache line of its own.

use std::ops::Range;

use arrow::array::{ArrayRef, AsArray};
use arrow::buffer::Buffer;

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

/// Columns of which some rows will be read, each with the width of its values.
pub(crate) struct Prefetcher(Vec<(Buffer, usize)>);

/// Leaves out the columns of variable width.
impl<'a> FromIterator<&'a ArrayRef> for Prefetcher {
    fn from_iter<T: IntoIterator<Item = &'a ArrayRef>>(columns: T) -> Self {
        let values = |array: &ArrayRef| {
            let data = array.as_any_dictionary_opt().map_or(array.as_ref(), |encoded| encoded.keys()).to_data();
            Some((data.buffers().first()?.clone(), data.data_type().primitive_width()?))
        };
        Self(columns.into_iter().filter_map(values).collect())
    }
}

impl Prefetcher {
    /// Prefetches the start of `rows`, or the first of the `listed` rows if there is a list.
    #[inline]
    pub fn fetch(&self, rows: &Range<u32>, listed: Option<&[u32]>) {
        for (values, width) in &self.0 {
            let fetch = |from: u32, to: u32| {
                prefetch(values.get(from as usize * width..to as usize * width).unwrap_or_default())
            };
            match listed {
                None => fetch(rows.start, rows.end),
                Some(listed) => listed.iter().take(LISTED_ROWS).for_each(|row| fetch(*row, row + 1)),
            }
        }
    }
}
