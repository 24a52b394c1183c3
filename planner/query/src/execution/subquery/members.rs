//! The rows of an IN, ANY or ALL subquery, arranged for comparing many values with them.

use std::cmp::Ordering;

use arrow::array::RecordBatch;
use datafusion::logical_expr::Operator;
use stardb_functions::scalar::order::compare;
use stardb_storage::interrupt;
use stardb_types::value::Value;

type Row = Vec<Value<'static>>;

pub(super) struct Members {
    operator: Operator,
    /// The rows without a NULL, in order.
    complete: Vec<Row>,
    with_nulls: Vec<Row>,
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
        Self { operator, complete, with_nulls }
    }

    pub fn bytes(&self) -> usize {
        let values = self.complete.iter().chain(&self.with_nulls).flatten();
        values.map(|value| 2 * size_of::<Value>() + value.heap_bytes()).sum()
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
