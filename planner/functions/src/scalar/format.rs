//! `to_char` for times and numbers, and `to_timestamp` and `to_date`, which read its time patterns.

use std::fmt::Write;

use bigdecimal::{BigDecimal, Signed};
use chrono::{Datelike, NaiveDateTime};
use stardb_storage::{Micros, Type};
use stardb_types::value::datetime::{self, HOUR, MINUTE, MONTHS, SECOND, WEEKDAYS};
use stardb_types::value::{Value, numeric};
use stardb_types::{Error, Result, bail};

use super::time::zone_of;
use crate::function::{Args, FunctionRegistry};

/// Longest first, so that a pattern is not taken for a shorter one that it starts with.
const PATTERNS: &[&str] = &[
    "MONTH", "Y,YYY", "SSSSS", "HH24", "HH12", "YYYY", "IYYY", "IDDD", "SSSS", "A.M.", "P.M.", "A.D.", "B.C.", "MON",
    "DAY", "DDD", "YYY", "IYY", "TZH", "TZM", "FF1", "FF2", "FF3", "FF4", "FF5", "FF6", "FM", "FX", "TM", "HH", "MI",
    "SS", "MS", "US", "AM", "PM", "AD", "BC", "CC", "DY", "DD", "ID", "IW", "IY", "MM", "OF", "RM", "TZ", "WW", "YY",
    "D", "I", "J", "Q", "W", "Y",
];

pub(super) fn register(functions: &mut FunctionRegistry) {
    for name in ["timestamptz", "timestamp", "interval"] {
        functions.add("to_char", &format!("{name}, text -> text"), time_to_char);
    }
    functions.add("to_char", "numeric, text -> text", |args| number_to_char(args[0].numeric(), args[1].text()));
    functions.add("to_char", "int8, text -> text", |args| number_to_char(&args[0].int().into(), args[1].text()));
    functions.add("to_char", "float8, text -> text", |args| {
        // Round the binary value and not its decimal form, since a final 5 in that form is seldom exact.
        let places = args[1].text().split_once(['.', 'D']).map_or(0, |(_, places)| places.matches(['9', '0']).count());
        number_to_char(&numeric::parse(&format!("{:.places$}", args[0].float()))?, args[1].text())
    });
    functions.add("to_timestamp", "text, text -> timestamptz", |args| {
        Ok(datetime::parse_timestamptz(&as_iso(args)?, &args.locale())?.into())
    });
    functions
        .add("to_date", "text, text -> date", |args| Ok(datetime::parse_date(&as_iso(args)?, &args.locale())?.into()));
}

enum Piece<'a> {
    Literal(&'a str),
    /// A pattern's name, its spelling in the template, and whether FM removes its padding.
    Pattern(&'static str, &'a str, bool),
}

fn pieces(mut template: &str) -> Vec<Piece<'_>> {
    let mut pieces = Vec::new();
    let mut fill_mode = false;
    while let Some(first) = template.chars().next() {
        let spelt = |name: &&&str| {
            let title = matches!(**name, "MONTH" | "MON" | "DAY" | "DY")
                .then(|| name[..1].to_owned() + &name[1..].to_lowercase());
            template.starts_with(**name)
                || template.starts_with(&name.to_lowercase())
                || title.is_some_and(|title| template.starts_with(&title))
        };
        let (piece, length) = match PATTERNS.iter().find(spelt) {
            Some(&"FM") => {
                fill_mode = true;
                template = &template[2..];
                continue;
            }
            Some(name) => (Piece::Pattern(name, &template[..name.len()], std::mem::take(&mut fill_mode)), name.len()),
            None if first == '"' => {
                let quoted = template[1..].split('"').next().unwrap_or_default();
                (Piece::Literal(quoted), template.len().min(quoted.len() + 2))
            }
            None => (Piece::Literal(&template[..first.len_utf8()]), first.len_utf8()),
        };
        pieces.push(piece);
        template = &template[length..];
    }
    pieces
}

