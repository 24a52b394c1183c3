//! A stream as of one commit: its definition and its segments.

mod cutoff;
mod deletions;
mod first_rows;
mod keys;
mod remote;
mod row_set;
pub mod size_limit;

use std::collections::HashSet;
use std::sync::Arc;

pub use self::cutoff::{ArrivalSet, Cutoff};
pub use self::deletions::Deletion;
pub(crate) use self::deletions::Deletions;
pub use self::first_rows::{FirstRows, Selected};
pub use self::keys::KeySummary;
pub use self::remote::RemoteStream;
pub use self::row_set::{RowSet, RowSetBuilder};
use crate::parallel::Helpers;
use crate::view::{Advisor, StreamViews, ViewReport};
use crate::{CommitNumber, Filter, Micros, Segment, Slot, StreamDefinition};

/// A search that looks at fewer rows is left to the calling thread. A segment costs about as much as so many more.
const PARALLEL_ROWS: usize = 32_768;
const SEGMENT_ROWS: usize = 256;

#[derive(Debug, Clone)]
pub struct Stream {
    pub definition: Arc<StreamDefinition>,
    /// Rows before this time expired under an earlier retention, and a longer one does not revive them.
    pub floor: Micros,
    /// The last commit that has done more to it than append rows.
    pub rewritten: CommitNumber,
    /// The last commit that has appended rows.
    pub written: CommitNumber,
    /// The latest cutoffs, oldest first, and a commit that no cutoff and no DELETE is after.
    pub(crate) cutoffs: Vec<Cutoff>,
    pub(crate) last_cutoff: CommitNumber,
    pub(crate) deletions: Deletions,
    /// The committed rows that the open transaction which looks at it has deleted.
    pub pending_deletions: Vec<Arc<RowSet>>,
    /// Shared between snapshots, so that a small commit copies only the head.
    pub(crate) sealed: Arc<Vec<Arc<Segment>>>,
    /// The small segments, which live in the log and have no files of their own.
    pub(crate) head: Vec<Arc<Segment>>,
    pub(crate) bytes: usize,
    pub(crate) head_bytes: usize,
    pub(crate) advisor: Arc<Advisor>,
    /// Whether the open transaction that looks at it has created or emptied it.
    pub is_uncommitted: bool,
    /// For a copy: the time from which it has every row, and the nodes that have the others.
    pub(crate) copy: Option<(Micros, Arc<dyn RemoteStream>)>,
}

impl Stream {
    pub(crate) fn new(definition: Arc<StreamDefinition>, floor: Micros) -> Self {
        Self {
            definition,
            floor,
            rewritten: CommitNumber(0),
            written: CommitNumber(0),
            cutoffs: Vec::new(),
            deletions: Deletions::default(),
            pending_deletions: Vec::new(),
            last_cutoff: CommitNumber(0),
            sealed: Arc::default(),
            head: Vec::new(),
            bytes: 0,
            head_bytes: 0,
            advisor: Arc::default(),
            is_uncommitted: false,
            copy: None,
        }
    }

    pub fn segments(&self) -> impl DoubleEndedIterator<Item = &Arc<Segment>> {
        self.sealed.iter().chain(&self.head)
    }

    pub(crate) fn sealed(&self) -> &[Arc<Segment>] {
        &self.sealed
    }

    pub(crate) fn head(&self) -> &[Arc<Segment>] {
        &self.head
    }

    /// The segments that may have rows for a filter.
    pub fn segments_for(&self, filter: &Filter) -> Vec<Arc<Segment>> {
        self.segments().filter(|segment| filter.may_match(segment)).cloned().collect()
    }

    /// About how many rows a search looks at, going by the largest segment.
    pub fn effort(&self, filter: &Filter) -> crate::Result<usize> {
        let segments = || self.segments().filter(|segment| filter.may_match(segment));
        let Some(largest) = segments().max_by_key(|segment| segment.rows()) else { return Ok(0) };
        let share = largest.open().effort(filter)? as f64 / largest.rows() as f64;
        let effort = |segment: &Arc<Segment>| match segment.is_in_memory() {
            true => SEGMENT_ROWS + (share * segment.rows() as f64) as usize,
            false => SEGMENT_ROWS + segment.rows(),
        };
        Ok(segments().map(effort).sum())
    }

    /// The threads that are worth waking for a search.
    pub fn helpers(&self, filter: &Filter) -> crate::Result<Helpers> {
        Ok(match self.effort(filter)? {
            ..PARALLEL_ROWS => Helpers::None,
            _ if filter.expressions.is_empty() => Helpers::Pool,
            _ => Helpers::Own,
        })
    }

    /// Fails if a segment that may have rows for a filter is known to be damaged.
    pub fn check_sound(&self, filter: &Filter) -> crate::Result<()> {
        let damaged = self.sealed.iter().filter(|segment| segment.is_damaged() && filter.may_match(segment));
        match damaged.filter_map(|segment| segment.file()).next() {
            Some(file) => Err(crate::Error::damaged(file.path(), "it has not been mended from another node")),
            None => Ok(()),
        }
    }

    /// How many rows it has here, with those that have expired and are not yet freed.
    pub fn row_count(&self) -> usize {
        self.segments().map(|segment| segment.live_count()).sum()
    }

    /// The slot that a segment is in at `now`.
    pub fn slot_of(&self, segment: &Segment, now: Micros) -> Slot {
        let (earliest, latest) = segment.span().into_inner();
        let retention = self.definition.retention;
        Slot::of(earliest, latest, retention).aged(now, retention)
    }

    /// The size of the rows and indexes, in memory or not.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Builds the declared indexes of the segments that lack them.
    pub fn build_indexes(&self) -> crate::Result<()> {
        for position in self.definition.constraints.indexed_columns() {
            Helpers::Own.map(self.sealed(), |segment| segment.keep_index(position))?;
        }
        Ok(())
    }

    pub fn views(&self) -> Vec<ViewReport> {
        self.advisor.reports(&self.definition, &self.sealed)
    }

    pub(crate) fn for_advisor(&self) -> StreamViews<'_> {
        StreamViews { advisor: &self.advisor, sealed: &self.sealed, bytes: self.bytes }
    }

    /// The earliest event time that retention lets a query see at `now`.
    pub fn horizon(&self, now: Micros) -> Micros {
        let retained = self.definition.retention.map(|retention| now.saturating_sub(retention));
        retained.map_or(self.floor, |time| time.max(self.floor))
    }

    pub(crate) fn add(&mut self, segments: &[Arc<Segment>]) {
        for segment in segments {
            self.bytes += segment.bytes();
            if segment.is_small() {
                self.head_bytes += segment.bytes();
                self.head.push(segment.clone());
            } else {
                Arc::make_mut(&mut self.sealed).push(segment.clone());
            }
        }
    }

    /// Removes segments if all of them are still here, and says whether they were.
    pub(crate) fn remove(&mut self, segments: &[Arc<Segment>]) -> bool {
        let removed: HashSet<_> = segments.iter().map(Arc::as_ptr).collect();
        let stays = |segment: &Arc<Segment>| !removed.contains(&Arc::as_ptr(segment));
        if self.segments().filter(|segment| !stays(segment)).count() != segments.len() {
            return false;
        }
        self.head.retain(stays);
        self.head_bytes = self.head.iter().map(|segment| segment.bytes()).sum();
        if segments.iter().any(|segment| !segment.is_small()) {
            Arc::make_mut(&mut self.sealed).retain(stays);
        }
        self.bytes -= segments.iter().map(|segment| segment.bytes()).sum::<usize>();
        true
    }
}
