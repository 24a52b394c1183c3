//! Turns subqueries into joins, where [`Correlation`] can take them apart. The others run for each row.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, JoinType, NullEquality, ScalarValue, TableReference};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{
    Expr, ExprSchemable, FetchType, Join, LogicalPlan, Operator, SkipType, SubqueryAlias, binary_expr, lit, when,
};
use stardb_types::Result;

use super::correlation::{Correlation, Decorrelated, RowCount, overlap};
use super::{Form, Subquery};
use crate::PlanContext;
use crate::execution::nodes;

fn is_enabled(context: &PlanContext) -> bool {
    context.eval.settings.is_on("star.use_indexes")
}

pub(crate) fn rewrite(plan: LogicalPlan, context: &Arc<PlanContext>) -> Result<LogicalPlan> {
    if !is_enabled(context) {
        return Ok(plan);
    }
    // From the top, so that the subqueries of a plan that has become a join's input have their turn.
    let rewritten = plan.transform_down(|node| {
        let is_host = matches!(node, LogicalPlan::Filter(_) | LogicalPlan::Projection(_) | LogicalPlan::Aggregate(_));
        if !is_host || !super::is_in(&node) {
            return Ok(Transformed::no(node));
        }
        Ok(Transformed::yes(rewrite_node(node, context)?))
    });
    Ok(rewritten?.data)
}

fn rewrite_node(node: LogicalPlan, context: &PlanContext) -> Result<LogicalPlan> {
    let mut host = Host { input: node.inputs()[0].clone(), joined: HashMap::new(), context };
    match node {
        LogicalPlan::Filter(filter) => {
            let columns = nodes::columns(&host.input);
            let (with_subqueries, plain): (Vec<_>, Vec<_>) = split_conjunction_owned(filter.predicate.clone())
                .into_iter()
                .partition(|condition| nodes::any_part(condition, |part| Subquery::of(part).is_some()));
            host.input = nodes::filter(host.input, nodes::all_of(plain))?;
            let mut rest = Vec::new();
            for condition in with_subqueries {
                if !host.keep_matching(&condition)? {
                    rest.push(host.replace_in(condition)?);
                }
            }
            if host.joined.is_empty() {
                return Ok(LogicalPlan::Filter(filter));
            }
            nodes::project(nodes::filter(host.input, nodes::all_of(rest))?, columns)
        }
        LogicalPlan::Projection(list) => {
            let list = host.replace_in_all(list.expr)?;
            nodes::project(host.input, list)
        }
        LogicalPlan::Aggregate(aggregate) => {
            let keys = host.replace_in_all(aggregate.group_expr)?;
            let functions = host.replace_in_all(aggregate.aggr_expr)?;
            nodes::aggregate(host.input, keys, functions)
        }
        other => Ok(other),
    }
}

/// The input of a node with subqueries, as they are joined to it.
struct Host<'a> {
    input: LogicalPlan,
    /// The value of each subquery that has been joined.
    joined: HashMap<Expr, Expr>,
    context: &'a PlanContext,
}

/// A subquery that has been taken apart for one call.
struct Call<'a> {
    subquery: &'a Subquery,
    correlation: Correlation<'a>,
    parts: Decorrelated,
    operands: &'a [Expr],
    /// The subquery's own select list.
    list: Vec<Expr>,
    /// What its outer columns are in the host.
    outer: HashMap<Column, Expr>,
}

/// A plan without the nodes on top that do not change whether it has a row.
fn for_existence(plan: &LogicalPlan) -> &LogicalPlan {
    match plan {
        LogicalPlan::Projection(list) => for_existence(&list.input),
        LogicalPlan::Sort(sort) => for_existence(&sort.input),
        LogicalPlan::Limit(limit)
            if let (Ok(SkipType::Literal(0)), Ok(FetchType::Literal(Some(1..)))) =
                (limit.get_skip_type(), limit.get_fetch_type()) =>
        {
            for_existence(&limit.input)
        }
        other => other,
    }
}

