//! The schema `star`: a look inside the server.

use std::collections::BTreeMap;

use stardb_storage::{Micros, Segment};

use super::{Row, View, row};
use crate::Env;
use crate::value::Interval;

pub(super) static VIEWS: &[View] = &[
    View {
        schema: "star",
        name: "streams",
        columns: "name text, rows int8, bytes int8, segments int8, time_column text, location_column text, keywords_column text, \
                  retention interval, max_size int8",
        rows: streams,
    },
    View {
        schema: "star",
        name: "slots",
        columns: "stream text, start_time timestamptz, end_time timestamptz, rows int8, bytes int8, segments int8, in_memory bool = t",
        rows: slots,
    },
    View { schema: "star", name: "regions", columns: "name text, geom geometry", rows: regions },
    View {
        schema: "star",
        name: "queries",
        columns: "name text, definition text, seq int8, refreshed timestamptz, lag interval, state_bytes int8, error text",
        rows: queries,
    },
    View { schema: "star", name: "messages", columns: "query text, seq int8, part int4, payload text", rows: messages },
];

/// The rows of a segment that retention has not hidden.
fn visible_rows(segment: &Segment, horizon: Micros) -> i64 {
    let hidden = if *segment.span().start() < horizon {
        segment.times().iter().filter(|time| **time < horizon).count()
    } else {
        0
    };
    (segment.rows() - hidden) as i64
}

fn streams(env: &Env) -> Vec<Row> {
    let describe = |stream: &std::sync::Arc<stardb_storage::Stream>| {
        let (definition, horizon) = (&stream.definition, stream.horizon(env.statement_time));
        let name_of = |position: usize| definition.columns[position].name.as_str();
        row! {
            name: definition.name.as_str(),
            rows: stream.segments().map(|segment| visible_rows(segment, horizon)).sum::<i64>(),
            bytes: stream.bytes() as i64,
            segments: stream.segments().count() as i64,
            time_column: name_of(definition.layout.time),
            location_column: definition.layout.location.map(name_of),
            keywords_column: definition.layout.keywords.map(name_of),
            retention: definition.retention.map(Interval::of_elapsed),
            max_size: definition.max_size.map(|size| size as i64),
        }
    };
    env.snapshot.streams().map(describe).collect()
}

fn slots(env: &Env) -> Vec<Row> {
    let mut slots = BTreeMap::new();
    for stream in env.snapshot.streams() {
        for segment in stream.segments() {
            let (rows, bytes, segments) =
                slots.entry((stream.definition.name.as_str(), stream.slot_of(segment))).or_insert((0, 0, 0));
            *rows += visible_rows(segment, stream.horizon(env.statement_time));
            *bytes += segment.bytes() as i64;
            *segments += 1;
        }
    }
    let slots = slots.into_iter();
    slots.map(|((stream, slot), (rows, bytes, segments))| row!(stream: stream, start_time: slot.start(), end_time: slot.end(), rows: rows, bytes: bytes, segments: segments)).collect()
}

fn regions(env: &Env) -> Vec<Row> {
    env.snapshot.regions().map(|(name, shape)| row!(name: name, geom: shape)).collect()
}

fn queries(env: &Env) -> Vec<Row> {
    let describe = |query: &std::sync::Arc<stardb_storage::QueryDefinition>| {
        let latest = env.results.latest(query.id)?;
        let batches = latest.answer.iter().flat_map(|answer| &answer.batches);
        Some(row! {
            name: query.name.as_str(),
            definition: query.text.as_str(),
            seq: latest.seq as i64,
            refreshed: latest.instant,
            lag: Interval::of_elapsed(latest.lag),
            state_bytes: batches.map(|batch| batch.get_array_memory_size() as i64).sum::<i64>(),
            error: latest.answer.as_ref().err().map(ToString::to_string),
        })
    };
    env.snapshot.queries().filter_map(describe).collect()
}

fn messages(env: &Env) -> Vec<Row> {
    let mut rows = Vec::new();
    for (query, latest) in env.snapshot.queries().filter_map(|query| Some((query, env.results.latest(query.id)?))) {
        let parts = (1..).zip(latest.payloads(&query.name));
        rows.extend(parts.map(|(part, payload): (i64, _)| row!(query: query.name.as_str(), seq: latest.seq as i64, part: part, payload: payload)));
    }
    rows
}
