//! The plans that check a policy's text, and the rows that a statement writes against the policies.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::logical_expr::lit;
use stardb_storage::{Column, Privilege, Relation};
use stardb_syntax::ast;
use stardb_types::Result;

use super::scope::Field;
use super::select::Targets;
use super::stored::{PolicyRows, as_defined};
use super::typed::Typed;
use super::{Binder, Plan};
use crate::PlanContext;
use crate::execution::nodes;

impl Plan {
    /// The plan that gives a row for each of some whole rows of a relation that the policies refuse.
    pub fn of_refused_rows(
        relation: &Relation,
        rows: RecordBatch,
        commands: &[(Privilege, PolicyRows)],
        context: &Arc<PlanContext>,
    ) -> Result<Self> {
        Self::bind(context, |binder| {
            let given = binder.given_rows(relation.name(), rows)?;
            let condition = binder.policy_condition(relation, &given.items[0], commands)?;
            let refused = nodes::filter(given.plan, Some(condition.unwrap_or(lit(true)).is_not_true()))?;
            let list = vec![("refused".to_owned(), Typed::boolean(lit(true)))];
            binder.sorted_projection(refused, Targets::new(list), &[], Vec::new())
        })
    }

    /// The columns of a new view. One that is a relation's spatial column keeps the kind and the SRID of that.
    pub fn columns_of_view(query: &ast::Query, context: &Arc<PlanContext>) -> Result<Vec<Column>> {
        let mut binder = Binder::new(context);
        let output = binder.query(query)?;
        let output = binder.shown(output)?;
        let declared = |field: &Field| {
            let (id, position) = binder.origins.get(&field.column)?;
            Some(context.eval.snapshot.with_id(*id)?.columns().get(*position)?.data_type.clone())
        };
        let column = |field: &Field| Column::new(&field.name, declared(field).unwrap_or(field.data_type.clone()));
        Ok(output.fields.iter().map(column).collect())
    }
}

/// Binds a new policy's condition, so that the context has what that depends on.
pub fn check_policy(relation: &Relation, condition: &ast::Expr, context: &Arc<PlanContext>) -> Result<()> {
    let mut binder = Binder::new(context);
    let given = binder.given_rows(relation.name(), RecordBatch::new_empty(Column::schema(relation.columns())))?;
    context.dependencies.note_read(relation);
    binder.policy_text(condition, as_defined(given.items[0].clone(), relation, relation)).map(drop)
}

/// Whether a view's query, or a policy of some relation, names a column.
pub fn uses_column(user: &Relation, column: (stardb_storage::ObjectId, usize), context: &PlanContext) -> bool {
    let context = Arc::new(PlanContext::at(
        context.runtime.clone(),
        context.eval.snapshot.clone(),
        context.eval.settings.clone(),
        0,
    ));
    let mut binder = Binder::new(&context);
    if let Relation::View(view) = user {
        _ = binder.view(view);
    }
    let policies = &context.eval.snapshot.properties(user.id()).policies;
    for sql in policies.iter().flat_map(|policy| policy.conditions()) {
        if let Ok(given) = binder.given_rows(user.name(), RecordBatch::new_empty(Column::schema(user.columns()))) {
            binder.note_origins(&given.items[0], user);
            _ = binder.stored_condition(sql, user, &given.items[0], &None);
        }
    }
    context.dependencies.uses_column(column)
}
