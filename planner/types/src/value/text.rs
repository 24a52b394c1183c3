//! PostgreSQL's text form of each type, in and out.

use std::borrow::Cow;
use std::fmt::Write;
use std::num::IntErrorKind;

use stardb_storage::Type;

use super::{Interval, Locale, Value, array_text, cast, datetime, geometry, json, numeric};
use crate::error::excerpt;
use crate::{Code, Error, Result};

pub(super) fn invalid(text: &str, data_type: &Type) -> Error {
    Code::InvalidTextRepresentation.error(format_args!(
        "invalid input syntax for type {}: \"{}\"",
        data_type.base(),
        excerpt(text)
    ))
}

fn out_of_range(text: &str, data_type: &Type) -> Error {
    Code::NumericValueOutOfRange.error(format_args!("value \"{}\" is out of range for type {data_type}", excerpt(text)))
}

fn parse<'a>(text: &'a str, data_type: &Type, locale: &Locale) -> Result<Value<'a>> {
    let value: Value = match data_type {
        Type::Bool => parse_bool(text).ok_or_else(|| invalid(text, data_type))?.into(),
        Type::Int2 | Type::Int4 | Type::Int8 | Type::Oid => match text.trim_ascii().parse::<i64>() {
            Ok(value) => return Value::Int(value).fit(data_type).map_err(|_| out_of_range(text, data_type)),
            Err(error) if matches!(error.kind(), IntErrorKind::PosOverflow | IntErrorKind::NegOverflow) => {
                return Err(out_of_range(text, data_type));
            }
            Err(_) => return Err(invalid(text, data_type)),
        },
        Type::Char => {
            let octal = text
                .strip_prefix('\\')
                .filter(|digits| digits.len() == 3)
                .and_then(|digits| u8::from_str_radix(digits, 8).ok());
            i64::from(octal.or(text.bytes().next()).unwrap_or(0)).into()
        }
        Type::Float4 | Type::Float8 => parse_float(text, data_type)?.into(),
        Type::Numeric(declared) => {
            let value = numeric::parse(text).or_else(|error| {
                numeric::check_bounded(text.trim_ascii().parse().unwrap_or(0.0), data_type).and(Err(error))
            })?;
            if declared.is_none() {
                numeric::check_kept_whole(&value)?;
            }
            value.into()
        }
        Type::Text | Type::Varchar(_) => text.into(),
        Type::Bytea => parse_bytea(text).ok_or_else(|| invalid(text, data_type))?.into(),
        Type::Date => datetime::parse_date(text, locale)?.into(),
        Type::Timestamp => datetime::parse_timestamp(text, locale)?.into(),
        Type::Timestamptz => datetime::parse_timestamptz(text, locale)?.into(),
        Type::Time => super::datetime_input::parse_time(text, locale)?.into(),
        Type::Box2d => {
            return Value::parse(text, &Type::GEOMETRY, locale)?.cast(
                &Type::GEOMETRY,
                data_type,
                cast::Coercion::Explicit,
                locale,
            );
        }
        Type::Record(_) => return Err(Error::unsupported("input of anonymous composite types")),
        Type::Interval => Interval::parse(text)?.into(),
        Type::Uuid => uuid::Uuid::try_parse(text).map_err(|_| invalid(text, data_type))?.as_bytes().to_vec().into(),
        Type::Tid => parse_tid(text).ok_or_else(|| invalid(text, data_type))?.into(),
        Type::Json => json::Json::parse(text).map(|_| text)?.into(),
        Type::Jsonb => json::normalised(text)?.into(),
        Type::Array(element) => {
            let parse_element = |text: Option<Cow<str>>| match text {
                Some(text) => parse(&text, element, locale).map(Value::into_owned),
                None => Ok(Value::Null),
            };
            return array_text::split(text)?.into_iter().map(parse_element).collect();
        }
        Type::Geometry(..) | Type::Geography(_) => geometry::parse(text)?.encode().into(),
    };
    value.fit(data_type)
}

fn parse_tid(text: &str) -> Option<Vec<u8>> {
    let (block, offset) = text.trim_ascii().strip_prefix('(')?.strip_suffix(')')?.split_once(',')?;
    let block: u32 = block.trim_ascii().parse().ok()?;
    let offset: u16 = offset.trim_ascii().parse().ok()?;
    Some([&block.to_be_bytes()[..], &offset.to_be_bytes()].concat())
}

