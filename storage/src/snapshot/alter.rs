//! Changes the definitions of streams and tables, and shows them as they were to what was defined before.

use std::sync::Arc;

use super::{Relation, Snapshot};
use crate::{
    Column, Error, LookupSources, ObjectId, QueryDefinition, RelationRef, Rename, Result, Sequence, SqlView, Stream,
    StreamDefinition, TableDefinition,
};

/// Gives a relation the columns and the names that it had when a reference was made.
fn roll_back(name: &mut String, columns: &mut Vec<Column>, renames: &mut Vec<Rename>, read: &RelationRef) {
    for Rename { column, from } in renames.drain(read.renames.min(renames.len())..).rev() {
        *column.map_or(&mut *name, |position| &mut columns[position].name) = from;
    }
    columns.truncate(read.columns);
}

impl Relation {
    /// The relation as it was when a reference was made, unless it still is.
    pub fn as_known_to(&self, read: &RelationRef) -> Option<Self> {
        if self.columns().len() == read.columns && self.renames().len() == read.renames {
            return None;
        }
        let mut earlier = self.clone();
        match &mut earlier {
            Self::Stream(stream) => {
                let StreamDefinition { name, columns, renames, .. } =
                    Arc::make_mut(&mut Arc::make_mut(stream).definition);
                roll_back(name, columns, renames, read);
            }
            Self::Table(table) => {
                let TableDefinition { name, columns, renames, constraints, .. } =
                    Arc::make_mut(&mut Arc::make_mut(table).definition);
                roll_back(name, columns, renames, read);
                constraints.keys.retain(|key| key.columns.iter().all(|position| *position < read.columns));
                constraints.indexes.retain(|index| index.columns.iter().all(|position| *position < read.columns));
            }
            Self::View(view) => {
                let SqlView { name, columns, renames, .. } = Arc::make_mut(view);
                roll_back(name, columns, renames, read);
            }
            Self::Query(_) | Self::Sequence(_) => {}
        }
        Some(earlier)
    }
}

impl Snapshot {
    /// The database with the relations that a query reads as they were defined when it was created.
    pub fn as_read_by(self: &Arc<Self>, query: &QueryDefinition) -> Arc<Self> {
        let changed = query.reads.iter().filter_map(|read| {
            let present = self.find(&read.name, read.id)?;
            Some((present.name(), present.as_known_to(read)?))
        });
        let (present_names, earlier): (Vec<_>, Vec<_>) = changed.unzip();
        let mut seen = self.clone();
        if !earlier.is_empty() {
            let seen = Arc::make_mut(&mut seen);
            seen.present_relations.get_or_insert_with(|| self.relations.clone());
            let relations = Arc::make_mut(&mut seen.relations);
            present_names.into_iter().for_each(|name| _ = relations.remove(name));
            relations.extend(earlier.into_iter().map(|relation| (relation.name().into(), relation)));
        }
        seen
    }

    /// The relation that a view or a policy refers to, as it is defined now. A query that is replaced gets a new id.
    pub fn present(&self, name: &str, id: ObjectId) -> Option<&Relation> {
        let relations = self.present_relations.as_ref().unwrap_or(&self.relations);
        let has_id = |relation: &&Relation| relation.id() == id;
        let found = relations.get(name).filter(has_id).or_else(|| relations.values().find(has_id));
        found.or_else(|| self.queries.get(self.query_ids.get(name)?))
    }

    /// A database of only what an expression uses, which it can keep without holding on to any stream.
    pub fn restricted_to(&self, uses: &LookupSources) -> Self {
        let tables = uses.tables.iter().filter_map(|read| {
            let table = self.find(&read.name, read.id)?;
            Some((read.name.as_str().into(), table.as_known_to(read).unwrap_or_else(|| table.clone())))
        });
        let models = uses.models.iter().filter_map(|name| self.models.get_key_value(name));
        Self {
            relations: Arc::new(tables.collect()),
            models: Arc::new(models.map(|(name, model)| (name.clone(), model.clone())).collect()),
            ..Self::default()
        }
    }

