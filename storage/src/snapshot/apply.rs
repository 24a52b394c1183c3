//! Applies steps to a snapshot, and gives the steps that build one.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Change, Relation, Snapshot, Step};
use crate::RowSet;
use crate::stream::Deletions;
use crate::table::Edit;
use crate::{
    Column, CommitNumber, Error, LookupSources, Micros, ObjectId, QueryDefinition, Result, Segment, Stream,
    StreamDefinition, Table,
};

impl Snapshot {
    /// Starts a new commit. If the clock has stepped back, floors are lowered so that they hide no new rows.
    pub(crate) fn begin_commit(&mut self, commit: CommitNumber, time: Micros) {
        if time < self.time {
            let too_high: Vec<_> = self.streams().filter(|stream| stream.floor > time).cloned().collect();
            for stream in too_high {
                self.put_stream(Arc::new(Stream { floor: time, rewritten: commit, ..Stream::clone(&stream) }));
            }
        }
        self.commit = commit;
        self.time = time;
    }

    /// Applies a step. After an error the snapshot must be discarded.
    pub(crate) fn apply(&mut self, step: &Step) -> Result<()> {
        match step {
            Step::Change(change) => self.apply_change(change)?,
            Step::Append { name, id, checked, segments } => {
                self.check_version(name, *id, *checked)?;
                let commit = (!self.is_uncommitted).then_some(self.commit);
                let stream = self.stream_mut(name, *id)?;
                stream.add(segments);
                stream.written = commit.unwrap_or(stream.written);
            }
            Step::EditTable { name, id, checked, edits, outcome } => {
                self.check_version(name, *id, *checked)?;
                let commit = (!self.is_uncommitted).then_some(self.commit);
                let Relation::Table(table) = self.relation_mut(name, *id)? else {
                    return Err(Error::Conflict(name.clone()));
                };
                // A table that the transaction has created or emptied is a new one each time its steps are applied.
                let is_as = |before: &Table, table: &Table| {
                    Arc::ptr_eq(&before.definition, &table.definition)
                        && (before.has_rows_of(table)
                            || before.rows() + table.rows() == 0 && before.written == table.written)
                };
                match outcome {
                    Some((before, after)) if is_as(before, table) => *table = after.clone(),
                    _ => edits.iter().try_for_each(|edit| Arc::make_mut(table).apply(edit))?,
                }
                if let Some(commit) = commit {
                    Arc::make_mut(table).written = commit;
                }
            }
        }
        Ok(())
    }

    /// Adds a segment to a stream and gives that step, unless the stream has been dropped.
    pub(crate) fn append(&mut self, id: ObjectId, segment: &Arc<Segment>) -> Result<Option<Step>> {
        let Some(stream) = self.stream(id) else { return Ok(None) };
        let name = stream.definition.name.clone();
        let segments = vec![segment.clone()];
        self.stream_mut(&name, id)?.add(&segments);
        Ok(Some(Step::Append { name, id, checked: None, segments }))
    }

    /// Conflicts if a relation has gained a constraint since some rows were checked.
    fn check_version(&self, name: &str, id: ObjectId, checked: Option<u32>) -> Result<()> {
        let version = self.find(name, id).and_then(Relation::constraints).map(|constraints| constraints.version);
        if checked.is_some() && checked != version { Err(Error::Conflict(name.to_owned())) } else { Ok(()) }
    }

    /// A query that shares its lists with a recent one that has the same. Many queries differ only in their constants.
    fn with_shared_parts(&self, query: &Arc<QueryDefinition>) -> Arc<QueryDefinition> {
        const RECENT_QUERIES: usize = 8;
        let mut recent = self.queries().rev().take(RECENT_QUERIES);
        match recent.find(|other| other.columns == query.columns && other.reads == query.reads) {
            Some(other) => Arc::new(QueryDefinition {
                columns: other.columns.clone(),
                reads: other.reads.clone(),
                ..QueryDefinition::clone(query)
            }),
            None => query.clone(),
        }
    }

