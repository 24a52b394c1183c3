//! Builds kernels from functions of plain numbers.
//!
//! A kernel knows only the ordinary case. If a row is not ordinary, the function's body takes the whole batch.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Float64Type};
use datafusion::logical_expr::ColumnarValue;
use multiversion::multiversion;
use stardb_storage::Type;
use stardb_storage::rank::ranks;
use stardb_types::Result;
use stardb_types::value::{Decimal, Value};

use crate::EvalContext;

type Outcome = Result<Option<ArrayRef>>;

/// An argument that is the same for all rows, unless it is NULL.
pub(super) fn constant(column: &ColumnarValue) -> Option<Value<'_>> {
    let ColumnarValue::Scalar(value) = column else { return None };
    Value::of_scalar(value).ok().filter(|value| !value.is_null())
}

/// The results, if each is finite, and zero only if it `may_be_zero`.
#[multiversion(targets = "simd")]
fn finite_results(values: &[f64], function: impl Fn(f64) -> f64, may_be_zero: bool) -> Option<Vec<f64>> {
    let mut results = vec![0.0; values.len()];
    let mut are_ordinary = true;
    for (result, value) in results.iter_mut().zip(values) {
        *result = function(*value);
        are_ordinary &= result.is_finite() & (may_be_zero | (*result != 0.0));
    }
    are_ordinary.then_some(results)
}

pub(super) fn of_float(
    function: impl Fn(f64) -> f64 + Copy,
    may_be_zero: bool,
) -> impl Fn(&[ColumnarValue], usize) -> Outcome {
    move |columns, rows| {
        let array = columns[0].to_array(rows)?;
        let results = finite_results(array.as_primitive::<Float64Type>().values(), function, may_be_zero);
        Ok(results.map(|results| Arc::new(Float64Array::new(results.into(), array.nulls().cloned())) as ArrayRef))
    }
}

/// The results of an operation, if all are finite, and zero only beside a zero.
#[multiversion(targets = "simd")]
pub(super) fn ordinary_results(left: &[f64], right: &[f64], operation: impl Fn(f64, f64) -> f64) -> Option<Vec<f64>> {
    let mut results = vec![0.0; left.len()];
    let mut are_ordinary = true;
    for ((result, a), b) in results.iter_mut().zip(left).zip(right) {
        *result = operation(*a, *b);
        are_ordinary &= result.is_finite() & ((*result != 0.0) | (*a == 0.0) | (*b == 0.0));
    }
    are_ordinary.then_some(results)
}

pub(super) fn of_floats(operation: impl Fn(f64, f64) -> f64 + Copy) -> impl Fn(&[ColumnarValue], usize) -> Outcome {
    move |columns, rows| {
        if columns.len() != 2 || columns.iter().any(|column| column.data_type() != DataType::Float64) {
            return Ok(None);
        }
        let (left, right) = (columns[0].to_array(rows)?, columns[1].to_array(rows)?);
        let (left, right) = (left.as_primitive::<Float64Type>(), right.as_primitive::<Float64Type>());
        let nulls = NullBuffer::union(left.nulls(), right.nulls());
        let results = ordinary_results(left.values(), right.values(), operation);
        Ok(results.map(|results| Arc::new(Float64Array::new(results.into(), nulls)) as ArrayRef))
    }
}

/// For a function of one or two numerics or integers. A second argument that is left out is zero.
pub(super) fn of_decimals(
    operation: impl Fn(Decimal, Decimal) -> Option<Decimal>,
) -> impl Fn(&[ColumnarValue], usize, &Type, &EvalContext) -> Outcome {
    move |columns, rows, returns, _| {
        let read = |column: &ColumnarValue| match column {
            ColumnarValue::Array(array) => Some((Decimal::of_column(array)?, array.nulls().cloned())),
            ColumnarValue::Scalar(value) if value.is_null() => None,
            ColumnarValue::Scalar(value) => Some((Decimal::of_column(&value.to_array().ok()?)?, None)),
        };
        let second = || columns.get(1).map_or(Some((vec![Decimal::whole(0)], None)), read);
        let Some(((left, left_nulls), (right, right_nulls))) = read(&columns[0]).zip(second()) else { return Ok(None) };
        let result = |row: usize| operation(left[row.min(left.len() - 1)], right[row.min(right.len() - 1)]);
        let nulls = NullBuffer::union(left_nulls.as_ref(), right_nulls.as_ref());
        Ok(Decimal::column((0..rows).map(result), nulls, returns))
    }
}

