//! The rows of one input of a join, with an index for each of its keys.

use std::hash::BuildHasher;
use std::ops::ControlFlow;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use hashbrown::HashTable;
use rstar::primitives::{GeomWithData, Rectangle};
use rstar::{AABB, RTree};
use stardb_functions::memory::ENTRY_BYTES;
use stardb_storage::space::{Rect, Region, on_globe, read_point};

use super::links::{JoinKey, KeyKind};

const NULL_LENGTH: u32 = u32::MAX;

/// A row of an input: the columns that the result needs, then its keys. Each part is led
/// by its length.
#[derive(Clone, Copy)]
pub(super) struct Tuple<'a>(pub &'a [u8]);

impl<'a> Tuple<'a> {
    pub fn write(part: Option<&[u8]>, out: &mut Vec<u8>) {
        out.extend(part.map_or(NULL_LENGTH, |part| part.len() as u32).to_le_bytes());
        out.extend_from_slice(part.unwrap_or_default());
    }

    #[inline]
    fn part(self, mut skipped: usize) -> Option<&'a [u8]> {
        let mut rest = self.0;
        loop {
            let (length, bytes) = rest.split_first_chunk()?;
            let length = Some(u32::from_le_bytes(*length)).filter(|length| *length != NULL_LENGTH);
            let (part, later) = bytes.split_at(length.unwrap_or(0) as usize);
            if skipped == 0 {
                return length.map(|_| part);
            }
            rest = later;
            skipped -= 1;
        }
    }

    pub fn payload(self) -> &'a [u8] {
        self.part(0).unwrap_or_default()
    }

    /// `None` matches nothing.
    pub fn key(self, key: usize) -> Option<&'a [u8]> {
        self.part(1 + key)
    }

    /// The bytes of all `count` keys of the tuple, for use as a cache key.
    pub fn keys(self, count: usize) -> Option<&'a [u8]> {
        if count == 1 { self.key(0) } else { Some(&self.0[size_of::<u32>() + self.payload().len()..]) }
    }
}

pub(super) struct Entry {
    bytes: Box<[u8]>,
    pub count: i64,
    /// For a row on the left of an outer join, how many right rows it matches.
    pub matches: i64,
    /// The prepared shape, if the row's key is a shape.
    pub region: Option<Arc<Region>>,
}

impl Entry {
    pub fn tuple(&self) -> Tuple<'_> {
        Tuple(&self.bytes)
    }
}

type Bounds = GeomWithData<Rectangle<[f64; 2]>, u32>;

enum Index {
    /// The slots of each key, and each slot's position in its list.
    Keys(HashMap<Box<[u8]>, Vec<u32>>, Vec<u32>),
    /// Locations, or the regions of shapes.
    Bounds(Box<RTree<Bounds>>),
}

/// A location's rectangle in the R-tree. Anything but a point on the globe may meet any region.
pub(super) fn bounds_of_location(value: &[u8]) -> Rect {
    match read_point(value) {
        Some((x, y)) if on_globe(x, y) => Rect { west: x, south: y, east: x, north: y },
        _ => Rect::EVERYWHERE,
    }
}

/// Clamps the coordinates, because the R-tree's arithmetic must not overflow.
fn envelope(rect: &Rect) -> AABB<[f64; 2]> {
    let clamped = |corner: [f64; 2]| corner.map(|value| value.clamp(-1e12, 1e12));
    AABB::from_corners(clamped([rect.west, rect.south]), clamped([rect.east, rect.north]))
}

pub(super) struct Synopsis {
    entries: Vec<Entry>,
    slots: HashTable<u32>,
    indexes: Vec<Index>,
    free: Vec<u32>,
    /// Slots that have been emptied, and that the join may still refer to.
    emptied: Vec<u32>,
    pub bytes: usize,
}

fn hash(bytes: &[u8]) -> u64 {
    FixedState::default().hash_one(bytes)
}

impl Synopsis {
    pub fn new(keys: &[JoinKey]) -> Self {
        let index = |key: &JoinKey| match key.role {
            KeyKind::Equal(_) => Index::Keys(HashMap::default(), Vec::new()),
            KeyKind::Location | KeyKind::Shape(_) => Index::Bounds(Box::default()),
        };
        let indexes = keys.iter().map(index).collect();
        Self { entries: Vec::new(), slots: HashTable::new(), indexes, free: Vec::new(), emptied: Vec::new(), bytes: 0 }
    }

    pub fn entry(&self, slot: u32) -> &Entry {
        &self.entries[slot as usize]
    }

    pub fn entry_mut(&mut self, slot: u32) -> &mut Entry {
        &mut self.entries[slot as usize]
    }

