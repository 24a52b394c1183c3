//! An item of FROM that is a name: a WITH query, a relation, or a system view.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, LogicalPlan};
use stardb_storage::{Column, Privilege, Relation};
use stardb_syntax::{Window, ast, is_user_schema, normalise};
use stardb_types::{Error, Result, bail};

use super::Binder;
use super::from::{Joined, rows_of};
use super::kept::Scanned;
use super::modify::with_id_field;
use super::row_ids::ROW_ID;
use super::scope::{Field, Item, Visibility};
use super::stored::{PolicyRows, as_defined};
use crate::execution::nodes;
use crate::scan::table::TableRows;
use crate::scan::{LeafSource, StreamSource};

impl Binder<'_> {
    pub(super) fn named_item(
        &mut self,
        name: &ast::ObjectName,
        alias: Option<&ast::TableAlias>,
        is_sampled: bool,
    ) -> Result<Joined> {
        let parts: Vec<_> = name.0.iter().filter_map(ast::ObjectNamePart::as_ident).map(normalise).collect();
        let (window, schema, table) = match parts.as_slice() {
            [table] => (None, None, table),
            [window, schema, table] if window.starts_with('[') => {
                (Some(Window::parse(window)?), Some(schema.as_str()), table)
            }
            [schema, table] | [_, schema, table] => (None, Some(schema.as_str()), table),
            _ => bail!(SyntaxError, "improper qualified name (too many dotted names): {name}"),
        };
        if schema.is_none()
            && let Some(output) = self.use_cte(table)?
        {
            if is_sampled {
                bail!(FeatureNotSupported, "TABLESAMPLE clause can only be applied to tables and streams");
            }
            return Ok(Joined::of_query(output, Some(table.clone())));
        }
        let context = self.context;
        context
            .staleness
            .clone()
            .filter(|_| (schema, table.as_str()) != (Some("star"), "nodes"))
            .map_or(Ok(()), Err)?;
        let qualifier = alias.map_or(table.clone(), |alias| normalise(&alias.name));
        match (self.relation(table).filter(|_| schema.is_none_or(is_user_schema)), window) {
            (Some(relation @ Relation::Stream(_)), window) | (Some(relation), window @ None) => {
                self.read(&relation)?;
                self.relation_item(&relation, &qualifier, window)
            }
            (Some(other), Some(_)) => {
                bail!(WrongObjectType, "\"{table}\" is a {}, and only a stream can have a window", other.kind())
            }
            (None, Some(_)) => bail!(UndefinedTable, "stream \"{table}\" does not exist"),
            (None, None) => {
                let Some((view, shown_by)) = crate::catalog::view(schema, table, context)? else {
                    bail!(UndefinedTable, "relation \"{}\" does not exist", parts.join("."));
                };
                self.is_reusable.set(false);
                let mut joined = self.scan(&qualifier, view)?;
                let fields = joined.items[0].fields.iter().zip(shown_by);
                self.shown_columns
                    .extend(fields.filter_map(|(field, function)| Some((field.column.clone(), function?))));
                joined.items[0].name = Some(table.clone());
                Ok(joined)
            }
        }
    }

    fn relation_item(&mut self, known: &Relation, qualifier: &str, window: Option<Window>) -> Result<Joined> {
        let context = self.context;
        // A policy may need columns that are younger than the text which reads the relation.
        let present =
            self.is_filtered(known).then(|| context.eval.snapshot.present(known.name(), known.id())).flatten();
        let relation = present.unwrap_or(known);
        let mut partition = None;
        let mut id_width = 0;
        let mut joined = match relation {
            Relation::View(view) => return Ok(Joined::of_query(self.view(view)?, Some(view.name.clone()))),
            Relation::Sequence(_) => return Err(Error::unsupported("a sequence in FROM")),
            Relation::Stream(stream) => {
                let id = stream.definition.id;
                context.dependencies.note_window(id, window.clone());
                let mut source = StreamSource::new(stream.clone(), window.clone(), context)?;
                source.partition.iter().for_each(|position| context.dependencies.note_column((id, *position)));
                partition = matches!(window, Some(Window::Rows { .. })).then(|| source.partition.clone());
                if self.has_row_ids {
                    id_width = 2;
                    source = source.with_arrivals();
                }
                self.stream_item(qualifier, source)?
            }
            Relation::Table(table) if self.has_row_ids => {
                id_width = 1;
                let schema = with_id_field(&Column::schema(relation.columns()));
                self.scan(qualifier, TableRows { table: table.clone(), schema }.lazy_leaf())?
            }
            _ => self.scan(qualifier, rows_of(relation, context)?)?,
        };
        self.keep_scan(&mut joined.plan, relation, window);
        let mut item = joined.items.remove(0);
        self.note_origins(&item, relation);
        let id = item.fields.split_off(item.fields.len() - id_width);
        let condition = self.policy_condition(relation, &item, &[(Privilege::Select, PolicyRows::Stored)])?;
        if let Some((condition, partition)) = condition.as_ref().zip(partition) {
            check_row_window(condition, &item, &partition)?;
        }
        joined.plan = nodes::filter(joined.plan, condition)?;
        if let Relation::Table(table) = known {
            let key = table.definition.constraints.primary_key().iter();
            item.primary_key = key.map(|position| item.fields[*position].column.clone()).collect();
        }
        joined.items = vec![as_defined(item, relation, known)];
        if !id.is_empty() {
            self.add_ctid(&mut joined, &id)?;
        }
        if let [id] = &id[..] {
            self.origins.insert(id.column.clone(), (relation.id(), relation.columns().len()));
            joined.items[0].fields.push(Field {
                name: ROW_ID.to_owned(),
                visibility: Visibility::Hidden,
                ..id.clone()
            });
        }
        Ok(joined)
    }

    /// Records which column of a relation each field of a scan is.
    pub(super) fn note_origins(&mut self, item: &Item, relation: &Relation) {
        let columns = item.fields.iter().map(|field| field.column.clone());
        self.origins.extend(columns.zip((0..relation.columns().len()).map(|position| (relation.id(), position))));
    }

    /// In a plan that is to be kept, takes the rows out of a scan.
    fn keep_scan(&mut self, plan: &mut LogicalPlan, relation: &Relation, window: Option<Window>) {
        let scanned = match relation {
            _ if self.has_row_ids => None,
            Relation::Stream(stream) => Some(Scanned::Stream(stream.definition.clone(), window)),
            Relation::Table(table) => Some(Scanned::Table(table.definition.clone())),
            _ => None,
        };
        match (&mut self.kept_scans, scanned, plan) {
            (Some(scans), Some(scanned), LogicalPlan::TableScan(scan)) => {
                let empty = LeafSource::of_batches(relation.name(), scan.source.schema(), Vec::new());
                scan.source = provider_as_source(Arc::new(empty));
                scans.insert(scan.table_name.clone(), scanned);
            }
            _ => self.is_reusable.set(false),
        }
    }
}

/// A ROWS window counts the hidden rows too, unless the policy hides only whole partitions.
fn check_row_window(condition: &Expr, item: &Item, partition: &[usize]) -> Result<()> {
    let partition: HashSet<_> = partition.iter().map(|position| &item.fields[*position].column).collect();
    if !condition.column_refs().is_subset(&partition) {
        let error = Error::unsupported("a ROWS window that would count the rows which a policy hides");
        return Err(error.hint("Put the columns that the policy reads in the window's PARTITION BY."));
    }
    Ok(())
}
