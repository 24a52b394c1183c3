//! `numeric`: between decimals of any size and the two Arrow types that hold them.
//!
//! A declared scale is part of the type and is printed. A `numeric` without a declared scale is called free: it keeps a
//! fixed number of places, and is printed without trailing zeros.

use arrow::datatypes::i256;
use bigdecimal::num_bigint::BigInt;
use bigdecimal::{BigDecimal, RoundingMode, Signed, ToPrimitive, Zero};
use stardb_storage::{FREE_NUMERIC, MAX_NUMERIC_DIGITS, Type};

use super::Decimal;
use crate::{Code, Error, Result, bail};

/// Longer digit strings and larger exponents are refused before any arithmetic on them.
const MAX_INPUT_DIGITS: usize = 1000;

pub fn out_of_range(data_type: &Type) -> Error {
    Code::NumericValueOutOfRange.error(format_args!("{data_type} out of range"))
}

pub fn parse(text: &str) -> Result<BigDecimal> {
    let trimmed = text.trim_ascii();
    let unsigned = trimmed.trim_start_matches(['+', '-']).to_ascii_lowercase();
    if matches!(unsigned.as_str(), "nan" | "inf" | "infinity") {
        return Err(not_finite());
    }
    let well_formed = trimmed.len() <= MAX_INPUT_DIGITS && trimmed.parse::<f64>().is_ok();
    let Some(value) = well_formed.then(|| trimmed.parse::<BigDecimal>().ok()).flatten() else {
        return Err(super::text::invalid(text, &Type::NUMERIC));
    };
    if value.fractional_digit_count().unsigned_abs() > MAX_INPUT_DIGITS as u64 {
        bail!(NumericValueOutOfRange, "value overflows numeric format");
    }
    Ok(without_exponent(value))
}

/// Refuses an infinity for a numeric that has a declared precision.
pub fn check_bounded(value: f64, data_type: &Type) -> Result<()> {
    match data_type {
        Type::Numeric(Some(_)) if value.is_infinite() => bail!(NumericValueOutOfRange, "numeric field overflow"),
        _ => Ok(()),
    }
}

pub fn not_finite() -> Error {
    Error::unsupported("NaN or infinity as a numeric").hint("Use double precision.")
}

fn without_exponent(value: BigDecimal) -> BigDecimal {
    if value.fractional_digit_count() < 0 { value.with_scale(0) } else { value }
}

pub fn round(value: &BigDecimal, scale: i64) -> BigDecimal {
    value.with_scale_round(scale, RoundingMode::HalfUp)
}

/// The type that holds a literal with its scale, if one does.
pub fn type_for(value: &BigDecimal) -> Option<Type> {
    let scale = value.fractional_digit_count();
    match value.digits().max(scale as u64) {
        digits if digits <= MAX_NUMERIC_DIGITS.into() => Some(Type::Numeric(Some((digits as u8, scale as i8)))),
        _ => to_free(value).is_ok_and(|free| from_free(free) == *value).then_some(Type::NUMERIC),
    }
}

/// A value's digits at a declared precision and scale.
pub fn to_fixed(value: &BigDecimal, precision: u8, scale: i8) -> Result<i128> {
    if let Some(digits) = Decimal::of_big(value).and_then(|small| small.to_fixed(precision, scale)) {
        return Ok(digits);
    }
    let digits = round(value, scale.into()).into_bigint_and_scale().0.to_i128();
    digits.filter(|digits| digits.unsigned_abs() < 10_u128.pow(precision.into())).ok_or_else(|| {
        Code::NumericValueOutOfRange.error("numeric field overflow").detail(format_args!(
            "A field with precision {precision}, scale {scale} must round to an absolute value less than 10^{}.",
            i16::from(precision) - i16::from(scale)
        ))
    })
}

