//! Rebuilds the newest snapshot from the checkpoint and the log.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use super::directory::SEGMENT_EXTENSION;
use super::{Directory, Journal, Log, Record, SegmentFile, file, log};
use crate::error::AtPath;
use crate::segment::Cache;
use crate::snapshot::Step;
use crate::{Commit, CommitNumber, Error, Event, Result, Resumed, Snapshot};

#[derive(Default)]
pub(crate) struct Recovered {
    pub snapshot: Snapshot,
    pub next_id: u64,
    pub log: Option<Log>,
    pub resumed: Resumed,
    /// The commits that the continuous queries had not finished.
    pub events: Vec<Event>,
    /// The segment files that the checkpoint or the log names.
    pub files: HashMap<u64, Arc<SegmentFile>>,
}

impl Recovered {
    fn replay(
        &mut self,
        record: &Record,
        directory: &Directory,
        cache: &Arc<Cache>,
        source: &Path,
    ) -> Result<Vec<Step>> {
        self.next_id = self.next_id.max(record.next_id);
        let steps =
            record.replay(&mut self.snapshot, &|id| directory.open_segment(id, cache)).map_err(
                |error| match error {
                    Error::Io { .. } | Error::Damaged { .. } | Error::UnknownFormat { .. } => error,
                    other => Error::damaged(source, other),
                },
            )?;
        let files = steps.iter().flat_map(Step::segments).filter_map(|segment| segment.file());
        self.files.extend(files.map(|file| (file.id, file.clone())));
        Ok(steps)
    }

    /// Notes a commit that has just been replayed, for the continuous queries to start from or to follow.
    fn follow(&mut self, steps: Vec<Step>) {
        let snapshot = Arc::new(self.snapshot.clone());
        if snapshot.commit <= self.resumed.page.commit
            || self.events.is_empty() && self.resumed.snapshot.query_count() + snapshot.query_count() == 0
        {
            self.resumed.snapshot = snapshot;
        } else {
            self.events.push(Event::Commit(Commit { snapshot, steps }));
        }
    }
}

impl Directory {
    pub fn recover(&self, cache: &Arc<Cache>) -> Result<Recovered> {
        let mut state = Recovered::default();
        let (journal, page) = Journal::open(&self.messages)?;
        (state.resumed.journal, state.resumed.page) = (Some(journal), page);
        if self.checkpoint.try_exists().at(&self.checkpoint)? {
            let bytes = file::read(&self.checkpoint)?;
            state.replay(&bincode::deserialize(&bytes)?, self, cache, &self.checkpoint)?;
        }
        let checkpointed = state.snapshot.commit;
        state.resumed.snapshot = Arc::new(state.snapshot.clone());
        let mut logged_bytes = 0;
        for first in file::numbered(&self.log, log::EXTENSION)? {
            let path = log::path(&self.log, first);
            let missing = |last: CommitNumber| {
                Error::damaged(&path, format!("the commits after number {} are missing before it", last.0))
            };
            if first > state.snapshot.commit.0 + 1 {
                return Err(missing(state.snapshot.commit));
            }
            logged_bytes += log::read(&path, |record| match record.commit {
                commit if commit <= checkpointed => Ok(()),
                commit if commit.0 == state.snapshot.commit.0 + 1 => {
                    state.replay(&record, self, cache, &path).map(|steps| state.follow(steps))
                }
                _ => Err(missing(state.snapshot.commit)),
            })?;
        }
        for id in file::numbered(&self.segments, SEGMENT_EXTENSION)? {
            if !state.files.contains_key(&id) {
                self.remove_segment(id)?;
            }
        }
        let next = CommitNumber(state.snapshot.commit.0 + 1);
        state.log = Some(Log::start(&self.log, next, logged_bytes)?);
        tracing::info!(commit = state.snapshot.commit.0, "recovered the data directory");
        Ok(state)
    }
}
