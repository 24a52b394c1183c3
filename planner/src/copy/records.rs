//! Splits text and CSV into records and fields. A record ends with LF, CRLF or CR.

use std::borrow::Cow;

use stardb_syntax::copy_format::{CopyFormat, Encoding};
use stardb_types::value::Value;
use stardb_types::{Code, Result};

/// This many records are parsed a column at a time, while their text is in the processor's cache.
const PLAIN_RECORDS: usize = 256;

/// Finds where the whole records of a growing buffer end, looking at each byte once.
#[derive(Default)]
pub(super) struct RecordSplitter {
    scanned: usize,
    quoted: bool,
    /// The end of the last whole record.
    pub end: usize,
}

impl RecordSplitter {
    pub fn scan(&mut self, buffer: &[u8], format: &CopyFormat) {
        // The last byte waits for the next, which may complete a CRLF or an escape.
        while self.scanned + 1 < buffer.len() {
            let rest = &buffer[self.scanned..buffer.len() - 1];
            let escape = if self.quoted { format.escape } else { format.special() };
            let plain = memchr::memchr2(format.special(), escape, rest).unwrap_or(rest.len());
            if !self.quoted
                && let Some(last) = memchr::memrchr2(b'\n', b'\r', &rest[..plain])
            {
                let at = self.scanned + last;
                self.end = at + if buffer[at..].starts_with(b"\r\n") { 2 } else { 1 };
            }
            self.scanned += plain;
            if let Some(&byte) = rest.get(plain) {
                let next = buffer[self.scanned + 1];
                let escapes = format.encoding == Encoding::Text
                    || self.quoted && byte == format.escape && [format.escape, format.quote].contains(&next);
                self.quoted ^= !escapes && byte == format.quote;
                self.scanned += 1 + usize::from(escapes);
            }
        }
    }

    /// Forgets the whole records, which have been taken off the buffer.
    pub fn take(&mut self) {
        self.scanned = self.scanned.saturating_sub(self.end);
        self.end = 0;
    }
}

pub(super) struct Field<'a> {
    pub text: Cow<'a, str>,
    /// The field as it was written.
    pub raw: &'a str,
}

pub(super) struct Records<'a> {
    text: &'a str,
    format: &'a CopyFormat,
    position: usize,
    /// The line ends passed so far.
    pub lines: usize,
    /// The positions of the bytes that may end or change a field, and how many of them have been passed.
    marks: Vec<u32>,
    passed: usize,
    /// For each of the plain records at hand, where it starts and which mark ends its first field.
    plain: Vec<(usize, usize)>,
}

impl<'a> Records<'a> {
    pub fn new(text: &'a str, format: &'a CopyFormat) -> Self {
        let delimiter = format.delimiter;
        let special = format.special();
        let mut marks = Vec::with_capacity(text.len() / 8);
        for block in (0..text.len()).step_by(64) {
            let mut mask = stardb_storage::text::byte_mask(&text.as_bytes()[block..], |byte| {
                (byte == delimiter) | (byte == special) | (byte == b'\n') | (byte == b'\r')
            });
            marks.extend((0..mask.count_ones()).map(|_| {
                let offset = mask.trailing_zeros();
                mask &= mask - 1;
                block as u32 + offset
            }));
        }
        Self { text, format, position: 0, lines: 0, marks, passed: 0, plain: Vec::new() }
    }

    /// The position of the first marked byte at or after `from`. `from` must not decrease from one call to the next.
    #[inline]
    fn next_mark(&mut self, from: usize) -> usize {
        while self.marks.get(self.passed).is_some_and(|mark| (*mark as usize) < from) {
            self.passed += 1;
        }
        self.marks.get(self.passed).map_or(self.text.len(), |mark| *mark as usize)
    }

    /// Passes over the next records while they are plain, and says how many were. A plain record is a line of exactly
    /// `fields` fields, two or more, with no quote or escape, and with something in a field after the first.
    pub fn read_plain(&mut self, fields: usize) -> usize {
        let bytes = self.text.as_bytes();
        let delimiter = self.format.delimiter;
        self.next_mark(self.position);
        self.plain.clear();
        while self.plain.len() < PLAIN_RECORDS
            && let Some([inner @ .., end]) = self.marks.get(self.passed..self.passed + fields)
            && let (Some(first), end) = (inner.first(), *end as usize)
            && inner.iter().all(|mark| bytes[*mark as usize] == delimiter)
            && matches!(bytes[end], b'\n' | b'\r')
            && end - *first as usize > inner.len()
        {
            let is_crlf = usize::from(bytes[end..].starts_with(b"\r\n"));
            self.plain.push((self.position, self.passed));
            self.position = end + 1 + is_crlf;
            self.passed += fields + is_crlf;
        }
        self.lines += self.plain.len();
        self.plain.len()
    }

