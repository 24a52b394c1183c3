//! PostgreSQL's order and equality of values, and the functions that follow from them.

use std::cmp::Ordering;

use bigdecimal::BigDecimal;
use bigdecimal::num_bigint::Sign;
use datafusion::logical_expr::ColumnarValue;
use stardb_storage::space::Shape;
use stardb_storage::{Type, interrupt};
use stardb_types::value::json::Json;
use stardb_types::value::{Value, element_type, numeric};
use stardb_types::{Result, bail};

use crate::function::{Args, FunctionRegistry};

/// The function that gives all equal values one spelling.
pub const CANONICAL: &str = "canonical of";
/// The function that gives bytes which sort as a value does.
pub const SORT_KEY: &str = "sort key";

/// The order of two values of one type, with NULL last. It does not look into jsonb.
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

/// The same for any type.
fn compare_as(data_type: &Type, a: &Value, b: &Value) -> Ordering {
    interrupt::tick();
    match element_type(data_type) {
        Type::Jsonb | Type::Record(_) | Type::Geometry(..) | Type::Geography(_) => {
            sort_key(a, data_type).cmp(&sort_key(b, data_type))
        }
        _ => compare(a, b),
    }
}

/// Compares values of the type that a function's first argument, or each element of it, has.
pub(super) fn compare_in(args: &Args, a: &Value, b: &Value) -> Ordering {
    compare_as(element_type(&args.types[0]), a, b)
}

fn sort_key(value: &Value, data_type: &Type) -> Vec<u8> {
    let mut key = Vec::new();
    write_key(value, data_type, &mut key);
    key
}

/// No key is the start of another, so the keys of elements and fields can follow each other.
fn write_key(value: &Value, data_type: &Type, key: &mut Vec<u8>) {
    const END: u8 = 0;
    interrupt::tick();
    key.push(1 + u8::from(value.is_null()));
    match (value, data_type) {
        (Value::Null, _) => {}
        (Value::Bool(value), _) => key.push(u8::from(*value)),
        (Value::Int(value), _) => key.extend((value ^ i64::MIN).to_be_bytes()),
        (Value::Float(value), _) => key.extend(float_key(*value)),
        (Value::Numeric(value), _) => write_number(value, key),
        (Value::Text(text), Type::Jsonb) => Json::parse(text).into_iter().for_each(|json| write_document(json, key)),
        (Value::Text(text), _) => write_bytes(text.as_bytes(), key),
        (Value::Bytes(bytes), _) => {
            if data_type.is_spatial()
                && let Ok(shape) = Shape::decode(bytes)
            {
                super::shape_order::write_place(&shape, key);
            }
            write_bytes(bytes, key);
        }
        (Value::Interval(interval), _) => key.extend((interval.span() ^ i128::MIN).to_be_bytes()),
        (Value::Array(values), Type::Record(fields)) => {
            values.iter().zip(fields.iter()).for_each(|(value, (_, field))| write_key(value, field, key));
        }
        (Value::Array(values), _) => {
            values.iter().for_each(|value| write_key(value, element_type(data_type), key));
            key.push(END);
        }
    }
}

pub(super) fn float_key(value: f64) -> [u8; 8] {
    let bits = if value.is_nan() { f64::NAN.abs() } else { value + 0.0 }.to_bits();
    if bits >> 63 == 1 { !bits } else { bits | 1 << 63 }.to_be_bytes()
}

fn write_bytes(bytes: &[u8], key: &mut Vec<u8>) {
    for part in bytes.split(|byte| *byte == 0) {
        key.extend(part);
        key.extend([0, u8::MAX]);
    }
    key.pop();
    key.push(0);
}

/// The sign, the place of the first digit, and the digits.
fn write_number(value: &BigDecimal, key: &mut Vec<u8>) {
    let (digits, scale) = value.normalized().into_bigint_and_scale();
    key.push(digits.sign() as u8);
    if digits.sign() != Sign::NoSign {
        let text = digits.magnitude().to_string();
        let place = (text.len() as i64 - scale) ^ i64::MIN;
        let bytes = place.to_be_bytes().into_iter().chain(text.bytes()).chain([0]);
        key.extend(bytes.map(|byte| if digits.sign() == Sign::Minus { !byte } else { byte }));
    }
}

