//! INSERT. The cells of VALUES go straight into columns, without a plan.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use datafusion::execution::memory_pool::MemoryReservation;
use futures::TryStreamExt;
use stardb_functions::blocking;
use stardb_query::PlanContext;
use stardb_query::binder::scalar::{self, has_subquery};
use stardb_query::binder::{KeptPlan, Modified, OtherItems, Plan, PolicyRows, Returned, with_ids};
use stardb_storage::{Privilege, Relation, Transaction};
use stardb_syntax::{Statement, ValueRows, ast, normalise, parse_each_value, plain_values, relation_name};
use stardb_types::value::ColumnBuilder;
use stardb_types::{Cause, Code, Error, Result, bail, width};

use super::bulk;
use super::modify::{Action, Assignments, READ_AND_UPDATE};
use super::{Target, Written, is_default};
use stardb_storage::{Fingerprint, OnRepeat, fingerprints_of_rows};

/// The values of more rows than this are worked out away from the connection's own thread.
const BLOCKING_ROWS: usize = 5000;

/// Whether an INSERT could read the rows of a stream.
pub(crate) fn reads_rows(insert: &ast::Insert) -> bool {
    insert.source.as_ref().is_some_and(|source| plain_values(source).is_none()) || has_subquery(insert)
}

/// The columns that an INSERT writes, given how many values it has for each row.
fn written_positions(insert: &ast::Insert, target: &Target, given: usize) -> Result<Vec<usize>> {
    let names = insert.columns.iter().map(relation_name).collect::<Result<Vec<_>>>()?;
    let mut positions =
        if names.is_empty() { target.implied_positions().collect() } else { target.positions(&names)? };
    if given > positions.len() {
        bail!(SyntaxError, "INSERT has more expressions than target columns");
    }
    if given < names.len() {
        bail!(SyntaxError, "INSERT has more target columns than expressions");
    }
    positions.truncate(given);
    Ok(positions)
}

fn target_of(insert: &ast::Insert, context: &Arc<PlanContext>) -> Result<Target> {
    let ast::TableObject::TableName(name) = &insert.table else {
        bail!(SyntaxError, "INSERT needs the name of a stream or table");
    };
    let target = Target::granted(&relation_name(name)?, Privilege::Insert, context)?;
    if insert.returning.is_some() {
        target.require(Privilege::Select)?;
    }
    Ok(target)
}

/// Runs an INSERT whose syntax tree has only the first of its rows.
pub(crate) async fn insert_rows(
    shortened: &ast::Insert,
    rows: &ValueRows,
    context: &Arc<PlanContext>,
    transaction: &mut Transaction,
) -> Result<Written> {
    let target = target_of(shortened, context)?;
    let positions = written_positions(shortened, &target, rows.width)?;
    let columns = blocking(rows.count() > BLOCKING_ROWS, || bulk::columns_of(rows, &positions, &target, context));
    // The usual path takes every expression, and gives an error its place.
    let Some(columns) = columns else {
        let Some(Statement::Insert(whole, _)) = blocking(true, || parse_each_value(&rows.source))?.pop() else {
            bail!(InternalError, "an INSERT has become another statement");
        };
        return Box::pin(insert(&whole, None, None, context, transaction)).await;
    };
    let mut writer = Writer::new(shortened, None, None, &target, context).map_err(Error::without_position)?;
    if !context.parameters.is_describing() {
        writer.complete(&positions, &columns, rows.count(), transaction).await?;
    }
    writer.finish(shortened).map_err(Error::without_position)
}