    /// One field of each record that [`Self::read_plain`] has last passed over.
    #[inline]
    pub fn plain_fields(&self, field: usize) -> impl Iterator<Item = &'a str> {
        self.plain.iter().map(move |(start, mark)| {
            let start = if field == 0 { *start } else { self.marks[mark + field - 1] as usize + 1 };
            &self.text[start..self.marks[mark + field] as usize]
        })
    }

    /// Reads the next record into `fields`, and says whether there was one.
    #[inline]
    pub fn read(&mut self, fields: &mut Vec<Field<'a>>) -> Result<bool> {
        fields.clear();
        let bytes = self.text.as_bytes();
        if self.position >= bytes.len() {
            return Ok(false);
        }
        loop {
            let start = self.position;
            self.position = self.next_mark(start);
            let text = match bytes.get(self.position) {
                Some(byte) if *byte == self.format.special() && self.format.encoding == Encoding::Csv => {
                    self.unquote(start)?
                }
                Some(byte) if *byte == self.format.special() => self.unescape(start)?,
                _ => Cow::Borrowed(&self.text[start..self.position]),
            };
            fields.push(Field { text, raw: &self.text[start..self.position] });
            self.position += 1;
            if bytes.get(self.position - 1) != Some(&self.format.delimiter) {
                self.position += usize::from(bytes[self.position - 1..].starts_with(b"\r\n"));
                self.lines += 1;
                return Ok(true);
            }
        }
    }

    fn unquote(&mut self, start: usize) -> Result<Cow<'a, str>> {
        let bytes = self.text.as_bytes();
        let CopyFormat { quote, escape, .. } = self.format;
        let mut value = Cow::Borrowed(&self.text[start..self.position]);
        while bytes.get(self.position) == Some(quote) {
            let mut from = self.position + 1;
            let mut at = self.position + 1;
            loop {
                let Some(offset) = memchr::memchr2(*quote, *escape, &bytes[at..]) else {
                    return Err(Code::BadCopyFileFormat.error("unterminated CSV quoted field"));
                };
                at += offset;
                if bytes[at] == *escape && bytes.get(at + 1).is_some_and(|next| next == quote || next == escape) {
                    value += &self.text[from..at];
                    from = at + 1;
                    at += 2;
                } else if bytes[at] == *quote {
                    break;
                } else {
                    at += 1;
                }
            }
            value += &self.text[from..at];
            self.lines += memchr::memchr_iter(b'\n', &bytes[self.position..at]).count();
            self.position = self.next_mark(at + 1);
            value += &self.text[at + 1..self.position];
        }
        Ok(value)
    }

    fn unescape(&mut self, start: usize) -> Result<Cow<'a, str>> {
        let bytes = self.text.as_bytes();
        let mut value = bytes[start..self.position].to_vec();
        while bytes.get(self.position) == Some(&b'\\') {
            let number = |skip: usize, most: usize, radix: u32| {
                let digits = bytes[self.position + 1..]
                    .iter()
                    .skip(skip)
                    .take(most)
                    .map_while(|byte| char::from(*byte).to_digit(radix));
                digits.fold((0, skip), |(sum, length), digit| (sum * radix + digit, length + 1))
            };
            let (byte, length) = match &bytes[self.position + 1..] {
                [] => (u32::from(b'\\'), 0),
                [b'0'..=b'7', ..] => number(0, 3, 8),
                [b'x', digit, ..] if digit.is_ascii_hexdigit() => number(1, 2, 16),
                [letter, ..] => (
                    b"btnvfr"
                        .iter()
                        .position(|known| known == letter)
                        .map_or(u32::from(*letter), |index| index as u32 + 8),
                    1,
                ),
            };
            value.push(byte as u8);
            let from = self.position + 1 + length;
            self.position = self.next_mark(from);
            value.extend(&bytes[from..self.position]);
        }
        Ok(Value::utf8(&value)?.to_owned().into())
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use stardb_syntax::CopyOption;

    use super::super::output;
    use super::*;

    #[test]
    fn plain_records_have_the_fields_that_reading_each_gives() {
        let mut random = StdRng::seed_from_u64(6);
        let mut plain = 0;
        let csv = CopyOption { name: "format".into(), values: vec!["csv".into()] };
        for format in [vec![], vec![csv]].map(|options| CopyFormat::new(options).unwrap()) {
            let delimiter = char::from(format.delimiter).to_string();
            for _ in 0..500 {
                let count = random.random_range(1..5);
                let mut text = String::new();
                for _ in 0..random.random_range(0..400) {
                    let length = if random.random_ratio(1, 20) { random.random_range(1..6) } else { count };
                    let fields = ["a", "é", "12.5", "a longer one", "", "", " ", "\"x,\n\"", "\\N"];
                    let fields: Vec<_> = (0..length).map(|_| *fields.choose(&mut random).unwrap()).collect();
                    text += &(fields.join(&delimiter) + ["\n", "\r\n", "\r"].choose(&mut random).unwrap());
                }
                text.truncate(text.len().saturating_sub(random.random_range(0..2)));
                let mut fast = Records::new(&text, &format);
                let mut naive = Records::new(&text, &format);
                let mut fields = Vec::new();
                let mut expected = Vec::new();
                loop {
                    for row in 0..fast.read_plain(count) {
                        assert!(
                            naive.read(&mut expected).unwrap()
                                && expected[1..].iter().any(|field| !field.raw.is_empty())
                        );
                        let found = (0..count).map(|field| fast.plain_fields(field).nth(row).unwrap());
                        assert!(found.eq(expected.iter().map(|field| &*field.text)), "{text:?}");
                        plain += 1;
                    }
                    let has_more = fast.read(&mut fields).unwrap();
                    assert_eq!((has_more, fast.lines), (naive.read(&mut expected).unwrap(), naive.lines));
                    assert!(fields.iter().map(|field| field.raw).eq(expected.iter().map(|field| field.raw)));
                    if !has_more {
                        break;
                    }
                }
            }
        }
        assert!(plain > 10_000);
    }

    /// Whatever is written, however it is cut on the way, is read back.
    #[test]
    fn fields_survive_writing_cutting_and_reading() {
        let mut random = StdRng::seed_from_u64(4);
        for options in [vec![], vec![("format", "csv")], vec![("format", "csv"), ("escape", "\\"), ("delimiter", ";")]]
        {
            let options =
                options.into_iter().map(|(name, value)| CopyOption { name: name.into(), values: vec![value.into()] });
            let format = CopyFormat::new(options.collect()).unwrap();
            for _ in 0..300 {
                let mut text = || {
                    (0..random.random_range(0..30))
                        .map(|_| *['a', 'b', 'é', ',', ';', '"', '\\', '\n', '\r', '\t'].choose(&mut random).unwrap())
                        .collect()
                };
                let rows: Vec<[String; 3]> = (0..20).map(|_| [text(), text(), text()]).collect();
                let mut written = String::new();
                for row in &rows {
                    for (field, after) in row.iter().zip([format.delimiter, format.delimiter, 0]) {
                        output::write_field(field, false, &format, &mut written);
                        written.extend((after != 0).then_some(char::from(after)));
                    }
                    written += ["\n", "\r\n", "\r"].choose(&mut random).unwrap();
                }
                let mut cutter = RecordSplitter::default();
                let mut buffer = Vec::new();
                let mut chunks = Vec::new();
                for piece in written.as_bytes().chunks(random.random_range(1..200)) {
                    buffer.extend(piece);
                    cutter.scan(&buffer, &format);
                    chunks.push(buffer.drain(..cutter.end).collect());
                    cutter.take();
                }
                let mut read = Vec::new();
                for chunk in chunks.into_iter().chain([buffer]) {
                    let mut records = Records::new(str::from_utf8(&chunk).unwrap(), &format);
                    let mut fields = Vec::new();
                    while records.read(&mut fields).unwrap() {
                        read.push(fields.iter().map(|field| field.text.to_string()).collect::<Vec<_>>());
                    }
                }
                assert_eq!(read, rows);
            }
        }
    }
}
