//! GROUP BY with its grouping sets, and DISTINCT.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::functions_aggregate::min_max::min_udaf;
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use stardb_storage::Type;
use stardb_syntax::{ast, function_name};
use stardb_types::value::Coercion;
use stardb_types::{Code, Error, Result, bail};

use super::compare::{check_comparable, has_spellings};
use super::expr::unnested;
use super::scope::{Computed, Field, has};
use super::select::Targets;
use super::typed::{Typed, null_of};
use super::{Binder, refuse};
use crate::execution::nodes;

const MAX_SETS: usize = 4096;

/// The keys of a grouping set, by their positions among the targets.
type Set = BTreeSet<usize>;

/// A key, and the column that has it after grouping.
type Key = (Typed, Column);

fn too_many_sets() -> Error {
    Code::StatementTooComplex.error(format_args!("too many grouping sets present (maximum {MAX_SETS})"))
}

/// Each set of one list with each of another.
fn product(left: &[Set], right: &[Set]) -> Result<Vec<Set>> {
    if left.len() * right.len() > MAX_SETS {
        return Err(too_many_sets());
    }
    Ok(left.iter().flat_map(|left| right.iter().map(move |right| left | right)).collect())
}

impl Binder<'_> {
    /// The grouping sets of a GROUP BY, of which a plain one has one.
    pub(super) fn grouping_sets(
        &mut self,
        clause: &ast::GroupByExpr,
        targets: &mut Targets,
    ) -> Result<Option<Vec<Set>>> {
        let ast::GroupByExpr::Expressions(elements, modifiers) = clause else {
            return refuse(true, "ALL").map(|()| None);
        };
        refuse(!modifiers.is_empty(), "WITH")?;
        let (elements, is_distinct) = match elements.as_slice() {
            [] => return Ok(None),
            [ast::Expr::Prefixed { prefix, value }, rest @ ..] if prefix.value == stardb_syntax::DISTINCT => {
                ([&**value].into_iter().chain(rest).collect(), true)
            }
            all => (Vec::from_iter(all), false),
        };
        let mut sets = self.all_sets(elements, targets)?;
        if is_distinct {
            sets.sort();
            sets.dedup();
        }
        Ok(Some(sets))
    }

    fn all_sets<'e>(
        &mut self,
        elements: impl IntoIterator<Item = &'e ast::Expr>,
        targets: &mut Targets,
    ) -> Result<Vec<Set>> {
        elements
            .into_iter()
            .try_fold(vec![Set::new()], |sets, element| product(&sets, &self.sets_of(element, targets)?))
    }

    fn sets_of(&mut self, element: &ast::Expr, targets: &mut Targets) -> Result<Vec<Set>> {
        let (is_cube, groups): (_, Vec<Vec<&ast::Expr>>) = match unnested(element) {
            ast::Expr::Tuple(elements) => return self.all_sets(elements, targets),
            ast::Expr::GroupingSets(lists) => {
                let sets = lists.iter().map(|list| self.all_sets(list, targets)).collect::<Result<Vec<_>>>()?.concat();
                return if sets.len() > MAX_SETS { Err(too_many_sets()) } else { Ok(sets) };
            }
            ast::Expr::Rollup(groups) => (false, groups.iter().map(Vec::from_iter).collect()),
            ast::Expr::Cube(groups) => (true, groups.iter().map(Vec::from_iter).collect()),
            // Within GROUPING SETS the parser takes the two for calls.
            ast::Expr::Function(ast::Function { name, args: ast::FunctionArguments::List(list), .. })
                if let name @ ("rollup" | "cube") = function_name(name).as_str() =>
            {
                let groups = list.args.iter().filter_map(|argument| match argument {
                    ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(group)) => Some(vec![group]),
                    _ => None,
                });
                (name == "cube", groups.collect())
            }
            key => return Ok(vec![Set::from([self.target(key, targets, "GROUP BY")?])]),
        };
        let mut sets = vec![Set::new()];
        for group in groups {
            let group = self.all_sets(group, targets)?;
            let longer = product(if is_cube { &sets } else { &sets[..1] }, &group)?;
            sets = [longer, sets].concat();
        }
        Ok(sets)
    }

    /// Groups a SELECT's rows if it does so, and makes all that comes later refer to the groups' columns.
    pub(super) fn grouped(
        &mut self,
        plan: LogicalPlan,
        sets: Option<Vec<Set>>,
        mut having: Option<Expr>,
        targets: &mut Targets,
    ) -> Result<LogicalPlan> {
        let level = self.level();
        if sets.is_none() && having.is_none() && level.aggregates.is_empty() && level.groupings.is_empty() {
            return Ok(plan);
        }
        level.order.clear();
        let mut sets = sets.unwrap_or_else(|| vec![Set::new()]);
        let mut keys: Vec<(usize, Key)> = Vec::new();
        for position in sets.iter().flatten().copied().collect::<Set>() {
            let key = targets.values[position].clone();
            self.check_key(&key)?;
            keys.push((position, (key, self.fresh_column("key"))));
        }
        let plan = self.with_sets_of_keys(plan, &keys)?;
        let mut later = std::mem::take(&mut self.level().windows);
        let windows = later.len();
        later.append(&mut self.level().sets);
        let own: Vec<_> = later.iter().map(|(_, column)| column.clone()).collect();
        // A target that is a key has that key's column, even if an earlier key is the same expression.
        let mut exprs = Vec::new();
        for (position, value) in targets.values.iter_mut().enumerate() {
            match keys.iter().find(|(own, _)| *own == position) {
                Some((_, (_, column))) => value.expr = column.clone().into(),
                None => exprs.push(&mut value.expr),
            }
        }
        exprs.extend(&mut having);
        for expr in exprs.into_iter().chain(later.iter_mut().map(|(call, _)| call)) {
            *expr = self.over_groups(std::mem::take(expr), &own, &mut keys, &mut sets)?;
        }
        self.level().sets = later.split_off(windows);
        self.level().windows = later;
        let plan = self.group_by_sets(plan, &keys, &sets)?;
        nodes::filter(plan, having)
    }

    fn check_key(&mut self, key: &Typed) -> Result<()> {
        let level = self.level();
        for column in key.expr.column_refs() {
            if level.is_aggregated(column) {
                bail!(GroupingError, "aggregate functions are not allowed in GROUP BY");
            } else if has(&level.windows, column) {
                bail!(WindowingError, "window functions are not allowed in GROUP BY");
            }
        }
        check_comparable(&key.settled_type(), "equality")
    }

    /// Computes the set-returning functions that keys have, before the rows are grouped.
    fn with_sets_of_keys(&mut self, plan: LogicalPlan, keys: &[(usize, Key)]) -> Result<LogicalPlan> {
        let mut needed: Vec<Column> = keys.iter().flat_map(|(_, (key, _))| key.expr.column_refs()).cloned().collect();
        let mut early = Vec::new();
        // A function within another is listed before it.
        for position in (0..self.level().sets.len()).rev() {
            if needed.contains(&self.level().sets[position].1) {
                let (array, column) = self.level().sets.remove(position);
                needed.extend(array.column_refs().into_iter().cloned());
                early.push((array, column));
            }
        }
        self.expand_sets(plan, early, None)
    }

    /// An expression with its keys replaced by their columns. `own` are the columns that are computed after grouping.
    fn over_groups(
        &mut self,
        expr: Expr,
        own: &[Column],
        keys: &mut Vec<(usize, Key)>,
        sets: &mut [Set],
    ) -> Result<Expr> {
        let is_whole_key = |expr: &Expr, keys: &[(usize, Key)]| keys.iter().any(|(_, (key, _))| key.expr == *expr);
        // A constant is a key only as a whole target, since it is NULL in the sets that leave it out.
        if expr.as_literal().is_some() && !is_whole_key(&expr, keys) {
            return Ok(expr);
        }
        let is_root_literal = expr.as_literal().is_some();
        let replaced = expr.transform_down(|part| {
            let found =
                keys.iter().find(|(_, (key, _))| key.expr == part && (is_root_literal || part.as_literal().is_none()));
            let column = match (found, &part) {
                (Some((_, (_, column))), _) => column.clone(),
                (None, Expr::Column(column)) if !own.contains(column) && !self.level().is_aggregated(column) => {
                    let key = self.dependent_key(column, keys, sets)?;
                    let position = usize::MAX - keys.len();
                    sets.iter_mut().for_each(|set| _ = set.insert(position));
                    keys.push_mut((position, key)).1.1.clone()
                }
                _ => return Ok(Transformed::no(part)),
            };
            Ok(Transformed::new(column.into(), true, TreeNodeRecursion::Jump))
        });
        Ok(replaced?.data)
    }

    /// A column that is no key may be used if its table's primary key is in every set, and is then one more key.
    fn dependent_key(&mut self, column: &Column, keys: &[(usize, Key)], sets: &[Set]) -> Result<Key> {
        let level = self.level();
        let is_key = |column: &Column| {
            let is_in_all = |position: &usize| sets.iter().all(|set| set.contains(position));
            keys.iter().any(|(position, (key, _))| key.expr.try_as_col() == Some(column) && is_in_all(position))
        };
        let found =
            level.items.iter().find_map(|item| Some((item, item.fields.iter().find(|field| field.column == *column)?)));
        let key = match found {
            Some((item, field)) if !item.primary_key.is_empty() && item.primary_key.iter().all(is_key) => field.typed(),
            // The row is there exactly if its fields are, which are checked in their turn.
            None if level.items.iter().any(|item| item.presence.as_ref() == Some(column)) => {
                Typed::boolean(column.clone().into())
            }
            _ => {
                let name = found.map_or(column.name.clone(), |(item, field)| {
                    item.name.iter().chain([&field.name]).cloned().collect::<Vec<_>>().join(".")
                });
                let message =
                    format!("column \"{name}\" must appear in the GROUP BY clause or be used in an aggregate function");
                let position =
                    level.positions.iter().find(|(known, _)| known == column).and_then(|(_, position)| *position);
                return Err(Code::GroupingError.error(message).at(|| position));
            }
        };
        Ok((key, self.fresh_column("key")))
    }

    /// The union of one aggregate for each set.
    fn group_by_sets(&mut self, mut plan: LogicalPlan, keys: &[(usize, Key)], sets: &[Set]) -> Result<LogicalPlan> {
        let aggregates = self.level().aggregates.clone();
        let mut groupings = Vec::new();
        for (operands, column) in &self.level().groupings {
            let position =
                |operand: &Expr| keys.iter().find(|(_, (key, _))| key.expr == *operand).map(|(position, _)| *position);
            if operands.iter().any(|operand| keys.iter().filter(|(_, (key, _))| key.expr == *operand).count() > 1) {
                return Err(Error::unsupported("GROUPING of an expression that is a key under two names"));
            }
            let Some(positions) = operands.iter().map(position).collect::<Option<Vec<_>>>() else {
                bail!(
                    GroupingError,
                    "arguments to GROUPING must be grouping expressions of the associated query level"
                );
            };
            groupings.push((positions, column.clone()));
        }
        if sets.len() > 1 {
            self.count_relations(sets.len() * super::cte::relations_in(&plan))?;
            plan = self.shareable(plan, "groups", Arc::default())?;
        }
        let mut branches = Vec::new();
        for set in sets {
            let own = keys.iter().filter(|(position, _)| set.contains(position)).map(|(_, key)| key.clone());
            let grouped = self.group(plan.clone(), own.collect(), aggregates.clone())?;
            if sets.len() == 1 && groupings.is_empty() {
                return Ok(grouped);
            }
            let mut list: Vec<Expr> = aggregates.iter().map(|(_, column)| column.clone().into()).collect();
            for (position, (key, column)) in keys {
                let value = if set.contains(position) { column.clone().into() } else { null_of(&key.settled_type())? };
                list.push(nodes::named(value, column));
            }
            for (positions, column) in &groupings {
                let bits = positions.iter().fold(0, |bits, position| bits << 1 | i32::from(!set.contains(position)));
                list.push(nodes::named(lit(bits), column));
            }
            branches.push(nodes::project(grouped, list)?);
        }
        nodes::union_all(branches)
    }

    pub(super) fn distinct_rows(&mut self, plan: LogicalPlan, fields: &[Field]) -> Result<LogicalPlan> {
        if fields.is_empty() {
            return Ok(nodes::limit(plan, None, Some(lit(1_i64))));
        }
        fields.iter().try_for_each(|field| check_comparable(&field.data_type, "equality"))?;
        self.group(plan, fields.iter().map(|field| (field.typed(), field.column.clone())).collect(), Vec::new())
    }

    /// One aggregate. Of keys that are equal but written differently, a group shows the least spelling.
    fn group(&mut self, plan: LogicalPlan, keys: Vec<Key>, aggregates: Vec<Computed>) -> Result<LogicalPlan> {
        let mut list: Vec<Expr> = Vec::new();
        let mut group_keys = Vec::new();
        let mut functions = Vec::new();
        let has_variable_key = keys.iter().any(|(key, _)| key.expr.as_literal().is_none());
        for (key, column) in keys.iter().cloned() {
            let data_type = key.settled_type();
            let same =
                keys[..list.len()].iter().position(|(known, _)| known.expr == key.expr && !key.expr.is_volatile());
            let value = if let Some(same) = same {
                list[same].clone().unalias()
            } else if key.expr.as_literal().is_some() && has_variable_key {
                key.expr
            } else if has_spellings(&data_type) || data_type == Type::Json {
                let text = self.convert(key.clone(), &Type::Text, Coercion::Explicit)?;
                let canonical = if data_type == Type::Json { text.clone() } else { self.equatable(key.clone())? };
                group_keys.push(nodes::named(canonical.expr, &self.fresh_column("key")));
                let least = self.fresh_column("spelling");
                if matches!(data_type, Type::Interval | Type::Jsonb) {
                    functions.push(nodes::named(min_udaf().call(vec![text.expr]), &least));
                    self.convert(Typed::column(least, Type::Text), &data_type, Coercion::Explicit)?.expr
                } else {
                    functions
                        .push(nodes::named(nodes::first_value(key.expr, vec![text.expr.sort(true, false)]), &least));
                    least.into()
                }
            } else {
                group_keys.push(nodes::named(key.expr, &column));
                column.clone().into()
            };
            list.push(nodes::named(value, &column));
        }
        for (call, column) in aggregates {
            functions.push(nodes::named(call, &column));
            list.push(column.into());
        }
        if group_keys.is_empty() && functions.is_empty() {
            functions.push(nodes::named(nodes::count_rows(), &self.fresh_column("count")));
        }
        nodes::project(nodes::aggregate(plan, group_keys, functions)?, list)
    }
}
