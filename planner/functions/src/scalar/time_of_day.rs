//! The `time` type, and building, rounding and justifying intervals.

use stardb_storage::{Micros, Type};
use stardb_types::value::datetime::{self, DAY, HOUR, MINUTE, SECOND};
use stardb_types::value::{Interval, Value, Zone};
use stardb_types::{Code, Result, bail};

use crate::function::{Args, Dependence, FunctionRegistry};

pub(super) fn register(functions: &mut FunctionRegistry) {
    let shifted = |time: &Value, by: Micros| Ok((time.int() + by % DAY).rem_euclid(DAY).into());
    functions.add("+", "time, interval -> time", move |args| shifted(&args[0], args[1].interval().micros));
    functions.add("+", "interval, time -> time", move |args| shifted(&args[1], args[0].interval().micros));
    functions.add("-", "time, interval -> time", move |args| shifted(&args[0], -(args[1].interval().micros % DAY)));
    functions.add("-", "time, time -> interval", |args| Ok(Interval::of_micros(args[0].int() - args[1].int()).into()));
    let on_date = |date: &Value, time: &Value| {
        let midnight = datetime::date_to_timestamp(date.int())?;
        Ok(datetime::add_interval(midnight, Interval::of_micros(time.int()), &Zone::default())?.into())
    };
    functions.add("+", "date, time -> timestamp", move |args| on_date(&args[0], &args[1]));
    functions.add("+", "time, date -> timestamp", move |args| on_date(&args[1], &args[0]));
    let local_time =
        |args: &Args| Ok(args.locale().zone.to_local(args.context.transaction_time).rem_euclid(DAY).into());
    functions.add("localtime", "time", local_time).depends_on(Dependence::Statement);
    functions.add("make_time", "int4, int4, float8 -> time", |args| {
        let micros = args[0].int() * HOUR
            + args[1].int() * MINUTE
            + (args[2].float().clamp(-1.0, 61.0) * 1e6).round_ties_even() as Micros;
        if !((0..60).contains(&args[1].int()) && (0.0..=60.0).contains(&args[2].float()) && (0..=DAY).contains(&micros))
        {
            bail!(DatetimeFieldOverflow, "time field value out of range");
        }
        Ok(micros.into())
    });
    functions
        .add("make_interval", "int4?, int4?, int4?, int4?, int4?, int4?, float8? -> interval", |args| {
            let parts = args.iter().zip(["year", "month", "week", "day", "hour", "minute", "second"]);
            let count = |value: &Value| if let Value::Float(seconds) = value { *seconds } else { value.int() as f64 };
            let mut parts = parts.filter_map(|(value, unit)| Interval::of_unit(count(value), unit));
            Ok(parts.try_fold(Interval::default(), |sum, part| sum.plus(part?))?.into())
        })
        .named(&[
            ("years", "0"),
            ("months", "0"),
            ("weeks", "0"),
            ("days", "0"),
            ("hours", "0"),
            ("mins", "0"),
            ("secs", "0"),
        ]);
    functions.add("date_trunc", "text, interval -> interval", |args| {
        match args[1].interval().truncated(args[0].text()) {
            Some(interval) => Ok(interval.into()),
            None => bail!(InvalidParameterValue, "unit \"{}\" not recognized for type interval", args[0].text()),
        }
    });
    functions.add("isfinite", "interval -> bool", |_| Ok(true.into()));
    functions.add("isfinite", "date -> bool", |args| Ok((!datetime::DATE_ENDS.contains(&args[0].int())).into()));
    for (name, hours, days) in
        [("justify_hours", true, false), ("justify_days", false, true), ("justify_interval", true, true)]
    {
        functions.add(name, "interval -> interval", move |args| {
            justified(args[0].interval(), hours, days).map(Value::Interval)
        });
    }
    for name in ["timestamptz", "timestamp", "time", "interval"] {
        functions.add("round seconds", &format!("{name}, int4 -> {name}"), round_seconds);
    }
    for name in ["timestamptz", "timestamp", "time"] {
        functions
            .add("overlaps", &format!("{name}, {name}, {name}, {name} -> bool"), |args| Ok(overlaps(args).into()))
            .takes_nulls();
    }
    let zone = |offset: &Value| match offset.interval() {
        Interval { months: 0, days: 0, micros } if micros.abs() < 7 * DAY => Ok(Zone::Fixed((micros / SECOND) as i32)),
        other => Err(Code::InvalidParameterValue
            .error(format_args!("interval time zone \"{other}\" must not include months or days"))),
    };
    functions.add("timezone", "interval, timestamptz -> timestamp", move |args| {
        Ok(zone(&args[0])?.to_local(args[1].int()).into())
    });
    functions.add("timezone", "interval, timestamp -> timestamptz", move |args| {
        Ok(zone(&args[0])?.to_instant(args[1].int()).into())
    });
}

/// Carries whole days out of the time, whole months out of the days, or both, and gives those fields one sign.
fn justified(interval: Interval, carries_hours: bool, carries_days: bool) -> Result<Interval> {
    let Interval { mut months, mut days, mut micros } = interval;
    let narrow =
        |count: i128| i32::try_from(count).map_err(|_| Code::DatetimeFieldOverflow.error("interval out of range"));
    let day = i128::from(DAY);
    let mut all_days = i128::from(days) + if carries_days { 30 * i128::from(months) } else { 0 };
    if carries_hours {
        let span = all_days * day + i128::from(micros);
        all_days = span / day;
        micros = (span % day) as Micros;
    }
    days = narrow(if carries_days { all_days % 30 } else { all_days })?;
    if carries_days {
        months = narrow(all_days / 30)?;
    }
    Ok(Interval { months, days, micros })
}

/// Rounds to some digits after the second's point, halves away from zero, which for a timestamp is the year 2000.
fn round_seconds(args: &Args) -> Result<Value<'static>> {
    const YEAR_2000: Micros = 10_957 * DAY;
    let unit = 10_i64.pow(6 - args[1].int().clamp(0, 6) as u32);
    let rounded = |micros: Micros| micros.saturating_add(micros.signum() * (unit / 2)) / unit * unit;
    Ok(match &args[0] {
        Value::Interval(interval) => Interval { micros: rounded(interval.micros), ..*interval }.into(),
        time if args.types[0] == Type::Time => rounded(time.int()).into(),
        time if datetime::is_finite(time.int()) => (rounded(time.int() - YEAR_2000) + YEAR_2000).into(),
        time => time.int().into(),
    })
}

/// Whether two periods have an instant in common. Each has its start, and not its end. One of its ends may be unknown.
fn overlaps(args: &Args) -> Option<bool> {
    let period = |ends: &[Value]| match ends {
        [Value::Int(a), Value::Int(b)] => Some((*a.min(b), Some(*a.max(b)))),
        [Value::Int(known), _] | [_, Value::Int(known)] => Some((*known, None)),
        _ => None,
    };
    let (first, second) = (period(&args[..2])?, period(&args[2..])?);
    let (earlier, later) = if first.0 <= second.0 { (first, second) } else { (second, first) };
    if earlier.0 < later.0 && later.0 < earlier.1? {
        return Some(true);
    }
    earlier.1.and(later.1).map(|_| earlier.0 == later.0)
}
