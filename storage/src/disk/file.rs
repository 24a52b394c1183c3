//! Files that are written once: a header with the format version, a body, and a checksum.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use crate::error::AtPath;
use crate::{Error, Result};

const MAGIC: &[u8; 4] = b"STAR";
const FORMAT_VERSION: u32 = 1;
pub(super) const HEADER_BYTES: usize = 8;

pub(super) fn header() -> Vec<u8> {
    [*MAGIC, FORMAT_VERSION.to_le_bytes()].concat()
}

pub(super) fn check_header(path: &Path, bytes: &[u8]) -> Result<()> {
    let version = bytes.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk);
    match version.copied().map(u32::from_le_bytes) {
        Some(FORMAT_VERSION) => Ok(()),
        Some(found) => Err(Error::UnknownFormat { path: path.to_owned(), found }),
        None => Err(Error::damaged(path, "it does not start as a StarDB file")),
    }
}

/// Checksums what passes through it, and keeps the first I/O error whole for the report.
pub(super) struct Checksummed {
    file: File,
    hasher: crc32fast::Hasher,
    failure: Option<io::Error>,
}

impl Write for Checksummed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.file.write_all(bytes) {
            Ok(()) => self.hasher.update(bytes),
            Err(error) => return Err(self.failure.insert(error).kind().into()),
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes and fsyncs a file. Its name is not durable until [`sync_folder`].
pub(super) fn write(path: &Path, body: impl FnOnce(&mut BufWriter<Checksummed>) -> Result<()>) -> Result<()> {
    let file = Checksummed { file: File::create(path).at(path)?, hasher: crc32fast::Hasher::new(), failure: None };
    let mut out = BufWriter::with_capacity(64 << 10, file);
    out.write_all(&header()).at(path)?;
    let written = body(&mut out).and_then(|()| out.flush().at(path));
    let (Checksummed { mut file, hasher, failure }, _) = out.into_parts();
    failure.map_or(written, |error| Err(error).at(path))?;
    file.write_all(&hasher.finalize().to_le_bytes()).at(path)?;
    file.sync_data().at(path)
}

/// Verifies a file and hands its body to `decode`.
pub(super) fn read<T>(path: &Path, decode: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let bytes = std::fs::read(path).at(path)?;
    check_header(path, &bytes)?;
    match bytes.split_last_chunk() {
        Some((content, checksum))
            if content.len() >= HEADER_BYTES && crc32fast::hash(content) == u32::from_le_bytes(*checksum) =>
        {
            decode(&content[HEADER_BYTES..]).map_err(|error| Error::damaged(path, error))
        }
        _ => Err(Error::damaged(path, "its checksum does not match")),
    }
}

/// Makes the names in a folder durable.
pub(super) fn sync_folder(path: &Path) -> Result<()> {
    File::open(path).and_then(|folder| folder.sync_all()).at(path)
}

/// The numbers of the files in a folder that are named `NUMBER.extension`, ascending.
pub(super) fn numbered(folder: &Path, extension: &str) -> Result<Vec<u64>> {
    let mut numbers = Vec::new();
    for entry in std::fs::read_dir(folder).at(folder)? {
        let name = entry.at(folder)?.file_name();
        let stem = name.to_str().and_then(|name| name.strip_suffix(extension)?.strip_suffix('.'));
        numbers.extend(stem.and_then(|stem| stem.parse::<u64>().ok()));
    }
    numbers.sort_unstable();
    Ok(numbers)
}
