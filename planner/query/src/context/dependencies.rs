//! The dependencies that binding finds in a statement. A continuous query or a generated column stores them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use stardb_storage::{ObjectId, Relation, RelationRef, Table};
use stardb_syntax::Window;

/// The geometry values of named regions.
pub type Regions = BTreeMap<String, Vec<u8>>;

#[derive(Default)]
struct Recorded {
    regions: Regions,
    reads: BTreeMap<String, RelationRef>,
    models: BTreeSet<String>,
    /// The columns of streams and tables that the statement names, each by its relation and position.
    columns: BTreeSet<(ObjectId, usize)>,
    /// The tables whose present rows are part of the plan.
    lookups: BTreeSet<ObjectId>,
    /// Each stream in FROM, with its window.
    windows: Vec<(ObjectId, Option<Window>)>,
    reads_clock: bool,
    /// The relations that only views and policies name.
    indirect: BTreeSet<ObjectId>,
    has_policy: bool,
    locks_rows: bool,
}

/// The binder records each dependency here as it finds it.
#[derive(Default)]
pub struct Dependencies(Mutex<Recorded>);

impl Dependencies {
    pub(crate) fn note_region(&self, name: &str, shape: &[u8]) {
        self.0.lock().regions.insert(name.to_owned(), shape.to_vec());
    }

    pub fn regions_used(&self) -> Regions {
        self.0.lock().regions.clone()
    }

    pub fn note_read(&self, relation: &Relation) -> RelationRef {
        let read = RelationRef {
            name: relation.name().to_owned(),
            id: relation.id(),
            columns: relation.columns().len(),
            renames: relation.renames().len(),
        };
        let mut recorded = self.0.lock();
        recorded.indirect.remove(&read.id);
        recorded.reads.insert(read.name.clone(), read.clone());
        read
    }

    pub(crate) fn note_indirect_read(&self, relation: &Relation) {
        if !self.0.lock().reads.contains_key(relation.name()) {
            self.note_read(relation);
            self.0.lock().indirect.insert(relation.id());
        }
    }

    /// The relations that the statement's own text names.
    pub fn named_reads(&self) -> Vec<RelationRef> {
        let recorded = self.0.lock();
        recorded.reads.values().filter(|read| !recorded.indirect.contains(&read.id)).cloned().collect()
    }

    pub(crate) fn note_policy(&self) {
        self.0.lock().has_policy = true;
    }

    /// Whether a policy limits the rows of a relation that the statement reads.
    pub fn has_policy(&self) -> bool {
        self.0.lock().has_policy
    }

    pub(crate) fn note_locking(&self) {
        self.0.lock().locks_rows = true;
    }

    /// Whether the statement has FOR UPDATE or FOR SHARE.
    pub fn locks_rows(&self) -> bool {
        self.0.lock().locks_rows
    }

    /// Records that one column of a table is looked up by its shapes.
    pub(crate) fn note_lookup(&self, table: &Arc<Table>, column: usize) -> RelationRef {
        let id = table.definition.id;
        table.shape_column().into_iter().chain([column]).for_each(|position| self.note_column((id, position)));
        self.add_lookups(&[id]);
        self.note_read(&Relation::Table(table.clone()))
    }

    pub fn add_lookups(&self, tables: &[ObjectId]) {
        self.0.lock().lookups.extend(tables);
    }

    pub fn lookups(&self) -> Box<[ObjectId]> {
        self.0.lock().lookups.iter().copied().collect()
    }

    pub fn reads(&self) -> Vec<RelationRef> {
        self.0.lock().reads.values().cloned().collect()
    }

    pub(crate) fn note_column(&self, column: (ObjectId, usize)) {
        self.0.lock().columns.insert(column);
    }

    pub fn uses_column(&self, column: (ObjectId, usize)) -> bool {
        self.0.lock().columns.contains(&column)
    }

    pub(crate) fn note_model(&self, name: &str) {
        self.0.lock().models.insert(name.to_owned());
    }

    pub fn models(&self) -> BTreeSet<String> {
        self.0.lock().models.clone()
    }

    pub(crate) fn note_window(&self, stream: ObjectId, window: Option<Window>) {
        self.0.lock().windows.push((stream, window));
    }

    pub fn windows(&self) -> Vec<(ObjectId, Option<Window>)> {
        self.0.lock().windows.clone()
    }

    /// Whether the statement has a `[NOW]` window.
    pub fn has_now(&self) -> bool {
        self.0.lock().windows.iter().any(|(_, window)| *window == Some(Window::Now))
    }

    pub(crate) fn note_clock(&self) {
        self.0.lock().reads_clock = true;
    }

    /// Whether the value of a literal depends on the clock.
    pub fn reads_clock(&self) -> bool {
        self.0.lock().reads_clock
    }
}
