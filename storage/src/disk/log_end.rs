//! How far a log is known to reach, kept in a small file beside its folder.
//!
//! A log that has lost its last page or its last file looks like one that ends sooner. This file tells the two apart.
//! It is written after each frame is durable and is never fsynced itself, so it may lag the log but never lead it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::log;
use crate::error::AtPath;
use crate::{Error, Result, file};

pub(super) struct LogEnd(File);

pub(super) fn path(folder: &Path) -> PathBuf {
    folder.with_extension("end")
}

impl LogEnd {
    pub fn open(folder: &Path) -> Result<Self> {
        let path = path(folder);
        File::options().write(true).create(true).truncate(false).open(&path).at(&path).map(Self)
    }

    /// Notes the number of a durable record, and that of its file.
    pub fn note(&self, first: u64, last: u64) -> std::io::Result<()> {
        let body = [first.to_le_bytes(), last.to_le_bytes()].concat();
        self.0.write_all_at(&[&file::header(), &body, crc32fast::hash(&body).to_le_bytes().as_slice()].concat(), 0)
    }
}

/// Fails if a log is known to have had a record after the last one that was found.
pub(super) fn check(folder: &Path, found: u64) -> Result<()> {
    // A power cut may leave the file empty or torn.
    let known = file::read(&path(folder)).ok().and_then(|body| bincode::deserialize::<(u64, u64)>(&body).ok());
    match known {
        Some((first, last)) if last > found => {
            let path = log::path(folder, first);
            let loss = if path.exists() { "its end is lost" } else { "it is missing" };
            Err(Error::damaged(&path, format!("{loss}, with the records {} to {last}", found + 1)))
        }
        _ => Ok(()),
    }
}
