//! The changes to the catalog as format 1 has them, in bincode, where a field cannot be added.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;

use crate::extract::TopicModel;
use crate::text::StopWords;
use crate::{ArrivalSet, CommitNumber, Constraints, IndexedColumns, Key, Micros, ObjectId, QueryLimits, Type};

#[derive(Deserialize)]
pub(super) enum Change {
    CreateStream(Stream),
    AlterStream { from: Box<Stream>, to: Box<Stream> },
    CreateTable(Table),
    CreateQuery(Query),
    Truncate { name: String, id: ObjectId },
    Drop { name: String, id: ObjectId },
    CreateRegion { name: String, shape: Vec<u8> },
    DropRegion { name: String },
    CreateModel { model: Arc<TopicModel>, replace: bool },
    RenameTopics { name: String, id: ObjectId, numbers: Vec<i32>, label: String },
    DropModel { name: String },
    PutUser(User),
    DropUser { name: String },
    SetClock(Micros),
    DeleteArrivals { name: String, id: ObjectId, rows: ArrivalSet },
    HideBefore { name: String, id: ObjectId, floor: Micros, rewritten: CommitNumber },
    RaiseFloor { name: String, id: ObjectId, floor: Micros, rewritten: CommitNumber },
}

#[derive(Deserialize)]
pub(super) struct User {
    name: String,
    verifier: String,
    read_only: bool,
}

#[derive(Deserialize)]
pub(super) struct Stream {
    id: ObjectId,
    name: String,
    columns: Vec<Column>,
    indexed: IndexedColumns,
    stop_words: StopWords,
    retention: Option<Micros>,
    max_size: Option<usize>,
    replicas: usize,
}

#[derive(Deserialize)]
pub(super) struct Table {
    id: ObjectId,
    name: String,
    columns: Vec<Column>,
    primary_key: Vec<usize>,
}

#[derive(Deserialize)]
pub(super) struct Query {
    id: ObjectId,
    name: String,
    text: String,
    zone: String,
    day_first: bool,
    regions: BTreeMap<String, Vec<u8>>,
    reads: Vec<Read>,
    models: BTreeSet<String>,
    columns: Vec<Column>,
    created: Micros,
    limits: QueryLimits,
}

#[derive(Deserialize)]
struct Column {
    name: String,
    data_type: Type,
    not_null: bool,
    hidden: bool,
    computed: Option<Computed>,
}

#[derive(Deserialize)]
enum Computed {
    Default(String),
    Generated {
        expression: String,
        zone: String,
        regions: BTreeMap<String, Vec<u8>>,
        tables: Vec<Read>,
        models: BTreeSet<String>,
    },
}

#[derive(Deserialize)]
struct Read {
    name: String,
    id: ObjectId,
    columns: usize,
}

fn reads_of(reads: Vec<Read>) -> Vec<crate::RelationRef> {
    reads.into_iter().map(|Read { name, id, columns }| crate::RelationRef { name, id, columns, renames: 0 }).collect()
}

fn columns_of(columns: Vec<Column>) -> Vec<crate::Column> {
    let column = |Column { name, data_type, not_null, hidden, computed }| {
        let computed = computed.map(|computed| match computed {
            Computed::Default(text) => crate::Computed::Default(text),
            Computed::Generated { expression, zone, regions, tables, models } => {
                let uses = crate::LookupSources { tables: reads_of(tables), models };
                crate::Computed::Generated { expression, zone, regions, uses }
            }
        });
        crate::Column { not_null, hidden, computed, ..crate::Column::new(name, data_type) }
    };
    columns.into_iter().map(column).collect()
}

impl Stream {
    fn migrated(self) -> Arc<crate::StreamDefinition> {
        let Self { id, name, columns, indexed, stop_words, retention, max_size, replicas } = self;
        let plain = crate::StreamDefinition::new(id, name, columns_of(columns), indexed);
        Arc::new(crate::StreamDefinition { stop_words, retention, max_size, replicas, ..plain })
    }
}

impl Table {
    fn migrated(self) -> Arc<crate::TableDefinition> {
        let Self { id, name, columns, primary_key } = self;
        let key = (!primary_key.is_empty()).then(|| Key {
            name: format!("{name}_pkey"),
            columns: primary_key,
            is_primary: true,
        });
        let constraints = Constraints { keys: Vec::from_iter(key), ..Constraints::default() };
        Arc::new(crate::TableDefinition { constraints, ..crate::TableDefinition::new(id, name, columns_of(columns)) })
    }
}

impl Query {
    fn migrated(self) -> Arc<crate::QueryDefinition> {
        let Self { id, name, text, zone, day_first, regions, reads, models, columns, created, limits } = self;
        let reads = reads_of(reads).into();
        let columns = columns_of(columns).into();
        Arc::new(crate::QueryDefinition {
            id,
            name,
            text,
            zone,
            day_first,
            regions,
            reads,
            models,
            columns,
            created,
            limits,
            dormancy: None,
            area: None,
            clauses: None,
        })
    }
}

impl Change {
    pub fn migrated(self) -> crate::Change {
        use crate::Change as New;
        match self {
            Self::CreateStream(stream) => New::CreateStream(stream.migrated()),
            Self::AlterStream { from, to } => New::AlterStream { from: from.migrated(), to: to.migrated() },
            Self::CreateTable(table) => New::CreateTable(table.migrated()),
            Self::CreateQuery(query) => New::CreateQuery(query.migrated()),
            Self::Truncate { name, id } => New::Truncate { name, id },
            Self::Drop { name, id } => New::Drop { name, id },
            Self::CreateRegion { name, shape } => New::CreateRegion { name, shape },
            Self::DropRegion { name } => New::DropRegion { name },
            Self::CreateModel { model, replace } => New::CreateModel { model, replace },
            Self::RenameTopics { name, id, numbers, label } => New::RenameTopics { name, id, numbers, label },
            Self::DropModel { name } => New::DropModel { name },
            Self::PutUser(User { name, verifier, read_only }) => {
                New::PutUser(crate::User { name, verifier, read_only, ..Default::default() })
            }
            Self::DropUser { name } => New::DropUser { name },
            Self::SetClock(time) => New::SetClock(time),
            Self::DeleteArrivals { name, id, rows } => New::DeleteArrivals { name, id, rows },
            Self::HideBefore { name, id, floor, rewritten } => New::HideBefore { name, id, floor, rewritten },
            Self::RaiseFloor { name, id, floor, rewritten } => New::RaiseFloor { name, id, floor, rewritten },
        }
    }
}
