//! An expression of our own functions that is evaluated on single values, without Arrow.

use datafusion::logical_expr::Expr;
use stardb_functions::function::{Argument, Call};
use stardb_storage::Type;
use stardb_syntax::{ast, function_name};
use stardb_types::value::{Coercion, Value};
use stardb_types::{Error, Result};

use super::bind::check_coercion;
use super::rewrite::{self, Rewritten, Slot};
use crate::PlanContext;
use crate::execution::opaque;

#[derive(Clone)]
pub enum Formula {
    Constant(Value<'static>),
    Parameter(usize),
    Column(usize),
    Call(Call, Vec<Formula>),
}

impl Formula {
    /// The formula of an expression that names no column, for storing in a column of type `to`,
    /// if it is made of constants, parameters and our own functions alone.
    pub fn of_written(expr: &ast::Expr, to: &Type, context: &PlanContext) -> Result<Option<Self>> {
        let mut expr = expr.clone();
        let rewritten = rewrite::expression(&mut expr, context)?;
        if !is_direct(&expr, &rewritten) {
            return Ok(None);
        }
        operand(&expr, &rewritten, context)?.convert(to, Coercion::Assignment, context).map(Some)
    }

    /// The same for an expression whose types are settled, over columns that `position_of` finds.
    pub fn of_bound(expr: &Expr, position_of: &impl Fn(&Expr) -> Option<usize>) -> Option<Self> {
        if let Some(value) = expr.as_literal().or_else(|| opaque::value_of(expr)) {
            return Value::of_scalar(value).ok().map(Self::Constant);
        }
        let Some((call, operands)) = Call::of(expr) else { return position_of(expr).map(Self::Column) };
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
                if context.parameters.is_describing() && !call.is_cast() {
                    return Ok(Value::Null);
                }
                call.evaluate(&values, &context.eval)
            }
        }
    }
}

pub(super) enum Operand {
    Known(Formula, Type),
    /// A literal string or NULL.
    Unknown(Formula),
    UntypedParameter(usize),
}

impl Operand {
    fn of(slot: &Slot, context: &PlanContext) -> Self {
        let (formula, data_type) = match (slot, Rewritten::read(slot, context)) {
            (Slot::Parameter(index), (_, None)) => return Self::UntypedParameter(*index),
            (Slot::Parameter(index), (_, data_type)) => (Formula::Parameter(*index), data_type),
            (_, (value, data_type)) => (Formula::Constant(value), data_type),
        };
        match data_type.filter(|data_type| !data_type.is_text()) {
            Some(data_type) => Self::Known(formula, data_type),
            None => Self::Unknown(formula),
        }
    }

    pub fn convert(self, to: &Type, coercion: Coercion, context: &PlanContext) -> Result<Formula> {
        let (formula, from) = match self {
            Self::Known(formula, from) => check_coercion(&from, to, coercion).map(|()| (formula, from))?,
            Self::Unknown(formula) => (formula, Type::Text),
            Self::UntypedParameter(index) => {
                context.parameters.infer(index, to);
                return Ok(Formula::Constant(Value::Null));
            }
        };
        // What a number is does not depend on the session's zone or on the clock.
        let is_settled = to.is_number() && matches!(formula, Formula::Constant(_));
        if from == *to && *to == to.base() {
            return Ok(formula);
        }
        let cast = Formula::Call(Call::cast(from, to.clone(), coercion), vec![formula]);
        Ok(if is_settled { Formula::Constant(cast.evaluate(&[], context)?) } else { cast })
    }
}

/// The name and the operands of an operator or a plain call.
fn operation(expr: &ast::Expr) -> Option<(String, Vec<&ast::Expr>)> {
    match expr {
        ast::Expr::BinaryOp { left, op, right } => Some((op.to_string(), vec![left, right])),
        ast::Expr::Function(function) if function.over.is_none() => {
            Some((function_name(&function.name), super::forms::arguments(function).ok()?))
        }
        _ => None,
    }
}

fn is_direct(expr: &ast::Expr, rewritten: &Rewritten) -> bool {
    match expr {
        ast::Expr::Value(_) => true,
        ast::Expr::Nested(inner) => is_direct(inner, rewritten),
        _ => operation(expr).is_some_and(|(name, operands)| {
            let is_ours = rewritten.casts.contains_key(&name)
                || crate::catalog::function_registry().overloads(&name).is_some()
                    && !matches!(name.as_str(), "~" | "array");
            is_ours && operands.iter().all(|operand| is_direct(operand, rewritten))
        }),
    }
}

fn operand(expr: &ast::Expr, rewritten: &Rewritten, context: &PlanContext) -> Result<Operand> {
    let (name, operands) = match (expr, operation(expr)) {
        (ast::Expr::Nested(inner), _) => return operand(inner, rewritten, context),
        (ast::Expr::Value(literal), _) => {
            return Ok(match &literal.value {
                ast::Value::Placeholder(name) if let Some(slot) = rewritten.slot(name) => Operand::of(slot, context),
                ast::Value::Boolean(value) => Operand::Known(Formula::Constant((*value).into()), Type::Bool),
                other => Operand::Unknown(Formula::Constant(other.clone().into_string().into())),
            });
        }
        (_, operation) => operation.ok_or_else(|| Error::internal("the expression is not direct"))?,
    };
    let mut operands =
        operands.into_iter().map(|expr| operand(expr, rewritten, context)).collect::<Result<Vec<_>>>()?;
    if let Some(target) = rewritten.casts.get(&name)
        && let Some(operand) = operands.pop()
    {
        return Ok(Operand::Known(operand.convert(target, Coercion::Explicit, context)?, target.clone()));
    }
    let argument = |operand: &Operand| match operand {
        Operand::Known(Formula::Constant(Value::Int(value)), Type::Int4) => {
            Argument { data_type: Some(Type::Int4), integer: Some(*value) }
        }
        Operand::Known(_, data_type) => Argument { data_type: Some(data_type.clone()), integer: None },
        _ => Argument::default(),
    };
    let call =
        crate::catalog::function_registry().resolve(&name, &operands.iter().map(argument).collect::<Vec<_>>())?;
    let operands = operands
        .into_iter()
        .zip(&call.types)
        .map(|(operand, wanted)| operand.convert(wanted, Coercion::Implicit, context));
    Ok(Operand::Known(Formula::Call(call.clone(), operands.collect::<Result<_>>()?), call.returns))
}
