//! Subqueries that cannot be joins, run once for each distinct value of their outer columns.

use std::collections::HashMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StructArray};
use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::common::{Column, DFSchema, DataFusionError, ScalarValue};
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::expr::InSubquery;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::{merge_schema, split_conjunction};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, Subquery, Volatility, lit,
};
use parking_lot::Mutex;
use stardb_functions::function::{Argument, Call};
use stardb_storage::{Type, interrupt};
use stardb_types::value::{Coercion, common_type, type_of};
use stardb_types::{OutputColumn, Result, bail, width};

use super::{Plan, series};
use crate::PlanContext;

/// Each subquery remembers results in up to this part of the queries' memory, and this many bytes for each besides its values.
const REMEMBERED_PART: usize = 8;
const ENTRY_BYTES: usize = 96;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Form {
    Scalar,
    Exists,
    Array,
    /// A list of whole rows.
    Rows,
}

fn subquery_of(expr: &mut Expr) -> Option<&mut Subquery> {
    match expr {
        Expr::ScalarSubquery(subquery) => Some(subquery),
        Expr::Exists(exists) => Some(&mut exists.subquery),
        Expr::InSubquery(within) => Some(&mut within.subquery),
        Expr::SetComparison(comparison) => Some(&mut comparison.subquery),
        _ => None,
    }
}

