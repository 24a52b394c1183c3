//! The columns whose values can be packed, as integers or floats and back.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, PrimitiveArray};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, Decimal256Type, Float32Type, Float64Type, Int16Type,
    Int32Type, Int64Type, Time64MicrosecondType, TimestampMicrosecondType, i256,
};

use crate::{Error, FREE_NUMERIC, Result};

/// A `numeric` that declares no scale is packed in billionths, if all of a segment's values are whole in those.
const BILLIONTH: i256 = i256::from_i128(10_i128.pow(FREE_NUMERIC.1 as u32 - 9));

/// A column's values. A NULL repeats a neighbour, so that it widens no block.
pub(crate) enum Numbers<'a> {
    Integers(Cow<'a, [i64]>),
    Floats(Cow<'a, [f64]>),
}

fn converted<T: ArrowPrimitiveType, N: Copy + Default>(
    array: &ArrayRef,
    convert: impl Fn(T::Native) -> Option<N>,
) -> Option<Cow<'static, [N]>> {
    let array = array.as_primitive::<T>();
    let mut last = array.iter().flatten().next().map_or(Some(N::default()), &convert)?;
    let mut numbers = Vec::with_capacity(array.len());
    for value in array {
        last = value.map_or(Some(last), &convert)?;
        numbers.push(last);
    }
    Some(numbers.into())
}

fn unconverted<T: ArrowPrimitiveType>(array: &ArrayRef) -> Option<Cow<'_, [T::Native]>> {
    match array.null_count() {
        0 => Some(Cow::Borrowed(array.as_primitive::<T>().values())),
        _ => converted::<T, _>(array, Some),
    }
}

impl<'a> Numbers<'a> {
    pub fn of(array: &'a ArrayRef) -> Option<Self> {
        let billionths = |value: i256| {
            let quotient = value.wrapping_div(BILLIONTH);
            quotient.to_i128().filter(|_| quotient.wrapping_mul(BILLIONTH) == value)?.try_into().ok()
        };
        let integers = match array.data_type() {
            DataType::Float64 => return unconverted::<Float64Type>(array).map(Self::Floats),
            DataType::Int64 => unconverted::<Int64Type>(array),
            DataType::Timestamp(..) => unconverted::<TimestampMicrosecondType>(array),
            DataType::Time64(_) => unconverted::<Time64MicrosecondType>(array),
            DataType::Int16 => converted::<Int16Type, _>(array, |value| Some(value.into())),
            DataType::Int32 => converted::<Int32Type, _>(array, |value| Some(value.into())),
            DataType::Date32 => converted::<Date32Type, _>(array, |value| Some(value.into())),
            DataType::Float32 => converted::<Float32Type, _>(array, |value| Some(value.to_bits().into())),
            DataType::Decimal128(..) => converted::<Decimal128Type, _>(array, |value| value.try_into().ok()),
            DataType::Decimal256(..) => converted::<Decimal256Type, _>(array, billionths),
            _ => None,
        };
        integers.map(Self::Integers)
    }
}

pub(crate) fn array_of_floats(floats: Vec<f64>, nulls: Option<NullBuffer>) -> ArrayRef {
    Arc::new(Float64Array::new(floats.into(), nulls))
}

/// Undoes [`Numbers::of`].
pub(crate) fn array_of_integers(
    integers: Vec<i64>,
    nulls: Option<NullBuffer>,
    data_type: &DataType,
) -> Result<ArrayRef> {
    macro_rules! array {
        ($arrow:ty, $convert:expr) => {{
            let values: Vec<_> = integers.into_iter().map($convert).collect();
            Arc::new(PrimitiveArray::<$arrow>::new(values.into(), nulls).with_data_type(data_type.clone()))
        }};
    }
    Ok(match data_type {
        DataType::Int64 => array!(Int64Type, i64::from),
        DataType::Timestamp(..) => array!(TimestampMicrosecondType, i64::from),
        DataType::Time64(_) => array!(Time64MicrosecondType, i64::from),
        DataType::Int16 => array!(Int16Type, |integer| integer as i16),
        DataType::Int32 => array!(Int32Type, |integer| integer as i32),
        DataType::Date32 => array!(Date32Type, |integer| integer as i32),
        DataType::Float32 => array!(Float32Type, |integer| f32::from_bits(integer as u32)),
        DataType::Decimal128(..) => array!(Decimal128Type, i128::from),
        DataType::Decimal256(..) => array!(Decimal256Type, |integer| i256::from(integer).wrapping_mul(BILLIONTH)),
        _ => return Err(Error::Malformed("the type of a column")),
    })
}
