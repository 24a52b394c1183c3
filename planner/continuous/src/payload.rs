//! The forms that a message is sent in: the JSON payloads of notifications, and the rows of a COPY.

use std::fmt::Write;

use arrow::array::{ArrayRef, RecordBatch};
use stardb_functions::accuracy::{Accuracy, format_bound};
use stardb_query::results::{Message, QueryResult};
use stardb_storage::{Column, Micros, Type};
use stardb_syntax::StreamOperator;
use stardb_types::value::json::quote;
use stardb_types::value::{Value, datetime};
use stardb_types::{Error, OutputColumn, Result, batch_of};

/// PostgreSQL's drivers expect a payload to be shorter than this.
pub const MAX_PAYLOAD_BYTES: usize = 8000;
/// Room for all of a payload but its rows and the query's name.
const HEAD_BYTES: usize = 160;

fn head(query: &str, seq: u64, time: Micros) -> String {
    format!("{{\"query\":{},\"seq\":{seq},\"time\":\"{}\"", quote(query), datetime::rfc3339(time))
}

/// Builds a message with one payload for each of the `runs` from [`pack`].
pub(super) fn of_rows(
    query: &str,
    (seq, time): (u64, Micros),
    operator: StreamOperator,
    accuracy: Option<&Accuracy>,
    runs: &[String],
) -> Message {
    let head = head(query, seq, time) + &accuracy.map(Accuracy::json_members).unwrap_or_default();
    let operator = operator.name();
    let part = |(number, rows): (usize, &String)| {
        let mut part = String::with_capacity(head.len() + 64 + rows.len());
        _ = write!(part, "{head},\"op\":\"{operator}\",\"part\":{number},\"parts\":{},\"rows\":[{rows}]}}", runs.len());
        part
    };
    Message { seq, time, parts: (1..).zip(runs).map(part).collect() }
}

pub(super) fn of_error(query: &str, (seq, time): (u64, Micros), error: &Error) -> Message {
    let state = error.code.sqlstate();
    let message = quote(&error.message.chars().take(1000).collect::<String>());
    let tail = format!(",\"op\":\"error\",\"part\":1,\"parts\":1,\"sqlstate\":\"{state}\",\"message\":{message}}}");
    Message { seq, time, parts: vec![head(query, seq, time) + &tail] }
}

const END_OF_DROP: &str = ",\"op\":\"dropped\",\"part\":1,\"parts\":1}";

/// What the listeners of a query get when it is dropped.
pub(super) fn of_drop(query: &str, (seq, time): (u64, Micros)) -> Message {
    Message { seq, time, parts: vec![head(query, seq, time) + END_OF_DROP] }
}

pub fn is_notice_of_drop(payload: &str) -> bool {
    payload.ends_with(END_OF_DROP)
}

/// Formats the rows as JSON objects, in at least one run. Each run fits a payload, unless it is one oversized row.
pub(super) fn pack(query: &str, columns: &[Column], result: &QueryResult) -> Result<Vec<String>> {
    let room = MAX_PAYLOAD_BYTES
        - HEAD_BYTES
        - quote(query).len()
        - result.accuracy.as_ref().map_or(0, |accuracy| accuracy.json_members().len());
    let mut errors = result.accuracy.iter().flat_map(|accuracy| &accuracy.by_row);
    let names: Vec<_> = columns.iter().map(|column| quote(&column.name) + ":").collect();
    let mut runs = Vec::new();
    let mut run = String::new();
    for batch in &result.batches {
        for row in 0..batch.num_rows() {
            let start = run.len();
            run.push_str(if start == 0 { "{" } else { ",{" });
            for (position, ((name, column), array)) in names.iter().zip(columns).zip(batch.columns()).enumerate() {
                run.push_str(if position == 0 { "" } else { "," });
                run.push_str(name);
                match Value::at(array, row) {
                    Value::Int(value) if column.data_type.is_integer() => {
                        run.push_str(itoa::Buffer::new().format(value))
                    }
                    Value::Text(text) if column.data_type.is_text() => run.push_str(&quote(&text)),
                    value => run.push_str(&value.to_json(&column.data_type, None)?),
                }
            }
            if let Some(error) = errors.next() {
                _ = write!(run, ",\"star.error\":{}", format_bound(*error));
            }
            run.push('}');
            if start > 0 && run.len() > room {
                runs.push(run[..start].to_owned());
                run.drain(..=start);
            }
        }
    }
    runs.push(run);
    Ok(runs)
}

/// The columns of the COPY form.
pub fn copy_columns(columns: &[OutputColumn]) -> Vec<OutputColumn> {
    [&[OutputColumn::new("seq", Type::Int8), OutputColumn::new("instant", Type::Timestamptz)], columns].concat()
}

/// The rows of the COPY form, each prefixed with `seq` and the instant.
pub fn copy_rows(result: &QueryResult, seq: u64, instant: Micros) -> Result<Vec<RecordBatch>> {
    let schema = OutputColumn::schema(&copy_columns(&result.columns));
    let prefixed = |batch: &RecordBatch| {
        let repeated = |value: i64, data_type: Type| -> Result<ArrayRef> {
            Ok(Value::Int(value).to_scalar(&data_type)?.to_array_of_size(batch.num_rows())?)
        };
        let prefix = [repeated(seq as i64, Type::Int8)?, repeated(instant, Type::Timestamptz)?];
        batch_of(schema.clone(), [&prefix, batch.columns()].concat(), batch.num_rows())
    };
    result.batches.iter().map(prefixed).collect()
}
