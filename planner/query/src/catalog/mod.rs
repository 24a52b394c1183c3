//! The system views, which describe the database: StarDB's own in the schema `star`, and as much of `pg_catalog`,
//! `information_schema` and PostGIS's views as clients read.
//!
//! A system view is computed from the statement's snapshot when a query reads it. Streams appear as tables, and
//! continuous queries as materialized views.

mod activity;
mod cluster;
mod constraints;
mod functions;
mod objects;
mod pg_catalog;
mod standard;
mod star;
#[cfg(debug_assertions)]
mod testing;
mod wanted;

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::logical_expr::Expr;
use stardb_storage::Type;
use stardb_syntax::parse_type;
use stardb_types::value::Value;
use stardb_types::{OutputColumn, Result};

pub use self::functions::reference_type;
use self::objects::Object;
use self::wanted::wanted_queries;
use crate::PlanContext;
use crate::scan::LeafSource;

/// A row's values by column name. The other columns take their defaults.
type Row = Vec<(&'static str, Value<'static>)>;

/// Builds a [`Row`] from `name: value` pairs.
macro_rules! row {
    ($($name:ident: $value:expr),* $(,)?) => {
        vec![$((stringify!($name), stardb_types::value::Value::from($value).into_owned())),*]
    };
}
use row;
use stardb_functions::function::{Function, FunctionRegistry};
use std::sync::LazyLock;

struct SystemView {
    schema: &'static str,
    name: &'static str,
    /// As in `oid oid, relkind char = r`. A column without a default is NULL unless a row gives it.
    columns: &'static str,
    rows: RowSource,
}

enum RowSource {
    Catalog(fn(&PlanContext) -> Vec<Row>),
    /// The rows of some relations, which are all but the continuous queries that the scan's conditions rule out.
    Relations(fn(&PlanContext, Vec<Object>) -> Vec<Row>),
    /// Rows that may need segments read from their files, or a request to other nodes, and so can fail.
    Stored(fn(&PlanContext) -> Result<Vec<Row>>),
    /// Rows from a function that is given the scan's conditions, and may leave out the rows that fail them.
    WithPushdown(fn(&PlanContext, &[Expr]) -> Result<Vec<Row>>),
}

fn views() -> impl Iterator<Item = &'static SystemView> {
    [star::VIEWS, cluster::VIEWS, activity::VIEWS, pg_catalog::VIEWS, standard::VIEWS].into_iter().flatten()
}

impl SystemView {
    /// The columns, each with the text of its default.
    fn columns(&self) -> Result<Vec<(OutputColumn, Option<&'static str>)>> {
        let column = |written: &'static str| {
            let (declaration, default) = written
                .split_once('=')
                .map_or((written, None), |(declaration, default)| (declaration, Some(default.trim())));
            let (name, type_name) = declaration.trim().split_once(' ').unwrap_or_default();
            let data_type = if type_name == "char" { Type::Char } else { parse_type(type_name)? };
            Ok((OutputColumn::new(name, data_type), default))
        };
        self.columns.split(',').map(column).collect()
    }
}

/// The scan of a system view, if there is one of that name.
pub fn view(schema: Option<&str>, name: &str, context: &Arc<PlanContext>) -> Result<Option<LeafSource>> {
    let is_match = |view: &&SystemView| {
        view.name == name
            && schema.map_or(matches!(view.schema, "pg_catalog" | "public"), |schema| schema == view.schema)
    };
    let Some(view) = views().find(is_match) else {
        return Ok(None);
    };
    let columns = view.columns()?.into_iter().map(|(column, _)| column).collect::<Vec<_>>();
    let context = context.clone();
    Ok(Some(LeafSource::with_pushdown(name, OutputColumn::schema(&columns), move |conditions| {
        rows_of(view, conditions, &context)
    })))
}

fn rows_of(view: &SystemView, conditions: &[Expr], context: &PlanContext) -> Result<RecordBatch> {
    let (columns, defaults): (Vec<_>, Vec<_>) = view.columns()?.into_iter().unzip();
    let complete = |row: Row| {
        let cell = |(column, default): (&OutputColumn, &Option<&'static str>)| match row
            .iter()
            .find(|(name, _)| *name == column.name)
        {
            Some((_, Value::Text(text))) if column.data_type == Type::Char => {
                Ok(Value::parse(text, &Type::Char, &context.eval.locale())?.into_owned())
            }
            Some((_, value)) => Ok(value.clone()),
            None => {
                default.map_or(Ok(Value::Null), |text| Value::parse(text, &column.data_type, &context.eval.locale()))
            }
        };
        columns.iter().zip(&defaults).map(cell).collect::<Result<Vec<_>>>()
    };
    let rows = match view.rows {
        RowSource::Catalog(rows) => rows(context),
        RowSource::Relations(rows) => {
            rows(context, Object::with_queries(&context.eval, wanted_queries(&context.eval, conditions)))
        }
        RowSource::Stored(rows) => rows(context)?,
        RowSource::WithPushdown(rows) => rows(context, conditions)?,
    };
    let rows = rows.into_iter().map(complete).collect::<Result<Vec<_>>>()?;
    OutputColumn::batch(&columns, &rows)
}

/// Every scalar function and operator: the built-in ones, and those that read the catalog.
pub fn function_registry() -> &'static FunctionRegistry {
    static REGISTRY: LazyLock<FunctionRegistry> = LazyLock::new(|| {
        let mut registry = stardb_functions::scalar::registry();
        functions::register(&mut registry);
        #[cfg(debug_assertions)]
        testing::register(&mut registry);
        registry
    });
    &REGISTRY
}

/// The overloads that users call by name, in a fixed order.
fn listed_functions() -> &'static [&'static Function] {
    static LISTED: LazyLock<Vec<&Function>> = LazyLock::new(|| {
        let is_word = |name: &str| name.starts_with(char::is_lowercase) && !name.contains(' ');
        let mut functions: Vec<_> = function_registry().all().filter(|function| is_word(function.name)).collect();
        functions.sort_by_key(|function| function.name);
        functions
    });
    &LISTED
}
