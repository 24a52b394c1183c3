//! Replaces continuous queries by their own likes, so that they are planned anew and keep their messages and listeners.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use stardb_functions::Clearance;
use stardb_query::PlanContext;
use stardb_storage::{
    Change, ObjectId, Predecessor, Properties, QueryClauses, QueryDefinition, RelationRef, Snapshot, Transaction,
};
use stardb_types::Result;

pub(super) fn predecessor(query: &QueryDefinition, is_replaced: bool) -> Predecessor {
    Predecessor { id: query.id, home: query.home(), is_replaced }
}

/// Some queries and all that read them, directly or not, oldest first.
pub(super) fn with_readers<'a>(
    queries: impl Iterator<Item = &'a Arc<QueryDefinition>>,
    snapshot: &'a Snapshot,
) -> Vec<Arc<QueryDefinition>> {
    let mut all = BTreeMap::new();
    let mut unvisited = Vec::from_iter(queries);
    while let Some(query) = unvisited.pop() {
        if all.insert(query.id, query.clone()).is_none() {
            unvisited.extend(snapshot.readers_of(query.id));
        }
    }
    all.into_values().collect()
}

pub(super) fn drop_all(queries: &[Arc<QueryDefinition>], transaction: &mut Transaction) -> Result<()> {
    Ok(queries
        .iter()
        .rev()
        .try_for_each(|query| transaction.change(Change::Drop { name: query.name.clone(), id: query.id }))?)
}

/// Gives a new query the owner, the grants and the comments of the one that it replaces.
pub(super) fn pass_on(properties: &Properties, id: ObjectId, transaction: &mut Transaction) -> Result<()> {
    if *properties != Properties::default() {
        transaction.change(Change::SetProperties { id, from: Arc::default(), to: Arc::new(properties.clone()) })?;
    }
    Ok(())
}

/// Creates some dropped queries again, oldest first. `ids` has the successors of the others that they read.
pub(super) fn create_again(
    queries: &[Arc<QueryDefinition>],
    mut ids: HashMap<ObjectId, ObjectId>,
    before: &Snapshot,
    context: &PlanContext,
    transaction: &mut Transaction,
) -> Result<()> {
    for query in queries {
        let id = transaction.new_id();
        let renewed =
            |read: &RelationRef| RelationRef { id: ids.get(&read.id).copied().unwrap_or(read.id), ..read.clone() };
        let clauses = QueryClauses {
            predecessor: Some(predecessor(query, true)),
            since: None,
            ..*query.clauses.clone().unwrap_or_default()
        };
        let reads = query.reads.iter().map(renewed).collect();
        let mut successor = QueryDefinition {
            id,
            reads,
            clauses: Some(Box::new(clauses)),
            dormancy: None,
            area: None,
            ..QueryDefinition::clone(query)
        };
        // A new policy or view may read more. A query that cannot be planned shows its error when it starts.
        if let Ok(bound) =
            stardb_continuous::bound(&successor, &Default::default(), &context.runtime, &transaction.catalog()?)
        {
            let is_new = |read: &RelationRef| successor.reads.iter().all(|known| known.id != read.id);
            successor.reads =
                successor.reads.iter().cloned().chain(bound.dependencies.reads().into_iter().filter(is_new)).collect();
        }
        transaction.change(Change::CreateQuery(Arc::new(successor)))?;
        pass_on(before.properties(query.id), id, transaction)?;
        ids.insert(query.id, id);
    }
    Ok(())
}

/// Renews those of some queries whose [`Clearance`] the transaction has changed since a snapshot.
fn renew<'a>(
    queries: impl Iterator<Item = &'a Arc<QueryDefinition>>,
    before: &Snapshot,
    now: &'a Snapshot,
    context: &PlanContext,
    transaction: &mut Transaction,
) -> Result<()> {
    let has_changed = |query: &&Arc<QueryDefinition>| Clearance::of(query, before) != Clearance::of(query, now);
    let renewed = with_readers(queries.filter(has_changed), now);
    drop_all(&renewed, transaction)?;
    create_again(&renewed, HashMap::new(), now, context, transaction)
}

pub(super) fn renew_readers_of(
    relation: ObjectId,
    before: &Snapshot,
    context: &PlanContext,
    transaction: &mut Transaction,
) -> Result<()> {
    let now = transaction.catalog()?;
    renew(now.readers_of(relation), before, &now, context, transaction)
}

/// Renews a user's queries after ALTER USER. The context has the snapshot from before that.
pub fn renew_queries_of(user: &str, context: &PlanContext, transaction: &mut Transaction) -> Result<()> {
    let now = transaction.catalog()?;
    let own = now.queries().filter(|query| query.creator().is_some_and(|creator| creator.user == user));
    renew(own, &context.eval.snapshot, &now, context, transaction)
}
