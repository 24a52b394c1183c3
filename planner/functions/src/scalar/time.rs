//! Functions and operators on dates, timestamps and intervals, in the session's time zone.

use bigdecimal::BigDecimal;
use chrono::{Datelike, NaiveDate, Timelike};
use stardb_storage::{MAX_NUMERIC_DIGITS, Micros, Type};
use stardb_types::value::datetime::{self, DATE_ENDS, DAY, HOUR, JULIAN_DAY_OF_1970, MINUTE, SECOND};
use stardb_types::value::{Interval, Locale, Value, Zone, numeric, unit_name};
use stardb_types::{Code, Error, Result, bail};

use super::time_kernels;
use crate::function::{Args, Dependence, FunctionRegistry};

/// Reads a timestamp, or an interval and then `ago`, which counts back from `start`.
pub fn parse_instant(text: &str, start: Micros, locale: &Locale) -> Result<Micros> {
    match text.trim_ascii().as_bytes().last_chunk::<3>().is_some_and(|end| end.eq_ignore_ascii_case(b"ago")) {
        true => datetime::add_interval(start, Interval::parse(text)?, &locale.zone),
        false => datetime::parse_timestamptz(text, locale),
    }
}

pub(super) fn register(functions: &mut FunctionRegistry) {
    let never = |_: &Args| Err(stardb_types::Error::internal("a condition on the clock is not evaluated"));
    functions.add(CLOCK_HOLDS, "timestamptz, int8, int8 -> bool", never).takes_nulls();
    for name in ["now", "current_timestamp", "transaction_timestamp"] {
        functions
            .add(name, "timestamptz", |args| Ok(args.context.transaction_time.into()))
            .depends_on(Dependence::Statement);
    }
    for name in ["statement_timestamp", "clock_timestamp"] {
        functions
            .add(name, "timestamptz", |args| Ok(args.context.statement_time.into()))
            .depends_on(Dependence::Statement);
    }
    let local_now = |args: &Args| args.locale().zone.to_local(args.context.transaction_time);
    functions
        .add("localtimestamp", "timestamp", move |args| Ok(local_now(args).into()))
        .depends_on(Dependence::Statement);
    functions
        .add("current_date", "date", move |args| Ok(local_now(args).div_euclid(DAY).into()))
        .depends_on(Dependence::Statement);
    functions
        .add(INSTANT_OF, "text -> timestamptz", |args| {
            Ok(parse_instant(args[0].text(), args.context.statement_time, &args.locale())?.into())
        })
        .depends_on(Dependence::Statement);

    operators(functions);
    for name in ["timestamptz", "timestamp"] {
        functions.add("date_trunc", &format!("text, {name} -> {name}"), |args| {
            Ok(datetime::truncate(&args[0].text().to_ascii_lowercase(), args[1].int(), &zone_of(args, 1))?.into())
        });
        functions.add("date_bin", &format!("interval, {name}, {name} -> {name}"), date_bin);
        functions.add("age", &format!("{name}, {name} -> interval"), |args| age(args, args[0].int(), args[1].int()));
        functions.add("age", &format!("{name} -> interval"), age_today).depends_on(Dependence::Statement);
        functions.add("isfinite", &format!("{name} -> bool"), |args| Ok(datetime::is_finite(args[0].int()).into()));
    }
    functions.add("date_trunc", "text, timestamptz, text -> timestamptz", |args| {
        Ok(datetime::truncate(&args[0].text().to_ascii_lowercase(), args[1].int(), &named_zone(args[2].text())?)?
            .into())
    });
    functions.add("timezone", "text, timestamptz -> timestamp", |args| {
        Ok(named_zone(args[0].text())?.to_local(args[1].int()).into())
    });
    functions.add("timezone", "text, timestamp -> timestamptz", |args| {
        Ok(named_zone(args[0].text())?.to_instant(args[1].int()).into())
    });
    for name in ["timestamptz", "timestamp", "date", "interval", "time"] {
        functions.add("extract", &format!("text, {name} -> numeric"), |args| Ok(extract(args)?.into()));
        // The binder calls this variant where the field is known to have six decimal places.
        functions
            .add("extract seconds", &format!("text, {name} -> numeric"), |args| Ok(extract(args)?.into()))
            .returning(|types, _| Type::Numeric(Some((MAX_NUMERIC_DIGITS, if types[1] == Type::Date { 0 } else { 6 }))))
            .kernel_with_context(time_kernels::epoch);
    }
    for name in ["timestamptz", "timestamp", "interval", "time"] {
        functions
            .add("date_part", &format!("text, {name} -> float8"), |args| {
                Ok(extract(args)?.as_ref().map(numeric::to_float).into())
            })
            .kernel_with_context(time_kernels::epoch);
    }
    functions.add("to_timestamp", "float8 -> timestamptz", |args| match args[0].float() {
        seconds if seconds.is_infinite() => Ok(if seconds > 0.0 { Micros::MAX } else { Micros::MIN }.into()),
        seconds => {
            Ok(datetime::checked((!seconds.is_nan()).then(|| (seconds * 1e6).round_ties_even() as Micros))?.into())
        }
    });
    functions.add("finite time", "timestamp -> timestamp", |args| match datetime::is_finite(args[0].int()) {
        true => Ok(args[0].int().into()),
        false => Err(Error::unsupported("an infinite time in a RANGE frame of months")),
    });
    functions.add("make_date", "int4, int4, int4 -> date", |args| Ok((make_timestamp(args)? / DAY).into()));
    let fields = "int4, int4, int4, int4, int4, float8";
    functions.add("make_timestamp", &format!("{fields} -> timestamp"), |args| Ok(make_timestamp(args)?.into()));
    functions.add("make_timestamptz", &format!("{fields}, text? -> timestamptz"), |args| {
        let zone = match args.get(6).map(Value::text) {
            // Here a number counts east, as it does in a timestamp, and unlike after AT TIME ZONE.
            Some(offset) if offset.starts_with(['+', '-']) => Zone::Fixed(
                (-datetime::parse_timestamptz(&format!("1970-01-01 00:00{offset}"), &args.locale())? / SECOND) as i32,
            ),
            name => name.map_or(Ok(args.locale().zone), named_zone)?,
        };
        Ok(zone.to_instant(make_timestamp(args)?).into())
    });
    functions
        .add("span of", "interval -> numeric", |args| Ok(BigDecimal::from(args[0].interval().span()).into()))
        .returning(|_, _| Type::Numeric(Some((MAX_NUMERIC_DIGITS, 0))))
        .kernel_with_context(time_kernels::span);
}

