//! DROP, and what it cascades to.

use std::sync::Arc;

use stardb_query::PlanContext;
use stardb_storage::{Change, QueryDefinition, Relation, Transaction};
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
    for reader in readers {
        if transaction.catalog()?.relation(&reader.name).is_some() {
            context.eval.client.notice(format_args!("drop cascades to continuous query {}", reader.name))?;
            drop(ObjectKind::Query, &reader.name, false, true, context, transaction)?;
        }
    }
    Ok(())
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
    drop_readers(catalog.readers_of(relation.id()).filter(|_| cascade), context, transaction)?;
    Ok(transaction.change(Change::Drop { name: name.to_owned(), id: relation.id() })?)
}
