//! The instants of the queries with SYNC, and reading any query's result.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use stardb_query::results::QueryResult;
use stardb_storage::{Micros, ObjectId};
use stardb_syntax::StreamOperator;
use stardb_types::{Error, Result};

use super::Engine;
use super::running::{Body, Published, RunningQuery};
use crate::Program;
use crate::delta::{Bag, Changes, Delta, RowCodec, RowError};
use crate::graph::{guarded, stream_in};
use crate::operators::Lifetime;
use crate::panes::Panes;
use crate::program::Strategy;
use crate::program::sink::{self, Content, Pace, PendingChanges};

/// The queries that refresh with one period.
#[derive(Default)]
pub(super) struct Period {
    pub instant: Micros,
    lag: Micros,
    /// How many refreshes there have been.
    pub count: u64,
    /// The most that a named query on panes has a `seq` above that count.
    pub lead: u64,
    pub members: usize,
    /// The queries that each refresh attends to. One on panes is among them only if something reads it,
    /// since its `seq` follows from the count and its message is built when somebody wants it.
    pub attended: BTreeSet<ObjectId>,
    pub panes: HashMap<ObjectId, Panes>,
}

impl Period {
    pub fn starting(instant: Micros) -> Self {
        Self { instant, ..Self::default() }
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
        let (mut attended, mut overflowed) = (BTreeSet::new(), Vec::new());
        for (_, period) in self.periods.iter_mut().filter(|(length, _)| lengths.contains(length)) {
            for (id, panes) in &mut period.panes {
                overflowed.extend(
                    stream_in(&self.snapshot, *id).into_iter().flat_map(|stream| panes.refresh(stream, self.time)),
                );
            }
            (period.instant, period.count, period.lag) =
                (self.time, period.count + 1, self.outbox.host.now() - self.time);
            if !period.panes.is_empty() {
                self.outbox.highest_seq = self.outbox.highest_seq.max(period.lead + period.count);
            }
            attended.extend(&period.attended);
        }
        if self.periods.iter().any(|(length, period)| lengths.contains(length) && !period.panes.is_empty()) {
            self.outbox.host.for_each_channel(&mut |channel| attended.extend(self.names.get(channel)));
        }
        for (id, error) in overflowed {
            self.with_query(ObjectId(id), |engine, standing| {
                engine.count_refreshes(standing);
                standing.set_latest(Some(Err(error.into())));
                Ok(())
            });
        }
        for id in attended {
            if self
                .queries
                .all
                .get(&id)
                .and_then(|standing| standing.program.period)
                .is_some_and(|length| lengths.contains(&length))
            {
                let start = std::time::Instant::now();
                self.with_query(id, Self::refresh_one);
                self.load.note_sending(id, start.elapsed());
                self.stop_failed();
            }
        }
        let outcome = self
            .periodic
            .end_nows(|lifetime| matches!(lifetime, Lifetime::Period(length) if lengths.contains(&length)));
        self.hold(outcome);
    }

    fn refresh_one(&mut self, standing: &mut RunningQuery) -> Result<()> {
        match standing.body {
            Body::Stopped => return Ok(()),
            Body::Reevaluated(_) => return self.reevaluate(standing, self.time),
            Body::Panes(..) => self.count_refreshes(standing),
            Body::Operators(_) => {
                self.drain_sink(standing, true)?;
                standing.seq += u64::from(standing.sends_results());
                (standing.instant, standing.refreshed) = (self.time, self.snapshot.commit);
                standing.lag = self.outbox.host.now() - self.time;
            }
        }
        let is_new = !matches!(standing.latest, Some(Ok(_)));
        self.announce(standing, is_new)
    }

    /// Brings the `seq`, the instant and the result of a query on panes up to its period's.
    pub(super) fn count_refreshes(&self, standing: &mut RunningQuery) {
        let (Body::Panes(member, seen), Strategy::Panes(indexed)) = (&mut standing.body, &standing.program.strategy)
        else {
            return;
        };
        let Some(period) = standing.program.period.and_then(|length| self.periods.get(&length)) else { return };
        if period.count > standing.counted {
            standing.seq += period.count - std::mem::replace(&mut standing.counted, period.count);
            (standing.instant, standing.lag) = (period.instant, period.lag);
            let changed = period.panes[&indexed.stream.id].changed(*member);
            if std::mem::replace(seen, changed) != changed {
                standing.set_latest(None);
            }
        }
    }

    /// Passes on the whole result of a query's latest instant, whose `seq` it has already.
    pub(super) fn announce(&mut self, standing: &mut RunningQuery, is_new: bool) -> Result<()> {
        if is_new && standing.published.is_some() {
            self.compare(standing)?;
        }
        if standing.sends_results() {
            let content = match standing.is_heard(&*self.outbox.host) {
                true => self.latest(standing).map_or_else(Content::Error, Content::Rows),
                false => Content::Unheard,
            };
            self.outbox.repeat(standing, content);
        }
        Ok(())
    }

