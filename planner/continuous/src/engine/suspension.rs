//! Suspends and restarts queries across a commit that truncates a stream, deletes its rows or changes its options, and
//! across a step back of the clock.

use stardb_query::scan::TimeWindow;
use stardb_storage::{Change, Commit, Micros, ObjectId};

use super::running::{QueryBody, RunningQuery};
use super::{Engine, new_graphs};
use crate::graph::stream_in;
use crate::program::Strategy;
use crate::program::sink::PendingChanges;

/// A query that has been disconnected, to start again from a later snapshot.
pub(super) struct Suspended {
    id: ObjectId,
    pending: Option<PendingChanges>,
    /// Whether the query's whole result has been subtracted from `pending`.
    is_subtracted: bool,
    needs_planning: bool,
}

impl Engine {
    /// Suspends the queries for which a commit does more to a stream than append to it.
    pub(super) fn suspend_for(&mut self, commit: &Commit) -> Vec<Suspended> {
        // Each stream, the latest time among the rows that it loses, and whether plans for it change.
        let disruptions = commit.changes().filter_map(|change| match change {
            Change::Truncate { id, .. } => Some((*id, Micros::MAX, false)),
            Change::HideBefore { id, .. } | Change::CutOff { id, .. } => Some((*id, Micros::MAX, false)),
            Change::DeleteArrivals { id, rows, .. } => Some((*id, rows.latest, false)),
            Change::AlterStream { from, to }
                if (from.retention, &from.stop_words) != (to.retention, &to.stop_words) =>
            {
                Some((from.id, Micros::MAX, true))
            }
            _ => None,
        });
        let disruptions: Vec<_> = disruptions.filter(|(id, ..)| stream_in(&self.snapshot, *id).is_ok()).collect();
        if disruptions.is_empty() {
            return Vec::new();
        }
        self.catch_up_periodic();
        let needs_planning = disruptions.iter().any(|(.., changes_plans)| *changes_plans);
        let only_loses = !needs_planning
            && commit.touched().all(|id| disruptions.iter().any(|(stream, ..)| *stream == id))
            && commit.appended().next().is_none();
        let is_hit = |(stream, time_window): (ObjectId, TimeWindow)| {
            disruptions.iter().any(|(id, latest, _)| *id == stream && latest >= time_window.at(self.time).start())
        };
        let is_affected = |query: &RunningQuery| match (&query.body, &query.program.strategy) {
            (QueryBody::Reevaluated(_), _) => false,
            (QueryBody::Stopped, _) if self.outbox.failure.is_some() || !query.is_named() => false,
            (_, Strategy::Panes(indexed)) => is_hit((indexed.stream.id, indexed.time_window)),
            (_, Strategy::Operators(plan)) => plan.spec.streams().any(is_hit),
            _ => false,
        };
        let affected = self.queries.all.iter().filter(|(_, query)| is_affected(query)).map(|(id, _)| *id);
        self.suspend(affected.collect(), only_loses, needs_planning)
    }

    /// Goes back to an earlier time. Rows that come back into a window enter it again.
    pub(super) fn rewind(&mut self, time: Micros) {
        tracing::warn!(seconds = (self.time - time) / 1_000_000, "the continuous queries follow the clock back");
        self.catch_up_periodic();
        self.stop_failed();
        let running = self
            .queries
            .all
            .iter()
            .filter(|(_, query)| matches!(query.body, QueryBody::Panes(..) | QueryBody::Operators(_)));
        let suspended = self.suspend(running.map(|(id, _)| *id).collect(), false, false);
        self.time = time;
        [self.stepwise, self.periodic] = new_graphs(&self.snapshot, time, &self.watchdog);
        self.periods.iter_mut().for_each(|(length, period)| period.instant = time - time.rem_euclid(*length));
        self.queries.all.values_mut().for_each(|query| query.instant = query.instant.min(time));
        self.load.forget_delays();
        suspended.into_iter().for_each(|suspended| self.restart(suspended));
        self.outbox.is_urgent = true;
        self.stop_failed();
    }

    fn suspend(&mut self, mut affected: Vec<ObjectId>, only_loses: bool, needs_planning: bool) -> Vec<Suspended> {
        affected.sort_unstable();
        let mut suspended = Vec::new();
        for id in affected {
            self.with_query(id, |engine, query| {
                let has_sync = query.program.period.is_some();
                let mut is_subtracted = false;
                match (query.is_rstream(), &mut query.body) {
                    // Build the result now, since it stays valid until the query's next refresh.
                    (true, _) if has_sync => _ = engine.latest(query),
                    (false, QueryBody::Operators(sink)) if !(only_loses && sink.ignores_losses()) => {
                        sink.add_present(engine.graph(has_sync), -1)?;
                        is_subtracted = true;
                    }
                    _ => query.set_latest(None),
                }
                suspended.push(Suspended { id, pending: engine.disconnect(query), is_subtracted, needs_planning });
                Ok(())
            });
        }
        self.stop_failed();
        suspended
    }

    pub(super) fn restart(&mut self, Suspended { id, pending, is_subtracted, needs_planning }: Suspended) {
        self.with_query(id, |engine, query| {
            if needs_planning {
                query.program = engine.plan(&query.program.definition, query.program.parameters.clone())?;
            }
            let is_logged = engine.outbox.progress_log.is_some() && query.is_named() && !query.is_rstream();
            let pending = pending.filter(|_| !query.is_rstream()).unwrap_or_else(|| PendingChanges::cleared(is_logged));
            engine.connect(query, pending, is_subtracted)?;
            engine.outbox.touched.insert(id);
            query.body.mark_changed();
            if query.program.period.is_none() { engine.drain_sink(query, true) } else { Ok(()) }
        });
    }
}
