//! The system views of the schema `star` that show streams, views, topic models, regions and continuous queries.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, Operator};
use stardb_storage::{ObjectId, Privilege, QueryDefinition, Relation, Stream};
use stardb_types::Result;
use stardb_types::value::{Interval, Value};

use super::wanted::wanted_queries;
use super::{Row, RowSource, SystemView, row};
use crate::PlanContext;
use crate::results::{Constraint, QueryReport};
use crate::scan::comparisons::with_constant;
use crate::scan::remote::StreamStats;

pub(super) static VIEWS: &[SystemView] = &[
    SystemView {
        schema: "star",
        name: "streams",
        columns: "name text, rows int8, bytes int8, segments int8, time_column text, location_column text, keywords_column text, \
                  retention interval, max_size int8, replicas int4",
        rows: RowSource::Stored(streams),
    },
    SystemView {
        schema: "star",
        name: "slots",
        columns: "stream text, start_time timestamptz, end_time timestamptz, rows int8, bytes int8, segments int8, in_memory bool",
        rows: RowSource::Stored(slots),
    },
    SystemView {
        schema: "star",
        name: "views",
        columns: "stream text, definition text, bytes int8, hits int8",
        rows: RowSource::Stored(views),
    },
    SystemView {
        schema: "star",
        name: "topics",
        columns: "model text, topic int4, label text, terms text[], share float8",
        rows: RowSource::Catalog(topics),
    },
    SystemView {
        schema: "star",
        name: "regions",
        columns: "name text, geom geometry",
        rows: RowSource::Catalog(regions),
    },
    SystemView {
        schema: "star",
        name: "queries",
        columns: "name text, definition text, method text, seq int8, refreshed timestamptz, lag interval, state_bytes int8, \
                  error text, runs_apart bool, approximation text[], error_bound float8, sample_rate float8, \
                  dormant bool, node int8, late_rows int8, target text",
        rows: RowSource::WithPushdown(queries),
    },
    SystemView {
        schema: "star",
        name: "constraints",
        columns: "stream text, kind text, columns text[], k int8, violations int8, holds bool, query text",
        rows: RowSource::WithPushdown(constraints),
    },
    SystemView {
        schema: "star",
        name: "messages",
        columns: "query text, seq int8, part int4, payload text",
        rows: RowSource::WithPushdown(messages),
    },
];

pub(super) fn sees_all_rows(stream: &Arc<Stream>, context: &PlanContext) -> bool {
    context.eval.rights().sees_all_rows(&Relation::Stream(stream.clone()))
}

/// The continuous query with an id, if the user may read it.
fn readable(id: ObjectId, context: &PlanContext) -> Option<&Arc<QueryDefinition>> {
    context.eval.snapshot.with_id(id).filter(|query| context.eval.rights().has(query, Privilege::Select))?.as_query()
}

fn streams(context: &PlanContext) -> Result<Vec<Row>> {
    let describe = |(stream, stats): (&Arc<Stream>, StreamStats)| {
        let definition = &stream.definition;
        let total = sees_all_rows(stream, context).then(|| stats.total());
        let total = total.as_ref();
        let name_of = |position: usize| definition.columns[position].name.as_str();
        Ok(row! {
            name: definition.name.as_str(),
            rows: total.map(|total| total.rows),
            bytes: total.map(|total| total.resident_bytes),
            segments: total.map(|total| total.segments),
            time_column: name_of(definition.indexed.time),
            location_column: definition.indexed.location.map(name_of),
            keywords_column: definition.indexed.keywords.map(name_of),
            retention: definition.retention.map(Interval::of_elapsed),
            max_size: definition.max_size.map(|size| size as i64),
            replicas: definition.replicas as i64,
        })
    };
    let is_known = |(stream, _): &(&Arc<Stream>, _)| context.eval.rights().knows(&Relation::Stream(Arc::clone(stream)));
    StreamStats::of_all(context)?.into_iter().filter(is_known).map(describe).collect()
}

fn slots(context: &PlanContext) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (stream, stats) in
        StreamStats::of_all(context)?.into_iter().filter(|(stream, _)| sees_all_rows(stream, context))
    {
        rows.extend(stats.slots.into_iter().map(|((start, end), stats)| {
            row! {
                stream: stream.definition.name.as_str(),
                start_time: start,
                end_time: end,
                rows: stats.rows,
                bytes: stats.bytes,
                segments: stats.segments,
                in_memory: stats.segments_on_disk == 0,
            }
        }));
    }
    Ok(rows)
}

