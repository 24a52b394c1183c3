//! One SELECT, in the order in which SQL evaluates its clauses: FROM, WHERE, GROUP BY, HAVING, window functions,
//! set-returning functions, the select list, and DISTINCT.

use datafusion::logical_expr::{Expr, LogicalPlan, SortExpr};
use stardb_syntax::ast::{self, SelectItem};
use stardb_syntax::normalise;
use stardb_types::{Error, Result, bail};

use super::expr::unnested;
use super::query::Output;
use super::row_ids::LockedTable;
use super::scope::{Clause, Computed, Field, Visibility, unqualified};
use super::typed::Typed;
use super::{Binder, names, refuse};
use crate::execution::nodes;

/// The values that a SELECT computes for each row: its select list, and then the keys that only other clauses have.
pub(super) struct Targets {
    names: Vec<String>,
    pub values: Vec<Typed>,
}

/// A key of ORDER BY, by its position among the targets.
pub(super) type SortTarget = (usize, ast::OrderByOptions);

impl Targets {
    pub fn new(list: Vec<(String, Typed)>) -> Self {
        let (names, values) = list.into_iter().unzip();
        Self { names, values }
    }

    fn position_of(&mut self, value: Typed) -> usize {
        self.values.iter().position(|known| known.expr == value.expr).unwrap_or_else(|| {
            self.values.push(value);
            self.values.len() - 1
        })
    }
}

pub(super) fn last_name(name: &ast::ObjectName) -> Result<String> {
    let last = name.0.last().and_then(ast::ObjectNamePart::as_ident);
    last.map(normalise).ok_or_else(|| Error::internal("a name has no part"))
}

fn check_wildcard(options: &ast::WildcardAdditionalOptions) -> Result<()> {
    let ast::WildcardAdditionalOptions {
        wildcard_token: _,
        opt_ilike,
        opt_exclude,
        opt_except,
        opt_replace,
        opt_rename,
        opt_alias,
    } = options;
    let has_option = opt_ilike.is_some() || opt_exclude.is_some() || opt_except.is_some() || opt_replace.is_some();
    // As in PostgreSQL, an alias after `*` is passed over.
    _ = opt_alias;
    refuse(has_option || opt_rename.is_some(), "*")
}