pub(crate) async fn insert(
    insert: &ast::Insert,
    with: Option<&ast::With>,
    kept_plan: Option<&KeptPlan>,
    context: &Arc<PlanContext>,
    transaction: &mut Transaction,
) -> Result<Written> {
    let target = target_of(insert, context)?;
    let positions_for = |given: usize| written_positions(insert, &target, given);
    let mut writer = Writer::new(insert, with, kept_plan, &target, context)?;
    match insert.source.as_deref().map(|query| (query, plain_values(query))) {
        None if context.parameters.is_describing() => {}
        None => writer.write(target.complete(&[], &[], 1)?, transaction).await?,
        Some((_, Some(values))) => {
            let positions = positions_for(values.rows.first().map_or(0, |row| row.len()))?;
            let columns = columns_of(values, &positions, &target, with, context).await?;
            if !context.parameters.is_describing() {
                writer.complete(&positions, &columns, values.rows.len(), transaction).await?;
            }
        }
        Some((query, None)) => {
            let columns_for = |given: usize| {
                let column = |position: usize| target.refuse_generated(position).map(|()| &target.columns()[position]);
                positions_for(given)?.into_iter().map(column).collect()
            };
            let plan = Plan::stored(query, with, columns_for, context)?;
            if context.dependencies.locks_rows() {
                return Err(Error::unsupported("FOR UPDATE or FOR SHARE in an INSERT"));
            }
            let positions = positions_for(plan.columns.len())?;
            if !context.parameters.is_describing() {
                let mut batches = plan.run().await?.batches;
                while let Some(batch) = batches.try_next().await? {
                    let columns = target.assign(&positions, batch.columns())?;
                    writer.complete(&positions, &columns, batch.num_rows(), transaction).await?;
                }
            }
        }
    }
    writer.finish(insert)
}

async fn columns_of(
    values: &ast::Values,
    positions: &[usize],
    target: &Target,
    with: Option<&ast::With>,
    context: &Arc<PlanContext>,
) -> Result<Vec<ArrayRef>> {
    let types: Vec<_> = positions.iter().map(|position| &target.columns()[*position].data_type).collect();
    let mut builders: Vec<_> = types.iter().map(|data_type| ColumnBuilder::new(data_type, values.rows.len())).collect();
    let locale = context.as_prepared().as_ref().unwrap_or(context).eval.locale();
    for row in &values.rows {
        if row.len() != positions.len() {
            bail!(SyntaxError, "VALUES lists must all be the same length");
        }
        for (index, cell) in row.iter().enumerate() {
            let builder = &mut builders[index];
            let data_type = types[index];
            if is_default(cell) {
                builder.push(&target.default_value(positions[index])?)?;
                continue;
            }
            target.refuse_generated(positions[index])?;
            match cell {
                ast::Expr::Value(literal) if let ast::Value::SingleQuotedString(text) = &literal.value => {
                    builder.push_text(text, &locale)?
                }
                ast::Expr::Value(literal)
                    if let ast::Value::Number(digits, _) = &literal.value
                        && (data_type.is_float()
                            || data_type.is_integer() && digits.bytes().all(|byte| byte.is_ascii_digit())) =>
                {
                    builder.push_text(digits, &locale)?;
                }
                ast::Expr::Value(_) => builder.push(&scalar::evaluate_without_subquery(cell, data_type, context)?)?,
                _ => builder.push(&scalar::evaluate(cell, data_type, with, context).await?)?,
            }
        }
    }
    Ok(builders.into_iter().map(ColumnBuilder::finish).collect())
}

/// The number of the key that ON CONFLICT names.
fn key_named(named: &ast::ConflictTarget, target: &Target) -> Result<usize> {
    let mut keys = target.relation.keys().iter();
    let found = match named {
        ast::ConflictTarget::OnConstraint(name) => {
            let name = relation_name(name)?;
            keys.position(|key| key.name == name)
        }
        ast::ConflictTarget::Columns(names) => {
            let named = target.positions(&names.iter().map(normalise).collect::<Vec<_>>())?;
            keys.position(|key| {
                key.columns.len() == named.len() && named.iter().all(|position| key.columns.contains(position))
            })
        }
    };
    let message = "there is no unique constraint matching the ON CONFLICT specification";
    found.ok_or_else(|| Code::InvalidColumnReference.error(message))
}

/// Stores an INSERT's rows, applying its ON CONFLICT clause.
struct Writer<'a> {
    target: &'a Target,
    context: &'a Arc<PlanContext>,
    alias: String,
    with: Option<&'a ast::With>,
    kept_plan: Option<&'a KeptPlan>,
    on_conflict: Option<&'a ast::OnConflictAction>,
    /// The numbers of the keys that ON CONFLICT is about.
    arbiters: Vec<usize>,
    on_repeat: OnRepeat,
    /// The values of those keys that the statement has written to a table.
    keys: HashSet<Fingerprint>,
    count: usize,
    /// The written rows, if RETURNING needs them.
    kept: Vec<RecordBatch>,
    kept_memory: Option<MemoryReservation>,
}