fn operators(functions: &mut FunctionRegistry) {
    for (from, to) in [("timestamptz", "timestamptz"), ("timestamp", "timestamp"), ("date", "timestamp")] {
        let shift = |args: &Args, at: usize, interval: Interval| {
            Ok(datetime::add_interval(time_of(args, at)?, interval, &zone_of(args, at))?.into())
        };
        functions
            .add("+", &format!("{from}, interval -> {to}"), move |args| shift(args, 0, args[1].interval()))
            .kernel_with_context(time_kernels::shifted(1));
        functions.add("+", &format!("interval, {from} -> {to}"), move |args| shift(args, 1, args[0].interval()));
        functions
            .add("-", &format!("{from}, interval -> {to}"), move |args| shift(args, 0, args[1].interval().negated()?))
            .kernel_with_context(time_kernels::shifted(-1));
    }
    for name in ["timestamptz", "timestamp"] {
        functions
            .add("-", &format!("{name}, {name} -> interval"), |args| {
                if !args.iter().all(|time| datetime::is_finite(time.int())) {
                    bail!(DatetimeFieldOverflow, "cannot subtract infinite timestamps");
                }
                Ok(Interval::of_elapsed(args[0].int() - args[1].int()).into())
            })
            .kernel(time_kernels::elapsed);
    }
    let add_days = |date: i64, days: i64| match DATE_ENDS.contains(&date) {
        true => Ok(date.into()),
        false => Ok((datetime::checked((date + days).checked_mul(DAY))? / DAY).into()),
    };
    functions.add("+", "date, int4 -> date", move |args| add_days(args[0].int(), args[1].int()));
    functions.add("+", "int4, date -> date", move |args| add_days(args[1].int(), args[0].int()));
    functions.add("-", "date, int4 -> date", move |args| add_days(args[0].int(), -args[1].int()));
    functions.add("-", "date, date -> int4", |args| match args.iter().any(|date| DATE_ENDS.contains(&date.int())) {
        true => bail!(DatetimeFieldOverflow, "cannot subtract infinite dates"),
        false => Ok((args[0].int() - args[1].int()).into()),
    });
    functions
        .add("+", "interval, interval -> interval", |args| Ok(args[0].interval().plus(args[1].interval())?.into()));
    functions.add("-", "interval, interval -> interval", |args| {
        Ok(args[0].interval().plus(args[1].interval().negated()?)?.into())
    });
    functions.add("-", "interval -> interval", |args| Ok(args[0].interval().negated()?.into()));
    functions.add("*", "interval, float8 -> interval", |args| {
        Ok(args[0].interval().scaled(|part| part * args[1].float())?.into())
    });
    functions.add("*", "float8, interval -> interval", |args| {
        Ok(args[1].interval().scaled(|part| part * args[0].float())?.into())
    });
    functions.add("/", "interval, float8 -> interval", |args| match args[1].float() {
        0.0 => bail!(DivisionByZero, "division by zero"),
        divisor => Ok(args[0].interval().scaled(|part| part / divisor)?.into()),
    });
}

