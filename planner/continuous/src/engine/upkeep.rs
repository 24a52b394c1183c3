//! Tidies up after the queries, and saves their synopses.

use stardb_types::Code;

use super::running::QueryBody;
use super::{Engine, Role};
use crate::progress::largest_share;

/// Each [`Engine::tidy`] checks about this many queries, on average.
const TIDIED_QUERIES: usize = 10_000;
const COMPACT_EVERY: usize = 10;
const MAX_REFUSED_BYTES: usize = 64 << 20;

impl Engine {
    /// Releases old snapshots and messages, and enforces the memory limits. To be called about once a second.
    pub fn tidy(&mut self) {
        let start = std::time::Instant::now();
        self.catch_up_periodic();
        self.load.note(start.elapsed());
        [&mut self.stepwise, &mut self.periodic].into_iter().for_each(|graph| graph.sweep());
        for id in &self.in_event_time {
            if let Some(own) = self.queries.all.get_mut(id).and_then(|query| query.event_clock.as_mut()) {
                own.graph.sweep();
                own.forget_old_watermarks();
            }
        }
        self.bound_unstored();
        self.tidied += 1;
        if self.tidied.is_multiple_of(COMPACT_EVERY) {
            self.compact_lanes();
        }
        if self.role == Role::Bare {
            self.drop_unread_shadows();
        }
        if self.tidied.is_multiple_of(1 + self.queries.all.len() / TIDIED_QUERIES) {
            let state_bytes = self.bound_state();
            self.held_bytes = state_bytes + self.bound_history();
        }
        self.outbox.is_urgent |= self.has_much_unlogged() || !self.outbox.lane_progress.entries.is_empty();
        self.flush();
    }

    /// Stops the queries whose targets have refused too many rows.
    fn bound_unstored(&mut self) {
        let mut sizes = foldhash::HashMap::<_, usize>::default();
        self.outbox
            .unstored
            .iter()
            .for_each(|rows| *sizes.entry((rows.query, rows.counter)).or_default() += rows.bytes());
        for ((id, counter), _) in sizes.into_iter().filter(|(_, bytes)| *bytes > MAX_REFUSED_BYTES) {
            if self.queries.all.get(&id).is_some_and(|query| !matches!(query.body, QueryBody::Stopped))
                && let Some(cause) = self.outbox.host.targets().failure_of(counter)
            {
                let message = format!(
                    "over {} MB of rows wait for the target, which refuses them: {cause}",
                    MAX_REFUSED_BYTES >> 20
                );
                self.queries.failed.push((id, Code::ConfigurationLimitExceeded.error(message)));
            }
        }
    }

    /// About what the queries' state and histories take.
    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// Limits all message histories together to half of `memory`, trimming the longest first. Returns their size.
    fn bound_history(&mut self) -> usize {
        let sizes = self.queries.all.values().map(|query| query.history.bytes).filter(|bytes| *bytes > 0);
        let most = largest_share(sizes.collect(), self.memory / 2).unwrap_or(usize::MAX);
        let mut total = 0;
        for query in self.queries.all.values_mut().filter(|query| query.history.bytes > 0) {
            let limits = query.program.definition.limits;
            query.history.trim(self.time.saturating_sub(limits.history), most);
            total += query.history.bytes;
        }
        total
    }

    /// The synopses that a restart would take long to load, as of a position that the progress log has reached.
    pub fn synopses(&mut self) -> Vec<(u128, Vec<u8>)> {
        self.catch_up_periodic();
        let saved: Vec<_> = self.stepwise.save().chain(self.periodic.save()).collect();
        if !saved.is_empty() && self.write_progress().is_err() { Vec::new() } else { saved }
    }
}
