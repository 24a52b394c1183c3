//! What names a stored row in a statement: `ctid`, and the locks of FOR UPDATE and FOR SHARE.

use std::ops::ControlFlow;

use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use stardb_functions::scalar::locking::{NOWAIT, SKIP_LOCKED, WAIT};
use stardb_storage::Type;
use stardb_syntax::{ast, normalise};
use stardb_types::{Error, Result, bail};

use super::Binder;
use super::from::Joined;
use super::literal::integer;
use super::query::Output;
use super::scope::{Field, Visibility};
use super::select::last_name;
use super::typed::Typed;
use crate::execution::nodes;

/// The name of the field that holds a table's row id, which no statement can write.
pub(super) const ROW_ID: &str = "the id that a row of a table has for as long as no statement changes it";

pub(super) fn names_ctid(node: &impl ast::Visit) -> bool {
    let found = ast::visit_expressions(node, |expr| {
        let name = match expr {
            ast::Expr::Identifier(name) => Some(name),
            ast::Expr::CompoundIdentifier(names) => names.last(),
            _ => None,
        };
        let is_ctid = name.is_some_and(|name| name.value.len() == 4 && normalise(name) == "ctid");
        if is_ctid { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    found.is_break()
}

/// A table whose rows a SELECT locks.
pub(super) struct LockedTable {
    id: i64,
    is_shared: bool,
    waiting: i32,
}

impl Binder<'_> {
    /// Adds `ctid` to the item of a scan, from the fields that name its rows, unless a column has that name.
    pub(super) fn add_ctid(&mut self, joined: &mut Joined, id: &[Field]) -> Result<()> {
        if joined.items[0].fields.iter().all(|field| field.name != "ctid") {
            let ctid = self.resolved("tid of", id.iter().map(Field::typed).collect())?;
            let column = self.fresh_column("ctid");
            joined.plan = nodes::extend(joined.plan.clone(), [nodes::named(ctid.expr, &column)])?;
            joined.items[0]
                .fields
                .push(Field { visibility: Visibility::Hidden, ..Field::new("ctid", column, Type::Tid) });
        }
        Ok(())
    }

    /// The tables among the items in scope that some clauses lock, each with its rows' ids.
    pub(super) fn locked_tables(&mut self, clauses: &[ast::LockClause]) -> Result<Vec<(LockedTable, Typed)>> {
        let mut locked = Vec::new();
        for ast::LockClause { lock_type, of, nonblock } in clauses {
            let name = of.as_ref().map(last_name).transpose()?;
            name.iter().try_for_each(|name| self.item(name).map(drop))?;
            let items = self.level().items.clone();
            for item in items.iter().filter(|item| name.is_none() || item.name == name) {
                let id = item.fields.iter().find(|field| field.name == ROW_ID);
                let Some((id, table)) =
                    id.and_then(|id| Some((id, self.context.eval.snapshot.with_id(self.origins.get(&id.column)?.0)?)))
                else {
                    return Err(Error::unsupported("FOR UPDATE or FOR SHARE of anything but a table")
                        .hint("Name the tables after OF."));
                };
                if item.presence.is_some() {
                    bail!(FeatureNotSupported, "FOR UPDATE cannot be applied to the nullable side of an outer join");
                }
                self.grants().require(table, stardb_storage::Privilege::Update)?;
                let waiting = match nonblock {
                    None => WAIT,
                    Some(ast::NonBlock::Nowait) => NOWAIT,
                    Some(ast::NonBlock::SkipLocked) => SKIP_LOCKED,
                };
                let is_shared = *lock_type == ast::LockType::Share;
                locked.push((LockedTable { id: table.id().0 as i64, is_shared, waiting }, id.typed()));
            }
        }
        Ok(locked)
    }

    fn lock_call(&self, function: &str, table: &LockedTable, row: Typed, more: Option<Typed>) -> Result<Expr> {
        let operands = [Typed::new(lit(table.id), Type::Int8), row, Typed::boolean(lit(table.is_shared))];
        Ok(self.resolved(function, operands.into_iter().chain(more).collect())?.expr)
    }

    /// Leaves out the rows that SKIP LOCKED skips.
    pub(super) fn without_locked(&self, plan: LogicalPlan, locked: &[(LockedTable, Typed)]) -> Result<LogicalPlan> {
        let skipping = locked.iter().filter(|(table, _)| table.waiting == SKIP_LOCKED);
        let conditions = skipping.map(|(table, row)| self.lock_call("row is free", table, row.clone(), None));
        nodes::filter(plan, nodes::all_of(conditions.collect::<Result<_>>()?))
    }

    /// Locks the rows of a result whose last fields are their ids in some tables, and takes those fields out.
    pub(super) fn locking(&self, mut output: Output, tables: &[LockedTable]) -> Result<Output> {
        let ids = output.fields.split_off(output.fields.len() - tables.len());
        let lock = |(table, id): (&LockedTable, &Field)| {
            self.lock_call("lock row", table, id.typed(), Some(integer(table.waiting)))
        };
        let locks = tables.iter().zip(&ids).map(lock).collect::<Result<_>>()?;
        self.context.dependencies.note_locking();
        output.plan = nodes::filter(output.plan, nodes::all_of(locks))?;
        Ok(output)
    }
}
