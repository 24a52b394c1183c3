//! Which types convert into which, when, and how.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::Float64Type;
use bigdecimal::{BigDecimal, ToPrimitive};
use serde::{Deserialize, Serialize};
use stardb_storage::space::{Shape, WGS84, coordinates_of, is_plain_point, on_globe};
use stardb_storage::{MAX_NUMERIC_DIGITS, ShapeType, Type};

use super::{ColumnBuilder, Decimal, Locale, Value, canonical, datetime, geometry, json, numeric};
use crate::{Result, bail};

/// Where a conversion happens without being asked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Coercion {
    /// In any expression.
    Implicit,
    /// When a value is stored in a column.
    Assignment,
    /// Only in a cast.
    Explicit,
}

/// A number or a time converts implicitly to the types of higher rank in its family.
fn rank(data_type: &Type) -> Option<(u8, u8)> {
    Some(match data_type {
        Type::Int2 => (0, 0),
        Type::Int4 => (0, 1),
        Type::Int8 => (0, 2),
        Type::Numeric(_) => (0, 3),
        Type::Float4 => (0, 4),
        Type::Float8 => (0, 5),
        Type::Date => (1, 0),
        Type::Timestamp => (1, 1),
        Type::Timestamptz => (1, 2),
        _ => return None,
    })
}

impl Coercion {
    /// The least explicit context in which `from` converts to `to`, or `None` if it never does.
    pub fn between(from: &Type, to: &Type) -> Option<Self> {
        Some(match (from, to) {
            _ if from.base() == to.base() => Self::Implicit,
            (Type::Array(from), Type::Array(to)) => return Self::between(from, to),
            (Type::Record(from), Type::Record(to)) if from.len() == to.len() => {
                return from
                    .iter()
                    .zip(to.iter())
                    .try_fold(Self::Implicit, |most, ((_, from), (_, to))| Some(most.max(Self::between(from, to)?)));
            }
            (Type::Time, Type::Interval) | (Type::Geometry(..), Type::Box2d) | (Type::Box2d, Type::Geometry(..)) => {
                Self::Implicit
            }
            (Type::Timestamp | Type::Timestamptz | Type::Interval, Type::Time) => Self::Assignment,
            _ if let (Some(from), Some(to)) = (rank(from), rank(to))
                && from.0 == to.0 =>
            {
                if from < to {
                    Self::Implicit
                } else {
                    Self::Assignment
                }
            }
            (Type::Geometry(..), Type::Geography(_) | Type::Bytea)
            | (Type::Bytea, Type::Geometry(..) | Type::Geography(_)) => Self::Implicit,
            (Type::Char, Type::Text | Type::Varchar(_)) => Self::Implicit,
            (Type::Text | Type::Varchar(_), Type::Geometry(..) | Type::Geography(_)) => Self::Implicit,
            (Type::Int2 | Type::Int4 | Type::Int8, Type::Oid) => Self::Implicit,
            (Type::Oid, Type::Int4 | Type::Int8) | (Type::Json, Type::Jsonb) | (Type::Jsonb, Type::Json) => {
                Self::Assignment
            }
            (_, Type::Text | Type::Varchar(_)) => Self::Assignment,
            (Type::Text | Type::Varchar(_), _) | (Type::Bool, Type::Int4) | (Type::Int4, Type::Bool) => Self::Explicit,
            (Type::Geography(_), Type::Geometry(..) | Type::Bytea) | (Type::Geometry(..), Type::Json | Type::Jsonb) => {
                Self::Explicit
            }
            (Type::Jsonb, _) if to.is_number() || *to == Type::Bool => Self::Explicit,
            _ => return None,
        })
    }

    /// The cost of an implicit conversion, for choosing among overloads.
    pub fn distance(from: &Type, to: &Type) -> u32 {
        match (rank(from), rank(to)) {
            _ if from.base() == to.base() => 0,
            (Some(from), Some(to)) => to.1.abs_diff(from.1).into(),
            _ => 8,
        }
    }
}

