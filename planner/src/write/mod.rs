//! INSERT, UPDATE and DELETE, and the completion of given columns to whole rows.

mod insert;
mod modify;
mod row;
mod target;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use stardb_query::PlanContext;
use stardb_query::binder::{Plan, scalar};
use stardb_syntax::ast;
use stardb_types::Result;

pub(crate) use self::insert::{insert, reads_rows};
pub(crate) use self::modify::{delete, update};
pub use self::row::InsertCache;
pub(crate) use self::target::{Target, compile_generated};

/// What a statement has written. A statement that is only described writes nothing.
pub(crate) struct Written {
    pub count: usize,
    /// The plan of the RETURNING clause.
    pub returning: Option<Plan>,
}

/// `FROM name AS alias`.
fn from(name: &str, alias: Option<ast::Ident>) -> ast::TableWithJoins {
    let relation = ast::TableFactor::Table {
        name: ast::Ident::with_quote('"', name).into(),
        alias: alias.map(|name| ast::TableAlias { explicit: true, name, columns: Vec::new(), at: None }),
        args: None,
        with_hints: Vec::new(),
        version: None,
        with_ordinality: false,
        partitions: Vec::new(),
        json_path: None,
        sample: None,
        index_hints: Vec::new(),
    };
    ast::TableWithJoins { relation, joins: Vec::new() }
}

/// Plans a RETURNING clause over the rows that a statement has written or deleted.
fn returning(
    items: Option<&Vec<ast::SelectItem>>,
    target: &Target,
    alias: Option<ast::Ident>,
    rows: &[RecordBatch],
    context: &Arc<PlanContext>,
) -> Result<Option<Plan>> {
    const WRITTEN: &str = "\u{3}written";
    let Some(items) = items else { return Ok(None) };
    let rows = arrow::compute::concat_batches(&target.schema, rows)?;
    let shown: Vec<_> = (0..rows.num_columns()).filter(|column| !target.columns()[*column].hidden).collect();
    let alias = alias.unwrap_or_else(|| ast::Ident::with_quote('"', target.name()));
    let query = scalar::select(items.clone(), vec![from(WRITTEN, Some(alias))], None)?;
    Plan::with_locals(&query, HashMap::from([(WRITTEN.to_owned(), rows.project(&shown)?)]), context).map(Some)
}

/// Whether an expression is the word DEFAULT.
fn is_default(expr: &ast::Expr) -> bool {
    matches!(expr, ast::Expr::Identifier(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("default"))
}
