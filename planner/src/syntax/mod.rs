//! From text to [`Statement`]s.
//!
//! Queries and expressions are sqlparser's, in its PostgreSQL dialect, after a token rewrite has
//! turned STAR's words into operators. The statements around them are parsed here, so that a
//! clause which StarDB would ignore is refused instead.

mod copy;
mod definition;
mod dialect;
mod parser;
mod session;
mod statement;
mod tokens;
mod type_name;
mod window;

pub(crate) use datafusion::sql::sqlparser::ast;

pub use self::copy::quoted;
pub(crate) use self::copy::select_columns;
pub use self::parser::parse;
pub(crate) use self::parser::{function_name, normalise, parse_expression, relation_name};
pub use self::statement::*;
pub use self::tokens::memory_to_run;
pub(crate) use self::tokens::restore_words;
pub use self::type_name::parse_type;
pub(crate) use self::type_name::resolve_type;
pub(crate) use self::window::Window;
