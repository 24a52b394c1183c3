//! The whole database as of one commit number.

mod access;
mod alter;
mod apply;
mod change;
mod commit;
mod connectors;
mod row_buffer;

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use rpds::{RedBlackTreeMapSync, RedBlackTreeSetSync};

pub use self::access::AccessStamp;
pub use self::change::Change;
pub(crate) use self::change::{Step, without_rows};
pub use self::commit::Commit;
pub(crate) use self::row_buffer::{FEW_BYTES, RowBuffer};
use crate::extract::TopicModel;
use crate::{Check, Constraints, Key, Rename};
use crate::{
    Column, CommitNumber, Micros, ObjectId, Properties, QueryDefinition, Sequence, SqlView, Stream, Table, User,
};

/// The objects that share one space of names.
#[derive(Debug, Clone)]
pub enum Relation {
    Stream(Arc<Stream>),
    Table(Arc<Table>),
    Query(Arc<QueryDefinition>),
    View(Arc<SqlView>),
    Sequence(Arc<Sequence>),
}

impl Relation {
    pub fn id(&self) -> ObjectId {
        match self {
            Self::Stream(stream) => stream.definition.id,
            Self::Table(table) => table.definition.id,
            Self::Query(query) => query.id,
            Self::View(view) => view.id,
            Self::Sequence(sequence) => sequence.id,
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Stream(stream) => &stream.definition.name,
            Self::Table(table) => &table.definition.name,
            Self::Query(query) => &query.name,
            Self::View(view) => &view.name,
            Self::Sequence(sequence) => &sequence.name,
        }
    }

    pub fn columns(&self) -> &[Column] {
        match self {
            Self::Stream(stream) => &stream.definition.columns,
            Self::Table(table) => &table.definition.columns,
            Self::Query(query) => &query.columns,
            Self::View(view) => &view.columns,
            Self::Sequence(_) => &[],
        }
    }

    pub fn constraints(&self) -> Option<&Constraints> {
        match self {
            Self::Stream(stream) => Some(&stream.definition.constraints),
            Self::Table(table) => Some(&table.definition.constraints),
            _ => None,
        }
    }

    pub fn keys(&self) -> &[Key] {
        self.constraints().map_or(&[], |constraints| &constraints.keys)
    }

    /// Whether it can have a declared index on a column of some type.
    pub fn can_index(&self, data_type: &crate::Type) -> bool {
        match self {
            Self::Table(_) => !data_type.is_spatial(),
            _ => crate::rank::has_ranks(data_type) || data_type.is_text() || *data_type == crate::Type::Uuid,
        }
    }

    pub fn checks(&self) -> &[Check] {
        self.constraints().map_or(&[], |constraints| &constraints.checks)
    }

    pub fn renames(&self) -> &[Rename] {
        match self {
            Self::Stream(stream) => &stream.definition.renames,
            Self::Table(table) => &table.definition.renames,
            Self::View(view) => &view.renames,
            _ => &[],
        }
    }

    /// The last commit that has added or changed rows.
    pub fn written(&self) -> CommitNumber {
        match self {
            Self::Stream(stream) => stream.written,
            Self::Table(table) => table.written,
            _ => CommitNumber::default(),
        }
    }

    pub fn as_query(&self) -> Option<&Arc<QueryDefinition>> {
        if let Self::Query(query) = self { Some(query) } else { None }
    }

    pub fn is_temporary(&self) -> bool {
        matches!(self, Self::Table(table) if table.definition.temporary.is_some())
    }

    /// The relations that its rows are computed from.
    pub fn reads(&self) -> &[crate::RelationRef] {
        match self {
            Self::Query(query) => &query.reads,
            Self::View(view) => &view.query.reads,
            _ => &[],
        }
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Stream(_) => "stream",
            Self::Table(_) => "table",
            Self::Query(_) => "continuous query",
            Self::View(_) => "view",
            Self::Sequence(_) => "sequence",
        }
    }
}

#[derive(Debug, Default, Clone)]
pub struct Snapshot {
    pub commit: CommitNumber,
    /// The clock's value at that commit.
    pub time: Micros,
    /// All relations but the queries. Every commit copies the map.
    pub(crate) relations: Arc<BTreeMap<Arc<str>, Relation>>,
    /// What `relations` was before [`Self::as_read_by`] changed it.
    pub(crate) present_relations: Option<Arc<BTreeMap<Arc<str>, Relation>>>,
    /// There may be very many queries, so their maps share all but what changes.
    pub(crate) queries: RedBlackTreeMapSync<ObjectId, Relation>,
    pub(crate) query_ids: RedBlackTreeMapSync<String, ObjectId>,
    /// Each relation with each query that reads it.
    pub(crate) readers: RedBlackTreeSetSync<(ObjectId, ObjectId)>,
    pub(crate) regions: Arc<BTreeMap<String, Arc<[u8]>>>,
    pub(crate) models: Arc<BTreeMap<String, Arc<TopicModel>>>,
    pub(crate) users: Arc<BTreeMap<String, User>>,
    /// Those that are not the default.
    pub(crate) properties: RedBlackTreeMapSync<ObjectId, Arc<Properties>>,
    pub access_stamp: AccessStamp,
    /// How many values of each sequence have been reserved.
    pub(crate) sequences: RedBlackTreeMapSync<ObjectId, u64>,
    pub(crate) connectors: RedBlackTreeMapSync<ObjectId, crate::connector::Connector>,
    /// Whether it has the steps of an open transaction.
    pub(crate) is_uncommitted: bool,
    /// Whether other nodes may have what a damaged segment has lost.
    pub(crate) is_replica: bool,
}

