//! Appended rows that are not yet segments.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::{concat, concat_batches};
use rayon::prelude::*;

use crate::Fingerprint;
use crate::segment::{SMALL_ROWS, UnsortedRows, seal};
use crate::snapshot::Step;
use crate::{Datum, Result, Segment, StreamDefinition, datum};
use foldhash::HashSet;

/// A transaction with no more than this leaves the sealing to the committer.
const FEW_ROWS: usize = 32;
pub(crate) const FEW_BYTES: usize = 32 << 10;

#[derive(Clone)]
pub(crate) struct RowBuffer {
    pub stream: Arc<StreamDefinition>,
    batches: Vec<RecordBatch>,
    /// The rows that follow the batches, as plain values in row-major order.
    data: Vec<Datum>,
    pub ordinals: Vec<u32>,
    /// The rows' unique keys.
    pub keys: HashSet<Fingerprint>,
    pub bytes: usize,
}

impl RowBuffer {
    pub fn new(stream: Arc<StreamDefinition>) -> Self {
        Self { stream, batches: Vec::new(), data: Vec::new(), ordinals: Vec::new(), keys: HashSet::default(), bytes: 0 }
    }

    /// The rows that [`Self::as_data`] gave.
    pub fn of_data(stream: Arc<StreamDefinition>, data: Vec<Datum>) -> Self {
        Self { ordinals: (0..(data.len() / stream.columns.len()) as u32).collect(), data, ..Self::new(stream) }
    }

    /// All the rows, if all came as plain values.
    pub fn as_data(&self) -> Option<&[Datum]> {
        self.batches.is_empty().then_some(&self.data)
    }

    pub fn push_row(&mut self, row: Vec<Datum>) {
        if self.data.is_empty() { self.data = row } else { self.data.extend(row) }
    }

    pub fn push_batch(&mut self, rows: RecordBatch) -> Result<()> {
        self.batch_data()?;
        self.batches.push(rows);
        Ok(())
    }

    fn batch_data(&mut self) -> Result<()> {
        if !self.data.is_empty() {
            self.batches.push(datum::batch(&self.stream.columns, &self.data)?);
            self.data.clear();
        }
        Ok(())
    }

    pub fn is_few(&self) -> bool {
        self.ordinals.len() <= FEW_ROWS && self.bytes <= FEW_BYTES
    }

    /// Whether the rows of another transaction can follow these and leave them small.
    pub fn can_absorb(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.stream, &other.stream)
            && (self.data.is_empty() || other.batches.is_empty())
            && self.ordinals.len() + other.ordinals.len() < SMALL_ROWS
            && self.bytes + other.bytes < 16 * FEW_BYTES
            && self.keys.is_disjoint(&other.keys)
    }

    pub fn absorb(&mut self, other: Self) {
        let next = self.ordinals.last().map_or(0, |last| last + 1);
        self.ordinals.extend((next..).take(other.ordinals.len()));
        self.batches.extend(other.batches);
        self.data.extend(other.data);
        self.keys.extend(other.keys);
        self.bytes += other.bytes;
    }

    /// Makes the segments, and runs `finish` on each large one.
    pub fn seal(mut self, finish: impl Fn(&Arc<Segment>) -> Result<()> + Sync) -> Result<Step> {
        self.batch_data()?;
        let Self { stream, batches, ordinals, .. } = self;
        let columns = match batches.as_slice() {
            [only] => only.columns().to_vec(),
            all if ordinals.len() < SMALL_ROWS => concat_batches(all[0].schema_ref(), all)?.into_parts().1,
            all => {
                let column =
                    |column| concat(&all.iter().map(|batch| batch.column(column).as_ref()).collect::<Vec<_>>());
                (0..stream.columns.len()).into_par_iter().map(column).collect::<Result<_, _>>()?
            }
        };
        drop(batches);
        let rows = UnsortedRows { indexed: stream.indexed, columns, ordinals, commits: None };
        let segments = seal(&stream, &rows, |segment| if segment.is_small() { Ok(()) } else { finish(segment) })?;
        Ok(Step::Append {
            name: stream.name.clone(),
            id: stream.id,
            checked: Some(stream.constraints.version),
            segments,
        })
    }
}
