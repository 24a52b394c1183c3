//! ORDER BY with LIMIT or OFFSET.

use std::collections::BTreeMap;

use arrow::array::ArrayRef;
use arrow::compute::SortOptions;
use serde::{Deserialize, Serialize};
use stardb_functions::memory::ENTRY_BYTES;
use stardb_storage::Type;
use stardb_types::Result;

use super::{Operator, Round};
use crate::delta::{Changes, Delta, RowCodec};

/// Encoded rows in their order, with their counts.
#[derive(Default, Serialize, Deserialize)]
struct Sorted {
    rows: BTreeMap<Box<[u8]>, i64>,
    total: i64,
    bytes: usize,
}

impl Sorted {
    fn add(&mut self, row: &[u8], count: i64) {
        self.total += count;
        match self.rows.get_mut(row) {
            Some(held) if *held + count != 0 => *held += count,
            Some(_) => {
                self.rows.remove(row);
                self.bytes -= row.len() + ENTRY_BYTES;
            }
            None if count == 0 => {}
            None => {
                self.rows.insert(row.into(), count);
                self.bytes += row.len() + ENTRY_BYTES;
            }
        }
    }
}

/// The first rows of a bag.
#[derive(Serialize, Deserialize)]
struct Prefix {
    size: i64,
    first: Sorted,
    /// The rows after the prefix. `None` if none of them can ever enter it.
    rest: Option<Sorted>,
}

impl Prefix {
    fn add(&mut self, row: &[u8], count: i64, changed: &mut impl FnMut(&[u8], i64)) {
        let is_past =
            self.first.total == self.size && self.first.rows.last_key_value().is_none_or(|(last, _)| **last <= *row);
        let to_rest = match &self.rest {
            _ if count > 0 => count * i64::from(is_past),
            rest => count.max(-rest.as_ref().and_then(|rest| rest.rows.get(row)).unwrap_or(&0)),
        };
        if let Some(rest) = &mut self.rest {
            rest.add(row, to_rest);
        }
        if count != to_rest {
            self.first.add(row, count - to_rest);
            changed(row, count - to_rest);
        }
        while let Some((row, moved)) = match self.size - self.first.total {
            0 => None,
            room @ ..0 => self.first.rows.last_key_value().map(|(row, count)| (row.clone(), room.max(-count))),
            room => self
                .rest
                .as_ref()
                .and_then(|rest| rest.rows.first_key_value())
                .map(|(row, count)| (row.clone(), room.min(*count))),
        } {
            self.first.add(&row, moved);
            if let Some(rest) = &mut self.rest {
                rest.add(&row, -moved);
            }
            changed(&row, moved);
        }
    }
}

pub(super) struct Top {
    /// Encodes the ORDER BY columns first, so that encoded rows sort in that order.
    codec: RowCodec,
    order_columns: usize,
    /// The first OFFSET + LIMIT rows, and the first OFFSET rows. The result is their difference.
    prefixes: [Prefix; 2],
}

impl Top {
    pub fn new(
        order: &[SortOptions],
        (skip, fetch): (usize, Option<usize>),
        types: &[Type],
        only_grows: bool,
    ) -> Result<Self> {
        let mut types = types.to_vec();
        types.rotate_right(order.len());
        let prefix = |size: usize| Prefix {
            size: size.min(i64::MAX as usize / 2) as i64,
            first: Sorted::default(),
            rest: (!only_grows && size > 0).then(Sorted::default),
        };
        let prefixes = [prefix(skip.saturating_add(fetch.unwrap_or(usize::MAX))), prefix(skip)];
        Ok(Self { codec: RowCodec::ordered(&types, order)?, order_columns: order.len(), prefixes })
    }

    fn rotated(&self, delta: &Delta) -> Vec<ArrayRef> {
        let mut columns = delta.columns.clone();
        columns.rotate_right(self.order_columns);
        columns
    }

    fn finish(&self, changes: Changes) -> Result<Delta> {
        let mut delta = changes.finish(&self.codec)?;
        delta.columns.rotate_left(self.order_columns);
        Ok(delta)
    }

    /// Applies OFFSET and LIMIT to sorted rows, which must include the first OFFSET + LIMIT.
    fn within<'a>(&self, sorted: impl Iterator<Item = (&'a [u8], i64)>) -> Result<Delta> {
        let [end, start] = self.prefixes.each_ref().map(|prefix| prefix.size);
        let mut seen = 0;
        let counted = sorted.map(|(row, count)| {
            seen += count;
            (row, seen.min(end) - (seen - count).max(start))
        });
        self.finish(Changes::of(counted.filter(|(_, count)| *count > 0)))
    }
}

impl Operator for Top {
    fn step(&mut self, inputs: &[&Delta], _: &mut Round) -> Result<Delta> {
        let delta = inputs[0];
        let mut changes = Changes::default();
        let rows = self.codec.encode(&self.rotated(delta))?;
        for (step, range) in delta.by_step() {
            // Insertions go before deletions, so that no count is ever negative.
            let of_sign = |sign: i64| range.clone().filter(move |row| delta.counts[*row].signum() == sign);
            for row in of_sign(1).chain(of_sign(-1)) {
                for (prefix, sign) in self.prefixes.iter_mut().zip([1, -1]).filter(|(prefix, _)| prefix.size > 0) {
                    prefix
                        .add(rows.get(row), delta.counts[row], &mut |row, count| changes.push(row, step, sign * count));
                }
            }
        }
        self.finish(changes)
    }

    /// Treats `delta` as the whole input.
    fn pass(&self, _: usize, delta: &Delta, _: &mut Round) -> Result<Delta> {
        let rows = self.codec.encode(&self.rotated(delta))?;
        let mut sorted: Vec<_> = delta.counts.iter().enumerate().map(|(row, count)| (rows.get(row), *count)).collect();
        sorted.sort_unstable();
        self.within(sorted.into_iter())
    }

    fn current_rows(&self) -> Result<Delta> {
        self.within(self.prefixes[0].first.rows.iter().map(|(row, count)| (&**row, *count)))
    }

    fn stored_inputs(&self) -> Vec<usize> {
        vec![0]
    }

    fn save(&self) -> Option<Vec<u8>> {
        bincode::serialize(&self.prefixes).ok()
    }

    fn restore(&mut self, saved: &[u8], _: &mut Round) -> Result<()> {
        self.prefixes = bincode::deserialize(saved).map_err(stardb_types::Error::internal)?;
        Ok(())
    }

    fn bytes(&self) -> usize {
        self.prefixes
            .iter()
            .flat_map(|prefix| prefix.rest.iter().chain([&prefix.first]))
            .map(|sorted| sorted.bytes)
            .sum()
    }
}
