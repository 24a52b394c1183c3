//! A refresh as the JSON payloads of notifications.

use super::{Answer, Refresh};
use crate::Result;
use crate::value::json::quote;
use crate::value::{Value, datetime};

/// PostgreSQL's drivers expect a payload to be shorter than this.
pub const MAX_PAYLOAD_BYTES: usize = 8000;
/// Room for the part's number, the count of parts and the names round them.
const PART_BYTES: usize = 64;

impl Refresh {
    /// The parts of the refresh's message, of which there is at least one.
    pub fn payloads(&self, query: &str) -> Vec<String> {
        let head = format!(
            "{{\"query\":{},\"seq\":{},\"time\":\"{}\"",
            quote(query),
            self.seq,
            datetime::rfc3339(self.instant)
        );
        match self.answer.clone().and_then(|answer| pack(&answer, MAX_PAYLOAD_BYTES - PART_BYTES - head.len())) {
            Ok(parts) => {
                let payload = |(index, rows)| {
                    format!(
                        "{head},\"op\":\"rstream\",\"part\":{},\"parts\":{},\"rows\":[{rows}]}}",
                        index + 1,
                        parts.len()
                    )
                };
                parts.iter().enumerate().map(payload).collect()
            }
            Err(error) => {
                let (state, message) =
                    (error.code.sqlstate(), quote(&error.message.chars().take(1000).collect::<String>()));
                vec![format!(
                    "{head},\"op\":\"error\",\"part\":1,\"parts\":1,\"sqlstate\":\"{state}\",\"message\":{message}}}"
                )]
            }
        }
    }
}

/// The rows as JSON objects, in runs of at most `room` bytes. A longer row is a run of its own.
fn pack(answer: &Answer, room: usize) -> Result<Vec<String>> {
    let columns: Vec<_> =
        answer.distinct_columns().into_iter().map(|column| (quote(&column.name), column.data_type)).collect();
    let (mut parts, mut part) = (Vec::new(), String::new());
    for batch in &answer.batches {
        for row in 0..batch.num_rows() {
            let members = columns.iter().zip(batch.columns()).map(|((name, data_type), array)| {
                Ok(format!("{name}:{}", Value::at(array, row).to_json(data_type, None)?))
            });
            let object = format!("{{{}}}", members.collect::<Result<Vec<_>>>()?.join(","));
            if !part.is_empty() && part.len() + 1 + object.len() > room {
                parts.push(std::mem::take(&mut part));
            }
            part.extend([if part.is_empty() { "" } else { "," }, &object]);
        }
    }
    parts.push(part);
    Ok(parts)
}
