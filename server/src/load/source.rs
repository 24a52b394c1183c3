//! A file as rows of cells, read as often as needed.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result};
use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::blocks::{self, BLOCK_BYTES, Block, Emit, MAX_ROW_BYTES};
use super::delimited::Dialect;
use super::json;

/// How much of a file's start shows its format.
const SAMPLE_BYTES: u64 = BLOCK_BYTES as u64;
const MAX_COLUMNS: usize = 1598;
pub(super) const NOT_UTF8: &str = "is not UTF-8. Give the file's encoding, such as --encoding windows-1252";

#[derive(Debug, Clone, Default)]
pub(super) enum Cell<'a> {
    #[default]
    Missing,
    /// A cell of a CSV file, which may spell anything.
    Plain(&'a str),
    /// A JSON string, which is no number.
    Text(Cow<'a, str>),
    /// Any other JSON value.
    Json(&'a str),
}

impl Cell<'_> {
    pub fn text(&self) -> &str {
        match self {
            Self::Missing => "",
            Self::Plain(text) | Self::Json(text) => text,
            Self::Text(text) => text,
        }
    }
}

pub(super) struct Row<'a> {
    /// The number of its line or, in a JSON document, of its item.
    pub number: u64,
    /// The file's columns so far.
    pub names: &'a [String],
    pub cells: &'a [Cell<'a>],
    /// Why the row cannot be cut into those columns.
    pub error: Option<String>,
}

impl Row<'_> {
    pub fn cell(&self, position: usize) -> &Cell<'_> {
        self.cells.get(position).unwrap_or(&Cell::Missing)
    }
}

pub(super) type Visit<'a> = &'a mut dyn FnMut(&Row) -> Result<()>;

pub(super) enum Format {
    Delimited(Dialect),
    JsonLines,
    Json,
}

pub(super) struct Source {
    file: File,
    encoding: Option<&'static Encoding>,
    pub format: Format,
}

impl Source {
    pub fn open(path: &Path, encoding: Option<&str>) -> Result<Self> {
        let known =
            |name: &str| Encoding::for_label(name.as_bytes()).with_context(|| format!("unknown encoding {name}"));
        let encoding = encoding.map(known).transpose()?.filter(|encoding| *encoding != UTF_8);
        let mut file = File::open(if path == "-" { Path::new("/dev/stdin") } else { path })?;
        if !file.metadata()?.is_file() {
            let mut pipe = std::mem::replace(&mut file, tempfile::tempfile()?);
            io::copy(&mut pipe, &mut file)?;
        }
        let mut source = Self { file, encoding, format: Format::Json };
        let mut sample = Vec::new();
        source.text(&ProgressBar::hidden())?.take(SAMPLE_BYTES).read_to_end(&mut sample)?;
        anyhow::ensure!(!sample.contains(&0), "the file is not text, or {NOT_UTF8}");
        let name = path.to_string_lossy().to_lowercase();
        source.format = match (name.trim_end_matches(".gz").rsplit('.').next(), sample.trim_ascii_start()) {
            (_, []) => anyhow::bail!("the file is empty"),
            (Some("jsonl" | "ndjson"), _) => Format::JsonLines,
            (_, start @ [b'{', ..]) if json::starts_with_a_row(start) => Format::JsonLines,
            (Some("json" | "geojson"), _) | (_, [b'{', ..]) => Format::Json,
            (_, [b'[', rest @ ..]) if rest.trim_ascii_start().starts_with(b"{") => Format::Json,
            _ => Format::Delimited(Dialect::of(&sample)?),
        };
        Ok(source)
    }

    /// What a row's number counts: "line" or "item".
    pub fn unit(&self) -> &'static str {
        if matches!(self.format, Format::Json) { "item" } else { "line" }
    }

    /// Reads the whole file, with a progress bar if there is a terminal. `work` runs on all cores, and `take` gets its
    /// results in the file's order.
    pub fn read<T: Send>(
        &self,
        doing: &'static str,
        work: impl Fn(&Block) -> Result<T> + Sync,
        take: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
        let bar = ProgressBar::new(self.file.metadata()?.len()).with_style(style).with_message(doing);
        let bar = bar.with_finish(ProgressFinish::AndClear);
        let text = self.text(&bar)?;
        let cut = |emit: Emit| match &self.format {
            Format::Delimited(dialect) => blocks::cut(text, |text| dialect.whole_rows(text), emit),
            Format::JsonLines => blocks::cut(text, blocks::whole_lines, emit),
            Format::Json => {
                let since_row = std::cell::Cell::new(0);
                let text = BufReader::new(Bounded { inner: text, since_row: &since_row });
                json::cut_document(text, || since_row.set(0), emit)
            }
        };
        blocks::in_parallel(cut, work, take)
    }

    /// Visits a block's rows. In JSON, whose objects name their own columns, those start with the `known` ones.
    pub fn rows(&self, block: &Block, known: &[String], visit: Visit) -> Result<()> {
        let visit: Visit = &mut |row| check_width(row.names.len()).and_then(|()| visit(row));
        match &self.format {
            Format::Delimited(dialect) => dialect.read(block, visit),
            Format::JsonLines => json::read(block, b'\n', known, visit),
            Format::Json => json::read(block, json::ITEM_END, known, visit),
        }
    }

    /// The file from its start, as UTF-8 with line feeds.
    fn text(&self, bar: &ProgressBar) -> Result<impl Read> {
        (&self.file).rewind()?;
        let mut bytes = BufReader::with_capacity(1 << 16, bar.wrap_read(&self.file));
        let is_gzip = bytes.fill_buf()?.starts_with(&[0x1f, 0x8b]);
        let bytes: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(bytes)) } else { Box::new(bytes) };
        let mut decoder = DecodeReaderBytesBuilder::new();
        decoder.encoding(self.encoding).bom_override(true).utf8_passthru(true).strip_bom(true);
        Ok(LineFeeds { inner: decoder.build(bytes), after_return: false })
    }
}

pub(super) fn check_width(columns: usize) -> Result<()> {
    anyhow::ensure!(columns <= MAX_COLUMNS, "the file has more than {MAX_COLUMNS} columns");
    Ok(())
}

/// Turns CRLF and CR into LF.
struct LineFeeds<R> {
    inner: R,
    after_return: bool,
}

impl<R: Read> Read for LineFeeds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let read = self.inner.read(buffer)?;
            let text = &mut buffer[..read];
            let mut start = usize::from(self.after_return && text.starts_with(b"\n"));
            self.after_return = text.ends_with(b"\r");
            let mut kept = 0;
            while start < read {
                let end = memchr::memchr(b'\r', &text[start..]).map_or(read, |found| start + found + 1);
                text.copy_within(start..end, kept);
                kept += end - start;
                let is_return = text[kept - 1] == b'\r';
                start = end + usize::from(is_return && text[end..].starts_with(b"\n"));
                if is_return {
                    text[kept - 1] = b'\n';
                }
            }
            if kept > 0 || read == 0 {
                return Ok(kept);
            }
        }
    }
}

/// Fails once a single row has grown too long.
struct Bounded<'a, R> {
    inner: R,
    since_row: &'a std::cell::Cell<usize>,
}

impl<R: Read> Read for Bounded<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.since_row.get() > MAX_ROW_BYTES {
            return Err(io::Error::other(blocks::too_long()));
        }
        let read = self.inner.read(buffer)?;
        self.since_row.update(|bytes| bytes + read);
        Ok(read)
    }
}
