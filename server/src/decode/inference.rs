//! Settles, from the survey, how each column of the file is spelt and what type it has.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use stardb_storage::Type;

use super::reading::{Coordinate, Reading};
use super::source::{Format, Source};
use super::survey::{Column, Numbers};
use crate::load_formats::{DateOrder, DecimalMark};
use crate::options::Choices;

/// Columns with these words stay text.
const CODE_WORDS: [&str; 12] = [
    "zip",
    "zipcode",
    "postcode",
    "postal",
    "postalcode",
    "plz",
    "phone",
    "telephone",
    "fips",
    "geoid",
    "isbn",
    "version",
];
/// Columns with these words are numbers only if they are plain integers.
pub const ID_WORDS: [&str; 5] = ["id", "key", "code", "serial", "sku"];

pub struct Inference<'a> {
    pub columns: &'a [Column],
    pub options: &'a Choices,
    /// The SRID that the file says its shapes are in.
    pub crs: Option<i32>,
    /// The file's separator, if it has one.
    pub separator: Option<u8>,
    /// Whether the columns are those of a message, whose only cells show less than a file's many do.
    pub is_one_row: bool,
}

impl<'a> Inference<'a> {
    pub fn new(source: &'a Source, columns: &'a [Column]) -> Self {
        let separator = if let Format::Delimited(dialect) = &source.format { Some(dialect.separator) } else { None };
        Self { columns, options: &source.choices, crs: source.crs.get().copied(), separator, is_one_row: false }
    }

    pub fn position(&self, given: &str) -> Result<usize> {
        let names = || self.columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ");
        let found = self.columns.iter().position(|column| column.is_called(given));
        found.with_context(|| format!("the file has no column {given:?}. It has {}", names()))
    }

    /// How many columns are numbers with one mark and not with the other.
    fn votes(&self, mark: DecimalMark) -> usize {
        let this_mark = mark as usize;
        let other = 1 - mark as usize;
        let votes = |column: &&Column| {
            column.numbers[this_mark].count == column.filled && column.numbers[other].count < column.filled
        };
        self.columns.iter().filter(votes).count()
    }

    pub fn mark(&self, position: usize) -> Result<DecimalMark> {
        let column = &self.columns[position];
        let example = match (column.numbers[0].count.cmp(&column.numbers[1].count), &column.ambiguous_number) {
            (std::cmp::Ordering::Less, _) => return Ok(DecimalMark::Comma),
            (std::cmp::Ordering::Equal, Some(example)) => example,
            _ => return Ok(DecimalMark::Point),
        };
        Ok(match (self.options.decimal, DecimalMark::ALL.map(|mark| self.votes(mark) > 0), self.separator) {
            (Some(mark), ..) => mark,
            (_, [true, false], _) | (_, [true, true] | [false, false], None | Some(b',')) => DecimalMark::Point,
            (_, [false, true], _) => DecimalMark::Comma,
            (_, [false, false], Some(b'\t' | b'|')) if !example.contains(',') => DecimalMark::Point,
            _ => bail!(
                "column {} has numbers such as {example}, and the file does not show whether that is a decimal mark. \
                 Give --decimal point or --decimal comma",
                column.name
            ),
        })
    }

    pub fn numbers(&self, position: usize) -> Result<(&Numbers, DecimalMark)> {
        self.mark(position).map(|mark| (&self.columns[position].numbers[mark as usize], mark))
    }

    pub fn order(&self, position: usize) -> Result<DateOrder> {
        let column = &self.columns[position];
        let (short, [firsts, lasts]) = column.short_dates;
        let dated = || self.columns.iter().filter(|other| other.is_mostly(other.dates[0].max(other.dates[1])));
        let elsewhere = [0, 1].map(|order| dated().any(|other| other.dates_only[order] > 0));
        Ok(match (self.options.date_order, column.dates_only.map(|count| count > 0), &column.ambiguous_date) {
            (Some(order), ..) => order,
            _ if column.is_mostly(short) && lasts.count_ones() > firsts.count_ones() => bail!(
                "the dates in column {} seem to start with a year of two digits. Write it with four, or give --date-order if the year is last",
                column.name
            ),
            (_, [true, true], _) => bail!(
                "column {} has {} dates with the month first and {} with the day first. Give --date-order mdy or dmy",
                column.name,
                column.dates_only[0],
                column.dates_only[1]
            ),
            (_, [false, true], _) => DateOrder::Dmy,
            (_, [true, false], _) | (_, _, None) => DateOrder::Mdy,
            _ if elsewhere == [true, false] => DateOrder::Mdy,
            _ if elsewhere == [false, true] => DateOrder::Dmy,
            (_, _, Some(example)) => bail!(
                "column {} has dates such as {example}, and the file does not show whether the month or the day is \
                 first. Give --date-order mdy or --date-order dmy",
                column.name
            ),
        })
    }

