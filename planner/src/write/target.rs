//! The stream or table that a statement writes to.
//!
//! A writer gives some columns. The target adds defaults and generated columns, a whole batch at
//! a time, and checks the constraints.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, new_null_array};
use arrow::datatypes::{Schema, SchemaRef, TimestampMicrosecondType};
use parking_lot::Mutex;
use stardb_query::PlanContext;
use stardb_query::binder::scalar::{self, Compiled};
use stardb_query::binder::{Plan, PolicyRows};
use stardb_query::scan::remote::cluster_of;
use stardb_storage::{Check, Identity, Privilege, Type};
use stardb_storage::{Column, Computed, ObjectId, Relation};
use stardb_syntax::parse_expression;
use stardb_types::error::excerpt;
use stardb_types::value::ColumnBuilder;
use stardb_types::value::{Coercion, Value, cast_array, datetime};
use stardb_types::{Code, Error, Result, Settings, bail, batch_of, width};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

const MAX_CACHED: usize = 10_000;
/// About the most that defaults and generated columns add to one batch.
const ADDED_BYTES: usize = 8 << 20;

/// Compiled generated columns, by relation and position. An entry lasts until a table or model that it uses changes.
#[derive(Default)]
pub(crate) struct GeneratedColumns(Mutex<HashMap<(ObjectId, usize), Arc<Generated>>>);

pub(crate) struct Generated {
    /// What it was compiled for.
    column: Column,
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
    let is_visible = |other: usize| !columns[other].is_dropped && (!columns[other].is_generated() || other < position);
    Compiled::new(
        &parse_expression(expression)?,
        Column::schema(columns),
        is_visible,
        &columns[position].data_type,
        context,
    )
}

pub(crate) fn compile_check(columns: &[Column], expression: &str, context: &Arc<PlanContext>) -> Result<Compiled> {
    let is_visible = |position: usize| !columns[position].is_dropped;
    Compiled::new(&parse_expression(expression)?, Column::schema(columns), is_visible, &Type::Bool, context)
}

pub(crate) struct Target {
    pub relation: Relation,
    pub schema: SchemaRef,
    pub(super) context: Arc<PlanContext>,
    checks: OnceLock<Result<Vec<Compiled>>>,
    /// Whether the statement has been told that retention hides some of its rows.
    pub(super) has_expired_rows: AtomicBool,
}

impl Target {
    pub fn new(name: &str, context: &Arc<PlanContext>) -> Result<Self> {
        match context.eval.snapshot.relation(name) {
            None => bail!(UndefinedTable, "relation \"{name}\" does not exist"),
            Some(Relation::Query(_)) => bail!(WrongObjectType, "cannot change continuous query \"{name}\""),
            Some(Relation::View(_)) => {
                Err(Error::unsupported(format_args!("changing view \"{name}\"")).hint("Name the stream or table."))
            }
            Some(Relation::Sequence(_)) => bail!(WrongObjectType, "cannot change sequence \"{name}\""),
            Some(relation) => Ok(Self::of(relation.clone(), context)),
        }
    }

    /// The same for a statement that needs a privilege on it.
    pub fn granted(name: &str, privilege: Privilege, context: &Arc<PlanContext>) -> Result<Self> {
        let target = Self::new(name, context)?;
        target.require(privilege).map(|()| target)
    }

    pub fn require(&self, privilege: Privilege) -> Result<()> {
        self.context.eval.rights().require(&self.relation, privilege)
    }

    pub fn is_filtered(&self) -> bool {
        self.context.eval.rights().is_filtered(&self.relation)
    }

    /// Fails unless all of some whole rows meet the policies of some commands.
    pub async fn check_policies(&self, rows: &RecordBatch, commands: &[(Privilege, PolicyRows)]) -> Result<()> {
        if rows.num_rows() == 0 || !self.is_filtered() {
            return Ok(());
        }
        let refused = Plan::of_refused_rows(&self.relation, rows.clone(), commands, &self.context)?;
        if Box::pin(refused.whole_result()).await?.num_rows() > 0 {
            bail!(InsufficientPrivilege, "new row violates row-level security policy for table \"{}\"", self.name());
        }
        Ok(())
    }

