//! Views and policies, whose texts are bound within a statement with the names and the rights that they have.

use std::sync::Arc;

use datafusion::logical_expr::{Expr, lit};
use stardb_functions::Rights;
use stardb_storage::{Policy, Privilege, Relation, SqlView, StoredSql};
use stardb_syntax::{parse_expression, parse_query};
use stardb_types::value::Coercion;
use stardb_types::{Code, Error, Result, Settings, bail};

use super::Binder;
use super::query::Output;
use super::scope::{Clause, Item};
use crate::PlanContext;
use crate::execution::nodes;
use crate::execution::subquery::Subquery;

const MAX_DEPTH: usize = 32;

/// The stored text that is being bound.
pub(super) struct Frame {
    sql: StoredSql,
    /// The users whose grants and whose policies count in it. `None` is an administrator.
    granted_user: Option<String>,
    filtered_user: Option<String>,
    /// What its literals are read in.
    pub literals: PlanContext,
}

/// The rows that a policy is asked about.
#[derive(Clone, Copy, PartialEq)]
pub enum PolicyRows {
    Stored,
    New,
}

/// The item of a scan of a relation, with only the columns that an earlier definition has, under their names in that.
pub(super) fn as_defined(mut item: Item, scanned: &Relation, earlier: &Relation) -> Item {
    item.fields.drain(earlier.columns().len().min(scanned.columns().len())..scanned.columns().len());
    for (field, column) in item.fields.iter_mut().zip(earlier.columns()) {
        field.name.clone_from(&column.name);
    }
    item.hide_dropped(earlier.columns());
    Item { name: Some(earlier.name().to_owned()), ..item }
}

