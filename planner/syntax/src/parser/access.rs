//! Parses GRANT, REVOKE, the statements about policies, and COMMENT.

use datafusion::sql::sqlparser::tokenizer::Token;
use stardb_storage::Privilege;
use stardb_types::{Error, Result, bail};

use super::Parser;
use crate::{Definition, Grantee, PolicyChange, PolicyClauses, Right, Statement};

impl Parser<'_> {
    pub(super) fn access_statement(&mut self) -> Result<Option<Statement>> {
        let verbs = ["GRANT", "REVOKE", "CREATE POLICY", "ALTER POLICY", "DROP POLICY", "COMMENT ON"];
        Ok(Some(match self.accept_any(&verbs) {
            None => return Ok(None),
            Some("COMMENT ON") => self.comment()?,
            Some(verb @ ("GRANT" | "REVOKE")) => Statement::Define(self.grant(verb == "REVOKE")?),
            Some(verb) => Statement::Define(self.policy(verb)?),
        }))
    }

    pub(super) fn grantee(&mut self) -> Result<Grantee> {
        let is_own = self.accept_any(&["CURRENT_USER", "CURRENT_ROLE", "SESSION_USER"]).is_some();
        (!is_own).then(|| self.name()).transpose()
    }

    fn grant(&mut self, is_revoked: bool) -> Result<Definition> {
        let words = self.list(Self::name)?;
        self.accept("PRIVILEGES");
        if *self.peek() == Token::LParen {
            return Err(Error::unsupported("a right on some columns").hint("Grant it on a view of them."));
        } else if self.next_is_one_of(&["TO", "FROM"]) {
            return Err(Error::unsupported("membership in a role"));
        }
        self.expect("ON")?;
        let right = self.right(&words)?;
        self.expect(if is_revoked { "FROM" } else { "TO" })?;
        let users = self.list(Self::grantee)?;
        if self.accept("WITH GRANT OPTION") {
            return Err(Error::unsupported("WITH GRANT OPTION"));
        }
        self.accept_any(&["CASCADE", "RESTRICT"]);
        Ok(Definition::Grant { is_revoked, right, users })
    }

    fn right(&mut self, words: &[String]) -> Result<Right> {
        let is_given = |name: &str| words.iter().any(|word| word == "all" || word.eq_ignore_ascii_case(name));
        let others = ["all", "references", "trigger", "usage", "create", "connect", "temp", "temporary"];
        let known = || Privilege::ALL.map(Privilege::name).into_iter().chain(others);
        if let Some(word) = words.iter().find(|word| !known().any(|name| name.eq_ignore_ascii_case(word))) {
            bail!(SyntaxError, "unrecognized privilege type \"{word}\"");
        }
        let privileges = Vec::from_iter(Privilege::ALL.into_iter().filter(|privilege| is_given(privilege.name())));
        let of_schema = ["SCHEMA", "ALL TABLES IN SCHEMA", "ALL SEQUENCES IN SCHEMA"];
        if let Some(what) = self.accept_any(&of_schema) {
            self.list(Self::public_schema)?;
            return Ok(match what {
                "SCHEMA" if is_given("create") => Right::Create,
                "ALL TABLES IN SCHEMA" => Right::OnRelations { privileges, names: Vec::new() },
                _ => Right::Universal,
            });
        }
        if self.accept_any(&["DATABASE", "SEQUENCE"]).is_some() {
            return self.list(Self::relation).map(|_| Right::Universal);
        }
        self.accept_any(&["TABLE", "STREAM", "VIEW", "CONTINUOUS QUERY"]);
        Ok(Right::OnRelations { privileges, names: self.list(Self::relation)? })
    }

    pub(super) fn public_schema(&mut self) -> Result<()> {
        match self.name()?.as_str() {
            "public" => Ok(()),
            other => {
                Err(Error::unsupported(format_args!("the schema \"{other}\"")).hint("All relations are in public."))
            }
        }
    }

    fn policy(&mut self, verb: &str) -> Result<Definition> {
        let if_exists = verb == "DROP POLICY" && self.accept("IF EXISTS");
        let name = self.name()?;
        self.expect("ON")?;
        let relation = self.relation()?;
        let change = match verb {
            "DROP POLICY" => {
                self.accept_any(&["CASCADE", "RESTRICT"]);
                PolicyChange::Drop { if_exists }
            }
            "ALTER POLICY" if self.accept("RENAME TO") => PolicyChange::Rename(self.name()?),
            "ALTER POLICY" => PolicyChange::Alter(self.policy_clauses()?),
            _ => {
                let is_permissive = self.accept_any(&["AS PERMISSIVE", "AS RESTRICTIVE"]) != Some("AS RESTRICTIVE");
                let command = self.accept_any(&["FOR ALL", "FOR SELECT", "FOR INSERT", "FOR UPDATE", "FOR DELETE"]);
                let command =
                    Privilege::ALL.into_iter().find(|own| command.is_some_and(|words| words.ends_with(own.name())));
                PolicyChange::Create { command, is_permissive, clauses: self.policy_clauses()? }
            }
        };
        Ok(Definition::Policy { name, relation, change })
    }

    fn policy_clauses(&mut self) -> Result<PolicyClauses> {
        let users = self.accept("TO").then(|| self.list(Self::grantee)).transpose()?;
        let mut condition = |words: &str| {
            self.accept(words).then(|| self.parenthesised(|parser| parser.expression_text(0))).transpose()
        };
        Ok(PolicyClauses { users, using: condition("USING")?, check: condition("WITH CHECK")? })
    }

    fn comment(&mut self) -> Result<Statement> {
        let kinds = ["TABLE", "STREAM", "VIEW", "MATERIALIZED VIEW", "CONTINUOUS QUERY", "SEQUENCE"];
        let (relation, column) = if self.accept("COLUMN") {
            self.column_of_relation().map(|(relation, column)| (relation, Some(column)))?
        } else if self.accept_any(&kinds).is_some() {
            (self.relation()?, None)
        } else if self.accept_any(&["EXTENSION", "SCHEMA"]).is_some() {
            self.skip_to_end();
            return Ok(Statement::Unneeded("COMMENT", "the comment is not kept: only relations and columns have any"));
        } else {
            return Err(self.unsupported("COMMENT ON "));
        };
        self.expect("IS")?;
        let text = (!self.accept("NULL")).then(|| self.text()).transpose()?.filter(|text| !text.is_empty());
        Ok(Statement::Define(Definition::Comment { relation, column, text }))
    }
}
