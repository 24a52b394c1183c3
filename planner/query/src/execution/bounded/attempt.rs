//! One run of a plan. The first is in memory, and learns how wide the rows are. If it does not fit, the next has
//! temporary files, and batches that are small beside its memory. That is repeated if it meets far wider rows.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::datatypes::DataType;
use datafusion::common::utils::memory::get_record_batch_memory_size;
use datafusion::execution::TaskContext;
use stardb_types::{Result, batch_of, width};

use crate::context::Runtime;

/// Fewer rows than this say nothing of the width of many: they may be one aggregate's result.
const SAMPLE_ROWS: usize = 16;
/// No row is taken for narrower than this, since a grouping adds its states to it.
const LEAST_ROW_BYTES: usize = 48;

pub(crate) struct Attempt {
    pub task: Arc<TaskContext>,
    /// The most that a batch may keep in memory, if the operators spill.
    batch_bytes: Option<usize>,
    /// The size of a row that its batches were chosen for.
    assumed_row_bytes: usize,
    /// The greatest mean size of a row in any batch so far.
    row_bytes: AtomicUsize,
}

impl Attempt {
    pub fn in_memory(runtime: &Runtime) -> Arc<Self> {
        let task = runtime.task_context.clone();
        Arc::new(Self { task, batch_bytes: None, assumed_row_bytes: 0, row_bytes: LEAST_ROW_BYTES.into() })
    }

    /// The attempt to make after this one has run out of memory, unless it would end the same way.
    pub fn next(&self, runtime: &Runtime) -> Option<Arc<Self>> {
        let row_bytes = self.row_bytes.load(Ordering::Relaxed);
        let spilling = runtime.spilling().filter(|_| row_bytes > 2 * self.assumed_row_bytes)?;
        Some(Arc::new(Self {
            task: spilling.task_context(row_bytes),
            batch_bytes: Some(spilling.input_bytes),
            assumed_row_bytes: row_bytes,
            row_bytes: row_bytes.into(),
        }))
    }

    pub fn spills(&self) -> bool {
        self.batch_bytes.is_some()
    }

    /// Takes note of the size of some rows.
    pub(super) fn observe(&self, rows: usize, bytes: usize) {
        if rows >= SAMPLE_ROWS {
            self.row_bytes.fetch_max(bytes / rows, Ordering::Relaxed);
        }
    }

    /// Copies a batch in pieces if it keeps too much memory. An operator is charged for all that a slice points into.
    pub(super) fn fitting(&self, batch: RecordBatch) -> Result<Vec<RecordBatch>> {
        let rows = batch.num_rows();
        let Some(most) = self.batch_bytes.filter(|_| rows > 0) else { return Ok(vec![batch]) };
        // A sort cuts a longer batch, and each cut of a view would point into all of its values.
        let has_views = batch.columns().iter().any(|column| width::is_view(column.data_type()));
        let most_rows = if has_views { rows.min(self.task.session_config().batch_size()) } else { rows };
        if most_rows == rows && get_record_batch_memory_size(&batch) <= most {
            return Ok(vec![batch]);
        }
        let step = (most * rows / width::columns_bytes(batch.columns()).max(1)).clamp(1, most_rows);
        let piece = |start: usize| {
            let positions = UInt32Array::from_iter_values(start as u32..rows.min(start + step) as u32);
            let columns = batch.columns().iter().map(|column| copy(column, &positions));
            batch_of(batch.schema(), columns.collect::<Result<_>>()?, positions.len())
        };
        (0..rows).step_by(step).map(piece).collect()
    }
}

fn copy(column: &ArrayRef, positions: &UInt32Array) -> Result<ArrayRef> {
    let taken = arrow::compute::take(column, positions, None)?;
    Ok(match taken.data_type() {
        DataType::Utf8View => Arc::new(taken.as_string_view().gc()),
        DataType::BinaryView => Arc::new(taken.as_binary_view().gc()),
        _ => taken,
    })
}
