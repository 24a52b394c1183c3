//! Stores the rows of a continuous query's messages in the target of its INTO.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{concat_batches, filter_record_batch, is_null};
use stardb_continuous::TargetRows;
use stardb_query::PlanContext;
use stardb_storage::{Change, Relation, Table, Transaction, fingerprints_of_rows};
use stardb_types::value::{ColumnBuilder, Value};
use stardb_types::{Error, OutputColumn, Result};

use super::Target;

/// Writes those of some rows of one query that are not stored yet. The commit conflicts if another has stored any meanwhile.
pub fn store_into(all: &[Arc<TargetRows>], context: &Arc<PlanContext>, transaction: &mut Transaction) -> Result<()> {
    let snapshot = &context.eval.snapshot;
    let unstored = Vec::from_iter(all.iter().filter(|rows| !rows.is_stored_in(snapshot)));
    let Some(last) = unstored.last() else { return Ok(()) };
    transaction.change(Change::ReserveValues {
        sequence: last.counter,
        from: snapshot.reserved_values(last.counter),
        to: last.seq,
    })?;
    let Some(target) = snapshot.with_id(last.target.id).map(|relation| Target::of(relation.clone(), context)) else {
        return Ok(());
    };
    let results = unstored.iter().map(|rows| rows.decode()).collect::<Result<Vec<_>>>()?;
    let rows =
        concat_batches(&OutputColumn::schema(&results[0].columns), results.iter().flat_map(|result| &result.batches))?;
    let before = transaction.savepoint()?;
    match store(&target, &last.target.columns, &rows, transaction) {
        // Rows that the target refuses wait for as long as their query exists.
        Err(error)
            if snapshot.with_id(last.query).is_none() && matches!(&error.code.sqlstate()[..2], "22" | "23" | "42") =>
        {
            transaction.roll_back_to(&before);
            Ok(())
        }
        outcome => outcome.map_err(|error| error.context(format_args!("INTO {}", target.name()))),
    }
}

/// The last column of `rows` has their instants, which stand in for a missing event time.
fn store(target: &Target, positions: &[usize], rows: &RecordBatch, transaction: &mut Transaction) -> Result<()> {
    let (instants, given) = rows.columns().split_last().ok_or_else(|| Error::internal("the rows have no instants"))?;
    let mut positions = positions.to_vec();
    let mut given = target.assign(&positions, given)?;
    if let Relation::Stream(stream) = &target.relation {
        let time = stream.definition.indexed.time;
        match positions.iter().position(|position| *position == time) {
            Some(column) => given[column] = zip(&is_null(&given[column])?, instants, &given[column])?,
            None => {
                positions.push(time);
                given.push(instants.clone());
            }
        }
    }
    let whole = target.complete(&positions, &given, rows.num_rows())?;
    match &target.relation {
        Relation::Table(table) if table.definition.constraints.keys.iter().any(|key| key.is_primary) => {
            upsert(target, table, &positions, &whole, transaction)
        }
        _ => target.store(transaction, &whole, target.on_repeat(), |error, _| error).map(drop),
    }
}

/// The last row with each primary key is stored. If the table has that key, the columns that are not given keep their values.
fn upsert(
    target: &Target,
    table: &Table,
    given: &[usize],
    rows: &RecordBatch,
    transaction: &mut Transaction,
) -> Result<()> {
    let primary = target.relation.keys().iter().position(|key| key.is_primary).unwrap_or_default();
    let keys = fingerprints_of_rows(target.relation.keys(), rows)?.swap_remove(primary);
    let mut seen = HashSet::new();
    let mut is_last = Vec::from_iter(keys.iter().rev().map(|key| seen.insert(*key)));
    is_last.reverse();
    let last_keys = keys.iter().zip(&is_last).filter(|(_, is_last)| **is_last);
    let existing = Vec::from_iter(last_keys.map(|(key, _)| table.find((*key)?)));
    let rows = filter_record_batch(rows, &BooleanArray::from(is_last))?;
    let stored =
        Vec::from_iter((0..target.columns().len()).filter(|position| !target.columns()[*position].is_generated()));
    let column = |position: &usize| -> Result<ArrayRef> {
        let new = rows.column(*position);
        if given.contains(position) {
            return Ok(new.clone());
        }
        let values = existing.iter().enumerate().map(|(row, old)| match old {
            Some((_, old)) => Ok(Value::at(old.column(*position), 0)),
            None => Ok(Value::at(new, row)),
        });
        ColumnBuilder::collect(&target.columns()[*position].data_type, values)
    };
    let whole = target.complete(&stored, &stored.iter().map(column).collect::<Result<Vec<_>>>()?, rows.num_rows())?;
    target.edit(transaction, existing.iter().flatten().map(|(id, _)| *id).collect(), &whole)
}
