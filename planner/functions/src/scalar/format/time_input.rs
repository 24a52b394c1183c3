//! Reads a time by a template, for `to_timestamp` and `to_date`.

use std::collections::HashMap;

use chrono::{NaiveDate, Weekday};
use stardb_storage::Micros;
use stardb_types::error::excerpt;
use stardb_types::value::Zone;
use stardb_types::value::datetime::{self, DAY, HOUR, JULIAN_DAY_OF_1970, MINUTE, MONTHS, SECOND, WEEKDAYS};
use stardb_types::{Code, Error, Result, bail};

use super::roman;
use super::template::{Pattern, Piece, TIME_PATTERNS, pieces};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Field {
    Century,
    Year,
    BeforeChrist,
    Month,
    Day,
    DayOfYear,
    Week,
    WeekOfMonth,
    /// From 0 for Monday.
    Weekday,
    JulianDay,
    Quarter,
    Hour,
    Afternoon,
    Minute,
    Second,
    SecondOfDay,
    Millisecond,
    Microsecond,
    ZoneSign,
    ZoneHour,
    ZoneMinute,
}

#[derive(Default)]
struct Reader<'a> {
    rest: &'a str,
    fields: HashMap<Field, i64>,
    /// Whether the template is of ISO weeks and their years, once it has said so or the opposite.
    is_iso: Option<bool>,
    has_twelve_hours: bool,
    has_short_year: bool,
    /// The digits of a second's fraction that FF1 to FF6 ask for.
    precision: Option<u32>,
    /// Whether the last character of the text that a separator took is a minus sign.
    follows_minus: bool,
}

fn is_separator(character: char) -> bool {
    character.is_ascii_whitespace() || character.is_ascii_punctuation()
}

/// The wall-clock time, and its zone if the text has one. Unless the template has FX, spaces round a field do not count,
/// and each separator of the template takes one separator of any kind, if there is one.
pub(super) fn read(text: &str, template: &str) -> Result<(Micros, Option<Zone>)> {
    let pieces = pieces(template, TIME_PATTERNS, true);
    let mut reader = Reader { rest: text, ..Reader::default() };
    let mut is_fixed = false;
    // The spaces that have been passed over, which may stand for characters of the template.
    let mut spare = 0;
    for (position, piece) in pieces.iter().enumerate() {
        is_fixed |= matches!(piece, Piece::Pattern(Pattern { name: "FX", .. }));
        if !is_fixed && (position == 0 || matches!(piece, Piece::Pattern(_))) {
            spare += reader.skip_spaces();
        }
        match *piece {
            _ if reader.rest.is_empty() => break,
            Piece::Literal(..) if is_fixed => reader.skip(1),
            Piece::Literal(character, false) if is_separator(character) && reader.rest.starts_with(is_separator) => {
                reader.follows_minus = reader.rest.starts_with('-');
                reader.skip(1);
            }
            Piece::Literal(character, false) if is_separator(character) => spare -= 1,
            Piece::Literal(..) if spare > 0 => spare -= 1,
            Piece::Literal(..) => reader.skip(1),
            Piece::Pattern(pattern) => {
                reader.follows_minus &= spare > 0;
                reader.pattern(pattern, pieces.get(position + 1))?;
                reader.follows_minus = false;
                spare = if is_fixed { 0 } else { reader.skip_spaces() };
            }
        }
    }
    let out_of_range =
        || Code::DatetimeFieldOverflow.error(format_args!("date/time field value out of range: \"{}\"", excerpt(text)));
    let local = reader.midnight()?.zip(reader.time_of_day()?).and_then(|(midnight, time)| midnight.checked_add(time));
    Ok((datetime::checked(local).map_err(|_| out_of_range())?, reader.zone()?))
}

fn invalid(text: &str, pattern: Pattern) -> Error {
    Code::InvalidDatetimeFormat.error(format_args!("invalid value \"{}\" for \"{}\"", excerpt(text), pattern.spelling))
}

