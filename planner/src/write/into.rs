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
    let outcome = match snapshot.with_id(last.query) {
        Some(_) => store(&target, &last.target.columns, &rows, transaction),
        None => store_accepted(&target, &last.target.columns, &rows, transaction),
    };
    outcome.map_err(|error| error.context(format_args!("INTO {}", target.name())))
}

/// Leaves out the rows that the target refuses.
fn store_accepted(
    target: &Target,
    positions: &[usize],
    rows: &RecordBatch,
    transaction: &mut Transaction,
) -> Result<()> {
    // An upsert must find the rows of the earlier half.
    let target = &match transaction.snapshot()?.with_id(target.relation.id()) {
        Some(relation) => Target::of(relation.clone(), &target.context),
        None => return Ok(()),
    };
    let before = transaction.savepoint()?;
    match store(target, positions, rows, transaction) {
        Err(error) if TargetRows::is_refusal(&error) => transaction.roll_back_to(&before),
        outcome => return outcome,
    }
    let half = rows.num_rows() / 2;
    let halves = [rows.slice(0, half), rows.slice(half, rows.num_rows() - half)];
    halves.iter().filter(|_| half > 0).try_for_each(|rows| store_accepted(target, positions, rows, transaction))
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
