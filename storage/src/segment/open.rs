//! Reads a segment's parts, whole or only the blocks that are needed. An [`OpenSegment`] pins each whole part that it
//! has read until it is dropped.

use std::borrow::Cow;
use std::ops::{Deref, Range};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use arrow::array::ArrayRef;

use super::file::FileReader;
use super::meta::{PartId, PartKind};
use super::nodes::NodePages;
use super::quadtree::Quadtree;
use super::terms::TextTests;
use super::{Arrival, Part, Segment};
use crate::encoding::{Number, Packed};
use crate::{CommitNumber, Error, Micros, Result};

/// What the calls for one excerpt cost, as a number of bytes that could be read in that time.
const EXCERPT_BYTES: usize = 16 << 10;

#[derive(Default)]
struct Pin {
    part: OnceLock<Part>,
    /// What its excerpts have cost so far, plus one once the cache has been asked for it.
    spent: AtomicUsize,
}

pub struct OpenSegment {
    segment: Arc<Segment>,
    pins: Vec<Pin>,
    pub(super) reader: FileReader,
    pub(super) node_pages: NodePages,
    pub(super) text_tests: TextTests,
}

impl Deref for OpenSegment {
    type Target = Segment;

    fn deref(&self) -> &Segment {
        &self.segment
    }
}

/// A part's numbers, or at least those that were asked for.
pub(super) enum NumberSource<'a, T> {
    Plain(&'a [T]),
    Whole(&'a Packed),
    Excerpt(Packed),
}

impl<T: Number> NumberSource<'_, T> {
    pub fn get(&self, position: usize) -> T {
        match self {
            Self::Plain(numbers) => numbers[position],
            Self::Whole(packed) => packed.get(position),
            Self::Excerpt(packed) => packed.get(position),
        }
    }

    pub fn gather(&self, rows: &[u32]) -> Vec<T> {
        match self {
            Self::Plain(numbers) => rows.iter().map(|row| numbers[*row as usize]).collect(),
            Self::Whole(packed) => packed.gather(rows),
            Self::Excerpt(packed) => packed.gather(rows),
        }
    }

    #[inline]
    pub fn append_range(&self, positions: Range<usize>, out: &mut Vec<T>) {
        match self {
            Self::Plain(numbers) => out.extend_from_slice(&numbers[positions]),
            Self::Whole(packed) => packed.append_range(positions, out),
            Self::Excerpt(packed) => packed.append_range(positions, out),
        }
    }
}

impl OpenSegment {
    pub(super) fn new(segment: Arc<Segment>) -> Self {
        let pins = segment.meta().parts.iter().map(|_| Pin::default()).collect();
        Self {
            segment,
            pins,
            reader: FileReader::default(),
            node_pages: NodePages::default(),
            text_tests: TextTests::default(),
        }
    }

    pub fn segment(&self) -> &Arc<Segment> {
        &self.segment
    }

    pub(super) fn malformed(&self, what: &'static str) -> Error {
        self.data.noted(Error::Malformed(what))
    }

    /// A part, if it is in memory or the cache has room for it. The cache is asked only once.
    pub(super) fn cached_part(&self, id: PartId) -> Result<Option<&Part>> {
        let pin = &self.pins[id];
        if pin.part.get().is_none() {
            let is_first = pin.spent.fetch_or(1, Ordering::Relaxed) == 0;
            if let Some(part) = if is_first { self.data.cached(id, &self.reader)? } else { self.data.peek(id) } {
                _ = pin.part.set(part);
            }
        }
        Ok(pin.part.get())
    }

    pub(super) fn part(&self, id: PartId) -> Result<&Part> {
        match self.cached_part(id)? {
            Some(part) => Ok(part),
            None => self.data.read(id, &self.reader).map(|part| self.pins[id].part.get_or_init(|| part)),
        }
    }

    /// Reads every part, which verifies them all, and keeps those that the cache has room for.
    pub(crate) fn load(&self) -> Result<()> {
        (0..self.pins.len()).try_for_each(|id| self.part(id).map(drop))
    }

    pub(super) fn array(&self, id: PartId) -> Result<&ArrayRef> {
        if let Part::Array(array) = self.part(id)? { Ok(array) } else { Err(self.malformed("a kind of part")) }
    }

    pub(crate) fn quadtree(&self) -> Result<&Quadtree> {
        let part = self.part(self.meta().quadtree)?;
        if let Part::Quadtree(quadtree) = part { Ok(quadtree) } else { Err(self.malformed("a kind of part")) }
    }