/// A column of integers, dates or times, and its NULLs.
pub(super) fn integers(column: &ColumnarValue, rows: usize) -> Option<(Vec<i64>, Option<NullBuffer>)> {
    let array = column.to_array(rows).ok()?;
    Some((ranks(&array)?.into_owned(), array.nulls().cloned()))
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use stardb_types::value::{ColumnBuilder, Locale};

    use super::*;
    use crate::function::Argument;

    fn spelling(random: &mut StdRng, data_type: &Type, is_odd: bool) -> String {
        let number = random.random_range(-99_999..99_999) as f64 / 10_f64.powi(random.random_range(0..7));
        let odd = |random: &mut StdRng, choices: &[&str]| (*choices.choose(random).unwrap()).to_owned();
        match data_type {
            Type::Float8 if is_odd => odd(random, &["NaN", "-Infinity", "0", "-0", "1e308", "1e-320", "-800", "0.5"]),
            Type::Numeric(None) if is_odd => odd(random, &["0", "1e39", "1e-30", "0.5", "-2.5", "9999.9999"]),
            Type::Float8 | Type::Numeric(_) => if random.random() { number } else { number.abs() }.to_string(),
            Type::Interval if is_odd => odd(random, &["1 month", "-1 day 1 hour", "300000 years", "14 months"]),
            Type::Interval => format!("{number} seconds"),
            Type::Timestamp | Type::Timestamptz if is_odd => odd(random, &["infinity", "4713-01-01 BC", "1969-12-31"]),
            Type::Timestamp | Type::Timestamptz => format!("2024-03-10 {}:30:00.25", random.random_range(0..24)),
            Type::Text => odd(random, &["epoch", "epoch", "hour", "été", "", "o", "oooh"]),
            _ if is_odd => odd(random, &["0", "-32768", "32767"]),
            _ => random.random_range(-3..12).to_string(),
        }
    }

    #[test]
    fn every_kernel_gives_what_its_body_does() {
        let functions = Box::leak(Box::new(crate::scalar::registry()));
        let mut random = StdRng::seed_from_u64(21);
        let numeric = Type::Numeric(Some((12, 3)));
        let types = [Type::Float8, Type::Int4, Type::Int8, Type::NUMERIC, numeric, Type::Timestamptz, Type::Timestamp];
        let types = [&types[..], &[Type::Interval, Type::Text]].concat();
        let mut names =
            Vec::from_iter(functions.all().filter(|function| function.has_kernel()).map(|found| found.name));
        names.sort_unstable();
        names.dedup();
        // Only the binder knows the type of its result.
        names.retain(|name| *name != "row of");
        let settings = stardb_types::Settings::stored("America/New_York", false).unwrap();
        let context = EvalContext::new(crate::QueryMemory::new(1 << 30), Arc::default(), settings.into(), 0);
        let mut compared = 0;
        for name in names.into_iter().flat_map(|name| std::iter::repeat_n(name, 1500)) {
            let count = if name == "width_bucket" { 4 } else { random.random_range(1..3) };
            let given = Vec::from_iter((0..count).map(|position| match (name, position) {
                ("width_bucket", 3) => Type::Int4,
                ("width_bucket", _) => Type::Float8,
                _ => types.choose(&mut random).unwrap().clone(),
            }));
            let arguments =
                Vec::from_iter(given.into_iter().map(|given| Argument { data_type: Some(given), integer: None }));
            let Ok(call) = functions.resolve(name, &arguments) else { continue };
            let mut column = |data_type: &Type| {
                let rows = *[1, 3].choose(&mut random).unwrap();
                let cells = Vec::from_iter((0..rows).map(|_| {
                    match random.random_range(0..12) {
                        0 => Ok(Value::Null),
                        kind => {
                            Value::parse(&spelling(&mut random, data_type, kind == 1), data_type, &Locale::default())
                                .map(Value::into_owned)
                        }
                    }
                }));
                ColumnBuilder::collect(data_type, cells).ok()
            };
            let Some(arrays) = call.types.iter().map(&mut column).collect::<Option<Vec<_>>>() else { continue };
            let columns = Vec::from_iter(arrays.iter().map(|array| match array.len() {
                1 => ColumnarValue::Scalar(datafusion::common::ScalarValue::try_from_array(array, 0).unwrap()),
                _ => ColumnarValue::Array(array.clone()),
            }));
            let rows = arrays.iter().map(|array| array.len()).max().unwrap();
            let one = |row: usize| {
                call.evaluate(&Vec::from_iter(arrays.iter().map(|array| Value::at(array, row % array.len()))), &context)
            };
            let expected = ColumnBuilder::collect(&call.returns, (0..rows).map(one)).map_err(|error| error.code);
            let got = call.evaluate_columns(&columns, rows, &context).map_err(|error| error.code);
            assert_eq!(got, expected, "{name} of {arrays:?}");
            compared += usize::from(got.is_ok());
        }
        assert!(compared > 5000, "{compared}");
    }
}
