//! The table side of a spatial join, as the regions that the kernel aggregates in.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, filter_record_batch, take};
use arrow::row::{RowConverter, SortField};
use datafusion::catalog::TableProvider;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, TableScan};
use stardb_functions::scalar::space;
use stardb_storage::aggregate::Zone;
use stardb_storage::space::{Predicate, WGS84};
use stardb_types::Result;
use stardb_types::value::Value;

use crate::PlanContext;
use crate::execution::expression::PhysicalExpression;
use crate::execution::simplify::simplify;
use crate::scan::leaf::LeafSource;

/// With more zones than this, a spatial join that looks up each row's zones is quicker.
pub const MAX_ZONES: usize = 2000;

pub(super) struct Zones {
    pub zones: Vec<Zone>,
    /// For each group key that comes from the table, the key's values indexed by zone label.
    pub keys: Vec<ArrayRef>,
}

pub(super) struct ZoneTable<'a> {
    pub scan: &'a TableScan,
    /// The scan's position in the join.
    pub side: usize,
    pub conditions: Vec<Expr>,
    pub keys: Vec<Expr>,
    pub shape: Expr,
    pub predicate: Predicate,
}

impl ZoneTable<'_> {
    pub fn read(&self, context: &PlanContext) -> Result<Option<Zones>> {
        let Some((leaf, batches)) = LeafSource::of(self.scan).and_then(|leaf| Some((leaf, leaf.batches.as_ref()?)))
        else {
            return Ok(None);
        };
        let exprs = || self.conditions.iter().chain(&self.keys).chain([&self.shape]);
        if batches.iter().map(RecordBatch::num_rows).sum::<usize>() > MAX_ZONES || exprs().any(Expr::is_volatile) {
            return Ok(None);
        }
        let schema = Arc::new(DFSchema::try_from_qualified_schema(self.side.to_string(), &leaf.schema())?);
        let evaluate = |expr: &Expr, rows: &RecordBatch| -> Result<ArrayRef> {
            if let Expr::Column(column) = expr {
                return Ok(rows.column(schema.index_of_column(column)?).clone());
            }
            PhysicalExpression::new(simplify(expr.clone())?, &schema, &context.runtime)?.evaluate(rows)
        };
        let mut rows = concat_batches(&leaf.schema(), batches)?;
        for condition in &self.conditions {
            let Some(kept) = evaluate(condition, &rows)?.as_boolean_opt().cloned() else { return Ok(None) };
            rows = filter_record_batch(&rows, &kept)?;
        }
        let keys = self.keys.iter().map(|key| evaluate(key, &rows)).collect::<Result<Vec<_>>>()?;
        // A float is not a kernel key, because 0.0 and -0.0 are equal but have different bits.
        if keys.iter().any(|key| key.data_type().is_floating()) {
            return Ok(None);
        }
        let converter = RowConverter::new(keys.iter().map(|key| SortField::new(key.data_type().clone())).collect())?;
        let names = converter.convert_columns(&keys)?;
        let shapes = evaluate(&self.shape, &rows)?;
        let mut labels = HashMap::new();
        let mut first_rows = Vec::new();
        let mut zones = Vec::new();
        for row in (0..rows.num_rows()).filter(|row| shapes.is_valid(*row)) {
            let region = space::prepared(Value::at(&shapes, row).bytes(), self.predicate)?;
            region.check_srid(WGS84)?;
            let label = *labels.entry((!keys.is_empty()).then(|| names.row(row))).or_insert_with(|| {
                first_rows.push(row as u32);
                first_rows.len() as u32 - 1
            });
            zones.push(Zone { region, label });
        }
        let first_rows = UInt32Array::from(first_rows);
        Ok(Some(Zones { zones, keys: keys.iter().map(|key| take(key, &first_rows, None)).collect::<Result<_, _>>()? }))
    }
}
