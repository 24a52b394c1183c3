//! Declares keys and checks, and tests stored rows against constraints.

use std::sync::Arc;

use arrow::array::RecordBatch;
use stardb_query::PlanContext;
use stardb_query::binder::Plan;
use stardb_storage::{Check, Column, CommitNumber, Constraints, Key, Relation};
use stardb_syntax::{ConstraintKind, ConstraintSpec, Statement, names_in, parse};
use stardb_types::{Code, Error, Result, bail};

use super::columns::{fresh_context, position_of};
use super::quoted;
use crate::write::{compile_check, describe_key};

const MAX_CONSTRAINTS: usize = 256;
const MAX_NAME_BYTES: usize = 63;

pub(super) fn has_constraint(constraints: &Constraints, name: &str) -> bool {
    constraints
        .keys
        .iter()
        .map(|key| &key.name)
        .chain(constraints.checks.iter().map(|check| &check.name))
        .any(|own| own == name)
}

pub(super) fn check_room(constraints: &Constraints) -> Result<()> {
    if constraints.keys.len() + constraints.checks.len() + constraints.indexes.len() >= MAX_CONSTRAINTS {
        bail!(ProgramLimitExceeded, "a stream or table has at most {MAX_CONSTRAINTS} constraints and indexes");
    }
    Ok(())
}

/// A name as PostgreSQL makes it, such as `trips_vehicle_key`, with a number if that is taken.
pub(super) fn free_name(relation: &str, parts: &[String], suffix: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let stem = [&[relation.to_owned()], parts].concat().join("_");
    let stem = &stem[..stem.floor_char_boundary(MAX_NAME_BYTES - suffix.len() - 4)];
    let numbers = std::iter::once(String::new()).chain((1..).map(|number| number.to_string()));
    numbers.map(|number| format!("{stem}_{suffix}{number}")).find(|name| !is_taken(name)).unwrap_or_default()
}

/// Adds a constraint to a relation. `time` is a stream's event time.
pub(super) fn declare(
    ConstraintSpec { name, kind }: &ConstraintSpec,
    (relation, time): (&str, Option<usize>),
    columns: &mut [Column],
    constraints: &mut Constraints,
    context: &PlanContext,
) -> Result<()> {
    check_room(constraints)?;
    let name_for = |parts: &[String], suffix: &str| match name {
        Some(name) if has_constraint(constraints, name) => {
            bail!(DuplicateObject, "constraint \"{name}\" for relation \"{relation}\" already exists")
        }
        Some(name) => Result::<_>::Ok(name.clone()),
        None => Ok(free_name(relation, parts, suffix, |name| has_constraint(constraints, name))),
    };
    match kind {
        ConstraintKind::Key { is_primary: true, .. } if !constraints.primary_key().is_empty() => {
            bail!(InvalidTableDefinition, "multiple primary keys for table \"{relation}\" are not allowed")
        }
        ConstraintKind::Key { columns: names, is_primary } => {
            let positions = names.iter().map(|name| position_of(columns, name)).collect::<Result<Vec<_>>>()?;
            if let Some(name) = (1..).zip(names).find_map(|(next, name)| names[next..].contains(name).then_some(name)) {
                bail!(DuplicateColumn, "column \"{name}\" appears twice in unique constraint");
            }
            if let Some(time) = time.filter(|time| !positions.contains(time)) {
                let error =
                    Code::FeatureNotSupported.error("a unique constraint on a stream must include its event time");
                return Err(error.hint(format_args!("Add the column \"{}\" to it.", columns[time].name)));
            }
            let name = if *is_primary { name_for(&[], "pkey") } else { name_for(names, "key") }?;
            positions.iter().for_each(|position| columns[*position].not_null |= *is_primary);
            constraints.keys.push(Key { name, columns: positions, is_primary: *is_primary });
        }
        ConstraintKind::Check(expression) => {
            let context = fresh_context(context);
            compile_check(columns, expression, &context)?;
            if !context.dependencies.reads().is_empty() || !context.dependencies.models().is_empty() {
                return Err(Error::unsupported("a lookup in a check").hint("Check a generated column instead."));
            }
            let mut used = names_in(expression)?;
            used.retain(|name| position_of(columns, name).is_ok());
            used.dedup();
            let name = name_for(if used.len() == 1 { &used } else { &[] }, "check")?;
            let regions = context.dependencies.regions_used();
            constraints.checks.push(Check { name, expression: expression.clone(), regions });
        }
    }
    Ok(())
}

