//! Finds out which of some unique keys a segment's rows have.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use foldhash::HashSet;
use hashbrown::HashTable;
use parking_lot::Mutex;

use super::OpenSegment;
use crate::fingerprint::{Fingerprint, KeyProbe, fingerprints};
use crate::space::CellRanges;
use crate::{Key, Result, StreamDefinition};

/// A segment gets an index when it is searched for the time after this many.
const SCANS_BEFORE_INDEX: u32 = 2;
/// A scan of this few rows costs no more than a lookup.
const FEW_ROWS: usize = 16;
/// An index is dropped after this many rounds of maintenance without a search.
const IDLE_ROUNDS: u32 = 60;

/// Each row under the hash of each of its keys.
#[derive(Debug)]
struct KeyTable {
    keys: Vec<Key>,
    rows: HashTable<u32>,
}

/// The hash index of a segment that is often searched.
#[derive(Debug, Default)]
pub(super) struct KeyIndex {
    table: Mutex<Option<Arc<KeyTable>>>,
    searches: AtomicU32,
    idle_rounds: AtomicU32,
}

impl KeyIndex {
    pub fn bytes(&self) -> usize {
        self.table.try_lock().and_then(|table| Some(table.as_ref()?.rows.allocation_size())).unwrap_or(0)
    }

    pub fn age(&self, must_go: bool) {
        if self.idle_rounds.fetch_add(1, Ordering::Relaxed) >= IDLE_ROUNDS || must_go {
            *self.table.lock() = None;
            self.searches.store(0, Ordering::Relaxed);
        }
    }
}

impl OpenSegment {
    /// The keys of some rows that have no NULL in them, each with its row.
    pub(crate) fn keys_of(&self, stream: &StreamDefinition, rows: &[u32]) -> Result<Vec<(KeyProbe, u32)>> {
        let times = self.times_of(rows)?;
        let mut found = Vec::with_capacity(rows.len());
        for (number, key) in stream.constraints.keys.iter().enumerate() {
            let columns = key.columns.iter().map(|position| self.read(*position, &stream.columns, rows));
            let fingerprints = fingerprints(number, &columns.collect::<Result<Vec<_>>>()?)?;
            let of_rows = fingerprints.into_iter().zip(&times).zip(rows);
            found.extend(of_rows.filter_map(|((key, time), row)| Some((KeyProbe { time: *time, key: key? }, *row))));
        }
        Ok(found)
    }

    /// Those of some keys that a row in some cells has.
    pub(crate) fn find_keys(
        &self,
        stream: &StreamDefinition,
        probes: &[KeyProbe],
        cells: &CellRanges,
    ) -> Result<Vec<Fingerprint>> {
        let mut rows = match self.key_table(stream)? {
            Some(table) => {
                Vec::from_iter(probes.iter().flat_map(|probe| table.rows.iter_hash(probe.key.hash())).copied())
            }
            None => {
                let wanted: HashSet<_> = probes.iter().map(|probe| probe.time).collect();
                (0..).zip(self.times()?.iter()).filter(|(_, time)| wanted.contains(time)).map(|(row, _)| row).collect()
            }
        };
        self.keep_live(&mut rows);
        if !rows.is_empty() && *cells != CellRanges::all() {
            let ranges = self.rows_in(cells)?;
            rows.retain(|row| ranges.iter().any(|range| range.contains(row)));
        }
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        let present: HashSet<_> = self.keys_of(stream, &rows)?.into_iter().map(|(own, _)| own.key).collect();
        Ok(probes.iter().map(|probe| probe.key).filter(|key| present.contains(key)).collect())
    }

    fn key_table(&self, stream: &StreamDefinition) -> Result<Option<Arc<KeyTable>>> {
        let index = &self.key_index;
        index.idle_rounds.store(0, Ordering::Relaxed);
        let keys = &stream.constraints.keys;
        let mut table = index.table.lock();
        table.take_if(|table| table.keys != *keys);
        let is_worthwhile = || index.searches.fetch_add(1, Ordering::Relaxed) >= SCANS_BEFORE_INDEX;
        if table.is_none() && self.rows() > FEW_ROWS && self.is_in_memory() && is_worthwhile() {
            let own = self.keys_of(stream, &Vec::from_iter(0..self.rows() as u32))?;
            // The table never grows, so it never asks for a row's hash.
            let mut rows = HashTable::with_capacity(own.len());
            own.into_iter().for_each(|(probe, row)| _ = rows.insert_unique(probe.key.hash(), row, |_| 0));
            *table = Some(Arc::new(KeyTable { keys: keys.clone(), rows }));
        }
        Ok(table.clone())
    }
}
