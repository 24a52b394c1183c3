//! UPDATE and DELETE, each planned as a query for the rows' ids and values.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::Int64Type;
use stardb_query::PlanContext;
use stardb_query::binder::{KeptPlan, Modification, Modified, OtherItems, Plan, PolicyRows, Returned};
use stardb_storage::{Privilege, Relation, RowId, Transaction};
use stardb_syntax::{ast, normalise, relation_name};
use stardb_types::{Result, bail};

use super::messages;
use super::{Target, Written, is_default};
use crate::locking;
use arrow::array::ArrayRef;
use arrow::compute::concat_batches;
use arrow::datatypes::TimestampMicrosecondType;
use futures::{StreamExt, TryStreamExt};
use stardb_functions::blocking;
use stardb_storage::{Arrival, CommitNumber, OnRepeat, RowSetBuilder};
use stardb_types::width;

/// An UPDATE's new rows go to a stream this many at a time.
const STORED_ROWS: usize = 1 << 16;

pub(super) const READ_AND_UPDATE: [(Privilege, PolicyRows); 2] =
    [(Privilege::Update, PolicyRows::Stored), (Privilege::Select, PolicyRows::Stored)];

/// Whether some syntax has a name that may be a column's.
fn has_name(node: &impl ast::Visit) -> bool {
    let is_name = |expr: &ast::Expr| {
        matches!(
            expr,
            ast::Expr::Identifier(_)
                | ast::Expr::CompoundIdentifier(_)
                | ast::Expr::QualifiedWildcard(..)
                | ast::Expr::Function(_)
        )
    };
    ast::visit_expressions(node, |expr| {
        if is_name(expr) && !is_default(expr) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })
    .is_break()
}

#[derive(Clone, Copy)]
pub(super) enum Action<'a> {
    Update(&'a [ast::Assignment]),
    Delete { returns_rows: bool },
}

/// The rows that a statement has found.
#[derive(Default)]
pub(super) struct FoundRows {
    pub of_table: Vec<RowId>,
    seen: HashSet<RowId>,
    of_stream: RowSetBuilder,
    count: usize,
}

impl FoundRows {
    /// Adds the rows that the first of some columns name, and returns which are new. A join may find a row more than
    /// once. As in PostgreSQL, only one of the matches counts.
    fn add(&mut self, relation: &Relation, columns: &[ArrayRef]) -> BooleanArray {
        let numbers = |column: usize| columns[column].as_primitive::<Int64Type>().values();
        let is_new: Vec<bool> = if let Relation::Stream(_) = relation {
            let arrival = |(commit, ordinal): (&i64, &i64)| Arrival {
                commit: CommitNumber(*commit as u64),
                ordinal: *ordinal as u32,
            };
            let times = columns[2].as_primitive::<TimestampMicrosecondType>().values();
            let arrivals = numbers(0).iter().zip(numbers(1)).map(arrival);
            arrivals.zip(times).map(|(arrival, time)| self.of_stream.insert(arrival, *time)).collect()
        } else {
            let insert = |id: &i64| {
                let is_new = self.seen.insert(*id as RowId);
                self.of_table.extend(is_new.then_some(*id as RowId));
                is_new
            };
            numbers(0).iter().map(insert).collect()
        };
        let is_new = BooleanArray::from(is_new);
        self.count += is_new.true_count();
        is_new
    }

    /// Deletes them, and stores some rows in their place.
    fn replace(self, rows: &RecordBatch, target: &Target, transaction: &mut Transaction) -> Result<()> {
        locking::wait_for_rows(target.relation.id(), &self.of_table, &target.context)?;
        locking::confirm_locks(&target.context, transaction)?;
        let Relation::Stream(stream) = &target.relation else { return target.edit(transaction, self.of_table, rows) };
        if let Some(deleted) = self.of_stream.finish() {
            blocking(true, || transaction.delete(&stream.definition, &deleted, target.context.eval.snapshot.commit))?;
        }
        for first in (0..rows.num_rows()).step_by(STORED_ROWS) {
            let piece = rows.slice(first, STORED_ROWS.min(rows.num_rows() - first));
            target.store(transaction, &piece, OnRepeat::Fail, |error, _| error)?;
        }
        Ok(())
    }
}

enum AffectedRows {
    Planned(Plan),
    Found(RecordBatch),
}

/// A query that gives the affected rows as they are after a SET list.
pub(super) struct Assignments {
    /// Gives the columns at `positions`, then the row's id.
    rows: AffectedRows,
    positions: Vec<usize>,
    is_update: bool,
    /// Whether the statement sees the rows' values, and so needs SELECT.
    reads_rows: bool,
    others: OtherItems,
}

impl Assignments {
    pub fn plan(
        action: Action,
        target: &Target,
        alias: &str,
        rows: Modified,
        condition: Option<&ast::Expr>,
        with: Option<&ast::With>,
        kept_plan: Option<&KeptPlan>,
    ) -> Result<Self> {
        let context = &target.context;
        let assignments = if let Action::Update(assignments) = action { assignments } else { &[] };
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
        let is_kept = |position: &usize| match (action, &target.columns()[*position]) {
            (Action::Update(_), column) => !assigned.contains(position) && !column.is_generated() && !column.is_dropped,
            (Action::Delete { returns_rows }, _) => returns_rows,
        };
        let kept: Vec<_> = (0..target.columns().len()).filter(is_kept).collect();
        positions.extend(&kept);
        let is_update = matches!(action, Action::Update(_));
        let reads_rows = context.eval.rights().user().is_some()
            && (!matches!(rows, Modified::Any { others: [], keeps_others: false })
                || condition.iter().chain(assignments.iter().map(|(_, value)| value)).any(|expr| has_name(*expr)));
        let commands = [if is_update { Privilege::Update } else { Privilege::Delete }, Privilege::Select]
            .map(|command| (command, PolicyRows::Stored));
        let commands = &commands[..1 + usize::from(reads_rows)];
        commands.iter().try_for_each(|(privilege, _)| target.require(*privilege))?;
        let modification =
            Modification { relation: &target.relation, alias, with, rows, condition, assignments, kept, commands };
        let (rows, others) = match kept_plan.and_then(|plan| plan.modified_row(&modification, context)) {
            Some(row) => (AffectedRows::Found(row), OtherItems::default()),
            None => Plan::of_modification(modification, context)
                .map(|(plan, others)| (AffectedRows::Planned(plan), others))?,
        };
        Ok(Self { rows, positions, is_update, reads_rows, others })
    }

