//! What the engine does when the queries are short of memory. Operators first give up what they can in place. Then a
//! query with `max_error` may start again from a thinner sample or a shorter window, and any other stops.

use std::cmp::Reverse;
use std::sync::Arc;

use stardb_storage as storage;

use super::Engine;
use super::running::{Body, RunningQuery};
use crate::approximate::Schedule;
use crate::graph::guarded;
use crate::program::sink::PendingChanges;

impl Engine {
    /// Stops the largest queries while all hold too much, and gives what they then hold.
    pub(super) fn bound_state(&mut self) -> usize {
        let is_incremental = |standing: &RunningQuery| matches!(standing.body, Body::Panes(..) | Body::Operators(_));
        let running = self.queries.all.iter().filter(|(_, standing)| is_incremental(standing));
        let mut sizes: Vec<_> =
            running.map(|(id, standing)| (self.state_bytes(standing), self.limit_of(&standing.program), *id)).collect();
        let mut total: usize =
            sizes.iter().map(|(bytes, ..)| *bytes).chain(self.reports_apart().map(|report| report.state_bytes)).sum();
        if total > self.memory {
            sizes.sort_unstable_by_key(|(bytes, ..)| Reverse(*bytes));
        }
        for (mut bytes, limit, id) in sizes {
            if bytes > limit || total > self.memory {
                total -= bytes;
                self.with_query(id, |engine, standing| {
                    if let Body::Operators(sink) = &standing.body {
                        engine.graph(standing.program.period.is_some()).shrink(&sink.attachment)?;
                    }
                    bytes = engine.state_bytes(standing);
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

    /// Starts a query again that has been too large, and says whether it now fits and is within its error.
    fn retry(&mut self, standing: &mut RunningQuery, max_error: f64) -> Option<bool> {
        self.disconnect(standing);
        guarded(|| self.connect(standing, PendingChanges::cleared(false), false)).ok()?;
        standing.body.mark_changed();
        let Body::Operators(sink) = &standing.body else { return None };
        Some(sink.accuracy().is_none_or(|accuracy| accuracy.error <= max_error))
    }

    /// Has an Rstream with SYNC go on with less, if its options allow anything that fits.
    pub(super) fn degrade(&mut self, standing: &mut RunningQuery) -> bool {
        let program = standing.program.clone();
        let Some(tolerance) =
            program.definition.limits.tolerance.filter(|_| standing.sends_results() && program.period.is_some())
        else {
            return false;
        };
        // Its result stands until its next refresh.
        let latest = self.latest(standing).ok();
        standing.set_latest(latest.map(Ok));
        // Only a join keeps rows.
        let has_join = program.planned().is_some_and(|planned| planned.spec.has_join());
        if let Some(schedule) = standing.schedule.clone().filter(|_| has_join && program.window.is_none()) {
            let fits = std::iter::from_fn(|| {
                let is_thinner = schedule.lock().thin();
                is_thinner.then(|| self.retry(standing, tolerance.max_error))
            })
            .flatten()
            .next();
            if fits == Some(true) {
                return true;
            }
            *schedule.lock() = Schedule::default();
        }
        while let Some(shortened) = standing.program.shortened() {
            self.disconnect(standing);
            standing.program = Arc::new(shortened);
            if self.retry(standing, tolerance.max_error).is_some() {
                return true;
            }
        }
        self.disconnect(standing);
        standing.program = program;
        false
    }
}
