//! The first reading of a file: what the cells of each column could be.

use std::collections::BTreeSet;

use anyhow::Result;
use geo::CoordsIter;
use heck::ToSnakeCase;
use stardb_storage::Type;
use stardb_storage::space::{Shape, WGS84, on_globe};
use stardb_types::value::{Locale, Value, Zone};

use super::json::GEOMETRY;
use super::numbers::Number;
use super::source::{Cell, Source};
use super::times::{self, DAY};
use crate::load_formats::{DateOrder, DecimalMark};

pub(super) const NULL_MARKERS: [&str; 9] = ["NA", "N/A", "n/a", "#N/A", "NULL", "null", "NaN", "None", "\\N"];
const TIME_WORDS: [&str; 12] =
    ["time", "timestamp", "ts", "date", "datetime", "epoch", "updated", "created", "modified", "at", "day", "unix"];
/// A column is no longer tried as times or shapes once this many more of its cells have failed than passed.
const MAX_EXCESS_FAILURES: u64 = 200;
/// Leaves room in a name's 63 bytes for a number that tells it from equal names.
const NAME_BYTES: usize = 58;

/// The cells of a column that are numbers with one decimal mark.
#[derive(Default)]
pub(super) struct Numbers {
    pub count: u64,
    pub fractions: u64,
    pub has_padded: bool,
    /// Whether an integer is too long for a float8, and whether for an int8.
    pub overflows: [bool; 2],
    pub range: Option<(f64, f64)>,
    /// How many are beyond 90, and beyond 360, on either side.
    pub beyond: [u64; 2],
    /// How many would be instants in a likely unit since 1970.
    pub epochs: u64,
    pub epoch_unit: Option<(f64, &'static str)>,
}

#[derive(Default)]
pub(super) struct Column {
    pub header: String,
    pub name: String,
    /// How many cells are neither empty nor a marker of NULL.
    pub filled: u64,
    pub markers: BTreeSet<&'static str>,
    pub words: u64,
    /// Whether a cell is a JSON string.
    pub has_strings: bool,
    pub booleans: u64,
    pub nested: u64,
    pub clocks: u64,
    pub shapes: u64,
    pub points: u64,
    pub dimensions: BTreeSet<stardb_storage::Dimensions>,
    /// How many shapes are off the globe or in another SRID.
    pub off_globe: u64,
    /// Indexed by [`DecimalMark`].
    pub numbers: [Numbers; 2],
    /// An example of a cell whose value depends on the decimal mark.
    pub ambiguous_number: Option<String>,
    /// How many cells are dates, by [`DateOrder`], and how many only in that order.
    pub dates: [u64; 2],
    pub dates_only: [u64; 2],
    /// An example of a cell whose date depends on the order of month and day.
    pub ambiguous_date: Option<String>,
    /// How many dates could start with a year of two digits, and bitsets of those dates' first and of their last
    /// numbers.
    pub short_dates: (u64, [u128; 2]),
    pub has_clock: bool,
    pub has_time_of_day: bool,
    /// Whether its name, or the user, says that it holds times.
    pub is_named_time: bool,
}

pub(super) fn snake_case(header: &str) -> String {
    let name = header.replace('%', " percent ").to_snake_case();
    name[..name.floor_char_boundary(NAME_BYTES)].trim_end_matches('_').to_owned()
}

/// A name that is not among some others.
pub(super) fn unique<'a>(name: &str, taken: impl Iterator<Item = &'a str> + Clone) -> String {
    let numbered = (2..).map(|number| format!("{name}_{number}"));
    let mut names = std::iter::once(name.to_owned()).chain(numbered);
    names.find(|name| taken.clone().all(|other| other != name)).unwrap_or_default()
}

impl Numbers {
    fn add(&mut self, number: &Number) {
        let value = number.value;
        self.count += 1;
        self.fractions += u64::from(!number.is_integer);
        self.has_padded |= number.is_padded;
        self.overflows[0] |= number.is_integer && value.abs() >= 2_f64.powi(53);
        self.overflows[1] |= number.is_integer && number.text.parse::<i64>().is_err();
        self.range = Some(self.range.map_or((value, value), |(least, most)| (least.min(value), most.max(value))));
        self.beyond.iter_mut().zip([90.0, 360.0]).for_each(|(count, bound)| *count += u64::from(value.abs() > bound));
        if let Some(unit) = times::epoch_unit(value) {
            self.epochs += u64::from(*self.epoch_unit.get_or_insert(unit) == unit);
        }
    }
}

impl Column {
    pub fn has_word(&self, words: &[&str]) -> bool {
        self.name.split('_').any(|word| words.contains(&word))
    }

    /// Whether a name that the user gave means this column.
    pub fn is_called(&self, given: &str) -> bool {
        self.name == snake_case(given) || self.header.eq_ignore_ascii_case(given)
    }

