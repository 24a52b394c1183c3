//! The database as one node of a cluster, which numbers no commits of its own.
//!
//! A transaction becomes a [`Draft`]. Its rows are staged, durably, on the nodes that hold their cells,
//! and every node then applies its other steps in the order that the cluster has agreed on. That order is
//! kept in the cluster's log, so a restart finds only the checkpoint and the staged rows here.

mod cells;
mod copy;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};

use crate::disk::{self, Record, no_file, read_image};
pub use crate::disk::{Piece, PieceId};
use crate::maintenance::Capture;
use crate::snapshot::without_rows;
use crate::{Commit, CommitNumber, Database, Error, Micros, ObjectId, Result, Segment, Snapshot, Transaction};

/// Two nodes whose ids differ by a multiple of this would give out the same ids.
pub const MAX_NODES: u64 = 256;

/// All that a transaction does, but for the rows of streams.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Steps {
    #[serde(with = "serde_bytes")]
    encoded: Vec<u8>,
    next_id: u64,
}

impl Steps {
    pub fn bytes(&self) -> usize {
        self.encoded.len()
    }
}

/// A transaction that is ready to be committed by a cluster.
pub struct Draft {
    pub steps: Steps,
    pub rows: Piece,
    /// The database as the transaction has left it.
    pub snapshot: Arc<Snapshot>,
    /// Keeps the rows counted against the memory limit.
    _transaction: Transaction,
}

impl Draft {
    pub(crate) fn new(transaction: Transaction, made: Commit, next_id: u64) -> Result<Self> {
        let is_stream = |id: &ObjectId| made.snapshot.stream(*id).is_some();
        let rows = made.appended().filter(|(id, _)| is_stream(id)).map(|(id, rows)| (id, rows.clone())).collect();
        let steps = Steps { encoded: disk::encode_steps(&without_rows(&made.steps))?, next_id };
        Ok(Self { steps, rows, snapshot: made.snapshot, _transaction: transaction })
    }
}

impl Database {
    /// From now on only [`Self::apply`] commits, and only [`Self::checkpoint_replica`] writes checkpoints.
    pub fn become_replica(&self, node: u64) {
        let _writer = self.shared.writer.lock();
        self.shared.node.store(node, Ordering::Relaxed);
    }

    pub fn is_replica(&self) -> bool {
        self.shared.is_replica()
    }

    /// Keeps rows until they are applied or discarded. They are durable on return.
    pub fn stage(&self, id: PieceId, piece: Piece) -> Result<()> {
        let (shared, snapshot) = (&self.shared, self.snapshot());
        let is_bounded =
            |id: &ObjectId| snapshot.stream(*id).is_some_and(|stream| stream.definition.max_size.is_some());
        if shared.directory.is_none()
            && snapshot.bytes() > shared.memory_limit
            && !piece.iter().all(|(id, _)| is_bounded(id))
        {
            return Err(Error::OutOfMemory(shared.memory_limit));
        }
        piece.iter().try_for_each(|(_, segment)| self.take_in(segment))?;
        let record = shared.directory.is_some().then(|| disk::encode_piece(id, &piece)).transpose()?;
        let (mut staging, bytes) = (shared.staging.lock(), record.as_ref().map_or(0, Vec::len));
        shared.writer.lock().check()?;
        if let (Some(series), Some(record)) = (&mut *staging, record) {
            series.append(&[record]).inspect_err(|error| shared.writer.lock().failure = Some(error.to_string()))?;
        }
        let mut writer = shared.writer.lock();
        piece.iter().filter_map(|(_, segment)| segment.file()).for_each(|file| writer.name(file));
        writer.staged.insert(id, piece);
        writer.logged_bytes += bytes as u64;
        Ok(())
    }

    /// Readies a segment from another node: a large one gets its postings and a file.
    pub fn take_in(&self, segment: &Arc<Segment>) -> Result<()> {
        self.shared.take_in(segment)
    }

    pub fn has_staged(&self, id: &PieceId) -> bool {
        self.shared.writer.lock().staged.contains_key(id)
    }

    pub fn discard(&self, is_void: impl Fn(&PieceId) -> bool) {
        self.shared.writer.lock().staged.retain(|id, _| !is_void(id));
    }

