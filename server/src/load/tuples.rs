//! The second reading of a file: its rows as the tuples of a binary COPY, which the server need not parse again.

use anyhow::Result;
use bytes::BufMut;
use stardb_types::value::Zone;

use super::blocks::Block;
use super::plan::Plan;
use super::rejects::reject;
use super::source::{Row, Source};

/// What a binary COPY starts with.
pub(super) const HEADER: &[u8] = b"PGCOPY\n\xFF\r\n\0\0\0\0\0\0\0\0\0";

/// The rows of one block.
pub(super) struct Tuples {
    pub bytes: Vec<u8>,
    /// Each row's number in the file, and where its tuple ends.
    pub rows: Vec<(u64, usize)>,
    pub rejected: Vec<String>,
}

impl Tuples {
    pub fn iter(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let starts = std::iter::once(0).chain(self.rows.iter().map(|(_, end)| *end));
        self.rows.iter().zip(starts).map(|((number, end), start)| (*number, &self.bytes[start..*end]))
    }
}

pub(super) struct Conversion<'a> {
    pub source: &'a Source,
    /// Those of all the file's columns.
    pub headers: Vec<String>,
    pub plan: &'a Plan,
    pub zone: Zone,
    pub sets_aside: bool,
}

impl Conversion<'_> {
    pub fn of(&self, block: &Block) -> Result<Tuples> {
        let mut tuples =
            Tuples { bytes: Vec::with_capacity(2 * block.text.len()), rows: Vec::new(), rejected: Vec::new() };
        self.source.rows(block, &self.headers, &mut |row| {
            let start = tuples.bytes.len();
            match self.write(row, &mut tuples.bytes) {
                Ok(()) => tuples.rows.push((row.number, tuples.bytes.len())),
                Err((column, reason)) => {
                    tuples.bytes.truncate(start);
                    tuples.rejected.push(reject(row, column, &reason, self.source.unit(), self.sets_aside)?);
                }
            }
            Ok(())
        })?;
        Ok(tuples)
    }

    /// Writes a row's tuple, or gives the column at fault and the reason.
    fn write(&self, row: &Row, out: &mut Vec<u8>) -> Result<(), (Option<usize>, String)> {
        if let Some(reason) = &row.error {
            return Err((None, reason.clone()));
        }
        out.put_u16(self.plan.outputs.len() as u16);
        for output in &self.plan.outputs {
            let value = output.read(row, self.zone).map_err(|(column, reason)| (Some(column), reason))?;
            value.write_field(&output.data_type, out);
        }
        Ok(())
    }
}
