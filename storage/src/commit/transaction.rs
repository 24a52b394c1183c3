//! A transaction: steps that only it sees until they are committed together.
//!
//! Isolation is READ COMMITTED: each look at the database is the newest committed snapshot with
//! the transaction's own steps applied. Dropping a transaction rolls it back.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};

use super::Committer;
use super::queue::{CommitWork, OnCommit};
use crate::disk::{self, Piece};
use crate::snapshot::{FEW_BYTES, RowBuffer, Step, without_rows};
use crate::table::Edit;
use crate::{
    Change, Column, Commit, CommitNumber, Cutoff, Datum, Error, ObjectId, Relation, Result, RowId, Segment, Snapshot,
    StreamDefinition, Table,
};

/// Appended rows are sealed when this many have gathered, or a part of the memory limit in this range.
const SEAL_ROWS: usize = 1 << 17;
const SEAL_BYTES: RangeInclusive<usize> = 2 << 20..=64 << 20;

const UNFILED_BYTES: usize = 128 << 20;

/// A point that a transaction can return to.
#[derive(Clone)]
pub struct Savepoint {
    steps: Vec<Step>,
    bytes: usize,
}

/// All that a transaction does, but for the rows of streams.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct EncodedSteps {
    #[serde(with = "serde_bytes")]
    pub(crate) encoded: Vec<u8>,
    pub(crate) next_id: u64,
}

impl EncodedSteps {
    pub fn bytes(&self) -> usize {
        self.encoded.len()
    }
}

/// A transaction that is ready to be committed by a cluster.
pub struct PreparedTransaction {
    pub steps: EncodedSteps,
    pub rows: Piece,
    /// The database as the transaction has left it.
    pub snapshot: Arc<Snapshot>,
    /// Keeps the rows counted against the memory limit.
    _transaction: Transaction,
}

pub struct Transaction {
    committer: Arc<Committer>,
    steps: Vec<Step>,
    unsealed: Vec<RowBuffer>,
    /// The committed snapshot that was last looked at, and that snapshot after the steps.
    overlay: Option<(Arc<Snapshot>, Arc<Snapshot>)>,
    next_ordinal: u32,
    /// The transaction's share of the uncommitted bytes.
    bytes: usize,
    /// The database before each of the last steps, which truncate.
    truncated: Vec<Arc<Snapshot>>,
    on_commit: Option<OnCommit>,
}

impl Transaction {
    pub(crate) fn new(committer: Arc<Committer>) -> Self {
        Self {
            committer,
            steps: Vec::new(),
            unsealed: Vec::new(),
            overlay: None,
            next_ordinal: 0,
            bytes: 0,
            truncated: Vec::new(),
            on_commit: None,
        }
    }

    pub fn new_id(&self) -> ObjectId {
        self.committer.store.ids.for_object()
    }

    pub fn has_writes(&self) -> bool {
        !self.steps.is_empty() || !self.unsealed.is_empty()
    }

    /// Whether sealing or committing now is enough work to keep off an event loop.
    pub fn is_large(&self) -> bool {
        self.bytes > 256 << 10
    }

    /// The definitions and tables as the transaction sees them. Its streams may lack the rows
    /// that it has appended, which makes this the cheap look for writers.
    pub fn catalog(&mut self) -> Result<Arc<Snapshot>> {
        let committed = self.committer.snapshot();
        match &self.overlay {
            _ if self.steps.is_empty() => Ok(committed),
            Some((base, view)) if Arc::ptr_eq(base, &committed) => Ok(view.clone()),
            _ => {
                let mut view = Snapshot::clone(&committed);
                view.is_uncommitted = true;
                self.steps.iter().try_for_each(|step| view.apply(step)).map_err(as_conflict)?;
                Ok(self.overlay.insert((committed, Arc::new(view))).1.clone())
            }
        }
    }

