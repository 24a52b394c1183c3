//! Deletes rows of a stream: the transaction's own at once, and the committed ones when it commits.

use std::sync::Arc;

use super::Transaction;
use crate::snapshot::Step;
use crate::{Change, CommitNumber, ObjectId, Result, RowSet, Segment, StreamDefinition};

impl Transaction {
    /// Deletes some rows that [`Self::snapshot`] had at the commit `seen`.
    pub fn delete(&mut self, stream: &StreamDefinition, rows: &RowSet, seen: CommitNumber) -> Result<()> {
        self.drop_own_rows(stream.id, |segment| rows.rows_of(segment))?;
        let Some(rows) = rows.committed() else { return Ok(()) };
        // The set is held here, in the log's record, and by the stream.
        self.reserve(3 * rows.bytes(), true)?;
        let change = Change::DeleteRows { name: stream.name.clone(), id: stream.id, rows: Arc::new(rows), seen };
        self.push(Step::Change(change));
        self.catalog().map(drop)
    }

    /// Takes the rows that `choose` gives out of each segment that the transaction appends to a stream, and counts them.
    pub(super) fn drop_own_rows(
        &mut self,
        stream: ObjectId,
        choose: impl Fn(&Arc<Segment>) -> Result<Vec<u32>>,
    ) -> Result<usize> {
        self.seal_all()?;
        let mut steps = self.steps.clone();
        let mut dropped = 0;
        for step in &mut steps {
            let Step::Append { id, segments, .. } = step else { continue };
            if *id != stream {
                continue;
            }
            for segment in std::mem::take(segments) {
                let rest = segment.without(&choose(&segment)?);
                let rest = rest.map(|rest| rest.open().subset(&rest.live_rows())).transpose()?.flatten();
                dropped += segment.rows() - rest.as_ref().map_or(0, |rest| rest.rows());
                if let Some(rest) = rest.as_ref().filter(|_| segment.file().is_some()) {
                    self.committer.store.write_file(rest)?;
                }
                segments.extend(rest);
            }
        }
        if dropped > 0 {
            self.steps = steps;
            self.overlay = None;
        }
        Ok(dropped)
    }
}