    fn apply_change(&mut self, change: &Change) -> Result<()> {
        let commit = self.commit;
        let is_uncommitted = self.is_uncommitted;
        let empty = |definition: &Arc<StreamDefinition>| Stream {
            is_uncommitted,
            ..Stream::new(definition.clone(), Micros::MIN)
        };
        match change {
            Change::CreateStream(definition) => self.create(Relation::Stream(Arc::new(empty(definition))))?,
            Change::AlterStream { from, to } => self.alter_stream(from, to)?,
            Change::AlterTable { from, to } => self.alter_table(from, to)?,
            Change::CreateTable(definition) => {
                self.create(Relation::Table(Arc::new(Table::new(definition.clone()))))?;
            }
            Change::CreateQuery(query) => {
                if self.relation(&query.name).is_some() {
                    return Err(Error::Exists { kind: "relation", name: query.name.clone() });
                }
                self.check_models(&query.models)?;
                for read in query.reads.iter() {
                    self.check_id(&read.name, read.id)?;
                    self.readers.insert_mut((read.id, query.id));
                }
                self.query_ids.insert_mut(query.name.clone(), query.id);
                self.queries.insert_mut(query.id, Relation::Query(self.with_shared_parts(query)));
            }
            Change::Truncate { name, id } => match self.relation_mut(name, *id)? {
                Relation::Stream(stream) => {
                    let deletions = Deletions::restored(&[], commit);
                    *stream = Arc::new(Stream { rewritten: commit, deletions, ..empty(&stream.definition) })
                }
                Relation::Table(table) => *table = Arc::new(Table::new(table.definition.clone())),
                _ => return Err(Error::Conflict(name.clone())),
            },
            Change::Drop { name, id } => {
                let name = &self.find(name, *id).ok_or_else(|| Error::Conflict(name.clone()))?.name().to_owned();
                if let Some(query) = self.readers_of(*id).next() {
                    return Err(Error::InUse { name: name.clone(), query: query.name.clone() });
                }
                if !self.queries.contains_key(id) {
                    self.check_unused(name, |uses| uses.tables.iter().any(|read| read.id == *id))?;
                }
                self.properties.remove_mut(id);
                match self.queries.get(id).and_then(Relation::as_query).cloned() {
                    Some(query) => {
                        query.reads.iter().for_each(|read| _ = self.readers.remove_mut(&(read.id, *id)));
                        self.queries.remove_mut(id);
                        self.query_ids.remove_mut(name);
                    }
                    None => {
                        let dropped = Arc::make_mut(&mut self.relations).remove(name.as_str());
                        self.forget_sequences(dropped.as_ref().map_or(&[], Relation::columns), &[]);
                        if let Some(Relation::Sequence(sequence)) = &dropped {
                            self.sequences.remove_mut(&sequence.values.sequence);
                        }
                        self.access_stamp = Default::default();
                    }
                }
            }
            Change::CreateRegion { name, shape } => {
                let regions = Arc::make_mut(&mut self.regions);
                if regions.insert(name.clone(), shape.as_slice().into()).is_some() {
                    return Err(Error::Exists { kind: "region", name: name.clone() });
                }
            }
            Change::DropRegion { name } => {
                let dropped = Arc::make_mut(&mut self.regions).remove(name);
                dropped.ok_or_else(|| Error::Conflict(name.clone()))?;
            }
            Change::CreateModel { model, replace } => {
                if Arc::make_mut(&mut self.models).insert(model.name.clone(), model.clone()).is_some() && !replace {
                    return Err(Error::Exists { kind: "topic model", name: model.name.clone() });
                }
            }
            Change::ImportModel { model, replace } => {
                let mut model = model.clone();
                Arc::make_mut(&mut model).is_imported = true;
                self.apply_change(&Change::CreateModel { model, replace: *replace })?;
            }
            Change::RenameTopics { name, id, numbers, label } => {
                let model = Arc::make_mut(&mut self.models).get_mut(name).filter(|model| model.id == *id);
                let topics = Arc::make_mut(model.ok_or_else(|| Error::Conflict(name.clone()))?).topics.iter_mut();
                topics.filter(|topic| numbers.contains(&topic.number)).for_each(|topic| topic.label = label.clone());
            }
            Change::DropModel { name } => {
                self.check_unused(name, |uses| uses.models.contains(name))?;
                if let Some(query) = self.queries().find(|query| query.models.contains(name)) {
                    return Err(Error::InUse { name: name.clone(), query: query.name.clone() });
                }
                Arc::make_mut(&mut self.models).remove(name).ok_or_else(|| Error::Conflict(name.clone()))?;
            }
            Change::PutUser(user) => _ = self.put_user(user),
            Change::AlterUser { from, to } => {
                if self.put_user(to) != *from {
                    return Err(Error::Conflict(to.name.clone()));
                }
            }
            Change::DropUser { name } => self.drop_user(name),
            Change::Connector(id, change) => self.change_connector(*id, change)?,
            Change::SetProperties { id, from, to } => self.set_properties(*id, from, to)?,
            Change::PutView { from, to } => self.put_view(from.as_ref(), to)?,
            Change::PutSequence { from, to } => self.put_sequence(from.as_ref(), to)?,
            Change::ExpectRows { name, id, rows } => match self.find(name, *id) {
                Some(Relation::Table(table)) if rows.iter().all(|row| table.has_row(*row)) => {}
                _ => return Err(Error::Conflict(name.clone())),
            },
            Change::SetClock(time) => self.time = self.time.max(*time),
            Change::DeleteArrivals { name, id, rows } => {
                let stream = self.stream_mut(name, *id)?;
                stream.delete(|segment| rows.remainder(segment))?;
                stream.rewritten = commit;
            }
            // Until it commits, a transaction sees only its own rows in a stream that it has truncated.
            Change::CutOff { name, id, rows } if is_uncommitted && rows.is_of_all_rows() => {
                self.apply_change(&Change::Truncate { name: name.clone(), id: *id })?;
            }
            Change::CutOff { name, id, rows } => {
                let stream = self.stream_mut(name, *id)?;
                stream.cut_off(*rows)?;
                // A floor that has been raised since may hide rows which stay, and which some nodes have freed.
                if rows.is_of_all_rows() && stream.rewritten <= rows.through.0 {
                    stream.floor = Micros::MIN;
                }
                stream.rewritten = commit;
                stream.last_cutoff = commit;
                if rows.is_of_all_rows() {
                    stream.deletions.unknown_through = commit;
                }
            }
            Change::DeleteRows { name, id, rows, seen } => self.delete_rows(name, *id, rows, *seen)?,
            Change::ForgetDeletions { name, id, through } => self.stream_mut(name, *id)?.deletions.forget(*through),
            Change::DeleteMessages { .. } => {}
            Change::ExpectUnwritten { id, checked } => match self.with_id(*id) {
                Some(relation) if !is_uncommitted && relation.written() > *checked => {
                    return Err(Error::Overtaken(relation.name().to_owned()));
                }
                _ => {}
            },
            Change::ReserveValues { sequence, from, to } => {
                if self.reserved_values(*sequence) != *from {
                    return Err(Error::Conflict("a sequence".to_owned()));
                }
                self.sequences.insert_mut(*sequence, *to);
            }
            Change::RestoreHistory { name, id, written, deletions, unknown_through } => {
                match self.relation_mut(name, *id)? {
                    Relation::Stream(stream) => {
                        let stream = Arc::make_mut(stream);
                        stream.written = *written;
                        stream.deletions = Deletions::restored(deletions, *unknown_through);
                        stream.last_cutoff = stream.last_cutoff.max(stream.deletions.last_commit());
                    }
                    Relation::Table(table) => Arc::make_mut(table).written = *written,
                    _ => {}
                }
            }
            Change::ExpectTruncated { name, id, through } => {
                let found = self.stream_mut(name, *id)?.truncated_through();
                if found.is_some() && found != *through {
                    return Err(Error::Conflict(name.clone()));
                }
            }
            Change::HideBefore { name, id, floor, rewritten } => {
                let stream = self.stream_mut(name, *id)?;
                if stream.rewritten != *rewritten {
                    return Err(Error::Conflict(name.clone()));
                }
                stream.floor = stream.floor.max(*floor);
                stream.rewritten = commit;
            }
            Change::RaiseFloor { name, id, floor, rewritten } => {
                let stream = self.stream_mut(name, *id)?;
                stream.floor = stream.floor.max(*floor);
                stream.rewritten = *rewritten;
            }
        }
        Ok(())
    }

