//! A whole query: its WITH, its body, and its ORDER BY and LIMIT. Also VALUES.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field as ArrowField};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{Cast, Expr, LogicalPlan, SortExpr, Values, lit};
use stardb_storage::Type;
use stardb_syntax::ast;
use stardb_types::value::Coercion;
use stardb_types::{Error, Result, bail};

use super::row_ids::names_ctid;
use super::scope::{Clause, Field, Item};
use super::select::Targets;
use super::typed::Typed;
use super::{Binder, names, refuse};
use crate::execution::{nodes, simplify};

/// The result of a query.
#[derive(Clone)]
pub(super) struct Output {
    /// It has the columns of `fields` and of `order`, and perhaps more. Its rows are not sorted yet.
    pub plan: LogicalPlan,
    pub fields: Vec<Field>,
    /// The order that its rows are to have for whatever reads them, where that can tell.
    pub order: Vec<SortExpr>,
}

impl Output {
    /// The plan of just the query's columns, with its rows in order.
    pub fn into_plan(self) -> Result<LogicalPlan> {
        Self { plan: nodes::sort(self.plan, self.order), fields: self.fields, order: Vec::new() }.unordered()
    }

    pub fn unordered(self) -> Result<LogicalPlan> {
        nodes::project(self.plan, self.fields.into_iter().map(|field| field.column.into()).collect())
    }
}

