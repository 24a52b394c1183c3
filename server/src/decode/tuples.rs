//! The second reading of a file: its rows as the tuples of a binary COPY, which the server need not parse again.

use std::fmt;

use anyhow::{Result, ensure};
use bytes::BufMut;
use serde_json::{Map, Value};
use stardb_types::value::Zone;

use super::blocks::Block;
use super::names::INNER;
use super::plan::Plan;
use super::source::{Cell, Row, SHOWN_CHARACTERS, Source};
use super::survey::Column;

/// What a binary COPY starts with.
pub const HEADER: &[u8] = b"PGCOPY\n\xFF\r\n\0\0\0\0\0\0\0\0\0";

/// The error of a row that could have been set aside.
#[derive(Debug)]
pub struct BadRow(String);

impl fmt::Display for BadRow {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// The rows of one block.
#[derive(Default)]
pub struct Tuples {
    pub bytes: Vec<u8>,
    /// Each row's number in the file, and where its tuple ends.
    pub rows: Vec<(u64, usize)>,
    pub rejected: Vec<String>,
}

impl Tuples {
    /// Adds a row's tuple, or gives the column at fault and the reason.
    pub fn add(&mut self, row: &Row, plan: &Plan, zone: Zone) -> Result<(), (Option<usize>, String)> {
        if let Some(reason) = &row.error {
            return Err((None, reason.clone()));
        }
        let start = self.bytes.len();
        self.bytes.put_u16(plan.outputs.len() as u16);
        for output in &plan.outputs {
            match output.read(row, zone) {
                Ok(value) => value.write_field(&output.data_type, &mut self.bytes),
                Err((column, reason)) => {
                    self.bytes.truncate(start);
                    return Err((Some(column), reason));
                }
            }
        }
        self.rows.push((row.number, self.bytes.len()));
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let starts = std::iter::once(0).chain(self.rows.iter().map(|(_, end)| *end));
        self.rows.iter().zip(starts).map(|((number, end), start)| (*number, &self.bytes[start..*end]))
    }
}

pub struct Conversion<'a> {
    source: &'a Source,
    /// Those of all the file's columns.
    headers: Vec<String>,
    plan: &'a Plan,
    sets_aside: bool,
}

impl<'a> Conversion<'a> {
    pub fn new(source: &'a Source, columns: &[Column], plan: &'a Plan, sets_aside: bool) -> Self {
        Self { source, headers: columns.iter().map(|column| column.header.clone()).collect(), plan, sets_aside }
    }

    pub fn of(&self, block: &Block) -> Result<Tuples> {
        let mut tuples =
            Tuples { bytes: Vec::with_capacity(2 * block.text.len()), rows: Vec::new(), rejected: Vec::new() };
        self.source.rows(block, &self.headers, &mut |row| {
            if let Err((column, reason)) = tuples.add(row, self.plan, self.source.zone) {
                tuples.rejected.push(reject(row, column, &reason, self.source.unit(), self.sets_aside)?);
            }
            Ok(())
        })?;
        Ok(tuples)
    }
}

/// A bad row as a line of JSON, if such rows are `set_aside`, and else as an error. `unit` is what its number counts.
pub fn reject(row: &Row, column: Option<usize>, reason: &str, unit: &str, set_aside: bool) -> Result<String> {
    let mut message = format!("{unit} {}", row.number);
    if let Some(position) = column {
        let value: String = row.cell(position).text().chars().take(SHOWN_CHARACTERS).collect();
        message += &format!(", column {:?}, value {value:?}", row.names.get(position).map_or("", String::as_str));
    }
    ensure!(set_aside, BadRow(format!("{message}: {reason}")));
    let mut object = Map::new();
    for (position, cell) in row.cells.iter().enumerate() {
        let name = row.names.get(position).filter(|name| !name.is_empty() && !object.contains_key(*name));
        let value = match cell {
            Cell::Missing | Cell::Plain("") => continue,
            _ if name.is_some_and(|name| name.starts_with(INNER)) => continue,
            Cell::Json(text) => serde_json::from_str(text).unwrap_or_else(|_| Value::from(*text)),
            _ => cell.text().into(),
        };
        object.insert(name.cloned().unwrap_or_else(|| format!("column_{}", position + 1)), value);
    }
    object.insert("_rejected".to_owned(), format!("{message}: {reason}").into());
    Ok(Value::Object(object).to_string())
}