    /// How many numbers a part has.
    pub(super) fn len_of(&self, id: PartId) -> Result<usize> {
        match self.meta().parts[id].kind {
            PartKind::Packed(shape) => Ok(shape.len),
            _ => Ok(self.array(id)?.len()),
        }
    }

    /// The numbers of a part, of which only some ranges will be read. A part that is not in memory is read in excerpts
    /// until those have cost as much as the whole.
    pub(super) fn numbers<T: Number>(
        &self,
        id: PartId,
        ranges: impl Iterator<Item = Range<usize>>,
    ) -> Result<NumberSource<'_, T>> {
        let info = self.meta().parts[id];
        if let (None, PartKind::Packed(shape)) = (self.cached_part(id)?, info.kind) {
            let blocks = shape.blocks_of(ranges);
            let cost = EXCERPT_BYTES + shape.share_of(info.bytes, blocks.len());
            if self.pins[id].spent.fetch_add(cost, Ordering::Relaxed) + cost < info.bytes {
                let excerpt = self.data.reading(|file| {
                    Packed::excerpt(shape, &blocks, info.bytes, |bytes, out| file.read(&self.reader, id, bytes, out))
                });
                return excerpt.map(NumberSource::Excerpt);
            }
        }
        match self.part(id)? {
            Part::Packed(packed) => Ok(NumberSource::Whole(packed)),
            Part::Array(array) if let Some(numbers) = T::values_of(array) => Ok(NumberSource::Plain(numbers)),
            _ => Err(self.malformed("a kind of part")),
        }
    }

    pub(super) fn gather<T: Number>(&self, id: PartId, rows: &[u32]) -> Result<Vec<T>> {
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        Ok(self.numbers(id, rows.iter().map(|row| *row as usize..*row as usize + 1))?.gather(rows))
    }

    pub(super) fn number<T: Number>(&self, id: PartId, position: usize) -> Result<T> {
        Ok(self.numbers(id, std::iter::once(position..position + 1))?.get(position))
    }

    pub(super) fn range<T: Number>(&self, id: PartId, positions: Range<usize>) -> Result<Cow<'_, [T]>> {
        let source = self.numbers(id, std::iter::once(positions.clone()))?;
        if let NumberSource::Plain(numbers) = source {
            return Ok(Cow::Borrowed(&numbers[positions]));
        }
        let mut numbers = Vec::with_capacity(positions.len());
        source.append_range(positions, &mut numbers);
        Ok(numbers.into())
    }

    /// The event time of every row, deleted or not.
    pub fn times(&self) -> Result<Cow<'_, [Micros]>> {
        self.range(self.meta().times, 0..self.rows())
    }

    pub fn times_of(&self, rows: &[u32]) -> Result<Vec<Micros>> {
        self.gather(self.meta().times, rows)
    }

    /// How many rows, the first ones, have a point on the globe.
    pub fn point_count(&self) -> usize {
        self.meta().points
    }

    /// Whether all of some rows have a point on the globe.
    pub(super) fn are_points(&self, rows: &[u32]) -> bool {
        self.point_count() == self.rows() || rows.iter().all(|row| (*row as usize) < self.point_count())
    }

    /// The x and the y of some rows that have a point on the globe.
    pub fn points_of(&self, rows: &[u32]) -> Result<[Vec<f64>; 2]> {
        let [x, y] = self.meta().coordinates;
        Ok([self.gather(x, rows)?, self.gather(y, rows)?])
    }

    pub(super) fn ordinals_of(&self, rows: &[u32]) -> Result<Vec<u32>> {
        self.gather(self.meta().ordinals, rows)
    }

    /// The commits of some rows. Rows that have none yet come after all others.
    pub(super) fn commits_of(&self, rows: &[u32]) -> Result<Vec<u64>> {
        match self.meta().commits {
            Some((_, id)) => self.gather(id, rows),
            None => Ok(vec![self.commit_span().start().0; rows.len()]),
        }
    }

    /// The places of some rows in the order of arrival.
    pub fn arrivals_of(&self, rows: &[u32]) -> Result<Vec<Arrival>> {
        let pairs = self.commits_of(rows)?.into_iter().zip(self.ordinals_of(rows)?);
        Ok(pairs.map(|(commit, ordinal)| Arrival { commit: CommitNumber(commit), ordinal }).collect())
    }
}
