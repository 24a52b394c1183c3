//! GRANT and REVOKE, policies, owners and comments: the statements that change a relation's properties.

use std::collections::BTreeSet;
use std::sync::Arc;

use stardb_query::PlanContext;
use stardb_query::binder::check_policy;
use stardb_storage::{Change, PUBLIC, Policy, Privilege, Properties, Relation, StoredSql, Transaction, User};
use stardb_syntax::{Alteration, Grantee, PolicyChange, PolicyClauses, Right, parse_expression};
use stardb_types::{Code, Error, Result, bail};

use super::columns::{fresh_context, position_of};
use super::renewal::renew_readers_of;
use super::views::stored_sql;

const MAX_POLICIES: usize = 10_000;
const MAX_COMMENT_BYTES: usize = 64 << 10;

pub(super) fn relation<'a>(name: &str, context: &'a PlanContext) -> Result<&'a Relation> {
    context
        .eval
        .snapshot
        .relation(name)
        .ok_or_else(|| Code::UndefinedTable.error(format_args!("relation \"{name}\" does not exist")))
}

/// Changes a relation's properties, and has the continuous queries that they matter to planned anew.
pub(super) fn change_properties(
    relation: &Relation,
    context: &PlanContext,
    transaction: &mut Transaction,
    change: impl FnOnce(&mut Properties) -> Result<()>,
) -> Result<()> {
    let before = transaction.catalog()?;
    let from = before.properties(relation.id());
    let mut to = from.clone();
    change(&mut to)?;
    if to == *from {
        return Ok(());
    } else if relation.is_temporary() {
        return Err(Error::unsupported("a grant, a policy or a comment on a temporary table"));
    }
    transaction.change(Change::SetProperties { id: relation.id(), from: Arc::new(from.clone()), to: Arc::new(to) })?;
    renew_readers_of(relation.id(), &before, context, transaction)
}

/// The names of some users. An administrator needs no grant and has no policy, and is left out.
fn user_names(users: &[Grantee], context: &PlanContext) -> Result<BTreeSet<String>> {
    let own = &context.eval.client.identity;
    let mut names = BTreeSet::new();
    for name in users.iter().map(|user| user.as_ref().unwrap_or(&own.user)) {
        if name == PUBLIC || context.eval.snapshot.users().contains_key(name) {
            names.insert(name.clone());
        } else if name != "star" && *name != own.user {
            bail!(UndefinedObject, "user \"{name}\" does not exist");
        }
    }
    Ok(names)
}

pub(super) fn grant(
    is_revoked: bool,
    right: &Right,
    users: &[Grantee],
    context: &PlanContext,
    transaction: &mut Transaction,
) -> Result<()> {
    let PlanContext { eval, .. } = context;
    let users = user_names(users, context)?;
    let accounts = || users.iter().filter_map(|name| eval.snapshot.users().get(name));
    for User { name, .. } in accounts().filter(|account| is_revoked && !account.is_restricted) {
        eval.client.notice(format_args!(
            "\"{name}\" keeps the rights that all users have, until ALTER USER {name} RESTRICTED"
        ))?;
    }
    let (privileges, names) = match right {
        Right::Universal => return Ok(()),
        Right::Create if eval.rights().user().is_some() => {
            bail!(InsufficientPrivilege, "must be owner of schema public")
        }
        Right::Create if !is_revoked && users.contains(PUBLIC) => {
            return Err(Error::unsupported("granting CREATE to PUBLIC"));
        }
        Right::Create => {
            let change = |from: &User| Change::AlterUser {
                from: Some(from.clone()),
                to: User { may_create: !is_revoked, ..from.clone() },
            };
            return Ok(accounts().try_for_each(|account| transaction.change(change(account)))?);
        }
        Right::OnRelations { privileges, names } => (privileges, names),
    };
    let mut relations = names.iter().map(|name| relation(name, context)).collect::<Result<Vec<_>>>()?;
    if names.is_empty() {
        // A continuous query's result is not filtered by its reader's policies, so it is granted by name alone.
        relations.extend(
            eval.snapshot.relations().filter(|own| !own.is_temporary() && (is_revoked || own.as_query().is_none())),
        );
    }
    for relation in relations {
        eval.rights().require_owner(relation)?;
        change_properties(relation, context, transaction, |properties| {
            for user in &users {
                let granted = properties.grants.entry(user.clone()).or_default();
                if is_revoked { granted.retain(|own| !privileges.contains(own)) } else { granted.extend(privileges) }
            }
            properties.grants.retain(|_, granted| !granted.is_empty());
            Ok(())
        })?;
    }
    Ok(())
}

fn stored_condition(text: &str, relation: &Relation, context: &PlanContext) -> Result<StoredSql> {
    let context = fresh_context(context);
    check_policy(relation, &parse_expression(text)?, &context).map_err(Error::without_position)?;
    stored_sql(text, &context)
}

fn set_clauses(policy: &mut Policy, clauses: &PolicyClauses, relation: &Relation, context: &PlanContext) -> Result<()> {
    match policy.command {
        Some(Privilege::Insert) if clauses.using.is_some() => {
            bail!(SyntaxError, "only WITH CHECK expression allowed for INSERT")
        }
        Some(Privilege::Select | Privilege::Delete) if clauses.check.is_some() => {
            bail!(SyntaxError, "WITH CHECK cannot be applied to SELECT or DELETE")
        }
        _ => {}
    }
    if let Some(users) = &clauses.users {
        policy.users = user_names(users, context)?;
    }
    for (stored, text) in [(&mut policy.using, &clauses.using), (&mut policy.check, &clauses.check)] {
        if let Some(text) = text {
            *stored = Some(stored_condition(text, relation, context)?);
        }
    }
    Ok(())
}

