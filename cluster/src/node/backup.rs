//! BACKUP: the whole database as of one commit, as rows of bytes. In a cluster the rows come from their workers.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use futures::{StreamExt, stream};
use stardb_functions::blocking;
use stardb_query::scan::remote::ScanRequest;
use stardb_storage::backup::Encoder;
use stardb_storage::space::CellRanges;
use stardb_storage::{ObjectId, Snapshot, Stream, Type};
use stardb_types::value::Value;
use stardb_types::{Error, OutputColumn, Result, Rows};
use tokio_util::sync::CancellationToken;

use super::Node;

const ROW_BYTES: usize = 1 << 20;

type Segments = stream::BoxStream<'static, (ObjectId, Result<RecordBatch>)>;

pub fn backup_columns() -> Vec<OutputColumn> {
    vec![OutputColumn::new("data", Type::Bytea)]
}

fn as_rows(bytes: &[u8]) -> Result<RecordBatch> {
    OutputColumn::batch(
        &backup_columns(),
        &Vec::from_iter(bytes.chunks(ROW_BYTES).map(|row| vec![Value::Bytes(row.into())])),
    )
}

fn segments(node: &Node, snapshot: &Snapshot, stream: &Stream, cancel: &CancellationToken) -> Segments {
    let id = stream.definition.id;
    let cells = CellRanges::all();
    let mut request = ScanRequest::copy(stream.definition.clone(), cells.clone(), snapshot.commit);
    request.needs_all = true;
    let batches = match node.member() {
        Some(member) => member.reads.run_scan(snapshot.commit, request),
        None => {
            let mut batches = request.run(stream, &cells, &node.runtime, cancel.clone());
            stream::iter(std::iter::from_fn(move || blocking(true, || batches.next()))).boxed()
        }
    };
    batches.map(move |batch| (id, batch)).boxed()
}

pub async fn backup_rows(node: &Arc<Node>, cancel: CancellationToken) -> Result<Rows> {
    let take_snapshot = async {
        match node.member() {
            Some(member) => member.queries.snapshot_with_progress().await,
            None => node.engines.snapshot_with_progress().await,
        }
    };
    let (snapshot, record) =
        cancel.run_until_cancelled(Box::pin(take_snapshot)).await.ok_or_else(Error::cancelled)??;
    // All scans start now, while the workers still have this commit. A running scan keeps the commit's rows.
    let segments = stream::select_all(snapshot.streams().map(|stream| segments(node, &snapshot, stream, &cancel)));
    let progress = blocking(true, || record.encode())?;
    let (encoder, start) = blocking(true, || Encoder::start(&node.database.image(&snapshot)?, &progress))?;
    let rest = stream::try_unfold((segments, Some(encoder)), async |(mut segments, encoder)| {
        let Some(mut encoder) = encoder else { return Ok(None) };
        let Some((stream, batch)) = segments.next().await else {
            return Ok(Some((as_rows(&encoder.end()?)?, (segments, None))));
        };
        let batch = batch?;
        let frames = batch.column(0).as_binary::<i64>().iter().flatten().map(|segment| encoder.rows(stream, segment));
        let bytes = frames.collect::<Result<Vec<_>, _>>()?.concat();
        Ok::<_, Error>(Some((as_rows(&bytes)?, (segments, Some(encoder)))))
    });
    Ok(Rows { columns: backup_columns(), batches: stream::iter([as_rows(&start)]).chain(rest).boxed() })
}
