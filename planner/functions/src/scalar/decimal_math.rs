//! Roots, powers and logarithms of a `numeric`. As in PostgreSQL, a result has about 16 significant digits, and no fewer
//! places than its arguments.

use std::f64::consts::LOG10_E;

use bigdecimal::{BigDecimal, One, Signed, ToPrimitive, Zero};
use dashu_float::DBig;
use stardb_storage::FREE_NUMERIC;
use stardb_types::value::{Value, numeric};
use stardb_types::{Error, Result, bail};

use super::math::{check_power, not_negative, positive};
use crate::function::{Args, FunctionRegistry};

const SIGNIFICANT_DIGITS: i64 = 16;
/// A result is computed with this many digits more than it keeps.
const GUARD_DIGITS: i64 = 12;

pub(super) fn register(functions: &mut FunctionRegistry) {
    functions.add("sqrt", "numeric -> numeric", |args| {
        let value = args[0].numeric();
        let magnitude = not_negative(numeric::to_float(value))?.max(1.0).sqrt().log10();
        let places = SIGNIFICANT_DIGITS - (2 * numeric::leading_group(value).0 + 1);
        rounded(args, magnitude, places, |values| values[0].sqrt())
    });
    functions.add("exp", "numeric -> numeric", |args| {
        let magnitude = numeric::to_float(args[0].numeric()) * LOG10_E;
        rounded(args, magnitude, SIGNIFICANT_DIGITS.saturating_sub(magnitude as i64), |values| values[0].exp())
    });
    functions.add("ln", "numeric -> numeric", |args| {
        let magnitude = magnitude_of_ln(args[0].numeric())?;
        rounded(args, magnitude.max(0) as f64, SIGNIFICANT_DIGITS - magnitude, |values| values[0].ln())
    });
    for name in ["log", "log10"] {
        functions.add(name, "numeric -> numeric", |args| {
            let magnitude = magnitude_of_ln(args[0].numeric())?;
            rounded(args, magnitude.max(0) as f64, SIGNIFICANT_DIGITS - magnitude, |values| values[0].log10())
        });
    }
    functions.add("log", "numeric, numeric -> numeric", |args| {
        let magnitude = magnitude_of_ln(args[1].numeric())? - magnitude_of_ln(args[0].numeric())?;
        if args[0].numeric().is_one() {
            bail!(DivisionByZero, "division by zero");
        }
        rounded(args, magnitude.max(0) as f64, SIGNIFICANT_DIGITS - magnitude, |values| values[1].ln() / values[0].ln())
    });
    for name in ["^", "power", "pow"] {
        functions.add(name, "numeric, numeric -> numeric", power);
    }
}

/// About the power of ten of a value's natural logarithm.
fn magnitude_of_ln(value: &BigDecimal) -> Result<i64> {
    let float = positive(numeric::to_float(value))?;
    Ok(match (0.9..=1.1).contains(&float) {
        true => (value - BigDecimal::one()).order_of_magnitude(),
        false => float.ln().abs().log10() as i64,
    })
}

fn power(args: &Args) -> Result<Value<'static>> {
    let (base, exponent) = (args[0].numeric(), args[1].numeric());
    check_power(numeric::to_float(base), exponent.is_negative(), !exponent.is_integer())?;
    if base.is_zero() || exponent.is_zero() {
        return Ok(BigDecimal::from(u8::from(exponent.is_zero())).into());
    }
    let above_one = numeric::to_float(&(base.abs() - BigDecimal::one()));
    let logarithm =
        if above_one.abs() < 0.5 { above_one.ln_1p() * LOG10_E } else { numeric::to_float(base).abs().log10() };
    let magnitude = logarithm * numeric::to_float(exponent);
    match exponent.to_i32().filter(|_| exponent.is_integer()) {
        // A whole power has 16 places however small it is.
        Some(_) if magnitude < -f64::from(FREE_NUMERIC.1) => Ok(BigDecimal::zero().into()),
        Some(whole) => rounded(args, magnitude, SIGNIFICANT_DIGITS, |values| values[0].powi(whole.into())),
        None => rounded(args, magnitude, SIGNIFICANT_DIGITS.saturating_sub(magnitude as i64), |values| match exponent
            .is_integer()
        {
            true => values[0].powi(values[1].to_int().value()),
            false => values[0].powf(&values[1]),
        }),
    }
}

/// Computes a result of about some power of ten to at least some places.
fn rounded(args: &Args, magnitude: f64, places: i64, function: impl Fn(&[DBig]) -> DBig) -> Result<Value<'static>> {
    let (digits, most_places) = FREE_NUMERIC;
    if !(-f64::from(most_places)..f64::from(digits) - f64::from(most_places)).contains(&magnitude) {
        bail!(NumericValueOutOfRange, "value overflows numeric format");
    }
    let values = || args.iter().map(Value::numeric);
    let places = values().map(BigDecimal::fractional_digit_count).fold(places, i64::max).clamp(0, most_places.into());
    let given_digits = values().map(BigDecimal::digits).max().unwrap_or(0) as i64;
    let precision = (magnitude as i64 + places).max(given_digits) + GUARD_DIGITS;
    let converted = |value: &BigDecimal| {
        Ok(value.to_plain_string().parse::<DBig>().map_err(Error::internal)?.with_precision(precision as usize).value())
    };
    let result = function(&values().map(converted).collect::<Result<Vec<_>>>()?);
    Ok(numeric::round(&numeric::parse(&result.to_string())?, places).into())
}
