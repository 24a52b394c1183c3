//! Reports on the queries, and gives the messages that are kept of them.

use std::sync::Arc;

use stardb_query::results::{Message, QueryReport};
use stardb_storage::ObjectId;
use stardb_types::Result;
use stardb_types::value::Interval;

use super::Engine;
use super::running::{Body, RunningQuery};
use crate::program::Strategy;

impl Engine {
    /// A query's share of the synopses and panes, and what it holds alone.
    pub(super) fn state_bytes(&self, standing: &RunningQuery) -> usize {
        let program = &standing.program;
        let own = match (&standing.body, &program.strategy) {
            (Body::Panes(member, _), Strategy::Panes(indexed)) => {
                program.period.map_or(0, |length| self.periods[&length].panes[&indexed.stream.id].bytes(*member))
            }
            (Body::Operators(sink), _) => {
                sink.bytes()
                    + if program.period.is_some() { &self.periodic } else { &self.stepwise }.bytes(&sink.attachment)
            }
            _ => standing
                .latest
                .iter()
                .flatten()
                .flat_map(|answer| &answer.batches)
                .map(|batch| batch.get_array_memory_size())
                .sum(),
        };
        own + standing.published.as_ref().map_or(0, |published| published.rows.rows.bytes())
    }

    /// How a named query is doing.
    pub(super) fn report(&mut self, id: ObjectId) -> Option<QueryReport> {
        let mut report = None;
        self.with_query(id, |engine, standing| {
            engine.count_refreshes(standing);
            let (error, method) = match &standing.body {
                Body::Operators(sink) => (sink.failure().cloned(), "operators"),
                Body::Panes(..) => (engine.pane_error(standing), "panes"),
                Body::Reevaluated(_) => (engine.latest(standing).err(), "re-evaluation"),
                Body::Stopped => (engine.latest(standing).err(), "stopped"),
            };
            let (instant, lag) = match standing.program.period {
                Some(_)
                    if let Body::Reevaluated(state) = &standing.body
                        && let Some(running) = state.running_instant() =>
                {
                    (standing.instant, standing.lag.max(engine.outbox.host.now() - running))
                }
                Some(_) => (standing.instant, standing.lag),
                None => (engine.time, engine.lag),
            };
            let (accuracy, constraints) = match &standing.body {
                Body::Operators(sink) => {
                    (sink.accuracy(), engine.graph(standing.program.period.is_some()).constraints(&sink.attachment))
                }
                _ => Default::default(),
            };
            let (seq, state_bytes, method) = (standing.seq, engine.state_bytes(standing), method.to_owned());
            report = standing.is_named().then_some(QueryReport {
                id,
                seq,
                instant,
                lag,
                state_bytes,
                method,
                error,
                runs_apart: false,
                accuracy,
                constraints,
            });
            Ok(())
        });
        report
    }

    pub fn reports(&mut self) -> Vec<QueryReport> {
        let mut reports: Vec<_> = self.reports_apart().collect();
        reports.extend(Vec::from_iter(self.names.values().copied()).into_iter().filter_map(|id| self.report(id)));
        reports.sort_unstable_by_key(|report| report.id);
        reports
    }

    /// What EXPLAIN ANALYZE shows of a named query.
    pub fn profile(&mut self, id: ObjectId) -> Option<Result<Vec<String>>> {
        self.catch_up_periodic();
        let QueryReport { method, lag, state_bytes, accuracy, .. } = self.report(id)?;
        let (standing, lag) = (&self.queries.all[&id], Interval::of_elapsed(lag));
        let mut lines = vec![
            format!(
                "Continuous query {}: {method}, lag={lag}, state={state_bytes} bytes",
                standing.program.definition.name
            ),
            format!("  {}", self.describe_load()),
        ];
        lines.extend(accuracy.map(|accuracy| format!("  Approximate, by {accuracy}")));
        let Body::Operators(sink) = &standing.body else { return Some(Ok(lines)) };
        let graph = if standing.program.period.is_some() { &self.periodic } else { &self.stepwise };
        Some(graph.describe(sink.attachment.root, 1, &mut lines).map(|()| lines))
    }

    /// Builds the result only if that can fail, and does not keep it.
    fn pane_error(&mut self, standing: &mut RunningQuery) -> Option<stardb_types::Error> {
        let can_fail = matches!(&standing.program.strategy, Strategy::Panes(indexed) if indexed.can_fail());
        let was_built = standing.latest.is_some();
        let error = (was_built || can_fail).then(|| self.latest(standing).err()).flatten();
        if !was_built {
            standing.set_latest(None);
        }
        error
    }

    /// The messages that are kept of some queries, from a `seq` on. An Rstream has its latest.
    pub fn messages(&mut self, queries: &[ObjectId], first: u64) -> Vec<(ObjectId, Arc<Message>)> {
        let mut found = Vec::new();
        for id in queries {
            self.with_query(*id, |engine, standing| {
                let limits = standing.program.definition.limits;
                standing.history.trim(engine.time.saturating_sub(limits.history), limits.history_size);
                engine.count_refreshes(standing);
                let kept = &standing.history.messages;
                found.extend(
                    kept.range(kept.partition_point(|message| message.seq < first)..)
                        .map(|message| (*id, message.clone())),
                );
                if standing.sends_results() && standing.seq >= first.max(1) {
                    let latest = engine.latest(standing);
                    found.push((*id, Arc::new(standing.message(latest))));
                }
                Ok(())
            });
        }
        found
    }
}