    /// Makes the next commit from some steps and staged pieces. An inner error is a conflict, which every
    /// node meets alike, and then nothing has changed. Pieces that are not [staged](Self::has_staged) are left out.
    pub fn apply(&self, time: Micros, steps: &Steps, pieces: &[PieceId]) -> Result<Result<Commit>> {
        let (shared, mut writer) = (&self.shared, self.shared.writer.lock());
        let mut next = Snapshot::clone(&shared.snapshot());
        let commit = CommitNumber(next.commit.0 + 1);
        let time = shared.clock.after(next.time, time);
        next.begin_commit(commit, time);
        shared.ids.pass(steps.next_id);
        let record = Record { commit, time, next_id: 0, steps: &steps.encoded };
        let replayed = if steps.encoded.is_empty() { Ok(Vec::new()) } else { record.replay(&mut next, &no_file) };
        let mut steps = match replayed {
            Ok(steps) => steps,
            // A deletion reads this node's own files.
            Err(error @ (Error::Io { .. } | Error::Damaged { .. })) => return Err(error),
            Err(error) => return Ok(Err(crate::transaction::as_conflict(error))),
        };
        for id in pieces {
            for (stream, segment) in writer.staged.remove(id).unwrap_or_default() {
                segment.stamp(commit);
                shared.count_committed(&segment);
                steps.extend(next.append(stream, &segment)?);
            }
        }
        writer.logged_bytes += 256 + record.steps.len() as u64;
        let snapshot = Arc::new(next);
        shared.publish_commit(snapshot.clone());
        Ok(Ok(Commit { snapshot, steps }))
    }

    /// The catalog and the tables, for a node that has to start from them.
    pub fn image(&self, snapshot: &Snapshot) -> Result<Vec<u8>> {
        let steps = &disk::encode_steps(&without_rows(&snapshot.as_steps()))?;
        let next_id = self.shared.ids.take(0);
        Ok(bincode::serialize(&Record { commit: snapshot.commit, time: snapshot.time, next_id, steps })?)
    }

    /// Moves to an [image](Self::image), and applies the staged pieces whose commits that skips.
    /// `still_has` says whether a stream has kept its rows of some commit.
    pub fn restore(
        &self,
        image: &[u8],
        skipped: &[(CommitNumber, PieceId)],
        still_has: impl Fn(ObjectId, CommitNumber) -> bool,
    ) -> Result<()> {
        let (mut next, next_id) = read_image(image)?;
        self.shared.ids.pass(next_id);
        let (mut writer, before) = (self.shared.writer.lock(), self.snapshot());
        for stream in before.streams().filter(|stream| still_has(stream.definition.id, before.commit)) {
            stream.segments().try_for_each(|segment| next.append(stream.definition.id, segment).map(drop))?;
        }
        for (commit, id) in skipped.iter().filter(|(commit, _)| *commit > before.commit) {
            for (stream, segment) in writer.staged.remove(id).unwrap_or_default() {
                segment.stamp(*commit);
                if still_has(stream, *commit) {
                    next.append(stream, &segment)?;
                }
            }
        }
        for stream in Vec::from_iter(next.streams().map(|stream| stream.definition.clone())) {
            next.stream_mut(&stream.name, stream.id)?.repeat_cutoffs()?;
        }
        self.shared.publish_commit(Arc::new(next));
        Ok(())
    }

    /// Whether much would have to be replayed, or a checkpoint would free files.
    pub fn wants_checkpoint(&self) -> bool {
        Capture::is_due(&self.shared, &self.shared.writer.lock())
    }

    /// Writes a checkpoint with the cluster's state in it, which the next start gives back. `freeze` gives a
    /// guard under which nothing is applied, and that state. `encode` comes between that moment and the writing.
    pub fn checkpoint_replica<G, S, E: From<Error>>(
        &self,
        freeze: impl FnOnce() -> (G, S),
        encode: impl FnOnce(S) -> Result<Vec<u8>, E>,
    ) -> Result<(), E> {
        let _alone = self.shared.checkpointing.lock();
        self.shared.time_for_commit();
        let staging = self.shared.staging.lock();
        let (guard, state) = freeze();
        let mut writer = self.shared.writer.lock();
        let first_staged = staging.as_ref().map_or(0, disk::Series::next);
        let (capture, pieces) = (Capture::take(&self.shared, &mut writer), writer.staged.clone());
        drop((writer, guard, staging));
        let state = encode(state)?;
        let staged = pieces.iter().map(|(id, piece)| disk::encode_piece(*id, piece)).collect::<Result<_>>()?;
        capture.write(&self.shared, Some(disk::ReplicaState { state, staged, first_staged }))?;
        Ok(self.shared.staging.lock().iter().try_for_each(|series| series.trim(first_staged))?)
    }
}
