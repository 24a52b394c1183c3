//! WITH queries, recursive or not.
//!
//! Each is bound once. Each use gets its plan with new names for the columns, so that filters reach into it, unless two
//! runs of it could differ: then it runs once, and its rows are kept.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinType, TableReference};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::{DefaultTableSource, provider_as_source};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, RecursiveQuery};
use stardb_storage::Type;
use stardb_syntax::ast::{self, SetExpr, SetOperator};
use stardb_syntax::normalise;
use stardb_types::value::common_type;
use stardb_types::{Error, Result, bail};

use super::call::Written;
use super::query::{Output, is_bare};
use super::scope::Field;
use super::{Binder, refuse};
use crate::execution::nodes;

pub(super) struct Cte {
    name: String,
    output: Output,
    /// How many relations a use of it reads.
    relations: usize,
    /// The level of the query that defines it.
    depth: usize,
}

/// How often some syntax has a name in FROM.
fn uses(node: &impl ast::Visit, name: &str) -> usize {
    let mut count = 0;
    _ = ast::visit_relations(node, |relation| {
        count +=
            usize::from(matches!(&relation.0[..], [ast::ObjectNamePart::Identifier(only)] if normalise(only) == name));
        ControlFlow::<()>::Continue(())
    });
    count
}

fn is_work_table(node: &LogicalPlan) -> bool {
    let LogicalPlan::TableScan(scan) = node else { return false };
    let source = scan.source.downcast_ref::<DefaultTableSource>();
    source.is_some_and(|source| source.table_provider.downcast_ref::<CteWorkTable>().is_some())
}

/// How often a plan reads the rows of the last round of a recursive query that it is part of.
fn work_table_reads(plan: &LogicalPlan) -> usize {
    match plan {
        LogicalPlan::RecursiveQuery(query) => {
            work_table_reads(&query.static_term) + work_table_reads(&query.recursive_term) - 1
        }
        other => usize::from(is_work_table(other)) + other.inputs().into_iter().map(work_table_reads).sum::<usize>(),
    }
}

pub(super) fn reads_work_table(plan: &LogicalPlan) -> bool {
    work_table_reads(plan) > 0
}

pub(super) fn relations_in(plan: &LogicalPlan) -> usize {
    let mut leaves = 0;
    _ = plan.apply(|node| {
        leaves += usize::from(node.inputs().is_empty());
        Ok(TreeNodeRecursion::Continue)
    });
    leaves
}

