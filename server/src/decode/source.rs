//! A file as rows of cells, read as often as needed.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::value::RawValue;
use stardb_types::value::Zone;

use super::blocks::{self, BLOCK_BYTES, Block, Emit, MAX_ROW_BYTES};
use super::delimited::Dialect;
use super::{documents, json};
use crate::options::Choices;

/// How much of a file's start shows its format.
const SAMPLE_BYTES: u64 = BLOCK_BYTES as u64;
const MAX_COLUMNS: usize = 1598;
/// How much of a cell a message shows.
pub const SHOWN_CHARACTERS: usize = 100;
pub const NOT_UTF8: &str = "is not UTF-8. Give the file's encoding, such as --encoding windows-1252";

#[derive(Debug, Clone, Default)]
pub enum Cell<'a> {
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

pub struct Row<'a> {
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

pub type Visit<'a> = &'a mut dyn FnMut(&Row) -> Result<()>;

#[derive(Clone)]
pub enum Format {
    Delimited(Dialect),
    /// With what a line is to the user.
    JsonLines(&'static str),
    /// With the keys that lead from the document to the array of its rows.
    Json(Vec<String>),
}

/// What a file's name or a request says of its text.
#[derive(Clone, Copy, PartialEq)]
pub enum Hint {
    None,
    Delimited,
    JsonLines,
    Json,
    /// JSON that is one row or an array of them, whatever arrays a row has.
    JsonRows,
}

pub enum Input {
    /// It may be gzipped.
    File(File, Option<&'static Encoding>),
    /// Text with line feeds, after so many lines that have been read earlier.
    Memory(Vec<u8>, u64),
}

pub struct Source {
    input: Input,
    pub format: Format,
    pub choices: Choices,
    /// The zone of times without an offset.
    pub zone: Zone,
    /// The SRID of its shapes, once it is known to declare one.
    pub crs: OnceLock<i32>,
}

impl Source {
    pub fn open(input: Input, hint: Hint, choices: &Choices) -> Result<Self> {
        let zone = Zone::parse(&choices.timezone);
        let zone =
            zone.with_context(|| format!("unknown time zone {}. Give a name such as Europe/Paris", choices.timezone))?;
        let mut source =
            Self { input, format: Format::Json(Vec::new()), choices: choices.clone(), zone, crs: OnceLock::new() };
        let text = || source.text(&ProgressBar::hidden()).map(BufReader::new);
        let mut sample = Vec::new();
        text()?.take(SAMPLE_BYTES).read_to_end(&mut sample)?;
        anyhow::ensure!(!sample.contains(&0), "the file is not text, or {NOT_UTF8}");
        let delimited = || {
            let mut dialect = Dialect::of(&sample, &choices.columns)?;
            dialect.weigh_quotes(text()?).map(|()| Format::Delimited(dialect))
        };
        let features = || Format::Json(vec!["features".to_owned()]);
        let is_collection = memchr::memmem::find(&sample, b"\"FeatureCollection\"").is_some();
        let format = match (hint, sample.trim_ascii_start()) {
            (_, []) => anyhow::bail!("the file is empty"),
            (Hint::Delimited, _) => delimited()?,
            (_, [b'[', rest @ ..]) if matches!(rest.trim_ascii_start(), [b'{' | b']', ..]) => features(),
            (Hint::JsonLines, _) => Format::JsonLines("line"),
            (_, start @ [b'{', ..]) if json::starts_with_rows(start) => Format::JsonLines("line"),
            (Hint::None | Hint::Json, [b'{', ..]) if !is_collection => Format::Json(documents::path_of_rows(text()?)),
            (Hint::Json | Hint::JsonRows, _) => features(),
            (_, [b'{', ..]) => features(),
            _ => delimited()?,
        };
        let is_delimited = matches!(format, Format::Delimited(_));
        anyhow::ensure!(is_delimited || choices.columns.is_empty(), "--columns is given, but the file names its own");
        source.format = format;
        source.cut_array();
        Ok(source)
    }

    /// Makes lines of an array that is in memory, which spares reading it item by item twice.
    fn cut_array(&mut self) {
        if let (Format::Json(_), Input::Memory(text, _)) = (&self.format, &mut self.input)
            && let Ok(items) = serde_json::from_slice::<Vec<&RawValue>>(text)
        {
            let mut lines = Vec::with_capacity(text.len());
            items.iter().for_each(|item| json::push_line(item.get(), &mut lines));
            (*text, self.format) = (lines, Format::JsonLines("item"));
        }
    }