fn parse_bool(text: &str) -> Option<bool> {
    match text.trim_ascii().to_ascii_lowercase().as_str() {
        "" => None,
        "1" | "on" => Some(true),
        "0" | "of" | "off" => Some(false),
        word if "true".starts_with(word) || "yes".starts_with(word) => Some(true),
        word => ("false".starts_with(word) || "no".starts_with(word)).then_some(false),
    }
}

fn parse_float(text: &str, data_type: &Type) -> Result<f64> {
    let trimmed = text.trim_ascii();
    let value = match data_type {
        Type::Float4 => fast_float2::parse::<f32, _>(trimmed).map(f64::from),
        _ => fast_float2::parse(trimmed),
    };
    let value = value.map_err(|_| invalid(text, data_type))?;
    let names_a_number =
        || trimmed.split(['e', 'E']).take(1).any(|digits| digits.contains(|digit| ('1'..='9').contains(&digit)));
    if (value == 0.0 || value.is_infinite()) && names_a_number() {
        return Err(out_of_range(text, data_type));
    }
    Ok(if value.is_nan() { f64::NAN } else { value })
}

fn parse_bytea(text: &str) -> Option<Vec<u8>> {
    if let Some(digits) = text.strip_prefix("\\x") {
        return hex::decode(digits.split_ascii_whitespace().collect::<String>()).ok();
    }
    let mut bytes = Vec::new();
    let mut rest = text.as_bytes();
    loop {
        let (byte, after) = match rest {
            [] => return Some(bytes),
            [b'\\', b'\\', after @ ..] => (b'\\', after),
            [b'\\', after @ ..] => (u8::from_str_radix(str::from_utf8(after.get(..3)?).ok()?, 8).ok()?, &after[3..]),
            [byte, after @ ..] => (*byte, after),
        };
        bytes.push(byte);
        rest = after;
    }
}

