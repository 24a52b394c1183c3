//! A segment's parts, in memory and in its file. All states of a segment share them, whichever rows those have deleted.

use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::cache::{Cached, SegmentCache};
use super::column_index::ColumnIndexes;
use super::file::{FileReader, SegmentFile};
use super::meta::{PartId, SegmentMeta};
use super::part::Part;
use crate::{Error, Result};

#[derive(Debug, Default)]
struct PartSlot {
    part: Mutex<Option<Part>>,
    /// The cache's tick when the part was last asked for.
    used: AtomicU64,
}

#[derive(Debug)]
pub(super) struct SegmentData {
    pub meta: SegmentMeta,
    /// The commit of all rows, or zero.
    pub commit: AtomicU64,
    slots: Vec<PartSlot>,
    /// The bytes of all parts, and of those that are in memory.
    pub bytes: usize,
    pub resident: AtomicUsize,
    backing: OnceLock<(Arc<SegmentFile>, Arc<SegmentCache>)>,
    pub is_damaged: AtomicBool,
    pub indexes: ColumnIndexes,
}

impl SegmentData {
    /// `parts` has all of them or none.
    pub fn new(meta: SegmentMeta, parts: Vec<Part>) -> Self {
        let bytes = meta.parts.iter().map(|part| part.bytes).sum();
        let resident = if parts.is_empty() { 0 } else { bytes };
        let mut slots =
            Vec::from_iter(parts.into_iter().map(|part| PartSlot { part: Some(part).into(), used: 0.into() }));
        slots.resize_with(meta.parts.len(), PartSlot::default);
        Self {
            meta,
            commit: 0.into(),
            slots,
            bytes,
            resident: resident.into(),
            backing: OnceLock::new(),
            is_damaged: false.into(),
            indexes: ColumnIndexes::default(),
        }
    }

    pub fn attach_file(self: &Arc<Self>, file: Arc<SegmentFile>, cache: &Arc<SegmentCache>) {
        if self.backing.set((file, cache.clone())).is_ok() {
            let resident = self.resident.load(Ordering::Relaxed);
            let now = if resident > 0 { cache.tick() } else { 0 };
            self.slots.iter().for_each(|slot| slot.used.store(now, Ordering::Relaxed));
            cache.add(Arc::downgrade(self) as _, resident);
        }
    }

    pub fn file(&self) -> Option<&Arc<SegmentFile>> {
        self.backing.get().map(|(file, _)| file)
    }

    /// Whether some more bytes fit into memory without displacing anything.
    pub fn has_room(&self, bytes: usize) -> bool {
        self.backing.get().is_none_or(|(_, cache)| cache.has_room(bytes))
    }

    /// A part, if it is in memory. This does not count as a use.
    pub fn peek(&self, id: PartId) -> Option<Part> {
        self.slots[id].part.lock().clone()
    }

    /// Notes a use of a part, and returns it if it is in memory or the cache has room for it.
    pub fn cached(&self, id: PartId, reader: &FileReader) -> Result<Option<Part>> {
        let slot = &self.slots[id];
        let Some((_, cache)) = self.backing.get() else { return Ok(self.peek(id)) };
        let used_before = slot.used.swap(cache.tick(), Ordering::Relaxed);
        let mut held = slot.part.lock();
        let info = self.meta.parts[id];
        if held.is_none() && cache.admit(info.bytes, used_before) {
            *held = Some(self.read(id, reader).inspect_err(|_| cache.release(info.bytes))?);
            self.resident.fetch_add(info.bytes, Ordering::Relaxed);
        }
        Ok(held.clone())
    }

    /// Reads a whole part from the file.
    pub fn read(&self, id: PartId, reader: &FileReader) -> Result<Part> {
        self.reading(|file| {
            let mut bytes = Vec::new();
            file.read(reader, id, 0..file.size_of(id), &mut bytes)?;
            bytes.shrink_to_fit();
            Part::decode(self.meta.parts[id].kind, bytes, &self.meta)
                .map_err(|error| Error::damaged(file.path(), error))
        })
    }

    /// Runs some reads of the file, and takes note of damage.
    pub fn reading<T>(&self, read: impl FnOnce(&SegmentFile) -> Result<T>) -> Result<T> {
        let file = self.file().ok_or(Error::Unsupported("a segment with neither rows nor a file"))?;
        read(file).map_err(|error| self.noted(error))
    }

    /// Takes note of an error that shows damage, and names the file in it.
    pub fn noted(&self, error: Error) -> Error {
        let error = match (error, self.file()) {
            (error @ Error::Malformed(_), Some(file)) => Error::damaged(file.path(), error),
            (Error::Io { path, source }, _)
                if matches!(source.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) =>
            {
                Error::damaged(&path, "it is missing or cut short")
            }
            (error, _) => error,
        };
        if matches!(error, Error::Damaged { .. }) && !self.is_damaged.swap(true, Ordering::Relaxed) {
            tracing::error!(%error, "a segment is damaged");
        }
        error
    }
}

impl Cached for SegmentData {
    fn entries(&self) -> Vec<(u64, usize)> {
        let held =
            self.slots.iter().zip(0..).filter(|(slot, _)| slot.part.try_lock().is_some_and(|part| part.is_some()));
        held.map(|(slot, id)| (slot.used.load(Ordering::Relaxed), id)).collect()
    }

    fn evict(&self, id: usize, used: u64) -> usize {
        let slot = &self.slots[id];
        let part = slot.part.try_lock().filter(|_| slot.used.load(Ordering::Relaxed) == used);
        let freed = part.and_then(|mut part| part.take()).map_or(0, |_| self.meta.parts[id].bytes);
        self.resident.fetch_sub(freed, Ordering::Relaxed);
        freed
    }
}

impl Drop for SegmentData {
    fn drop(&mut self) {
        if let Some((_, cache)) = self.backing.get() {
            cache.release(*self.resident.get_mut());
        }
    }
}
