//! A segment's file: the header, each part, and an index of the parts with their checksums.
//!
//! The index comes last, followed by its length and its own checksum. Opening a file reads only
//! that, and a part is verified whenever it is read.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::buffer::Buffer;
use serde::{Deserialize, Serialize};

use super::{SegmentCache, SegmentMeta};
use crate::error::AtPath;
use crate::file::{self, HEADER_BYTES};
use crate::{Error, Result, Segment};

const TRAILER_BYTES: u64 = 8;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Extent {
    start: u64,
    length: u64,
    checksum: u32,
}

/// The file is removed with the last reference to this, unless the log or the checkpoint names it.
#[derive(Debug)]
pub(crate) struct SegmentFile {
    pub id: u64,
    path: PathBuf,
    extents: Vec<Extent>,
    is_referenced: AtomicBool,
}

/// Counts and checksums the bytes written. It keeps the original I/O error, which the encoders would wrap.
struct ChecksumWriter {
    file: File,
    position: u64,
    hasher: crc32fast::Hasher,
    failure: Option<io::Error>,
}

impl Write for ChecksumWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Err(error) = self.file.write_all(bytes) {
            let kind = error.kind();
            self.failure = Some(error);
            return Err(io::Error::from(kind));
        }
        self.hasher.update(bytes);
        self.position += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl SegmentFile {
    /// Writes and fsyncs a file. Its name is not durable until its folder is synced.
    pub(crate) fn write(id: u64, path: PathBuf, segment: &Segment) -> Result<Self> {
        let mut written = Self { id, path, extents: Vec::new(), is_referenced: AtomicBool::new(false) };
        let path = &written.path;
        let mut file = File::create(path).at(path)?;
        file.write_all(&file::header()).at(path)?;
        let writer =
            ChecksumWriter { file, position: HEADER_BYTES as u64, hasher: crc32fast::Hasher::new(), failure: None };
        let mut out = BufWriter::with_capacity(64 << 10, writer);
        for part in segment.parts() {
            let start = out.get_ref().position;
            let outcome = part?.encode(&mut out).and_then(|()| out.flush().at(path));
            let ChecksumWriter { position, hasher, failure, .. } = out.get_mut();
            failure.take().map_or(outcome, |error| Err(error).at(path))?;
            written.extents.push(Extent {
                start,
                length: *position - start,
                checksum: std::mem::take(hasher).finalize(),
            });
        }
        let mut index = bincode::serialize(&(segment.meta(), &written.extents))?;
        index.extend([(index.len() as u32).to_le_bytes(), crc32fast::hash(&index).to_le_bytes()].concat());
        let file = &mut out.get_mut().file;
        file.write_all(&index).and_then(|()| file.sync_data()).at(path)?;
        // The rows are in memory already. The kernel's copy would only displace something else.
        #[cfg(target_os = "linux")]
        rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).map_err(io::Error::from).at(path)?;
        Ok(written)
    }

    pub(crate) fn open(id: u64, path: PathBuf) -> Result<(SegmentMeta, Self)> {
        let file = File::open(&path).at(&path)?;
        let read = |start: Option<u64>, length: u64| {
            let start = start.ok_or_else(|| Error::damaged(&path, "it is cut short"))?;
            let mut bytes = vec![0; length as usize];
            file.read_exact_at(&mut bytes, start).at(&path).map(|()| bytes)
        };
        let end = file.metadata().at(&path)?.len().checked_sub(TRAILER_BYTES);
        let (length, checksum): (u32, u32) = bincode::deserialize(&read(end, TRAILER_BYTES)?)?;
        file::check_header(&path, &read(Some(0), HEADER_BYTES as u64)?)?;
        let index = read(end.and_then(|end| end.checked_sub(length.into())), length.into())?;
        if length == 0 || crc32fast::hash(&index) != checksum {
            return Err(Error::damaged(&path, "the checksum of its index does not match"));
        }
        let (meta, extents) = bincode::deserialize(&index).map_err(|error| Error::damaged(&path, error))?;
        Ok((meta, Self { id, path, extents, is_referenced: AtomicBool::new(true) }))
    }

    /// Verifies a part and hands it to `decode`.
    pub fn read<T>(&self, part: usize, decode: impl FnOnce(Buffer) -> Result<T>) -> Result<T> {
        let Extent { start, length, checksum } = self.extents[part];
        let mut bytes = vec![0; length as usize];
        File::open(&self.path).and_then(|file| file.read_exact_at(&mut bytes, start)).at(&self.path)?;
        if crc32fast::hash(&bytes) != checksum {
            return Err(Error::damaged(&self.path, format!("the part at byte {start} fails its checksum")));
        }
        decode(bytes.into()).map_err(|error| Error::damaged(&self.path, error))
    }

    /// The id and a checksum of the content. The id alone is not unique: a crash frees the ids that were not logged.
    pub fn identity(&self) -> u128 {
        let checksums: Vec<_> = self.extents.iter().flat_map(|extent| extent.checksum.to_le_bytes()).collect();
        u128::from(self.id) << 32 | u128::from(crc32fast::hash(&checksums))
    }

    pub fn set_referenced(&self, is_referenced: bool) {
        self.is_referenced.store(is_referenced, Ordering::Relaxed);
    }
}

impl Drop for SegmentFile {
    fn drop(&mut self) {
        if !*self.is_referenced.get_mut() {
            // Recovery removes it if this fails.
            _ = fs::remove_file(&self.path);
        }
    }
}

/// Reads all of a segment's file, for fuzzing.
#[doc(hidden)]
pub fn read_segment_file(path: PathBuf) -> Result<Vec<u8>> {
    let (meta, file) = SegmentFile::open(0, path)?;
    Segment::on_disk(meta, file, &SegmentCache::new(0).into()).encode()
}
