//! Turns the changes that the queries' sinks have taken into messages, on all cores if the queries are many.

use std::convert::Infallible;
use std::time::Instant;

use parking_lot::Mutex;
use stardb_functions::accuracy::Method;
use stardb_query::results::Message;
use stardb_storage::parallel::Helpers;
use stardb_storage::{Micros, ObjectId};
use stardb_types::Result;

use super::delivery::Outbox;
use super::running::{QueryBody, RunningQuery};
use super::{Audience, Engine};
use crate::approximate::ErrorBound;
use crate::graph::catch_panics;
use crate::program::sink::MessageContent;
use crate::{Program, payload};

/// A thread takes this many queries at a time.
const CHUNK_QUERIES: usize = 256;
/// And this many messages of one query.
const CHUNK_MESSAGES: usize = 128;

/// Builds a query's next messages on all cores, if they are many.
fn payloads_of(query: &RunningQuery, messages: &[(Micros, MessageContent)]) -> Vec<Vec<Option<Message>>> {
    if messages.len() < 2 * CHUNK_MESSAGES || matches!(query.audience, Audience::Pipe(_)) {
        return Vec::new();
    }
    let Program { definition, operator, .. } = &*query.program;
    let build = |((time, content), seq): (&(Micros, MessageContent), u64)| {
        let MessageContent::Rows(result) = content else { return None };
        let runs = payload::pack(&definition.name, &definition.columns, result).ok()?;
        Some(payload::of_rows(&definition.name, (seq, *time), *operator, result.accuracy.as_ref(), &runs))
    };
    let chunks = Vec::from_iter(messages.chunks(CHUNK_MESSAGES).zip((query.seq + 1..).step_by(CHUNK_MESSAGES)));
    let Ok(built) = Helpers::Pool
        .map(&chunks, |(chunk, first)| Ok::<_, Infallible>(chunk.iter().zip(*first..).map(build).collect()));
    built
}

impl Outbox {
    /// Ends the instant of a query's sink if asked, and queues the messages that the sink has built.
    pub(super) fn drain(&mut self, query: &mut RunningQuery, time: Micros, ends_instant: bool) -> Result<()> {
        let has_listeners = query.is_rstream() && query.has_listeners(&*self.host);
        let QueryBody::Operators(sink) = &mut query.body else { return Ok(()) };
        if ends_instant {
            sink.has_listeners = has_listeners;
            sink.finish(time)?;
        }
        let messages = sink.take_messages(time)?;
        if std::mem::take(&mut sink.has_changed) {
            query.set_latest(None);
        }
        self.touched.insert(query.program.definition.id);
        let mut payloads = payloads_of(query, &messages).into_iter().flatten();
        for (time, content) in messages {
            query.seq += 1;
            query.instant = time;
            self.emit_built(query, content, payloads.next().flatten());
        }
        Ok(())
    }
}

impl Engine {
    /// Tells a query's sink how far its operators' result may be from the exact one.
    pub(super) fn update_error_bound(&mut self, query: &mut RunningQuery) -> Result<()> {
        if let (QueryBody::Operators(sink), Some(_)) = (&mut query.body, query.program.definition.limits.tolerance) {
            let shortened = query.program.window.map(|window| {
                let mut bound = ErrorBound::of(Method::ShorterWindow, 0.0);
                bound.accuracy.window = Some(window);
                bound
            });
            let of_operators = self.graph(&query.program, &mut query.event_clock).error_bound(&sink.attachment)?;
            sink.set_error_bound(of_operators.into_iter().chain(shortened).reduce(ErrorBound::then));
        }
        Ok(())
    }

    pub(super) fn drain_sink(&mut self, query: &mut RunningQuery, ends_instant: bool) -> Result<()> {
        self.update_error_bound(query)?;
        let time = query.event_clock.as_ref().map_or(self.time, |own| own.time);
        self.outbox.drain(query, time, ends_instant)
    }

    /// Emits the messages of the queries without SYNC whose sinks have taken changes.
    pub(super) fn emit_affected(&mut self, ends_instant: bool) {
        let mut affected = std::mem::take(&mut self.queries.affected);
        self.queries.failed.iter().for_each(|(failed, _)| _ = affected.remove(failed));
        let mut affected = Vec::from_iter(affected);
        if affected.len() >= 2 * CHUNK_QUERIES {
            affected = self.emit_exact(&affected, ends_instant);
        }
        for id in affected {
            let start = Instant::now();
            self.with_query(id, |engine, query| engine.drain_sink(query, ends_instant));
            self.load.note_sending(id, start.elapsed());
        }
        self.stop_failed();
    }

    /// Emits the messages of some queries on all cores. Returns those with a tolerance, which need their graph for it.
    fn emit_exact(&mut self, queries: &[ObjectId], ends_instant: bool) -> Vec<ObjectId> {
        let mut take_out = |id: &ObjectId| self.queries.all.remove_entry(id);
        let chunks =
            queries.chunks(CHUNK_QUERIES).map(|ids| Mutex::new(Vec::from_iter(ids.iter().filter_map(&mut take_out))));
        let chunks: Vec<_> = chunks.collect();
        let (fork, time) = (self.outbox.forks(), self.time);
        let Ok(emitted) = Helpers::Pool.map(&chunks, |chunk| {
            let mut outbox = fork();
            let drain = |(_, query): &mut (ObjectId, Box<RunningQuery>)| {
                let start = Instant::now();
                let is_exact = query.program.definition.limits.tolerance.is_none();
                is_exact.then(|| (catch_panics(|| outbox.drain(query, time, ends_instant)), start.elapsed()))
            };
            let outcomes: Vec<_> = chunk.lock().iter_mut().map(drain).collect();
            Ok::<_, Infallible>((outbox, outcomes))
        });
        let mut tolerant = Vec::new();
        for (chunk, (outbox, outcomes)) in chunks.into_iter().zip(emitted) {
            self.outbox.join(outbox);
            for ((id, query), outcome) in chunk.into_inner().into_iter().zip(outcomes) {
                self.queries.all.insert(id, query);
                match outcome {
                    Some((drained, busy)) => {
                        self.queries.failed.extend(drained.err().map(|error| (id, error)));
                        self.load.note_sending(id, busy);
                    }
                    None => tolerant.push(id),
                }
            }
        }
        tolerant
    }
}
