//! Runs a [`Sequence`] over rows that may come in any order, and leave again.
//!
//! A partition's rows are kept in chunks, each with the state before it. A row that is later than all others takes one
//! step. Any other change runs its chunk again, and the next ones until the state is what it was there before.

use std::collections::VecDeque;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use stardb_functions::memory::ENTRY_BYTES;
use stardb_storage::interrupt;
use stardb_types::value::{ColumnBuilder, Value};
use stardb_types::{Error, Result};

use super::{Layout, Sequence};
use crate::delta::Delta;
use crate::operators::{Operator, Round};

/// A chunk takes this many rows, and more until they outweigh its state.
const CHUNK_ROWS: usize = 16;

type Row = Vec<Value<'static>>;

struct Chunk {
    before: Box<[u8]>,
    /// Whole groups of peers, one row's values after another's. Never empty.
    values: Vec<Value<'static>>,
}

fn bytes_of(values: &[Value]) -> usize {
    size_of_val(values) + values.iter().map(Value::heap_bytes).sum::<usize>()
}

struct Partition<State> {
    chunks: VecDeque<Chunk>,
    /// The state after all rows.
    last: State,
}

/// Builds the changes of the result.
struct Output {
    columns: Vec<ColumnBuilder>,
    steps: Vec<i64>,
    counts: Vec<i64>,
}

impl Output {
    fn new(layout: &Layout) -> Self {
        let columns = layout.types.iter().map(|data_type| ColumnBuilder::new(data_type, 0)).collect();
        Self { columns, steps: Vec::new(), counts: Vec::new() }
    }

    fn push(&mut self, rows: &[Row], step: i64, count: i64) -> Result<()> {
        for row in rows {
            self.columns.iter_mut().zip(row).try_for_each(|(column, value)| column.push(value))?;
            self.steps.push(step);
            self.counts.push(count);
        }
        Ok(())
    }

    /// Adds how some rows have changed, leaving out those at the start and the end that have not.
    fn replace(&mut self, old: &[Row], new: &[Row], step: i64) -> Result<()> {
        let start = old.iter().zip(new).take_while(|(old, new)| old == new).count();
        let (old, new) = (&old[start..], &new[start..]);
        let end = old.iter().rev().zip(new.iter().rev()).take_while(|(old, new)| old == new).count();
        self.push(&old[..old.len() - end], step, -1)?;
        self.push(&new[..new.len() - end], step, 1)
    }

    fn finish(self) -> Delta {
        Delta {
            columns: self.columns.into_iter().map(ColumnBuilder::finish).collect(),
            steps: self.steps,
            counts: self.counts,
        }
    }
}

/// What is the same for all partitions, and their size.
struct Runner<S> {
    sequence: S,
    layout: Layout,
    bytes: usize,
}

