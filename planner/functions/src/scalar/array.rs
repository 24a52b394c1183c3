//! Arrays, which have one dimension and start at 1, and comparing a value with all their elements.

use std::cmp::Ordering;

use bigdecimal::BigDecimal;
use stardb_storage::{Type, interrupt, without_trailing_zeros};
use stardb_types::value::{Interval, Locale, Value, Zone, datetime};
use stardb_types::{Result, bail};

use crate::function::{Args, FunctionRegistry};

const MAX_SERIES: usize = 10_000_000;

/// PostgreSQL's order of two values of one type, with NULL last.
pub fn compare(a: &Value, b: &Value) -> Ordering {
    match (a, b) {
        (Value::Bool(a), Value::Bool(b)) => a.cmp(b),
        (Value::Int(a), Value::Int(b)) => a.cmp(b),
        (Value::Float(a), Value::Float(b)) => a.partial_cmp(b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan())),
        (Value::Numeric(a), Value::Numeric(b)) => a.cmp(b),
        (Value::Text(a), Value::Text(b)) => a.cmp(b),
        (Value::Bytes(a), Value::Bytes(b)) => a.cmp(b),
        (Value::Interval(a), Value::Interval(b)) => a.span().cmp(&b.span()),
        (Value::Array(a), Value::Array(b)) => {
            a.iter().zip(b).map(|(a, b)| compare(a, b)).find(|order| order.is_ne()).unwrap_or(a.len().cmp(&b.len()))
        }
        _ => a.is_null().cmp(&b.is_null()),
    }
}

fn elements<'a>(array: &'a Value<'a>) -> impl Iterator<Item = Value<'static>> {
    (!array.is_null()).then(|| array.elements()).into_iter().flatten().map(|element| element.clone().into_owned())
}

/// Compares values of the type that a function's first argument, or each element of it, has.
fn compare_in(args: &Args, a: &Value, b: &Value) -> Ordering {
    interrupt::tick();
    let element = stardb_types::value::element_type(&args.types[0]);
    match (element, a, b) {
        (Type::Jsonb, Value::Text(a), Value::Text(b)) => without_trailing_zeros(a).cmp(&without_trailing_zeros(b)),
        _ => compare(a, b),
    }
}

fn has(args: &Args, array: usize, value: &Value) -> bool {
    !value.is_null() && args[array].elements().iter().any(|element| compare_in(args, element, value).is_eq())
}

