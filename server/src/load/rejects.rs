//! What becomes of a bad row: it stops the load, or is kept in a file.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::source::{Cell, Row};

const SHOWN_CHARACTERS: usize = 100;

pub(super) struct Rejects {
    file: Option<BufWriter<File>>,
    pub count: u64,
}

/// A bad row as a line of JSON, if such rows are `set_aside`, and else as an error. `unit` is what its number counts.
pub(super) fn reject(row: &Row, column: Option<usize>, reason: &str, unit: &str, set_aside: bool) -> Result<String> {
    let mut message = format!("{unit} {}", row.number);
    if let Some(position) = column {
        let value: String = row.cell(position).text().chars().take(SHOWN_CHARACTERS).collect();
        message += &format!(", column {:?}, value {value:?}", row.names.get(position).map_or("", String::as_str));
    }
    ensure!(set_aside, "{message}: {reason}\nNothing is loaded. With --rejects FILE such rows are set aside");
    let mut object = Map::new();
    for (position, cell) in row.cells.iter().enumerate() {
        let name = row.names.get(position).filter(|name| !name.is_empty() && !object.contains_key(*name));
        let value = match cell {
            Cell::Missing | Cell::Plain("") => continue,
            Cell::Json(text) => serde_json::from_str(text).unwrap_or_else(|_| Value::from(*text)),
            _ => cell.text().into(),
        };
        object.insert(name.cloned().unwrap_or_else(|| format!("column_{}", position + 1)), value);
    }
    object.insert("_rejected".to_owned(), format!("{message}: {reason}").into());
    Ok(Value::Object(object).to_string())
}

impl Rejects {
    pub fn new(path: Option<&Path>, input: &Path) -> Result<Self> {
        let create = |path: &Path| {
            let is_input = path.canonicalize().is_ok_and(|path| input.canonicalize().is_ok_and(|input| input == path));
            ensure!(!is_input, "--rejects names the file that is being loaded");
            File::create(path).with_context(|| format!("cannot write {}", path.display()))
        };
        Ok(Self { file: path.map(create).transpose()?.map(BufWriter::new), count: 0 })
    }

    pub fn add(&mut self, lines: &[String]) -> Result<()> {
        self.count += lines.len() as u64;
        Ok(self.file.iter_mut().try_for_each(|file| lines.iter().try_for_each(|line| writeln!(file, "{line}")))?)
    }

    pub fn flush(&mut self) -> Result<()> {
        Ok(self.file.as_mut().map_or(Ok(()), Write::flush)?)
    }
}
