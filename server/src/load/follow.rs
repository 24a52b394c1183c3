//! Reads a pipe to its end, or a growing file without end, and hands over its rows in batches as they come.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use encoding_rs::Encoding;

use super::formats::hint_of;
use crate::decode::blocks::{BLOCK_BYTES, MAX_ROW_BYTES, too_long, whole_lines};
use crate::decode::source::{Format, Hint, Input, Source, decoded};
use crate::options::Load;

/// How often the end of a file is looked at.
const POLL: Duration = Duration::from_millis(50);
/// How long a row waits for others to share its commit.
const GATHER: Duration = Duration::from_millis(10);
const BATCH_BYTES: usize = 8 * BLOCK_BYTES;
const PIECE_BYTES: usize = 64 << 10;

/// A file whose reader waits at the end for more.
struct Growing {
    file: File,
    path: PathBuf,
}

impl Read for Growing {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            // This is looked at first, so that what was written before a rotation is still read.
            let metadata = self.file.metadata()?;
            let is_replaced = self.path.metadata().is_ok_and(|named| named.ino() != metadata.ino());
            let read = self.file.read(buffer)?;
            if read > 0 || !metadata.is_file() {
                return Ok(read);
            } else if is_replaced || self.file.metadata()?.len() < self.file.stream_position()? {
                return Err(io::Error::other(
                    "the file has become shorter, or another. To follow rotated files, pipe from `tail -F`",
                ));
            }
            std::thread::sleep(POLL);
        }
    }
}

/// The text in pieces, from a thread of its own. An empty piece is the last.
fn pieces(file: Growing, encoding: Option<&'static Encoding>) -> Receiver<io::Result<Vec<u8>>> {
    let (sender, receiver) = sync_channel(BATCH_BYTES / PIECE_BYTES);
    std::thread::spawn(move || {
        let send_all = || {
            let mut text = decoded(file, encoding)?;
            let mut buffer = vec![0; PIECE_BYTES];
            while let read @ 1.. = text.read(&mut buffer)?
                && sender.send(Ok(buffer[..read].to_vec())).is_ok()
            {}
            Ok(Vec::new())
        };
        _ = sender.send(send_all());
    });
    receiver
}

pub(super) fn follow(
    file: File,
    encoding: Option<&'static Encoding>,
    options: &Load,
    mut store: impl FnMut(&Source) -> Result<()>,
) -> Result<()> {
    let pieces = pieces(Growing { file, path: options.file.clone() }, encoding);
    let (mut text, mut lines, mut has_ended) = (Vec::new(), 0, false);
    let mut earlier: Option<Source> = None;
    while !has_ended {
        let mut next = Some(pieces.recv()?);
        let (due, most) = (Instant::now() + GATHER, text.len() + BATCH_BYTES);
        while let Some(piece) = next.transpose()? {
            has_ended = piece.is_empty();
            text.extend(piece);
            let wait = due.checked_duration_since(Instant::now()).filter(|_| text.len() < most);
            next = wait.and_then(|wait| pieces.recv_timeout(wait).ok());
        }
        let whole_lines = if has_ended { text.len() } else { whole_lines(&text) };
        let is_json = text.trim_ascii_start().starts_with(b"{");
        // A header alone does not show how cells are separated.
        let needed = if is_json || has_ended || !options.choices.columns.is_empty() { 1 } else { 2 };
        let filled = text[..whole_lines].split(|byte| *byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
        if earlier.is_none() && filled.take(needed).count() == needed {
            let hint = if is_json { Hint::JsonLines } else { hint_of(&options.file) };
            earlier = Some(Source::open(Input::Memory(text[..whole_lines].to_vec(), 0), hint, &options.choices)?);
        }
        let end = match earlier.as_ref().map(|source| &source.format) {
            None => 0,
            Some(Format::Json(_) | Format::JsonLines("item")) => {
                anyhow::bail!("--follow reads CSV and JSON Lines, and this is one JSON document")
            }
            Some(Format::Delimited(dialect)) if !has_ended => dialect.whole_rows(&text),
            Some(_) => whole_lines,
        };
        ensure!(text.len() - end <= MAX_ROW_BYTES, too_long());
        if let Some(source) = earlier.take_if(|_| end > 0) {
            let batch = Vec::from_iter(text.drain(..end));
            let before = lines;
            lines += memchr::memchr_iter(b'\n', &batch).count() as u64;
            store(earlier.insert(source.alike(Input::Memory(batch, before))))?;
        }
    }
    Ok(())
}
