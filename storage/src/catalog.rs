//! What the catalog knows of streams, tables and continuous queries.
//!
//! These types are part of the stored format. Expressions and queries are kept as the text that
//! the user wrote, which storage never interprets.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use serde::{Deserialize, Serialize};

use crate::text::StopWords;
use crate::{Micros, Type};

/// Tells an object from a later one of the same name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectId(pub u64);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub data_type: Type,
    pub not_null: bool,
    /// Left out of `SELECT *` and of an implied column list.
    pub hidden: bool,
    pub computed: Option<Computed>,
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
}

/// The tables and topic models that an expression looks things up in. They cannot be dropped while it exists.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct LookupSources {
    pub tables: Vec<RelationRef>,
    pub models: BTreeSet<String>,
}

impl Column {
    pub fn new(name: impl Into<String>, data_type: Type) -> Self {
        Self { name: name.into(), data_type, not_null: false, hidden: false, computed: None }
    }

    pub fn is_generated(&self) -> bool {
        matches!(self.computed, Some(Computed::Generated { .. }))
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
    /// Columns are only ever added at the end; older rows hold NULL there.
    pub columns: Vec<Column>,
    pub indexed: IndexedColumns,
    pub stop_words: StopWords,
    pub retention: Option<Micros>,
    pub max_size: Option<usize>,
    /// How many nodes hold each cell, if there are that many.
    pub replicas: usize,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TableDefinition {
    pub id: ObjectId,
    pub name: String,
    pub columns: Vec<Column>,
    /// Positions of the key's columns; empty without a key.
    pub primary_key: Vec<usize>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    /// What the server checks a password against. Storage does not read it.
    pub verifier: String,
    pub read_only: bool,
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
    pub reads: Vec<RelationRef>,
    pub models: BTreeSet<String>,
    pub columns: Vec<Column>,
    pub created: Micros,
    pub limits: QueryLimits,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RelationRef {
    pub name: String,
    pub id: ObjectId,
    /// How many columns the relation had when the reference was made. The query never sees later ones.
    pub columns: usize,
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
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CommitNumber(pub u64);
