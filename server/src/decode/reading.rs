//! How a column of the destination gets its value from a row of the file.

use std::collections::BTreeSet;

use stardb_functions::scalar::gis::values::{Frame, decode};
use stardb_functions::scalar::reference_systems::Transformation;
use stardb_storage::Type;
use stardb_storage::space::{WGS84, write_point};
use stardb_types::value::{Coercion, Locale, Value, Zone};

use super::degrees::{self, Axis};
use super::numbers::Number;
use super::source::{Cell, Row};
use super::survey::null_marker;
use super::times;
use crate::load_formats::{DateOrder, DecimalMark};

/// How a value is read from a row. Each `usize` is the position of a column in the file.
#[derive(Debug, Clone)]
pub enum Reading {
    /// The row has nothing for the column.
    Null,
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
    Degrees(Coordinate),
    /// A longitude and a latitude.
    Point([Coordinate; 2]),
    /// Both in one cell, with the axis of the first unless the cell names hemispheres.
    Pair(usize, Axis),
    /// With the SRID that the file says its shapes are in.
    Shape(usize, Option<i32>),
}

#[derive(Debug, Clone, Copy)]
pub struct Coordinate {
    pub position: usize,
    pub mark: DecimalMark,
    /// The column that says east or west, or north or south.
    pub hemisphere: Option<usize>,
    /// How many of its units a degree has.
    pub scale: f64,
}

impl Coordinate {
    pub fn plain(position: usize, mark: DecimalMark) -> Self {
        Self { position, mark, hemisphere: None, scale: 1.0 }
    }

    fn read(&self, row: &Row, axis: Option<Axis>) -> Result<Option<f64>, CellError> {
        let degrees = match number(row, self.position, self.mark) {
            Ok(None) => return Ok(None),
            Ok(Some(number)) => number.value / self.scale,
            Err(error) => match degrees::angle(row.cell(self.position).text().trim()).ok_or(error)? {
                (_, Some(own)) if axis.is_some_and(|axis| axis != own) => {
                    return Err((self.position, "its hemisphere is on the other axis".to_owned()));
                }
                (degrees, _) => degrees,
            },
        };
        let Some(position) = self.hemisphere else { return Ok(Some(degrees)) };
        match present(row, position).and_then(degrees::hemisphere) {
            Some((_, is_negative)) => Ok(Some(if is_negative { -degrees.abs() } else { degrees })),
            None if degrees == 0.0 => Ok(Some(degrees)),
            None => Err((position, "it names no hemisphere".to_owned())),
        }
    }
}

pub struct Output {
    pub name: String,
    pub data_type: Type,
    pub is_required: bool,
    pub reading: Reading,
}

/// The column of the file that makes a row bad, and why.
pub type CellError = (usize, String);

fn present<'a>(row: &'a Row, position: usize) -> Option<&'a str> {
    let cell = row.cell(position);
    let text = row.cell(position).text().trim();
    (!(text.is_empty() || matches!(cell, Cell::Plain(_)) && null_marker(text).is_some())).then_some(text)
}

fn number<'a>(row: &'a Row, position: usize, mark: DecimalMark) -> Result<Option<Number<'a>>, CellError> {
    let mark = if matches!(row.cell(position), Cell::Json(_)) { DecimalMark::Point } else { mark };
    let read = |text| Number::read(text, mark).ok_or_else(|| (position, "it is not a number".to_owned()));
    present(row, position).map(read).transpose()
}

impl Reading {
    pub fn sources(&self) -> Vec<usize> {
        match self {
            Self::Null => Vec::new(),
            Self::Text(at, _) | Self::Literal(at) | Self::Number(at, _) | Self::Time(at, _) | Self::Epoch(at, ..) => {
                vec![*at]
            }
            Self::DateAndClock(date, _, clock) => vec![*date, *clock],
            Self::Parts(parts) => parts.clone(),
            Self::Pair(at, _) | Self::Shape(at, _) | Self::Degrees(Coordinate { position: at, .. }) => vec![*at],
            Self::Point([lon, lat]) => {
                [lon.position, lat.position].into_iter().chain(lon.hemisphere).chain(lat.hemisphere).collect()
            }
        }
    }
}