    /// Its text, if that is in memory.
    pub fn bytes(&self) -> Option<&[u8]> {
        if let Input::Memory(text, _) = &self.input { Some(text) } else { None }
    }

    /// A source that reads another text in the same way.
    pub fn alike(&self, input: Input) -> Self {
        Self {
            input,
            format: self.format.clone(),
            choices: self.choices.clone(),
            zone: self.zone,
            crs: self.crs.clone(),
        }
    }

    /// What a row's number counts: "line" or "item".
    pub fn unit(&self) -> &'static str {
        match self.format {
            Format::Delimited(_) => "line",
            Format::JsonLines(unit) => unit,
            Format::Json(_) => "item",
        }
    }

    /// Reads the whole file, with a progress bar if there is a terminal. `work` runs on all cores, and `take` gets its
    /// results in the file's order.
    pub fn read<T: Send>(
        &self,
        doing: &'static str,
        work: impl Fn(&Block) -> Result<T> + Sync,
        take: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let (bar, before) = match &self.input {
            Input::File(file, _) => {
                let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
                let bar = ProgressBar::new(file.metadata()?.len()).with_style(style).with_message(doing);
                (bar.with_finish(ProgressFinish::AndClear), 0)
            }
            Input::Memory(_, before) => (ProgressBar::hidden(), *before),
        };
        let text = self.text(&bar)?;
        let cut = |emit: Emit| match &self.format {
            Format::Delimited(dialect) => blocks::cut(text, before, |text| dialect.whole_rows(text), emit),
            Format::JsonLines(_) => blocks::cut(text, before, blocks::whole_lines, emit),
            Format::Json(path) => {
                let since_row = std::cell::Cell::new(0);
                let text = BufReader::new(Bounded { inner: text, since_row: &since_row });
                if let Some(srid) = documents::cut_document(text, path, || since_row.set(0), emit)? {
                    _ = self.crs.set(srid);
                }
                Ok(())
            }
        };
        blocks::in_parallel(cut, work, take)
    }

    /// Visits a block's rows. In JSON, whose objects name their own columns, those start with the `known` ones.
    pub fn rows(&self, block: &Block, known: &[String], visit: Visit) -> Result<()> {
        let visit: Visit = &mut |row| check_width(row.names.len()).and_then(|()| visit(row));
        match &self.format {
            Format::Delimited(dialect) => dialect.read(block, visit),
            Format::JsonLines(_) => json::read(block, b'\n', known, &self.choices, visit),
            Format::Json(_) => json::read(block, json::ITEM_END, known, &self.choices, visit),
        }
    }

    /// Visits a block's rows, each with just the columns that it has itself.
    pub fn single_rows(&self, block: &Block, visit: Visit) -> Result<()> {
        let visit: Visit = &mut |row| check_width(row.names.len()).and_then(|()| visit(row));
        match &self.format {
            Format::Delimited(dialect) => dialect.read(block, visit),
            Format::JsonLines(_) => json::read_singly(block, b'\n', &self.choices, visit),
            Format::Json(_) => json::read_singly(block, json::ITEM_END, &self.choices, visit),
        }
    }

    /// The text from its start.
    fn text(&self, bar: &ProgressBar) -> Result<Box<dyn Read + '_>> {
        Ok(match &self.input {
            Input::File(file, encoding) => {
                (&*file).rewind()?;
                Box::new(decoded(bar.wrap_read(file), *encoding)?)
            }
            Input::Memory(text, _) => Box::new(&text[..]),
        })
    }
}

/// Bytes that may be gzipped, as UTF-8 with line feeds.
pub fn decoded<'a>(bytes: impl Read + 'a, encoding: Option<&'static Encoding>) -> io::Result<impl Read + 'a> {
    let mut bytes = BufReader::with_capacity(1 << 16, bytes);
    let is_gzip = bytes.fill_buf()?.starts_with(&[0x1f, 0x8b]);
    let bytes: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(bytes)) } else { Box::new(bytes) };
    let mut decoder = DecodeReaderBytesBuilder::new();
    decoder
        .encoding(encoding.filter(|encoding| *encoding != UTF_8))
        .bom_override(true)
        .utf8_passthru(true)
        .strip_bom(true);
    Ok(LineFeeds { inner: decoder.build(bytes), after_return: false })
}

pub fn check_width(columns: usize) -> Result<()> {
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