impl Snapshot {
    pub fn relation(&self, name: &str) -> Option<&Relation> {
        self.relations.get(name).or_else(|| self.queries.get(self.query_ids.get(name)?))
    }

    /// The other relations by name, and then the queries, oldest first.
    pub fn relations(&self) -> impl Iterator<Item = &Relation> {
        self.relations.values().chain(self.queries.values())
    }

    /// All but the continuous queries, by name.
    pub fn stored_relations(&self) -> impl Iterator<Item = &Relation> {
        self.relations.values()
    }

    /// All that a query needs to run, if it reads no other.
    pub fn without_queries(&self) -> Self {
        Self {
            commit: self.commit,
            time: self.time,
            relations: self.relations.clone(),
            models: self.models.clone(),
            users: self.users.clone(),
            properties: self.properties.clone(),
            ..Self::default()
        }
    }

    /// Whether no stream, table or topic model has changed from one snapshot to another.
    pub fn has_rows_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.relations, &other.relations) && Arc::ptr_eq(&self.models, &other.models)
    }

    /// How many relations there are besides the continuous queries.
    pub fn stored_count(&self) -> usize {
        self.relations.len()
    }

    pub fn query_count(&self) -> usize {
        self.queries.size()
    }

    pub fn with_id(&self, id: ObjectId) -> Option<&Relation> {
        self.queries.get(&id).or_else(|| self.relations.values().find(|relation| relation.id() == id))
    }

    /// The relation with an id. It is found sooner if it still has this name.
    pub fn find(&self, name: &str, id: ObjectId) -> Option<&Relation> {
        self.relations.get(name).filter(|relation| relation.id() == id).or_else(|| self.with_id(id))
    }

    pub fn reserved_values(&self, sequence: ObjectId) -> u64 {
        self.sequences.get(&sequence).copied().unwrap_or(0)
    }

    pub fn stream(&self, id: ObjectId) -> Option<&Arc<Stream>> {
        self.streams().find(|stream| stream.definition.id == id)
    }

    /// Puts a stream in the place of the one with its name.
    pub fn put_stream(&mut self, stream: Arc<Stream>) {
        Arc::make_mut(&mut self.relations).insert(stream.definition.name.as_str().into(), Relation::Stream(stream));
    }

    pub fn streams(&self) -> impl Iterator<Item = &Arc<Stream>> {
        self.relations.values().filter_map(|relation| match relation {
            Relation::Stream(stream) => Some(stream),
            _ => None,
        })
    }

    /// The continuous queries, oldest first. Each is younger than all that it reads.
    pub fn queries(&self) -> impl DoubleEndedIterator<Item = &Arc<QueryDefinition>> {
        self.queries.values().filter_map(Relation::as_query)
    }

    /// The names of the continuous queries that come after one, in the order of their bytes.
    pub fn query_names_after(&self, name: String) -> impl Iterator<Item = &str> {
        self.query_ids.range((Bound::Excluded(name), Bound::Unbounded)).map(|(name, _)| name.as_str())
    }

    /// The continuous queries that read a relation, oldest first.
    pub fn readers_of(&self, id: ObjectId) -> impl Iterator<Item = &Arc<QueryDefinition>> {
        let pairs = self.readers.range((id, ObjectId(0))..=(id, ObjectId(u64::MAX)));
        pairs.filter_map(|(_, reader)| self.queries.get(reader)?.as_query())
    }

    /// A named region's geometry value.
    pub fn region(&self, name: &str) -> Option<&Arc<[u8]>> {
        self.regions.get(name)
    }

    pub fn regions(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.regions.iter().map(|(name, shape)| (name.as_str(), &**shape))
    }

    pub fn models(&self) -> &BTreeMap<String, Arc<TopicModel>> {
        &self.models
    }

    pub fn users(&self) -> &BTreeMap<String, User> {
        &self.users
    }

    /// The memory that all rows and indexes hold.
    pub fn bytes(&self) -> usize {
        self.bytes_with(Stream::bytes)
    }

    /// The part of [`Self::bytes`] that no file could take over: the tables, the models and the heads.
    pub(crate) fn pinned_bytes(&self) -> usize {
        self.bytes_with(|stream| stream.head_bytes)
    }

    fn bytes_with(&self, of_stream: fn(&Stream) -> usize) -> usize {
        let bytes = |relation: &Relation| match relation {
            Relation::Stream(stream) => of_stream(stream),
            Relation::Table(table) => table.bytes(),
            _ => 0,
        };
        self.relations.values().map(bytes).chain(self.models.values().map(|model| model.bytes())).sum()
    }
}