    fn delete_rows(&mut self, name: &str, id: ObjectId, rows: &Arc<RowSet>, seen: CommitNumber) -> Result<()> {
        let Self { commit, time, is_uncommitted, is_replica, .. } = *self;
        let stream = self.stream_mut(name, id)?;
        if stream.deletions.unknown_through > seen || stream.deletions.after(seen).any(|other| other.meets(rows)) {
            return Err(Error::Conflict(name.to_owned()));
        }
        stream.delete_rows(rows, is_replica)?;
        if is_uncommitted {
            stream.pending_deletions.push(rows.clone());
        } else {
            rows.forget_found();
            stream.deletions.note(commit, time, rows.clone());
            stream.rewritten = commit;
            stream.last_cutoff = commit;
        }
        Ok(())
    }

    pub(super) fn create(&mut self, relation: Relation) -> Result<()> {
        if self.relation(relation.name()).is_some() {
            return Err(Error::Exists { kind: "relation", name: relation.name().to_owned() });
        }
        for uses in relation.columns().iter().filter_map(Column::uses) {
            uses.tables.iter().try_for_each(|read| self.check_id(&read.name, read.id))?;
            self.check_models(&uses.models)?;
        }
        Arc::make_mut(&mut self.relations).insert(relation.name().into(), relation);
        Ok(())
    }

    fn check_models(&self, names: &BTreeSet<String>) -> Result<()> {
        let missing = names.iter().find(|name| !self.models.contains_key(*name));
        missing.map_or(Ok(()), |name| Err(Error::Conflict(name.clone())))
    }

