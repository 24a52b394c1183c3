//! Stores whole rows in a statement's stream or table, as far as their keys allow.

use std::sync::atomic::Ordering;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::TimestampMicrosecondType;
use stardb_functions::blocking;
use stardb_query::PlanContext;
use stardb_query::scan::remote::whole_stream;
use stardb_storage::{self as storage, OnRepeat, Relation, RowId, Transaction, Type};
use stardb_types::value::{Interval, Value};
use stardb_types::{Error, Result};

use super::Target;

/// Fewer rows than this are stored on the connection's own thread.
const BLOCKING_ROWS: usize = 1000;

/// The first row of a key's columns, as in `(a, b)=(1, 2)`.
pub(crate) fn describe_key(values: &RecordBatch, context: &PlanContext) -> String {
    let names: Vec<_> = values.schema_ref().fields().iter().map(|field| field.name().as_str()).collect();
    let text = |array: &arrow::array::ArrayRef| {
        let data_type = Type::of(array.data_type()).unwrap_or(Type::Text);
        stardb_types::error::excerpt(&Value::at(array, 0).to_text(&data_type, &context.eval.locale()))
    };
    format!("({})=({})", names.join(", "), Vec::from_iter(values.columns().iter().map(text)).join(", "))
}

/// Adds the key's values to an error that is about one.
pub(crate) fn key_error(error: storage::Error, context: &PlanContext) -> Error {
    let storage::Error::DuplicateKey { values, .. } = &error else { return error.into() };
    let key = describe_key(values, context);
    Error::from(error).detail(format_args!("Key {key} already exists."))
}

impl Target {
    /// What becomes of a stream's row that repeats a key, unless the statement says otherwise.
    pub fn on_repeat(&self) -> OnRepeat {
        match &self.relation {
            Relation::Stream(stream) if stream.definition.ignores_duplicates => OnRepeat::Skip,
            _ => OnRepeat::Fail,
        }
    }

    /// Tells the client, once, of rows that no query will ever see.
    fn notice_expired(&self, rows: &RecordBatch) -> Result<()> {
        let Relation::Stream(stream) = &self.relation else { return Ok(()) };
        let Some(retention) = stream.definition.retention else { return Ok(()) };
        let times = rows.column(stream.definition.indexed.time).as_primitive::<TimestampMicrosecondType>();
        let horizon = stream.horizon(self.context.eval.statement_time);
        match arrow::compute::min(times).filter(|oldest| *oldest < horizon) {
            Some(oldest) if !self.has_expired_rows.swap(true, Ordering::Relaxed) => self.context.eval.client.notice(format_args!(
                "rows such as that of {} are older than the retention of \"{}\", which is {}, and are hidden at once",
                Value::Int(oldest).to_text(&Type::Timestamptz, &self.context.eval.locale()),
                self.name(),
                Interval::of_elapsed(retention),
            )),
            _ => Ok(()),
        }
    }

    /// Stores new rows, and returns those that were not passed over. `locate` adds to an error where its row came from.
    pub fn store(
        &self,
        transaction: &mut Transaction,
        rows: &RecordBatch,
        on_repeat: OnRepeat,
        locate: impl Fn(Error, usize) -> Error,
    ) -> Result<RecordBatch> {
        self.notice_expired(rows)?;
        let stored = blocking(rows.num_rows() >= BLOCKING_ROWS, || match &self.relation {
            _ if rows.num_rows() == 0 => Ok(rows.clone()),
            Relation::Stream(stream) if self.relation.keys().is_empty() => {
                transaction.append(&stream.definition, rows.clone()).map(|()| rows.clone())
            }
            Relation::Stream(stream) => {
                let catalog = transaction.catalog()?;
                let latest = catalog
                    .stream(stream.definition.id)
                    .ok_or_else(|| storage::Error::Conflict(self.name().to_owned()))?;
                let stored = whole_stream(latest, &self.context.at_snapshot(catalog.clone()));
                transaction.append_unique(&stream.definition, (&stored, catalog.commit), rows.clone(), on_repeat)
            }
            Relation::Table(table) => transaction.edit(table, Vec::new(), rows.clone()).map(|()| rows.clone()),
            other => Err(storage::Error::Conflict(other.name().to_owned())),
        });
        stored.map_err(|error| match error {
            storage::Error::DuplicateKey { position, .. } => locate(key_error(error, &self.context), position),
            other => other.into(),
        })
    }

    /// Deletes some rows of a table, and then stores others.
    pub fn edit(&self, transaction: &mut Transaction, deleted: Vec<RowId>, rows: &RecordBatch) -> Result<()> {
        let Relation::Table(table) = &self.relation else {
            return Err(Error::internal("only a table's rows have ids"));
        };
        if rows.num_rows() == 0 && deleted.is_empty() {
            return Ok(());
        }
        let is_long = rows.num_rows() + deleted.len() >= BLOCKING_ROWS;
        blocking(is_long, || transaction.edit(table, deleted, rows.clone()))
            .map_err(|error| key_error(error, &self.context))
    }
}
