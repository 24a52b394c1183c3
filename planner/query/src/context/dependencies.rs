//! The dependencies that binding finds in a statement. A continuous query or a generated column stores them.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use stardb_storage::ObjectId;
use stardb_storage::{Relation, RelationRef};

/// The geometry values of named regions.
pub type Regions = BTreeMap<String, Vec<u8>>;

#[derive(Default)]
struct Recorded {
    regions: Regions,
    reads: BTreeMap<String, RelationRef>,
    models: BTreeSet<String>,
    /// The columns of streams and tables that the statement names, each by its relation and position.
    columns: BTreeSet<(ObjectId, usize)>,
    has_now: bool,
    reads_clock: bool,
}

/// The binder records each dependency here as it finds it.
#[derive(Default)]
pub struct Dependencies(Mutex<Recorded>);

impl Dependencies {
    pub(super) fn note_region(&self, name: &str, shape: &[u8]) {
        self.0.lock().regions.insert(name.to_owned(), shape.to_vec());
    }

    pub fn regions_used(&self) -> Regions {
        self.0.lock().regions.clone()
    }

    pub(crate) fn note_read(&self, relation: &Relation) {
        let read = RelationRef {
            name: relation.name().to_owned(),
            id: relation.id(),
            columns: relation.columns().len(),
            renames: relation.renames().len(),
        };
        self.0.lock().reads.insert(read.name.clone(), read);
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

    pub(crate) fn note_now(&self) {
        self.0.lock().has_now = true;
    }

    /// Whether the statement has a `[NOW]` window.
    pub fn has_now(&self) -> bool {
        self.0.lock().has_now
    }

    pub(crate) fn note_clock(&self) {
        self.0.lock().reads_clock = true;
    }

    /// Whether the value of a literal depends on the clock.
    pub fn reads_clock(&self) -> bool {
        self.0.lock().reads_clock
    }
}
