//! Indexes that find a table's rows by place, which are built on first use.

use std::sync::OnceLock;

use arrow::array::{AsArray, LargeBinaryArray, RecordBatch};
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::DataType;

use super::Table;
use crate::extract::{Covering, Nearest};
use crate::{Column, Error, Result};

/// One state of a table, prepared on first use for finding its rows by place.
#[derive(Debug, Default)]
pub(crate) struct LookupIndexes {
    rows: OnceLock<RecordBatch>,
    shapes: OnceLock<LargeBinaryArray>,
    covering: OnceLock<Covering>,
    nearest: OnceLock<Nearest>,
}

fn once<T>(slot: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match slot.get() {
        Some(made) => Ok(made),
        None => make().map(|made| slot.get_or_init(|| made)),
    }
}

impl Table {
    /// The position of the column that lookups go by: the first that holds shapes.
    pub fn shape_column(&self) -> Option<usize> {
        self.definition.columns.iter().position(|column| column.data_type.is_spatial() && !column.is_dropped)
    }

    /// All rows as one batch, whose positions the lookups give.
    pub fn all_rows(&self) -> Result<&RecordBatch> {
        let schema =
            || self.chunks().next().map_or_else(|| Column::schema(&self.definition.columns), |(rows, _)| rows.schema());
        once(&self.lookups.rows, || Ok(concat_batches(&schema(), self.chunks().map(|(rows, _)| rows))?))
    }

    pub fn shapes(&self) -> Result<&LargeBinaryArray> {
        let position = self.shape_column().ok_or(Error::Unsupported("a lookup in a table without shapes"))?;
        once(&self.lookups.shapes, || {
            Ok(cast(self.all_rows()?.column(position), &DataType::LargeBinary)?.as_binary().clone())
        })
    }

    pub fn covering(&self) -> Result<&Covering> {
        once(&self.lookups.covering, || Covering::new(self.shapes()?))
    }

    pub fn nearest(&self) -> Result<&Nearest> {
        once(&self.lookups.nearest, || Nearest::new(self.shapes()?))
    }
}
