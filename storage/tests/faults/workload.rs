//! Writes every kind of file, notes what was acknowledged, and checks a directory against that.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};

use arrow::array::*;
use arrow::datatypes::Int64Type;

use stardb_storage::*;

#[derive(Debug, Clone, Default)]
pub struct Promises {
    has_stream: bool,
    /// The rows of each transaction that was tried, and whether it was acknowledged.
    batches: Vec<(Range<i64>, bool)>,
    /// The ids of the rows whose deletion was tried, whether it was acknowledged, and whether VACUUM then was.
    deleted: (Vec<i64>, bool, bool),
    page: Micros,
    /// The last record of the series.
    record: u64,
}

pub fn open(root: &Path) -> Result<Database> {
    let directory = Some(root.join("data"));
    Database::open(Options { directory, clock: Clock::manual(), memory_limit: usize::MAX, snapshot_interval: None })
}

fn commit(transaction: Transaction) -> Result<CommitNumber> {
    futures::executor::block_on(transaction.commit()?)
}

fn create(database: &Database) -> Result<CommitNumber> {
    let mut transaction = database.begin();
    let columns = vec![Column::new("id", Type::Int8), Column::new("time", Type::Timestamptz)];
    let indexed = IndexedColumns { time: 1, location: None, keywords: None };
    let stream = StreamDefinition::new(transaction.new_id(), "s".into(), columns, indexed);
    transaction.change(Change::CreateStream(Arc::new(stream)))?;
    commit(transaction)
}

fn append(database: &Database, stream: &Arc<StreamDefinition>, ids: Range<i64>) -> Result<CommitNumber> {
    let times = TimestampMicrosecondArray::from_iter_values(ids.clone()).with_timezone_utc();
    let columns: Vec<ArrayRef> = vec![Arc::new(Int64Array::from_iter_values(ids)), Arc::new(times)];
    let mut transaction = database.begin();
    transaction.append(stream, RecordBatch::try_new(Column::schema(&stream.columns), columns)?)?;
    commit(transaction)
}

/// Deletes every third row, and erases those.
fn erase(database: &Database, stream: &StreamDefinition, promises: &Mutex<Promises>) -> Result<()> {
    let snapshot = database.snapshot();
    let mut rows = RowSetBuilder::default();
    for segment in snapshot.streams().flat_map(|stream| stream.segments()) {
        let open = segment.open();
        let live = segment.live_rows();
        // A row's time is its id.
        for (arrival, id) in
            open.arrivals_of(&live)?.into_iter().zip(open.times_of(&live)?).filter(|(_, id)| id % 3 == 1)
        {
            rows.insert(arrival, id);
            promises.lock().unwrap().deleted.0.push(id);
        }
    }
    promises.lock().unwrap().deleted.0.sort_unstable();
    let Some(rows) = rows.finish() else { return Ok(()) };
    let mut transaction = database.begin();
    transaction.delete(stream, &rows, snapshot.commit)?;
    drop(snapshot);
    commit(transaction)?;
    promises.lock().unwrap().deleted.1 = true;
    database.vacuum(&[stream.id])?;
    promises.lock().unwrap().deleted.2 = true;
    Ok(())
}

/// A record of the journal.
struct Page {
    time: Micros,
}

impl Page {
    fn last_of(records: &[Vec<u8>]) -> Self {
        let decode = |record: &Vec<u8>| bincode::deserialize::<(CommitNumber, Micros)>(record).unwrap().1;
        Self { time: records.last().map_or(0, decode) }
    }

    fn encode(&self) -> Vec<u8> {
        bincode::serialize(&(CommitNumber(0), self.time)).unwrap()
    }
}

/// Numbers of rows that stand for other steps.
pub const CHECKPOINT: i64 = 0;
pub const DELETE_AND_VACUUM: i64 = -1;

/// One life of a server, which goes on after failures as far as a server would.
pub fn live(root: &Path, sizes: &[i64], promises: &Mutex<Promises>) -> Result<()> {
    let mut database = open(root)?;
    let promised = || promises.lock().unwrap();
    let Resumed { mut journal, records, .. } = database.follow().1;
    let mut page = Page::last_of(&records);
    if database.snapshot().stored_count() == 0 {
        create(&database)?;
        promised().has_stream = true;
    }
    let stream = database.snapshot().streams().next().unwrap().definition.clone();
    let mut series = RecordLog::open(&root.join("data/raft"), |_, _| Ok(())).ok();
    for size in sizes.iter().copied() {
        if size == DELETE_AND_VACUUM {
            _ = erase(&database, &stream, promises);
            continue;
        }
        if size == CHECKPOINT {
            _ = database.checkpoint();
            journal.take_if(|journal| journal.replace(page.encode().as_slice()).is_err());
            series.iter().for_each(|series| _ = series.trim(series.next() - 1));
            continue;
        }
        let first = promised().batches.last().map_or(0, |(ids, _)| ids.end);
        promised().batches.push((first..first + size, false));
        let is_acknowledged = append(&database, &stream, first..first + size).is_ok();
        promised().batches.last_mut().unwrap().1 = is_acknowledged;
        page.time += 1;
        journal.take_if(|journal| journal.append(page.encode().as_slice()).is_err());
        journal.iter().for_each(|_| promised().page = page.time);
        series.take_if(|series| series.append(&[vec![series.next() as u8; 700]]).is_err());
        series.iter().for_each(|series| promised().record = series.next() - 1);
    }
    Ok(())
}

/// Reads everything. All that was acknowledged must be there, and each other transaction whole or not at all.
pub fn check(root: &Path, promises: &Promises, case: &str) -> Result<()> {
    let mut database = open(root)?;
    let mut ids = Vec::new();
    let mut record = 0;
    let snapshot = database.snapshot();
    for (stream, segment) in snapshot.streams().flat_map(|stream| stream.segments().map(move |own| (stream, own))) {
        segment.encode()?;
        let column = segment.open().read(0, &stream.definition.columns, &segment.live_rows())?;
        ids.extend(column.as_primitive::<Int64Type>().values().iter().copied());
    }
    RecordLog::open(&root.join("data/raft"), |number, bytes| {
        assert_eq!(bytes, [number as u8; 700], "{case}");
        record = number;
        Ok(())
    })?;
    ids.sort_unstable();
    let (deleted, is_deleted, is_erased) = &promises.deleted;
    let left = deleted.iter().filter(|id| ids.binary_search(id).is_ok()).count();
    assert!(left == 0 || left == deleted.len() && !is_deleted, "{case}: {left} deleted rows are left");
    let stored: usize = snapshot.streams().flat_map(|stream| stream.segments()).map(|segment| segment.rows()).sum();
    assert!(stored == ids.len() || !is_erased, "{case}: erased rows are stored");
    ids.extend(deleted.iter().filter(|_| left == 0));
    ids.sort_unstable();
    let kept = promises.batches.iter().filter(|(batch, is_owed)| *is_owed || ids.binary_search(&batch.start).is_ok());
    assert!(
        kept.flat_map(|(batch, _)| batch.clone()).eq(ids.iter().copied()),
        "{case}: {} rows of {:?}",
        ids.len(),
        promises.batches
    );
    assert!(snapshot.stored_count() == 1 || !promises.has_stream, "{case}: the stream is lost");
    assert!(Page::last_of(&database.follow().1.records).time >= promises.page, "{case}: a page is lost");
    assert!(record >= promises.record, "{case}: a record is lost");
    Ok(())
}
