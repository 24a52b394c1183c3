//! A commit as bytes: bincode for its header and the list of its steps, and Arrow IPC for its rows.
//!
//! Each kind of step keeps its number for good, and a step that needs more is a new kind. What may gain fields, such as
//! a definition, is stored by its fields' names.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::buffer::BooleanBuffer;
use serde::{Deserialize, Serialize, Serializer};
use serde_bytes::ByteBuf;

use super::{Piece, PieceId, format1};
use crate::file::{decode_record, encode_record, read_columns, write_columns};
use crate::segment::{SegmentMeta, UnsortedRows};
use crate::snapshot::{RowBuffer, Step};
use crate::table::Edit;
use crate::{
    CommitNumber, Datum, Error, IndexedColumns, Micros, ObjectId, Relation, Result, RowId, Segment, Snapshot, Stream,
    StreamDefinition,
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

fn never_written<T, S: Serializer>(_: &T, _: S) -> Result<S::Ok, S::Error> {
    Err(serde::ser::Error::custom("format 1 is only read"))
}

#[derive(Serialize, Deserialize)]
enum StoredStep<'a> {
    Format1Change(#[serde(serialize_with = "never_written")] Box<format1::Change>),
    Format1Append(String, ObjectId, #[serde(borrow)] Vec<StoredSegment<'a>>),
    Format1EditTable(String, ObjectId, #[serde(borrow)] Vec<StoredEdit<'a>>),
    Format1AppendData(String, usize, Vec<Datum>),
    Change(ByteBuf),
    /// These two have the version of the constraints that the rows were checked against.
    Append(String, ObjectId, Option<u32>, #[serde(borrow)] Vec<StoredSegment<'a>>),
    EditTable(String, ObjectId, Option<u32>, #[serde(borrow)] Vec<StoredEdit<'a>>),
    /// A stream, its number of columns, and rows as plain values.
    AppendData(ObjectId, usize, Cow<'a, [Datum]>),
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
    Format1File(u64),
    /// A small segment, which is indexed again when it is read.
    Inline {
        indexed: IndexedColumns,
        ordinals: Vec<u32>,
        commits: Option<Vec<u64>>,
        #[serde(borrow, with = "serde_bytes")]
        columns: Cow<'a, [u8]>,
    },
    /// A file's id, and its [`FileState`].
    File(u64, ByteBuf),
}

/// What a record says of a segment that has a file.
#[derive(Serialize, Deserialize)]
pub(crate) struct FileState<'a> {
    /// A copy of the file's own, which tells a member what to fetch if it cannot read the file at all.
    pub meta: Cow<'a, SegmentMeta>,
    /// A bit for each row.
    deleted: Option<ByteBuf>,
    pub is_damaged: bool,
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
    Ok(bincode::serialize([StoredStep::AppendData(stream.id, stream.columns.len(), data.into())].as_slice())?)
}

type OpenFile<'a> = &'a dyn Fn(u64, Option<&FileState>) -> Result<Arc<Segment>>;

fn store_segment(segment: &Arc<Segment>) -> Result<StoredSegment<'static>> {
    let rows = match segment.file() {
        Some(file) => {
            let deleted = segment.deleted().map(|deleted| ByteBuf::from(deleted.sliced().to_vec()));
            let state = FileState { meta: Cow::Borrowed(segment.meta()), deleted, is_damaged: segment.is_damaged() };
            StoredRows::File(file.id, encode_record(&state)?.into())
        }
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
            Self::Format1File(id) => open_file(id, None),
            Self::Inline { indexed, ordinals, commits, columns } => Ok(Arc::new(
                UnsortedRows { indexed, columns: read_columns(&mut &*columns)?, ordinals, commits }.to_segment()?,
            )),
            Self::File(id, state) => {
                let state: FileState = decode_record(&state)?;
                let segment = open_file(id, Some(&state))?;
                let deleted = state.deleted.map(|bits| BooleanBuffer::new(bits.into_vec().into(), 0, segment.rows()));
                Ok(deleted.map_or(segment.clone(), |deleted| Arc::new(segment.with_deleted(deleted))))
            }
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
            Step::Change(change) => StoredStep::Change(encode_record(change)?.into()),
            Step::Append { name, id, checked, segments } => StoredStep::Append(
                name.clone(),
                *id,
                *checked,
                segments.iter().map(store_segment).collect::<Result<_>>()?,
            ),
            Step::EditTable { name, id, checked, edits, .. } => {
                StoredStep::EditTable(name.clone(), *id, *checked, edits.iter().map(store_edit).collect::<Result<_>>()?)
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
        for step in bincode::deserialize::<Vec<StoredStep>>(self.steps)? {
            let step = self.load(step, snapshot, open_file)?;
            snapshot.apply(&step)?;
            steps.push(step);
        }
        Ok(steps)
    }

    fn load(&self, step: StoredStep, snapshot: &Snapshot, open_file: OpenFile) -> Result<Step> {
        let load_segment = |stored: StoredSegment| {
            let segment = stored.rows.load(open_file)?;
            segment.set_commit(stored.commit.unwrap_or(self.commit));
            Ok(segment)
        };
        let load_edit = |edit: StoredEdit| {
            let columns = read_columns(&mut &*edit.inserted)?.into_iter().map(|array| ("", array, true));
            let inserted = RecordBatch::try_from_iter_with_nullable(columns)?;
            Ok(Edit { inserted, deleted: edit.deleted, inserted_ids: edit.inserted_ids })
        };
        let append = |name: String, id: ObjectId, checked: Option<u32>, stored: Vec<StoredSegment>| {
            Ok(Step::Append {
                name,
                id,
                checked,
                segments: stored.into_iter().map(load_segment).collect::<Result<_>>()?,
            })
        };
        let edit = |name: String, id: ObjectId, checked: Option<u32>, stored: Vec<StoredEdit>| {
            let edits = stored.into_iter().map(load_edit).collect::<Result<_>>()?;
            Ok(Step::EditTable { name, id, checked, edits, outcome: None })
        };
        match step {
            StoredStep::Format1Change(change) => Ok(Step::Change(change.migrated())),
            StoredStep::Format1Append(name, id, stored) => append(name, id, None, stored),
            StoredStep::Format1EditTable(name, id, stored) => edit(name, id, None, stored),
            StoredStep::Format1AppendData(name, width, data) => self.seal(snapshot.relation(&name), width, data),
            StoredStep::Change(change) => decode_record(&change).map(Step::Change),
            StoredStep::Append(name, id, checked, stored) => append(name, id, checked, stored),
            StoredStep::EditTable(name, id, checked, stored) => edit(name, id, checked, stored),
            StoredStep::AppendData(id, width, data) => self.seal(snapshot.with_id(id), width, data.into()),
        }
    }

    fn seal(&self, relation: Option<&Relation>, width: usize, data: Vec<Datum>) -> Result<Step> {
        let Some(Relation::Stream(stream)) = relation else { return Err(Error::Malformed("the stream of some rows")) };
        let Stream { definition, .. } = &**stream;
        let mut definition = definition.clone();
        if definition.columns.len() != width {
            Arc::make_mut(&mut definition).columns.truncate(width);
        }
        let step = RowBuffer::of_data(definition, data).seal(|_| Ok(()))?;
        step.segments().iter().for_each(|segment| segment.set_commit(self.commit));
        Ok(step)
    }
}

/// Stands in for the segment files where a record names none.
pub(crate) fn no_file(_: u64, _: Option<&FileState>) -> Result<Arc<Segment>> {
    Err(Error::Unsupported("a file of another node"))
}

/// The snapshot of an image, which is a record of the catalog and the tables, and the first id that is free.
pub(crate) fn read_image(image: &[u8]) -> Result<(Snapshot, u64)> {
    let record: Record = bincode::deserialize(image)?;
    let mut snapshot = Snapshot::default();
    record.replay(&mut snapshot, &no_file).map(|_| (snapshot, record.next_id))
}
