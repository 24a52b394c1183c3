//! UPDATE and DELETE of a table's rows, each planned as a query for the rows' ids and values.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::Int64Type;
use stardb_query::PlanContext;
use stardb_query::binder::{Local, Plan, ROW_ID, cast_to, scalar};
use stardb_storage::{Relation, RowId, Transaction};
use stardb_syntax::{ast, relation_name};
use stardb_types::{Code, Error, Result, bail};

use super::insert::check_assignable;
use super::{Target, Written, is_default, returning};

/// A query that gives the affected rows of a table as they are after a SET list.
pub(super) struct Assignments {
    /// Gives the columns at `positions`, then the row's id.
    plan: Plan,
    positions: Vec<usize>,
}

impl Assignments {
    pub fn plan(
        assignments: &[ast::Assignment],
        target: &Target,
        alias: &ast::Ident,
        sources: Vec<ast::TableWithJoins>,
        condition: Option<ast::Expr>,
        locals: HashMap<String, Local>,
        context: &Arc<PlanContext>,
    ) -> Result<Self> {
        let mut names = Vec::new();
        let mut values = Vec::new();
        for assignment in assignments {
            let (columns, given) = match (&assignment.target, &assignment.value) {
                (ast::AssignmentTarget::ColumnName(column), value) => {
                    (std::slice::from_ref(column), std::slice::from_ref(value))
                }
                (ast::AssignmentTarget::Tuple(columns), ast::Expr::Tuple(given)) if columns.len() == given.len() => {
                    (&columns[..], &given[..])
                }
                _ => {
                    return Err(Error::unsupported(
                        "assigning several columns from anything but a list of as many values",
                    ));
                }
            };
            names.extend(columns.iter().map(relation_name).collect::<Result<Vec<_>>>()?);
            values.extend(given);
        }
        let assigned = target.positions(&names)?;
        let old = |name: &str| ast::Expr::CompoundIdentifier(vec![alias.clone(), ast::Ident::with_quote('"', name)]);
        let new_value = |(position, column): (usize, &stardb_storage::Column)| match assigned
            .iter()
            .position(|found| *found == position)
        {
            Some(index) if is_default(values[index]) => None,
            Some(index) => Some((position, cast_to(values[index].clone(), &column.data_type))),
            None => (!column.is_generated()).then(|| (position, old(&column.name))),
        };
        let (positions, exprs): (Vec<_>, Vec<_>) = target.columns().iter().enumerate().filter_map(new_value).unzip();
        let items = exprs.into_iter().chain([old(ROW_ID)]).enumerate();
        let items = items.map(|(index, expr)| ast::SelectItem::ExprWithAlias {
            expr,
            alias: ast::Ident::with_quote('"', format!("\u{3}{index}")),
        });
        let plan = Plan::with_locals(&scalar::select(items.collect(), sources, condition)?, locals, context)?;
        check_assignable(&plan, &positions, target)?;
        Ok(Self { plan, positions })
    }

    /// The ids of the rows, and the whole rows that replace them.
    pub async fn run(self, target: &Target) -> Result<(Vec<RowId>, RecordBatch)> {
        let found = self.plan.whole_result().await?;
        // A join may find a row more than once. As in PostgreSQL, only one of the matches counts.
        let mut seen = HashSet::new();
        let mut ids = Vec::new();
        let is_first = found.column(self.positions.len()).as_primitive::<Int64Type>().values().iter().map(|id| {
            let is_first = seen.insert(*id);
            if is_first {
                ids.push(*id as RowId);
            }
            Some(is_first)
        });
        let found = filter_record_batch(&found, &BooleanArray::from_iter(is_first))?;
        let rows =
            target.complete(&self.positions, &target.assign(&self.positions, found.columns())?, found.num_rows())?;
        Ok((ids, rows))
    }
}

/// The table that a statement changes, and the name that its clauses know it by.
fn table_of(from: &ast::TableWithJoins, context: &Arc<PlanContext>) -> Result<(Target, ast::Ident)> {
    let (ast::TableFactor::Table { name, alias, args: None, .. }, []) = (&from.relation, from.joins.as_slice()) else {
        bail!(SyntaxError, "UPDATE and DELETE need the name of one table");
    };
    let target = Target::new(&relation_name(name)?, context)?;
    if let Relation::Stream(_) = target.relation {
        let error = Code::WrongObjectType.error(format_args!("stream \"{}\" is append-only", target.name()));
        return Err(error.hint("TRUNCATE it, or give it a retention."));
    }
    let alias = alias.as_ref().map_or_else(|| ast::Ident::with_quote('"', target.name()), |alias| alias.name.clone());
    Ok((target, alias))
}

pub(crate) async fn update(
    update: &ast::Update,
    context: &Arc<PlanContext>,
    transaction: &mut Transaction,
) -> Result<Written> {
    if update.limit.is_some() || !update.order_by.is_empty() {
        bail!(SyntaxError, "UPDATE takes no ORDER BY or LIMIT");
    }
    let (target, alias) = table_of(&update.table, context)?;
    let others = update
        .from
        .iter()
        .flat_map(|(ast::UpdateTableFromKind::BeforeSet(from) | ast::UpdateTableFromKind::AfterSet(from))| from);
    let sources = [&update.table].into_iter().chain(others).cloned().collect();
    let assignments = Assignments::plan(
        &update.assignments,
        &target,
        &alias,
        sources,
        update.selection.clone(),
        HashMap::new(),
        context,
    )?;
    let mut written = Vec::new();
    if !context.parameters.is_describing() {
        let (ids, rows) = assignments.run(&target).await?;
        target.store(transaction, ids, &rows, |error, _| error)?;
        written.push(rows);
    }
    finish(update.returning.as_ref(), &target, alias, &written, context)
}

pub(crate) async fn delete(
    delete: &ast::Delete,
    context: &Arc<PlanContext>,
    transaction: &mut Transaction,
) -> Result<Written> {
    let (ast::FromTable::WithFromKeyword(from) | ast::FromTable::WithoutKeyword(from)) = &delete.from;
    let ([from], true) =
        (from.as_slice(), delete.limit.is_none() && delete.order_by.is_empty() && delete.tables.is_empty())
    else {
        bail!(SyntaxError, "DELETE takes one table, and no ORDER BY or LIMIT");
    };
    let (target, alias) = table_of(from, context)?;
    let sources = [from].into_iter().chain(delete.using.iter().flatten()).cloned().collect();
    let unchanged =
        Assignments::plan(&[], &target, &alias, sources, delete.selection.clone(), HashMap::new(), context)?;
    let mut deleted = Vec::new();
    if !context.parameters.is_describing() {
        let (ids, rows) = unchanged.run(&target).await?;
        target.store(transaction, ids, &RecordBatch::new_empty(target.schema.clone()), |error, _| error)?;
        deleted.push(rows);
    }
    finish(delete.returning.as_ref(), &target, alias, &deleted, context)
}

fn finish(
    items: Option<&Vec<ast::SelectItem>>,
    target: &Target,
    alias: ast::Ident,
    rows: &[RecordBatch],
    context: &Arc<PlanContext>,
) -> Result<Written> {
    Ok(Written {
        count: rows.iter().map(RecordBatch::num_rows).sum(),
        returning: returning(items, target, Some(alias), rows, context)?,
    })
}