/// Refuses a recursive term whose result would not follow from the last round's rows one by one.
fn check_recursive_term(plan: &LogicalPlan, name: &str) -> Result<()> {
    if work_table_reads(plan) > 1 {
        bail!(InvalidRecursion, "recursive reference to query \"{name}\" must not appear more than once");
    }
    plan.apply(|node| {
        let is_wrong = match node {
            LogicalPlan::Join(join) => {
                let [left, right] = [&join.left, &join.right].map(|side| reads_work_table(side));
                left && matches!(join.join_type, JoinType::Right | JoinType::Full)
                    || right && matches!(join.join_type, JoinType::Left | JoinType::Full | JoinType::LeftAnti)
            }
            LogicalPlan::RecursiveQuery(_) => {
                return Err(Error::unsupported("a recursive query within the recursive part of another").into());
            }
            _ => false,
        };
        if is_wrong {
            bail!(
                InvalidRecursion,
                "recursive reference to query \"{name}\" must not appear within an outer join or EXCEPT"
            );
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(())
}

/// Gives the first columns the names of an alias.
pub(super) fn rename(fields: &mut [Field], names: &[ast::TableAliasColumnDef], what: &str) -> Result<()> {
    let mut listed: Vec<_> =
        fields.iter_mut().filter(|field| field.visibility == super::scope::Visibility::Listed).collect();
    if names.len() > listed.len() {
        bail!(
            InvalidColumnReference,
            "{what} has {} columns available but {} columns specified",
            listed.len(),
            names.len()
        );
    }
    for (field, ast::TableAliasColumnDef { name, data_type }) in listed.iter_mut().zip(names) {
        if data_type.is_some() {
            bail!(SyntaxError, "a column definition list is only allowed for functions returning \"record\"");
        }
        field.name = normalise(name);
    }
    Ok(())
}

impl Binder<'_> {
    /// Brings the WITH queries of `query`, or of a statement that may use each of them many times, into scope.
    pub(super) fn define_ctes(&mut self, with: &ast::With, query: Option<&ast::Query>) -> Result<()> {
        let ast::With { with_token: _, recursive, cte_tables } = with;
        let mut waiting: Vec<_> = cte_tables.iter().map(|cte| (normalise(&cte.alias.name), cte)).collect();
        if let Some((_, (name, _))) = waiting
            .iter()
            .enumerate()
            .find(|(position, (name, _))| waiting[..*position].iter().any(|(other, _)| other == name))
        {
            bail!(DuplicateAlias, "WITH query name \"{name}\" specified more than once");
        }
        while !waiting.is_empty() {
            // Under RECURSIVE a query may also read those that follow it.
            let is_ready = |(name, cte): &(String, &ast::Cte)| {
                !recursive || waiting.iter().all(|(other, _)| other == name || uses(&cte.query, other) == 0)
            };
            let Some(next) = waiting.iter().position(is_ready) else {
                bail!(FeatureNotSupported, "mutual recursion between WITH items is not implemented");
            };
            let (name, cte) = waiting.remove(next);
            let ast::Cte { alias, query: body, from, materialized, closing_paren_token: _ } = cte;
            refuse(from.is_some() || alias.at.is_some(), "FROM")?;
            let own_uses = if *recursive { uses(body, &name) } else { 0 };
            let before = self.relations;
            let mut output = if own_uses > 0 { self.recursive(&name, alias, body)? } else { self.query(body)? };
            rename(&mut output.fields, &alias.columns, &format!("WITH query \"{name}\""))?;
            output.fields.iter_mut().for_each(|field| field.untyped = None);
            let is_shared = query.is_none_or(|query| uses(query, &name) > own_uses + 1)
                && *materialized != Some(ast::CteAsMaterialized::NotMaterialized);
            // A volatile query runs once even if its one use is in a subquery that runs for each row.
            if is_shared || nodes::is_volatile(&output.plan) && nodes::outer_references(&output.plan).is_empty() {
                let of_statement = || self.context.shared_rows.lock().entry(name.clone()).or_default().clone();
                let rows = if query.is_none() { of_statement() } else { Arc::default() };
                output.plan = self.shareable(output.plan, &name, rows)?;
            }
            let relations = std::mem::replace(&mut self.relations, before) - before;
            self.ctes.push(Cte { name, output, relations: relations.max(1), depth: self.levels.len() });
        }
        Ok(())
    }

    /// Whether a call reads a WITH query that is defined further in than a level.
    pub(super) fn reads_cte_within(&self, call: &Written, depth: usize) -> bool {
        self.ctes.iter().filter(|cte| cte.depth > depth).any(|Cte { name, .. }| {
            call.arguments.iter().any(|argument| uses(argument, name) > 0)
                || call.order.iter().chain(call.within_group).any(|key| uses(key, name) > 0)
                || call.filter.is_some_and(|filter| uses(filter, name) > 0)
        })
    }

    /// One use of a WITH query, if there is one of this name.
    pub(super) fn use_cte(&mut self, name: &str) -> Result<Option<Output>> {
        let Some(cte) = self.ctes.iter().rev().find(|cte| cte.name == name) else { return Ok(None) };
        let output = cte.output.clone();
        self.count_relations(cte.relations)?;
        let values = output.fields.iter().map(|field| (field.name.clone(), field.typed())).collect();
        self.reproject(output, values).map(Some)
    }

    fn recursive(&mut self, name: &str, alias: &ast::TableAlias, query: &ast::Query) -> Result<Output> {
        let mut body = &*query.body;
        while let SetExpr::Query(inner) = body
            && is_bare(inner)
        {
            body = &inner.body;
        }
        let outer_ctes = self.ctes.len();
        let is_shadowed =
            query.with.iter().flat_map(|with| &with.cte_tables).any(|cte| normalise(&cte.alias.name) == name);
        let (SetExpr::SetOperation { left, op: SetOperator::Union, set_quantifier, right }, false) =
            (body, is_shadowed)
        else {
            if is_shadowed {
                return self.query(query);
            }
            bail!(
                InvalidRecursion,
                "recursive query \"{name}\" does not have the form non-recursive-term UNION [ALL] recursive-term"
            );
        };
        if query.order_by.is_some() || query.limit_clause.is_some() || query.fetch.is_some() || !query.locks.is_empty()
        {
            return Err(Error::unsupported("ORDER BY, LIMIT or OFFSET in a recursive query"));
        }
        if uses(left, name) + uses(&query.with, name) > 0 {
            bail!(
                InvalidRecursion,
                "recursive reference to query \"{name}\" must not appear within its non-recursive term"
            );
        }
        if let Some(with) = &query.with {
            self.define_ctes(with, Some(query))?;
        }
        let first = self.ordered_body(left, &[])?;
        // Later rounds may need more digits than the first.
        let field = |field: &Field| Field::new(&field.name, self.fresh_column(&field.name), field.data_type.base());
        let fields: Vec<_> = first.fields.iter().map(field).collect();
        let first = self.conformed(first, &fields, Vec::new())?;

        let table = self.fresh_name(name);
        let columns = fields
            .iter()
            .enumerate()
            .map(|(position, field)| stardb_types::OutputColumn::new(position.to_string(), field.data_type.clone()));
        let schema = stardb_types::OutputColumn::schema(&columns.collect::<Vec<_>>());
        let source = provider_as_source(Arc::new(CteWorkTable::new(&table, schema)));
        let scan = LogicalPlanBuilder::scan(TableReference::bare(&*table), source, None)?.build()?;
        let previous =
            fields.iter().zip(scan.schema().columns()).map(|(field, column)| Field { column, ..field.clone() });
        let mut previous = Output { fields: previous.collect(), plan: scan, order: Vec::new() };
        rename(&mut previous.fields, &alias.columns, &format!("WITH query \"{name}\""))?;
        self.ctes.push(Cte { name: name.to_owned(), output: previous, relations: 1, depth: self.levels.len() });
        let next = self.ordered_body(right, &[])?;
        self.ctes.truncate(outer_ctes);
        check_types(name, &fields, &next)?;
        let next = self.conformed(next, &fields, Vec::new())?;
        check_recursive_term(&next, name)?;

        let is_distinct = !super::set_operation::is_all(*set_quantifier)?;
        if is_distinct
            && let Some(field) = fields
                .iter()
                .find(|field| field.data_type == Type::Json || super::compare::has_spellings(&field.data_type))
        {
            return Err(Error::unsupported(format_args!("a recursive UNION without ALL of type {}", field.data_type)));
        }
        let plan = match reads_work_table(&next) {
            true => LogicalPlan::RecursiveQuery(RecursiveQuery::try_new(
                table,
                Arc::new(first),
                Arc::new(next),
                is_distinct,
            )?),
            false if is_distinct => self.distinct_rows(nodes::union_all(vec![first, next])?, &fields)?,
            false => nodes::union_all(vec![first, next])?,
        };
        Ok(Output { plan, fields, order: Vec::new() })
    }
}

fn check_types(name: &str, fields: &[Field], next: &Output) -> Result<()> {
    if fields.len() != next.fields.len() {
        bail!(SyntaxError, "each UNION query must have the same number of columns");
    }
    for ((first, later), number) in fields.iter().zip(&next.fields).zip(1..) {
        let (first, Some(later)) = (&first.data_type, later.value().data_type) else { continue };
        if common_type(first, &later).is_none_or(|common| common.base() != *first) {
            let types = format!("has type {first} in non-recursive term but type {} overall", later.base());
            bail!(DatatypeMismatch, "recursive query \"{name}\" column {number} {types}");
        }
    }
    Ok(())
}
