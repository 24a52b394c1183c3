//! The first reading of a file: what the cells of each column could be.

use std::borrow::Cow;
use std::collections::BTreeSet;

use anyhow::Result;
use geo::CoordsIter;
use stardb_storage::Type;
use stardb_storage::space::{Shape, WGS84, on_globe};
use stardb_types::value::{Locale, Value, Zone};

use super::blocks::Block;
use super::degrees;
use super::names::{GEOMETRY, INNER, NameKind, snake_case, unique};
use super::numbers::Number;
use super::source::{Cell, Format, SHOWN_CHARACTERS, Source, check_width};
use super::times::{self, DAY, EPOCH_UNITS};
use crate::load_formats::{DateOrder, DecimalMark};
use crate::options::Choices;

const NULL_MARKERS: [&str; 9] = ["NA", "N/A", "n/a", "#N/A", "NULL", "null", "NaN", "None", "\\N"];
/// A column is no longer tried as times or shapes in a block once this many more of its cells have failed than passed.
const MAX_EXCESS_FAILURES: u64 = 200;

/// The cells of a column that are numbers with one decimal mark.
#[derive(Default)]
pub struct Numbers {
    pub count: u64,
    pub fractions: u64,
    pub has_padded: bool,
    /// Whether an integer is too long for a float8, and whether for an int8.
    pub overflows: [bool; 2],
    pub range: Option<(f64, f64)>,
    /// How many are beyond 90, and beyond 360, on either side.
    pub beyond: [u64; 2],
    /// How many would be instants since 1970 in each unit.
    epochs: [u64; EPOCH_UNITS.len()],
}

/// The cells of a column that hold two coordinates.
#[derive(Default)]
pub struct Pairs {
    pub count: u64,
    /// How many have a first and how many a second number that cannot be a latitude.
    pub longitudes: [u64; 2],
    pub off_globe: u64,
}

#[derive(Default)]
pub struct Column {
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
    /// How many shapes are off the globe, though they name no other SRID.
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
    /// What its name, or the user, says that it holds.
    pub named: NameKind,
    /// How many cells are degrees with a hemisphere or with minutes. They count among the numbers too.
    pub angles: u64,
    /// How many cells name a hemisphere, by [`Axis`](degrees::Axis).
    pub hemispheres: [u64; 2],
    pub pairs: Pairs,
    /// How many cells are two capital letters, as the codes of countries are.
    pub letter_codes: u64,
    /// The first cell that is no number, after the number of its row.
    pub first_odd: Option<(u64, String)>,
    /// If it [holds only](Self::hold_only) one cell, all that a plan depends on of that.
    pub kind: u64,
}

#[inline]
pub fn null_marker(text: &str) -> Option<&'static str> {
    let may_be_one = matches!(text.as_bytes(), [b'N' | b'n' | b'#' | b'\\', ..]);
    may_be_one.then(|| NULL_MARKERS.into_iter().find(|marker| *marker == text))?
}

impl Numbers {
    fn add(&mut self, number: &Number) {
        let value = number.value;
        self.count += 1;
        self.fractions += u64::from(!number.is_integer);
        self.has_padded |= number.is_padded;
        if number.is_integer && value.abs() >= 2_f64.powi(53) {
            self.overflows = [true, self.overflows[1] || number.text.parse::<i64>().is_err()];
        }
        self.range = Some(self.range.map_or((value, value), |(least, most)| (least.min(value), most.max(value))));
        self.beyond.iter_mut().zip([90.0, 360.0]).for_each(|(count, bound)| *count += u64::from(value.abs() > bound));
        if let Some(unit) = times::epoch_unit(value) {
            self.epochs[unit] += 1;
        }
    }

    fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.fractions += other.fractions;
        self.has_padded |= other.has_padded;
        self.overflows = [0, 1].map(|kind| self.overflows[kind] || other.overflows[kind]);
        self.range =
            self.range.into_iter().chain(other.range).reduce(|own, more| (own.0.min(more.0), own.1.max(more.1)));
        add_each(&mut self.beyond, other.beyond);
        add_each(&mut self.epochs, other.epochs);
    }

    /// How many would be instants since 1970 in the likeliest unit.
    pub fn epochs(&self) -> u64 {
        self.epochs.into_iter().max().unwrap_or(0)
    }

    /// That unit, as its microseconds and its name.
    pub fn epoch_unit(&self) -> Option<(f64, &'static str)> {
        self.epochs.iter().position(|count| *count == self.epochs().max(1)).map(|unit| EPOCH_UNITS[unit])
    }
}

fn add_each<const N: usize>(counts: &mut [u64; N], more: [u64; N]) {
    counts.iter_mut().zip(more).for_each(|(count, more)| *count += more);
}

