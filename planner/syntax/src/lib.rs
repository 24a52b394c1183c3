//! From text to [`Statement`]s.
//!
//! Queries and expressions are sqlparser's, in its PostgreSQL dialect, after a token rewrite has
//! turned STAR's words into operators. The statements around them are parsed here, so that a
//! clause which StarDB would ignore is refused instead.

pub mod copy_format;
mod dialect;
mod names;
mod parser;
mod statement;
mod tokens;
mod window;

pub use datafusion::sql::sqlparser::ast;

pub use copy_format::{CopyFormat, CopyOption, Encoding, Header};
pub use names::{function_name, normalise, quoted, relation_name};
pub use parser::{parse, parse_expression, parse_type, resolve_type, select_columns};
pub use statement::*;
pub use tokens::memory_to_run;
pub use window::Window;