impl<'a> Host<'a> {
    fn take_apart<'b>(&self, expr: &'b Expr) -> Result<Option<Call<'b>>>
    where
        'a: 'b,
    {
        let Some((subquery, arguments)) = Subquery::of(expr).filter(|(subquery, _)| !subquery.is_volatile) else {
            return Ok(None);
        };
        if arguments.iter().any(Expr::is_volatile) {
            return Ok(None);
        }
        let (operands, values) = arguments.split_at(arguments.len() - subquery.columns.len());
        let correlation = Correlation { outer: &subquery.columns, name: &subquery.name, context: self.context };
        let plan = if subquery.form == Form::Exists { for_existence(&subquery.plan) } else { &subquery.plan };
        let Some(parts) = correlation.take_apart(plan)?.filter(|parts| !overlap(&self.input, &parts.inner)) else {
            return Ok(None);
        };
        let list = if subquery.form == Form::Exists { Vec::new() } else { nodes::columns(plan) };
        let list = list.into_iter().map(|column| parts.resolve(column)).collect::<Result<_>>()?;
        let outer = subquery.columns.iter().cloned().zip(values.iter().cloned()).collect();
        Ok(Some(Call { subquery, correlation, parts, operands, list, outer }))
    }

    /// Applies a condition of WHERE as a semi or anti join, if it is one.
    fn keep_matching(&mut self, condition: &Expr) -> Result<bool> {
        let (expr, is_negated) =
            if let Expr::Not(operand) = condition { (&**operand, true) } else { (condition, false) };
        let Some(call) = self.take_apart(expr)?.filter(|call| !matches!(call.parts.count, RowCount::One(_))) else {
            return Ok(false);
        };
        let is_correlated = !call.subquery.columns.is_empty();
        let mut conditions = call.parts.conditions;
        let pairs = || call.operands.iter().cloned().zip(call.list.iter().cloned());
        let kind = if is_negated { JoinType::LeftAnti } else { JoinType::LeftSemi };
        match call.subquery.form {
            Form::Exists => {}
            Form::Any(operator) if operator != Operator::Eq && call.operands.len() > 1 => return Ok(false),
            // One search among the sorted rows is quicker than a join without a key.
            Form::Any(operator)
                if !is_correlated && !self.context.is_continuous && (is_negated || operator != Operator::Eq) =>
            {
                return Ok(false);
            }
            Form::Any(Operator::Eq) if is_negated && !is_correlated && call.operands.len() == 1 => {
                let nulls = NullEquality::NullEqualsNothing;
                let join = nodes::join_on(self.input.clone(), call.parts.inner, kind, pairs().collect(), None, nulls)?;
                self.input = LogicalPlan::Join(Join { null_aware: true, ..join });
                self.joined.insert(condition.clone(), lit(true));
                return Ok(true);
            }
            Form::Any(operator) => {
                let tests = pairs().map(|(operand, value)| binary_expr(operand, operator, value));
                // NOT IN also drops a row for which the comparison is NULL.
                conditions.extend(tests.map(|test| if is_negated { test.is_not_false() } else { test }));
            }
            Form::Scalar | Form::Array | Form::Rows => return Ok(false),
        }
        let on = nodes::all_of(conditions).map(|on| nodes::substitute(on, &call.outer)).transpose()?;
        self.input = nodes::join(self.input.clone(), call.parts.inner, kind, on)?;
        self.joined.insert(condition.clone(), lit(true));
        Ok(true)
    }

    fn replace_in_all(&mut self, exprs: Vec<Expr>) -> Result<Vec<Expr>> {
        exprs.into_iter().map(|expr| self.replace_in(expr)).collect()
    }

    /// An expression with the subqueries that can be joins replaced by their columns.
    fn replace_in(&mut self, expr: Expr) -> Result<Expr> {
        let replaced = expr.transform_up(|part| {
            if Subquery::of(&part).is_none() {
                return Ok(Transformed::no(part));
            }
            let value = match self.joined.get(&part) {
                Some(value) => Some(value.clone()),
                None => self.join_for_value(&part)?,
            };
            let Some(value) = value else { return Ok(Transformed::no(part)) };
            self.joined.insert(part, value.clone());
            Ok(Transformed::yes(value))
        });
        Ok(replaced?.data)
    }

    fn join_for_value(&mut self, expr: &Expr) -> Result<Option<Expr>> {
        let Some(Call { subquery, correlation, mut parts, mut list, outer, .. }) = self.take_apart(expr)? else {
            return Ok(None);
        };
        // A snapshot query has already run such a subquery, and it has failed.
        if subquery.columns.is_empty() && !self.context.is_continuous {
            return Ok(None);
        }
        let null = || Result::<_>::Ok(lit(ScalarValue::try_from(subquery.returns.arrow())?));
        let value = match (subquery.form, &parts.count, list.pop()) {
            (Form::Exists, RowCount::One(having), _) => nodes::all_of(having.clone()).map_or(lit(true), Expr::is_true),
            // A copy of the call has been joined already, under the same name.
            (Form::Exists, ..)
                if self
                    .input
                    .schema()
                    .has_column(&Column::new(Some(TableReference::bare(correlation.name)), "mark")) =>
            {
                return Ok(None);
            }
            (Form::Exists, ..) => return self.mark(parts, &correlation, &outer).map(Some),
            (Form::Scalar, RowCount::One(having), Some(value)) => match nodes::all_of(having.clone()) {
                Some(having) => when(having, value).otherwise(null()?)?,
                None => value,
            },
            (Form::Scalar, RowCount::AtMostOne, Some(value)) => {
                let mut values = [value];
                null_unless_matched(&mut parts, &mut values, &correlation)?;
                let [value] = values;
                value
            }
            (Form::Scalar, RowCount::Any, Some(value)) if !self.context.is_continuous => {
                let Some((single, value)) = correlation.single_row(parts, value)? else { return Ok(None) };
                parts = single;
                value
            }
            _ => return Ok(None),
        };
        let on = nodes::all_of(parts.conditions).map(|on| nodes::substitute(on, &outer)).transpose()?;
        self.input = nodes::join(self.input.clone(), parts.inner, JoinType::Left, on)?;
        nodes::substitute(value, &outer).map(Some)
    }

    /// Adds a column that says whether a row has a match.
    fn mark(&mut self, parts: Decorrelated, correlation: &Correlation, outer: &HashMap<Column, Expr>) -> Result<Expr> {
        // DataFusion names the mark after the qualifier of the join's right side, which must so have one of its own.
        let alias = TableReference::bare(correlation.name);
        let on = nodes::all_of(parts.conditions).unwrap_or_else(|| lit(true));
        let mut list = Vec::new();
        let mut values = outer.clone();
        for (position, column) in on.column_refs().into_iter().enumerate() {
            let renamed = correlation.column(position);
            list.push(nodes::named(column.clone().into(), &renamed));
            values.insert(column.clone(), Column::new(Some(alias.clone()), renamed.name).into());
        }
        if list.is_empty() {
            list.push(nodes::named(lit(true), &correlation.column("row")));
        }
        let right = SubqueryAlias::try_new(Arc::new(nodes::project(parts.inner, list)?), alias.clone())?;
        let on = Some(nodes::substitute(on, &values)?);
        self.input = nodes::join(self.input.clone(), LogicalPlan::SubqueryAlias(right), JoinType::LeftMark, on)?;
        Ok(Column::new(Some(alias), "mark").into())
    }
}

