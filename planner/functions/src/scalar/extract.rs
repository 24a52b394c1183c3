//! `region_of`, `nearest_of` and `topic_of`: attributes looked up in a table or a topic model.
//!
//! The binder adds a first argument to `region_of` and `nearest_of`: a NULL of the result's type.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, UInt32Array};
use arrow::compute::{cast, take};
use arrow::datatypes::DataType;
use datafusion::logical_expr::ColumnarValue;
use stardb_storage::extract::{Covering, Nearest, TopicModel};
use stardb_storage::{Relation, Table, Type};
use stardb_types::value::{Coercion, ColumnBuilder, Value, cast_array};
use stardb_types::{Code, Result, bail};

use crate::EvalContext;
use crate::function::{Args, Dependence, FunctionRegistry};

const DEFAULT_METRES: f64 = 100.0;

pub(super) fn register(functions: &mut FunctionRegistry) {
    for place in ["geometry", "geography"] {
        functions
            .add("region of", &format!("same, {place}, text, text -> same"), |args| look_up_value(args, None))
            .takes_nulls()
            .depends_on(Dependence::Lookup)
            .kernel_with_context(|columns, rows, returns, context| {
                look_up_column(columns, rows, returns, context, None)
            });
        functions
            .add("nearest of", &format!("same, {place}, text, text, float8? -> same"), |args| match args.get(4) {
                Some(Value::Null) => Ok(Value::Null),
                limit => look_up_value(args, Some(metres(limit)?)),
            })
            .takes_nulls()
            .depends_on(Dependence::Lookup)
            .kernel_with_context(|columns, rows, returns, context| match columns.get(4).map(constant).transpose()? {
                Some(Value::Null) => Ok(None),
                limit => look_up_column(columns, rows, returns, context, Some(metres(limit.as_ref())?)),
            });
    }
    let topic = |args: &Args| {
        let model = model(args[1].text(), args.context)?;
        let topic = model.infer(&[args[0].text()]).pop().flatten();
        Ok(topic.map_or(Value::Null, |topic| topic.label.clone().into()))
    };
    functions.add("topic_of", "text, text -> text", topic).depends_on(Dependence::Lookup).kernel_with_context(topics);
}

/// A table to look in, and the position of the column to give.
pub fn table<'a>(name: &str, column: &str, context: &'a EvalContext) -> Result<(&'a Arc<Table>, usize)> {
    let table = match context.snapshot.relation(name) {
        Some(Relation::Table(table)) => table,
        Some(other) => bail!(WrongObjectType, "\"{name}\" is a {}, and shapes are looked up in tables", other.kind()),
        None => bail!(UndefinedTable, "relation \"{name}\" does not exist"),
    };
    if table.shape_column().is_none() {
        bail!(WrongObjectType, "table \"{name}\" has no geometry or geography column");
    }
    let names = || table.definition.columns.iter().map(|column| column.name.as_str());
    let missing = || {
        let error = Code::UndefinedColumn.error(format_args!("column \"{column}\" of table \"{name}\" does not exist"));
        error.hint(format_args!(
            "Its columns are {}.",
            names().filter(|name| !name.starts_with('\0')).collect::<Vec<_>>().join(", ")
        ))
    };
    Ok((table, names().position(|known| known == column).ok_or_else(missing)?))
}

pub fn model<'a>(name: &str, context: &'a EvalContext) -> Result<&'a Arc<TopicModel>> {
    match context.snapshot.models().get(name) {
        Some(model) => Ok(model),
        None => bail!(UndefinedObject, "topic model \"{name}\" does not exist"),
    }
}

fn metres(given: Option<&Value>) -> Result<f64> {
    match given.map_or(DEFAULT_METRES, Value::float) {
        metres if metres >= 0.0 => Ok(metres),
        metres => bail!(InvalidParameterValue, "nearest_of needs a distance of zero or more metres, not {metres}"),
    }
}

/// The value of an argument that is the same in all rows, and otherwise NULL.
fn constant(argument: &ColumnarValue) -> Result<Value<'static>> {
    match argument {
        ColumnarValue::Scalar(scalar) => Value::of_scalar(scalar),
        ColumnarValue::Array(_) => Ok(Value::Null),
    }
}

/// Looks for the nearest shape if there is a limit in metres, and otherwise for one that covers the location.
fn look_up_value(args: &Args, metres: Option<f64>) -> Result<Value<'static>> {
    let (table, column) = table(args[2].text(), args[3].text(), args.context)?;
    let Value::Bytes(location) = &args[1] else { return Ok(Value::Null) };
    let row = match (metres, args.context.settings.is_on("star.use_indexes")) {
        (Some(metres), true) => table.nearest()?.find(location, metres)?,
        (Some(metres), false) => Nearest::scan(table.shapes()?, location, metres)?,
        (None, true) => table.covering()?.find(location)?,
        (None, false) => Covering::scan(table.shapes()?, location)?,
    };
    let values = table.all_rows()?.column(column);
    Ok(row.map_or(Value::Null, |row| Value::at(values, row as usize).into_owned()))
}

fn look_up_column(
    columns: &[ColumnarValue],
    rows: usize,
    returns: &Type,
    context: &EvalContext,
    metres: Option<f64>,
) -> Result<Option<ArrayRef>> {
    let (Value::Text(name), Value::Text(column)) = (constant(&columns[2])?, constant(&columns[3])?) else {
        return Ok(None);
    };
    let (table, column) = table(&name, &column, context)?;
    let locations = cast(&columns[1].to_array(rows)?, &DataType::LargeBinary)?;
    let find = |location: Option<&[u8]>| match (location, metres) {
        (None, _) => Ok(None),
        (Some(location), Some(metres)) => table.nearest()?.find(location, metres),
        (Some(location), None) => table.covering()?.find(location),
    };
    let found: UInt32Array = locations.as_binary::<i64>().iter().map(find).collect::<Result<_, _>>()?;
    context.check_cancelled()?;
    let values = take(table.all_rows()?.column(column), &found, None)?;
    Ok(Some(cast_array(&values, returns, Coercion::Assignment, &context.locale())?))
}

fn topics(columns: &[ColumnarValue], rows: usize, returns: &Type, context: &EvalContext) -> Result<Option<ArrayRef>> {
    let Value::Text(name) = constant(&columns[1])? else { return Ok(None) };
    let model = model(&name, context)?;
    let texts = cast(&columns[0].to_array(rows)?, &DataType::Utf8View)?;
    let texts: Vec<_> = texts.as_string_view().iter().map(Option::unwrap_or_default).collect();
    let labels =
        model.infer(&texts).into_iter().map(|topic| Ok(topic.map_or(Value::Null, |topic| topic.label.as_str().into())));
    ColumnBuilder::collect(returns, labels).map(Some)
}
