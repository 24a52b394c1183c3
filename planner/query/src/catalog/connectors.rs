//! The views of the schema `star` that show sources and sinks. None shows an address or an option, which may be secret.

use stardb_storage::Relation;
use stardb_storage::connector::{Connector, Direction, System};
use stardb_types::Result;

use super::{Row, RowSource, SystemView, row};
use crate::PlanContext;

const COLUMNS: &str =
    "name text, state text, position int8, lag int8, error text, lost int8, relation text, system text";

pub(super) static VIEWS: &[SystemView] = &[
    SystemView {
        schema: "star",
        name: "sources",
        columns: COLUMNS,
        rows: RowSource::Stored(|context| rows(context, Direction::Source)),
    },
    SystemView {
        schema: "star",
        name: "sinks",
        columns: COLUMNS,
        rows: RowSource::Stored(|context| rows(context, Direction::Sink)),
    },
    SystemView {
        schema: "star",
        name: "rejects",
        columns: "source text, time timestamptz, payload text, error text",
        rows: RowSource::Stored(rejects),
    },
];

/// Their counts, errors and rejects tell of everybody's rows.
fn visible(context: &PlanContext) -> impl Iterator<Item = &Connector> {
    let sees_them = context.eval.rights().sees_everything();
    context.eval.snapshot.connectors().filter(move |_| sees_them)
}

fn rows(context: &PlanContext, direction: Direction) -> Result<Vec<Row>> {
    let describe = |Connector { definition, progress, .. }: &Connector| {
        let relation = context.eval.snapshot.relation_of(definition);
        let lag = match relation {
            Some(Relation::Query(query)) => context
                .results
                .reports(Some(&[query.id]))?
                .first()
                .map(|report| report.seq.saturating_sub(progress.position)),
            _ => progress.lag,
        };
        Ok(row! {
            name: definition.name.as_str(),
            state: match (definition.is_paused, progress.is_running, &progress.error) {
                (true, ..) => "paused",
                (_, true, _) => "running",
                (.., Some(_)) => "retrying",
                _ => "starting",
            },
            position: progress.position as i64,
            lag: lag.map(|lag| lag as i64),
            error: progress.error.clone(),
            lost: progress.lost as i64,
            relation: relation.map(Relation::name),
            system: match definition.system {
                System::Kafka => "kafka",
                System::Mqtt => "mqtt",
                System::Http if direction == Direction::Sink => "webhook",
                System::Http => "http",
            },
        })
    };
    visible(context).filter(|connector| connector.definition.direction == direction).map(describe).collect()
}

fn rejects(context: &PlanContext) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for Connector { definition, rejects, .. } in visible(context) {
        rows.extend(rejects.iter().map(|reject| {
            row! { source: definition.name.as_str(), time: reject.time, payload: reject.payload.as_str(), error: reject.error.as_str() }
        }));
    }
    Ok(rows)
}
