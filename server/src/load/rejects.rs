//! What becomes of a bad row: it stops the load, or is kept in a file.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub(super) struct Rejects {
    file: Option<BufWriter<File>>,
    pub count: u64,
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
