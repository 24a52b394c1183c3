//! A CASE over plain arithmetic, computed for all rows in every branch and then chosen from.
//!
//! That is several times as quick as parting the rows and merging the results. But it may fail on a row that its
//! branch does not apply to, so the caller keeps the expression as it was written, too.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, PrimitiveArray, downcast_primitive_array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::{ArrowPrimitiveType, DataType};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, DataFusionError, ScalarValue, internal_err};
use datafusion::logical_expr::{
    Case, ColumnarValue, Expr, ExprSchemable, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, lit,
};
use stardb_functions::function::Call;

use super::nodes;

const MAX_BRANCHES: usize = 8;

/// Takes a condition, the value where that is true, and the value elsewhere.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Choose(Signature);

/// The expression with each such CASE replaced, if it has any.
pub(super) fn with_eager_cases(expr: Expr, schema: &DFSchema) -> Option<Expr> {
    let rewritten = expr.transform_up(|part| Ok(choice(&part, schema).map_or(Transformed::no(part), Transformed::yes)));
    rewritten.ok().filter(|rewritten| rewritten.transformed).map(|rewritten| rewritten.data)
}

fn is_cheap(expr: &Expr) -> bool {
    let is_arithmetic = |call: &Call| {
        matches!(call.name(), "+" | "-" | "*" | "/" | "%" | "::")
            && call.types.iter().chain([&call.returns]).all(|own| own.is_integer() || own.is_float())
    };
    !nodes::any_part(expr, |part| match part {
        Expr::ScalarFunction(function) if function.func.inner().is::<Choose>() => false,
        Expr::ScalarFunction(_) => !Call::of(part).is_some_and(|(call, _)| is_arithmetic(call)),
        _ => false,
    })
}

fn choice(expr: &Expr, schema: &DFSchema) -> Option<Expr> {
    let Expr::Case(Case { expr: None, when_then_expr: branches, else_expr }) = expr else { return None };
    let data_type = expr.get_type(schema).ok().filter(|own| own.is_primitive() || *own == DataType::Boolean)?;
    let otherwise = else_expr.as_deref().cloned().unwrap_or(lit(ScalarValue::try_from(&data_type).ok()?));
    let has_type = |value: &Expr, wanted: &DataType| value.get_type(schema).is_ok_and(|own| own == *wanted);
    let is_plain = |value: &Expr| is_cheap(value) && has_type(value, &data_type);
    let fits = branches.len() <= MAX_BRANCHES
        && branches.iter().map(|(_, then)| &**then).chain([&otherwise]).all(is_plain)
        && branches.iter().all(|(when, _)| has_type(when, &DataType::Boolean))
        // The first condition is computed for all rows anyway.
        && branches.iter().skip(1).all(|(when, _)| is_cheap(when));
    let choose = ScalarUDF::new_from_impl(Choose(Signature::any(3, Volatility::Immutable)));
    let nest =
        |rest: Expr, (when, then): &(Box<Expr>, Box<Expr>)| choose.call(vec![*when.clone(), *then.clone(), rest]);
    fits.then(|| branches.iter().rev().fold(otherwise, nest))
}

fn chosen_bits(holds: &BooleanBuffer, then: &BooleanBuffer, otherwise: &BooleanBuffer) -> BooleanBuffer {
    &(holds & then) | &(&!holds & otherwise)
}

fn chosen_values<T: ArrowPrimitiveType>(
    holds: &BooleanBuffer,
    [then, otherwise]: [&PrimitiveArray<T>; 2],
    nulls: Option<NullBuffer>,
) -> ArrayRef {
    let mut values = otherwise.values().to_vec();
    holds.set_indices().for_each(|row| values[row] = then.values()[row]);
    Arc::new(PrimitiveArray::<T>::new(values.into(), nulls).with_data_type(then.data_type().clone()))
}

impl ScalarUDFImpl for Choose {
    fn name(&self) -> &str {
        "choose"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType, DataFusionError> {
        Ok(types[1].clone())
    }

    fn invoke_with_args(&self, input: ScalarFunctionArgs) -> Result<ColumnarValue, DataFusionError> {
        let rows = input.number_rows;
        let array = |position: usize| input.args[position].to_array(rows);
        let (condition, then, otherwise) = (array(0)?, array(1)?, array(2)?);
        let valid = |array: &ArrayRef| {
            array.nulls().map_or_else(|| BooleanBuffer::new_set(rows), |nulls| nulls.inner().clone())
        };
        let holds = condition.as_boolean().values() & &valid(&condition);
        let has_nulls = then.null_count() + otherwise.null_count() > 0;
        let nulls = has_nulls.then(|| chosen_bits(&holds, &valid(&then), &valid(&otherwise)).into());
        if let Some((then, otherwise)) = then.as_boolean_opt().zip(otherwise.as_boolean_opt()) {
            let truths = BooleanArray::new(chosen_bits(&holds, then.values(), otherwise.values()), nulls);
            return Ok(ColumnarValue::Array(Arc::new(truths)));
        }
        let (then, otherwise) = (then.as_ref(), otherwise.as_ref());
        downcast_primitive_array! {
            (then, otherwise) => Ok(chosen_values(&holds, [then, otherwise], nulls).into()),
            _ => internal_err!("the branches of a CASE are of different types"),
        }
    }
}
