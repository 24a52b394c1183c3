//! A segment: an immutable, indexed, columnar run of one slot's rows.
//!
//! Rows are sorted by cell key, so each quadtree node is a range of rows. Rows without a point on
//! the globe come last. Every row of a stream is in a segment from its commit on: a small commit
//! makes a small one, and maintenance merges those.
//!
//! A segment consists of parts: each column, the quadtree and the text index. If it has a file,
//! any part may leave memory, and an [`OpenSegment`] reads back only those that it is asked for.

mod build;
mod cache;
mod file;
mod merge;
mod open;
mod part;
mod prefetcher;
mod quadtree;
mod repetitive;
mod select;
mod subset;
mod view;
mod wire;
mod zone_lists;

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use arrow::buffer::Buffer;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

pub(crate) use self::build::{UnsortedRows, seal};
pub(crate) use self::cache::SegmentCache;
pub(crate) use self::file::SegmentFile;
pub use self::file::read_segment_file;
pub(crate) use self::merge::merge;
pub use self::open::OpenSegment;
use self::part::Part;
pub(crate) use self::prefetcher::prefetch;
pub(crate) use self::quadtree::Node;
pub use self::select::Filter;
pub(crate) use self::select::{Matches, SearchOptions};
pub(crate) use self::view::SegmentView;
use self::zone_lists::ZoneLists;
use crate::space::CellKey;
use crate::{CommitNumber, Error, IndexedColumns, Micros, Result};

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

/// What is known of a segment without reading any part of it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct SegmentMeta {
    indexed: IndexedColumns,
    rows: usize,
    /// How many rows, the first ones, have a point on the globe.
    points: usize,
    span: RangeInclusive<Micros>,
    /// The first parts are this many columns. Repetitive text is dictionary-encoded, and the
    /// location column has only the rows after the points, unless one of those points has a Z or an M.
    columns: usize,
    /// The parts that start with the points' x and y, which are often two of the columns.
    coordinates: [usize; 2],
    ordinals: usize,
    /// The earliest commit, and the part with each row's distance from it. Without it the rows
    /// are one transaction's, which is indexed before it commits and gets its number then.
    commits: Option<(u64, usize)>,
    /// The first row's commit, if each row has its own, and its ordinal. Segment files have it, and nothing reads it.
    first_arrival: (Option<u64>, u32),
    last_commit: Option<u64>,
    /// The keys of evenly spaced rows.
    quantiles: Vec<CellKey>,
    quadtree: usize,
    text: Option<usize>,
    /// The memory that each part takes.
    bytes: Vec<usize>,
}

impl SegmentMeta {
    fn decode_part(&self, index: usize, bytes: Buffer) -> Result<Part> {
        match index {
            _ if index == self.quadtree => Part::decode_quadtree(&bytes),
            _ if Some(index) == self.text => Part::decode_text(bytes),
            _ => Part::decode_array(bytes),
        }
    }
}

#[derive(Debug)]
pub struct Segment {
    meta: SegmentMeta,
    commit: AtomicU64,
    parts: Vec<Mutex<Option<Part>>>,
    /// The bytes of the parts that are in memory.
    resident: AtomicUsize,
    /// The bytes that dictionary encoding saves. Known once the columns have been in memory.
    saved_bytes: OnceLock<usize>,
    is_small: bool,
    views: RwLock<Vec<Arc<dyn SegmentView>>>,
    zone_lists: RwLock<ZoneLists>,
    backing: OnceLock<(Arc<SegmentFile>, Arc<SegmentCache>)>,
}

impl Segment {
    fn new(meta: SegmentMeta, parts: Vec<Option<Part>>) -> Self {
        let resident = parts.iter().zip(&meta.bytes).filter(|(part, _)| part.is_some()).map(|(_, bytes)| bytes);
        let resident = resident.sum();
        let saved: Option<usize> = parts[..meta.columns].iter().map(|part| part.as_ref().map(Part::saved_bytes)).sum();
        Self {
            resident: AtomicUsize::new(resident),
            // A segment that is opened from a file is never small.
            is_small: meta.rows < SMALL_ROWS
                && saved.is_some_and(|saved| size_of::<Self>() + resident + saved < SMALL_BYTES),
            saved_bytes: saved.map_or_else(OnceLock::new, OnceLock::from),
            parts: parts.into_iter().map(Mutex::new).collect(),
            commit: AtomicU64::new(0),
            views: RwLock::default(),
            zone_lists: RwLock::default(),
            backing: OnceLock::new(),
            meta,
        }
    }

    /// A segment none of whose parts is in memory yet.
    pub(crate) fn on_disk(meta: SegmentMeta, file: SegmentFile, cache: &Arc<SegmentCache>) -> Arc<Self> {
        let parts = vec![None; meta.bytes.len()];
        let segment = Arc::new(Self::new(meta, parts));
        segment.attach_file(file, cache);
        segment
    }

