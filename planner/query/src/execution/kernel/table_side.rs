//! The table that a stream is joined with, read whole.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array, new_empty_array};
use arrow::compute::{concat, take};
use arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use datafusion::common::Column;
use datafusion::logical_expr::{Expr, TableScan};
use stardb_functions::scalar::space;
use stardb_storage::space::{Predicate, Region};
use stardb_storage::{Table, Type};
use stardb_types::value::Value;
use stardb_types::{Result, width};

use crate::PlanContext;
use crate::execution::evaluate::{Evaluator, is_portable};
use crate::scan::leaf::LeafSource;

pub(super) struct TableSide<'a> {
    schema: SchemaRef,
    batches: Vec<RecordBatch>,
    table: Option<Arc<Table>>,
    /// The positions of the rows that meet the table's own conditions, unless all do.
    kept: Option<UInt32Array>,
    pub context: &'a PlanContext,
}

impl<'a> TableSide<'a> {
    /// The rows that meet some conditions, unless the table has more than so many.
    pub fn read(scan: &TableScan, conditions: &[Expr], max_rows: usize, context: &'a PlanContext) -> Option<Self> {
        let leaf = LeafSource::of(scan)?;
        let (schema, batches) = (leaf.schema(), leaf.all_batches()?);
        let mut table = Self { schema, batches, table: leaf.table().cloned(), kept: None, context };
        if table.rows() > max_rows {
            return None;
        }
        for condition in conditions {
            let passed = table.evaluate(condition)?;
            let all = table.kept.take().unwrap_or_else(|| UInt32Array::from_iter_values(0..passed.len() as u32));
            table.kept = Some(arrow::compute::filter(&all, passed.as_boolean_opt()?).ok()?.as_primitive().clone());
        }
        Some(table)
    }

    pub fn rows(&self) -> usize {
        self.kept.as_ref().map_or_else(|| self.batches.iter().map(RecordBatch::num_rows).sum(), Array::len)
    }

    fn column(&self, column: &Column) -> Result<ArrayRef> {
        let position = self.schema.index_of(&column.name)?;
        let chunks = Vec::from_iter(self.batches.iter().map(|batch| batch.column(position).clone()));
        self.context.runtime.memory.check_room_for(2 * width::columns_bytes(&chunks))?;
        let all = match chunks.as_slice() {
            [] => new_empty_array(self.schema.field(position).data_type()),
            _ => concat(&chunks.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>())?,
        };
        Ok(match &self.kept {
            Some(kept) => take(&all, kept, None)?,
            None => all,
        })
    }

    /// The prepared region of each row's shape, unless that is NULL.
    pub fn regions(&self, shape: &Expr, predicate: Predicate) -> Option<Vec<Option<Arc<Region>>>> {
        let column = shape.try_as_col().and_then(|column| self.schema.index_of(&column.name).ok());
        if let (Some(table), Some(column)) = (&self.table, column)
            && matches!(table.definition.columns[column].data_type, Type::Geometry(..))
        {
            let position = |row: usize| self.kept.as_ref().map_or(row, |kept| kept.value(row) as usize);
            return table.regions(column, predicate, (0..self.rows()).map(position), space::prepared).ok();
        }
        let shapes = self.evaluate(shape)?;
        let region = |row| shapes.is_valid(row).then(|| space::prepared(Value::at(&shapes, row).bytes(), predicate));
        (0..self.rows()).map(|row| region(row).transpose().ok()).collect()
    }

    /// `None` if it fails, which the general plan then reports.
    pub fn evaluate(&self, expr: &Expr) -> Option<ArrayRef> {
        let evaluator = Evaluator { column: &|column| self.column(column), rows: self.rows(), context: self.context };
        is_portable(expr).then(|| evaluator.array(expr).ok())?
    }
}
