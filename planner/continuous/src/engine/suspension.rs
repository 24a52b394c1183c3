//! Suspends and restarts queries across a commit that truncates a stream, deletes its rows, changes its options or changes
//! a table that is part of their plans, and across a step back of the clock.

use foldhash::HashSet;
use stardb_query::scan::TimeWindow;
use stardb_storage::{Change, Commit, Micros, ObjectId};

use super::running::{QueryBody, RunningQuery};
use super::{Engine, new_graphs};
use crate::graph::stream_in;
use crate::program::Strategy;
use crate::program::sink::PendingChanges;
use crate::spec::{Operation, OperatorPlan};
use stardb_storage::{Column, Snapshot, Stream};
use stardb_types::Result;
use std::collections::HashMap;
use std::sync::Arc;

/// A query that has been disconnected, to start again from a later snapshot.
pub(super) struct Suspended {
    id: ObjectId,
    pending: Option<PendingChanges>,
    /// Whether the query's whole result has been subtracted from `pending`.
    is_subtracted: bool,
    /// The rows that the commit has added to the query's sole stream, if only those that it has deleted have been subtracted.
    added: Option<Arc<Stream>>,
    needs_planning: bool,
}

/// The rows that a commit has deleted from a stream, and those that it has added.
#[derive(Clone)]
struct Correction {
    deleted: Vec<Arc<Stream>>,
    added: Arc<Stream>,
}

impl Correction {
    /// `None` if the commit has changed anything else.
    fn of(commit: &Commit, before: &Snapshot, id: ObjectId) -> Result<Option<Self>> {
        let mut deleted = Vec::new();
        for change in commit.changes() {
            match change {
                Change::DeleteRows { id: own, rows, .. } if *own == id => {
                    deleted.push(Arc::new(stream_in(before, id)?.only(rows)?))
                }
                Change::DeleteRows { .. } => {}
                _ => return Ok(None),
            }
        }
        let added = commit.appended().filter(|(own, _)| *own == id).map(|(_, segment)| segment.clone());
        Ok(Some(Self { deleted, added: Arc::new(stream_in(&commit.snapshot, id)?.with_rows(&Vec::from_iter(added))) }))
    }
}

/// The keys of a streaming plan's states that a commit has deleted rows of. `None` stands for all.
fn corrected_keys(plan: &OperatorPlan, commit: &Commit, before: &Snapshot) -> Result<Option<HashSet<Vec<u8>>>> {
    let Some((id, _)) = plan.streams().next() else { return Ok(None) };
    let mut keys = HashSet::default();
    for change in commit.changes() {
        match change {
            Change::Truncate { id: own, .. } | Change::CutOff { id: own, .. } if *own == id => return Ok(None),
            Change::DeleteRows { id: own, rows, .. } if *own == id => {
                let Some(own) = plan.state_keys_of(&stream_in(before, id)?.only(rows)?)? else { return Ok(None) };
                keys.extend(own);
            }
            _ => {}
        }
    }
    Ok(Some(keys))
}

/// The positions of the columns that an alteration drops.
pub(super) fn drops_column(from: &[Column], to: &[Column]) -> impl Iterator<Item = usize> {
    (0..from.len()).filter(|position| to[*position].is_dropped && !from[*position].is_dropped)
}

