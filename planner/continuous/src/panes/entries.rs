//! Partial aggregate states by pane and group. A group is identified by its keys in Arrow's row format.
//!
//! Where there are no keys, which is the common case, the entries are in order of time.

use std::hash::BuildHasher;
use std::ops::RangeInclusive;

use foldhash::fast::FixedState;
use hashbrown::HashTable;
use stardb_storage::Micros;
use stardb_storage::aggregate::PartialState;

/// More entries than this are found through a hash table.
const FEW_ENTRIES: usize = 24;

#[derive(Default)]
pub(super) struct PaneStates {
    /// Each entry's pane start and group key.
    pub keys: Vec<(Micros, Box<[u8]>)>,
    /// The first entry's states, one for each measure, then the second entry's, and so on.
    pub states: Vec<PartialState>,
    table: HashTable<u32>,
    key_bytes: usize,
}

fn hash(start: Micros, key: &[u8]) -> u64 {
    FixedState::default().hash_one((start, key))
}

impl PaneStates {
    pub(super) fn states_of(&mut self, start: Micros, key: &[u8], empty: &[PartialState]) -> &mut [PartialState] {
        if key.is_empty() {
            let end = self.keys.iter().rposition(|(other, _)| *other <= start).map_or(0, |last| last + 1);
            let is_new = end == 0 || self.keys[end - 1].0 != start;
            let first = (end - usize::from(!is_new)) * empty.len();
            if is_new {
                self.keys.insert(end, (start, Box::default()));
                self.states.extend_from_slice(empty);
                self.states[first..].rotate_right(empty.len());
            }
            return &mut self.states[first..][..empty.len()];
        }
        let is_wanted = |name: &(Micros, Box<[u8]>)| name.0 == start && *name.1 == *key;
        let found = match self.keys.len() {
            ..=FEW_ENTRIES => self.keys.iter().rposition(is_wanted),
            count if is_wanted(&self.keys[count - 1]) => Some(count - 1),
            count => {
                let hash_of = |position: &u32| hash(self.keys[*position as usize].0, &self.keys[*position as usize].1);
                for position in self.table.len() as u32..count as u32 {
                    self.table.insert_unique(hash_of(&position), position, hash_of);
                }
                self.table
                    .find(hash(start, key), |position| is_wanted(&self.keys[*position as usize]))
                    .map(|found| *found as usize)
            }
        };
        let position = found.unwrap_or_else(|| {
            self.keys.push((start, key.into()));
            self.states.extend_from_slice(empty);
            self.key_bytes += key.len();
            self.keys.len() - 1
        });
        &mut self.states[position * empty.len()..][..empty.len()]
    }

    /// Merges the panes that start within `times` into `result`. Returns the earliest start within `times`, and the
    /// earliest after.
    pub(super) fn add_up(
        &self,
        times: &RangeInclusive<Micros>,
        result: &mut Self,
        empty: &[PartialState],
    ) -> (Option<Micros>, Option<Micros>) {
        let add = |totals: &mut [PartialState], position: usize| {
            totals.iter_mut().zip(&self.states[position * empty.len()..]).for_each(|(total, state)| total.add(state));
        };
        if self.key_bytes == 0 {
            let first = self.keys.iter().take_while(|(start, _)| start < times.start()).count();
            let end = self.keys.len() - self.keys.iter().rev().take_while(|(start, _)| start > times.end()).count();
            if first < end {
                let totals = result.states_of(0, &[], empty);
                (first..end).for_each(|position| add(totals, position));
            }
            let start = |position: usize| self.keys.get(position).map(|(start, _)| *start);
            return (start(first).filter(|_| first < end), start(end));
        }
        let inside = self.keys.iter().enumerate().filter(|(_, (start, _))| times.contains(start));
        inside.for_each(|(position, (_, key))| add(result.states_of(0, key, empty), position));
        let starts = || self.keys.iter().map(|(start, _)| *start);
        (starts().filter(|start| times.contains(start)).min(), starts().filter(|start| start > times.end()).min())
    }

    /// Drops the panes that start before a time, if they are enough to be worth moving the others.
    pub(super) fn drop_before(&mut self, time: Micros, measures: usize) {
        if self.key_bytes == 0 {
            let count = self.keys.iter().take_while(|(start, _)| *start < time).count();
            if count * 3 > self.keys.len() {
                self.keys.drain(..count);
                self.states.drain(..count * measures);
            }
        } else if self.keys.iter().filter(|(start, _)| *start < time).count() * 3 > self.keys.len() {
            let mut starts = self.keys.iter().flat_map(|(start, _)| std::iter::repeat_n(*start, measures));
            self.states.retain(|_| starts.next() >= Some(time));
            self.keys.retain(|(start, _)| *start >= time);
            self.key_bytes = self.keys.iter().map(|(_, key)| key.len()).sum();
            self.table.clear();
        }
    }

    pub(super) fn clear(&mut self) {
        self.keys.clear();
        self.states.clear();
        self.table.clear();
        self.key_bytes = 0;
    }

    pub(super) fn bytes(&self) -> usize {
        self.keys.capacity() * size_of::<(Micros, Box<[u8]>)>()
            + self.states.capacity() * size_of::<PartialState>()
            + self.table.allocation_size()
            + self.key_bytes
    }
}
