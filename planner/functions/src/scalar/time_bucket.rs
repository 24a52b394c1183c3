//! TimescaleDB's `time_bucket`. Unlike `date_bin` it takes months, a time zone and integers, and needs no origin.

use chrono::Datelike;
use stardb_storage::{Micros, Type};
use stardb_types::value::datetime::{self, DAY};
use stardb_types::value::{Interval, Value, Zone};
use stardb_types::{Result, bail};

use super::time::named_zone;
use crate::function::{Args, FunctionRegistry};

const YEAR_2000: Micros = 10_957 * DAY;
/// Buckets of a fixed length count from 2000-01-03, so that weeks start on Monday.
pub const BUCKET_ORIGIN: Micros = YEAR_2000 + 2 * DAY;
const UTC: Zone = Zone::Fixed(0);

pub(super) fn register(functions: &mut FunctionRegistry) {
    for name in ["timestamptz", "timestamp", "date"] {
        functions.add("time_bucket", &format!("interval, {name}, {name}? -> {name}"), without_zone).named(&[
            ("bucket_width", ""),
            ("ts", ""),
            ("origin", ""),
        ]);
        functions.add("time_bucket", &format!("interval, {name}, interval -> {name}"), without_zone).named(&[
            ("bucket_width", ""),
            ("ts", ""),
            ("offset", ""),
        ]);
    }
    functions
        .add("time_bucket", "interval, timestamptz, text, timestamptz?, interval? -> timestamptz", in_zone)
        .takes_nulls()
        .named(&[("bucket_width", ""), ("ts", ""), ("timezone", ""), ("origin", "-infinity"), ("offset", "0")]);
    for name in ["int2", "int4", "int8"] {
        functions.add("time_bucket", &format!("{name}, {name}, {name}? -> {name}"), |args| {
            let offset = args.get(2).map_or(0, Value::int);
            match i64::try_from(floor(args[1].int(), args[0].int().into(), offset)?) {
                Ok(start) => Ok(start.into()),
                Err(_) => bail!(NumericValueOutOfRange, "bigint out of range"),
            }
        });
    }
}

fn floor(value: i64, width: i128, origin: i64) -> Result<i128> {
    if width <= 0 {
        bail!(InvalidParameterValue, "period must be greater than 0");
    }
    Ok(i128::from(value) - (i128::from(value) - i128::from(origin)).rem_euclid(width))
}

/// The start of the bucket that a time on a wall clock is in.
fn bucket(width: Interval, time: Micros, origin: Option<Micros>, offset: Option<Interval>) -> Result<Micros> {
    if !datetime::is_finite(time) {
        return Ok(time);
    }
    if let Some(offset) = offset {
        let start = bucket(width, datetime::add_interval(time, offset.negated()?, &UTC)?, origin, None)?;
        return datetime::add_interval(start, offset, &UTC);
    }
    if width.months == 0 {
        let origin = datetime::checked(Some(origin.unwrap_or(BUCKET_ORIGIN)))?;
        return datetime::checked(floor(time, width.span(), origin)?.try_into().ok());
    }
    if width.days != 0 || width.micros != 0 {
        bail!(FeatureNotSupported, "month intervals cannot have day or time component");
    }
    let months_from_2000 = |time: Micros| {
        datetime::civil(time).map(|civil| 12 * (i64::from(civil.year()) - 2000) + i64::from(civil.month0()))
    };
    let start = floor(months_from_2000(time)?, width.months.into(), origin.map_or(Ok(0), months_from_2000)?)?;
    let months = start.try_into().map_err(|_| datetime::out_of_range())?;
    datetime::add_interval(YEAR_2000, Interval { months, days: 0, micros: 0 }, &UTC)
}

fn without_zone(args: &Args) -> Result<Value<'static>> {
    let is_date = args.types[1] == Type::Date;
    let time_of = |value: &Value| if is_date { datetime::date_to_timestamp(value.int()) } else { Ok(value.int()) };
    let width = args[0].interval();
    if is_date && width.span() % i128::from(DAY) != 0 {
        bail!(InvalidParameterValue, "interval must not have sub-day precision");
    }
    let (origin, offset) = match args.get(2) {
        Some(Value::Interval(offset)) => (None, Some(*offset)),
        origin => (origin.map(time_of).transpose()?, None),
    };
    let start = bucket(width, time_of(&args[1])?, origin, offset)?;
    Ok(if is_date { datetime::timestamp_to_date(start) } else { start }.into())
}

fn in_zone(args: &Args) -> Result<Value<'static>> {
    if args[..3].iter().any(Value::is_null) {
        return Ok(Value::Null);
    }
    let zone = named_zone(args[2].text())?;
    let given = |position: usize| args.get(position).filter(|value| !value.is_null());
    let origin =
        given(3).map(Value::int).filter(|origin| datetime::is_finite(*origin)).map(|origin| zone.to_local(origin));
    let (time, local) = (args[1].int(), zone.to_local(args[1].int()));
    let start = bucket(args[0].interval(), local, origin, given(4).map(Value::interval))?;
    // Where the wall clock shows the start twice, the second time may be still to come.
    Ok(Some(zone.to_instant(start)).filter(|start| *start <= time).unwrap_or_else(|| time - (local - start)).into())
}
