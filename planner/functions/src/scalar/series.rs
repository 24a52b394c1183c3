//! `generate_series` and `generate_subscripts`.

use std::cmp::Ordering;

use bigdecimal::BigDecimal;
use stardb_storage::{Type, interrupt};
use stardb_types::value::{Interval, Locale, Value, Zone, datetime};
use stardb_types::{Result, bail};

use super::order::compare;
use crate::function::{Args, FunctionRegistry};

pub const GENERATE_SERIES: &str = "generate_series";
const MAX_SERIES: usize = 10_000_000;

pub(super) fn register(functions: &mut FunctionRegistry) {
    for name in ["int4", "int8", "numeric"] {
        functions.add(GENERATE_SERIES, &format!("{name}, {name}, {name}? -> {name}[]"), series_as_array).returns_set();
    }
    for name in ["timestamptz", "timestamp"] {
        functions.add(GENERATE_SERIES, &format!("{name}, {name}, interval -> {name}[]"), series_as_array).returns_set();
    }
    let subscripts = |args: &Args| {
        let mut subscripts: Vec<_> = (1..=args[0].elements().len() as i64).filter(|_| args[1].int() == 1).collect();
        if args.get(2).is_some_and(Value::bool) {
            subscripts.reverse();
        }
        Ok(subscripts.into_iter().collect())
    };
    functions.add("generate_subscripts", "same[], int4, bool? -> int4[]", subscripts).returns_set();
}

/// The values of `generate_series`.
#[derive(Debug, Clone)]
pub struct Series {
    next: Option<Value<'static>>,
    last: Value<'static>,
    step: Value<'static>,
    /// How a value compares with `last` once it is past it.
    past: Ordering,
    zone: Zone,
}

impl Series {
    pub fn new(arguments: &[Value], types: &[Type], locale: &Locale) -> Result<Self> {
        let (one, zero): (Value, Value) = match types[0] {
            Type::Numeric(_) => (BigDecimal::from(1).into(), BigDecimal::from(0).into()),
            Type::Timestamp | Type::Timestamptz => (Value::Null, Interval::default().into()),
            _ => (1.into(), 0.into()),
        };
        let step = arguments.get(2).cloned().unwrap_or(one).into_owned();
        let past = compare(&step, &zero);
        if past.is_eq() {
            bail!(InvalidParameterValue, "step size cannot equal zero");
        }
        Ok(Self {
            next: (!arguments.iter().any(Value::is_null)).then(|| arguments[0].clone().into_owned()),
            last: arguments[1].clone().into_owned(),
            step,
            past,
            zone: if types[0] == Type::Timestamptz { locale.zone } else { Zone::default() },
        })
    }
}

impl Iterator for Series {
    type Item = Result<Value<'static>>;

    fn next(&mut self) -> Option<Self::Item> {
        let value = self.next.take().filter(|value| compare(value, &self.last) != self.past)?;
        self.next = match &self.step {
            Value::Int(step) => value.int().checked_add(*step).map(Value::Int),
            Value::Numeric(step) => Some((value.numeric() + step).into()),
            step => match datetime::checked(Some(value.int()))
                .and_then(|time| datetime::add_interval(time, step.interval(), &self.zone))
            {
                Ok(time) => Some(time.into()),
                Err(error) => return Some(Err(error)),
            },
        };
        Some(Ok(value))
    }
}

fn series_as_array(args: &Args) -> Result<Value<'static>> {
    let values = Series::new(args, args.types, &args.locale())?
        .take(MAX_SERIES + 1)
        .inspect(|_| interrupt::tick())
        .collect::<Result<Vec<_>>>()?;
    if values.len() > MAX_SERIES {
        bail!(
            ProgramLimitExceeded,
            "generate_series gives at most {MAX_SERIES} values here: use it in FROM, with constants"
        );
    }
    Ok(Value::Array(values))
}
