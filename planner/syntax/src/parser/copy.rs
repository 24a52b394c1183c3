//! Parses COPY, with its options in parentheses or in the old form without.

use datafusion::sql::sqlparser::tokenizer::Token;
use stardb_types::{Error, Result};

use super::Parser;
use crate::names::quoted;
use crate::{CopyFormat, CopyOption, Query, Statement};

/// A query for some columns of a relation, or for all of them.
pub fn select_columns(relation: &str, columns: &[String]) -> Result<Query> {
    let list = columns.iter().map(|name| quoted(name)).collect::<Vec<_>>().join(", ");
    Parser::new(&format!("SELECT {} FROM {}", if list.is_empty() { "*" } else { &list }, quoted(relation)))?.query()
}

impl Parser<'_> {
    pub(super) fn copy(&mut self) -> Result<Statement> {
        let mut whole = None;
        let query = if *self.peek() == Token::LParen {
            self.parenthesised(Self::query)?
        } else {
            let relation = self.relation()?;
            let columns = self.optional_list(Self::name)?;
            if self.accept("FROM") {
                return Ok(Statement::CopyFrom { relation, columns, format: self.copy_format()? });
            }
            whole = columns.is_empty().then(|| relation.clone());
            select_columns(&relation, &columns)?
        };
        self.expect("TO")?;
        Ok(Statement::CopyTo { query, whole, format: self.copy_format()? })
    }

    fn copy_format(&mut self) -> Result<CopyFormat> {
        if self.accept_any(&["STDIN", "STDOUT"]).is_none() {
            return Err(Error::unsupported("COPY with a file or program on the server")
                .hint("Use psql's \\copy, or STDIN and STDOUT."));
        }
        self.accept_any(&["WITH", "USING"]);
        let mut options = self.optional_list(|parser| {
            let name = parser.name()?;
            let values = match parser.peek() {
                Token::Comma | Token::RParen => Vec::new(),
                _ => parser.copy_values()?,
            };
            Ok(CopyOption { name, values })
        })?;
        while !self.at_end() {
            options.push(self.old_copy_option()?);
        }
        CopyFormat::new(options)
    }

    fn copy_values(&mut self) -> Result<Vec<String>> {
        if self.accept_token(Token::Mul) {
            return Ok(vec!["*".to_owned()]);
        }
        match self.peek() {
            Token::LParen => self.optional_list(Self::name),
            _ => Ok(vec![self.text()?]),
        }
    }

    fn old_copy_option(&mut self) -> Result<CopyOption> {
        let (name, values) = if let Some(format) = self.accept_any(&["csv", "binary"]) {
            ("format".to_owned(), vec![format.to_owned()])
        } else if let Some(flag) = self.accept_any(&["header", "freeze"]) {
            (flag.to_owned(), Vec::new())
        } else if let Some(phrase) = self.accept_any(&["force quote", "force not null", "force null"]) {
            (
                phrase.replace(' ', "_"),
                if self.accept_token(Token::Mul) { vec!["*".to_owned()] } else { self.list(Self::name)? },
            )
        } else if let Some(name) = self.accept_any(&["delimiter", "null", "quote", "escape", "encoding"]) {
            self.accept("AS");
            (name.to_owned(), vec![self.text()?])
        } else {
            return Err(self.unsupported("the COPY clause "));
        };
        Ok(CopyOption { name, values })
    }
}
