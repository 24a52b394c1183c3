//! How a column of the destination gets its value from a row of the file.

use std::borrow::Cow;
use std::collections::BTreeSet;

use stardb_storage::Type;
use stardb_types::value::{Locale, Value, Zone};

use super::numbers::Number;
use super::source::{Cell, Row};
use super::survey::NULL_MARKERS;
use super::times;
use crate::load_formats::{DateOrder, DecimalMark};

/// How a value is read from a row. Each `usize` is the position of a column in the file.
#[derive(Debug, Clone)]
pub(super) enum Reading {
    /// As it is written, unless that is empty or one of these markers of NULL.
    Text(usize, BTreeSet<&'static str>),
    /// Left to the parser of its type.
    Literal(usize),
    Number(usize, DecimalMark),
    Time(usize, DateOrder),
    /// A count since 1970, and the microseconds in its unit.
    Epoch(usize, DecimalMark, f64),
    DateAndClock(usize, DateOrder, usize),
    /// Year, month and day, then perhaps hour, minute and second.
    Parts(Vec<usize>),
    Point([(usize, DecimalMark); 2]),
}

pub(super) struct Output {
    pub name: String,
    pub data_type: Type,
    pub is_required: bool,
    pub reading: Reading,
}

/// The column of the file that makes a row bad, and why.
pub(super) type CellError = (usize, String);

fn present<'a>(row: &'a Row, position: usize) -> Option<&'a str> {
    let cell = row.cell(position);
    let text = row.cell(position).text().trim();
    (!(text.is_empty() || matches!(cell, Cell::Plain(_)) && NULL_MARKERS.contains(&text))).then_some(text)
}

fn number(row: &Row, position: usize, mark: DecimalMark) -> Result<Option<Number>, CellError> {
    let mark = if matches!(row.cell(position), Cell::Json(_)) { DecimalMark::Point } else { mark };
    let read = |text: &str| Number::read(text, mark).ok_or_else(|| (position, "it is not a number".to_owned()));
    present(row, position).map(read).transpose()
}

impl Reading {
    pub fn sources(&self) -> Vec<usize> {
        match self {
            Self::Text(at, _) | Self::Literal(at) | Self::Number(at, _) | Self::Time(at, _) | Self::Epoch(at, ..) => {
                vec![*at]
            }
            Self::DateAndClock(date, _, clock) => vec![*date, *clock],
            Self::Parts(parts) => parts.clone(),
            Self::Point([(lon, _), (lat, _)]) => vec![*lon, *lat],
        }
    }
}

impl Output {
    /// The value as the server reads it, checked against the column's type.
    pub fn read<'a>(&self, row: &'a Row, zone: Zone) -> Result<Option<Cow<'a, str>>, CellError> {
        let cell_error = |reason: &str| (self.reading.sources()[0], reason.to_owned());
        match self.spell(row, zone)? {
            None if self.is_required => Err(cell_error(&format!("{} cannot be empty", self.name))),
            Some(text) if text.contains('\0') => Err(cell_error("it has a zero byte")),
            Some(text) => match Value::parse(&text, &self.data_type, &Locale::default()).map(drop) {
                Ok(()) => Ok(Some(text)),
                Err(error) => Err(cell_error(&error.message)),
            },
            None => Ok(None),
        }
    }

    fn spell<'a>(&self, row: &'a Row, zone: Zone) -> Result<Option<Cow<'a, str>>, CellError> {
        let time = |text: &str, order: DateOrder, position: usize| {
            let time = times::read(text, &self.data_type, order, zone).map_err(|reason| (position, reason))?;
            Ok(Some(times::write(time, &self.data_type).into()))
        };
        let needed =
            |position: usize| present(row, position).ok_or((position, "a part of the time is empty".to_owned()));
        match &self.reading {
            Reading::Text(position, markers) => Ok(match row.cell(*position) {
                Cell::Missing => None,
                Cell::Plain(text) if text.trim().is_empty() || markers.contains(text.trim()) => None,
                cell => Some(cell.text().into()),
            }),
            Reading::Literal(position) => Ok(present(row, *position).map(Cow::from)),
            Reading::Number(position, mark) => Ok(number(row, *position, *mark)?.map(|Number { text, .. }| {
                let whole = text
                    .split_once('.')
                    .filter(|(whole, rest)| !whole.is_empty() && rest.bytes().all(|digit| digit == b'0'));
                whole.map_or(text.as_str(), |(whole, _)| whole).to_owned().into()
            })),
            Reading::Time(position, order) => {
                present(row, *position).map_or(Ok(None), |text| time(text, *order, *position))
            }
            Reading::Epoch(position, mark, unit) => match number(row, *position, *mark)? {
                None => Ok(None),
                Some(count)
                    if times::epoch_unit(count.value).is_some_and(|(cell_unit, _)| cell_unit != *unit)
                        || (count.value * unit).abs() > 1e16 =>
                {
                    Err((*position, "it is in another unit than the column's other times".to_owned()))
                }
                Some(count) => Ok(Some(times::write((count.value * unit).round() as i64, &Type::Timestamptz).into())),
            },
            Reading::DateAndClock(date, order, clock) => {
                let day = times::read(needed(*date)?, &Type::Date, *order, zone).map_err(|reason| (*date, reason))?;
                time(&format!("{} {}", times::write(day, &Type::Date), needed(*clock)?), *order, *clock)
            }
            Reading::Parts(positions) => {
                let mut parts = ["0"; 6];
                for (part, position) in parts.iter_mut().zip(positions) {
                    *part = needed(*position)?.trim_end_matches(".0").trim_end_matches(",0");
                }
                let [year, month, day, hour, minute, second] = parts;
                if year.len() != 4 {
                    return Err((positions[0], "a year needs four digits".to_owned()));
                }
                let text = format!("{year}-{month}-{day} {hour}:{minute:0>2}:{second:0>2}");
                time(&text, DateOrder::Mdy, positions[0])
                    .map_err(|(position, _)| (position, format!("{text} is not a time")))
            }
            Reading::Point([(lon, lon_mark), (lat, lat_mark)]) => {
                let both = number(row, *lon, *lon_mark)?.zip(number(row, *lat, *lat_mark)?);
                Ok(both.map(|(lon, lat)| format!("SRID=4326;POINT({} {})", lon.value, lat.value).into()))
            }
        }
    }
}
