//! A unique key's value as 128 bits, the same on every node. Two keys are taken to be equal if those are.

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::row::{RowConverter, SortField};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::{Error, Key, Micros, Result, canonical_values};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Fingerprint(pub(crate) u64, pub(crate) u64);

impl Fingerprint {
    pub fn hash(self) -> u64 {
        self.1
    }
}

/// A key of a stream's row. Its event time is part of it, and tells which segments may have it.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct KeyProbe {
    pub time: Micros,
    pub key: Fingerprint,
}

/// Each row's fingerprint for the key with some number among its relation's, unless the key has a NULL.
pub fn fingerprints(number: usize, columns: &[ArrayRef]) -> Result<Vec<Option<Fingerprint>>> {
    let fields = columns.iter().map(|array| SortField::new(array.data_type().clone()));
    let rows =
        RowConverter::new(fields.collect())?.convert_columns(&Vec::from_iter(columns.iter().map(canonical_values)))?;
    let with_nulls: Vec<_> = columns.iter().filter(|array| array.null_count() > 0).collect();
    let fingerprint = |(position, row): (usize, arrow::row::Row)| {
        let hash = xxh3_128_with_seed(row.data(), number as u64);
        with_nulls.iter().all(|array| array.is_valid(position)).then_some(Fingerprint((hash >> 64) as u64, hash as u64))
    };
    Ok(rows.iter().enumerate().map(fingerprint).collect())
}

/// For each key, the fingerprints of some whole rows.
pub fn fingerprints_of_rows(keys: &[Key], rows: &RecordBatch) -> Result<Vec<Vec<Option<Fingerprint>>>> {
    let columns = |key: &Key| Vec::from_iter(key.columns.iter().map(|position| rows.column(*position).clone()));
    keys.iter().enumerate().map(|(number, key)| fingerprints(number, &columns(key))).collect()
}

/// The error for a row of a batch that repeats a key. The batch's columns must have their names.
pub(crate) fn duplicate_key(relation: &str, key: &Key, rows: &RecordBatch, position: usize) -> Error {
    match rows.slice(position, 1).project(&key.columns) {
        Ok(values) => Error::DuplicateKey { relation: relation.to_owned(), key: key.name.clone(), values, position },
        Err(error) => error.into(),
    }
}
