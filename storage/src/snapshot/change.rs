//! The steps that lead from one snapshot to the next.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::connector::ConnectorChange;
use crate::extract::TopicModel;
use crate::table::Edit;
use crate::{
    ArrivalSet, CommitNumber, Cutoff, Micros, ObjectId, QueryDefinition, Segment, StreamDefinition, Table,
    TableDefinition, User,
};
use crate::{Deletion, Properties, RowId, RowSet, Sequence, SqlView};

/// A change to the catalog or the clock. It is stored in the log as it is.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Change {
    CreateStream(Arc<StreamDefinition>),
    /// Conflicts unless the definition is still `from`.
    AlterStream {
        from: Arc<StreamDefinition>,
        to: Arc<StreamDefinition>,
    },
    CreateTable(Arc<TableDefinition>),
    CreateQuery(Arc<QueryDefinition>),
    Truncate {
        name: String,
        id: ObjectId,
    },
    Drop {
        name: String,
        id: ObjectId,
    },
    CreateRegion {
        name: String,
        #[serde(with = "serde_bytes")]
        shape: Vec<u8>,
    },
    DropRegion {
        name: String,
    },
    CreateModel {
        model: Arc<TopicModel>,
        replace: bool,
    },
    RenameTopics {
        name: String,
        id: ObjectId,
        numbers: Vec<i32>,
        label: String,
    },
    DropModel {
        name: String,
    },
    /// Restores a user from a checkpoint.
    PutUser(User),
    DropUser {
        name: String,
    },
    /// Moves a manual clock forward.
    SetClock(Micros),
    /// Deletes a stream's oldest rows, for its `max_size`.
    DeleteArrivals {
        name: String,
        id: ObjectId,
        rows: ArrivalSet,
    },
    /// Hides a stream's rows before `floor` for good, for its `max_size` in a cluster. Conflicts unless `rewritten` is
    /// still the last commit that rewrote the stream.
    HideBefore {
        name: String,
        id: ObjectId,
        floor: Micros,
        rewritten: CommitNumber,
    },
    /// Restores a stream's floor from a checkpoint.
    RaiseFloor {
        name: String,
        id: ObjectId,
        floor: Micros,
        rewritten: CommitNumber,
    },
    /// Deletes some rows of a stream: those that a TRUNCATE has seen, or too many that are ahead of the clock.
    CutOff {
        name: String,
        id: ObjectId,
        rows: Cutoff,
    },
    /// Creates or changes a user. Conflicts unless the user is still `from`.
    AlterUser {
        from: Option<User>,
        to: User,
    },
    /// Conflicts if a stream has been truncated by a transaction that this one has not seen. Each of the two would
    /// otherwise keep the rows that the other has put in.
    ExpectTruncated {
        name: String,
        id: ObjectId,
        through: Option<CommitNumber>,
    },
    /// Creates a topic model that [is imported](TopicModel::is_imported).
    ImportModel {
        model: Arc<TopicModel>,
        replace: bool,
    },
    /// Conflicts unless the definition is still `from`.
    AlterTable {
        from: Arc<TableDefinition>,
        to: Arc<TableDefinition>,
    },
    /// A DELETE of a stream's rows, which were there at the commit `seen`. Conflicts if another has deleted any since.
    DeleteRows {
        name: String,
        id: ObjectId,
        rows: Arc<RowSet>,
        seen: CommitNumber,
    },
    /// Lets a stream forget which rows the commits up to one have deleted.
    ForgetDeletions {
        name: String,
        id: ObjectId,
        through: CommitNumber,
    },
    /// Removes some of the messages that a continuous query keeps.
    DeleteMessages {
        query: ObjectId,
        seqs: Vec<u64>,
    },
    /// The transaction is [overtaken](crate::Error::Overtaken) if a relation has been written after a commit, at which
    /// its rows were checked against new constraints.
    ExpectUnwritten {
        id: ObjectId,
        checked: CommitNumber,
    },
    /// Reserves values of a sequence. Conflicts unless `from` have been reserved so far.
    ReserveValues {
        sequence: ObjectId,
        from: u64,
        to: u64,
    },
    /// Restores from a checkpoint when a relation was last written, and what a stream remembers of its deletions.
    RestoreHistory {
        name: String,
        id: ObjectId,
        written: CommitNumber,
        deletions: Vec<Deletion>,
        unknown_through: CommitNumber,
    },
    /// Each of these three conflicts unless what it changes is still `from`.
    SetProperties {
        id: ObjectId,
        from: Arc<Properties>,
        to: Arc<Properties>,
    },
    PutView {
        from: Option<Arc<SqlView>>,
        to: Arc<SqlView>,
    },
    PutSequence {
        from: Option<Arc<Sequence>>,
        to: Arc<Sequence>,
    },
    /// Conflicts if any of a table's rows that FOR UPDATE has read has been changed since.
    ExpectRows {
        name: String,
        id: ObjectId,
        rows: Vec<RowId>,
    },
    Connector(ObjectId, ConnectorChange),
}

/// One step of a transaction.
#[derive(Debug, Clone)]
pub(crate) enum Step {
    Change(Change),
    Append {
        name: String,
        id: ObjectId,
        /// The [version](crate::Constraints::version) of the constraints that new rows were checked against.
        checked: Option<u32>,
        segments: Vec<Arc<Segment>>,
    },
    EditTable {
        name: String,
        id: ObjectId,
        checked: Option<u32>,
        edits: Vec<Edit>,
        /// A state of the table and what the edits made of it, to save making them again.
        outcome: Option<(Arc<Table>, Arc<Table>)>,
    },
}

impl Step {
    pub fn segments(&self) -> &[Arc<Segment>] {
        match self {
            Self::Append { segments, .. } => segments,
            _ => &[],
        }
    }
}

impl Change {
    pub fn of_model(model: Arc<TopicModel>, replace: bool) -> Self {
        if model.is_imported { Self::ImportModel { model, replace } } else { Self::CreateModel { model, replace } }
    }
}

/// Some steps without the rows that they append to streams.
pub(crate) fn without_rows(steps: &[Step]) -> Vec<Step> {
    let emptied = |step: &Step| match step {
        Step::Append { name, id, checked, .. } => {
            Step::Append { name: name.clone(), id: *id, checked: *checked, segments: Vec::new() }
        }
        other => other.clone(),
    };
    steps.iter().map(emptied).collect()
}
