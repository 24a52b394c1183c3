//! Values as aggregate states keep them: in order, counted, and as numbers.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use arrow::array::ArrayRef;
use bigdecimal::ToPrimitive;
use serde::{Deserialize, Serialize};
use stardb_storage::aggregate::sketch;
use stardb_types::value::Value;

use crate::memory::ENTRY_BYTES;
use crate::scalar::order;

/// A state with no more values than this is never worth a sketch.
pub const FEW_VALUES: usize = 64;

/// A value as a float, if it is a number.
pub fn number_at(column: &ArrayRef, row: usize) -> Option<f64> {
    number_of(&Value::at(column, row))
}

pub fn number_of(value: &Value) -> Option<f64> {
    match value {
        Value::Int(value) => Some(*value as f64),
        Value::Float(value) => Some(*value),
        Value::Numeric(value) => value.to_f64(),
        _ => None,
    }
}

/// The edge of a number's bucket in a histogram.
pub fn bucket_of(value: &Value, bits: u32) -> Ordered {
    Ordered(match value {
        Value::Int(value) => {
            let unit = 1 << value.unsigned_abs().max(1).ilog2().saturating_sub(bits);
            Value::Int(value / unit * unit)
        }
        other => Value::Float(sketch::bucket_of(other.float(), bits)),
    })
}

/// A value in PostgreSQL's order.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Ordered(pub Value<'static>);

impl Ord for Ordered {
    fn cmp(&self, other: &Self) -> Ordering {
        order::compare(&self.0, &other.0).then_with(|| compare_representations(&self.0, &other.0))
    }
}

/// Tells apart equal values that do not add up alike, such as a day and 24 hours.
fn compare_representations(a: &Value, b: &Value) -> Ordering {
    match (a, b) {
        (Value::Interval(a), Value::Interval(b)) => (a.months, a.days).cmp(&(b.months, b.days)),
        (Value::Array(a), Value::Array(b)) => {
            a.iter().zip(b).fold(Ordering::Equal, |order, (a, b)| order.then_with(|| compare_representations(a, b)))
        }
        _ => Ordering::Equal,
    }
}

impl PartialOrd for Ordered {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Ordered {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Ordered {}

pub fn size_of_value(value: &Value) -> usize {
    size_of::<Value>() + value.heap_bytes()
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Multiset<T: Ord> {
    pub counts: BTreeMap<T, i64>,
    pub bytes: usize,
}

impl<T: Ord> Default for Multiset<T> {
    fn default() -> Self {
        Self { counts: BTreeMap::new(), bytes: 0 }
    }
}

impl<T: Ord> Multiset<T> {
    /// Adds `count` copies of an item. Returns 1 if the item has become present, -1 if it has become absent, and
    /// otherwise 0.
    pub fn add(&mut self, item: T, bytes: usize, count: i64) -> i64 {
        let mut entry = match self.counts.entry(item) {
            Entry::Occupied(entry) => entry,
            Entry::Vacant(entry) => entry.insert_entry(0),
        };
        let before = entry.insert(entry.get() + count);
        if before + count == 0 {
            entry.remove();
        }
        self.bytes += usize::from(before + count != 0) * (bytes + ENTRY_BYTES / 2);
        self.bytes = self.bytes.saturating_sub(usize::from(before != 0) * (bytes + ENTRY_BYTES / 2));
        i64::from(before + count > 0) - i64::from(before > 0)
    }
}
