//! UPDATE and DELETE of a table's rows, each planned as a query for the rows' ids and values.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::Int64Type;
use stardb_query::PlanContext;
use stardb_query::binder::{Modification, Modified, OtherItems, Plan, Returned};
use stardb_storage::{Relation, RowId, Transaction};
use stardb_syntax::{ast, normalise, relation_name};
use stardb_types::{Code, Error, Result, bail};

use super::{Target, Written, is_default};

/// A query that gives the affected rows of a table as they are after a SET list.
pub(super) struct Assignments {
    /// Gives the columns at `positions`, then the row's id.
    plan: Plan,
    positions: Vec<usize>,
    others: OtherItems,
}

impl Assignments {
    pub fn plan(
        assignments: &[ast::Assignment],
        target: &Target,
        alias: &str,
        rows: Modified,
        condition: Option<&ast::Expr>,
        with: Option<&ast::With>,
        context: &Arc<PlanContext>,
    ) -> Result<Self> {
        let Relation::Table(table) = &target.relation else {
            return Err(Error::internal("only a table's rows change"));
        };
        let mut names = Vec::new();
        let mut given = Vec::new();
        for ast::Assignment { target: columns, value } in assignments {
            let first = names.len();
            match columns {
                ast::AssignmentTarget::ColumnName(column) => names.push(relation_name(column)?),
                ast::AssignmentTarget::Tuple(columns) => {
                    names.extend(columns.iter().map(relation_name).collect::<Result<Vec<_>>>()?)
                }
            }
            match value {
                ast::Expr::Tuple(values) if values.len() == names.len() - first => {
                    given.extend(values.iter().zip(first..).map(|(value, index)| (index..index + 1, value)))
                }
                value => given.push((first..names.len(), value)),
            }
        }
        let assigned = target.positions(&names)?;
        given.retain(|(_, value)| !is_default(value));
        let assignments: Vec<_> = given.into_iter().map(|(range, value)| (assigned[range].to_vec(), value)).collect();
        let mut positions: Vec<_> = assignments.iter().flat_map(|(positions, _)| positions).copied().collect();
        positions.iter().try_for_each(|position| target.refuse_generated(*position))?;
        let is_kept = |position: &usize| !assigned.contains(position) && !target.columns()[*position].is_generated();
        let kept: Vec<_> = (0..target.columns().len()).filter(is_kept).collect();
        positions.extend(&kept);
        let (plan, others) =
            Plan::of_modification(Modification { table, alias, with, rows, condition, assignments, kept }, context)?;
        Ok(Self { plan, positions, others })
    }

    /// The ids of the rows, and the whole rows that replace them.
    pub async fn run(self, target: &Target) -> Result<(Vec<RowId>, Returned)> {
        if self.plan.context.parameters.is_describing() {
            let rows = RecordBatch::new_empty(target.schema.clone());
            return Ok((Vec::new(), Returned { rows, others: self.others, other_values: Vec::new() }));
        }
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
        let other_values = found.columns()[self.positions.len() + 1..].to_vec();
        Ok((ids, Returned { rows, others: self.others, other_values }))
    }
}

/// The table that a statement changes, and the name that its clauses know it by.
fn table_of(from: &ast::TableWithJoins, context: &Arc<PlanContext>) -> Result<(Target, String)> {
    let (ast::TableFactor::Table { name, alias, args: None, .. }, []) = (&from.relation, from.joins.as_slice()) else {
        bail!(SyntaxError, "UPDATE and DELETE need the name of one table");
    };
    let target = Target::new(&relation_name(name)?, context)?;
    if let Relation::Stream(_) = target.relation {
        let error = Code::WrongObjectType.error(format_args!("stream \"{}\" is append-only", target.name()));
        return Err(error.hint("TRUNCATE it, or give it a retention."));
    }
    let alias = alias.as_ref().map_or_else(|| target.name().to_owned(), |alias| normalise(&alias.name));
    Ok((target, alias))
}

pub(crate) async fn update(
    update: &ast::Update,
    with: Option<&ast::With>,
    context: &Arc<PlanContext>,
    transaction: &mut Transaction,
) -> Result<Written> {
    if update.limit.is_some() || !update.order_by.is_empty() {
        bail!(SyntaxError, "UPDATE takes no ORDER BY or LIMIT");
    }
    let (target, alias) = table_of(&update.table, context)?;
    let others = match &update.from {
        Some(ast::UpdateTableFromKind::BeforeSet(from) | ast::UpdateTableFromKind::AfterSet(from)) => from.as_slice(),
        None => &[],
    };
    let assignments = Assignments::plan(
        &update.assignments,
        &target,
        &alias,
        Modified::Any { others, keeps_others: update.returning.is_some() },
        update.selection.as_ref(),
        with,
        context,
    )?;
    let (ids, written) = assignments.run(&target).await?;
    if !context.parameters.is_describing() {
        target.store(transaction, ids, &written.rows, |error, _| error)?;
    }
    Written::new(update.returning.as_ref(), &target, &alias, written, with, context)
}

pub(crate) async fn delete(
    delete: &ast::Delete,
    with: Option<&ast::With>,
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
    let others =
        Modified::Any { others: delete.using.as_deref().unwrap_or_default(), keeps_others: delete.returning.is_some() };
    let unchanged = Assignments::plan(&[], &target, &alias, others, delete.selection.as_ref(), with, context)?;
    let (ids, deleted) = unchanged.run(&target).await?;
    if !context.parameters.is_describing() {
        target.store(transaction, ids, &RecordBatch::new_empty(target.schema.clone()), |error, _| error)?;
    }
    Written::new(delete.returning.as_ref(), &target, &alias, deleted, with, context)
}
