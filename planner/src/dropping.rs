//! DROP, and what it cascades to.

use std::sync::Arc;

use stardb_query::PlanContext;
use stardb_storage::{Change, Policy, QueryDefinition, Relation, RelationRef, Transaction};
use stardb_syntax::ObjectKind;
use stardb_types::{Code, Result, bail};

fn drop_model(
    name: &str,
    if_exists: bool,
    cascade: bool,
    context: &PlanContext,
    transaction: &mut Transaction,
) -> Result<()> {
    if if_exists && !context.eval.snapshot.models().contains_key(name) {
        return context.eval.client.notice(format_args!("topic model \"{name}\" does not exist, skipping"));
    }
    stardb_functions::scalar::extract::model(name, &context.eval)?;
    let readers = context.eval.snapshot.queries().filter(|query| cascade && query.models.contains(name));
    drop_readers(readers, context, transaction)?;
    Ok(transaction.change(Change::DropModel { name: name.to_owned() })?)
}

pub(crate) fn drop_readers<'a>(
    readers: impl Iterator<Item = &'a Arc<QueryDefinition>>,
    context: &PlanContext,
    transaction: &mut Transaction,
) -> Result<()> {
    readers.into_iter().try_for_each(|reader| drop_dependent(&Relation::Query(reader.clone()), context, transaction))
}

/// Drops what CASCADE has reached, unless it has reached that before.
pub(crate) fn drop_dependent(relation: &Relation, context: &PlanContext, transaction: &mut Transaction) -> Result<()> {
    if transaction.catalog()?.find(relation.name(), relation.id()).is_none() {
        return Ok(());
    }
    context.eval.client.notice(format_args!("drop cascades to {} {}", relation.kind(), relation.name()))?;
    drop_relation(relation, true, context, transaction)
}

fn drop_relation(
    relation: &Relation,
    cascade: bool,
    context: &PlanContext,
    transaction: &mut Transaction,
) -> Result<()> {
    let catalog = transaction.catalog()?;
    let (name, id) = (relation.name(), relation.id());
    let is_read = |read: &RelationRef| read.id == id || relation.as_query().is_some() && read.name == name;
    let refusal = |user: String| {
        Code::DependentObjectsStillExist
            .error(format_args!("cannot drop {} \"{name}\" because {user} reads it", relation.kind()))
    };
    for other in catalog.stored_relations().filter(|other| other.id() != id) {
        let mut conditions = catalog.properties(other.id()).policies.iter().flat_map(Policy::conditions);
        if conditions.any(|sql| sql.reads.iter().any(is_read)) {
            return Err(refusal(format!("a policy of \"{}\"", other.name())));
        }
        match other {
            Relation::Sequence(sequence) if sequence.owned_by.is_some_and(|(owner, _)| owner == id) => {
                drop_relation(other, cascade, context, transaction)?
            }
            _ if !other.reads().iter().any(is_read) => {}
            _ if cascade => drop_dependent(other, context, transaction)?,
            _ => return Err(refusal(format!("view \"{}\"", other.name())).hint("Drop the view first, or add CASCADE.")),
        }
    }
    drop_readers(catalog.readers_of(id).filter(|_| cascade), context, transaction)?;
    crate::connectors::drop_those_of(relation, cascade, context, transaction)?;
    Ok(transaction.change(Change::Drop { name: name.to_owned(), id })?)
}

pub(crate) fn drop(
    kind: ObjectKind,
    name: &str,
    if_exists: bool,
    cascade: bool,
    context: &PlanContext,
    transaction: &mut Transaction,
) -> Result<()> {
    let catalog = transaction.catalog()?;
    if matches!(kind, ObjectKind::Model | ObjectKind::Region) {
        context.eval.rights().require_unrestricted("drop a region or a topic model")?;
    }
    let noun = kind.words().to_lowercase();
    let relation = match (kind, catalog.relation(name)) {
        (ObjectKind::Model, _) => return drop_model(name, if_exists, cascade, context, transaction),
        (ObjectKind::Region, _) if catalog.region(name).is_some() => {
            return Ok(transaction.change(Change::DropRegion { name: name.to_owned() })?);
        }
        (ObjectKind::Region, _) | (_, None) if if_exists => {
            return context.eval.client.notice(format_args!("{noun} \"{name}\" does not exist, skipping"));
        }
        (ObjectKind::Region, _) => bail!(UndefinedObject, "region \"{name}\" does not exist"),
        (_, None) => bail!(UndefinedTable, "{noun} \"{name}\" does not exist"),
        // Tools see a stream as a table.
        (ObjectKind::Table, Some(relation @ Relation::Stream(_))) => relation,
        (_, Some(relation)) if relation.kind() == noun => relation,
        (_, Some(relation)) => {
            let error = Code::WrongObjectType.error(format_args!("\"{name}\" is not a {noun}"));
            return Err(error.hint(format_args!("Use DROP {}.", relation.kind().to_uppercase())));
        }
    };
    context.eval.rights().require_control(relation)?;
    drop_relation(relation, cascade, context, transaction)
}
