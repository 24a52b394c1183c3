//! The operators that need little more than a bag of rows.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, Int64Array};
use arrow::datatypes::{Int64Type, TimestampMicrosecondType};
use datafusion::common::ScalarValue;
use stardb_query::scan::TimeTruncation;
use stardb_storage::{Micros, Type};
use stardb_types::Result;
use stardb_types::value::{ColumnBuilder, Value};

use super::{Operator, Round};
use crate::delta::{Bag, Changes, Delta, RowCodec};

/// The bag union of some number of inputs.
pub(super) struct Union(pub usize);

impl Operator for Union {
    fn replayed_inputs(&self) -> Vec<usize> {
        (0..self.0).collect()
    }

    fn pass(&self, _: usize, rows: &Delta, _: &mut Round) -> Result<Delta> {
        Ok(rows.clone())
    }
}

/// One `[ROWS n]` window's stub on a shared [`RowWindow`](super::RowWindow). The store's first column is the size of
/// the window that a row is for, and the stub keeps the rows with its own size.
pub(crate) struct WindowStub {
    pub size: usize,
    /// The store's columns to output, each with its truncation if it stands for a `date`, `hour` or `minute`.
    pub columns: Vec<(usize, Option<TimeTruncation>)>,
}

impl Operator for WindowStub {
    fn replayed_inputs(&self) -> Vec<usize> {
        vec![0]
    }

    fn pass(&self, _: usize, rows: &Delta, _: &mut Round) -> Result<Delta> {
        let mask =
            BooleanArray::from_unary(rows.columns[0].as_primitive::<Int64Type>(), |size| size == self.size as i64);
        let mut rows = rows
            .with_columns(self.columns.iter().map(|(position, _)| rows.columns[*position].clone()).collect())
            .filter(&mask)?;
        for (array, truncation) in rows
            .columns
            .iter_mut()
            .zip(&self.columns)
            .filter_map(|(array, (_, truncation))| Some((array, (*truncation)?)))
        {
            *array = truncation.labels(array.as_primitive::<TimestampMicrosecondType>().values().iter().copied())?;
        }
        Ok(rows)
    }
}

/// Rows that are given from outside the plan.
pub(super) struct GivenRows {
    codec: RowCodec,
    rows: Bag,
}

impl GivenRows {
    pub fn new(types: &[Type]) -> Result<Self> {
        Ok(Self { codec: RowCodec::new(types)?, rows: Bag::default() })
    }

    pub fn of_constants(types: &[Type], rows: &[Vec<ScalarValue>]) -> Result<Self> {
        let column = |(position, data_type): (usize, &Type)| {
            ColumnBuilder::collect(data_type, rows.iter().map(|row: &Vec<_>| Value::of_scalar(&row[position])))
        };
        let columns = types.iter().enumerate().map(column).collect::<Result<_>>()?;
        let mut given = Self::new(types)?;
        given.rows.add_delta(&Delta::of(columns, rows.len(), 0, 1), &given.codec)?;
        Ok(given)
    }
}

impl Operator for GivenRows {
    fn step(&mut self, inputs: &[&Delta], _: &mut Round) -> Result<Delta> {
        self.rows.add_delta(inputs[0], &self.codec)?;
        Ok(inputs[0].clone())
    }

    fn current_rows(&self) -> Result<Delta> {
        Changes::of(self.rows.iter()).finish(&self.codec)
    }

    fn bytes(&self) -> usize {
        self.rows.bytes()
    }
}

/// Gives the n copies of a row the numbers from 1 to n, in a last column.
pub(super) struct Copies(GivenRows);

impl Copies {
    pub fn new(types: &[Type]) -> Result<Self> {
        GivenRows::new(types).map(Self)
    }

    fn numbered(&self, changes: Changes, numbers: Vec<i64>) -> Result<Delta> {
        let mut delta = changes.finish(&self.0.codec)?;
        delta.columns.push(Arc::new(Int64Array::from(numbers)));
        Ok(delta)
    }
}

impl Operator for Copies {
    fn step(&mut self, inputs: &[&Delta], _: &mut Round) -> Result<Delta> {
        let delta = inputs[0];
        let mut changes = Changes::default();
        let mut numbers = Vec::new();
        let rows = self.0.codec.encode_keys(&delta.columns)?;
        for (row, (step, count)) in delta.steps.iter().zip(&delta.counts).enumerate() {
            let before = self.0.rows.add(rows.get(row), *count);
            for number in before.min(before + count).max(0) + 1..=before.max(before + count) {
                changes.push(rows.get(row), *step, count.signum());
                numbers.push(number);
            }
        }
        self.numbered(changes, numbers)
    }

    fn current_rows(&self) -> Result<Delta> {
        let copies = || self.0.rows.iter().flat_map(|(row, count)| (1..=count).map(move |number| (row, number)));
        self.numbered(Changes::of(copies().map(|(row, _)| (row, 1))), copies().map(|(_, number)| number).collect())
    }

    fn stored_inputs(&self) -> Vec<usize> {
        vec![0]
    }

    fn bytes(&self) -> usize {
        self.0.bytes()
    }
}

/// When a row leaves a `[NOW]` window.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum NowLifetime {
    /// The next step of its commit, or the commit's end.
    Step,
    Commit,
    /// The next refresh with this period.
    Period(Micros),
}

/// The `[NOW]` window.
pub(super) struct Now {
    lifetime: NowLifetime,
    rows: Vec<Delta>,
    bytes: usize,
}

impl Now {
    pub fn new(lifetime: NowLifetime) -> Self {
        Self { lifetime, rows: Vec::new(), bytes: 0 }
    }

    fn hold(&mut self, rows: Delta) {
        self.bytes += rows.bytes();
        self.rows.push(rows);
    }
}

impl Operator for Now {
    fn step(&mut self, inputs: &[&Delta], _: &mut Round) -> Result<Delta> {
        // Rows leave the input only by retention, and by then they have left this window.
        let is_new: Vec<_> = inputs[0].counts.iter().map(|count| *count > 0).collect();
        let entering = inputs[0].filter(&is_new.into())?;
        if entering.is_empty() {
            return Ok(entering);
        }
        if self.lifetime != NowLifetime::Step {
            self.hold(entering.clone());
            return Ok(entering);
        }
        let mut all = std::mem::take(&mut self.rows);
        all.push(entering.clone());
        let mut all = Delta::merge(all)?;
        let steps = all.steps.clone();
        let last = entering.steps[entering.len() - 1];
        let stays = BooleanArray::from_iter(steps.iter().map(|step| Some(*step == last)));
        self.bytes = 0;
        self.hold(all.filter(&stays)?);
        all.steps
            .iter_mut()
            .for_each(|step| *step = *steps.get(steps.partition_point(|other| other <= step)).unwrap_or(&last));
        Delta::merge(vec![all.filter(&arrow::compute::not(&stays)?)?.negated(), entering])
    }

    fn current_rows(&self) -> Result<Delta> {
        let mut all = Delta::merge(self.rows.clone())?;
        all.steps.fill(0);
        Ok(all)
    }

    fn after_instant(&mut self) -> Result<Delta> {
        let leaving = self.current_rows()?.negated();
        self.rows = Vec::new();
        self.bytes = 0;
        Ok(leaving)
    }

    fn save(&self) -> Option<Vec<u8>> {
        None
    }

    fn bytes(&self) -> usize {
        self.bytes
    }
}
