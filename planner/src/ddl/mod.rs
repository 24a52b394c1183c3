//! CREATE, ALTER, DROP and TRUNCATE: from what the user wrote to changes of the catalog.

mod alter;
mod columns;
mod constraints;
mod dependents;
mod indexes;
mod query;

use std::sync::Arc;

use futures::TryStreamExt;
use stardb_functions::scalar::space;
use stardb_query::PlanContext;
use stardb_query::binder::Plan;
use stardb_query::binder::scalar::{self};
use stardb_storage::space::{Predicate, WGS84};
use stardb_storage::text::StopWords;
use stardb_storage::{Change, Column, Micros, Relation, StreamDefinition, TableDefinition, Transaction, Type};
use stardb_syntax::{Alteration, Definition, Object, ObjectKind, Query};
use stardb_types::value::{Interval, Value};
use stardb_types::{Code, Error, Result, bail, parse_size};

use self::columns::{check_names, declared_columns, stream_columns};
pub(crate) use self::constraints::Demands;
use self::constraints::declare;
use crate::dropping::drop;
use crate::write::Target;
use crate::{StatementOutcome, topic_model};
use stardb_functions::scalar::text::quote_identifier as quoted;
use stardb_syntax::ColumnChange;

const MAX_RELATIONS: usize = 10_000;
const MAX_QUERIES: usize = 1_000_000;

const MAX_REPLICAS: usize = 5;
const SMALLEST_MAX_SIZE: usize = 64 << 10;

pub(crate) async fn run(
    definition: &Definition,
    context: &Arc<PlanContext>,
    transaction: &mut Transaction,
) -> Result<StatementOutcome> {
    let tag = match definition {
        Definition::Create { name, if_not_exists, object } => {
            return create(name, *if_not_exists, object, context, transaction).await;
        }
        Definition::Alter { kind, name, if_exists, changes } => {
            if *if_exists && context.eval.snapshot.relation(name).is_none() {
                context.eval.client.notice(format_args!("relation \"{name}\" does not exist, skipping"))?;
            } else {
                match Target::new(name, context)?.relation {
                    Relation::Table(_) if *kind == ObjectKind::Stream => {
                        return Err(Code::WrongObjectType
                            .error(format_args!("\"{name}\" is not a stream"))
                            .hint("Use ALTER TABLE."));
                    }
                    relation => alter::alter(relation.id(), changes, context, transaction).await?,
                }
            }
            format!("ALTER {}", kind.words())
        }
        Definition::CreateIndex { relation, index } => {
            indexes::create(relation, index, context, transaction).await?;
            "CREATE INDEX".to_owned()
        }
        Definition::DropIndex(names) => {
            for name in names {
                indexes::drop(name, context, transaction).await?;
            }
            "DROP INDEX".to_owned()
        }
        Definition::RenameTopic { model, topic, label } => {
            topic_model::rename(model, topic, label, context, transaction)?;
            "ALTER TOPIC MODEL".to_owned()
        }
        Definition::Drop { kind, names, if_exists, cascade } => {
            names.iter().try_for_each(|name| drop(*kind, name, *if_exists, *cascade, context, transaction))?;
            format!("DROP {}", kind.words())
        }
        Definition::Truncate { names, restarts_identity } => {
            let relations =
                names.iter().map(|name| Ok(Target::new(name, context)?.relation)).collect::<Result<Vec<_>>>()?;
            for relation in relations.iter().filter(|_| *restarts_identity) {
                let columns = relation.columns().iter().filter(|column| column.identity().is_some());
                let restarts = columns.map(|column| Alteration::Column {
                    name: column.name.clone(),
                    change: ColumnChange::Restart(None),
                });
                alter::alter(relation.id(), &Vec::from_iter(restarts), context, transaction).await?;
            }
            relations.iter().try_for_each(|relation| transaction.truncate(relation.name(), relation.id()))?;
            "TRUNCATE TABLE".to_owned()
        }
    };
    Ok(StatementOutcome::Done(tag))
}

