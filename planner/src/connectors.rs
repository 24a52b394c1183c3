//! Checks the definition of a source or a sink, and makes the changes for the statements about them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use stardb_query::PlanContext;
use stardb_storage::connector::{ConnectorChange, ConnectorDefinition, Direction, Progress, System};
use stardb_storage::{Change, Computed, Relation, Transaction, Type};
use stardb_syntax::{ConnectorAction, ConnectorSpec, quoted};
use stardb_types::value::{Locale, Value};
use stardb_types::{Code, Result, bail};
use url::Url;

const MAX_CONNECTORS: usize = 1000;
const DEFAULT_PERIOD: &str = "15 seconds";

/// The options of a kind of connector, each with the values that it may have, if those are few.
fn options_of(direction: Direction, system: System) -> Vec<(&'static str, &'static [&'static str])> {
    let free = |name: &'static str| (name, &[][..]);
    let mut options = vec![free("user"), free("password"), free("ca")];
    match system {
        System::Kafka => options.extend([
            free("topic"),
            ("tls", &["true", "false"][..]),
            ("mechanism", &["plain", "scram-sha-256", "scram-sha-512"]),
        ]),
        System::Mqtt => options.extend([free("topic"), free("client_id")]),
        System::Http => options.push(free("header")),
    }
    match (direction, system) {
        (Direction::Source, System::Kafka) => options.extend([("start", &["earliest", "latest"][..]), free("group")]),
        (Direction::Source, System::Http) => options.push(free("every")),
        (Direction::Sink, System::Http) => options.push(free("secret")),
        _ => {}
    }
    options.extend((direction == Direction::Source).then_some(("format", &["json", "csv", "gtfs_realtime"][..])));
    options
}

/// How often a source polls.
pub fn period_of(source: &ConnectorDefinition) -> Result<Duration> {
    match Value::parse(source.option("every").unwrap_or(DEFAULT_PERIOD), &Type::Interval, &Locale::default())? {
        Value::Interval(period) if let Ok(micros @ 100_000..) = u64::try_from(period.span()) => {
            Ok(Duration::from_micros(micros))
        }
        _ => bail!(InvalidParameterValue, "every must be at least 100 ms"),
    }
}

/// The INSERT of a source that has a query, and the types of its parameters: the topics, keys, values and times of some messages.
pub fn insert_of(source: &ConnectorDefinition, relation: &str) -> Option<(String, [Type; 4])> {
    let columns = Vec::from_iter(source.columns.iter().map(|name| quoted(name))).join(", ");
    let columns = if columns.is_empty() { columns } else { format!("({columns})") };
    let value = if source.option("format") == Some("csv") { Type::Text } else { Type::Jsonb };
    let messages = "SELECT * FROM unnest($1, $2, $3, $4) AS given (topic, key, value, received)";
    let sql =
        format!("WITH message AS ({messages}) INSERT INTO {} {columns} {}", quoted(relation), source.query.as_ref()?);
    Some((sql, [Type::Text, Type::Text, value, Type::Timestamptz].map(Type::array_of)))
}

/// No message has the address or an option's value, which may be secret.
fn checked_options(direction: Direction, spec: &ConnectorSpec) -> Result<BTreeMap<String, String>> {
    let (known, mut options) = (options_of(direction, spec.system), BTreeMap::new());
    for (name, value) in &spec.options {
        let Some((_, choices)) = known.iter().find(|(own, _)| own == name) else {
            let error =
                Code::InvalidParameterValue.error(format_args!("this {} has no option \"{name}\"", direction.noun()));
            return Err(
                error.hint(format_args!("It has {}.", Vec::from_iter(known.iter().map(|(own, _)| *own)).join(", ")))
            );
        };
        let value = match value {
            Some(value) if choices.is_empty() && !value.is_empty() && !value.contains('\0') => value.clone(),
            Some(value) if choices.contains(&value.to_lowercase().as_str()) => value.to_lowercase(),
            _ if choices.is_empty() => bail!(InvalidParameterValue, "{name} must not be empty"),
            _ => bail!(InvalidParameterValue, "{name} must be one of {}", choices.join(", ")),
        };
        if options.insert(name.clone(), value).is_some() {
            bail!(InvalidParameterValue, "{name} is given twice");
        }
    }
    if spec.system == System::Mqtt {
        // Two databases with one broker must not take each other's session.
        options.entry("client_id".to_owned()).or_insert_with(|| format!("stardb{:016x}", rand::random::<u64>()));
    }
    let has_scheme = |schemes: [&str; 2]| {
        Url::parse(&spec.address).is_ok_and(|url| url.has_host() && schemes.contains(&url.scheme()))
    };
    let is_broker =
        |address: &str| address.trim().rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    let topic = options.get("topic").map(String::as_str);
    let is_wildcard = |level: &str| level.contains(['+', '#']);
    let is_filter = |topic: &str| {
        topic
            .strip_suffix("/#")
            .unwrap_or(topic)
            .split('/')
            .all(|level| level == "+" || topic == "#" || !is_wildcard(level))
    };
    let fault = match spec.system {
        System::Kafka if spec.address.contains(['/', '@']) || !spec.address.split(',').all(is_broker) => {
            "the address must be as in 'host:9092,other:9092'"
        }
        System::Mqtt if !has_scheme(["mqtt", "mqtts"]) => {
            "the address must be as in 'mqtt://host:1883' or 'mqtts://host:8883'"
        }
        System::Http if !has_scheme(["http", "https"]) => {
            "the address must be a URL that starts with http:// or https://"
        }
        System::Kafka | System::Mqtt if topic.is_none() => "a topic is needed, as in WITH (topic = 'positions')",
        System::Kafka
            if topic.is_some_and(|topic| {
                !topic.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
            }) =>
        {
            "a Kafka topic has letters, digits, dots, dashes and underscores"
        }
        System::Mqtt
            if topic.is_some_and(|topic| !is_filter(topic) || direction == Direction::Sink && is_wildcard(topic)) =>
        {
            "only a source's topic may have wildcards, each for a whole level, and # at the end"
        }
        _ if options.get("header").is_some_and(|header| !header.contains(':')) => {
            "a header is written as 'Name: value'"
        }
        _ => return Ok(options),
    };
    bail!(InvalidParameterValue, "{fault}")
}

fn create(
    direction: Direction,
    name: &str,
    spec: &ConnectorSpec,
    context: &PlanContext,
    transaction: &mut Transaction,
) -> Result<Arc<ConnectorDefinition>> {
    let catalog = transaction.catalog()?;
    if catalog.connectors().count() >= MAX_CONNECTORS {
        bail!(ProgramLimitExceeded, "there may be at most {MAX_CONNECTORS} sources and sinks");
    }
    let relation = match (direction, catalog.relation(&spec.relation)) {
        (_, None) => bail!(UndefinedTable, "relation \"{}\" does not exist", spec.relation),
        (Direction::Source, Some(found @ (Relation::Stream(_) | Relation::Table(_)))) if !found.is_temporary() => found,
        (Direction::Sink, Some(found @ Relation::Query(_))) => found,
        _ => bail!(
            WrongObjectType,
            "a source fills a stream or a table that is not temporary, and a sink reads a continuous query"
        ),
    };
    let is_written = |name: &&String| {
        relation
            .columns()
            .iter()
            .any(|column| column.name == **name && !matches!(column.computed, Some(Computed::Generated { .. })))
    };
    if let Some(missing) = spec.columns.iter().find(|name| !is_written(name)) {
        bail!(UndefinedColumn, "\"{}\" has no column \"{missing}\" that takes values", spec.relation);
    }
    let definition = Arc::new(ConnectorDefinition {
        id: transaction.new_id(),
        name: name.to_owned(),
        direction,
        relation: (spec.relation.clone(), relation.id()),
        columns: spec.columns.clone(),
        system: spec.system,
        address: spec.address.clone(),
        options: checked_options(direction, spec)?,
        query: spec.query.clone(),
        zone: context.eval.settings.get("timezone")?.to_owned(),
        is_paused: false,
    });
    period_of(&definition)?;
    // A sink starts with the messages that follow this statement.
    let reports =
        if direction == Direction::Sink { context.results.reports(Some(&[relation.id()]))? } else { Vec::new() };
    let progress =
        Arc::new(Progress { position: reports.first().map_or(0, |report| report.seq), ..Progress::default() });
    for change in [
        ConnectorChange::Create(definition.clone()),
        ConnectorChange::Advance { turns: [0, 1], progress, rejects: Vec::new() },
    ] {
        transaction.change(Change::Connector(definition.id, change))?;
    }
    Ok(definition)
}

/// Gives the definition, if it has made one.
pub fn change(
    direction: Direction,
    name: &str,
    is_lenient: bool,
    action: &ConnectorAction,
    context: &PlanContext,
    transaction: &mut Transaction,
) -> Result<Option<Arc<ConnectorDefinition>>> {
    let existing = transaction.catalog()?.connector_named(direction, name).map(|connector| connector.definition.id);
    let mut change = |id, change| Ok(transaction.change(Change::Connector(id, change))?);
    match (action, existing) {
        (ConnectorAction::Create(spec), None) => return create(direction, name, spec, context, transaction).map(Some),
        (ConnectorAction::SetPaused(is_paused), Some(id)) => change(id, ConnectorChange::SetPaused(*is_paused)),
        (ConnectorAction::Drop, Some(id)) => change(id, ConnectorChange::Drop),
        _ if is_lenient => Ok(()),
        (_, Some(_)) => bail!(DuplicateObject, "{} \"{name}\" already exists", direction.noun()),
        (_, None) => bail!(UndefinedObject, "{} \"{name}\" does not exist", direction.noun()),
    }
    .map(|()| None)
}

/// Drops the connectors of a relation that is being dropped, or refuses without `cascade`.
pub(crate) fn drop_those_of(
    relation: &Relation,
    cascade: bool,
    context: &PlanContext,
    transaction: &mut Transaction,
) -> Result<()> {
    let catalog = transaction.catalog()?;
    let is_its = |connector: &&Arc<ConnectorDefinition>| {
        catalog.relation_of(connector).is_some_and(|own| own.id() == relation.id())
    };
    for connector in catalog.connectors().map(|connector| &connector.definition).filter(is_its) {
        let (noun, name) = (connector.direction.noun(), &connector.name);
        if !cascade {
            let message =
                format!("cannot drop {} \"{}\" because {noun} \"{name}\" uses it", relation.kind(), relation.name());
            return Err(Code::DependentObjectsStillExist
                .error(message)
                .hint(format_args!("Drop the {noun} first, or add CASCADE.")));
        }
        context.eval.client.notice(format_args!("drop cascades to {noun} {name}"))?;
        transaction.change(Change::Connector(connector.id, ConnectorChange::Drop))?;
    }
    Ok(())
}