    /// Everything as the transaction sees it.
    pub fn snapshot(&mut self) -> Result<Arc<Snapshot>> {
        self.seal_all()?;
        self.catalog()
    }

    /// Makes a change, or fails and leaves the transaction as it was.
    pub fn change(&mut self, change: Change) -> Result<()> {
        let step = Step::Change(change);
        Snapshot::clone(&*self.snapshot()?).apply(&step)?;
        self.push(step);
        Ok(())
    }

    /// Empties a stream or a table as of the commit. [`Self::spare_later_writes`] must come before any other step.
    pub fn truncate(&mut self, name: &str, id: ObjectId) -> Result<()> {
        let before = self.snapshot()?;
        self.change(Change::Truncate { name: name.to_owned(), id })?;
        self.truncated.push(before);
        Ok(())
    }

    /// Limits what has just been truncated to the rows that were there. That is needed when the transaction goes
    /// on, because what others write from now on comes after the TRUNCATE, and must survive it.
    pub fn limit_truncates_to_seen_rows(&mut self) -> Result<()> {
        if self.truncated.is_empty() {
            return Ok(());
        }
        let steps = self.steps.split_off(self.steps.len() - self.truncated.len());
        self.overlay = None;
        for (step, before) in steps.into_iter().zip(std::mem::take(&mut self.truncated)) {
            let Step::Change(Change::Truncate { name, id }) = step else { continue };
            if let Some(Relation::Table(table)) = before.relation(&name) {
                let seen = table.chunks().flat_map(|(_, ids)| ids).copied().collect();
                self.edit(table, seen, RecordBatch::new_empty(Column::schema(&table.definition.columns)))?;
            } else {
                self.steps.retain(|step| !matches!(step, Step::Append { id: stream, .. } if *stream == id));
                // Since an earlier TRUNCATE it has seen only its own rows.
                if !self.changes().any(|change| matches!(change, Change::CutOff { id: stream, .. } if *stream == id)) {
                    let through = before.stream(id).and_then(|stream| stream.truncated_through());
                    self.push(Step::Change(Change::ExpectTruncated { name: name.clone(), id, through }));
                    self.push(Step::Change(Change::CutOff { name, id, rows: Cutoff::of_all_rows(before.commit) }));
                }
            }
        }
        Ok(())
    }

    /// The streams and tables that it adds rows to or edits.
    pub fn written(&self) -> impl Iterator<Item = ObjectId> {
        let of_steps = self.steps.iter().filter_map(|step| match step {
            Step::Append { id, .. } | Step::EditTable { id, .. } => Some(*id),
            Step::Change(_) => None,
        });
        of_steps.chain(self.unsealed.iter().map(|rows| rows.stream.id))
    }

    pub fn changes(&self) -> impl Iterator<Item = &Change> {
        self.steps.iter().filter_map(|step| if let Step::Change(change) = step { Some(change) } else { None })
    }

    /// Has something done when a lone node has committed it, before any later commit is visible.
    pub fn on_commit(&mut self, action: impl FnOnce() + Send + Sync + 'static) {
        self.on_commit = Some(Box::new(action));
    }

    fn push(&mut self, step: Step) {
        self.overlay = self.overlay.take().and_then(|(base, mut view)| {
            Arc::make_mut(&mut view).apply(&step).ok()?;
            Some((base, view))
        });
        self.steps.push(step);
    }

    /// Appends rows that have all of the stream's columns, and no NULL event time.
    pub fn append(&mut self, stream: &Arc<StreamDefinition>, rows: RecordBatch) -> Result<()> {
        self.unsealed_for(stream, rows.num_rows(), size_of_rows(&rows)?)?.push_batch(rows)?;
        self.seal_if_due()
    }

    /// [`Self::append`] for one row of a stream whose types a [`Datum`] holds.
    pub fn append_row(&mut self, stream: &Arc<StreamDefinition>, row: Vec<Datum>) -> Result<()> {
        self.unsealed_for(stream, 1, row.iter().map(Datum::bytes).sum())?.push_row(row);
        self.seal_if_due()
    }