impl<'a> Writer<'a> {
    fn new(
        insert: &'a ast::Insert,
        with: Option<&'a ast::With>,
        kept_plan: Option<&'a KeptPlan>,
        target: &'a Target,
        context: &'a Arc<PlanContext>,
    ) -> Result<Self> {
        let on_conflict = match &insert.on {
            None => None,
            Some(ast::OnInsert::OnConflict(clause)) => Some(clause),
            Some(_) => bail!(SyntaxError, "syntax error at or near \"DUPLICATE\""),
        };
        let keys = target.relation.keys();
        let arbiters: Vec<usize> = match on_conflict.map(|clause| (&clause.conflict_target, &clause.action)) {
            None => Vec::new(),
            Some((None, ast::OnConflictAction::DoNothing)) => (0..keys.len()).collect(),
            Some((None, _)) => bail!(SyntaxError, "ON CONFLICT DO UPDATE requires the columns of the key"),
            Some((Some(named), _)) => vec![key_named(named, target)?],
        };
        let mut on_repeat = target.on_repeat();
        match (&target.relation, on_conflict.map(|clause| &clause.action)) {
            (Relation::Stream(_), Some(ast::OnConflictAction::DoUpdate(_))) => {
                let error = Error::unsupported("ON CONFLICT DO UPDATE on a stream");
                return Err(error.hint("The first row with a key stays. Use DO NOTHING, and UPDATE for a correction."));
            }
            (Relation::Stream(_), Some(_)) if arbiters.len() < keys.len() && on_repeat == OnRepeat::Fail => {
                return Err(
                    Error::unsupported("ON CONFLICT for only one of a stream's keys").hint("Leave out the columns.")
                );
            }
            (_, Some(_)) => on_repeat = OnRepeat::Skip,
            (_, None) => {}
        }
        if on_repeat == OnRepeat::Skip && insert.returning.is_some() {
            on_repeat = OnRepeat::SkipUnlessReturned;
        }
        let writer = Self {
            target,
            context,
            alias: insert
                .table_alias
                .as_ref()
                .map_or_else(|| target.name().to_owned(), |alias| normalise(&alias.alias)),
            with,
            kept_plan,
            on_conflict: on_conflict.map(|clause| &clause.action).filter(|_| !arbiters.is_empty()),
            arbiters,
            on_repeat,
            keys: HashSet::new(),
            count: 0,
            kept: Vec::new(),
            kept_memory: insert.returning.as_ref().map(|_| context.runtime.memory.reservation("Returning")),
        };
        if let Some(ast::OnConflictAction::DoUpdate(update)) = writer.on_conflict {
            let none = RecordBatch::new_empty(target.schema.clone());
            writer.plan_update(update, with_ids(&none, &[])?, none)?;
        }
        Ok(writer)
    }

    fn finish(self, insert: &ast::Insert) -> Result<Written> {
        let rows = concat_batches(&self.target.schema, &self.kept)?;
        let returned = Returned { rows, others: OtherItems::default(), other_values: Vec::new() };
        let written =
            Written::new(insert.returning.as_ref(), self.target, &self.alias, returned, self.with, self.context)?;
        Ok(Written { count: self.count, ..written })
    }

    /// Adds defaults and generated columns to the given `columns`, and writes the rows, a batch at a time.
    async fn complete(
        &mut self,
        positions: &[usize],
        columns: &[ArrayRef],
        rows: usize,
        transaction: &mut Transaction,
    ) -> Result<()> {
        let most = if rows > 1 { self.target.rows_at_once(positions)? } else { 1 };
        for first in (0..rows).step_by(most) {
            let count = most.min(rows - first);
            let piece: Vec<_> = columns.iter().map(|array| array.slice(first, count)).collect();
            self.write(self.target.complete(positions, &piece, count)?, transaction).await?;
            if first + count < rows {
                tokio::task::yield_now().await;
            }
        }
        Ok(())
    }