impl Engine {
    /// Suspends the queries for which a commit does more to a stream than append to it.
    pub(super) fn suspend_for(&mut self, commit: &Commit) -> Vec<Suspended> {
        // Each stream, the latest time among the rows that it loses, and whether plans for it change.
        let disruptions = commit.changes().filter_map(|change| match change {
            Change::Truncate { id, .. } => Some((*id, Micros::MAX, false)),
            Change::HideBefore { id, .. } | Change::CutOff { id, .. } => Some((*id, Micros::MAX, false)),
            Change::DeleteArrivals { id, rows, .. } => Some((*id, rows.latest, false)),
            Change::DeleteRows { id, rows, .. } => Some((*id, *rows.times.end(), false)),
            // The synopses hold whole rows of a table.
            Change::AlterTable { from, to } if drops_column(&from.columns, &to.columns).next().is_some() => {
                Some((from.id, Micros::MAX, false))
            }
            Change::AlterStream { from, to }
                if (from.retention, &from.stop_words) != (to.retention, &to.stop_words) =>
            {
                Some((from.id, Micros::MAX, true))
            }
            _ => None,
        });
        let disruptions: Vec<_> = disruptions.filter(|(id, ..)| self.snapshot.with_id(*id).is_some()).collect();
        let is_watched = |id: &ObjectId| {
            self.looked_up.contains_key(id) || !self.in_event_time.is_empty() && self.snapshot.stream(*id).is_none()
        };
        let tables: Vec<_> = commit.touched().filter(is_watched).collect();
        let mut suspended = self.suspend_streaming(commit, &disruptions, &tables);
        let has_lookup = tables.iter().any(|table| self.looked_up.contains_key(table));
        if disruptions.is_empty() && !has_lookup {
            return suspended;
        }
        self.catch_up_periodic();
        let needs_planning = has_lookup || disruptions.iter().any(|(.., changes_plans)| *changes_plans);
        let only_loses = !needs_planning
            && commit.touched().all(|id| disruptions.iter().any(|(stream, ..)| *stream == id))
            && commit.appended().next().is_none();
        let is_hit = |(stream, time_window): (ObjectId, TimeWindow)| {
            disruptions.iter().any(|(id, latest, _)| *id == stream && latest >= time_window.at(self.time).start())
        };
        let is_affected = |query: &RunningQuery| {
            match (&query.body, &query.program.strategy) {
            (QueryBody::Reevaluated(_), _) => false,
            (QueryBody::Stopped, _) if self.outbox.failure.is_some() || !query.is_named() => false,
            _ if query.program.is_streaming() => false,
            _ if query.program.lookups.iter().any(|table| tables.contains(table)) => true,
            (_, Strategy::Operators(plan))
                if query.event_clock.is_some() && plan.spec.streams().any(|(id, _)| is_hit((id, TimeWindow::default()))) => true,
            (_, Strategy::Panes(indexed)) => is_hit((indexed.stream.id, indexed.time_window)),
            (_, Strategy::Operators(plan)) => plan.spec.streams().any(is_hit) || plan.spec.parts().iter().any(|part| {
                matches!(&part.operation, Operation::Table(table, _) if disruptions.iter().any(|(id, ..)| *id == table.id))
            }),
            _ => false,
        }
        };
        let affected = self.queries.all.iter().filter(|(_, query)| is_affected(query)).map(|(id, _)| *id);
        // Only what a DELETE has taken is known row by row.
        let commit = Some(commit).filter(|_| !has_lookup);
        suspended.extend(self.suspend(affected.collect(), commit, only_loses, needs_planning));
        suspended
    }

    /// Suspends the streaming queries whose tables change, which go on from their states, and those whose rows are
    /// corrected, which rebuild them. Neither sends anything of rows whose instants have passed.
    fn suspend_streaming(
        &mut self,
        commit: &Commit,
        disruptions: &[(ObjectId, Micros, bool)],
        tables: &[ObjectId],
    ) -> Vec<Suspended> {
        let mut suspended = Vec::new();
        if disruptions.is_empty() && tables.is_empty() {
            return suspended;
        }
        for id in Vec::from_iter(self.in_event_time.iter().copied()) {
            self.with_query(id, |engine, query| {
                let is_stopped = matches!(query.body, QueryBody::Stopped);
                let may_run = !is_stopped || query.is_named() && engine.outbox.failure.is_none();
                let (Some(own), Some(plan)) = (&mut query.event_clock, query.program.incremental_plan()) else {
                    return Ok(());
                };
                let reads = |id: ObjectId| {
                    query.program.lookups.contains(&id)
                        || plan.spec.parts().iter().any(|part| part.operation.source() == Some(id))
                };
                let is_corrected = commit.changes().any(|change| match change {
                    Change::Truncate { id, .. } => own.timing.windows.iter().any(|(stream, _)| stream == id),
                    Change::CutOff { id, rows, .. } => rows.is_of_all_rows() && reads(*id),
                    Change::DeleteRows { id, rows, .. } => reads(*id) && *rows.times.start() <= own.time,
                    _ => false,
                });
                let changes_plan = disruptions.iter().any(|(id, _, changes_plans)| {
                    reads(*id) && (*changes_plans || engine.snapshot.stream(*id).is_none())
                }) || tables.iter().any(|table| reads(*table));
                if !own.timing.is_streaming || !may_run || !is_corrected && (is_stopped || !changes_plan) {
                    return Ok(());
                }
                match &query.body {
                    QueryBody::Operators(sink) if !is_corrected => own.save_states(&sink.attachment)?,
                    QueryBody::Operators(sink) => match corrected_keys(&plan.spec, commit, &engine.snapshot)? {
                        Some(keys) => own.discard_states_of(&keys, &sink.attachment)?,
                        None => own.discard_states(),
                    },
                    _ => own.discard_states(),
                }
                engine.outbox.is_urgent = true;
                query.set_latest(None);
                let pending = engine.disconnect(query);
                suspended.push(Suspended { id, pending, is_subtracted: false, added: None, needs_planning: true });
                Ok(())
            });
        }
        suspended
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
        let suspended = self.suspend(running.map(|(id, _)| *id).collect(), None, false, false);
        self.time = time;
        [self.stepwise, self.periodic] = new_graphs(&self.snapshot, time, &self.watchdog);
        self.periods.iter_mut().for_each(|(length, period)| period.instant = time - time.rem_euclid(*length));
        self.queries.all.values_mut().for_each(|query| query.instant = query.instant.min(time));
        self.queries.all.values_mut().filter_map(|query| query.event_clock.as_mut()).for_each(|own| own.rewind(time));
        self.load.forget_delays();
        suspended.into_iter().for_each(|suspended| self.restart(suspended));
        self.outbox.is_urgent = true;
        self.stop_failed();
    }

