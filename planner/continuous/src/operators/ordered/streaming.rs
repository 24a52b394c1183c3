//! Runs a [`Sequence`] over rows that come in their order and never leave. It keeps one state for each key.

use foldhash::HashSet;
use foldhash::fast::RandomState;
use indexmap::IndexMap;
use serde_bytes::{ByteBuf, Bytes};
use smallvec::SmallVec;
use stardb_functions::memory::ENTRY_BYTES;
use stardb_types::Result;
use stardb_types::value::{Cells, ColumnBuilder, Value};

use super::{Layout, Sequence};
use crate::delta::Delta;
use crate::operators::{Operator, Round};

/// Marks the end of a chain of rows.
const NO_ROW: u32 = u32::MAX;

struct Slot<State> {
    state: State,
    /// The step and the position of the key's latest row.
    latest: (i64, u32),
    /// The state has the rows up to this step already, though they come again for the other keys.
    known_until: i64,
}

/// A key, its encoded state, and its `known_until`.
type SavedSlot = (ByteBuf, ByteBuf, i64);

/// Leaves some keys out of the states that were saved at a step. The rest can then sit out a rebuild of those.
pub(crate) fn without_keys(saved: &[u8], keys: &HashSet<Vec<u8>>, step: i64) -> Result<Vec<u8>> {
    let mut slots = bincode::deserialize::<Vec<SavedSlot>>(saved)?;
    slots.retain(|(key, ..)| !keys.contains(&key[..]));
    slots.iter_mut().for_each(|(.., known_until)| *known_until = step.max(*known_until));
    Ok(bincode::serialize(&slots)?)
}

pub(super) struct Streaming<S: Sequence> {
    sequence: S,
    layout: Layout,
    /// Whether the rows of one step go out in the order of their keys, and so not in that of their arrival.
    sorts_by_key: bool,
    slots: IndexMap<SmallVec<[u8; 16]>, Slot<S::State>, RandomState>,
    bytes: usize,
}

impl<S: Sequence> Streaming<S> {
    pub fn new(sequence: S, layout: Layout, sorts_by_key: bool) -> Self {
        Self { sequence, layout, sorts_by_key, slots: IndexMap::default(), bytes: 0 }
    }

    fn insert(&mut self, key: &[u8], state: S::State) -> usize {
        self.bytes += key.len() + ENTRY_BYTES + size_of::<S::State>() + S::heap_bytes(&state);
        self.slots.insert_full(key.into(), Slot { state, latest: (i64::MIN, NO_ROW), known_until: i64::MIN }).0
    }
}

impl<S: Sequence> Operator for Streaming<S> {
    fn step(&mut self, inputs: &[&Delta], _: &mut Round) -> Result<Delta> {
        let copies = (0..).zip(&inputs[0].counts).flat_map(|(row, count)| std::iter::repeat_n(row, *count as usize));
        let is_single = inputs[0].counts.iter().all(|count| *count == 1);
        let delta = if is_single { inputs[0] } else { &inputs[0].reordered(copies.collect())? };
        let keys = self.layout.keys_of(delta)?;
        // The rows that have the same key and step form a chain, and only the first of them is listed.
        let mut firsts = Vec::with_capacity(delta.len());
        let mut next = vec![NO_ROW; delta.len()];
        for (row, step) in (0..).zip(&delta.steps) {
            let key = keys.get(row as usize);
            let slot = self.slots.get_index_of(key).unwrap_or_else(|| self.insert(key, self.sequence.start()));
            if *step <= self.slots[slot].known_until {
                continue;
            }
            match std::mem::replace(&mut self.slots[slot].latest, (*step, row)) {
                (latest, before) if latest == *step && before < row => next[before as usize] = row,
                _ => firsts.push((row, slot)),
            }
        }
        let Self { sequence, layout, slots, bytes, .. } = self;
        let cells = Vec::from_iter(delta.columns.iter().map(|column| Cells::of(column)));
        let added = layout.types[layout.width..].iter();
        let mut added = Vec::from_iter(added.map(|data_type| ColumnBuilder::new(data_type, 0)));
        let mut sources = Vec::new();
        let mut values = vec![Value::Null; layout.width];
        let changes_nothing = sequence.shortcut(delta)?;
        for (first, slot) in firsts {
            let state = &mut slots[slot].state;
            if next[first as usize] == NO_ROW && changes_nothing(state, first as usize) {
                continue;
            }
            let mut run = |peers: &[Value], rows: &[u32]| {
                *bytes -= S::heap_bytes(state);
                sequence.step(state, peers, &mut |peer, results| {
                    sources.push(rows[peer]);
                    added.iter_mut().zip(results).try_for_each(|(column, value)| column.push(value))
                })?;
                *bytes += S::heap_bytes(state);
                Ok::<_, stardb_types::Error>(())
            };
            if next[first as usize] == NO_ROW {
                cells.iter().zip(&mut values).for_each(|(cells, value)| cells.read(first as usize, value));
                run(&values, &[first])?;
                continue;
            }
            let chain =
                std::iter::successors(Some(first), |row| Some(next[*row as usize]).filter(|row| *row != NO_ROW));
            let row_at = |row: u32| Vec::from_iter(delta.columns.iter().map(|column| Value::at(column, row as usize)));
            let mut chain = Vec::from_iter(chain.map(|row| (row, row_at(row))));
            chain.sort_by(|(_, one), (_, other)| layout.total_order(one, other));
            for peers in chain.chunk_by(|(_, one), (_, other)| layout.order(one, other).is_eq()) {
                let values = Vec::from_iter(peers.iter().flat_map(|(_, values)| values).cloned());
                run(&values, &Vec::from_iter(peers.iter().map(|(row, _)| *row)))?;
            }
        }
        let by_key = self.sorts_by_key.then(|| {
            let mut order = Vec::from_iter(0..sources.len() as u32);
            order.sort_by_key(|row| {
                (delta.steps[sources[*row as usize] as usize], keys.get(sources[*row as usize] as usize))
            });
            order
        });
        let is_unchanged = sources.iter().copied().eq(0..delta.len() as u32);
        let mut result = if is_unchanged { delta.clone() } else { delta.reordered(sources)? };
        result.columns.extend(added.into_iter().map(ColumnBuilder::finish));
        match by_key {
            Some(order) => result.reordered(order),
            None => Ok(result),
        }
    }

    fn save(&self) -> Option<Vec<u8>> {
        let states = self.slots.iter().map(|(key, slot)| {
            Ok((Bytes::new(key), ByteBuf::from(self.sequence.encode(&slot.state)?), slot.known_until))
        });
        bincode::serialize(&states.collect::<Result<Vec<_>>>().ok()?).ok()
    }

    fn restore(&mut self, saved: &[u8], _: &mut Round) -> Result<()> {
        for (key, state, known_until) in bincode::deserialize::<Vec<SavedSlot>>(saved)? {
            let slot = self.insert(&key, self.sequence.decode(&state)?);
            self.slots[slot].known_until = known_until;
        }
        Ok(())
    }

    fn bytes(&self) -> usize {
        self.bytes
    }
}
