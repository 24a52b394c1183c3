//! A canonical form for values that PostgreSQL takes to be equal, so that their bytes can be compared.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeStringArray, ListArray, StructArray};
use arrow::datatypes::{DataType, Float32Type, Float64Type, IntervalMonthDayNano, IntervalMonthDayNanoType};

const DAY_NANOS: i128 = 86_400_000_000_000;

/// Normalises the two zeros and all NaNs, intervals of equal length, and the numbers in `jsonb`.
pub fn canonical_values(array: &ArrayRef) -> ArrayRef {
    match array.data_type() {
        DataType::Float32 => {
            let equal = |value: f32| if value.is_nan() { f32::NAN.abs() } else { value + 0.0 };
            Arc::new(array.as_primitive::<Float32Type>().unary::<_, Float32Type>(equal))
        }
        DataType::Float64 => {
            let equal = |value: f64| if value.is_nan() { f64::NAN.abs() } else { value + 0.0 };
            Arc::new(array.as_primitive::<Float64Type>().unary::<_, Float64Type>(equal))
        }
        DataType::Interval(_) => {
            Arc::new(array.as_primitive::<IntervalMonthDayNanoType>().unary::<_, IntervalMonthDayNanoType>(justified))
        }
        DataType::LargeUtf8 => Arc::new(
            array.as_string::<i64>().iter().map(|json| json.map(without_trailing_zeros)).collect::<LargeStringArray>(),
        ),
        DataType::List(field) => {
            let lists = array.as_list::<i32>();
            Arc::new(ListArray::new(
                field.clone(),
                lists.offsets().clone(),
                canonical_values(lists.values()),
                lists.nulls().cloned(),
            ))
        }
        DataType::Struct(fields) => {
            let records = array.as_struct();
            let columns = records.columns().iter().map(canonical_values).collect();
            Arc::new(StructArray::new(fields.clone(), columns, records.nulls().cloned()))
        }
        _ => array.clone(),
    }
}

/// As many months of 30 days as fit, and then days.
fn justified(IntervalMonthDayNano { months, days, nanoseconds }: IntervalMonthDayNano) -> IntervalMonthDayNano {
    let mut rest = (i128::from(months) * 30 + i128::from(days)) * DAY_NANOS + i128::from(nanoseconds);
    let mut take = |unit: i128| {
        let count = (rest / unit).clamp(i32::MIN.into(), i32::MAX.into());
        rest -= count * unit;
        count as i32
    };
    let months = take(30 * DAY_NANOS);
    let days = take(DAY_NANOS);
    IntervalMonthDayNano::new(months, days, rest as i64)
}

/// Drops the trailing zeros of fractions in `jsonb`, which is held as text whose numbers have no exponent.
pub fn without_trailing_zeros(json: &str) -> String {
    let mut out = String::with_capacity(json.len());
    let mut in_string = false;
    let mut is_escaped = false;
    let mut in_fraction = false;
    let trim = |out: &mut String| out.truncate(out.trim_end_matches('0').trim_end_matches('.').len());
    for character in json.chars() {
        if in_fraction && !character.is_ascii_digit() {
            trim(&mut out);
        }
        in_fraction = !in_string && (character == '.' || in_fraction && character.is_ascii_digit());
        in_string ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        out.push(character);
    }
    if in_fraction {
        trim(&mut out);
    }
    out
}
