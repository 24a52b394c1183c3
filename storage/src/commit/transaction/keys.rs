//! Keeps a stream's unique keys unique.
//!
//! A statement checks its rows against a snapshot, and takes no lock. If another transaction has committed one of the
//! keys since, the commit fails with [`Error::Overtaken`]. The caller then has the rows checked again, and retries.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::TimestampMicrosecondType;
use foldhash::HashSet;

use super::Transaction;
use crate::fingerprint::{KeyProbe, duplicate_key, fingerprints_of_rows};
use crate::space::CellRanges;
use crate::{Column, CommitNumber, Error, ObjectId, OpenSegment, Result, Stream, StreamDefinition};

/// What becomes of a row whose key an earlier row has. Of several statements' ways, the last in this order counts for
/// the rows that another transaction is quicker to commit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum OnRepeat {
    Skip,
    /// Skips it, but a row that the client has been given is never taken back: the transaction conflicts instead.
    SkipUnlessReturned,
    Fail,
}

/// That no row of a stream had any of the transaction's keys at a commit.
#[derive(Debug, Clone, Copy)]
pub(crate) struct KeyCheck {
    pub stream: ObjectId,
    pub checked: CommitNumber,
    on_repeat: OnRepeat,
}

impl Transaction {
    /// Appends the rows whose keys are free, and returns them. `stored` must have access to all of the stream's rows
    /// as [`Self::catalog`] gave it at `commit`.
    pub fn append_unique(
        &mut self,
        definition: &Arc<StreamDefinition>,
        (stored, commit): (&Stream, CommitNumber),
        rows: RecordBatch,
        on_repeat: OnRepeat,
    ) -> Result<RecordBatch> {
        if stored.definition.constraints.keys != definition.constraints.keys {
            return Err(Error::Conflict(definition.name.clone()));
        }
        let keys = fingerprints_of_rows(&definition.constraints.keys, &rows)?;
        let times = rows.column(definition.indexed.time).as_primitive::<TimestampMicrosecondType>().values();
        let horizon = stored.horizon(self.committer.clock.get().now());
        let probes = keys.iter().flat_map(|keys| keys.iter().zip(times)).filter(|(_, time)| **time >= horizon);
        let probes = probes.filter_map(|(key, time)| Some(KeyProbe { time: *time, key: (*key)? }));
        let taken = HashSet::from_iter(stored.taken_keys(probes.collect(), &CellRanges::all())?);

        let buffers: Vec<_> = self.buffers.iter().filter(|buffer| buffer.stream.id == definition.id).collect();
        let mut added = HashSet::with_capacity_and_hasher(times.len() * keys.len(), Default::default());
        let mut is_new = Vec::with_capacity(times.len());
        for row in 0..times.len() {
            let is_taken = |key| {
                taken.contains(&key) || added.contains(&key) || buffers.iter().any(|buffer| buffer.keys.contains(&key))
            };
            match keys.iter().position(|keys| keys[row].is_some_and(is_taken)) {
                Some(key) if on_repeat == OnRepeat::Fail => {
                    return Err(duplicate_key(&definition.name, &definition.constraints.keys[key], &rows, row));
                }
                Some(_) => is_new.push(false),
                None => {
                    added.extend(keys.iter().filter_map(|keys| keys[row]));
                    is_new.push(true);
                }
            }
        }
        let rows = filter_record_batch(&rows, &BooleanArray::from(is_new))?;
        if rows.num_rows() > 0 {
            self.note_check(KeyCheck { stream: definition.id, checked: commit, on_repeat });
            self.buffer_for(definition, 0, 0)?.keys.extend(added);
            self.append(definition, rows.clone())?;
        }
        Ok(rows)
    }

    pub(super) fn note_check(&mut self, check: KeyCheck) {
        match self.key_checks.iter_mut().find(|known| known.stream == check.stream) {
            Some(known) => {
                known.checked = known.checked.min(check.checked);
                known.on_repeat = known.on_repeat.max(check.on_repeat);
            }
            None => self.key_checks.push(check),
        }
    }

    /// The streams whose keys it adds to.
    pub fn keyed_streams(&self) -> Vec<ObjectId> {
        self.key_checks.iter().map(|check| check.stream).collect()
    }

    /// Checks the rows for a stream again, against its [committed](Stream::committed) rows as [`Self::snapshot`] gave
    /// them at `commit`. Returns how many rows it has dropped.
    pub fn recheck_keys(&mut self, stored: &Stream, commit: CommitNumber) -> Result<usize> {
        let definition = &stored.definition;
        let conflict = || Error::Conflict(definition.name.clone());
        // Having emptied the stream, the transaction cannot see the rows that others have added since.
        let check = self.key_checks.iter_mut().find(|check| check.stream == definition.id && !stored.is_uncommitted);
        let check = check.ok_or_else(conflict)?;
        check.checked = commit;
        let on_repeat = check.on_repeat;
        self.drop_own_rows(definition.id, |segment| {
            let open = segment.open();
            let own = open.keys_of(definition, &segment.live_rows())?;
            let taken = HashSet::from_iter(
                stored.taken_keys(own.iter().map(|(probe, _)| *probe).collect(), &CellRanges::all())?,
            );
            let repeats: Vec<_> = own.into_iter().filter(|(probe, _)| taken.contains(&probe.key)).collect();
            match (repeats.first(), on_repeat) {
                (Some((probe, row)), OnRepeat::Fail) => Err(repeat_in(&open, definition, *row, probe)?),
                (Some(_), OnRepeat::SkipUnlessReturned) => Err(conflict()),
                _ => Ok(repeats.into_iter().map(|(_, row)| row).collect()),
            }
        })
    }
}

/// The error for a sealed row's repeated key.
fn repeat_in(segment: &OpenSegment, stream: &StreamDefinition, row: u32, probe: &KeyProbe) -> Result<Error> {
    let columns = (0..stream.columns.len()).map(|position| segment.read(position, &stream.columns, &[row]));
    let row = RecordBatch::try_new(Column::schema(&stream.columns), columns.collect::<Result<_>>()?)?;
    let key = fingerprints_of_rows(&stream.constraints.keys, &row)?.iter().position(|keys| keys[0] == Some(probe.key));
    Ok(duplicate_key(&stream.name, &stream.constraints.keys[key.unwrap_or(0)], &row, 0))
}
