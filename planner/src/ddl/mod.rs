//! CREATE, ALTER, DROP and TRUNCATE: from what the user wrote to changes of the catalog.

mod access;
mod alter;
mod columns;
mod constraints;
mod dependents;
mod indexes;
mod query;
mod renewal;
mod sequences;
mod tables;
mod views;

use std::sync::Arc;

use stardb_functions::scalar::space;
use stardb_query::PlanContext;
use stardb_query::binder::scalar::{self};
use stardb_storage::space::{Predicate, WGS84};
use stardb_storage::text::StopWords;
use stardb_storage::{Change, Column, Micros, Privilege, Relation, StreamDefinition, Transaction, Type};
use stardb_syntax::{Alteration, Definition, Object, ObjectKind, PolicyChange};
use stardb_types::value::{Interval, Value};
use stardb_types::{Code, Error, Result, bail, parse_size};

use self::columns::{check_names, declared_columns, stream_columns};
pub(crate) use self::constraints::Demands;
use self::constraints::declare;
pub use self::renewal::renew_queries_of;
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
            let outcome = create(name, *if_not_exists, object, context, transaction).await?;
            return access::take_ownership(name, context, transaction).map(|()| outcome);
        }
        Definition::Alter { kind, name, if_exists, changes } => {
            if *if_exists && context.eval.snapshot.relation(name).is_none() {
                context.eval.client.notice(format_args!("relation \"{name}\" does not exist, skipping"))?;
            } else {
                alter_relation(*kind, access::relation(name, context)?, changes, context, transaction).await?;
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
        Definition::Grant { is_revoked, right, users } => {
            access::grant(*is_revoked, right, users, context, transaction)?;
            if *is_revoked { "REVOKE" } else { "GRANT" }.to_owned()
        }
        Definition::Policy { name, relation, change } => {
            access::policy(name, relation, change, context, transaction)?;
            match change {
                PolicyChange::Create { .. } => "CREATE POLICY",
                PolicyChange::Alter(_) | PolicyChange::Rename(_) => "ALTER POLICY",
                PolicyChange::Drop { .. } => "DROP POLICY",
            }
            .to_owned()
        }
        Definition::Comment { relation, column, text } => {
            access::comment(relation, column.as_deref(), text.as_ref(), context, transaction)?;
            "COMMENT".to_owned()
        }
        Definition::RenameTopic { model, topic, label } => {
            context.eval.rights().require_unrestricted("change a topic model")?;
            topic_model::rename(model, topic, label, context, transaction)?;
            "ALTER TOPIC MODEL".to_owned()
        }
        Definition::Drop { kind, names, if_exists, cascade } => {
            names.iter().try_for_each(|name| drop(*kind, name, *if_exists, *cascade, context, transaction))?;
            format!("DROP {}", kind.words())
        }
        Definition::Truncate { names, restarts_identity } => {
            let relations = names
                .iter()
                .map(|name| Ok(Target::granted(name, Privilege::Truncate, context)?.relation))
                .collect::<Result<Vec<_>>>()?;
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

async fn alter_relation(
    kind: ObjectKind,
    relation: &Relation,
    changes: &[Alteration],
    context: &PlanContext,
    transaction: &mut Transaction,
) -> Result<()> {
    let noun = kind.words().to_lowercase();
    // As in PostgreSQL, ALTER TABLE takes a relation of any kind.
    if kind != ObjectKind::Table && relation.kind() != noun {
        let error = Code::WrongObjectType.error(format_args!("\"{}\" is not a {noun}", relation.name()));
        return Err(error.hint("Use ALTER TABLE."));
    }
    context.eval.rights().require_control(relation)?;
    for change in changes {
        let catalog = transaction.catalog()?;
        match catalog.find(relation.name(), relation.id()).unwrap_or(relation) {
            any if access::is_of_properties(change) => access::alter(any, change, context, transaction)?,
            Relation::View(view) => views::alter(view, change, context, transaction)?,
            Relation::Sequence(sequence) => sequences::alter(sequence, change, context, transaction)?,
            Relation::Query(query) => bail!(WrongObjectType, "cannot change continuous query \"{}\"", query.name),
            stored => alter::alter(stored.id(), std::slice::from_ref(change), context, transaction).await?,
        }
    }
    Ok(())
}

/// Checks that the user may create an object, perhaps in the place of a relation.
fn check_may_create(object: &Object, existing: Option<&Relation>, context: &PlanContext) -> Result<()> {
    let rights = context.eval.rights();
    match (object, existing) {
        (Object::Region(_) | Object::Model { .. }, _) => {
            rights.require_unrestricted("create a region or a topic model")
        }
        _ if object.temporary().is_none() && !rights.may_create() => {
            bail!(InsufficientPrivilege, "permission denied for schema public")
        }
        (
            Object::View { replace: true, .. } | Object::Query(stardb_syntax::QuerySpec { replace: true, .. }),
            Some(replaced),
        ) => rights.require_control(replaced),
        _ => Ok(()),
    }
}

async fn create(
    name: &str,
    if_not_exists: bool,
    object: &Object,
    context: &Arc<PlanContext>,
    transaction: &mut Transaction,
) -> Result<StatementOutcome> {
    let kind = object.kind();
    let existing = context.eval.snapshot.relation(name);
    check_may_create(object, existing, context)?;
    let exists = match kind {
        ObjectKind::Region => context.eval.snapshot.region(name).is_some(),
        ObjectKind::Model => context.eval.snapshot.models().contains_key(name),
        _ => existing.is_some(),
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
            bail!(
                ProgramLimitExceeded,
                "a database holds at most {MAX_RELATIONS} streams, tables, views, sequences and regions"
            )
        }
        _ => {}
    }
    let name = name.to_owned();
    let change = match object {
        Object::Stream { columns, constraints, options } => {
            let (columns, indexed) = stream_columns(declared_columns(columns, context, transaction)?, options)?;
            let mut stream = StreamDefinition::new(transaction.new_id(), name, columns, indexed);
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
        Object::Table { .. } | Object::TableLike { .. } | Object::TableAs { .. } => {
            return tables::create(&name, object, context, transaction).await.map(StatementOutcome::Done);
        }
        Object::View { columns, options, query, replace } => {
            views::create(name, (columns, options, query), *replace, context, transaction)?;
            return Ok(StatementOutcome::Done(tag));
        }
        Object::Sequence(spec) => sequences::create(name, *spec, transaction)?,
        Object::Model { replace: false, .. } if exists => {
            bail!(DuplicateObject, "topic model \"{name}\" already exists")
        }
        Object::Model { query, training, replace } => {
            let model = topic_model::make(transaction.new_id(), name, query, training.as_ref(), context).await?;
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
