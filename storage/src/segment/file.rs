//! A segment's file: the header, each part, and an index.
//!
//! The index has the segment's [`SegmentMeta`], where each part is, and a checksum for each page before the index. It
//! is followed by its length and its own checksum. Opening a file reads only that, and a page is verified whenever it
//! is read.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Segment;
use super::meta::{PartId, SegmentMeta};
use crate::error::AtPath;
use crate::file::{self, HEADER_BYTES};
use crate::{Error, Result};

const TRAILER_BYTES: u64 = 8;
const PAGE_BYTES: usize = 4096;
const WRITE_BYTES: usize = 256 << 10;

#[derive(Debug, Default, Serialize, Deserialize)]
struct Contents {
    parts: Vec<Range<usize>>,
    checksums: Vec<u32>,
}

/// The file is removed with the last reference to this, unless the log or the checkpoint names it.
#[derive(Debug)]
pub(crate) struct SegmentFile {
    pub id: u64,
    path: PathBuf,
    contents: Contents,
    is_referenced: AtomicBool,
    /// Whether a snapshot has had the segment, so that it is no longer on its way into one.
    pub is_published: AtomicBool,
    /// The open file, once its name has been removed.
    unlinked: Mutex<Option<Arc<File>>>,
}

/// Keeps a file open from one read to the next.
#[derive(Default)]
pub(super) struct FileReader(OnceLock<Arc<File>>);

/// The format of a segment's file, and the bytes of its index.
pub(super) fn read_index(path: &Path) -> Result<(u32, Vec<u8>)> {
    let file = File::open(path).at(path)?;
    let read = |start: Option<u64>, length: u64| {
        let start = start.ok_or_else(|| Error::damaged(path, "it is cut short"))?;
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, start).at(path).map(|()| bytes)
    };
    let end = file.metadata().at(path)?.len().checked_sub(TRAILER_BYTES);
    let (length, checksum): (u32, u32) = bincode::deserialize(&read(end, TRAILER_BYTES)?)?;
    let format = file::check_header(path, &read(Some(0), HEADER_BYTES as u64)?)?;
    let index = read(end.and_then(|end| end.checked_sub(length.into())), length.into())?;
    if length == 0 || crc32fast::hash(&index) != checksum {
        return Err(Error::damaged(path, "the checksum of its index does not match"));
    }
    Ok((format, index))
}

impl SegmentFile {
    /// A file none of whose parts can be read.
    pub(crate) fn unreadable(id: u64, path: PathBuf) -> Self {
        Self {
            id,
            path,
            contents: Contents::default(),
            is_referenced: true.into(),
            is_published: false.into(),
            unlinked: Mutex::default(),
        }
    }

