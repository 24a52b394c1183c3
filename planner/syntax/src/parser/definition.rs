//! Parses CREATE, ALTER, DROP and TRUNCATE.

use datafusion::sql::sqlparser::tokenizer::Token;
use stardb_types::{Error, Result, bail};

use super::Parser;
use crate::{Alteration, ColumnSpec, Definition, Object, ObjectKind, Options, Statement};

const NO_INDEX: &str = "indexes are not needed: StarDB indexes time, place and text by itself";

impl Parser<'_> {
    pub(super) fn definition(&mut self) -> Result<Option<Statement>> {
        let unneeded = [
            ("CREATE INDEX", "CREATE INDEX", NO_INDEX),
            ("DROP INDEX", "DROP INDEX", NO_INDEX),
            ("ANALYZE", "ANALYZE", "ANALYZE is not needed: StarDB keeps no statistics"),
            ("VACUUM", "VACUUM", "VACUUM is not needed: StarDB frees space by itself"),
        ];
        if let Some((_, tag, reason)) = unneeded.into_iter().find(|(phrase, ..)| self.accept(phrase)) {
            self.skip_to_end();
            return Ok(Some(Statement::Unneeded(tag, reason)));
        }
        if self.accept("CREATE EXTENSION") {
            self.accept("IF NOT EXISTS");
            let name = self.name()?;
            if !["postgis", "h3", "h3_postgis"].contains(&name.as_str()) {
                return Err(Error::unsupported(format_args!("extension \"{name}\"")));
            }
            self.skip_to_end();
            return Ok(Some(Statement::Unneeded(
                "CREATE EXTENSION",
                "the extension is not needed: its functions are built in",
            )));
        }
        let definition = match self.accept_any(&["CREATE", "ALTER", "DROP", "TRUNCATE"]) {
            Some("CREATE") => self.create()?,
            Some("ALTER") => self.alter()?,
            Some("DROP") => Definition::Drop {
                kind: self.kind("DROP ")?,
                if_exists: self.accept("IF EXISTS"),
                names: self.list(Self::relation)?,
                cascade: self.accept_any(&["CASCADE", "RESTRICT"]) == Some("CASCADE"),
            },
            Some(_) => {
                // `stream` may also be the relation's name, so it is a keyword only if another word follows.
                if self.next_is_one_of(&["TABLE", "STREAM"])
                    && matches!(self.inner.peek_nth_token_ref(1).token, Token::Word(_))
                {
                    self.inner.advance_token();
                }
                let names = self.list(Self::relation)?;
                self.accept_any(&["RESTART IDENTITY", "CONTINUE IDENTITY"]);
                self.accept_any(&["CASCADE", "RESTRICT"]);
                Definition::Truncate(names)
            }
            None => return Ok(None),
        };
        Ok(Some(Statement::Define(definition)))
    }

    fn kind(&mut self, verb: &str) -> Result<ObjectKind> {
        match self.accept_any(&["STREAM", "TABLE", "REGION", "TOPIC MODEL", "CONTINUOUS QUERY", "MATERIALIZED VIEW"]) {
            Some("STREAM") => Ok(ObjectKind::Stream),
            Some("TABLE") => Ok(ObjectKind::Table),
            Some("TOPIC MODEL") => Ok(ObjectKind::Model),
            Some("REGION") => Ok(ObjectKind::Region),
            Some(_) => Ok(ObjectKind::Query),
            None => Err(self.unsupported(verb)),
        }
    }

    fn create(&mut self) -> Result<Definition> {
        let replace = self.accept("OR REPLACE TOPIC MODEL");
        let kind = if replace { ObjectKind::Model } else { self.kind("CREATE ")? };
        let if_not_exists = self.accept("IF NOT EXISTS");
        let name = self.relation()?;
        let object = match kind {
            ObjectKind::Table if self.accept("AS") => Object::TableAs(self.query()?),
            ObjectKind::Table => {
                let (columns, primary_key) = self.columns()?;
                Object::Table { columns, primary_key }
            }
            ObjectKind::Stream => {
                let (columns, primary_key) = self.columns()?;
                if !primary_key.is_empty() {
                    return Err(
                        Error::unsupported("a primary key on a stream").hint("A stream is append-only. Use a table.")
                    );
                }
                let options = if self.accept("WITH") { self.options()? } else { Vec::new() };
                Object::Stream { columns, options }
            }
            ObjectKind::Model => {
                self.expect("FROM")?;
                let has_weights = self.accept("WEIGHTS");
                let query = self.parenthesised(Self::query)?;
                let options = if !has_weights && self.accept("WITH") { self.options()? } else { Vec::new() };
                Object::Model { query, training: (!has_weights).then_some(options), replace }
            }
            ObjectKind::Region => {
                self.expect("AS")?;
                Object::Region(Box::new(self.inner.parse_expr()?))
            }
            ObjectKind::Query => {
                let options = if self.accept("WITH") { self.options()? } else { Vec::new() };
                self.expect("AS")?;
                Object::Query(self.query()?, options)
            }
        };
        Ok(Definition::Create { name, if_not_exists, object })
    }

    /// Parses the column definitions, and returns them with the names of the primary key's columns.
    fn columns(&mut self) -> Result<(Vec<ColumnSpec>, Vec<String>)> {
        let mut keys = Vec::new();
        let columns = self.parenthesised(|parser| {
            parser.list(|parser| {
                if parser.accept("CONSTRAINT") {
                    parser.name()?;
                }
                if parser.accept("PRIMARY KEY") {
                    keys.push(parser.parenthesised(|parser| parser.list(Self::name))?);
                    return Ok(None);
                }
                if parser.next_is_one_of(&["UNIQUE", "CHECK", "FOREIGN", "LIKE"]) {
                    return Err(parser.unsupported("the constraint "));
                }
                parser.column(&mut keys).map(Some)
            })
        })?;
        if keys.len() > 1 {
            bail!(InvalidTableDefinition, "multiple primary keys are not allowed");
        }
        Ok((columns.into_iter().flatten().collect(), keys.concat()))
    }

    fn column(&mut self, keys: &mut Vec<Vec<String>>) -> Result<ColumnSpec> {
        let mut column = ColumnSpec {
            name: self.name()?,
            data_type: super::type_name::column_type(&self.inner.parse_data_type()?)?,
            not_null: false,
            default: None,
            generated: None,
        };
        // Above the precedence of NOT, so that an expression ends before NOT NULL.
        let expression = |parser: &mut Self, precedence: u8| {
            parser.with_text(|parser| Ok(parser.inner.parse_subexpr(precedence)?)).map(|(_, text)| Some(text))
        };
        loop {
            match self.accept_any(&["NOT NULL", "NULL", "PRIMARY KEY", "CONSTRAINT", "DEFAULT", "GENERATED ALWAYS AS"])
            {
                Some("NOT NULL") => column.not_null = true,
                Some("NULL") => {}
                Some("PRIMARY KEY") => keys.push(vec![column.name.clone()]),
                Some("CONSTRAINT") => _ = self.name()?,
                Some("DEFAULT") => column.default = expression(self, 60)?,
                Some(_) if !self.next_is_one_of(&["IDENTITY"]) => {
                    column.generated = self.parenthesised(|parser| expression(parser, 0))?;
                    self.accept("STORED");
                }
                _ if self.next_is_one_of(&["UNIQUE", "CHECK", "REFERENCES", "COLLATE", "IDENTITY", "GENERATED"]) => {
                    return Err(self.unsupported("the column option "));
                }
                _ => return Ok(column),
            }
        }
    }

    fn options(&mut self) -> Result<Options> {
        self.parenthesised(|parser| {
            parser.list(|parser| {
                let name = parser.name()?;
                parser.expect_token(Token::Eq)?;
                Ok((name, if parser.accept("NULL") { None } else { Some(parser.text()?) }))
            })
        })
    }

    fn alter(&mut self) -> Result<Definition> {
        if self.accept("TOPIC MODEL") {
            let model = self.relation()?;
            self.expect("RENAME TOPIC")?;
            let topic = self.text()?;
            self.expect("TO")?;
            return Ok(Definition::RenameTopic { model, topic, label: self.text()? });
        }
        if self.accept_any(&["STREAM", "TABLE"]).is_none() {
            return Err(self.unsupported("ALTER "));
        }
        let name = self.relation()?;
        let changes = self.list(|parser| match parser.accept_any(&["ADD COLUMN", "ADD", "SET", "RESET"]) {
            Some("SET") => Ok(Alteration::Set(parser.options()?)),
            Some("RESET") => {
                Ok(Alteration::Set(parser.parenthesised(|parser| parser.list(|parser| Ok((parser.name()?, None))))?))
            }
            Some(_) if !parser.next_is_one_of(&["CONSTRAINT", "PRIMARY", "UNIQUE", "CHECK", "FOREIGN"]) => {
                let if_not_exists = parser.accept("IF NOT EXISTS");
                let mut keys = Vec::new();
                let column = parser.column(&mut keys)?;
                match keys.is_empty() {
                    true => Ok(Alteration::AddColumn { column, if_not_exists }),
                    false => Err(Error::unsupported("adding a primary key")),
                }
            }
            _ => Err(parser.unsupported("ALTER ... ")),
        })?;
        Ok(Definition::AlterStream { name, changes })
    }
}