    /// Whether the rows and models of a result of [`Self::restricted_to`] are here unchanged.
    pub fn still_has(&self, part: &Self) -> bool {
        let has_table = |theirs: &Relation| match (self.find(theirs.name(), theirs.id()), theirs) {
            (Some(Relation::Table(ours)), Relation::Table(theirs)) => ours.has_rows_of(theirs),
            _ => false,
        };
        let has_model = |(name, theirs)| self.models.get(name).is_some_and(|ours| Arc::ptr_eq(ours, theirs));
        part.relations.values().all(has_table) && part.models.iter().all(has_model)
    }

    pub(super) fn alter_stream(&mut self, from: &Arc<StreamDefinition>, to: &Arc<StreamDefinition>) -> Result<()> {
        let mut stream = match self.find(&from.name, from.id) {
            Some(Relation::Stream(stream)) if stream.definition == *from => Stream::clone(stream),
            _ => return Err(Error::Conflict(from.name.clone())),
        };
        if from.retention != to.retention {
            stream.floor = stream.horizon(self.time);
            stream.rewritten = self.commit;
        }
        let dropped = |(old, new): (&Column, &Column)| old.is_dropped != new.is_dropped;
        if from.columns.iter().zip(&to.columns).any(dropped) {
            stream.advisor.forget_all();
        }
        stream.definition = to.clone();
        self.replace(&from.name, Relation::Stream(Arc::new(stream)))
    }

    pub(super) fn alter_table(&mut self, from: &Arc<TableDefinition>, to: &Arc<TableDefinition>) -> Result<()> {
        let mut table = match self.find(&from.name, from.id) {
            Some(Relation::Table(table)) if table.definition == *from => table.clone(),
            _ => return Err(Error::Conflict(from.name.clone())),
        };
        Arc::make_mut(&mut table).alter(to.clone())?;
        self.replace(&from.name, Relation::Table(table))
    }

    pub(super) fn put_view(&mut self, from: Option<&Arc<SqlView>>, to: &Arc<SqlView>) -> Result<()> {
        self.access_stamp = Default::default();
        match from.map(|from| (from, self.find(&from.name, from.id))) {
            None => self.create(Relation::View(to.clone())),
            Some((from, Some(Relation::View(view)))) if view == from => {
                self.replace(&from.name, Relation::View(to.clone()))
            }
            Some(_) => Err(Error::Conflict(to.name.clone())),
        }
    }

    pub(super) fn put_sequence(&mut self, from: Option<&Arc<Sequence>>, to: &Arc<Sequence>) -> Result<()> {
        let Some(from) = from else { return self.create(Relation::Sequence(to.clone())) };
        if !matches!(self.find(&from.name, from.id), Some(Relation::Sequence(sequence)) if sequence == from) {
            return Err(Error::Conflict(to.name.clone()));
        }
        if from.values.sequence != to.values.sequence {
            self.sequences.remove_mut(&from.values.sequence);
        }
        self.replace(&from.name, Relation::Sequence(to.clone()))
    }

    fn replace(&mut self, name: &str, relation: Relation) -> Result<()> {
        if let Some(before) = Arc::make_mut(&mut self.relations).remove(name) {
            self.forget_sequences(before.columns(), relation.columns());
        }
        self.create(relation)
    }

    /// Forgets the sequences of some columns, but for those that others have too.
    pub(super) fn forget_sequences(&mut self, columns: &[Column], kept: &[Column]) {
        for sequence in columns.iter().filter_map(Column::identity).map(|identity| identity.sequence) {
            if kept.iter().filter_map(Column::identity).all(|identity| identity.sequence != sequence) {
                self.sequences.remove_mut(&sequence);
            }
        }
    }
}