impl<S: Sequence> Runner<S> {
    /// Takes some sorted rows, and adds their rows of the result to `results`.
    fn run(&self, state: &mut S::State, values: &[Value<'static>], results: &mut Vec<Row>) -> Result<()> {
        let width = self.layout.width;
        self.layout.peer_groups(values).try_for_each(|peers| {
            interrupt::tick();
            self.sequence.step(state, peers, &mut |peer, added| {
                let own = peers[peer * width..][..width].iter().cloned();
                results.push(own.chain(added.iter().map(|value| value.clone().into_owned())).collect());
                Ok(())
            })
        })
    }

    /// Runs some sorted rows and adds them to `chunks`, after all of whose rows they come.
    fn append(
        &mut self,
        chunks: &mut VecDeque<Chunk>,
        state: &mut S::State,
        values: &[Value<'static>],
    ) -> Result<Vec<Row>> {
        let mut results = Vec::new();
        for peers in Vec::from_iter(self.layout.peer_groups(values)) {
            let has_room = |chunk: &&mut Chunk| {
                chunk.values.len() < CHUNK_ROWS * self.layout.width
                    || size_of_val(&chunk.values[..]) < chunk.before.len()
            };
            match chunks.back_mut().filter(has_room) {
                Some(chunk) => chunk.values.extend_from_slice(peers),
                None => {
                    let before = self.sequence.encode(state)?.into_boxed_slice();
                    self.bytes += before.len() + ENTRY_BYTES;
                    chunks.push_back(Chunk { before, values: peers.to_vec() });
                }
            }
            self.bytes += bytes_of(peers);
            self.run(state, peers, &mut results)?;
        }
        Ok(results)
    }

    /// Some sorted rows with some sorted changes made to them.
    fn changed(&self, values: &[Value<'static>], changes: &[(Row, i64)]) -> Result<Vec<Value<'static>>> {
        let mut old = values.chunks(self.layout.width).peekable();
        let mut new = Vec::with_capacity(values.len());
        for (row, count) in changes {
            while let Some(earlier) = old.next_if(|other| self.layout.total_order(other, row).is_lt()) {
                new.extend_from_slice(earlier);
            }
            (0..*count).for_each(|_| new.extend_from_slice(row));
            for _ in *count..0 {
                let removed = old.next_if(|other| self.layout.total_order(other, row).is_eq());
                removed.ok_or_else(|| Error::internal("a row leaves that has not come"))?;
            }
        }
        old.for_each(|later| new.extend_from_slice(later));
        Ok(new)
    }

    /// Makes the sorted changes of one step to a partition.
    fn apply(
        &mut self,
        partition: &mut Partition<S::State>,
        mut changes: &[(Row, i64)],
        step: i64,
        output: &mut Output,
    ) -> Result<()> {
        let Partition { chunks, last } = partition;
        let width = self.layout.width;
        while let Some((first, _)) = changes.first() {
            let is_after =
                |chunk: &Chunk| self.layout.order(&chunk.values[chunk.values.len() - width..], first).is_lt();
            if chunks.back().is_none_or(is_after) {
                let values = self.changed(&[], changes)?;
                return output.push(&self.append(chunks, last, &values)?, step, 1);
            }
            let start =
                chunks.partition_point(|chunk| self.layout.order(&chunk.values, first).is_le()).saturating_sub(1);
            let mut state = self.sequence.decode(&chunks[start].before)?;
            let mut rewritten = VecDeque::new();
            let mut old = Vec::new();
            let mut new = Vec::new();
            while let Some(Chunk { before, values }) = chunks.remove(start) {
                self.bytes -= before.len() + ENTRY_BYTES + bytes_of(&values);
                let next = chunks.get(start);
                let is_own =
                    |(row, _): &(Row, i64)| next.is_none_or(|next| self.layout.order(row, &next.values).is_lt());
                let own;
                (own, changes) = changes.split_at(changes.partition_point(is_own));
                self.run(&mut self.sequence.decode(&before)?, &values, &mut old)?;
                let values = self.changed(&values, own)?;
                new.extend(self.append(&mut rewritten, &mut state, &values)?);
                match next {
                    Some(next) if *self.sequence.encode(&state)? == *next.before => break,
                    Some(_) => {}
                    None => std::mem::swap(last, &mut state),
                }
            }
            (start..).zip(rewritten).for_each(|(position, chunk)| chunks.insert(position, chunk));
            output.replace(&old, &new, step)?;
        }
        Ok(())
    }
}

pub(super) struct Stored<S: Sequence> {
    runner: Runner<S>,
    partitions: IndexMap<Box<[u8]>, Partition<S::State>, RandomState>,
}

impl<S: Sequence> Stored<S> {
    pub fn new(sequence: S, layout: Layout) -> Self {
        Self { runner: Runner { sequence, layout, bytes: 0 }, partitions: IndexMap::default() }
    }

    fn change(&mut self, key: &[u8], mut changes: Vec<(Row, i64)>, step: i64, output: &mut Output) -> Result<()> {
        let Self { runner, partitions } = self;
        changes.sort_by(|(one, _), (other, _)| runner.layout.total_order(one, other));
        changes.dedup_by(|(row, count), (kept, sum)| {
            let is_same = runner.layout.total_order(row, kept).is_eq();
            *sum += if is_same { *count } else { 0 };
            is_same
        });
        changes.retain(|(_, count)| *count != 0);
        let fixed_bytes = key.len() + ENTRY_BYTES + size_of::<Partition<S::State>>();
        let position = partitions.get_index_of(key).unwrap_or_else(|| {
            let last = runner.sequence.start();
            runner.bytes += fixed_bytes + S::heap_bytes(&last);
            partitions.insert_full(key.into(), Partition { chunks: VecDeque::new(), last }).0
        });
        let partition = &mut partitions[position];
        runner.bytes -= S::heap_bytes(&partition.last);
        runner.apply(partition, &changes, step, output)?;
        if partition.chunks.is_empty() {
            runner.bytes -= fixed_bytes;
            partitions.swap_remove_index(position);
        } else {
            runner.bytes += S::heap_bytes(&partition.last);
        }
        Ok(())
    }
}

impl<S: Sequence> Operator for Stored<S> {
    fn step(&mut self, inputs: &[&Delta], _: &mut Round) -> Result<Delta> {
        let delta = inputs[0];
        let keys = self.runner.layout.keys_of(delta)?;
        let mut output = Output::new(&self.runner.layout);
        let change_at = |row: &usize| {
            (delta.columns.iter().map(|column| Value::at(column, *row).into_owned()).collect(), delta.counts[*row])
        };
        for (step, rows) in delta.by_step() {
            let mut rows = Vec::from_iter(rows);
            rows.sort_by_key(|row| keys.get(*row));
            for own in rows.chunk_by(|one, other| keys.get(*one) == keys.get(*other)) {
                self.change(keys.get(own[0]), own.iter().map(change_at).collect(), step, &mut output)?;
            }
        }
        Ok(output.finish())
    }

    fn current_rows(&self) -> Result<Delta> {
        let mut output = Output::new(&self.runner.layout);
        for partition in self.partitions.values() {
            let mut state = self.runner.sequence.start();
            for chunk in &partition.chunks {
                let mut results = Vec::new();
                self.runner.run(&mut state, &chunk.values, &mut results)?;
                output.push(&results, 0, 1)?;
            }
        }
        Ok(output.finish())
    }

    fn stored_inputs(&self) -> Vec<usize> {
        vec![0]
    }

    fn bytes(&self) -> usize {
        self.runner.bytes
    }
}
