//! Mathematical functions.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{Float64Type, Int32Type};
use bigdecimal::{RoundingMode, Signed, Zero};
use datafusion::logical_expr::ColumnarValue;
use stardb_storage::Type;
use stardb_types::value::{Decimal, Value, numeric};
use stardb_types::{Result, bail};

use super::arithmetic::{checked, with_scale};
use super::kernels::{constant, of_decimals, of_float, of_floats};
use crate::function::{Args, Dependence, FunctionRegistry};

/// Rounding to more places than this, before or after the point, changes no `numeric`.
const MAX_PLACES: i64 = 100;

type Unary = fn(f64) -> f64;

pub(super) fn register(functions: &mut FunctionRegistry) {
    functions
        .add(SQUARABLE, "float8 -> float8", |args| match args[0].float() {
            value if value.is_finite() && value.abs() > MAX_SQUARABLE => Err(super::arithmetic::overflow()),
            value => Ok(value.into()),
        })
        .kernel(of_float(|value| if value.abs() > MAX_SQUARABLE { f64::NAN } else { value }, true));
    total(functions, "abs", f64::abs);
    total(functions, "ceil", f64::ceil);
    total(functions, "ceiling", f64::ceil);
    total(functions, "floor", f64::floor);
    total(functions, "round", f64::round_ties_even);
    total(functions, "trunc", f64::trunc);
    total(functions, "sign", |x| f64::from(i8::from(x > 0.0) - i8::from(x < 0.0)));
    total(functions, "degrees", |x| x / (std::f64::consts::PI / 180.0));
    total(functions, "radians", f64::to_radians);
    let slow: [(&str, Unary); 4] = [("cbrt", f64::cbrt), ("atan", f64::atan), ("sinh", f64::sinh), ("tanh", f64::tanh)];
    slow.into_iter().for_each(|(name, function)| total(functions, name, function));
    let partial: [(&str, Unary); 7] = [
        ("acosh", f64::acosh),
        ("atanh", f64::atanh),
        ("sin", f64::sin),
        ("cos", f64::cos),
        ("tan", f64::tan),
        ("asin", f64::asin),
        ("acos", f64::acos),
    ];
    for (name, function) in partial {
        functions
            .add(name, "float8 -> float8", move |args| match function(args[0].float()) {
                result if result.is_nan() && !args[0].float().is_nan() => {
                    bail!(NumericValueOutOfRange, "input is out of range")
                }
                result => Ok(result.into()),
            })
            .kernel(of_float(function, true));
    }
    functions
        .add("sqrt", "float8 -> float8", |args| Ok(not_negative(args[0].float())?.sqrt().into()))
        .kernel(of_float(f64::sqrt, true));
    functions
        .add("exp", "float8 -> float8", |args| {
            let exponent = args[0].float();
            Ok(checked(exponent.exp(), exponent, 0.0, exponent.is_finite())?.into())
        })
        .kernel(of_float(f64::exp as Unary, false));
    for (name, logarithm) in [("ln", f64::ln as Unary), ("log", f64::log10), ("log10", f64::log10)] {
        functions
            .add(name, "float8 -> float8", move |args| Ok(logarithm(positive(args[0].float())?).into()))
            .kernel(of_float(logarithm, true));
    }
    for name in ["^", "power", "pow"] {
        functions
            .add(name, "float8, float8 -> float8", |args| {
                let (base, exponent) = (args[0].float(), args[1].float());
                check_power(base, exponent < 0.0, exponent.floor() < exponent)?;
                let cannot_be_zero = base != 0.0 && base.is_finite() && exponent.is_finite();
                Ok(checked(base.powf(exponent), base, exponent, cannot_be_zero)?.into())
            })
            .kernel(of_floats(|base, exponent| if base.is_finite() { base.powf(exponent) } else { f64::NAN }));
    }
    functions.add("cosh", "float8 -> float8", |args| Ok(args[0].float().cosh().into()));
    functions.add("asinh", "float8 -> float8", |args| Ok(args[0].float().asinh().into()));
    for name in ["int4", "int8"] {
        let divisor = |args: &Args| {
            let (mut a, mut b) = (i128::from(args[0].int()).abs(), i128::from(args[1].int()).abs());
            while b != 0 {
                a %= b;
                std::mem::swap(&mut a, &mut b);
            }
            a
        };
        let narrow = |value: i128| i64::try_from(value).map(Value::Int).map_err(|_| numeric::out_of_range(&Type::Int8));
        let signature = format!("{name}, {name} -> {name}");
        functions.add("gcd", &signature, move |args| narrow(divisor(args)));
        functions.add("lcm", &signature, move |args| {
            narrow((i128::from(args[0].int()) * i128::from(args[1].int())).abs() / divisor(args).max(1))
        });
    }
    functions
        .add("atan2", "float8, float8 -> float8", |args| Ok(args[0].float().atan2(args[1].float()).into()))
        .kernel(of_floats(f64::atan2));
    functions.add("pi", "float8", |_| Ok(std::f64::consts::PI.into()));
    functions.add("random", "float8", |_| Ok(rand::random::<f64>().into())).depends_on(Dependence::Volatile);

    for signature in ["int2 -> int2", "int4 -> int4", "int8 -> int8"] {
        functions
            .add("abs", signature, |args| {
                args[0].int().checked_abs().map(Value::Int).ok_or_else(|| numeric::out_of_range(&Type::Int8))
            })
            .kernel_with_context(of_decimals(absolute));
    }
    functions.add("abs", "float4 -> float4", |args| Ok(args[0].float().abs().into()));
    functions
        .add("abs", "numeric -> numeric", |args| Ok(args[0].numeric().abs().into()))
        .returning(|types, _| types[0].clone())
        .kernel_with_context(of_decimals(absolute));
    functions.add("sign", "numeric -> numeric", |args| Ok(args[0].numeric().signum().into()));
    for (name, places, mode) in [
        ("round", ", int4?", RoundingMode::HalfUp),
        ("trunc", ", int4?", RoundingMode::Down),
        ("ceil", "", RoundingMode::Ceiling),
        ("ceiling", "", RoundingMode::Ceiling),
        ("floor", "", RoundingMode::Floor),
    ] {
        let round = move |args: &Args| {
            let places = args.get(1).map_or(0, Value::int).clamp(-MAX_PLACES, MAX_PLACES);
            Ok(args[0].numeric().with_scale_round(places, mode).into())
        };
        functions
            .add(name, &format!("numeric{places} -> numeric"), round)
            .returning(|_, arguments| with_scale(arguments.get(1).map_or(Some(0), |places| places.integer)))
            .kernel_with_context(of_decimals(move |value, places| value.round(places.digits.try_into().ok()?, mode)));
    }
    functions.add("div", "numeric, numeric -> numeric", |args| {
        let dividend = args[0].numeric();
        let divisor = args[1].numeric();
        let whole = if divisor.is_zero() { dividend.clone() } else { dividend - dividend % divisor };
        Ok(numeric::divide(&whole, divisor)?.into())
    });
    functions
        .add("width_bucket", "float8, float8, float8, int4 -> int4", |args| {
            match buckets(&args[1..]).filter(|_| !args[0].float().is_nan()) {
                Some(bucket) => Ok(bucket(args[0].float()).into()),
                None => {
                    bail!(InvalidParameterValue, "width_bucket needs a positive count and two different, finite bounds")
                }
            }
        })
        .kernel(buckets_of_column);
    functions.add("width_bucket", "same, same[] -> int4", |args| {
        if args[1].elements().iter().any(Value::is_null) {
            bail!(NullValueNotAllowed, "thresholds array must not contain NULLs");
        }
        Ok((args[1].elements().partition_point(|low| super::order::compare_in(args, low, &args[0]).is_le()) as i64)
            .into())
    });
    functions.add("trim_scale", "numeric -> numeric", |args| Ok(args[0].clone().into_owned()));
    functions.add("min_scale", "numeric -> int4", |args| {
        Ok(args[0].numeric().normalized().fractional_digit_count().max(0).into())
    });
    // The final step of `avg`, which is planned as a sum and a count.
    functions
        .add("avg of", "float8, int8 -> float8", |args| Ok((args[0].float() / args[1].int() as f64).into()))
        .kernel(|columns, rows| {
            let counts = arrow::compute::cast(&columns[1].to_array(rows)?, &arrow::datatypes::DataType::Float64)?;
            of_floats(|sum, count| if count == 0.0 { f64::NAN } else { sum / count })(
                &[columns[0].clone(), counts.into()],
                rows,
            )
        });
    functions
        .add("avg of", "numeric, int8 -> numeric", |args| {
            Ok(numeric::divide(args[0].numeric(), &args[1].int().into())?.into())
        })
        .kernel_with_context(of_decimals(Decimal::over));
    functions
        .add("avg of", "int8, int8 -> numeric", |args| {
            Ok(numeric::divide(&args[0].int().into(), &args[1].int().into())?.into())
        })
        .kernel_with_context(of_decimals(Decimal::over));
    functions.add("avg of", "interval, int8 -> interval", |args| {
        Ok(args[0].interval().scaled(|part| part / args[1].int() as f64)?.into())
    });
}