    fn suspend(
        &mut self,
        mut affected: Vec<ObjectId>,
        commit: Option<&Commit>,
        only_loses: bool,
        needs_planning: bool,
    ) -> Vec<Suspended> {
        affected.sort_unstable();
        let mut suspended = Vec::new();
        let mut corrections = HashMap::new();
        for id in affected {
            self.with_query(id, |engine, query| {
                let has_sync = query.program.is_periodic();
                let mut is_subtracted = false;
                let mut added = None;
                match (query.is_rstream(), &mut query.body) {
                    _ if query.program.is_streaming() => query.set_latest(None),
                    // Build the result now, since it stays valid until the query's next refresh.
                    (true, _) if has_sync => _ = engine.latest(query),
                    (false, QueryBody::Operators(sink)) if !(only_loses && sink.ignores_losses()) => {
                        let sole = query.program.incremental_plan().and_then(|plan| plan.spec.sole_stream());
                        let correction =
                            commit.zip(sole).filter(|_| sink.failure().is_none()).map(|(commit, stream)| {
                                corrections
                                    .entry(stream)
                                    .or_insert_with(|| Correction::of(commit, &engine.snapshot, stream))
                                    .clone()
                            });
                        match correction.transpose()?.flatten() {
                            Some(correction) => {
                                correction.deleted.iter().try_for_each(|rows| {
                                    sink.add_result_of(rows, engine.graph(&query.program, &mut query.event_clock), -1)
                                })?;
                                added = Some(correction.added);
                            }
                            None => {
                                sink.add_present(engine.graph(&query.program, &mut query.event_clock), -1)?;
                                is_subtracted = true;
                            }
                        }
                    }
                    (false, QueryBody::Operators(_)) if has_sync => _ = engine.latest(query),
                    _ => query.set_latest(None),
                }
                suspended.push(Suspended {
                    id,
                    pending: engine.disconnect(query),
                    is_subtracted,
                    added,
                    needs_planning,
                });
                Ok(())
            });
        }
        self.stop_failed();
        suspended
    }

    pub(super) fn restart(&mut self, Suspended { id, pending, is_subtracted, added, needs_planning }: Suspended) {
        let mut is_planned = !needs_planning;
        if needs_planning {
            self.with_query(id, |engine, query| {
                let is_replay = query.program.timing.as_ref().is_some_and(|timing| timing.is_replay());
                query.program = engine.plan_like(&query.program, is_replay)?;
                is_planned = true;
                Ok(())
            });
        }
        if is_planned {
            self.reconnect(id, pending, is_subtracted, added);
        }
    }

    /// Connects a query again, and sends what has changed for it. The arguments are as in [`Suspended`].
    pub(super) fn reconnect(
        &mut self,
        id: ObjectId,
        pending: Option<PendingChanges>,
        is_subtracted: bool,
        added: Option<Arc<Stream>>,
    ) {
        self.with_query(id, |engine, query| {
            let is_logged = engine.outbox.progress_log.is_some() && query.is_named() && !query.is_rstream();
            let pending = pending.filter(|_| !query.is_rstream()).unwrap_or_else(|| PendingChanges::cleared(is_logged));
            engine.connect(query, pending, is_subtracted)?;
            if let (Some(added), QueryBody::Operators(sink)) = (added, &mut query.body) {
                sink.forget_failure();
                sink.add_result_of(&added, engine.graph(&query.program, &mut query.event_clock), 1)?;
            }
            engine.outbox.touched.insert(id);
            query.body.mark_changed();
            if query.program.is_periodic() { Ok(()) } else { engine.drain_sink(query, true) }
        });
    }
}