    /// Where some more rows go, which are counted already.
    fn unsealed_for(&mut self, stream: &Arc<StreamDefinition>, rows: usize, bytes: usize) -> Result<&mut RowBuffer> {
        let first = self.next_ordinal;
        self.next_ordinal = u32::try_from(first as usize + rows)
            .map_err(|_| Error::Limit(format!("a transaction may append at most {} rows", u32::MAX)))?;
        self.reserve(bytes, stream.max_size.is_some())?;
        let unsealed = match self.unsealed.iter().position(|rows| Arc::ptr_eq(&rows.stream, stream)) {
            Some(position) => &mut self.unsealed[position],
            None => self.unsealed.push_mut(RowBuffer::new(stream.clone())),
        };
        unsealed.ordinals.extend(first..self.next_ordinal);
        unsealed.bytes += bytes;
        Ok(unsealed)
    }

    fn seal_if_due(&mut self) -> Result<()> {
        let most_bytes = (self.committer.memory.limit / 32).clamp(*SEAL_BYTES.start(), *SEAL_BYTES.end());
        if self.unsealed.iter().any(|rows| rows.ordinals.len() >= SEAL_ROWS || rows.bytes >= most_bytes) {
            self.seal_all()?;
        }
        Ok(())
    }

    /// Deletes rows of a table and inserts others, or fails and changes nothing.
    pub fn edit(&mut self, table: &Table, deleted: Vec<RowId>, inserted: RecordBatch) -> Result<()> {
        let (name, id) = (table.definition.name.clone(), table.definition.id);
        let before = match self.catalog()?.relation(&name) {
            Some(Relation::Table(table)) if table.definition.id == id => table.clone(),
            _ => return Err(Error::Conflict(name)),
        };
        // Until the commit is over, the rows are in their edit, in the table's chunks, and thrice on their way to the log.
        self.reserve(5 * size_of_rows(&inserted)?, false)?;

        let edit = Edit { deleted, inserted_ids: self.committer.store.ids.for_rows(inserted.num_rows()), inserted };
        let mut after = Table::clone(&before);
        after.apply(&edit)?;
        let after = Arc::new(after);
        // Edits of one table share a step, so that looking at the table stays cheap however
        // many there are.
        for step in self.steps.iter_mut().rev().take_while(|step| !matches!(step, Step::Change(_))) {
            if let Step::EditTable { id: edited, edits, outcome: Some((_, last)), .. } = step
                && *edited == id
            {
                if !Arc::ptr_eq(last, &before) {
                    break;
                }
                edits.push(edit);
                *last = after;
                self.overlay = None;
                return Ok(());
            }
        }
        self.push(Step::EditTable { name, id, edits: vec![edit], outcome: Some((before, after)) });
        Ok(())
    }

    /// Counts rows against the memory limit.
    fn reserve(&mut self, bytes: usize, frees_itself: bool) -> Result<()> {
        self.set_bytes(self.bytes + bytes);
        let stored = match self.committer.store.directory {
            _ if frees_itself => 0,
            Some(_) => self.committer.snapshot().pinned_bytes(),
            None => self.committer.snapshot().bytes(),
        };
        let used = stored + self.committer.memory.uncommitted_bytes();
        if bytes > 0 && used > self.committer.memory.limit {
            return Err(Error::OutOfMemory(self.committer.memory.limit));
        }
        Ok(())
    }

    fn set_bytes(&mut self, bytes: usize) {
        let before = std::mem::replace(&mut self.bytes, bytes);
        self.committer.memory.resize_uncommitted(before, bytes);
    }

