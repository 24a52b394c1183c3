//! Intervals: months, days and microseconds, which do not convert into each other exactly.

use std::fmt;

use arrow::datatypes::IntervalMonthDayNano;
use stardb_storage::Micros;

use super::datetime::{self, DAY, HOUR, MINUTE, SECOND};
use crate::error::excerpt;
use crate::{Code, Error, Result};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Interval {
    pub months: i32,
    pub days: i32,
    pub micros: Micros,
}

const UNITS: &[&[&str]] = &[
    &["microsecond", "microseconds", "us", "usec", "usecs", "usecond", "useconds"],
    &["millisecond", "milliseconds", "ms", "msec", "msecs", "msecond", "mseconds"],
    &["second", "seconds", "s", "sec", "secs"],
    &["minute", "minutes", "m", "min", "mins"],
    &["hour", "hours", "h", "hr", "hrs"],
    &["day", "days", "d"],
    &["week", "weeks", "w"],
    &["month", "months", "mon", "mons"],
    &["quarter", "qtr"],
    &["year", "years", "y", "yr", "yrs"],
    &["decade", "decades", "dec", "decs"],
    &["century", "centuries", "c", "cent"],
    &["millennium", "millennia", "millenniums", "mil", "mils"],
];

/// The usual name of a unit of time, from any of its spellings.
pub fn unit_name(spelling: &str) -> Option<&'static str> {
    let spelt = |names: &&&[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(spelling));
    UNITS.iter().find(spelt).map(|names| names[0])
}

/// The first and the last field that an interval type is restricted to, as in `DAY TO MINUTE`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct IntervalFields(Option<(&'static str, &'static str)>);

impl IntervalFields {
    pub fn named(fields: &str) -> Self {
        let (first, last) = fields.split_once(" TO ").unwrap_or((fields, fields));
        Self(unit_name(first).zip(unit_name(last)))
    }

    pub fn last(self) -> Option<&'static str> {
        self.0.map(|(_, last)| last)
    }
}

fn out_of_range() -> Error {
    Code::DatetimeFieldOverflow.error("interval out of range")
}

impl Interval {
    pub fn of_micros(micros: Micros) -> Self {
        Self { micros, ..Self::default() }
    }

    /// An elapsed time, split into whole days and the remainder.
    pub fn of_elapsed(micros: Micros) -> Self {
        Self { months: 0, days: (micros / DAY) as i32, micros: micros % DAY }
    }

    /// The length with months of 30 days, by which intervals are compared.
    pub fn span(&self) -> i128 {
        (i128::from(self.months) * 30 + i128::from(self.days)) * i128::from(DAY) + i128::from(self.micros)
    }

    pub fn plus(self, other: Self) -> Result<Self> {
        let sum = || {
            Some(Self {
                months: self.months.checked_add(other.months)?,
                days: self.days.checked_add(other.days)?,
                micros: self.micros.checked_add(other.micros)?,
            })
        };
        sum().ok_or_else(out_of_range)
    }

    pub fn negated(self) -> Result<Self> {
        let negated = || {
            Some(Self {
                months: self.months.checked_neg()?,
                days: self.days.checked_neg()?,
                micros: self.micros.checked_neg()?,
            })
        };
        negated().ok_or_else(out_of_range)
    }

    /// Multiplies or divides each part, and carries fractions of months and days downward.
    pub fn scaled(self, scale: impl Fn(f64) -> f64) -> Result<Self> {
        let to_micro = |value: f64| (value * 1e6).round_ties_even() / 1e6;
        let months = scale(self.months.into());
        let days = scale(self.days.into());
        let carried_days = to_micro(months.fract() * 30.0);
        let carried_seconds = to_micro((days.fract() + carried_days.fract()) * 86_400.0);
        let days = days.trunc() + carried_days.trunc() + (carried_seconds / 86_400.0).trunc();
        let micros = scale(self.micros as f64) + carried_seconds % 86_400.0 * 1e6;
        Self::of_floats(months.trunc(), days, micros.round_ties_even())
    }

