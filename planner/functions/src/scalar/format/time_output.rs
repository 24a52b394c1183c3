//! `to_char` of a timestamp or an interval.

use std::fmt::Write;

use chrono::{Datelike, NaiveDateTime};
use stardb_storage::{Micros, Type};
use stardb_types::value::Value;
use stardb_types::value::datetime::{self, DAY, HOUR, JULIAN_DAY_OF_1970, MINUTE, MONTHS, SECOND, WEEKDAYS};
use stardb_types::{Error, Result};

use super::template::{Pattern, Piece, TIME_PATTERNS, pieces};
use super::{ordinal_suffix, roman};
use crate::function::Args;
use crate::scalar::time::zone_of;

pub(super) fn to_char(args: &Args) -> Result<Value<'static>> {
    let zone = zone_of(args, 0);
    let (date, clock) = match &args[0] {
        Value::Interval(interval) if interval.micros >= 0 => (None, interval.micros),
        Value::Interval(_) => return Err(Error::unsupported("to_char of a negative interval")),
        time if !datetime::is_finite(time.int()) => return Ok(Value::Null),
        time => (Some(datetime::civil(zone.to_local(time.int()))?), zone.to_local(time.int()).rem_euclid(DAY)),
    };
    let mut text = String::new();
    for piece in pieces(args[1].text(), TIME_PATTERNS, true) {
        let Pattern { name, spelling, is_trimmed: trimmed, ordinal } = match piece {
            Piece::Literal(character, _) => {
                text.push(character);
                continue;
            }
            Piece::Pattern(pattern) => pattern,
        };
        let number = clock_number(name, clock).or_else(|| match (&args[0], name) {
            (Value::Interval(interval), "DD") => Some((interval.days.into(), 2)),
            (Value::Interval(interval), "MM") => Some(((interval.months % 12).into(), 2)),
            (Value::Interval(interval), "YYYY") => Some(((interval.months / 12).into(), 4)),
            _ => date_number(name, date?),
        });

        if let Some((number, width)) = number {
            let width = if trimmed && !name.starts_with("FF") && !matches!(name, "MS" | "US") { 0 } else { width };
            let mut digits = format!("{number:0width$}", width = width + usize::from(number < 0 && width > 0));
            if name == "Y,YYY" {
                digits = format!("{},{:03}", number / 1000, number % 1000);
            }
            text += &digits;
            text.extend(ordinal.map(|suffix| ordinal_suffix(&digits, suffix == "TH")));
            continue;
        }
        let (word, width) = match (name, date) {
            ("AM" | "PM", _) => (if clock % DAY < 12 * HOUR { "AM" } else { "PM" }.to_owned(), 0),
            ("A.M." | "P.M.", _) => (if clock % DAY < 12 * HOUR { "A.M." } else { "P.M." }.to_owned(), 0),
            ("AD" | "BC", Some(date)) => (if date.year_ce().0 { "AD" } else { "BC" }.to_owned(), 0),
            ("A.D." | "B.C.", Some(date)) => (if date.year_ce().0 { "A.D." } else { "B.C." }.to_owned(), 0),
            ("RM", Some(date)) => (roman(date.month()), 4),
            ("FX", _) => continue,
            ("MONTH", Some(date)) => (MONTHS[date.month0() as usize].to_owned(), 9),
            ("MON", Some(date)) => (MONTHS[date.month0() as usize][..3].to_owned(), 0),
            ("DAY", Some(date)) => (WEEKDAYS[date.weekday().num_days_from_sunday() as usize].to_owned(), 9),
            ("DY", Some(date)) => (WEEKDAYS[date.weekday().num_days_from_sunday() as usize][..3].to_owned(), 0),
            ("TZ", Some(_)) if args.types[0] == Type::Timestamp => (String::new(), 0),
            ("TZ", Some(_)) => (zone.abbreviation_at(args[0].int()), 0),
            ("OF", Some(_)) => (datetime::offset_text(zone.offset_at(args[0].int()) / 60 * 60), 0),
            ("TZH", Some(_)) => (datetime::offset_text(zone.offset_at(args[0].int()))[..3].to_owned(), 0),
            ("TZM", Some(_)) => (format!("{:02}", zone.offset_at(args[0].int()).abs() / 60 % 60), 0),
            _ => return Err(Error::unsupported(format_args!("the pattern {spelling} for an interval"))),
        };
        let word = match spelling {
            _ if spelling == name => word.to_uppercase(),
            _ if spelling.starts_with(char::is_lowercase) => word.to_lowercase(),
            _ => word,
        };
        _ = write!(text, "{word:width$}", width = if trimmed { 0 } else { width });
    }
    Ok((!args[1].text().is_empty()).then_some(text).into())
}

/// The number that a pattern of the time of day stands for, and its width.
fn clock_number(pattern: &str, clock: Micros) -> Option<(i64, usize)> {
    let fraction = |digits: u32| (clock % SECOND / 10_i64.pow(6 - digits), digits as usize);
    Some(match pattern {
        "HH24" => (clock / HOUR, 2),
        "HH" | "HH12" => ((clock / HOUR + 11) % 12 + 1, 2),
        "MI" => (clock % HOUR / MINUTE, 2),
        "SS" => (clock % MINUTE / SECOND, 2),
        "SSSS" | "SSSSS" => (clock / SECOND, 0),
        "MS" => fraction(3),
        "US" => fraction(6),
        _ => fraction(pattern.strip_prefix("FF")?.parse().ok()?),
    })
}

fn date_number(pattern: &str, date: NaiveDateTime) -> Option<(i64, usize)> {
    let iso_year = date.iso_week().year();
    let iso_year = if iso_year > 0 { iso_year } else { 1 - iso_year }.unsigned_abs();
    let (number, width) = match pattern {
        "CC" => return Some((i64::from(date.year_ce().1.div_ceil(100)) * if date.year_ce().0 { 1 } else { -1 }, 2)),
        "J" => return Some((i64::from(date.date().to_epoch_days()) + JULIAN_DAY_OF_1970, 0)),
        "IYY" | "IY" | "I" => (iso_year % 10_u32.pow(pattern.len() as u32), pattern.len()),
        "IDDD" => (date.iso_week().week0() * 7 + date.weekday().number_from_monday(), 3),
        "YYYY" | "Y,YYY" => (date.year_ce().1, 4),
        "YYY" | "YY" | "Y" => (date.year_ce().1 % 10_u32.pow(pattern.len() as u32), pattern.len()),
        "IYYY" => (iso_year, 4),
        "Q" => (date.quarter(), 1),
        "MM" => (date.month(), 2),
        "WW" => (date.ordinal0() / 7 + 1, 2),
        "IW" => (date.iso_week().week(), 2),
        "W" => (date.day0() / 7 + 1, 1),
        "DDD" => (date.ordinal(), 3),
        "DD" => (date.day(), 2),
        "D" => (date.weekday().number_from_sunday(), 1),
        "ID" => (date.weekday().number_from_monday(), 1),
        _ => return None,
    };
    Some((number.into(), width))
}
