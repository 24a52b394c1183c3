//! Numbers the groups of a segment's matching rows from zero, so that states can sit in arrays.

use std::any::Any;
use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::datatypes::{DataType, Int32Type, Int64Type};
use arrow::row::{RowConverter, SortField};
use dyn_eq::DynEq;
use dyn_hash::DynHash;
use foldhash::HashMap;

use crate::{Column, Micros, OpenSegment, Result};

/// If a segment spans more time buckets than this, each row's bucket is computed on its own.
pub(crate) const MAX_TIME_BUCKETS: usize = 512;

/// Maps event times to the labels of their buckets, such as the start of the local hour.
pub trait TimeBucketing: Any + DynEq + DynHash + Debug + Send + Sync {
    /// The label of a time, and a later time before which the label stays the same.
    fn bucket(&self, time: Micros) -> (i64, Micros);
}

dyn_eq::eq_trait_object!(TimeBucketing);
dyn_hash::hash_trait_object!(TimeBucketing);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum GroupKey {
    Column(usize),
    /// Gives `Int64` labels.
    Time(Arc<dyn TimeBucketing>),
}

impl GroupKey {
    pub fn data_type(&self, columns: &[Column]) -> DataType {
        match self {
            Self::Column(column) => columns[*column].data_type.arrow(),
            Self::Time(_) => DataType::Int64,
        }
    }

    /// The key's value for each of `rows`.
    pub fn read(&self, segment: &OpenSegment, rows: &[u32], columns: &[Column]) -> Result<ArrayRef> {
        match self {
            Self::Column(column) => segment.read(*column, columns, rows),
            Self::Time(bucketing) => {
                let times = segment.times_of(rows)?;
                Ok(Arc::new(Int64Array::from_iter_values(times.into_iter().map(|time| bucketing.bucket(time).0))))
            }
        }
    }
}

pub(crate) struct Grouping {
    /// The group of each matching row.
    pub groups: Vec<u32>,
    /// The number of rows in each group, and each group's first row.
    pub sizes: Vec<u64>,
    pub first_rows: Vec<u32>,
}

impl Grouping {
    /// For each key, its value in each group.
    pub fn keys(&self, segment: &OpenSegment, keys: &[GroupKey], columns: &[Column]) -> Result<Vec<ArrayRef>> {
        keys.iter().map(|key| key.read(segment, &self.first_rows, columns)).collect()
    }
}

/// A number below `limit` for each row, the same for rows that may share a group.
struct Codes {
    codes: Vec<u32>,
    limit: usize,
}

/// Groups rows. Two groups may have equal keys.
pub(crate) fn group(segment: &OpenSegment, rows: &[u32], keys: &[GroupKey], columns: &[Column]) -> Result<Grouping> {
    let mut combined = None;
    for key in keys {
        let codes = match key {
            GroupKey::Column(column) => Some(column_codes(segment, *column, columns, rows)?),
            GroupKey::Time(bucketing) => time_codes(segment, bucketing.as_ref(), rows)?,
        };
        combined = match (combined, codes) {
            (Some(earlier), Some(codes)) => Some(combine(earlier, &codes)),
            (earlier, codes) => earlier.or(codes),
        };
    }
    let Some(Codes { mut codes, limit }) = combined else {
        let first_rows: Vec<_> = rows.first().copied().into_iter().collect();
        return Ok(Grouping {
            groups: vec![0; rows.len()],
            sizes: vec![rows.len() as u64; first_rows.len()],
            first_rows,
        });
    };
    let mut seen = vec![(0_u32, 0); limit];
    for (code, row) in codes.iter().zip(rows).rev() {
        let (size, first_row) = &mut seen[*code as usize];
        *size += 1;
        *first_row = *row;
    }
    let (sizes, first_rows): (Vec<_>, _) =
        seen.iter().filter(|(size, _)| *size > 0).map(|(size, row)| (u64::from(*size), *row)).unzip();
    if sizes.len() < seen.iter().rposition(|(size, _)| *size > 0).map_or(0, |last| last + 1) {
        let mut next = 0;
        for (size, group) in &mut seen {
            *group = next;
            next += u32::from(*size > 0);
        }
        codes.iter_mut().for_each(|code| *code = seen[*code as usize].1);
    }
    Ok(Grouping { groups: codes, sizes, first_rows })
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

fn column_codes(segment: &OpenSegment, column: usize, columns: &[Column], rows: &[u32]) -> Result<Codes> {
    if let Some((codes, limit)) = segment.codes_of(column, rows)? {
        return Ok(Codes { codes, limit });
    }
    let values = segment.read(column, columns, rows)?;
    let data_type = &values.data_type().clone();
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

/// `None` if the whole segment has one label.
fn time_codes(segment: &OpenSegment, bucketing: &dyn TimeBucketing, rows: &[u32]) -> Result<Option<Codes>> {
    let (earliest, latest) = segment.span().into_inner();
    let ends: Vec<Micros> = std::iter::successors(Some(earliest), |time| Some(bucketing.bucket(*time).1))
        .skip(1)
        .take_while(|end| *end <= latest)
        .take(MAX_TIME_BUCKETS)
        .collect();
    if ends.is_empty() {
        return Ok(None);
    }
    let times = segment.times_of(rows)?.into_iter();
    Ok(Some(match ends.len() {
        MAX_TIME_BUCKETS => number(times.map(|time| bucketing.bucket(time).0)),
        count => Codes {
            codes: times.map(|time| ends.partition_point(|end| *end <= time) as u32).collect(),
            limit: count + 1,
        },
    }))
}