/// Whether a number must end before a piece, so that it may have any length.
fn ends_number(next: Option<&Piece>) -> bool {
    match next {
        Some(Piece::Literal(character, _)) => !character.is_ascii_digit(),
        Some(Piece::Pattern(Pattern { name, .. })) => {
            name.contains('.')
                || ["MONTH", "MON", "DAY", "DY", "AM", "PM", "AD", "BC", "RM", "TZ", "TZH", "OF", "FX"].contains(name)
        }
        None => true,
    }
}

impl Reader<'_> {
    fn skip(&mut self, characters: usize) {
        self.rest = &self.rest[self.rest.chars().take(characters).map(char::len_utf8).sum()..];
    }

    fn skip_spaces(&mut self) -> i64 {
        let before = self.rest.len();
        self.rest = self.rest.trim_ascii_start();
        (before - self.rest.len()) as i64
    }

    /// A number of some width, or of any, and how many characters it has.
    fn number(&mut self, width: Option<usize>, pattern: Pattern) -> Result<(i64, u32)> {
        self.skip_spaces();
        let sign = usize::from(self.rest.starts_with(['+', '-']));
        let length = sign + self.rest[sign..].bytes().take_while(u8::is_ascii_digit).count();
        let length = length.min(width.unwrap_or(length));
        if length == sign || width.is_some_and(|width| length < width) {
            return Err(invalid(self.rest, pattern));
        }
        let Ok(number) = self.rest[..length].parse::<i32>() else {
            bail!(DatetimeFieldOverflow, "value for \"{}\" in source string is out of range", pattern.spelling);
        };
        self.skip(length);
        Ok((number.into(), length as u32))
    }

    /// The position of the longest of some words that comes next.
    fn word<T: AsRef<str>>(&mut self, words: impl IntoIterator<Item = T>, pattern: Pattern) -> Result<i64> {
        let is_next = |word: &str| self.rest.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word));
        let found = words
            .into_iter()
            .zip(0..)
            .filter(|(word, _)| is_next(word.as_ref()))
            .map(|(word, position)| (word.as_ref().len(), position));
        let (length, position) = found.max().ok_or_else(|| invalid(self.rest, pattern))?;
        self.skip(length);
        Ok(position)
    }

    fn set(&mut self, field: Field, value: i64, pattern: Pattern) -> Result<()> {
        if self.fields.insert(field, value).is_some_and(|earlier| earlier != 0 && earlier != value) {
            bail!(InvalidDatetimeFormat, "conflicting values for \"{}\" field in formatting string", pattern.spelling);
        }
        Ok(())
    }

    fn pattern(&mut self, pattern: Pattern, next: Option<&Piece>) -> Result<()> {
        let name = pattern.name;
        let is_iso = name.starts_with('I');
        if (is_iso || name.starts_with(['Y', 'W']) || ["MONTH", "MON", "MM", "RM", "DDD", "DD", "D"].contains(&name))
            && self.is_iso.replace(is_iso) == Some(!is_iso)
        {
            bail!(InvalidDatetimeFormat, "invalid combination of date conventions");
        }
        self.has_twelve_hours |= ["HH", "HH12", "AM", "PM", "A.M.", "P.M."].contains(&name);
        let (field, value) = match name {
            "FX" => return Ok(()),
            "TZ" | "OF" => return Err(Error::unsupported(format_args!("reading the pattern {name}"))),
            "AM" | "PM" => (Field::Afternoon, self.word(["AM", "PM"], pattern)?),
            "A.M." | "P.M." => (Field::Afternoon, self.word(["A.M.", "P.M."], pattern)?),
            "AD" | "BC" => (Field::BeforeChrist, self.word(["AD", "BC"], pattern)?),
            "A.D." | "B.C." => (Field::BeforeChrist, self.word(["A.D.", "B.C."], pattern)?),
            "MONTH" => (Field::Month, self.word(MONTHS, pattern)? + 1),
            "MON" => (Field::Month, self.word(MONTHS.map(|month| &month[..3]), pattern)? + 1),
            "RM" => (Field::Month, self.word((1..=12).map(roman), pattern)? + 1),
            "DAY" => (Field::Weekday, (self.word(WEEKDAYS, pattern)? + 6) % 7),
            "DY" => (Field::Weekday, (self.word(WEEKDAYS.map(|day| &day[..3]), pattern)? + 6) % 7),
            _ => self.numeric_field(pattern, pattern.is_trimmed || pattern.ordinal.is_some() || ends_number(next))?,
        };
        self.skip(pattern.ordinal.map_or(0, str::len));
        self.set(field, value, pattern)
    }

    fn numeric_field(&mut self, pattern: Pattern, has_any_width: bool) -> Result<(Field, i64)> {
        let name = pattern.name;
        let mut thousands = 0;
        let (field, width) = match name {
            "Y,YYY" => {
                thousands = self.number(None, pattern)?.0;
                self.word([","], pattern)?;
                (Field::Year, 3)
            }
            "TZH" => {
                let is_west = self.rest.starts_with('-') || self.follows_minus && !self.rest.starts_with('+');
                self.skip(self.rest.starts_with(['+', '-', ' ']).into());
                self.fields.insert(Field::ZoneSign, if is_west { -1 } else { 1 });
                (Field::ZoneHour, 2)
            }
            "TZM" => (Field::ZoneMinute, 2),
            "HH" | "HH12" | "HH24" => (Field::Hour, 2),
            "MI" => (Field::Minute, 2),
            "SS" => (Field::Second, 2),
            "SSSS" | "SSSSS" => (Field::SecondOfDay, name.len()),
            "MS" => (Field::Millisecond, 3),
            "US" => (Field::Microsecond, 6),
            "CC" => (Field::Century, 2),
            "Q" => (Field::Quarter, 1),
            "MM" => (Field::Month, 2),
            "DD" => (Field::Day, 2),
            "DDD" | "IDDD" => (Field::DayOfYear, 3),
            "D" | "ID" => (Field::Weekday, 1),
            "WW" | "IW" => (Field::Week, 2),
            "W" => (Field::WeekOfMonth, 1),
            "J" => (Field::JulianDay, 1),
            _ if let Some(Ok(digits)) = name.strip_prefix("FF").map(str::parse) => {
                (Field::Microsecond, *self.precision.insert(digits) as usize)
            }
            _ => (Field::Year, name.len()),
        };
        let (number, length) = self.number((!has_any_width).then_some(width), pattern)?;
        self.has_short_year |= field == Field::Year && width <= 2;
        let value = match field {
            Field::Year if name == "Y,YYY" => thousands * 1000 + number,
            // A short year is the nearest to 2020.
            Field::Year if width < 4 && length < 4 => {
                number
                    + match number {
                        ..70 | 100..520 => 2000,
                        70..100 => 1900,
                        _ => 1000,
                    }
            }
            Field::Millisecond => number * 10_i64.pow(3_u32.saturating_sub(length)),
            Field::Microsecond => number * 10_i64.pow(6_u32.saturating_sub(length)),
            Field::Weekday => (number + if name == "D" { 5 } else { 6 }).rem_euclid(7),
            _ => number,
        };
        Ok((field, value))
    }

    /// A field's value. One that is 0 counts as not given.
    fn get(&self, field: Field) -> Option<i64> {
        self.fields.get(&field).copied().filter(|value| *value != 0)
    }

    /// The year, with 0 for 1 BC.
    fn year(&self) -> Option<i64> {
        let sign = if self.get(Field::BeforeChrist).is_some() { -1 } else { 1 };
        let year = match (self.get(Field::Century), self.get(Field::Year)) {
            (Some(century), None) => {
                century.signum() * ((century.abs() - 1) * 100 + if century * sign > 0 { 1 } else { 100 })
            }
            (Some(century), Some(year)) if self.has_short_year => {
                century.signum() * ((century.abs() - 1) * 100 + (year + 99) % 100 + 1)
            }
            (_, year) => year?,
        } * sign;
        Some(year + i64::from(year < 0))
    }

    /// The start of the day, unless there is no such day.
    fn midnight(&self) -> Result<Option<Micros>> {
        if let Some(day) = self.get(Field::JulianDay) {
            return Ok((day - JULIAN_DAY_OF_1970).checked_mul(DAY));
        }
        let is_iso = self.is_iso == Some(true);
        let start_of = |week: i64| (week - 1) * 7 + 1;
        let weekday = self.get(Field::Weekday).filter(|_| is_iso).unwrap_or(0);
        let ordinal = self.get(Field::Week).map(|week| start_of(week) + weekday).or(self.get(Field::DayOfYear));
        if ordinal.is_some() && self.year().is_none() {
            bail!(InvalidDatetimeFormat, "cannot calculate day of year without year information");
        }
        let date = || {
            let year = i32::try_from(self.year().unwrap_or(0)).ok()?;
            let [month, day] =
                [self.get(Field::Month), self.get(Field::WeekOfMonth).map(start_of).or(self.get(Field::Day))];
            match ordinal.filter(|_| month.is_none() || day.is_none()) {
                Some(ordinal) if is_iso => NaiveDate::from_isoywd_opt(year, 1, Weekday::Mon)?
                    .checked_add_signed(chrono::TimeDelta::try_days(ordinal - 1)?),
                Some(ordinal) => NaiveDate::from_yo_opt(year, ordinal.try_into().ok()?),
                None => NaiveDate::from_ymd_opt(
                    year,
                    month.unwrap_or(1).try_into().ok()?,
                    day.unwrap_or(1).try_into().ok()?,
                ),
            }
        };
        Ok(date().map(datetime::midnight_of))
    }

    fn time_of_day(&self) -> Result<Option<Micros>> {
        let seconds = self.get(Field::SecondOfDay).unwrap_or(0);
        let mut hour = self.get(Field::Hour).unwrap_or(seconds / 3600);
        let minute = self.get(Field::Minute).unwrap_or(seconds / 60 % 60);
        let second = self.get(Field::Second).unwrap_or(seconds % 60);
        if self.has_twelve_hours {
            if !(1..=12).contains(&hour) {
                let error =
                    Code::InvalidDatetimeFormat.error(format_args!("hour \"{hour}\" is invalid for the 12-hour clock"));
                return Err(error.hint("Use the 24-hour clock, or give an hour between 1 and 12."));
            }
            hour = hour % 12 + 12 * self.get(Field::Afternoon).unwrap_or(0);
        }
        let micros = 1000 * self.get(Field::Millisecond).unwrap_or(0) + self.get(Field::Microsecond).unwrap_or(0);
        let fits = [(hour, 24), (minute, 60), (second, 60), (micros, SECOND)]
            .iter()
            .all(|(value, end)| (0..*end).contains(value));
        let unit = 10_i64.pow(6 - self.precision.unwrap_or(6));
        Ok(fits.then(|| hour * HOUR + minute * MINUTE + second * SECOND + (micros + unit / 2) / unit * unit))
    }

    fn zone(&self) -> Result<Option<Zone>> {
        let [hours, minutes] = [Field::ZoneHour, Field::ZoneMinute].map(|field| self.fields.get(&field).copied());
        let [hours_or_zero, minutes_or_zero] = [hours, minutes].map(Option::unwrap_or_default);
        if !(0..16).contains(&hours_or_zero) || !(0..60).contains(&minutes_or_zero) {
            bail!(InvalidTimeZoneDisplacement, "time zone displacement out of range");
        }
        let east = self.get(Field::ZoneSign).unwrap_or(1) * (hours_or_zero * 3600 + minutes_or_zero * 60);
        Ok(hours.or(minutes).map(|_| Zone::Fixed(east as i32)))
    }
}
