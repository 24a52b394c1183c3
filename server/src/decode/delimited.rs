//! CSV and similar formats: finding the separator and the header, and reading the rows.

use std::io::{BufRead, Read};

use anyhow::{Context, Result, bail, ensure};
use csv::{ByteRecord, Reader, ReaderBuilder};

use super::blocks::{Block, whole_lines};
use super::numbers::Number;
use super::source::{Cell, NOT_UTF8, Row, Visit};
use crate::load_formats::DecimalMark;

/// In order of preference, since commas are also found inside cells.
const SEPARATORS: [(u8, &str); 4] = [(b'\t', "tabs"), (b';', "semicolons"), (b'|', "bars"), (b',', "commas")];
const SAMPLE_ROWS: usize = 200;
/// A line put after a block. It is a row of its own unless a quote is still open.
const END: &str = "\n\u{1}\n";

#[derive(Clone)]
pub struct Dialect {
    pub separator: u8,
    /// Whether a quote is a letter like any other.
    pub has_plain_quotes: bool,
    has_header: bool,
    /// How many rows that are not blank come before the header.
    pub titles: usize,
    names: Vec<String>,
    /// Whether a space follows every separator of the header, and so is no part of a cell.
    is_spaced: bool,
}

fn reader<R: Read>(text: R, separator: u8, has_plain_quotes: bool) -> Reader<R> {
    ReaderBuilder::new()
        .delimiter(separator)
        .quoting(!has_plain_quotes)
        .has_headers(false)
        .flexible(true)
        .from_reader(text)
}

fn filled(record: &ByteRecord) -> usize {
    record.iter().filter(|cell| !cell.trim_ascii().is_empty()).count()
}

/// Whether a cell is data rather than a column's name, which a year can be.
fn is_data(cell: &[u8]) -> bool {
    let text = String::from_utf8_lossy(cell.trim_ascii());
    DecimalMark::ALL.iter().any(|mark| Number::read(&text, *mark).is_some_and(|number| !number.is_integer))
        || text.len() >= 8 && text.starts_with(|first: char| first.is_ascii_digit()) && text.contains(':')
}

impl Dialect {
    /// `given` has the names of the columns, if the user has said that no row does.
    pub fn of(sample: &[u8], given: &[String]) -> Result<Self> {
        let cut = |separator: u8| {
            let records = reader(sample, separator, false).into_byte_records().flatten();
            let rows: Vec<_> = records.filter(|row| filled(row) > 0).take(SAMPLE_ROWS).collect();
            let as_wide = |width: usize| rows.iter().filter(|row| row.len() == width).count();
            let widths = rows.iter().map(ByteRecord::len).filter(|width| *width > 1);
            let (count, width) = widths.map(|width| (as_wide(width), width)).max().unwrap_or((0, 1));
            let is_table = 2 * rows.iter().filter(|row| row.len() > 1).count() > rows.len();
            if is_table { (count, width, separator, rows) } else { (0, 1, separator, rows) }
        };
        let cuts = SEPARATORS.iter().rev().map(|(separator, _)| cut(*separator));
        let Some((_, width, separator, rows)) = cuts.max_by_key(|(count, ..)| *count) else { bail!("no separator") };
        if !given.is_empty() {
            ensure!(width == given.len(), "--columns names {} columns, and the file has {width}", given.len());
            return Ok(Self {
                separator,
                has_plain_quotes: false,
                has_header: false,
                titles: 0,
                names: given.to_vec(),
                is_spaced: false,
            });
        }
        let is_header = |position: &usize| {
            let row = &rows[*position];
            let next = rows.get(position + 1);
            let has_digits =
                |row: &ByteRecord| row.iter().any(|cell| is_data(cell) || cell.first().is_some_and(u8::is_ascii_digit));
            let is_outdone = next.is_some_and(|next| filled(next) > filled(row) + 1 && !has_digits(next));
            2 * filled(row) > width && !is_outdone || filled(row) + 1 == width && row[0].is_empty()
        };
        let Some(titles) = (0..rows.len()).find(is_header) else { bail!("no row of the file names its columns") };
        let header = &rows[titles];
        let is_whole = |cell: &[u8]| cell.trim_ascii().iter().all(u8::is_ascii_digit);
        if header.iter().any(is_data) || header.iter().all(is_whole) {
            bail!("the file has no header: its first full row holds data. Name the columns with --columns a,b,c");
        }
        let Ok(names) = header.iter().map(|name| str::from_utf8(name).map(|name| name.trim().to_owned())).collect()
        else {
            bail!("the header {NOT_UTF8}");
        };
        let is_spaced = header.len() > 1 && header.iter().skip(1).all(|name| name.starts_with(b" "));
        Ok(Self { separator, has_plain_quotes: false, has_header: true, titles, names, is_spaced })
    }

