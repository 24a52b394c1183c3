//! A commit: its steps, and the snapshot that they have led to.

use std::sync::Arc;

use super::{Change, Snapshot, Step, without_rows};
use crate::{ObjectId, Segment};

/// What one commit did.
#[derive(Clone)]
pub struct Commit {
    /// The database after it.
    pub snapshot: Arc<Snapshot>,
    pub(crate) steps: Arc<[Step]>,
}

impl Commit {
    /// A commit that has done nothing.
    pub fn of(snapshot: Arc<Snapshot>) -> Self {
        Self { snapshot, steps: Arc::default() }
    }

    /// The segments that it appended and did not truncate again, each with its stream.
    pub fn appended(&self) -> impl Iterator<Item = (ObjectId, &Arc<Segment>)> {
        let mut emptied = Vec::new();
        self.steps.iter().rev().flat_map(move |step| {
            let (id, segments) = match step {
                Step::Append { id, segments, .. } if !emptied.contains(id) => (*id, segments.as_slice()),
                Step::Change(Change::Truncate { id, .. }) => {
                    emptied.push(*id);
                    (*id, &[][..])
                }
                _ => (ObjectId(0), &[][..]),
            };
            segments.iter().map(move |segment| (id, segment))
        })
    }

    /// The streams and tables whose rows it may have changed.
    pub fn touched(&self) -> impl Iterator<Item = ObjectId> {
        self.steps.iter().filter_map(|step| match step {
            Step::Append { id, .. }
            | Step::EditTable { id, .. }
            | Step::Change(Change::Truncate { id, .. } | Change::CutOff { id, .. } | Change::DeleteRows { id, .. }) => {
                Some(*id)
            }
            Step::Change(_) => None,
        })
    }

    /// Those of connectors are left out, since each batch of a source has one and nothing that follows the commits needs it.
    pub fn changes(&self) -> impl Iterator<Item = &Change> {
        self.steps.iter().filter_map(|step| match step {
            Step::Change(change) if !matches!(change, Change::Connector(..)) => Some(change),
            _ => None,
        })
    }

    /// The same commit as it is seen in another snapshot, with other rows.
    pub fn with_rows(&self, snapshot: Arc<Snapshot>, rows: Vec<(ObjectId, Vec<Arc<Segment>>)>) -> Self {
        let appends =
            rows.into_iter().map(|(id, segments)| Step::Append { name: String::new(), id, checked: None, segments });
        Self { snapshot, steps: without_rows(&self.steps).into_iter().chain(appends).collect() }
    }

    pub fn rows(&self) -> usize {
        self.appended().map(|(_, segment)| segment.rows()).sum()
    }

    /// Whether it matters to queries that read certain relations.
    pub fn concerns(&self, is_read: impl Fn(ObjectId) -> bool) -> bool {
        self.changes().next().is_some() || self.touched().any(is_read)
    }
}
