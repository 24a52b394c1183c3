//! Expressions outside any query: the cells of VALUES, defaults and generated columns.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::DFSchema;
use datafusion::logical_expr::Expr;
use stardb_functions::function::{Call, Dependence};
use stardb_storage::Type;
use stardb_syntax::ast;
use stardb_types::value::{Coercion, Value, type_of};
use stardb_types::{Error, Result};

use super::formula::Formula;
use super::scope::{Clause, Field, Item};
use super::select::Targets;
use super::{Binder, Plan};
use crate::PlanContext;
use crate::execution::expression::PhysicalExpression;
use crate::execution::{nodes, simplify};

pub fn has_subquery(node: &impl ast::Visit) -> bool {
    let found = ast::visit_expressions(node, |expr| match expr {
        ast::Expr::Subquery(_) | ast::Expr::Exists { .. } | ast::Expr::InSubquery { .. } => ControlFlow::Break(()),
        ast::Expr::Function(ast::Function { args: ast::FunctionArguments::Subquery(_), .. }) => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    found.is_break()
}

impl Binder<'_> {
    /// An expression over some columns, for storing in a column of type `to`.
    pub(super) fn stored_expr(&mut self, expr: &ast::Expr, fields: Vec<Field>, to: &Type) -> Result<Expr> {
        let items = Vec::from_iter((!fields.is_empty()).then(|| Item { fields, ..Item::default() }));
        let value =
            self.within(items, Clause::Plain("VALUES, defaults and generated columns"), |binder| binder.expr(expr))?;
        Ok(self.convert(value, to, Coercion::Assignment).map_err(|error| error.at(|| super::names::start(expr)))?.expr)
    }
}

/// An expression over the columns of a batch, ready to evaluate.
pub struct Compiled {
    pub expression: PhysicalExpression,
    /// Whether it depends on its columns alone, and on the tables and models that it looks things up in.
    pub is_immutable: bool,
    /// Whether it may give each row another value.
    pub is_volatile: bool,
    /// The same for one row at a time, if it is that plain.
    pub formula: Option<Formula>,
}

impl Compiled {
    /// Compiles a stored expression, which may name the columns that `is_visible` by their positions.
    pub fn new(
        expr: &ast::Expr,
        columns: SchemaRef,
        is_visible: impl Fn(usize) -> bool,
        to: &Type,
        context: &Arc<PlanContext>,
    ) -> Result<Self> {
        if has_subquery(expr) {
            return Err(Error::unsupported("a subquery in a default, a check or a generated column"));
        }
        let schema = DFSchema::try_from(columns)?;
        let fields =
            schema.columns().into_iter().zip(schema.fields()).enumerate().filter(|(position, _)| is_visible(*position));
        let fields =
            fields.map(|(_, (column, field))| Ok(Field::new(field.name(), column, type_of(field.data_type())?)));
        let expr = Binder::new(context)
            .stored_expr(expr, fields.collect::<Result<_>>()?, to)
            .map_err(Error::without_position)?;
        let is_immutable = !nodes::any_part(&expr, |part| {
            Call::of(part)
                .is_some_and(|(call, _)| !matches!(call.dependence(), Dependence::Nothing | Dependence::Lookup))
        });
        let formula = Formula::of_bound(&expr, &|column| schema.index_of_column(column.try_as_col()?).ok());
        Ok(Self {
            formula,
            is_volatile: expr.is_volatile(),
            expression: PhysicalExpression::new(simplify::simplify(expr)?, &schema, &context.runtime)?,
            is_immutable,
        })
    }
}

/// Evaluates an expression that names no column, for storing in a column of type `to`. While a
/// statement is described, this only infers the types of its parameters.
pub async fn evaluate(
    expr: &ast::Expr,
    to: &Type,
    with: Option<&ast::With>,
    context: &Arc<PlanContext>,
) -> Result<Value<'static>> {
    if !has_subquery(expr) {
        return evaluate_without_subquery(expr, to, context);
    }
    let plan = Plan::bind(context, |binder| {
        binder.define_statement_ctes(with)?;
        let value = super::typed::Typed::new(binder.stored_expr(expr, Vec::new(), to)?, to.clone());
        binder.sorted_projection(nodes::one_row(), Targets::new(vec![("value".to_owned(), value)]), &[], Vec::new())
    })?;
    if context.parameters.is_describing() {
        return Ok(Value::Null);
    }
    Ok(Value::at(plan.whole_result().await?.column(0), 0).into_owned())
}

pub fn evaluate_without_subquery(expr: &ast::Expr, to: &Type, context: &Arc<PlanContext>) -> Result<Value<'static>> {
    let expr = Binder::new(context).stored_expr(expr, Vec::new(), to)?;
    match Formula::of_bound(&expr, &|_| None) {
        _ if context.parameters.is_describing() => Ok(Value::Null),
        Some(formula) => formula.evaluate(&[], context),
        None => Value::of_scalar(&simplify::evaluate(&expr)?),
    }
}
