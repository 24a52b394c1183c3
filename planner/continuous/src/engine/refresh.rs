//! The instants of the queries with SYNC, and reading any query's result.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use stardb_query::results::QueryResult;
use stardb_storage::{Micros, ObjectId};
use stardb_syntax::StreamOperator;
use stardb_types::{Error, Result};

use super::Engine;
use super::dormant::DormantPeriod;
use super::running::{Published, QueryBody, RunningQuery};
use crate::Program;
use crate::delta::{Bag, Changes, Delta, RowCodec, RowError};
use crate::graph::{catch_panics, stream_in};
use crate::operators::NowLifetime;
use crate::panes::Panes;
use crate::program::Strategy;
use crate::program::sink::{self, MessageContent, Pace, PendingChanges};

/// The queries that refresh with one period.
#[derive(Default)]
pub(super) struct Period {
    pub instant: Micros,
    pub lag: Micros,
    /// How many refreshes there have been.
    pub count: u64,
    /// The most by which the `seq` of a named query that is on panes or dormant exceeds `count`.
    pub max_seq_lead: u64,
    pub query_count: usize,
    /// The queries that each refresh visits. A query on panes is among them only if something reads it, since its `seq`
    /// follows from `count` and its message is built on demand.
    pub visited: BTreeSet<ObjectId>,
    pub panes: HashMap<ObjectId, Panes>,
    pub dormant: DormantPeriod,
}

impl Period {
    /// A period whose latest instant is the last that is not after `now`.
    pub fn before(now: Micros, length: Micros) -> Self {
        Self { instant: now - now.rem_euclid(length), ..Self::default() }
    }
}

pub(super) fn codec_of(program: &Program) -> Result<RowCodec> {
    RowCodec::new(&program.columns.iter().map(|column| column.data_type.clone()).collect::<Vec<_>>())
}

impl Engine {
    /// Refreshes the queries of some periods at the present instant, each after those that it reads.
    pub(super) fn refresh(&mut self, lengths: &[Micros]) {
        self.catch_up_periodic();
        self.stop_failed();
        let mut visited = BTreeSet::new();
        let mut overflowed = Vec::new();
        for (_, period) in self.periods.iter_mut().filter(|(length, _)| lengths.contains(length)) {
            for (id, panes) in &mut period.panes {
                overflowed.extend(
                    stream_in(&self.snapshot, *id).into_iter().flat_map(|stream| panes.refresh(stream, self.time)),
                );
            }
            period.instant = self.time;
            period.count += 1;
            period.lag = self.outbox.host.now() - self.time;
            if !period.panes.is_empty() || period.dormant.query_count > 0 {
                self.outbox.highest_seq = self.outbox.highest_seq.max(period.max_seq_lead + period.count);
            }
            visited.extend(&period.visited);
        }
        if self.periods.iter().any(|(length, period)| lengths.contains(length) && !period.panes.is_empty()) {
            self.outbox.host.for_each_channel(&mut |channel| visited.extend(self.names.get(channel)));
        }
        for (id, error) in overflowed {
            self.with_query(ObjectId(id), |engine, query| {
                engine.count_refreshes(query);
                query.set_latest(Some(Err(error.into())));
                Ok(())
            });
        }
        for id in visited {
            if self
                .queries
                .all
                .get(&id)
                .and_then(|query| query.program.period)
                .is_some_and(|length| lengths.contains(&length))
            {
                let start = std::time::Instant::now();
                self.with_query(id, Self::refresh_one);
                self.load.note_sending(id, start.elapsed());
                self.stop_failed();
            }
        }
        lengths.iter().for_each(|length| self.refresh_dormant(*length));
        let round = self
            .periodic
            .end_now_windows(|lifetime| matches!(lifetime, NowLifetime::Period(length) if lengths.contains(&length)));
        self.hold_changes(round);
    }

    fn refresh_one(&mut self, query: &mut RunningQuery) -> Result<()> {
        match query.body {
            QueryBody::Stopped => return Ok(()),
            QueryBody::Reevaluated(_) => return self.reevaluate(query, self.time),
            QueryBody::Panes(..) => self.count_refreshes(query),
            QueryBody::Operators(_) => {
                self.drain_sink(query, true)?;
                query.seq += u64::from(query.is_rstream());
                query.instant = self.time;
                query.refreshed = self.snapshot.commit;
                if query.program.stamping.is_some() {
                    query.set_latest(None);
                }
                query.lag = self.outbox.host.now() - self.time;
            }
        }
        let is_new = !matches!(query.latest, Some(Ok(_)));
        self.announce(query, is_new)
    }

    /// Brings the `seq`, the instant and the result of a query on panes up to its period's.
    pub(super) fn count_refreshes(&self, query: &mut RunningQuery) {
        let (QueryBody::Panes(handle, seen), Strategy::Panes(indexed)) = (&mut query.body, &query.program.strategy)
        else {
            return;
        };
        let Some(period) = query.program.period.and_then(|length| self.periods.get(&length)) else { return };
        if period.count > query.counted {
            query.seq += period.count - query.counted;
            query.counted = period.count;
            query.instant = period.instant;
            query.lag = period.lag;
            let changed = period.panes[&indexed.stream.id].changed(*handle);
            if *seen != changed || query.program.stamping.is_some() {
                *seen = changed;
                query.set_latest(None);
            }
        }
    }

    /// Passes the result of a query's latest instant to its readers and listeners. The caller has advanced `seq`.
    pub(super) fn announce(&mut self, query: &mut RunningQuery, is_new: bool) -> Result<()> {
        if is_new && query.published.is_some() {
            self.publish_changes(query)?;
        }
        if query.is_rstream() {
            let content = match query.has_listeners(&*self.outbox.host) {
                true => self.latest(query).map_or_else(MessageContent::Error, MessageContent::Rows),
                false => MessageContent::NoListeners,
            };
            self.outbox.emit_current(query, content);
        }
        Ok(())
    }