    /// Settles what quotes mean between tabs, where many programs write them as they are. A cell that opens a quote and does not end
    /// with it goes on into the next line or cell, unless both lines have their full number of cells.
    pub fn weigh_quotes(&mut self, text: impl BufRead) -> Result<()> {
        if self.separator != b'\t' {
            return Ok(());
        }
        let (mut votes, mut is_pending) = (0_i64, false);
        for line in text.split(b'\n') {
            let line = line?;
            if !is_pending && !line.contains(&b'"') || line.is_empty() {
                continue;
            }
            let cells = || line.split(|byte| *byte == b'\t');
            let is_full = cells().count() == self.names.len();
            votes += if std::mem::take(&mut is_pending) { 2 * i64::from(is_full) - 1 } else { 0 };
            let is_open = |cell: &[u8]| cell.starts_with(b"\"") && (cell.len() == 1 || !cell.ends_with(b"\""));
            if cells().any(is_open) {
                votes -= i64::from(!is_full);
                is_pending = is_full;
            }
        }
        self.has_plain_quotes = votes + i64::from(is_pending) > 0;
        Ok(())
    }

    pub fn separators(&self) -> &'static str {
        SEPARATORS.iter().find(|(known, _)| *known == self.separator).map_or("", |(_, name)| name)
    }

    /// The length of the whole rows at the start of some text. A line break in quotes ends no row.
    pub fn whole_rows(&self, text: &[u8]) -> usize {
        if self.has_plain_quotes || memchr::memchr(b'"', text).is_none() {
            return whole_lines(text);
        }
        // With a byte after it, a row that ends the text is told from one that is cut off.
        let mut reader = reader(text.chain(&b"."[..]), self.separator, false);
        let mut record = ByteRecord::new();
        let mut end = 0;
        while reader.read_byte_record(&mut record).is_ok() && reader.position().byte() <= text.len() as u64 {
            end = reader.position().byte() as usize;
        }
        end
    }

    pub fn read(&self, block: &Block, visit: Visit) -> Result<()> {
        // The reader would drop a byte order mark from the very start.
        let mut reader =
            reader(b"\n".chain(&block.text[..]).chain(END.as_bytes()), self.separator, self.has_plain_quotes);
        let mut record = ByteRecord::new();
        let names = &self.names;
        let mut before_rows = if block.before == 0 && self.has_header { self.titles + 1 } else { 0 };
        while reader.read_byte_record(&mut record)? {
            let breaks = memchr::memchr_iter(b'\n', record.as_slice()).count() as u64;
            let line = (block.before + reader.position().line()).saturating_sub(breaks + 2);
            ensure!(
                !record.as_slice().ends_with(END.as_bytes()),
                "line {} opens a quote that is never closed",
                line + 1
            );
            if record.as_slice() == END.trim().as_bytes() || record.iter().all(|cell| cell.trim_ascii().is_empty()) {
                continue;
            }
            if self.is_spaced {
                record.trim();
            }
            if before_rows > 0 {
                before_rows -= 1;
                continue;
            }
            if names.len() > 1 && record.iter().map(<[u8]>::trim_ascii).eq(names.iter().map(String::as_bytes)) {
                continue;
            }
            let text = str::from_utf8(record.as_slice()).unwrap_or_default();
            let mut cells = Vec::with_capacity(record.len());
            for range in (0..record.len()).filter_map(|position| record.range(position)) {
                cells.push(Cell::Plain(text.get(range).with_context(|| format!("line {line} {NOT_UTF8}"))?));
            }
            let is_short = names.iter().skip(cells.len()).any(|name| !name.is_empty());
            let is_long = cells.iter().skip(names.len()).any(|cell| !cell.text().trim().is_empty());
            let error =
                (is_short || is_long).then(|| format!("it has {} cells, and the header {}", cells.len(), names.len()));
            visit(&Row { number: line, names, cells: &cells, error })?;
        }
        Ok(())
    }
}
