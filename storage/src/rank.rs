//! Numbers, times and truth values as integers that sort as the values do, so that one loop serves them all.

use std::borrow::Cow;

use arrow::array::{Array, AsArray};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type,
    Int64Type, Time64MicrosecondType, TimestampMicrosecondType,
};
use multiversion::multiversion;

use crate::Type;

/// A decimal of this many digits fits a rank.
const MAX_DIGITS: u8 = 18;

pub fn has_ranks(data_type: &Type) -> bool {
    match data_type {
        Type::Numeric(Some((precision, _))) => *precision <= MAX_DIGITS,
        Type::Bool | Type::Time => true,
        other => other.is_integer() || other.is_float() || other.is_instant(),
    }
}

/// Maps a float's bits to an integer that sorts as the float does. The mapping is its own inverse.
#[inline]
fn flip_if_negative(bits: i64) -> i64 {
    bits ^ (bits >> 63 & i64::MAX)
}

/// NaN is the greatest, as in PostgreSQL. The two zeros have the ranks -1 and 0.
#[inline]
pub fn rank_of_float(value: f64) -> i64 {
    flip_if_negative(if value.is_nan() { f64::NAN.abs() } else { value }.to_bits() as i64)
}

#[inline]
pub fn float_of_rank(rank: i64) -> f64 {
    f64::from_bits(flip_if_negative(rank) as u64)
}

#[multiversion(targets = "simd")]
fn converted<T: ArrowPrimitiveType>(array: &dyn Array, rank: impl Fn(T::Native) -> i64) -> Vec<i64> {
    let values = array.as_primitive::<T>().values();
    let mut ranks = vec![0; values.len()];
    for (slot, value) in ranks.iter_mut().zip(values) {
        *slot = rank(*value);
    }
    ranks
}

/// The rank of each value, if the type [has ranks](has_ranks). A NULL gets any.
pub fn ranks(array: &dyn Array) -> Option<Cow<'_, [i64]>> {
    Some(match array.data_type() {
        DataType::Int64 => Cow::Borrowed(array.as_primitive::<Int64Type>().values()),
        DataType::Timestamp(..) => Cow::Borrowed(array.as_primitive_opt::<TimestampMicrosecondType>()?.values()),
        DataType::Time64(_) => Cow::Borrowed(array.as_primitive_opt::<Time64MicrosecondType>()?.values()),
        DataType::Boolean => array.as_boolean().values().iter().map(i64::from).collect(),
        DataType::Int16 => converted::<Int16Type>(array, i64::from).into(),
        DataType::Int32 => converted::<Int32Type>(array, i64::from).into(),
        DataType::Date32 => converted::<Date32Type>(array, i64::from).into(),
        DataType::Float32 => converted::<Float32Type>(array, |value| rank_of_float(value.into())).into(),
        DataType::Float64 => converted::<Float64Type>(array, rank_of_float).into(),
        DataType::Decimal128(..=MAX_DIGITS, _) => converted::<Decimal128Type>(array, |digits| digits as i64).into(),
        _ => return None,
    })
}

/// The least and the greatest of some ranks. Of none, the least is the greater.
#[multiversion(targets = "simd")]
pub fn extent(ranks: &[i64]) -> (i64, i64) {
    let mut least = i64::MAX;
    let mut greatest = i64::MIN;
    for rank in ranks {
        least = least.min(*rank);
        greatest = greatest.max(*rank);
    }
    (least, greatest)
}