    async fn write(&mut self, mut rows: RecordBatch, transaction: &mut Transaction) -> Result<()> {
        let commands = [(Privilege::Insert, PolicyRows::New), (Privilege::Select, PolicyRows::Stored)];
        self.target.check_policies(&rows, &commands[..1 + usize::from(self.kept_memory.is_some())]).await?;
        let mut deleted = Vec::new();
        let mut free_keys = Vec::new();
        if let (Some(action), Relation::Table(table)) = (self.on_conflict, &self.target.relation) {
            let mut fresh = Vec::new();
            let mut excluded = Vec::new();
            let mut existing = Vec::new();
            let all_keys = fingerprints_of_rows(self.target.relation.keys(), &rows)?;
            for row in 0..rows.num_rows() as u32 {
                let keys = self.arbiters.iter().filter_map(|key| all_keys[*key][row as usize]);
                let is_first = keys.clone().all(|key| !self.keys.contains(&key));
                let found = keys.clone().find_map(|key| table.find(key));
                if is_first && (found.is_none() || !matches!(action, ast::OnConflictAction::DoNothing)) {
                    self.keys.extend(keys.clone());
                }
                match (is_first, found, action) {
                    (true, None, _) => {
                        fresh.push(row);
                        free_keys.extend(keys);
                    }
                    (_, _, ast::OnConflictAction::DoNothing) => {}
                    (true, Some((id, found)), _) => {
                        excluded.push(row);
                        existing.push(with_ids(
                            &RecordBatch::try_new(self.target.schema.clone(), found.columns().to_vec())?,
                            &[id],
                        )?);
                    }
                    (false, ..) => {
                        let error = Code::CardinalityViolation
                            .error("ON CONFLICT DO UPDATE command cannot affect row a second time");
                        return Err(error.hint("Give each key once."));
                    }
                }
            }
            let [fresh, excluded] =
                [fresh, excluded].map(|chosen: Vec<u32>| take_record_batch(&rows, &UInt32Array::from(chosen)));
            rows = fresh?;
            if let (ast::OnConflictAction::DoUpdate(update), Some(first)) = (action, existing.first()) {
                let existing = concat_batches(first.schema_ref(), &existing)?;
                self.target.check_policies(&existing, &READ_AND_UPDATE).await?;
                let assignments = self.plan_update(update, existing, excluded?)?;
                let (ids, updated) = Box::pin(assignments.run(self.target)).await?;
                rows = concat_batches(&self.target.schema, [&rows, &updated.rows])?;
                deleted = ids.of_table;
                match crate::locking::wait_for_rows(self.target.relation.id(), &deleted, &self.target.context) {
                    // The statement cannot just start again once it has written a batch.
                    Err(error) if error.cause == Cause::Outdated && self.count > 0 => {
                        return Err(stardb_storage::Error::Conflict(self.target.name().to_owned()).into());
                    }
                    outcome => outcome?,
                }
            }
        }
        let stored = match deleted.is_empty() {
            true => self.target.store(transaction, &rows, self.on_repeat, |error, _| error),
            false => self.target.edit(transaction, deleted, &rows).map(|()| rows),
        };
        // A key that another transaction has taken since the statement looked is a conflict, and no violation.
        if stored.is_err()
            && let Some(Relation::Table(latest)) = transaction.catalog()?.relation(self.target.name())
            && free_keys.into_iter().any(|key| latest.find(key).is_some())
        {
            return Err(stardb_storage::Error::Conflict(self.target.name().to_owned()).into());
        }
        let rows = stored?;
        self.count += rows.num_rows();
        if let Some(memory) = &self.kept_memory {
            memory.try_grow(width::columns_bytes(rows.columns()))?;
            self.kept.push(rows);
        }
        Ok(())
    }

    /// Plans DO UPDATE over the rows in conflict, paired by their keys.
    fn plan_update(&self, update: &ast::DoUpdate, existing: RecordBatch, excluded: RecordBatch) -> Result<Assignments> {
        let key = self.target.relation.keys()[self.arbiters[0]].columns.clone();
        let rows = Modified::Conflicting { existing, excluded, key };
        Assignments::plan(
            Action::Update(&update.assignments),
            self.target,
            &self.alias,
            rows,
            update.selection.as_ref(),
            self.with,
            self.kept_plan,
        )
    }
}
