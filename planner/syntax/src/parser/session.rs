//! Parses the statements about transactions, settings, channels, cursors, prepared statements
//! and users.

use datafusion::sql::sqlparser::tokenizer::Token;
use stardb_types::{Error, Result, bail};

use super::Parser;
use crate::{Command, Expression, resolve_type};

const VERBS: &[&str] = &[
    "BEGIN",
    "START TRANSACTION",
    "COMMIT",
    "END",
    "ROLLBACK",
    "ABORT",
    "SAVEPOINT",
    "RELEASE",
    "SET",
    "RESET",
    "SHOW",
    "LISTEN",
    "UNLISTEN",
    "NOTIFY",
    "DECLARE",
    "FETCH",
    "MOVE",
    "CLOSE",
    "PREPARE",
    "EXECUTE",
    "DEALLOCATE",
    "DISCARD",
    "CHECKPOINT",
    "BACKUP",
];

impl Parser<'_> {
    pub(super) fn command(&mut self) -> Result<Command> {
        let verb = self.accept_any(VERBS).ok_or_else(|| self.unexpected())?;
        if matches!(verb, "BEGIN" | "COMMIT" | "END" | "ROLLBACK" | "ABORT") {
            self.accept_any(&["WORK", "TRANSACTION"]);
            self.accept("AND NO CHAIN");
            if self.next_is_one_of(&["AND", "PREPARED"]) {
                return Err(Error::unsupported("a chained or two-phase transaction"));
            }
        }
        Ok(match verb {
            "BEGIN" | "START TRANSACTION" => Command::Begin { tag: verb, modes: self.transaction_modes("")? },
            "COMMIT" | "END" => Command::Commit,
            "ROLLBACK" if self.accept_any(&["TO SAVEPOINT", "TO"]).is_some() => Command::RollbackTo(self.name()?),
            "ROLLBACK" | "ABORT" => Command::Rollback,
            "SAVEPOINT" => Command::Savepoint(self.name()?),
            "RELEASE" => {
                self.accept("SAVEPOINT");
                Command::Release(self.name()?)
            }
            "SET" => self.set()?,
            "RESET" => Command::Reset(self.unless_all(Self::parameter_name)?),
            "SHOW" => Command::Show(self.unless_all(Self::parameter_name)?),
            "LISTEN" => Command::Listen(self.name()?),
            "UNLISTEN" => Command::Unlisten(if self.accept_token(Token::Mul) { None } else { Some(self.name()?) }),
            "NOTIFY" => Command::Notify {
                channel: self.name()?,
                payload: if self.accept_token(Token::Comma) { self.text()? } else { String::new() },
            },
            "DECLARE" => self.declare()?,
            "FETCH" | "MOVE" => self.fetch(verb == "MOVE")?,
            "CLOSE" => Command::Close(self.unless_all(Self::name)?),
            "PREPARE" => self.prepare()?,
            "EXECUTE" => Command::Execute {
                name: self.name()?,
                arguments: self.optional_list(|parser| Ok(Expression(parser.inner.parse_expr()?)))?,
            },
            "DEALLOCATE" => {
                self.accept("PREPARE");
                Command::Deallocate(self.unless_all(Self::name)?)
            }
            "DISCARD" => {
                let what = self
                    .accept_any(&["ALL", "PLANS", "SEQUENCES", "TEMP", "TEMPORARY"])
                    .ok_or_else(|| self.unexpected())?;
                Command::Discard { all: what == "ALL", temporary: what.starts_with("TEMP") }
            }
            "BACKUP" => Command::Backup,
            _ => Command::Checkpoint,
        })
    }

    pub(super) fn user_command(&mut self) -> Result<Option<Command>> {
        if self.accept_any(&["DROP USER", "DROP ROLE"]).is_some() {
            return Ok(Some(Command::DropUser { if_exists: self.accept("IF EXISTS"), names: self.list(Self::name)? }));
        }
        let Some(phrase) = self.accept_any(&["CREATE USER", "CREATE ROLE", "ALTER USER", "ALTER ROLE"]) else {
            return Ok(None);
        };
        let name = self.name()?;
        let mut password = None;
        let mut read_only = None;
        let mut is_restricted = None;
        while !self.at_end() {
            match self.accept_any(&[
                "WITH",
                "LOGIN",
                "ENCRYPTED",
                "PASSWORD",
                "READ ONLY",
                "READ WRITE",
                "RESTRICTED",
                "UNRESTRICTED",
            ]) {
                Some(word @ ("RESTRICTED" | "UNRESTRICTED")) => is_restricted = Some(word == "RESTRICTED"),
                Some("PASSWORD") if matches!(self.peek(), Token::Word(_)) => return Err(self.unexpected()),
                Some("PASSWORD") => password = Some(self.text()?),
                Some(access @ ("READ ONLY" | "READ WRITE")) => read_only = Some(access == "READ ONLY"),
                Some(_) => {}
                None => return Err(self.unsupported("the user option ")),
            }
        }
        Ok(Some(Command::PutUser { name, create: phrase.starts_with("CREATE"), password, read_only, is_restricted }))
    }

    fn unless_all(&mut self, name: fn(&mut Self) -> Result<String>) -> Result<Option<String>> {
        if self.accept("ALL") { Ok(None) } else { name(self).map(Some) }
    }

    /// The modes of a transaction, as the parameters that they set.
    fn transaction_modes(&mut self, prefix: &str) -> Result<Vec<(String, String)>> {
        let mut modes = Vec::new();
        loop {
            self.accept_token(Token::Comma);
            let (name, value) = match self.accept_any(&[
                "ISOLATION LEVEL",
                "READ ONLY",
                "READ WRITE",
                "NOT DEFERRABLE",
                "DEFERRABLE",
            ]) {
                Some("ISOLATION LEVEL") => {
                    let levels = ["read committed", "read uncommitted", "repeatable read", "serializable"];
                    ("transaction_isolation", self.accept_any(&levels).ok_or_else(|| self.unexpected())?)
                }
                Some("READ ONLY") => ("transaction_read_only", "on"),
                Some("READ WRITE") => ("transaction_read_only", "off"),
                Some(_) => continue,
                None => return Ok(modes),
            };
            modes.push((format!("{prefix}{name}"), value.to_owned()));
        }
    }

    fn parameter_name(&mut self) -> Result<String> {
        let phrases = ["TIME ZONE", "TRANSACTION ISOLATION LEVEL", "SESSION AUTHORIZATION", "NAMES", "SCHEMA"];
        let names = ["timezone", "transaction_isolation", "session_authorization", "client_encoding", "search_path"];
        if let Some((_, name)) = phrases.into_iter().zip(names).find(|(phrase, _)| self.accept(phrase)) {
            return Ok(name.to_owned());
        }
        let mut name = self.name()?;
        while self.accept_token(Token::Period) {
            name = format!("{name}.{}", self.name()?);
        }
        Ok(name)
    }

    fn set(&mut self) -> Result<Command> {
        if let Some(scope) = self.accept_any(&["TRANSACTION", "SESSION CHARACTERISTICS AS TRANSACTION"]) {
            let local = scope == "TRANSACTION";
            let modes = self.transaction_modes(if local { "" } else { "default_" })?;
            return Ok(Command::Set {
                values: modes.into_iter().map(|(name, value)| (name, Some(value))).collect(),
                local,
            });
        }
        let local = self.accept_any(&["LOCAL", "SESSION"]) == Some("LOCAL");
        if self.accept("AUTHORIZATION DEFAULT") {
            return Ok(Command::Set { values: vec![("role".to_owned(), None)], local });
        } else if self.next_is_one_of(&["AUTHORIZATION", "CONSTRAINTS"]) {
            return Err(self.unsupported("SET "));
        }
        let name = self.parameter_name()?;
        if !self.accept("TO") {
            self.accept_token(Token::Eq);
        }
        let value = match self.accept("DEFAULT") || name == "timezone" && self.accept("LOCAL") {
            true => None,
            false => Some(self.list(Self::text)?.join(", ")),
        };
        Ok(Command::Set { values: vec![(name, value)], local })
    }

    fn declare(&mut self) -> Result<Command> {
        let name = self.name()?;
        let binary = self.accept("BINARY");
        self.accept_any(&["ASENSITIVE", "INSENSITIVE"]);
        if !self.accept("NO SCROLL") && self.accept("SCROLL") {
            return Err(Error::unsupported("a SCROLL cursor"));
        }
        self.expect("CURSOR")?;
        let hold = self.accept_any(&["WITH HOLD", "WITHOUT HOLD"]) == Some("WITH HOLD");
        self.expect("FOR")?;
        Ok(Command::Declare { name, query: self.query()?, binary, hold })
    }

    fn fetch(&mut self, discard: bool) -> Result<Command> {
        if self.next_is_one_of(&["PRIOR", "FIRST", "LAST", "ABSOLUTE", "RELATIVE", "BACKWARD"])
            || *self.peek() == Token::Minus
        {
            bail!(ObjectNotInPrerequisiteState, "cursor can only scan forward");
        }
        self.accept_any(&["FORWARD", "NEXT"]);
        let count = match self.peek() {
            Token::Number(..) => Some(usize::try_from(self.inner.parse_literal_uint()?).unwrap_or(usize::MAX)),
            _ => (!self.accept("ALL")).then_some(1),
        };
        self.accept_any(&["FROM", "IN"]);
        Ok(Command::Fetch { name: self.name()?, count, discard })
    }

    fn prepare(&mut self) -> Result<Command> {
        let name = self.name()?;
        let types = self.optional_list(|parser| resolve_type(&parser.inner.parse_data_type()?))?;
        self.expect("AS")?;
        if !(self.next_is_one_of(&["SELECT", "WITH", "VALUES", "TABLE", "INSERT", "UPDATE", "DELETE"])
            || *self.peek() == Token::LParen)
        {
            return Err(self.unexpected());
        }
        let (statement, text) = self.with_text(Self::statement)?;
        Ok(Command::Prepare { name, types, statement: Box::new(statement), text })
    }
}
