//! A commit as bytes: bincode for its header and steps, Arrow IPC for its rows.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};

use super::{Piece, PieceId};
use crate::file::{read_columns, write_columns};
use crate::segment::UnsortedRows;
use crate::snapshot::{RowBuffer, Step};
use crate::table::Edit;
use crate::{
    Change, Column, CommitNumber, Datum, Error, IndexedColumns, Micros, ObjectId, Relation, Result, RowId, Segment,
    Snapshot, StreamDefinition,
};

/// A commit in the log, or a checkpoint as one commit that builds everything.
#[derive(Serialize, Deserialize)]
pub(crate) struct Record<'a> {
    pub commit: CommitNumber,
    /// The clock when the steps were applied.
    pub time: Micros,
    /// No id from this one on has been used.
    pub next_id: u64,
    /// From [`encode_steps`].
    #[serde(with = "serde_bytes")]
    pub steps: &'a [u8],
}

/// What the checkpoint of a node in a cluster has besides its record.
#[derive(Serialize, Deserialize)]
pub(crate) struct ReplicaState {
    /// The cluster's state, which storage does not read.
    #[serde(with = "serde_bytes")]
    pub state: Vec<u8>,
    /// The pieces staged at the checkpoint. Later ones are in the staging log, from record `first_staged` on.
    pub staged: Vec<Vec<u8>>,
    pub first_staged: u64,
}

#[derive(Serialize, Deserialize)]
enum StoredStep<'a> {
    Change(Change),
    Append(String, ObjectId, #[serde(borrow)] Vec<StoredSegment<'a>>),
    EditTable(String, ObjectId, #[serde(borrow)] Vec<StoredEdit<'a>>),
    /// A stream's name, its number of columns, and rows as plain values.
    AppendData(Cow<'a, str>, usize, Cow<'a, [Datum]>),
}

#[derive(Serialize, Deserialize)]
struct StoredSegment<'a> {
    /// The commit of all its rows, unless that is the record's own or each row has its own.
    commit: Option<CommitNumber>,
    #[serde(borrow)]
    rows: StoredRows<'a>,
}

#[derive(Serialize, Deserialize)]
enum StoredRows<'a> {
    File(u64),
    /// A small segment, which is indexed again when it is read.
    Inline {
        indexed: IndexedColumns,
        ordinals: Vec<u32>,
        commits: Option<Vec<u64>>,
        #[serde(borrow, with = "serde_bytes")]
        columns: Cow<'a, [u8]>,
    },
}

#[derive(Serialize, Deserialize)]
struct StoredEdit<'a> {
    deleted: Vec<RowId>,
    inserted_ids: Vec<RowId>,
    #[serde(borrow, with = "serde_bytes")]
    inserted: Cow<'a, [u8]>,
}

/// The one step that appends some rows.
pub(crate) fn encode_data(stream: &StreamDefinition, data: &[Datum]) -> Result<Vec<u8>> {
    let step = StoredStep::AppendData(Cow::Borrowed(&stream.name), stream.columns.len(), data.into());
    Ok(bincode::serialize([step].as_slice())?)
}

type OpenFile<'a> = &'a dyn Fn(u64) -> Result<Arc<Segment>>;

fn store_segment(segment: &Arc<Segment>) -> Result<StoredSegment<'static>> {
    let rows = match segment.file() {
        Some(file) => StoredRows::File(file.id),
        None => {
            let UnsortedRows { indexed, columns, ordinals, commits } = UnsortedRows::of(&segment.open())?;
            let mut bytes = Vec::new();
            write_columns(&columns, &mut bytes)?;
            StoredRows::Inline { indexed, ordinals, commits, columns: bytes.into() }
        }
    };
    Ok(StoredSegment { commit: segment.commit(), rows })
}

impl StoredRows<'_> {
    fn load(self, open_file: OpenFile) -> Result<Arc<Segment>> {
        match self {
            Self::File(id) => open_file(id),
            Self::Inline { indexed, ordinals, commits, columns } => Ok(Arc::new(
                UnsortedRows { indexed, columns: read_columns(&mut &*columns)?, ordinals, commits }.to_segment()?,
            )),
        }
    }
}

