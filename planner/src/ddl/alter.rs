//! ALTER TABLE and ALTER STREAM. Each alteration is a change of its own, which the next one sees.

use std::sync::Arc;

use arrow::compute::concat_batches;
use stardb_query::PlanContext;
use stardb_storage::{
    self as storage, Change, Column, Computed, Constraints, Identity, Index, ObjectId, Relation, Rename,
    StreamDefinition, TableDefinition, Transaction, encode_array,
};
use stardb_syntax::{Alteration, ColumnChange, ColumnSpec, names_in, with_name_replaced};
use stardb_types::{Code, Error, Result, bail};

use super::columns::{check_names, compile_default, declare_last, first_value, new_column, new_identity};
use super::constraints::{Demands, declare, duplicated, has_constraint};
use super::{dependents, quoted, set_option};
use crate::write::Target;

/// Rows must not expire before a query with a lateness has come to them.
fn check_retention(stream: &StreamDefinition, context: &PlanContext) -> Result<()> {
    let mut readers = context.eval.snapshot.readers_of(stream.id);
    let is_too_late = |query: &&Arc<storage::QueryDefinition>| {
        query.target().is_none_or(|target| target.id != stream.id)
            && stream.retention.is_some_and(|retention| Some(retention) <= query.lateness())
    };
    match readers.find(is_too_late) {
        Some(query) => {
            bail!(InvalidParameterValue, "the retention must be longer than the lateness of \"{}\"", query.name)
        }
        None => Ok(()),
    }
}

/// A relation's definition while it is being changed.
struct Draft<'a> {
    relation: &'a Relation,
    name: String,
    columns: Vec<Column>,
    constraints: Constraints,
    renames: Vec<Rename>,
    options: &'a [(String, Option<String>)],
    /// Whether the stored rows are to get values for the last column.
    fills_last_column: bool,
}

pub(super) async fn alter(
    id: ObjectId,
    alterations: &[Alteration],
    context: &PlanContext,
    transaction: &mut Transaction,
) -> Result<()> {
    let current = |transaction: &mut Transaction| -> Result<(Relation, Arc<PlanContext>)> {
        let snapshot = transaction.snapshot()?;
        let relation =
            snapshot.with_id(id).cloned().ok_or_else(|| storage::Error::Conflict("a relation".to_owned()))?;
        Ok((relation, Arc::new(context.at_snapshot(snapshot))))
    };
    for alteration in alterations {
        let (before, now) = current(transaction)?;
        let mut draft = Draft::of(&before);
        draft.change(alteration, &now, context, transaction)?;
        let is_filled = draft.fills_last_column;
        let change = draft.into_change()?;
        if let Change::AlterStream { to, .. } = &change {
            check_retention(to, &now)?;
        }
        transaction.change(change).map_err(|error| match &error {
            storage::Error::DuplicateKey { key, values, .. } => duplicated(key, values, context),
            _ => error.into(),
        })?;
        if is_filled {
            let (after, now) = current(transaction)?;
            fill_last_column(after, &now, transaction)?;
        }
        let (after, now) = current(transaction)?;
        let demands = Demands::added(&before, &after);
        if is_filled || !demands.is_empty() {
            demands.validate(&after, None, &now).await?;
            if transaction.expected_unwritten().iter().all(|(other, _)| *other != id) {
                transaction.expect_unwritten(id, now.eval.snapshot.commit);
            }
        }
    }
    Ok(())
}

/// Replaces a table's rows with ones that have a value of their own in its last column.
fn fill_last_column(relation: Relation, context: &Arc<PlanContext>, transaction: &mut Transaction) -> Result<()> {
    let Relation::Table(table) = relation.clone() else { return Ok(()) };
    let target = Target::of(relation, context);
    let old = concat_batches(&target.schema, table.chunks().map(|(rows, _)| rows))?;
    let kept = Vec::from_iter(0..old.num_columns() - 1);
    let rows = target.complete(&kept, old.columns(), old.num_rows())?;
    target.edit(transaction, table.chunks().flat_map(|(_, ids)| ids).copied().collect(), &rows)
}

