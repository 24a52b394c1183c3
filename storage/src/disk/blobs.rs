//! Named byte strings in sled, for data that only speeds up a restart.
//!
//! Each save writes a fresh sled database, which is fsynced and then renamed into place. A key is a name and a chunk's
//! number, and a name's chunks are its bytes and their checksum.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::panic::catch_unwind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::error::AtPath;
use crate::file::{check_header, header};
use crate::{Error, Result};

/// sled does badly with large values.
const CHUNK_BYTES: usize = 16 << 10;
const CACHE_BYTES: u64 = 1 << 20;
const HEADER_KEY: &[u8] = b"format";

fn open(path: &Path) -> io::Result<sled::Db> {
    Ok(sled::Config::new().path(path).cache_capacity(CACHE_BYTES).flush_every_ms(None).open()?)
}

pub(crate) fn save(path: &Path, blobs: impl Iterator<Item = Result<(u128, Vec<u8>)>>) -> Result<()> {
    let temp_path = path.with_extension("new");
    remove(&temp_path).at(&temp_path)?;
    let database = open(&temp_path).at(&temp_path)?;
    database.insert(HEADER_KEY, header()).map_err(io::Error::from).at(&temp_path)?;
    for blob in blobs {
        let (name, mut bytes) = blob?;
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        for (number, chunk) in (0_u64..).zip(bytes.chunks(CHUNK_BYTES)) {
            let key = [name.to_be_bytes().as_slice(), &number.to_be_bytes()].concat();
            database.insert(key, chunk).map_err(io::Error::from).at(&temp_path)?;
        }
    }
    database.flush().map_err(io::Error::from).at(&temp_path)?;
    drop(database);
    sync(&temp_path).at(&temp_path)?;
    remove(path).and_then(|()| fs::rename(&temp_path, path)).at(path)
}

pub(crate) fn load(path: &Path) -> Result<HashMap<u128, Vec<u8>>> {
    let read = || {
        let database = open(path).at(path)?;
        let mut blobs = HashMap::<_, Vec<_>>::new();
        check_header(path, &database.get(HEADER_KEY).map_err(io::Error::from).at(path)?.unwrap_or_default())?;
        for entry in database.iter() {
            let (key, chunk) = entry.map_err(io::Error::from).at(path)?;
            if let Some(name) = key.first_chunk() {
                blobs.entry(u128::from_be_bytes(*name)).or_default().extend_from_slice(&chunk);
            }
        }
        for bytes in blobs.values_mut() {
            let checksum = bytes.split_off(bytes.len().saturating_sub(4));
            if checksum != crc32fast::hash(bytes).to_le_bytes() {
                return Err(Error::damaged(path, "a checksum does not match"));
            }
        }
        Ok(blobs)
    };
    match path.try_exists().at(path)? {
        // sled may panic on damaged files.
        true => catch_unwind(read).unwrap_or_else(|_| Err(Error::damaged(path, "it cannot be opened"))),
        false => Ok(HashMap::new()),
    }
}

fn remove(folder: &Path) -> io::Result<()> {
    if folder.try_exists()? { fs::remove_dir_all(folder) } else { Ok(()) }
}

/// sled's own flush does not survive a power cut.
fn sync(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| sync(&entry?.path()))?;
    }
    File::open(path)?.sync_all()
}

/// A place for byte strings that are saved now and then, all at once.
pub struct BlobStore {
    pub(crate) path: PathBuf,
    /// How often they are to be saved.
    pub interval: Duration,
}

impl BlobStore {
    pub fn save(&self, blobs: Vec<(u128, Vec<u8>)>) -> Result<()> {
        save(&self.path, blobs.into_iter().map(Ok))
    }

    pub fn load(&self) -> Result<HashMap<u128, Vec<u8>>> {
        load(&self.path)
    }
}
