//! Parses CREATE, DROP, VACUUM and TRUNCATE.

use datafusion::sql::sqlparser::tokenizer::Token;
use stardb_storage::Temporary;
use stardb_types::{Error, Result};

use super::Parser;
use crate::statement::Command;
use crate::{Definition, IndexSpec, Object, ObjectKind, Options, QuerySpec, Statement};

const NO_INDEX: &str =
    "the index is not needed: StarDB indexes time, place and text by itself, and plain columns on request";

impl Parser<'_> {
    pub(super) fn definition(&mut self) -> Result<Option<Statement>> {
        if self.accept("CREATE INDEX") {
            return self.create_index().map(Some);
        }
        if self.accept("CREATE UNIQUE INDEX") {
            return self.create_unique_index().map(|definition| Some(Statement::Define(definition)));
        }
        if self.accept_any(&["CREATE SCHEMA IF NOT EXISTS", "ALTER SCHEMA"]).is_some() {
            self.public_schema()?;
            let tag = if self.accept("OWNER TO") { self.grantee().map(|_| "ALTER SCHEMA")? } else { "CREATE SCHEMA" };
            return Ok(Some(Statement::Unneeded(tag, "the schema public is built in")));
        }
        if self.accept("DROP INDEX") {
            self.accept("CONCURRENTLY");
            self.accept("IF EXISTS");
            let names = self.list(Self::relation)?;
            self.accept_any(&["CASCADE", "RESTRICT"]);
            return Ok(Some(Statement::Define(Definition::DropIndex(names))));
        }
        if self.accept("ANALYZE") {
            self.skip_to_end();
            return Ok(Some(Statement::Unneeded("ANALYZE", "ANALYZE is not needed: StarDB keeps no statistics")));
        }
        if self.accept("VACUUM") {
            return self.vacuum().map(|names| Some(Statement::Session(Command::Vacuum(names))));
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
                let restarts_identity =
                    self.accept_any(&["RESTART IDENTITY", "CONTINUE IDENTITY"]) == Some("RESTART IDENTITY");
                self.accept_any(&["CASCADE", "RESTRICT"]);
                Definition::Truncate { names, restarts_identity }
            }
            None => return Ok(None),
        };
        Ok(Some(Statement::Define(definition)))
    }

    /// An index's name, whether that may be taken, and its relation.
    fn index_head(&mut self) -> Result<(Option<String>, bool, String)> {
        self.accept("CONCURRENTLY");
        let if_not_exists = self.accept("IF NOT EXISTS");
        let name = if self.next_is_one_of(&["ON"]) { None } else { Some(self.name()?) };
        self.expect("ON")?;
        self.accept("ONLY");
        Ok((name, if_not_exists, self.relation()?))
    }

    /// A unique index on plain columns is a UNIQUE constraint.
    fn create_unique_index(&mut self) -> Result<Definition> {
        let (name, if_not_exists, relation) = self.index_head()?;
        self.accept("USING BTREE");
        let column = |parser: &mut Self| parser.name().inspect(|_| _ = parser.accept_any(&["ASC", "DESC"]));
        match self.parenthesised(|parser| parser.list(column)) {
            Ok(columns) if self.at_end() => Ok(Definition::CreateIndex {
                relation,
                index: IndexSpec { name, if_not_exists, columns, is_unique: true },
            }),
            _ => Err(Error::unsupported("a unique index on an expression, or on only some rows")),
        }
    }

    /// Any clause after the columns only makes an index smaller or larger, and is passed over.
    fn create_index(&mut self) -> Result<Statement> {
        let (name, if_not_exists, relation) = self.index_head()?;
        let is_sorted = !self.accept("USING") || self.accept_any(&["BTREE", "HASH"]).is_some();
        let column = |parser: &mut Self| {
            let name = parser.name()?;
            while matches!(parser.peek(), Token::Word(_)) {
                parser.inner.advance_token();
            }
            Ok(name)
        };
        let columns = is_sorted.then(|| self.parenthesised(|parser| parser.list(column)).ok()).flatten();
        self.skip_to_end();
        Ok(match columns {
            Some(columns) => Statement::Define(Definition::CreateIndex {
                relation,
                index: IndexSpec { name, if_not_exists, columns, is_unique: false },
            }),
            None => Statement::Unneeded("CREATE INDEX", NO_INDEX),
        })
    }

    /// The names after VACUUM. Its options change nothing, since it always does all that it can.
    fn vacuum(&mut self) -> Result<Vec<String>> {
        self.optional_list(|parser| {
            parser.name()?;
            if matches!(parser.peek(), Token::Comma | Token::RParen) { Ok(()) } else { parser.text().map(drop) }
        })?;
        while self.accept_any(&["FULL", "FREEZE", "VERBOSE", "ANALYZE"]).is_some() {}
        if self.at_end() {
            return Ok(Vec::new());
        }
        self.list(|parser| {
            let name = parser.relation()?;
            parser.optional_list(Self::name).map(|_| name)
        })
    }

    pub(super) fn kind(&mut self, verb: &str) -> Result<ObjectKind> {
        match self.accept_any(&[
            "STREAM",
            "TABLE",
            "VIEW",
            "SEQUENCE",
            "REGION",
            "TOPIC MODEL",
            "CONTINUOUS QUERY",
            "MATERIALIZED VIEW",
        ]) {
            Some("STREAM") => Ok(ObjectKind::Stream),
            Some("TABLE") => Ok(ObjectKind::Table),
            Some("TOPIC MODEL") => Ok(ObjectKind::Model),
            Some("VIEW") => Ok(ObjectKind::View),
            Some("SEQUENCE") => Ok(ObjectKind::Sequence),
            Some("REGION") => Ok(ObjectKind::Region),
            Some(_) => Ok(ObjectKind::Query),
            None => Err(self.unsupported(verb)),
        }
    }

    fn create(&mut self) -> Result<Definition> {
        let replace = self.accept("OR REPLACE");
        self.accept_any(&["LOCAL", "GLOBAL", "UNLOGGED"]);
        let is_temporary = self.accept_any(&["TEMPORARY", "TEMP"]).is_some();
        let kind = self.kind("CREATE ")?;
        if replace && !matches!(kind, ObjectKind::Model | ObjectKind::Query | ObjectKind::View) {
            return Err(Error::unsupported(format_args!("CREATE OR REPLACE {}", kind.words())));
        } else if is_temporary && kind != ObjectKind::Table {
            return Err(Error::unsupported(format_args!("CREATE TEMPORARY {}", kind.words())));
        }
        let if_not_exists = self.accept("IF NOT EXISTS");
        let name = self.relation()?;
        let object = match kind {
            ObjectKind::Table => self.table(is_temporary)?,
            ObjectKind::View => {
                let columns = self.optional_list(Self::name)?;
                let options = if self.accept("WITH") { self.options()? } else { Vec::new() };
                self.expect("AS")?;
                let query = self.query()?;
                if self.accept("WITH") {
                    return Err(Error::unsupported("WITH CHECK OPTION"));
                }
                Object::View { columns, options, query, replace }
            }
            ObjectKind::Sequence => Object::Sequence(self.sequence_options(false)?),
            ObjectKind::Stream => {
                let (columns, constraints) = self.columns()?;
                let options = if self.accept("WITH") { self.options()? } else { Vec::new() };
                Object::Stream { columns, constraints, options }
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
                let target = self.accept("INTO").then(|| self.relation()).transpose()?;
                let options = if self.accept("WITH") { self.options()? } else { Vec::new() };
                self.expect("AS")?;
                Object::Query(QuerySpec { query: self.query()?, options, target, replace })
            }
        };
        Ok(Definition::Create { name, if_not_exists, object })
    }

    fn table(&mut self, is_temporary: bool) -> Result<Object> {
        let on_commit = |parser: &mut Self| {
            let words = ["ON COMMIT PRESERVE ROWS", "ON COMMIT DELETE ROWS", "ON COMMIT DROP"];
            is_temporary.then(|| match parser.accept_any(&words) {
                Some("ON COMMIT DELETE ROWS") => Temporary::DeleteRows,
                Some("ON COMMIT DROP") => Temporary::Drop,
                _ => Temporary::PreserveRows,
            })
        };
        if *self.peek() != Token::LParen {
            let temporary = on_commit(self);
            self.expect("AS")?;
            let query = self.query()?;
            let with_rows = self.accept_any(&["WITH DATA", "WITH NO DATA"]) != Some("WITH NO DATA");
            return Ok(Object::TableAs { query, with_rows, temporary });
        }
        if crate::spelling::is_one_of(&self.inner.peek_nth_token_ref(1).token, &["LIKE"]) {
            self.inner.advance_token();
            self.inner.advance_token();
            let source = self.relation()?;
            let with_defaults = self.accept("INCLUDING DEFAULTS");
            if !self.accept_token(Token::RParen) {
                return Err(Error::unsupported("LIKE beside other columns, or including more than DEFAULTS,"));
            }
            return Ok(Object::TableLike { source, with_defaults, temporary: on_commit(self) });
        }
        let (columns, constraints) = self.columns()?;
        Ok(Object::Table { columns, constraints, temporary: on_commit(self) })
    }

    pub(super) fn options(&mut self) -> Result<Options> {
        self.parenthesised(|parser| {
            parser.list(|parser| {
                let name = parser.name()?;
                if matches!(parser.peek(), Token::Comma | Token::RParen) && name.starts_with("security_") {
                    return Ok((name, Some("true".to_owned())));
                }
                parser.expect_token(Token::Eq)?;
                // A literal's type says nothing that the option does not.
                if matches!(parser.inner.peek_nth_token_ref(1).token, Token::SingleQuotedString(_)) {
                    parser.accept_any(&["TIMESTAMP", "TIMESTAMPTZ", "DATE", "INTERVAL"]);
                }
                parser.accept("TIMESTAMP WITH TIME ZONE");
                Ok((name, if parser.accept("NULL") { None } else { Some(parser.text()?) }))
            })
        })
    }
}
