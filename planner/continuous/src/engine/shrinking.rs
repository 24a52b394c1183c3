//! What the engine does when the queries are short of memory. Operators first give up what they can in place. Then a
//! query with `max_error` may start again from a thinner sample or a shorter window, and any other stops.

use std::cmp::Reverse;
use std::sync::Arc;

use stardb_storage as storage;

use super::Engine;
use super::running::{QueryBody, RunningQuery};
use crate::approximate::SamplingSchedule;
use crate::graph::catch_panics;
use crate::program::sink::PendingChanges;

impl Engine {
    /// Shrinks or fails the queries that exceed their own limit or the engine's, largest first. Returns the state's
    /// size.
    pub(super) fn bound_state(&mut self) -> usize {
        let is_incremental =
            |query: &RunningQuery| matches!(query.body, QueryBody::Panes(..) | QueryBody::Operators(_));
        let running = self.queries.all.iter().filter(|(_, query)| is_incremental(query));
        let mut sizes: Vec<_> =
            running.map(|(id, query)| (self.state_bytes(query), self.limit_of(&query.program), *id)).collect();
        let mut total: usize =
            sizes.iter().map(|(bytes, ..)| *bytes).chain(self.lane_reports().map(|report| report.state_bytes)).sum();
        if total > self.memory {
            sizes.sort_unstable_by_key(|(bytes, ..)| Reverse(*bytes));
        }
        for (mut bytes, limit, id) in sizes {
            if bytes > limit || total > self.memory {
                total -= bytes;
                self.with_query(id, |engine, query| {
                    if let QueryBody::Operators(sink) = &query.body {
                        engine.graph(&query.program, &mut query.event_clock).shrink(&sink.attachment)?;
                    }
                    bytes = engine.state_bytes(query);
                    Ok(())
                });
                match limit.min(self.memory.saturating_sub(total)) {
                    room if bytes > room => self.queries.failed.push((id, storage::Error::StateLimit(room).into())),
                    _ => total += bytes,
                }
            }
        }
        total
    }

    /// Restarts a query that was too large. Returns whether it is within `max_error`, or `None` if it does not fit.
    fn retry(&mut self, query: &mut RunningQuery, max_error: f64) -> Option<bool> {
        self.disconnect(query);
        catch_panics(|| self.connect(query, PendingChanges::cleared(false), false)).ok()?;
        query.body.mark_changed();
        let QueryBody::Operators(sink) = &query.body else { return None };
        Some(sink.accuracy().is_none_or(|accuracy| accuracy.error <= max_error))
    }

    /// Continues an Rstream with SYNC on a thinner sample or a shorter window, if its options allow one that fits.
    pub(super) fn degrade(&mut self, query: &mut RunningQuery) -> bool {
        let program = query.program.clone();
        let Some(tolerance) =
            program.definition.limits.tolerance.filter(|_| query.is_rstream() && program.period.is_some())
        else {
            return false;
        };
        // Build the result now, since it stays valid until the query's next refresh.
        let latest = self.latest(query).ok();
        query.set_latest(latest.map(Ok));
        // Only a join keeps rows.
        let has_join = program.incremental_plan().is_some_and(|plan| plan.spec.has_join());
        if let Some(schedule) = query.schedule.clone().filter(|_| has_join && program.window.is_none()) {
            let fits = std::iter::from_fn(|| {
                let is_thinner = schedule.lock().thin();
                is_thinner.then(|| self.retry(query, tolerance.max_error))
            })
            .flatten()
            .next();
            if fits == Some(true) {
                return true;
            }
            *schedule.lock() = SamplingSchedule::default();
        }
        while let Some(shortened) = query.program.shortened() {
            self.disconnect(query);
            query.program = Arc::new(shortened);
            if self.retry(query, tolerance.max_error).is_some() {
                return true;
            }
        }
        self.disconnect(query);
        query.program = program;
        false
    }
}