/// The zone whose wall clock an argument is read on.
pub(super) fn zone_of(args: &Args, position: usize) -> Zone {
    if args.types[position] == Type::Timestamptz { args.locale().zone } else { Zone::default() }
}

fn time_of(args: &Args, position: usize) -> Result<Micros> {
    match args.types[position] {
        Type::Date => datetime::date_to_timestamp(args[position].int()),
        _ => Ok(args[position].int()),
    }
}

pub(super) fn named_zone(name: &str) -> Result<Zone> {
    Zone::parse_in_value(name)
        .ok_or_else(|| Code::InvalidParameterValue.error(format_args!("time zone \"{name}\" not recognized")))
}

fn date_bin(args: &Args) -> Result<Value<'static>> {
    let stride = args[0].interval();
    let time = args[1].int();
    let origin = args[2].int();
    if stride.months != 0 {
        bail!(FeatureNotSupported, "timestamps cannot be binned into intervals containing months or years");
    }
    if stride.span() <= 0 {
        bail!(DatetimeFieldOverflow, "stride must be greater than zero");
    }
    if !datetime::is_finite(time) {
        return Ok(time.into());
    }
    let since_origin = i128::from(time) - i128::from(datetime::checked(Some(origin))?);
    Ok(datetime::checked((i128::from(time) - since_origin.rem_euclid(stride.span())).try_into().ok())?.into())
}

/// The age at the start of today.
fn age_today(args: &Args) -> Result<Value<'static>> {
    let today = args.locale().zone.to_local(args.context.transaction_time).div_euclid(DAY) * DAY;
    age(args, zone_of(args, 0).to_instant(today), args[0].int())
}

fn age(args: &Args, first: Micros, second: Micros) -> Result<Value<'static>> {
    let [first, second] = [first, second].map(|time| zone_of(args, 0).to_local(time));
    let later = first.max(second);
    let earlier = first.min(second);
    let (to, from) = (datetime::civil(later)?, datetime::civil(earlier)?);
    let clock = later.rem_euclid(DAY) - earlier.rem_euclid(DAY);
    let days = to.day() as i32 - from.day() as i32 - i32::from(clock < 0);
    let age = Interval {
        months: (to.year() - from.year()) * 12 + to.month() as i32 - from.month() as i32 - i32::from(days < 0),
        days: if days < 0 { days + i32::from(from.date().num_days_in_month()) } else { days },
        micros: clock.rem_euclid(DAY),
    };
    Ok(if first < second { age.negated()? } else { age }.into())
}

fn make_timestamp(args: &Args) -> Result<Micros> {
    let whole = |position: usize| args.get(position).map_or(0, Value::int);
    let seconds = args.get(5).map_or(0.0, Value::float);
    let date = NaiveDate::from_ymd_opt(whole(0) as i32 + i32::from(whole(0) < 0), whole(1) as u32, whole(2) as u32);
    let clock = whole(3) * HOUR + whole(4) * MINUTE;
    let in_range =
        whole(0) != 0 && (0..60).contains(&whole(4)) && (0.0..=60.0).contains(&seconds) && (0..=DAY).contains(&clock);
    match date.filter(|_| in_range) {
        Some(date) => {
            datetime::checked(Some(datetime::midnight_of(date) + clock + (seconds * 1e6).round_ties_even() as Micros))
        }
        None => bail!(DatetimeFieldOverflow, "date/time field value out of range"),
    }
}

