//! Rebuilds the newest snapshot from the checkpoint and the log.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use super::directory::SEGMENT_EXTENSION;
use super::journal::covered_commit;
use super::record::decode_piece;
use super::{Directory, Journal, Log, Piece, PieceId, Record, RecordLog, ReplicaState, log, log_end};
use crate::error::AtPath;
use crate::segment::{SegmentCache, SegmentFile};
use crate::snapshot::Step;
use crate::{Commit, CommitNumber, Error, Result, Snapshot, file};

/// Where the follower of the change feed takes up its work.
#[derive(Default)]
pub struct Resumed {
    /// The last snapshot that the follower had seen. The feed has the commits since.
    pub snapshot: Arc<Snapshot>,
    /// `None` for a database without a directory.
    pub journal: Option<Journal>,
    /// What the journal holds, oldest first.
    pub records: Vec<Vec<u8>>,
}

#[derive(Default)]
pub(crate) struct Recovered {
    pub snapshot: Snapshot,
    pub next_id: u64,
    pub log: Option<Log>,
    pub logged_bytes: u64,
    pub staging: Option<RecordLog>,
    pub staged: BTreeMap<PieceId, Piece>,
    /// The state of the cluster, if the node is in one.
    pub cluster: Option<Vec<u8>>,
    pub resumed: Resumed,
    /// The commits that the continuous queries had not finished.
    pub unfollowed: Vec<Commit>,
    /// The last commit that the journal covers.
    pub followed: CommitNumber,
    /// The segment files that the checkpoint or the log names.
    pub files: HashMap<u64, Arc<SegmentFile>>,
}

impl Recovered {
    fn replay(
        &mut self,
        record: &Record,
        directory: &Directory,
        cache: &Arc<SegmentCache>,
        source: &Path,
    ) -> Result<Vec<Step>> {
        self.next_id = self.next_id.max(record.next_id);
        let is_member = self.snapshot.is_replica;
        let steps = record
            .replay(&mut self.snapshot, &|id, state| directory.open_segment(id, state, is_member, cache))
            .map_err(|error| match error {
                Error::Io { .. } | Error::Damaged { .. } | Error::UnknownFormat { .. } => error,
                other => Error::damaged(source, other),
            })?;
        let files = steps.iter().flat_map(Step::segments).filter_map(|segment| segment.file());
        self.files.extend(files.map(|file| (file.id, file.clone())));
        Ok(steps)
    }

    /// Notes a commit that has just been replayed, for the continuous queries to start from or to follow.
    fn follow(&mut self, steps: Vec<Step>) {
        let snapshot = Arc::new(self.snapshot.clone());
        if snapshot.commit <= self.followed
            || self.unfollowed.is_empty() && self.resumed.snapshot.query_count() + snapshot.query_count() == 0
        {
            self.resumed.snapshot = snapshot;
        } else {
            self.unfollowed.push(Commit { snapshot, steps: steps.into() });
        }
    }
}

impl Directory {
    pub fn recover(&self, cache: &Arc<SegmentCache>) -> Result<Recovered> {
        self.remove_leftovers()?;
        let mut state = Recovered::default();
        let (journal, records) = Journal::open(&self.messages)?;
        state.followed = covered_commit(&records)?;
        state.resumed = Resumed { journal: Some(journal), records, ..Resumed::default() };
        let mut replica = None;
        if self.checkpoint.try_exists().at(&self.checkpoint)? {
            let bytes = file::read(&self.checkpoint)?;
            let (record, saved_replica): (Record, Option<ReplicaState>) = bincode::deserialize(&bytes)?;
            replica = saved_replica;
            state.snapshot.is_replica = replica.is_some();
            state.replay(&record, self, cache, &self.checkpoint)?;
        }
        state.resumed.snapshot = Arc::new(state.snapshot.clone());
        if replica.is_none() {
            self.replay_log(&mut state, cache)?;
        }
        self.recover_staged(&mut state, replica, cache)?;
        for id in file::numbered(&self.segments, SEGMENT_EXTENSION)? {
            if !state.files.contains_key(&id) {
                self.remove_segment(id)?;
            }
        }
        tracing::info!(commit = state.snapshot.commit.0, "recovered the data directory");
        Ok(state)
    }

    fn replay_log(&self, state: &mut Recovered, cache: &Arc<SegmentCache>) -> Result<()> {
        let checkpointed = state.snapshot.commit;
        for first in file::numbered(&self.log, log::EXTENSION)? {
            let path = log::path(&self.log, first);
            let missing = |last: CommitNumber| {
                Error::damaged(&path, format!("the commits after number {} are missing before it", last.0))
            };
            if first > state.snapshot.commit.0 + 1 {
                return Err(missing(state.snapshot.commit));
            }
            state.logged_bytes += log::read(&path, |record| match record.commit {
                commit if commit <= checkpointed => Ok(()),
                commit if commit.0 == state.snapshot.commit.0 + 1 => {
                    let steps = state.replay(&record, self, cache, &path)?;
                    state.follow(steps);
                    Ok(())
                }
                _ => Err(missing(state.snapshot.commit)),
            })?;
        }
        log_end::check(&self.log, state.snapshot.commit.0)?;
        state.log = Some(Log::start(&self.log, CommitNumber(state.snapshot.commit.0 + 1))?);
        Ok(())
    }

    fn recover_staged(
        &self,
        state: &mut Recovered,
        replica: Option<ReplicaState>,
        cache: &Arc<SegmentCache>,
    ) -> Result<()> {
        let mut load = |bytes: &[u8]| {
            let (id, piece) = decode_piece(bytes, &|id, state| self.open_segment(id, state, true, cache))?;
            for file in piece.iter().filter_map(|(_, segment)| segment.file()) {
                state.next_id = state.next_id.max(file.id + 1);
                state.files.insert(file.id, file.clone());
            }
            state.logged_bytes += bytes.len() as u64;
            state.staged.insert(id, piece);
            Ok(())
        };
        replica.iter().flat_map(|replica| &replica.staged).try_for_each(|bytes| load(bytes))?;
        let first = replica.as_ref().map_or(u64::MAX, |replica| replica.first_staged);
        let staging =
            RecordLog::open(&self.staged, |number, bytes| if number >= first { load(bytes) } else { Ok(()) })?;
        state.staging = Some(staging);
        state.cluster = replica.map(|replica| replica.state);
        Ok(())
    }
}