    /// Returns the row's slot, and its count before.
    pub fn add(&mut self, tuple: Tuple, region: Option<Arc<Region>>, count: i64) -> (u32, i64) {
        let entries = &mut self.entries;
        let code = hash(tuple.0);
        let bytes = (2 + self.indexes.len()) * ENTRY_BYTES + 2 * tuple.0.len();
        if let Ok(found) = self.slots.find_entry(code, |slot| *entries[*slot as usize].bytes == *tuple.0) {
            let slot = *found.get();
            let before = entries[slot as usize].count;
            entries[slot as usize].count += count;
            if before + count == 0 {
                found.remove();
                self.remove_from_indexes(slot);
                self.emptied.push(slot);
                self.bytes -= bytes;
            }
            return (slot, before);
        }
        let entry = Entry { bytes: tuple.0.into(), count, matches: 0, region };
        let slot = self.free.pop().unwrap_or(entries.len() as u32);
        match entries.get_mut(slot as usize) {
            Some(place) => *place = entry,
            None => entries.push(entry),
        }
        self.slots.insert_unique(code, slot, |slot| hash(&entries[*slot as usize].bytes));
        self.add_to_indexes(slot);
        self.bytes += bytes;
        (slot, 0)
    }

    fn bounds(entry: &Entry, key: &[u8], slot: u32) -> Option<Bounds> {
        let rect = entry.region.as_ref().map_or_else(|| bounds_of_location(key), |region| region.bounds());
        (!rect.is_empty()).then(|| Bounds::new(envelope(&rect).into(), slot))
    }

    fn add_to_indexes(&mut self, slot: u32) {
        let entry = &self.entries[slot as usize];
        for (link, index) in self.indexes.iter_mut().enumerate() {
            match (index, entry.tuple().key(link)) {
                (_, None) => {}
                (Index::Keys(lists, positions), Some(key)) => {
                    let list = match lists.get_mut(key) {
                        Some(list) => list,
                        None => lists.entry(key.into()).or_default(),
                    };
                    positions.resize(self.entries.len(), 0);
                    positions[slot as usize] = list.len() as u32;
                    list.push(slot);
                }
                (Index::Bounds(tree), Some(key)) => {
                    if let Some(bounds) = Self::bounds(entry, key, slot) {
                        tree.insert(bounds);
                    }
                }
            }
        }
    }

    fn remove_from_indexes(&mut self, slot: u32) {
        let entry = &self.entries[slot as usize];
        for (link, index) in self.indexes.iter_mut().enumerate() {
            match (index, entry.tuple().key(link)) {
                (_, None) => {}
                (Index::Keys(lists, positions), Some(key)) => {
                    let position = positions[slot as usize];
                    let Some(list) = lists.get_mut(key) else { continue };
                    list.swap_remove(position as usize);
                    if let Some(moved) = list.get(position as usize) {
                        positions[*moved as usize] = position;
                    }
                    if list.is_empty() {
                        lists.remove(key);
                    }
                }
                (Index::Bounds(tree), Some(key)) => {
                    if let Some(bounds) = Self::bounds(entry, key, slot) {
                        tree.remove(&bounds);
                    }
                }
            }
        }
    }

    /// Takes out the rows with a key, and gives their size.
    pub fn remove_key(&mut self, link: usize, key: &[u8]) -> usize {
        let before = self.bytes;
        while let Some(&slot) = self.with_key(link, key).last() {
            let bytes = self.entry(slot).bytes.clone();
            let count = self.entry(slot).count;
            self.add(Tuple(&bytes), None, -count);
        }
        before - self.bytes
    }

    pub fn rows(&self) -> usize {
        self.slots.len()
    }

    /// Lets the emptied slots be used again.
    pub fn sweep(&mut self) {
        for slot in self.emptied.drain(..) {
            self.entries[slot as usize] = Entry { bytes: Box::default(), count: 0, matches: 0, region: None };
            self.free.push(slot);
        }
    }

    pub fn all(&self) -> impl Iterator<Item = u32> {
        self.slots.iter().copied()
    }

    pub fn with_key(&self, link: usize, key: &[u8]) -> &[u32] {
        match &self.indexes[link] {
            Index::Keys(lists, _) => lists.get(key).map_or(&[], Vec::as_slice),
            Index::Bounds(_) => &[],
        }
    }

    /// Visits the slots whose bounds meet a rectangle.
    #[inline]
    pub fn near(&self, link: usize, rect: &Rect, mut visit: impl FnMut(u32)) {
        if let (Index::Bounds(tree), false) = (&self.indexes[link], rect.is_empty()) {
            _ = tree.locate_in_envelope_intersecting_int(envelope(rect), |bounds| {
                visit(bounds.data);
                ControlFlow::<()>::Continue(())
            });
        }
    }
}
