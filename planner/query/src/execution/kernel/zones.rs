//! The table side of a spatial join, as the regions that the kernel aggregates in.

use std::collections::HashMap;

use arrow::array::{Array, ArrayRef, UInt32Array};
use arrow::compute::take;
use arrow::row::{RowConverter, SortField};
use datafusion::logical_expr::Expr;
use stardb_storage::aggregate::Zone;
use stardb_storage::space::{Predicate, WGS84};

use super::table_side::TableSide;

/// With more zones than this, a spatial join that looks up each row's zones is quicker.
pub const MAX_ZONES: usize = 2000;

pub(super) struct Zones {
    pub zones: Vec<Zone>,
    /// For each group key that comes from the table, the key's values indexed by zone label.
    pub keys: Vec<ArrayRef>,
}

impl Zones {
    /// `None` if a shape is invalid, which the general plan then reports.
    pub fn read(table: &TableSide, shape: &Expr, predicate: Predicate, keys: &[Expr]) -> Option<Self> {
        let keys = keys.iter().map(|key| table.evaluate(key)).collect::<Option<Vec<_>>>()?;
        let converter =
            RowConverter::new(keys.iter().map(|key| SortField::new(key.data_type().clone())).collect()).ok()?;
        let names = converter.convert_columns(&keys).ok()?;
        let mut labels = HashMap::new();
        let mut first_rows = Vec::new();
        let mut zones = Vec::new();
        for (row, region) in table.regions(shape, predicate)?.into_iter().enumerate() {
            let Some(region) = region else { continue };
            region.check_srid(WGS84).ok()?;
            let label = *labels.entry((!keys.is_empty()).then(|| names.row(row))).or_insert_with(|| {
                first_rows.push(row as u32);
                first_rows.len() as u32 - 1
            });
            zones.push(Zone { region, label });
        }
        let first_rows = UInt32Array::from(first_rows);
        Some(Self { zones, keys: keys.iter().map(|key| take(key, &first_rows, None).ok()).collect::<Option<_>>()? })
    }
}
