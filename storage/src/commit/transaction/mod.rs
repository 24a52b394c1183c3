//! A transaction: steps that only it sees until they are committed together.
//!
//! Each read sees the newest committed snapshot, or one that has been pinned, with the transaction's own steps applied.
//! Dropping a transaction rolls it back.

mod deleting;
mod keys;
mod temporary;

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};

pub(super) use self::keys::KeyCheck;
pub use self::keys::OnRepeat;
pub use self::temporary::TemporaryTables;
use super::Committer;
use super::queue::{CommitWork, OnCommit};
use crate::KeySummary;
use crate::disk::{self, Piece};
use crate::snapshot::{FEW_BYTES, RowBuffer, Step, without_rows};
use crate::table::Edit;
use crate::{
    Change, Column, Commit, CommitNumber, Cutoff, Datum, Error, ObjectId, Relation, Result, RowId, Segment, Snapshot,
    StreamDefinition, Table,
};

/// Buffered rows become segments at this many rows, or at a 32nd of the memory limit clamped to `SEAL_BYTES`.
const SEAL_ROWS: usize = 1 << 17;
const SEAL_BYTES: RangeInclusive<usize> = 2 << 20..=64 << 20;

const SMALL_BYTES: usize = 256 << 10;
const MAX_BYTES_WITHOUT_FILE: usize = 128 << 20;

/// A point that a transaction can return to.
#[derive(Clone)]
pub struct Savepoint {
    steps: Vec<Step>,
    key_checks: Vec<KeyCheck>,
    bytes: usize,
}

/// A transaction's encoded steps, without the rows that it appends to streams.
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
    pub keys: Vec<KeySummary>,
    /// The database as the transaction has left it.
    pub snapshot: Arc<Snapshot>,
    /// Keeps the rows counted against the memory limit.
    _transaction: Transaction,
}

pub struct Transaction {
    committer: Arc<Committer>,
    steps: Vec<Step>,
    buffers: Vec<RowBuffer>,
    key_checks: Vec<KeyCheck>,
    /// The committed snapshot that was last read, and that snapshot with the steps applied.
    overlay: Option<(Arc<Snapshot>, Arc<Snapshot>)>,
    next_ordinal: u32,
    /// The transaction's share of the uncommitted bytes.
    bytes: usize,
    /// For each of the `Truncate` steps at the end of `steps`, the snapshot before it.
    truncated: Vec<Arc<Snapshot>>,
    on_commit: Option<OnCommit>,
    pinned: Option<Arc<Snapshot>>,
    temporary: TemporaryTables,
}

impl Transaction {
    pub(crate) fn new(committer: Arc<Committer>) -> Self {
        Self {
            committer,
            steps: Vec::new(),
            buffers: Vec::new(),
            key_checks: Vec::new(),
            overlay: None,
            next_ordinal: 0,
            bytes: 0,
            truncated: Vec::new(),
            on_commit: None,
            pinned: None,
            temporary: TemporaryTables::default(),
        }
    }

    pub fn new_id(&self) -> ObjectId {
        self.committer.store.ids.for_object()
    }

    pub fn has_writes(&self) -> bool {
        !self.steps.is_empty() || !self.buffers.is_empty()
    }

    /// Whether sealing or committing now is enough work to keep off an event loop.
    pub fn is_large(&self) -> bool {
        self.bytes > SMALL_BYTES
    }

    /// The definitions and tables as the transaction sees them. The streams may lack the rows that it has appended,
    /// which makes this cheaper for writers than [`Self::snapshot`].
    pub fn catalog(&mut self) -> Result<Arc<Snapshot>> {
        let committed = self.pinned.clone().unwrap_or_else(|| self.committer.snapshot());
        match &self.overlay {
            _ if self.steps.is_empty() && self.temporary.is_empty() => Ok(committed),
            Some((base, overlay)) if Arc::ptr_eq(base, &committed) => Ok(overlay.clone()),
            _ => {
                let mut overlay = Snapshot::clone(&committed);
                overlay.is_uncommitted = true;
                self.temporary.add_to(&mut overlay);
                self.steps.iter().try_for_each(|step| overlay.apply(step)).map_err(as_conflict)?;
                let overlay = Arc::new(overlay);
                self.overlay = Some((committed, overlay.clone()));
                Ok(overlay)
            }
        }
    }

    /// Has all later reads see the commits so far and no others, as in REPEATABLE READ.
    pub fn pin(&mut self) {
        self.pinned.get_or_insert_with(|| self.committer.snapshot());
    }

    /// Has reads see the newest commits again, as the checks before a commit must.
    pub fn unpin(&mut self) {
        self.pinned = None;
    }

    /// The database without the transaction's steps.
    pub fn committed(&self) -> Arc<Snapshot> {
        self.committer.snapshot()
    }

    /// Everything as the transaction sees it.
    pub fn snapshot(&mut self) -> Result<Arc<Snapshot>> {
        self.seal_all()?;
        self.catalog()
    }