pub(crate) fn encode_piece(id: PieceId, piece: &Piece) -> Result<Vec<u8>> {
    let stored = piece.iter().map(|(stream, segment)| Ok((*stream, store_segment(segment)?.rows)));
    Ok(bincode::serialize(&(id, stored.collect::<Result<Vec<_>>>()?))?)
}

pub(super) fn decode_piece(bytes: &[u8], open_file: OpenFile) -> Result<(PieceId, Piece)> {
    let (id, stored): (_, Vec<(ObjectId, StoredRows)>) = bincode::deserialize(bytes)?;
    Ok((id, stored.into_iter().map(|(stream, rows)| Ok((stream, rows.load(open_file)?))).collect::<Result<_>>()?))
}

pub(crate) fn encode_steps(steps: &[Step]) -> Result<Vec<u8>> {
    let store_edit = |edit: &Edit| {
        let mut inserted = Vec::new();
        write_columns(edit.inserted.columns(), &mut inserted)?;
        Ok(StoredEdit {
            deleted: edit.deleted.clone(),
            inserted_ids: edit.inserted_ids.clone(),
            inserted: inserted.into(),
        })
    };
    let stored = steps.iter().map(|step| {
        Ok(match step {
            Step::Change(change) => StoredStep::Change(change.clone()),
            Step::Append { name, id, segments } => {
                StoredStep::Append(name.clone(), *id, segments.iter().map(store_segment).collect::<Result<_>>()?)
            }
            Step::EditTable { name, id, edits, .. } => {
                StoredStep::EditTable(name.clone(), *id, edits.iter().map(store_edit).collect::<Result<_>>()?)
            }
        })
    });
    Ok(bincode::serialize(&stored.collect::<Result<Vec<_>>>()?)?)
}

impl Record<'_> {
    /// Applies the record, and returns its steps.
    pub(crate) fn replay(&self, snapshot: &mut Snapshot, open_file: OpenFile) -> Result<Vec<Step>> {
        snapshot.begin_commit(self.commit, self.time);
        let mut steps = Vec::new();
        let load_segment = |stored: StoredSegment| {
            let segment = stored.rows.load(open_file)?;
            segment.set_commit(stored.commit.unwrap_or(self.commit));
            Ok(segment)
        };
        for step in bincode::deserialize::<Vec<StoredStep>>(self.steps)? {
            let step = match step {
                StoredStep::Change(change) => Step::Change(change),
                StoredStep::Append(name, id, stored) => {
                    let segments = stored.into_iter().map(load_segment).collect::<Result<Vec<_>>>()?;

                    Step::Append { name, id, segments }
                }
                StoredStep::AppendData(name, width, data) => {
                    let Some(Relation::Stream(stream)) = snapshot.relation(&name) else {
                        return Err(Error::Conflict(name.into()));
                    };
                    let mut stream = stream.definition.clone();
                    if stream.columns.len() != width {
                        Arc::make_mut(&mut stream).columns.truncate(width);
                    }
                    let step = RowBuffer::of_data(stream, data.into()).seal(|_| Ok(()))?;
                    step.segments().iter().for_each(|segment| segment.set_commit(self.commit));
                    step
                }
                StoredStep::EditTable(name, id, stored) => {
                    let columns = snapshot.relation(&name).map(Relation::columns);
                    let schema = Column::schema(columns.ok_or_else(|| Error::Conflict(name.clone()))?);
                    let edits = stored.into_iter().map(|edit| {
                        Ok(Edit {
                            inserted: RecordBatch::try_new(schema.clone(), read_columns(&mut &*edit.inserted)?)?,
                            deleted: edit.deleted,
                            inserted_ids: edit.inserted_ids,
                        })
                    });
                    Step::EditTable { name, id, edits: edits.collect::<Result<_>>()?, outcome: None }
                }
            };
            snapshot.apply(&step)?;
            steps.push(step);
        }
        Ok(steps)
    }
}

/// Stands in for the segment files where a record names none.
pub(crate) fn no_file(_: u64) -> Result<Arc<Segment>> {
    Err(Error::Unsupported("a file of another node"))
}

/// The snapshot of an image, which is a record of the catalog and the tables, and the first id that is free.
pub(crate) fn read_image(image: &[u8]) -> Result<(Snapshot, u64)> {
    let record: Record = bincode::deserialize(image)?;
    let mut snapshot = Snapshot::default();
    record.replay(&mut snapshot, &no_file).map(|_| (snapshot, record.next_id))
}