impl Binder<'_> {
    pub(super) fn query(&mut self, query: &ast::Query) -> Result<Output> {
        let ast::Query {
            with,
            body,
            order_by,
            limit_clause,
            fetch,
            locks,
            for_clause,
            settings,
            format_clause,
            pipe_operators,
        } = query;
        if !locks.is_empty() && self.context.is_continuous {
            return Err(Error::unsupported("FOR UPDATE or FOR SHARE in a continuous query"));
        }
        let had_row_ids = self.has_row_ids;
        self.has_row_ids |=
            !locks.is_empty() || self.levels.is_empty() && !self.context.is_continuous && names_ctid(query);
        refuse(for_clause.is_some(), "FOR")?;
        refuse(settings.is_some(), "SETTINGS")?;
        refuse(format_clause.is_some(), "FORMAT")?;
        refuse(!pipe_operators.is_empty(), "|>")?;
        let order = match order_by {
            None => &[][..],
            Some(ast::OrderBy { kind: ast::OrderByKind::Expressions(keys), interpolate: None }) => keys,
            Some(_) => bail!(SyntaxError, "syntax error in ORDER BY"),
        };
        let outer_ctes = self.ctes.len();
        if let Some(with) = with {
            self.define_ctes(with, Some(query))?;
        }
        let (output, locked) = match &**body {
            _ if locks.is_empty() => (self.ordered_body(body, order)?, Vec::new()),
            ast::SetExpr::Select(select) => self.select(select, order, locks)?,
            _ => return Err(Error::unsupported("FOR UPDATE or FOR SHARE after anything but a plain SELECT")),
        };
        let output = self.limited(output, limit_clause.as_ref(), fetch.as_ref(), order.len())?;
        let output = if locked.is_empty() { output } else { self.locking(output, &locked)? };
        self.has_row_ids = had_row_ids;
        self.ctes.truncate(outer_ctes);
        Ok(output)
    }

    pub(super) fn ordered_body(&mut self, body: &ast::SetExpr, order: &[ast::OrderByExpr]) -> Result<Output> {
        let output = match body {
            ast::SetExpr::Select(select) => return Ok(self.select(select, order, &[])?.0),
            // Parentheses alone change nothing.
            ast::SetExpr::Query(inner) if is_bare(inner) => return self.ordered_body(&inner.body, order),
            ast::SetExpr::Query(inner) => self.query(inner)?,
            ast::SetExpr::SetOperation { left, op, set_quantifier, right } => {
                self.set_operation(left, *op, *set_quantifier, right)?
            }
            ast::SetExpr::Values(values) => self.values(values)?,
            ast::SetExpr::Table(_) => bail!(SyntaxError, "syntax error at or near \"TABLE\""),
            ast::SetExpr::Insert(_) | ast::SetExpr::Update(_) | ast::SetExpr::Delete(_) | ast::SetExpr::Merge(_) => {
                return Err(Error::unsupported("INSERT, UPDATE or DELETE within a query"));
            }
        };
        if order.is_empty() {
            return Ok(output);
        }
        let item = Item { fields: output.fields.clone(), ..Item::default() };
        self.within(vec![item], Clause::Plain("ORDER BY"), |binder| {
            let mut targets =
                Targets::new(output.fields.iter().map(|field| (field.name.clone(), field.typed())).collect());
            let keys = binder.sort_targets(order, &mut targets)?;
            binder.sorted_projection(output.plan, targets, &keys, output.order)
        })
    }

    /// A result with other values for its columns.
    pub(super) fn reproject(&mut self, output: Output, values: Vec<(String, Typed)>) -> Result<Output> {
        self.sorted_projection(output.plan, Targets::new(values), &[], output.order)
    }

    /// A result as a client gets it, in which a `regclass` or the like is a name.
    pub(super) fn shown(&mut self, output: Output) -> Result<Output> {
        if output.fields.iter().all(|field| !self.shown_columns.contains_key(&field.column)) {
            return Ok(output);
        }
        let value = |field: &Field| match self.shown_columns.get(&field.column) {
            Some(function) => Ok((field.name.clone(), self.resolved(function, vec![field.typed()])?)),
            None => Ok((field.name.clone(), field.typed())),
        };
        let values = output.fields.iter().map(value).collect::<Result<_>>()?;
        self.reproject(output, values)
    }

    /// `keys` is how many of the output's sort keys are the query's own.
    fn limited(
        &mut self,
        mut output: Output,
        clause: Option<&ast::LimitClause>,
        fetch: Option<&ast::Fetch>,
        keys: usize,
    ) -> Result<Output> {
        let (limit, offset) = match clause {
            None => (None, None),
            Some(ast::LimitClause::LimitOffset { limit, offset, limit_by }) if limit_by.is_empty() => {
                (limit.as_ref(), offset.as_ref().map(|offset| &offset.value))
            }
            Some(_) => bail!(SyntaxError, "LIMIT #,# syntax is not supported"),
        };
        let skip = offset.map(|offset| self.row_count(offset, "OFFSET")).transpose()?;
        let mut count = limit.map(|limit| self.row_count(limit, "LIMIT")).transpose()?;
        if let Some(ast::Fetch { with_ties, percent, quantity }) = fetch {
            refuse(*percent, "PERCENT")?;
            refuse(count.is_some(), "FETCH")?;
            count = Some(quantity.as_ref().map_or(Ok(lit(1_i64)), |quantity| self.row_count(quantity, "LIMIT"))?);
            if *with_ties && keys == 0 {
                bail!(SyntaxError, "WITH TIES cannot be specified without ORDER BY clause");
            }
            if let Some(count) = count.take_if(|_| *with_ties) {
                let order = output.order.iter().take(keys).cloned().collect();
                let (ranked, rank) = self.numbered(output.plan, "rank", Vec::new(), order)?;
                let rank = Expr::Cast(Cast::new(Box::new(rank.into()), DataType::Int64));
                let is_any = count.clone().gt(lit(0_i64));
                output.plan =
                    nodes::filter(ranked, Some(is_any.and((rank - skip.clone().unwrap_or(lit(0_i64))).lt_eq(count))))?;
            }
        }
        if skip.is_some() || count.is_some() {
            output.plan = nodes::limit(nodes::sort(output.plan, output.order.clone()), skip, count);
        }
        Ok(output)
    }

    fn row_count(&mut self, expr: &ast::Expr, clause: &'static str) -> Result<Expr> {
        let count = self.within(Vec::new(), Clause::Plain(clause), |binder| binder.expr(expr))?;
        if count.data_type.as_ref().is_some_and(|given| !given.is_number()) {
            let message = format!("argument of {clause} must be type bigint, not type {}", count.settled_type().base());
            return Err(stardb_types::Code::DatatypeMismatch.error(message).at(|| names::start(expr)));
        }
        let count = self.convert(count, &Type::Int8, Coercion::Assignment)?;
        if matches!(count.expr, Expr::Literal(ScalarValue::Int64(Some(0..)), _)) {
            return Ok(count.expr);
        }
        let count = self.resolved(if clause == "LIMIT" { "limit of" } else { "offset of" }, vec![count])?.expr;
        let is_known = !nodes::any_part(&count, |part| {
            matches!(part, Expr::OuterReferenceColumn(..) | Expr::Placeholder(_))
                || crate::execution::subquery::Subquery::of(part).is_some()
        });
        Ok(if is_known { lit(simplify::evaluate(&count)?) } else { count })
    }

    fn values(&mut self, values: &ast::Values) -> Result<Output> {
        let ast::Values { explicit_row, value_keyword, rows } = values;
        refuse(*explicit_row, "ROW")?;
        refuse(*value_keyword, "VALUE")?;
        let width = rows.first().map_or(0, |row| row.len());
        refuse(width == 0, ")")?;
        let mut columns = vec![Vec::with_capacity(rows.len()); width];
        self.within(Vec::new(), Clause::Plain("VALUES"), |binder| {
            for row in rows {
                if row.len() != width {
                    bail!(SyntaxError, "VALUES lists must all be the same length");
                }
                for (cells, cell) in columns.iter_mut().zip(row.iter()) {
                    cells.push(binder.expr(cell)?);
                }
            }
            Ok(())
        })?;
        let mut fields = Vec::new();
        let mut cells = Vec::new();
        for (column, number) in columns.into_iter().zip(1..) {
            let name = format!("column{number}");
            let (column, data_type) = self.unified(column, "VALUES")?;
            fields.push(Field::new(&name, self.fresh_column(&name), data_type));
            cells.push(column);
        }
        Ok(Output { plan: self.rows_of(&fields, cells)?, fields, order: Vec::new() })
    }

    /// The plan of some rows, given the cells of each column.
    fn rows_of(&self, fields: &[Field], cells: Vec<Vec<Expr>>) -> Result<LogicalPlan> {
        let rows = cells.first().map_or(0, Vec::len);
        let is_correlated = cells.iter().flatten().any(Expr::contains_outer);
        let columns = cells.into_iter().zip(fields);
        if rows == 1 {
            let list = columns.map(|(mut cells, field)| nodes::named(cells.remove(0), &field.column));
            return nodes::project(nodes::one_row(), list.collect());
        }
        // As arrays, the rows of a LATERAL VALUES need no plan for each outer row.
        if is_correlated && fields.iter().all(|field| !matches!(field.data_type, Type::Array(_))) {
            let arrays = columns.map(|(cells, field)| {
                let cells = cells.into_iter().map(|cell| Typed::new(cell, field.data_type.clone()));
                Ok(nodes::named(self.resolved("array", cells.collect())?.expr, &field.column))
            });
            let arrays = nodes::project(nodes::one_row(), arrays.collect::<Result<_>>()?)?;
            return nodes::unnest(arrays, fields.iter().map(|field| field.column.clone()).collect(), false);
        }
        let mut values = vec![Vec::with_capacity(fields.len()); rows];
        for (cells, _) in columns {
            values.iter_mut().zip(cells).for_each(|(row, cell)| row.push(cell));
        }
        let fields = fields.iter().map(|field| ArrowField::new(&field.column.name, field.data_type.arrow(), true));
        let schema = Arc::new(DFSchema::from_unqualified_fields(fields.collect(), Default::default())?);
        Ok(LogicalPlan::Values(Values { schema, values }))
    }
}

/// Whether a query is a body and no more.
pub(super) fn is_bare(query: &ast::Query) -> bool {
    query.with.is_none()
        && query.order_by.is_none()
        && query.limit_clause.is_none()
        && query.fetch.is_none()
        && query.locks.is_empty()
}