/// PostgreSQL keeps a document that is a scalar as an array of one, which so sorts after an empty array.
fn write_document(json: Json, key: &mut Vec<u8>) {
    match json.kind() {
        "object" => key.push(3),
        "array" if json.source() == "[]" => key.push(0),
        "array" => key.push(2),
        _ => key.push(1),
    }
    write_json(json, key);
}

fn write_json(json: Json, key: &mut Vec<u8>) {
    interrupt::tick();
    let kind = json.kind();
    key.extend(
        ["null", "string", "number", "boolean", "array", "object"]
            .iter()
            .position(|known| *known == kind)
            .map(|rank| rank as u8),
    );
    match kind {
        "string" => write_bytes(json.unquoted().ok().flatten().unwrap_or_default().as_bytes(), key),
        "number" => write_number(&numeric::parse(json.source()).unwrap_or_default(), key),
        "boolean" => key.push(u8::from(json.source() == "true")),
        "array" => {
            let elements = json.elements().unwrap_or_default();
            key.extend(elements.len().to_be_bytes());
            elements.into_iter().for_each(|element| write_json(element, key));
        }
        "object" => {
            let members = json.members().unwrap_or_default();
            key.extend(members.len().to_be_bytes());
            for (name, value) in members {
                write_bytes(name.as_bytes(), key);
                write_json(value, key);
            }
        }
        _ => {}
    }
}

/// The order of two values under ASC or DESC and NULLS FIRST or LAST, which are the function's last two arguments.
fn compare_sorted(args: &Args, a: &Value, b: &Value) -> Ordering {
    let [is_ascending, nulls_first] = [2, 1].map(|back| args[args.len() - back].bool());
    let order = compare_in(args, a, b);
    let is_reversed = if a.is_null() || b.is_null() { nulls_first } else { !is_ascending };
    if is_reversed { order.reverse() } else { order }
}

pub(super) fn register(functions: &mut FunctionRegistry) {
    let canonical = |args: &Args| {
        Ok(Value::at(&stardb_storage::canonical_values(&args[0].to_array(&args.types[0])?), 0).into_owned())
    };
    functions
        .add(CANONICAL, "same -> same", canonical)
        .kernel(|columns, rows| Ok(Some(stardb_storage::canonical_values(&columns[0].to_array(rows)?))));
    functions.add(SORT_KEY, "any -> bytea", |args| Ok(sort_key(&args[0], &args.types[0]).into()));
    for (name, better) in [("greatest", Ordering::Greater), ("least", Ordering::Less)] {
        let extreme = move |args: &Args| {
            let values = args.iter().filter(|value| !value.is_null());
            let best =
                values.reduce(|best, next| if compare_as(&args.types[0], next, best) == better { next } else { best });
            Ok(best.map(|value| value.clone().into_owned()).into())
        };
        functions.add(name, "same, same... -> same", extreme).takes_nulls().kernel(move |columns, rows| {
            let has_nulls = |column: &ColumnarValue| match column {
                ColumnarValue::Array(array) => array.null_count() > 0,
                ColumnarValue::Scalar(value) => value.is_null(),
            };
            let choose = move |a: f64, b: f64| {
                let is_better = if better.is_gt() { b > a } else { b < a };
                if is_better || b.is_nan() { b } else { a }
            };
            if columns.iter().any(has_nulls) { Ok(None) } else { super::kernels::of_floats(choose)(columns, rows) }
        });
    }
    functions
        .add("sorted values", "same[], bool, bool -> same[]", |args| {
            let mut values = args[0].elements().to_vec();
            values.sort_by(|a, b| compare_sorted(args, a, b));
            Ok(Value::Array(values).into_owned())
        })
        .kernel(super::sorted_lists::sorted);
    ordered_sets(functions);

    let comparisons = [
        ("= ANY", "= ALL", Ordering::is_eq as fn(Ordering) -> bool),
        ("<> ANY", "<> ALL", Ordering::is_ne),
        ("< ANY", "< ALL", Ordering::is_lt),
        ("<= ANY", "<= ALL", Ordering::is_le),
        ("> ANY", "> ALL", Ordering::is_gt),
        (">= ANY", ">= ALL", Ordering::is_ge),
    ];
    for (any, all, holds) in comparisons {
        for (name, settling) in [(any, true), (all, false)] {
            let test =
                move |args: &Args| quantified(args, settling, |element| Ok(holds(compare_in(args, &args[0], element))));
            functions.add(name, "same, same[] -> bool", test).takes_nulls();
        }
    }
}