/// The type that two values are converted to before they are compared or chosen between.
pub fn common_type(a: &Type, b: &Type) -> Option<Type> {
    let widens = |from: &Type, to: &Type| Coercion::between(from, to) == Some(Coercion::Implicit);
    let shape = |data_type: &Type| match data_type {
        Type::Int2 => Some((5, 0)),
        Type::Int4 => Some((10, 0)),
        Type::Int8 => Some((19, 0)),
        Type::Numeric(Some((precision, scale))) => Some((i16::from(*precision) - i16::from(*scale), i16::from(*scale))),
        _ => None,
    };
    match (a, b) {
        _ if a == b => Some(a.clone()),
        (Type::Array(a), Type::Array(b)) => common_type(a, b).map(Type::array_of),
        (Type::Record(a), Type::Record(b)) if a.len() == b.len() => {
            let fields = a.iter().zip(b.iter()).map(|((name, a), (_, b))| Some((name.clone(), common_type(a, b)?)));
            fields.collect::<Option<_>>().map(Type::Record)
        }
        (Type::Geometry(..), Type::Box2d) => Some(Type::GEOMETRY),
        (Type::Numeric(_), _) | (_, Type::Numeric(_)) if let (Some(a), Some(b)) = (shape(a), shape(b)) => {
            let whole = a.0.max(b.0);
            let scale = a.1.max(b.1);
            let fits = whole + scale <= MAX_NUMERIC_DIGITS.into();
            Some(Type::Numeric(fits.then_some(((whole + scale) as u8, scale as i8))))
        }
        _ if widens(a, b) => Some(b.base()),
        _ => widens(b, a).then(|| a.base()),
    }
}

pub fn element_type(array: &Type) -> &Type {
    match array {
        Type::Array(element) => element,
        other => other,
    }
}

/// Makes a value of a type's base fit the type's range, length, scale, kind and SRID, or fails.
fn fit<'a>(value: Value<'a>, to: &Type) -> Result<Value<'a>> {
    Ok(match (value, to) {
        (Value::Int(value), Type::Int2) if i16::try_from(value).is_err() => return Err(numeric::out_of_range(to)),
        (Value::Int(value), Type::Int4) if i32::try_from(value).is_err() => return Err(numeric::out_of_range(to)),
        (Value::Int(value), Type::Oid) if u32::try_from(value).is_err() => return Err(numeric::out_of_range(to)),
        (Value::Float(value), _) if value.is_nan() => f64::NAN.into(),
        (Value::Float(value), Type::Float4) => f64::from(numeric::to_real(value)?).into(),
        (Value::Numeric(value), Type::Numeric(Some((precision, scale)))) => {
            BigDecimal::new(numeric::to_fixed(&value, *precision, *scale)?.into(), (*scale).into()).into()
        }
        (Value::Text(text), Type::Varchar(Some(length))) => match text.char_indices().nth(*length as usize) {
            None => Value::Text(text),
            Some((end, _)) if text[end..].trim_start_matches(' ').is_empty() => text[..end].to_owned().into(),
            Some(_) => bail!(StringDataRightTruncation, "value too long for type {to}"),
        },
        (Value::Bytes(bytes), Type::Geometry(None | Some(ShapeType::POINT), None | Some(WGS84)))
            if is_plain_point(&bytes) =>
        {
            Value::Bytes(bytes)
        }
        (Value::Bytes(bytes), Type::Geometry(kind, srid)) if kind.is_some() || srid.is_some() => {
            geometry::conform(Shape::decode(&bytes)?, *kind, *srid)?.encode().into()
        }
        (Value::Bytes(bytes), Type::Geography(kind)) => {
            geometry::onto_globe(geometry::conform(Shape::decode(&bytes)?, *kind, Some(WGS84))?).encode().into()
        }
        (value, _) => value,
    })
}

