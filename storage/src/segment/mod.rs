//! A segment: an immutable, indexed, columnar run of one slot's rows.
//!
//! Rows are sorted by cell key, so each quadtree node is a range of rows. Rows without a point on
//! the globe come last. Every row of a stream is in a segment from its commit on: a small commit
//! makes a small one, and maintenance merges those.
//!
//! A segment consists of parts: the columns' [encoded](crate::encoding) values, the quadtree and the text index. If it
//! has a file, any part may leave memory, and an [`OpenSegment`] reads back only the blocks that it is asked for.
//! A deletion leaves the parts as they are, and marks rows in a new [`Segment`] that shares them.

mod assemble;
mod batch;
mod build;
mod cache;
mod candidates;
mod column_index;
mod columns;
mod condition;
mod data;
mod file;
mod filter;
mod format1;
mod keys;
mod matching;
mod merge;
mod meta;
mod nodes;
mod open;
mod part;
mod prefetcher;
mod quadtree;
mod repetitive;
mod select;
mod subset;
mod terms;
mod view;
mod wire;
mod zone_lists;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::BooleanBufferBuilder;
use arrow::buffer::BooleanBuffer;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

pub use self::batch::{BATCH_ROWS, Expression, RowBatch};
pub(crate) use self::build::{UnsortedRows, seal};
pub(crate) use self::cache::SegmentCache;
pub use self::condition::{Condition, TextTest, ValueTest};
use self::data::SegmentData;
pub(crate) use self::file::SegmentFile;
pub use self::file::{open_segment_file, write_segment_file};
pub use self::filter::Filter;
use self::keys::KeyIndex;
pub(crate) use self::merge::merge;
pub(crate) use self::meta::SegmentMeta;
pub use self::open::OpenSegment;
use self::part::Part;
pub(crate) use self::prefetcher::prefetch;
pub(crate) use self::quadtree::Node;
pub(crate) use self::select::{Matches, SearchOptions};
pub(crate) use self::view::SegmentView;
use self::zone_lists::ZoneLists;
use crate::space::CellKey;
use crate::{CommitNumber, Micros};

/// A segment with less than both of these is small.
pub(crate) const SMALL_ROWS: usize = 4096;
const SMALL_BYTES: usize = 1 << 20;

/// A row's place in its stream's order of arrival.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Arrival {
    pub commit: CommitNumber,
    /// The row's position among those of its transaction.
    pub ordinal: u32,
}

#[derive(Debug)]
pub struct Segment {
    data: Arc<SegmentData>,
    /// A bit for each row that is set if it has been deleted, and how many are.
    deleted: Option<(BooleanBuffer, usize)>,
    views: RwLock<Vec<Arc<dyn SegmentView>>>,
    zone_lists: RwLock<ZoneLists>,
    key_index: KeyIndex,
}

impl Segment {
    fn new(data: Arc<SegmentData>, deleted: Option<BooleanBuffer>) -> Self {
        let deleted = deleted.map(|bits| (bits.clone(), bits.count_set_bits()));
        Self { data, deleted, views: RwLock::default(), zone_lists: RwLock::default(), key_index: KeyIndex::default() }
    }

    fn in_memory(meta: SegmentMeta, parts: Vec<Part>) -> Self {
        Self::new(Arc::new(SegmentData::new(meta, parts)), None)
    }

    /// A segment none of whose parts is in memory yet.
    pub(crate) fn on_disk(meta: SegmentMeta, file: Arc<SegmentFile>, cache: &Arc<SegmentCache>) -> Arc<Self> {
        let segment = Self::in_memory(meta, Vec::new());
        segment.attach_file(file, cache);
        Arc::new(segment)
    }

    /// Gives the segment its file, after which its parts may leave memory.
    pub(crate) fn attach_file(&self, file: Arc<SegmentFile>, cache: &Arc<SegmentCache>) {
        self.data.attach_file(file, cache);
    }

    pub(crate) fn file(&self) -> Option<&Arc<SegmentFile>> {
        self.data.file()
    }

    pub(crate) fn meta(&self) -> &SegmentMeta {
        &self.data.meta
    }

    /// How many rows it stores, deleted or not.
    pub fn rows(&self) -> usize {
        self.meta().rows
    }

    pub fn deleted_count(&self) -> usize {
        self.deleted.as_ref().map_or(0, |(_, count)| *count)
    }

    /// How many rows have not been deleted.
    pub fn live_count(&self) -> usize {
        self.rows() - self.deleted_count()
    }

    pub fn live_rows(&self) -> Vec<u32> {
        let mut rows = Vec::from_iter(0..self.rows() as u32);
        self.keep_live(&mut rows);
        rows
    }

    /// Takes the deleted rows out of a list.
    #[inline]
    pub fn keep_live(&self, rows: &mut Vec<u32>) {
        if let Some((deleted, _)) = &self.deleted {
            rows.retain(|row| !deleted.value(*row as usize));
        }
    }

