//! COPY TO STDOUT: writes rows in a COPY's format.

use bytes::BufMut;
use stardb_syntax::CopyFormat;
use stardb_syntax::copy_format::{Encoding, Header};
use stardb_types::value::{Cells, Locale, Value};
use stardb_types::{OutputColumn, Result};

use super::{BINARY_SIGNATURE, ParquetWriter};

pub struct CopyOut {
    format: CopyFormat,
    pub columns: Vec<OutputColumn>,
    force_quote: Vec<bool>,
    locale: Locale,
}

impl CopyOut {
    pub fn new(format: &CopyFormat, columns: Vec<OutputColumn>, locale: Locale) -> Result<Self> {
        let force_quote = CopyFormat::flags(&format.force_quote, columns.iter().map(|column| column.name.as_str()))?;
        Ok(Self { format: format.clone(), columns, force_quote, locale })
    }

    pub fn is_binary(&self) -> bool {
        self.format.is_binary()
    }

    /// What writes the rows instead of this, if the format is Parquet.
    pub fn parquet_writer(&self) -> Result<Option<ParquetWriter>> {
        let is_parquet = self.format.encoding == Encoding::Parquet;
        is_parquet.then(|| ParquetWriter::new(&self.columns, self.locale)).transpose()
    }

    /// What comes before the rows, which may be nothing.
    pub fn header(&self) -> Vec<u8> {
        match self.format.header {
            _ if self.is_binary() => [BINARY_SIGNATURE.as_slice(), &[0; 8]].concat(),
            Header::Absent => Vec::new(),
            _ => {
                let mut line = String::new();
                for column in &self.columns {
                    write_field(&column.name, false, &self.format, &mut line);
                    line.push(self.format.delimiter.into());
                }
                line.pop();
                (line + "\n").into_bytes()
            }
        }
    }

    /// What comes after the rows, which may be nothing.
    pub fn trailer(&self) -> Vec<u8> {
        if self.is_binary() { vec![0xFF; 2] } else { Vec::new() }
    }

    /// Appends a row to `out`. `line` is room to work in.
    pub fn write_row(&self, cells: &[Cells], row: usize, line: &mut String, out: &mut Vec<u8>) {
        let columns = cells.iter().zip(self.columns.iter().map(|column| &column.data_type));
        let mut value = Value::Null;
        if self.is_binary() {
            out.put_u16(self.columns.len() as u16);
            return columns.for_each(|(cells, data_type)| {
                cells.read(row, &mut value);
                value.write_field(data_type, out);
            });
        }
        line.clear();
        for ((cells, data_type), is_quoted) in columns.zip(&self.force_quote) {
            cells.read(row, &mut value);
            let start = line.len();
            value.write_text(data_type, &self.locale, line);
            if value.is_null() {
                line.push_str(&self.format.null);
            } else if *is_quoted || !is_plain(&line[start..], &self.format) {
                write_field(&line.split_off(start), *is_quoted, &self.format, line);
            }
            line.push(self.format.delimiter.into());
        }
        line.pop();
        line.push('\n');
        out.put_slice(line.as_bytes());
    }
}

/// Whether a text surely needs neither quotes nor escapes.
#[inline]
fn is_plain(text: &str, format: &CopyFormat) -> bool {
    let quote = if format.encoding == Encoding::Text { b'\\' } else { format.quote };
    let is_special = |byte: u8| (byte < b' ') | (byte == b'\\') | (byte == format.delimiter) | (byte == quote);
    !text.bytes().fold(false, |any, byte| any | is_special(byte)) && text != format.null
}

pub(super) fn write_field(text: &str, force_quote: bool, format: &CopyFormat, out: &mut String) {
    let [delimiter, quote, escape] = [format.delimiter, format.quote, format.escape].map(char::from);
    if format.encoding == Encoding::Text {
        for character in text.chars() {
            match character {
                '\u{8}'..='\r' => out.extend(['\\', char::from(b"btnvfr"[character as usize - 8])]),
                _ if character == '\\' || character == delimiter => out.extend(['\\', character]),
                _ => out.push(character),
            }
        }
    } else if force_quote
        || text == format.null
        || text == "\\."
        || text.bytes().any(|byte| [format.delimiter, format.quote, b'\n', b'\r'].contains(&byte))
    {
        out.push(quote);
        let mut start = 0;
        for position in memchr::memchr2_iter(format.quote, format.escape, text.as_bytes()) {
            out.push_str(&text[start..position]);
            out.push(escape);
            start = position;
        }
        out.push_str(&text[start..]);
        out.push(quote);
    } else {
        out.push_str(text);
    }
}
