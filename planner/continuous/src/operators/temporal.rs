//! A condition on the clock, such as `last_seen < now() - interval '5 minutes'`. A row enters and
//! leaves at instants that follow from its time, and is kept only while one of those is to come.

use std::collections::BTreeMap;

use arrow::array::{AsArray, BooleanArray, TimestampMicrosecondArray};
use arrow::datatypes::TimestampMicrosecondType;
use stardb_functions::memory::ENTRY_BYTES;
use stardb_query::scan::TimeWindow;
use stardb_storage::{Micros, Type};
use stardb_types::Result;

use super::{Operator, Round};
use crate::delta::{Changes, Delta, RowCodec};

pub(super) struct Temporal {
    time_window: TimeWindow,
    codec: RowCodec,
    rows: BTreeMap<(Micros, Box<[u8]>), i64>,
    bytes: usize,
}

fn times(delta: &Delta) -> &TimestampMicrosecondArray {
    delta.columns[delta.columns.len() - 1].as_primitive::<TimestampMicrosecondType>()
}

impl Temporal {
    pub fn new(time_window: TimeWindow, types: &[Type]) -> Result<Self> {
        Ok(Self { time_window, codec: RowCodec::new(types)?, rows: BTreeMap::new(), bytes: 0 })
    }

    fn rows_from(&self, time: Micros) -> impl Iterator<Item = (Micros, &[u8], i64)> {
        self.rows.range((time, Box::default())..).map(|((time, row), count)| (*time, &**row, *count))
    }

    /// The earliest time of a row that has yet to enter or to leave.
    fn oldest(&self, now: Micros) -> Micros {
        let times = self.time_window.at(now);
        if self.time_window.from.is_some() { *times.start() } else { times.end().saturating_add(1) }
    }
}

impl Operator for Temporal {
    fn step(&mut self, inputs: &[&Delta], round: &mut Round) -> Result<Delta> {
        let time_window = self.time_window;
        let mut changes = Changes::default();
        let step_of = |instant: Micros| if round.steps_are_instants { instant } else { 0 };
        for (times, sign) in time_window.crossed(round.before, round.now).into_iter().zip([1, -1]) {
            let crossing = times
                .iter()
                .flat_map(|times| self.rows_from(*times.start()).take_while(|(time, ..)| time <= times.end()));
            for (time, row, count) in crossing {
                changes.push(
                    row,
                    step_of(if sign > 0 { time_window.entry(time) } else { time_window.exit(time) }),
                    sign * count,
                );
            }
        }
        let oldest = self.oldest(round.now);
        while let Some(first) = self.rows.first_entry().filter(|first| first.key().0 < oldest) {
            let ((_, row), _) = first.remove_entry();
            self.bytes -= row.len() + ENTRY_BYTES;
        }
        let delta = inputs[0];
        if !delta.is_empty() && !time_window.is_empty() {
            let rows = self.codec.encode(&delta.columns)?;
            for (position, time) in times(delta).iter().enumerate() {
                let Some(time) = time else { continue };
                let row = rows.get(position);
                let step = delta.steps[position];
                let count = delta.counts[position];
                let arrival = if round.steps_are_instants { step } else { round.now };
                let entry = time_window.entry(time).max(arrival);
                let exit = time_window.exit(time);
                if entry <= round.now && entry < exit {
                    changes.push(row, if round.steps_are_instants { entry } else { step }, count);
                    if exit <= round.now {
                        changes.push(row, exit, -count);
                    }
                }
                if time >= oldest {
                    let key = (time, Box::from(row));
                    let before = self.rows.remove(&key).unwrap_or(0);
                    if before + count != 0 {
                        self.rows.insert(key, before + count);
                    }
                    self.bytes += usize::from(before + count != 0) * (row.len() + ENTRY_BYTES);
                    self.bytes -= usize::from(before != 0) * (row.len() + ENTRY_BYTES);
                }
            }
        }
        Delta::merge(vec![changes.finish(&self.codec)?])
    }

    fn replayed_inputs(&self) -> Vec<usize> {
        vec![0]
    }

    fn pass(&self, _: usize, rows: &Delta, round: &mut Round) -> Result<Delta> {
        let counting = self.time_window.at(round.now);
        rows.filter(&BooleanArray::from_unary(times(rows), |time| counting.contains(&time)))
    }

    fn stored_inputs(&self) -> Vec<usize> {
        vec![0]
    }

    fn next_due(&self, now: Micros) -> Option<Micros> {
        let first = |time: Micros| self.rows_from(time).next().map(|(time, ..)| time);
        let entry = self.time_window.to.and_then(|_| first(self.time_window.at(now).end().saturating_add(1)));
        let exit = self.time_window.from.and_then(|_| first(Micros::MIN));
        entry
            .map(|time| self.time_window.entry(time))
            .into_iter()
            .chain(exit.map(|time| self.time_window.exit(time)))
            .min()
    }

    fn bytes(&self) -> usize {
        self.bytes
    }
}
