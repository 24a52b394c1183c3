//! From text to [`Statement`]s.
//!
//! Queries and expressions are sqlparser's, in its PostgreSQL dialect, after a token rewrite has
//! turned STAR's words into operators. The statements around them are parsed here, so that a
//! clause which StarDB would ignore is refused instead.

pub mod copy_format;
mod dialect;
mod forms;
mod long_texts;
mod names;
mod parser;
mod spelling;
mod statement;
mod tokens;
mod value_rows;

pub use datafusion::sql::sqlparser::ast;

pub use copy_format::{CopyFormat, CopyOption, Encoding, Header};
pub use forms::{DISTINCT, VARIADIC};
pub use names::{function_name, is_user_schema, normalise, position_of, quoted, relation_name};
pub use parser::{
    Window, interval_fields, names_in, parse, parse_each_value, parse_expression, parse_query, parse_type,
    plain_values, resolve_type, select_columns, with_name_replaced,
};
pub use spelling::{ALL_FIELDS, ROWS_FROM};
pub use statement::*;
pub use tokens::memory_to_run;
pub use value_rows::{Constant, ConstantKind, ValueRows};
