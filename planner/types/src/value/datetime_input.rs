//! Reads dates and timestamps in the spellings that PostgreSQL reads.

use chrono::NaiveDate;
use stardb_storage::{Micros, Type};

use super::datetime::{self, DAY, HOUR, MINUTE, MONTHS, SECOND, WEEKDAYS};
use super::{Locale, Zone};
use crate::error::excerpt;
use crate::{Code, Result};

/// The fast path for `YYYY-MM-DD HH:MM:SS[.ffffff][Z|+HH[:MM]]`, which is what programs send. Anything else, invalid
/// input included, gives `None` and is left to the general parser.
#[inline]
pub(super) fn iso_timestamptz(text: &[u8], zone: &Zone) -> Option<Micros> {
    let (head, mut rest) = text.split_first_chunk::<19>()?;
    let pair = |tens: u8, ones: u8| {
        let tens = tens.wrapping_sub(b'0');
        let ones = ones.wrapping_sub(b'0');
        (tens < 10 && ones < 10).then(|| u32::from(tens * 10 + ones))
    };
    let at = |position: usize| pair(head[position], head[position + 1]);
    if !matches!((head[4], head[7], head[10], head[13], head[16]), (b'-', b'-', b' ' | b'T', b':', b':')) {
        return None;
    }
    let year = at(0)? * 100 + at(2)?;
    let hour = at(11)?;
    let minute = at(14)?;
    let second = at(17)?;
    if year == 0 || hour > 23 || minute > 59 || second > 59 {
        return None;
    }
    let days = NaiveDate::from_ymd_opt(year as i32, at(5)?, at(8)?)?.to_epoch_days();
    let mut local = Micros::from(days) * DAY + Micros::from(hour * 3600 + minute * 60 + second) * SECOND;
    if let [b'.', fraction @ ..] = rest {
        let digits = fraction.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let unit = [100_000, 10_000, 1000, 100, 10, 1].get(digits.checked_sub(1)?)?;
        local += unit * fraction[..digits].iter().fold(0, |sum, digit| sum * 10 + Micros::from(digit - b'0'));
        rest = &fraction[digits..];
    }
    let (sign, hours, minutes) = match *rest {
        [] => return Some(zone.to_instant(local)),
        [b'Z'] => return Some(local),
        [sign @ (b'+' | b'-'), a, b] => (sign, pair(a, b)?, 0),
        [sign @ (b'+' | b'-'), a, b, b':', c, d] => (sign, pair(a, b)?, pair(c, d)?),
        _ => return None,
    };
    let offset = Micros::from(hours * 60 + minutes) * MINUTE;
    (hours < 16 && minutes < 60).then_some(if sign == b'+' { local - offset } else { local + offset })
}

pub fn parse_timestamptz(text: &str, locale: &Locale) -> Result<Micros> {
    iso_timestamptz(text.as_bytes(), &locale.zone).map_or_else(|| any_timestamptz(text, locale), Ok)
}

fn any_timestamptz(text: &str, locale: &Locale) -> Result<Micros> {
    let (local, zone) = parse(text, &Type::Timestamptz, locale)?;
    Ok(zone.unwrap_or(locale.zone).to_instant(local))
}

pub fn parse_timestamp(text: &str, locale: &Locale) -> Result<Micros> {
    // An offset, which this type passes over, is left to the general parser.
    let is_local = text.get(19..).is_some_and(|rest| rest.bytes().all(|byte| byte == b'.' || byte.is_ascii_digit()));
    let local = is_local.then(|| iso_timestamptz(text.as_bytes(), &Zone::default())).flatten();
    local.map_or_else(|| Ok(parse(text, &Type::Timestamp, locale)?.0), Ok)
}

pub fn parse_date(text: &str, locale: &Locale) -> Result<i64> {
    Ok(datetime::timestamp_to_date(parse(text, &Type::Date, locale)?.0))
}