    fn of_floats(months: f64, days: f64, micros: f64) -> Result<Self> {
        let counts = f64::from(i32::MIN)..=f64::from(i32::MAX);
        let fits = counts.contains(&months) && counts.contains(&days) && micros.abs() < 9e18;
        fits.then_some(Self { months: months as i32, days: days as i32, micros: micros as Micros })
            .ok_or_else(out_of_range)
    }

    /// Reads an interval whose fields say what a number without a unit is, and whether `1:30` is minutes and seconds.
    pub fn parse_fields(text: &str, fields: IntervalFields) -> Result<Self> {
        let text = text.trim_ascii();
        let (before, last_word) = text.rsplit_once(' ').unwrap_or(("", text));
        let days = if before.parse::<i32>().is_ok() { " days" } else { "" };
        let sign = if last_word.starts_with('-') { "-" } else { "" };
        match fields.0 {
            Some(("minute", "second")) if last_word.matches(':').count() == 1 => {
                Self::parse(&format!("{before}{days} {sign}0:{}", last_word.trim_start_matches(['-', '+'])))
            }
            Some((_, last)) if last_word.parse::<f64>().is_ok() && (days.is_empty() || last == "hour") => {
                Self::parse(&format!("{before}{days} {last_word} {last}"))
            }
            _ => Self::parse(text),
        }
    }

    /// The interval without its fields below a unit.
    pub fn truncated(self, unit: &str) -> Option<Self> {
        let time = |width: Micros| Self { micros: self.micros / width * width, ..self };
        let months = |width: i32| Self { months: self.months / width * width, days: 0, micros: 0 };
        Some(match unit_name(unit)? {
            "microsecond" => self,
            "millisecond" => time(1000),
            "second" => time(SECOND),
            "minute" => time(MINUTE),
            "hour" => time(HOUR),
            "day" => Self { micros: 0, ..self },
            "month" => months(1),
            "quarter" => months(3),
            "year" => months(12),
            "decade" => months(120),
            "century" => months(1200),
            "millennium" => months(12_000),
            _ => return None,
        })
    }

    /// Some number of a unit, which may have a fraction.
    pub fn of_unit(count: f64, unit: &str) -> Option<Result<Self>> {
        let time = |width: Micros| {
            let whole = Self::of_floats(0.0, 0.0, count.trunc() * width as f64)?;
            whole.plus(Self::of_micros((count.fract() * width as f64).round_ties_even() as Micros))
        };
        let days = |days: f64| Self::of_floats(0.0, days.trunc(), (days.fract() * DAY as f64).round_ties_even());
        let years = |years: f64| Self::of_floats((count * years * 12.0).round_ties_even(), 0.0, 0.0);
        Some(match unit_name(unit)? {
            "microsecond" => time(1),
            "millisecond" => time(1000),
            "second" => time(SECOND),
            "minute" => time(MINUTE),
            "hour" => time(HOUR),
            "day" => days(count),
            "week" => days(count * 7.0),
            "month" => {
                Self::of_floats(count.trunc(), 0.0, 0.0).and_then(|months| months.plus(days(count.fract() * 30.0)?))
            }
            "year" => years(1.0),
            "decade" => years(10.0),
            "century" => years(100.0),
            "millennium" => years(1000.0),
            _ => return None,
        })
    }

    /// Reads PostgreSQL's own form, the SQL standard's, or ISO 8601's.
    pub fn parse(text: &str) -> Result<Self> {
        let lower = text.trim_ascii().to_ascii_lowercase();
        let (body, ago) = lower.strip_suffix("ago").map_or((lower.as_str(), false), |body| (body, true));
        let parts = match body.strip_prefix('p') {
            Some(designated) => iso_parts(designated),
            None => parts(body.trim_start_matches('@')),
        };
        let Some(parts) = parts.filter(|parts| !parts.is_empty()) else {
            let message = format!("invalid input syntax for type interval: \"{}\"", excerpt(text));
            return Err(Code::InvalidDatetimeFormat.error(message));
        };
        let sum = parts.into_iter().try_fold(Self::default(), |sum, part| sum.plus(part?))?;
        IntervalMonthDayNano::try_from(sum)?;
        if ago { sum.negated() } else { Ok(sum) }
    }
}

