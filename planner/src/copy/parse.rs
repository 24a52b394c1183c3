//! Parses a chunk of whole records into whole rows.

use arrow::array::{ArrayRef, RecordBatch};
use bytes::Buf;
use stardb_storage::{Column, Relation};
use stardb_syntax::copy_format::{CopyFormat, Header};
use stardb_types::error::excerpt;
use stardb_types::value::{ColumnBuilder, Locale, Value};
use stardb_types::{Code, Error, Result};

use super::parquet::ParquetColumn;
use super::records::{Field, Records};
use crate::write::Target;

const OTHER_DELIMITERS: [char; 4] = [',', ';', '\t', '|'];

pub(super) struct ChunkParser {
    pub rows_at_once: usize,
    pub target: Target,
    pub positions: Vec<usize>,
    pub format: CopyFormat,
    pub force_not_null: Vec<bool>,
    pub force_null: Vec<bool>,
    pub locale: Locale,
}

/// The order in which the fields of plain records are parsed.
#[derive(Clone, Copy, PartialEq)]
enum FieldOrder {
    Columns,
    Rows,
}

pub(super) enum ParsedRows {
    Whole(RecordBatch),
    /// Only the given columns, because adding the defaults to all rows at once would take too much memory, or must
    /// wait for the earlier chunks.
    Given(Vec<ArrayRef>),
}

pub(super) struct Parsed {
    pub rows: ParsedRows,
    /// For each row, the number of the chunk's lines before it.
    pub row_lines: Vec<usize>,
    pub lines: usize,
    /// Whether the chunk has the marker that ends the data.
    pub is_last: bool,
}

pub(super) struct ParseError {
    pub error: Error,
    /// The number of the chunk's lines before the failing one.
    pub line: usize,
    /// What follows the line number in the error's context.
    pub context_suffix: String,
}

impl ParseError {
    fn at(line: usize) -> impl Fn(Error) -> Self {
        move |error| Self {
            context_suffix: error.context.as_ref().map(|context| format!(", {context}")).unwrap_or_default(),
            error,
            line,
        }
    }
}

pub(super) fn data_after_end() -> Error {
    Code::BadCopyFileFormat.error("there is data after the end-of-copy marker")
}

impl ChunkParser {
    pub fn columns(&self) -> impl Iterator<Item = &Column> {
        self.positions.iter().map(|position| &self.target.columns()[*position])
    }

    /// Parses by columns, which is quicker. After an error it parses again by rows, to report the first error.
    pub fn parse(&self, chunk: &[u8], is_first: bool) -> Result<Parsed, ParseError> {
        self.parse_by(FieldOrder::Columns, chunk, is_first)
            .or_else(|_| self.parse_by(FieldOrder::Rows, chunk, is_first))
    }

    fn parse_by(&self, order: FieldOrder, chunk: &[u8], is_first: bool) -> Result<Parsed, ParseError> {
        let expected = memchr::memchr_iter(b'\n', chunk).count().min(chunk.len() / self.positions.len().max(1));
        let mut builders: Vec<_> =
            self.columns().map(|column| ColumnBuilder::new(&column.data_type, expected)).collect();
        let mut row_lines = Vec::with_capacity(expected);
        let (lines, is_last) = match self.format.is_binary() {
            true => self.parse_binary(chunk, &mut builders, &mut row_lines)?,
            false => self.parse_text(order, chunk, is_first, &mut builders, &mut row_lines)?,
        };
        self.parsed(builders.into_iter().map(ColumnBuilder::finish).collect(), row_lines, lines, is_last)
    }

    /// Converts some rows of a Parquet file, each of which counts as a line.
    pub fn convert(&self, columns: &[ParquetColumn], arrays: &[ArrayRef]) -> Result<Parsed, ParseError> {
        let converted = columns.iter().zip(arrays).map(|(column, array)| {
            let context_suffix = format!(", column {}", column.to.name);
            column.convert(array, &self.locale).map_err(|(error, line)| ParseError { error, line, context_suffix })
        });
        let count = arrays.first().map_or(0, |array| array.len());
        self.parsed(converted.collect::<Result<_, _>>()?, Vec::from_iter(0..count), count, false)
    }

