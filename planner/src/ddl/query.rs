//! CREATE [OR REPLACE] CONTINUOUS QUERY, and the target of its INTO.

use std::sync::Arc;

use stardb_continuous::{self as continuous, NewQuery};
use stardb_query::PlanContext;
use stardb_storage::{
    Change, Column, Micros, Properties, QueryClauses, QueryDefinition, QueryTarget, Relation, StreamDefinition,
    Transaction, Type,
};
use stardb_syntax::QuerySpec;
use stardb_types::value::Coercion;
use stardb_types::{Code, Error, OutputColumn, Result, bail};

use super::access::take_ownership;
use super::columns::stream_columns;
use super::renewal::{create_again, drop_all, pass_on, predecessor, with_readers};
use crate::StatementOutcome;
use crate::write::Target;

pub(super) async fn create(
    name: String,
    spec: &QuerySpec,
    context: &Arc<PlanContext>,
    transaction: &mut Transaction,
) -> Result<StatementOutcome> {
    if !context.parameters.types().is_empty() {
        return Err(Error::unsupported("a parameter in CREATE CONTINUOUS QUERY"));
    }
    let (limits, mut clauses) = continuous::options_of(&spec.options, &context.eval.locale())?;
    let replaced = match context.eval.snapshot.relation(&name).filter(|_| spec.replace) {
        Some(Relation::Query(replaced)) => Some(replaced),
        Some(other) => bail!(WrongObjectType, "\"{name}\" is a {}, not a continuous query", other.kind()),
        None => None,
    };
    let snapshot = &context.eval.snapshot;
    let dropped = with_readers(replaced.into_iter(), snapshot);
    drop_all(&dropped, transaction)?;
    clauses.predecessor = match replaced {
        Some(replaced) => Some(predecessor(replaced, true)),
        None => transaction
            .committed()
            .relation(&name)
            .and_then(Relation::as_query)
            .map(|dropped| predecessor(dropped, false)),
    };
    let now = |transaction: &mut Transaction| Ok::<_, Error>(Arc::new(context.at_snapshot(transaction.snapshot()?)));
    if let Some(target) = &spec.target {
        let columns = continuous::columns_of(&spec.query, &*now(transaction)?)?;
        if transaction.catalog()?.relation(target).is_none() {
            create_target(target, &columns, transaction)?;
            take_ownership(target, context, transaction)?;
            context.eval.client.notice(format_args!(
                "stream \"{target}\" has been created, and keeps its rows until it is given a retention"
            ))?;
        }
        clauses.target = Some(target_for(&Target::new(target, &now(transaction)?)?, &columns)?);
    }
    if let Some(replaced) = replaced {
        clauses.since = since_of_successor(&clauses, spec, replaced, context)?;
    }
    let planning = PlanContext { results: context.results.clone(), ..context.at_snapshot(transaction.snapshot()?) };
    let program =
        continuous::define(NewQuery { id: transaction.new_id(), name, limits, clauses }, &spec.query, &planning)
            .await?;
    planning.eval.client.take_effects().into_iter().try_for_each(|notice| context.eval.client.request(notice))?;
    transaction.change(Change::CreateQuery(program.definition.clone()))?;
    if let Some(replaced) = replaced {
        let successor = &program.definition;
        // The query runs with its new creator's rights, which its old owner may lack.
        pass_on(&Properties { owner: None, ..snapshot.properties(replaced.id).clone() }, successor.id, transaction)?;
        let readers = Vec::from_iter(dropped.iter().filter(|query| query.id != replaced.id).cloned());
        check_readers(&readers, replaced, successor)?;
        create_again(&readers, [(replaced.id, successor.id)].into(), snapshot, context, transaction)?;
    }
    Ok(StatementOutcome::CreatedQuery(program))
}