async fn create(
    name: &str,
    if_not_exists: bool,
    object: &Object,
    context: &Arc<PlanContext>,
    transaction: &mut Transaction,
) -> Result<StatementOutcome> {
    let (kind, exists) = match object {
        Object::Region(_) => (ObjectKind::Region, context.eval.snapshot.region(name).is_some()),
        Object::Model { .. } => (ObjectKind::Model, context.eval.snapshot.models().contains_key(name)),
        Object::Stream { .. } => (ObjectKind::Stream, context.eval.snapshot.relation(name).is_some()),
        Object::Table { .. } | Object::TableAs(_) => {
            (ObjectKind::Table, context.eval.snapshot.relation(name).is_some())
        }
        Object::Query(..) => (ObjectKind::Query, context.eval.snapshot.relation(name).is_some()),
    };
    let tag = format!("CREATE {}", kind.words());
    if exists && if_not_exists {
        context.eval.client.notice(format_args!("\"{name}\" already exists, skipping"))?;
        return Ok(StatementOutcome::Done(tag));
    }
    match kind {
        ObjectKind::Query if context.eval.snapshot.query_count() >= MAX_QUERIES => {
            bail!(ProgramLimitExceeded, "a database holds at most {MAX_QUERIES} continuous queries")
        }
        ObjectKind::Query | ObjectKind::Model => {}
        _ if context.eval.snapshot.stored_count() + context.eval.snapshot.regions().count() >= MAX_RELATIONS => {
            bail!(ProgramLimitExceeded, "a database holds at most {MAX_RELATIONS} streams, tables and regions")
        }
        _ => {}
    }
    let id = transaction.new_id();
    let name = name.to_owned();
    let change = match object {
        Object::Stream { columns, constraints, options } => {
            let (columns, indexed) = stream_columns(declared_columns(columns, context, transaction)?, options)?;
            let mut stream = StreamDefinition::new(id, name, columns, indexed);
            for spec in constraints {
                declare(
                    spec,
                    (&stream.name, Some(indexed.time)),
                    &mut stream.columns,
                    &mut stream.constraints,
                    context,
                )?;
            }
            let mut adjustable =
                options.iter().filter(|(option, _)| !matches!(option.as_str(), "time" | "location" | "keywords"));
            adjustable.try_for_each(|(option, value)| set_option(&mut stream, option, value.as_deref()))?;
            Change::CreateStream(Arc::new(stream))
        }
        Object::Table { columns, constraints } => {
            let mut table = TableDefinition::new(id, name, declared_columns(columns, context, transaction)?);
            for spec in constraints {
                declare(spec, (&table.name, None), &mut table.columns, &mut table.constraints, context)?;
            }
            Change::CreateTable(Arc::new(table))
        }
        Object::TableAs(query) => return table_as(name, query, context, transaction).await,
        Object::Model { replace: false, .. } if exists => {
            bail!(DuplicateObject, "topic model \"{name}\" already exists")
        }
        Object::Model { query, training, replace } => {
            let model = topic_model::make(id, name, query, training.as_ref(), context).await?;
            Change::of_model(Arc::new(model), *replace)
        }
        Object::Region(expr) => {
            let Value::Bytes(shape) = scalar::evaluate(expr, &Type::GEOMETRY, None, context).await? else {
                return Err(Code::NullValueNotAllowed
                    .error(format_args!("the shape of region \"{name}\" is NULL"))
                    .hint("Did the subquery find a row?"));
            };
            space::prepared(&shape, Predicate::Covers)?.check_srid(WGS84)?;
            Change::CreateRegion { name, shape: shape.into_owned() }
        }
        Object::Query(spec) => return query::create(name, spec, context, transaction).await,
    };
    transaction.change(change)?;
    Ok(StatementOutcome::Done(tag))
}

