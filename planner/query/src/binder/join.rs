//! Joins: ON, USING and NATURAL, and those whose right side is LATERAL.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::Field as ArrowField;
use datafusion::common::{Column, JoinType};
use datafusion::logical_expr::{Expr, LogicalPlan, Operator, lit, when};
use stardb_syntax::ast::{self, JoinConstraint, JoinOperator};
use stardb_types::value::{Coercion, element_type};
use stardb_types::{Result, bail};

use super::from::Joined;
use super::scope::{Clause, Field, Item, Visibility, unqualified};
use super::select::last_name;
use super::subquery::outer_values;
use super::typed::{Typed, common_type_of};
use super::{Binder, refuse};
use crate::execution::nodes;
use crate::execution::subquery::{self, Form, Subquery};

/// The one column of a name on one side of USING.
fn using_field<'a>(items: &'a [Item], name: &str, side: &str) -> Result<&'a Field> {
    let named = || unqualified(items).filter(|field| field.name == name);
    let has_real = named().any(|field| field.visibility != Visibility::TimeCut);
    let mut found = named().filter(|field| !has_real || field.visibility != Visibility::TimeCut);
    match (found.next(), found.next()) {
        (None, _) => {
            bail!(UndefinedColumn, "column \"{name}\" specified in USING clause does not exist in {side} table")
        }
        (Some(field), None) => Ok(field),
        _ => bail!(AmbiguousColumn, "common column name \"{name}\" appears more than once in {side} table"),
    }
}

fn listed_names(items: &[Item]) -> impl Iterator<Item = &String> {
    unqualified(items).filter(|field| field.visibility == Visibility::Listed).map(|field| &field.name)
}

