//! DELETE FROM star.messages, which removes messages that the continuous queries keep.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use datafusion::sql::sqlparser::ast;
use stardb_query::PlanContext;
use stardb_query::binder::Plan;
use stardb_storage::{Change, Relation, Transaction};
use stardb_syntax::{Statement, normalise, parse};
use stardb_types::{Error, Result};

use super::Written;

pub(super) fn is_messages(from: &ast::TableWithJoins) -> bool {
    let ast::TableFactor::Table { name, .. } = &from.relation else { return false };
    name.0.iter().filter_map(ast::ObjectNamePart::as_ident).map(normalise).eq(["star", "messages"])
}

/// A message goes whole if any of its parts matches.
pub(super) async fn delete(
    delete: &ast::Delete,
    from: &ast::TableWithJoins,
    with: Option<&ast::With>,
    context: &Arc<PlanContext>,
    transaction: &mut Transaction,
) -> Result<Written> {
    let Some(Statement::Query(mut query)) = parse("SELECT DISTINCT query, seq FROM star.messages")?.pop() else {
        return Err(Error::internal("a query is a query"));
    };
    let (ast::SetExpr::Select(select), None, None) = (&mut *query.body.body, &delete.using, &delete.returning) else {
        return Err(Error::unsupported("USING or RETURNING in a DELETE of messages"));
    };
    select.from = vec![from.clone()];
    select.selection.clone_from(&delete.selection);
    query.body.with = with.cloned();
    let plan = Plan::new(&query.body, context)?;
    let mut count = 0;
    if !context.parameters.is_describing() {
        let found = plan.whole_result().await?;
        let mut by_query = BTreeMap::<_, Vec<u64>>::new();
        for (name, seq) in found
            .column(0)
            .as_string::<i32>()
            .iter()
            .flatten()
            .zip(found.column(1).as_primitive::<Int64Type>().values())
        {
            by_query.entry(name).or_default().push(*seq as u64);
        }
        for (name, mut seqs) in by_query {
            let query = context.eval.snapshot.relation(name).and_then(Relation::as_query);
            let Some(query) = query.filter(|query| stardb_continuous::keeps_messages(query)) else { continue };
            context.eval.rights().require_control(&Relation::Query(query.clone()))?;
            seqs.sort_unstable();
            count += seqs.len();
            transaction.change(Change::DeleteMessages { query: query.id, seqs })?;
        }
    }
    Ok(Written { count, returning: None })
}
