//! A session's temporary tables. Its transactions see them beside the other relations, and they reach no log.

use std::collections::HashSet;
use std::sync::Arc;

use super::Transaction;
use crate::snapshot::Step;
use crate::{Change, ObjectId, Relation, Result, Snapshot, Table, Temporary};

#[derive(Debug, Default, Clone)]
pub struct TemporaryTables(Vec<Arc<Table>>);

impl TemporaryTables {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|table| table.bytes()).sum()
    }

    /// A relation that another session has since given the name of one is then found by its id alone.
    pub(super) fn add_to(&self, snapshot: &mut Snapshot) {
        for table in &self.0 {
            let relations = Arc::make_mut(&mut snapshot.relations);
            let name = table.definition.name.as_str();
            if let Some(hidden) = relations.insert(name.into(), Relation::Table(table.clone())) {
                relations.insert(format!("\0{name}").into(), hidden);
            }
        }
    }
}

/// The relation that a step changes, if that can be a table.
fn table_of(step: &Step) -> Option<ObjectId> {
    match step {
        Step::EditTable { id, .. }
        | Step::Change(
            Change::Truncate { id, .. }
            | Change::Drop { id, .. }
            | Change::ExpectUnwritten { id, .. }
            | Change::ExpectRows { id, .. }
            | Change::SetProperties { id, .. },
        ) => Some(*id),
        Step::Change(Change::CreateTable(table) | Change::AlterTable { to: table, .. }) => Some(table.id),
        _ => None,
    }
}

impl Transaction {
    pub fn with_temporary(mut self, tables: TemporaryTables) -> Self {
        self.temporary = tables;
        self
    }

    /// Takes out the steps on temporary tables, and returns those tables as a commit leaves them if there were any.
    pub fn take_temporary(&mut self) -> Result<Option<TemporaryTables>> {
        let created = self.changes().filter_map(|change| match change {
            Change::CreateTable(table) => table.temporary.map(|_| table.id),
            _ => None,
        });
        let ids: HashSet<_> = created.chain(self.temporary.0.iter().map(|table| table.definition.id)).collect();
        let is_temporary = |step: &Step| table_of(step).is_some_and(|id| ids.contains(&id));
        if ids.is_empty() || !self.steps.iter().any(is_temporary) {
            return Ok(None);
        }
        let kept = |relation: &Relation| match relation {
            Relation::Table(table) => match table.definition.temporary? {
                Temporary::PreserveRows => Some(table.clone()),
                Temporary::DeleteRows => Some(Arc::new(Table::new(table.definition.clone()))),
                Temporary::Drop => None,
            },
            _ => None,
        };
        let tables = TemporaryTables(self.catalog()?.stored_relations().filter_map(kept).collect());
        self.steps.retain(|step| !is_temporary(step));
        self.temporary = TemporaryTables::default();
        self.overlay = None;
        Ok(Some(tables))
    }
}