/// A time of day, which a date before it and a zone after it do not change.
pub fn parse_time(text: &str, locale: &Locale) -> Result<Micros> {
    if text.trim_ascii().eq_ignore_ascii_case("allballs") {
        return Ok(0);
    }
    let has_clock = text.contains(':') || text.trim_ascii().eq_ignore_ascii_case("now");
    match parse(&format!("1970-01-01 {text}"), &Type::Time, locale) {
        Ok((micros @ 0..=DAY, _)) if has_clock || text.contains(|digit: char| digit.is_ascii_digit()) => Ok(micros),
        Ok((micros, _)) if micros > DAY => Err(Code::DatetimeFieldOverflow
            .error(format_args!("date/time field value out of range: \"{}\"", excerpt(text)))),
        _ => match parse(text, &Type::Time, locale) {
            Ok((local, _)) if has_clock => Ok(local.rem_euclid(DAY)),
            Err(error) => Err(error),
            Ok(_) => Err(Code::InvalidDatetimeFormat
                .error(format_args!("invalid input syntax for type time: \"{}\"", excerpt(text)))),
        },
    }
}

enum InputError {
    Syntax,
    Overflow,
    /// The day or the month does not exist, perhaps because they are the other way round.
    DayOrMonth,
    Offset,
    UnknownZone(String),
}

/// A wall-clock time, and its zone if the text names one.
fn parse(text: &str, data_type: &Type, locale: &Locale) -> Result<(Micros, Option<Zone>)> {
    let lower = text.trim_ascii().to_ascii_lowercase();
    let parsed = match lower.as_str() {
        "infinity" | "+infinity" => Ok((Micros::MAX, None)),
        "-infinity" => Ok((Micros::MIN, None)),
        "epoch" => Ok((0, Some(Zone::default()))),
        "now" => Ok((locale.zone.to_local(locale.now), Some(Zone::Fixed(locale.zone.offset_at(locale.now))))),
        _ => Fields::read(&lower, locale).and_then(|fields| fields.finish(locale, *data_type == Type::Date)),
    };
    parsed.map_err(|error| {
        let text = excerpt(text);
        let overflow =
            || Code::DatetimeFieldOverflow.error(format_args!("date/time field value out of range: \"{text}\""));
        match error {
            InputError::Syntax => {
                Code::InvalidDatetimeFormat.error(format_args!("invalid input syntax for type {data_type}: \"{text}\""))
            }
            InputError::Overflow => overflow(),
            InputError::DayOrMonth if locale.day_first => {
                overflow().hint("If the month comes first, SET DateStyle = 'ISO, MDY'.")
            }
            InputError::DayOrMonth => overflow().hint("If the day comes first, SET DateStyle = 'ISO, DMY'."),
            InputError::Offset => {
                Code::InvalidTimeZoneDisplacement.error(format_args!("time zone displacement out of range: \"{text}\""))
            }
            InputError::UnknownZone(name) => {
                Code::InvalidParameterValue.error(format_args!("time zone \"{name}\" not recognized"))
            }
        }
    })
}

#[derive(Default)]
struct Fields<'a> {
    /// The date's numbers, in the order written.
    numbers: Vec<&'a str>,
    named_month: Option<u32>,
    /// Midnight of `today`, `tomorrow` or `yesterday`.
    named_day: Option<Micros>,
    time_of_day: Option<Micros>,
    afternoon: Option<bool>,
    zone: Option<Zone>,
    before_christ: bool,
}

fn set_once<T>(slot: &mut Option<T>, value: T) -> Result<(), InputError> {
    slot.replace(value).map_or(Ok(()), |_| Err(InputError::Syntax))
}

fn split_while(text: &str, belongs: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|character| !belongs(character)).unwrap_or(text.len()))
}

fn position_of(names: &[&str], word: &str) -> Option<usize> {
    let spellings = ["sept", "tues", "weds", "thur", "thurs"];
    let prefix = if word.len() == 3 || spellings.contains(&word) { word.get(..3) } else { None };
    names.iter().position(|name| {
        name.eq_ignore_ascii_case(word) || prefix.is_some_and(|prefix| name[..3].eq_ignore_ascii_case(prefix))
    })
}

