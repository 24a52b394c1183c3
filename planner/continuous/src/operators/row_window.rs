//! The store of the `[ROWS n]` and `[PARTITION BY ... ROWS n]` windows over one stream. It holds the
//! rows of the largest window, and each smaller one is the newest part of that.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::Int64Array;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use stardb_functions::memory::ENTRY_BYTES;
use stardb_storage::{Arrival, Micros, Type};
use stardb_types::{Error, Result};

use crate::delta::{Changes, Delta, RowCodec};

/// A row's event time and arrival, by which the newest rows are chosen.
pub(crate) type Stamp = (Micros, Arrival);
type Stamped = (Stamp, Box<[u8]>);

#[derive(Default, Serialize, Deserialize)]
struct Partitions {
    /// Oldest first.
    rows: HashMap<Box<[u8]>, VecDeque<Stamped>>,
    bytes: usize,
}

pub(crate) struct RowWindow {
    /// The first columns are the keys of the partitions.
    keys: usize,
    key_codec: RowCodec,
    codec: RowCodec,
    /// Ascending.
    sizes: Vec<usize>,
    partitions: Partitions,
}

impl RowWindow {
    pub fn new(keys: usize, types: &[Type], sizes: Vec<usize>) -> Result<Self> {
        let key_codec = RowCodec::new(&types[..keys])?;
        let codec = RowCodec::new(types)?;
        Ok(Self { keys, key_codec, codec, sizes, partitions: Partitions::default() })
    }

    pub fn largest(&self) -> usize {
        self.sizes.last().copied().unwrap_or(0)
    }

    /// Changes the sizes of the windows served. None may be larger than the largest so far.
    pub fn resize(&mut self, sizes: Vec<usize>) {
        if std::mem::replace(&mut self.sizes, sizes).last() != self.sizes.last() {
            self.trim();
        }
    }

    /// Drops the rows that are in no window.
    fn trim(&mut self) {
        let largest = self.largest();
        let Partitions { rows, bytes } = &mut self.partitions;
        for rows in rows.values_mut() {
            *bytes -=
                rows.drain(..rows.len().saturating_sub(largest)).map(|(_, row)| row.len() + ENTRY_BYTES).sum::<usize>();
        }
    }

    /// Takes stream rows that arrive or expire, oldest first within a step. The result's first column is the size of
    /// the window that a row enters or leaves.
    pub fn step(&mut self, delta: &Delta, stamps: &[Stamp], is_one_step: bool) -> Result<Delta> {
        let keys = self.key_codec.encode_keys(&delta.columns[..self.keys])?;
        let encoded = self.codec.encode(&delta.columns)?;
        let largest = self.largest();
        let Partitions { rows: partitions, bytes } = &mut self.partitions;
        let mut changes: Vec<_> = self.sizes.iter().map(|_| Changes::default()).collect();
        for (index, (stamp, step)) in stamps.iter().zip(&delta.steps).enumerate() {
            let key = keys.get(index);
            let row = encoded.get(index);
            let rows = match partitions.get_mut(key) {
                Some(rows) => rows,
                None => {
                    *bytes += key.len() + ENTRY_BYTES;
                    partitions.entry(key.into()).or_insert_with(|| VecDeque::with_capacity(1))
                }
            };
            let position = match rows.back() {
                Some((newest, _)) if newest < stamp => rows.len(),
                _ => rows.partition_point(|(other, _)| other < stamp),
            };
            let windows = self.sizes.iter().zip(&mut changes);
            if delta.counts[index] > 0 && rows.len() - position < largest {
                for (size, changes) in windows.filter(|(size, _)| rows.len() - position < **size) {
                    if let Some(oldest) = rows.len().checked_sub(*size) {
                        changes.push(&rows[oldest].1, *step, -1);
                    }
                    changes.push(row, *step, 1);
                }
                let evicted = if rows.len() == largest { rows.pop_front() } else { None };
                *bytes += row.len() + ENTRY_BYTES;
                *bytes -= evicted.as_ref().map_or(0, |(_, old)| old.len() + ENTRY_BYTES);
                rows.insert(
                    position - usize::from(evicted.is_some()),
                    (*stamp, reusing(evicted.map(|(_, old)| old), row)),
                );
            } else if delta.counts[index] < 0 && rows.get(position).is_some_and(|(found, _)| found == stamp) {
                windows
                    .filter(|(size, _)| rows.len() - position <= **size)
                    .for_each(|(_, changes)| changes.push(row, *step, -1));
                if let Some((_, old)) = rows.remove(position) {
                    *bytes -= old.len() + ENTRY_BYTES;
                }
            }
            if rows.is_empty() {
                partitions.remove(key);
                *bytes -= key.len() + ENTRY_BYTES;
            }
        }
        self.tagged(changes.into_iter().map(|changes| if is_one_step { changes.consolidated() } else { changes }))
    }

    /// Loads the initial rows, which may be in any order.
    pub fn load(&mut self, delta: &Delta, stamps: &[Stamp]) -> Result<()> {
        let mut order: Vec<_> = (0..stamps.len() as u32).collect();
        order.sort_unstable_by_key(|row| stamps[*row as usize]);
        let stamps: Vec<_> = order.iter().map(|row| stamps[*row as usize]).collect();
        self.step(&delta.reordered(order)?, &stamps, false).map(drop)
    }

    fn tagged(&self, changes: impl Iterator<Item = Changes>) -> Result<Delta> {
        let tag = |(size, changes): (&usize, Changes)| {
            let mut delta = changes.finish(&self.codec)?;
            delta.columns.insert(0, Arc::new(Int64Array::from_value(*size as i64, delta.len())));
            Ok(delta)
        };
        Delta::merge(self.sizes.iter().zip(changes).map(tag).collect::<Result<_>>()?)
    }

    pub fn current_rows(&self) -> Result<Delta> {
        self.tagged(self.sizes.iter().map(|size| {
            let newest = self.partitions.rows.values().flat_map(|rows| rows.range(rows.len().saturating_sub(*size)..));
            Changes::of(newest.map(|(_, row)| (&**row, 1)))
        }))
    }

    pub fn save(&self) -> Option<Vec<u8>> {
        bincode::serialize(&self.partitions).ok()
    }

    /// Restores the saved rows of a store with the same columns and no smaller windows, except those before `oldest`.
    pub fn restore(&mut self, saved: &[u8], oldest: Micros) -> Result<()> {
        let Partitions { mut rows, .. } = bincode::deserialize(saved).map_err(Error::internal)?;
        rows.values_mut().for_each(|rows| rows.retain(|((time, _), _)| *time >= oldest));
        rows.retain(|_, rows| !rows.is_empty());
        let all = rows.iter().flat_map(|(key, rows)| rows.iter().map(|(_, row)| row).chain([key]));
        self.partitions = Partitions { bytes: all.map(|bytes| bytes.len() + ENTRY_BYTES).sum(), rows };
        self.trim();
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.partitions.bytes
    }
}

/// Copies a row, reusing the allocation of an evicted row if that has the same length.
fn reusing(old: Option<Box<[u8]>>, row: &[u8]) -> Box<[u8]> {
    match old {
        Some(mut old) if old.len() == row.len() => {
            old.copy_from_slice(row);
            old
        }
        _ => row.into(),
    }
}