fn split_where(text: &str, ends: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(ends).unwrap_or(text.len()))
}

fn parts(text: &str) -> Option<Vec<Result<Interval>>> {
    let mut parts = Vec::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let sign = if rest.starts_with('-') { -1.0 } else { 1.0 };
        let unsigned = rest.strip_prefix(['+', '-']).unwrap_or(rest).trim_start();
        let (number, after) = split_where(unsigned, |c| !(c.is_ascii_digit() || matches!(c, '.' | ':' | '-')));
        let (unit, after) = split_where(after.trim_start(), |c| !c.is_ascii_alphabetic());
        rest = after.trim_start_matches([' ', ',']);
        let counts: Vec<f64> = number.split([':', '-']).map(str::parse).collect::<Result<_, _>>().ok()?;
        let units: &[&str] = match counts[..] {
            [_] if !unit.is_empty() => &[unit],
            [_] if rest.is_empty() => &["second"],
            [_] if rest.contains(':') => &["day"],
            _ if !unit.is_empty() => return None,
            [_, months] if number.contains('-') && months < 12.0 => &["year", "month"],
            _ if number.contains('-') || counts[1..].iter().any(|count| *count >= 60.0) => return None,
            [_, _] if number.contains('.') => &["minute", "second"],
            [_, _] | [_, _, _] => &["hour", "minute", "second"],
            _ => return None,
        };
        for (count, unit) in counts.iter().zip(units) {
            parts.push(Interval::of_unit(sign * count, unit)?);
        }
    }
    Some(parts)
}

fn iso_parts(text: &str) -> Option<Vec<Result<Interval>>> {
    let (date, time) = text.split_once('t').unwrap_or((text, ""));
    let mut parts = Vec::new();
    for (half, meaning_of_m) in [(date, "month"), (time, "minute")] {
        for part in half.split_inclusive(|c: char| c.is_ascii_alphabetic()) {
            let (count, unit) = split_where(part, |c| c.is_ascii_alphabetic());
            parts.push(Interval::of_unit(count.parse().ok()?, if unit == "m" { meaning_of_m } else { unit })?);
        }
    }
    Some(parts)
}

impl fmt::Display for Interval {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = Vec::new();
        let mut after_negative = false;
        for (count, unit) in [(self.months / 12, "year"), (self.months % 12, "mon"), (self.days, "day")] {
            if count != 0 {
                let plus = if after_negative && count > 0 { "+" } else { "" };
                parts.push(format!("{plus}{count} {unit}{}", if count == 1 { "" } else { "s" }));
                after_negative = count < 0;
            }
        }
        if self.micros != 0 || parts.is_empty() {
            let mut clock = String::from(if self.micros < 0 {
                "-"
            } else if after_negative {
                "+"
            } else {
                ""
            });
            datetime::write_clock(self.micros.unsigned_abs(), &mut clock);
            parts.push(clock);
        }
        out.write_str(&parts.join(" "))
    }
}

impl From<IntervalMonthDayNano> for Interval {
    fn from(stored: IntervalMonthDayNano) -> Self {
        Self { months: stored.months, days: stored.days, micros: stored.nanoseconds / 1000 }
    }
}

impl TryFrom<Interval> for IntervalMonthDayNano {
    type Error = Error;

    fn try_from(interval: Interval) -> Result<Self> {
        let nanoseconds = interval.micros.checked_mul(1000).ok_or_else(out_of_range)?;
        Ok(Self::new(interval.months, interval.days, nanoseconds))
    }
}
