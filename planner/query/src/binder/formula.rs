//! An expression of our own functions that is evaluated on single values, without Arrow.

use std::sync::Arc;

use datafusion::logical_expr::Expr;
use stardb_functions::function::Call;
use stardb_storage::Type;
use stardb_syntax::ast;
use stardb_types::Result;
use stardb_types::value::Value;

use super::Binder;
use crate::PlanContext;
use crate::opaque;

#[derive(Clone)]
pub enum Formula {
    Constant(Value<'static>),
    Parameter(usize),
    Column(usize),
    Call(Call, Vec<Formula>),
}

/// The position of the parameter that an expression is.
pub(super) fn parameter_of(expr: &Expr) -> Option<usize> {
    let Expr::Placeholder(placeholder) = expr else { return None };
    placeholder.id.strip_prefix('$')?.parse::<usize>().ok()?.checked_sub(1)
}

impl Formula {
    /// The formula of an expression that names no column, for storing in a column of type `to`, if it is made of
    /// constants, parameters and our own functions alone, and serves for any later run of its statement.
    pub fn of_written(expr: &ast::Expr, to: &Type, context: &Arc<PlanContext>) -> Result<Option<Self>> {
        if super::scalar::has_subquery(expr) {
            return Ok(None);
        }
        let mut binder = Binder::for_reuse(context);
        let expr = binder.stored_expr(expr, Vec::new(), to)?;
        Ok(Self::of_bound(&expr, &|_| None).filter(|_| binder.is_reusable.get()))
    }

    /// The same for an expression whose types are settled, over columns that `position_of` finds.
    pub fn of_bound(expr: &Expr, position_of: &impl Fn(&Expr) -> Option<usize>) -> Option<Self> {
        let Some((call, operands)) = Call::of(expr) else {
            return match (opaque::constant_of(expr), parameter_of(expr)) {
                (Some(value), _) => Value::of_scalar(value).ok().map(Self::Constant),
                (_, Some(index)) => Some(Self::Parameter(index)),
                _ => position_of(expr).map(Self::Column),
            };
        };
        let operands = operands.iter().map(|operand| Self::of_bound(operand, position_of));
        Some(Self::Call(call.clone(), operands.collect::<Option<_>>()?))
    }

    pub fn evaluate(&self, row: &[Value<'static>], context: &PlanContext) -> Result<Value<'static>> {
        match self {
            Self::Constant(value) => Ok(value.clone()),
            Self::Parameter(index) => Ok(context.parameters.value(*index)),
            Self::Column(position) => Ok(row[*position].clone()),
            Self::Call(call, operands) => {
                let values =
                    operands.iter().map(|operand| operand.evaluate(row, context)).collect::<Result<Vec<_>>>()?;
                if context.parameters.is_describing() && !call.is_cast() && values.iter().any(Value::is_null) {
                    return Ok(Value::Null);
                }
                call.evaluate(&values, &context.eval)
            }
        }
    }
}
