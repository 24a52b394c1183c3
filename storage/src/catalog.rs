//! What the catalog knows of streams, tables, views, sequences and continuous queries.
//!
//! These types are part of the stored format. They are stored by their fields' names, so a later field needs only a
//! default. Expressions and queries are kept as the text that the user wrote, which storage never interprets.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use serde::{Deserialize, Serialize};

use crate::space::Rect;
use crate::text::StopWords;
use crate::{Micros, Type};
use serde_bytes::ByteBuf;

/// Tells an object from a later one of the same name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectId(pub u64);

impl ObjectId {
    /// No object has an id from here on.
    pub const FIRST_OF_NAME: Self = Self(1 << 63);

    /// The id under which all queries that have a name, one after another, keep what outlasts each of them.
    pub fn of_name(name: &str) -> Self {
        Self(xxhash_rust::xxh3::xxh3_64(name.as_bytes()) | Self::FIRST_OF_NAME.0)
    }

    pub fn is_of_name(self) -> bool {
        self >= Self::FIRST_OF_NAME
    }
}

/// A column's position is its id: columns are added at the end, and one that is dropped keeps its place.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub data_type: Type,
    pub not_null: bool,
    /// Left out of `SELECT *` and of an implied column list.
    pub hidden: bool,
    pub computed: Option<Computed>,
    /// A dropped column is hidden, has a name that no statement can write, and is NULL in new rows.
    pub is_dropped: bool,
    /// The [encoded](crate::encode_array) value of the rows from before the column was added, unless that is NULL.
    pub missing: Option<ByteBuf>,
}

/// How a column gets a value that the writer does not give.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Computed {
    Default(String),
    /// Evaluated in the time zone and with the region shapes that it was declared with, so that
    /// every writer stores the same value.
    Generated {
        expression: String,
        zone: String,
        regions: BTreeMap<String, Vec<u8>>,
        uses: LookupSources,
    },
    Identity(Identity),
}

/// A `serial` or an identity column. Its values are `first`, and then each `increment` more.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    /// Counts the values that have been drawn. A restart is a new sequence.
    pub sequence: ObjectId,
    pub first: i64,
    /// What `first` is after a restart that names no value.
    pub start: i64,
    pub increment: i64,
    /// Whether a writer may not give a value.
    pub is_always: bool,
    /// Whether it was declared by its type, and so is a default in the catalog.
    pub is_serial: bool,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Constraints {
    pub keys: Vec<Key>,
    pub checks: Vec<Check>,
    #[serde(default)]
    pub indexes: Vec<Index>,
    /// Counts the changes that ask more of new rows. A transaction that wrote before one of them conflicts.
    pub version: u32,
}

impl Constraints {
    /// The positions of the primary key's columns, or none.
    pub fn primary_key(&self) -> &[usize] {
        self.keys.iter().find(|key| key.is_primary).map_or(&[], |key| &key.columns)
    }

    /// The columns that the declared indexes are sorted by.
    pub fn indexed_columns(&self) -> impl Iterator<Item = usize> {
        self.indexes.iter().filter_map(|index| index.columns.first().copied())
    }
}

/// What CREATE INDEX has declared. Rows are found by the first column, and tested by the others.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Index {
    pub name: String,
    pub columns: Vec<usize>,
}

/// A PRIMARY KEY or a UNIQUE constraint.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Key {
    pub name: String,
    pub columns: Vec<usize>,
    pub is_primary: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub expression: String,
    /// The shapes that its named regions had when it was declared.
    pub regions: BTreeMap<String, Vec<u8>>,
}

/// An earlier name of a relation or of one of its columns, by which older queries still know it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rename {
    pub column: Option<usize>,
    pub from: String,
}

/// The tables and topic models that an expression looks things up in. They cannot be dropped while it exists.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct LookupSources {
    pub tables: Vec<RelationRef>,
    pub models: BTreeSet<String>,
}

impl Column {
    pub fn new(name: impl Into<String>, data_type: Type) -> Self {
        Self {
            name: name.into(),
            data_type,
            not_null: false,
            hidden: false,
            computed: None,
            is_dropped: false,
            missing: None,
        }
    }

