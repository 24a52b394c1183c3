//! Operators on numbers, which raise an error where a machine would wrap round or overflow.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array};
use arrow::buffer::NullBuffer;
use arrow::compute::kernels::numeric as arrow_kernels;
use arrow::datatypes::Float64Type;
use arrow::error::ArrowError;
use bigdecimal::{BigDecimal, Zero};
use stardb_storage::{MAX_NUMERIC_DIGITS, Type};
use stardb_types::value::{Decimal, Value, numeric};
use stardb_types::{Code, Error, Result, bail};

use super::kernels::{of_decimals, of_float, ordinary_results};
use crate::function::{Argument, FunctionRegistry};

type IntegerKernel = fn(&dyn arrow::array::Datum, &dyn arrow::array::Datum) -> Result<ArrayRef, ArrowError>;

pub(super) fn register(functions: &mut FunctionRegistry) {
    integers(functions, "+", i64::checked_add, arrow_kernels::add);
    integers(functions, "-", i64::checked_sub, arrow_kernels::sub);
    integers(functions, "*", i64::checked_mul, arrow_kernels::mul);
    integers(functions, "/", i64::checked_div, arrow_kernels::div);
    floats(functions, "+", |a, b| a + b, |a, b| checked(a + b, a, b, false));
    floats(functions, "-", |a, b| a - b, |a, b| checked(a - b, a, b, false));
    floats(functions, "*", |a, b| a * b, |a, b| checked(a * b, a, b, a != 0.0 && b != 0.0));
    floats(
        functions,
        "/",
        |a, b| a / b,
        |a, b| match b == 0.0 && !a.is_nan() {
            true => Err(division_by_zero()),
            false => checked(a / b, a, b, a != 0.0 && b.is_finite()),
        },
    );

    let decimals = "numeric, numeric -> numeric";
    functions
        .add("+", decimals, |args| Ok((args[0].numeric() + args[1].numeric()).into()))
        .returning(widest_scale)
        .kernel_with_context(of_decimals(|a, b| a.aligned(b, i128::checked_add)));
    functions
        .add("-", decimals, |args| Ok((args[0].numeric() - args[1].numeric()).into()))
        .returning(widest_scale)
        .kernel_with_context(of_decimals(|a, b| a.aligned(b, i128::checked_sub)));
    functions
        .add("*", decimals, |args| Ok((args[0].numeric() * args[1].numeric()).into()))
        .returning(|types, _| with_scale(scales(types).map(|scales| scales.iter().sum())))
        .kernel_with_context(of_decimals(Decimal::times));
    functions
        .add("/", decimals, |args| Ok(numeric::divide(args[0].numeric(), args[1].numeric())?.into()))
        .kernel_with_context(of_decimals(Decimal::over));
    for name in ["%", "mod"] {
        integers(functions, name, |a, b| (b != 0).then(|| a.wrapping_rem(b)), arrow_kernels::rem);
        functions
            .add(name, decimals, |args| remainder(args[0].numeric(), args[1].numeric()))
            .returning(widest_scale)
            .kernel_with_context(of_decimals(|a, b| a.aligned(b, i128::checked_rem)));
    }

    for width in ["int2", "int4", "int8"] {
        let unary = format!("{width} -> {width}");
        let binary = format!("{width}, {width} -> {width}");
        functions.add("-", &unary, |args| {
            args[0].int().checked_neg().map(Value::Int).ok_or_else(|| numeric::out_of_range(&Type::Int8))
        });
        functions.add("~", &unary, |args| Ok((!args[0].int()).into()));
        functions.add("&", &binary, |args| Ok((args[0].int() & args[1].int()).into()));
        functions.add("|", &binary, |args| Ok((args[0].int() | args[1].int()).into()));
        functions.add("#", &binary, |args| Ok((args[0].int() ^ args[1].int()).into()));
    }
    functions
        .add("<<", "int4, int4 -> int4", |args| Ok((args[0].int() as i32).wrapping_shl(args[1].int() as u32).into()));
    functions
        .add(">>", "int4, int4 -> int4", |args| Ok((args[0].int() as i32).wrapping_shr(args[1].int() as u32).into()));
    functions.add("<<", "int8, int4 -> int8", |args| Ok(args[0].int().wrapping_shl(args[1].int() as u32).into()));
    functions.add(">>", "int8, int4 -> int8", |args| Ok(args[0].int().wrapping_shr(args[1].int() as u32).into()));
    let negated = |args: &crate::function::Args| Ok((-args[0].float()).into());
    functions.add("-", "float4 -> float4", negated);
    functions.add("-", "float8 -> float8", negated).kernel(of_float(|value| -value, true));
    functions
        .add("-", "numeric -> numeric", |args| Ok((-args[0].numeric()).into()))
        .returning(|types, _| types[0].clone())
        .kernel_with_context(of_decimals(|value, zero| zero.aligned(value, i128::checked_sub)));
}

