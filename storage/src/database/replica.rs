//! The database as one node of a cluster, which numbers no commits of its own.
//!
//! A transaction becomes a [`PreparedTransaction`](crate::PreparedTransaction). Its rows are staged, durably, on the
//! nodes that hold their cells, and every node then applies its other steps in the order that the cluster has agreed
//! on. That order is kept in the cluster's log, so a restart finds only the checkpoint and the staged rows here.

use std::sync::Arc;

use crate::commit::{EncodedSteps, as_conflict};
use crate::disk::{self, Piece, PieceId, Record, no_file, read_image};
use crate::maintenance::PendingCheckpoint;
use crate::snapshot::without_rows;
use crate::{Commit, CommitNumber, Database, Error, Micros, ObjectId, Result, Segment, Snapshot};

/// About what an entry of the cluster's log takes besides its steps.
const ENTRY_BYTES: u64 = 256;

impl Database {
    /// From now on only [`Self::apply`] commits, and only [`Self::checkpoint_replica`] writes checkpoints.
    pub fn become_replica(&self, node: u64) {
        let _writer = self.committer.lock_writer();
        self.committer.store.ids.set_node(node);
    }

    pub fn is_replica(&self) -> bool {
        self.committer.is_replica()
    }

    /// Keeps rows until they are applied or discarded. They are durable on return.
    pub fn stage(&self, id: PieceId, piece: Piece) -> Result<()> {
        let committer = &self.committer;
        let snapshot = self.snapshot();
        let is_bounded =
            |id: &ObjectId| snapshot.stream(*id).is_some_and(|stream| stream.definition.max_size.is_some());
        if committer.store.directory.is_none()
            && snapshot.bytes() > committer.memory.limit
            && !piece.iter().all(|(id, _)| is_bounded(id))
        {
            return Err(Error::OutOfMemory(committer.memory.limit));
        }
        piece.iter().try_for_each(|(_, segment)| self.write_file(segment))?;
        let record = committer.store.directory.is_some().then(|| disk::encode_piece(id, &piece)).transpose()?;
        let bytes = record.as_ref().map_or(0, Vec::len);
        let mut staging = self.staging.lock();
        committer.lock_writer().check()?;
        if let (Some(log), Some(record)) = (&mut *staging, record) {
            let appended = log.append(&[record]);
            if let Err(error) = &appended {
                committer.lock_writer().failure = Some(error.to_string());
            }
            appended?;
        }
        let mut writer = committer.lock_writer();
        piece.iter().filter_map(|(_, segment)| segment.file()).for_each(|file| writer.keep_file(file));
        writer.staged.insert(id, piece);
        writer.logged_bytes += bytes as u64;
        Ok(())
    }

    /// Readies a segment from another node: a large one gets a file.
    pub fn write_file(&self, segment: &Arc<Segment>) -> Result<()> {
        self.committer.store.write_file(segment)
    }

    pub fn has_staged(&self, id: &PieceId) -> bool {
        self.committer.lock_writer().staged.contains_key(id)
    }

    pub fn discard(&self, is_void: impl Fn(&PieceId) -> bool) {
        self.committer.lock_writer().staged.retain(|id, _| !is_void(id));
    }

    /// Makes the next commit from some steps and staged pieces. An inner error is a conflict, which every
    /// node meets alike, and then nothing has changed. Pieces that are not [staged](Self::has_staged) are left out.
    pub fn apply(&self, time: Micros, steps: &EncodedSteps, pieces: &[PieceId]) -> Result<Result<Commit>> {
        let mut writer = self.committer.lock_writer();
        self.committer.store.ids.skip_to(steps.next_id);
        let applied = self.committer.apply(&mut writer, &self.snapshot(), time, |next, writer| {
            let record = Record { commit: next.commit, time: next.time, next_id: 0, steps: &steps.encoded };
            let mut steps = if steps.encoded.is_empty() { Vec::new() } else { record.replay(next, &no_file)? };
            for (stream, segment) in pieces.iter().filter_map(|id| writer.staged.remove(id)).flatten() {
                steps.extend(next.append(stream, &segment)?);
            }
            Ok(steps)
        });
        match applied {
            Ok(commit) => {
                writer.logged_bytes += ENTRY_BYTES + steps.encoded.len() as u64;
                self.committer.publish(vec![commit.clone()]);
                Ok(Ok(commit))
            }
            // A deletion reads this node's own files.
            Err(error @ (Error::Io { .. } | Error::Damaged { .. })) => Err(error),
            Err(conflict) => Ok(Err(as_conflict(conflict))),
        }
    }

    /// The catalog and the tables, for a node that has to start from them.
    pub fn image(&self, snapshot: &Snapshot) -> Result<Vec<u8>> {
        let steps = &disk::encode_steps(&without_rows(&snapshot.as_steps()))?;
        let next_id = self.committer.store.ids.next();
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
        self.committer.store.ids.skip_to(next_id);
        let mut writer = self.committer.lock_writer();
        let before = self.snapshot();
        for stream in before.streams().filter(|stream| still_has(stream.definition.id, before.commit)) {
            stream.segments().try_for_each(|segment| next.append(stream.definition.id, segment).map(drop))?;
        }
        for (commit, id) in skipped.iter().filter(|(commit, _)| *commit > before.commit) {
            for (stream, segment) in writer.staged.remove(id).unwrap_or_default() {
                segment.set_commit(*commit);
                if still_has(stream, *commit) {
                    next.append(stream, &segment)?;
                }
            }
        }
        for stream in Vec::from_iter(next.streams().map(|stream| stream.definition.clone())) {
            let stream = next.stream_mut(&stream.name, stream.id)?;
            stream.reapply_cutoffs()?;
            stream.reapply_deletions(before.commit)?;
        }
        next.is_replica = true;
        self.committer.jump_to(Arc::new(next));
        Ok(())
    }

    /// Starts the staging log's next file, so that the next checkpoint removes all records so far.
    pub fn rotate_staging(&self) -> Result<()> {
        self.staging.lock().as_mut().map_or(Ok(()), disk::RecordLog::rotate)
    }

    /// Whether much would have to be replayed, or a checkpoint would free files.
    pub fn wants_checkpoint(&self) -> bool {
        PendingCheckpoint::is_due(&self.committer, &self.committer.lock_writer())
    }

    /// Writes a checkpoint that includes the cluster's state, which the next start gives back. `freeze` returns a guard
    /// under which nothing is applied, and that state. `encode` runs after the locks are released, before the write.
    pub fn checkpoint_replica<G, S, E: From<Error>>(
        &self,
        freeze: impl FnOnce() -> (G, S),
        encode: impl FnOnce(S) -> Result<Vec<u8>, E>,
    ) -> Result<(), E> {
        let _alone = self.maintenance.checkpointer.pause();
        self.committer.clock.time_for_commit();
        let staging = self.staging.lock();
        let (guard, state) = freeze();
        let mut writer = self.committer.lock_writer();
        let first_staged = staging.as_ref().map_or(0, disk::RecordLog::next);
        let checkpoint = PendingCheckpoint::take(&self.committer, &mut writer);
        let pieces = writer.staged.clone();
        drop((writer, guard, staging));
        let state = encode(state)?;
        let staged = pieces.iter().map(|(id, piece)| disk::encode_piece(*id, piece)).collect::<Result<_>>()?;
        checkpoint.write(&self.committer, Some(disk::ReplicaState { state, staged, first_staged }))?;
        if let Some(log) = &*self.staging.lock() {
            log.trim(first_staged)?;
        }
        Ok(())
    }
}
