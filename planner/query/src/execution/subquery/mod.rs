//! A subquery as a function of its outer columns, which runs its plan once for each distinct row of their values.
//!
//! That is right for any subquery, and is the naive twin of the [`joins`] that replace it where they can.

mod correlation;
pub(crate) mod joins;
mod members;

use std::collections::HashMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, BooleanArray, ListArray, RecordBatch, StructArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::common::{Column, DataFusionError, ScalarValue};
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, Operator, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
    lit,
};
use parking_lot::Mutex;
use stardb_storage::{Type, interrupt};
use stardb_types::value::Value;
use stardb_types::{Cause, Result, bail, width};

use self::members::Members;
use super::kernel::NearestRows;
use super::nodes;
use crate::PlanContext;
use crate::opaque;

/// Each subquery remembers results in up to this part of the queries' memory, and this many bytes for each besides its values.
const REMEMBERED_PART: usize = 8;
const ENTRY_BYTES: usize = 96;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Form {
    Scalar,
    Exists,
    Array,
    /// An array of whole rows, for a LATERAL join.
    Rows,
    /// `operands operator ANY (subquery)`, where the operands come before the outer columns among the arguments.
    Any(Operator),
}

pub struct Subquery {
    form: Form,
    plan: Arc<LogicalPlan>,
    /// The outer columns, whose values are the function's last arguments.
    columns: Vec<Column>,
    pub returns: Type,
    pub is_volatile: bool,
    /// Is unique in its statement.
    pub(crate) name: String,
    signature: Signature,
    remembered: Mutex<HashMap<Vec<ScalarValue>, Result<Outcome>>>,
    memory: MemoryReservation,
    nearest: OnceLock<Option<NearestRows>>,
    context: Arc<PlanContext>,
}

/// What one run gives.
#[derive(Clone)]
enum Outcome {
    Value(ScalarValue),
    Members(Arc<Members>),
}

impl Subquery {
    /// The call of a plan, and its type. `outer` has each outer column that the plan refers to, with its value.
    pub(crate) fn call(
        form: Form,
        name: String,
        plan: LogicalPlan,
        operands: Vec<Expr>,
        outer: Vec<(Column, Expr)>,
        context: &Arc<PlanContext>,
    ) -> Result<(Expr, Type)> {
        let mut results = nodes::numbered_columns(&plan)?.into_iter().map(|column| (column.name, column.data_type));
        let returns = match form {
            Form::Exists | Form::Any(_) => Type::Bool,
            Form::Rows => Type::array_of(Type::Record(results.collect())),
            Form::Scalar => results.next().map_or(Type::Text, |(_, first)| first),
            Form::Array => Type::array_of(results.next().map_or(Type::Text, |(_, first)| first)),
        };
        let (columns, values): (_, Vec<_>) = outer.into_iter().unzip();
        let subquery = Self {
            form,
            is_volatile: nodes::is_volatile(&plan),
            plan: Arc::new(plan),
            columns,
            returns: returns.clone(),
            name,
            // Volatile keeps the optimiser from running it to fold a constant.
            signature: Signature::user_defined(Volatility::Volatile),
            remembered: Mutex::default(),
            nearest: OnceLock::new(),
            memory: context.runtime.memory.reservation("Subquery"),
            context: context.clone(),
        };
        Ok((ScalarUDF::new_from_impl(subquery).call([operands, values].concat()), returns))
    }

    /// The subquery that an expression calls, and its arguments.
    pub fn of(expr: &Expr) -> Option<(&Self, &[Expr])> {
        let Expr::ScalarFunction(function) = expr else { return None };
        Some((function.func.inner().downcast_ref()?, &function.args))
    }

    /// The same call of another plan that has the same columns and outer references.
    pub fn with_plan(&self, plan: LogicalPlan, arguments: &[Expr], context: &Arc<PlanContext>) -> Result<Expr> {
        let (operands, values) = arguments.split_at(arguments.len() - self.columns.len());
        let outer = self.columns.iter().cloned().zip(values.iter().cloned()).collect();
        Ok(Self::call(self.form, self.name.clone(), plan, operands.to_vec(), outer, context)?.0)
    }

    /// Whether it is a scalar subquery without outer columns that is not known to have at most one row.
    pub fn may_give_several_values(&self) -> bool {
        self.form == Form::Scalar && self.columns.is_empty() && self.plan.max_rows().is_none_or(|rows| rows > 1)
    }

    pub fn plan(&self) -> &LogicalPlan {
        &self.plan
    }

    async fn run(&self, values: &[ScalarValue]) -> Result<Outcome> {
        let plan = nodes::rewrite_expressions(LogicalPlan::clone(&self.plan), |part| match &part {
            Expr::OuterReferenceColumn(_, column)
                if let Some(position) = self.columns.iter().position(|known| known == column) =>
            {
                Ok(Transformed::yes(opaque::constant(values[position].clone())))
            }
            _ => Ok(Transformed::no(part)),
        })?;
        let plan = match self.form {
            Form::Scalar => nodes::limit(plan, None, Some(lit(2_i64))),
            Form::Exists => first_row(plan)?,
            Form::Array | Form::Rows | Form::Any(_) => plan,
        };
        let columns = nodes::numbered_columns(&plan)?;
        self.outcome(super::whole_result(plan, columns, self.context.clone()).await?)
    }

