//! PostgreSQL's binary form of each type, in and out.

use bigdecimal::num_bigint::BigInt;
use bigdecimal::{BigDecimal, Signed, Zero};
use bytes::{Buf, BufMut, TryGetError};
use stardb_storage::Type;
use stardb_storage::space::Shape;

use super::datetime::{self, DATE_ENDS, DAY};
use super::{Interval, Locale, Value, cast, geometry, numeric};
use crate::{Code, Error, Result, bail, type_oid};

/// Binary dates and times count from 2000-01-01.
const EPOCH_DAYS: i64 = 10_957;
const NUMERIC_NEGATIVE: u16 = 0x4000;
const JSONB_VERSION: u8 = 1;

fn malformed() -> Error {
    Code::InvalidBinaryRepresentation.error("incorrect binary data format")
}

impl From<TryGetError> for Error {
    fn from(_: TryGetError) -> Self {
        malformed()
    }
}

impl<'a> Value<'a> {
    /// Checks that a client's bytes are text.
    pub fn utf8(bytes: &[u8]) -> Result<&str> {
        let bad = match str::from_utf8(bytes) {
            Ok(text) if memchr::memchr(0, bytes).is_none() => return Ok(text),
            Ok(_) => 0,
            Err(error) => bytes[error.valid_up_to()],
        };
        bail!(CharacterNotInRepertoire, "invalid byte sequence for encoding \"UTF8\": {bad:#04x}")
    }

    pub fn from_binary(mut bytes: &'a [u8], data_type: &Type) -> Result<Self> {
        let input = &mut bytes;
        let value: Self = match data_type {
            Type::Bool => (input.try_get_u8()? != 0).into(),
            Type::Char => i64::from(input.try_get_u8()?).into(),
            Type::Int2 => i64::from(input.try_get_i16()?).into(),
            Type::Int4 => input.try_get_i32()?.into(),
            Type::Oid => input.try_get_u32()?.into(),
            Type::Int8 => input.try_get_i64()?.into(),
            Type::Float4 => f64::from(input.try_get_f32()?).into(),
            Type::Float8 => input.try_get_f64()?.into(),
            Type::Numeric(_) => read_numeric(input)?.into(),
            Type::Date => match i64::from(input.try_get_i32()?) {
                end if DATE_ENDS.contains(&end) => end.into(),
                days => (datetime::date_to_timestamp(days + EPOCH_DAYS)? / DAY).into(),
            },
            Type::Timestamp | Type::Timestamptz => match input.try_get_i64()? {
                end if !datetime::is_finite(end) => end.into(),
                time => datetime::checked(time.checked_add(EPOCH_DAYS * DAY))?.into(),
            },
            Type::Interval => {
                let micros = input.try_get_i64()?;
                let days = input.try_get_i32()?;
                let months = input.try_get_i32()?;
                Interval { months, days, micros }.into()
            }
            Type::Jsonb if input.try_get_u8()? != JSONB_VERSION => return Err(malformed()),
            Type::Text | Type::Varchar(_) | Type::Json | Type::Jsonb | Type::Box2d => {
                return Self::parse(Self::utf8(bytes)?, data_type, &Locale::default());
            }
            Type::Uuid if input.len() != 16 => return Err(malformed()),
            Type::Tid if input.len() != 6 => return Err(malformed()),
            Type::Uuid | Type::Tid | Type::Bytea => std::mem::take(input).into(),
            Type::Geometry(..) if stardb_storage::space::is_plain_point(input) => std::mem::take(input).into(),
            Type::Geometry(..) | Type::Geography(_) => Shape::decode(std::mem::take(input))?.encode().into(),
            Type::Time => match input.try_get_i64()? {
                micros @ 0..=DAY => micros.into(),
                _ => bail!(DatetimeFieldOverflow, "time out of range"),
            },
            Type::Record(_) => {
                return Err(Error::unsupported(format_args!("binary input of type {data_type}")));
            }
            Type::Array(element) => read_array(input, element)?,
        };
        if !bytes.is_empty() {
            return Err(malformed());
        }
        value.fit(data_type)
    }

