//! The stream or table that a statement writes to.
//!
//! A writer gives some columns. The target adds defaults and generated columns, a whole batch at
//! a time, checks the constraints and stores the rows.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, new_null_array};
use arrow::datatypes::{Schema, SchemaRef, TimestampMicrosecondType};
use parking_lot::Mutex;
use stardb_query::PlanContext;
use stardb_query::binder::scalar::{self, Compiled};
use stardb_storage::{self as storage, Column, Computed, ObjectId, Relation, RowId, Transaction};
use stardb_syntax::parse_expression;
use stardb_types::value::{Coercion, Value, cast_array, datetime};
use stardb_types::{Code, Error, Result, Settings, bail, batch_of, width};

const MAX_CACHED: usize = 10_000;
/// Fewer rows than this are stored on the connection's own thread.
const BLOCKING_ROWS: usize = 1000;
/// About the most that defaults and generated columns add to one batch.
const ADDED_BYTES: usize = 8 << 20;

/// Compiled generated columns, by relation and position. An entry lasts until a table or model that it uses changes.
#[derive(Default)]
pub(crate) struct GeneratedColumns(Mutex<HashMap<(ObjectId, usize), Arc<Generated>>>);

pub(super) struct Generated {
    pub compiled: Compiled,
    /// A context whose snapshot has only the tables and models that the expression uses.
    pub context: Arc<PlanContext>,
}

/// Compiles a generated column over the plain columns and the generated ones before it.
pub(crate) fn compile_generated(
    columns: &[Column],
    position: usize,
    expression: &str,
    context: &Arc<PlanContext>,
) -> Result<Compiled> {
    let is_visible = |other: usize| !columns[other].is_generated() || other < position;
    Compiled::new(
        &parse_expression(expression)?,
        Column::schema(columns),
        is_visible,
        &columns[position].data_type,
        context,
    )
}

pub(crate) struct Target {
    pub relation: Relation,
    pub schema: SchemaRef,
    context: Arc<PlanContext>,
}

impl Target {
    pub fn new(name: &str, context: &Arc<PlanContext>) -> Result<Self> {
        match context.eval.snapshot.relation(name) {
            None => bail!(UndefinedTable, "relation \"{name}\" does not exist"),
            Some(Relation::Query(_)) => bail!(WrongObjectType, "cannot change continuous query \"{name}\""),
            Some(relation) => Ok(Self::of(relation.clone(), context)),
        }
    }

    pub fn of(relation: Relation, context: &Arc<PlanContext>) -> Self {
        Self { schema: Column::schema(relation.columns()), relation, context: context.clone() }
    }

    pub fn name(&self) -> &str {
        self.relation.name()
    }

    pub fn columns(&self) -> &[Column] {
        self.relation.columns()
    }

    /// The positions of some named columns.
    pub fn positions(&self, names: &[String]) -> Result<Vec<usize>> {
        let position =
            |(index, name): (usize, &String)| match self.columns().iter().position(|column| column.name == *name) {
                _ if names[..index].contains(name) => {
                    bail!(DuplicateColumn, "column \"{name}\" specified more than once")
                }
                Some(position) => Ok(position),
                None => bail!(UndefinedColumn, "column \"{name}\" of relation \"{}\" does not exist", self.name()),
            };
        names.iter().enumerate().map(position).collect()
    }

    /// The positions of the columns that a statement without a column list writes.
    pub fn implied_positions(&self) -> impl Iterator<Item = usize> {
        (0..self.columns().len()).filter(|position| !self.columns()[*position].hidden)
    }

    pub fn refuse_generated(&self, position: usize) -> Result<()> {
        match &self.columns()[position] {
            column if column.is_generated() => Err(Code::GeneratedAlways
                .error(format_args!("cannot give a value for column \"{}\"", column.name))
                .detail("It is a generated column.")),
            _ => Ok(()),
        }
    }

    fn is_event_time(&self, position: usize) -> bool {
        matches!(&self.relation, Relation::Stream(stream) if stream.definition.indexed.time == position)
    }

