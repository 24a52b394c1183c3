//! Expressions outside any query: the cells of VALUES, defaults and generated columns.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::PhysicalExpr;
use stardb_storage::Type;

use super::bind::{Binder, check_coercion};
use super::provider::Provider;
use super::rewrite::{self, Rewritten, Slot};
use super::{Plan, batch_of};
use crate::functions::{self, Argument, Call, Reads};
use crate::syntax::{Statement, ast, function_name, parse};
use crate::value::{Coercion, Value, canonical};
use crate::{Env, Error, Result, bail};

pub(crate) fn has_subquery(node: &impl ast::Visit) -> bool {
    let found = ast::visit_expressions(node, |expr| match expr {
        ast::Expr::Subquery(_) | ast::Expr::Exists { .. } | ast::Expr::InSubquery { .. } => ControlFlow::Break(()),
        ast::Expr::Function(ast::Function { args: ast::FunctionArguments::Subquery(_), .. }) => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    found.is_break()
}

/// `SELECT items FROM from WHERE condition`.
pub(crate) fn select(
    items: Vec<ast::SelectItem>,
    from: Vec<ast::TableWithJoins>,
    condition: Option<ast::Expr>,
) -> Result<ast::Query> {
    let Some(Statement::Query(mut query)) = parse("SELECT 1")?.pop() else {
        return Err(Error::internal("SELECT 1 is a query"));
    };
    if let ast::SetExpr::Select(select) = &mut *query.body.body {
        (select.projection, select.from, select.selection) = (items, from, condition);
    }
    Ok(*query.body)
}

/// An expression over the columns of a batch, ready to evaluate.
#[derive(Debug)]
pub(crate) struct Compiled {
    physical: Arc<dyn PhysicalExpr>,
    /// Whether it depends on its columns alone.
    pub is_immutable: bool,
}

impl Compiled {
    pub fn new(expr: &ast::Expr, columns: SchemaRef, to: &Type, env: &Arc<Env>) -> Result<Self> {
        if has_subquery(expr) {
            return Err(Error::unsupported("a subquery in a default or a generated column"));
        }
        let mut expr = expr.clone();
        let rewritten = rewrite::expression(&mut expr, env)?;
        let (schema, binder) = (Arc::new(DFSchema::try_from(columns)?), Binder { env, rewritten: &rewritten });
        let expr =
            binder.expression(Provider::new(env, &rewritten, HashMap::new()).expression(expr, &schema)?, &schema)?;
        if expr
            .exists(|part| Ok(matches!(part, Expr::AggregateFunction(_) | Expr::WindowFunction(_) | Expr::Unnest(_))))?
        {
            bail!(GroupingError, "aggregate, window and set-returning functions are not allowed here");
        }
        Self::of_bound(binder.coerce(expr, &schema, to, Coercion::Assignment)?, &schema, env)
    }

    /// Compiles an expression whose types are settled.
    pub(super) fn of_bound(expr: Expr, schema: &Arc<DFSchema>, env: &Env) -> Result<Self> {
        let is_immutable =
            !expr.exists(|part| Ok(Call::of(part).is_some_and(|(call, _)| call.reads() != Reads::Nothing)))?;
        Ok(Self { physical: env.runtime.serial.create_physical_expr(simplify(expr, schema)?, schema)?, is_immutable })
    }

    pub fn evaluate(&self, rows: &RecordBatch) -> Result<ArrayRef> {
        Ok(canonical(&self.physical.evaluate(rows)?.into_array(rows.num_rows())?)?.0)
    }
}

pub(super) fn simplify(expr: Expr, schema: &Arc<DFSchema>) -> Result<Expr> {
    let simplifier = ExprSimplifier::new(SimplifyContext::builder().with_schema(schema.clone()).build());
    Ok(simplifier.simplify(simplifier.coerce(expr, schema)?)?)
}

/// Evaluates an expression that names no column, for storing in a column of type `to`. While a
/// statement is described, this only infers the types of its parameters.
pub(crate) async fn evaluate(expr: &ast::Expr, to: &Type, env: &Arc<Env>) -> Result<Value<'static>> {
    if !has_subquery(expr) {
        return evaluate_without_subquery(expr, to, env);
    }
    let plan = Plan::new(&select(vec![ast::SelectItem::UnnamedExpr(expr.clone())], Vec::new(), None)?, env)?;
    let from = plan.columns[0].data_type.clone();
    if env.parameters.is_describing() {
        return Ok(Value::Null);
    }
    let row = plan.run().await?.concatenated().await?;
    let value = if row.num_rows() == 1 { Value::at(row.column(0), 0).into_owned() } else { Value::Null };
    Operand::Known(value, from).convert(to, Coercion::Assignment, env)
}

pub(crate) fn evaluate_without_subquery(expr: &ast::Expr, to: &Type, env: &Arc<Env>) -> Result<Value<'static>> {
    if let ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::Placeholder(name), .. }) = expr {
        return Operand::of(&Slot::Parameter(env.parameters.index(name)?), env).convert(to, Coercion::Assignment, env);
    }
    let mut rewritten_expr = expr.clone();
    let rewritten = rewrite::expression(&mut rewritten_expr, env)?;
    if is_direct(&rewritten_expr, &rewritten) {
        return direct(&rewritten_expr, &rewritten, env)?.convert(to, Coercion::Assignment, env);
    }
    let schema = Arc::new(Schema::empty());
    let result = Compiled::new(expr, schema.clone(), to, env)?.evaluate(&batch_of(schema, Vec::new(), 1)?)?;
    Ok(Value::at(&result, 0).into_owned())
}

