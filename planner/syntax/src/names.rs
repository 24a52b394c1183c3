//! Identifiers as PostgreSQL reads them.

use stardb_types::{Result, bail};

use crate::ast;

/// A name as PostgreSQL keeps it: in lower case unless it is quoted.
pub fn normalise(name: &ast::Ident) -> String {
    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_ascii_lowercase() }
}

/// The name of a function or type, without a schema that is on the search path.
pub fn function_name(name: &ast::ObjectName) -> String {
    match parts(name).as_slice() {
        [schema, name] if schema == "pg_catalog" || schema == "public" => name.clone(),
        parts => parts.join("."),
    }
}

/// Whether a schema is one of the user's relations: `public`, or that of the session's temporary tables.
pub fn is_user_schema(schema: &str) -> bool {
    matches!(schema, "public" | "pg_temp")
}

/// The name of one of the user's objects, which is the same in all schemas.
pub fn relation_name(name: &ast::ObjectName) -> Result<String> {
    match parts(name).as_slice() {
        [name] => Ok(name.clone()),
        [.., schema, name] if is_user_schema(schema) => Ok(name.clone()),
        [.., schema, _] if ["star", "pg_catalog", "information_schema"].contains(&schema.as_str()) => {
            bail!(InsufficientPrivilege, "permission denied for schema {schema}")
        }
        [.., schema, _] => bail!(InvalidSchemaName, "schema \"{schema}\" does not exist"),
        [] => bail!(SyntaxError, "\"{name}\" is not a name"),
    }
}

fn parts(name: &ast::ObjectName) -> Vec<String> {
    name.0.iter().filter_map(ast::ObjectNamePart::as_ident).map(normalise).collect()
}

/// Quotes a name, so that SQL reads it back unchanged whatever characters it has.
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Where a token is, unless it was not in the text.
pub fn position_of(place: datafusion::sql::sqlparser::tokenizer::Location) -> Option<stardb_types::Position> {
    (place.line > 0).then_some(stardb_types::Position::At(place.line as u32, place.column as u32))
}
