//! CREATE VIEW and ALTER VIEW.

use std::sync::Arc;

use stardb_query::PlanContext;
use stardb_query::binder::Plan;
use stardb_storage::{Change, Column, Relation, Rename, SqlView, StoredSql, Transaction, Type};
use stardb_syntax::{Alteration, Options, Query};
use stardb_types::value::Value;
use stardb_types::{Error, Result, bail};

use super::columns::{check_names, fresh_context, position_of};
use super::renewal::renew_readers_of;

/// A text that has just been bound in a context of its own.
pub(super) fn stored_sql(text: &str, context: &PlanContext) -> Result<StoredSql> {
    let reads = context.dependencies.named_reads();
    if reads.iter().filter_map(|read| context.eval.snapshot.relation(&read.name)).any(Relation::is_temporary) {
        return Err(Error::unsupported("a temporary table in a view or a policy"));
    }
    Ok(StoredSql {
        text: text.to_owned(),
        zone: context.eval.settings.get("TimeZone")?.to_owned(),
        day_first: context.eval.locale().day_first,
        regions: context.dependencies.regions_used(),
        reads,
    })
}

fn set_options(view: &mut SqlView, options: &Options) -> Result<()> {
    for (name, value) in options {
        let is_on =
            value.as_ref().map(|text| Ok::<_, Error>(Value::parse(text, &Type::Bool, &Default::default())?.bool()));
        match (name.as_str(), is_on.transpose()?) {
            ("security_invoker", is_on) => view.security_invoker = is_on,
            // A view's own conditions are tested before its reader's in any case.
            ("security_barrier", _) => {}
            _ => bail!(InvalidParameterValue, "unrecognized view option \"{name}\""),
        }
    }
    Ok(())
}

fn put(from: Option<&Arc<SqlView>>, to: SqlView, context: &PlanContext, transaction: &mut Transaction) -> Result<()> {
    let before = transaction.catalog()?;
    let id = to.id;
    transaction.change(Change::PutView { from: from.cloned(), to: Arc::new(to) })?;
    renew_readers_of(id, &before, context, transaction)
}

pub(super) fn create(
    name: String,
    (names, options, query): (&[String], &Options, &Query),
    replace: bool,
    context: &PlanContext,
    transaction: &mut Transaction,
) -> Result<()> {
    let replaced = match context.eval.snapshot.relation(&name).filter(|_| replace) {
        Some(Relation::View(view)) => Some(view),
        Some(other) => bail!(WrongObjectType, "\"{name}\" is a {}, not a view", other.kind()),
        None => None,
    };
    let binding = fresh_context(context);
    let mut columns = Plan::columns_of_view(query.snapshot_only()?, &binding)?;
    if names.len() > columns.len() {
        bail!(SyntaxError, "CREATE VIEW specifies more column names than columns");
    } else if binding.dependencies.locks_rows() {
        return Err(Error::unsupported("FOR UPDATE or FOR SHARE in a view"));
    }
    columns.iter_mut().zip(names).for_each(|(column, name)| column.name.clone_from(name));
    super::check_storable(&columns)?;
    let id = replaced.map_or_else(|| transaction.new_id(), |view| view.id);
    let renames = replaced.map(|view| view.renames.clone()).unwrap_or_default();
    let mut view =
        SqlView { id, name, columns, query: stored_sql(&query.text, &binding)?, security_invoker: None, renames };
    set_options(&mut view, options)?;
    let is_kept = |(old, new): (&Column, &Column)| old.name == new.name && old.data_type.base() == new.data_type.base();
    if replaced.is_some_and(|old| {
        old.columns.len() > view.columns.len() || !old.columns.iter().zip(&view.columns).all(is_kept)
    }) {
        bail!(InvalidTableDefinition, "cannot drop, rename or change the type of a column of view \"{}\"", view.name);
    } else if binding.dependencies.reads().iter().any(|read| read.id == id) {
        bail!(InvalidObjectDefinition, "view \"{}\" would read itself", view.name);
    }
    put(replaced, view, context, transaction)
}

pub(super) fn alter(
    from: &Arc<SqlView>,
    alteration: &Alteration,
    context: &PlanContext,
    transaction: &mut Transaction,
) -> Result<()> {
    let mut to = SqlView::clone(from);
    match alteration {
        Alteration::Rename(name) => {
            to.renames.push(Rename { column: None, from: std::mem::replace(&mut to.name, name.clone()) })
        }
        Alteration::RenameColumn { from, to: name } => {
            let position = position_of(&to.columns, from)?;
            to.columns[position].name.clone_from(name);
            to.renames.push(Rename { column: Some(position), from: from.clone() });
            check_names(&to.columns)?;
        }
        Alteration::Set(options) => set_options(&mut to, options)?,
        _ => return Err(Error::unsupported("that change to a view").hint("Use CREATE OR REPLACE VIEW.")),
    }
    put(Some(from), to, context, transaction)
}