    /// Writes and fsyncs a file. Its name is not durable until its folder is synced.
    pub(crate) fn write(id: u64, path: PathBuf, segment: &Arc<Segment>) -> Result<Self> {
        let mut written = Self::unreadable(id, path);
        written.set_referenced(false);
        let Self { path, contents, .. } = &mut written;
        let mut file = File::create(&path).at(path)?;
        let mut pending = file::header();
        let mut end = pending.len();
        let open = segment.open();
        for id in 0..segment.meta().parts.len() {
            let bytes = open.part(id)?.encode()?;
            contents.parts.push(end..end + bytes.len());
            end += bytes.len();
            for piece in bytes.chunks(WRITE_BYTES) {
                pending.extend_from_slice(piece);
                if pending.len() >= WRITE_BYTES {
                    contents.checksums.extend(pending[..WRITE_BYTES].chunks(PAGE_BYTES).map(crc32fast::hash));
                    file.write_all(&pending[..WRITE_BYTES]).at(path)?;
                    pending.drain(..WRITE_BYTES);
                }
            }
        }
        contents.checksums.extend(pending.chunks(PAGE_BYTES).map(crc32fast::hash));
        let index = file::encode_record(&(segment.meta(), &contents))?;
        pending
            .extend([&index[..], &(index.len() as u32).to_le_bytes(), &crc32fast::hash(&index).to_le_bytes()].concat());
        file.write_all(&pending).and_then(|()| file.sync_data()).at(path)?;
        // The rows are in memory already. The kernel's copy would only displace something else.
        #[cfg(target_os = "linux")]
        rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).map_err(io::Error::from).at(path)?;
        Ok(written)
    }

    pub(crate) fn open(id: u64, path: PathBuf) -> Result<(SegmentMeta, Self)> {
        let (mut format, mut index) = read_index(&path)?;
        if format == 1 {
            super::format1::migrate_file(&path, &index)?;
            (format, index) = read_index(&path)?;
        }
        debug_assert_eq!(format, file::FORMAT_VERSION);
        let (meta, contents) = file::decode_record(&index).map_err(|error| Error::damaged(&path, error))?;
        let mut file = Self::unreadable(id, path);
        file.contents = contents;
        Ok((meta, file))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn size_of(&self, part: PartId) -> usize {
        self.contents.parts.get(part).map_or(0, Range::len)
    }

    /// Verifies some bytes of a part, and appends them to `out`.
    pub(super) fn read(&self, reader: &FileReader, part: PartId, bytes: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        let Contents { parts, checksums } = &self.contents;
        let extent = parts.get(part).ok_or_else(|| Error::damaged(&self.path, "its index cannot be read"))?;
        if bytes.start > bytes.end || bytes.end > extent.len() {
            return Err(Error::Malformed("a place in a part"));
        }
        let start = extent.start + bytes.start;
        let first_page = start / PAGE_BYTES;
        let end = (extent.start + bytes.end).next_multiple_of(PAGE_BYTES).min(parts[parts.len() - 1].end);
        let before = out.len();
        out.resize(before + end - first_page * PAGE_BYTES, 0);
        let file = match reader.0.get() {
            Some(file) => file,
            None => self.handle().map(|file| reader.0.get_or_init(|| file))?,
        };
        file.read_exact_at(&mut out[before..], (first_page * PAGE_BYTES) as u64).at(&self.path)?;
        let mut pages = (first_page..).zip(out[before..].chunks(PAGE_BYTES));
        if let Some((page, _)) = pages.find(|(page, bytes)| checksums.get(*page) != Some(&crc32fast::hash(bytes))) {
            return Err(Error::damaged(
                &self.path,
                format!("the page at byte {} fails its checksum", page * PAGE_BYTES),
            ));
        }
        out.drain(before..before + start % PAGE_BYTES);
        out.truncate(before + bytes.len());
        Ok(())
    }

    fn handle(&self) -> Result<Arc<File>> {
        self.unlinked.lock().clone().map_or_else(|| File::open(&self.path).map(Arc::new).at(&self.path), Ok)
    }

    /// Removes the file's name now. Those who still have the segment can go on reading it.
    pub fn unlink(&self) -> Result<()> {
        let mut unlinked = self.unlinked.lock();
        if unlinked.is_none() && self.path.try_exists().at(&self.path)? {
            let file = File::open(&self.path).at(&self.path)?;
            fs::remove_file(&self.path).at(&self.path)?;
            *unlinked = Some(Arc::new(file));
        }
        Ok(())
    }

    /// The id and a checksum of the content. The id alone is not unique: a crash frees the ids that were not logged.
    pub fn identity(&self) -> u128 {
        let checksums: Vec<_> = self.contents.checksums.iter().flat_map(|checksum| checksum.to_le_bytes()).collect();
        u128::from(self.id) << 32 | u128::from(crc32fast::hash(&checksums))
    }

    pub fn is_referenced(&self) -> bool {
        self.is_referenced.load(Ordering::Relaxed)
    }

    pub fn set_referenced(&self, is_referenced: bool) {
        self.is_referenced.store(is_referenced, Ordering::Relaxed);
    }
}

impl Drop for SegmentFile {
    fn drop(&mut self) {
        if !self.is_referenced() && self.unlinked.get_mut().is_none() {
            // Recovery removes it if this fails.
            _ = fs::remove_file(&self.path);
        }
    }
}

/// Opens a segment's file with no cache, for fuzzing.
#[doc(hidden)]
pub fn open_segment_file(path: PathBuf) -> Result<Arc<Segment>> {
    let (meta, file) = SegmentFile::open(0, path)?;
    Ok(Segment::on_disk(meta, Arc::new(file), &super::SegmentCache::new(0).into()))
}

/// Writes a segment's file, for fuzzing.
#[doc(hidden)]
pub fn write_segment_file(path: PathBuf, segment: &Arc<Segment>) -> Result<()> {
    SegmentFile::write(0, path, segment).map(|file| file.set_referenced(true))
}