impl Value<'_> {
    /// Whether [`Self::fit`] plainly changes nothing.
    #[inline]
    pub fn surely_fits(&self, to: &Type) -> bool {
        match (self, to) {
            (Self::Float(value), Type::Float8) => !value.is_nan(),
            (Self::Int(value), Type::Int4) => i32::try_from(*value).is_ok(),
            (_, Type::Geometry(None, None)) => true,
            _ => to.is_instant() || matches!(to, Type::Bool | Type::Int8 | Type::Text | Type::Interval),
        }
    }

    /// Makes a value, such as a function's result, fit a type's range and modifiers, or fails.
    #[inline]
    pub fn fit(self, to: &Type) -> Result<Self> {
        if self.surely_fits(to) { Ok(self) } else { fit(self, to) }
    }

    /// Converts between types that [`Coercion::between`] allows.
    pub fn cast(self, from: &Type, to: &Type, coercion: Coercion, locale: &Locale) -> Result<Self> {
        let zone = &locale.zone;
        let converted: Self = match (self, from, to) {
            (Self::Null, ..) => return Ok(Self::Null),
            (value, ..) if from == to => return Ok(value),
            (Self::Array(elements), Type::Array(from), Type::Array(to)) => {
                return elements.into_iter().map(|element| element.cast(from, to, coercion, locale)).collect();
            }
            (Self::Array(values), Type::Record(from), Type::Record(to)) => {
                let types = from.iter().zip(to.iter());
                return values
                    .into_iter()
                    .zip(types)
                    .map(|(value, ((_, from), (_, to)))| value.cast(from, to, coercion, locale))
                    .collect();
            }
            (Self::Bytes(bytes), _, Type::Box2d) => geometry::to_box(&Shape::decode(&bytes)?).into(),
            (Self::Bytes(bytes), Type::Box2d, Type::Geometry(..)) => geometry::from_box(&bytes).encode().into(),
            (Self::Int(micros), Type::Time, Type::Interval) => super::Interval::of_micros(micros).into(),
            (Self::Interval(interval), _, Type::Time) => interval.micros.rem_euclid(datetime::DAY).into(),
            (Self::Int(time), _, Type::Time) => {
                let local = if *from == Type::Timestamptz { zone.to_local(time) } else { time };
                datetime::is_finite(time).then(|| local.rem_euclid(datetime::DAY)).into()
            }
            (value, _, Type::Varchar(Some(length))) if coercion == Coercion::Explicit => value
                .cast(from, &Type::Text, coercion, locale)?
                .text()
                .chars()
                .take(*length as usize)
                .collect::<String>()
                .into(),
            (Self::Bool(value), _, Type::Text | Type::Varchar(_)) => value.to_string().into(),
            (value @ Self::Text(_), _, Type::Text | Type::Varchar(_)) => value,
            (value, _, Type::Text | Type::Varchar(_)) => value.to_text(from, locale).into(),
            (Self::Text(text), Type::Jsonb, _) if *to != Type::Json => {
                let kind = json::Json::parse(&text)?.kind();
                let wanted = if *to == Type::Bool { "boolean" } else { "number" };
                if kind != wanted {
                    bail!(InvalidParameterValue, "cannot cast jsonb {kind} to type {to}");
                }
                let written = if *to == Type::Bool { Type::Bool } else { Type::NUMERIC };
                Value::parse(&text, &written, locale)?.cast(&written, to, coercion, locale)?.into_owned()
            }
            (Self::Text(text), ..) => return Ok(Value::parse(&text, to, locale)?.into_owned()),
            (Self::Bool(value), ..) => i64::from(value).into(),
            (Self::Int(value), _, Type::Bool) => (value != 0).into(),
            (Self::Int(days), Type::Date, Type::Timestamp) => datetime::date_to_timestamp(days)?.into(),
            (Self::Int(days), Type::Date, _) => zone.to_instant(datetime::date_to_timestamp(days)?).into(),
            (Self::Int(time), Type::Timestamp, Type::Date) => datetime::timestamp_to_date(time).into(),
            (Self::Int(time), Type::Timestamp, _) => zone.to_instant(time).into(),
            (Self::Int(time), Type::Timestamptz, Type::Date) => datetime::timestamp_to_date(zone.to_local(time)).into(),
            (Self::Int(time), Type::Timestamptz, _) => zone.to_local(time).into(),
            (Self::Int(value), _, Type::Float4) => f64::from(value as f32).into(),
            (Self::Int(value), _, Type::Float8) => (value as f64).into(),
            (Self::Int(value), _, Type::Numeric(_)) => BigDecimal::from(value).into(),
            (Self::Float(value), _, Type::Numeric(_)) => {
                numeric::check_bounded(value, to)?;
                numeric::from_float(value, if *from == Type::Float4 { 6 } else { 15 })?.into()
            }
            (Self::Float(value), ..) if to.is_integer() => {
                value.round_ties_even().to_i64().ok_or_else(|| numeric::out_of_range(to))?.into()
            }
            (Self::Numeric(value), ..) if to.is_integer() => {
                numeric::round(&value, 0).to_i64().ok_or_else(|| numeric::out_of_range(to))?.into()
            }
            (Self::Numeric(value), ..) if to.is_float() => Value::parse(&value.to_string(), to, locale)?.into_owned(),
            (Self::Bytes(bytes), Type::Bytea, _) => Shape::decode(&bytes)?.encode().into(),
            (Self::Bytes(bytes), _, Type::Bytea) => geometry::as_ewkb(&bytes).into_owned().into(),
            (Self::Bytes(bytes), _, Type::Json | Type::Jsonb) => {
                let text = geometry::to_geojson(&Shape::decode(&bytes)?, None, 0);
                Value::parse(&text, to, locale)?.into_owned()
            }
            (value, ..) => value,
        };
        fit(converted, to)
    }
}

