//! The columns and the rows of a result.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Field, Schema, SchemaRef};
use futures::StreamExt;
use futures::stream::BoxStream;
use stardb_storage::Type;

use crate::Result;
use crate::value::{ColumnBuilder, Value};

#[derive(Debug, Clone, PartialEq)]
pub struct OutputColumn {
    pub name: String,
    pub data_type: Type,
}

impl OutputColumn {
    pub fn new(name: impl Into<String>, data_type: Type) -> Self {
        Self { name: name.into(), data_type }
    }

    pub fn schema(columns: &[Self]) -> SchemaRef {
        let fields = columns.iter().map(|column| Field::new(&column.name, column.data_type.arrow(), true));
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    }

    /// A batch of rows that have these columns.
    pub fn batch(columns: &[Self], rows: &[Vec<Value>]) -> Result<RecordBatch> {
        let arrays = columns.iter().enumerate().map(|(position, column)| {
            ColumnBuilder::collect(&column.data_type, rows.iter().map(|row| Ok(row[position].clone())))
        });
        batch_of(Self::schema(columns), arrays.collect::<Result<_>>()?, rows.len())
    }
}

/// Builds a batch with an explicit number of rows, so that it may have no columns.
pub fn batch_of(schema: SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    Ok(RecordBatch::try_new_with_options(schema, columns, &RecordBatchOptions::new().with_row_count(Some(rows)))?)
}

/// A result that is computed as it is read. Dropping it stops the work.
pub struct Rows {
    pub columns: Vec<OutputColumn>,
    pub batches: BoxStream<'static, Result<RecordBatch>>,
}

impl Rows {
    pub fn ready(columns: Vec<OutputColumn>, batches: Vec<RecordBatch>) -> Self {
        Self { columns, batches: futures::stream::iter(batches).map(Ok).boxed() }
    }

    pub fn of_values(columns: Vec<OutputColumn>, rows: &[Vec<Value>]) -> Result<Self> {
        let batch = OutputColumn::batch(&columns, rows)?;
        Ok(Self::ready(columns, vec![batch]))
    }
}
