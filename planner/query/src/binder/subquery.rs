//! Subqueries in expressions.

use datafusion::common::Column;
use datafusion::logical_expr::{Expr, LogicalPlan, Operator};
use stardb_storage::Type;
use stardb_syntax::ast;
use stardb_types::{Error, Result, bail};

use super::Binder;
use super::compare::comparison_type;
use super::expr::negated;
use super::query::Output;
use super::typed::Typed;
use crate::execution::nodes;
use crate::execution::subquery::{Form, Subquery};

/// Each level of subqueries that run for each row waits on a thread's stack for the next.
const MAX_DEPTH: usize = 64;

fn check_width(output: &Output, wanted: usize) -> Result<()> {
    match output.fields.len().cmp(&wanted) {
        std::cmp::Ordering::Greater => bail!(SyntaxError, "subquery has too many columns"),
        std::cmp::Ordering::Less => bail!(SyntaxError, "subquery has too few columns"),
        std::cmp::Ordering::Equal => Ok(()),
    }
}

impl Binder<'_> {
    /// A scalar subquery or an EXISTS.
    pub(super) fn subquery(&mut self, expr: &ast::Expr) -> Result<Typed> {
        if let Some((_, known)) = self.level().subqueries.iter().find(|(written, _)| written == expr) {
            return Ok(known.clone());
        }
        let value = match expr {
            ast::Expr::Exists { subquery, negated: not } => {
                let plan = self.inner_query(subquery)?.plan;
                negated(self.call_plan(Form::Exists, plan, Vec::new())?, *not)
            }
            ast::Expr::Subquery(query) => {
                let plan = self.one_column(query)?.unordered()?;
                self.call_plan(Form::Scalar, plan, Vec::new())?
            }
            _ => return Err(Error::internal("the expression is no subquery")),
        };
        let is_listed = !matches!(self.level().clause, super::scope::Clause::Plain(_));
        if is_listed && !nodes::any_part(&value.expr, nodes::is_volatile_call) {
            self.level().subqueries.push((expr.clone(), value.clone()));
        }
        Ok(value)
    }

    fn inner_query(&mut self, query: &ast::Query) -> Result<Output> {
        if self.levels.len() > MAX_DEPTH {
            bail!(StatementTooComplex, "subqueries are nested more than {MAX_DEPTH} deep");
        }
        self.query(query)
    }

    fn one_column(&mut self, query: &ast::Query) -> Result<Output> {
        let output = self.inner_query(query)?;
        if output.fields.len() != 1 {
            bail!(SyntaxError, "subquery must return only one column");
        }
        Ok(output)
    }

    /// `ARRAY(query)`.
    pub(super) fn array_of_rows(&mut self, query: &ast::Query) -> Result<Typed> {
        let output = self.one_column(query)?;
        if matches!(output.fields[0].data_type, Type::Array(_)) {
            return Err(Error::unsupported("an array of more than one dimension"));
        }
        self.call_plan(Form::Array, output.into_plan()?, Vec::new())
    }

    /// The record of a query that has at most one row.
    pub(super) fn single_row(&mut self, query: &ast::Query) -> Result<Typed> {
        let output = self.inner_query(query)?;
        let row = self.record(output.fields.iter().map(|field| (field.name.clone(), field.typed())).collect())?;
        let plan = self.reproject(output, vec![("row".to_owned(), row)])?.unordered()?;
        self.call_plan(Form::Scalar, plan, Vec::new())
    }

    /// `left operator ANY (query)`, where `left` is a value or a row.
    pub(super) fn any_row(&mut self, left: &ast::Expr, operator: Operator, query: &ast::Query) -> Result<Typed> {
        let left = self.row_values(left)?;
        let output = self.inner_query(query)?;
        check_width(&output, left.len())?;
        let mut operands = Vec::new();
        let mut values = Vec::new();
        for (operand, field) in left.into_iter().zip(&output.fields) {
            let common = comparison_type([&operand, &field.typed()], operator)?;
            operands.push(self.compared_as(operand, &common, operator)?.expr);
            values.push((field.name.clone(), self.compared_as(field.typed(), &common, operator)?));
        }
        let plan = self.reproject(output, values)?.unordered()?;
        self.call_plan(Form::Any(operator), plan, operands)
    }

    fn call_plan(&mut self, form: Form, plan: LogicalPlan, operands: Vec<Expr>) -> Result<Typed> {
        let depth = self.levels.len() - 1;
        let is_own = |column: &Column| self.owners.get(column) == Some(&depth);
        let outer = outer_values(&plan, is_own)?;
        let name = self.fresh_name("subquery");
        let (expr, returns) = Subquery::call(form, name, plan, operands, outer, &self.run_context)?;
        Ok(Typed::new(expr, returns))
    }
}

/// Each outer column of a subquery, as the query round it has it: a column of its own, or one from further out.
pub(super) fn outer_values(plan: &LogicalPlan, is_own: impl Fn(&Column) -> bool) -> Result<Vec<(Column, Expr)>> {
    if super::cte::reads_work_table(plan) {
        bail!(InvalidRecursion, "a recursive reference to a query must not appear within a subquery");
    }
    let value = |(column, outer): (Column, Expr)| {
        let value = if is_own(&column) { Expr::Column(column.clone()) } else { outer };
        (column, value)
    };
    Ok(nodes::outer_references(plan).into_iter().map(value).collect())
}