/// How many words start with a letter, or with anything that is not ASCII.
fn word_count(text: &[u8]) -> u64 {
    let is_letter = |byte: &u8| byte.is_ascii_alphabetic() | !byte.is_ascii();
    let later = text.iter().zip(&text[1..]).map(|(before, byte)| u32::from((*before == b' ') & is_letter(byte)));
    u64::from(is_letter(&text[0])) + u64::from(later.sum::<u32>())
}

impl Column {
    pub fn has_word(&self, words: &[&str]) -> bool {
        self.name.split('_').any(|word| words.contains(&word))
    }

    /// Whether a name that the user gave means this column.
    pub fn is_called(&self, given: &str) -> bool {
        self.name == snake_case(given) || self.header.eq_ignore_ascii_case(given)
    }

    /// Whether it is only there to find the time or the place in.
    pub fn is_inner(&self) -> bool {
        self.header.starts_with(INNER)
    }

    pub fn is_mostly(&self, count: u64) -> bool {
        2 * count > self.filled
    }

    /// Forgets its cells, and takes one.
    pub fn hold_only(&mut self, cell: &Cell) {
        let (header, name) = (std::mem::take(&mut self.header), std::mem::take(&mut self.name));
        *self = Self { header, name, named: self.named, first_odd: Some(Default::default()), ..Self::default() };
        self.add(cell, 0);
        let of_numbers = |seen: &Numbers| {
            let is_negative = seen.range.is_some_and(|(least, _)| least < 0.0);
            [seen.count, seen.beyond[0], seen.beyond[1], is_negative.into()].into_iter().chain(seen.epochs)
        };
        let Pairs { count, longitudes, off_globe } = self.pairs;
        let counts = [self.filled, self.nested, self.clocks, self.shapes, self.points, self.off_globe, self.angles];
        let more = [self.letter_codes, self.markers.len() as u64, count, off_globe];
        let flags =
            [self.ambiguous_number.is_some(), self.ambiguous_date.is_some(), self.has_clock, self.has_time_of_day];
        let pairs = [self.dates, self.dates_only, self.hemispheres, longitudes];
        let bits = counts.into_iter().chain(more).chain(flags.map(u64::from)).chain(pairs.into_iter().flatten());
        let marker = self.markers.first().and_then(|own| NULL_MARKERS.iter().position(|marker| marker == own));
        self.kind = bits
            .chain(self.numbers.iter().flat_map(of_numbers))
            .fold(marker.unwrap_or(0) as u64, |kind, bit| 2 * kind + bit);
    }

    fn add(&mut self, cell: &Cell, row: u64) {
        let text = cell.text().trim();
        if let Some(marker) = null_marker(text).filter(|_| matches!(cell, Cell::Plain(_))) {
            self.markers.insert(marker);
            return;
        }
        if text.is_empty() {
            return;
        }
        self.filled += 1;
        self.has_strings |= matches!(cell, Cell::Text(_));
        self.words += word_count(text.as_bytes());
        self.booleans += u64::from(text.eq_ignore_ascii_case("true") || text.eq_ignore_ascii_case("false"));
        self.nested += u64::from(matches!(cell, Cell::Json(_)) && text.starts_with(['{', '[']));
        let marks = if matches!(cell, Cell::Json(_)) { [DecimalMark::Point; 2] } else { DecimalMark::ALL };
        let mut numbers = match Number::read(text, marks[0]) {
            // Digits alone are the same number under either mark.
            Some(number) if number.is_integer && matches!(number.text, Cow::Borrowed(_)) => {
                [Some(number.clone()), Some(number)]
            }
            first => [first, Number::read(text, marks[1])],
        };
        if numbers.iter().all(Option::is_none) {
            numbers = [self.add_other(text, row), None];
            numbers[1] = numbers[0].clone();
        }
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
            && (self.named.is_time || times::is_plainly_date(text))
        {
            self.add_date(text);
        }
        if is_worth_trying(self.shapes)
            && (text.ends_with([')', '}']) || text.ends_with("EMPTY") || text.starts_with("010"))
        {
            self.add_shape(text);
        }
    }

