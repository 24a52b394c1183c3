//! Wraps a DataFusion expression in a function that evaluates it on small pieces of a batch and can be cancelled.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, DataFusionError, ScalarValue};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{Column, Literal};
use stardb_functions::long_work::detached;
use stardb_functions::memory::QueryMemory;
use stardb_storage::interrupt;
use stardb_types::width::{self, LARGE_BYTES};
use stardb_types::{Result, batch_of};

use crate::Runtime;
use crate::execution::expression;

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

/// Wraps a pattern match or one of DataFusion's string functions, whose operands are already bound.
pub(crate) fn stoppable(expr: Expr, schema: &DFSchema, runtime: &Runtime) -> Result<Expr> {
    let mut arguments = Vec::new();
    let body = expr.map_children(|operand| {
        // A short constant stays inside, where it can simplify the expression.
        if operand.as_literal().is_some_and(|value| width::scalar_bytes(value) < 1000) {
            return Ok(Transformed::no(operand));
        }
        arguments.push(operand);
        Ok(Transformed::yes(expression::numbered(arguments.len() - 1)))
    })?;
    call(body.data, arguments, schema, WORKING_COPIES, runtime)
}

/// Wraps a join's condition, which is evaluated on many pairs that may share a large value.
pub(super) fn of_condition(condition: Expr, schema: &DFSchema, runtime: &Runtime) -> Result<Expr> {
    let mut arguments = Vec::new();
    let body = condition.transform_down(|part| {
        if !matches!(part, Expr::Column(_) | Expr::ScalarSubquery(_)) {
            return Ok(Transformed::no(part));
        }
        let position = arguments.iter().position(|known| *known == part).unwrap_or(arguments.len());
        if position == arguments.len() {
            arguments.push(part);
        }
        Ok(Transformed::new(expression::numbered(position), true, TreeNodeRecursion::Jump))
    })?;
    call(body.data, arguments, schema, 0, runtime)
}

fn call(body: Expr, arguments: Vec<Expr>, outer: &DFSchema, working_copies: usize, runtime: &Runtime) -> Result<Expr> {
    let fields = arguments
        .iter()
        .enumerate()
        .map(|(position, argument)| Ok(Field::new(format!("c{position}"), argument.get_type(outer)?, true)));
    let schema = Arc::new(DFSchema::try_from(Schema::new(fields.collect::<Result<Vec<_>>>()?))?);
    // An optimised condition must keep its order of evaluation.
    let simplest = if working_copies > 0 { expression::simplify(body.clone(), &schema)? } else { body.clone() };
    let physical = runtime.serial.create_physical_expr(simplest, &schema)?;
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
