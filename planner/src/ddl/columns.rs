//! Declares the columns of a stream or a table.

use std::collections::HashSet;
use std::sync::Arc;

use stardb_query::PlanContext;
use stardb_query::binder::scalar::Compiled;
use stardb_storage::space::WGS84;
use stardb_storage::{Column, Computed, Identity, IndexedColumns, LookupSources, Transaction, Type};
use stardb_syntax::{ColumnSpec, IdentitySpec, Options, parse_expression};
use stardb_types::value::Value;
use stardb_types::{Code, Error, Result, bail};

use crate::write::compile_generated;

const MAX_COLUMNS: usize = 1600;

pub(super) fn position_of(columns: &[Column], name: &str) -> Result<usize> {
    match columns.iter().position(|column| column.name == name) {
        Some(position) => Ok(position),
        None => bail!(UndefinedColumn, "column \"{name}\" does not exist"),
    }
}

pub(super) fn check_names(columns: &[Column]) -> Result<()> {
    if columns.is_empty() || columns.len() > MAX_COLUMNS {
        bail!(TooManyColumns, "a stream or table has 1 to {MAX_COLUMNS} columns");
    }
    let mut seen = HashSet::new();
    match columns.iter().find(|column| !seen.insert(&column.name)) {
        Some(column) => bail!(DuplicateColumn, "column \"{}\" specified more than once", column.name),
        None => Ok(()),
    }
}

/// A context that records only the dependencies of what is bound in it from now on.
pub(super) fn fresh_context(context: &PlanContext) -> Arc<PlanContext> {
    Arc::new(context.at_snapshot(context.eval.snapshot.clone()))
}

pub(super) fn compile_default(text: &str, column: &Column, context: &PlanContext) -> Result<Compiled> {
    Compiled::new(&parse_expression(text)?, Column::schema(&[]), |_| true, &column.data_type, &fresh_context(context))
}

/// The first value of a column's sequence.
pub(super) fn first_value(start: Option<i64>, increment: i64, column: &Column) -> Result<i64> {
    let first = start.unwrap_or(increment.signum());
    if !column.data_type.is_integer() {
        bail!(InvalidParameterValue, "identity column type must be smallint, integer, or bigint");
    } else if increment == 0 {
        bail!(InvalidParameterValue, "INCREMENT must not be zero");
    } else if Value::Int(first).fit(&column.data_type).is_err() {
        bail!(InvalidParameterValue, "the first value of column \"{}\" is out of its range", column.name);
    }
    Ok(first)
}

pub(super) fn new_identity(spec: IdentitySpec, column: &Column, transaction: &Transaction) -> Result<Identity> {
    let IdentitySpec { start, increment, is_always, is_serial } = spec;
    let first = first_value(start, increment, column)?;
    Ok(Identity { sequence: transaction.new_id(), first, start: first, increment, is_always, is_serial })
}

/// A column whose expression is yet to be [declared](declare_at).
pub(super) fn new_column(spec: &ColumnSpec, context: &PlanContext, transaction: &Transaction) -> Result<Column> {
    let column = Column::new(&spec.name, spec.data_type.clone());
    let computed = match (spec.default.clone(), spec.generated.clone(), spec.identity) {
        (default, None, None) => default.map(Computed::Default),
        (None, Some(expression), None) => Some(Computed::Generated {
            expression,
            zone: context.eval.settings.get("TimeZone")?.to_owned(),
            regions: Default::default(),
            uses: LookupSources::default(),
        }),
        (None, None, Some(identity)) => Some(Computed::Identity(new_identity(identity, &column, transaction)?)),
        (.., None) => bail!(SyntaxError, "column \"{}\" has both a default and a generation expression", spec.name),
        _ => bail!(SyntaxError, "column \"{}\" has both a sequence and an expression", spec.name),
    };
    Ok(Column { not_null: spec.not_null || spec.identity.is_some(), computed, ..column })
}

/// Checks a column's expression, and records what it depends on.
fn declare_at(columns: &mut [Column], position: usize, context: &PlanContext) -> Result<()> {
    let context = &fresh_context(context);
    let column = &columns[position];
    match &column.computed {
        Some(Computed::Default(text)) => _ = compile_default(text, column, context)?,
        Some(Computed::Generated { expression, .. })
            if !compile_generated(columns, position, expression, context)?.is_immutable =>
        {
            let error = Code::InvalidObjectDefinition
                .error(format_args!("the generation expression of column \"{}\" is not immutable", column.name));
            return Err(error.hint("Use DEFAULT."));
        }
        _ => {}
    }
    if let Some(Computed::Generated { regions, uses, .. }) = &mut columns[position].computed {
        if context
            .dependencies
            .reads()
            .iter()
            .filter_map(|read| context.eval.snapshot.with_id(read.id))
            .any(|table| table.is_temporary())
        {
            return Err(Error::unsupported("a column that is generated from a temporary table"));
        }
        *regions = context.dependencies.regions_used();
        *uses = LookupSources { tables: context.dependencies.reads(), models: context.dependencies.models() };
    }
    Ok(())
}

pub(super) fn declare_last(columns: &mut [Column], context: &PlanContext) -> Result<()> {
    declare_at(columns, columns.len() - 1, context)
}

pub(super) fn declared_columns(
    specs: &[ColumnSpec],
    context: &PlanContext,
    transaction: &Transaction,
) -> Result<Vec<Column>> {
    let mut columns = specs.iter().map(|spec| new_column(spec, context, transaction)).collect::<Result<Vec<_>>>()?;
    check_names(&columns)?;
    (0..columns.len()).try_for_each(|position| declare_at(&mut columns, position, context))?;
    Ok(columns)
}

/// Chooses the indexed columns, and adds a hidden event time if there is none.
pub(super) fn stream_columns(mut columns: Vec<Column>, options: &Options) -> Result<(Vec<Column>, IndexedColumns)> {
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
