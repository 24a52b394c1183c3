//! Finds the one row of a table that a value is joined with.

use std::ops::RangeInclusive;

use arrow::array::{Array, ArrayRef, UInt32Array};
use arrow::buffer::BooleanBuffer;
use datafusion::logical_expr::Expr;
use serde::{Deserialize, Serialize};
use stardb_functions::memory::ReservedMemory;
use stardb_storage::aggregate::{UNSEEN, ValueNumbering};
use stardb_storage::canonical_values;
use stardb_storage::rank::ranks;
use stardb_types::value::type_of;
use stardb_types::{Error, Result, width};

use super::table_side::TableSide;
use crate::Runtime;

/// Keys that lie within about sixteen times this are looked up in an array.
const EXPECTED_LOOKUPS: u64 = 1 << 14;

pub(super) enum Lookup {
    Key(KeyLookup),
    Ranges(RangeLookup),
}

pub(super) struct KeyLookup {
    /// Each row's key.
    pub values: ArrayRef,
    /// A key's number is its row.
    keys: ValueNumbering,
    _memory: ReservedMemory,
}

impl KeyLookup {
    /// `None` if two rows have the same key, unless it only matters whether a key is there.
    pub fn new(table: &TableSide, key: &Expr, is_only_tested: bool) -> Option<Self> {
        let lookup = Self::of_values(table.evaluate(key)?, &table.context.runtime).ok()?;
        (is_only_tested || lookup.keys.count() == lookup.values.len()).then_some(lookup)
    }

    pub fn of_values(values: ArrayRef, runtime: &Runtime) -> Result<Self> {
        let bytes = 64 * values.len() + 4 * width::columns_bytes(std::slice::from_ref(&values));
        let _memory = runtime.memory.reserve(bytes)?;
        let mut keys = ValueNumbering::new(&type_of(values.data_type())?)?;
        keys.expect_lookups(EXPECTED_LOOKUPS);
        keys.number(&values)?;
        Ok(Self { values, keys, _memory })
    }
}

/// The first and the last rank of each row's range, and the row. They ascend, and are apart.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RangeLookup(Vec<(i64, i64, u32)>);

impl RangeLookup {
    /// Takes the start and the end, each with whether it is in the range.
    pub fn new(table: &TableSide, [(start, has_start), (end, has_end)]: [(&Expr, bool); 2]) -> Option<Self> {
        let (starts, ends) = (canonical_values(&table.evaluate(start)?), canonical_values(&table.evaluate(end)?));
        let (firsts, lasts) = (ranks(&starts)?, ranks(&ends)?);
        let range = |row: usize| {
            let (first, last) =
                (firsts[row].checked_add((!has_start).into())?, lasts[row].checked_sub((!has_end).into())?);
            (first <= last && starts.is_valid(row) && ends.is_valid(row)).then_some((first, last, row as u32))
        };
        let mut ranges = Vec::from_iter((0..starts.len()).filter_map(range));
        ranges.sort_unstable();
        (starts.data_type() == ends.data_type() && ranges.is_sorted_by(|one, next| one.1 < next.0))
            .then_some(Self(ranges))
    }

    pub fn extent(&self) -> RangeInclusive<i64> {
        self.0.first().map_or(0, |range| range.0)..=self.0.last().map_or(0, |range| range.1)
    }

    fn find(&self, values: &ArrayRef) -> Result<Vec<u32>> {
        let values = canonical_values(values);
        let ranks = ranks(&values).ok_or_else(|| Error::internal("a value is not of its range's type"))?;
        // A batch's values often lie in few of the ranges.
        let (least, greatest) = stardb_storage::rank::extent(&ranks);
        let near = &self.0[self.0.partition_point(|range| range.1 < least)..];
        let near = &near[..near.partition_point(|range| range.0 <= greatest)];
        let row = |rank: &i64| match near.get(near.partition_point(|range| range.1 < *rank)) {
            Some((first, _, row)) if first <= rank => *row,
            _ => UNSEEN,
        };
        let mut rows = Vec::from_iter(ranks.iter().map(row));
        if let Some(nulls) = values.nulls() {
            (!nulls.inner()).set_indices().for_each(|position| rows[position] = UNSEEN);
        }
        Ok(rows)
    }
}

impl Lookup {
    /// The row for each value, or NULL.
    pub fn rows_of(&self, values: &ArrayRef) -> Result<UInt32Array> {
        let mut rows = match self {
            Self::Key(lookup) => lookup.keys.find(values)?,
            Self::Ranges(lookup) => lookup.find(values)?,
        };
        let nulls =
            rows.contains(&UNSEEN).then(|| BooleanBuffer::collect_bool(rows.len(), |row| rows[row] != UNSEEN).into());
        if nulls.is_some() {
            rows.iter_mut().for_each(|row| *row = if *row == UNSEEN { 0 } else { *row });
        }
        Ok(UInt32Array::new(rows.into(), nulls))
    }
}