/// Writes the shortest digits that read back as the same float, laid out as PostgreSQL does.
pub fn write_float(value: f64, data_type: &Type, out: &mut String) {
    if !value.is_finite() {
        return out.push_str(if value.is_nan() {
            "NaN"
        } else if value > 0.0 {
            "Infinity"
        } else {
            "-Infinity"
        });
    }
    let mut buffer = zmij::Buffer::new();
    let (shortest, plain_digits) = match data_type {
        Type::Float4 => (buffer.format_finite(value.abs() as f32), 6),
        _ => (buffer.format_finite(value.abs()), 15),
    };
    if value.is_sign_negative() {
        out.push('-');
    }
    if (1e-3..1e5).contains(&value.abs()) || plain_digits == 15 && (1e5..1e14).contains(&value.abs()) {
        return out.push_str(shortest.strip_suffix(".0").unwrap_or(shortest));
    }
    let (mantissa, exponent) = shortest.split_once('e').unwrap_or((shortest, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = [whole, fraction].concat();
    let leading_zeros = digits.len() - digits.trim_start_matches('0').len();
    let exponent = exponent.parse::<isize>().unwrap_or(0) + whole.len() as isize - 1 - leading_zeros as isize;
    let digits = digits.trim_matches('0');
    let point = (exponent + 1).max(0) as usize;
    _ = match digits.len() {
        0 => write!(out, "0"),
        1 if !(-4..plain_digits).contains(&exponent) => write!(out, "{digits}e{exponent:+03}"),
        _ if !(-4..plain_digits).contains(&exponent) => write!(out, "{}.{}e{exponent:+03}", &digits[..1], &digits[1..]),
        _ if exponent < 0 => write!(out, "0.{}{digits}", "0".repeat((-exponent - 1) as usize)),
        length if length <= point => write!(out, "{digits:0<point$}"),
        _ => write!(out, "{}.{}", &digits[..point], &digits[point..]),
    };
}

impl<'a> Value<'a> {
    #[inline]
    pub fn parse(text: &'a str, data_type: &Type, locale: &Locale) -> Result<Self> {
        if matches!(data_type, Type::Text) { Ok(text.into()) } else { parse(text, data_type, locale) }
    }

    /// Writes the text form. NULL has none, and writes nothing.
    pub fn write_text(&self, data_type: &Type, locale: &Locale, out: &mut String) {
        match (self, data_type) {
            (Self::Null, _) => {}
            (Self::Bool(value), _) => out.push(if *value { 't' } else { 'f' }),
            (Self::Int(0), Type::Char) => {}
            (Self::Int(micros), Type::Time) => datetime::write_clock(*micros as u64, out),
            (Self::Bytes(bytes), Type::Box2d) => {
                out.push_str("BOX(");
                for (side, after) in geometry::box_sides(bytes).into_iter().zip([' ', ',', ' ', ')']) {
                    write_float(side, &Type::Float8, out);
                    out.push(after);
                }
            }
            (Self::Array(values), Type::Record(fields)) => {
                let texts = values
                    .iter()
                    .zip(fields.iter())
                    .map(|(value, (_, field))| (!value.is_null()).then(|| value.to_text(field, locale)));
                array_text::join_record(texts, out);
            }
            (Self::Int(byte @ 128..), Type::Char) => _ = write!(out, "\\{byte:o}"),
            (Self::Int(byte), Type::Char) => out.push(char::from(*byte as u8)),
            (Self::Int(days), Type::Date) => datetime::write_local(days.saturating_mul(datetime::DAY), None, "", out),
            (Self::Int(time), Type::Timestamp) => datetime::write_local(*time, Some(' '), "", out),
            (Self::Int(time), Type::Timestamptz) => {
                let offset = match locale.zone.offset_at(*time) {
                    0 => Cow::Borrowed("+00"),
                    seconds => datetime::offset_text(seconds).into(),
                };
                datetime::write_local(locale.zone.to_local(*time), Some(' '), &offset, out);
            }
            (Self::Int(value), _) => out.push_str(itoa::Buffer::new().format(*value)),
            (Self::Float(value), _) => write_float(rounded(*value, data_type, locale), data_type, out),
            (Self::Numeric(value), _) if value.fractional_digit_count() < 0 => {
                _ = value.with_scale(0).write_plain_string(out)
            }
            (Self::Numeric(value), _) => _ = value.write_plain_string(out),
            (Self::Text(text), _) => out.push_str(text),
            (Self::Bytes(bytes), Type::Uuid) => {
                _ = write!(out, "{}", uuid::Uuid::from_slice(bytes).unwrap_or_default())
            }
            (Self::Bytes(bytes), Type::Tid) => {
                let number = bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte));
                _ = write!(out, "({},{})", number >> 16, number as u16);
            }
            (Self::Bytes(bytes), Type::Bytea) => _ = write!(out, "\\x{}", hex::encode(bytes)),
            (Self::Bytes(bytes), _) => write_upper_hex(&geometry::as_ewkb(bytes), out),
            (Self::Interval(interval), _) => _ = write!(out, "{interval}"),
            (Self::Array(elements), _) => {
                let element_type = cast::element_type(data_type);
                let texts =
                    elements.iter().map(|element| (!element.is_null()).then(|| element.to_text(element_type, locale)));
                array_text::join(texts, out);
            }
        }
    }

    pub fn to_text(&self, data_type: &Type, locale: &Locale) -> String {
        let mut text = String::new();
        self.write_text(data_type, locale, &mut text);
        stardb_storage::interrupt::tick();
        text
    }
}

fn write_upper_hex(bytes: &[u8], out: &mut String) {
    let mut buffer = [0; 128];
    for bytes in bytes.chunks(buffer.len() / 2) {
        let digits = &mut buffer[..2 * bytes.len()];
        _ = hex::encode_to_slice(bytes, digits);
        digits.make_ascii_uppercase();
        out.push_str(str::from_utf8(digits).unwrap_or_default());
    }
}

fn rounded(value: f64, data_type: &Type, locale: &Locale) -> f64 {
    let Some(dropped) = locale.dropped_float_digits else { return value };
    let reliable_digits = if *data_type == Type::Float4 { f32::DIGITS } else { f64::DIGITS };
    let decimals = (reliable_digits as usize).saturating_sub(usize::from(dropped) + 1);
    format!("{value:.decimals$e}").parse().ok().filter(|rounded: &f64| rounded.is_finite()).unwrap_or(value)
}