/// Some of a relation's constraints.
#[derive(Default)]
pub(crate) struct Demands<'a> {
    not_null: Vec<&'a Column>,
    checks: Vec<&'a Check>,
    keys: Vec<&'a Key>,
}

impl<'a> Demands<'a> {
    pub fn all_of(relation: &'a Relation) -> Self {
        Self {
            not_null: relation.columns().iter().filter(|column| column.not_null).collect(),
            checks: relation.checks().iter().collect(),
            keys: relation.keys().iter().collect(),
        }
    }

    /// What one alteration has added that stored rows may not meet.
    pub fn added(before: &Relation, after: &'a Relation) -> Self {
        let is_new = |(position, column): &(usize, &Column)| {
            column.not_null && before.columns().get(*position).map_or(column.missing.is_none(), |old| !old.not_null)
        };
        Self {
            not_null: after.columns().iter().enumerate().filter(is_new).map(|(_, column)| column).collect(),
            checks: after.checks().iter().skip(before.checks().len()).collect(),
            keys: after.keys().iter().skip(before.keys().len()).collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.not_null.is_empty() && self.checks.is_empty() && self.keys.is_empty()
    }

    /// Fails if a row of a relation in the context's snapshot does not meet them. The rows of a stream that were
    /// committed by `since` are known to.
    pub async fn validate(
        &self,
        relation: &Relation,
        since: Option<CommitNumber>,
        context: &PlanContext,
    ) -> Result<()> {
        let first_row = async |sql: String, check: Option<&Check>| -> Result<Option<RecordBatch>> {
            let regions = check.map(|check| check.regions.clone());
            let context =
                Arc::new(PlanContext { since, regions, ..context.at_snapshot(context.eval.snapshot.clone()) });
            let Some(Statement::Query(query)) = parse(&format!("{sql} LIMIT 1"))?.pop() else { return Ok(None) };
            let rows = Plan::new(&query.body, &context).map_err(Error::without_position)?.whole_result().await?;
            Ok((rows.num_rows() > 0).then_some(rows))
        };
        let name = relation.name();
        let all = quoted(name);
        let stream = if let Relation::Stream(stream) = relation { Some(stream) } else { None };
        let unknown = if stream.is_some() && since.is_some() { format!("{all} [NOW]") } else { all.clone() };
        for Column { name: column, .. } in &self.not_null {
            if first_row(format!("SELECT 1 FROM {unknown} WHERE {} IS NULL", quoted(column)), None).await?.is_some() {
                bail!(NotNullViolation, "column \"{column}\" of relation \"{name}\" contains null values");
            }
        }
        for check in &self.checks {
            if first_row(format!("SELECT 1 FROM {unknown} WHERE NOT ({}\n)", check.expression), Some(check))
                .await?
                .is_some()
            {
                bail!(
                    CheckViolation,
                    "check constraint \"{}\" of relation \"{name}\" is violated by some row",
                    check.name
                );
            }
        }
        // A table checks its own keys.
        for (key, stream) in self.keys.iter().filter_map(|key| Some((key, stream?))) {
            let names: Vec<_> =
                key.columns.iter().map(|position| quoted(&relation.columns()[*position].name)).collect();
            let mut conditions: Vec<_> = names.iter().map(|name| format!("{name} IS NOT NULL")).collect();
            let time = quoted(&relation.columns()[stream.definition.indexed.time].name);
            let span = format!("(SELECT min({time}) FROM {unknown}) AND (SELECT max({time}) FROM {unknown})");
            conditions.extend(since.map(|_| format!("{time} BETWEEN {span}")));
            let (names, conditions) = (names.join(", "), conditions.join(" AND "));
            let sql = format!("SELECT {names} FROM {all} WHERE {conditions} GROUP BY {names} HAVING count(*) > 1");
            if let Some(values) = first_row(sql, None).await? {
                return Err(duplicated(&key.name, &values, context));
            }
        }
        Ok(())
    }
}

/// The error for a new key that stored rows repeat.
pub(super) fn duplicated(key: &str, values: &RecordBatch, context: &PlanContext) -> Error {
    let error = Code::UniqueViolation.error(format_args!("could not create unique index \"{key}\""));
    error.detail(format_args!("Key {} is duplicated.", describe_key(values, context)))
}
