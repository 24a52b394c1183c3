//! Runs or describes one statement.

use std::sync::Arc;

use futures::TryStreamExt;
use stardb_continuous as continuous;
use stardb_functions::blocking;
use stardb_query::PlanContext;
use stardb_query::binder::{Plan, scalar};
use stardb_storage::{Snapshot, Transaction, Type};
use stardb_syntax::{Definition, Expression, Object, Statement, select_columns};
use stardb_types::value::Value;
use stardb_types::{Error, OutputColumn, Result, Rows, bail, width};

use crate::cache::StatementCache;
use crate::copy::{CopyIn, CopyOut};
use crate::write::{self, Written};
use crate::{StatementOutcome, ddl, locking};

/// The snapshot that a statement needs. It includes the transaction's own rows only if the statement may read them.
pub fn snapshot_for(
    statement: &Statement,
    cache: Option<&StatementCache>,
    transaction: &mut Transaction,
) -> Result<Arc<Snapshot>> {
    let reads_rows = |insert| match cache {
        Some(cache) => *cache.reads_rows.get_or_init(|| write::reads_rows(insert)),
        None => write::reads_rows(insert),
    };
    Ok(match statement {
        _ if !transaction.has_writes() => transaction.catalog()?,
        Statement::CopyFrom { .. } => transaction.catalog()?,
        Statement::Insert(insert, None) if !reads_rows(insert) => transaction.catalog()?,
        Statement::BulkInsert(insert, rows) if !reads_rows(insert) && !rows.may_have_subquery() => {
            transaction.catalog()?
        }
        _ => blocking(transaction.is_large(), || transaction.snapshot())?,
    })
}

/// Runs any statement but a [`Statement::Session`]. A prepared statement passes the same `cache` each time.
///
/// The large futures are boxed, because this function's future is moved for every INSERT.
pub async fn execute(
    statement: &Statement,
    cache: Option<&StatementCache>,
    context: &Arc<PlanContext>,
    transaction: &mut Transaction,
) -> Result<StatementOutcome> {
    if let Some(cache) = cache
        && cache.insert_row(statement, context, transaction)?
    {
        return Ok(StatementOutcome::Done("INSERT 0 1".to_owned()));
    }
    if let Some((verb, written)) = write(statement, cache, context, transaction).await? {
        let tag = format!("{verb} {}", written.count);
        return Ok(match written.returning {
            Some(plan) => StatementOutcome::Rows(plan.run().await?, Some(tag)),
            None => StatementOutcome::Done(tag),
        });
    }
    Ok(match statement {
        Statement::Query(query) | Statement::CopyTo { query, .. } if query.is_continuous() => {
            let id = transaction.new_id();
            let new = continuous::NewQuery::plain(id, format!("sync_{}", id.0));
            let program = Box::pin(continuous::define(new, query, context)).await?;
            StatementOutcome::StartedQuery(program.clone(), Box::pin(program.first_result(context)).await?)
        }
        Statement::Query(query) => {
            let rows = match cache {
                Some(cache) => cache.query.run(&query.body, context).await?,
                None => Plan::new(&query.body, context)?.run().await?,
            };
            let rows = if context.dependencies.locks_rows() {
                Box::pin(locked(rows, context, transaction)).await?
            } else {
                rows
            };
            StatementOutcome::Rows(rows, None)
        }
        Statement::Explain { query, analyze } => {
            if context.eval.rights().user().is_some()
                && Plan::new(&query.body, context)?.context.dependencies.has_policy()
            {
                bail!(
                    InsufficientPrivilege,
                    "permission denied: a plan would show figures of rows that a policy hides"
                );
            }
            let (mut lines, is_evaluated) =
                if query.is_continuous() { continuous::explain(query, context)? } else { (Vec::new(), true) };
            if is_evaluated {
                let indent = if lines.is_empty() { "" } else { "  " };
                let plan = Box::pin(Plan::new(&query.body, context)?.explain(*analyze)).await?;
                lines.extend(plan.into_iter().map(|line| format!("{indent}{line}")));
            }
            if *analyze {
                let profiles = continuous::profiles(query, context)?;
                match (query.is_continuous(), profiles.is_empty()) {
                    (true, true) => context
                        .eval
                        .client
                        .notice("no named continuous query has this text, so there are no figures")?,
                    (true, false) if !is_evaluated => lines = profiles,
                    _ => lines.extend(profiles),
                }
            }
            let rows: Vec<_> = lines.into_iter().map(|line| vec![line.into()]).collect();
            StatementOutcome::Rows(Rows::of_values(explain_columns(), &rows)?, Some("EXPLAIN".to_owned()))
        }
        Statement::CopyFrom { relation, columns, format } => {
            StatementOutcome::CopyIn(Box::new(CopyIn::new(relation, columns, format, context)?))
        }
        Statement::CopyTo { query, whole, format } => {
            // As in PostgreSQL, COPY of a whole relation leaves generated columns out, so that it can be copied back
            // in.
            let stored = whole.as_ref().and_then(|name| context.eval.snapshot.relation(name)).map(|relation| {
                let columns = relation.columns().iter().filter(|column| !column.hidden && !column.is_generated());
                select_columns(relation.name(), &columns.map(|column| column.name.clone()).collect::<Vec<_>>())
            });
            let rows = Plan::new(&stored.transpose()?.as_ref().unwrap_or(query).body, context)?.run().await?;
            let encoder = CopyOut::new(format, rows.columns.clone(), context.eval.locale())?;
            StatementOutcome::CopyOut(rows, encoder)
        }
        Statement::Define(definition) => Box::pin(ddl::run(definition, context, transaction)).await?,
        Statement::Unneeded(tag, reason) => {
            context.eval.client.notice(reason)?;
            StatementOutcome::Done((*tag).to_owned())
        }
        _ => return Err(Error::internal("the statement is the session's to run")),
    })
}