impl<'a> Fields<'a> {
    fn read(mut rest: &'a str, locale: &Locale) -> Result<Self, InputError> {
        let mut fields = Self::default();
        while let Some(first) = rest.chars().next() {
            rest = match first {
                '0'..='9' => fields.read_digits(rest)?,
                'a'..='z' => fields.read_word(rest, locale)?,
                '+' | '-' if fields.has_date() || fields.time_of_day.is_some() && first == '+' => {
                    let (digits, after) = split_while(rest[1..].trim_start(), |c| c.is_ascii_digit() || c == ':');
                    let error = if digits.is_empty() { InputError::Syntax } else { InputError::Offset };
                    let east = Zone::parse_offset(digits).ok_or(error)?;
                    set_once(&mut fields.zone, Zone::Fixed(if first == '-' { -east } else { east }))?;
                    after
                }
                '-' | '/' | '.' if fields.numbers.is_empty() && fields.named_month.is_none() => {
                    return Err(InputError::Syntax);
                }
                ' ' | '\t' | ',' | '-' | '/' | '.' | '{' | '}' | '(' | ')' | '[' | ']' | '"' => &rest[1..],
                _ => return Err(InputError::Syntax),
            };
        }
        Ok(fields)
    }

    fn has_date(&self) -> bool {
        self.named_day.is_some() || self.numbers.len() + usize::from(self.named_month.is_some()) >= 3
    }