impl<'a> Draft<'a> {
    fn of(relation: &'a Relation) -> Self {
        Self {
            relation,
            name: relation.name().to_owned(),
            columns: relation.columns().to_vec(),
            constraints: relation.constraints().cloned().unwrap_or_default(),
            renames: relation.renames().to_vec(),
            options: &[],
            fills_last_column: false,
        }
    }

    fn into_change(self) -> Result<Change> {
        let Self { relation, name, columns, mut constraints, renames, options, fills_last_column } = self;
        let sequences =
            |columns: &[Column]| Vec::from_iter(columns.iter().filter_map(|column| Some(column.identity()?.sequence)));
        let asks_more = |(position, column): (usize, &Column)| {
            column.not_null && relation.columns().get(position).map_or(column.missing.is_none(), |old| !old.not_null)
        };
        constraints.version += u32::from(
            fills_last_column
                || columns.iter().enumerate().any(asks_more)
                || constraints.checks.len() > relation.checks().len()
                || !constraints.keys.iter().map(|key| &key.columns).eq(relation.keys().iter().map(|key| &key.columns))
                || sequences(&columns) != sequences(relation.columns()),
        );
        Ok(match relation {
            Relation::Stream(stream) => {
                let from = stream.definition.clone();
                let mut to = StreamDefinition { name, columns, constraints, renames, ..StreamDefinition::clone(&from) };
                options.iter().try_for_each(|(option, value)| set_option(&mut to, option, value.as_deref()))?;
                Change::AlterStream { from, to: Arc::new(to) }
            }
            Relation::Table(table) if options.is_empty() => {
                let to = TableDefinition {
                    id: table.definition.id,
                    name,
                    columns,
                    constraints,
                    renames,
                    temporary: table.definition.temporary,
                };
                Change::AlterTable { from: table.definition.clone(), to: Arc::new(to) }
            }
            _ => return Err(Error::unsupported("an option of a table")),
        })
    }