    pub fn of(relation: Relation, context: &Arc<PlanContext>) -> Self {
        Self {
            schema: Column::schema(relation.columns()),
            relation,
            context: context.clone(),
            checks: OnceLock::new(),
            has_expired_rows: false.into(),
        }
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
            column if column.identity().is_some_and(|identity| identity.is_always) => Err(Code::GeneratedAlways
                .error(format_args!("cannot give a value for column \"{}\"", column.name))
                .detail("It is an identity column that is GENERATED ALWAYS.")),
            column if column.is_generated() => Err(Code::GeneratedAlways
                .error(format_args!("cannot give a value for column \"{}\"", column.name))
                .detail("It is a generated column.")),
            _ => Ok(()),
        }
    }

    pub fn is_event_time(&self, position: usize) -> bool {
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
            Some(Computed::Identity(_)) if !self.context.parameters.is_describing() => {
                Ok(Value::at(&self.default_values(position, 1)?, 0).into_owned())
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
            Some(Computed::Identity(identity)) => self.draw(identity, column, rows),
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

    fn draw(&self, identity: &Identity, column: &Column, rows: usize) -> Result<ArrayRef> {
        let node = cluster_of(&self.context.runtime).ok_or_else(|| Error::internal("the node is stopping"))?;
        let value = |number: u64| {
            let value = i64::try_from(i128::from(identity.first) + i128::from(identity.increment) * i128::from(number));
            value.ok().and_then(|value| Value::Int(value).fit(&column.data_type).ok()).ok_or_else(|| {
                Code::SequenceGeneratorLimitExceeded
                    .error(format_args!("column \"{}\" has reached the end of its values", column.name))
            })
        };
        ColumnBuilder::collect(&column.data_type, (node.draw(identity.sequence, rows as u64)?..).take(rows).map(value))
    }

    /// Whether rows that give only some columns draw values from a sequence, and so must be completed in their order.
    pub fn draws_values(&self, positions: &[usize]) -> bool {
        self.columns()
            .iter()
            .enumerate()
            .any(|(position, column)| column.identity().is_some() && !positions.contains(&position))
    }

    fn check(&self, rows: &RecordBatch) -> Result<()> {
        let compile = |check: &Check| {
            let context = self.context.at_snapshot(self.context.eval.snapshot.clone());
            compile_check(
                self.columns(),
                &check.expression,
                &Arc::new(PlanContext { regions: Some(check.regions.clone()), ..context }),
            )
        };
        let compiled = self.checks.get_or_init(|| self.relation.checks().iter().map(compile).collect());
        for (check, compiled) in self.relation.checks().iter().zip(compiled.as_ref().map_err(Clone::clone)?) {
            if let Some(row) =
                compiled.expression.evaluate(rows)?.as_boolean().iter().position(|holds| holds == Some(false))
            {
                let shown = self.columns().iter().zip(rows.columns()).filter(|(column, _)| !column.hidden);
                let values = shown.map(|(column, array)| match Value::at(array, row) {
                    Value::Null => "null".to_owned(),
                    value => excerpt(&value.to_text(&column.data_type, &self.context.eval.locale())),
                });
                let message =
                    format!("new row for relation \"{}\" violates check constraint \"{}\"", self.name(), check.name);
                let detail = format!("Failing row contains ({}).", Vec::from_iter(values).join(", "));
                let error = Code::CheckViolation.error(message);
                return Err(if self.context.eval.rights().sees_all_rows(&self.relation) {
                    error.detail(detail)
                } else {
                    error
                });
            }
        }
        Ok(())
    }

    /// The compiled expression of the column at `position` and its context, if the column is generated.
    pub(crate) fn generated(&self, position: usize) -> Result<Option<Arc<Generated>>> {
        let Some(Computed::Generated { expression, zone, regions, uses }) = &self.columns()[position].computed else {
            return Ok(None);
        };
        let cache = &self.context.runtime.extension::<GeneratedColumns>().0;
        let key = (self.relation.id(), position);
        let snapshot = &self.context.eval.snapshot;
        if let Some(cached) = cache.lock().get(&key).filter(|cached| {
            cached.column == self.columns()[position] && snapshot.still_has(&cached.context.eval.snapshot)
        }) {
            return Ok(Some(cached.clone()));
        }
        let settings = Arc::new(Settings::stored(zone, false)?);
        let context =
            PlanContext::at(self.context.runtime.clone(), Arc::new(snapshot.restricted_to(uses)), settings, 0);
        let context = Arc::new(PlanContext { regions: Some(regions.clone()), ..context });
        let compiled = Arc::new(Generated {
            column: self.columns()[position].clone(),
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
    /// defaults and generated columns, and checks all constraints but the keys.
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
        let rows = batch_of(self.schema.clone(), arrays, rows)?;
        self.check(&rows).map(|()| rows)
    }
}
