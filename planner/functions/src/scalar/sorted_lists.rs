//! Sorts the elements of each of many arrays, without making values of them.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, UInt32Array};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{LexicographicalComparator, SortColumn, SortOptions, take};
use arrow::datatypes::DataType;
use datafusion::logical_expr::ColumnarValue;
use stardb_storage::aggregate::ValueNumbering;
use stardb_storage::rank::ranks;
use stardb_storage::{Type, canonical_values, interrupt};
use stardb_types::Result;

use super::kernels::constant;

fn elements(lists: &ListArray) -> ArrayRef {
    let offsets = lists.offsets();
    lists.values().slice(offsets[0] as usize, (offsets[lists.len()] - offsets[0]) as usize)
}

/// Each array in the order of some others of the same lengths. Ties keep their order.
pub fn sorted_by(lists: &ListArray, keys: &[(&ListArray, SortOptions)]) -> Result<ArrayRef> {
    let column =
        |(key, options): &(&ListArray, SortOptions)| SortColumn { values: elements(key), options: Some(*options) };
    let columns = Vec::from_iter(keys.iter().map(column));
    let values = elements(lists);
    interrupt::reserve(32 * values.len());
    let mut entries = Vec::from_iter((0..values.len() as u32).map(|position| (0, position)));
    // A first key that has ranks settles most comparisons by itself.
    let first = match columns.first().map(|column| &column.values).filter(|key| key.null_count() == 0) {
        Some(key) if *key.data_type() == DataType::Utf8 => {
            Some(ValueNumbering::dense_ranks(key, &Type::Text)?.0.into_iter().map(i64::from).collect())
        }
        key => key.and_then(|key| ranks(key)),
    };
    for ((place, _), rank) in entries.iter_mut().zip(first.iter().flat_map(|ranks| ranks.iter())) {
        *place = if keys[0].1.descending { !rank } else { *rank };
    }
    let others = LexicographicalComparator::try_new(&columns[usize::from(first.is_some())..])?;
    let offsets = OffsetBuffer::<i32>::from_lengths(lists.offsets().lengths());
    for ends in offsets.windows(2) {
        interrupt::tick();
        let own = &mut entries[ends[0] as usize..ends[1] as usize];
        // The positions ascend, and this sort is quick on few distinct keys.
        own.sort_by_key(|(place, _)| *place);
        if first.is_none() || keys.len() > 1 {
            for ties in own.chunk_by_mut(|one, next| one.0 == next.0) {
                ties.sort_by(|one, next| {
                    interrupt::tick();
                    others.compare(one.1 as usize, next.1 as usize)
                });
            }
        }
    }
    let sorted =
        take(&values, &UInt32Array::from_iter_values(entries.into_iter().map(|(_, position)| position)), None)?;
    let (field, _, _, nulls) = lists.clone().into_parts();
    Ok(Arc::new(ListArray::try_new(field, offsets, sorted, nulls)?))
}

/// The kernel that sorts arrays of numbers, times or texts by themselves.
pub(super) fn sorted(columns: &[ColumnarValue], _: usize) -> Result<Option<ArrayRef>> {
    let (ColumnarValue::Array(array), Some(ascending), Some(nulls_first)) =
        (&columns[0], constant(&columns[1]), constant(&columns[2]))
    else {
        return Ok(None);
    };
    let element = array.as_list::<i32>().value_type();
    if !(element.is_numeric() || matches!(element, DataType::Utf8 | DataType::Timestamp(..) | DataType::Date32)) {
        return Ok(None);
    }
    let options = SortOptions { descending: !ascending.bool(), nulls_first: nulls_first.bool() };
    sorted_by(array.as_list(), &[(canonical_values(array).as_list(), options)]).map(Some)
}
