//! Takes a correlated subquery apart into a plan that needs no outer column, and the conditions that join it.
//!
//! Only shapes that are known to be right are taken apart: filters, select lists and inner joins, under at most an
//! aggregate or a `LIMIT 1` whose rows are matched to the outer ones by equalities.

use std::collections::HashMap;

use datafusion::common::{Column, JoinType, ScalarValue};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Expr, ExprSchemable, FetchType, Limit, LogicalPlan, Operator, SkipType, lit, when,
};
use stardb_functions::function::Argument;
use stardb_storage::Type;
use stardb_types::Result;

use crate::PlanContext;
use crate::execution::nodes;

/// The rows of a subquery for one outer row are those of `inner` that meet `conditions`.
pub(super) struct Decorrelated {
    pub inner: LogicalPlan,
    pub conditions: Vec<Expr>,
    /// The subquery's columns that are not `inner`'s own, in terms of those and of the outer ones.
    values: HashMap<Column, Expr>,
    pub count: RowCount,
}

#[derive(PartialEq)]
pub(super) enum RowCount {
    Any,
    AtMostOne,
    /// An aggregate without GROUP BY has a row even if none of `inner` matches. Its values allow for the NULLs of a left
    /// join, and these are the conditions of its HAVING.
    One(Vec<Expr>),
}

pub(super) struct Correlation<'a> {
    /// The outer columns that the subquery is being joined with.
    pub outer: &'a [Column],
    /// Starts the names of the columns that are added.
    pub name: &'a str,
    pub context: &'a PlanContext,
}

impl Decorrelated {
    /// An expression over the subquery's columns as one over `inner` and the outer columns.
    pub fn resolve(&self, expr: Expr) -> Result<Expr> {
        nodes::substitute(expr.unalias(), &self.values)
    }

    fn of(inner: LogicalPlan, conditions: Vec<Expr>, count: RowCount) -> Self {
        Self { inner, conditions, values: HashMap::new(), count }
    }
}

