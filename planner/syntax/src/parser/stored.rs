//! Finds and changes the names of columns in the text of a stored expression, such as a check.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast;
use stardb_types::Result;

use super::Parser;
use crate::normalise;

fn identifiers(parser: &mut Parser) -> Result<Vec<ast::Ident>> {
    let mut found = Vec::new();
    _ = ast::visit_expressions(&parser.inner.parse_expr()?, |part| {
        if let ast::Expr::Identifier(identifier) = part {
            found.push(identifier.clone());
        }
        ControlFlow::<()>::Continue(())
    });
    found.sort_by_key(|identifier| identifier.span.start);
    found.dedup_by_key(|identifier| identifier.span.start);
    Ok(found)
}

/// The names that stand alone in an expression, in their order.
pub fn names_in(expression: &str) -> Result<Vec<String>> {
    Ok(identifiers(&mut Parser::new(expression)?)?.iter().map(normalise).collect())
}

/// An expression with each use of a name replaced by some text.
pub fn with_name_replaced(expression: &str, name: &str, replacement: &str) -> Result<String> {
    let mut parser = Parser::new(expression)?;
    let mut text = String::new();
    let mut copied = 0;
    for identifier in identifiers(&mut parser)?.iter().filter(|identifier| normalise(identifier) == name) {
        text += &expression[copied..parser.offset(identifier.span.start).max(copied)];
        text += replacement;
        copied = parser.offset(identifier.span.end).max(copied);
    }
    Ok(text + &expression[copied..])
}
