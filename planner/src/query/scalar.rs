//! Expressions outside any query: the cells of VALUES, defaults and generated columns.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::PhysicalExpr;
use stardb_storage::Type;

use super::bind::Binder;
use super::formula::{Formula, Operand};
use super::provider::Provider;
use super::rewrite;
use super::{Plan, batch_of};
use crate::functions::{Call, Reads};
use crate::syntax::{Statement, ast, parse};
use crate::value::{Coercion, Value, canonical};
use crate::{Env, Error, Result, Runtime, bail};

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
pub(crate) struct Compiled {
    pub physical: Arc<dyn PhysicalExpr>,
    /// Whether it depends on its columns alone, and on the tables and models that it looks things up in.
    pub is_immutable: bool,
    /// The same for one row at a time, if it is that plain.
    pub formula: Option<Formula>,
    copied_bytes: OnceLock<usize>,
}

impl Compiled {
    pub fn new(expr: &ast::Expr, columns: SchemaRef, to: &Type, env: &Arc<Env>) -> Result<Self> {
        if has_subquery(expr) {
            return Err(Error::unsupported("a subquery in a default or a generated column"));
        }
        super::expansion::check(expr)?;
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
        let is_immutable = !expr.exists(|part| {
            Ok(Call::of(part).is_some_and(|(call, _)| !matches!(call.reads(), Reads::Nothing | Reads::Lookup)))
        })?;
        let formula = Formula::of_bound(&expr, &|column| schema.index_of_column(column.try_as_col()?).ok());
        Ok(Self {
            formula,
            physical: env.runtime.serial.create_physical_expr(simplify(expr, schema)?, schema)?,
            is_immutable,
            copied_bytes: OnceLock::new(),
        })
    }

    /// Compiles an expression that has been optimised, and whose order of evaluation must stay.
    pub fn as_it_is(expr: Expr, schema: &DFSchema, runtime: &Runtime) -> Result<Self> {
        Ok(Self {
            physical: runtime.serial.create_physical_expr(expr, schema)?,
            is_immutable: true,
            formula: None,
            copied_bytes: OnceLock::new(),
        })
    }

    /// The bytes of constants that it copies for each row.
    pub fn copied_bytes(&self) -> usize {
        *self.copied_bytes.get_or_init(|| super::bounded::copied_bytes(&self.physical))
    }

    pub fn evaluate(&self, rows: &RecordBatch) -> Result<ArrayRef> {
        if rows.num_rows() > 1 && self.copied_bytes() > 0 {
            stardb_storage::interrupt::reserve(rows.num_rows() * self.copied_bytes());
        }
        Ok(canonical(&self.physical.evaluate(rows)?.into_array(rows.num_rows())?)?.0)
    }
}

/// The column at a position of a [`numbered_schema`].
pub(crate) fn numbered(position: usize) -> Expr {
    datafusion::logical_expr::ident(format!("c{position}"))
}

pub(crate) fn number_of(expr: &Expr) -> Option<usize> {
    expr.try_as_col()?.name.strip_prefix('c')?.parse().ok()
}

/// The positions of the numbered columns in an expression.
pub(crate) fn numbers_in(expr: &Expr) -> Vec<usize> {
    expr.column_refs().into_iter().filter_map(|column| number_of(&Expr::Column(column.clone()))).collect()
}

pub(crate) fn numbered_schema(types: &[Type]) -> Result<Arc<DFSchema>> {
    let fields = types
        .iter()
        .enumerate()
        .map(|(position, data_type)| Field::new(format!("c{position}"), data_type.arrow(), true));
    Ok(Arc::new(DFSchema::try_from(Schema::new(fields.collect::<Vec<_>>()))?))
}

/// An expression over numbered columns, with those at other positions.
pub(crate) fn renumbered(expr: Expr, position_of: &dyn Fn(usize) -> Option<usize>) -> Result<Expr> {
    let moved = expr.transform_up(|part| match number_of(&part).map(position_of) {
        Some(Some(position)) => Ok(Transformed::yes(numbered(position))),
        Some(None) => Err(Error::internal("a column has been left out").into()),
        None => Ok(Transformed::no(part)),
    });
    Ok(moved?.data)
}

pub(crate) fn simplify(expr: Expr, schema: &Arc<DFSchema>) -> Result<Expr> {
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
    let row = plan.run().await?.concatenated(&env.runtime.memory).await?;
    let value = if row.num_rows() == 1 { Value::at(row.column(0), 0).into_owned() } else { Value::Null };
    Operand::Known(Formula::Constant(value), from).convert(to, Coercion::Assignment, env)?.evaluate(&[], env)
}

pub(crate) fn evaluate_without_subquery(expr: &ast::Expr, to: &Type, env: &Arc<Env>) -> Result<Value<'static>> {
    if let Some(formula) = Formula::of_written(expr, to, env)? {
        return formula.evaluate(&[], env);
    }
    let schema = Arc::new(Schema::empty());
    let result = Compiled::new(expr, schema.clone(), to, env)?.evaluate(&batch_of(schema, Vec::new(), 1)?)?;
    Ok(Value::at(&result, 0).into_owned())
}