/// Checks that a query's columns can be those of a stream or a table.
fn check_storable(columns: &[Column]) -> Result<()> {
    check_names(columns)?;
    match columns.iter().find(|column| matches!(stardb_types::value::element_type(&column.data_type), Type::Record(_)))
    {
        Some(column) => bail!(InvalidTableDefinition, "column \"{}\" has pseudo-type record", column.name),
        None => Ok(()),
    }
}

async fn table_as(
    name: String,
    query: &Query,
    context: &Arc<PlanContext>,
    transaction: &mut Transaction,
) -> Result<StatementOutcome> {
    let plan = Plan::new(query.snapshot_only()?, context)?;
    let columns: Vec<_> =
        plan.columns.iter().map(|column| Column::new(&column.name, column.data_type.clone())).collect();
    check_storable(&columns)?;
    let table = TableDefinition::new(transaction.new_id(), name.clone(), columns);
    transaction.change(Change::CreateTable(Arc::new(table)))?;
    let created =
        transaction.catalog()?.relation(&name).cloned().ok_or_else(|| Error::internal("the new table is missing"))?;
    let target = Target::of(created, context);
    let mut batches = plan.run().await?.batches;
    let mut count = 0;
    while let Some(batch) = batches.try_next().await? {
        target.edit(transaction, Vec::new(), &batch)?;
        count += batch.num_rows();
    }
    Ok(StatementOutcome::Done(format!("SELECT {count}")))
}

fn set_option(stream: &mut StreamDefinition, option: &str, value: Option<&str>) -> Result<()> {
    let invalid = || {
        Code::InvalidParameterValue
            .error(format_args!("invalid value for option \"{option}\": \"{}\"", value.unwrap_or_default()))
    };
    let limit = value.filter(|value| !value.eq_ignore_ascii_case("none"));
    match option {
        "retention" => {
            let positive = |text: &str| {
                let span = Micros::try_from(Interval::parse(text)?.span()).ok().filter(|span| *span > 0);
                span.ok_or_else(|| invalid().hint("A retention is a positive interval, such as '30 days'."))
            };
            stream.retention = limit.map(positive).transpose()?;
        }
        "max_size" => {
            let large_enough = |text: &str| {
                parse_size(text)
                    .filter(|size| *size >= SMALLEST_MAX_SIZE)
                    .ok_or_else(|| invalid().hint("A size is 64kB or more, such as '10GB'."))
            };
            stream.max_size = limit.map(large_enough).transpose()?;
        }
        "replicas" => {
            let count = value.map_or(Some(StreamDefinition::DEFAULT_REPLICAS), |text| text.parse().ok());
            stream.replicas = count
                .filter(|count| (1..=MAX_REPLICAS).contains(count))
                .ok_or_else(|| invalid().hint(format_args!("A stream has 1 to {MAX_REPLICAS} copies.")))?;
        }
        "on_duplicate" => {
            stream.ignores_duplicates = match value.map(str::to_ascii_lowercase).as_deref() {
                Some("ignore") => true,
                Some("error") | None => false,
                Some(_) => return Err(invalid().hint("Give 'ignore' or 'error'.")),
            };
        }
        "stop_words" => {
            stream.stop_words = StopWords::parse(value.unwrap_or("english")).ok_or_else(|| {
                invalid().hint(format_args!(
                    "Give 'none', a list with commas such as 'the,', or one of {}.",
                    StopWords::languages().collect::<Vec<_>>().join(", ")
                ))
            })?;
        }
        "time" | "location" | "keywords" => {
            return Err(Error::unsupported(format_args!("changing a stream's {option} column")));
        }
        _ => {
            let error = Code::InvalidParameterValue.error(format_args!("unrecognized stream option \"{option}\""));
            return Err(error.hint(
                "The options are time, location, keywords, stop_words, retention, max_size, replicas and on_duplicate.",
            ));
        }
    }
    Ok(())
}