    fn outcome(&self, rows: RecordBatch) -> Result<Outcome> {
        let list = |values: ArrayRef| SingleRowListArrayBuilder::new(values).build_list_scalar();
        let value = match (self.form, rows.num_rows()) {
            (Form::Any(operator), _) => return Ok(Outcome::Members(Arc::new(Members::new(operator, &rows)))),
            (Form::Exists, count) => (count > 0).into(),
            (Form::Array, _) => list(rows.column(0).clone()),
            (Form::Rows, _) => {
                let DataType::Struct(fields) = stardb_types::value::element_type(&self.returns).arrow() else {
                    bail!(InternalError, "a row is a record");
                };
                list(Arc::new(StructArray::try_new(fields, rows.columns().to_vec(), None)?))
            }
            (Form::Scalar, 0) => Value::Null.to_scalar(&self.returns)?,
            (Form::Scalar, 1) => ScalarValue::try_from_array(rows.column(0), 0)?,
            (Form::Scalar, _) => return Err(stardb_functions::scalar::record::more_than_one_row()),
        };
        Ok(Outcome::Value(value.compacted()))
    }

    /// Keeps an outcome for the next row with the same values, if there is room.
    fn remember(&self, values: Vec<ScalarValue>, outcome: &Result<Outcome>) -> Result<()> {
        // As in PostgreSQL, a subquery without outer columns runs once even if it is volatile.
        let is_constant = values.is_empty();
        let values: Vec<_> = values.into_iter().map(ScalarValue::compacted).collect();
        let bytes = ENTRY_BYTES
            + ScalarValue::size_of_vec(&values)
            + match outcome {
                Ok(Outcome::Value(value)) => value.size(),
                Ok(Outcome::Members(members)) => members.bytes(),
                Err(_) => 0,
            };
        let has_room = self.memory.size() + bytes <= self.context.runtime.memory.limit / REMEMBERED_PART;
        if is_constant {
            self.memory.try_grow(bytes)?;
        } else if self.is_volatile || !has_room || self.memory.try_grow(bytes).is_err() {
            return Ok(());
        }
        self.remembered.lock().entry(values).or_insert_with(|| outcome.clone());
        Ok(())
    }

    fn recall(&self, values: &[ScalarValue]) -> Option<Result<Outcome>> {
        self.remembered.lock().get(values).cloned()
    }

    async fn evaluate(&self, values: Vec<ScalarValue>) -> Result<Outcome> {
        if let Some(outcome) = self.recall(&values) {
            return outcome;
        }
        let outcome = self.run(&values).await;
        self.remember(values.clone(), &outcome)?;
        // Another thread may have been first, and all must agree.
        self.recall(&values).unwrap_or(outcome)
    }

    fn evaluate_blocking(&self, values: Vec<ScalarValue>) -> Result<Outcome> {
        self.recall(&values).unwrap_or_else(|| {
            stardb_functions::blocking(true, || tokio::runtime::Handle::current().block_on(self.evaluate(values)))
        })
    }

    /// The results for many rows at once, if the subquery asks for the nearest points of a table.
    fn nearest_for_each(&self, outer: &[ColumnarValue], rows: usize) -> Option<ArrayRef> {
        const FEW_ROWS: usize = 8;
        let has_many = rows >= FEW_ROWS && outer.iter().all(|values| matches!(values, ColumnarValue::Array(_)));
        (has_many && !self.is_volatile && self.context.eval.settings.is_on("star.use_indexes")).then_some(())?;
        stardb_functions::blocking(true, || {
            let nearest =
                self.nearest.get_or_init(|| NearestRows::of(&self.plan, &self.columns, &self.context)).as_ref()?;
            let mut columns = nearest.run(&ColumnarValue::values_to_arrays(outer).ok()?, &self.context)?;
            let (element, values) = match (self.form, self.returns.arrow()) {
                (Form::Scalar, _) if nearest.count == 1 => return columns.pop(),
                (Form::Array, DataType::List(element)) => (element, columns.pop()?),
                (Form::Rows, DataType::List(ref element)) if let DataType::Struct(fields) = element.data_type() => {
                    (element.clone(), Arc::new(StructArray::try_new(fields.clone(), columns, None).ok()?) as ArrayRef)
                }
                _ => return None,
            };
            Some(Arc::new(
                ListArray::try_new(element, OffsetBuffer::from_repeated_length(nearest.count, rows), values, None)
                    .ok()?,
            ))
        })
    }