    /// The rows, and the whole rows that replace them, or that a DELETE returns.
    pub async fn run(self, target: &Target) -> Result<(FoundRows, Returned)> {
        let Self { rows, positions, is_update, reads_rows, others } = self;
        let mut found = FoundRows::default();
        let none = RecordBatch::new_empty(target.schema.clone());
        if target.context.parameters.is_describing() {
            return Ok((found, Returned { rows: none, others, other_values: Vec::new() }));
        }
        let memory = target.context.runtime.memory.reservation("Result");
        let mut batches = match rows {
            AffectedRows::Planned(plan) => plan.run().await?.batches,
            AffectedRows::Found(row) => futures::stream::iter([Ok(row)]).boxed(),
        };
        let mut kept = Vec::new();
        let mut kept_bytes = 0;
        while let Some(batch) = batches.try_next().await? {
            let is_new = found.add(&target.relation, &batch.columns()[positions.len()..]);
            if is_update || !positions.is_empty() {
                kept_bytes += 2 * width::columns_bytes(batch.columns());
                kept.push(filter_record_batch(&batch, &is_new)?);
            }
            memory.try_resize(kept_bytes + found.of_stream.bytes())?;
        }
        let Some(first) = kept.first() else {
            return Ok((found, Returned { rows: none, others, other_values: Vec::new() }));
        };
        let all = concat_batches(first.schema_ref(), &kept)?;
        drop(kept);
        let given = target.assign(&positions, all.columns())?;
        let rows = match is_update {
            true => target.complete(&positions, &given, all.num_rows())?,
            false => RecordBatch::try_new(target.schema.clone(), given)?,
        };
        if is_update {
            let commands = [(Privilege::Update, PolicyRows::New), (Privilege::Select, PolicyRows::Stored)];
            target.check_policies(&rows, &commands[..1 + usize::from(reads_rows)]).await?;
        }
        let id_width = if let Relation::Stream(_) = target.relation { 3 } else { 1 };
        let other_values = all.columns()[positions.len() + id_width..].to_vec();
        Ok((found, Returned { rows, others, other_values }))
    }
}

/// The stream or table that a statement changes, and the name that its clauses know it by.
fn table_of(from: &ast::TableWithJoins, context: &Arc<PlanContext>) -> Result<(Target, String)> {
    let (ast::TableFactor::Table { name, alias, args: None, .. }, []) = (&from.relation, from.joins.as_slice()) else {
        bail!(SyntaxError, "UPDATE and DELETE need the name of one table");
    };
    let target = Target::new(&relation_name(name)?, context)?;
    let alias = alias.as_ref().map_or_else(|| target.name().to_owned(), |alias| normalise(&alias.name));
    Ok((target, alias))
}

pub(crate) async fn update(
    update: &ast::Update,
    with: Option<&ast::With>,
    kept_plan: Option<&KeptPlan>,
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
        Action::Update(&update.assignments),
        &target,
        &alias,
        Modified::Any { others, keeps_others: update.returning.is_some() },
        update.selection.as_ref(),
        with,
        kept_plan,
    )?;
    let (ids, written) = assignments.run(&target).await?;
    if !context.parameters.is_describing() {
        ids.replace(&written.rows, &target, transaction)?;
    }
    Written::new(update.returning.as_ref(), &target, &alias, written, with, context)
}

pub(crate) async fn delete(
    delete: &ast::Delete,
    with: Option<&ast::With>,
    kept_plan: Option<&KeptPlan>,
    context: &Arc<PlanContext>,
    transaction: &mut Transaction,
) -> Result<Written> {
    let (ast::FromTable::WithFromKeyword(from) | ast::FromTable::WithoutKeyword(from)) = &delete.from;
    let ([from], true) =
        (from.as_slice(), delete.limit.is_none() && delete.order_by.is_empty() && delete.tables.is_empty())
    else {
        bail!(SyntaxError, "DELETE takes one table, and no ORDER BY or LIMIT");
    };
    if messages::is_messages(from) {
        return messages::delete(delete, from, with, context, transaction).await;
    }
    let (target, alias) = table_of(from, context)?;
    let others =
        Modified::Any { others: delete.using.as_deref().unwrap_or_default(), keeps_others: delete.returning.is_some() };
    let unchanged = Assignments::plan(
        Action::Delete { returns_rows: delete.returning.is_some() },
        &target,
        &alias,
        others,
        delete.selection.as_ref(),
        with,
        kept_plan,
    )?;
    let (ids, deleted) = unchanged.run(&target).await?;
    let count = ids.count;
    if !context.parameters.is_describing() {
        ids.replace(&RecordBatch::new_empty(target.schema.clone()), &target, transaction)?;
    }
    Ok(Written { count, ..Written::new(delete.returning.as_ref(), &target, &alias, deleted, with, context)? })
}
