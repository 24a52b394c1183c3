//! The log: frames of commit records, in files named by their first commit number.
//!
//! A file is filled with zeros before use, so that an fsync has no metadata to write. A frame is
//! one group of commits and is valid whole or not at all. Its checksum covers its position, so
//! bytes that merely look like a frame are not taken for one.
//!
//! Once a frame is durable, an empty one is put after it as a seal, which the next frame overwrites.
//! So damage to the last frame is told from a write that a crash has torn.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::log_end::LogEnd;
use super::record::Record;
use crate::error::AtPath;
use crate::file::{self, HEADER_BYTES};
use crate::{CommitNumber, Error, Result};

pub(super) const EXTENSION: &str = "log";
const FILE_BYTES: usize = 8 << 20;
const PAGE_BYTES: usize = 4096;
const FRAME_MARK: &[u8; 4] = b"\xF3LOG";
/// The mark, the checksum and the body's length.
const FRAME_HEADER_BYTES: usize = 16;

pub(super) fn path(folder: &Path, first_commit: u64) -> PathBuf {
    folder.join(format!("{first_commit:016}.{EXTENSION}"))
}

/// Removes the files that hold only records before some number.
pub(super) fn trim(folder: &Path, first_needed: u64) -> Result<()> {
    let firsts = file::numbered(folder, EXTENSION)?;
    let mut covered = firsts.windows(2).take_while(|pair| pair[1] <= first_needed);
    covered.try_for_each(|pair| remove(folder, pair[0]))
}

/// Removes a log file. The removal is durable on return, since a power cut could otherwise undo an earlier removal but
/// not a later one, and leave a gap.
pub(super) fn remove(folder: &Path, first_commit: u64) -> Result<()> {
    let path = path(folder, first_commit);
    std::fs::remove_file(&path).at(&path)?;
    file::sync_folder(folder)
}

pub(crate) struct Log {
    folder: PathBuf,
    path: PathBuf,
    file: File,
    position: usize,
    first: CommitNumber,
    end: LogEnd,
}

impl Log {
    /// Starts a new file. An existing file of that name can hold no valid frame, and is replaced.
    pub(super) fn start(folder: &Path, first: CommitNumber) -> Result<Self> {
        let temp_path = folder.join("new");
        let path = path(folder, first.0);
        let mut file = File::create(&temp_path).at(&temp_path)?;
        // Page by page, or the kernel caches the file in large pieces and writes one back whole
        // for every small commit.
        for _ in 0..FILE_BYTES / PAGE_BYTES {
            file.write_all(&[0; PAGE_BYTES]).at(&temp_path)?;
        }
        file.write_all_at(&file::header(), 0).at(&temp_path)?;
        file.sync_all().at(&temp_path)?;
        std::fs::rename(&temp_path, &path).at(&path)?;
        file::sync_folder(folder)?;
        Ok(Self { folder: folder.to_owned(), path, file, position: HEADER_BYTES, first, end: LogEnd::open(folder)? })
    }

    /// Logs one or more consecutive commits. They are durable on return.
    pub fn append(&mut self, records: &[Record]) -> Result<()> {
        if self.position >= FILE_BYTES {
            *self = Self::start(&self.folder, records[0].commit)?;
        }
        let length = bincode::serialized_size(records)?;
        let mut frame = Vec::with_capacity(FRAME_HEADER_BYTES + length as usize);
        frame.resize(FRAME_HEADER_BYTES, 0);
        bincode::serialize_into(&mut frame, records)?;
        let (header, body) = frame.split_at_mut(FRAME_HEADER_BYTES);
        header.copy_from_slice(&frame_header(self.position, body));
        self.file.write_all_at(&frame, self.position as u64).at(&self.path)?;
        self.file.sync_data().at(&self.path)?;
        self.position += frame.len();
        // The commits are durable without the seal and the end note. A disk that fails here will fail the next frame
        // too.
        _ = seal(&self.file, self.position);
        _ = self.end.note(self.first.0, records[records.len() - 1].commit.0);
        Ok(())
    }
}

fn seal(file: &File, position: usize) -> std::io::Result<()> {
    file.write_all_at(&frame_header(position, &[]), position as u64)
}

fn frame_header(position: usize, body: &[u8]) -> Vec<u8> {
    [FRAME_MARK.as_slice(), &file::checksum(position as u32, body).to_le_bytes(), &(body.len() as u64).to_le_bytes()]
        .concat()
}

/// The body of the valid frame at a position.
fn frame_at(bytes: &[u8], position: usize) -> Option<&[u8]> {
    let (expected, rest) = bytes.get(position..)?.strip_prefix(FRAME_MARK)?.split_first_chunk()?;
    let (length, rest) = rest.split_first_chunk()?;
    let body = rest.get(..usize::try_from(u64::from_le_bytes(*length)).ok()?)?;
    (file::checksum(position as u32, body) == u32::from_le_bytes(*expected)).then_some(body)
}

/// Calls `visit` with a file's records, and returns their size. An invalid frame at the end is a
/// write that was never acknowledged; one before a valid frame or a seal is damage.
pub(super) fn read(path: &Path, mut visit: impl FnMut(Record) -> Result<()>) -> Result<u64> {
    let bytes = std::fs::read(path).at(path)?;
    file::check_header(path, &bytes)?;
    if bytes.len() < FILE_BYTES {
        return Err(Error::damaged(path, "it is cut short"));
    }
    let mut last = HEADER_BYTES;
    let mut end = HEADER_BYTES;
    while let Some(body) = frame_at(&bytes, end).filter(|body| !body.is_empty()) {
        let records: Vec<Record> = bincode::deserialize(body).map_err(|error| Error::damaged(path, error))?;
        records.into_iter().try_for_each(&mut visit)?;
        last = end;
        end = end + FRAME_HEADER_BYTES + body.len();
    }
    let unused = bytes[end..].rchunks_exact(PAGE_BYTES).take_while(|page| *page == [0; PAGE_BYTES]).count();
    let mut marks = memchr::memmem::find_iter(&bytes[end..bytes.len() - unused * PAGE_BYTES], FRAME_MARK);
    if marks.any(|offset| offset > 0 && frame_at(&bytes, end + offset).is_some()) {
        return Err(Error::damaged(path, format!("the frame at byte {end} fails its checksum")));
    }
    if last < end && frame_at(&bytes, end).is_none() {
        // The frame is about to be served, and may be in the page cache only. After a failed fsync the kernel
        // takes such pages for clean, so they are written again.
        let file = File::options().write(true).open(path).at(path)?;
        file.write_all_at(&bytes[last..end], last as u64).and_then(|()| file.sync_data()).at(path)?;
        seal(&file, end).and_then(|()| file.sync_data()).at(path)?;
    }
    Ok(end as u64)
}