fn views(context: &PlanContext) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (stream, stats) in
        StreamStats::of_all(context)?.into_iter().filter(|(stream, _)| sees_all_rows(stream, context))
    {
        rows.extend(stats.views.into_iter().map(|(definition, [bytes, hits])| {
            row!(stream: stream.definition.name.as_str(), definition: definition, bytes: bytes, hits: hits)
        }));
    }
    Ok(rows)
}

fn topics(context: &PlanContext) -> Vec<Row> {
    let models = context.eval.snapshot.models().values().filter(|_| !context.eval.rights().is_restricted());
    let all = models.flat_map(|model| model.topics.iter().map(move |topic| (model, topic)));
    all.map(|(model, topic)| {
        let terms = Value::Array(topic.terms.iter().map(|term| term.as_str().into()).collect());
        row!(model: model.name.as_str(), topic: topic.number, label: topic.label.as_str(), terms: terms, share: topic.share)
    })
    .collect()
}

fn regions(context: &PlanContext) -> Vec<Row> {
    context
        .eval
        .snapshot
        .regions()
        .filter(|_| !context.eval.rights().is_restricted())
        .map(|(name, shape)| row!(name: name, geom: shape))
        .collect()
}

fn queries(context: &PlanContext, conditions: &[Expr]) -> Result<Vec<Row>> {
    // Queries share their state, and rows are late whoever's they are.
    let shows_counts = context.eval.rights().sees_everything();
    let describe = |report: QueryReport| {
        let query = readable(report.id, context)?;
        Some(row! {
            name: query.name.as_str(),
            definition: query.text.as_str(),
            method: report.method,
            seq: report.seq as i64,
            refreshed: report.instant,
            lag: Interval::of_elapsed(report.lag),
            state_bytes: shows_counts.then_some(report.state_bytes as i64),
            error: report.error.as_ref().map(ToString::to_string),
            runs_apart: report.runs_apart,
            approximation: report.accuracy.as_ref().map(|accuracy| Value::from_iter(accuracy.method_names())),
            error_bound: report.accuracy.as_ref().map(|accuracy| accuracy.error),
            sample_rate: report.accuracy.as_ref().map(|accuracy| accuracy.sample_rate),
            dormant: report.is_dormant,
            node: report.node.map(|node| node as i64),
            late_rows: report.late_rows.filter(|_| shows_counts).map(|rows| rows as i64),
            target: query.target().and_then(|target| context.eval.snapshot.with_id(target.id)).map(Relation::name),
        })
    };
    Ok(context
        .results
        .reports(wanted_queries(&context.eval, conditions).as_deref())?
        .into_iter()
        .filter_map(describe)
        .collect())
}

fn constraints(context: &PlanContext, conditions: &[Expr]) -> Result<Vec<Row>> {
    let describe = |report: &QueryReport, constraint: &Constraint| {
        let stream = context
            .eval
            .snapshot
            .with_id(constraint.stream)
            .filter(|stream| context.eval.rights().sees_all_rows(stream))?;
        let columns = constraint.columns.iter().filter_map(|column| Some(stream.columns().get(*column)?.name.as_str()));
        Some(row! {
                  stream: stream.name(),
                  kind: constraint.kind.as_str(),
                  columns: Value::from_iter(columns),
                  k: constraint.k as i64,
                  violations: constraint.violations as i64,
                  holds: constraint.holds,
                  query: readable(report.id, context)?.name.as_str(),
        })
    };
    let reports = context.results.reports(wanted_queries(&context.eval, conditions).as_deref())?;
    Ok(reports
        .iter()
        .flat_map(|report| report.constraints.iter().filter_map(|constraint| describe(report, constraint)))
        .collect())
}

/// Pushes down `query = '...'` and `seq > ...`, which is how a listener asks for the messages that it has missed.
fn messages(context: &PlanContext, conditions: &[Expr]) -> Result<Vec<Row>> {
    let least_seq = |condition| match with_constant(condition)? {
        (Expr::Column(column), Operator::Gt | Operator::GtEq | Operator::Eq, ScalarValue::Int64(seq))
            if column.name == "seq" =>
        {
            *seq
        }
        _ => None,
    };
    let first = conditions.iter().filter_map(least_seq).fold(0, i64::max);
    let all = || context.eval.snapshot.queries().map(|query| query.id).collect();
    let mut queries = wanted_queries(&context.eval, conditions).unwrap_or_else(all);
    queries.retain(|id| readable(*id, context).is_some());
    let mut rows = Vec::new();
    for (id, message) in context.results.messages(&queries, first as u64)? {
        let name = context.eval.snapshot.with_id(id).map(Relation::name);
        let seq = message.seq as i64;
        rows.extend(
            (1_i64..)
                .zip(&message.parts)
                .map(|(part, payload)| row!(query: name, seq: seq, part: part, payload: payload.as_str())),
        );
    }
    Ok(rows)
}