    /// Starts to keep a query's published result, from its present one, so that later results can be compared with it.
    pub(super) fn start_publishing(&mut self, query: &mut RunningQuery) -> Result<()> {
        if query.published.is_none() {
            let rows = PendingChanges::new(
                self.outbox.progress_log.as_ref().filter(|_| query.is_named()).map(|_| Vec::new()).as_ref(),
            );
            query.published = Some(Box::new(Published { rows, error: None }));
            self.difference(query)?;
            if let Some(period) = self.period_of(&query.program) {
                period.visited.insert(query.program.definition.id);
            }
        }
        Ok(())
    }

    /// Publishes the latest result, and returns how it differs from the previous one.
    fn difference(&mut self, query: &mut RunningQuery) -> Result<(Delta, Vec<RowError>)> {
        let latest = self.latest(query);
        let codec = codec_of(&query.program)?;
        let mut change = Bag::default();
        let Some(published) = &mut query.published else { return Ok(Default::default()) };
        if let Ok(answer) = &latest {
            change.add_delta(&sink::rows_of(answer)?, &codec)?;
            published.rows.rows.iter().for_each(|(row, count)| _ = change.add(row, -count));
            change.iter().for_each(|(row, count)| published.rows.add(row, count));
        }
        let previous_error = std::mem::replace(&mut published.error, latest.err());
        let errors = [(previous_error, -1), (published.error.clone(), 1)];
        let is_same = errors[0].0.as_ref().map(|error| error.code) == errors[1].0.as_ref().map(|error| error.code);
        let row_errors = errors
            .into_iter()
            .filter(|_| !is_same)
            .filter_map(|(error, count)| Some(RowError { step: 0, error: error?, count }));
        self.outbox.touched.insert(query.program.definition.id);
        Ok((Changes::of(change.iter()).finish(&codec)?, row_errors.collect()))
    }

    /// Passes the change in a query's result to its readers, and to its listeners if it is a re-evaluated Istream or
    /// Dstream.
    pub(super) fn publish_changes(&mut self, query: &mut RunningQuery) -> Result<()> {
        let (delta, row_errors) = self.difference(query)?;
        if matches!(query.body, QueryBody::Reevaluated(_)) && !query.is_rstream() {
            let sign = if query.program.operator == StreamOperator::Istream { 1 } else { -1 };
            let copies = (0..)
                .zip(&delta.counts)
                .flat_map(|(row, count)| std::iter::repeat_n(row, (sign * count).max(0) as usize));
            let rows = delta.reordered(copies.collect())?;
            let answer = query.program.build_result(vec![query.program.batch(rows.columns.clone(), rows.len())?]);
            let errors = row_errors
                .iter()
                .filter(|row_error| row_error.count > 0)
                .map(|row_error| MessageContent::Error(row_error.error.clone()));
            for content in errors.chain((!rows.is_empty()).then_some(MessageContent::Rows(answer))) {
                self.outbox.emit(query, query.instant, content);
            }
        }
        if delta.is_empty() && row_errors.is_empty() {
            return Ok(());
        }
        let id = query.program.definition.id;
        self.catch_up_periodic();
        let round = self.periodic.follow_result(id, &delta, row_errors.clone());
        self.hold_changes(round);
        let round = self.stepwise.follow_result(id, &delta, row_errors);
        self.queries.absorb(round, Pace::Commit(self.time), (&*self.outbox.host, &self.watchdog));
        self.end_commit();
        Ok(())
    }

    /// The rows that the readers of a query start from, and its error.
    pub(super) fn published_by(&self, id: ObjectId) -> Result<(Delta, Option<Error>)> {
        let query = self.queries.all.get(&id).ok_or_else(|| Error::internal("a query that is read is not running"))?;
        let published =
            query.published.as_ref().ok_or_else(|| Error::internal("a query that is read does not publish"))?;
        Ok((Changes::of(published.rows.rows.iter()).finish(&codec_of(&query.program)?)?, published.error.clone()))
    }

    /// A query's result as of its latest instant.
    pub(super) fn latest(&mut self, query: &mut RunningQuery) -> Result<Arc<QueryResult>> {
        self.count_refreshes(query);
        if let Some(latest) = &query.latest {
            return latest.clone();
        }
        let program = &query.program;
        let latest = catch_panics(|| match (&mut query.body, &program.strategy) {
            (QueryBody::Panes(handle, _), Strategy::Panes(indexed)) => {
                let panes = &self.periods[&program.period.unwrap_or_default()].panes[&indexed.stream.id];
                program.stamped(indexed.build_result(panes.result(*handle)?, program)?, query.instant)
            }
            (body, _)
                if let Some(own) = &query.event_clock
                    && (program.is_streaming() || matches!(body, QueryBody::Reevaluated(_))) =>
            {
                self.evaluate_in_event_time(program, own, own.timing.instant_at(own.time))
            }
            (QueryBody::Operators(sink), _) => {
                if let Some(error) = sink.failure() {
                    return Err(error.clone());
                }
                sink.keep_result(self.graph(program, &mut query.event_clock))?;
                sink.published_at(query.instant)
            }
            _ => Err(stardb_types::Code::ObjectNotInPrerequisiteState.error("the query has no result yet")),
        });
        query.latest.insert(latest).clone()
    }

    /// A query's result as of its latest instant, unless the query is not running.
    pub fn answer(&mut self, id: ObjectId) -> Option<Result<Arc<QueryResult>>> {
        let mut answer = None;
        self.with_query(id, |engine, query| {
            answer = Some(engine.latest(query));
            Ok(())
        });
        answer
    }
}