/// The columns of a statement's result, if it has any. This also infers its parameters' types in
/// `context`, and changes nothing.
pub async fn describe(
    statement: &Statement,
    context: &Arc<PlanContext>,
    transaction: &mut Transaction,
) -> Result<Option<Vec<OutputColumn>>> {
    Ok(match statement {
        Statement::Query(query) => Some(Plan::new(&query.body, context)?.columns),
        Statement::Explain { query, .. } => Plan::new(&query.body, context).map(|_| Some(explain_columns()))?,
        Statement::CopyTo { query, .. }
        | Statement::Define(Definition::Create {
            object: Object::TableAs { query, .. } | Object::Model { query, .. },
            ..
        }) => Plan::new(&query.body, context).map(|_| None)?,
        Statement::Define(Definition::Create { object: Object::Region(shape), .. }) => {
            scalar::evaluate(shape, &Type::GEOMETRY, None, context).await.map(|_| None)?
        }
        _ => write(statement, None, context, transaction)
            .await?
            .and_then(|(_, written)| Some(written.returning?.columns)),
    })
}

/// The values that EXECUTE gives a prepared statement.
pub async fn arguments(
    given: &[Expression],
    types: &[Type],
    context: &Arc<PlanContext>,
) -> Result<Vec<Value<'static>>> {
    if given.len() != types.len() {
        bail!(SyntaxError, "the prepared statement takes {} parameters, not {}", types.len(), given.len());
    }
    let mut values = Vec::new();
    for (Expression(expr), data_type) in given.iter().zip(types) {
        values.push(scalar::evaluate(expr, data_type, None, context).await?);
    }
    Ok(values)
}

/// Reads all rows of a query with FOR UPDATE, since none may be sent before all are locked.
async fn locked(rows: Rows, context: &PlanContext, transaction: &mut Transaction) -> Result<Rows> {
    let memory = context.runtime.memory.reservation("Result");
    let counted = rows.batches.and_then(|batch| {
        let grown = memory.try_grow(width::columns_bytes(batch.columns()));
        std::future::ready(grown.map(|()| batch).map_err(Error::from))
    });
    let batches = counted.try_collect().await?;
    locking::confirm_locks(context, transaction)?;
    Ok(Rows::ready(rows.columns, batches))
}

fn explain_columns() -> Vec<OutputColumn> {
    vec![OutputColumn::new("QUERY PLAN", Type::Text)]
}

async fn write(
    statement: &Statement,
    cache: Option<&StatementCache>,
    context: &Arc<PlanContext>,
    transaction: &mut Transaction,
) -> Result<Option<(&'static str, Written)>> {
    let kept_plan = cache.map(|cache| &cache.query);
    Ok(Some(match statement {
        Statement::Insert(insert, with) => {
            ("INSERT 0", Box::pin(write::insert(insert, with.as_deref(), kept_plan, context, transaction)).await?)
        }
        Statement::BulkInsert(insert, rows) => {
            ("INSERT 0", Box::pin(write::insert_rows(insert, rows, context, transaction)).await?)
        }
        Statement::Update(update, with) => {
            ("UPDATE", Box::pin(write::update(update, with.as_deref(), kept_plan, context, transaction)).await?)
        }
        Statement::Delete(delete, with) => {
            ("DELETE", Box::pin(write::delete(delete, with.as_deref(), kept_plan, context, transaction)).await?)
        }
        _ => return Ok(None),
    }))
}