    pub fn is_generated(&self) -> bool {
        matches!(self.computed, Some(Computed::Generated { .. }))
    }

    pub fn identity(&self) -> Option<&Identity> {
        if let Some(Computed::Identity(identity)) = &self.computed { Some(identity) } else { None }
    }

    pub fn uses(&self) -> Option<&LookupSources> {
        if let Some(Computed::Generated { uses, .. }) = &self.computed { Some(uses) } else { None }
    }

    pub fn field(&self) -> Field {
        Field::new(&self.name, self.data_type.arrow(), true)
    }

    pub fn schema(columns: &[Self]) -> SchemaRef {
        Arc::new(Schema::new(columns.iter().map(Self::field).collect::<Vec<_>>()))
    }
}

/// The positions of a stream's indexed columns, fixed for its life.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct IndexedColumns {
    pub time: usize,
    pub location: Option<usize>,
    pub keywords: Option<usize>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StreamDefinition {
    pub id: ObjectId,
    pub name: String,
    pub columns: Vec<Column>,
    pub indexed: IndexedColumns,
    pub stop_words: StopWords,
    pub retention: Option<Micros>,
    pub max_size: Option<usize>,
    /// How many nodes hold each cell, if there are that many.
    pub replicas: usize,
    pub constraints: Constraints,
    /// Whether a row that repeats a key is passed over.
    pub ignores_duplicates: bool,
    /// Oldest first.
    pub renames: Vec<Rename>,
}

impl StreamDefinition {
    pub const DEFAULT_REPLICAS: usize = 2;

    /// A stream with the default of each option.
    pub fn new(id: ObjectId, name: String, columns: Vec<Column>, indexed: IndexedColumns) -> Self {
        Self {
            id,
            name,
            columns,
            indexed,
            stop_words: StopWords::english(),
            retention: None,
            max_size: None,
            replicas: Self::DEFAULT_REPLICAS,
            constraints: Constraints::default(),
            ignores_duplicates: false,
            renames: Vec::new(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TableDefinition {
    pub id: ObjectId,
    pub name: String,
    pub columns: Vec<Column>,
    pub constraints: Constraints,
    /// Oldest first.
    pub renames: Vec<Rename>,
    /// Set if the table is one session's. Such a table is never stored.
    #[serde(skip)]
    pub temporary: Option<Temporary>,
}

impl TableDefinition {
    pub fn new(id: ObjectId, name: String, columns: Vec<Column>) -> Self {
        Self { id, name, columns, constraints: Constraints::default(), renames: Vec::new(), temporary: None }
    }
}

/// What becomes of a temporary table when a transaction commits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Temporary {
    PreserveRows,
    DeleteRows,
    Drop,
}

/// The text of a view or a policy, with all that keeps its meaning the same for later readers.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredSql {
    pub text: String,
    pub zone: String,
    pub day_first: bool,
    pub regions: BTreeMap<String, Vec<u8>>,
    /// The relations that the text names.
    pub reads: Vec<RelationRef>,
}

/// What CREATE VIEW makes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SqlView {
    pub id: ObjectId,
    pub name: String,
    pub columns: Vec<Column>,
    pub query: StoredSql,
    /// The option of that name, if it was given.
    pub security_invoker: Option<bool>,
    /// Oldest first.
    pub renames: Vec<Rename>,
}

/// What CREATE SEQUENCE makes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Sequence {
    pub id: ObjectId,
    pub name: String,
    pub values: Identity,
    /// The relation that it is dropped with, and a position among its columns.
    pub owned_by: Option<(ObjectId, usize)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct QueryDefinition {
    pub id: ObjectId,
    pub name: String,
    pub text: String,
    pub zone: String,
    pub day_first: bool,
    /// The shapes that its named regions had when it was created.
    pub regions: BTreeMap<String, Vec<u8>>,
    /// The relations that the query reads. They cannot be dropped while it exists.
    pub reads: Arc<[RelationRef]>,
    pub models: BTreeSet<String>,
    pub columns: Arc<[Column]>,
    pub created: Micros,
    pub limits: QueryLimits,
    /// Set if the query may be dormant: computed only when somebody asks for its result.
    #[serde(default)]
    pub dormancy: Option<Dormancy>,
    /// Set if the query reads no other query, and of all streams only one region of one.
    #[serde(default)]
    pub area: Option<QueryArea>,
    /// Boxed, since few of very many queries have any.
    #[serde(default)]
    pub clauses: Option<Box<QueryClauses>>,
}

/// What a CREATE CONTINUOUS QUERY has said besides the query and its limits.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct QueryClauses {
    /// How far the query runs behind the clock.
    pub lateness: Option<Micros>,
    /// The time from which the query first goes through the stored rows.
    pub since: Option<Micros>,
    pub target: Option<QueryTarget>,
    pub predecessor: Option<Predecessor>,
    /// Set unless an administrator has created the query.
    #[serde(default)]
    pub creator: Option<Creator>,
}