/// Converts a column, which may have any Arrow type that DataFusion produces.
pub fn cast_array(array: &ArrayRef, to: &Type, coercion: Coercion, locale: &Locale) -> Result<ArrayRef> {
    if array.logical_null_count() == array.len() {
        return Ok(arrow::array::new_null_array(&to.arrow(), array.len()));
    }
    let (array, from) = canonical(array)?;
    let widens = Coercion::between(&from, to) == Some(Coercion::Implicit);
    match (&from, to) {
        _ if from == *to => Ok(array),
        (Type::Int2 | Type::Int4 | Type::Int8 | Type::Float4, Type::Int4 | Type::Int8 | Type::Float8) if widens => {
            Ok(arrow::compute::cast(&array, &to.arrow())?)
        }
        (Type::Int2 | Type::Int4 | Type::Int8 | Type::Numeric(Some(_)), Type::Numeric(Some(_)))
            if common_type(&from, to).as_ref() == Some(to) =>
        {
            Ok(arrow::compute::cast(&array, &to.arrow())?)
        }
        (Type::Int2 | Type::Int4 | Type::Int8, Type::Text) => Ok(arrow::compute::cast(&array, &to.arrow())?),
        (_, Type::Geometry(None | Some(ShapeType::POINT), None | Some(WGS84))) if are_lon_lat_points(&array) => {
            Ok(array)
        }
        (Type::Geometry(..), Type::Geography(None | Some(ShapeType::POINT))) if are_on_globe(&array) => {
            Ok(arrow::compute::cast(&array, &to.arrow())?)
        }
        _ => cast_numbers(&array, &from, to).map_or_else(|| cast_each(&array, &from, to, coercion, locale), Ok),
    }
}

/// `None` leaves the values to [`cast_each`], which also reports an error.
fn cast_numbers(array: &dyn Array, from: &Type, to: &Type) -> Option<ArrayRef> {
    let nulls = array.nulls().cloned();
    if *from == Type::Float8 && to.is_integer() {
        // Below this size, adding and subtracting it rounds a float to a whole one, with ties to even.
        const LARGE: f64 = (1_u64 << 52) as f64;
        let whole = |value: &f64| {
            (value.abs() < LARGE).then(|| Decimal::whole((value.abs() + LARGE - LARGE).copysign(*value) as i64))
        };
        return Decimal::column(array.as_primitive::<Float64Type>().values().iter().map(whole), nulls, to);
    }
    Decimal::column(to.is_number().then(|| Decimal::of_column(array))??.into_iter().map(Some), nulls, to)
}

fn cast_each(array: &ArrayRef, from: &Type, to: &Type, coercion: Coercion, locale: &Locale) -> Result<ArrayRef> {
    ColumnBuilder::collect(
        to,
        (0..array.len())
            .inspect(|_| stardb_storage::interrupt::tick())
            .map(|row| Value::at(array, row).cast(from, to, coercion, locale)),
    )
}

fn are_lon_lat_points(array: &ArrayRef) -> bool {
    array.as_binary_opt::<i64>().is_some_and(|values| values.iter().flatten().all(is_plain_point))
}

fn are_on_globe(array: &ArrayRef) -> bool {
    coordinates_of(array).is_some_and(|[x, y]| x.into_iter().zip(y).all(|(x, y)| on_globe(x, y)))
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn whole_columns_convert_as_their_values_do() {
        let numeric = |precision, scale| Type::Numeric(Some((precision, scale)));
        let types = [
            Type::Int2,
            Type::Int4,
            Type::Int8,
            Type::Float4,
            Type::Float8,
            numeric(6, 2),
            numeric(24, 4),
            Type::NUMERIC,
        ];
        let mut random = StdRng::seed_from_u64(3);
        let locale = Locale::default();
        for _ in 0..3000 {
            let [from, to] = [(); 2].map(|()| types.choose(&mut random).unwrap());
            let magnitude = 10_f64.powi(random.random_range(-9..19));
            let values = (0..4).map(|_| {
                Value::Float(random.random_range(-magnitude..magnitude)).cast(
                    &Type::Float8,
                    from,
                    Coercion::Explicit,
                    &locale,
                )
            });
            let Ok(array) = ColumnBuilder::collect(from, values.chain([Ok(Value::Null)])) else { continue };
            let fast = cast_array(&array, to, Coercion::Explicit, &locale).ok();
            assert_eq!(fast, cast_each(&array, from, to, Coercion::Explicit, &locale).ok(), "{array:?} to {to}");
        }
    }
}