    fn read_digits(&mut self, text: &'a str) -> Result<&'a str, InputError> {
        let (digits, after) = split_while(text, |c| c.is_ascii_digit());
        if after.starts_with(':') || self.has_date() {
            let (clock, after) = split_while(text, |c| c.is_ascii_digit() || c == ':' || c == '.');
            set_once(&mut self.time_of_day, time_of_day(clock)?)?;
            return Ok(after);
        }
        let stands_alone = self.numbers.is_empty() && self.named_month.is_none() && !after.starts_with(['-', '/', '.']);
        if stands_alone && matches!(digits.len(), 6 | 8) {
            let (year, rest) = digits.split_at(digits.len() - 4);
            self.numbers.extend([year, &rest[2..]]);
            self.named_month = Some(rest[..2].parse().map_err(|_| InputError::Syntax)?);
            // A packed date starts with its year, however short.
            self.numbers.swap(0, 1);
        } else {
            self.numbers.push(digits);
        }
        Ok(after)
    }

    fn read_word(&mut self, text: &'a str, locale: &Locale) -> Result<&'a str, InputError> {
        let (word, after) = split_while(text, |c| c.is_ascii_alphabetic());
        let today = locale.zone.to_local(locale.now).div_euclid(DAY) * DAY;
        match word {
            "t" | "at" | "on" | "ad" => {}
            "j" if let (digits, after) = split_while(after, |c| c.is_ascii_digit())
                && let Ok(day) = digits.parse::<i32>()
                && !after.starts_with('.') =>
            {
                set_once(
                    &mut self.named_day,
                    (i64::from(day) - datetime::JULIAN_DAY_OF_1970).checked_mul(DAY).ok_or(InputError::Overflow)?,
                )?;
                return Ok(after);
            }
            "bc" => self.before_christ = true,
            "am" | "pm" => set_once(&mut self.afternoon, word == "pm")?,
            "today" => set_once(&mut self.named_day, today)?,
            "tomorrow" => set_once(&mut self.named_day, today + DAY)?,
            "yesterday" => set_once(&mut self.named_day, today - DAY)?,
            _ if position_of(&WEEKDAYS, word).is_some() => {}
            _ => match position_of(&MONTHS, word) {
                Some(month) => set_once(&mut self.named_month, month as u32 + 1)?,
                None => {
                    let (name, after) = split_while(text, |c| !c.is_ascii_whitespace());
                    let error = if name.contains(['/', '+', '-']) {
                        InputError::UnknownZone(excerpt(name))
                    } else {
                        InputError::Syntax
                    };
                    set_once(&mut self.zone, Zone::parse_in_value(name).ok_or(error)?)?;
                    return Ok(after);
                }
            },
        }
        Ok(after)
    }

    fn midnight(&self, locale: &Locale) -> Result<Micros, InputError> {
        let number = |digits: &str| digits.parse::<u32>().map_err(|_| InputError::Overflow);
        let (year, month, day) = match (self.numbers.as_slice(), self.named_month, self.named_day) {
            ([], None, Some(midnight)) => return Ok(midnight),
            (&[year, day], Some(month), None) if year.len() > 2 => (year, month, day),
            (&[day, year], Some(month), None) => (year, month, day),
            (&[year, month, day], None, None) if year.len() > 2 => (year, number(month)?, day),
            (&[day, month, year], None, None) if locale.day_first => (year, number(month)?, day),
            (&[month, day, year], None, None) => (year, number(month)?, day),
            _ => return Err(InputError::Syntax),
        };
        let year = match i32::try_from(number(year)?).map_err(|_| InputError::Overflow)? {
            0 if year.len() > 2 || self.before_christ => return Err(InputError::Overflow),
            written if self.before_christ => 1 - written,
            written if year.len() <= 2 => written + if written < 70 { 2000 } else { 1900 },
            written => written,
        };
        let day = number(day)?;
        let error = if month > 12 && day <= 12 { InputError::DayOrMonth } else { InputError::Overflow };
        Ok(datetime::midnight_of(NaiveDate::from_ymd_opt(year, month, day).ok_or(error)?))
    }

    fn finish(self, locale: &Locale, date_only: bool) -> Result<(Micros, Option<Zone>), InputError> {
        let written = self.time_of_day.unwrap_or(0);
        let time_of_day = match self.afternoon {
            None => written,
            Some(_) if written >= 13 * HOUR => return Err(InputError::Overflow),
            Some(afternoon) => written % (12 * HOUR) + if afternoon { 12 * HOUR } else { 0 },
        };
        let local = self.midnight(locale)?.saturating_add(if date_only { 0 } else { time_of_day });
        Ok((datetime::checked(Some(local)).map_err(|_| InputError::Overflow)?, self.zone))
    }
}

/// Reads `H:MM`, `H:MM:SS.ffffff`, `MM:SS.ffffff`, `HHMM` or `HHMMSS`.
fn time_of_day(clock: &str) -> Result<Micros, InputError> {
    let (whole, fraction) = clock.split_at(clock.find('.').unwrap_or(clock.len()));
    let parts: Vec<&str> = match whole.len() {
        _ if whole.contains(':') => whole.split(':').collect(),
        4 | 6 => (0..whole.len()).step_by(2).map(|start| &whole[start..start + 2]).collect(),
        _ => return Err(InputError::Syntax),
    };
    let parts = parts.iter().map(|part| part.parse::<u32>().map(Micros::from).map_err(|_| InputError::Syntax));
    let (hour, minute, second) = match parts.collect::<Result<Vec<_>, _>>()?[..] {
        [hour, minute] if fraction.is_empty() => (hour, minute, 0),
        [minute, second] => (0, minute, second),
        [hour, minute, second] => (hour, minute, second),
        _ => return Err(InputError::Syntax),
    };
    let fraction: f64 = format!("0{fraction}").parse().map_err(|_| InputError::Syntax)?;
    if hour > 24 || minute > 59 || second > 60 {
        return Err(InputError::Overflow);
    }
    let total = hour * HOUR + minute * MINUTE + second * SECOND + (fraction * 1e6).round_ties_even() as Micros;
    if total > DAY { Err(InputError::Overflow) } else { Ok(total) }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn the_iso_path_agrees_with_the_general_parser() {
        let mut random = StdRng::seed_from_u64(2);
        let locale = Locale { zone: Zone::parse("America/New_York").unwrap(), ..Locale::default() };
        let mut taken = 0;
        for _ in 0..20_000 {
            let [year, month, day, hour, minute, second] =
                [2200, 14, 33, 26, 62, 62].map(|end| random.random_range(0..end));
            let fraction = ["", ".5", ".000123", ".1234567", "."].choose(&mut random).unwrap();
            let zone = ["", "Z", "+05", "-03:30", "+16", "+0530", "-04:60"].choose(&mut random).unwrap();
            let text = format!("{year:04}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}{fraction}{zone}");
            if let Some(fast) = iso_timestamptz(text.as_bytes(), &locale.zone) {
                assert_eq!(Some(fast), any_timestamptz(&text, &locale).ok(), "{text}");
                let general = parse(&text, &Type::Timestamp, &locale).unwrap().0;
                assert_eq!(parse_timestamp(&text, &locale).unwrap(), general, "{text}");
                taken += 1;
            }
        }
        assert!(taken > 2000);
    }
}
