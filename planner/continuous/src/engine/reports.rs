//! Reports on the queries, and gives the messages that are kept of them.

use std::sync::Arc;

use stardb_query::results::{Message, QueryReport};
use stardb_storage::ObjectId;
use stardb_types::Result;
use stardb_types::value::Interval;

use super::Engine;
use super::running::{QueryBody, RunningQuery};
use crate::program::Strategy;

impl Engine {
    /// A query's share of the synopses and panes, plus the state that it alone holds.
    pub(super) fn state_bytes(&self, query: &RunningQuery) -> usize {
        let program = &query.program;
        let bytes = match (&query.body, &program.strategy) {
            (QueryBody::Panes(handle, _), Strategy::Panes(indexed)) => {
                program.period.map_or(0, |length| self.periods[&length].panes[&indexed.stream.id].bytes(*handle))
            }
            (QueryBody::Operators(sink), _) => sink.bytes() + self.graph_of(query).bytes(&sink.attachment),
            _ => query
                .latest
                .iter()
                .flatten()
                .flat_map(|result| &result.batches)
                .map(|batch| batch.get_array_memory_size())
                .sum(),
        };
        bytes
            + query.event_clock.as_ref().map_or(0, |own| own.bytes())
            + query.published.as_ref().map_or(0, |published| published.rows.rows.bytes())
    }

    /// How a named query is doing.
    pub(super) fn report(&mut self, id: ObjectId) -> Option<QueryReport> {
        let mut report = None;
        self.with_query(id, |engine, query| {
            engine.count_refreshes(query);
            let (error, method) = match &query.body {
                QueryBody::Operators(sink) => (sink.failure().cloned(), "operators"),
                QueryBody::Panes(..) => (engine.pane_error(query), "panes"),
                QueryBody::Reevaluated(_) if query.latest.is_none() && query.event_clock.is_some() => {
                    (None, "re-evaluation")
                }
                QueryBody::Reevaluated(_) => (engine.latest(query).err(), "re-evaluation"),
                QueryBody::Stopped => (engine.latest(query).err(), "stopped"),
            };
            let (instant, lag) = match query.program.period {
                Some(_)
                    if let QueryBody::Reevaluated(state) = &query.body
                        && let Some(running) = state.running_instant() =>
                {
                    (query.instant, query.lag.max(engine.outbox.host.now() - running))
                }
                Some(_) => (query.instant, query.lag),
                None if let Some(own) = &query.event_clock => {
                    (own.timing.instant_at(own.time), engine.lag + (engine.time - own.clock()).max(0))
                }
                None => (engine.time, engine.lag),
            };
            let (accuracy, constraints) = match &query.body {
                QueryBody::Operators(sink) => (sink.accuracy(), engine.graph_of(query).constraints(&sink.attachment)),
                _ => Default::default(),
            };
            let definition = &query.program.definition;
            let unstored = || engine.outbox.host.targets().failure_of(ObjectId::of_name(&definition.name));
            let error = error.or_else(|| definition.target().and_then(|_| unstored()));
            let late_rows = definition.lateness().and(query.event_clock.as_ref()).map(|own| own.late_rows);
            let seq = query.seq;
            let state_bytes = engine.state_bytes(query);
            let method = method.to_owned();
            report = query.is_named().then_some(QueryReport {
                id,
                seq,
                instant,
                lag,
                state_bytes,
                method,
                error,
                runs_apart: false,
                is_dormant: false,
                node: None,
                late_rows,
                accuracy,
                constraints,
            });
            Ok(())
        });
        report
    }

    /// The reports of the named queries that are not dormant.
    pub fn running_reports(&mut self) -> Vec<QueryReport> {
        let mut reports: Vec<_> = self.lane_reports().collect();
        reports.extend(Vec::from_iter(self.names.values().copied()).into_iter().filter_map(|id| self.report(id)));
        reports
    }

    /// The reports of some named queries or of all, oldest query first.
    pub fn reports(&mut self, queries: Option<&[ObjectId]>) -> Vec<QueryReport> {
        let mut reports = Vec::new();
        match queries {
            Some(queries) => {
                reports.extend(self.lane_reports().filter(|report| queries.contains(&report.id)));
                reports.extend(queries.iter().filter_map(|id| self.report(*id).or_else(|| self.dormant_report(*id))));
            }
            None => {
                reports = self.running_reports();
                reports.extend(self.dormant.ids().filter_map(|id| self.dormant_report(id)));
            }
        }
        reports.sort_unstable_by_key(|report| report.id);
        reports
    }

    /// What EXPLAIN ANALYZE shows of a named query.
    pub fn profile(&mut self, id: ObjectId) -> Option<Result<Vec<String>>> {
        if let Some(QueryReport { method, .. }) = self.dormant_report(id) {
            return Some(Ok(vec![format!(
                "Continuous query {}: {method}, dormant",
                self.snapshot.with_id(id)?.name()
            )]));
        }
        self.catch_up_periodic();
        let QueryReport { method, lag, state_bytes, accuracy, .. } = self.report(id)?;
        let query = &self.queries.all[&id];
        let lag = Interval::of_elapsed(lag);
        let mut lines = vec![
            format!(
                "Continuous query {}: {method}, lag={lag}, state={state_bytes} bytes",
                query.program.definition.name
            ),
            format!("  {}", self.describe_load()),
        ];
        lines.extend(accuracy.map(|accuracy| format!("  Approximate, by {accuracy}")));
        let QueryBody::Operators(sink) = &query.body else { return Some(Ok(lines)) };
        Some(self.graph_of(query).describe(sink.attachment.root, 1, &mut lines).map(|()| lines))
    }

    /// The error of a query on panes, if any. Builds the result only if that can fail, and does not keep it.
    fn pane_error(&mut self, query: &mut RunningQuery) -> Option<stardb_types::Error> {
        let can_fail = matches!(&query.program.strategy, Strategy::Panes(indexed) if indexed.can_fail());
        let was_built = query.latest.is_some();
        let error = (was_built || can_fail).then(|| self.latest(query).err()).flatten();
        if !was_built {
            query.set_latest(None);
        }
        error
    }

    /// The retained messages of some queries, from the `seq` `first` on. An Rstream has only its latest.
    pub fn messages(&mut self, queries: &[ObjectId], first: u64) -> Vec<(ObjectId, Arc<Message>)> {
        let mut found = Vec::new();
        for id in queries {
            self.with_query(*id, |engine, query| {
                let limits = query.program.definition.limits;
                query.history.trim(engine.time.saturating_sub(limits.history), limits.history_size);
                engine.count_refreshes(query);
                let kept = &query.history.messages;
                found.extend(
                    kept.range(kept.partition_point(|message| message.seq < first)..)
                        .map(|message| (*id, message.clone())),
                );
                if !query.program.keeps_messages() && query.seq >= first.max(1) {
                    let latest = engine.latest(query);
                    found.push((*id, Arc::new(query.message(latest))));
                }
                Ok(())
            });
        }
        found
    }
}
