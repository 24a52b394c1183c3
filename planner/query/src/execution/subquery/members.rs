//! The rows of an IN, ANY or ALL subquery, arranged for comparing many values with them.

use std::cmp::Ordering;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::DataType;
use datafusion::logical_expr::Operator;
use stardb_functions::scalar::order::compare;
use stardb_storage::aggregate::{UNSEEN, ValueNumbering};
use stardb_storage::interrupt;
use stardb_storage::rank::has_ranks;
use stardb_types::value::{Value, type_of};

type Row = Vec<Value<'static>>;

pub(super) struct Members {
    operator: Operator,
    /// The rows without a NULL, in order.
    complete: Vec<Row>,
    with_nulls: Vec<Row>,
    /// For equality with one column of numbers, times or texts: that column's type and its values.
    keys: Option<(DataType, ValueNumbering)>,
}

fn keys_of(rows: &RecordBatch) -> Option<(DataType, ValueNumbering)> {
    let [values] = rows.columns() else { return None };
    let data_type = type_of(values.data_type()).ok().filter(|own| has_ranks(own) || own.is_text())?;
    let mut keys = ValueNumbering::new(&data_type).ok()?;
    keys.expect_lookups(values.len() as u64 * 4);
    keys.number(values).ok()?;
    Some((values.data_type().clone(), keys))
}

fn compare_rows(a: &[Value], b: &[Value]) -> Ordering {
    interrupt::tick();
    a.iter().zip(b).map(|(a, b)| compare(a, b)).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}

impl Members {
    pub fn new(operator: Operator, rows: &RecordBatch) -> Self {
        let row = |row: usize| -> Row {
            interrupt::tick();
            rows.columns().iter().map(|array| Value::at(array, row).into_owned()).collect()
        };
        let (mut with_nulls, mut complete): (Vec<_>, Vec<_>) =
            (0..rows.num_rows()).map(row).partition(|row| row.iter().any(Value::is_null));
        for rows in [&mut with_nulls, &mut complete] {
            rows.sort_unstable_by(|a, b| compare_rows(a, b));
            rows.dedup_by(|a, b| compare_rows(a, b).is_eq());
        }
        Self { operator, complete, with_nulls, keys: (operator == Operator::Eq).then(|| keys_of(rows)).flatten() }
    }

    pub fn bytes(&self) -> usize {
        let values = self.complete.iter().chain(&self.with_nulls).flatten();
        values.map(|value| 2 * size_of::<Value>() + value.heap_bytes()).sum::<usize>()
            + self.keys.as_ref().map_or(0, |(_, keys)| keys.bytes())
    }

    /// [`Self::test`] for whole columns, if they can be looked up.
    pub fn test_all(&self, operands: &[ArrayRef]) -> Option<BooleanArray> {
        let ([values], (data_type, keys)) = (operands, self.keys.as_ref()?) else { return None };
        let numbers = (values.data_type() == data_type).then(|| keys.find(values).ok())??;
        let is_member = BooleanBuffer::collect_bool(numbers.len(), |row| numbers[row] != UNSEEN);
        let nulls = match (self.with_nulls.is_empty(), self.complete.is_empty()) {
            (false, _) => Some(is_member.clone().into()),
            (true, false) => values.nulls().cloned(),
            (true, true) => None,
        };
        Some(BooleanArray::new(is_member, nulls))
    }

    /// `row operator ANY (members)`.
    pub fn test(&self, row: &[Value]) -> Option<bool> {
        let has_null = row.iter().any(Value::is_null);
        // Of the complete rows, only an equal one or those at the two ends can decide.
        let deciding: Vec<&Row> = match self.operator {
            _ if has_null && row.len() > 1 => self.complete.iter().collect(),
            Operator::Eq if !has_null => {
                let found = self.complete.binary_search_by(|member| compare_rows(member, row));
                found.iter().map(|position| &self.complete[*position]).collect()
            }
            _ => self.complete.first().into_iter().chain(self.complete.last()).collect(),
        };
        let mut outcome = Some(false);
        for member in deciding.into_iter().chain(&self.with_nulls) {
            match holds(self.operator, row, member) {
                Some(true) => return Some(true),
                Some(false) => {}
                None => outcome = None,
            }
        }
        outcome
    }
}

/// SQL's comparison of two rows.
fn holds(operator: Operator, left: &[Value], right: &[Value]) -> Option<bool> {
    interrupt::tick();
    let mut orders = left.iter().zip(right).map(|(a, b)| (!a.is_null() && !b.is_null()).then(|| compare(a, b)));
    if matches!(operator, Operator::Eq | Operator::NotEq) {
        let differs = orders.clone().flatten().any(Ordering::is_ne);
        return (differs || orders.all(|order| order.is_some())).then_some(differs == (operator == Operator::NotEq));
    }
    let order = orders.find(|order| *order != Some(Ordering::Equal)).unwrap_or(Some(Ordering::Equal))?;
    Some(match operator {
        Operator::Lt => order.is_lt(),
        Operator::LtEq => order.is_le(),
        Operator::Gt => order.is_gt(),
        _ => order.is_ge(),
    })
}