impl Binder<'_> {
    /// An item with the joins that follow it.
    pub(super) fn joins(&mut self, written: &ast::TableWithJoins) -> Result<Joined> {
        let ast::TableWithJoins { relation, joins } = written;
        let mut left = self.item_of(relation)?;
        for ast::Join { relation, global, join_operator } in joins {
            refuse(*global, "GLOBAL")?;
            let (kind, constraint) = match join_operator {
                JoinOperator::CrossJoin(none @ JoinConstraint::None) => (JoinType::Inner, none),
                JoinOperator::Join(on) | JoinOperator::Inner(on) => (JoinType::Inner, on),
                JoinOperator::Left(on) | JoinOperator::LeftOuter(on) => (JoinType::Left, on),
                JoinOperator::Right(on) | JoinOperator::RightOuter(on) => (JoinType::Right, on),
                JoinOperator::FullOuter(on) => (JoinType::Full, on),
                _ => bail!(SyntaxError, "syntax error at or near \"JOIN\""),
            };
            if *constraint == JoinConstraint::None && !matches!(join_operator, JoinOperator::CrossJoin(_)) {
                bail!(SyntaxError, "syntax error: a JOIN needs ON or USING");
            }
            let before = self.level().items.len();
            self.level().items.extend_from_slice(&left.items);
            let right = self.item_of(relation);
            self.level().items.truncate(before);
            left = self.join(left, right?, kind, constraint)?;
        }
        Ok(left)
    }

    pub(super) fn join(
        &mut self,
        mut left: Joined,
        mut right: Joined,
        kind: JoinType,
        constraint: &JoinConstraint,
    ) -> Result<Joined> {
        let is_taken = |name: &&String| left.items.iter().any(|item| item.name.as_ref() == Some(name));
        if let Some(name) = right.items.iter().filter_map(|item| item.name.as_ref()).find(is_taken) {
            bail!(DuplicateAlias, "table name \"{name}\" specified more than once");
        }
        let names: Vec<String> = match constraint {
            JoinConstraint::Using(names) => names.iter().map(last_name).collect::<Result<_>>()?,
            JoinConstraint::Natural => listed_names(&left.items)
                .filter(|name| listed_names(&right.items).any(|other| other == *name))
                .cloned()
                .collect(),
            JoinConstraint::On(_) | JoinConstraint::None => Vec::new(),
        };
        let mut pairs = Vec::new();
        for (position, name) in names.iter().enumerate() {
            pairs.push([
                using_field(&left.items, name, "left")?.clone(),
                using_field(&right.items, name, "right")?.clone(),
            ]);
            if names[..position].contains(name) {
                bail!(DuplicateColumn, "column name \"{name}\" appears more than once in USING clause");
            }
        }
        let condition = match constraint {
            JoinConstraint::On(condition) => {
                // The condition sees only the two sides, and not the items before them.
                let before =
                    std::mem::replace(&mut self.level().items, [left.items.clone(), right.items.clone()].concat());
                let clause = std::mem::replace(&mut self.level().clause, Clause::Plain("JOIN conditions"));
                let condition = self.condition(condition, "JOIN/ON");
                self.level().items = before;
                self.level().clause = clause;
                Some(condition?)
            }
            _ => {
                let equals =
                    pairs.iter().map(|[left, right]| Ok(self.compare(left.typed(), Operator::Eq, right.typed())?.expr));
                nodes::all_of(equals.collect::<Result<_>>()?)
            }
        };
        if matches!(kind, JoinType::Right | JoinType::Full) {
            self.add_presence(&mut left)?;
        }
        if matches!(kind, JoinType::Left | JoinType::Full) {
            self.add_presence(&mut right)?;
        }
        let is_lateral =
            nodes::outer_references(&right.plan).iter().any(|(column, _)| left.plan.schema().has_column(column));
        // The rows have the order of the side that drives the join, as in a nested loop.
        let order = match kind {
            JoinType::Inner | JoinType::Left if !left.order.is_empty() => [left.order, right.order.clone()].concat(),
            JoinType::Inner | JoinType::Right if !is_lateral && !right.order.is_empty() => {
                [right.order.clone(), left.order].concat()
            }
            _ => Vec::new(),
        };
        let plan = match kind {
            _ if !is_lateral => nodes::join(left.plan, right.plan, kind, condition)?,
            JoinType::Inner | JoinType::Left => {
                let rows = if right.plan.max_rows().is_some_and(|rows| rows <= 1) {
                    right.plan
                } else {
                    nodes::sort(right.plan, right.order)
                };
                self.lateral(left.plan, rows, kind == JoinType::Left, condition)?
            }
            _ => bail!(InvalidColumnReference, "the combining JOIN type must be INNER or LEFT for a LATERAL reference"),
        };
        let joined = Joined { plan, items: [left.items, right.items].concat(), order };
        if pairs.is_empty() { Ok(joined) } else { self.merged(joined, &pairs, kind) }
    }

    /// Gives the items of a side that an outer join may leave out a column which tells whether it has.
    fn add_presence(&mut self, side: &mut Joined) -> Result<()> {
        let mut items = side.items.iter_mut().filter(|item| item.presence.is_none() && !item.is_scalar).peekable();
        if items.peek().is_some() {
            let column = self.fresh_column("present");
            items.for_each(|item| item.presence = Some(column.clone()));
            side.plan = nodes::extend(side.plan.clone(), [nodes::named(lit(true), &column)])?;
        }
        Ok(())
    }

    /// Adds the item that has each pair of USING as one column, and then the other columns.
    fn merged(&mut self, mut joined: Joined, pairs: &[[Field; 2]], kind: JoinType) -> Result<Joined> {
        let mut fields = Vec::new();
        let mut computed = Vec::new();
        for [left, right] in pairs {
            [left, right].iter().for_each(|side| self.note_use(&side.column));
            let data_type = common_type_of(&[left.typed(), right.typed()], "JOIN/USING")?;
            let [first, second] = [left, right].map(|side| self.convert(side.typed(), &data_type, Coercion::Implicit));
            let value = match (kind, first?.expr, second?.expr) {
                (JoinType::Full, first, second) => when(first.clone().is_not_null(), first).otherwise(second)?,
                (JoinType::Right, _, second) => second,
                (JoinType::Inner, first, second @ Expr::Column(_)) if first.try_as_col().is_none() => second,
                (_, first, _) => first,
            };
            let column = value.try_as_col().cloned().unwrap_or_else(|| self.fresh_column(&left.name));
            computed.extend(value.try_as_col().is_none().then(|| nodes::named(value, &column)));
            fields.push(Field::new(&left.name, column, data_type));
        }
        let is_merged =
            |field: &&Field| pairs.iter().flatten().any(|side| side.column == field.column && side.name == field.name);
        fields.extend(unqualified(&joined.items).filter(|field| !is_merged(field)).cloned());
        joined.items.iter_mut().for_each(|item| item.is_merged = true);
        joined.items.push(Item { fields, ..Item::default() });
        joined.plan = nodes::extend(joined.plan, computed)?;
        Ok(joined)
    }

    /// Joins each row with the rows that the right side has for it. With `keeps_rows`, one that has none stays.
    fn lateral(
        &mut self,
        left: LogicalPlan,
        mut right: LogicalPlan,
        keeps_rows: bool,
        condition: Option<Expr>,
    ) -> Result<LogicalPlan> {
        let mut condition = condition.filter(|condition| *condition != lit(true));
        if let Some(condition) = condition.take_if(|_| keeps_rows) {
            let outer = left.schema().columns().into_iter().zip(left.schema().fields()).map(|(column, field)| {
                let field = Arc::new(ArrowField::new(&column.name, field.data_type().clone(), true));
                (column.clone(), Expr::OuterReferenceColumn(field, column))
            });
            right = nodes::filter(right, Some(nodes::substitute(condition, &outer.collect())?))?;
        }
        let name = self.fresh_name("lateral");
        let plan = if let Some(plan) = self.on_top_of(&left, &right, keeps_rows)? {
            plan
        } else if let Some(plan) = subquery::joins::lateral(&left, &right, keeps_rows, &name, self.context)? {
            plan
        } else {
            self.for_each_row(left, right, keeps_rows, name)?
        };
        nodes::filter(plan, condition)
    }

    fn for_each_row(
        &mut self,
        left: LogicalPlan,
        mut right: LogicalPlan,
        keeps_rows: bool,
        name: String,
    ) -> Result<LogicalPlan> {
        if right.schema().fields().is_empty() {
            right = nodes::extend(right, [nodes::named(lit(true), &self.fresh_column("row"))])?;
        }
        let columns = right.schema().columns();
        let outer = outer_values(&right, |column| left.schema().has_column(column))?;
        let (rows, returns) = Subquery::call(Form::Rows, name, right, Vec::new(), outer, &self.run_context)?;
        let row = self.fresh_column("row");
        let mut list = nodes::columns(&left);
        let values = self.fields_of(&Typed::column(row.clone(), element_type(&returns).clone()))?;
        list.extend(values.into_iter().zip(&columns).map(|((_, value), column)| nodes::named(value.expr, column)));
        nodes::project(nodes::unnest(nodes::extend(left, [nodes::named(rows, &row)])?, vec![row], keeps_rows)?, list)
    }

    /// A right side that reads no relation, such as a function, computed from the left side's rows directly.
    fn on_top_of(&mut self, left: &LogicalPlan, right: &LogicalPlan, keeps_rows: bool) -> Result<Option<LogicalPlan>> {
        let mut steps = Vec::new();
        let mut node = right;
        while !matches!(node, LogicalPlan::EmptyRelation(_)) {
            if !matches!(node, LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::Unnest(_)) {
                return Ok(None);
            }
            steps.push(node);
            node = node.inputs()[0];
        }
        let own: HashMap<Column, Expr> =
            left.schema().columns().into_iter().map(|column| (column.clone(), column.into())).collect();
        let mut plan = left.clone();
        // Once rows with NULLs have been added for a left join, this column tells the others from them.
        let mut is_present: Option<Expr> = None;
        for step in steps.into_iter().rev() {
            plan = match step {
                LogicalPlan::Projection(list) => {
                    let mut values = nodes::columns(left);
                    values.extend(is_present.clone());
                    for ((value, column), field) in
                        list.expr.iter().zip(list.schema.columns()).zip(list.schema.fields())
                    {
                        let mut value = nodes::substitute(value.clone().unalias(), &own)?;
                        if let Some(is_present) = is_present
                            .clone()
                            .filter(|_| !value.try_as_col().is_some_and(|own| list.input.schema().has_column(own)))
                        {
                            let null = datafusion::common::ScalarValue::try_from(field.data_type())?;
                            value = when(is_present.is_not_null(), value).otherwise(lit(null))?;
                        }
                        values.push(nodes::named(value, &column));
                    }
                    nodes::project(plan, values)?
                }
                LogicalPlan::Filter(filter) if !keeps_rows => {
                    nodes::filter(plan, Some(nodes::substitute(filter.predicate.clone(), &own)?))?
                }
                LogicalPlan::Unnest(unnest) if !keeps_rows => nodes::unnest(plan, unnest.exec_columns.clone(), false)?,
                LogicalPlan::Unnest(unnest)
                    if is_present.is_none() && unnest.input.schema().fields().len() == unnest.exec_columns.len() =>
                {
                    let mut arrays = unnest.exec_columns.clone();
                    let typed = nodes::numbered_columns(&unnest.input)?.into_iter().zip(&arrays);
                    let typed = typed.map(|(array, column)| Typed::column(column.clone(), array.data_type)).collect();
                    let numbers = self.fresh_column("ordinality");
                    plan = nodes::extend(plan, [nodes::named(self.ordinals(typed)?, &numbers)])?;
                    is_present = Some(numbers.clone().into());
                    arrays.push(numbers);
                    nodes::unnest(plan, arrays, true)?
                }
                _ => return Ok(None),
            };
        }
        Ok(Some(plan))
    }
}