    pub fn is_mostly(&self, count: u64) -> bool {
        2 * count > self.filled
    }

    fn add(&mut self, cell: &Cell) {
        let text = cell.text().trim();
        if let Some(marker) =
            NULL_MARKERS.iter().find(|marker| **marker == text).filter(|_| matches!(cell, Cell::Plain(_)))
        {
            self.markers.insert(marker);
            return;
        }
        if text.is_empty() {
            return;
        }
        self.filled += 1;
        self.has_strings |= matches!(cell, Cell::Text(_));
        self.words += text.split(' ').filter(|word| word.starts_with(char::is_alphabetic)).count() as u64;
        self.booleans += u64::from(text.eq_ignore_ascii_case("true") || text.eq_ignore_ascii_case("false"));
        self.nested += u64::from(matches!(cell, Cell::Json(_)) && text.starts_with(['{', '[']));
        let marks = if matches!(cell, Cell::Json(_)) { [DecimalMark::Point; 2] } else { DecimalMark::ALL };
        let numbers = marks.map(|mark| Number::read(text, mark));
        self.numbers
            .iter_mut()
            .zip(&numbers)
            .for_each(|(seen, number)| number.iter().for_each(|number| seen.add(number)));
        if matches!(&numbers, [Some(one), Some(other)] if one.value != other.value) {
            self.ambiguous_number.get_or_insert_with(|| text.to_owned());
        }
        let filled = self.filled;
        let is_worth_trying = |passed: u64| filled < 2 * passed + MAX_EXCESS_FAILURES;
        if is_worth_trying(self.clocks) && times::is_clock(text) {
            self.clocks += 1;
        } else if is_worth_trying(self.dates[0].max(self.dates[1]))
            && (self.is_named_time || times::is_plainly_date(text))
        {
            self.add_date(text);
        }
        if is_worth_trying(self.shapes)
            && (text.ends_with([')', '}']) || text.ends_with("EMPTY") || text.starts_with("010"))
        {
            self.add_shape(text);
        }
    }

    fn add_date(&mut self, text: &str) {
        if let Some([first, last]) = times::short_ends(text) {
            let (count, [firsts, lasts]) = self.short_dates;
            self.short_dates = (count + 1, [firsts | 1 << first, lasts | 1 << last]);
        }
        let read = DateOrder::ALL.map(|order| times::read(text, &Type::Timestamp, order, Zone::default()).ok());
        for (order, time) in read.iter().enumerate().filter_map(|(order, time)| Some((order, (*time)?))) {
            self.dates[order] += 1;
            self.dates_only[order] += u64::from(read[1 - order].is_none());
            self.has_time_of_day |= time % DAY != 0;
            self.has_clock |= text.contains(':') || time % DAY != 0;
        }
        if matches!(read, [Some(one), Some(other)] if one != other) {
            self.ambiguous_date.get_or_insert_with(|| text.to_owned());
        }
    }

    fn add_shape(&mut self, text: &str) {
        let value = Value::parse(text, &Type::GEOMETRY, &Locale::default()).ok();
        if let Some(shape) = value.and_then(|value| Shape::decode(value.bytes()).ok()) {
            let is_far = |at: geo::Coord| at.x.is_finite() && !on_globe(at.x / 1.001, at.y / 1.001);
            self.shapes += 1;
            self.dimensions.insert(shape.dimensions);
            self.points += u64::from(matches!(shape.geometry, geo::Geometry::Point(_)));
            self.off_globe += u64::from(shape.effective_srid() != WGS84 || shape.geometry.coords_iter().any(is_far));
        }
    }
}

/// `times` are the columns that the user has said hold the time.
pub(super) fn survey(source: &Source, times: &[String]) -> Result<Vec<Column>> {
    let mut columns = Vec::<Column>::new();
    let mut rows = 0;
    source.read("Reading", &mut |row| {
        for header in &row.names[columns.len()..] {
            let name = if header == GEOMETRY { "geom".to_owned() } else { snake_case(header) };
            let name = if name.is_empty() { format!("column_{}", columns.len() + 1) } else { name };
            let name = unique(&name, columns.iter().map(|column| column.name.as_str()));
            let mut column = Column { header: header.clone(), name, ..Column::default() };
            column.is_named_time = column.has_word(&TIME_WORDS)
                || ["time", "date"].iter().any(|end| column.name.ends_with(end))
                || times.iter().any(|given| column.is_called(given));
            columns.push(column);
        }
        rows += 1;
        columns.iter_mut().zip(row.cells).filter(|_| row.error.is_none()).for_each(|(column, cell)| column.add(cell));
        Ok(())
    })?;
    anyhow::ensure!(rows > 0 && !columns.is_empty(), "the file has no rows");
    Ok(columns)
}
