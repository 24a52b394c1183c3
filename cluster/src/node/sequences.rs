//! Draws the values of serial and identity columns. They are reserved by a commit of their own, so no transaction
//! waits for another's, and none is given twice, even after a crash.

use std::collections::HashMap;
use std::ops::Range;

use stardb_functions::blocking;
use stardb_storage::{Change, ObjectId};
use stardb_types::{Cause, Result};

use super::Node;

/// A lone node reserves this many more than it needs, and a restart skips those. A member reserves none, so that the
/// values ascend whichever nodes the rows go to.
const SPARE_VALUES: u64 = 31;
const MAX_CACHED: usize = 10_000;

/// The values of each sequence that this node has reserved and not drawn.
pub(super) type Reserved = tokio::sync::Mutex<HashMap<ObjectId, Range<u64>>>;

impl Node {
    /// The first of `count` numbers in a row, from zero, that a sequence has not given before.
    pub(super) fn draw_values(&self, sequence: ObjectId, count: u64) -> Result<u64> {
        let draw = async {
            let mut reserved = self.sequences.lock().await;
            let mut spare = reserved.remove(&sequence).unwrap_or_default();
            while spare.end - spare.start < count {
                let from = self.database.snapshot().reserved_values(sequence);
                let start = if spare.end == from { spare.start } else { from };
                let to = start + count + if self.is_alone() { SPARE_VALUES } else { 0 };
                let mut transaction = self.database.begin();
                let outcome = match transaction.change(Change::ReserveValues { sequence, from, to }) {
                    Ok(()) => self.commit(transaction, Vec::new(), Default::default).await,
                    Err(error) => Err(error.into()),
                };
                match outcome {
                    Err(error) if error.cause == Cause::Conflict => {}
                    outcome => spare = outcome.map(|()| start..to)?,
                }
            }
            if reserved.len() >= MAX_CACHED {
                reserved.clear();
            }
            reserved.insert(sequence, spare.start + count..spare.end);
            Ok(spare.start)
        };
        blocking(true, || self.control_runtime().block_on(draw))
    }
}