    fn parsed(
        &self,
        columns: Vec<ArrayRef>,
        row_lines: Vec<usize>,
        lines: usize,
        is_last: bool,
    ) -> Result<Parsed, ParseError> {
        let is_few = row_lines.len() <= self.rows_at_once && !self.target.draws_values(&self.positions);
        let rows =
            if is_few { ParsedRows::Whole(self.complete(&columns, &row_lines)?) } else { ParsedRows::Given(columns) };
        Ok(Parsed { rows, row_lines, lines, is_last })
    }

    pub fn complete(&self, columns: &[ArrayRef], row_lines: &[usize]) -> Result<RecordBatch, ParseError> {
        let rows = self.target.complete(&self.positions, columns, row_lines.len());
        rows.map_err(|error| self.locate(error, columns, row_lines))
    }

    /// Finds the first row that a batch's error is about, by completing ever shorter batches.
    fn locate(&self, mut error: Error, columns: &[ArrayRef], row_lines: &[usize]) -> ParseError {
        let mut good = 0;
        let mut bad = row_lines.len();
        while bad - good > 1 {
            let middle = good.midpoint(bad);
            let part: Vec<_> = columns.iter().map(|array| array.slice(good, middle - good)).collect();
            match self.target.complete(&self.positions, &part, middle - good) {
                Ok(_) => good = middle,
                Err(earlier) => {
                    error = earlier;
                    bad = middle;
                }
            }
        }
        let mut failure = ParseError::at(row_lines.get(good).copied().unwrap_or(0))(error);
        let values =
            self.columns().zip(columns).filter(|(_, array)| good < array.len()).map(|(column, array)| match Value::at(
                array, good,
            ) {
                Value::Null => "null".to_owned(),
                value => excerpt(&value.to_text(&column.data_type, &self.locale)),
            });
        failure.error =
            failure.error.detail(format_args!("Failing row contains ({}).", values.collect::<Vec<_>>().join(", ")));
        failure
    }

    fn parse_text(
        &self,
        order: FieldOrder,
        chunk: &[u8],
        is_first: bool,
        builders: &mut [ColumnBuilder],
        row_lines: &mut Vec<usize>,
    ) -> Result<(usize, bool), ParseError> {
        let text = Value::utf8(chunk).map_err(|error| {
            let line = chunk.split(|byte| *byte == b'\n').position(|line| Value::utf8(line).is_err()).unwrap_or(0);
            ParseError::at(line)(error.hint("Convert the file to UTF-8."))
        })?;
        let text = text.strip_prefix('\u{FEFF}').filter(|_| is_first).unwrap_or(text);
        let mut records = Records::new(text, &self.format);
        let mut fields = Vec::new();
        let mut header = if is_first { self.format.header } else { Header::Absent };
        let mut is_last = false;
        // A spreadsheet saves an empty row as bare delimiters. A table may mean that as NULLs, but
        // such a row is no event.
        let is_stream = matches!(self.target.relation, Relation::Stream(_));
        loop {
            let line = records.lines;
            if order == FieldOrder::Columns
                && header == Header::Absent
                && !is_last
                && records.read_plain(builders.len()) > 0
            {
                self.push_plain(&records, builders).map_err(ParseError::at(line))?;
                row_lines.extend(line..records.lines);
                continue;
            }
            if !records.read(&mut fields).map_err(ParseError::at(line))? {
                return Ok((records.lines, is_last));
            }
            let is_blank =
                fields[0].raw.trim_ascii().is_empty() && fields[1..].iter().all(|field| field.raw.is_empty());
            match fields.as_slice() {
                [_] if is_blank && (builders.len() > 1 || is_last) => continue,
                [_, _, ..] if is_blank && is_stream => continue,
                _ if is_last => return Err(ParseError::at(line)(data_after_end())),
                [only] if only.raw == "\\." => is_last = true,
                _ if header != Header::Absent => self
                    .check_header(std::mem::replace(&mut header, Header::Absent), &fields)
                    .map_err(ParseError::at(line))?,
                _ if fields.len() != builders.len() => return Err(self.wrong_count(&fields, line)),
                _ => {
                    for (index, (field, builder)) in fields.iter().zip(builders.iter_mut()).enumerate() {
                        self.push(index, field, builder)
                            .map_err(|error| self.bad_value(error, index, &fields, line))?;
                    }
                    row_lines.push(line);
                }
            }
        }
    }

