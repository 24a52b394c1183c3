//! CREATE, ALTER, DROP and TRUNCATE: from what the user wrote to changes of the catalog.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::Schema;
use futures::TryStreamExt;
use stardb_continuous as continuous;
use stardb_functions::scalar::space;
use stardb_query::PlanContext;
use stardb_query::binder::Plan;
use stardb_query::binder::scalar::{self, Compiled};
use stardb_storage::space::{Predicate, WGS84};
use stardb_storage::text::StopWords;
use stardb_storage::{
    Change, Column, Computed, IndexedColumns, LookupSources, Micros, Relation, StreamDefinition, TableDefinition,
    Transaction, Type,
};
use stardb_syntax::{Alteration, ColumnSpec, Definition, Object, ObjectKind, Options, Query, parse_expression};
use stardb_types::value::{Interval, Value};
use stardb_types::{Code, Error, Result, bail, parse_size};

use crate::dropping::drop;
use crate::write::{Target, compile_generated};
use crate::{StatementOutcome, topic_model};

const MAX_COLUMNS: usize = 1600;
const MAX_RELATIONS: usize = 10_000;
const MAX_QUERIES: usize = 1_000_000;
const DEFAULT_REPLICAS: usize = 2;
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
        Definition::AlterStream { name, changes } => {
            alter_stream(name, changes, context, transaction)?;
            "ALTER STREAM".to_owned()
        }
        Definition::RenameTopic { model, topic, label } => {
            topic_model::rename(model, topic, label, context, transaction)?;
            "ALTER TOPIC MODEL".to_owned()
        }
        Definition::Drop { kind, names, if_exists, cascade } => {
            names.iter().try_for_each(|name| drop(*kind, name, *if_exists, *cascade, context, transaction))?;
            format!("DROP {}", kind.words())
        }
        Definition::Truncate(names) => {
            for name in names {
                transaction.truncate(name, Target::new(name, context)?.relation.id())?;
            }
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
        Object::Stream { columns, options } => {
            let (columns, indexed) = stream_columns(columns, options, context)?;
            let mut stream = StreamDefinition {
                id,
                name,
                columns,
                indexed,
                stop_words: StopWords::english(),
                retention: None,
                max_size: None,
                replicas: DEFAULT_REPLICAS,
            };
            let mut adjustable =
                options.iter().filter(|(option, _)| !matches!(option.as_str(), "time" | "location" | "keywords"));
            adjustable.try_for_each(|(option, value)| set_option(&mut stream, option, value.as_deref()))?;
            Change::CreateStream(Arc::new(stream))
        }
        Object::Table { columns, primary_key } => {
            let mut columns = declared_columns(columns, context)?;
            let primary_key = primary_key.iter().map(|name| position_of(&columns, name)).collect::<Result<Vec<_>>>()?;
            primary_key.iter().for_each(|position| columns[*position].not_null = true);
            Change::CreateTable(Arc::new(TableDefinition { id, name, columns, primary_key }))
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
        Object::Query(query, options) => {
            if !context.parameters.is_empty() {
                return Err(Error::unsupported("a parameter in CREATE CONTINUOUS QUERY"));
            }
            let program = continuous::define(id, name, query, continuous::limits(options)?, context).await?;
            transaction.change(Change::CreateQuery(program.definition.clone()))?;
            return Ok(StatementOutcome::CreatedQuery(program));
        }
    };
    transaction.change(change)?;
    Ok(StatementOutcome::Done(tag))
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
    check_names(&columns)?;
    if let Some(column) =
        columns.iter().find(|column| matches!(stardb_types::value::element_type(&column.data_type), Type::Record(_)))
    {
        bail!(InvalidTableDefinition, "column \"{}\" has pseudo-type record", column.name);
    }
    let table = TableDefinition { id: transaction.new_id(), name: name.clone(), columns, primary_key: Vec::new() };
    transaction.change(Change::CreateTable(Arc::new(table)))?;
    let created =
        transaction.catalog()?.relation(&name).cloned().ok_or_else(|| Error::internal("the new table is missing"))?;
    let target = Target::of(created, context);
    let mut batches = plan.run().await?.batches;
    let mut count = 0;
    while let Some(batch) = batches.try_next().await? {
        target.store(transaction, Vec::new(), &batch, |error, _| error)?;
        count += batch.num_rows();
    }
    Ok(StatementOutcome::Done(format!("SELECT {count}")))
}

fn position_of(columns: &[Column], name: &str) -> Result<usize> {
    match columns.iter().position(|column| column.name == name) {
        Some(position) => Ok(position),
        None => bail!(UndefinedColumn, "column \"{name}\" does not exist"),
    }
}

fn check_names(columns: &[Column]) -> Result<()> {
    if columns.is_empty() || columns.len() > MAX_COLUMNS {
        bail!(TooManyColumns, "a stream or table has 1 to {MAX_COLUMNS} columns");
    }
    let mut seen = HashSet::new();
    match columns.iter().find(|column| !seen.insert(&column.name)) {
        Some(column) => bail!(DuplicateColumn, "column \"{}\" specified more than once", column.name),
        None => Ok(()),
    }
}

