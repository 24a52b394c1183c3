//! What becomes of a bad row: it stops the load, or is kept in a file.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::source::{Cell, Row};

const SHOWN_CHARACTERS: usize = 100;

pub(super) struct Rejects {
    file: Option<BufWriter<File>>,
    /// What a row's number counts: "line" or "item".
    unit: &'static str,
    pub count: u64,
}

impl Rejects {
    pub fn new(path: Option<&Path>, input: &Path, unit: &'static str) -> Result<Self> {
        let create = |path: &Path| {
            let is_input = path.canonicalize().is_ok_and(|path| input.canonicalize().is_ok_and(|input| input == path));
            ensure!(!is_input, "--rejects names the file that is being loaded");
            File::create(path).with_context(|| format!("cannot write {}", path.display()))
        };
        Ok(Self { file: path.map(create).transpose()?.map(BufWriter::new), unit, count: 0 })
    }

    pub fn add(&mut self, row: &Row, column: Option<usize>, reason: &str) -> Result<()> {
        let mut message = format!("{} {}", self.unit, row.number);
        if let Some(position) = column {
            let value: String = row.cell(position).text().chars().take(SHOWN_CHARACTERS).collect();
            message += &format!(", column {:?}, value {value:?}", row.names.get(position).map_or("", String::as_str));
        }
        let Some(file) = &mut self.file else {
            bail!("{message}: {reason}\nNothing is loaded. With --rejects FILE such rows are set aside");
        };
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
        self.count += 1;
        Ok(writeln!(file, "{}", Value::Object(object))?)
    }

    pub fn flush(&mut self) -> Result<()> {
        Ok(self.file.as_mut().map_or(Ok(()), Write::flush)?)
    }
}
