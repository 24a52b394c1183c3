//! Snapshots of the views in sled, so that a restart does not have to build them again.
//!
//! A snapshot is a fresh database, which is fsynced and then renamed into place. A key is a
//! segment file's identity and a chunk's number. A segment's chunks are its views and their checksum.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::Arc;

use super::CellView;
use crate::disk::{check_header, header};
use crate::error::AtPath;
use crate::{Error, Result, Segment, Snapshot};

/// sled does badly with large values.
const CHUNK_BYTES: usize = 16 << 10;
const CACHE_BYTES: u64 = 1 << 20;
const HEADER_KEY: &[u8] = b"format";

fn open(path: &Path) -> io::Result<sled::Db> {
    Ok(sled::Config::new().path(path).cache_capacity(CACHE_BYTES).flush_every_ms(None).open()?)
}

fn with_files(snapshot: &Snapshot) -> impl Iterator<Item = (u128, &Arc<Segment>)> {
    snapshot
        .streams()
        .flat_map(|stream| stream.sealed())
        .filter_map(|segment| Some((segment.file()?.identity(), segment)))
}

/// Something that differs whenever the views do.
pub(crate) fn fingerprint(snapshot: &Snapshot) -> Vec<(u128, usize)> {
    with_files(snapshot).map(|(id, segment)| (id, segment.view_bytes())).filter(|(_, bytes)| *bytes > 0).collect()
}

pub(crate) fn save(path: &Path, snapshot: &Snapshot) -> Result<()> {
    let draft = path.with_extension("new");
    remove(&draft).at(&draft)?;
    let database = open(&draft).at(&draft)?;
    database.insert(HEADER_KEY, header()).map_err(io::Error::from).at(&draft)?;
    for (id, segment) in with_files(snapshot).filter(|(_, segment)| segment.view_bytes() > 0) {
        let mut bytes = bincode::serialize(&segment.views().read().clone())?;
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        for (number, chunk) in (0_u64..).zip(bytes.chunks(CHUNK_BYTES)) {
            let key = [id.to_be_bytes().as_slice(), &number.to_be_bytes()].concat();
            database.insert(key, chunk).map_err(io::Error::from).at(&draft)?;
        }
    }
    database.flush().map_err(io::Error::from).at(&draft)?;
    drop(database);
    sync(&draft).at(&draft)?;
    remove(path).and_then(|()| fs::rename(&draft, path)).at(path)
}

/// Gives the segments the views that were saved for them.
pub(crate) fn restore(path: &Path, snapshot: &Snapshot) -> Result<()> {
    if !path.try_exists().at(path)? {
        return Ok(());
    }
    let database = open(path).at(path)?;
    check_header(path, &database.get(HEADER_KEY).map_err(io::Error::from).at(path)?.unwrap_or_default())?;
    let mut saved = HashMap::new();
    for (id, _) in with_files(snapshot) {
        let mut bytes = Vec::new();
        for chunk in database.scan_prefix(id.to_be_bytes()).values() {
            bytes.extend_from_slice(&chunk.map_err(io::Error::from).at(path)?);
        }
        let views: Vec<Arc<CellView>> = match bytes.split_last_chunk() {
            None => continue,
            Some((views, checksum)) if crc32fast::hash(views).to_le_bytes() == *checksum => {
                bincode::deserialize(views)?
            }
            Some(_) => return Err(Error::damaged(path, "a view's checksum does not match")),
        };
        saved.insert(id, views);
    }
    for stream in snapshot.streams() {
        for segment in stream.sealed() {
            let views = segment.file().and_then(|file| saved.remove(&file.identity())).unwrap_or_default();
            views.iter().for_each(|view| stream.advisor.restore(view.definition.clone()));
            *segment.views().write() = views;
        }
    }
    Ok(())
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