impl Binder<'_> {
    /// The result ends with the ids of the rows in each table that `locks` locks.
    pub(super) fn select(
        &mut self,
        select: &ast::Select,
        order: &[ast::OrderByExpr],
        locks: &[ast::LockClause],
    ) -> Result<(Output, Vec<LockedTable>)> {
        let ast::Select {
            select_token: _,
            optimizer_hints: _,
            distinct,
            select_modifiers,
            top,
            top_before_distinct: _,
            projection,
            exclude,
            into,
            from,
            lateral_views,
            prewhere,
            selection,
            connect_by,
            group_by,
            cluster_by,
            distribute_by,
            sort_by,
            having,
            named_window,
            qualify,
            window_before_qualify: _,
            value_table_mode,
            flavor,
        } = select;
        if into.is_some() {
            return Err(Error::unsupported("SELECT INTO").hint("Use CREATE TABLE ... AS."));
        }
        refuse(select_modifiers.is_some() || top.is_some() || value_table_mode.is_some(), "SELECT")?;
        refuse(exclude.is_some(), "EXCLUDE")?;
        refuse(!lateral_views.is_empty(), "VIEW")?;
        refuse(prewhere.is_some(), "PREWHERE")?;
        refuse(
            !(connect_by.is_empty() && cluster_by.is_empty() && distribute_by.is_empty() && sort_by.is_empty()),
            "BY",
        )?;
        refuse(qualify.is_some(), "QUALIFY")?;
        refuse(*flavor != ast::SelectFlavor::Standard, "FROM")?;
        self.within(Vec::new(), Clause::Plain("FROM"), |binder| {
            let plan = binder.from(None, from)?;
            let plan = binder.filtered(plan, selection.as_ref())?;
            let locked = binder.locked_tables(locks)?;
            let plan = binder.without_locked(plan, &locked)?;
            binder.level().clause = Clause::List;
            binder.define_windows(named_window)?;
            let mut list = binder.select_list(projection)?;
            list.extend(locked.iter().map(|(_, id)| (String::new(), id.clone())));
            let mut targets = Targets::new(list);
            binder.level().is_listed = true;
            let keys = binder.sort_targets(order, &mut targets)?;
            let distinct_on = match distinct {
                Some(ast::Distinct::On(keys)) => keys.as_slice(),
                _ => &[],
            };
            let distinct_on = distinct_on.iter().map(|key| binder.target(key, &mut targets, "DISTINCT ON"));
            let mut distinct_on = distinct_on.collect::<Result<Vec<_>>>()?;
            let sets = binder.grouping_sets(group_by, &mut targets)?;
            binder.level().clause = Clause::Having;
            let having = having.as_ref().map(|having| binder.condition(having, "HAVING")).transpose()?;

            let has_keys = !matches!(group_by, ast::GroupByExpr::Expressions(keys, _) if keys.is_empty());
            let has_calls = !binder.level().aggregates.is_empty() || !binder.level().windows.is_empty();
            if !locks.is_empty() && (distinct.is_some() || has_keys || has_calls) {
                bail!(FeatureNotSupported, "FOR UPDATE is not allowed with DISTINCT, grouping or window functions");
            }
            let plan = binder.grouped(plan, sets, having, &mut targets)?;
            let plan = binder.windowed(plan)?;
            check_distinct_on(&targets, &distinct_on, &keys)?;
            let plan = binder.expand_list(plan, &mut targets, &keys, &mut distinct_on)?;
            let inherited = std::mem::take(&mut binder.level().order);
            let output = match distinct {
                Some(ast::Distinct::Distinct) => binder.distinct(plan, targets, &keys),
                Some(ast::Distinct::On(_)) if !distinct_on.is_empty() => {
                    binder.distinct_on(plan, targets, &distinct_on, &keys, inherited)
                }
                None | Some(ast::Distinct::All | ast::Distinct::On(_)) => {
                    binder.sorted_projection(plan, targets, &keys, inherited)
                }
            };
            Ok((output?, locked.into_iter().map(|(table, _)| table).collect()))
        })
    }

    pub(super) fn filtered(&mut self, plan: LogicalPlan, condition: Option<&ast::Expr>) -> Result<LogicalPlan> {
        self.level().clause = Clause::Plain("WHERE");
        nodes::filter(plan, condition.map(|condition| self.condition(condition, "WHERE")).transpose()?)
    }

    pub(super) fn select_list(&mut self, items: &[SelectItem]) -> Result<Vec<(String, Typed)>> {
        let mut list = Vec::new();
        for item in items {
            match item {
                SelectItem::UnnamedExpr(ast::Expr::CompoundFieldAccess { root, access_chain })
                    if let [chain @ .., ast::AccessExpr::Dot(ast::Expr::Identifier(last))] =
                        access_chain.as_slice()
                        && last.value == stardb_syntax::ALL_FIELDS =>
                {
                    let record = self.accesses(root, chain)?;
                    list.extend(self.fields_of(&record)?);
                }
                SelectItem::UnnamedExpr(expr) => list.push((names::column_name(expr), self.checked(expr)?)),
                SelectItem::ExprWithAlias { expr, alias } => list.push((normalise(alias), self.checked(expr)?)),
                SelectItem::ExprWithAliases { .. } => refuse(true, "(")?,
                SelectItem::Wildcard(options) => {
                    check_wildcard(options)?;
                    let items = &self.level().items;
                    if items.is_empty() {
                        bail!(SyntaxError, "SELECT * with no tables specified is not valid");
                    }
                    let fields = unqualified(items).filter(|field| field.visibility == Visibility::Listed);
                    list.extend(fields.map(|field| (field.name.clone(), field.typed())));
                }
                SelectItem::QualifiedWildcard(ast::SelectItemQualifiedWildcardKind::ObjectName(name), options) => {
                    check_wildcard(options)?;
                    list.extend(self.all_of_item(&last_name(name)?).map_err(|error| error.at(|| names::start(name)))?);
                }
                SelectItem::QualifiedWildcard(ast::SelectItemQualifiedWildcardKind::Expr(record), options) => {
                    check_wildcard(options)?;
                    let record = self.expr(record)?;
                    list.extend(self.fields_of(&record)?);
                }
            }
        }
        Ok(list)
    }

    pub(super) fn sort_targets(
        &mut self,
        order: &[ast::OrderByExpr],
        targets: &mut Targets,
    ) -> Result<Vec<SortTarget>> {
        let key = |ast::OrderByExpr { expr, options, with_fill }: &ast::OrderByExpr| {
            refuse(with_fill.is_some(), "WITH")?;
            Ok((self.target(expr, targets, "ORDER BY")?, *options))
        };
        order.iter().map(key).collect()
    }

    /// The target that a key of ORDER BY, DISTINCT ON or GROUP BY means: an item of the select list by its position or
    /// its name, or else an expression over the input.
    pub(super) fn target(&mut self, key: &ast::Expr, targets: &mut Targets, clause: &str) -> Result<usize> {
        let found =
            self.listed_target(unnested(key), targets, clause).map_err(|error| error.at(|| names::start(key)))?;
        match found {
            Some(position) => Ok(position),
            None => Ok(targets.position_of(self.checked(key)?)),
        }
    }

    fn listed_target(&mut self, key: &ast::Expr, targets: &Targets, clause: &str) -> Result<Option<usize>> {
        match key {
            ast::Expr::Identifier(name) => {
                let name = normalise(name);
                let is_input = |field: &Field| field.name == name && field.visibility == Visibility::Listed;
                if clause == "GROUP BY" && unqualified(&self.level().items).any(is_input) {
                    return Ok(None);
                }
                let mut found = (0..targets.names.len()).filter(|position| targets.names[*position] == name);
                let first = found.next();
                if first
                    .is_some_and(|first| found.any(|other| targets.values[other].expr != targets.values[first].expr))
                {
                    bail!(AmbiguousColumn, "{clause} \"{name}\" is ambiguous");
                }
                Ok(first)
            }
            ast::Expr::Value(literal) => match &literal.value {
                ast::Value::Placeholder(_) | ast::Value::Boolean(_) => Ok(None),
                ast::Value::Number(digits, _) if let Ok(number) = digits.parse::<usize>() => {
                    match number.checked_sub(1) {
                        Some(position) if position < targets.names.len() => Ok(Some(position)),
                        _ => bail!(InvalidColumnReference, "{clause} position {number} is not in select list"),
                    }
                }
                _ => bail!(SyntaxError, "non-integer constant in {clause}"),
            },
            _ => Ok(None),
        }
    }

    fn windowed(&mut self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let calls = std::mem::take(&mut self.level().windows);
        let inherited = self.level().order.clone();
        let sorts = |(call, _): &Computed| matches!(call, Expr::WindowFunction(call) if !call.params.partition_by.is_empty() || !call.params.order_by.is_empty());
        if calls.iter().any(sorts) {
            self.level().order.clear();
        }
        self.compute_windows(plan, calls, &inherited)
    }

    /// The select list over some rows, with the columns that its own order and an inherited one need.
    pub(super) fn sorted_projection(
        &mut self,
        plan: LogicalPlan,
        targets: Targets,
        keys: &[SortTarget],
        inherited: Vec<SortExpr>,
    ) -> Result<Output> {
        let Targets { names, values } = targets;
        let mut list = Vec::new();
        let mut fields = Vec::new();
        for (position, value) in values.into_iter().enumerate() {
            let name = names.get(position).map_or("key", String::as_str);
            fields.push(Field {
                untyped: (value.data_type.is_none() && !value.expr.any_column_refs()).then(|| value.clone()),
                ..Field::new(name, self.fresh_column(name), value.settled_type())
            });
            let column = &fields[position].column;
            let shown_by = self.shown_by(&value.expr);
            self.shown_columns.extend(shown_by.map(|function| (column.clone(), function)));
            let origin = value
                .expr
                .try_as_col()
                .filter(|_| value.settled_type().is_spatial())
                .and_then(|own| self.origins.get(own));
            self.origins.extend(origin.copied().map(|origin| (column.clone(), origin)));
            list.push(nodes::named(value.expr, column));
        }
        // The keys are computed from the targets' columns, so that a volatile target is evaluated once.
        let mut order = Vec::new();
        for (position, options) in keys {
            order.push(self.sort_key(fields[*position].typed(), options)?);
        }
        for key in inherited {
            let column = self.fresh_column("key");
            order.push(key.with_expr(column.clone().into()));
            list.push(nodes::named(key.expr, &column));
        }
        fields.truncate(names.len());
        Ok(Output { plan: nodes::project(plan, list)?, fields, order })
    }

    fn distinct(&mut self, plan: LogicalPlan, targets: Targets, keys: &[SortTarget]) -> Result<Output> {
        if keys.iter().any(|(position, _)| *position >= targets.names.len()) {
            bail!(InvalidColumnReference, "for SELECT DISTINCT, ORDER BY expressions must appear in select list");
        }
        let output = self.sorted_projection(plan, targets, keys, Vec::new())?;
        Ok(Output { plan: self.distinct_rows(output.plan, &output.fields)?, ..output })
    }

    /// The first row of each group of rows that have the same keys.
    fn distinct_on(
        &mut self,
        plan: LogicalPlan,
        targets: Targets,
        distinct: &[usize],
        keys: &[SortTarget],
        inherited: Vec<SortExpr>,
    ) -> Result<Output> {
        let leading = check_distinct_on(&targets, distinct, keys)?;
        let listed = targets.names.len();
        let names = targets.names.iter().cloned().chain(std::iter::repeat("key".to_owned()));
        let all = self.sorted_projection(plan, Targets::new(names.zip(targets.values).collect()), keys, inherited)?;
        let within_group = all.order[leading..].to_vec();
        let mut group_keys = Vec::new();
        for key in distinct {
            group_keys.push(nodes::named(self.equatable(all.fields[*key].typed())?.expr, &self.fresh_column("key")));
        }
        let mut firsts = Vec::new();
        let mut values = Vec::new();
        for field in &all.fields {
            let first = self.fresh_column(&field.name);
            firsts.push(nodes::named(nodes::first_value(field.column.clone().into(), within_group.clone()), &first));
            values.push((field.name.clone(), Typed::column(first, field.data_type.clone())));
        }
        let mut targets = Targets::new(values);
        targets.names.truncate(listed);
        // PostgreSQL finds the first rows by sorting, which leaves them in the order of the keys.
        let unsorted = distinct.iter().filter(|key| keys.iter().all(|(position, _)| position != *key));
        let keys: Vec<_> =
            keys[..leading].iter().copied().chain(unsorted.map(|key| (*key, Default::default()))).collect();
        self.sorted_projection(nodes::aggregate(all.plan, group_keys, firsts)?, targets, &keys, Vec::new())
    }
}

/// How many keys of ORDER BY are those of DISTINCT ON, which must come first.
fn check_distinct_on(targets: &Targets, distinct: &[usize], keys: &[SortTarget]) -> Result<usize> {
    let is_distinct =
        |position: &usize| distinct.iter().any(|key| targets.values[*key].expr == targets.values[*position].expr);
    let leading = keys.iter().take_while(|(position, _)| is_distinct(position)).count();
    let is_led = |key: &usize| {
        keys[..leading].iter().any(|(position, _)| targets.values[*key].expr == targets.values[*position].expr)
    };
    if leading < keys.len() && !distinct.iter().all(is_led) {
        bail!(InvalidColumnReference, "SELECT DISTINCT ON expressions must match initial ORDER BY expressions");
    }
    Ok(leading)
}
