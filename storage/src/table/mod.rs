//! A table as of one commit: immutable chunks of rows, each row with an id.
//!
//! An update deletes a row and inserts another with a new id. So two transactions conflict
//! exactly when one deletes an id that the other already has, or both insert one key.

mod by_value;
mod index;
mod lookups;
mod shapes;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, BooleanArray, BooleanBufferBuilder, RecordBatch, new_null_array};
use arrow::compute::{concat_batches, filter_record_batch};
use foldhash::HashSet;
use parking_lot::Mutex;
use rpds::RedBlackTreeMapSync;

use self::by_value::SortedHashes;
use self::index::{Entry, RowIndex};
use self::lookups::LookupIndexes;
use self::shapes::PreparedShapes;
use crate::file::missing_values;
use crate::fingerprint::{Fingerprint, duplicate_key, fingerprints_of_rows};
use crate::{Column, CommitNumber, Error, Result, TableDefinition};

/// Chunks stop merging here, which bounds the cost of changing one row.
const CHUNK_ROWS: usize = 1024;
const CHUNK_BYTES: usize = 1 << 20;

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
    /// Rows are numbered in the order of their insertion.
    numbers: Vec<u64>,
    bytes: usize,
    /// What queries have had made of the rows.
    sorted: Mutex<Vec<(usize, SortedHashes)>>,
    prepared: Mutex<PreparedShapes>,
}

impl Chunk {
    fn new(rows: RecordBatch, ids: Vec<RowId>, numbers: Vec<u64>) -> Result<Self> {
        let bytes = size_of_rows(&rows)? + 16 * ids.len();
        Ok(Self { bytes, rows, ids, numbers, sorted: Mutex::default(), prepared: Mutex::default() })
    }
}

fn size_of_rows(rows: &RecordBatch) -> Result<usize> {
    Ok(rows.columns().iter().map(|array| array.to_data().get_slice_memory_size()).sum::<Result<usize, _>>()?)
}

/// The index has a row's id as one more key.
fn key_of_id(id: RowId) -> Fingerprint {
    Fingerprint(0, id)
}

#[derive(Debug, Clone)]
pub struct Table {
    pub definition: Arc<TableDefinition>,
    /// The last commit that has edited it.
    pub written: CommitNumber,
    /// Each by a number that is after the rows of those before it, and not after its own.
    chunks: RedBlackTreeMapSync<u64, Arc<Chunk>>,
    index: RowIndex,
    next_number: u64,
    rows: usize,
    chunk_bytes: usize,
    lookups: Arc<LookupIndexes>,
}

impl Table {
    pub(crate) fn new(definition: Arc<TableDefinition>) -> Self {
        Self {
            definition,
            written: CommitNumber::default(),
            chunks: RedBlackTreeMapSync::default(),
            index: RowIndex::default(),
            next_number: 0,
            rows: 0,
            chunk_bytes: 0,
            lookups: Arc::default(),
        }
    }

    /// The rows with their ids. The batches may have other names for their columns, and later columns too.
    pub fn chunks(&self) -> impl Iterator<Item = (&RecordBatch, &[RowId])> {
        self.chunks.values().map(|chunk| (&chunk.rows, chunk.ids.as_slice()))
    }

