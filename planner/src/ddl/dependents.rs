//! Finds what reads a column that is to be dropped.

use std::sync::Arc;

use stardb_query::PlanContext;
use stardb_storage::{Relation, Transaction};
use stardb_types::{Code, Result};

use crate::dropping::{drop_dependent, drop_readers};
use crate::write::Target;

/// Drops the continuous queries that use a column, or without `cascade` fails if there are any. It also fails if a
/// generated column looks things up in it.
pub(super) fn release_column(
    relation: &Relation,
    position: usize,
    cascade: bool,
    now: &Arc<PlanContext>,
    statement: &PlanContext,
    transaction: &mut Transaction,
) -> Result<()> {
    let snapshot = &now.eval.snapshot;
    let column = (relation.id(), position);
    let refusal = |user: String| {
        let name = &relation.columns()[position].name;
        Code::DependentObjectsStillExist.error(format_args!("cannot drop column \"{name}\" because {user}"))
    };
    for other in snapshot.stored_relations() {
        let has_text = matches!(other, Relation::View(_)) || !snapshot.properties(other.id()).policies.is_empty();
        if has_text && stardb_query::binder::uses_column(other, column, now) {
            match other {
                Relation::View(_) if cascade => drop_dependent(other, statement, transaction)?,
                Relation::View(view) => {
                    return Err(refusal(format!("view \"{}\" reads it", view.name))
                        .hint("Drop the view first, or add CASCADE."));
                }
                _ => return Err(refusal(format!("a policy of \"{}\" reads it", other.name()))),
            }
        }
        for (position, own) in other.columns().iter().enumerate().filter(|(_, own)| own.uses().is_some()) {
            let generated = Target::of(other.clone(), now).generated(position)?;
            if generated.is_some_and(|generated| generated.context.dependencies.uses_column(column)) {
                return Err(refusal(format!("column \"{}\" of \"{}\" is generated from it", own.name, other.name())));
            }
        }
    }
    let readers = snapshot.readers_of(relation.id());
    let mut users = readers.filter(|query| {
        stardb_storage::interrupt::check();
        stardb_continuous::uses_column(query, column, &Default::default(), &now.runtime, snapshot)
    });
    match if cascade { None } else { users.next() } {
        Some(query) => Err(refusal(format!("continuous query \"{}\" reads it", query.name))
            .hint("Drop the query first, or add CASCADE.")),
        None => drop_readers(users, statement, transaction),
    }
}