    /// Writes the binary form. NULL has none, and writes nothing.
    pub fn write_binary(&self, data_type: &Type, out: &mut Vec<u8>) {
        match (self, data_type) {
            (Self::Null, _) => {}
            (Self::Bool(value), _) => out.put_u8(u8::from(*value)),
            (Self::Int(value), Type::Char) => out.put_u8(*value as u8),
            (Self::Int(value), Type::Int2) => out.put_i16(*value as i16),
            (Self::Int(days), Type::Date) if !DATE_ENDS.contains(days) => out.put_i32((days - EPOCH_DAYS) as i32),
            (Self::Int(value), Type::Int4 | Type::Oid | Type::Date) => out.put_i32(*value as i32),
            (Self::Int(time), Type::Timestamp | Type::Timestamptz) if datetime::is_finite(*time) => {
                out.put_i64(time - EPOCH_DAYS * DAY);
            }
            (Self::Int(value), _) => out.put_i64(*value),
            (Self::Float(value), Type::Float4) => out.put_f32(*value as f32),
            (Self::Float(value), _) => out.put_f64(*value),
            (Self::Numeric(value), _) => write_numeric(value, out),
            (Self::Text(text), _) => {
                if *data_type == Type::Jsonb {
                    out.push(JSONB_VERSION);
                }
                out.extend(text.as_bytes());
            }
            (Self::Array(values), Type::Record(fields)) => {
                out.put_u32(values.len() as u32);
                for (value, (_, field)) in values.iter().zip(fields.iter()) {
                    out.put_u32(type_oid::oid(field));
                    value.write_field(field, out);
                }
            }
            (Self::Bytes(_), Type::Box2d) => out.extend(self.to_text(data_type, &Locale::default()).as_bytes()),
            (Self::Bytes(bytes), Type::Bytea | Type::Uuid | Type::Tid) => out.extend_from_slice(bytes),
            (Self::Bytes(bytes), _) => out.extend_from_slice(&geometry::as_ewkb(bytes)),
            (Self::Interval(interval), _) => {
                out.put_i64(interval.micros);
                out.put_i32(interval.days);
                out.put_i32(interval.months);
            }
            (Self::Array(elements), _) => {
                let element_type = cast::element_type(data_type);
                out.put_u32(u32::from(!elements.is_empty()));
                out.put_u32(u32::from(elements.iter().any(Self::is_null)));
                out.put_u32(type_oid::oid(element_type));
                if !elements.is_empty() {
                    out.put_u32(elements.len() as u32);
                    out.put_u32(1);
                }
                elements.iter().for_each(|element| element.write_field(element_type, out));
            }
        }
    }

    /// Writes the binary form after its length, which is -1 for NULL.
    #[inline]
    pub fn write_field(&self, data_type: &Type, out: &mut Vec<u8>) {
        out.put_i32(-1);
        if !self.is_null() {
            let start = out.len();
            self.write_binary(data_type, out);
            let length = (out.len() - start) as u32;
            out[start - 4..start].copy_from_slice(&length.to_be_bytes());
        }
    }

    /// Reads what [`Self::write_field`] writes, and moves `input` past it.
    pub fn read_field(input: &mut &'a [u8], data_type: &Type) -> Result<Self> {
        match usize::try_from(input.try_get_i32()?) {
            Ok(length) => Self::from_binary(input.split_off(..length).ok_or_else(malformed)?, data_type),
            Err(_) => Ok(Self::Null),
        }
    }
}

fn read_array<'a>(input: &mut &'a [u8], element: &Type) -> Result<Value<'a>> {
    let dimensions = input.try_get_u32()?;
    let _has_nulls = input.try_get_u32()?;
    let _element_oid = input.try_get_u32()?;
    let (length, _lower_bound) = match dimensions {
        0 => (0, 0),
        1 => (input.try_get_u32()?, input.try_get_i32()?),
        _ => return Err(Error::unsupported("an array of more than one dimension")),
    };
    (0..length).map(|_| Value::read_field(input, element)).collect()
}

/// A numeric is sent as groups of four digits, the first of which has a weight in base 10,000.
fn read_numeric(input: &mut &[u8]) -> Result<BigDecimal> {
    let groups = input.try_get_u16()?;
    let weight = input.try_get_i16()?;
    let sign = input.try_get_u16()?;
    let scale = input.try_get_u16()?;
    if sign & !NUMERIC_NEGATIVE != 0 {
        return Err(numeric::not_finite());
    }
    if groups.max(weight.unsigned_abs()).max(scale / 4) > 250 {
        bail!(NumericValueOutOfRange, "value overflows numeric format");
    }
    let mut digits = BigInt::zero();
    for _ in 0..groups {
        digits = digits * 10_000 + input.try_get_u16()?;
    }
    let digits = if sign == NUMERIC_NEGATIVE { -digits } else { digits };
    Ok(BigDecimal::new(digits, 4 * (i64::from(groups) - 1 - i64::from(weight))).with_scale(scale.into()))
}

fn write_numeric(value: &BigDecimal, out: &mut Vec<u8>) {
    let scale = value.fractional_digit_count().max(0);
    let digits = value.abs().with_scale((scale + 3) / 4 * 4).into_bigint_and_scale().0.to_string();
    let group = |digits: &[u8]| digits.iter().fold(0, |sum, digit| sum * 10 + u16::from(digit - b'0'));
    let mut groups: Vec<u16> = digits.as_bytes().rchunks(4).rev().map(group).collect();
    while groups.pop_if(|group| *group == 0).is_some() {}
    out.put_u16(groups.len() as u16);
    out.put_i16(numeric::leading_group(value).0 as i16);
    out.put_u16(if value.is_negative() { NUMERIC_NEGATIVE } else { 0 });
    out.put_u16(scale as u16);
    groups.into_iter().for_each(|group| out.put_u16(group));
}