    /// Whether two states of a table have the same rows, by their origin.
    pub(crate) fn has_rows_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.lookups, &other.lookups)
    }

    /// The rows that it has gained since an earlier state, and those that it has lost.
    pub fn changes_since(&self, earlier: &Self) -> Result<[Vec<RecordBatch>; 2]> {
        let own = |table: &Self, other: &Self| -> Vec<Arc<Chunk>> {
            let shared: HashSet<_> = other.chunks.values().map(Arc::as_ptr).collect();
            table.chunks.values().filter(|chunk| !shared.contains(&Arc::as_ptr(chunk))).cloned().collect()
        };
        let only_in = |ours: &[Arc<Chunk>], theirs: &[Arc<Chunk>]| {
            let theirs: HashSet<_> = theirs.iter().flat_map(|chunk| &chunk.ids).collect();
            let rows = |chunk: &Arc<Chunk>| {
                let is_ours: Vec<_> = chunk.ids.iter().map(|id| !theirs.contains(id)).collect();
                self.conformed(&filter_record_batch(&chunk.rows, &is_ours.into())?)
            };
            ours.iter().map(rows).collect::<Result<_>>()
        };
        let [new, old] = [own(self, earlier), own(earlier, self)];
        Ok([only_in(&new, &old)?, only_in(&old, &new)?])
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn bytes(&self) -> usize {
        let declared = size_of::<(u32, u32)>() * self.rows * self.definition.constraints.indexes.len();
        self.chunk_bytes + size_of::<Entry>() * self.index.len() + declared
    }

    pub(crate) fn has_row(&self, id: RowId) -> bool {
        self.locate(key_of_id(id)).is_some()
    }

    /// The row with one of its keys.
    pub fn find(&self, key: Fingerprint) -> Option<(RowId, RecordBatch)> {
        self.locate_row(key).map(|(id, rows, row)| (id, rows.slice(row, 1)))
    }

    /// The same, as some rows and a position among them.
    pub fn locate_row(&self, key: Fingerprint) -> Option<(RowId, &RecordBatch, usize)> {
        self.locate(key).map(|(_, chunk, row)| (chunk.ids[row], &chunk.rows, row))
    }

    fn locate(&self, key: Fingerprint) -> Option<(u64, &Chunk, usize)> {
        let number = self.index.find(key)?;
        let (first, chunk) = self.chunks.range(..=number).next_back()?;
        Some((*first, chunk, chunk.numbers.binary_search(&number).ok()?))
    }

    /// Rows of an earlier definition with the present columns.
    fn conformed(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let columns = &self.definition.columns;
        let array = |(position, column): (usize, &Column)| match rows.columns().get(position) {
            Some(array) if column.is_dropped && array.null_count() < array.len() => {
                Ok(new_null_array(array.data_type(), array.len()))
            }
            Some(array) => Ok(array.clone()),
            None => missing_values(column, rows.num_rows()),
        };
        Ok(RecordBatch::try_new(
            Column::schema(columns),
            columns.iter().enumerate().map(array).collect::<Result<_>>()?,
        )?)
    }

    /// Gives the table another definition. After an error it must be discarded.
    pub(crate) fn alter(&mut self, definition: Arc<TableDefinition>) -> Result<()> {
        let stored = |definition: &TableDefinition| {
            let keys = Vec::from_iter(definition.constraints.keys.iter().map(|key| key.columns.clone()));
            (keys, Vec::from_iter(definition.columns.iter().map(|column| column.is_dropped)))
        };
        let before = std::mem::replace(&mut self.definition, definition);
        if stored(&before) == stored(&self.definition) { Ok(()) } else { self.rebuild() }
    }

    /// Inserts all rows anew, which drops the entries of deleted rows and joins the chunks that have become small.
    fn rebuild(&mut self) -> Result<()> {
        let empty = Self { written: self.written, ..Self::new(self.definition.clone()) };
        let before = std::mem::replace(self, empty);
        before.chunks().try_for_each(|(rows, ids)| self.insert(rows, ids))
    }

    /// Applies an edit. After an error the table must be discarded.
    pub(crate) fn apply(&mut self, edit: &Edit) -> Result<()> {
        self.lookups = Arc::default();
        self.delete(&edit.deleted)?;
        self.insert(&edit.inserted, &edit.inserted_ids)?;
        let needed = self.rows * (1 + self.definition.constraints.keys.len());
        if self.index.len() > 3 * needed + CHUNK_ROWS { self.rebuild() } else { Ok(()) }
    }

    fn insert(&mut self, rows: &RecordBatch, ids: &[RowId]) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        let rows = self.conformed(rows)?;
        let keys = fingerprints_of_rows(&self.definition.constraints.keys, &rows)?;
        let mut entries = Vec::with_capacity(ids.len() * (1 + keys.len()));
        let mut seen = HashSet::default();
        for (row, (id, number)) in ids.iter().zip(self.next_number..).enumerate() {
            entries.push((key_of_id(*id), number));
            for (key, fingerprint) in keys.iter().enumerate().filter_map(|(key, all)| Some((key, all[row]?))) {
                if !seen.insert(fingerprint) || self.locate(fingerprint).is_some() {
                    return Err(duplicate_key(
                        &self.definition.name,
                        &self.definition.constraints.keys[key],
                        &rows,
                        row,
                    ));
                }
                entries.push((fingerprint, number));
            }
        }
        self.index.add(entries);
        let most_rows = (CHUNK_BYTES * ids.len() / size_of_rows(&rows)?.max(1)).clamp(1, CHUNK_ROWS);
        for (start, ids) in (0..).step_by(most_rows).zip(ids.chunks(most_rows)) {
            let numbers = (self.next_number..).take(ids.len()).collect();
            self.next_number += ids.len() as u64;
            self.push(Chunk::new(rows.slice(start, ids.len()), ids.to_vec(), numbers)?)?;
        }
        Ok(())
    }

    /// Adds a chunk, merging it with earlier ones that are no larger, like a binary counter.
    fn push(&mut self, mut chunk: Chunk) -> Result<()> {
        while let Some((first, last)) = self.chunks.last().map(|(first, last)| (*first, last.clone()))
            && last.ids.len() <= chunk.ids.len()
            && last.ids.len() + chunk.ids.len() <= CHUNK_ROWS
            && last.bytes + chunk.bytes <= CHUNK_BYTES
        {
            self.put(first, None);
            let rows = concat_batches(&chunk.rows.schema(), [&last.rows, &chunk.rows])?;
            chunk =
                Chunk::new(rows, [&last.ids[..], &chunk.ids].concat(), [&last.numbers[..], &chunk.numbers].concat())?;
        }
        self.put(chunk.numbers[0], Some(chunk));
        Ok(())
    }

    /// Adds, replaces or removes a chunk.
    fn put(&mut self, first: u64, chunk: Option<Chunk>) {
        if let Some(old) = self.chunks.get(&first) {
            self.rows -= old.ids.len();
            self.chunk_bytes -= old.bytes;
            self.chunks.remove_mut(&first);
        }
        if let Some(chunk) = chunk {
            self.rows += chunk.ids.len();
            self.chunk_bytes += chunk.bytes;
            self.chunks.insert_mut(first, Arc::new(chunk));
        }
    }

    fn delete(&mut self, ids: &[RowId]) -> Result<()> {
        let mut stays = BTreeMap::<u64, BooleanBufferBuilder>::new();
        for id in ids {
            let (first, chunk, row) =
                self.locate(key_of_id(*id)).ok_or_else(|| Error::Conflict(self.definition.name.clone()))?;
            let stays = stays.entry(first).or_insert_with(|| BooleanBufferBuilder::new(chunk.ids.len()));
            stays.append_n(chunk.ids.len() - stays.len(), true);
            stays.set_bit(row, false);
        }
        for (first, mut stays) in stays {
            let chunk = self.chunks[&first].clone();
            let stays = stays.finish();
            let kept = |all: &[u64]| Vec::from_iter(stays.set_slices().map(|(start, end)| &all[start..end])).concat();
            let [ids, numbers] = [kept(&chunk.ids), kept(&chunk.numbers)];
            let rows = filter_record_batch(&chunk.rows, &BooleanArray::from(stays))?;
            self.put(first, (!ids.is_empty()).then(|| Chunk::new(rows, ids, numbers)).transpose()?);
        }
        Ok(())
    }
}
