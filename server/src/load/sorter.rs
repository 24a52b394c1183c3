//! Puts rows in time order in bounded memory: sorted runs go to temporary files, which are then merged.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Seek};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use stardb_storage::Micros;

/// A row's time, its place in the file, and its tuple.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Timed(pub Micros, pub u64, pub Vec<u8>);

pub(super) struct Sorter {
    rows: Vec<Timed>,
    bytes: usize,
    max_bytes: usize,
    runs: Vec<BufReader<File>>,
}

impl Sorter {
    pub fn new(max_bytes: usize) -> Self {
        Self { rows: Vec::new(), bytes: 0, max_bytes, runs: Vec::new() }
    }

    pub fn push(&mut self, row: Timed) -> Result<()> {
        self.bytes += size_of::<Timed>() + row.2.len();
        self.rows.push(row);
        if self.bytes > self.max_bytes { self.spill() } else { Ok(()) }
    }

    fn spill(&mut self) -> Result<()> {
        let mut run = BufWriter::new(tempfile::tempfile()?);
        self.rows.sort_unstable();
        self.rows.drain(..).try_for_each(|row| bincode::serialize_into(&mut run, &row))?;
        run.rewind()?;
        self.runs.push(BufReader::new(run.into_inner()?));
        self.bytes = 0;
        Ok(())
    }

    pub fn sorted(mut self) -> Result<impl Iterator<Item = Result<Timed>>> {
        self.spill()?;
        let count = self.runs.len();
        let mut runs = self.runs;
        let mut heads = BinaryHeap::new();
        let mut advance = move |run: usize, heads: &mut BinaryHeap<Reverse<(Timed, usize)>>| -> Result<()> {
            if !runs[run].fill_buf()?.is_empty() {
                heads.push(Reverse((bincode::deserialize_from(&mut runs[run])?, run)));
            }
            Ok(())
        };
        (0..count).try_for_each(|run| advance(run, &mut heads))?;
        Ok(std::iter::from_fn(move || heads.pop().map(|Reverse((row, run))| advance(run, &mut heads).map(|()| row))))
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn merged_runs_are_the_sorted_rows() {
        let mut random = StdRng::seed_from_u64(1);
        let mut sorter = Sorter::new(2000);
        let mut rows: Vec<_> =
            (0..500).map(|row| Timed(random.random_range(-50..50), row, row.to_string().into())).collect();
        rows.iter().for_each(|row| sorter.push(row.clone()).unwrap());
        rows.sort();
        assert!(sorter.runs.len() > 5);
        assert_eq!(sorter.sorted().unwrap().map(Result::unwrap).collect::<Vec<_>>(), rows);
    }
}
