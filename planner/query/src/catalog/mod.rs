//! The system views, which describe the database: StarDB's own in the schema `star`, and as much of `pg_catalog`,
//! `information_schema` and PostGIS's views as clients read.
//!
//! A system view is computed from the statement's snapshot when a query reads it. Streams appear as tables, and
//! continuous queries as materialized views.

mod absent;
mod access;
mod activity;
mod cluster;
mod connectors;
mod constraints;
mod functions;
mod information_schema;
mod objects;
mod pg_catalog;
mod postgis;
mod references;
mod routines;
mod sequences;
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

use self::objects::Object;
pub use self::references::{reference_type, shown_by};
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
use stardb_functions::function::{Args, Dependence, FunctionRegistry};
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
    [
        star::VIEWS,
        cluster::VIEWS,
        connectors::VIEWS,
        activity::VIEWS,
        pg_catalog::VIEWS,
        routines::VIEWS,
        access::VIEWS,
        sequences::VIEWS,
        absent::VIEWS,
        information_schema::VIEWS,
        postgis::VIEWS,
    ]
    .into_iter()
    .flatten()
}

/// The function that gives the name for a column's value, if that is such as a `regproc`.
type ShownBy = Option<&'static str>;

struct ViewColumn {
    output: OutputColumn,
    default: Option<&'static str>,
    shown_by: ShownBy,
}

impl SystemView {
    const fn new(name: &'static str, columns: &'static str, rows: fn(&PlanContext) -> Vec<Row>) -> Self {
        Self { schema: "pg_catalog", name, columns, rows: RowSource::Catalog(rows) }
    }

    const fn of_relations(
        name: &'static str,
        columns: &'static str,
        rows: fn(&PlanContext, Vec<Object>) -> Vec<Row>,
    ) -> Self {
        Self { schema: "pg_catalog", name, columns, rows: RowSource::Relations(rows) }
    }

    const fn within(self, schema: &'static str) -> Self {
        Self { schema, ..self }
    }

    fn columns(&self) -> Result<Vec<ViewColumn>> {
        let column = |written: &'static str| {
            let (declaration, default) = written
                .split_once('=')
                .map_or((written, None), |(declaration, default)| (declaration, Some(default.trim())));
            let (name, type_name) = declaration.trim().split_once(' ').unwrap_or_default();
            let (data_type, shown_by) = match type_name {
                "char" => (Type::Char, None),
                "regproc" | "regtype" => (Type::Oid, shown_by(type_name)),
                "int2vector" => (Type::array_of(Type::Int2), shown_by("vector")),
                "oidvector" => (Type::array_of(Type::Oid), shown_by("vector")),
                other => (parse_type(other)?, None),
            };
            Ok(ViewColumn { output: OutputColumn::new(name, data_type), default, shown_by })
        };
        self.columns.split(',').map(column).collect()
    }
}

/// The scan of a system view, if there is one of that name, and the functions that show its columns.
pub fn view(
    schema: Option<&str>,
    name: &str,
    context: &Arc<PlanContext>,
) -> Result<Option<(LeafSource, Vec<ShownBy>)>> {
    let is_searched = |own: &str| {
        matches!(own, "pg_catalog" | "public") || context.eval.settings.search_path().any(|named| named == own)
    };
    let is_match = |view: &&SystemView| {
        view.name == name && schema.map_or_else(|| is_searched(view.schema), |schema| schema == view.schema)
    };
    let Some(view) = views().find(is_match) else {
        return Ok(None);
    };
    let (columns, shown_by): (Vec<_>, _) =
        view.columns()?.into_iter().map(|column| (column.output, column.shown_by)).unzip();
    let context = context.clone();
    let rows = move |conditions: &[Expr]| rows_of(view, conditions, &context);
    Ok(Some((LeafSource::with_pushdown(name, OutputColumn::schema(&columns), rows), shown_by)))
}

fn rows_of(view: &SystemView, conditions: &[Expr], context: &PlanContext) -> Result<RecordBatch> {
    let (columns, defaults): (Vec<_>, Vec<_>) =
        view.columns()?.into_iter().map(|column| (column.output, column.default)).unzip();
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

/// Adds a function that reads the catalog.
fn add_function(
    functions: &mut FunctionRegistry,
    name: &'static str,
    signature: &str,
    body: impl Fn(&Args) -> Result<Value<'static>> + Send + Sync + 'static,
) {
    functions.add(name, signature, body).depends_on(Dependence::Statement);
}

/// Every scalar function and operator: the built-in ones, and those that read the catalog.
pub fn function_registry() -> &'static FunctionRegistry {
    static REGISTRY: LazyLock<FunctionRegistry> = LazyLock::new(|| {
        let mut registry = stardb_functions::scalar::registry();
        for register in [
            functions::register,
            references::register,
            access::register,
            routines::register,
            sequences::register,
            postgis::register,
        ] {
            register(&mut registry);
        }
        #[cfg(debug_assertions)]
        testing::register(&mut registry);
        registry
    });
    &REGISTRY
}
