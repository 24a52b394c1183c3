//! Resolves the table or model that a call of `region_of`, `nearest_of` or `topic_of` names.

use stardb_functions::scalar::extract;
use stardb_storage::{Relation, Type};
use stardb_syntax::ast;
use stardb_types::{Code, Result};

use super::forms::arguments;
use crate::PlanContext;

/// Records what a call depends on, and gives the type of the column that it looks up, if it does.
pub(super) fn resolve(name: &str, function: &ast::Function, context: &PlanContext) -> Result<Option<Type>> {
    let given = arguments(function)?;
    let is_topic = name == "topic_of";
    let literal = |position: usize| match given.get(position) {
        Some(ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::SingleQuotedString(text), .. })) => Ok(text),
        _ => {
            let form = if is_topic { "text, 'model'" } else { "loc, 'table', 'column'" };
            let error = Code::UndefinedFunction.error(format_args!("{name} takes its names as string literals"));
            Err(error.hint(format_args!("Write {name}({form}).")))
        }
    };
    context.staleness.clone().map_or(Ok(()), Err)?;
    if is_topic {
        context.dependencies.note_model(&extract::model(literal(1)?, &context.eval)?.name);
        return Ok(None);
    }
    let (table, column) = extract::table(literal(1)?, literal(2)?, &context.eval)?;
    context.dependencies.note_read(&Relation::Table(table.clone()));
    Ok(Some(table.definition.columns[column].data_type.clone()))
}
