//! Backups: a database as of one commit in one byte stream, and restoring a data directory from it.
//!
//! The common file header is followed by frames: a length, a checksum and an item. Each checksum is seeded with the one
//! before, so that no frame can go missing or change its place.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Directory, Journal, read_image};
use crate::error::AtPath;
use crate::file::{self, HEADER_BYTES};
use crate::segment::SegmentCache;
use crate::{Error, ObjectId, Result, Segment};

const FRAME_HEADER_BYTES: usize = 12;

#[derive(Serialize, Deserialize)]
enum Item<'a> {
    /// An image of the catalog and the tables. The rest of its frame is a whole record for the journal.
    Start(#[serde(borrow, with = "serde_bytes")] &'a [u8]),
    /// An [encoded](Segment::encode) segment of a stream.
    Rows(ObjectId, #[serde(with = "serde_bytes")] &'a [u8]),
    End,
}

/// Gives the bytes of a backup piece by piece.
pub struct Encoder {
    checksum: u32,
}

impl Encoder {
    pub fn start(image: &[u8], progress: &[u8]) -> Result<(Self, Vec<u8>)> {
        let mut encoder = Self { checksum: 0 };
        let bytes = [file::header(), encoder.frame(&Item::Start(image), progress)?].concat();
        Ok((encoder, bytes))
    }

    pub fn rows(&mut self, stream: ObjectId, segment: &[u8]) -> Result<Vec<u8>> {
        self.frame(&Item::Rows(stream, segment), &[])
    }

    pub fn end(mut self) -> Result<Vec<u8>> {
        self.frame(&Item::End, &[])
    }

    fn frame(&mut self, item: &Item, rest: &[u8]) -> Result<Vec<u8>> {
        let mut frame = vec![0; FRAME_HEADER_BYTES];
        bincode::serialize_into(&mut frame, item)?;
        frame.extend(rest);
        let (header, body) = frame.split_at_mut(FRAME_HEADER_BYTES);
        self.checksum = file::checksum(self.checksum, body);
        bincode::serialize_into(header, &(body.len() as u64, self.checksum))?;
        Ok(frame)
    }
}

struct Decoder<'a, R> {
    source: R,
    name: &'a Path,
    checksum: u32,
    bytes: Vec<u8>,
}

impl<R: Read> Decoder<'_, R> {
    /// Takes memory only for the bytes that are there, since a length may be damaged.
    fn read(&mut self, length: u64) -> Result<&[u8]> {
        self.bytes.clear();
        match self.source.by_ref().take(length).read_to_end(&mut self.bytes).at(self.name)? as u64 == length {
            true => Ok(&self.bytes),
            false => Err(Error::damaged(self.name, "it is cut short")),
        }
    }

    fn next(&mut self) -> Result<Item<'_>> {
        let (length, expected): (u64, u32) = bincode::deserialize(self.read(FRAME_HEADER_BYTES as u64)?)?;
        let seed = self.checksum;
        self.checksum = expected;
        if file::checksum(seed, self.read(length)?) != expected {
            return Err(Error::damaged(self.name, "a checksum does not match"));
        }
        bincode::deserialize(&self.bytes).map_err(|error| Error::damaged(self.name, error))
    }
}

/// Makes a lone node's directory from a backup, whose name is for errors. Returns how many rows its streams have.
pub fn restore(source: impl Read, name: &Path, root: PathBuf) -> Result<usize> {
    let mut decoder = Decoder { source, name, checksum: 0, bytes: Vec::new() };
    let format = file::check_header(name, decoder.read(HEADER_BYTES as u64)?)?;
    let disordered = || Error::damaged(name, "its parts are out of order");
    let start @ Item::Start(image) = decoder.next()? else { return Err(disordered()) };
    let image_end = bincode::serialized_size(&start)? as usize;
    let (mut snapshot, mut next_id) = read_image(image)?;
    let directory = Directory::unfinished(root)?;
    Journal::open(&directory.messages)?.0.replace(&decoder.bytes[image_end..])?;
    let cache = Arc::new(SegmentCache::new(0));
    let mut rows = 0;
    loop {
        let (stream, segment) = match decoder.next()? {
            Item::Rows(stream, bytes) if format == 1 => (stream, Segment::decode_format1(bytes)?),
            Item::Rows(stream, bytes) => (stream, Segment::decode(bytes)?),
            Item::End => break,
            Item::Start(..) => return Err(disordered()),
        };
        if !segment.is_small() {
            let file = directory.write_segment(&segment, next_id)?;
            file.set_referenced(true);
            segment.attach_file(file, &cache);
            next_id += 1;
        }
        snapshot.append(stream, &segment)?.ok_or_else(disordered)?;
        rows += segment.rows();
    }
    snapshot.pause_connectors()?;
    directory.write_checkpoint(&snapshot, next_id, None)?;
    directory.mark_complete().map(|()| rows)
}