fn division_by_zero() -> Error {
    Code::DivisionByZero.error("division by zero")
}

fn integers(
    functions: &mut FunctionRegistry,
    name: &'static str,
    operation: fn(i64, i64) -> Option<i64>,
    kernel: IntegerKernel,
) {
    for width in ["int2", "int4", "int8"] {
        let body = move |args: &crate::function::Args| match operation(args[0].int(), args[1].int()) {
            Some(result) => Ok(result.into()),
            None if args[1].int() == 0 => Err(division_by_zero()),
            None => Err(numeric::out_of_range(&args.types[0])),
        };
        // If the kernel fails, the body runs row by row and reports PostgreSQL's error.
        functions
            .add(name, &format!("{width}, {width} -> {width}"), body)
            .kernel(move |columns, rows| Ok(kernel(&columns[0].to_array(rows)?, &columns[1].to_array(rows)?).ok()));
    }
}

fn floats(
    functions: &mut FunctionRegistry,
    name: &'static str,
    unchecked: impl Fn(f64, f64) -> f64 + Copy + Send + Sync + 'static,
    operation: impl Fn(f64, f64) -> Result<f64> + Copy + Send + Sync + 'static,
) {
    let body = move |args: &crate::function::Args| Ok(operation(args[0].float(), args[1].float())?.into());
    functions.add(name, "float8, float8 -> float8", body).kernel(move |columns, rows| {
        let (left, right) = (columns[0].to_array(rows)?, columns[1].to_array(rows)?);
        let (left, right) = (left.as_primitive::<Float64Type>(), right.as_primitive::<Float64Type>());
        if let Some(values) = ordinary_results(left.values(), right.values(), unchecked) {
            return Ok(Some(Arc::new(Float64Array::new(
                values.into(),
                NullBuffer::union(left.nulls(), right.nulls()),
            ))));
        }
        let result: Option<Float64Array> =
            arrow::compute::try_binary(left, right, |a, b| operation(a, b).map_err(|_| ArrowError::DivideByZero)).ok();
        Ok(result.map(|result| Arc::new(result) as ArrayRef))
    });
    for signature in ["float4, float4 -> float4", "float4, float8 -> float8", "float8, float4 -> float8"] {
        functions.add(name, signature, body);
    }
}

/// Checks a float result. It is an error if finite operands gave infinity, or if it is zero and `cannot_be_zero` is
/// set.
#[inline]
pub fn checked(result: f64, a: f64, b: f64, cannot_be_zero: bool) -> Result<f64> {
    if result.is_infinite() && a.is_finite() && b.is_finite() {
        return Err(overflow());
    }
    if result == 0.0 && cannot_be_zero {
        bail!(NumericValueOutOfRange, "value out of range: underflow");
    }
    // Use one bit pattern for NaN, so that all NaNs sort and group together.
    Ok(if result.is_nan() { f64::NAN } else { result })
}

fn remainder(dividend: &BigDecimal, divisor: &BigDecimal) -> Result<Value<'static>> {
    if divisor.is_zero() { Err(division_by_zero()) } else { Ok((dividend % divisor).into()) }
}

fn scales(types: &[Type]) -> Option<Vec<i64>> {
    let scale = |data_type: &Type| match data_type {
        Type::Numeric(Some((_, scale))) => Some(i64::from(*scale)),
        _ => None,
    };
    types.iter().map(scale).collect()
}

/// The type of a result that has a known scale. A scale over 18 would leave too few digits before the point, so such a
/// result gets the wider `numeric` without a declared scale.
pub(super) fn with_scale(scale: Option<i64>) -> Type {
    Type::Numeric(scale.filter(|scale| *scale <= 18).map(|scale| (MAX_NUMERIC_DIGITS, scale.max(0) as i8)))
}

fn widest_scale(types: &[Type], _: &[Argument]) -> Type {
    with_scale(scales(types).and_then(|scales| scales.into_iter().max()))
}

pub fn overflow() -> Error {
    Code::NumericValueOutOfRange.error("value out of range: overflow")
}
