//! COPY TO STDOUT: writes rows in a COPY's format.

use arrow::array::RecordBatch;
use bytes::BufMut;
use stardb_syntax::CopyFormat;
use stardb_syntax::copy_format::{Encoding, Header};
use stardb_types::value::{Locale, Value};
use stardb_types::{OutputColumn, Result};

use super::BINARY_SIGNATURE;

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

    /// What comes before the rows, which may be nothing.
    pub fn header(&self) -> Vec<u8> {
        match self.format.header {
            _ if self.is_binary() => [BINARY_SIGNATURE.as_slice(), &[0; 8]].concat(),
            Header::Absent => Vec::new(),
            _ => self.line(self.columns.iter().map(|column| Some((column.name.clone(), false)))),
        }
    }

    /// What comes after the rows, which may be nothing.
    pub fn trailer(&self) -> Vec<u8> {
        if self.is_binary() { vec![0xFF; 2] } else { Vec::new() }
    }

    pub fn row(&self, batch: &RecordBatch, row: usize) -> Vec<u8> {
        let values =
            batch.columns().iter().zip(&self.columns).map(|(array, column)| (Value::at(array, row), &column.data_type));
        if self.is_binary() {
            let mut out = Vec::new();
            out.put_u16(self.columns.len() as u16);
            values.for_each(|(value, data_type)| value.write_field(data_type, &mut out));
            return out;
        }
        let texts = values.map(|(value, data_type)| (!value.is_null()).then(|| value.to_text(data_type, &self.locale)));
        self.line(texts.zip(&self.force_quote).map(|(text, quoted)| Some((text?, *quoted))))
    }

    fn line(&self, fields: impl Iterator<Item = Option<(String, bool)>>) -> Vec<u8> {
        let mut out = String::new();
        for field in fields {
            match field {
                Some((text, quoted)) => write_field(&text, quoted, &self.format, &mut out),
                None => out.push_str(&self.format.null),
            }
            out.push(self.format.delimiter.into());
        }
        out.pop();
        out.push('\n');
        out.into_bytes()
    }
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
    } else if force_quote || text == format.null || text == "\\." || text.contains([delimiter, quote, '\n', '\r']) {
        out.push(quote);
        for character in text.chars() {
            if character == quote || character == escape {
                out.push(escape);
            }
            out.push(character);
        }
        out.push(quote);
    } else {
        out.push_str(text);
    }
}