/// The user whose rights and policies a query runs under.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Creator {
    pub user: String,
    /// The session's settings with names of its own, which a policy may read.
    pub settings: Vec<(String, String)>,
}

/// The stream or table that a query's messages are stored in. It is among the query's `reads`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct QueryTarget {
    pub id: ObjectId,
    /// For each column of the query, a position among the target's.
    pub columns: Vec<usize>,
}

/// The query of the same name that the creating transaction has dropped.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Predecessor {
    pub id: ObjectId,
    /// Its [home](QueryDefinition::home).
    pub home: Option<QueryArea>,
    /// Whether its messages and listeners pass on, as they do by CREATE OR REPLACE.
    pub is_replaced: bool,
}

impl QueryDefinition {
    pub fn lateness(&self) -> Option<Micros> {
        self.clauses.as_ref()?.lateness
    }

    pub fn since(&self) -> Option<Micros> {
        self.clauses.as_ref()?.since
    }

    pub fn target(&self) -> Option<&QueryTarget> {
        self.clauses.as_ref()?.target.as_ref()
    }

    pub fn creator(&self) -> Option<&Creator> {
        self.clauses.as_ref()?.creator.as_ref()
    }

    pub fn predecessor(&self) -> Option<Predecessor> {
        self.clauses.as_ref()?.predecessor
    }

    /// The area that says where a cluster runs the query. A successor runs where its predecessor did, to go on from it.
    pub fn home(&self) -> Option<QueryArea> {
        self.predecessor().map_or(self.area, |predecessor| predecessor.home)
    }
}

/// Where all the rows are that a query reads of a stream.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct QueryArea {
    pub stream: ObjectId,
    pub bounds: Rect,
}

/// All that is needed of a query's plan while it is dormant, so that it starts without being planned.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Dormancy {
    pub period: Micros,
    pub runs_on_panes: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RelationRef {
    pub name: String,
    pub id: ObjectId,
    /// How many columns and renames the relation had when the reference was made. The query never sees later ones.
    pub columns: usize,
    pub renames: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct QueryLimits {
    /// How long, and up to what size, its messages are kept.
    pub history: Micros,
    pub history_size: usize,
    /// `None` is the server's own limit.
    pub max_state: Option<usize>,
    /// Whether its plan and its synopses may follow what the profiler sees.
    pub is_adaptive: bool,
    /// Without a tolerance the query is always exact.
    pub tolerance: Option<Tolerance>,
}

/// How far a query's results may be from the exact ones.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Tolerance {
    pub max_error: f64,
    pub confidence: f64,
    /// Whether the query samples even when it is not overloaded.
    pub always_samples: bool,
    /// The query's windows may shrink to this length.
    pub min_window: Option<Micros>,
}

impl Default for QueryLimits {
    fn default() -> Self {
        Self {
            history: 24 * 3_600_000_000,
            history_size: 64 << 20,
            max_state: None,
            is_adaptive: true,
            tolerance: None,
        }
    }
}

/// Counts committed transactions: rows, table changes and DDL alike.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CommitNumber(pub u64);

impl CommitNumber {
    /// Stands for the commit of an open transaction's rows, which come after all others.
    pub const UNCOMMITTED: Self = Self(u64::MAX);
}
