//! A table as a plan's leaf. A condition that gives all of a key, or an indexed value, reads only those rows.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::datatypes::SchemaRef;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use stardb_functions::function::Call;
use stardb_storage::{RowId, Table, fingerprints};
use stardb_types::{Result, batch_of};

use super::leaf::LeafSource;
use crate::opaque::constant_of;

/// Reads a table's rows with the columns of a schema, which has one more than the table if it wants their ids.
#[derive(Clone)]
pub struct TableRows {
    pub table: Arc<Table>,
    pub schema: SchemaRef,
}

impl TableRows {
    fn batch(&self, rows: &RecordBatch, ids: &[RowId]) -> Result<RecordBatch> {
        let width = self.table.definition.columns.len();
        let mut columns = rows.columns()[..width].to_vec();
        if self.schema.fields().len() > width {
            columns.push(Arc::new(Int64Array::from_iter_values(ids.iter().map(|id| *id as i64))));
        }
        batch_of(self.schema.clone(), columns, rows.num_rows())
    }

    pub fn batches(&self) -> Result<Vec<RecordBatch>> {
        self.table.chunks().map(|(rows, ids)| self.batch(rows, ids)).collect()
    }

    /// A leaf that touches no other rows until it has to.
    pub fn lazy_leaf(self) -> LeafSource {
        let label = format!("TableScan: {}, rows={}", self.table.definition.name, self.table.rows());
        let rows = self.clone();
        let open = move |_| -> super::leaf::Batches {
            match rows.batches() {
                Ok(batches) => Box::new(batches.into_iter().map(Ok)),
                Err(error) => Box::new(std::iter::once(Err(error))),
            }
        };
        LeafSource::new(move || label.clone(), self.schema.clone(), 1, self.table.rows(), open).with_keys(self)
    }

    /// The position and the value, if a condition says that a column of a key or an index equals a constant.
    pub(super) fn key_part(&self, condition: &Expr) -> Option<(usize, ScalarValue)> {
        let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = condition else { return None };
        let (operand, value) =
            constant_of(right).map(|value| (left, value)).or(constant_of(left).map(|value| (right, value)))?;
        let uncast = match (&**operand, Call::of(operand)) {
            (Expr::Cast(cast), _) => &cast.expr,
            (_, Some((call, [only]))) if call.is_cast() => only,
            (other, _) => other,
        };
        let position = self.schema.index_of(&uncast.try_as_col()?.name).ok()?;
        let data_type = self.schema.field(position).data_type();
        let is_exact = uncast == &**operand && value.data_type() == *data_type
            || data_type.is_signed_integer() && value.data_type().is_signed_integer();
        let constraints = &self.table.definition.constraints;
        let is_in_key = constraints.keys.iter().any(|key| key.columns.contains(&position))
            || constraints.indexed_columns().any(|indexed| indexed == position);
        Some((position, value.cast_to(data_type).ok().filter(|_| is_exact && is_in_key)?))
    }

    /// Rows among which are all that meet some conditions, if those give all of a key or an indexed value.
    pub(super) fn lookup(&self, conditions: &[Expr]) -> Result<Option<Vec<RecordBatch>>> {
        let parts: Vec<_> = conditions.iter().filter_map(|condition| self.key_part(condition)).collect();
        let value = |position: &usize| parts.iter().find(|(own, _)| own == position)?.1.to_array().ok();
        for (number, key) in self.table.definition.constraints.keys.iter().enumerate() {
            if let Some(values) = key.columns.iter().map(value).collect::<Option<Vec<ArrayRef>>>() {
                let found = fingerprints(number, &values)?[0].and_then(|key| self.table.find(key));
                return found.iter().map(|(id, row)| self.batch(row, &[*id])).collect::<Result<_>>().map(Some);
            }
        }
        let mut indexed = self.table.definition.constraints.indexed_columns();
        let Some((position, value)) = indexed.find_map(|position| Some((position, value(&position)?))) else {
            return Ok(None);
        };
        self.table
            .rows_with(position, &value)?
            .iter()
            .map(|(rows, ids)| self.batch(rows, ids))
            .collect::<Result<_>>()
            .map(Some)
    }
}
