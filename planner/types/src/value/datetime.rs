//! Calendar arithmetic on dates and timestamps, and their ISO text.

use std::fmt::Write;

use chrono::{DateTime, Datelike, Months, NaiveDate, NaiveDateTime, NaiveTime};
use stardb_storage::Micros;

pub use super::datetime_input::{parse_date, parse_timestamp, parse_timestamptz};
use super::{Interval, Zone};
use crate::{Code, Error, Result, bail};

pub const SECOND: Micros = 1_000_000;
pub const MINUTE: Micros = 60 * SECOND;
pub const HOUR: Micros = 60 * MINUTE;
pub const DAY: Micros = 24 * HOUR;
pub const JULIAN_DAY_OF_1970: i64 = 2_440_588;
/// Dates that stand for `-infinity` and `infinity`. Timestamps use the ends of their range.
pub const DATE_ENDS: [i64; 2] = [i32::MIN as i64, i32::MAX as i64];
/// From 4714 BC, as in PostgreSQL, to the year 250,000.
pub const RANGE: std::ops::Range<Micros> = -210_866_803_200_000_000..7_827_070_780_800_000_000;

pub const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
pub const WEEKDAYS: [&str; 7] = ["Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"];

pub fn out_of_range() -> Error {
    Code::DatetimeFieldOverflow.error("timestamp out of range")
}

pub fn is_finite(time: Micros) -> bool {
    !matches!(time, Micros::MIN | Micros::MAX)
}

/// Checks that the result of some arithmetic exists and is in the range of timestamps.
pub fn checked(time: Option<Micros>) -> Result<Micros> {
    time.filter(|time| RANGE.contains(time)).ok_or_else(out_of_range)
}

pub fn civil(time: Micros) -> Result<NaiveDateTime> {
    Ok(DateTime::from_timestamp_micros(time).ok_or_else(out_of_range)?.naive_utc())
}

pub fn midnight_of(date: NaiveDate) -> Micros {
    date.and_time(NaiveTime::MIN).and_utc().timestamp_micros()
}

pub fn date_to_timestamp(days: i64) -> Result<Micros> {
    match DATE_ENDS.iter().position(|end| *end == days) {
        Some(end) => Ok([Micros::MIN, Micros::MAX][end]),
        None => checked(days.checked_mul(DAY)),
    }
}

pub fn timestamp_to_date(time: Micros) -> i64 {
    if is_finite(time) { time.div_euclid(DAY) } else { DATE_ENDS[usize::from(time > 0)] }
}

/// Adds months and days on the wall clock of a zone, and the rest as elapsed time.
pub fn add_interval(mut time: Micros, interval: Interval, zone: &Zone) -> Result<Micros> {
    if !is_finite(time) {
        return Ok(time);
    }
    if interval.months != 0 {
        let local = civil(zone.to_local(time))?;
        let months = Months::new(interval.months.unsigned_abs());
        let moved =
            if interval.months > 0 { local.checked_add_months(months) } else { local.checked_sub_months(months) };
        time = zone.to_instant(checked(moved.map(|local| local.and_utc().timestamp_micros()))?);
    }
    if interval.days != 0 {
        let days = i64::from(interval.days).checked_mul(DAY);
        time = zone.to_instant(checked(days.and_then(|days| zone.to_local(time).checked_add(days)))?);
    }
    checked(time.checked_add(interval.micros))
}

/// Cuts an instant down to the start of its second, minute, hour, day and so on in a zone.
pub fn truncate(unit: &str, time: Micros, zone: &Zone) -> Result<Micros> {
    let unit = super::interval::unit_name(unit).unwrap_or(unit);
    let width = match unit {
        _ if !is_finite(time) => return Ok(time),
        "microsecond" => 1,
        "millisecond" => 1000,
        "second" => SECOND,
        "minute" => MINUTE,
        "hour" => HOUR,
        _ => return Ok(zone.to_instant(midnight_of(truncate_date(unit, civil(zone.to_local(time))?.date())?))),
    };
    // The offset stays, so that the hour which occurs twice in autumn gives two results.
    Ok(time - zone.to_local(time).rem_euclid(width))
}

fn truncate_date(unit: &str, date: NaiveDate) -> Result<NaiveDate> {
    let first_of = |span: i32| (date.year() - 1).div_euclid(span) * span + 1;
    let (year, month) = match unit {
        "day" => return Ok(date),
        "week" => return Ok(date.week(chrono::Weekday::Mon).first_day()),
        "month" => (date.year(), date.month()),
        "quarter" => (date.year(), date.month0() / 3 * 3 + 1),
        "year" => (date.year(), 1),
        "decade" => (date.year().div_euclid(10) * 10, 1),
        "century" => (first_of(100), 1),
        "millennium" => (first_of(1000), 1),
        _ => bail!(InvalidParameterValue, "unit \"{unit}\" not recognized"),
    };
    NaiveDate::from_ymd_opt(year, month, 1).ok_or_else(out_of_range)
}

/// `+05`, `+05:30` or `-04:56:02`.
pub fn offset_text(seconds: i32) -> String {
    let sign = if seconds < 0 { '-' } else { '+' };
    let total = seconds.abs();
    let mut text = format!("{sign}{:02}", total / 3600);
    if total % 3600 != 0 {
        _ = write!(text, ":{:02}", total / 60 % 60);
    }
    if total % 60 != 0 {
        _ = write!(text, ":{:02}", total % 60);
    }
    text
}

/// Writes a length of time as `HH:MM:SS` with the fraction that it needs.
pub fn write_clock(micros: u64, out: &mut String) {
    let seconds = micros / SECOND as u64;
    write_padded(seconds / 3600, 2, out);
    for part in [seconds / 60 % 60, seconds % 60] {
        out.push(':');
        write_padded(part, 2, out);
    }
    if !micros.is_multiple_of(SECOND as u64) {
        out.push('.');
        write_padded(micros % SECOND as u64, 6, out);
        out.truncate(out.trim_end_matches('0').len());
    }
}

/// Writes a number with at least so many digits, several times as fast as `write!` does.
#[inline]
fn write_padded(number: u64, width: usize, out: &mut String) {
    if width == 2 && number < 100 {
        return out.extend([number / 10, number % 10].map(|digit| char::from(b'0' | digit as u8 & 15)));
    }
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(number);
    (digits.len()..width).for_each(|_| out.push('0'));
    out.push_str(digits);
}

/// Writes the date of a wall-clock time, then, given a separator, its time of day and `suffix`.
pub fn write_local(local: Micros, separator: Option<char>, suffix: &str, out: &mut String) {
    let Some(time) = civil(local).ok() else {
        return out.push_str(if local > 0 { "infinity" } else { "-infinity" });
    };
    let (common_era, year) = time.year_ce();
    write_padded(year.into(), 4, out);
    for part in [time.month(), time.day()] {
        out.push('-');
        write_padded(part.into(), 2, out);
    }
    if let Some(separator) = separator {
        out.push(separator);
        write_clock(local.rem_euclid(DAY) as u64, out);
        out.push_str(suffix);
    }
    if !common_era {
        out.push_str(" BC");
    }
}

/// An instant in RFC 3339, in UTC.
pub fn rfc3339(instant: Micros) -> String {
    let mut text = String::new();
    write_local(instant, Some('T'), "Z", &mut text);
    text
}
