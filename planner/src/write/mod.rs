//! INSERT, UPDATE and DELETE, and the completion of given columns to whole rows.

mod bulk;
mod insert;
mod into;
mod messages;
mod modify;
mod row;
mod store;
mod target;

use std::sync::Arc;

use stardb_query::PlanContext;
use stardb_query::binder::{Plan, Returned};
use stardb_syntax::ast;
use stardb_types::Result;

pub(crate) use self::insert::{insert, insert_rows, reads_rows};
pub use self::into::store_into;
pub(crate) use self::modify::{delete, update};
pub use self::row::InsertCache;
pub(crate) use self::store::{describe_key, key_error};
pub(crate) use self::target::{Target, compile_check, compile_generated};

/// What a statement has written. A statement that is only described writes nothing.
pub(crate) struct Written {
    pub count: usize,
    /// The plan of the RETURNING clause.
    pub returning: Option<Plan>,
}

impl Written {
    /// Counts some rows, and plans a RETURNING clause over them.
    fn new(
        items: Option<&Vec<ast::SelectItem>>,
        target: &Target,
        alias: &str,
        returned: Returned,
        with: Option<&ast::With>,
        context: &Arc<PlanContext>,
    ) -> Result<Self> {
        let count = returned.rows.num_rows();
        let returning = items.map(|items| Plan::of_returning(items, alias, target.columns(), returned, with, context));
        Ok(Self { count, returning: returning.transpose()? })
    }
}

/// Whether an expression is the word DEFAULT.
fn is_default(expr: &ast::Expr) -> bool {
    matches!(expr, ast::Expr::Identifier(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("default"))
}