fn unsupported(pattern: &str) -> Error {
    Error::unsupported(format_args!("the pattern {pattern} here"))
}

fn time_to_char(args: &Args) -> Result<Value<'static>> {
    let zone = zone_of(args, 0);
    let (date, clock) = match &args[0] {
        Value::Interval(interval) if interval.micros >= 0 => (None, interval.micros),
        Value::Interval(_) => return Err(Error::unsupported("to_char of a negative interval")),
        time if !datetime::is_finite(time.int()) => return Ok(Value::Null),
        time => {
            (Some(datetime::civil(zone.to_local(time.int()))?), zone.to_local(time.int()).rem_euclid(datetime::DAY))
        }
    };
    let mut text = String::new();
    let mut after_number = false;
    for piece in pieces(args[1].text()) {
        let (name, spelling, trimmed) = match piece {
            Piece::Literal("t" | "T") if after_number && args[1].text().to_lowercase().contains("th") => {
                return Err(unsupported("TH"));
            }
            Piece::Literal(literal) => {
                text += literal;
                after_number = false;
                continue;
            }
            Piece::Pattern(name, spelling, trimmed) => (name, spelling, trimmed),
        };
        let number = clock_number(name, clock).or_else(|| match (&args[0], name) {
            (Value::Interval(interval), "DD") => Some((interval.days.into(), 2)),
            _ => date_number(name, date?),
        });
        after_number = number.is_some();
        if let Some((number, width)) = number {
            let width = if trimmed && !name.starts_with("FF") && !matches!(name, "MS" | "US") { 0 } else { width };
            _ = write!(text, "{number:0width$}");
            continue;
        }
        let (word, width) = match (name, date) {
            ("AM" | "PM", _) => (if clock % datetime::DAY < 12 * HOUR { "AM" } else { "PM" }.to_owned(), 0),
            ("MONTH", Some(date)) => (MONTHS[date.month0() as usize].to_owned(), 9),
            ("MON", Some(date)) => (MONTHS[date.month0() as usize][..3].to_owned(), 0),
            ("DAY", Some(date)) => (WEEKDAYS[date.weekday().num_days_from_sunday() as usize].to_owned(), 9),
            ("DY", Some(date)) => (WEEKDAYS[date.weekday().num_days_from_sunday() as usize][..3].to_owned(), 0),
            ("TZ", Some(_)) if args.types[0] == Type::Timestamp => (String::new(), 0),
            ("TZ", Some(_)) => (zone.abbreviation_at(args[0].int()), 0),
            ("OF", Some(_)) => (datetime::offset_text(zone.offset_at(args[0].int()) / 60 * 60), 0),
            ("TZH", Some(_)) => (datetime::offset_text(zone.offset_at(args[0].int()))[..3].to_owned(), 0),
            ("TZM", Some(_)) => (format!("{:02}", zone.offset_at(args[0].int()).abs() / 60 % 60), 0),
            _ => return Err(unsupported(spelling)),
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
    let (number, width) = match pattern {
        "YYYY" => (date.year_ce().1, 4),
        "YYY" | "YY" | "Y" => (date.year_ce().1 % 10_u32.pow(pattern.len() as u32), pattern.len()),
        "IYYY" => (date.iso_week().year().unsigned_abs(), 4),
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

/// Rewrites a text that follows a template in ISO form, for the timestamp parser to check.
fn as_iso(args: &Args) -> Result<String> {
    let mut rest = args[0].text();
    let [mut year, mut month, mut day, mut hour, mut minute, mut second] = ["0001", "1", "1", "0", "0", "0"];
    let mut fraction = "0";
    let mut meridian = "";
    for piece in pieces(args[1].text()) {
        let (field, most) = match piece {
            Piece::Literal(literal) if literal.contains(char::is_alphanumeric) => {
                rest = rest.get(literal.len()..).unwrap_or_default();
                continue;
            }
            Piece::Literal(_) => continue,
            Piece::Pattern(name, spelling, _) => match name {
                "YYYY" => (&mut year, 4),
                "YY" => (&mut year, 2),
                "MM" => (&mut month, 2),
                "MON" | "MONTH" => (&mut month, 0),
                "DD" => (&mut day, 2),
                "HH24" | "HH12" | "HH" => (&mut hour, 2),
                "MI" => (&mut minute, 2),
                "SS" => (&mut second, 2),
                "MS" => (&mut fraction, 3),
                "US" => (&mut fraction, 6),
                "AM" | "PM" => (&mut meridian, 0),
                _ => return Err(unsupported(spelling)),
            },
        };
        rest = rest.trim_start_matches(|character: char| !character.is_alphanumeric());
        let length = match most {
            _ if rest.is_empty() => break,
            0 => rest.bytes().take_while(u8::is_ascii_alphabetic).count(),
            _ => rest.bytes().take(most).take_while(u8::is_ascii_digit).count(),
        };
        if length == 0 {
            bail!(InvalidDatetimeFormat, "\"{}\" does not follow the template \"{}\"", args[0].text(), args[1].text());
        }
        (*field, rest) = rest.split_at(length);
    }
    let century = match year.parse::<u32>() {
        Ok(short) if year.len() == 2 => {
            if short < 70 {
                "20"
            } else {
                "19"
            }
        }
        _ => "",
    };
    Ok(format!("{century}{year:0>0$}-{month}-{day} {hour}:{minute}:{second}.{fraction} {meridian}", 4 - century.len()))
}

/// Formats with a template of `9`, `0`, `,` and `.`, after an optional `FM`.
fn number_to_char(value: &BigDecimal, template: &str) -> Result<Value<'static>> {
    let (pattern, trimmed) = template.strip_prefix("FM").map_or((template, false), |rest| (rest, true));
    let pattern = pattern.replace('D', ".").replace('G', ",");
    let (whole, fraction) = pattern.split_once('.').unwrap_or((&pattern, ""));
    if whole.is_empty()
        || !whole.chars().all(|mark| "90,".contains(mark))
        || !fraction.chars().all(|mark| "90".contains(mark))
    {
        return Err(Error::unsupported(format_args!("the number template \"{template}\""))
            .hint("Use 9, 0, the comma, the point and FM."));
    }
    let rounded = numeric::round(value, fraction.len() as i64);
    let plain = rounded.abs().to_plain_string();
    let (digits, places) = plain.split_once('.').unwrap_or((&plain, ""));
    let sign = if rounded.is_negative() {
        "-"
    } else if trimmed {
        ""
    } else {
        " "
    };
    let digits = if digits == "0" && !fraction.is_empty() { "" } else { digits };
    let positions = whole.matches(['9', '0']).count();
    if digits.len() > positions {
        return Ok(format!("{sign}{}", pattern.replace(['9', '0'], "#")).into());
    }
    let forced = whole.find('0').map_or(0, |first| whole[first..].matches(['9', '0']).count());
    let mut unused = format!("{digits:0>forced$}");
    let mut text = String::new();
    for mark in whole.chars().rev() {
        match mark {
            _ if unused.is_empty() => break,
            ',' => text.insert(0, ','),
            _ => text.insert(0, unused.pop().unwrap_or('0')),
        }
    }
    let width = if trimmed { 0 } else { whole.len() + 1 };
    let mut text = format!("{:>width$}", format!("{sign}{text}"));
    if pattern.contains('.') {
        let kept = if trimmed {
            places.trim_end_matches('0').len().max(fraction.rfind('0').map_or(0, |last| last + 1))
        } else {
            places.len()
        };
        let nothing_shown = kept == 0 && text.is_empty();
        _ = write!(text, "{}.{}", if nothing_shown { "0" } else { "" }, &places[..kept]);
    }
    Ok(text.into())
}