pub fn to_free(value: &BigDecimal) -> Result<i256> {
    if let Some(digits) = Decimal::of_big(value).and_then(Decimal::to_free) {
        return Ok(digits);
    }
    let scaled = round(value, FREE_NUMERIC.1.into());
    if scaled.digits() > FREE_NUMERIC.0.into() {
        bail!(NumericValueOutOfRange, "value overflows numeric format");
    }
    let mut bytes = scaled.as_bigint_and_scale().0.to_signed_bytes_le();
    bytes.resize(32, if scaled.is_negative() { 0xFF } else { 0 });
    Ok(i256::from_le_bytes(std::array::from_fn(|index| bytes[index])))
}

pub fn from_free(digits: i256) -> BigDecimal {
    if let Some(small) = Decimal::of_free(digits) {
        return small.into();
    }
    let digits = BigInt::from_signed_bytes_le(&digits.to_le_bytes());
    without_exponent(BigDecimal::new(digits, FREE_NUMERIC.1.into()).normalized())
}

/// Refuses a given value that an undeclared `numeric` would have to round.
pub fn check_kept_whole(value: &BigDecimal) -> Result<()> {
    if value.fractional_digit_count() > FREE_NUMERIC.1.into() && round(value, FREE_NUMERIC.1.into()) != *value {
        bail!(NumericValueOutOfRange, "a numeric keeps at most {} decimal places", FREE_NUMERIC.1);
    }
    Ok(())
}

/// The nearest float. Going through text rounds once, where dividing by a power of ten would not.
pub fn to_float(value: &BigDecimal) -> f64 {
    if let Some(float) = Decimal::of_big(value).and_then(Decimal::to_float) {
        return float;
    }
    let (digits, scale) = value.as_bigint_and_scale();
    fast_float2::parse(format!("{digits}e{}", -scale)).unwrap_or(f64::NAN)
}

/// A float to the significant digits that PostgreSQL keeps of it.
pub fn from_float(value: f64, digits: usize) -> Result<BigDecimal> {
    parse(&format!("{value:.*e}", digits - 1)).map(|value| without_exponent(value.normalized()))
}

pub fn to_real(value: f64) -> Result<f32> {
    let real = value as f32;
    if real.is_infinite() != value.is_infinite() || (real == 0.0) != (value == 0.0) {
        bail!(NumericValueOutOfRange, "value out of range for type real");
    }
    Ok(real)
}

/// PostgreSQL's scale for a quotient, given each operand's [`leading_group`]: at least 16 significant digits, judged in
/// its base of 10,000, and no fewer places than either operand.
#[inline]
pub(super) fn quotient_scale(dividend: (i64, i64), divisor: (i64, i64), places: i64) -> i64 {
    let weight = dividend.0 - divisor.0 - i64::from(dividend.1 <= divisor.1);
    (16 - 4 * weight).max(places).max(0)
}

pub fn divide(dividend: &BigDecimal, divisor: &BigDecimal) -> Result<BigDecimal> {
    if divisor.is_zero() {
        bail!(DivisionByZero, "division by zero");
    }
    let places = dividend.fractional_digit_count().max(divisor.fractional_digit_count());
    let scale = quotient_scale(leading_group(dividend), leading_group(divisor), places);
    let (divisor, divisor_scale) = divisor.as_bigint_and_scale();
    let dividend = dividend.with_scale(scale + 1 + divisor_scale).into_bigint_and_scale().0;
    Ok(round(&BigDecimal::new(dividend / divisor.as_ref(), scale + 1), scale))
}

/// The power of 10,000 of a value's first group of four digits, and that group.
pub fn leading_group(value: &BigDecimal) -> (i64, i64) {
    if value.is_zero() {
        return (0, 0);
    }
    let weight = value.order_of_magnitude().div_euclid(4);
    let group = value.abs().with_scale(-4 * weight).into_bigint_and_scale().0;
    (weight, group.to_i64().unwrap_or_default())
}

/// Stores a number as its digits.
pub(super) mod as_text {
    use bigdecimal::BigDecimal;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(value: &BigDecimal, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&value.to_plain_string())
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<BigDecimal, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
