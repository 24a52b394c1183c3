//! Keeps the rows that FOR UPDATE has read from changing before the transaction ends.
//!
//! The locks make the other sessions of this node wait. What makes it certain, in a cluster too, is a step of the
//! transaction that conflicts if one of the rows has been changed.

use std::collections::BTreeMap;

use stardb_functions::locks::{LockKey, LockMode};
use stardb_functions::outdated;
use stardb_query::PlanContext;
use stardb_storage::{Change, ObjectId, RowId, Transaction};
use stardb_types::Result;

/// Adds that step for the rows which the statement has locked. If one has changed meanwhile, the statement is to run again.
pub(crate) fn confirm_locks(context: &PlanContext, transaction: &mut Transaction) -> Result<()> {
    let mut by_table = BTreeMap::<ObjectId, Vec<RowId>>::new();
    for (table, row) in std::mem::take(&mut *context.eval.client.locked_rows.lock()) {
        by_table.entry(table).or_default().push(row);
    }
    for (id, rows) in by_table {
        let name = context.eval.snapshot.with_id(id).map(|table| table.name().to_owned()).unwrap_or_default();
        transaction.change(Change::ExpectRows { name, id, rows }).map_err(|_| outdated())?;
    }
    Ok(())
}

/// If another transaction has locked a row that a statement is to change, waits for that, and has the statement run again.
pub(crate) fn wait_for_rows(table: ObjectId, rows: &[RowId], context: &PlanContext) -> Result<()> {
    let Ok(sessions) = context.eval.client.sessions() else { return Ok(()) };
    let mode = LockMode { is_shared: false, ends_with_transaction: true };
    let mut keys = rows.iter().map(|row| LockKey::Row(table, *row));
    match keys.find(|key| sessions.locks().is_blocked(context.eval.client.identity.process_id, *key, mode)) {
        Some(key) => context.eval.lock(key, mode).and(Err(outdated())),
        None => Ok(()),
    }
}
