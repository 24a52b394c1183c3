//! CREATE INDEX and DROP INDEX.

use std::sync::Arc;

use stardb_functions::blocking;
use stardb_query::PlanContext;
use stardb_storage::{Index, Relation, Snapshot, Transaction};
use stardb_syntax::{Alteration, ConstraintKind, ConstraintSpec, IndexSpec};
use stardb_types::{Code, Result, bail};

use super::alter::alter;
use super::columns::position_of;
use super::constraints::{check_room, free_name};
use crate::write::Target;

/// The declared index with a name, and its stream or table.
fn find<'a>(snapshot: &'a Snapshot, name: &str) -> Option<(&'a Relation, &'a Index)> {
    snapshot
        .stored_relations()
        .find_map(|relation| Some((relation, relation.constraints()?.indexes.iter().find(|index| index.name == name)?)))
}

fn is_key(snapshot: &Snapshot, name: &str) -> bool {
    snapshot.stored_relations().flat_map(Relation::keys).any(|key| key.name == name)
}

pub(super) async fn create(
    relation: &str,
    spec: &IndexSpec,
    context: &Arc<PlanContext>,
    transaction: &mut Transaction,
) -> Result<()> {
    let snapshot = &context.eval.snapshot;
    let relation = Target::new(relation, context)?.relation;
    context.eval.rights().require_control(&relation)?;
    if spec.is_unique {
        if let Some(name) = spec.name.as_ref().filter(|name| spec.if_not_exists && is_key(snapshot, name)) {
            return context.eval.client.notice(format_args!("relation \"{name}\" already exists, skipping"));
        }
        let key = ConstraintSpec {
            name: spec.name.clone(),
            kind: ConstraintKind::Key { columns: spec.columns.clone(), is_primary: false },
        };
        return alter(relation.id(), &[Alteration::AddConstraint(key)], context, transaction).await;
    }
    let columns = spec.columns.iter().map(|name| position_of(relation.columns(), name)).collect::<Result<Vec<_>>>()?;
    let first = &relation.columns()[columns[0]];
    if !relation.can_index(&first.data_type) {
        return context.eval.client.notice(format_args!("no index is built for a column of type {}", first.data_type));
    }
    let is_taken = |name: &str| find(snapshot, name).is_some() || is_key(snapshot, name);
    let is_same =
        |name| find(snapshot, name).is_some_and(|(own, index)| own.id() == relation.id() && index.columns == columns);
    let name = match &spec.name {
        Some(name) if is_same(name) || spec.if_not_exists && is_taken(name) => {
            return context.eval.client.notice(format_args!("relation \"{name}\" already exists, skipping"));
        }
        Some(name) if is_taken(name) => bail!(DuplicateTable, "relation \"{name}\" already exists"),
        Some(name) => name.clone(),
        None => free_name(relation.name(), &spec.columns, "idx", is_taken),
    };
    relation.constraints().into_iter().try_for_each(check_room)?;
    alter(relation.id(), &[Alteration::AddIndex { name, columns }], context, transaction).await?;
    let snapshot = transaction.snapshot()?;
    Ok(blocking(true, || match snapshot.with_id(relation.id()) {
        Some(Relation::Stream(stream)) => stream.build_indexes(),
        Some(Relation::Table(table)) => table.build_indexes(),
        _ => Ok(()),
    })?)
}

/// An unknown name is no error, since it may be that of an index which needed no building.
pub(super) async fn drop(name: &str, context: &Arc<PlanContext>, transaction: &mut Transaction) -> Result<()> {
    let snapshot = &context.eval.snapshot;
    match find(snapshot, name) {
        Some((relation, _)) => {
            context.eval.rights().require_control(relation)?;
            alter(relation.id(), &[Alteration::DropIndex(name.to_owned())], context, transaction).await
        }
        None if is_key(snapshot, name) => Err(Code::DependentObjectsStillExist
            .error(format_args!("cannot drop index \"{name}\" because a constraint requires it"))
            .hint("Use ALTER TABLE ... DROP CONSTRAINT.")),
        None => context.eval.client.notice(format_args!("index \"{name}\" does not exist, skipping")),
    }
}