    fn evaluate_rows(&self, arguments: &[ColumnarValue], rows: usize) -> Result<ColumnarValue> {
        let (operands, outer) = arguments.split_at(arguments.len() - self.columns.len());
        let constant = outer.is_empty().then(|| self.evaluate_blocking(Vec::new())).transpose()?;
        if let Some(Outcome::Value(value)) = constant {
            return Ok(value.into());
        }
        if let Some(results) = self.nearest_for_each(outer, rows) {
            return Ok(results.into());
        }
        let operands = operands.iter().map(|operand| operand.to_array(rows)).collect::<Result<Vec<_>, _>>()?;
        if let Some(Outcome::Members(members)) = &constant
            && self.context.eval.settings.is_on("star.use_indexes")
            && let Some(truths) = members.test_all(&operands)
        {
            return Ok(ColumnarValue::Array(Arc::new(truths)));
        }
        let memory = self.context.runtime.memory.reservation("Subquery");
        let mut values = Vec::new();
        let mut truths = Vec::new();
        for row in 0..rows {
            interrupt::check();
            let outer = outer.iter().map(|argument| match argument {
                ColumnarValue::Array(column) => ScalarValue::try_from_array(column, row),
                ColumnarValue::Scalar(value) => Ok(value.clone()),
            });
            let outer = outer.collect::<Result<_, _>>()?;
            match constant.clone().map_or_else(|| self.evaluate_blocking(outer), Ok)? {
                Outcome::Members(members) => {
                    truths.push(members.test(&Vec::from_iter(operands.iter().map(|array| Value::at(array, row)))));
                }
                Outcome::Value(value) => {
                    // Each row gets a copy of its result, even of one that it shares.
                    memory.try_grow(2 * width::scalar_bytes(&value))?;
                    values.push(value);
                }
            }
        }
        Ok(ColumnarValue::Array(match self.form {
            Form::Any(_) => Arc::new(BooleanArray::from(truths)),
            _ => ScalarValue::iter_to_array(values)?,
        }))
    }
}

/// One row of no columns, if a plan has any.
fn first_row(plan: LogicalPlan) -> Result<LogicalPlan> {
    Ok(nodes::limit(nodes::project(plan, Vec::new())?, None, Some(lit(1_i64))))
}

/// Whether one of a node's own expressions has a subquery.
pub(crate) fn is_in(node: &LogicalPlan) -> bool {
    let found = node.apply_expressions(|expr| match nodes::any_part(expr, |part| Subquery::of(part).is_some()) {
        true => Ok(TreeNodeRecursion::Stop),
        false => Ok(TreeNodeRecursion::Continue),
    });
    matches!(found, Ok(TreeNodeRecursion::Stop))
}

/// Runs the subqueries that have one value for the whole plan, and puts that value in their place, where the indexes
/// can use it. One that fails stays, and fails again only if a row comes to need it.
pub(super) async fn with_known_results(plan: LogicalPlan) -> Result<LogicalPlan> {
    let mut calls = Vec::new();
    nodes::for_each_expression(&plan, |part| {
        let Some((subquery, arguments)) = Subquery::of(part).filter(|(subquery, _)| !subquery.is_volatile) else {
            return;
        };
        let is_known = match subquery.form {
            Form::Scalar | Form::Exists | Form::Array => {
                arguments.iter().all(|argument| opaque::constant_of(argument).is_some())
            }
            Form::Any(_) => subquery.columns.is_empty() && arguments.iter().any(nodes::can_fail),
            Form::Rows => false,
        };
        if is_known {
            calls.push(part.clone());
        }
    });
    if calls.is_empty() {
        return Ok(plan);
    }
    let mut results = HashMap::new();
    for (call, (subquery, arguments)) in calls.iter().filter_map(|call| Some((call, Subquery::of(call)?))) {
        // As in PostgreSQL, what is to be compared with no rows is not evaluated.
        if matches!(subquery.form, Form::Any(_)) {
            let rows = Box::pin(super::whole_result(
                first_row(LogicalPlan::clone(&subquery.plan))?,
                Vec::new(),
                subquery.context.clone(),
            ))
            .await;
            results.extend(rows.is_ok_and(|rows| rows.num_rows() == 0).then(|| (call, lit(false))));
            continue;
        }
        let values = arguments.iter().filter_map(opaque::constant_of).cloned().collect();
        match Box::pin(subquery.evaluate(values)).await {
            Ok(Outcome::Value(value)) => _ = results.insert(call, opaque::constant(value)),
            Err(error) if error.cause == Cause::Cancelled => return Err(error),
            _ => {}
        }
    }
    nodes::rewrite_expressions(plan, |part| {
        let known = Subquery::of(&part).and_then(|_| results.get(&part)).cloned();
        Ok(known.map_or(Transformed::no(part), Transformed::yes))
    })
}

impl fmt::Debug for Subquery {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.name)
    }
}

impl PartialEq for Subquery {
    fn eq(&self, other: &Self) -> bool {
        self.form == other.form && Arc::ptr_eq(&self.plan, &other.plan)
    }
}

impl Eq for Subquery {}

impl Hash for Subquery {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for Subquery {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>, DataFusionError> {
        Ok(given.to_vec())
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType, DataFusionError> {
        Ok(self.returns.arrow())
    }

    fn invoke_with_args(&self, input: ScalarFunctionArgs) -> Result<ColumnarValue, DataFusionError> {
        if input.number_rows == 0 {
            return Ok(ColumnarValue::Array(arrow::array::new_empty_array(&self.returns.arrow())));
        }
        Ok(self.evaluate_rows(&input.args, input.number_rows)?)
    }
}
