//! Files that are written once: a header with the format version, a body, and a checksum.

mod columns;

use std::fs::File;
use std::io::Write;
use std::path::Path;

pub use self::columns::{decode_array, encode_array};
pub(crate) use self::columns::{missing_values, read_columns, write_columns};
use crate::error::AtPath;
use crate::{Error, Result};
use serde::Serialize;
use serde::de::{DeserializeOwned, Error as _};

const MAGIC: &[u8; 4] = b"STAR";

pub(crate) const FORMAT_VERSION: u32 = 2;
pub(crate) const HEADER_BYTES: usize = 8;

pub(crate) fn header() -> Vec<u8> {
    [*MAGIC, FORMAT_VERSION.to_le_bytes()].concat()
}

/// Returns the version of the format.
pub(crate) fn check_header(path: &Path, bytes: &[u8]) -> Result<u32> {
    let version = bytes.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk);
    match version.copied().map(u32::from_le_bytes) {
        Some(version @ 1..=FORMAT_VERSION) => Ok(version),
        Some(found) => Err(Error::UnknownFormat { path: path.to_owned(), found, newest: FORMAT_VERSION }),
        None => Err(Error::damaged(path, "it does not start as a StarDB file")),
    }
}

/// MessagePack with the names of the fields, so that a later version can add some.
pub(crate) fn encode_record(value: &impl Serialize) -> Result<Vec<u8>> {
    rmp_serde::to_vec_named(value).map_err(|error| bincode::Error::custom(error).into())
}

pub(crate) fn decode_record<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes).map_err(|error| bincode::Error::custom(error).into())
}

pub(crate) fn checksum(seed: u32, body: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(seed);
    hasher.update(body);
    hasher.finalize()
}

/// Writes or replaces a file, durably and atomically.
pub(crate) fn replace(path: &Path, body: &[u8]) -> Result<()> {
    let temp_path = path.with_extension("new");
    let mut file = File::create(&temp_path).at(&temp_path)?;
    for bytes in [&header(), body, &crc32fast::hash(body).to_le_bytes()] {
        file.write_all(bytes).at(&temp_path)?;
    }
    file.sync_data().and_then(|()| std::fs::rename(&temp_path, path)).at(&temp_path)?;
    path.parent().map_or(Ok(()), sync_folder)
}

/// The verified body of a file.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let bytes = std::fs::read(path).at(path)?;
    check_header(path, &bytes)?;
    match bytes[HEADER_BYTES..].split_last_chunk() {
        Some((body, checksum)) if crc32fast::hash(body) == u32::from_le_bytes(*checksum) => Ok(body.to_vec()),
        _ => Err(Error::damaged(path, "its checksum does not match")),
    }
}

/// Makes the names in a folder durable.
pub(crate) fn sync_folder(path: &Path) -> Result<()> {
    File::open(path).and_then(|folder| folder.sync_all()).at(path)
}

/// The numbers of the files in a folder that are named `NUMBER.extension`, ascending.
pub(crate) fn numbered(folder: &Path, extension: &str) -> Result<Vec<u64>> {
    let mut numbers = Vec::new();
    for entry in std::fs::read_dir(folder).at(folder)? {
        let name = entry.at(folder)?.file_name();
        let stem = name.to_str().and_then(|name| name.strip_suffix(extension)?.strip_suffix('.'));
        numbers.extend(stem.and_then(|stem| stem.parse::<u64>().ok()));
    }
    numbers.sort_unstable();
    Ok(numbers)
}