/// Makes some values that are computed after a left join NULL for the rows that match nothing.
fn null_unless_matched(parts: &mut Decorrelated, values: &mut [Expr], correlation: &Correlation) -> Result<()> {
    let matched = correlation.column("matched");
    let mut computed = values.iter_mut().filter(|value| !matches!(value, Expr::Column(_))).peekable();
    if computed.peek().is_some() {
        parts.inner = nodes::extend(parts.inner.clone(), [nodes::named(lit(true), &matched)])?;
    }
    for value in computed {
        let null = ScalarValue::try_from(value.get_type(parts.inner.schema())?)?;
        *value = when(matched.clone().into(), std::mem::take(value)).otherwise(lit(null))?;
    }
    Ok(())
}

/// A LATERAL join as a plain one, if its right side can be taken apart. `right` has the join's condition as a filter.
pub(crate) fn lateral(
    left: &LogicalPlan,
    right: &LogicalPlan,
    keeps_rows: bool,
    name: &str,
    context: &PlanContext,
) -> Result<Option<LogicalPlan>> {
    if !is_enabled(context) || nodes::is_volatile(right) {
        return Ok(None);
    }
    let outer = left.schema().columns();
    let correlation = Correlation { outer: &outer, name, context };
    let Some(mut parts) = correlation.take_apart(right)?.filter(|parts| !overlap(left, &parts.inner)) else {
        return Ok(None);
    };
    let own = outer.iter().map(|column| (column.clone(), column.clone().into())).collect();
    let values = nodes::columns(right).into_iter().map(|column| parts.resolve(column));
    let mut values = values.collect::<Result<Vec<_>>>()?;
    let having = if let RowCount::One(having) = &parts.count { nodes::all_of(having.clone()) } else { None };
    let has_one_row = matches!(parts.count, RowCount::One(_));
    if keeps_rows && let Some(having) = &having {
        for (value, field) in values.iter_mut().zip(right.schema().fields()) {
            let null = lit(ScalarValue::try_from(field.data_type())?);
            *value = when(having.clone(), std::mem::take(value)).otherwise(null)?;
        }
    } else if keeps_rows && !has_one_row {
        null_unless_matched(&mut parts, &mut values, &correlation)?;
    }
    let resolved = |expr: Option<Expr>| expr.map(|expr| nodes::substitute(expr, &own)).transpose();
    let kind = if keeps_rows || has_one_row { JoinType::Left } else { JoinType::Inner };
    let joined = nodes::join(left.clone(), parts.inner, kind, resolved(nodes::all_of(parts.conditions))?)?;
    let joined = nodes::filter(joined, resolved(having.filter(|_| !keeps_rows))?)?;
    let mut list = nodes::columns(left);
    for (value, column) in values.into_iter().zip(right.schema().columns()) {
        list.push(nodes::named(nodes::substitute(value, &own)?, &column));
    }
    nodes::project(joined, list).map(Some)
}