/// A query goes on from where the one that it replaces has stopped, unless it has an earlier `since` and another target.
fn since_of_successor(
    clauses: &QueryClauses,
    spec: &QuerySpec,
    replaced: &QueryDefinition,
    context: &PlanContext,
) -> Result<Option<Micros>> {
    let has_same_target = clauses.target.as_ref().zip(replaced.target()).is_some_and(|(own, old)| own.id == old.id);
    if clauses.since.is_some() {
        if !has_same_target {
            return Ok(clauses.since);
        }
        context.eval.client.notice(format_args!(
            "since is passed over, and \"{}\" goes on from its latest instant; to go through the stored rows again, drop it first",
            replaced.name
        ))?;
    }
    // One that is to follow the commits first goes through the rows that the other has not come to.
    let is_behind = replaced.lateness().is_some();
    let follows_commits = clauses.lateness.is_none() && spec.query.slide.is_none();
    Ok((is_behind && follows_commits).then_some(context.eval.statement_time + 1))
}

fn check_readers(
    readers: &[Arc<QueryDefinition>],
    replaced: &QueryDefinition,
    successor: &QueryDefinition,
) -> Result<()> {
    if let Some(reader) = readers.first() {
        let is_delayed = |query: &QueryDefinition| query.lateness().is_some() || query.limits.tolerance.is_some();
        if successor.columns != replaced.columns || is_delayed(successor) && !is_delayed(replaced) {
            let message = format!(
                "continuous query \"{}\" reads \"{}\", so that must keep its columns and cannot gain a lateness or a max_error",
                reader.name, replaced.name
            );
            return Err(Code::InvalidTableDefinition.error(message).hint("Drop the reader first."));
        }
    }
    Ok(())
}

/// Creates a stream with a query's columns. Its event time is the one named `time`, or as in CREATE STREAM.
fn create_target(name: &str, columns: &[OutputColumn], transaction: &mut Transaction) -> Result<()> {
    let columns = Vec::from_iter(columns.iter().map(|column| Column::new(&column.name, column.data_type.clone())));
    super::check_storable(&columns)?;
    let has_time = columns.iter().any(|column| column.name == "time" && column.data_type == Type::Timestamptz);
    let options = Vec::from_iter(has_time.then(|| ("time".to_owned(), Some("time".to_owned()))));
    let (columns, indexed) = stream_columns(columns, &options)?;
    let stream = StreamDefinition::new(transaction.new_id(), name.to_owned(), columns, indexed);
    Ok(transaction.change(Change::CreateStream(Arc::new(stream)))?)
}

/// Columns go to those of the same names. If some have none, all go by position, as in INSERT.
fn target_for(target: &Target, columns: &[OutputColumn]) -> Result<QueryTarget> {
    if target.relation.is_temporary() {
        return Err(Error::unsupported("INTO a temporary table"));
    }
    let named = |column: &OutputColumn| target.columns().iter().position(|own| own.name == column.name);
    let positions = columns.iter().map(named).collect::<Option<Vec<_>>>();
    let positions = positions.unwrap_or_else(|| target.implied_positions().take(columns.len()).collect());
    let is_misplaced = |(column, position): (&OutputColumn, &usize)| named(column).is_some_and(|own| own != *position);
    if let Some(missing) = columns.iter().find(|column| named(column).is_none())
        && (positions.len() < columns.len() || columns.iter().zip(&positions).any(is_misplaced))
    {
        let error = Code::UndefinedColumn.error(format_args!(
            "column \"{}\" of relation \"{}\" does not exist",
            missing.name,
            target.name()
        ));
        return Err(error.hint("Give the query's columns the target's names, or its order."));
    }
    for (column, position) in columns.iter().zip(&positions) {
        target.refuse_generated(*position)?;
        let own = &target.columns()[*position];
        if Coercion::between(&column.data_type, &own.data_type).is_none_or(|coercion| coercion == Coercion::Explicit) {
            bail!(
                DatatypeMismatch,
                "column \"{}\" is of type {} but expression is of type {}",
                own.name,
                own.data_type.base(),
                column.data_type.base()
            );
        }
    }
    let is_unfilled = |position: &usize| {
        let own = &target.columns()[*position];
        own.not_null && own.computed.is_none() && !positions.contains(position) && !target.is_event_time(*position)
    };
    if let Some(position) = (0..target.columns().len()).find(is_unfilled) {
        bail!(
            NotNullViolation,
            "the query has no value for column \"{}\" of relation \"{}\"",
            target.columns()[position].name,
            target.name()
        );
    }
    Ok(QueryTarget { id: target.relation.id(), columns: positions })
}