    /// How to read a column as times, if `enough` of its cells are.
    pub fn time(&self, position: usize, enough: impl Fn(&Column, u64) -> bool) -> Result<Option<Reading>> {
        let column = &self.columns[position];
        if enough(column, column.dates[0] + column.dates_only[1]) {
            return Ok(Some(Reading::Time(position, self.order(position)?)));
        }
        if !column.named.is_time
            || column.has_word(&ID_WORDS)
            || !column.numbers.iter().any(|seen| enough(column, seen.epochs()))
        {
            return Ok(None);
        }
        let (numbers, mark) = self.numbers(position)?;
        Ok(numbers.epoch_unit().map(|(micros, _)| Reading::Epoch(position, mark, micros)))
    }

    /// A marker such as NA can be a word too. It is NULL in text only if the file also has it among numbers or dates.
    pub fn text(&self, position: usize) -> Reading {
        let is_typed = |column: &&Column| {
            [column.numbers[0].count, column.numbers[1].count, column.dates[0], column.dates[1]]
                .contains(&column.filled)
        };
        let mut markers: BTreeSet<_> =
            self.columns.iter().filter(is_typed).flat_map(|column| &column.markers).copied().collect();
        // Among the codes of countries it is Namibia.
        let column = &self.columns[position];
        if column.is_mostly(column.letter_codes) || column.filled == 0 && column.has_word(&["country", "iso", "cc"]) {
            markers.remove("NA");
        }
        Reading::Text(position, markers)
    }

    /// The type that every cell of a column has, and how to read them.
    pub fn typed(&self, position: usize) -> Result<(Type, Reading)> {
        let column = &self.columns[position];
        let text = (Type::Text, self.text(position));
        let all = |count: u64| count == column.filled;
        if column.filled == 0 || column.has_word(&CODE_WORDS) {
            return Ok(text);
        }
        if let Some(reading) = self.time(position, |_, count| all(count))? {
            let is_date = matches!(reading, Reading::Time(..)) && !column.has_clock;
            return Ok((if is_date { Type::Date } else { Type::Timestamptz }, reading));
        }
        if column.angles > 0 && column.numbers.iter().any(|seen| all(seen.count)) {
            return Ok((Type::Float8, Reading::Degrees(Coordinate::plain(position, self.mark(position)?))));
        } else if column.has_strings {
            return Ok(text);
        }
        if all(column.booleans) || all(column.nested) {
            return Ok((if all(column.nested) { Type::Jsonb } else { Type::Bool }, Reading::Literal(position)));
        }
        if !column.numbers.iter().any(|seen| all(seen.count))
            || column.has_word(&ID_WORDS) && column.numbers[0].fractions > 0
        {
            return Ok(text);
        }
        let (numbers, mark) = self.numbers(position)?;
        // Among decimal points, `1,2` is a list.
        let is_list = mark == DecimalMark::Comma
            && self.options.decimal != Some(mark)
            && self.separator != Some(b';')
            && self.votes(DecimalMark::Point) > 0;
        Ok(match numbers {
            _ if numbers.has_padded || is_list => text,
            Numbers { fractions: 0, overflows: [_, false], .. } => (Type::Int8, Reading::Number(position, mark)),
            Numbers { overflows: [false, _], .. } => (Type::Float8, Reading::Number(position, mark)),
            _ => text,
        })
    }

    /// How to read a column for a type that the destination has already.
    pub fn reading_as(&self, position: usize, data_type: &Type) -> Result<Reading> {
        Ok(match data_type {
            _ if data_type.is_text() => self.text(position),
            Type::Float4 | Type::Float8 | Type::Numeric(..) if self.columns[position].angles > 0 => {
                Reading::Degrees(Coordinate::plain(position, self.mark(position)?))
            }
            _ if data_type.is_spatial() => Reading::Shape(position, None),
            Type::Int2 | Type::Int4 | Type::Int8 | Type::Float4 | Type::Float8 | Type::Numeric(..) => {
                Reading::Number(position, self.mark(position)?)
            }
            Type::Date | Type::Timestamp | Type::Timestamptz => match self.time(position, Column::is_mostly)? {
                Some(reading) => reading,
                None => Reading::Time(position, self.order(position)?),
            },
            _ => Reading::Literal(position),
        })
    }
}
