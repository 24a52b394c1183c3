//! Expressions outside any query: the cells of VALUES, defaults and generated columns.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::Expr;

use stardb_functions::function::{Call, Dependence};
use stardb_storage::Type;
use stardb_syntax::{Statement, ast, parse};
use stardb_types::value::{Coercion, Value};
use stardb_types::{Error, Result, bail, batch_of};

use super::bind::Binder;
use super::formula::{Formula, Operand};
use super::provider::Provider;
use super::{Plan, rewrite};
use crate::PlanContext;
use crate::execution::expression::{PhysicalExpression, simplify};

pub fn has_subquery(node: &impl ast::Visit) -> bool {
    let found = ast::visit_expressions(node, |expr| match expr {
        ast::Expr::Subquery(_) | ast::Expr::Exists { .. } | ast::Expr::InSubquery { .. } => ControlFlow::Break(()),
        ast::Expr::Function(ast::Function { args: ast::FunctionArguments::Subquery(_), .. }) => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    found.is_break()
}

/// `SELECT items FROM from WHERE condition`.
pub fn select(
    items: Vec<ast::SelectItem>,
    from: Vec<ast::TableWithJoins>,
    condition: Option<ast::Expr>,
) -> Result<ast::Query> {
    let Some(Statement::Query(mut query)) = parse("SELECT 1")?.pop() else {
        return Err(Error::internal("SELECT 1 is a query"));
    };
    if let ast::SetExpr::Select(select) = &mut *query.body.body {
        select.projection = items;
        select.from = from;
        select.selection = condition;
    }
    Ok(*query.body)
}

/// An expression over the columns of a batch, ready to evaluate.
pub struct Compiled {
    pub expression: PhysicalExpression,
    /// Whether it depends on its columns alone, and on the tables and models that it looks things up in.
    pub is_immutable: bool,
    /// The same for one row at a time, if it is that plain.
    pub formula: Option<Formula>,
}

impl Compiled {
    pub fn new(expr: &ast::Expr, columns: SchemaRef, to: &Type, context: &Arc<PlanContext>) -> Result<Self> {
        if has_subquery(expr) {
            return Err(Error::unsupported("a subquery in a default or a generated column"));
        }
        super::expansion::check(expr)?;
        let mut expr = expr.clone();
        let rewritten = rewrite::expression(&mut expr, context)?;
        let schema = Arc::new(DFSchema::try_from(columns)?);
        let binder = Binder { context, rewritten: &rewritten };
        let expr = binder
            .expression(Provider::new(context, &rewritten, HashMap::new()).expression(expr, &schema)?, &schema)?;
        if expr
            .exists(|part| Ok(matches!(part, Expr::AggregateFunction(_) | Expr::WindowFunction(_) | Expr::Unnest(_))))?
        {
            bail!(GroupingError, "aggregate, window and set-returning functions are not allowed here");
        }
        Self::of_bound(binder.coerce(expr, &schema, to, Coercion::Assignment)?, &schema, context)
    }

    /// Compiles an expression whose types are settled.
    fn of_bound(expr: Expr, schema: &Arc<DFSchema>, context: &PlanContext) -> Result<Self> {
        let is_immutable = !expr.exists(|part| {
            Ok(Call::of(part)
                .is_some_and(|(call, _)| !matches!(call.dependence(), Dependence::Nothing | Dependence::Lookup)))
        })?;
        let formula = Formula::of_bound(&expr, &|column| schema.index_of_column(column.try_as_col()?).ok());
        Ok(Self {
            formula,
            expression: PhysicalExpression::new(simplify(expr, schema)?, schema, &context.runtime)?,
            is_immutable,
        })
    }
}

/// Evaluates an expression that names no column, for storing in a column of type `to`. While a
/// statement is described, this only infers the types of its parameters.
pub async fn evaluate(expr: &ast::Expr, to: &Type, context: &Arc<PlanContext>) -> Result<Value<'static>> {
    if !has_subquery(expr) {
        return evaluate_without_subquery(expr, to, context);
    }
    let plan = Plan::new(&select(vec![ast::SelectItem::UnnamedExpr(expr.clone())], Vec::new(), None)?, context)?;
    let from = plan.columns[0].data_type.clone();
    if context.parameters.is_describing() {
        return Ok(Value::Null);
    }
    let row = plan.whole_result().await?;
    let value = if row.num_rows() == 1 { Value::at(row.column(0), 0).into_owned() } else { Value::Null };
    Operand::Known(Formula::Constant(value), from).convert(to, Coercion::Assignment, context)?.evaluate(&[], context)
}

pub fn evaluate_without_subquery(expr: &ast::Expr, to: &Type, context: &Arc<PlanContext>) -> Result<Value<'static>> {
    if let Some(formula) = Formula::of_written(expr, to, context)? {
        return formula.evaluate(&[], context);
    }
    let schema = Arc::new(Schema::empty());
    let result =
        Compiled::new(expr, schema.clone(), to, context)?.expression.evaluate(&batch_of(schema, Vec::new(), 1)?)?;
    Ok(Value::at(&result, 0).into_owned())
}
