//! CREATE TABLE: from its columns, from those of another relation, or from a query.

use std::sync::Arc;

use futures::TryStreamExt;
use stardb_query::PlanContext;
use stardb_query::binder::Plan;
use stardb_storage::{Change, Column, Computed, Privilege, TableDefinition, Transaction};
use stardb_syntax::Object;
use stardb_types::{Error, Result};

use super::access::relation;
use super::columns::declared_columns;
use super::constraints::declare;
use crate::write::Target;

/// Returns the command's tag.
pub(super) async fn create(
    name: &str,
    object: &Object,
    context: &Arc<PlanContext>,
    transaction: &mut Transaction,
) -> Result<String> {
    let mut table = TableDefinition::new(transaction.new_id(), name.to_owned(), Vec::new());
    table.temporary = object.temporary();
    if table.temporary.is_some() && context.eval.snapshot.relation(name).is_some_and(|other| !other.is_temporary()) {
        return Err(Error::unsupported("a temporary table with the name of a lasting relation"));
    }
    let mut plan = None;
    match object {
        Object::Table { columns, constraints, .. } => {
            table.columns = declared_columns(columns, context, transaction)?;
            for spec in constraints {
                declare(spec, (&table.name, None), &mut table.columns, &mut table.constraints, context)?;
            }
        }
        Object::TableLike { source, with_defaults, .. } => {
            let source = relation(source, context)?;
            context.eval.rights().require(source, Privilege::Select)?;
            let copy = |column: &Column| Column {
                not_null: column.not_null,
                computed: column
                    .computed
                    .clone()
                    .filter(|computed| *with_defaults && matches!(computed, Computed::Default(_))),
                ..Column::new(&column.name, column.data_type.clone())
            };
            table.columns = source.columns().iter().filter(|column| !column.hidden).map(copy).collect();
        }
        Object::TableAs { query, with_rows, .. } => {
            let query = Plan::new(query.snapshot_only()?, context)?;
            table.columns =
                query.columns.iter().map(|column| Column::new(&column.name, column.data_type.clone())).collect();
            plan = with_rows.then_some(query);
        }
        _ => return Err(Error::internal("the object is no table")),
    }
    super::check_storable(&table.columns)?;
    transaction.change(Change::CreateTable(Arc::new(table)))?;
    let Some(plan) = plan else { return Ok("CREATE TABLE".to_owned()) };
    let created =
        transaction.catalog()?.relation(name).cloned().ok_or_else(|| Error::internal("the new table is missing"))?;
    let target = Target::of(created, context);
    let mut batches = plan.run().await?.batches;
    let mut count = 0;
    while let Some(batch) = batches.try_next().await? {
        target.edit(transaction, Vec::new(), &batch)?;
        count += batch.num_rows();
    }
    Ok(format!("SELECT {count}"))
}
