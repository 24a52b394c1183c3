//! Wraps a DataFusion expression in a function that evaluates it on small pieces of a batch and can be cancelled.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column as LogicalColumn, DFSchema, DataFusionError, ScalarValue};
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{Column, Literal};
use stardb_functions::function::{Call, Dependence};
use stardb_functions::long_work::detached;
use stardb_functions::memory::QueryMemory;
use stardb_storage::{Type, interrupt};
use stardb_types::width::{self, LARGE_BYTES};
use stardb_types::{Result, batch_of};

use crate::Runtime;
use crate::execution::expression;
use crate::execution::subquery::Subquery;

/// DataFusion's string functions take up to this many times the size of their arguments.
const WORKING_COPIES: usize = 4;

#[derive(Clone)]
struct Piecewise {
    name: String,
    /// The expression over its arguments, which are numbered columns.
    body: Arc<Expr>,
    schema: Arc<DFSchema>,
    physical: Arc<dyn PhysicalExpr>,
    /// The multiple of the arguments' size to reserve. It is 0 if the body's functions reserve memory for themselves.
    working_copies: usize,
    returns: DataType,
    signature: Signature,
    memory: Arc<QueryMemory>,
}

/// Wraps one of DataFusion's string functions, whose operands are already bound.
pub(crate) fn stoppable(expr: Expr, type_of: impl Fn(usize) -> Type, runtime: &Runtime) -> Result<Expr> {
    let mut arguments = Vec::new();
    let mut types = Vec::new();
    let mut positions = 0..;
    let body = expr.map_children(|operand| {
        let data_type = type_of(positions.next().unwrap_or_default()).arrow();
        // A short constant stays inside, where it can simplify the expression.
        if operand.as_literal().is_some_and(|value| width::scalar_bytes(value) < 1000) {
            return Ok(Transformed::no(operand));
        }
        arguments.push(operand);
        types.push(data_type);
        Ok(Transformed::yes(expression::numbered(arguments.len() - 1)))
    })?;
    call(body.data, arguments, types, WORKING_COPIES, runtime)
}

/// An expression that has a variable, which stands for a value that is computed once. `type_of` knows the types of
/// the variable and of the other columns.
pub(crate) fn with_variable(
    body: Expr,
    variable: &LogicalColumn,
    value: &Expr,
    type_of: impl Fn(&LogicalColumn) -> Option<DataType>,
    runtime: &Runtime,
) -> Result<Expr> {
    let mut arguments: Vec<(bool, Expr)> = Vec::new();
    let mut types = Vec::new();
    let body = body.transform_down(|part| {
        // What reads the statement's state stays outside, where the rest of the planner can see it.
        let data_type = match (&part, Call::of(&part), Subquery::of(&part)) {
            (Expr::Column(column), ..) => type_of(column),
            (Expr::OuterReferenceColumn(field, _) | Expr::Placeholder(Placeholder { field: Some(field), .. }), ..) => {
                Some(field.data_type().clone())
            }
            (_, Some((call, _)), _) if call.dependence() != Dependence::Nothing => Some(call.returns.arrow()),
            (_, _, Some((subquery, _))) => Some(subquery.returns.arrow()),
            _ => None,
        };
        let Some(data_type) = data_type else { return Ok(Transformed::no(part)) };
        let is_variable = part.try_as_col() == Some(variable);
        let argument = if is_variable { value.clone() } else { part };
        let known = arguments.iter().position(|(was_variable, known)| {
            *was_variable == is_variable && *known == argument && (is_variable || !argument.is_volatile())
        });
        let position = known.unwrap_or_else(|| {
            arguments.push((is_variable, argument));
            types.push(data_type);
            types.len() - 1
        });
        Ok(Transformed::new(expression::numbered(position), true, TreeNodeRecursion::Jump))
    })?;
    call(body.data, arguments.into_iter().map(|(_, argument)| argument).collect(), types, 0, runtime)
}

/// Wraps a join's condition, which is evaluated on many pairs that may share a large value.
pub(super) fn of_condition(condition: Expr, schema: &DFSchema, runtime: &Runtime) -> Result<Expr> {
    let mut arguments = Vec::new();
    let body = condition.transform_down(|part| {
        if !matches!(part, Expr::Column(_)) {
            return Ok(Transformed::no(part));
        }
        let position = arguments.iter().position(|known| *known == part).unwrap_or(arguments.len());
        if position == arguments.len() {
            arguments.push(part);
        }
        Ok(Transformed::new(expression::numbered(position), true, TreeNodeRecursion::Jump))
    })?;
    let types = arguments.iter().map(|argument| argument.get_type(schema)).collect::<Result<_, _>>()?;
    call(body.data, arguments, types, 0, runtime)
}