    /// Makes a change, or fails and leaves the transaction as it was.
    pub fn change(&mut self, change: Change) -> Result<()> {
        let step = Step::Change(change);
        Snapshot { is_uncommitted: true, ..Snapshot::clone(&*self.snapshot()?) }.apply(&step)?;
        self.push(step);
        Ok(())
    }

    /// Empties a stream or a table as of the commit. Call [`Self::limit_truncates_to_seen_rows`] before any other step.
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
                // After an earlier TRUNCATE of this stream, the transaction has seen only its own rows.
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
        of_steps.chain(self.buffers.iter().map(|rows| rows.stream.id))
    }

    pub fn changes(&self) -> impl Iterator<Item = &Change> {
        self.steps.iter().filter_map(|step| if let Step::Change(change) = step { Some(change) } else { None })
    }

    /// Registers an action that runs once a lone node has committed the transaction, before any later commit is
    /// visible.
    pub fn on_commit(&mut self, action: impl FnOnce() + Send + Sync + 'static) {
        self.on_commit = Some(Box::new(action));
    }

    fn push(&mut self, step: Step) {
        if let Some((base, mut overlay)) = self.overlay.take() {
            let applied = Arc::make_mut(&mut overlay).apply(&step);
            if applied.is_ok() {
                self.overlay = Some((base, overlay));
            }
        }
        self.steps.push(step);
    }

    /// Appends rows that have all of the stream's columns, and no NULL event time.
    pub fn append(&mut self, stream: &Arc<StreamDefinition>, rows: RecordBatch) -> Result<()> {
        self.buffer_for(stream, rows.num_rows(), size_of_rows(&rows)?)?.push_batch(rows)?;
        self.seal_if_due()
    }

    /// [`Self::append`] for one row of a stream whose types a [`Datum`] holds.
    pub fn append_row(&mut self, stream: &Arc<StreamDefinition>, row: Vec<Datum>) -> Result<()> {
        self.buffer_for(stream, 1, row.iter().map(Datum::bytes).sum())?.push_row(row);
        self.seal_if_due()
    }

    /// Reserves ordinals and memory for more rows of a stream, and returns the buffer that they go in.
    fn buffer_for(&mut self, stream: &Arc<StreamDefinition>, rows: usize, bytes: usize) -> Result<&mut RowBuffer> {
        let first = self.next_ordinal;
        self.next_ordinal = u32::try_from(first as usize + rows)
            .map_err(|_| Error::Limit(format!("a transaction may append at most {} rows", u32::MAX)))?;
        self.reserve(bytes, stream.max_size.is_some())?;
        let buffer = match self.buffers.iter().position(|rows| Arc::ptr_eq(&rows.stream, stream)) {
            Some(position) => &mut self.buffers[position],
            None => self.buffers.push_mut(RowBuffer::new(stream.clone())),
        };
        buffer.ordinals.extend(first..self.next_ordinal);
        buffer.bytes += bytes;
        Ok(buffer)
    }

    fn seal_if_due(&mut self) -> Result<()> {
        let most_bytes = (self.committer.memory.limit / 32).clamp(*SEAL_BYTES.start(), *SEAL_BYTES.end());
        if self.buffers.iter().any(|rows| rows.ordinals.len() >= SEAL_ROWS || rows.bytes >= most_bytes) {
            self.seal_all()?;
        }
        Ok(())
    }

    /// Deletes rows of a table and inserts others, or fails and changes nothing.
    pub fn edit(&mut self, table: &Table, deleted: Vec<RowId>, inserted: RecordBatch) -> Result<()> {
        let name = table.definition.name.clone();
        let id = table.definition.id;
        let checked = Some(table.definition.constraints.version);
        let before = match self.catalog()?.find(&name, id) {
            Some(Relation::Table(latest)) if checked == Some(latest.definition.constraints.version) => latest.clone(),
            _ => return Err(Error::Conflict(name)),
        };
        // Until the commit ends, the rows are held in the edit, in the table's chunks, and in three copies for the log.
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
        self.push(Step::EditTable { name, id, checked, edits: vec![edit], outcome: Some((before, after)) });
        Ok(())
    }

    /// Counts rows against the memory limit.
    fn reserve(&mut self, bytes: usize, has_max_size: bool) -> Result<()> {
        self.set_bytes(self.bytes + bytes);
        let stored = match self.committer.store.directory {
            _ if has_max_size => 0,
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
        for rows in std::mem::take(&mut self.buffers) {
            // In a cluster the rows are yet to be sent to their nodes, and need files here only if they are many.
            let is_few = self.bytes < (self.committer.memory.limit / 32).min(MAX_BYTES_WITHOUT_FILE);
            let finish = |segment: &Arc<Segment>| match self.committer.is_replica() && is_few {
                true => Ok(()),
                false => self.committer.store.write_file(segment),
            };
            let bytes = rows.bytes;
            let step = rows.seal(finish)?;
            let without_files = step.segments().iter().filter(|segment| segment.file().is_none());
            self.set_bytes(
                self.bytes.saturating_sub(bytes) + without_files.map(|segment| segment.bytes()).sum::<usize>(),
            );
            self.push(step);
        }
        Ok(())
    }

    pub fn savepoint(&mut self) -> Result<Savepoint> {
        self.seal_all()?;
        Ok(Savepoint { steps: self.steps.clone(), key_checks: self.key_checks.clone(), bytes: self.bytes })
    }

    pub fn roll_back_to(&mut self, savepoint: &Savepoint) {
        self.steps.clone_from(&savepoint.steps);
        self.key_checks.clone_from(&savepoint.key_checks);
        self.buffers.clear();
        self.truncated.clear();
        self.overlay = None;
        self.set_bytes(savepoint.bytes);
    }

    /// Has the commit be [overtaken](Error::Overtaken) if others write to a relation after a commit, in place of any
    /// earlier such wish.
    pub fn expect_unwritten(&mut self, id: ObjectId, checked: CommitNumber) {
        self.steps
            .retain(|step| !matches!(step, Step::Change(Change::ExpectUnwritten { id: known, .. }) if *known == id));
        // It comes before the transaction's own writes.
        self.steps.insert(0, Step::Change(Change::ExpectUnwritten { id, checked }));
    }

    /// The relations of [`Self::expect_unwritten`], each with its commit.
    pub fn expected_unwritten(&self) -> Vec<(ObjectId, CommitNumber)> {
        let expected = self.steps.iter().map_while(|step| match step {
            Step::Change(Change::ExpectUnwritten { id, checked }) => Some((*id, *checked)),
            _ => None,
        });
        expected.collect()
    }

    pub fn may_be_overtaken(&self) -> bool {
        !self.key_checks.is_empty() || !self.expected_unwritten().is_empty()
    }

    /// A copy to commit, so that the transaction is still there if that is overtaken.
    pub fn attempt(&mut self) -> Result<Self> {
        if !self.is_few_rows() {
            self.seal_all()?;
        }
        let mut copy = Self::new(self.committer.clone());
        copy.steps.clone_from(&self.steps);
        copy.buffers.clone_from(&self.buffers);
        copy.key_checks.clone_from(&self.key_checks);
        Ok(copy)
    }

    /// Whether all that it does is to append a few rows to one stream.
    pub fn is_few_rows(&self) -> bool {
        self.steps.is_empty() && matches!(&self.buffers[..], [rows] if rows.is_few())
    }

    /// Absorbs `other` if both transactions only append a few rows to the same stream. Otherwise returns it.
    pub fn absorb(&mut self, mut other: Self) -> Option<Self> {
        match (&mut self.buffers[..], other.is_few_rows() && self.steps.is_empty()) {
            ([own], true) if own.can_absorb(&other.buffers[0]) => own.absorb(other.buffers.remove(0)),
            _ => return Some(other),
        }
        other.key_checks.iter().for_each(|check| self.note_check(*check));
        None
    }

    /// Seals the rows for a cluster to commit.
    pub fn prepare(mut self) -> Result<PreparedTransaction> {
        let commit = Commit { snapshot: self.snapshot()?, steps: std::mem::take(&mut self.steps).into() };
        let appended = commit.appended().filter(|(id, _)| commit.snapshot.stream(*id).is_some());
        let rows: Piece = appended.map(|(id, rows)| (id, rows.clone())).collect();
        let mut keys = Vec::new();
        for check in &self.key_checks {
            let Some(stream) = commit.snapshot.stream(check.stream) else { continue };
            let own = Vec::from_iter(rows.iter().filter(|(id, _)| *id == check.stream).map(|(_, segment)| segment));
            keys.extend(KeySummary::of(&stream.definition, check.checked, &own)?);
        }
        let encoded = disk::encode_steps(&without_rows(&commit.steps))?;
        let steps = EncodedSteps { encoded, next_id: self.committer.store.ids.next() };
        Ok(PreparedTransaction { steps, rows, keys, snapshot: commit.snapshot, _transaction: self })
    }

    /// Seals the rows and hands the transaction to the committer, which is the blocking part.
    /// The future resolves once the commit is fsynced and visible; dropping it cancels nothing.
    pub fn commit(mut self) -> Result<impl Future<Output = Result<CommitNumber>> + use<>> {
        self.overlay = None;

        let is_plain = !self.is_large() && self.changes().next().is_none();
        let is_few = self.is_few_rows();
        let work = match self.buffers.pop_if(|_| is_few) {
            Some(rows) => CommitWork::FewRows(rows),
            None => {
                self.seal_all()?;
                CommitWork::of_steps(&self.committer.store, std::mem::take(&mut self.steps))?
            }
        };
        let is_small = is_plain && !matches!(&work, CommitWork::Steps(_, encoded) if encoded.len() > SMALL_BYTES);
        let outcome =
            self.committer.submit(work, is_small, std::mem::take(&mut self.key_checks), self.on_commit.take());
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

/// Turns a duplicate key into a conflict: the key was free when the statement ran, and another transaction took it.
pub(crate) fn as_conflict(error: Error) -> Error {
    match error {
        Error::DuplicateKey { relation, .. } => Error::Conflict(relation),
        other => other,
    }
}
