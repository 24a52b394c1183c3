//! A SQL expression that storage evaluates on batches of a stream's rows, as a filter, a key or an argument.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, UInt32Array, new_null_array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::{concat, nullif, take};
use arrow::datatypes::SchemaRef;
use datafusion::logical_expr::Expr;
use stardb_functions::long_work::cancellable;
use stardb_storage::aggregate::ValueNumbering;
use stardb_storage::{self as storage, Condition, Expression, RowBatch, StreamDefinition, Type};
use stardb_types::value::type_of;
use stardb_types::{Result, batch_of};

use super::labels::Labels;
use super::lookup::Lookup;
use crate::execution::eager::with_eager_cases;
use crate::execution::expression::{PhysicalExpression, numbered_schema};
use crate::scan::Attribute;
use crate::scan::remote::to_storage_error;
use crate::{PlanContext, Runtime};

/// Fewer rows are not worth looking for repeats in.
const FEW_ROWS: usize = 64;

/// How a stream's row finds the row of a table that it is joined with.
pub(super) struct Join {
    pub key: Derived,
    pub lookup: Lookup,
}

pub(super) enum Input {
    Attribute(Attribute),
    /// A column of the joined table, and whether there is a joined row, or is none.
    Joined(Arc<Join>, ArrayRef),
    IsJoined(Arc<Join>, bool),
    /// The location's x or y, and the call that gives it for any shape.
    Coordinate(usize, Box<Derived>),
    /// The conditions for a test to be true and, if false must be told from NULL, to be false.
    Test(Condition, Option<Condition>),
}

/// An expression over inputs as numbered columns.
pub(super) struct Body {
    pub expr: Expr,
    pub input_types: Vec<Type>,
    compiled: PhysicalExpression,
    /// A quicker form that may fail where the expression does not, and whether it has.
    eager: Option<PhysicalExpression>,
    has_eager_failed: AtomicBool,
    schema: SchemaRef,
}

impl Body {
    pub fn new(expr: Expr, input_types: Vec<Type>, runtime: &Runtime) -> Result<Self> {
        let schema = numbered_schema(&input_types)?;
        let compiled = PhysicalExpression::new(expr.clone(), &schema, runtime)?;
        let eager =
            with_eager_cases(expr.clone(), &schema).map(|eager| PhysicalExpression::new(eager, &schema, runtime));
        let schema = schema.inner().clone();
        Ok(Self { expr, input_types, compiled, eager: eager.transpose()?, has_eager_failed: false.into(), schema })
    }

    fn evaluate(&self, inputs: Vec<ArrayRef>, rows: usize) -> Result<ArrayRef> {
        let inputs = batch_of(self.schema.clone(), inputs, rows)?;
        if let Some(eager) = self.eager.as_ref().filter(|_| !self.has_eager_failed.load(Ordering::Relaxed)) {
            match eager.evaluate(&inputs) {
                Ok(values) => return Ok(values),
                Err(_) => self.has_eager_failed.store(true, Ordering::Relaxed),
            }
        }
        self.compiled.evaluate(&inputs)
    }

    pub fn data_type(&self) -> Result<Type> {
        type_of(&self.compiled.physical.data_type(&self.schema)?)
    }
}

pub(super) struct Derived {
    pub data_type: Type,
    pub inputs: Vec<Input>,
    /// `None` if the value is the one input itself.
    pub body: Option<Body>,
    /// An aggregate's FILTER. The value is NULL where that is not true.
    pub filter: Option<Box<Derived>>,
    pub labels: Option<Labels>,
    pub definition: Arc<StreamDefinition>,
    pub context: Arc<PlanContext>,
}

impl fmt::Debug for Derived {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Derived({})", self.data_type)
    }
}

impl Join {
    fn rows(&self, batch: &RowBatch) -> Result<UInt32Array> {
        // Repetitive text is looked up once for each distinct value.
        if let Some(column) = self.key.stored()
            && let Some(texts) = batch.segment.distinct_texts(column)?.filter(|texts| texts.len() < batch.rows.len())
            && let Some((codes, _)) = batch.segment.codes_of(column, batch.rows)?
        {
            let rows = self.lookup.rows_of(&concat(&[texts, &new_null_array(texts.data_type(), 1)])?)?;
            let nulls = BooleanBuffer::collect_bool(codes.len(), |row| rows.is_valid(codes[row] as usize));
            return Ok(UInt32Array::new(
                codes.iter().map(|code| rows.values()[*code as usize]).collect(),
                Some(nulls.into()),
            ));
        }
        self.lookup.rows_of(&self.key.values(batch)?)
    }
}

fn truths(array: &dyn Array) -> BooleanBuffer {
    let values = array.as_boolean().values();
    array.nulls().map_or_else(|| values.clone(), |nulls| values & nulls.inner())
}