impl Correlation<'_> {
    pub fn is_outer(&self, expr: &Expr) -> bool {
        matches!(expr, Expr::OuterReferenceColumn(_, column) if self.outer.contains(column))
    }

    fn is_in(&self, expr: &Expr) -> bool {
        nodes::any_part(expr, |part| self.is_outer(part))
    }

    fn is_in_plan(&self, plan: &LogicalPlan) -> bool {
        let mut found = false;
        nodes::for_each_expression(plan, |part| found |= self.is_outer(part));
        found
    }

    pub fn column(&self, role: impl std::fmt::Display) -> Column {
        Column::new_unqualified(format!("{}.{role}", self.name))
    }

    pub fn take_apart(&self, plan: &LogicalPlan) -> Result<Option<Decorrelated>> {
        if !self.is_in_plan(plan) {
            let count = if plan.max_rows().is_some_and(|rows| rows <= 1) { RowCount::AtMostOne } else { RowCount::Any };
            return Ok(Some(Decorrelated::of(plan.clone(), Vec::new(), count)));
        }
        match plan {
            LogicalPlan::Projection(list) => {
                let Some(mut input) = self.take_apart(&list.input)? else { return Ok(None) };
                let values = list.expr.iter().map(|expr| input.resolve(expr.clone()));
                let values: Vec<_> = values.collect::<Result<_>>()?;
                // Each use of a column repeats its expression, which could double the plan at each level.
                if values.iter().any(nodes::is_large) {
                    return Ok(None);
                }
                input.values = list.schema.columns().into_iter().zip(values).collect();
                Ok(Some(input))
            }
            LogicalPlan::Filter(filter) => {
                let input = self.take_apart(&filter.input)?;
                input.map(|input| self.filtered(input, &filter.predicate)).transpose()
            }
            LogicalPlan::Join(join) if join.join_type == JoinType::Inner && join.on.is_empty() => {
                let (Some(left), Some(right)) = (self.take_rows(&join.left)?, self.take_rows(&join.right)?) else {
                    return Ok(None);
                };
                if overlap(&left.inner, &right.inner) {
                    return Ok(None);
                }
                let both = Decorrelated {
                    inner: nodes::join(left.inner, right.inner, JoinType::Inner, None)?,
                    conditions: [left.conditions, right.conditions].concat(),
                    values: left.values.into_iter().chain(right.values).collect(),
                    count: RowCount::Any,
                };
                self.filtered(both, join.filter.as_ref().unwrap_or(&lit(true))).map(Some)
            }
            LogicalPlan::Aggregate(aggregate) => self.grouped(aggregate),
            LogicalPlan::Limit(limit) if !self.context.is_continuous => self.first_row(limit),
            _ => Ok(None),
        }
    }

    /// The same, unless the plan has a row where `inner` has none.
    fn take_rows(&self, plan: &LogicalPlan) -> Result<Option<Decorrelated>> {
        Ok(self.take_apart(plan)?.filter(|parts| !matches!(parts.count, RowCount::One(_))))
    }

    fn filtered(&self, mut input: Decorrelated, condition: &Expr) -> Result<Decorrelated> {
        let condition = input.resolve(condition.clone())?;
        if let RowCount::One(having) = &mut input.count {
            having.push(condition);
            return Ok(input);
        }
        let (joining, own): (Vec<_>, Vec<_>) =
            split_conjunction_owned(condition).into_iter().partition(|part| self.is_in(part));
        input.conditions.extend(joining);
        input.inner = nodes::filter(input.inner, nodes::all_of(own))?;
        Ok(input)
    }

    /// Groups `inner` by its side of each condition, if all are equalities of an inner and an outer value. The other
    /// keys and the aggregates must have no outer column.
    fn group(&self, input: Decorrelated, mut keys: Vec<Expr>, functions: Vec<Expr>) -> Result<Option<Decorrelated>> {
        if keys.iter().chain(&functions).any(|expr| self.is_in(expr)) {
            return Ok(None);
        }
        let count = if keys.is_empty() { RowCount::AtMostOne } else { RowCount::Any };
        // An aggregate above another must not reuse its names.
        let first = input.inner.schema().fields().iter().filter(|field| field.name().starts_with(self.name)).count();
        let mut conditions = Vec::new();
        for condition in input.conditions {
            if !condition.any_column_refs() {
                conditions.push(condition);
                continue;
            }
            let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = condition else { return Ok(None) };
            let (inner, outer) = if self.is_in(&left) { (*right, *left) } else { (*left, *right) };
            if self.is_in(&inner) || outer.any_column_refs() {
                return Ok(None);
            }
            let key = self.column(format_args!("key{}", first + keys.len()));
            keys.push(nodes::named(inner, &key));
            conditions.push(outer.eq(key.into()));
        }
        // Without any key there would be a row for no input.
        if keys.is_empty() {
            return Ok(None);
        }
        Ok(Some(Decorrelated::of(nodes::aggregate(input.inner, keys, functions)?, conditions, count)))
    }

    fn grouped(&self, aggregate: &Aggregate) -> Result<Option<Decorrelated>> {
        let Some(input) = self.take_rows(&aggregate.input)? else { return Ok(None) };
        let columns = aggregate.schema.columns();
        let all = aggregate.group_expr.iter().chain(&aggregate.aggr_expr).zip(&columns);
        let all = all.map(|(expr, column)| Ok(nodes::named(input.resolve(expr.clone())?, column)));
        let mut keys = all.collect::<Result<Vec<_>>>()?;
        let functions = keys.split_off(aggregate.group_expr.len());
        let Some(mut grouped) = self.group(input, keys, functions)? else { return Ok(None) };
        if aggregate.group_expr.is_empty() {
            // A key is never NULL in a row that an equality has matched.
            let is_matched = Expr::Column(grouped.inner.schema().columns().swap_remove(0)).is_not_null();
            for (function, column) in aggregate.aggr_expr.iter().zip(columns) {
                let Expr::AggregateFunction(call) = function.clone().unalias() else { return Ok(None) };
                let empty = call.func.default_value(&function.get_type(aggregate.input.schema())?)?;
                if !empty.is_null() {
                    let value = when(is_matched.clone(), column.clone().into()).otherwise(lit(empty))?;
                    grouped.values.insert(column, value);
                }
            }
            grouped.count = RowCount::One(Vec::new());
        }
        Ok(Some(grouped))
    }

    /// `ORDER BY ... LIMIT 1` is the first value of each column in each group.
    fn first_row(&self, limit: &Limit) -> Result<Option<Decorrelated>> {
        let (Ok(SkipType::Literal(0)), Ok(FetchType::Literal(Some(1)))) =
            (limit.get_skip_type(), limit.get_fetch_type())
        else {
            return Ok(None);
        };
        let (input, order) = match &*limit.input {
            LogicalPlan::Sort(sort) => (&*sort.input, sort.expr.as_slice()),
            other => (other, &[][..]),
        };
        let Some(parts) = self.take_rows(input)? else { return Ok(None) };
        let order = order.iter().map(|key| Ok(key.with_expr(parts.resolve(key.expr.clone())?)));
        let order = order.collect::<Result<Vec<_>>>()?;
        let mut functions = Vec::new();
        for column in input.schema().columns() {
            let value = parts.resolve(column.clone().into())?;
            // It would be computed for the rows of all groups, and might fail for one that no outer row has.
            if !matches!(value, Expr::Column(_) | Expr::Literal(..)) {
                return Ok(None);
            }
            functions.push(nodes::named(nodes::first_value(value, order.clone()), &column));
        }
        self.group(parts, Vec::new(), functions)
    }

    /// Gives a scalar subquery at most one row for each outer one, and a value that fails where it had more.
    pub fn single_row(&self, parts: Decorrelated, value: Expr) -> Result<Option<(Decorrelated, Expr)>> {
        let rows = self.column("rows");
        let mut functions = vec![nodes::named(nodes::count_rows(), &rows)];
        let mut firsts = HashMap::new();
        for (position, column) in value.column_refs().into_iter().enumerate() {
            let first = self.column(format_args!("value{position}"));
            functions.push(nodes::named(nodes::first_value(column.clone().into(), Vec::new()), &first));
            firsts.insert(column.clone(), first.into());
        }
        let null = ScalarValue::try_from(value.get_type(parts.inner.schema())?)?;
        let Some(grouped) = self.group(parts, Vec::new(), functions)? else { return Ok(None) };
        let count = [Argument { data_type: Some(Type::Int8), integer: None }];
        let check =
            crate::catalog::function_registry().resolve(stardb_functions::scalar::record::IS_ONE_ROW, &count)?;
        let is_one = check.on(vec![rows.into()], &self.context.eval);
        Ok(Some((grouped, when(is_one, nodes::substitute(value, &firsts)?).otherwise(lit(null))?)))
    }
}

/// Whether two plans have a column in common, as two uses of a correlated WITH query do.
pub(super) fn overlap(left: &LogicalPlan, right: &LogicalPlan) -> bool {
    left.schema().join(right.schema()).is_err()
}
