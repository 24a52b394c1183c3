//! A table as of one commit: immutable chunks of rows, each row with an id.
//!
//! An update deletes a row and inserts another with a new id. So two transactions conflict
//! exactly when one deletes an id that the other already has, or both insert one key.

mod lookups;

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::{concat_batches, filter_record_batch};
use arrow::row::{RowConverter, Rows, SortField};
use foldhash::HashMap;

use self::lookups::LookupIndexes;
use crate::{Error, Result, TableDefinition};

/// Chunks stop merging here, which bounds the cost of changing one row.
const CHUNK_ROWS: usize = 4096;
const CHUNK_BYTES: usize = 16 << 20;

pub type RowId = u64;

/// One statement's effect on a table.
#[derive(Debug, Clone)]
pub struct Edit {
    pub(crate) deleted: Vec<RowId>,
    pub(crate) inserted: RecordBatch,
    pub(crate) inserted_ids: Vec<RowId>,
}

#[derive(Debug)]
struct Chunk {
    rows: RecordBatch,
    ids: Vec<RowId>,
    /// The position of each primary key.
    keys: HashMap<Box<[u8]>, usize>,
    bytes: usize,
}

#[derive(Debug, Clone)]
pub struct Table {
    pub definition: Arc<TableDefinition>,
    chunks: Vec<Arc<Chunk>>,
    lookups: Arc<LookupIndexes>,
}

impl Table {
    pub(crate) fn new(definition: Arc<TableDefinition>) -> Self {
        Self { definition, chunks: Vec::new(), lookups: Arc::default() }
    }

    /// The rows with their ids.
    pub fn chunks(&self) -> impl Iterator<Item = (&RecordBatch, &[RowId])> {
        self.chunks.iter().map(|chunk| (&chunk.rows, chunk.ids.as_slice()))
    }

    /// The rows that are here and not in another state of the table.
    pub fn rows_not_in(&self, other: &Self) -> Result<Vec<RecordBatch>> {
        let own = |table: &Self, other: &Self| -> Vec<Arc<Chunk>> {
            let shared: HashSet<_> = other.chunks.iter().map(Arc::as_ptr).collect();
            table.chunks.iter().filter(|chunk| !shared.contains(&Arc::as_ptr(chunk))).cloned().collect()
        };
        let theirs = own(other, self);
        let theirs: HashSet<_, foldhash::fast::RandomState> = theirs.iter().flat_map(|chunk| &chunk.ids).collect();
        let new_rows = |chunk: Arc<Chunk>| {
            let is_new: Vec<_> = chunk.ids.iter().map(|id| !theirs.contains(id)).collect();
            Ok(filter_record_batch(&chunk.rows, &is_new.into())?)
        };
        own(self, other).into_iter().map(new_rows).collect()
    }

    pub fn rows(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.ids.len()).sum()
    }

    pub fn bytes(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.bytes).sum()
    }

    /// The primary keys of some rows in a form that compares as bytes, if the table has a key.
    pub fn keys_of(&self, rows: &RecordBatch) -> Result<Option<Rows>> {
        if self.definition.primary_key.is_empty() {
            return Ok(None);
        }
        let key = rows.project(&self.definition.primary_key)?;
        let fields = key.columns().iter().map(|array| SortField::new(array.data_type().clone()));
        Ok(Some(
            RowConverter::new(fields.collect())?
                .convert_columns(&Vec::from_iter(key.columns().iter().map(crate::canonical_values)))?,
        ))
    }

    /// The row with a key from [`Self::keys_of`].
    pub fn find(&self, key: &[u8]) -> Option<(RowId, RecordBatch)> {
        self.chunks.iter().find_map(|chunk| {
            let row = *chunk.keys.get(key)?;
            Some((chunk.ids[row], chunk.rows.slice(row, 1)))
        })
    }

    /// Applies an edit. After an error the table must be discarded.
    pub(crate) fn apply(&mut self, edit: &Edit) -> Result<()> {
        self.lookups = Arc::default();
        self.delete(&edit.deleted)?;
        for start in (0..edit.inserted_ids.len()).step_by(CHUNK_ROWS) {
            let ids = &edit.inserted_ids[start..];
            let ids = &ids[..ids.len().min(CHUNK_ROWS)];
            let chunk = self.chunk(edit.inserted.slice(start, ids.len()), ids.to_vec(), start)?;
            let taken = chunk.keys.iter().filter(|(key, _)| self.find(key).is_some());
            if let Some(row) = taken.map(|(_, row)| row).min() {
                return Err(self.duplicate(start + row));
            }
            self.push(chunk)?;
        }
        Ok(())
    }

    fn duplicate(&self, row: usize) -> Error {
        Error::DuplicateKey { table: self.definition.name.clone(), row }
    }

    fn chunk(&self, rows: RecordBatch, ids: Vec<RowId>, first_row: usize) -> Result<Chunk> {
        let mut keys = HashMap::default();
        for (row, key) in self.keys_of(&rows)?.iter().flatten().enumerate() {
            if keys.insert(key.data().into(), row).is_some() {
                return Err(self.duplicate(first_row + row));
            }
        }
        let sizes = rows.columns().iter().map(|array| array.to_data().get_slice_memory_size());
        let bytes = sizes.sum::<Result<usize, _>>()? + 8 * ids.len() + 48 * keys.len();
        Ok(Chunk { rows, ids, keys, bytes })
    }

    /// Adds a chunk, merging it with earlier ones that are no larger, like a binary counter.
    fn push(&mut self, mut chunk: Chunk) -> Result<()> {
        while let Some(last) = self.chunks.pop_if(|last| {
            last.ids.len() <= chunk.ids.len()
                && last.ids.len() + chunk.ids.len() <= CHUNK_ROWS
                && last.bytes + chunk.bytes <= CHUNK_BYTES
        }) {
            let rows = concat_batches(&chunk.rows.schema(), [&last.rows, &chunk.rows])?;
            chunk = self.chunk(rows, [last.ids.as_slice(), &chunk.ids].concat(), 0)?;
        }
        self.chunks.push(Arc::new(chunk));
        Ok(())
    }

    fn delete(&mut self, ids: &[RowId]) -> Result<()> {
        let mut to_delete: HashSet<_, foldhash::fast::RandomState> = ids.iter().copied().collect();
        for position in (0..self.chunks.len()).rev() {
            if to_delete.is_empty() {
                break;
            }
            let chunk = &self.chunks[position];
            let stays: Vec<bool> = chunk.ids.iter().map(|id| !to_delete.remove(id)).collect();
            let kept = chunk.ids.iter().zip(&stays).filter(|(_, stays)| **stays);
            let kept: Vec<_> = kept.map(|(id, _)| *id).collect();
            if kept.is_empty() {
                self.chunks.remove(position);
            } else if kept.len() < chunk.ids.len() {
                let rows = filter_record_batch(&chunk.rows, &BooleanArray::from(stays))?;
                self.chunks[position] = Arc::new(self.chunk(rows, kept, 0)?);
            }
        }
        match to_delete.is_empty() {
            true => Ok(()),
            false => Err(Error::Conflict(self.definition.name.clone())),
        }
    }
}