fn declared_columns(specs: &[ColumnSpec], context: &Arc<PlanContext>) -> Result<Vec<Column>> {
    let column = |spec: &ColumnSpec| {
        let computed = match (spec.default.clone(), spec.generated.clone()) {
            (Some(_), Some(_)) => {
                bail!(SyntaxError, "column \"{}\" has both a default and a generation expression", spec.name)
            }
            (None, Some(expression)) => Some(Computed::Generated {
                expression,
                zone: context.eval.settings.get("TimeZone")?.to_owned(),
                regions: Default::default(),
                uses: LookupSources::default(),
            }),
            (default, None) => default.map(Computed::Default),
        };
        Ok(Column { not_null: spec.not_null, computed, ..Column::new(&spec.name, spec.data_type.clone()) })
    };
    let mut columns = specs.iter().map(column).collect::<Result<Vec<_>>>()?;
    check_names(&columns)?;
    for (position, spec) in specs.iter().enumerate() {
        // A fresh context for each column, so that each records its own dependencies.
        let context = &Arc::new(PlanContext::at(
            context.runtime.clone(),
            context.eval.snapshot.clone(),
            context.eval.settings.clone(),
            context.eval.statement_time,
        ));
        if let Some(default) = &spec.default {
            Compiled::new(&parse_expression(default)?, Arc::new(Schema::empty()), |_| true, &spec.data_type, context)?;
        }
        if let Some(expression) = &spec.generated
            && !compile_generated(&columns, position, expression, context)?.is_immutable
        {
            let error = Code::InvalidObjectDefinition
                .error(format_args!("the generation expression of column \"{}\" is not immutable", spec.name));
            return Err(error.hint("Use DEFAULT."));
        }
        if let Some(Computed::Generated { regions, uses, .. }) = &mut columns[position].computed {
            *regions = context.dependencies.regions_used();
            *uses = LookupSources { tables: context.dependencies.reads(), models: context.dependencies.models() };
        }
    }
    Ok(columns)
}

fn stream_columns(
    specs: &[ColumnSpec],
    options: &Options,
    context: &Arc<PlanContext>,
) -> Result<(Vec<Column>, IndexedColumns)> {
    let mut columns = declared_columns(specs, context)?;
    let choose = |option: &str, fits: fn(&Type) -> bool, wanted: &str, default: Option<usize>| {
        let Some((_, value)) = options.iter().rfind(|(name, _)| name == option) else { return Ok(default) };
        let Some(name) = value.as_ref().filter(|name| *name != "none" || position_of(&columns, name).is_ok()) else {
            return Ok(None);
        };
        match position_of(&columns, name).or_else(|_| position_of(&columns, &name.to_ascii_lowercase()))? {
            position if fits(&columns[position].data_type) => Ok::<_, Error>(Some(position)),
            _ => bail!(DatatypeMismatch, "the {option} column \"{name}\" must be of type {wanted}"),
        }
    };
    let is_time: fn(&Type) -> bool = |data_type| *data_type == Type::Timestamptz;
    let is_location: fn(&Type) -> bool = |data_type| matches!(data_type, Type::Geometry(_, None | Some(WGS84)));
    let first = |fits: fn(&Type) -> bool| columns.iter().position(|column| fits(&column.data_type));
    let named_text = columns.iter().position(|column| column.name == "text" && column.data_type.is_text());
    let time = choose("time", is_time, "timestamptz", first(is_time))?;
    let location = choose("location", is_location, "geometry, in SRID 4326", first(is_location))?;
    let keywords = choose("keywords", Type::is_text, "text", named_text)?;
    let time = time.unwrap_or_else(|| {
        let name = if position_of(&columns, "time").is_ok() { "arrival_time" } else { "time" };
        columns.push(Column { hidden: true, ..Column::new(name, Type::Timestamptz) });
        columns.len() - 1
    });
    columns[time].not_null = true;
    if let Some(Type::Geometry(_, srid)) = location.map(|position| &mut columns[position].data_type) {
        *srid = Some(WGS84);
    }
    check_names(&columns)?;
    Ok((columns, IndexedColumns { time, location, keywords }))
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
            let count = value.map_or(Some(DEFAULT_REPLICAS), |text| text.parse().ok());
            stream.replicas = count
                .filter(|count| (1..=MAX_REPLICAS).contains(count))
                .ok_or_else(|| invalid().hint(format_args!("A stream has 1 to {MAX_REPLICAS} copies.")))?;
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
            return Err(
                error.hint("The options are time, location, keywords, stop_words, retention, max_size and replicas.")
            );
        }
    }
    Ok(())
}

fn alter_stream(
    name: &str,
    changes: &[Alteration],
    context: &Arc<PlanContext>,
    transaction: &mut Transaction,
) -> Result<()> {
    let Relation::Stream(stream) = Target::new(name, context)?.relation else {
        return Err(Error::unsupported("altering a table").hint("Use CREATE TABLE ... AS."));
    };
    let mut altered = StreamDefinition::clone(&stream.definition);
    for change in changes {
        match change {
            Alteration::Set(options) => {
                options.iter().try_for_each(|(option, value)| set_option(&mut altered, option, value.as_deref()))?
            }
            Alteration::AddColumn { column, if_not_exists: true }
                if position_of(&altered.columns, &column.name).is_ok() =>
            {
                context.eval.client.notice(format_args!("column \"{}\" already exists, skipping", column.name))?;
            }
            Alteration::AddColumn { column, .. }
                if column.not_null || column.default.is_some() || column.generated.is_some() =>
            {
                let error = Error::unsupported("adding a column that is NOT NULL, has a default or is generated");
                return Err(
                    error.detail("The rows of a stream never change, so the earlier ones hold NULL in a new column.")
                );
            }
            Alteration::AddColumn { column, .. } => {
                altered.columns.push(Column::new(&column.name, column.data_type.clone()))
            }
        }
    }
    check_names(&altered.columns)?;
    Ok(transaction.change(Change::AlterStream { from: stream.definition.clone(), to: Arc::new(altered) })?)
}
