//! Numbers the groups of a segment's matching rows from zero, so that states can sit in arrays.

use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{DataType, Int32Type, Int64Type, UInt16Type};
use arrow::row::{RowConverter, SortField};
use foldhash::HashMap;

use crate::{Column, Micros, Result, Segment};

/// A segment that spans more stretches than this has each of its times cut on its own.
const MAX_STRETCHES: usize = 512;

/// Cuts event times down to labels, such as the start of the local hour.
pub trait TimeCut: Debug + Send + Sync {
    /// The label of a time, and a later time before which the label stays the same.
    fn cut(&self, time: Micros) -> (i64, Micros);
}

#[derive(Debug, Clone)]
pub enum Key {
    Column(usize),
    /// Gives `Int64` labels.
    Time(Arc<dyn TimeCut>),
}

impl Key {
    pub(super) fn data_type(&self, columns: &[Column]) -> DataType {
        match self {
            Self::Column(column) => columns[*column].data_type.arrow(),
            Self::Time(_) => DataType::Int64,
        }
    }
}

pub(super) struct Grouping {
    /// The group of each matching row.
    pub groups: Vec<u32>,
    /// The rows of each group.
    pub sizes: Vec<u64>,
    /// For each key, its value in each group.
    pub keys: Vec<ArrayRef>,
}

/// A number below `limit` for each row, the same for rows that may share a group.
struct Codes {
    codes: Vec<u32>,
    limit: usize,
}

/// Groups rows, if there are any. Two groups may have equal keys.
pub(super) fn group(
    segment: &Segment,
    rows: &UInt32Array,
    keys: &[Key],
    columns: &[Column],
) -> Result<Option<Grouping>> {
    if rows.is_empty() {
        return Ok(None);
    }
    let mut combined = None;
    for key in keys {
        let codes = match key {
            Key::Column(column) => column_codes(segment, *column, &key.data_type(columns), rows)?,
            Key::Time(cut) => time_codes(segment, cut.as_ref(), rows.values()),
        };
        combined = Some(match combined {
            None => codes,
            Some(earlier) => combine(earlier, &codes),
        });
    }
    let Some(Codes { mut codes, limit }) = combined else {
        return Ok(Some(Grouping { groups: vec![0; rows.len()], sizes: vec![rows.len() as u64], keys: Vec::new() }));
    };

    let mut group_of_code = vec![u32::MAX; limit];
    let (mut sizes, mut first_rows) = (Vec::new(), Vec::new());
    for (code, row) in codes.iter_mut().zip(rows.values()) {
        let group = &mut group_of_code[*code as usize];
        if *group == u32::MAX {
            *group = sizes.len() as u32;
            sizes.push(0);
            first_rows.push(*row);
        }
        *code = *group;
        sizes[*group as usize] += 1;
    }
    let first_rows = UInt32Array::from(first_rows);
    let values = keys.iter().map(|key| match key {
        Key::Column(column) => segment.read(*column, &key.data_type(columns), &first_rows),
        Key::Time(cut) => {
            let labels = first_rows.values().iter().map(|row| cut.cut(segment.times()[*row as usize]).0);
            Ok(Arc::new(Int64Array::from_iter_values(labels)) as ArrayRef)
        }
    });
    Ok(Some(Grouping { groups: codes, sizes, keys: values.collect::<Result<_>>()? }))
}

fn number<T: Hash + Eq>(values: impl Iterator<Item = T>) -> Codes {
    let mut seen = HashMap::default();
    let codes = values.map(|value| {
        let next = seen.len() as u32;
        *seen.entry(value).or_insert(next)
    });
    Codes { codes: codes.collect(), limit: seen.len() }
}

fn combine(mut first: Codes, second: &Codes) -> Codes {
    let limit = first.limit * second.limit;
    if limit > 4 * first.codes.len() + 1024 {
        return number(first.codes.iter().zip(&second.codes));
    }
    for (code, other) in first.codes.iter_mut().zip(&second.codes) {
        *code = *code * second.limit as u32 + other;
    }
    Codes { limit, ..first }
}

fn column_codes(segment: &Segment, column: usize, data_type: &DataType, rows: &UInt32Array) -> Result<Codes> {
    if let Some(encoded) = segment.stored(column).and_then(|array| array.as_dictionary_opt::<UInt16Type>()) {
        let (keys, null_code) = (encoded.keys(), encoded.values().len() as u32);
        let codes = match keys.null_count() {
            0 => rows.values().iter().map(|row| u32::from(keys.values()[*row as usize])).collect(),
            _ => {
                let taken = take(keys, rows, None)?;
                taken.as_primitive::<UInt16Type>().iter().map(|code| code.map_or(null_code, u32::from)).collect()
            }
        };
        return Ok(Codes { codes, limit: null_code as usize + 1 });
    }
    let values = segment.read(column, data_type, rows)?;
    Ok(match data_type {
        DataType::Int32 => number(values.as_primitive::<Int32Type>().iter()),
        DataType::Int64 => number(values.as_primitive::<Int64Type>().iter()),
        DataType::Utf8 => number(values.as_string::<i32>().iter()),
        _ => {
            let converter = RowConverter::new(vec![SortField::new(data_type.clone())])?;
            number(converter.convert_columns(&[values])?.iter())
        }
    })
}

fn time_codes(segment: &Segment, cut: &dyn TimeCut, rows: &[u32]) -> Codes {
    let times = rows.iter().map(|row| segment.times()[*row as usize]);
    let (earliest, latest) = segment.span().into_inner();
    let ends: Vec<Micros> = std::iter::successors(Some(earliest), |time| Some(cut.cut(*time).1))
        .skip(1)
        .take_while(|end| *end <= latest)
        .take(MAX_STRETCHES)
        .collect();
    let codes = match ends.len() {
        0 => vec![0; rows.len()],
        MAX_STRETCHES => return number(times.map(|time| cut.cut(time).0)),
        _ => times.map(|time| ends.partition_point(|end| *end <= time) as u32).collect(),
    };
    Codes { codes, limit: ends.len() + 1 }
}