    /// Gives the segment its file, after which its parts may leave memory.
    pub(crate) fn attach_file(self: &Arc<Self>, file: SegmentFile, cache: &Arc<SegmentCache>) {
        if self.backing.set((Arc::new(file), cache.clone())).is_ok() {
            cache.add(self);
        }
    }

    pub(crate) fn file(&self) -> Option<&Arc<SegmentFile>> {
        self.backing.get().map(|(file, _)| file)
    }

    pub(crate) fn meta(&self) -> &SegmentMeta {
        &self.meta
    }

    pub fn rows(&self) -> usize {
        self.meta.rows
    }

    /// The memory that the rows and indexes take when all of them are in it.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.meta.bytes.iter().sum::<usize>()
    }

    /// [`Self::bytes`] with the text decoded, as a merge may need it. For a segment opened from a file this is too low
    /// until [`Self::measure_decoded_bytes`] has run.
    pub(crate) fn decoded_bytes(&self) -> usize {
        self.bytes() + self.saved_bytes.get().unwrap_or(&0)
    }

    pub(crate) fn measure_decoded_bytes(&self) -> Result<()> {
        if self.saved_bytes.get().is_none() {
            let saved = (0..self.meta.columns).map(|column| Ok(self.part(column)?.saved_bytes()));
            _ = self.saved_bytes.set(saved.sum::<Result<_>>()?);
        }
        Ok(())
    }

    /// The memory that the segment holds now, views included.
    pub fn resident_bytes(&self) -> usize {
        size_of::<Self>() + self.resident.load(Ordering::Relaxed) + self.derived_bytes()
    }

    /// The memory of the segment's views and zone lists.
    pub(crate) fn derived_bytes(&self) -> usize {
        self.view_bytes() + self.zone_lists.read().bytes
    }

    /// Whether it belongs in its stream's head.
    pub(crate) fn is_small(&self) -> bool {
        self.is_small
    }

    pub fn is_in_memory(&self) -> bool {
        size_of::<Self>() + self.resident.load(Ordering::Relaxed) == self.bytes()
    }

    /// The keys of evenly spaced rows, which show where its rows are without reading any.
    pub fn quantiles(&self) -> &[CellKey] {
        &self.meta.quantiles
    }

    /// The earliest and the latest event time.
    pub fn span(&self) -> RangeInclusive<Micros> {
        self.meta.span.clone()
    }

    /// The commit of all rows, if the segment is a committed transaction's own.
    pub(crate) fn commit(&self) -> Option<CommitNumber> {
        Some(CommitNumber(self.commit.load(Ordering::Acquire))).filter(|commit| commit.0 > 0)
    }

    /// Whether any of its rows may have been committed after a commit.
    pub fn may_be_after(&self, commit: CommitNumber) -> bool {
        *self.commit_span().end() > commit
    }

    /// The first and the last commit of its rows. Those of an open transaction come after all others.
    pub fn commit_span(&self) -> RangeInclusive<CommitNumber> {
        let own = self.commit().unwrap_or(CommitNumber(u64::MAX));
        let first = self.meta.commits.map(|(earliest, _)| earliest);
        first.map_or(own, CommitNumber)..=self.meta.last_commit.map_or(own, CommitNumber)
    }

    pub fn is_committed(&self) -> bool {
        self.meta.commits.is_some() || self.commit().is_some()
    }

    /// Gives a transaction's rows its commit number.
    pub(crate) fn set_commit(&self, number: CommitNumber) {
        self.commit.store(number.0, Ordering::Release);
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

    /// Every part, in order.
    pub(crate) fn parts(&self) -> impl Iterator<Item = Result<Part>> {
        (0..self.parts.len()).map(|index| self.part(index))
    }

    /// A part from memory or from the file. It stays in memory if older segments can make room.
    fn part(&self, index: usize) -> Result<Part> {
        let mut cached = self.parts[index].lock();
        if let Some(part) = &*cached {
            return Ok(part.clone());
        }
        let (file, cache) = self.backing.get().ok_or(Error::Unsupported("a segment with neither rows nor a file"))?;
        let part = file.read(index, |bytes| self.meta.decode_part(index, bytes))?;
        let bytes = self.meta.bytes[index];
        if cache.admit(bytes, self) {
            self.resident.fetch_add(bytes, Ordering::Relaxed);
            *cached = Some(part.clone());
        }
        Ok(part)
    }

    /// Evicts the parts that are not being loaded, and returns their size.
    fn evict(&self) -> usize {
        *self.zone_lists.write() = ZoneLists::default();
        let parts = self.parts.iter().zip(&self.meta.bytes);
        let freed = parts.filter_map(|(part, bytes)| part.try_lock()?.take().map(|_| bytes)).sum();
        self.resident.fetch_sub(freed, Ordering::Relaxed);
        freed
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if let Some((_, cache)) = self.backing.get() {
            cache.release(*self.resident.get_mut());
        }
    }
}