fn extract(args: &Args) -> Result<Option<BigDecimal>> {
    let written = args[0].text().to_ascii_lowercase();
    let field = unit_name(&written).unwrap_or(&written);
    let data_type = &args.types[1];
    let found = match &args[1] {
        Value::Interval(interval) => interval_field(field, interval),
        Value::Int(micros) if *data_type == Type::Time && field == "epoch" => Some((i128::from(*micros), 6)),
        Value::Int(micros) if *data_type == Type::Time => clock_field(field, *micros),
        _ if !datetime::is_finite(time_of(args, 1)?) => {
            return match field {
                "epoch" | "year" | "isoyear" | "decade" | "century" | "millennium" | "julian" => {
                    Err(numeric::not_finite())
                }
                _ => Ok(None),
            };
        }
        _ => instant_field(field, time_of(args, 1)?, &zone_of(args, 1), data_type)?,
    };
    let is_known = || instant_field(field, 0, &Zone::default(), &Type::Timestamptz).is_ok_and(|found| found.is_some());
    match found {
        Some((digits, scale)) => Ok(Some(BigDecimal::new(digits.into(), scale))),
        None if is_known() => Err(Error::unsupported(format_args!("unit \"{written}\" for type {data_type}"))),
        None => bail!(InvalidParameterValue, "unit \"{written}\" not recognized for type {data_type}"),
    }
}

/// A field of the time of day, as digits and a scale.
fn clock_field(field: &str, micros: Micros) -> Option<(i128, i64)> {
    let (digits, scale) = match field {
        "hour" => (micros / HOUR, 0),
        "minute" => (micros % HOUR / MINUTE, 0),
        "second" => (micros % MINUTE, 6),
        "millisecond" => (micros % MINUTE, 3),
        "microsecond" => (micros % MINUTE, 0),
        _ => return None,
    };
    Some((digits.into(), scale))
}

fn interval_field(field: &str, interval: &Interval) -> Option<(i128, i64)> {
    let whole = match field {
        "epoch" => return Some((interval.span() + i128::from(interval.months / 12) * i128::from(21 * DAY / 4), 6)),
        "day" => interval.days,
        "month" => interval.months % 12,
        "quarter" => interval.months % 12 / 3 + 1,
        "year" => interval.months / 12,
        "decade" => interval.months / 120,
        "century" => interval.months / 1200,
        "millennium" => interval.months / 12_000,
        _ => return clock_field(field, interval.micros),
    };
    Some((whole.into(), 0))
}

fn instant_field(field: &str, time: Micros, zone: &Zone, data_type: &Type) -> Result<Option<(i128, i64)>> {
    let offset = zone.offset_at(time);
    let local = datetime::civil(time + i64::from(offset) * SECOND)?;
    let without_year_zero = |year: i32| year - i32::from(year <= 0);
    let era_of = |span: i32| without_year_zero((local.year() - 1).div_euclid(span) + 1);
    let whole = match field {
        "epoch" => return Ok(Some((time.into(), 6))),
        "julian" => {
            let micros = i128::from(zone.to_local(time)) + i128::from(JULIAN_DAY_OF_1970) * i128::from(DAY);
            return Ok(Some(((micros * 10_i128.pow(20) + i128::from(DAY / 2)) / i128::from(DAY), 20)));
        }
        "year" => without_year_zero(local.year()),
        "isoyear" => without_year_zero(local.iso_week().year()),
        "decade" => local.year().div_euclid(10),
        "century" => era_of(100),
        "millennium" => era_of(1000),
        "quarter" => local.quarter() as i32,
        "month" => local.month() as i32,
        "week" => local.iso_week().week() as i32,
        "day" => local.day() as i32,
        "doy" => local.ordinal() as i32,
        "dow" => local.weekday().num_days_from_sunday() as i32,
        "isodow" => local.weekday().number_from_monday() as i32,
        "timezone" if *data_type == Type::Timestamptz => offset,
        "timezone_hour" if *data_type == Type::Timestamptz => offset / 3600,
        "timezone_minute" if *data_type == Type::Timestamptz => offset / 60 % 60,
        _ if *data_type == Type::Date => return Ok(None),
        _ => {
            let of_day =
                Micros::from(local.num_seconds_from_midnight()) * SECOND + Micros::from(local.nanosecond() / 1000);
            return Ok(clock_field(field, of_day));
        }
    };
    Ok(Some((whole.into(), 0)))
}

/// The function that marks a condition on the clock in a continuous query's plan, and is never evaluated. Its arguments
/// are a time and the two offsets from the clock that the time must lie between.
pub const CLOCK_HOLDS: &str = "clock holds";

/// The function that reads a time as AFTER and BEFORE take it, such as `10 mins ago`.
pub const INSTANT_OF: &str = "instant of";
