//! Checks a transaction again after its commit has been overtaken, against what others have committed meanwhile.

use std::sync::Arc;

use stardb_functions::blocking;
use stardb_query::PlanContext;
use stardb_query::scan::remote::whole_stream;
use stardb_storage::{self as storage, Relation, Transaction};
use stardb_types::Result;

use crate::ddl::Demands;
use crate::write::key_error;

/// Returns how many of the transaction's rows have been dropped, because others were quicker with their keys.
pub async fn recheck(context: &PlanContext, transaction: &mut Transaction) -> Result<usize> {
    let snapshot = blocking(true, || transaction.snapshot())?;
    let now = context.at_snapshot(snapshot.clone());
    let mut dropped = 0;
    for stream in transaction.keyed_streams().into_iter().filter_map(|id| snapshot.stream(id)) {
        let stored = whole_stream(&Arc::new(stream.committed()), &now);
        let checked = blocking(true, || transaction.recheck_keys(&stored, snapshot.commit));
        dropped += checked.map_err(|error| key_error(error, context))?;
    }
    for (id, checked) in transaction.expected_unwritten() {
        if let Some(relation) = snapshot.with_id(id).filter(|relation| relation.written() > checked) {
            let width = context.eval.snapshot.with_id(id).map_or(0, |committed| committed.columns().len());
            let mut added = relation.columns().iter().skip(width);
            // The others' rows have no value in a column that has been filled.
            if matches!(relation, Relation::Table(_))
                && added.any(|column| column.computed.is_some() && column.missing.is_none())
            {
                return Err(storage::Error::Conflict(relation.name().to_owned()).into());
            }
            Demands::all_of(relation).validate(relation, Some(checked), &now).await?;
        }
        transaction.expect_unwritten(id, snapshot.commit);
    }
    Ok(dropped)
}