    /// The value of a column that one row does not give.
    pub fn default_value(&self, position: usize) -> Result<Value<'static>> {
        let column = &self.columns()[position];
        match &column.computed {
            Some(Computed::Default(text)) => {
                scalar::evaluate_without_subquery(&parse_expression(text)?, &column.data_type, &self.context)
                    .map_err(Error::without_position)
            }
            None if self.is_event_time(position) => Ok(self.context.eval.statement_time.into()),
            _ => Ok(Value::Null),
        }
    }

    fn compile_default(&self, text: &str, column: &Column) -> Result<Compiled> {
        Compiled::new(&parse_expression(text)?, Arc::new(Schema::empty()), |_| true, &column.data_type, &self.context)
    }

    /// How many rows to [complete](Self::complete) at once, given which columns they have.
    pub fn rows_at_once(&self, positions: &[usize]) -> Result<usize> {
        let mut bytes = 0;
        for (position, column) in self.columns().iter().enumerate() {
            bytes += match &column.computed {
                _ if positions.contains(&position) || !width::is_variable(&column.data_type.arrow()) => 0,
                Some(Computed::Default(text)) => self.compile_default(text, column)?.expression.copied_bytes(),
                _ => self.generated(position)?.map_or(0, |generated| generated.compiled.expression.copied_bytes()),
            };
        }
        Ok(ADDED_BYTES.div_ceil(bytes.max(1)))
    }

    fn default_values(&self, position: usize, rows: usize) -> Result<ArrayRef> {
        let column = &self.columns()[position];
        match &column.computed {
            Some(Computed::Default(text)) if rows > 1 => self
                .compile_default(text, column)?
                .expression
                .evaluate(&batch_of(Arc::new(Schema::empty()), Vec::new(), rows)?),
            _ => match self.default_value(position)? {
                Value::Null => Ok(new_null_array(&column.data_type.arrow(), rows)),
                value => Ok(value.to_scalar(&column.data_type)?.to_array_of_size(rows)?),
            },
        }
    }

    /// The compiled expression of the column at `position` and its context, if the column is generated.
    pub(super) fn generated(&self, position: usize) -> Result<Option<Arc<Generated>>> {
        let Some(Computed::Generated { expression, zone, regions, uses }) = &self.columns()[position].computed else {
            return Ok(None);
        };
        let cache = &self.context.runtime.extension::<GeneratedColumns>().0;
        let key = (self.relation.id(), position);
        let snapshot = &self.context.eval.snapshot;
        if let Some(cached) = cache.lock().get(&key).filter(|cached| snapshot.still_has(&cached.context.eval.snapshot))
        {
            return Ok(Some(cached.clone()));
        }
        let settings = Arc::new(Settings::stored(zone, false)?);
        let context =
            PlanContext::at(self.context.runtime.clone(), Arc::new(snapshot.restricted_to(uses)), settings, 0);
        let context = Arc::new(PlanContext { regions: Some(regions.clone()), ..context });
        let compiled = Arc::new(Generated {
            compiled: compile_generated(self.columns(), position, expression, &context)?,
            context,
        });
        let mut cache = cache.lock();
        let has_room = cache.len() < MAX_CACHED;
        cache.retain(|_, cached| has_room && snapshot.still_has(&cached.context.eval.snapshot));
        cache.insert(key, compiled.clone());
        Ok(Some(compiled))
    }

    /// Converts the columns of a query's result for storing at some positions.
    pub fn assign(&self, positions: &[usize], arrays: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
        let convert = |(position, array): (&usize, &ArrayRef)| {
            cast_array(array, &self.columns()[*position].data_type, Coercion::Assignment, &self.context.eval.locale())
        };
        positions.iter().zip(arrays).map(convert).collect()
    }

    /// Makes whole rows from the columns `given` for `positions`, which must have the right types already: adds
    /// defaults and generated columns, and checks NOT NULL and the event time.
    pub fn complete(&self, positions: &[usize], given: &[ArrayRef], rows: usize) -> Result<RecordBatch> {
        let arrays =
            (0..self.columns().len()).map(|column| match positions.iter().position(|position| *position == column) {
                Some(index) => Ok(given[index].clone()),
                None => self.default_values(column, rows),
            });
        let mut arrays = arrays.collect::<Result<Vec<_>>>()?;
        for (position, column) in self.columns().iter().enumerate() {
            if let Some(generated) = self.generated(position)? {
                let so_far = batch_of(self.schema.clone(), arrays.clone(), rows)?;
                let context = |error: Error| error.context(format_args!("generated column {}", column.name));
                arrays[position] = generated.compiled.expression.evaluate(&so_far).map_err(context)?;
            }
        }
        for (position, (column, array)) in self.columns().iter().zip(&arrays).enumerate() {
            if column.not_null && array.null_count() > 0 {
                let message = format!(
                    "null value in column \"{}\" of relation \"{}\" violates not-null constraint",
                    column.name,
                    self.name()
                );
                let error = Code::NotNullViolation.error(message);
                return Err(if self.is_event_time(position) {
                    error.hint("Leave the event time out to get the clock's.")
                } else {
                    error
                });
            }
            if self.is_event_time(position)
                && !array
                    .as_primitive::<TimestampMicrosecondType>()
                    .values()
                    .iter()
                    .all(|time| datetime::is_finite(*time))
            {
                bail!(DatetimeFieldOverflow, "the event time in column \"{}\" must be finite", column.name);
            }
        }
        batch_of(self.schema.clone(), arrays, rows)
    }

    /// Stores whole rows. In a table, the rows `deleted` are removed first. `locate` adds to an error where its row
    /// came from.
    pub fn store(
        &self,
        transaction: &mut Transaction,
        deleted: Vec<RowId>,
        rows: &RecordBatch,
        locate: impl Fn(Error, usize) -> Error,
    ) -> Result<()> {
        let stored = stardb_functions::blocking(rows.num_rows() >= BLOCKING_ROWS, || match &self.relation {
            _ if rows.num_rows() == 0 && deleted.is_empty() => Ok(()),
            Relation::Stream(stream) => transaction.append(&stream.definition, rows.clone()),
            Relation::Table(table) => transaction.edit(table, deleted, rows.clone()),
            Relation::Query(query) => Err(storage::Error::Conflict(query.name.clone())),
        });
        stored.map_err(|error| match (&error, &self.relation) {
            (&storage::Error::DuplicateKey { row, .. }, Relation::Table(table)) => {
                let key = table.definition.primary_key.iter().map(|position| {
                    let column = &self.columns()[*position];
                    (
                        column.name.as_str(),
                        Value::at(rows.column(*position), row).to_text(&column.data_type, &self.context.eval.locale()),
                    )
                });
                let (names, values): (Vec<_>, Vec<_>) = key.unzip();
                locate(
                    Error::from(error).detail(format_args!(
                        "Key ({})=({}) already exists.",
                        names.join(", "),
                        values.join(", ")
                    )),
                    row,
                )
            }
            _ => error.into(),
        })
    }
}
