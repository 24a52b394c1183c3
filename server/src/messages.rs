//! Puts the parts of a continuous query's messages together, and passes over those that have been seen.

use std::borrow::Cow;

use serde::Deserialize;
use stardb_functions::scalar::text::quote_literal;

use crate::decode::json::members;

/// The SQL for the latest seq of a query, which has no row if there is no such query.
pub fn latest_sql(query: &str) -> String {
    format!("SELECT seq FROM star.queries WHERE name = {}", quote_literal(query))
}

/// The SQL for the parts that a query keeps of its messages after a seq.
pub fn kept_sql(query: &str, after: u64) -> String {
    format!(
        "SELECT payload FROM star.messages WHERE query = {} AND seq > {after} ORDER BY seq, part",
        quote_literal(query)
    )
}

pub struct Message {
    pub seq: u64,
    /// The payload, as if it had one part.
    pub json: String,
    /// How many messages before it are no longer kept, though a later one does not stand for them.
    pub lost: u64,
    /// Whether it says that the query is dropped.
    pub is_last: bool,
}

#[derive(Deserialize)]
struct Head<'a> {
    seq: u64,
    op: &'a str,
    part: Option<u32>,
    parts: Option<u32>,
}

pub struct Assembler {
    /// That of the latest whole message.
    pub seq: u64,
    /// The rows of the parts so far, without their brackets.
    rows: Vec<String>,
}

impl Assembler {
    pub fn after(seq: u64) -> Self {
        Self { seq, rows: Vec::new() }
    }

    /// Takes the next part. Gives a message if that was its last.
    pub fn add(&mut self, payload: &str) -> Option<Message> {
        let Head { seq, op, part, parts } = serde_json::from_str(payload).ok()?;
        let is_last = op == "dropped";
        if seq <= self.seq && !is_last {
            return None;
        }
        let json = if parts > Some(1) {
            let members = members(payload).ok()?;
            let (_, rows) = members.iter().find(|(key, _)| key == "rows")?;
            self.rows.truncate(part? as usize - 1);
            self.rows.push(rows[1..rows.len() - 1].to_owned());
            if self.rows.len() < parts? as usize {
                return None;
            }
            let rows = format!("[{}]", std::mem::take(&mut self.rows).join(","));
            let member = |(key, value): &(Cow<str>, &str)| match &**key {
                "part" | "parts" => format!("\"{key}\":1"),
                "rows" => format!("\"{key}\":{rows}"),
                _ => format!("\"{key}\":{value}"),
            };
            format!("{{{}}}", Vec::from_iter(members.iter().map(member)).join(","))
        } else {
            payload.to_owned()
        };
        let lost = if matches!(op, "istream" | "dstream") { seq - self.seq - 1 } else { 0 };
        self.seq = seq;
        Some(Message { seq, json, lost, is_last })
    }
}
