//! Parses ALTER of a stream, a table or a topic model.

use datafusion::sql::sqlparser::tokenizer::Token;
use stardb_types::{Error, Result};

use super::Parser;
use super::columns::DEFAULT_PRECEDENCE;
use crate::statement::{Alteration, ColumnChange, Definition, ObjectKind};

impl Parser<'_> {
    pub(super) fn alter(&mut self) -> Result<Definition> {
        if self.accept("TOPIC MODEL") {
            let model = self.relation()?;
            self.expect("RENAME TOPIC")?;
            let topic = self.text()?;
            self.expect("TO")?;
            return Ok(Definition::RenameTopic { model, topic, label: self.text()? });
        }
        let kind = match self.accept_any(&["STREAM", "TABLE"]) {
            Some("STREAM") => ObjectKind::Stream,
            Some(_) => ObjectKind::Table,
            None => return Err(self.unsupported("ALTER ")),
        };
        let if_exists = self.accept("IF EXISTS");
        self.accept("ONLY");
        let name = self.relation()?;
        let changes = if self.accept("RENAME") { vec![self.rename()?] } else { self.list(Self::alteration)? };
        Ok(Definition::Alter { kind, name, if_exists, changes })
    }

    fn rename(&mut self) -> Result<Alteration> {
        if self.accept("TO") {
            return self.name().map(Alteration::Rename);
        }
        let is_constraint = self.accept_any(&["CONSTRAINT", "COLUMN"]) == Some("CONSTRAINT");
        let from = self.name()?;
        self.expect("TO")?;
        let to = self.name()?;
        Ok(if is_constraint {
            Alteration::RenameConstraint { from, to }
        } else {
            Alteration::RenameColumn { from, to }
        })
    }

    fn alteration(&mut self) -> Result<Alteration> {
        let verbs =
            ["ADD COLUMN", "ADD", "DROP CONSTRAINT", "DROP COLUMN", "DROP", "ALTER COLUMN", "ALTER", "SET", "RESET"];
        Ok(match self.accept_any(&verbs) {
            Some("ADD") if let Some(constraint) = self.table_constraint()? => Alteration::AddConstraint(constraint),
            Some("ADD COLUMN" | "ADD") => {
                let if_not_exists = self.accept("IF NOT EXISTS");
                let mut constraints = Vec::new();
                Alteration::AddColumn { column: self.column(&mut constraints)?, constraints, if_not_exists }
            }
            Some(verb @ ("DROP CONSTRAINT" | "DROP COLUMN" | "DROP")) => {
                let if_exists = self.accept("IF EXISTS");
                let name = self.name()?;
                let cascade = self.accept_any(&["CASCADE", "RESTRICT"]) == Some("CASCADE");
                match verb {
                    "DROP CONSTRAINT" => Alteration::DropConstraint { name, if_exists },
                    _ => Alteration::DropColumn { name, if_exists, cascade },
                }
            }
            Some("ALTER COLUMN" | "ALTER") => Alteration::Column { name: self.name()?, change: self.column_change()? },
            Some("SET") if *self.peek() == Token::LParen => Alteration::Set(self.options()?),
            Some("RESET") => {
                Alteration::Set(self.parenthesised(|parser| parser.list(|parser| Ok((parser.name()?, None))))?)
            }
            _ => return Err(self.unsupported("ALTER ... ")),
        })
    }

    fn column_change(&mut self) -> Result<ColumnChange> {
        let verbs = [
            "SET DEFAULT",
            "DROP DEFAULT",
            "SET NOT NULL",
            "DROP NOT NULL",
            "DROP IDENTITY",
            "RESTART WITH",
            "RESTART",
        ];
        Ok(match self.accept_any(&verbs) {
            Some("SET DEFAULT") => ColumnChange::Default(Some(self.expression_text(DEFAULT_PRECEDENCE)?)),
            Some("DROP DEFAULT") => ColumnChange::Default(None),
            Some("SET NOT NULL") => ColumnChange::NotNull(true),
            Some("DROP NOT NULL") => ColumnChange::NotNull(false),
            Some("DROP IDENTITY") => ColumnChange::DropIdentity,
            Some("RESTART") if self.at_end() || *self.peek() == Token::Comma => ColumnChange::Restart(None),
            Some(_) => ColumnChange::Restart(Some(self.integer()?)),
            None if self.accept_any(&["TYPE", "SET DATA TYPE"]).is_some() => {
                let hint = "Add a column of the new type, UPDATE it, drop the old one, and rename the new one.";
                return Err(Error::unsupported("changing a column's type").hint(hint));
            }
            None => return Err(self.unsupported("ALTER COLUMN ... ")),
        })
    }
}
