//! Rows as values, and the functions that the binder makes parts of a query from.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use arrow::array::{ArrayRef, StructArray};
use arrow::datatypes::DataType;
use datafusion::logical_expr::ColumnarValue;
use stardb_types::value::Value;
use stardb_types::{Code, Error, bail, width};

use crate::function::{Args, Dependence, FunctionRegistry};

/// The function that is true of a count of one, and fails on a larger.
pub const IS_ONE_ROW: &str = "is one row";

pub fn more_than_one_row() -> Error {
    Code::CardinalityViolation.error("more than one row returned by a subquery used as an expression")
}

pub(super) fn register(functions: &mut FunctionRegistry) {
    // The binder gives the call the type of its record.
    let row = |args: &Args| Ok(args.iter().map(|value| value.clone().into_owned()).collect());
    functions.add("row of", "any... -> text[]", row).takes_nulls().kernel_with_context(|columns, rows, returns, _| {
        let is_large =
            |column: &ColumnarValue| matches!(column, ColumnarValue::Scalar(value) if width::scalar_bytes(value) > 64);
        let (DataType::Struct(fields), false) = (returns.arrow(), columns.iter().any(is_large)) else {
            return Ok(None);
        };
        let arrays = columns.iter().map(|column| column.to_array(rows)).collect::<Result<_, _>>()?;
        Ok(StructArray::try_new(fields, arrays, None).ok().map(|records| Arc::new(records) as ArrayRef))
    });
    let fields_are = |args: &Args, is_null: bool| match &args[0] {
        Value::Array(fields) => Ok(fields.iter().all(|field| field.is_null() == is_null).into()),
        _ => Ok(is_null.into()),
    };
    functions.add("has only null fields", "any -> bool", move |args| fields_are(args, true)).takes_nulls();
    functions.add("has no null field", "any -> bool", move |args| fields_are(args, false)).takes_nulls();
    for (name, is_null) in [("num_nulls", true), ("num_nonnulls", false)] {
        let count =
            move |args: &Args| Ok((args.iter().filter(|value| value.is_null() == is_null).count() as i64).into());
        functions.add(name, "any, any... -> int4", count).takes_nulls();
    }
    functions.add(IS_ONE_ROW, "int8 -> bool", |args| {
        if args[0].int() > 1 { Err(more_than_one_row()) } else { Ok(true.into()) }
    });
    functions.add("limit of", "int8 -> int8", |args| match args[0].int() {
        ..0 => bail!(InvalidRowCountInLimit, "LIMIT must not be negative"),
        count => Ok(count.into()),
    });
    let offset = |args: &Args| match args[0] {
        Value::Int(..0) => bail!(InvalidRowCountInOffset, "OFFSET must not be negative"),
        Value::Int(count) => Ok(count.into()),
        _ => Ok(0.into()),
    };
    functions.add("offset of", "int8 -> int8", offset).takes_nulls();
    // TABLESAMPLE draws a number below 1 for each row: at random, or from a seed and the row's values.
    functions
        .add("random for", "any... -> float8", |_| Ok(rand::random::<f64>().into()))
        .takes_nulls()
        .depends_on(Dependence::Volatile);
    let fraction = |args: &Args| {
        let mut hasher = DefaultHasher::new();
        let mut bytes = Vec::new();
        args.iter().zip(args.types).for_each(|(value, data_type)| value.write_field(data_type, &mut bytes));
        bytes.hash(&mut hasher);
        Ok(((hasher.finish() >> 11) as f64 / (1_u64 << 53) as f64).into())
    };
    functions.add("fraction of", "any... -> float8", fraction).takes_nulls();
}