enum Operand {
    Known(Value<'static>, Type),
    /// A literal string or NULL.
    Unknown(Value<'static>),
    UntypedParameter(usize),
}

impl Operand {
    fn of(slot: &Slot, env: &Env) -> Self {
        match (slot, Rewritten::read(slot, env)) {
            (Slot::Parameter(index), (_, None)) => Self::UntypedParameter(*index),
            (_, (value, Some(data_type))) if !data_type.is_text() => Self::Known(value, data_type),
            (_, (value, _)) => Self::Unknown(value),
        }
    }

    fn convert(self, to: &Type, coercion: Coercion, env: &Env) -> Result<Value<'static>> {
        match self {
            Self::Known(value, from) => {
                check_coercion(&from, to, coercion)?;
                value.cast(&from, to, coercion, &env.locale())
            }
            Self::Unknown(value) => value.cast(&Type::Text, to, coercion, &env.locale()),
            Self::UntypedParameter(index) => {
                env.parameters.infer(index, to);
                Ok(Value::Null)
            }
        }
    }
}

/// The name and the operands of an operator or a plain call.
fn operation(expr: &ast::Expr) -> Option<(String, Vec<&ast::Expr>)> {
    match expr {
        ast::Expr::BinaryOp { left, op, right } => Some((op.to_string(), vec![left, right])),
        ast::Expr::Function(function) if function.over.is_none() => {
            Some((function_name(&function.name), rewrite::arguments(function).ok()?))
        }
        _ => None,
    }
}

/// Whether a rewritten expression is made of constants and our own functions alone.
fn is_direct(expr: &ast::Expr, rewritten: &Rewritten) -> bool {
    match expr {
        ast::Expr::Value(_) => true,
        ast::Expr::Nested(inner) => is_direct(inner, rewritten),
        _ => operation(expr).is_some_and(|(name, operands)| {
            let is_ours = rewritten.casts.contains_key(&name)
                || functions::overloads(&name).is_some() && !matches!(name.as_str(), "~" | "array");
            is_ours && operands.iter().all(|operand| is_direct(operand, rewritten))
        }),
    }
}

fn direct(expr: &ast::Expr, rewritten: &Rewritten, env: &Env) -> Result<Operand> {
    let (name, operands) = match (expr, operation(expr)) {
        (ast::Expr::Nested(inner), _) => return direct(inner, rewritten, env),
        (ast::Expr::Value(literal), _) => {
            return Ok(match &literal.value {
                ast::Value::Placeholder(name) if let Some(slot) = rewritten.slot(name) => Operand::of(slot, env),
                ast::Value::Boolean(value) => Operand::Known((*value).into(), Type::Bool),
                other => Operand::Unknown(other.clone().into_string().into()),
            });
        }
        (_, operation) => operation.ok_or_else(|| Error::internal("the expression is not direct"))?,
    };
    let mut operands =
        operands.into_iter().map(|operand| direct(operand, rewritten, env)).collect::<Result<Vec<_>>>()?;
    if let Some(target) = rewritten.casts.get(&name)
        && let Some(operand) = operands.pop()
    {
        return Ok(Operand::Known(operand.convert(target, Coercion::Explicit, env)?, target.clone()));
    }
    let argument = |operand: &Operand| match operand {
        Operand::Known(Value::Int(value), Type::Int4) => {
            Argument { data_type: Some(Type::Int4), integer: Some(*value) }
        }
        Operand::Known(_, data_type) => Argument { data_type: Some(data_type.clone()), integer: None },
        _ => Argument::default(),
    };
    let call = functions::resolve(&name, &operands.iter().map(argument).collect::<Vec<_>>())?;
    let values =
        operands.into_iter().zip(&call.types).map(|(operand, wanted)| operand.convert(wanted, Coercion::Implicit, env));
    let values = values.collect::<Result<Vec<_>>>()?;
    let value = if env.parameters.is_describing() { Value::Null } else { call.evaluate(&values, env)? };
    Ok(Operand::Known(value, call.returns))
}