    /// Refuses to drop what a generated column uses.
    fn check_unused(&self, name: &str, is_user: impl Fn(&LookupSources) -> bool) -> Result<()> {
        for relation in self.relations.values() {
            if let Some(column) = relation.columns().iter().find(|column| column.uses().is_some_and(&is_user)) {
                let relation = relation.name().to_owned();
                let column = column.name.clone();
                return Err(Error::Generates { name: name.to_owned(), relation, column });
            }
        }
        Ok(())
    }

    fn check_id(&self, name: &str, id: ObjectId) -> Result<()> {
        self.find(name, id).map(drop).ok_or_else(|| Error::Conflict(name.to_owned()))
    }

    /// The relation with an id, unless it has been dropped, whatever has become of its name.
    fn relation_mut(&mut self, name: &str, id: ObjectId) -> Result<&mut Relation> {
        let relations = Arc::make_mut(&mut self.relations);
        let has_name = relations.get(name).is_some_and(|relation| relation.id() == id);
        let found = if has_name {
            relations.get_mut(name)
        } else {
            relations.values_mut().find(|relation| relation.id() == id)
        };
        found.ok_or_else(|| Error::Conflict(name.to_owned()))
    }

    pub(crate) fn stream_mut(&mut self, name: &str, id: ObjectId) -> Result<&mut Stream> {
        match self.relation_mut(name, id)? {
            Relation::Stream(stream) => Ok(Arc::make_mut(stream)),
            _ => Err(Error::Conflict(name.to_owned())),
        }
    }

    /// The steps that build this snapshot from nothing.
    pub(crate) fn as_steps(&self) -> Vec<Step> {
        let mut relations: Vec<_> = self.relations().collect();
        // A query needs what it reads, which may be a younger view or table if a policy or a view has changed.
        relations.sort_by_key(|relation| (relation.as_query().is_some(), relation.id()));
        let models = self.models.values().map(|model| Change::of_model(model.clone(), false));
        let mut steps: Vec<_> = models.map(Step::Change).collect();
        for relation in relations {
            let name = relation.name().to_owned();
            let id = relation.id();
            match relation {
                Relation::Stream(stream) => {
                    let cutoffs =
                        stream.cutoffs.iter().map(|rows| Change::CutOff { name: name.clone(), id, rows: *rows });
                    let floor =
                        Change::RaiseFloor { name: name.clone(), id, floor: stream.floor, rewritten: stream.rewritten };
                    let changes =
                        [Change::CreateStream(stream.definition.clone())].into_iter().chain(cutoffs).chain([floor]);
                    steps.extend(changes.map(Step::Change));
                    let segments = stream.segments().cloned().collect();
                    steps.push(Step::Append { name: name.clone(), id, checked: None, segments });
                    steps.push(Step::Change(Change::RestoreHistory {
                        name,
                        id,
                        written: stream.written,
                        deletions: stream.deletions.kept(),
                        unknown_through: stream.deletions.unknown_through,
                    }));
                }
                Relation::Table(table) => {
                    let edits = table.chunks().map(|(rows, ids)| Edit {
                        deleted: Vec::new(),
                        inserted: rows.clone(),
                        inserted_ids: ids.to_vec(),
                    });
                    steps.extend([
                        Step::Change(Change::CreateTable(table.definition.clone())),
                        Step::EditTable {
                            name: name.clone(),
                            id,
                            checked: None,
                            edits: edits.collect(),
                            outcome: None,
                        },
                        Step::Change(Change::RestoreHistory {
                            name,
                            id,
                            written: table.written,
                            deletions: Vec::new(),
                            unknown_through: CommitNumber::default(),
                        }),
                    ]);
                }
                Relation::Query(query) => steps.push(Step::Change(Change::CreateQuery(query.clone()))),
                Relation::View(view) => steps.push(Step::Change(Change::PutView { from: None, to: view.clone() })),
                Relation::Sequence(sequence) => {
                    steps.push(Step::Change(Change::PutSequence { from: None, to: sequence.clone() }))
                }
            }
        }
        steps.extend(
            self.regions().map(|(name, shape)| {
                Step::Change(Change::CreateRegion { name: name.to_owned(), shape: shape.to_vec() })
            }),
        );
        let sequences =
            self.sequences.iter().map(|(sequence, to)| Change::ReserveValues { sequence: *sequence, from: 0, to: *to });
        steps.extend(sequences.map(Step::Change));
        steps.extend(self.users.values().cloned().map(Change::PutUser).map(Step::Change));
        let properties = self.properties.iter().map(|(id, to)| Change::SetProperties {
            id: *id,
            from: Arc::default(),
            to: to.clone(),
        });
        steps.extend(properties.chain(self.connector_changes()).map(Step::Change));
        steps
    }
}