impl Binder<'_> {
    pub(super) fn grants(&self) -> Rights<'_> {
        let eval = &self.context.eval;
        self.frames.last().map_or(eval.rights(), |frame| Rights::new(&eval.snapshot, frame.granted_user.as_deref()))
    }

    fn filtered_rights(&self) -> Rights<'_> {
        let eval = &self.context.eval;
        self.frames.last().map_or(eval.rights(), |frame| Rights::new(&eval.snapshot, frame.filtered_user.as_deref()))
    }

    pub(super) fn is_filtered(&self, relation: &Relation) -> bool {
        self.filtered_rights().is_filtered(relation)
    }

    /// The relation that a name means here, as it was defined when the text was written.
    pub(super) fn relation(&self, name: &str) -> Option<Relation> {
        let snapshot = &self.context.eval.snapshot;
        let Some(frame) = self.frames.last() else { return snapshot.relation(name).cloned() };
        let read = frame.sql.reads.iter().find(|read| read.name == name)?;
        let present = snapshot.present(name, read.id)?;
        Some(present.as_known_to(read).inspect(|_| self.is_reusable.set(false)).unwrap_or_else(|| present.clone()))
    }

    /// Checks that a relation may be read, and records that it is.
    pub(super) fn read(&self, relation: &Relation) -> Result<()> {
        self.grants().require(relation, Privilege::Select)?;
        // No policy can filter such a result, so a view gives it only to those who may read it anyway.
        if matches!(relation, Relation::Query(_)) && self.filtered_rights().shows_secured_rows(relation) {
            self.filtered_rights().require(relation, Privilege::Select)?;
        }
        let PlanContext { eval, dependencies, .. } = &**self.context;
        if self.context.is_continuous && relation.is_temporary() {
            return Err(Error::unsupported("a temporary table in a continuous query"));
        } else if self.frames.is_empty() {
            dependencies.note_read(relation);
        } else if let Some(own) = eval.snapshot.find(relation.name(), relation.id()) {
            dependencies.note_indirect_read(own);
        }
        Ok(())
    }

    /// The same for a function that reads all rows of a relation, and so cannot keep to a policy.
    pub(super) fn read_whole(&self, relation: &Relation, function: &str) -> Result<()> {
        self.read(relation)?;
        if self.is_filtered(relation) {
            let error = Error::unsupported(format_args!("{function} on \"{}\" under a row policy", relation.name()));
            return Err(error.hint("Use a join, or a continuous query that an administrator has created and granted."));
        }
        Ok(())
    }

    /// A named region's geometry value.
    pub(super) fn region(&self, name: &str) -> Option<Vec<u8>> {
        self.frames.last().map_or_else(|| self.context.region(name), |frame| frame.sql.regions.get(name).cloned())
    }

    /// Binds a stored text, which sees nothing of the statement round it.
    fn in_frame<T>(
        &mut self,
        sql: &StoredSql,
        [granted_user, filtered_user]: [Option<String>; 2],
        bind: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if self.frames.len() >= MAX_DEPTH {
            bail!(InvalidObjectDefinition, "views and policies refer to themselves, or nest deeper than {MAX_DEPTH}");
        }
        let settings = Arc::new(Settings::stored(&sql.zone, sql.day_first)?);
        let literals =
            PlanContext::at(self.context.runtime.clone(), Arc::default(), settings, self.context.eval.transaction_time);
        self.frames.push(Frame { sql: sql.clone(), granted_user, filtered_user, literals });
        let levels = std::mem::take(&mut self.levels);
        let ctes = std::mem::take(&mut self.ctes);
        let has_row_ids = self.has_row_ids;
        let bound = bind(self);
        self.has_row_ids = has_row_ids;
        self.ctes = ctes;
        self.levels = levels;
        self.frames.pop();
        bound.map_err(Error::without_position)
    }

    /// Its owner's grants count in a view, and its reader's policies, unless `security_invoker` says otherwise.
    pub(super) fn view(&mut self, view: &SqlView) -> Result<Output> {
        let owner = self.context.eval.snapshot.properties(view.id).owner.as_deref();
        let users = match view.security_invoker {
            None => [owner, self.filtered_rights().user()],
            Some(true) => [self.context.eval.rights().user(); 2],
            Some(false) => [owner; 2],
        };
        let users = users.map(|user| user.map(str::to_owned));
        let query = parse_query(&view.query.text)?;
        let output = self.in_frame(&view.query, users, |binder| binder.query(&query.body))?;
        if output.fields.len() < view.columns.len() {
            bail!(InvalidObjectDefinition, "the query of view \"{}\" has lost a column", view.name);
        }
        let values = output.fields.iter().zip(&view.columns).map(|(field, column)| {
            let data_type = super::typed::in_plan(column.data_type.clone());
            Ok((column.name.clone(), self.convert(field.value(), &data_type, Coercion::Explicit)?))
        });
        let values = values.collect::<Result<_>>()?;
        self.reproject(output, values)
    }

    /// What a row must meet for all of some commands, if policies limit a relation. The item is a scan of its present
    /// definition, with the dropped columns too.
    pub(super) fn policy_condition(
        &mut self,
        relation: &Relation,
        item: &Item,
        commands: &[(Privilege, PolicyRows)],
    ) -> Result<Option<Expr>> {
        let context = self.context;
        let user = self.filtered_rights().user().map(str::to_owned);
        let rights = Rights::new(&context.eval.snapshot, user.as_deref());
        let mut conditions = Vec::new();
        for (command, rows) in commands {
            let Some(policies) = rights.policies(relation, *command) else { return Ok(None) };
            if !context.eval.settings.is_on("row_security") {
                let message =
                    format!("query would be affected by row-level security policy for table \"{}\"", relation.name());
                return Err(Code::InsufficientPrivilege.error(message));
            }
            context.dependencies.note_policy();
            let mut permitting = Vec::new();
            for Policy { is_permissive, using, check, .. } in policies {
                if let Some(sql) = check.as_ref().filter(|_| *rows == PolicyRows::New).or(using.as_ref()) {
                    let condition = self.stored_condition(sql, relation, item, &user)?;
                    if *is_permissive { permitting.push(condition) } else { conditions.push(condition) }
                }
            }
            conditions.push(nodes::balanced(permitting, Expr::or).unwrap_or(lit(false)));
        }
        conditions.dedup();
        // A subquery would otherwise come after the statement's own conditions, whose errors can show hidden values.
        let (with_subqueries, plain): (Vec<_>, Vec<_>) = conditions
            .into_iter()
            .partition(|condition| nodes::any_part(condition, |part| Subquery::of(part).is_some()));
        Ok(nodes::all_of(plain.into_iter().chain(nodes::all_of(with_subqueries).map(nodes::barrier)).collect()))
    }

    pub(super) fn stored_condition(
        &mut self,
        sql: &StoredSql,
        relation: &Relation,
        item: &Item,
        user: &Option<String>,
    ) -> Result<Expr> {
        let earlier =
            sql.reads.iter().find(|read| read.id == relation.id()).and_then(|read| relation.as_known_to(read));
        let item = as_defined(item.clone(), relation, earlier.as_ref().unwrap_or(relation));
        let written = parse_expression(&sql.text)?;
        self.in_frame(sql, [user.clone(), user.clone()], |binder| binder.policy_text(&written, item))
    }

    pub(super) fn policy_text(&mut self, written: &stardb_syntax::ast::Expr, item: Item) -> Result<Expr> {
        self.within(vec![item], Clause::Plain("policy expressions"), |binder| binder.condition(written, "POLICY"))
    }
}