/// Adds a function that takes any double.
fn total(
    functions: &mut FunctionRegistry,
    name: &'static str,
    function: impl Fn(f64) -> f64 + Copy + Send + Sync + 'static,
) {
    functions
        .add(name, "float8 -> float8", move |args| Ok(function(args[0].float()).into()))
        .kernel(of_float(function, true));
}

fn absolute(value: Decimal, _: Decimal) -> Option<Decimal> {
    Some(Decimal { digits: value.digits.checked_abs()?, ..value })
}

/// `width_bucket` for two bounds and a count, if those are valid.
fn buckets(arguments: &[Value]) -> Option<impl Fn(f64) -> i64 + use<>> {
    let (low, high, count) = (arguments[0].float(), arguments[1].float(), arguments[2].int());
    let bucket = move |value: f64| match count as f64 * (value - low) / (high - low) {
        ..0.0 => 0,
        place => (place as i64).min(count) + 1,
    };
    (count > 0 && low != high && low.is_finite() && high.is_finite()).then_some(bucket)
}

fn buckets_of_column(columns: &[ColumnarValue], rows: usize) -> Result<Option<ArrayRef>> {
    let values = columns[0].to_array(rows)?;
    let bucket = columns[1..].iter().map(constant).collect::<Option<Vec<_>>>().and_then(|bounds| buckets(&bounds));
    Ok(bucket.and_then(|bucket| {
        let checked = |value: f64| i32::try_from(bucket(value)).ok().filter(|_| !value.is_nan()).ok_or(());
        Some(Arc::new(values.as_primitive::<Float64Type>().try_unary::<_, Int32Type, _>(checked).ok()?) as ArrayRef)
    }))
}

pub(super) fn not_negative(value: f64) -> Result<f64> {
    if value < 0.0 {
        bail!(InvalidArgumentForPower, "cannot take square root of a negative number");
    }
    Ok(value)
}

pub(super) fn positive(value: f64) -> Result<f64> {
    match value {
        0.0 => bail!(InvalidArgumentForLogarithm, "cannot take logarithm of zero"),
        ..0.0 => bail!(InvalidArgumentForLogarithm, "cannot take logarithm of a negative number"),
        _ => Ok(value),
    }
}

pub(super) fn check_power(base: f64, is_negative: bool, has_fraction: bool) -> Result<()> {
    if base == 0.0 && is_negative {
        bail!(InvalidArgumentForPower, "zero raised to a negative power is undefined");
    }
    if base < 0.0 && has_fraction {
        bail!(InvalidArgumentForPower, "a negative number raised to a non-integer power yields a complex result");
    }
    Ok(())
}

/// Guards the operands of the aggregates that square floats, which would overflow unnoticed.
pub const SQUARABLE: &str = "squarable value";

/// The squares of a trillion values up to this size have a finite sum.
const MAX_SQUARABLE: f64 = 1e147;