    fn seal_all(&mut self) -> Result<()> {
        for rows in std::mem::take(&mut self.unsealed) {
            // In a cluster the rows are only on their way, and need files here only if they are many.
            let finish = |segment: &Arc<Segment>| match self.committer.is_replica() {
                true if self.bytes < (self.committer.memory.limit / 32).min(UNFILED_BYTES) => Ok(()),
                true => self.committer.store.write_file(segment),
                false => self.committer.store.index_and_write(segment),
            };
            let (bytes, step) = (rows.bytes, rows.seal(finish)?);
            let without_files = step.segments().iter().filter(|segment| segment.file().is_none());
            self.set_bytes(self.bytes - bytes + without_files.map(|segment| segment.bytes()).sum::<usize>());
            self.push(step);
        }
        Ok(())
    }

    pub fn savepoint(&mut self) -> Result<Savepoint> {
        self.seal_all()?;
        Ok(Savepoint { steps: self.steps.clone(), bytes: self.bytes })
    }

    pub fn roll_back_to(&mut self, savepoint: &Savepoint) {
        self.steps.clone_from(&savepoint.steps);
        self.unsealed.clear();
        self.truncated.clear();
        self.overlay = None;
        self.set_bytes(savepoint.bytes);
    }

    /// Whether all that it does is to append a few rows to one stream.
    pub fn is_few_rows(&self) -> bool {
        self.steps.is_empty() && matches!(&self.unsealed[..], [rows] if rows.is_few())
    }

    /// Takes over another transaction if both only append to one stream, and few rows. Otherwise gives it back.
    pub fn absorb(&mut self, mut other: Self) -> Option<Self> {
        match (&mut self.unsealed[..], other.is_few_rows() && self.steps.is_empty()) {
            ([own], true) if own.can_take(&other.unsealed[0]) => own.take(other.unsealed.remove(0)),
            _ => return Some(other),
        }
        None
    }

    /// Seals the rows for a cluster to commit.
    pub fn prepare(mut self) -> Result<PreparedTransaction> {
        let made = Commit { snapshot: self.snapshot()?, steps: std::mem::take(&mut self.steps).into() };
        let appended = made.appended().filter(|(id, _)| made.snapshot.stream(*id).is_some());
        let rows = appended.map(|(id, rows)| (id, rows.clone())).collect();
        let encoded = disk::encode_steps(&without_rows(&made.steps))?;
        let steps = EncodedSteps { encoded, next_id: self.committer.store.ids.next() };
        Ok(PreparedTransaction { steps, rows, snapshot: made.snapshot, _transaction: self })
    }

    /// Seals the rows and hands the transaction to the committer, which is the blocking part.
    /// The future resolves once the commit is fsynced and visible; dropping it cancels nothing.
    pub fn commit(mut self) -> Result<impl Future<Output = Result<CommitNumber>> + use<>> {
        self.overlay = None;

        let is_few = self.is_few_rows();
        let work = match self.unsealed.pop_if(|_| is_few) {
            Some(rows) => CommitWork::FewRows(rows),
            None => {
                self.seal_all()?;
                CommitWork::of_steps(&self.committer.store, std::mem::take(&mut self.steps))?
            }
        };
        let outcome = self.committer.submit(work, self.on_commit.take());
        Ok(async move {
            let outcome = outcome.await.unwrap_or_else(|_| Err(Error::Stopped("the database is closing".into())));
            drop(self);
            outcome.map_err(as_conflict)
        })
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        self.set_bytes(0);
    }
}

fn size_of_rows(rows: &RecordBatch) -> Result<usize> {
    Ok(match rows.get_array_memory_size() {
        _ if rows.num_rows() == 0 => 0,
        small @ ..FEW_BYTES => small,
        // The columns may be slices of much larger ones.
        _ => rows.columns().iter().map(|array| array.to_data().get_slice_memory_size()).sum::<Result<_, _>>()?,
    })
}

/// A key that was free when the statement ran has been taken by another transaction.
pub(crate) fn as_conflict(error: Error) -> Error {
    match error {
        Error::DuplicateKey { table, .. } => Error::Conflict(table),
        other => other,
    }
}