    fn stream(&self) -> Option<&'a StreamDefinition> {
        if let Relation::Stream(stream) = self.relation { Some(&stream.definition) } else { None }
    }

    fn position(&self, name: &str) -> Result<usize> {
        match self.columns.iter().position(|column| column.name == name) {
            Some(position) => Ok(position),
            None => bail!(UndefinedColumn, "column \"{name}\" of relation \"{}\" does not exist", self.name),
        }
    }

    fn refuse_taken(&self, name: &str) -> Result<()> {
        if self.position(name).is_ok() {
            bail!(DuplicateColumn, "column \"{name}\" of relation \"{}\" already exists", self.name);
        }
        Ok(())
    }

    /// `now` has the snapshot with the earlier alterations, and `statement` takes the notices.
    fn change(
        &mut self,
        alteration: &'a Alteration,
        now: &Arc<PlanContext>,
        statement: &PlanContext,
        transaction: &mut Transaction,
    ) -> Result<()> {
        let time = self.stream().map(|stream| stream.indexed.time);
        let skip = |what: &str, name: &str, why: &str| {
            statement
                .eval
                .client
                .notice(format_args!("{what} \"{name}\" of relation \"{}\" {why}, skipping", self.relation.name()))
        };
        match alteration {
            Alteration::Set(options) => self.options = options,
            Alteration::Owner(_)
            | Alteration::RowSecurity(_)
            | Alteration::ForceRowSecurity(_)
            | Alteration::OwnedBy(_)
            | Alteration::Restart(_) => {
                bail!(WrongObjectType, "\"{}\" is not a sequence", self.name)
            }
            Alteration::AddIndex { name, columns } => {
                self.constraints.indexes.push(Index { name: name.clone(), columns: columns.clone() })
            }
            Alteration::DropIndex(name) => self.constraints.indexes.retain(|index| index.name != *name),
            Alteration::Rename(name) if now.eval.snapshot.relation(name).is_some() => {
                bail!(DuplicateTable, "relation \"{name}\" already exists")
            }
            Alteration::Rename(name) => {
                self.renames.push(Rename { column: None, from: std::mem::replace(&mut self.name, name.clone()) });
            }
            Alteration::RenameColumn { from, to } => self.rename_column(from, to)?,
            Alteration::AddColumn { column, if_not_exists: true, .. } if self.position(&column.name).is_ok() => {
                skip("column", &column.name, "already exists")?;
            }
            Alteration::AddColumn { column, constraints, .. } => {
                self.add_column(column, now, transaction)?;
                for spec in constraints {
                    declare(spec, (&self.name, time), &mut self.columns, &mut self.constraints, now)?;
                }
            }
            Alteration::DropColumn { name, if_exists: true, .. } if self.position(name).is_err() => {
                skip("column", name, "does not exist")?;
            }
            Alteration::DropColumn { name, cascade, .. } => {
                self.drop_column(name, *cascade, now, statement, transaction)?
            }
            Alteration::Column { name, change } => {
                self.change_column(self.position(name)?, change, now, transaction)?
            }
            Alteration::AddConstraint(spec) => {
                declare(spec, (&self.name, time), &mut self.columns, &mut self.constraints, now)?
            }
            Alteration::DropConstraint { name, if_exists: true } if !has_constraint(&self.constraints, name) => {
                skip("constraint", name, "does not exist")?;
            }
            Alteration::DropConstraint { name, .. } | Alteration::RenameConstraint { from: name, .. }
                if !has_constraint(&self.constraints, name) =>
            {
                bail!(UndefinedObject, "constraint \"{name}\" of relation \"{}\" does not exist", self.name)
            }
            Alteration::DropConstraint { name, .. } => {
                self.constraints.keys.retain(|key| key.name != *name);
                self.constraints.checks.retain(|check| check.name != *name);
            }
            Alteration::RenameConstraint { to, .. } if has_constraint(&self.constraints, to) => {
                bail!(DuplicateObject, "constraint \"{to}\" for relation \"{}\" already exists", self.name)
            }
            Alteration::RenameConstraint { from, to } => {
                let Constraints { keys, checks, .. } = &mut self.constraints;
                let names =
                    keys.iter_mut().map(|key| &mut key.name).chain(checks.iter_mut().map(|check| &mut check.name));
                names.filter(|name| *name == from).for_each(|name| name.clone_from(to));
            }
        }
        Ok(())
    }

    fn rename_column(&mut self, from: &str, to: &str) -> Result<()> {
        let position = self.position(from)?;
        self.refuse_taken(to)?;
        self.columns[position].name = to.to_owned();
        self.renames.push(Rename { column: Some(position), from: from.to_owned() });
        let generated = self.columns.iter_mut().filter_map(|column| match &mut column.computed {
            Some(Computed::Generated { expression, .. }) => Some(expression),
            _ => None,
        });
        for expression in generated.chain(self.constraints.checks.iter_mut().map(|check| &mut check.expression)) {
            *expression = with_name_replaced(expression, from, &quoted(to))?;
        }
        Ok(())
    }

    fn add_column(&mut self, spec: &ColumnSpec, context: &Arc<PlanContext>, transaction: &Transaction) -> Result<()> {
        self.refuse_taken(&spec.name)?;
        self.columns.push(new_column(spec, context, transaction)?);
        check_names(&self.columns)?;
        declare_last(&mut self.columns, context)?;
        let last = self.columns.len() - 1;
        let column = &mut self.columns[last];
        match &column.computed {
            None => {}
            Some(Computed::Default(text))
                if let default = compile_default(text, column, context)?
                    && !default.is_volatile =>
            {
                let value =
                    default.expression.evaluate(&stardb_types::batch_of(Column::schema(&[]), Vec::new(), 1)?)?;
                column.missing = (value.null_count() == 0).then(|| encode_array(&value)).transpose()?;
            }
            Some(_) if matches!(self.relation, Relation::Stream(_)) => {
                let error = Error::unsupported("adding a column to a stream that needs a value of its own in each row");
                return Err(error.hint("Add a plain column, and then give it a default or UPDATE it."));
            }
            // A checkpoint restores the relations in the order of their ids.
            Some(_) if column.uses().iter().flat_map(|uses| &uses.tables).any(|read| read.id >= self.relation.id()) => {
                return Err(Error::unsupported(
                    "adding a column that looks things up in a table which is not older than its own",
                ));
            }
            Some(_) => self.fills_last_column = true,
        }
        Ok(())
    }

    fn drop_column(
        &mut self,
        name: &str,
        cascade: bool,
        now: &Arc<PlanContext>,
        statement: &PlanContext,
        transaction: &mut Transaction,
    ) -> Result<()> {
        let position = self.position(name)?;
        if let Some(indexed) = self.stream().map(|stream| stream.indexed)
            && [Some(indexed.time), indexed.location, indexed.keywords].contains(&Some(position))
        {
            return Err(Error::unsupported("dropping a stream's time, location or keywords column")
                .detail(format_args!("Column \"{name}\" is one of them.")));
        }
        if self.columns.iter().filter(|column| !column.is_dropped).count() == 1 {
            return Err(Error::unsupported("dropping a table's last column"));
        }
        let is_used_in =
            |expression: &str| names_in(expression).is_ok_and(|names| names.iter().any(|used| used == name));
        let is_user = |column: &Column| matches!(&column.computed, Some(Computed::Generated { expression, .. }) if is_used_in(expression));
        while let Some(user) = self.columns.iter().find(|column| is_user(column)).map(|column| column.name.clone()) {
            if !cascade {
                let error = Code::DependentObjectsStillExist.error(format_args!(
                    "cannot drop column \"{name}\" because column \"{user}\" is generated from it"
                ));
                return Err(error.hint("Add CASCADE to drop both."));
            }
            statement.eval.client.notice(format_args!("drop cascades to column {user}"))?;
            self.drop_column(&user, true, now, statement, transaction)?;
        }
        dependents::release_column(self.relation, position, cascade, now, statement, transaction)?;
        self.constraints.keys.retain(|key| !key.columns.contains(&position));
        self.constraints.indexes.retain(|index| !index.columns.contains(&position));
        self.constraints.checks.retain(|check| !is_used_in(&check.expression));
        let dropped = Column::new(format!("\0dropped {position}"), self.columns[position].data_type.clone());
        self.columns[position] = Column { hidden: true, is_dropped: true, ..dropped };
        Ok(())
    }

    fn change_column(
        &mut self,
        position: usize,
        change: &ColumnChange,
        context: &Arc<PlanContext>,
        transaction: &Transaction,
    ) -> Result<()> {
        let is_time = self.stream().is_some_and(|stream| stream.indexed.time == position);
        let is_in_key = self.constraints.primary_key().contains(&position);
        let column = &mut self.columns[position];
        let name = &column.name;
        let identity = column.identity().copied();
        let is_identity = identity.is_some_and(|identity| !identity.is_serial);
        match (change, identity) {
            (ColumnChange::Default(_), _) if column.is_generated() => {
                bail!(SyntaxError, "column \"{name}\" is a generated column")
            }
            (ColumnChange::Default(_) | ColumnChange::NotNull(false), _) if is_identity => {
                bail!(SyntaxError, "column \"{name}\" is an identity column")
            }
            (ColumnChange::Default(text), _) => {
                text.iter().try_for_each(|text| compile_default(text, column, context).map(drop))?;
                column.computed = text.clone().map(Computed::Default);
            }
            (ColumnChange::NotNull(false), _) if is_time => {
                bail!(InvalidTableDefinition, "column \"{name}\" is the event time")
            }
            (ColumnChange::NotNull(false), _) if is_in_key => {
                bail!(InvalidTableDefinition, "column \"{name}\" is in a primary key")
            }
            (ColumnChange::NotNull(not_null), _) => column.not_null = *not_null,
            (ColumnChange::AddIdentity(_), _) if !column.not_null || column.computed.is_some() => {
                bail!(
                    ObjectNotInPrerequisiteState,
                    "column \"{name}\" must be NOT NULL and without a default to become an identity"
                )
            }
            (ColumnChange::AddIdentity(spec), _) => {
                column.computed = Some(Computed::Identity(new_identity(*spec, column, transaction)?))
            }
            (ColumnChange::DropIdentity, Some(_)) => column.computed = None,
            (ColumnChange::Restart(value), Some(identity)) => {
                let first = first_value(value.or(Some(identity.start)), identity.increment, column)?;
                column.computed =
                    Some(Computed::Identity(Identity { sequence: transaction.new_id(), first, ..identity }));
            }
            (ColumnChange::DropIdentity | ColumnChange::Restart(_), None) => {
                bail!(ObjectNotInPrerequisiteState, "column \"{name}\" is not an identity column")
            }
        }
        Ok(())
    }
}