/// ANY is settled by a comparison that holds, and ALL by one that does not.
pub(super) fn quantified(
    args: &Args,
    settling: bool,
    holds: impl Fn(&Value) -> Result<bool>,
) -> Result<Value<'static>> {
    let Value::Array(elements) = &args[1] else { return Ok(Value::Null) };
    let mut outcome = Some(!settling);
    for element in elements {
        if args[0].is_null() || element.is_null() {
            outcome = None;
        } else if holds(element)? == settling {
            return Ok(settling.into());
        }
    }
    Ok(outcome.into())
}

/// The ends of the ordered-set aggregates, which are planned as a sorted array.
fn ordered_sets(functions: &mut FunctionRegistry) {
    for (fractions, suffix) in [("float8", ""), ("float8[]", "[]")] {
        functions.add("percentile_disc of", &format!("same[], {fractions} -> same{suffix}"), |args| {
            percentiles(args, |sorted, fraction| Ok(sorted[discrete_place(fraction, sorted.len())].clone()))
        });
        for name in ["float8", "interval"] {
            functions.add("percentile_cont of", &format!("{name}[], {fractions} -> {name}{suffix}"), |args| {
                percentiles(args, interpolated)
            });
        }
    }
    functions.add("mode of", "same[] -> same", |args| {
        let runs = args[0].elements().chunk_by(|a, b| compare_in(args, a, b).is_eq()).filter(|run| !run[0].is_null());
        Ok(runs.rev().max_by_key(|run| run.len()).map(|run| run[0].clone().into_owned()).into())
    });
    for (name, returns) in
        [("rank of", "int8"), ("dense_rank of", "int8"), ("percent_rank of", "float8"), ("cume_dist of", "float8")]
    {
        let rank = move |args: &Args| {
            let sorted = if args[0].is_null() { &[] } else { args[0].elements() };
            let before = sorted.partition_point(|value| compare_sorted(args, value, &args[1]).is_lt());
            let through = sorted.partition_point(|value| compare_sorted(args, value, &args[1]).is_le());
            Ok(match name {
                "rank of" => (before as i64 + 1).into(),
                "dense_rank of" => {
                    (sorted[..before].chunk_by(|a, b| compare_in(args, a, b).is_eq()).count() as i64 + 1).into()
                }
                "percent_rank of" => (before as f64 / sorted.len().max(1) as f64).into(),
                _ => ((through + 1) as f64 / (sorted.len() + 1) as f64).into(),
            })
        };
        functions.add(name, &format!("same[], same, bool, bool -> {returns}"), rank).takes_nulls();
    }
}

pub(crate) fn discrete_place(fraction: f64, count: usize) -> usize {
    ((fraction * count as f64).ceil() as usize).saturating_sub(1)
}

pub(crate) fn interpolated(sorted: &[Value<'static>], fraction: f64) -> Result<Value<'static>> {
    let place = fraction * (sorted.len() as f64 - 1.0);
    Ok(match (&sorted[place.floor() as usize], &sorted[place.ceil() as usize]) {
        (low, high) if low == high => low.clone(),
        (Value::Interval(low), high) => {
            low.plus(high.interval().plus(low.negated()?)?.scaled(|part| part * place.fract())?)?.into()
        }
        (low, high) => (low.float() + place.fract() * (high.float() - low.float())).into(),
    })
}

/// The value at one fraction of the values that are not NULL, or at each of an array of fractions.
fn percentiles(args: &Args, at: fn(&[Value<'static>], f64) -> Result<Value<'static>>) -> Result<Value<'static>> {
    let sorted: Vec<_> =
        args[0].elements().iter().filter(|value| !value.is_null()).map(|value| value.clone().into_owned()).collect();
    let one = |fraction: &Value| match fraction {
        Value::Float(fraction) if !(0.0..=1.0).contains(fraction) => {
            bail!(NumericValueOutOfRange, "percentile value {fraction} is not between 0 and 1")
        }
        Value::Float(fraction) if !sorted.is_empty() => at(&sorted, *fraction),
        _ => Ok(Value::Null),
    };
    match &args[1] {
        Value::Array(fractions) if !sorted.is_empty() => fractions.iter().map(one).collect(),
        fraction => one(fraction),
    }
}