    /// Starts to compare a query's results with the one that it has now.
    pub(super) fn start_publishing(&mut self, standing: &mut RunningQuery) -> Result<()> {
        if standing.published.is_none() {
            let rows = PendingChanges::new(
                self.outbox.journal.as_ref().filter(|_| standing.is_named()).map(|_| Vec::new()).as_ref(),
            );
            standing.published = Some(Box::new(Published { rows, error: None }));
            self.difference(standing)?;
            if let Some(period) = self.period_of(&standing.program) {
                period.attended.insert(standing.program.definition.id);
            }
        }
        Ok(())
    }

    /// Publishes the latest result, and gives how it differs from the one before.
    fn difference(&mut self, standing: &mut RunningQuery) -> Result<(Delta, Vec<RowError>)> {
        let (latest, codec, mut change) = (self.latest(standing), codec_of(&standing.program)?, Bag::default());
        let Some(published) = &mut standing.published else { return Ok(Default::default()) };
        if let Ok(answer) = &latest {
            change.add_delta(&sink::rows_of(answer)?, &codec)?;
            published.rows.rows.iter().for_each(|(row, count)| _ = change.add(row, -count));
            change.iter().for_each(|(row, count)| published.rows.add(row, count));
        }
        let errors = [(std::mem::replace(&mut published.error, latest.err()), -1), (published.error.clone(), 1)];
        let is_same = errors[0].0.as_ref().map(|error| error.code) == errors[1].0.as_ref().map(|error| error.code);
        let faults = errors
            .into_iter()
            .filter(|_| !is_same)
            .filter_map(|(error, count)| Some(RowError { step: 0, error: error?, count }));
        self.outbox.touched.insert(standing.program.definition.id);
        Ok((Changes::of(change.iter()).finish(&codec)?, faults.collect()))
    }

    /// Passes the change in a query's result to its readers, and to its listeners if nothing else does.
    pub(super) fn compare(&mut self, standing: &mut RunningQuery) -> Result<()> {
        let (delta, faults) = self.difference(standing)?;
        if matches!(standing.body, Body::Reevaluated(_)) && !standing.sends_results() {
            let sign = if standing.program.operator == StreamOperator::Istream { 1 } else { -1 };
            let copies = (0..)
                .zip(&delta.counts)
                .flat_map(|(row, count)| std::iter::repeat_n(row, (sign * count).max(0) as usize));
            let rows = delta.reordered(copies.collect())?;
            let answer = standing.program.answer(vec![standing.program.batch(rows.columns.clone(), rows.len())?]);
            let errors = faults.iter().filter(|fault| fault.count > 0).map(|fault| Content::Error(fault.error.clone()));
            for content in errors.chain((!rows.is_empty()).then_some(Content::Rows(answer))) {
                self.outbox.emit(standing, standing.instant, content);
            }
        }
        if delta.is_empty() && faults.is_empty() {
            return Ok(());
        }
        let id = standing.program.definition.id;
        self.catch_up_periodic();
        let outcome = self.periodic.follow_result(id, &delta, faults.clone());
        self.hold(outcome);
        let outcome = self.stepwise.follow_result(id, &delta, faults);
        self.queries.absorb(outcome, Pace::Commit(self.time), (&*self.outbox.host, &self.watchdog));
        self.end_commit();
        Ok(())
    }

    /// The rows that the readers of a query start from, and its error.
    pub(super) fn published_by(&self, id: ObjectId) -> Result<(Delta, Option<Error>)> {
        let standing =
            self.queries.all.get(&id).ok_or_else(|| Error::internal("a query that is read is not running"))?;
        let published =
            standing.published.as_ref().ok_or_else(|| Error::internal("a query that is read does not publish"))?;
        Ok((Changes::of(published.rows.rows.iter()).finish(&codec_of(&standing.program)?)?, published.error.clone()))
    }

    /// A query's result as of its latest instant.
    pub(super) fn latest(&mut self, standing: &mut RunningQuery) -> Result<Arc<QueryResult>> {
        self.count_refreshes(standing);
        if let Some(latest) = &standing.latest {
            return latest.clone();
        }
        let program = &standing.program;
        let latest = guarded(|| match (&mut standing.body, &program.strategy) {
            (Body::Panes(member, _), Strategy::Panes(indexed)) => {
                let panes = &self.periods[&program.period.unwrap_or_default()].panes[&indexed.stream.id];
                indexed.answer(panes.result(*member)?, program)
            }
            (Body::Operators(sink), _) => {
                sink.failure().map_or(Ok(()), |error| Err(error.clone()))?;
                sink.keep_result(self.graph(program.period.is_some()))?;
                sink.published()
            }
            _ => Err(stardb_types::Code::ObjectNotInPrerequisiteState.error("the query has no result yet")),
        });
        standing.latest.insert(latest).clone()
    }

    /// A query's result as of its latest instant, unless the query is not running.
    pub fn answer(&mut self, id: ObjectId) -> Option<Result<Arc<QueryResult>>> {
        let mut answer = None;
        self.with_query(id, |engine, standing| {
            answer = Some(engine.latest(standing));
            Ok(())
        });
        answer
    }
}