pub(super) fn register(functions: &mut FunctionRegistry) {
    functions.add(CANONICAL, "same -> same", |args| {
        let array = stardb_storage::canonical_values(&args[0].clone().to_scalar(&args.types[0])?.to_array()?);
        Ok(Value::at(&array, 0).into_owned())
    });
    for (name, better) in [("greatest of", Ordering::Greater), ("least of", Ordering::Less)] {
        let extreme = move |args: &Args| {
            let values = args.iter().filter(|value| !value.is_null());
            Ok(values
                .reduce(|best, next| if compare_in(args, next, best) == better { next } else { best })
                .map(|value| value.clone().into_owned())
                .into())
        };
        functions.add(name, "same... -> same", extreme).takes_nulls();
    }
    let null_if = |args: &Args| {
        Ok(if compare_in(args, &args[0], &args[1]).is_eq() { Value::Null } else { args[0].clone().into_owned() })
    };
    functions.add("nullif of", "same, same -> same", null_if).takes_nulls();
    functions
        .add("array", "same... -> same[]", |args| Ok(args.iter().map(|value| value.clone().into_owned()).collect()))
        .takes_nulls();
    functions.add("[]", "same[], int4 -> same", |args| {
        let index = usize::try_from(args[1].int() - 1).ok();
        Ok(index
            .and_then(|index| args[0].elements().get(index))
            .map_or(Value::Null, |element| element.clone().into_owned()))
    });
    functions.add("[:]", "same[], int4, int4 -> same[]", |args| {
        Ok(elements(&args[0]).take(args[2].int().max(0) as usize).skip((args[1].int().max(1) - 1) as usize).collect())
    });
    functions.add("cardinality", "same[] -> int4", |args| Ok((args[0].elements().len() as i64).into()));
    for name in ["array_length", "array_upper", "array_lower"] {
        functions.add(name, "same[], int4 -> int4", move |args| {
            let length = Some(args[0].elements().len() as i64).filter(|length| *length > 0 && args[1].int() == 1);
            Ok(length.map(|length| if name == "array_lower" { 1 } else { length }).into())
        });
    }
    for name in ["||", "array_cat"] {
        let concatenate = |args: &Args| {
            Ok(if args.iter().all(Value::is_null) { Value::Null } else { args.iter().flat_map(elements).collect() })
        };
        functions.add(name, "same[], same[] -> same[]", concatenate).takes_nulls();
    }
    for name in ["||", "array_append"] {
        let append = |args: &Args| Ok(elements(&args[0]).chain([args[1].clone().into_owned()]).collect());
        functions.add(name, "same[], same -> same[]", append).takes_nulls();
    }
    for name in ["||", "array_prepend"] {
        let prepend = |args: &Args| Ok([args[0].clone().into_owned()].into_iter().chain(elements(&args[1])).collect());
        functions.add(name, "same, same[] -> same[]", prepend).takes_nulls();
    }
    let position = |args: &Args| {
        Ok(elements(&args[0])
            .position(|element| compare_in(args, &element, &args[1]).is_eq())
            .map(|index| index as i64 + 1)
            .into())
    };
    functions.add("array_position", "same[], same -> int4", position).takes_nulls();
    let remove = |args: &Args| {
        Ok(if args[0].is_null() {
            Value::Null
        } else {
            elements(&args[0]).filter(|element| compare_in(args, element, &args[1]).is_ne()).collect()
        })
    };
    functions.add("array_remove", "same[], same -> same[]", remove).takes_nulls();
    let pair = "same[], same[] -> bool";
    functions.add("@>", pair, |args| Ok(args[1].elements().iter().all(|value| has(args, 0, value)).into()));
    functions.add("<@", pair, |args| Ok(args[0].elements().iter().all(|value| has(args, 1, value)).into()));
    functions.add("&&", pair, |args| Ok(args[0].elements().iter().any(|value| has(args, 1, value)).into()));
    functions.add("array_to_string", "same[], text, text? -> text", to_string);
    functions.add("string_to_array", "text, text -> text[]", |args| {
        Ok(match (args[0].text(), args[1].text()) {
            ("", _) => Value::Array(Vec::new()),
            (text, "") => Value::from_iter([text.to_owned()]),
            (text, separator) => text.split(separator).map(str::to_owned).collect(),
        })
    });

    for name in ["int4", "int8", "numeric"] {
        functions.add("series of", &format!("{name}, {name}, {name}? -> {name}[]"), series_as_array);
    }
    for name in ["timestamptz", "timestamp"] {
        functions.add("series of", &format!("{name}, {name}, interval -> {name}[]"), series_as_array);
    }
    functions.add("subscripts of", "same[], int4 -> int4[]", |args| {
        Ok((1..=args[0].elements().len() as i64).filter(|_| args[1].int() == 1).collect())
    });

    // The final steps of the ordered-set aggregates, which are planned as a sorted array.
    functions.add("percentile_disc of", "same[], float8 -> same", |args| {
        let (sorted, fraction) = percentile(args)?;
        Ok(sorted.get(((fraction * sorted.len() as f64).ceil() as usize).saturating_sub(1)).cloned().into())
    });
    functions.add("percentile_cont of", "float8[], float8 -> float8", |args| {
        let (sorted, fraction) = percentile(args)?;
        let place = fraction * (sorted.len() as f64 - 1.0);
        let ends = sorted.get(place.floor() as usize).zip(sorted.get(place.ceil() as usize));
        Ok(ends
            .map(
                |(low, high)| {
                    if low == high { low.float() } else { low.float() + place.fract() * (high.float() - low.float()) }
                },
            )
            .into())
    });
    functions.add("mode of", "same[] -> same", |args| {
        let runs = args[0].elements().chunk_by(|a, b| compare_in(args, a, b).is_eq()).filter(|run| !run[0].is_null());
        Ok(runs.rev().max_by_key(|run| run.len()).map(|run| run[0].clone().into_owned()).into())
    });

    let comparisons = [
        ("= ANY", "= ALL", Ordering::is_eq as fn(Ordering) -> bool),
        ("<> ANY", "<> ALL", Ordering::is_ne),
        ("< ANY", "< ALL", Ordering::is_lt),
        ("<= ANY", "<= ALL", Ordering::is_le),
        ("> ANY", "> ALL", Ordering::is_gt),
        (">= ANY", ">= ALL", Ordering::is_ge),
    ];
    for (any, all, holds) in comparisons {
        functions.add(any, "same, same[] -> bool", move |args| Ok(quantified(args, holds, true))).takes_nulls();
        functions.add(all, "same, same[] -> bool", move |args| Ok(quantified(args, holds, false))).takes_nulls();
    }
}

/// The values that are not NULL, and the fraction.
fn percentile(args: &Args) -> Result<(Vec<Value<'static>>, f64)> {
    if !(0.0..=1.0).contains(&args[1].float()) {
        bail!(NumericValueOutOfRange, "percentile value {} is not between 0 and 1", args[1].float());
    }
    Ok((elements(&args[0]).filter(|value| !value.is_null()).collect(), args[1].float()))
}

/// Evaluates ANY or ALL. One comparison equal to `decisive` decides the result: true for ANY, and false for ALL.
fn quantified(args: &Args, holds: fn(Ordering) -> bool, decisive: bool) -> Value<'static> {
    let Value::Array(elements) = &args[1] else {
        return Value::Null;
    };
    let mut result = Some(!decisive);
    for element in elements {
        if args[0].is_null() || element.is_null() {
            result = None;
        } else if holds(compare_in(args, &args[0], element)) == decisive {
            return decisive.into();
        }
    }
    result.into()
}

fn to_string(args: &Args) -> Result<Value<'static>> {
    let element_type = stardb_types::value::element_type(&args.types[0]);
    let texts = args[0].elements().iter().inspect(|_| interrupt::tick()).filter_map(|element| match element {
        Value::Null => args.get(2).map(|null| null.text().to_owned()),
        element => Some(element.to_text(element_type, &args.locale())),
    });
    Ok(super::text::joined(&texts.collect::<Vec<_>>(), args[1].text(), args)?.into())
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

/// The function that converts all equal values to one representation.
pub const CANONICAL: &str = "canonical of";