pub(super) fn has_subqueries(plan: &LogicalPlan) -> Result<bool> {
    let mut found = false;
    plan.apply_with_subqueries(|node| {
        found |= matches!(node, LogicalPlan::Subquery(_));
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(found)
}

/// Replaces each subquery in a plan's expressions by a function that runs it.
pub(super) fn row_by_row(plan: LogicalPlan, context: &Arc<PlanContext>) -> Result<LogicalPlan> {
    Ok(plan.transform_up(|node| Ok(Transformed::yes(lateral(replace_in(node, context, |_| true)?, context)?)))?.data)
}

/// Replaces the IN, ANY and ALL subqueries of one node where DataFusion's join could take NULL for
/// false. That leaves it a plain IN among the conditions of WHERE, and NOT IN of a column there.
pub(super) fn guard_nulls(node: LogicalPlan, context: &Arc<PlanContext>) -> Result<LogicalPlan> {
    let conditions = match &node {
        LogicalPlan::Filter(filter) => split_conjunction(&filter.predicate),
        _ => Vec::new(),
    };
    let is_safe = |within: &InSubquery| {
        let schema = within.subquery.subquery.schema();
        let has_spellings = schema
            .columns()
            .into_iter()
            .any(|column| super::equality::type_with_spellings(&Expr::Column(column), schema).is_some());
        !has_spellings
            && (!within.negated
                || within.subquery.outer_ref_columns.is_empty() && matches!(*within.expr, Expr::Column(_)))
    };
    let safe: Vec<Expr> = conditions
        .into_iter()
        .filter(|condition| matches!(condition, Expr::InSubquery(within) if is_safe(within)))
        .cloned()
        .collect();
    replace_in(node, context, |expr| {
        matches!(expr, Expr::InSubquery(_) | Expr::SetComparison(_)) && !safe.contains(expr)
    })
}

fn replace_in(node: LogicalPlan, context: &Arc<PlanContext>, is_meant: impl Fn(&Expr) -> bool) -> Result<LogicalPlan> {
    if node.apply_expressions(|expr| {
        Ok(if expr.exists(|part| Ok(is_meant(part)))? { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    })? == TreeNodeRecursion::Continue
    {
        return Ok(node);
    }
    let schema = merge_schema(&node.inputs());
    let names = NamePreserver::new(&node);
    let node = node.map_expressions(|expr| {
        let name = names.save(&expr);
        let replaced = expr.transform_up(|part| {
            Ok(Transformed::yes(if is_meant(&part) { replace(part, &schema, context)? } else { part }))
        })?;
        Ok(replaced.update_data(|expr| name.restore(expr)))
    })?;
    Ok(node.data.recompute_schema()?)
}

fn replace(expr: Expr, schema: &DFSchema, context: &Arc<PlanContext>) -> Result<Expr> {
    let negate = |expr: Expr, negated: bool| if negated { !expr } else { expr };
    let quantified = |name: &str, value: Expr, subquery: &Subquery| -> Result<Expr> {
        let (left, right) =
            (type_of(&value.get_type(schema)?)?, type_of(subquery.subquery.schema().field(0).data_type())?);
        let Some(common) = common_type(&left, &right) else {
            bail!(UndefinedFunction, "operator does not exist: {left} = {right}");
        };
        let operands = [
            (value, left, common.clone()),
            (array(subquery, schema, context)?, Type::array_of(right), Type::array_of(common)),
        ];
        let arguments = operands.each_ref().map(|(_, _, to)| Argument { data_type: Some(to.clone()), integer: None });
        let operands = operands
            .map(|(operand, from, to)| Call::cast(from, to, Coercion::Implicit).on(vec![operand], &context.eval));
        Ok(crate::catalog::function_registry().resolve(name, &arguments)?.on(operands.into(), &context.eval))
    };
    Ok(match expr {
        Expr::ScalarSubquery(subquery) => call(Form::Scalar, &subquery, schema, context)?,
        Expr::Exists(exists) => negate(call(Form::Exists, &exists.subquery, schema, context)?, exists.negated),
        Expr::InSubquery(within) => negate(quantified("= ANY", *within.expr, &within.subquery)?, within.negated),
        Expr::SetComparison(comparison) => {
            let name = format!("{} {}", comparison.op, comparison.quantifier).replace("!=", "<>");
            quantified(&name, *comparison.expr, &comparison.subquery)?
        }
        other => other,
    })
}

/// Runs the right side of a LATERAL join for each row of the left.
fn lateral(node: LogicalPlan, context: &Arc<PlanContext>) -> Result<LogicalPlan> {
    let LogicalPlan::Join(join) = &node else { return Ok(node) };
    let right = match &*join.right {
        LogicalPlan::SubqueryAlias(alias) => &alias.input,
        other => other,
    };
    let LogicalPlan::Subquery(subquery) = right else { return Ok(node) };
    let rows = call(Form::Rows, subquery, join.left.schema(), context)?;
    let field = |row: Expr, position: usize| datafusion::functions::core::expr_fn::get_field(row, position.to_string());
    Ok(series::join_with_elements(join, rows, field)?.unwrap_or(node))
}

fn numbered_columns(plan: &LogicalPlan) -> Result<Vec<OutputColumn>> {
    let fields = plan.schema().fields().iter().enumerate();
    fields.map(|(position, field)| Ok(OutputColumn::new(position.to_string(), type_of(field.data_type())?))).collect()
}

/// `ARRAY(subquery)`.
pub(super) fn array(subquery: &Subquery, schema: &DFSchema, context: &Arc<PlanContext>) -> Result<Expr> {
    call(Form::Array, subquery, schema, context)
}

fn call(form: Form, subquery: &Subquery, schema: &DFSchema, context: &Arc<PlanContext>) -> Result<Expr> {
    // A reference past this query is passed in too, for the enclosing subquery to fill in.
    let mut outer: Vec<(Column, Expr)> = Vec::new();
    let mut own_columns = DFSchema::empty();
    subquery.subquery.apply_with_subqueries(|node| {
        own_columns.merge(node.schema());
        node.apply_expressions(|expr| {
            expr.apply(|part| {
                if let Expr::OuterReferenceColumn(_, column) = part
                    && outer.iter().all(|(known, _)| known != column)
                {
                    outer.push((
                        column.clone(),
                        if schema.has_column(column) { Expr::Column(column.clone()) } else { part.clone() },
                    ));
                }
                Ok(TreeNodeRecursion::Continue)
            })
        })
    })?;
    outer.retain(|(column, _)| schema.has_column(column) || !own_columns.has_column(column));
    let first_column =
        || type_of(subquery.subquery.schema().fields().first().map_or(&DataType::Null, |field| field.data_type()));
    let returns = match form {
        Form::Scalar => first_column()?.arrow(),
        Form::Exists => DataType::Boolean,
        Form::Array => Type::array_of(first_column()?).arrow(),
        Form::Rows => DataType::new_list(
            DataType::Struct(OutputColumn::schema(&numbered_columns(&subquery.subquery)?).fields().clone()),
            true,
        ),
    };
    let (columns, operands) = outer.into_iter().unzip();
    let function = Apply {
        form,
        plan: subquery.subquery.clone(),
        columns,
        returns,
        // Volatile keeps the planner from running it to fold a constant.
        signature: Signature::user_defined(Volatility::Volatile),
        remembered: Mutex::default(),
        memory: context.runtime.memory.reservation("Subquery"),
        context: context.clone(),
    };
    Ok(ScalarUDF::new_from_impl(function).call(operands))
}

struct Apply {
    form: Form,
    plan: Arc<LogicalPlan>,
    /// The outer columns, whose values are the function's arguments.
    columns: Vec<Column>,
    returns: DataType,
    signature: Signature,
    remembered: Mutex<HashMap<Vec<ScalarValue>, ScalarValue>>,
    memory: MemoryReservation,
    context: Arc<PlanContext>,
}

impl Apply {
    fn with_values(&self, values: &[ScalarValue]) -> Result<LogicalPlan> {
        let value_of = |column: &Column| {
            self.columns.iter().position(|known| known == column).map(|position| lit(values[position].clone()))
        };
        let substitute = |mut part: Expr| {
            if let Some(inner) = subquery_of(&mut part) {
                inner.outer_ref_columns = inner.subquery.all_out_ref_exprs();
            }
            Ok(Transformed::yes(match &part {
                Expr::OuterReferenceColumn(_, column) => value_of(column).unwrap_or(part),
                _ => part,
            }))
        };
        let plan = LogicalPlan::clone(&self.plan).transform_up_with_subqueries(|node| {
            let names = NamePreserver::new(&node);
            node.map_expressions(|expr| {
                let name = names.save(&expr);
                Ok(expr.transform_up(substitute)?.update_data(|expr| name.restore(expr)))
            })?
            .data
            .map_children(|input| match input {
                // What was LATERAL may now be a plain input.
                LogicalPlan::Subquery(inner) if inner.subquery.all_out_ref_exprs().is_empty() => {
                    Ok(Transformed::yes(Arc::unwrap_or_clone(inner.subquery)))
                }
                other => Ok(Transformed::yes(other)),
            })
        })?;
        let enough = match self.form {
            Form::Scalar => Some(2),
            Form::Exists => Some(1),
            Form::Array | Form::Rows => None,
        };
        Ok(LogicalPlanBuilder::from(plan.data).limit(0, enough)?.build()?)
    }

    async fn rows(&self, values: &[ScalarValue]) -> Result<RecordBatch> {
        let logical = self.with_values(values)?;
        Plan { columns: numbered_columns(&logical)?, logical, context: self.context.clone() }.whole_result().await
    }

    fn evaluate(&self, values: Vec<ScalarValue>) -> Result<ScalarValue> {
        if let Some(result) = self.remembered.lock().get(&values) {
            return Ok(result.clone());
        }
        let rows = stardb_functions::blocking(true, || tokio::runtime::Handle::current().block_on(self.rows(&values)))?;
        let list = |values: ArrayRef| SingleRowListArrayBuilder::new(values).build_list_scalar();
        let result = match (self.form, rows.num_rows()) {
            (Form::Exists, count) => (count > 0).into(),
            (Form::Array, _) => list(rows.column(0).clone()),
            (Form::Rows, _) => list(Arc::new(StructArray::from(rows))),
            (Form::Scalar, 0) => ScalarValue::try_from(&self.returns)?,
            (Form::Scalar, 1) => ScalarValue::try_from_array(rows.column(0), 0)?,
            (Form::Scalar, _) => {
                bail!(CardinalityViolation, "more than one row returned by a subquery used as an expression")
            }
        };
        let result = result.compacted();
        let values: Vec<_> = values.into_iter().map(ScalarValue::compacted).collect();
        let bytes = ENTRY_BYTES + result.size() + ScalarValue::size_of_vec(&values);
        // One without outer columns has a single result, which every batch needs again.
        let has_room =
            values.is_empty() || self.memory.size() + bytes <= self.context.runtime.memory.limit / REMEMBERED_PART;
        if has_room && self.memory.try_grow(bytes).is_ok() {
            self.remembered.lock().insert(values, result.clone());
        }
        Ok(result)
    }
}

impl fmt::Debug for Apply {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Apply({:?})", self.form)
    }
}

impl PartialEq for Apply {
    fn eq(&self, other: &Self) -> bool {
        self.form == other.form && Arc::ptr_eq(&self.plan, &other.plan)
    }
}

impl Eq for Apply {}

impl Hash for Apply {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.form.hash(state);
    }
}

impl ScalarUDFImpl for Apply {
    fn name(&self) -> &str {
        "subquery"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>, DataFusionError> {
        Ok(given.to_vec())
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType, DataFusionError> {
        Ok(self.returns.clone())
    }

    fn invoke_with_args(&self, input: ScalarFunctionArgs) -> Result<ColumnarValue, DataFusionError> {
        if input.number_rows == 0 {
            return Ok(ColumnarValue::Array(arrow::array::new_empty_array(&self.returns)));
        }
        if input.args.is_empty() {
            return Ok(ColumnarValue::Scalar(self.evaluate(Vec::new())?));
        }
        let memory = self.context.runtime.memory.reservation("Subquery");
        let mut results = Vec::new();
        for row in 0..input.number_rows {
            interrupt::check();
            let values = input.args.iter().map(|argument| match argument {
                ColumnarValue::Array(column) => ScalarValue::try_from_array(column, row),
                ColumnarValue::Scalar(value) => Ok(value.clone()),
            });
            let result = self.evaluate(values.collect::<Result<_, _>>()?)?;
            // Each row gets a copy of its result, even of one that it shares.
            memory.try_grow(2 * width::scalar_bytes(&result))?;
            results.push(result);
        }
        Ok(ColumnarValue::Array(ScalarValue::iter_to_array(results)?))
    }
}
