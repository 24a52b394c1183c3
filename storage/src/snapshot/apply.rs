//! Applies steps to a snapshot, and gives the steps that build one.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Change, Relation, Snapshot, Step};
use crate::table::Edit;
use crate::{
    Column, CommitNumber, Error, LookupSources, Micros, ObjectId, Result, Segment, Stream, StreamDefinition, Table,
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
            Step::Append { name, id, segments } => self.stream_mut(name, *id)?.add(segments),
            Step::EditTable { name, id, edits, outcome } => {
                let Relation::Table(table) = self.relation_mut(name, *id)? else {
                    return Err(Error::Conflict(name.clone()));
                };
                // A table that the transaction has created or emptied is a new `Arc` each time its steps are applied.
                let is_empty = |table: &Table| table.chunks().next().is_none();
                match outcome {
                    Some((before, after)) if Arc::ptr_eq(before, table) || is_empty(before) && is_empty(table) => {
                        *table = after.clone()
                    }
                    _ => edits.iter().try_for_each(|edit| Arc::make_mut(table).apply(edit))?,
                }
            }
        }
        Ok(())
    }

    /// Adds a segment to a stream and gives that step, unless the stream has been dropped.
    pub(crate) fn append(&mut self, id: ObjectId, segment: &Arc<Segment>) -> Result<Option<Step>> {
        let Some(stream) = self.stream(id) else { return Ok(None) };
        let step = Step::Append { name: stream.definition.name.clone(), id, segments: vec![segment.clone()] };
        self.apply(&step).map(|()| Some(step))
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
            Change::AlterStream { from, to } => {
                let now = self.time;
                let stream = self.stream_mut(&from.name, from.id)?;
                if stream.definition != *from {
                    return Err(Error::Conflict(from.name.clone()));
                }
                if from.retention != to.retention {
                    stream.floor = stream.horizon(now);
                    stream.rewritten = commit;
                }
                stream.definition = to.clone();
            }
            Change::CreateTable(definition) => {
                self.create(Relation::Table(Arc::new(Table::new(definition.clone()))))?;
            }
            Change::CreateQuery(query) => {
                if self.relation(&query.name).is_some() {
                    return Err(Error::Exists { kind: "relation", name: query.name.clone() });
                }
                self.check_models(&query.models)?;
                for read in &query.reads {
                    self.check_id(&read.name, read.id)?;
                    self.readers.insert_mut((read.id, query.id));
                }
                self.query_ids.insert_mut(query.name.clone(), query.id);
                self.queries.insert_mut(query.id, Relation::Query(query.clone()));
            }
            Change::Truncate { name, id } => match self.relation_mut(name, *id)? {
                Relation::Stream(stream) => {
                    *stream = Arc::new(Stream { rewritten: commit, ..empty(&stream.definition) })
                }
                Relation::Table(table) => *table = Arc::new(Table::new(table.definition.clone())),
                Relation::Query(_) => return Err(Error::Conflict(name.clone())),
            },
            Change::Drop { name, id } => {
                self.check_id(name, *id)?;
                if let Some(query) = self.readers_of(*id).next() {
                    return Err(Error::InUse { name: name.clone(), query: query.name.clone() });
                }
                if !self.queries.contains_key(id) {
                    self.check_unused(name, |uses| uses.tables.iter().any(|read| read.id == *id))?;
                }
                match self.queries.get(id).and_then(Relation::as_query).cloned() {
                    Some(query) => {
                        query.reads.iter().for_each(|read| _ = self.readers.remove_mut(&(read.id, *id)));
                        self.queries.remove_mut(id);
                        self.query_ids.remove_mut(name);
                    }
                    None => _ = Arc::make_mut(&mut self.relations).remove(name.as_str()),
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
            Change::PutUser(user) => _ = Arc::make_mut(&mut self.users).insert(user.name.clone(), user.clone()),
            Change::AlterUser { from, to } => {
                if Arc::make_mut(&mut self.users).insert(to.name.clone(), to.clone()) != *from {
                    return Err(Error::Conflict(to.name.clone()));
                }
            }
            Change::DropUser { name } => _ = Arc::make_mut(&mut self.users).remove(name),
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

    fn create(&mut self, relation: Relation) -> Result<()> {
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
        self.relation(name).filter(|found| found.id() == id).map(drop).ok_or_else(|| Error::Conflict(name.to_owned()))
    }

    /// The relation, unless it has been dropped, even if another has taken its name.
    fn relation_mut(&mut self, name: &str, id: ObjectId) -> Result<&mut Relation> {
        Arc::make_mut(&mut self.relations)
            .get_mut(name)
            .filter(|relation| relation.id() == id)
            .ok_or_else(|| Error::Conflict(name.to_owned()))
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
        // A relation is younger than everything that it reads.
        relations.sort_by_key(|relation| relation.id());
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
                    steps.push(Step::Append { name, id, segments: stream.segments().cloned().collect() });
                }
                Relation::Table(table) => {
                    let edits = table.chunks().map(|(rows, ids)| Edit {
                        deleted: Vec::new(),
                        inserted: rows.clone(),
                        inserted_ids: ids.to_vec(),
                    });
                    steps.extend([
                        Step::Change(Change::CreateTable(table.definition.clone())),
                        Step::EditTable { name, id, edits: edits.collect(), outcome: None },
                    ]);
                }
                Relation::Query(query) => steps.push(Step::Change(Change::CreateQuery(query.clone()))),
            }
        }
        steps.extend(
            self.regions().map(|(name, shape)| {
                Step::Change(Change::CreateRegion { name: name.to_owned(), shape: shape.to_vec() })
            }),
        );
        steps.extend(self.users.values().cloned().map(Change::PutUser).map(Step::Change));
        steps
    }
}