    /// Adds a cell that is no plain number. Gives its degrees, if it is an angle.
    fn add_other(&mut self, text: &str, row: u64) -> Option<Number<'static>> {
        if self.named.is_coordinate
            && let Some((value, _)) = degrees::angle(text)
        {
            self.angles += 1;
            return Some(Number { text: Cow::default(), value, is_integer: false, is_padded: false });
        }
        self.first_odd.get_or_insert_with(|| (row, text.chars().take(SHOWN_CHARACTERS).collect()));
        self.letter_codes += u64::from(matches!(text.as_bytes(), [b'A'..=b'Z', b'A'..=b'Z']));
        if text.len() <= "north".len()
            && let Some((axis, _)) = degrees::hemisphere(text)
        {
            self.hemispheres[axis as usize] += 1;
        } else if self.named.is_place
            && let Some((pair, _)) = degrees::pair(text)
        {
            self.pairs.count += 1;
            add_each(&mut self.pairs.longitudes, pair.map(|degrees| u64::from(degrees.abs() > 90.0)));
            self.pairs.off_globe += u64::from(pair.iter().any(|degrees| degrees.abs() > 360.0));
        }
        None
    }

    /// Adds what a later block has shown.
    fn merge(&mut self, other: Self) {
        self.filled += other.filled;
        self.markers.extend(other.markers);
        self.words += other.words;
        self.has_strings |= other.has_strings;
        self.booleans += other.booleans;
        self.nested += other.nested;
        self.clocks += other.clocks;
        self.shapes += other.shapes;
        self.points += other.points;
        self.dimensions.extend(other.dimensions);
        self.off_globe += other.off_globe;
        self.numbers.iter_mut().zip(&other.numbers).for_each(|(own, more)| own.merge(more));
        self.ambiguous_number = self.ambiguous_number.take().or(other.ambiguous_number);
        add_each(&mut self.dates, other.dates);
        add_each(&mut self.dates_only, other.dates_only);
        self.ambiguous_date = self.ambiguous_date.take().or(other.ambiguous_date);
        let ((count, ends), (more, more_ends)) = (self.short_dates, other.short_dates);
        self.short_dates = (count + more, [0, 1].map(|end| ends[end] | more_ends[end]));
        self.angles += other.angles;
        add_each(&mut self.hemispheres, other.hemispheres);
        self.pairs.count += other.pairs.count;
        add_each(&mut self.pairs.longitudes, other.pairs.longitudes);
        self.pairs.off_globe += other.pairs.off_globe;
        self.letter_codes += other.letter_codes;
        self.first_odd = self.first_odd.take().or(other.first_odd);
        self.has_clock |= other.has_clock;
        self.has_time_of_day |= other.has_time_of_day;
    }

    fn add_date(&mut self, text: &str) {
        let read = |order: DateOrder| times::read(text, &Type::Timestamp, order, Zone::default()).ok();
        let read = if times::starts_with_year(text) {
            [read(DateOrder::Mdy); 2]
        } else {
            if let Some([first, last]) = times::short_ends(text) {
                let (count, [firsts, lasts]) = self.short_dates;
                self.short_dates = (count + 1, [firsts | 1 << first, lasts | 1 << last]);
            }
            DateOrder::ALL.map(read)
        };
        for (order, time) in read.iter().enumerate().filter_map(|(order, time)| Some((order, (*time)?))) {
            self.dates[order] += 1;
            self.dates_only[order] += u64::from(read[1 - order].is_none());
            self.has_time_of_day |= time % DAY != 0;
            self.has_clock = self.has_clock || text.contains(':') || time % DAY != 0;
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
            self.off_globe += u64::from(shape.effective_srid() == WGS84 && shape.geometry.coords_iter().any(is_far));
        }
    }
}

/// Adds a column that has no cells yet. `time` is the name of the destination's event time.
pub fn add_column(columns: &mut Vec<Column>, header: &str, choices: &Choices, time: Option<&String>) {
    let name = if header == GEOMETRY { "geom".to_owned() } else { snake_case(header) };
    let name = if name.is_empty() { format!("column_{}", columns.len() + 1) } else { name };
    let name = unique(&name, columns.iter().map(|column| column.name.as_str()));
    let mut column = Column { header: header.to_owned(), name, ..Column::default() };
    let mut named = NameKind::of(&column.name);
    named.is_time |= choices.time.iter().chain(time).any(|given| column.is_called(given));
    named.is_coordinate |= choices.lon.iter().chain(&choices.lat).any(|given| column.is_called(given));
    named.is_place |= choices.shape.iter().any(|given| column.is_called(given));
    column.named = named;
    columns.push(column);
}

/// The columns, of which there are none if the text has no rows.
pub fn survey(source: &Source, time: Option<&String>) -> Result<Vec<Column>> {
    let of_block = |block: &Block| {
        let mut columns = Vec::<Column>::new();
        source.rows(block, &[], &mut |row| {
            row.names[columns.len()..]
                .iter()
                .for_each(|header| add_column(&mut columns, header, &source.choices, time));
            if row.error.is_none() {
                columns.iter_mut().zip(row.cells).for_each(|(column, cell)| column.add(cell, row.number));
            }
            Ok(())
        })?;
        Ok(columns)
    };
    let mut columns = Vec::<Column>::new();
    source.read("Reading", of_block, |seen| {
        for (position, column) in seen.into_iter().enumerate() {
            let position = match source.format {
                Format::Delimited(_) => position,
                _ => columns.iter().position(|known| known.header == column.header).unwrap_or(columns.len()),
            };
            if position == columns.len() {
                add_column(&mut columns, &column.header, &source.choices, time);
                check_width(columns.len())?;
            }
            columns[position].merge(column);
        }
        Ok(())
    })?;
    Ok(columns)
}
