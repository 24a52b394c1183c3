//! UNION, INTERSECT and EXCEPT with PostgreSQL's types and, for ALL, its counts.

use datafusion::common::{JoinType, NullEquality};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, lit};
use stardb_syntax::ast::{SetExpr, SetOperator, SetQuantifier};
use stardb_types::value::Coercion;
use stardb_types::{Result, bail};

use super::compare::has_spellings;
use super::query::Output;
use super::scope::Field;
use super::typed::common_type_of;
use super::{Binder, refuse};
use crate::execution::nodes;

/// A UNION ALL of queries that have at most so many rows gives them one query after the other, as PostgreSQL does.
const FEW_ROWS: usize = 1000;

pub(super) fn is_all(quantifier: SetQuantifier) -> Result<bool> {
    refuse(!matches!(quantifier, SetQuantifier::All | SetQuantifier::Distinct | SetQuantifier::None), "BY")?;
    Ok(quantifier == SetQuantifier::All)
}

impl Binder<'_> {
    pub(super) fn set_operation(
        &mut self,
        left: &SetExpr,
        operator: SetOperator,
        quantifier: SetQuantifier,
        right: &SetExpr,
    ) -> Result<Output> {
        refuse(operator == SetOperator::Minus, "MINUS")?;
        let is_all = is_all(quantifier)?;
        let mut written = vec![right];
        let mut first = left;
        // A chain of UNIONs of one kind is one node.
        while let SetExpr::SetOperation { left, op: SetOperator::Union, set_quantifier, right } = first
            && operator == SetOperator::Union
            && *set_quantifier == quantifier
        {
            written.push(right);
            first = left;
        }
        let branches =
            [first].into_iter().chain(written.into_iter().rev()).map(|branch| self.ordered_body(branch, &[]));
        let branches = branches.collect::<Result<Vec<_>>>()?;
        let fields = self.common_fields(&branches, operator)?;
        let is_small = |branch: &Output| branch.plan.max_rows().is_some_and(|rows| rows <= FEW_ROWS);
        let keeps_order = branches.iter().all(is_small) || branches.iter().any(|branch| !branch.order.is_empty());
        if operator == SetOperator::Union && is_all && keeps_order {
            return self.concatenated(branches, fields);
        }
        let plans = branches.into_iter().map(|branch| self.conformed(branch, &fields, Vec::new()));
        let mut plans = plans.collect::<Result<Vec<_>>>()?;
        let plan = match operator {
            SetOperator::Union if is_all => nodes::union_all(plans)?,
            SetOperator::Union => self.distinct_rows(nodes::union_all(plans)?, &fields)?,
            _ => {
                let right = plans.remove(1);
                let left = if is_all { plans.remove(0) } else { self.distinct_rows(plans.remove(0), &fields)? };
                let kind = if operator == SetOperator::Intersect { JoinType::LeftSemi } else { JoinType::LeftAnti };
                let (left, left_keys) = self.keyed(left, &fields, is_all, true)?;
                let (right, right_keys) = self.keyed(right, &fields, is_all, false)?;
                let keys = left_keys.into_iter().zip(right_keys).collect();
                LogicalPlan::Join(nodes::join_on(left, right, kind, keys, None, NullEquality::NullEqualsNull)?)
            }
        };
        Ok(Output { plan, fields, order: Vec::new() })
    }

    /// The columns of a set operation, in the types that its branches have in common.
    pub(super) fn common_fields(&mut self, branches: &[Output], operator: SetOperator) -> Result<Vec<Field>> {
        if branches.iter().any(|branch| branch.fields.len() != branches[0].fields.len()) {
            bail!(SyntaxError, "each {operator} query must have the same number of columns");
        }
        let field = |(position, first): (usize, &Field)| {
            let values: Vec<_> = branches.iter().map(|branch| branch.fields[position].value()).collect();
            let data_type = common_type_of(&values, &operator.to_string())?;
            let column = self.fresh_column(&first.name);
            let shown_by = self.shown_columns.get(&first.column).copied();
            self.shown_columns.extend(shown_by.map(|function| (column.clone(), function)));
            Ok(Field::new(&first.name, column, data_type))
        };
        branches[0].fields.iter().enumerate().map(field).collect()
    }

    /// A branch with the operation's columns, and then some more.
    pub(super) fn conformed(&self, branch: Output, fields: &[Field], more: Vec<Expr>) -> Result<LogicalPlan> {
        let values = branch.fields.iter().zip(fields).map(|(own, field)| {
            Ok(nodes::named(self.convert(own.value(), &field.data_type, Coercion::Implicit)?.expr, &field.column))
        });
        nodes::project(branch.plan, values.chain(more.into_iter().map(Ok)).collect::<Result<_>>()?)
    }

    /// A UNION ALL that is ordered by the number of the branch, and then by the keys of each, which are NULL in the others.
    fn concatenated(&mut self, branches: Vec<Output>, fields: Vec<Field>) -> Result<Output> {
        let number = self.fresh_column("branch");
        let mut order = vec![Expr::from(number.clone()).sort(true, false)];
        let mut keys = Vec::new();
        for (owner, branch) in branches.iter().enumerate() {
            for key in &branch.order {
                let column = self.fresh_column("key");
                let null = datafusion::common::ScalarValue::try_from(key.expr.get_type(branch.plan.schema())?)?;
                order.push(key.with_expr(column.clone().into()));
                keys.push((owner, key.expr.clone(), lit(null), column));
            }
        }
        let plans = branches.into_iter().enumerate().map(|(position, branch)| {
            let keys = keys.iter().map(|(owner, key, null, column)| {
                nodes::named(if *owner == position { key } else { null }.clone(), column)
            });
            self.conformed(
                branch,
                &fields,
                [nodes::named(lit(position as i32), &number)].into_iter().chain(keys).collect(),
            )
        });
        Ok(Output { plan: nodes::union_all(plans.collect::<Result<_>>()?)?, fields, order })
    }

    /// A side of INTERSECT or EXCEPT, and the keys that it is matched by. Numbering the copies of each row makes a bag a set.
    fn keyed(
        &mut self,
        plan: LogicalPlan,
        fields: &[Field],
        is_bag: bool,
        is_kept: bool,
    ) -> Result<(LogicalPlan, Vec<Expr>)> {
        let mut list = Vec::new();
        let mut keys = Vec::new();
        for field in fields {
            let key = self.equatable(field.typed())?.expr;
            let is_own_key = is_kept && !has_spellings(&field.data_type);
            let column = if is_own_key { field.column.clone() } else { self.fresh_column("key") };
            list.extend((is_kept && !is_own_key).then(|| field.column.clone().into()));
            list.push(nodes::named(key, &column));
            keys.push(Expr::from(column));
        }
        if keys.is_empty() {
            let column = self.fresh_column("key");
            list.push(nodes::named(lit(true), &column));
            keys.push(column.into());
        }
        let mut plan = nodes::project(plan, list)?;
        if is_bag {
            let (numbered, copy) = self.numbered(plan, "row_number", keys.clone(), Vec::new())?;
            plan = numbered;
            keys.push(copy.into());
        }
        Ok((plan, keys))
    }
}