impl Derived {
    fn input(&self, input: &Input, batch: &RowBatch) -> Result<ArrayRef> {
        Ok(match input {
            Input::Attribute(Attribute::Stored(position)) => {
                batch.column(*position, &self.definition.columns[*position])?
            }
            Input::Attribute(attribute) => attribute.read(&self.definition, batch.segment, batch.rows)?,
            Input::Joined(join, values) => take(values, &join.rows(batch)?, None)?,
            Input::IsJoined(join, true) => Arc::new(arrow::compute::is_not_null(&join.rows(batch)?)?),
            Input::IsJoined(join, false) => Arc::new(arrow::compute::is_null(&join.rows(batch)?)?),
            Input::Coordinate(axis, general) => match batch.points()? {
                Some(mut points) => Arc::new(Float64Array::from(std::mem::take(&mut points[*axis]))),
                None => general.values(batch)?,
            },
            Input::Test(holds, fails) => {
                let holds = batch.test(holds)?;
                let fails = fails.as_ref().map(|fails| batch.test(fails)).transpose()?;
                let nulls = fails.map(|fails| NullBuffer::new(&holds | &fails));
                Arc::new(BooleanArray::new(holds, nulls))
            }
        })
    }

    fn of_each_row(&self, batch: &RowBatch) -> Result<ArrayRef> {
        let Some(body) = &self.body else { return self.input(&self.inputs[0], batch) };
        let inputs = self.inputs.iter().map(|input| self.input(input, batch)).collect::<Result<_>>()?;
        body.evaluate(inputs, batch.rows.len())
    }

    /// The values without regard to the filter, each computed once where rows are known to share it.
    fn unfiltered(&self, batch: &RowBatch) -> Result<ArrayRef> {
        let labels = match (&self.labels, self.column()) {
            _ if batch.rows.len() < FEW_ROWS => None,
            (Some(labels), _) => labels.compute(batch)?,
            (_, Some(column)) if self.body.is_some() => {
                batch.segment.codes_of(column, batch.rows)?.map(|(codes, _)| codes.into_iter().map(i64::from).collect())
            }
            _ => None,
        };
        let Some(labels) = labels else { return self.of_each_row(batch) };
        let ids = ValueNumbering::new(&Type::Int8)?.number(&(Arc::new(Int64Array::from(labels)) as ArrayRef))?;
        let mut firsts = Vec::new();
        for (id, row) in ids.iter().zip(batch.rows) {
            if *id as usize == firsts.len() {
                firsts.push(*row);
            }
        }
        let values = self.of_each_row(&RowBatch::new(batch.segment, &firsts))?;
        self.context.runtime.memory.check_room_for(values.get_buffer_memory_size() / firsts.len() * ids.len())?;
        Ok(take(&values, &UInt32Array::from(ids), None)?)
    }

    fn values(&self, batch: &RowBatch) -> Result<ArrayRef> {
        let Some(filter) = &self.filter else { return self.unfiltered(batch) };
        let passed = truths(&filter.values(batch)?);
        // An error may come from a row that the filter leaves out.
        if (self.body.is_none() || 4 * passed.count_set_bits() > passed.len())
            && let Ok(values) = self.unfiltered(batch)
        {
            return Ok(nullif(&values, &BooleanArray::from(!&passed))?);
        }
        let rows = Vec::from_iter(passed.set_indices().map(|position| batch.rows[position]));
        let mut places = vec![0; passed.len()];
        passed.set_indices().zip(0..).for_each(|(position, place)| places[position] = place);
        Ok(match rows.is_empty() {
            true => new_null_array(&self.data_type.arrow(), passed.len()),
            false => {
                let values = self.unfiltered(&RowBatch::new(batch.segment, &rows))?;
                take(&values, &UInt32Array::new(places.into(), Some(passed.into())), None)?
            }
        })
    }

    fn column(&self) -> Option<usize> {
        if let [Input::Attribute(Attribute::Stored(position))] = self.inputs[..] { Some(position) } else { None }
    }

    /// The stored column that it is.
    pub fn stored(&self) -> Option<usize> {
        self.column().filter(|_| self.body.is_none())
    }

    /// The join, if the value follows from the joined row alone.
    fn join(&self) -> Option<&Join> {
        let joins =
            self.inputs.iter().map(|input| if let Input::Joined(join, _) = input { Some(&**join) } else { None });
        joins.reduce(|one, next| one.filter(|one| next.is_some_and(|next| std::ptr::eq(*one, next))))?
    }
}

impl Expression for Derived {
    fn data_type(&self) -> &Type {
        &self.data_type
    }

    fn evaluate(&self, batch: &RowBatch) -> storage::Result<ArrayRef> {
        self.context.eval.check_cancelled().map_err(to_storage_error)?;
        cancellable(&self.context.eval.cancel, || self.values(batch)).flatten().map_err(to_storage_error)
    }

    fn only_column(&self) -> Option<usize> {
        self.column().filter(|_| self.filter.is_none())
    }

    fn cell_depth(&self) -> Option<u32> {
        if let (Some(Labels::Cell(depth)), None) = (&self.labels, &self.filter) { Some(*depth) } else { None }
    }

    fn labels(&self, batch: &RowBatch) -> storage::Result<Option<Vec<i64>>> {
        let labels = match (&self.labels, self.join()) {
            _ if self.filter.is_some() => Ok(None),
            (Some(labels), _) => labels.compute(batch),
            (_, Some(join)) => join.rows(batch).map(|rows| {
                let mut labels = Vec::from_iter(rows.values().iter().copied().map(i64::from));
                if let Some(nulls) = rows.nulls() {
                    (!nulls.inner()).set_indices().for_each(|position| labels[position] = -1);
                }
                Some(labels)
            }),
            _ => Ok(None),
        };
        labels.map_err(to_storage_error)
    }
}
