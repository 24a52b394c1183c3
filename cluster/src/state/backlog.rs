//! The limits on the commits that every node keeps until the named queries have taken them in.

use std::sync::Arc;

use stardb_storage::{CommitNumber, ObjectId, QueryDefinition, Relation, Snapshot};

use super::ReplicatedState;

/// The writers of a stream wait while its named queries are this far behind.
const MAX_LAG_COMMITS: u64 = 8192;
const MAX_LAG_ROWS: usize = 2_000_000;
/// All writers wait while any named query is so many times as far behind.
const GLOBAL_LAG_FACTOR: u64 = 16;

impl ReplicatedState {
    /// Whether the named queries can take more rows of some streams and tables.
    pub fn has_room(&self, snapshot: &Snapshot, relations: &[ObjectId]) -> bool {
        let latest = &self.history.latest;
        let shards = &self.state.shards;
        let oldest = shards.oldest().commit;
        let is_near = |recorded: CommitNumber, room: u64| {
            let rows = latest.rows - self.history.at(recorded).unwrap_or(self.history.first()).rows;
            latest.number.0.saturating_sub(recorded.0) < room * MAX_LAG_COMMITS && rows < room as usize * MAX_LAG_ROWS
        };

        let mut streams = relations.iter().filter(|id| snapshot.stream(**id).is_some());
        let keeps_up = |query: &Arc<QueryDefinition>| is_near(shards.position_of(query.as_ref().into()).commit, 1);
        let kept_bytes = latest.bytes - self.history.at(oldest).unwrap_or(self.history.first()).bytes;
        let writes_table = || relations.iter().any(|id| matches!(snapshot.with_id(*id), Some(Relation::Table(_))));
        if (kept_bytes > self.backlog_limit() || !is_near(oldest, GLOBAL_LAG_FACTOR)) && writes_table() {
            return false;
        }
        is_near(oldest, 1)
            || streams.all(|id| is_near(oldest, GLOBAL_LAG_FACTOR) && snapshot.readers_of(*id).all(keeps_up))
    }

    /// Whether the clock may move by another commit. A query that waits for a lost cell keeps those too.
    pub fn has_room_for_tick(&self) -> bool {
        self.last_commit().0.saturating_sub(self.state.shards.oldest().commit.0) < GLOBAL_LAG_FACTOR * MAX_LAG_COMMITS
    }
}