impl Output {
    /// The value, which fits the column's type.
    pub fn read<'a>(&self, row: &'a Row, zone: Zone) -> Result<Value<'a>, CellError> {
        match self.value(row, zone)? {
            Value::Null if self.is_required => Err(self.error(format!("{} cannot be empty", self.name))),
            value => Ok(value),
        }
    }

    fn error(&self, reason: String) -> CellError {
        (self.reading.sources()[0], reason)
    }

    fn parse<'a>(&self, text: &'a str) -> Result<Value<'a>, CellError> {
        if memchr::memchr(0, text.as_bytes()).is_some() {
            return Err(self.error("it has a zero byte".to_owned()));
        }
        Value::parse(text, &self.data_type, &Locale::default()).map_err(|error| self.error(error.message.clone()))
    }

    fn value<'a>(&self, row: &'a Row, zone: Zone) -> Result<Value<'a>, CellError> {
        let time = |text: &str, order: DateOrder, position: usize| {
            times::read(text, &self.data_type, order, zone).map(Value::Int).map_err(|reason| (position, reason))
        };
        let needed = |position: usize| {
            present(row, position).ok_or_else(|| (position, "a part of the time is empty".to_owned()))
        };
        match &self.reading {
            Reading::Null => Ok(Value::Null),
            Reading::Text(position, markers) => match row.cell(*position) {
                Cell::Missing => Ok(Value::Null),
                Cell::Plain(text) if text.trim().is_empty() || markers.contains(text.trim()) => Ok(Value::Null),
                cell => self.parse(cell.text()),
            },
            Reading::Literal(position) => present(row, *position).map_or(Ok(Value::Null), |text| self.parse(text)),
            Reading::Number(position, mark) => match number(row, *position, *mark)? {
                None => Ok(Value::Null),
                Some(Number { value, .. }) if self.data_type == Type::Float8 && value.is_normal() => Ok(value.into()),
                Some(Number { text, is_integer, .. }) => {
                    let parts = if is_integer { None } else { text.split_once('.') };
                    let whole =
                        parts.filter(|(whole, rest)| !whole.is_empty() && rest.bytes().all(|digit| digit == b'0'));
                    self.parse(whole.map_or(&text, |(whole, _)| whole)).map(Value::into_owned)
                }
            },
            Reading::Time(position, order) => {
                present(row, *position).map_or(Ok(Value::Null), |text| time(text, *order, *position))
            }
            Reading::Epoch(position, mark, unit) => match number(row, *position, *mark)? {
                None => Ok(Value::Null),
                Some(count)
                    if times::epoch_unit(count.value).is_some_and(|own| times::EPOCH_UNITS[own].0 != *unit)
                        || (count.value * unit).abs() > 1e16 =>
                {
                    Err((*position, "it is in another unit than the column's other times".to_owned()))
                }
                Some(count) => Value::Int((count.value * unit).round() as i64)
                    .cast(&Type::Timestamptz, &self.data_type, Coercion::Explicit, &Locale::default())
                    .map_err(|error| self.error(error.message.clone())),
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
            Reading::Degrees(coordinate) => match coordinate.read(row, None)? {
                Some(degrees) => self.parse(&degrees.to_string()).map(Value::into_owned),
                None => Ok(Value::Null),
            },
            Reading::Point([lon, lat]) => {
                self.point(lon.read(row, Some(Axis::Longitude))?.zip(lat.read(row, Some(Axis::Latitude))?))
            }
            Reading::Pair(position, first) => {
                let read = |text| match degrees::pair(text) {
                    Some(([own, other], axis)) if axis.unwrap_or(*first) == Axis::Longitude => Ok((own, other)),
                    Some(([own, other], _)) => Ok((other, own)),
                    None => Err((*position, "it is not a pair of coordinates".to_owned())),
                };
                self.point(present(row, *position).map(read).transpose()?)
            }
            Reading::Shape(position, crs) => match present(row, *position) {
                Some(text) => self.shape(text, *crs).map_err(|error| self.error(error.message.clone())),
                None => Ok(Value::Null),
            },
        }
    }

    fn point(&self, place: Option<(f64, f64)>) -> Result<Value<'static>, CellError> {
        let point = Value::from(place.map(|(lon, lat)| write_point(lon, lat).to_vec()));
        point.fit(&self.data_type).map_err(|error| self.error(error.message.clone()))
    }

    /// A shape in the column's SRID. A column that has none takes a shape's own, and a file's become degrees.
    fn shape<'a>(&self, text: &'a str, crs: Option<i32>) -> stardb_types::Result<Value<'a>> {
        let value = Value::parse(text, &Type::GEOMETRY, &Locale::default())?;
        let wanted = match self.data_type {
            Type::Geometry(_, srid) => srid.or(crs.map(|_| WGS84)),
            _ => Some(WGS84),
        };
        let (mut figure, frame) = decode(value.bytes())?;
        match (crs.unwrap_or(frame.srid), wanted) {
            (from @ 1.., Some(srid)) if from != srid || from != frame.srid => {
                Transformation::new(from, srid)?.apply_to(&mut figure)?;
                Frame { srid, ..frame }.value(&figure).fit(&self.data_type)
            }
            _ => value.fit(&self.data_type),
        }
    }
}