/// The body, the types of the arguments and the working copies of an expression that [`call`] has made.
pub(in crate::execution) fn parts(expr: &Expr) -> Option<(&Expr, &DFSchema, usize)> {
    let Expr::ScalarFunction(function) = expr else { return None };
    let Piecewise { body, schema, working_copies, .. } = function.func.inner().downcast_ref()?;
    Some((body, schema, *working_copies))
}

pub(in crate::execution) fn call(
    body: Expr,
    arguments: Vec<Expr>,
    types: Vec<DataType>,
    working_copies: usize,
    runtime: &Runtime,
) -> Result<Expr> {
    let fields =
        types.into_iter().enumerate().map(|(position, data_type)| Field::new(format!("c{position}"), data_type, true));
    let schema = Arc::new(DFSchema::try_from(Schema::new(fields.collect::<Vec<_>>()))?);
    let physical = runtime.serial.create_physical_expr(body.clone(), &schema)?;
    let function = Piecewise {
        name: format!("[{}]", body.human_display()),
        returns: physical.data_type(schema.as_arrow())?,
        signature: Signature::user_defined(if body.is_volatile() {
            Volatility::Volatile
        } else {
            Volatility::Immutable
        }),
        body: Arc::new(body),
        schema,
        physical,
        working_copies,
        memory: runtime.memory.clone(),
    };
    Ok(ScalarUDF::new_from_impl(function).call(arguments))
}

impl Piecewise {
    fn evaluate(&self, arguments: &[ColumnarValue], rows: usize) -> Result<ArrayRef> {
        let mut columns = Vec::new();
        let mut fields = Vec::new();
        let mut operands = Vec::<Arc<dyn PhysicalExpr>>::new();
        let mut constant_bytes = 0;
        for (argument, field) in arguments.iter().zip(self.schema.fields()) {
            match argument {
                ColumnarValue::Scalar(value) => {
                    constant_bytes += width::scalar_bytes(value);
                    operands.push(Arc::new(Literal::new(value.clone())));
                }
                ColumnarValue::Array(array) => {
                    operands.push(Arc::new(Column::new(field.name(), columns.len())));
                    columns.push(array.clone());
                    fields.push(field.clone());
                }
            }
        }
        let physical = self.physical.clone().transform_up(|part| match part.downcast_ref::<Column>() {
            Some(column) => Ok(Transformed::yes(operands[column.index()].clone())),
            None => Ok(Transformed::no(part)),
        })?;
        let batch = batch_of(Arc::new(Schema::new(fields)), columns, rows)?;
        let results = width::pieces(batch.columns(), rows, constant_bytes).into_iter().map(|rows| {
            let piece = batch.slice(rows.start, rows.len());
            let bytes = rows.len() * constant_bytes + width::columns_bytes(piece.columns());
            interrupt::reserve(self.working_copies * bytes);
            Ok(physical.data.evaluate(&piece)?.into_array(rows.len())?)
        });
        let results = results.collect::<Result<Vec<_>>>()?;
        Ok(arrow::compute::concat(&results.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>())?)
    }
}

impl fmt::Debug for Piecewise {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        (&self.body, self.schema.fields()).fmt(out)
    }
}

impl PartialEq for Piecewise {
    fn eq(&self, other: &Self) -> bool {
        self.body == other.body && self.schema == other.schema
    }
}

impl Eq for Piecewise {}

impl Hash for Piecewise {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.body.hash(state);
    }
}

impl ScalarUDFImpl for Piecewise {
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
        Ok(self.returns.clone())
    }

    fn invoke_with_args(&self, input: ScalarFunctionArgs) -> Result<ColumnarValue, DataFusionError> {
        let is_constant = self.signature.volatility != Volatility::Volatile
            && input.args.iter().all(|argument| matches!(argument, ColumnarValue::Scalar(_)));
        let rows = if is_constant { 1 } else { input.number_rows };
        let is_large = input.args.iter().any(|argument| width::has_value_of_size(argument, LARGE_BYTES));
        let arrays = input.args.iter().filter(|argument| matches!(argument, ColumnarValue::Array(_)));
        let allowance = WORKING_COPIES * arrays.map(width::held_bytes).sum::<usize>();
        let function = self.clone();
        let work = move || function.memory.metered(allowance, || function.evaluate(&input.args, rows));
        let result = if is_large { detached(work) } else { work() }?;
        Ok(if is_constant { ScalarValue::try_from_array(&result, 0)?.into() } else { result.into() })
    }
}