fn check_has_rows(relation: &Relation) -> Result<()> {
    if relation.constraints().is_none() {
        bail!(
            WrongObjectType,
            "\"{}\" is a {}, and only a stream or a table has policies",
            relation.name(),
            relation.kind()
        );
    }
    Ok(())
}

pub(super) fn policy(
    name: &str,
    on: &str,
    change: &PolicyChange,
    context: &PlanContext,
    transaction: &mut Transaction,
) -> Result<()> {
    let is_optional = matches!(change, PolicyChange::Drop { if_exists: true });
    let skip =
        || context.eval.client.notice(format_args!("policy \"{name}\" for relation \"{on}\" does not exist, skipping"));
    let relation = match relation(on, context) {
        Err(_) if is_optional => return skip(),
        found => found?,
    };
    check_has_rows(relation)?;
    context.eval.rights().require_owner(relation)?;
    change_properties(relation, context, transaction, |Properties { policies, .. }| {
        let position = |name: &str| policies.iter().position(|policy| policy.name == name);
        let new_name = match change {
            PolicyChange::Create { .. } => Some(name),
            PolicyChange::Rename(to) => Some(to.as_str()),
            _ => None,
        };
        if let Some(taken) = new_name.filter(|name| position(name).is_some()) {
            bail!(DuplicateObject, "policy \"{taken}\" for table \"{on}\" already exists");
        }
        match (change, position(name)) {
            (PolicyChange::Create { .. }, _) if policies.len() >= MAX_POLICIES => {
                bail!(ProgramLimitExceeded, "a relation may have at most {MAX_POLICIES} policies")
            }
            (PolicyChange::Create { command, is_permissive, clauses }, _) => {
                let users = [PUBLIC.to_owned()].into();
                let policy = Policy {
                    name: name.to_owned(),
                    command: *command,
                    is_permissive: *is_permissive,
                    users,
                    using: None,
                    check: None,
                };
                set_clauses(policies.push_mut(policy), clauses, relation, context)?;
            }
            (_, None) if is_optional => skip()?,
            (_, None) => bail!(UndefinedObject, "policy \"{name}\" for table \"{on}\" does not exist"),
            (PolicyChange::Alter(clauses), Some(position)) => {
                set_clauses(&mut policies[position], clauses, relation, context)?
            }
            (PolicyChange::Rename(to), Some(position)) => policies[position].name.clone_from(to),
            (PolicyChange::Drop { .. }, Some(position)) => _ = policies.remove(position),
        }
        Ok(())
    })
}

pub(super) fn is_of_properties(alteration: &Alteration) -> bool {
    matches!(alteration, Alteration::Owner(_) | Alteration::RowSecurity(_) | Alteration::ForceRowSecurity(_))
}

/// Makes an alteration that [is of the properties](is_of_properties).
pub(super) fn alter(
    relation: &Relation,
    alteration: &Alteration,
    context: &PlanContext,
    transaction: &mut Transaction,
) -> Result<()> {
    let rights = context.eval.rights();
    rights.require_owner(relation)?;
    change_properties(relation, context, transaction, |properties| {
        match alteration {
            Alteration::RowSecurity(is_on) => {
                properties.has_row_security = check_has_rows(relation).map(|()| *is_on)?
            }
            Alteration::ForceRowSecurity(is_on) => {
                properties.forces_row_security = check_has_rows(relation).map(|()| *is_on)?
            }
            Alteration::Owner(name) => {
                let name = name.as_ref().unwrap_or(&context.eval.client.identity.user);
                // A view would gain the rights of its new owner.
                if rights.user().is_some_and(|user| user != name) {
                    bail!(InsufficientPrivilege, "permission denied: only an administrator can give a relation away");
                }
                properties.owner = context.eval.snapshot.users().contains_key(name).then(|| name.clone());
            }
            _ => {}
        }
        Ok(())
    })
}

pub(super) fn comment(
    name: &str,
    column: Option<&str>,
    text: Option<&String>,
    context: &PlanContext,
    transaction: &mut Transaction,
) -> Result<()> {
    let relation = relation(name, context)?;
    context.eval.rights().require_control(relation)?;
    if text.is_some_and(|text| text.len() > MAX_COMMENT_BYTES) {
        bail!(ProgramLimitExceeded, "a comment may have at most {} kB", MAX_COMMENT_BYTES >> 10);
    }
    let position = column.map(|column| position_of(relation.columns(), column)).transpose()?;
    change_properties(relation, context, transaction, |properties| {
        match (position, text) {
            (None, text) => properties.comment = text.cloned(),
            (Some(position), Some(text)) => _ = properties.column_comments.insert(position, text.clone()),
            (Some(position), None) => _ = properties.column_comments.remove(&position),
        }
        Ok(())
    })
}

/// Makes the statement's user the owner of a relation that it has just created.
pub(super) fn take_ownership(name: &str, context: &Arc<PlanContext>, transaction: &mut Transaction) -> Result<()> {
    let Some(user) = context.eval.rights().user() else { return Ok(()) };
    let catalog = transaction.catalog()?;
    match catalog.relation(name) {
        Some(new) if !new.is_temporary() && context.eval.snapshot.find(name, new.id()).is_none() => {
            change_properties(new, context, transaction, |properties| {
                properties.owner = Some(user.to_owned());
                Ok(())
            })
        }
        _ => Ok(()),
    }
}