    fn push_plain(&self, records: &Records, builders: &mut [ColumnBuilder]) -> Result<()> {
        for (index, builder) in builders.iter_mut().enumerate() {
            let null =
                Some(self.format.null.as_str()).filter(|_| !self.force_not_null[index] || self.force_null[index]);
            for text in records.plain_fields(index) {
                if Some(text) == null { builder.push(&Value::Null) } else { builder.push_text(text, &self.locale) }?;
            }
        }
        Ok(())
    }

    #[inline]
    fn push(&self, index: usize, field: &Field, builder: &mut ColumnBuilder) -> Result<()> {
        let null = self.format.null.as_str();
        if field.raw == null && !self.force_not_null[index] || self.force_null[index] && field.text == null {
            builder.push(&Value::Null)
        } else {
            builder.push_text(&field.text, &self.locale)
        }
    }

    fn check_header(&self, header: Header, fields: &[Field]) -> Result<()> {
        let matches = fields.iter().map(|field| &*field.text).eq(self.columns().map(|column| column.name.as_str()));
        if header == Header::Matching && !matches {
            let names: Vec<_> = self.columns().map(|column| column.name.as_str()).collect();
            return Err(Code::BadCopyFileFormat
                .error("the header does not match the columns")
                .detail(format_args!("Expected {}.", names.join(", "))));
        }
        Ok(())
    }

    fn bad_value(&self, mut error: Error, index: usize, fields: &[Field], line: usize) -> ParseError {
        let name = &self.target.columns()[self.positions[index]].name;
        let value = &fields[index].text;
        if line < 10 && !fields.iter().any(|field| field.text.starts_with(|first: char| first.is_ascii_digit())) {
            error = error.hint("If this line names the columns, add HEADER, and remove any title above it.");
        } else if error.code == Code::InvalidTextRepresentation
            && value.replace([',', ' '], "").parse::<f64>().is_ok()
            && value.contains([',', ' '])
        {
            error = error.hint("A number takes a decimal point, and no separator between thousands.");
        }
        ParseError { error, line, context_suffix: format!(", column {name}: \"{}\"", excerpt(value)) }
    }

    fn wrong_count(&self, fields: &[Field], line: usize) -> ParseError {
        let record = fields
            .iter()
            .map(|field| field.raw)
            .collect::<Vec<_>>()
            .join(&char::from(self.format.delimiter).to_string());
        let error = Code::BadCopyFileFormat.error(match self.columns().nth(fields.len()) {
            Some(column) => format!("missing data for column \"{}\"", column.name),
            None => "extra data after last expected column".to_owned(),
        });
        let fits = |other: &char| {
            *other != char::from(self.format.delimiter) && record.matches(*other).count() + 1 >= self.positions.len()
        };
        let error = match OTHER_DELIMITERS.into_iter().find(fits) {
            Some(other) => {
                error.hint(format_args!("The line looks separated by {other:?}: give FORMAT csv and that DELIMITER."))
            }
            None => {
                error.detail(format_args!("The line has {} fields for {} columns.", fields.len(), self.positions.len()))
            }
        };
        ParseError { error, line, context_suffix: format!(": \"{}\"", excerpt(&record)) }
    }

    fn parse_binary(
        &self,
        mut chunk: &[u8],
        builders: &mut [ColumnBuilder],
        row_lines: &mut Vec<usize>,
    ) -> Result<(usize, bool), ParseError> {
        while !chunk.is_empty() {
            let line = row_lines.len();
            match chunk.try_get_i16().map_err(|error| ParseError::at(line)(error.into()))? {
                -1 if chunk.is_empty() => return Ok((line, true)),
                -1 => return Err(ParseError::at(line)(data_after_end())),
                count if count as usize == builders.len() => row_lines.push(line),
                count => {
                    let message = format!("row field count is {count}, expected {}", builders.len());
                    return Err(ParseError::at(line)(Code::BadCopyFileFormat.error(message)));
                }
            }
            for (column, builder) in self.columns().zip(builders.iter_mut()) {
                let pushed = Value::read_field(&mut chunk, &column.data_type).and_then(|value| builder.push(&value));
                pushed.map_err(|error| ParseError {
                    error,
                    line,
                    context_suffix: format!(", column {}", column.name),
                })?;
            }
        }
        Ok((row_lines.len(), false))
    }
}