    pub(crate) fn deleted(&self) -> Option<&BooleanBuffer> {
        self.deleted.as_ref().map(|(bits, _)| bits)
    }

    /// The segment with these rows deleted, and no others.
    pub(crate) fn with_deleted(&self, deleted: BooleanBuffer) -> Self {
        Self::new(self.data.clone(), Some(deleted))
    }

    /// The segment with some more rows deleted, unless none is left. It has no views yet.
    pub fn without(self: &Arc<Self>, rows: &[u32]) -> Option<Arc<Self>> {
        if rows.is_empty() {
            return Some(self.clone());
        }
        let mut deleted = BooleanBufferBuilder::new(self.rows());
        match self.deleted() {
            Some(earlier) => deleted.append_buffer(earlier),
            None => deleted.append_n(self.rows(), false),
        }
        rows.iter().for_each(|row| deleted.set_bit(*row as usize, true));
        Some(Arc::new(self.with_deleted(deleted.finish()))).filter(|rest| rest.live_count() > 0)
    }

    /// The memory that the rows and indexes take when all of them are in it.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + size_of::<SegmentData>() + self.data.bytes
    }

    /// About the memory that a merge needs for its rows.
    pub fn decoded_bytes(&self) -> usize {
        self.meta().decoded_bytes
    }

    /// The memory that the segment holds now, views included.
    pub fn resident_bytes(&self) -> usize {
        self.bytes() - self.data.bytes + self.data.resident.load(Ordering::Relaxed) + self.derived_bytes()
    }

    /// The memory of what the cache does not hold: views, zone lists, key indexes and the marks of deleted rows.
    pub(crate) fn derived_bytes(&self) -> usize {
        let marks = self.deleted().map_or(0, |deleted| deleted.len() / 8);
        self.view_bytes() + self.zone_lists.read().bytes + self.key_index.bytes() + self.data.indexes.bytes() + marks
    }

    /// Drops the lookups that have not been used for long, and all of them once a part has left memory.
    pub(crate) fn trim_lookups(&self) {
        self.key_index.age(!self.is_in_memory());
        self.data.indexes.age(!self.is_in_memory());
        if !self.is_in_memory() {
            *self.zone_lists.write() = ZoneLists::default();
        }
    }

    /// Whether it holds any value of a column.
    pub(crate) fn has_values(&self, position: usize) -> bool {
        self.meta().columns.get(position).is_some_and(|layout| !matches!(layout, meta::Layout::Nulls(_)))
    }

    /// Whether it belongs in its stream's head.
    pub(crate) fn is_small(&self) -> bool {
        self.meta().is_small
    }

    pub fn is_in_memory(&self) -> bool {
        self.data.resident.load(Ordering::Relaxed) == self.data.bytes
    }

    /// Whether a read has found its file damaged.
    pub fn is_damaged(&self) -> bool {
        self.data.is_damaged.load(Ordering::Relaxed)
    }

    pub(crate) fn set_damaged(&self) {
        self.data.is_damaged.store(true, Ordering::Relaxed);
    }

    /// The keys of evenly spaced rows, which show where its rows are without reading any.
    pub fn quantiles(&self) -> &[CellKey] {
        &self.meta().quantiles
    }

    /// The earliest and the latest event time, deleted rows included.
    pub fn span(&self) -> RangeInclusive<Micros> {
        self.meta().span.clone()
    }

    /// The commit of all rows, if the segment is a committed transaction's own.
    pub(crate) fn commit(&self) -> Option<CommitNumber> {
        Some(CommitNumber(self.data.commit.load(Ordering::Acquire))).filter(|commit| commit.0 > 0)
    }

    /// Whether any of its rows may have been committed after a commit.
    pub fn may_be_after(&self, commit: CommitNumber) -> bool {
        *self.commit_span().end() > commit
    }

    /// The first and the last commit of its rows. Those of an open transaction come after all others.
    pub fn commit_span(&self) -> RangeInclusive<CommitNumber> {
        let own = self.commit().unwrap_or(CommitNumber::UNCOMMITTED);
        let span =
            self.meta().commits.as_ref().map(|(span, _)| CommitNumber(*span.start())..=CommitNumber(*span.end()));
        span.unwrap_or(own..=own)
    }

    pub fn is_committed(&self) -> bool {
        self.meta().commits.is_some() || self.commit().is_some()
    }

    /// Gives a transaction's rows its commit number.
    pub(crate) fn set_commit(&self, number: CommitNumber) {
        self.data.commit.store(number.0, Ordering::Release);
    }

    pub fn open(self: &Arc<Self>) -> OpenSegment {
        OpenSegment::new(self.clone())
    }

    pub(crate) fn views(&self) -> &RwLock<Vec<Arc<dyn SegmentView>>> {
        &self.views
    }

    pub(crate) fn view_bytes(&self) -> usize {
        self.views.read().iter().map(|view| view.bytes()).sum()
    }
}
