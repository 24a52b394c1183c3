//! Replaces a member's damaged segments with rows from other nodes.

use std::sync::Arc;

use super::Database;
use crate::{Result, RowSetBuilder, Segment, Stream};

impl Database {
    /// Those of some fetched rows that none of `present` has, ready to be added to a stream.
    pub fn rows_missing_from(&self, present: &[Arc<Segment>], fetched: &Arc<Segment>) -> Result<Option<Arc<Segment>>> {
        let mut wanted = RowSetBuilder::default();
        wanted.insert_all(fetched)?;
        let Some(wanted) = wanted.finish() else { return Ok(None) };
        let mut known = RowSetBuilder::default();
        for segment in present {
            let rows = wanted.rows_of(segment)?;
            let open = segment.open();
            let pairs = open.arrivals_of(&rows)?.into_iter().zip(open.times_of(&rows)?);
            pairs.for_each(|(arrival, time)| _ = known.insert(arrival, time));
        }
        let known_rows = known.finish().map(|known| known.rows_of(fetched)).transpose()?.unwrap_or_default();
        let rest =
            fetched.without(&known_rows).map(|rest| rest.open().subset(&rest.live_rows())).transpose()?.flatten();
        rest.iter().try_for_each(|rest| self.write_file(rest))?;
        Ok(rest)
    }

    /// Puts `rows`, which are as of the same commit as `stream`, in the place of its `damaged` segments. Returns whether
    /// those were still there.
    pub fn mend(&self, stream: &Stream, damaged: &[Arc<Segment>], rows: &[Arc<Segment>]) -> Result<bool> {
        self.swap_segments(stream, damaged.iter().map(|segment| (segment.clone(), None)).collect(), rows)
    }
}
